"""Which implementation runs, and what is said when the kernels cannot."""

import functools
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import FallbackWarning, _extension, dot_product_attention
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
        ({"dtype": jnp.float32}, "float32.*float16 or bfloat16"),
        ({"shape": (2, 100, 4, 264)}, "head size.*264.*256"),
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


@needs_kernels
def test_a_gpu_that_is_too_old_is_named(monkeypatch):
    gpu = types.SimpleNamespace(compute_capability="7.5", device_kind="T4")
    monkeypatch.setattr(_extension, "local_gpus", lambda: [gpu])
    with pytest.warns(FallbackWarning, match=r"8\.0 or later.*T4 has 7\.5"):
        assert "jax_fmha_forward_v1" not in lowered("cuda")
    with pytest.raises(ValueError, match="T4"):
        lowered("cuda", implementation="cuda")
    for gpu.compute_capability in ("8.0", "8.9", "10.0", "12.0"):
        assert "jax_fmha_forward_v1" in lowered("cuda", implementation="cuda")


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


@pytest.mark.parametrize(
    ("key_shape", "attributes", "message"),
    [
        ((2, 1, 5, 16), {}, r"key has shape \[2, 1, 5, 16\], but must have \[2, 1, 5, 8\]"),
        ((2, 1, 5, 8), {"optional_operands": np.uint32(1)}, "query_lengths is missing"),
        ((2, 1, 5, 8), {"optional_operands": np.uint32(1 << 30)}, "newer jax_fmha"),
        ((2, 1, 5, 8), {"scale": np.int32(1)}, "attribute scale"),
    ],
)
def test_the_handler_checks_its_call(kernels, key_shape, attributes, message):
    query, key = jnp.ones((2, 1, 3, 1, 8), jnp.float16), jnp.ones(key_shape, jnp.float16)
    results = [
        query,
        jax.ShapeDtypeStruct((2, 1, 3, 1), "f4"),
        jax.ShapeDtypeStruct((2, 272), "i4"),
    ]
    good = {"window_left": np.int64(-1), "window_right": np.int64(-1), "scale": np.float32(1)}
    good |= {"optional_operands": np.uint32(0), "first_query_position": np.int32(0)}
    good |= {"reproducible": False, "parts": np.int32(-1), "has_totals": False}
    good |= {"packing": np.int32(0), "soft_cap": np.float32(0)}
    call = jax.ffi.ffi_call("jax_fmha_forward_v1", results)
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(call(query, key, key, **good | attributes))
