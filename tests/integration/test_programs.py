"""Export, caching, CUDA graphs, and JAX's other modes."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha import dot_product_attention, merge_state
from tests.support.inputs import attention_inputs
from tests.support.programs import assert_same, needs_kernels, run, run_python
from tests.support.reference import assert_attention

INPUTS = attention_inputs((2,), 300, heads=(48, 8), sizes=(32, 32))  # More tiles than one wave.


def in_parts(query, key, value, lengths, *, parts=2, implementation=None):
    """A chain of calls: causal attention to each part of the keys, merged."""
    state = None
    for start, end in itertools.pairwise(np.linspace(0, key.shape[1], parts + 1, dtype=int)):
        part = dot_product_attention(
            query,
            key[:, start:end],
            value[:, start:end],
            is_causal=True,
            first_query_position=-start,
            key_value_seq_lengths=lengths - start,
            return_lse=True,
            out_dtype=jnp.float32,
            implementation=implementation,
        )
        state = part if state is None else merge_state(*state, *part, implementation=implementation)
    return state[0].astype(query.dtype), state[1]


def assert_right(results, lengths, inputs=INPUTS):
    assert_attention(results, *inputs, is_causal=True, key_value_seq_lengths=lengths)


@needs_kernels
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_exported_program_runs_on_several_platforms(platform):
    lengths = np.array([300, 77], np.int32)
    export = functools.partial(jax.export.export, jax.jit(in_parts), platforms=("cpu", "cuda"))
    exported = export(disabled_checks=jax_fmha.EXPORT_DISABLED_CHECKS)(*INPUTS, lengths)
    assert "jax_fmha_forward_v1" in exported.mlir_module()
    assert "jax_fmha_merge_v1" in exported.mlir_module()
    restored = jax.export.deserialize(exported.serialize())
    arguments = jax.device_put((*INPUTS, lengths), jax.devices(platform)[0])
    assert_right(restored.call(*arguments), lengths)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda,cpu", marks=pytest.mark.gpu)])
def test_a_second_process_hits_the_persistent_cache(tmp_path, platform):
    source = """
        import jax, numpy as np
        from jax_fmha import _extension
        from tests import conftest
        from tests.integration import test_programs as programs
        _extension.platform_unsupported_reason = lambda platform: None
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        lengths = np.array([300, 77])
        chain = jax.jit(programs.in_parts, static_argnames="implementation")
        programs.assert_right(chain(*programs.INPUTS, lengths, implementation="cuda"), lengths)
    """
    environment = {
        "JAX_PLATFORMS": platform,
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert "cache_misses" in run_python(source, **environment)
    second = run_python(source, **environment)
    assert "cache_hits" in second
    assert "cache_misses" not in second


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_inputs(tmp_path):
    chain = jax.jit(
        functools.partial(in_parts, parts=3, implementation="cuda"),
        compiler_options={
            "xla_gpu_graph_min_graph_size": 2,
            "xla_enable_command_buffers_during_profiling": True,
        },
    )
    jax.block_until_ready(chain(*INPUTS, np.array([1, 2])))
    with jax.profiler.trace(tmp_path):
        for turn, lengths in enumerate(np.array([[300, 77], [0, 201], [150, 300]])):
            inputs = [np.roll(array, turn, 1) for array in INPUTS]
            assert_right(chain(*inputs, lengths), lengths, inputs)

    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    gpus = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    events = [event for plane in gpus for line in plane.lines for event in line.events]
    ours = [event for event in events if re.search("attention_forward<|merge_states<", event.name)]
    assert len(ours) == 3 * 5, [dict(event.stats) for event in ours]
    assert all(dict(event.stats).get("cuda_graph_id") for event in ours), dict(ours[0].stats)


def test_eval_shape():
    out, lse = jax.eval_shape(
        functools.partial(in_parts, implementation="cuda"), *INPUTS, np.ones(2, int)
    )
    assert (out.shape, out.dtype) == (INPUTS[0].shape, jnp.bfloat16)
    assert (lse.shape, lse.dtype) == (INPUTS[0].shape[:-1], jnp.float32)


@pytest.mark.parametrize("mode", [jax.disable_jit, jax.enable_x64, jax.numpy_rank_promotion])
def test_other_modes(implementation, mode):
    inputs, lengths = attention_inputs(queries=20), np.array([20, 7])
    with mode("raise") if mode is jax.numpy_rank_promotion else mode(True):
        results = in_parts(*inputs, jnp.asarray(lengths), implementation=implementation)
    assert_right(results, lengths, inputs)


def test_strict_promotion(implementation):
    def loss(query, key, value, scale):
        options = {"return_lse": True, "implementation": implementation}
        narrow = dot_product_attention(query, key, value, scale=scale, **options)
        wide = dot_product_attention(query, key, value, out_dtype=jnp.float32, **options)
        return merge_state(*wide, *narrow, implementation=implementation)[0].sum()

    gradients = functools.partial(jax.grad(loss, (0, 1, 2, 3)), *attention_inputs(queries=20), 0.1)
    with jax.numpy_dtype_promotion("strict"):
        results = gradients()
    assert_same(results, gradients())


def test_float64():
    inputs = attention_inputs(dtype=np.float64)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        out = dot_product_attention(*inputs, key_value_seq_lengths=jnp.array([2**40, 70]))
        expected = dot_product_attention(*inputs, scale=jnp.float64(1 / 8))
    assert out.dtype == np.float64
    np.testing.assert_allclose(out, expected, atol=1e-14)
    assert_same(out.astype(np.float32), dot_product_attention(*inputs, implementation="xla"))


def test_the_self_test():
    assert re.search("Self-test.*passed", run("-m", "jax_fmha"))
