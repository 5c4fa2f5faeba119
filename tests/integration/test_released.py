"""What a release saved must keep working, with the same meaning.

The files come from tests/support/released_programs.py. Only the Flax layers use today's Python API.
"""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, traverse_util
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_fmha.flax import MultiHeadAttention, attention_fn

SAVED = Path(__file__).parents[1] / "released"


@functools.cache
def load(name):
    return jax.export.deserialize(bytearray((SAVED / f"{name}.export").read_bytes()))


def names_in(pattern):
    return sorted(path.stem for path in SAVED.glob(pattern))


def by_name(outputs):
    leaves = jax.tree.leaves_with_path(outputs)
    return {jax.tree_util.keystr(path, simple=True, separator="."): each for path, each in leaves}


def section(arrays, prefix):
    return {
        name.removeprefix(f"{prefix}/"): arrays[name]
        for name in arrays
        if name.startswith(f"{prefix}/")
    }


def error_of(name, actual, exact):
    """The relative L2 error, or for an `lse` the largest. NaN fails every comparison."""
    assert actual.shape == exact.shape, name
    actual, exact = np.asarray(actual).astype(float), exact.astype(float)
    if name.endswith("lse"):
        differ = actual != exact  # Empty rows have -inf.
        return np.abs(actual[differ] - exact[differ]).max(initial=0)
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)


def assert_outputs(outputs, arrays):
    outputs, exact = by_name(outputs), section(arrays, "output")
    assert outputs.keys() == exact.keys()
    for name, actual in outputs.items():
        error, allowed = error_of(name, actual, exact[name]), arrays[f"allowed/{name}"]
        assert error <= allowed, f"{name} is off by {error:.3g}, and may be by {allowed:.3g}"


def cpu_mesh():
    return Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "model"))


def run_program(program, arrays):
    # NumPy's format lacks bfloat16 and e4m3, so inputs are saved as their bits.
    inputs = [arrays[f"input/{i}"].view(aval.dtype) for i, aval in enumerate(program.in_avals)]
    if program.nr_devices > 1:
        inputs = jax.device_put(inputs, NamedSharding(cpu_mesh(), P()))
    return jax.jit(program.call)(*inputs)


def check_program(name):
    with np.load(SAVED / f"{name}.npz") as arrays:
        assert_outputs(run_program(load(name), arrays), arrays)


@pytest.mark.parametrize("name", [n for n in names_in("*.export") if not n.endswith("_mesh")])
def test_a_saved_program_gives_its_outputs(kernels, name):
    check_program(name)


@pytest.mark.parametrize("name", names_in("*_mesh.export"))
def test_a_saved_program_on_a_mesh_gives_its_outputs(cpu_handlers, emulator, name):
    emulator(num_sms=4)  # Many small launches spend their time on idle blocks.
    check_program(name)


def calls_of(target):
    """The attributes that are numbers, and the types, of each call in the first release's files."""
    for name in names_in("v1*.export"):
        for line in re.findall(rf"custom_call @jax_fmha_{target}_v1\(.*", load(name).mlir_module()):
            numbers = re.findall(r"(\w+) = (-?\d+) : u?i\d+", line)
            call = {key: int(value) for key, value in numbers}
            call |= {key: flag == "true" for key, flag in re.findall(r"(\w+) = (true|false)", line)}
            operands, results = re.search(r" : \((tensor.*)\) -> (.*)", line).groups()
            for key, types in (("operands", operands), ("results", results)):
                tensors = re.findall(r"tensor<[\dx]*?(\d+)x([a-z]\w*)>", types)
                call[key] = [(int(last_axis), dtype) for last_axis, dtype in tensors]
            yield call


@pytest.mark.parametrize(
    ("target", "packings", "bits", "unsplit"),
    [
        ("forward", range(5), range(18), {-1, 0}),
        # Latents (packing 4), pages (bit 6) and 8-bit scales (from bit 14) have no gradients.
        ("backward", range(4), {*range(14)} - {6}, {1}),
    ],
    ids=["forward", "backward"],
)
def test_the_programs_reach_every_form_of_attention(target, packings, bits, unsplit):
    calls = list(calls_of(target))
    assert {call["packing"] for call in calls} == set(packings)
    for bit in bits:
        assert {call["optional_operands"] >> bit & 1 for call in calls} == {0, 1}, bit
    assert {call["parts"] for call in calls} > unsplit
    sizes = {(c["operands"][0][0], c["operands"][2][0]) for c in calls if c["packing"] == 0}
    assert sizes >= {(size, size) for size in (32, 64, 96, 128, 192, 256)} | {(192, 128)}


def test_the_programs_reach_every_8_bit_mode():
    calls, e4m3 = list(calls_of("forward")), "f8E4M3FN"
    modes = {tuple(dtype for _, dtype in call["operands"][:2]) for call in calls}
    assert modes >= {(e4m3, e4m3), ("i8", "i8"), ("bf16", e4m3)}
    assert {call["results"][0][1] for call in calls} == {"bf16", "f16", "f32", e4m3}
    assert {call["operands"][1][1] for call in calls if call["packing"] == 4} == {"bf16", e4m3}


@pytest.mark.parametrize("target", ["forward", "backward", "merge", "quantize"])
def test_the_programs_reach_every_target_with_each_flag_on_and_off(target):
    calls = list(calls_of(target))
    flags = {key for call in calls for key, value in call.items() if isinstance(value, bool)}
    assert len(flags) >= 3
    for flag in flags - ({"pages_have_heads_first"} if target == "backward" else set()):
        assert {call[flag] for call in calls} == {False, True}, flag


def nnx_layer(dtype, implementation):
    """Gives fresh parameters, and the layer as a function of such."""
    options = {"num_kv_heads": 2, "decode": False, "sinks": True, "alibi_slopes": True}
    layer = MultiHeadAttention(
        4, 64, dtype=dtype, implementation=implementation, rngs=nnx.Rngs(0), **options
    )
    graph, state = nnx.split(layer)

    def apply(parameters, x):
        nnx.replace_by_pure_dict(state, parameters)
        return nnx.merge(graph, state)(x, is_causal=True)

    return nnx.to_pure_dict(state), apply


def linen_layer(dtype, implementation):
    attend = functools.partial(attention_fn, implementation=implementation)
    layer = linen.MultiHeadDotProductAttention(4, dtype=dtype, attention_fn=attend)

    def apply(parameters, x):
        return layer.apply({"params": parameters}, x, mask=linen.make_causal_mask(x[..., 0]))

    return jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 1, 64)))["params"], apply


LAYERS = {"nnx": nnx_layer, "linen": linen_layer}


def run_layer(kind, arrays, implementation, dtype=jnp.bfloat16):
    fresh, apply = LAYERS[kind](dtype, implementation)
    parameters = traverse_util.unflatten_dict(section(arrays, "parameter"), sep="/")
    assert jax.tree.map(np.shape, parameters) == jax.tree.map(np.shape, fresh)
    return {"out": jax.jit(apply)(parameters, arrays["input/0"])}


@pytest.mark.parametrize("name", names_in("*_checkpoint.npz"))
def test_a_saved_checkpoint_gives_its_outputs(implementation, name):
    with np.load(SAVED / f"{name}.npz") as arrays:
        assert_outputs(run_layer(name.split("_")[-2], arrays, implementation), arrays)
