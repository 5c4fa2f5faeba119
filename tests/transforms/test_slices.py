"""Operands that are slices of larger arrays, and results that are written into such slices.

Only XLA's GPU compiler passes slices as addresses, and only those of a multiple of 256 bytes.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_fmha import (
    dot_product_attention,
    merge_state,
    merge_states,
    packed_kv_attention,
    paged_attention,
    paged_mla_attention,
    sage_attention,
)
from tests.support.gpu_compiler import Program, array, mesh_of, needs_the_gpu_compiler
from tests.support.inputs import normal
from tests.support.programs import assert_same, needs_kernels

SHAPE = (64, 2, 64)


def forward(query, key, value, bias, **options):
    return dot_product_attention(query, key, value, bias, return_lse=True, **options)


def backward(query, key, value, bias, cotangent, **options):
    attend = functools.partial(dot_product_attention, **options)
    return jax.vjp(attend, query, key, value, bias)[1](cotangent)


def quantize(query, key, value, **options):
    return (sage_attention(query, key, value, **options),)


def inputs(*shapes):
    """Those of the shape of an lse are in float32."""
    return [
        normal(shape, np.float32 if shape[-2:] == SHAPE[:2] else jnp.bfloat16, seed=seed)
        for seed, shape in enumerate(shapes)
    ]


CALLS = {
    "forward": (forward, inputs(SHAPE, SHAPE, SHAPE, (2, 64, 64))),
    "backward": (backward, inputs(SHAPE, SHAPE, SHAPE, (2, 64, 64), SHAPE)),
    "merge": (merge_state, inputs(SHAPE, SHAPE[:2], SHAPE, SHAPE[:2])),
    "merge-stacked": (merge_states, inputs((3, *SHAPE), (3, *SHAPE[:2]))),
    "quantize": (quantize, inputs(SHAPE, SHAPE, SHAPE)),
}


# Each of the following takes a function and its arguments. It returns a program, the program's
# arguments, of which the first is donated, and what the program should give.


def behind(count, arrays):
    return [np.concatenate([np.zeros(count, each.dtype), each.ravel()]) for each in arrays]


def sliced(flats, start, arrays):
    return [
        lax.dynamic_slice(flat, (start,), (each.size,)).reshape(each.shape)
        for flat, each in zip(flats, arrays, strict=True)
    ]


def static_offset(function, arrays):
    def program(_, flats):
        pairs = zip(flats, arrays, strict=True)
        return function(*(flat[1:].reshape(each.shape) for flat, each in pairs))

    return program, ((), behind(1, arrays)), lambda: function(*arrays)


def traced_offset(function, arrays):
    def program(_, flats, start):
        return function(*sliced(flats, start, arrays))

    return program, ((), behind(3, arrays), np.int32(3)), lambda: function(*arrays)


def counted_offset(function, arrays):
    """XLA passes a dynamic slice as an address if it can tell the offset from a loop's counter."""

    def program(_, flats):
        def step(start, _):
            return start + 2, function(*sliced(flats, start, arrays))

        return jax.tree.map(lambda each: each[-1], lax.scan(step, 1, length=2)[1])

    return program, ((), behind(3, arrays)), lambda: function(*arrays)


def raveled(function, arrays):
    flats, unravels = zip(
        *(ravel_pytree((np.zeros(1, each.dtype), each)) for each in arrays), strict=True
    )

    def program(_, flats):
        return function(*(undo(flat)[1] for undo, flat in zip(unravels, flats, strict=True)))

    return program, ((), flats), lambda: function(*arrays)


def results_at_an_offset(function, arrays):
    def program(flats, arrays):
        pairs = zip(flats, function(*arrays), strict=True)
        return [lax.dynamic_update_slice(flat, each.ravel(), (1,)) for flat, each in pairs]

    results = jax.eval_shape(function, *arrays)
    flats = [np.zeros(each.size + 1, each.dtype) for each in results]
    return program, (flats, arrays), lambda: behind(1, map(np.asarray, function(*arrays)))


def overlaid(repeat, times, function, arrays):
    """The arguments of the first result's shape are stacked, and that result replaces the last."""
    inside = [index for index, each in enumerate(arrays) if each.shape == SHAPE]
    others = {index: each for index, each in enumerate(arrays) if index not in inside}

    def result(rows, others):
        given = others | {index: rows[row] for row, index in enumerate(inside)}
        return function(*(given[index] for index in sorted(given)))[0]

    def program(stack, others):
        return repeat(lambda stack: stack.at[len(inside) - 1].set(result(stack, others)), stack)

    def expected():
        rows = [arrays[index] for index in inside]
        for _ in range(times):
            rows[-1] = result(rows, others)
        return np.stack(rows)

    return program, (np.stack([arrays[index] for index in inside]), others), expected


def once(step, stack):
    return step(stack)


def fori_loop(step, stack):
    return lax.fori_loop(0, 2, lambda _, stack: step(stack), stack)


def scan(step, stack):
    return lax.scan(lambda stack, _: (step(stack), None), stack, length=2)[0]


OVERLAYS = {
    "donated": functools.partial(overlaid, once, 1),
    "fori_loop": functools.partial(overlaid, fori_loop, 2),
    "scan": functools.partial(overlaid, scan, 2),
}
OFFSETS = {each.__name__: each for each in (static_offset, traced_offset, counted_offset, raveled)}
USES = OVERLAYS | OFFSETS | {"results_at_an_offset": results_at_an_offset}
# A stack of parts has no argument of its result's shape.
CASES = [
    (call, use) for call in CALLS for use in USES if call != "merge-stacked" or use not in OVERLAYS
]


