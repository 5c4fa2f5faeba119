"""With tokens sharded across devices, results and gradients are those of one device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

import jax_fmha
from jax_fmha import context_parallel_attention, dot_product_attention
from jax_fmha._parallel.costs import Costs
from jax_fmha._parallel.ring_schedule import Steps
from jax_fmha._parallel.shards import Shards
from tests.support import programmable_checks, transformations
from tests.support.batches import Batch
from tests.support.context_parallel import (
    STRATEGIES,
    in_token_order,
    on_one_device,
    placed,
    use_axes,
)
from tests.support.inputs import attention_inputs, cotangents_for, normal
from tests.support.meshes import AUTO, EXPLICIT
from tests.support.options import check, random_mask, random_ranges, random_runs
from tests.support.programs import assert_same
from tests.support.reference import assert_attention, assert_gradients, visible_pairs

EACH_STRATEGY = pytest.mark.parametrize("strategy", STRATEGIES)
ALL_AXES = P("data", "tokens", "model")


def with_table(table, score, b, h, q_idx, kv_idx):
    return score + table[b, h, (q_idx - 2 * kv_idx) % table.shape[-1]]


def in_stripes(b, h, q_idx, kv_idx):
    return (q_idx // 5 + kv_idx // 7 + b + h) % 4 != 0


def many_options(queries, keys, heads, strategy, *, has_functions):
    """For a batch of 2. Each depends on where a token or a head is in the whole array."""
    options = {
        "query_seq_lengths": np.array([queries, queries * 2 // 3]),
        "key_value_seq_lengths": np.array([keys * 3 // 4, keys]),
        "local_window_size": (keys // 2, 9),
        "segment_ids": tuple(random_runs((2, tokens), 2) for tokens in (queries, keys)),
        "key_ranges": random_ranges((2, queries), keys),
        "global_keys": np.array([keys // 3, 1]),
        "sinks": normal(heads, np.float32),
        "dropout_rate": 0.25,
        "dropout_rng": jax.random.key(1),
    }
    if has_functions:  # The kernels would take long to compile them.
        options["score_mod"] = Partial(with_table, normal((2, heads, 5), np.float32))
        options["mask_mod"] = Partial(in_stripes)
    if strategy != "ring":
        options["first_query_position"] = np.array([keys - queries, -3])
        options["bias"] = normal((1, heads, queries, keys))
        options["mask"] = random_mask((2, 1, 1, keys))
    return options


@pytest.mark.parametrize(
    ("on_cpu_devices", "strategy", "layout", "types", "heads"),
    [
        ("cpu-handlers", "ring", "zigzag", EXPLICIT, (4, 1)),
        ("xla", "ring", "contiguous", AUTO, (4, 2)),
        ("cpu-handlers", "all_gather", "zigzag", AUTO, (4, 1)),
        ("xla", "all_to_all", "zigzag", (AUTO, EXPLICIT, AUTO), (8, 4)),
        ("cpu-handlers", "all_to_all", "contiguous", EXPLICIT, (8, 2)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
    indirect=["on_cpu_devices"],
)
def test_many_options_beside_batch_and_head_sharding(
    on_cpu_devices, strategy, layout, types, heads
):
    tokens = (40, 56) if layout == "zigzag" else (37, 51)
    inputs = attention_inputs((2,), *tokens, heads=heads, sizes=(16, 24))
    options = many_options(*tokens, heads[0], strategy, has_functions=on_cpu_devices == "xla")
    attend = in_token_order(2, layout, ALL_AXES, strategy=strategy)
    with use_axes(types, data=2, tokens=2, model=2):
        programmable_checks.check(on_cpu_devices, inputs, attend, with_nan=True, **options)


@pytest.mark.parametrize("on_cpu_devices", ["xla", "cpu-handlers"], indirect=True)
def test_dot_product_attention_with_tokens_on_explicit_axes(on_cpu_devices):
    def attend(*inputs, **options):
        for name in ("segment_ids", "key_ranges"):
            options[name] = placed(options[name], P("data", "tokens"))
        options["bias"] = placed(options["bias"], P(None, "model", "tokens"))
        return placed(dot_product_attention(*placed(inputs, ALL_AXES), **options), P())

    # The devices do not divide 51 keys, so each has them all.
    keys = 56 if on_cpu_devices == "xla" else 51
    inputs = attention_inputs((2,), 40, keys, heads=(4, 2), sizes=(16, 24))
    options = many_options(40, keys, 4, "all_gather", has_functions=on_cpu_devices == "xla")
    with use_axes(EXPLICIT, data=2, tokens=2, model=2):
        programmable_checks.check(on_cpu_devices, inputs, attend, with_nan=True, **options)


def test_other_dense_calls_with_tokens_on_explicit_axes():
    query, key, value = attention_inputs((1,), 32, sizes=(16, 16))
    lists = np.random.default_rng(0).integers(-1, 32, (1, 32, 2, 5))

    @jax.jit
    def attend(query, key, value, lists):
        return (
            jax_fmha.packed_kv_attention(query, jnp.stack([key, value], 2), is_causal=True),
            jax_fmha.sparse_attention(query, key, value, lists, is_causal=True),
        )

    expected = attend(query, key, value, lists)
    with use_axes(EXPLICIT, tokens=4):
        assert_same(attend(*placed((query, key, value, lists), P(None, "tokens"))), expected)


@EACH_STRATEGY
def test_two_axes_out_of_the_meshs_order(strategy):
    """Eight parts of dK and dV add up, and all_to_all splits both KV heads and their groups."""
    inputs = attention_inputs((1,), 64, heads=(8, 2), sizes=(16, 16), spread=2)
    names, slopes = ("inner", "outer"), normal(8, np.float32) / 9
    attend = in_token_order(8, "zigzag", P(None, names), names, strategy=strategy)
    with use_axes(EXPLICIT, outer=2, inner=4):
        check("xla", inputs, function=attend, is_causal=True, alibi_slopes=slopes)


@EACH_STRATEGY
@pytest.mark.gpu
def test_long_shards_on_one_gpu(strategy):
    inputs = attention_inputs((2,), 600, 840, heads=(6, 2), sizes=(128, 128))
    options = many_options(600, 840, 6, strategy, has_functions=False)
    check("cuda", inputs, function=on_one_device(3, "zigzag", strategy), **options)


def test_an_axis_of_one_device(implementation):
    inputs, options = attention_inputs((1,), 32, sizes=(16, 16)), {"is_causal": True}
    mesh = Mesh([jax.config.jax_default_device or jax.devices()[0]], ("tokens",))
    attend = in_token_order(1, "zigzag", mesh=mesh)
    results = attend(*inputs, return_lse=True, implementation=implementation, **options)
    assert_attention(results, *inputs, **options)


@pytest.mark.parametrize(
    ("on_cpu_devices", "strategy", "tokens", "is_traced"),
    [
        ("cpu-handlers", "ring", 512, True),
        ("xla", "all_gather", 512, True),
        ("cpu-handlers", "all_to_all", 512, False),
        ("xla", "ring", 200, False),
    ],
    indirect=["on_cpu_devices"],
)
def test_block_masks(little_room, on_cpu_devices, strategy, tokens, is_traced):
    """One that is built under jit brings its function. Chunks of 50 tokens cut through blocks."""

    def mask_mod(b, h, q_idx, kv_idx):
        return ((q_idx // 3 + kv_idx + h) % 7 != 0) & (kv_idx < q_idx + 100)

    def build():
        return jax_fmha.create_block_mask(mask_mod, tokens, tokens, heads=2)

    inputs = attention_inputs((1,), tokens, heads=(2, 1), sizes=(8, 8))
    attend = functools.partial(
        in_token_order(2, "zigzag", strategy=strategy),
        return_lse=True,
        implementation=on_cpu_devices,
    )
    ready = None if is_traced else jax.device_get(build())
    with use_axes(AUTO, tokens=2):
        results = jax.jit(lambda *inputs: attend(*inputs, block_mask=ready or build()))(*inputs)
    assert_attention(results, *inputs, mask_mod=Partial(mask_mod))


@EACH_STRATEGY
def test_8_bit_blocks_an_output_scale_and_the_largest_logit(strategy):
    """The blocks of scales cross the shards, which need padding too."""
    arrays = attention_inputs((1,), 45, heads=(8, 2), sizes=(16, 16))
    blocks = zip(arrays, (5, 8, 64), strict=True)
    inputs = [jax_fmha.quantize(array, block_size=size) for array, size in blocks]
    options = {"is_causal": True, "out_scale": np.arange(1.0, 9), "out_dtype": jnp.float32}
    options |= {"return_lse": True, "return_max_logit": True}
    expected = dot_product_attention(*inputs, **options)
    attend = functools.partial(in_token_order(4, strategy=strategy), **options)
    with use_axes(EXPLICIT, tokens=4):
        assert_same(jax.jit(attend)(*jax.device_get(inputs)), expected)


def test_a_row_bias_beside_a_score_mod_in_zigzag():
    inputs = attention_inputs((1,), 16, sizes=(8, 8))
    options = {"bias": normal((1, 1, 16, 1)), "score_mod": Partial(lambda x, *_: jnp.tanh(x))}
    attend = functools.partial(in_token_order(2, "zigzag"), return_lse=True, **options)
    with use_axes(AUTO, tokens=2):
        results = jax.jit(attend)(*inputs)
    assert_attention(results, *inputs, **options)


@pytest.mark.parametrize("strategy", ["ring", "all_gather"])
def test_forward_mode_with_sinks_in_padding_rows(strategy):
    inputs = attention_inputs((1,), 16, sizes=(8, 8), dtype=np.float32)
    inputs += (normal(4, np.float32),)

    def tangents(function):
        def attend(query, key, value, sinks):
            return function(query, key, value, sinks=sinks, query_seq_lengths=[7], return_lse=True)

        return jax.jit(lambda: jax.jvp(attend, inputs, inputs)[1])()

    expected = tangents(dot_product_attention)
    with use_axes(AUTO, tokens=2):
        assert_same(tangents(in_token_order(2, "zigzag", strategy=strategy)), expected)


def in_a_shard_map(attend):
    attend = transformations.with_saved_residuals(attend)
    return jax.shard_map(attend, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})


@pytest.mark.parametrize(
    ("transformation", "strategy", "axis_type"),
    [
        (in_a_shard_map, "all_gather", EXPLICIT),
        (jax.vmap, "all_to_all", EXPLICIT),
        (functools.partial(jax.vmap, spmd_axis_name="data"), "ring", AUTO),
    ],
    ids=["shard_map", "vmap", "vmap on Auto axes"],
)
def test_an_exported_training_step_within(transformation, strategy, axis_type):
    inputs = attention_inputs((2,), 16, sizes=(8, 8))
    cotangents = cotangents_for(*inputs)
    options = {"axis_name": "tokens", "strategy": strategy, "is_causal": True, "return_lse": True}
    attend = transformation(functools.partial(context_parallel_attention, **options))

    @jax.jit
    def step(inputs, cotangents):
        results, pull_back = jax.vjp(attend, *inputs)
        return results, pull_back(cotangents)

    with use_axes(axis_type, data=2, tokens=2):
        arguments = jax.device_put((inputs, cotangents), P("data", "tokens"))
        results, gradients = jax.export.export(step)(*arguments).call(*arguments)
    assert_attention(results, *inputs, is_causal=True)
    assert_gradients(gradients, inputs, cotangents, is_causal=True)


@pytest.mark.parametrize(
    ("heads", "options", "collective"),
    [
        ((32, 8), {}, "all_to_all"),
        ((32, 1), {}, "ppermute"),
        ((12, 12), {}, "ppermute"),
        ((32, 8), {"local_window_size": (100, 0)}, "ppermute"),
        ((32, 8), {"local_window_size": (100, 0), "global_keys": 4}, "all_to_all"),
        ((32, 1), {"is_causal": True}, "all_to_all"),
        ((32, 1), {"is_causal": True, "layout": "zigzag"}, "ppermute"),
        ((32, 1), {"is_causal": True, "first_query_position": 10**5}, "all_gather"),
        ((12, 12), {"is_causal": True}, "ppermute"),
        ((32, 1), {"mask": [True]}, "all_gather"),
    ],
    ids=str,
)
def test_auto_sends_the_fewest_bytes_among_balanced_strategies(heads, options, collective):
    query, key = (jax.ShapeDtypeStruct((1, 8192, count, 64), jnp.bfloat16) for count in heads)
    attend = functools.partial(context_parallel_attention, axis_name="tokens", **options)
    with use_axes(AUTO, tokens=8):
        program = str(jax.make_jaxpr(attend)(query, key, key))
    assert set(re.findall(r"(ppermute|all_gather|all_to_all)\[", program)) == {collective}


@pytest.mark.parametrize("window", [(None, None), (None, 0), (5, 2), (70, None)], ids=str)
@pytest.mark.parametrize("position", [-9, 20])
def test_the_pairs_that_auto_counts(window, position):
    costs = Costs(Steps(Shards("tokens", 3, True), 5, 7, *window), 1, 1, 8, 8, 2, 2, 2, position)
    visible = visible_pairs((), 30, 42, local_window_size=window, first_query_position=position)
    by_shard = np.asarray(jax_fmha.to_zigzag(visible, 3, 0)).reshape(3, -1).sum(1)
    assert list(map(costs.pairs_of, range(3))) == by_shard.tolist()


@pytest.mark.parametrize("on_cpu_devices", ["cpu-handlers"], indirect=True)
def test_latent_heads_on_auto_axes(on_cpu_devices):
    batch = Batch([(1, 40), (1, 7)], (8, 1), (64, 64), jnp.bfloat16)
    pool, _, *metadata = batch.paged(16)
    batch.value, options = batch.key[..., :48], {"scale": 0.1, "sinks": normal(8, np.float32)}

    @jax.jit
    def attend(query, *others):
        choices = {"value_dim": 48, "return_lse": True, "implementation": on_cpu_devices}
        query = placed(query, P(None, "model"))
        return jax_fmha.paged_mla_attention(query, *others, **choices, **options)

    with use_axes(AUTO, data=2, model=4):
        results = attend(batch.query, pool[:, :, 0], *metadata)
    batch.assert_attention(results, is_causal=True, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis_name": "other"}, ValueError, r"axis_name.*\('data', 'tokens'\).*'other'"),
        ({"axis_name": ("data", "data")}, ValueError, "axis_name.*different"),
        ({"axis_name": np.array(["data", "tokens"])}, ValueError, "axis_name must be one of"),
        ({"mesh": "mesh"}, TypeError, "mesh must be a jax.sharding.Mesh"),
        ({"mesh": AbstractMesh((4,), ("tokens",))}, ValueError, "mesh must have the axes"),
        ({"strategy": "ulysses"}, ValueError, "strategy.*'ulysses'"),
        ({"layout": "striped"}, ValueError, "layout.*'striped'"),
        ({"layout": "zigzag"}, ValueError, "query must have 8 equal chunks.*12 tokens"),
        ({"strategy": "all_to_all"}, ValueError, "4 devices.*heads of query.*6"),
        ({"strategy": "ring", "bias": 1.0}, ValueError, "bias.*'ring'"),
        ({"strategy": "ring", "first_query_position": 1}, ValueError, "first_query_position"),
        ({"query_seq_lengths": [13]}, ValueError, "query_seq_lengths must lie from 0 to 12"),
        ({"causal": True}, TypeError, "causal is not an option"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_arguments(options, error, message):
    array = np.ones((1, 12, 6, 8), np.float32)
    with use_axes(AUTO, data=2, tokens=4), pytest.raises(error, match=message):
        context_parallel_attention(array, array, array, **{"axis_name": "tokens"} | options)


def test_a_mesh_that_differs_from_the_querys():
    def attend(mesh, array):
        choices = {"axis_name": "tokens", "mesh": mesh, "strategy": "all_gather"}
        return context_parallel_attention(array, array, array, **choices)

    devices, names = np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "tokens")
    [array, *_] = attention_inputs((2,), 8, sizes=(8, 8), dtype=np.float32)
    own = jax.NamedSharding(Mesh(devices, names, (EXPLICIT,) * 2), P(*names))
    query = jax.device_put(array, own)
    out = jax.jit(attend, static_argnums=0)(Mesh(devices, names, (AUTO,) * 2), query)
    assert_same(out, dot_product_attention(array, array, array))
    with pytest.raises(ValueError, match="mesh must have the axes of the query's mesh"):
        attend(Mesh(devices.ravel(), ("tokens",)), query)


def test_bad_surroundings():
    def attend(array):
        return context_parallel_attention(array, array, array, axis_name="tokens")

    array = np.ones((1, 8, 2, 8), np.float32)
    with pytest.raises(ValueError, match="mesh must be given"):
        attend(array)
    with use_axes(AUTO, tokens=2):
        with pytest.raises(ValueError, match=r"axis_name 'tokens'.*ring_attention"):
            jax.shard_map(attend, in_specs=P(), out_specs=P())(array)
        symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 2 * t, 2, 8"), np.float32)
        with pytest.raises(ValueError, match="query, key and value must have fixed shapes"):
            jax.eval_shape(attend, symbolic)
