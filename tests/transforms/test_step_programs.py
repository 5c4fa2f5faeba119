"""`append_and_attend` under transforms, and pools of every layout as XLA compiles for them."""

import concurrent.futures
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_fmha
from jax_fmha import CascadeLevel, Quantized, append_and_attend, cascade_attention, write_pages
from tests.support import caches
from tests.support.batches import Batch
from tests.support.caches import HEAD_AXES, LAYOUTS, assert_same_bits, rotary_tables
from tests.support.gpu_compiler import (
    COLLECTIVES,
    Program,
    array,
    h100s,
    mesh_of,
    needs_the_gpu_compiler,
)
from tests.support.inputs import normal
from tests.support.meshes import MESH_TYPES, use_mesh
from tests.support.programs import assert_same, needs_kernels

HEADS, ROTARY, PAGES = P(None, "model"), rotary_tables(1024, 16), 16384


def pool_spec(layout):
    """Also that of scales by token."""
    return P(*[None] * (HEAD_AXES[layout] % (4 + layout.startswith("2"))), "model")


def step(pools, query, tokens, table, lengths, offsets=None, **options):
    arrays = query, tokens, -tokens, pools, table, lengths
    return append_and_attend(*arrays, rotary=ROTARY, query_offsets=offsets, **options)


def in_parts(pools, query, tokens, table, lengths, offsets, page_layout, implementation=None):
    layout = {"page_layout": page_layout}
    pools = write_pages(pools, (tokens, -tokens), table, lengths, query_offsets=offsets, **layout)
    pair = (pools, None) if "2" in page_layout else pools
    levels = [CascadeLevel([0, 256], table[:1], [64]), CascadeLevel(offsets, table, lengths)]
    return cascade_attention(query, *pair, levels, implementation=implementation, **layout), pools


def arguments_of(layout="NHD", cache=None, seed=0):
    batch = Batch([(1, keys) for keys in (900, 33, 0, 9)], (8, 4), (16, 16), seed=seed)
    *pools, table, lengths = caches.paged(batch, 8, layout, cache)
    pools = pools[0] if "2" in layout else tuple(pools)
    return pools, batch.query, normal((4, 4, 16), seed=seed), table, lengths


def assert_same_step(actual, expected):
    assert_same(actual[0], expected[0])
    assert_same_bits(actual[1], expected[1])


@pytest.mark.parametrize(
    "axes",
    [(0,) * 5, (None, 0, None, None, None), (None, None, 0, None, None), (*[None] * 4, 0)],
    ids=["all", "query", "tokens", "lengths"],
)
def test_vmap(implementation, axes):
    function = functools.partial(step, implementation=implementation)
    first, other = arguments_of(), list(arguments_of(seed=5))
    other[3:] = first[3], np.minimum(first[4], 500)
    other[0] = jax.tree.map(np.negative, first[0])
    second = [a if axis is None else b for axis, a, b in zip(axes, first, other, strict=True)]

    def stacked(*trees):
        return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)

    mapped = [
        a if axis is None else stacked(a, b) for axis, a, b in zip(axes, first, other, strict=True)
    ]
    expected = stacked(function(*first), function(*second))
    assert_same_step(jax.jit(jax.vmap(function, axes))(*mapped), expected)


@MESH_TYPES
@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded_heads(on_cpu_devices, types, layout, manual):
    function = functools.partial(step, page_layout=layout, implementation=on_cpu_devices)
    arguments = arguments_of(layout, "int8 by token" if "H" in layout[:2] else None)
    specs, expected = (pool_spec(layout), HEADS, HEADS, P(), P()), function(*arguments)
    with use_mesh(types):
        if manual:
            function = jax.shard_map(function, in_specs=specs, out_specs=(HEADS, specs[0]))
        results = jax.jit(function)(*map(jax.device_put, arguments, specs))
    assert_same_step(results, expected)


@MESH_TYPES
def test_sequences_sharded_over_one_pool(on_cpu_devices, types):
    """Every device's copy of the pool must get every sequence's token."""
    function = functools.partial(step, implementation=on_cpu_devices)
    arguments, rows = arguments_of(), P("data", "model")
    specs, expected = (pool_spec("NHD"), rows, rows, P("data"), P("data")), function(*arguments)
    with use_mesh(types):
        results = jax.jit(function)(*map(jax.device_put, arguments, specs))
    assert_same_step(results, expected)
    for shard in results[1][0].addressable_shards:
        assert_same_bits(shard.data, np.asarray(expected[1][0])[shard.index])


@needs_kernels
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_export_with_any_number_of_sequences(platform):
    arguments = arguments_of("2HND", "e4m3 by token")
    function = functools.partial(step, page_layout="2HND")
    shapes = jax.export.symbolic_args_specs(arguments, ("p, ...", *["b, ..."] * 4))
    exported = jax.export.export(
        jax.jit(function),
        platforms=("cpu", "cuda"),
        disabled_checks=jax_fmha.EXPORT_DISABLED_CHECKS,
    )(*shapes)
    exported = jax.export.deserialize(exported.serialize())
    results = exported.call(*jax.device_put(arguments, jax.devices(platform)[0]))
    assert_same(results[0], function(*arguments)[0])