@pytest.mark.parametrize(("call", "use"), CASES)
def test_values(kernels, call, use):
    function, arrays = CALLS[call]
    function = jax.jit(functools.partial(function, implementation=kernels))
    program, arguments, expected = USES[use](function, arrays)
    assert_same(jax.jit(program, donate_argnums=0)(*jax.device_put(arguments)), expected())


@pytest.mark.gpu
def test_odd_offsets_in_a_cuda_graph():
    """Each call has other buffers, so the graph is captured again and gives up its old copies."""
    attend = functools.partial(dot_product_attention, implementation="cuda")
    arrays = [normal(SHAPE, seed=seed) for seed in range(3)]
    graph, kept = (
        jax.jit(
            static_offset(attend, arrays)[0], compiler_options={"xla_gpu_graph_min_graph_size": 1}
        ),
        [],
    )
    for _ in range(4):
        arrays = [np.roll(each, 1) for each in arrays]
        _, arguments, expected = static_offset(attend, arrays)
        kept.append(jax.device_put(arguments))
        assert_same(graph(*kept[-1]), expected())


@pytest.mark.gpu
@pytest.mark.parametrize("repeat", [once, fori_loop, scan])
def test_a_long_output_replaces_its_values(repeat):
    """Early tiles are written long before late ones have read the same rows of the values."""
    attend = jax.jit(
        functools.partial(dot_product_attention, is_causal=True, implementation="cuda")
    )
    query, key, value = stack = normal((3, 16384, 4, 128))
    for _ in range(1 if repeat is once else 2):
        value = attend(query, key, value)

    def step(stack):
        return stack.at[2].set(attend(stack[0], stack[1], stack[2]))

    result = jax.jit(functools.partial(repeat, step), donate_argnums=0)(jnp.asarray(stack))
    np.testing.assert_array_equal(result, np.stack([query, key, value]))


def test_layers_of_a_stacked_pool(kernels):
    query, pools = normal((2, 4, 64)), normal((2, 3, 4, 16, 2, 64), seed=1)
    table, lengths = np.int32([[2, 0], [1, 3]]), np.int32([20, 32])

    def layer(query, pools):
        return paged_attention(query, *pools, table, lengths, implementation=kernels), None

    expected = query
    for pair in zip(*pools, strict=True):
        expected, _ = layer(expected, pair)
    assert_same(jax.jit(functools.partial(lax.scan, layer))(query, tuple(pools))[0], expected)


def compiled(function, *arguments):
    mesh = mesh_of(AxisType.Auto)
    arguments = jax.tree.map(lambda each: array(mesh, each.shape, P(), each.dtype), arguments)
    return Program(function, mesh, *arguments, donate_argnums=0)


def fused_slices(program):
    """The instructions that XLA turns into addresses for a handler."""
    assert 'target="jax_fmha_' in program.text
    fusions = re.findall(r"(?ms)^%dynamic-slice-fusion.*?^}", program.text)
    ours = "".join(each for each in fusions if 'target="jax_fmha_' in each)
    return re.findall(r" ((?:dynamic-|dynamic-update-)?slice)\(", ours)


@needs_kernels
@needs_the_gpu_compiler
@pytest.mark.parametrize(("call", "use"), [case for case in CASES if case[1] not in OFFSETS])
def test_no_result_is_written_into_a_slice(call, use):
    program, arguments, _ = USES[use](*CALLS[call])
    assert "dynamic-update-slice" not in fused_slices(compiled(program, *arguments))


def latent_attention(*arguments):
    return jnp.pad(paged_mla_attention(*arguments, scale=0.1), [(0, 0), (0, 0), (0, 64)])


# A function, and the shapes of its query, of a layer's caches, and of its metadata.
CACHES = {
    "paged": (paged_attention, (8, 8, 128), [(4096, 16, 8, 128)] * 2, [(8, 64), (8,)]),
    "latent": (latent_attention, (8, 16, 576), [(2048, 64, 576)], [(8, 64), (8,)]),
    "dense": (dot_product_attention, (8, 1, 8, 128), [(8, 8192, 8, 128)] * 2, []),
    "packed": (packed_kv_attention, (8, 1, 8, 128), [(8, 4096, 2, 8, 128)], []),
}


@needs_kernels
@needs_the_gpu_compiler
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="older compilers copy slices")
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scan"])
def test_a_layer_of_a_stacked_cache_is_not_copied(kind, is_scanned):
    attend, query, caches, metadata = CACHES[kind]

    def layers(query, caches, metadata):
        def layer(query, caches):
            return attend(query, *caches, *metadata), None

        if is_scanned:
            return lax.scan(layer, query, caches)[0]
        for index in range(3):
            query, _ = layer(query, [each[index] for each in caches])
        return query

    program = compiled(
        layers,
        jax.ShapeDtypeStruct(query, jnp.bfloat16),
        [jax.ShapeDtypeStruct((3, *shape), jnp.bfloat16) for shape in caches],
        [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in metadata],
    )
    assert program.memory.temp_size_in_bytes < 2**26  # A layer's cache has at least 2**27.
