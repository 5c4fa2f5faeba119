"""What a release saved must keep working, with the same meaning.

The files come from tests/support/released_programs. Only the Flax layers and the pytree classes use
today's Python API.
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

from jax_fmha import CascadeLevel, Quantized, Rotary
from jax_fmha.flax import MultiHeadAttention, attention_fn
from tests.support import ffi_forms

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
    arguments, _ = program.in_tree.unflatten(inputs)
    return jax.jit(program.call)(*arguments)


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


def test_saved_pytrees_keep_their_classes_and_fields():
    program = load("v2_pytrees")
    arguments, _ = program.in_tree.unflatten(range(len(program.in_avals)))
    assert arguments == (
        0,
        Quantized(values=1, scale=2, block_size=1),
        Quantized(values=3, scale=4, head_axis=-3),
        Rotary(cos=5, sin=6, interleaved=True),
        [CascadeLevel(7, 8, 9), CascadeLevel(10, 11, 12)],
    )
    assert arguments[-1][0].page_table == 8


@functools.cache
def saved_calls(name):
    return list(ffi_forms.calls_in(load(name).mlir_module()))


def calls_of(target, release=""):
    """Those of the targets whose names match `target`."""
    calls = (call for name in names_in(f"{release}*.export") for call in saved_calls(name))
    return [call for call in calls if re.fullmatch(rf"jax_fmha_({target})_v\d+", call["target"])]


def assert_reached(known, reached):
    """`known` has names by their numbers."""
    assert known
    missing = [name for number, name in known.items() if number not in reached]
    assert not missing, f"No saved program reaches {missing}. See docs/development.md."


def test_the_programs_reach_every_target():
    known = re.findall(r'"(jax_fmha_\w+)"', ffi_forms.source_of("ffi/handlers.cc"))
    assert {call["target"] for call in calls_of(".*")} == set(known)


@pytest.mark.parametrize("decoder", sorted(ffi_forms.attributes_read()))
def test_the_programs_give_every_attribute_two_values(decoder):
    """An absent attribute counts as 0. The decoders that have no target of their own share two."""
    names = ffi_forms.attributes_read()[decoder]
    calls = calls_of(decoder.removeprefix("decode_") + ".*") or calls_of("forward|backward")
    varied = {name for name in names if len({call.get(name, 0) for call in calls}) > 1}
    assert_reached({name: name for name in names}, varied)


ATTENTION_BITS = "optional_operands", "ffi/attention_axes.h", "Optional"
FORWARD_ONLY = {"kPages", "kServing", "kTangents", "kMaxLogits"}
FORWARD_ONLY |= {f"k{name}Scales" for name in ("Query", "Key", "Value", "Out")}


def bits_of_lists(*constants):
    source = ffi_forms.source_of("ffi/decode_sparse.cc")
    bodies = (re.search(rf"{name} =\s*bits_of\((.*?)\);", source, re.S)[1] for name in constants)
    return set(re.findall(r"Optional::(\w+)", "".join(bodies)))


@pytest.mark.parametrize(
    ("target", "attribute", "path", "enum", "is_taken"),
    [
        ("forward", *ATTENTION_BITS, None),
        ("backward", *ATTENTION_BITS, lambda name: name not in FORWARD_ONLY),
        (
            "sparse_forward",
            *ATTENTION_BITS,
            lambda name: (
                name in bits_of_lists("kOfDenseCalls", "kInAllPagedCalls", "kOfPagedCalls")
            ),
        ),
        ("sparse_backward", *ATTENTION_BITS, lambda name: name in bits_of_lists("kOfDenseCalls")),
        ("top_k", "optional_operands", "ffi/decode_top_k.cc", "Optional", None),
        ("forward", "serving_operands", "ffi/decode_serving.cc", "Serving", None),
    ],
    ids=["forward", "backward", "sparse_forward", "sparse_backward", "top_k", "serving"],
)
def test_the_programs_set_every_bit(target, attribute, path, enum, is_taken):
    bits = ffi_forms.enumerators(path, enum)
    known = {bit: name for bit, name in bits.items() if is_taken is None or is_taken(name)}
    calls = calls_of(target)
    assert_reached(known, {bit for bit in bits for c in calls if c.get(attribute, 0) >> bit & 1})


@pytest.mark.parametrize(
    ("attribute", "path", "enum"),
    [
        ("packing", "ffi/attention_axes.h", "Packed"),
        ("page_layout", "core/problem/sequences.h", "PageLayout"),
    ],
)
def test_the_programs_reach_every_layout(attribute, path, enum):
    reached = {call.get(attribute) for call in calls_of("forward")}
    assert_reached(ffi_forms.enumerators(path, enum), reached)


def test_the_programs_reach_every_type_of_cache():
    in_mlir = {"kFloat16": "f16", "kBfloat16": "bf16", "kFloat32": "f32", "kInt8": "i8"}
    in_mlir |= {"kE4m3": "f8E4M3FN", "kE5m2": "f8E5M2"}
    known = ffi_forms.enumerators("core/data_type.h", "DataType").values()
    reached = {call["operands"][1][1] for call in calls_of("forward") if "page_layout" in call}
    assert_reached({in_mlir.get(name): name for name in known}, reached)


def test_the_programs_reach_every_part_of_a_score_function():
    axes, codes, types = set(), set(), set()
    for call in calls_of("forward|backward"):
        _, tables, *words = call.get("score_function", (1, 0))
        axes.update(words[:tables])
        codes.update(words[tables::5])
        types.update(words[tables + 1 :: 5])
    operations = re.findall(r'{"(\w+)", \d', ffi_forms.source_of("core/problem/score_ops.h"))
    assert_reached(dict(enumerate(operations)), codes)
    assert_reached(ffi_forms.enumerators("core/problem/score_ops.h", "ValueType"), types)
    assert_reached(ffi_forms.enumerators("core/problem/score_function.h", "TableAxis"), axes)


@pytest.mark.parametrize(
    ("target", "packings", "bits", "unsplit"),
    [
        ("forward", range(5), range(18), {-1, 0}),
        # Latents (packing 4), pages (bit 6) and 8-bit scales (from bit 14) have no gradients.
        ("backward", range(4), {*range(14)} - {6}, {1}),
    ],
    ids=["forward", "backward"],
)
def test_the_first_release_reaches_every_form_of_attention(target, packings, bits, unsplit):
    calls = calls_of(target, "v1")
    assert {call["packing"] for call in calls} == set(packings)
    for bit in bits:
        assert {call["optional_operands"] >> bit & 1 for call in calls} == {0, 1}, bit
    assert {call["parts"] for call in calls} > unsplit
    sizes = {(c["operands"][0][0], c["operands"][2][0]) for c in calls if c["packing"] == 0}
    assert sizes >= {(size, size) for size in (32, 64, 96, 128, 192, 256)} | {(192, 128)}


def test_the_first_release_reaches_every_8_bit_mode():
    calls, e4m3 = calls_of("forward", "v1"), "f8E4M3FN"
    modes = {tuple(dtype for _, dtype in call["operands"][:2]) for call in calls}
    assert modes >= {(e4m3, e4m3), ("i8", "i8"), ("bf16", e4m3)}
    assert {call["results"][0][1] for call in calls} == {"bf16", "f16", "f32", e4m3}
    assert {call["operands"][1][1] for call in calls if call["packing"] == 4} == {"bf16", e4m3}


@pytest.mark.parametrize("target", ["forward", "backward", "merge", "quantize"])
def test_the_first_release_reaches_every_target_with_each_flag_on_and_off(target):
    calls = calls_of(target, "v1")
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