def test_rotary_tables_are_serialized_with_their_pairing():
    arguments = normal((3, 2, 16)), rotary_tables(8, 16, interleaved=True), np.arange(3)
    exported = jax.export.export(jax.jit(jax_fmha.apply_rotary))(*arguments)
    restored = jax.export.deserialize(exported.serialize())
    assert_same(restored.call(*arguments), jax_fmha.apply_rotary(*arguments))


@pytest.mark.gpu
def test_graphs_replay_with_new_lengths_in_several_threads():
    pools, query, tokens, table, lengths = arguments_of()
    graph = jax.jit(step, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    plain = jax.jit(step, compiler_options={"xla_gpu_enable_command_buffer": ""})

    def compare(longest):
        arguments = pools, query, tokens, table, np.minimum(lengths, longest)
        assert_same_bits(graph(*arguments), plain(*arguments))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(compare, [900, 20, 600, 300] * 25))


def layers(function, pools, query, *others, **options):
    def layer(carry, index):
        tokens, table, *metadata = others
        return function(*carry, tokens, table + index * 4096, *metadata, **options)[::-1], None

    return jax.lax.scan(layer, (pools, query), jnp.arange(4))[0]


def large_arguments(make, layout, dtype, *, has_offsets, is_by_token=False):
    sizes = {"2NHD": (2, 16, 8), "2HND": (2, 8, 16), "NH2D": (16, 16), "HND": (8, 16)}
    shape = (8, PAGES, 16) if layout == "HPND" else (PAGES, *sizes.get(layout, (16, 8)))
    pool = make((*shape, 128), pool_spec(layout), jnp.int8 if is_by_token else dtype)
    if is_by_token:
        pool = Quantized(pool, make(shape, pool_spec(layout), jnp.float32), block_size=1)
    query, tokens = (make((256 if has_offsets else 32, n, 128), HEADS, dtype) for n in (32, 8))
    metadata = [make(shape, P(), jnp.int32) for shape in ((32, 64), (32,), (33,))]
    return pool if "2" in layout else (pool, pool), query, tokens, *metadata[: 2 + has_offsets]


def bytes_of(pools):
    return sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(pools))


@needs_kernels
@needs_the_gpu_compiler
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("function", "axis_type", "has_offsets", "is_by_token"),
    [
        pytest.param(step, AxisType.Auto, False, False, id="decoding"),
        pytest.param(step, AxisType.Explicit, True, True, id="mixed"),
        pytest.param(in_parts, AxisType.Auto, True, True, id="parts-auto"),
        pytest.param(in_parts, AxisType.Explicit, True, False, id="parts-explicit"),
    ],
)
def test_no_pool_is_copied(layout, function, axis_type, has_offsets, is_by_token):
    mesh = mesh_of(axis_type)
    make, how = functools.partial(array, mesh), {"has_offsets": has_offsets}
    arguments = large_arguments(make, layout, jnp.bfloat16, is_by_token=is_by_token, **how)
    serve = functools.partial(layers, function, page_layout=layout)
    program, own = Program(serve, mesh, *arguments, donate_argnums=0), bytes_of(arguments[0]) // 4
    assert function is in_parts or len(program.calls("forward")) == 1
    assert not program.has(*COLLECTIVES)
    assert program.memory.alias_size_in_bytes == own
    assert program.memory.temp_size_in_bytes < own / 4


@needs_kernels
@needs_the_gpu_compiler
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("how", ["one device", "shard_map", "explicit"])
def test_without_the_partitioner_the_kernels_do_the_writing(layout, how):
    devices = np.reshape(h100s()[: 1 if how == "one device" else 4], (1, -1))
    axis_type = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.sharding.Mesh(devices, ("data", "model"), (axis_type,) * 2)
    make = functools.partial(array, mesh)
    arguments = large_arguments(make, layout, jnp.bfloat16, has_offsets=False, is_by_token=True)
    serve = functools.partial(layers, step, page_layout=layout)
    if how == "shard_map":
        specs = pool_spec(layout), HEADS, HEADS, P(), P()
        serve = jax.shard_map(serve, in_specs=specs, out_specs=specs[:2])
    program = Program(serve, mesh, *arguments, donate_argnums=0)
    assert "updated_pools" in program.text
    assert not program.has("scatter", *COLLECTIVES)
    assert program.memory.temp_size_in_bytes < bytes_of(arguments[0]) / mesh.size / 64


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_xla_implementation_copies_no_pool_either(layout):
    def make(shape, _, dtype):
        return jax.ShapeDtypeStruct(shape, dtype)

    arguments = large_arguments(make, layout, jnp.float32, has_offsets=False)
    serve = functools.partial(layers, step, page_layout=layout, implementation="xla")
    memory = jax.jit(serve, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < bytes_of(arguments[0]) / 8
