"""The forward pass against the naive reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from jax_fmha import dot_product_attention
from tests import _on_cpu
from tests.support import strategies
from tests.support.inputs import OPTIONS, attention_inputs, with_dead_data
from tests.support.reference import Naive, assert_attention

DTYPES = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])


def check(implementation, inputs, reproducible=False, **options):
    results = dot_product_attention(
        *inputs,
        return_lse=True,
        implementation=implementation,
        reproducible=reproducible,
        **options,
    )
    assert results[0].dtype == inputs[0].dtype
    assert_attention(results, *inputs, **options)
    return results


# For each kernel a problem that picks it. All but the small have more tiles than SMs.
CAUSAL = {"is_causal": True}
VARIANT_CASES = {
    "d32": (380, (132, 132), (32, 32), CAUSAL),
    "d64": (380, (132, 132), (64, 64), {}),
    "d64_window": (1500, (32, 4), (64, 64), {"local_window_size": (127, 0)}),
    "d64_short": (250, (132, 132), (64, 64), CAUSAL),
    "d64_small": (300, (6, 6), (64, 64), CAUSAL),
    "d96": (380, (132, 132), (96, 96), CAUSAL),
    "d128": (250, (100, 100), (128, 128), CAUSAL),
    "d128_small": (300, (6, 6), (128, 128), CAUSAL),
    "d192_128": (250, (80, 80), (192, 128), CAUSAL),
    "d192": (250, (100, 100), (192, 192), CAUSAL),
    "d192_small": (300, (6, 6), (192, 192), CAUSAL),
    "d256": (250, (80, 80), (256, 256), CAUSAL),
    "d256_small": (300, (6, 6), (256, 256), CAUSAL),
    "d384": (130, (2, 2), (384, 384), CAUSAL),
    "d512": (130, (2, 2), (512, 512), CAUSAL),
}


def test_the_cases_reach_every_variant():
    assert set(VARIANT_CASES) == set(_on_cpu.forward_variants())
    for name, (tokens, heads, sizes, options) in VARIANT_CASES.items():
        left, right = options.get("local_window_size", (None, 0 if options else None))
        problem = _on_cpu.Problem(1, tokens, tokens, *heads, *sizes, left, right)
        assert problem.forward_variant() == name


@DTYPES
@pytest.mark.parametrize("variant", VARIANT_CASES)
def test_every_variant(kernels, variant, dtype):
    tokens, heads, sizes, options = VARIANT_CASES[variant]
    check(kernels, attention_inputs((), tokens, tokens, heads, sizes, dtype, 3), **options)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1023), (63, 64), (65, 127), (129, 65), (257, 257), (1023, 1)]
)
def test_lengths_around_tile_edges(choices, queries, keys, size):
    inputs = attention_inputs((1,), queries, keys, (2, 1), (size, size), spread=3)
    check(inputs=inputs, is_causal=True, first_query_position=keys - queries, **choices)


@pytest.mark.parametrize(
    "sizes", [(1, 1), (8, 8), (20, 33), (40, 40), (72, 72), (64, 256), (136, 8), (250, 255)]
)
def test_any_head_size(implementation, sizes):
    check(implementation, attention_inputs((2,), 150, 210, sizes=sizes, spread=3))


@pytest.mark.parametrize("heads", [(3, 3), (7, 1), (10, 2), (16, 1), (71, 1), (128, 1)])
@pytest.mark.parametrize("queries", [1, 37])
def test_gqa(implementation, heads, queries):
    inputs = attention_inputs((2,), queries, 200, heads, spread=3)
    check(implementation, inputs, is_causal=True, first_query_position=200 - queries)


@pytest.mark.parametrize("batch", [(), (2, 3), (1, 2, 1)])
def test_batch_axes(implementation, batch):
    lengths = np.arange(np.prod(batch, dtype=int)).reshape(batch) * 9 + 5
    check(implementation, attention_inputs(batch), key_value_seq_lengths=lengths)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_option_takes_effect(choices, options):
    inputs = attention_inputs((2,), 530, 600, (2, 1), (128, 64), jnp.float16, 3)
    out, _ = check(inputs=with_dead_data(inputs, np.nan, **options), **choices, **options)
    assert np.abs(np.asarray(out, np.float64) - Naive(*inputs).out).max() > 0.5


@pytest.mark.parametrize("size", [64, 128])
def test_a_traced_scale_of_any_sign(implementation, size):
    inputs = attention_inputs(queries=200, sizes=(size, size))

    @jax.jit
    def attend(scale):
        return dot_product_attention(
            *inputs, scale=scale, is_causal=True, return_lse=True, implementation=implementation
        )

    for scale in (0.7, 0.0, -0.7):
        assert_attention(attend(scale), *inputs, scale=scale, is_causal=True)


@DTYPES
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("slope", [-2, -0.07, 0.07, 2])
def test_logits_that_climb_or_fall_along_the_keys(choices, dtype, size, slope):
    query, key, value = attention_inputs((1,), 130, 900, (1, 1), (size, size), dtype)
    query[..., 0] = np.where(np.arange(130) % 5, 1, -1)[:, None]  # One warp needs both paths.
    key[..., 0] = slope * size**0.5 * np.arange(900)[:, None]
    check(inputs=(query, key, value), **choices)


@settings(max_examples=20)
@given(strategies.problems())
def test_random_problems(implementation, problem):
    shapes, options = problem
    check(implementation, with_dead_data(attention_inputs(**shapes), np.nan, **options), **options)


def test_float32_output_skips_the_last_rounding(implementation):
    inputs = attention_inputs(sizes=(72, 72))
    rounded = dot_product_attention(*inputs, implementation=implementation)
    for dtype in (jnp.float32, jnp.float16):
        out = dot_product_attention(*inputs, out_dtype=dtype, implementation=implementation)
        assert out.dtype == dtype
        assert (np.asarray(out) != np.asarray(rounded, dtype)).any()
        np.testing.assert_allclose(np.asarray(out, float), np.asarray(rounded, float), 2**-7, 1e-6)


def test_float32_inputs():
    check("xla", attention_inputs(queries=600, dtype=jnp.float32), is_causal=True)


def test_agrees_with_jax_nn(implementation):
    inputs = attention_inputs(dtype=jnp.float16)
    options = {"is_causal": True, "local_window_size": 30, "return_residual": True, "scale": 0.2}
    ours = dot_product_attention(*inputs, implementation=implementation, **options)
    theirs = jax.nn.dot_product_attention(*(x.astype(np.float32) for x in inputs), **options)
    for own, other in zip(ours, theirs, strict=True):
        assert own.dtype == jnp.float16
        np.testing.assert_allclose(np.asarray(own, float), other, atol=4e-3)


@pytest.mark.gpu
def test_the_result_repeats_bit_for_bit():
    inputs = jax.device_put(attention_inputs((2,), 2048, heads=(16, 2), sizes=(128, 128), spread=3))
    first, *others = (
        dot_product_attention(*inputs, is_causal=True, implementation="cuda") for _ in range(50)
    )
    assert all(jnp.array_equal(first, other) for other in others)
