"""How score functions compile: long ones into loops, and equal ones only once."""

import jax
import jax.numpy as jnp
import pytest
from jax.tree_util import Partial

from jax_fmha import dot_product_attention
from tests.support.batches import Batch
from tests.support.forms import check_paged
from tests.support.inputs import attention_inputs
from tests.support.learned_scores import every_kind, relative, relative_bias, table_of
from tests.support.programmable_checks import (
    attend_paged,
    check,
)
from tests.support.programs import run_python
from tests.support.reference import (
    assert_attention,
)


def with_more_steps(count, score_mod):
    """Each reads the last one's result twice, so the paths through them double."""

    def longer(*arguments):
        logit = score_mod.func(*arguments)
        for _ in range(count):
            logit += jnp.sin(logit) / (2 * count)
        return logit

    return Partial(longer, *score_mod.args)


@pytest.mark.parametrize(
    ("steps", "queries", "size"), [(4, 130, 64), (4, 120, 256), (20, 70, 64), (40, 120, 128)]
)
def test_a_function_too_long_to_unroll(kernels, steps, queries, size):
    """Its loops take eight pairs at a time, or four, or two."""
    inputs = attention_inputs((1,), queries, 150, (2, 1), (size, size))
    check(kernels, inputs, score_mod=with_more_steps(steps, every_kind(1, queries, 150, 2)))


def test_a_function_that_only_the_backward_pass_runs_in_a_loop(kernels):
    score_mod = with_more_steps(1, every_kind(1, 120, 150, 2))
    check(kernels, attention_inputs((1,), 120, 150, (2, 1)), score_mod=score_mod, reproducible=True)


@pytest.mark.parametrize(("steps", "size"), [(1, 64), (1, 256), (6, 128), (6, 256)])
def test_a_derivative_that_is_kept_in_place_of_the_score(kernels, steps, size):
    """The learned bias comes last, so its gradient needs no score."""
    bent = with_more_steps(steps, Partial(lambda score: 3 * jnp.tanh(score)))
    score_mod = Partial(
        lambda table, score, *indices: relative(table, bent(score), *indices), table_of(2, 41)
    )
    inputs = attention_inputs((2,), 130, 150, (2, 1), (size, size))
    options = {"key_value_seq_lengths": [150, 70], "is_causal": True, "with_nan": True}
    check(kernels, inputs, score_mod=score_mod, **options)


def test_a_function_near_the_limit_gives_small_kernels(cpu_handlers, monkeypatch, tmp_path):
    """ptxas takes seconds for 2 MB of PTX, and many minutes for 7 MB."""
    monkeypatch.setenv("JAX_FMHA_CACHE_DIR", str(tmp_path))
    score_mod = with_more_steps(120, relative_bias())
    check("cuda", attention_inputs((1,), 40, 70), score_mod=score_mod)
    sizes = [entry.stat().st_size for entry in tmp_path.iterdir()]
    assert len(sizes) == 2
    assert max(sizes) < 2e6


def test_paged_with_a_function_too_long_to_unroll(kernels):
    batch = Batch([(70, 200), (0, 5), (1, 130)], spare=2)
    score_mod = with_more_steps(4, every_kind(3, 200, 200))
    check_paged(kernels, batch, 16, attend_paged, score_mod=score_mod, is_causal=True)


def times(constant):
    return lambda score, b, h, q, k: score * constant


def test_closures_that_differ_in_a_python_constant(implementation):
    inputs = attention_inputs((1,), 70)
    for constant in (0.5, 3.0, 0.5):
        results = dot_product_attention(
            *inputs, score_mod=times(constant), return_lse=True, implementation=implementation
        )
        assert_attention(results, *inputs, scale=constant / 8)


def test_closures_that_differ_in_a_python_constant_from_the_disk_cache(emulated, tmp_path):
    def entries_after(*constants):
        run_python(
            f"""
            import tests.conftest
            from jax_fmha import _extension
            from tests.kernels.test_score_compilation import *

            _extension.platform_unsupported_reason = lambda platform: None
            inputs = attention_inputs((1,), 70)
            for constant in {constants}:
                results = dot_product_attention(
                    *inputs, score_mod=times(constant), return_lse=True, implementation="cuda"
                )
                assert_attention(results, *inputs, scale=constant / 8)
            """,
            JAX_FMHA_CACHE_DIR=str(tmp_path),
            JAX_PLATFORMS="cpu",
        )
        return {path: path.stat().st_ino for path in tmp_path.rglob("*") if path.is_file()}

    written = entries_after(0.5, 3.0)
    assert written
    assert entries_after(3.0, 0.5) == written


def test_a_new_closure_over_new_values_is_not_compiled_again(implementation, caplog):
    inputs = attention_inputs((1,), 71)

    def compilations(seed):
        table = jnp.asarray(table_of(4, 31, seed=seed))
        caplog.clear()
        with jax.log_compiles():
            results = dot_product_attention(
                *inputs,
                score_mod=lambda *arguments: relative(table, *arguments),
                return_lse=True,
                implementation=implementation,
            )
        count = caplog.text.count("Compiling")
        assert_attention(results, *inputs, score_mod=Partial(relative, table))
        return count

    jax.clear_caches()
    assert [compilations(seed) > 0 for seed in range(3)] == [True, False, False]
