"""What XLA makes of sharded programs for H100s: the right calls, and no copies or collectives."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from jax_fmha import (
    RESIDUAL_NAME,
    dot_product_attention,
    merge_state,
    merge_states,
    packed_kv_attention,
    packed_qkv_attention,
    paged_mla_attention,
    ring_attention,
    sage_attention,
    write_pages,
)
from jax_fmha.flax import MultiHeadAttention
from tests.support.gpu_compiler import COLLECTIVES, Program, array, h100s, mesh_of
from tests.support.programs import needs_kernels

pytestmark = [
    needs_kernels,
    pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin"),
]

BATCH_AND_HEADS = P("data", None, "model")
attend = functools.partial(dot_product_attention, is_causal=True, return_lse=True)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return mesh_of(request.param)


def inputs(mesh, key_heads=8, key_spec=BATCH_AND_HEADS):
    key = array(mesh, (4, 1024, key_heads, 128), key_spec)
    return array(mesh, (4, 1024, 32, 128), BATCH_AND_HEADS), key, key


# Shapes are [batch, KV heads, shared, tokens, group, size] and the same without the group.
ONE_SHARD = [(2, 2, 1, 1024, 4, 128), (2, 2, 1, 1024, 128), (2, 2, 1, 1024, 128)]


def test_batch_and_heads(mesh):
    program = Program(attend, mesh, *inputs(mesh))
    assert program.calls("forward") == [ONE_SHARD]
    program.assert_only_custom_calls()


def test_plain_jax_keeps_the_sharding_where_it_skips_blocks(mesh):
    def loss(*arrays):
        return attend(*arrays, implementation="xla")[0].astype(jnp.float32).sum()

    arrays = [array(mesh, (2, 4096, 4, 64), BATCH_AND_HEADS)] * 3
    assert not Program(jax.grad(loss, (0, 1, 2)), mesh, *arrays).has(*COLLECTIVES)


def test_lengths_follow_their_batch(mesh):
    def with_lengths(query, key, value, lengths):
        return attend(query, key, value, key_value_seq_lengths=lengths)

    program = Program(with_lengths, mesh, *inputs(mesh), array(mesh, (4,), P(), jnp.int32))
    assert program.calls("forward") == [[*ONE_SHARD, (2, 2 if mesh.auto_axes else 1, 1)]]
    assert not program.has(*COLLECTIVES, "copy", "transpose")


@pytest.mark.parametrize("manual", [{"data", "model"}, {"model"}], ids=["manual", "partly"])
def test_shard_map(mesh, manual):
    spec = P("data" if "data" in manual else None, None, "model")
    sharded = jax.shard_map(attend, in_specs=spec, out_specs=spec, axis_names=manual)
    program = Program(sharded, mesh, *inputs(mesh))
    assert program.calls("forward") == [ONE_SHARD]
    program.assert_only_custom_calls()


@pytest.mark.parametrize("key_heads", [1, 2])
def test_fewer_key_heads_than_devices(key_heads):
    mesh = mesh_of(AxisType.Explicit)
    program = Program(attend, mesh, *inputs(mesh, key_heads, P("data")))
    assert program.calls("forward") == [[(2, 1, 1, 1024, 8, 128), *[(2, 1, 1, 1024, 128)] * 2]]
    assert not program.has(*COLLECTIVES)


def test_vmap_is_one_call(mesh):
    name = "data" if mesh.auto_axes else None
    program = Program(jax.vmap(attend, spmd_axis_name=name), mesh, *inputs(mesh))
    assert program.calls("forward") == [ONE_SHARD]
    program.assert_only_custom_calls()


def test_vmap_neither_copies_shared_keys_nor_gathers_queries(mesh):
    mapped = jax.vmap(attend, (0, None, None), spmd_axis_name="data" if mesh.auto_axes else None)
    key = array(mesh, (1024, 8, 128), P(None, "model"))
    program = Program(mapped, mesh, array(mesh, (16, 512, 32, 128), BATCH_AND_HEADS), key, key)
    [[query_shape, key_shape, _]] = program.calls("forward")
    assert (query_shape[-5:], key_shape[-4:]) == ((2, 8, 512, 4, 128), (2, 1, 1024, 128))
    program.assert_only_custom_calls()


def test_merging(mesh):
    spec = P(None, "data", "model")
    outs, lses = array(mesh, (5, 64, 32, 128), spec), array(mesh, (5, 64, 32), spec, jnp.float32)
    program = Program(merge_states, mesh, outs, lses)
    assert program.calls("merge") == [[(32, 8, 5, 128), (32, 8, 5)]]
    program.assert_only_custom_calls()


def test_merging_in_place():
    mesh, spec = mesh_of(AxisType.Explicit), P("data", "model")
    state = array(mesh, (64, 32, 128), spec), array(mesh, (64, 32), spec, jnp.float32)
    program = Program(merge_state, mesh, *state, *state, donate_argnums=(0, 1))
    program.assert_only_custom_calls()
    assert program.memory.temp_size_in_bytes < 1024


def training_step(attend):
    def step(query, key, value, cotangent):
        return jax.vjp(lambda *inputs: attend(*inputs)[0], query, key, value)[1](cotangent)

    return step


@pytest.mark.parametrize(
    "manual", [None, {"data", "model"}, {"model"}], ids=["jit", "manual", "partly"]
)
def test_gradients(mesh, manual):
    function = attend
    if manual:
        spec = P("data" if "data" in manual else None, None, "model")
        function = jax.shard_map(attend, in_specs=spec, out_specs=spec, axis_names=manual)
    query, key = (array(mesh, (4, 16384, heads, 128), BATCH_AND_HEADS) for heads in (32, 8))
    program = Program(training_step(function), mesh, query, key, key, query)
    [forward], [backward] = program.calls("forward"), program.calls("backward")
    assert forward == backward[:3] == [(2, 2, 1, 16384, 4, 128), *[(2, 2, 1, 16384, 128)] * 2]
    program.assert_only_custom_calls()


def test_gradients_with_few_key_heads_do_not_gather_queries():
    mesh = mesh_of(AxisType.Explicit)
    query, key, value = inputs(mesh, 2, P("data"))
    program = Program(training_step(attend), mesh, query, key, value, query)
    assert program.calls("backward")[0][0] == (2, 1, 1, 1024, 8, 128)
    assert not program.has("all-to-all", "collective-permute")


def test_a_training_step_of_128k_tokens_fits_in_16_gb():
    mesh = mesh_of(AxisType.Auto)
    query, key = (array(mesh, (1, 2**17, heads, 128), P()) for heads in (32, 8))
    out_low = 2 * query.size
    assert Program(training_step(attend), mesh, query, key, key, query).total_bytes < 8e9 + out_low


@pytest.mark.parametrize(("names", "forward_calls"), [((), 2), ((RESIDUAL_NAME,), 1)])
def test_a_checkpoint_that_saves_the_residuals_runs_one_forward_pass(mesh, names, forward_calls):
    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(*names))
    def layer(query, key, value):
        return jnp.sin(attend(jnp.tanh(query), key, value)[0])

    step = jax.value_and_grad(lambda *inputs: layer(*inputs).sum(), (0, 1, 2))
    program = Program(step, mesh, *inputs(mesh))
    assert (len(program.calls("forward")), len(program.calls("backward"))) == (forward_calls, 1)


@pytest.mark.parametrize(
    ("function", "shapes", "spec"),
    [
        (packed_qkv_attention, [(4, 512, 3, 8, 64)], P("data", None, None, "model")),
        (functools.partial(packed_qkv_attention, layout="grouped"), [(4, 512, 8, 6, 64)], None),
        (packed_kv_attention, [(4, 512, 32, 64), (4, 512, 2, 8, 64)], P("data")),
    ],
    ids=["stacked", "grouped", "key-value"],
)
def test_packed_inputs_are_read_in_place(mesh, function, shapes, spec):
    arrays = [array(mesh, shape, spec or BATCH_AND_HEADS) for shape in shapes]
    program = Program(function, mesh, *arrays)
    assert len(program.calls("forward")[0]) == len(shapes)
    program.assert_only_custom_calls()


def test_a_donated_pool_of_latents_stays_in_place():
    def step(pool, query, tokens, table, lengths):
        pool = write_pages(pool, tokens, table, lengths)
        return pool, paged_mla_attention(query, pool, table, lengths, scale=0.1)

    mesh = mesh_of(AxisType.Explicit)
    pool, tokens = array(mesh, (2**14, 64, 576), P()), array(mesh, (8, 576), P())
    query = array(mesh, (8, 128, 576), P(None, "model"))
    metadata = [array(mesh, shape, P(), jnp.int32) for shape in ((8, 100), (8,))]
    program = Program(step, mesh, pool, query, tokens, *metadata, donate_argnums=0)
    assert not program.has(*COLLECTIVES)
    assert program.memory.temp_size_in_bytes < 2**28  # The pool has over 2**30.


def test_sage_quantizes_its_shards_where_they_lie(mesh):
    program = Program(sage_attention, mesh, *inputs(mesh))
    shapes = sorted(operands[0] for operands in program.calls("quantize"))
    assert shapes == [(2, 2, 4, 1024, 128), (2, 2, 1024, 128), (2, 2, 1024, 128)]
    assert not program.has(*COLLECTIVES)
    # The inputs in 8 bits take 3 MiB. A copy of the query, or float32 keys, would take 2 more.
    assert program.memory.temp_size_in_bytes < 4 * 2**20


def test_an_e4m3_output_takes_no_pass_of_its_own(mesh):
    def step(query, key, value, scale):
        return attend(query, key, value, out_dtype=query.dtype, out_scale=scale)

    narrow = [each.update(dtype=jnp.float8_e4m3fn) for each in inputs(mesh)]
    program = Program(step, mesh, *narrow, array(mesh, (32,), P(), jnp.float32))
    assert not program.has(*COLLECTIVES)
    assert "f32[2,2,1,1024,4,128]" not in program.text
    assert len(program.calls("forward")) == 1


@pytest.mark.parametrize("shape", [(1, 8), (64, 1), (1, 1)], ids=str)
def test_a_broadcast_bias_its_gradient_and_a_mask_are_not_expanded(mesh, shape):
    def step(query, bias, mask):
        def loss(bias):
            return dot_product_attention(query, query, query, bias, mask).astype(jnp.float32).sum()

        return jax.grad(loss)(bias)

    spec = P(*(name if size > 1 else None for name, size in zip(mesh.shape, shape, strict=True)))
    bias, mask = (array(mesh, (*shape, 4096, 4096), spec, dtype) for dtype in (jnp.float32, bool))
    program = Program(step, mesh, array(mesh, (64, 4096, 8, 8), BATCH_AND_HEADS), bias, mask)
    assert not program.has("all-gather", "all-to-all", "collective-permute")
    for operands in program.calls("forward") + program.calls("backward"):
        [pairs] = [each for each in operands if each[-2:] == (4096, 4096)]
        assert operands[0][:2] == (32, 2)
        if mesh.explicit_axes:
            assert pairs[:2] == bias.sharding.shard_shape(bias.shape)[:2]
        elif shape[0] == 1:
            assert pairs[0] <= mesh.size // mesh.shape["data"]


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_a_ring_trains_on_a_million_tokens_in_24_gb(layout):
    mesh, spec = Mesh(h100s(), ("ring",), (AxisType.Explicit,)), P(None, "ring")
    options = {"axis_name": "ring", "layout": layout, "is_causal": True}
    ring = jax.shard_map(
        functools.partial(ring_attention, **options), in_specs=spec, out_specs=spec
    )

    def step(query, key, value, cotangent):
        out, pull_back = jax.vjp(ring, query, key, value)
        return out, pull_back(cotangent)

    query, key = (array(mesh, (1, 2**20, heads, 128), spec) for heads in (32, 8))
    program = Program(step, mesh, query, key, key, query)
    print(f"{layout}: {program.total_bytes / 1e9:.1f} GB")
    assert program.total_bytes < 24e9
    assert program.has(*COLLECTIVES) == ["collective-permute"]
    assert program.calls("backward")


def test_flax_decodes_in_place_with_a_length_and_no_mask():
    mesh = mesh_of(AxisType.Auto)

    def make():
        layer = MultiHeadAttention(8, 512, dtype=jnp.bfloat16, decode=True, rngs=nnx.Rngs(0))
        layer.init_cache((4, 2**16, 512))
        return layer

    def step(state, token):
        layer = nnx.merge(graph, state)
        return layer(token), nnx.state(layer)

    graph, state = nnx.split(nnx.eval_shape(make))
    state = jax.tree.map(lambda each: array(mesh, each.shape, P(), each.dtype), state)
    program = Program(step, mesh, state, array(mesh, (4, 1, 512), P()), donate_argnums=0)
    [[_, key, value, position]] = program.calls("forward")
    assert (key[-2], value[-2], len(position)) == (2**16, 2**16, 3)
    assert program.memory.temp_size_in_bytes < 2**25  # A cache has 2**28.
