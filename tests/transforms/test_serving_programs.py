"""Ragged and paged calls under vmap, on meshes, and as XLA compiles them for H100s."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_fmha
from jax_fmha import (
    CascadeLevel,
    cascade_attention,
    check_metadata,
    paged_attention,
    paged_mla_attention,
    ragged_attention,
    write_pages,
)
from tests.support.batches import Batch
from tests.support.gpu_compiler import COLLECTIVES, Program, array, mesh_of, needs_the_gpu_compiler
from tests.support.inputs import normal
from tests.support.meshes import MESH_TYPES, use_mesh
from tests.support.programs import assert_same, needs_kernels

LENGTHS = [(20, 600), (1, 33), (0, 0), (9, 9)]
HEADS = P(None, "model")


def pool_spec(layout):
    return P(None, "model") if layout == "HND" else P(None, None, "model")


def serve(pools, query, tokens, table, lengths, offsets, *, page_layout="NHD", implementation=None):
    metadata = {"query_offsets": offsets, "page_layout": page_layout}
    pools = write_pages(pools, (tokens, tokens), table, lengths, **metadata)
    return pools, paged_attention(
        query, *pools, table, lengths, **metadata, implementation=implementation
    )


def serving_arguments(layout="NHD", seed=0):
    batch = Batch(LENGTHS, (8, 4), (16, 16), spare=2, seed=seed)
    *pools, table, lengths = batch.paged(8, layout)
    tokens = normal((len(batch.query), 4, 16), seed=seed)
    return (
        tuple(np.where(np.isnan(pool), np.zeros_like(pool), pool) for pool in pools),
        batch.query,
        tokens,
        table,
        lengths,
        batch.query_offsets,
    )


def train(query, key, value, *offsets, implementation=None):
    attend = functools.partial(ragged_attention, is_causal=True, implementation=implementation)
    out, pull_back = jax.vjp(lambda *inputs: attend(*inputs, *offsets), query, key, value)
    return out, pull_back(out)


def assert_vmap_equals_a_loop(function, axes, first, second):
    arguments = [
        one if axis is None else jax.tree.map(lambda *pair: np.stack(pair), one, other)
        for axis, one, other in zip(axes, first, second, strict=True)
    ]
    second = [
        one if axis is None else other for axis, one, other in zip(axes, first, second, strict=True)
    ]
    expected = jax.tree.map(lambda *pair: np.stack(pair), function(*first), function(*second))
    assert_same(jax.jit(jax.vmap(function, axes))(*arguments), expected)


@pytest.mark.parametrize(
    "axes",
    [(0,) * 6, (None, 0, None, None, None, None), (None, None, None, 0, 0, 0)],
    ids=["all", "query", "metadata"],
)
def test_vmap_of_serving(implementation, axes):
    first, second = serving_arguments(), list(serving_arguments(seed=5))
    second[4:] = np.minimum(second[4], 500), np.minimum(second[5], 25)
    assert_vmap_equals_a_loop(
        functools.partial(serve, implementation=implementation), axes, first, second
    )


@pytest.mark.parametrize(
    "axes",
    [(0,) * 5, (0, None, None, None, None), (None, None, None, 0, 0)],
    ids=["all", "query", "offsets"],
)
def test_vmap_of_ragged_training(implementation, axes):
    first, second = Batch(LENGTHS), Batch(LENGTHS[::-1], seed=5)
    assert_vmap_equals_a_loop(
        functools.partial(train, implementation=implementation),
        axes,
        first.ragged(),
        second.ragged(),
    )


@MESH_TYPES
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
def test_serving_with_sharded_heads(on_cpu_devices, types, layout, manual):
    function = functools.partial(serve, page_layout=layout, implementation=on_cpu_devices)
    arguments, specs = serving_arguments(layout), (pool_spec(layout), HEADS, HEADS, P(), P(), P())
    expected = function(*arguments)
    with use_mesh(types):
        if manual:
            function = jax.shard_map(function, in_specs=specs, out_specs=specs[:2])
        results = jax.jit(function)(*map(jax.device_put, arguments, specs))
    assert_same(results, expected)


@MESH_TYPES
@pytest.mark.parametrize("key_heads", [4, 2])
def test_decoding_with_a_sharded_batch(on_cpu_devices, types, key_heads):
    batch = Batch([(1, keys) for keys in (600, 0, 33, 9)], (8, key_heads), (16, 16))
    pools = pool_spec("NHD") if key_heads == 4 else P()
    specs = (P("data", "model"), pools, pools, P("data"), P("data"))
    attend = functools.partial(paged_attention, return_lse=True, implementation=on_cpu_devices)
    with use_mesh(types):
        results = jax.jit(attend)(*map(jax.device_put, (batch.query, *batch.paged(8)), specs))
    batch.assert_attention(results, is_causal=True)


@MESH_TYPES
@pytest.mark.parametrize("manual", [False, True], ids=["jit", "shard_map"])
def test_ragged_training_with_sharded_heads(on_cpu_devices, types, manual):
    function = functools.partial(train, implementation=on_cpu_devices)
    arguments, specs = Batch(LENGTHS, (8, 4), (16, 16), spare=2).ragged(), (HEADS,) * 3 + (P(),) * 2
    expected = function(*arguments)
    with use_mesh(types):
        if manual:
            function = jax.shard_map(function, in_specs=specs, out_specs=HEADS)
        results = jax.jit(function)(*map(jax.device_put, arguments, specs))
    assert_same(results, expected)


@MESH_TYPES
def test_a_cascade_with_sharded_heads(on_cpu_devices, types):
    pools, query, _, table, lengths, offsets = serving_arguments()
    levels = [CascadeLevel([0, 30], table[:1], [100]), CascadeLevel(offsets, table, lengths)]
    attend = jax.jit(
        functools.partial(cascade_attention, levels=levels, implementation=on_cpu_devices)
    )
    expected = attend(query, *pools)
    with use_mesh(types):
        assert_same(
            attend(jax.device_put(query, HEADS), *jax.device_put(pools, pool_spec("NHD"))), expected
        )


@needs_kernels
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_export(platform):
    arguments = serving_arguments()
    exported = jax.export.export(
        jax.jit(serve), platforms=("cpu", "cuda"), disabled_checks=jax_fmha.EXPORT_DISABLED_CHECKS
    )(*arguments)
    assert_same(
        exported.call(*jax.device_put(arguments, jax.devices(platform)[0])), serve(*arguments)
    )


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_lengths():
    pools, query, tokens, table, lengths, offsets = serving_arguments()
    graph = jax.jit(serve, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    plain = jax.jit(serve, compiler_options={"xla_gpu_enable_command_buffer": ""})
    for longest in (600, 20, 300):
        arguments = (pools, query, tokens, table, np.minimum(lengths, longest), offsets)
        assert jnp.array_equal(graph(*arguments)[1], plain(*arguments)[1])


def test_other_modes(implementation):
    arguments, ragged = serving_arguments(), Batch(LENGTHS).ragged()

    def both():
        return serve(*arguments, implementation=implementation), train(
            *ragged, implementation=implementation
        )

    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        results = both()
    assert_same(results, both())


def layers(pools, query, tokens, table, lengths, offsets, **options):
    def layer(carry, index):
        pools, query = carry
        return serve(pools, query, tokens, table + index * 4096, lengths, offsets, **options), None

    return jax.lax.scan(layer, (pools, query), jnp.arange(4))[0]


def large_arguments(make, layout, has_offsets, dtype=jnp.bfloat16):
    pool = make(
        (16384, 8, 16, 128) if layout == "HND" else (16384, 16, 8, 128), pool_spec(layout), dtype
    )
    rows = 256 if has_offsets else 32
    query, tokens = (make((rows, heads, 128), HEADS, dtype) for heads in (32, 8))
    metadata = [make(shape, P(), jnp.int32) for shape in ((32, 64), (32,), (33,))]
    return (pool, pool), query, tokens, *metadata[:2], metadata[2] if has_offsets else None


@needs_kernels
@needs_the_gpu_compiler
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("has_offsets", [True, False])
def test_a_donated_pool_is_never_copied(axis_type, layout, has_offsets):
    mesh = mesh_of(axis_type)
    arguments = large_arguments(functools.partial(array, mesh), layout, has_offsets)
    program = Program(
        functools.partial(layers, page_layout=layout), mesh, *arguments, donate_argnums=0
    )
    pool_bytes = math.prod(arguments[0][0].shape) * 2 // 4
    assert len(program.calls("forward")) == 1
    assert not program.has(*COLLECTIVES)
    assert program.memory.alias_size_in_bytes == 2 * pool_bytes
    assert program.memory.temp_size_in_bytes < pool_bytes / 4


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("has_offsets", [True, False])
def test_the_xla_implementation_copies_no_pool_either(layout, has_offsets):
    arguments = large_arguments(
        lambda shape, _, dtype: jax.ShapeDtypeStruct(shape, dtype), layout, has_offsets, jnp.float32
    )
    function = functools.partial(layers, page_layout=layout, implementation="xla")
    memory = jax.jit(function, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < math.prod(arguments[0][0].shape)


@needs_kernels
def test_on_one_device_the_table_is_not_repeated_for_each_head():
    arguments = large_arguments(
        lambda shape, _, dtype: jax.ShapeDtypeStruct(shape, dtype), "NHD", True
    )
    text = jax.jit(serve).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "tensor<1x1x32x64xi32>" in text
    assert "tensor<8x1x32x64xi32>" not in text


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(
    "axes",
    [(0,) * 6, (None, None, 0, None, None, None), (None, None, None, None, 0, None)],
    ids=["all", "tokens", "lengths"],
)
def test_vmap_over_an_explicit_axis(on_cpu_devices, layout, axes):
    function = functools.partial(serve, page_layout=layout, implementation=on_cpu_devices)
    arguments = serving_arguments(layout)
    expected = jax.tree.map(lambda result: np.stack([result] * 2), function(*arguments))
    with use_mesh((AxisType.Explicit,) * 2):
        stacked = [
            argument
            if axis is None
            else jax.tree.map(
                lambda each: jax.device_put(np.stack([each] * 2), P("data")), argument
            )
            for axis, argument in zip(axes, arguments, strict=True)
        ]
        results = jax.jit(jax.vmap(function, axes))(*stacked)
    assert_same(results, expected)


@needs_kernels
@needs_the_gpu_compiler
def test_replicated_queries_go_to_the_pools():
    mesh = mesh_of(AxisType.Explicit)
    pools, _, _, table, lengths, _ = large_arguments(functools.partial(array, mesh), "NHD", False)
    program = Program(
        paged_attention, mesh, array(mesh, (32, 32, 128), P()), *pools, table, lengths
    )
    assert program.memory.temp_size_in_bytes < 2**25


@pytest.mark.parametrize("is_latent", [False, True])
def test_an_eager_call_only_passes_the_pools_on(is_latent):
    (pool, _), query, _, table, lengths, _ = serving_arguments()

    def step(pool):
        check_metadata(pool, table, lengths)
        pool = write_pages(pool, np.ones((4, *pool.shape[2:]), pool.dtype), table, lengths)
        if is_latent:
            return paged_mla_attention(query[:4], pool, table, lengths, scale=1.0, value_dim=8)
        return paged_attention(query[:4], pool, pool, table, lengths)

    pool = pool[:, :, 0] if is_latent else pool
    makers = [
        each.primitive.name
        for each in jax.make_jaxpr(step)(pool).eqns
        if any(result.aval.size == pool.size for result in each.outvars)
    ]
    assert makers == ["jit"]  # It does the writing.


def test_checkify_around_decoding(implementation):
    pools, query, _, table, lengths, _ = serving_arguments()

    def decode(table, lengths):
        check_metadata(pools, table, lengths)
        return paged_attention(query[:4], *pools, table, lengths, implementation=implementation)

    error, out = jax.jit(checkify.checkify(decode))(table, lengths)
    assert error.get() is None
    assert_same(out, decode(table, lengths))


def test_the_xla_implementation_decodes_a_large_batch_in_little_memory():
    query, pool = (
        jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((4096, 32, 128), (64, 16, 8, 128))
    )
    table, lengths = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((4096, 64), (4096,)))
    decode = jax.jit(functools.partial(paged_attention, implementation="xla"))
    memory = decode.lower(query, pool, pool, table, lengths).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * 4 * query.size
