"""The numbers on a mesh of eight CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_fmha import dot_product_attention, merge_state, merge_states, merge_states_across
from tests.support.inputs import attention_inputs, cotangents_for, states
from tests.support.meshes import AUTO, BATCH_AND_HEADS, EXPLICIT, MESH_TYPES, place, use_mesh
from tests.support.programs import assert_same
from tests.support.reference import assert_attention, assert_gradients, assert_merged

LENGTHS = np.array([48, 0, 17, 30])


@pytest.fixture
def attend(on_cpu_devices):
    def attend(query, key, value, lengths=None, **options):
        options = {"is_causal": True, "return_lse": True, **options}
        return dot_product_attention(
            query,
            key,
            value,
            key_value_seq_lengths=lengths,
            implementation=on_cpu_devices,
            **options,
        )

    return attend


@MESH_TYPES
@pytest.mark.parametrize(
    ("heads", "query_spec", "key_spec"),
    [
        ((8, 4), BATCH_AND_HEADS, BATCH_AND_HEADS),
        ((8, 2), BATCH_AND_HEADS, P("data")),
        ((12, 3), BATCH_AND_HEADS, P()),
        ((8, 1), P(None, None, ("data", "model")), P()),
        ((8, 4), P("data", "model"), P("model", "data")),
        ((8, 4), P(), BATCH_AND_HEADS),
        ((8, 4), P(None, None, None, "model"), P(None, None, "model", "data")),
    ],
    ids=["batch-heads", "few-heads", "odd-heads", "one-head", "tokens", "keys-only", "head-size"],
)
def test_attention_under_jit(attend, types, heads, query_spec, key_spec):
    inputs = attention_inputs((4,), 48, heads=heads, sizes=(16, 16))
    with use_mesh(types):
        placed = place((*inputs, LENGTHS), (query_spec, key_spec, key_spec, P()))
        results = jax.jit(attend)(*placed)
        assert jax.typeof(results[0]).sharding.spec[:3] == jax.typeof(placed[0]).sharding.spec[:3]
    assert_attention(results, *inputs, is_causal=True, key_value_seq_lengths=LENGTHS)


@pytest.mark.parametrize("spec", [BATCH_AND_HEADS, P(None, "model"), P()], ids=str)
def test_an_eager_call_without_a_mesh_context(attend, spec):
    inputs = attention_inputs((4,), 48, heads=(8, 4), sizes=(16, 16))
    with use_mesh((EXPLICIT, EXPLICIT)):
        placed = place(inputs, [spec] * 3)
    results = attend(*placed, LENGTHS)
    assert results[0].sharding.is_equivalent_to(placed[0].sharding, 4)
    assert_attention(results, *inputs, is_causal=True, key_value_seq_lengths=LENGTHS)


def test_uneven_shards(attend):
    inputs = attention_inputs((3,), 48, heads=(6, 3), sizes=(16, 16))

    def constrained(*inputs):
        return attend(*jax.lax.with_sharding_constraint(inputs, BATCH_AND_HEADS), LENGTHS[:3])

    with use_mesh((AUTO, AUTO)):
        results = jax.jit(constrained)(*inputs)
    assert_attention(results, *inputs, is_causal=True, key_value_seq_lengths=LENGTHS[:3])


@MESH_TYPES
@pytest.mark.parametrize("shared", [False, True])
def test_vmap_over_a_sharded_axis(attend, types, shared):
    query, key, value = attention_inputs((4,), 48, heads=(8, 4), sizes=(16, 16))
    inputs = (query, key[0], value[0]) if shared else (query, key, value)
    axis, key_spec = (None, P(None, "model")) if shared else (0, BATCH_AND_HEADS)
    with use_mesh(types):
        mapped = jax.vmap(
            attend, (0, axis, axis), spmd_axis_name="data" if types[0] == AUTO else None
        )
        results = jax.jit(mapped)(*place(inputs, (BATCH_AND_HEADS, key_spec, key_spec)))
    key, value = (np.broadcast_to(array, key.shape) for array in inputs[1:])
    assert_attention(results, query, key, value, is_causal=True)


@pytest.mark.parametrize("types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT)], ids=["auto", "explicit"])
@pytest.mark.parametrize("manual", [{"data", "model"}, {"model"}], ids=["manual", "partly"])
def test_scan_inside_shard_map_with_replicated_keys(attend, types, manual):
    inputs = attention_inputs((4,), 48, heads=(8, 1), sizes=(16, 16))

    def two_layers(query, key, value):
        return jax.lax.scan(lambda query, _: attend(query, key, value), query, length=2)[0]

    batch = "data" if "data" in manual else None
    specs = (P(batch, None, "model"), P(batch), P(batch))
    with use_mesh(types):
        sharded = jax.shard_map(two_layers, in_specs=specs, out_specs=specs[0], axis_names=manual)
        out = jax.jit(sharded)(*place(inputs, (BATCH_AND_HEADS, P("data"), P("data"))))
    assert_same(out, two_layers(*inputs))


def test_keys_split_across_devices(attend):
    inputs = attention_inputs((2,), 48, 64, sizes=(16, 16))

    def split(query, key, value):
        position = -jax.lax.axis_index("model") * key.shape[1]
        state = attend(query, key, value, first_query_position=position, out_dtype=jnp.float32)
        out, lse = merge_states_across(*state, "model")
        return out.astype(query.dtype), lse

    specs = (P("data"), P("data", "model"), P("data", "model"))
    with use_mesh((EXPLICIT, EXPLICIT)):
        results = jax.jit(jax.shard_map(split, in_specs=specs, out_specs=P("data")))(
            *place(inputs, specs)
        )
    assert_attention(results, *inputs, is_causal=True)


def test_merging_across_devices_and_its_gradient():
    outs, lses = states((4, 6, 2, 8), jnp.float32)

    def gradient(merge):
        def loss(outs, lses):
            out, lse = merge(outs, lses)
            return (out**2).sum() + jnp.where(lse > -jnp.inf, lse, 0).sum()

        return jax.jit(jax.grad(loss, (0, 1)))

    expected = gradient(functools.partial(merge_states, implementation="xla"))(outs, lses)
    with use_mesh((AUTO, AUTO)):
        across = jax.shard_map(
            lambda out, lse: merge_states_across(out[0], lse[0], "model"),
            in_specs=P("model"),
            out_specs=P(),
        )
        assert_merged(across(outs, lses), outs, lses)
        assert_same(gradient(across)(outs, lses), expected)
    with pytest.raises(ValueError, match=r"axis_name.*'model'"):
        merge_states_across(outs[0], lses[0], "model")


@MESH_TYPES
@pytest.mark.parametrize("spec", [P(None, "data", "model"), P("model", "data")], ids=str)
def test_merging_under_jit(on_cpu_devices, types, spec):
    outs, lses = states((4, 6, 8, 16))
    options = {"implementation": on_cpu_devices}

    @jax.jit
    def merge(outs, lses, first, second):
        return (
            merge_states(outs, lses, **options),
            merge_states(outs, lses, offsets=[0, 1, 4], **options),
            merge_state(*first, *second, where=np.ones(6, bool), **options),
        )

    with use_mesh(types):
        pairs = (place((outs[i], lses[i]), [P(*spec[1:])] * 2) for i in range(2))
        stacked, grouped, pair = jax.device_get(merge(*place((outs, lses), [spec] * 2), *pairs))
    assert_merged(stacked, outs, lses)
    assert_merged([array[1] for array in grouped], outs[1:], lses[1:])
    assert_merged(pair, outs[:2], lses[:2])


@MESH_TYPES
@pytest.mark.parametrize(
    ("heads", "query_spec", "key_spec"),
    [
        ((8, 4), BATCH_AND_HEADS, BATCH_AND_HEADS),
        ((8, 2), BATCH_AND_HEADS, P("data")),
        ((8, 4), P("data", "model"), P("model", "data")),
    ],
    ids=["batch-heads", "few-heads", "tokens"],
)
def test_gradients_under_jit(attend, types, heads, query_spec, key_spec):
    inputs = attention_inputs((4,), 48, heads=heads, sizes=(16, 16))
    cotangents = cotangents_for(*inputs)

    @jax.jit
    def gradients(query, key, value, *cotangents):
        def scaled(query, key, value, scale):
            return attend(query, key, value, LENGTHS, scale=scale)

        return jax.vjp(scaled, query, key, value, 0.25)[1](cotangents)

    with use_mesh(types):
        specs = (query_spec, key_spec, key_spec, query_spec, query_spec)
        results = gradients(*place((*inputs, *cotangents), specs))
    assert_gradients(results, inputs, cotangents, is_causal=True, key_value_seq_lengths=LENGTHS)
    np.testing.assert_allclose(results[3], gradients(*inputs, *cotangents)[3], 1e-2)


@pytest.mark.parametrize("types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT)], ids=["auto", "explicit"])
def test_gradients_of_replicated_keys_through_scan_in_shard_map(attend, types):
    inputs = attention_inputs((4,), 48, heads=(8, 1), sizes=(16, 16), dtype=jnp.float16)
    cotangent = cotangents_for(*inputs)[0]

    def two_layers(query, key, value):
        return jax.lax.scan(lambda query, _: attend(query, key, value), query, length=2)[0]

    def gradients(function):
        return jax.jit(lambda *arrays: jax.vjp(function, *arrays[:3])[1](arrays[3]))

    specs = (BATCH_AND_HEADS, P("data"), P("data"))
    with use_mesh(types):
        sharded = jax.shard_map(two_layers, in_specs=specs, out_specs=specs[0])
        results = gradients(sharded)(*place((*inputs, cotangent), (*specs, specs[0])))
    assert_same(results, gradients(two_layers)(*inputs, cotangent))


def test_gradients_in_a_shard_map_over_only_some_explicit_axes(attend, on_cpu_devices):
    inputs = attention_inputs((4,), 48, heads=(8, 4), sizes=(16, 16), dtype=jnp.float16)

    def merged(*inputs):
        state = attend(*inputs, out_dtype=jnp.float32)
        return merge_state(*state, *state, implementation=on_cpu_devices)[0]

    def gradients(function):
        return jax.jit(jax.grad(lambda *inputs: (function(*inputs) ** 2).sum(), (0, 1, 2)))

    with use_mesh((EXPLICIT, EXPLICIT)):
        sharded = jax.shard_map(
            merged, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}
        )
        results = gradients(sharded)(*place(inputs, [BATCH_AND_HEADS] * 3))
    assert_same(results, gradients(merged)(*inputs))


def test_a_list_of_parts_with_different_shardings(on_cpu_devices):
    outs, lses = states((2, 8, 16))
    with use_mesh((EXPLICIT, EXPLICIT)):
        parts = [place(arrays, [P("model"), P()]) for arrays in (outs, lses)]
        out, lse = jax.device_get(
            merge_states(*parts, offsets=[0, 2], implementation=on_cpu_devices)
        )
    assert_merged((out[0], lse[0]), outs, lses)
