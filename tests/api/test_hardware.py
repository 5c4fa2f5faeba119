"""What is lowered for each GPU and driver, and what is said about those without kernels."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import dispatch
from jax._src.cudnn import fused_attention_stablehlo
from jax.sharding import PartitionSpec as P

import jax_fmha
from jax_fmha import FallbackWarning, _extension, dot_product_attention
from jax_fmha._jax import operation
from tests.support import gpu_compiler
from tests.support.gpus import B200, H100, T4, Gpu
from tests.support.meshes import AUTO, BATCH_AND_HEADS, EXPLICIT
from tests.support.programs import needs_kernels

pytestmark = needs_kernels
ARRAY = jax.ShapeDtypeStruct((2, 4096, 8, 128), jnp.bfloat16)


@pytest.fixture
def machine(monkeypatch, fresh_warnings):
    def has(*gpus, driver=(13, 0)):
        monkeypatch.setattr(_extension, "local_gpus", lambda: list(gpus))
        monkeypatch.setattr(_extension, "driver_version", lambda: driver)
        jax.clear_caches()

    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91900)
    revealed = set(dispatch.prim_requires_devices_during_lowering)
    monkeypatch.setattr(dispatch, "prim_requires_devices_during_lowering", revealed)
    yield has
    jax.clear_caches()


def attend(x, **options):
    return dot_product_attention(x, x, x, **options)


def train(x, **options):
    return jax.grad(lambda x: attend(x, **options).astype("f4").sum())(x)


def targets(function, array=ARRAY, platform="cuda", **options):
    traced = jax.jit(functools.partial(function, **options)).trace(array)
    return targets_in(traced.lower(lowering_platforms=(platform,)).as_text())


def targets_in(text):
    return set(re.findall(r"jax_fmha_(\w+)_v1", text) + re.findall(r"__cudnn\$fmha(\w+)", text))


@pytest.mark.parametrize(
    ("gpu", "driver", "platform", "message"),
    [
        (T4, (13, 0), "cuda", r"8\.0 or later.*T4 has 7\.5 \(place"),
        (H100, (12, 4), "cuda", r"is for CUDA 12\.4 \(install NVIDIA driver 580"),
        (H100, (13, 0), "rocm", "need an NVIDIA GPU.*'rocm'"),
    ],
)
def test_one_warning_names_the_cure(machine, gpu, driver, platform, message):
    machine(gpu, driver=driver)
    too_wide = jax.ShapeDtypeStruct((8, 2, 520), jnp.bfloat16)
    with pytest.warns(FallbackWarning, match=f"{message}.*implementation='xla'") as caught:
        found = [targets(train, each, platform) for each in (ARRAY, too_wide)]
    assert found == [set(), set()]
    assert len(caught) == 1
    with pytest.raises(ValueError, match=message):
        targets(attend, platform=platform, implementation="cuda")


@pytest.mark.parametrize("capability", ["8.0", "8.9", "9.0", "11.0", "12.0"])
def test_other_gpus_get_the_kernels(machine, capability):
    machine(Gpu("any", capability), driver=(13, 2))
    assert targets(attend) == {"forward"}


def test_a_program_for_another_machine_needs_no_driver(machine):
    machine(driver=(12, 4))
    assert targets(attend) == {"forward"}


@gpu_compiler.needs_the_gpu_compiler
def test_an_old_gpu_does_not_hold_back_the_others(machine):
    """The CPU plays the old one."""
    machine(Gpu("cpu", "7.5"), H100)
    on = getattr(jax.sharding, "make_single_device_sharding", None)
    on = on or jax.sharding.SingleDeviceSharding
    old, new = (
        jax.ShapeDtypeStruct(ARRAY.shape, ARRAY.dtype, sharding=on(device))
        for device in (jax.devices("cpu")[0], gpu_compiler.h100s()[0])
    )
    mesh = gpu_compiler.mesh_of(AUTO)
    sharded = gpu_compiler.array(mesh, ARRAY.shape, BATCH_AND_HEADS)
    manual = jax.shard_map(train, mesh=mesh, in_specs=BATCH_AND_HEADS, out_specs=BATCH_AND_HEADS)
    with warnings.catch_warnings(action="error"):
        for function, array in ((train, new), (train, sharded), (manual, sharded)):
            assert targets(function, array) == {"forward", "backward"}
    with pytest.warns(FallbackWarning, match="cpu has 7.5"):
        assert not targets(train, old)
    assert operation._warn_once.cache_info().currsize == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "return_lse": True},
        {"local_window_size": (100, 0), "key_value_seq_lengths": [5, 0]},
        {"is_causal": True, "first_query_position": 4095},
    ],
    ids=str,
)
def test_blackwell_hands_plain_inference_to_cudnn(machine, options):
    machine(B200)
    assert targets(attend, **options) == {"Softmax"}


def test_blackwell_hands_the_backward_pass_to_cudnn(machine):
    machine(B200)
    found = targets(train, is_causal=True, query_seq_lengths=[5, 9])
    assert found - {"Softmax"} == {"forward", "backward", "SoftmaxBackward"}
    odd = jax.ShapeDtypeStruct((2, 4097, 8, 128), jnp.bfloat16)
    assert "SoftmaxBackward" in targets(train, odd)


@pytest.mark.parametrize(
    "options",
    [
        {"implementation": "cuda"},
        {"reproducible": True},
        {"scale": -1.0},
        {"is_causal": True, "first_query_position": 7},
        {"first_query_position": np.int32([0, 0])},
        {"local_window_size": (100, 100)},
        {"local_window_size": (100, None)},
        {"local_window_size": (0, 0)},
        {"segment_ids": np.zeros((2, 4096), int)},
        {"sinks": np.zeros(8, "f4")},
        {"logits_soft_cap": 30.0},
        {"mask_mod": lambda b, h, q, k: q != k},
        {"dropout_rate": 0.1, "dropout_rng": jax.random.PRNGKey(0)},
        {"out_dtype": "float32"},
        {"return_max_logit": True},
        {"array": jax.ShapeDtypeStruct((2, 4096, 8, 128), jnp.float32)},
        {"array": jax.ShapeDtypeStruct((2, 4096, 8, 256), jnp.bfloat16)},
        {"array": jax.ShapeDtypeStruct((2, 100, 8, 128), jnp.bfloat16)},
    ],
    ids=lambda options: "-".join(options),
)
def test_blackwell_keeps_the_rest(machine, options):
    machine(B200)
    assert targets(attend, **options) == {"forward"}


def test_blackwell_with_a_cudnn_that_is_too_old(machine, monkeypatch):
    machine(B200)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(
        fused_attention_stablehlo, "is_cuda_compute_capability_equal", "10.3".__eq__
    )
    assert targets(train) == {"forward", "backward"}


@gpu_compiler.needs_the_gpu_compiler
def test_blackwell_lowers_a_serving_step_as_hopper_does(machine):
    """XLA's partitioner would copy the pools of a step that wrote to them itself."""
    mesh, heads = gpu_compiler.mesh_of(EXPLICIT), P(None, None, "model")
    token, pool = (gpu_compiler.array(mesh, (2, n, 8, 128), heads) for n in (1, 16))

    def lowered(capability):
        def step(x, pool):
            return jax_fmha.append_and_attend(x, x, x, (pool, pool), [[0], [1]], [3, 9])

        machine(H100._replace(compute_capability=capability))
        return jax.jit(step).trace(token, pool).lower(lowering_platforms=("cuda",)).as_text()

    hopper, blackwell = map(lowered, ("9.0", "10.0"))
    assert "scatter" in hopper
    assert blackwell == hopper


def test_an_exported_program_has_no_cudnn(machine):
    machine(B200)
    checks = jax_fmha.EXPORT_DISABLED_CHECKS
    exported = jax.export.export(jax.jit(attend), platforms=["cuda"], disabled_checks=checks)(ARRAY)
    assert targets_in(exported.mlir_module()) == {"forward"}


@gpu_compiler.needs_the_gpu_compiler
@pytest.mark.parametrize("spec", [BATCH_AND_HEADS, P("data")], ids=str)
def test_blackwell_on_a_mesh(machine, spec):
    machine(H100._replace(compute_capability="10.0"))
    shape = (8, 8192, 8, 128)
    for axis_type, expected in ((EXPLICIT, {"Softmax"}), (AUTO, {"forward"})):
        mesh = gpu_compiler.mesh_of(axis_type)
        array = gpu_compiler.array(mesh, shape, spec)
        assert targets(attend, array) == expected
        manual = jax.shard_map(train, mesh=mesh, in_specs=spec, out_specs=spec)
        text = jax.jit(manual).trace(array).lower(lowering_platforms=("cuda",)).as_text()
        assert "SoftmaxBackward" in text
        assert "CustomSPMDPartitioning" not in text
