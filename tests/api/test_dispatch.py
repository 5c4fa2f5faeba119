"""Which implementation runs, and what is said when the kernels cannot."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import FallbackWarning, _problem, dot_product_attention
from jax_fmha._frontend import options
from tests.support.programs import needs_kernels, run_python

pytestmark = pytest.mark.usefixtures("fresh_warnings")


def lowered(platform, shape=(2, 100, 4, 64), dtype=jnp.bfloat16, **options):
    array = jax.ShapeDtypeStruct(shape, dtype)
    traced = jax.jit(functools.partial(dot_product_attention, **options)).trace(array, array, array)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@needs_kernels
def test_the_default_is_the_kernels_on_cuda_and_xla_elsewhere():
    assert "jax_fmha_forward_v1" in lowered("cuda")
    assert "jax_fmha_forward_v1" not in lowered("cuda", implementation="xla")
    for platform in ("cpu", "tpu"):
        assert "jax_fmha_forward_v1" not in lowered(platform)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        ({"shape": (2, 100, 4, 520)}, "head size.*520.*512"),
        ({"shape": (10**9 + 1, 1, 8)}, "tokens.*1000000001"),
        ({"shape": (2**16, 2**16, 1, 8)}, "batch x tokens x heads"),
    ],
)
def test_a_problem_that_the_kernels_do_not_take(problem, reason):
    with pytest.raises(ValueError, match=f"implementation='cuda'.*{reason}"):
        lowered("cuda", **problem, implementation="cuda")
    with pytest.warns(FallbackWarning, match=f"{reason}.*implementation='xla'"):
        assert "jax_fmha_forward_v1" not in lowered("cuda", **problem)
    with warnings.catch_warnings(action="error"):
        lowered("cuda", **problem, is_causal=True)  # It warns only once.
        lowered("cpu", **problem)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_the_kernels_need_an_nvidia_gpu(platform):
    with pytest.raises(ValueError, match="need an NVIDIA GPU"):
        lowered(platform, implementation="cuda")


def test_a_python_only_install_says_so_when_it_meets_a_gpu():
    output = run_python(
        """
        import sys
        sys.modules["jax_fmha._kernels"] = None
        import jax, jax_fmha
        x = jax.numpy.ones((8, 2, 64), "bfloat16")
        print(jax_fmha.dot_product_attention(x, x, x).mean())
        jax.jit(jax_fmha.dot_product_attention).trace(x, x, x).lower(lowering_platforms=("cuda",))
        """
    )
    assert "1" in output.splitlines()
    assert output.count("Python-only install") == 1


def test_the_xla_implementation_is_linear_in_memory():
    def scratch_bytes(tokens):
        array = jax.ShapeDtypeStruct((1, tokens, 2, 64), jnp.bfloat16)
        attend = jax.jit(functools.partial(dot_product_attention, implementation="xla"))
        return attend.lower(array, array, array).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(2**17) <= 8.1 * scratch_bytes(2**14)
    assert scratch_bytes(2**17) < 2**30


@needs_kernels
@pytest.mark.parametrize(
    "field",
    [each for each in dataclasses.fields(_problem.ScoreMod) if each.name != "function"],
    ids=lambda each: each.name,
)
def test_every_score_mod_reaches_the_custom_call(field, monkeypatch):
    monkeypatch.setattr(options, "score_mod", lambda given: _problem.ScoreMod(**{field.name: 7.0}))
    array = jax.ShapeDtypeStruct((8, 2, 64), jnp.bfloat16)
    traced = jax.jit(lambda *inputs: dot_product_attention(*inputs)).trace(array, array, array)
    assert f"{field.name} = 7.0" in traced.lower(lowering_platforms=("cuda",)).as_text()


ATTRIBUTES = {
    "window_left": np.int64(-1),
    "window_right": np.int64(-1),
    "scale": np.float32(1),
    "optional_operands": np.uint32(0),
    "first_query_position": np.int32(0),
    "reproducible": False,
    "parts": np.int32(-1),
    "has_totals": False,
    "has_row_masks": False,
    "packing": np.int32(0),
}


@pytest.mark.parametrize(
    ("key_shape", "attributes", "message"),
    [
        ((2, 1, 5, 16), {}, r"key has shape \[2, 1, 5, 16\], but must have \[2, 1, 5, 8\]"),
        ((2, 1, 5, 8), {"optional_operands": np.uint32(1)}, "query_lengths is missing"),
        ((2, 1, 5, 8), {"optional_operands": np.uint32(1 << 30)}, "newer jax_fmha"),
        ((2, 1, 5, 8), {"scale": np.int32(1)}, "attribute scale"),
        ((2, 1, 5, 8), {"soft_cap": np.int32(1)}, "attribute soft_cap"),
        ((2, 1, 5, 8), {"soft_cap": np.float32(1)}, "need a row table"),
    ],
)
def test_the_handler_checks_its_call(kernels, key_shape, attributes, message):
    query, key = jnp.ones((2, 1, 3, 1, 8), jnp.float16), jnp.ones(key_shape, jnp.float16)
    results = [
        query,
        jax.ShapeDtypeStruct((2, 1, 3, 1), "f4"),
        jax.ShapeDtypeStruct((2, 272), "i4"),
    ]
    call = jax.ffi.ffi_call("jax_fmha_forward_v1", results)
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(call(query, key, key, **ATTRIBUTES | attributes))


PAGES, SINKS, ROWS = 1 << 6, 1 << 7, 1 << 8


def call_with_latents(query, latents, bits=0, *operands, **attributes):
    """One token of 32 heads on one page, with options that the Python functions do not offer."""
    results = [
        jax.ShapeDtypeStruct((1, 1, 1, 32, 512), jnp.bfloat16),
        jax.ShapeDtypeStruct((1, 1, 1, 32), "f4"),
        jax.ShapeDtypeStruct((1, 272), "i4"),
    ]
    attributes |= {"optional_operands": np.uint32(PAGES | bits), "parts": np.int32(0)}
    attributes |= {"packing": np.int32(4), "value_size": np.int32(512)}
    attributes |= {"pages_have_heads_first": False}
    table, lengths = jnp.zeros((1, 1, 1, 1), "i4"), jnp.full((1, 1, 1), 16, "i4")
    call = jax.ffi.ffi_call("jax_fmha_forward_v1", results)
    return jax.block_until_ready(
        call(query, latents, table, lengths, *operands, **ATTRIBUTES | attributes)
    )


def test_a_feature_that_no_kernel_supports_is_refused_by_name(kernels):
    query = jnp.zeros((1, 1, 1, 32, 576), jnp.bfloat16)
    latents = jnp.ones((1, 1, 1, 16, 576), jnp.bfloat16)
    rows = jnp.zeros((1, 1, 1, 12), "i4")
    with pytest.raises(Exception, match=r"no forward kernel supports a soft cap .*MLA"):
        call_with_latents(query, latents, ROWS, rows, soft_cap=np.float32(30))


def test_a_feature_that_one_family_lacks_goes_to_the_next(kernels):
    """Hopper's MLA kernel has no sinks. Here a sink weighs as much as all 16 keys."""
    query = jnp.zeros((1, 1, 1, 32, 576), jnp.bfloat16)
    latents = jnp.ones((1, 1, 1, 16, 576), jnp.bfloat16)
    out, lse, _ = call_with_latents(query, latents, SINKS, jnp.full((1, 1, 32), np.log(16), "f4"))
    np.testing.assert_array_equal(out.astype("f4"), 0.5)
    np.testing.assert_allclose(lse, np.log(32), rtol=1e-6)
