"""The mask and score options under vmap, on meshes, exported, and in other modes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import jax_fmha
from jax_fmha import alibi_slopes, dot_product_attention
from tests.support.inputs import attention_inputs, cotangents_for, normal
from tests.support.meshes import AUTO, BATCH_AND_HEADS, EXPLICIT, MESH_TYPES, place, use_mesh
from tests.support.options import both_passes, check, random_mask, random_ranges, random_runs
from tests.support.programs import assert_equals_loop, assert_same, needs_kernels
from tests.support.reference import LEARNED, assert_attention, assert_gradients

TOKENS = 40
CONSTANTS = {"logits_soft_cap": 8.0, "dropout_rate": 0.25, "return_lse": True}


def arrays_for(batch, heads, pairs):
    """Every option that is an array. `pairs` are the leading axes of the bias and the mask."""
    return {
        "bias": normal((*pairs, TOKENS, TOKENS), np.float32),
        "mask": random_mask((*pairs, TOKENS, TOKENS), 7),
        "segment_ids": random_runs((*batch, TOKENS), 2),
        "key_ranges": random_ranges((*batch, TOKENS), TOKENS),
        "global_keys": np.arange(np.prod(batch), dtype=np.int32).reshape(batch) + 9,
        "alibi_slopes": np.asarray(alibi_slopes(heads)),
        "sinks": normal(heads, np.float32),
        "dropout_rng": jax.random.PRNGKey(3),
    }


def step(implementation, inputs, arrays, cotangents):
    def attend(inputs, learned):
        options = CONSTANTS | arrays | learned
        return dot_product_attention(*inputs, implementation=implementation, **options)

    results, pull_back = jax.vjp(attend, inputs, {name: arrays[name] for name in LEARNED})
    return results, *pull_back(cotangents)


def assert_right(outcome, inputs, arrays, cotangents):
    results, gradients, learned = jax.device_get(outcome)
    options = arrays | {"logits_soft_cap": 8.0, "dropout_rate": 0.25}
    assert_attention(results, *inputs, **options)
    assert_gradients(gradients, inputs, cotangents, learned, **options)


@pytest.mark.parametrize(
    "mapped",
    [
        ("query",),
        ("query", "key", "value", "cotangent"),
        ("bias", "segment_ids", "sinks"),
        ("key", "mask", "alibi_slopes", "dropout_rng"),
        ("cotangent",),
    ],
    ids=", ".join,
)
def test_vmap_equals_a_loop(implementation, mapped):
    inputs = attention_inputs((3, 2), TOKENS, sizes=(16, 16), dtype=jnp.float16)
    arrays = arrays_for((3, 2), 4, (3, 1, 4))
    named = dict(zip(("query", "key", "value"), inputs, strict=True)) | {
        "cotangent": cotangents_for(*inputs)[0],
        **{name: arrays[name] for name in ("bias", "mask", "segment_ids")},
        **{name: arrays[name] * np.float32([[1], [2], [-1]]) for name in ("alibi_slopes", "sinks")},
        "dropout_rng": np.asarray(jax.random.split(arrays["dropout_rng"], 3)),
    }

    @jax.jit
    def function(query, key, value, cotangent, *others):
        arrays = dict(zip(list(named)[4:], others, strict=True))
        cotangents = cotangent, cotangent[..., 0].astype(np.float32)
        outcome = step(implementation, (query, key, value), arrays, cotangents)
        # Sums of many rounded terms are no more exact than those.
        return jax.tree.map(lambda array: array.astype(jnp.float16), outcome)

    assert_equals_loop(function, list(named.values()), [list(named).index(name) for name in mapped])


def test_the_gradient_of_a_bias_that_vmap_shares(implementation):
    inputs, bias = attention_inputs((3, 2), TOKENS), normal((4, TOKENS, TOKENS), np.float32)

    def mapped(*inputs, **options):
        return jax.vmap(functools.partial(dot_product_attention, **options))(*inputs)

    cotangents = cotangents_for(*inputs)
    _, gradients, learned = both_passes(
        mapped, inputs, cotangents, bias=bias, implementation=implementation
    )
    assert_gradients(gradients, inputs, cotangents, learned, bias=bias)


@MESH_TYPES
@pytest.mark.parametrize(
    ("heads", "pairs", "pair_spec"),
    [((12, 4), (1, 12), P(None, "model")), ((12, 12), (4, 1), P("data")), ((4, 2), (), P())],
    ids=["by-head", "by-element", "shared"],
)
def test_sharding_changes_nothing(on_cpu_devices, types, heads, pairs, pair_spec):
    inputs = attention_inputs((4,), TOKENS, heads=heads, sizes=(16, 16))
    arrays, cotangents = arrays_for((4,), heads[0], pairs), cotangents_for(*inputs)
    key_spec = BATCH_AND_HEADS if heads[1] % 4 == 0 else P("data")
    with use_mesh(types):
        placed = {name: jax.device_put(arrays[name], pair_spec) for name in ("bias", "mask")}
        outcome = jax.jit(step, static_argnums=0)(
            on_cpu_devices,
            tuple(place(inputs, (BATCH_AND_HEADS, key_spec, key_spec))),
            arrays | placed,
            tuple(place(cotangents, [BATCH_AND_HEADS] * 2)),
        )
    assert_right(outcome, inputs, arrays, cotangents)


def test_a_shared_bias_on_uneven_shards(on_cpu_devices):
    inputs = attention_inputs((3,), TOKENS, heads=(6, 3), sizes=(16, 16))
    arrays, cotangents = arrays_for((3,), 6, ()), cotangents_for(*inputs)

    def constrained(inputs, *others):
        inputs = jax.lax.with_sharding_constraint(inputs, BATCH_AND_HEADS)
        return step(on_cpu_devices, inputs, *others)

    with use_mesh((AUTO, AUTO)):
        outcome = jax.jit(constrained)(inputs, arrays, cotangents)
    assert_right(outcome, inputs, arrays, cotangents)


@pytest.mark.parametrize("types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT)], ids=["auto", "explicit"])
def test_replicated_options_in_shard_map(on_cpu_devices, types):
    inputs = attention_inputs((4,), TOKENS, heads=(12, 4), sizes=(16, 16))
    options = {name: arrays_for((4,), 12, ())[name] for name in LEARNED}
    cotangents, specs = cotangents_for(*inputs), [BATCH_AND_HEADS] * 3

    def attend(inputs, options):
        return dot_product_attention(
            *inputs, return_lse=True, implementation=on_cpu_devices, **options
        )

    option_specs = {"bias": P(), "alibi_slopes": P("model"), "sinks": P("model")}
    with use_mesh(types):
        sharded = jax.shard_map(attend, in_specs=(specs, option_specs), out_specs=BATCH_AND_HEADS)
        gradients, learned = jax.jit(lambda *all: jax.vjp(sharded, *all[:2])[1](all[2]))(
            place(inputs, specs),
            jax.device_put(options, option_specs),
            tuple(place(cotangents, specs[:2])),
        )
    assert_gradients(gradients, inputs, cotangents, learned, **options)


@MESH_TYPES
def test_packed_inputs_on_a_mesh(on_cpu_devices, types):
    qkv = normal((4, TOKENS, 4, 5, 16))
    attend = functools.partial(
        jax_fmha.packed_qkv_attention, layout="grouped", implementation=on_cpu_devices
    )
    gradient = jax.jit(jax.grad(lambda qkv: (attend(qkv).astype(jnp.float32) ** 2).sum()))
    with use_mesh(types):
        actual = gradient(jax.device_put(qkv, BATCH_AND_HEADS))
    assert_same(actual, gradient(qkv))


@needs_kernels
@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_export(platform):
    inputs = attention_inputs((2,), TOKENS)
    arguments = inputs, arrays_for((2,), 4, (4,)), cotangents_for(*inputs)
    exported = jax.export.export(
        jax.jit(functools.partial(step, None)),
        platforms=("cpu", "cuda"),
        disabled_checks=jax_fmha.EXPORT_DISABLED_CHECKS,
    )(*arguments)
    assert "jax_fmha_backward_v1" in exported.mlir_module()
    restored = jax.export.deserialize(exported.serialize())
    assert_right(restored.call(*jax.device_put(arguments, jax.devices(platform)[0])), *arguments)


def test_strict_modes(implementation):
    inputs = attention_inputs((2,), TOKENS)
    arguments = inputs, arrays_for((2,), 4, (4,)), cotangents_for(*inputs)
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with strict[0], strict[1], jax.enable_x64(True):
        outcome = jax.jit(step, static_argnums=0)(implementation, *arguments)
    assert_right(outcome, *arguments)


def test_second_derivatives_with_xla():
    inputs = attention_inputs((), 9, heads=(2, 1), sizes=(4, 4), dtype=np.float64)
    options = {"logits_soft_cap": 2.0, "segment_ids": np.arange(9) // 4, "implementation": "xla"}

    def attend(query, bias, slopes, sinks):
        learned = {"bias": bias, "alibi_slopes": slopes, "sinks": sinks}
        return dot_product_attention(query, *inputs[1:], **learned, **options)

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        arrays = inputs[0], *(normal(shape, np.float64) for shape in ((9, 9), 2, 2))
        check_grads(jax.jit(attend), arrays, order=2)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_pairs(implementation, queries, keys):
    check(
        implementation,
        attention_inputs((2,), queries, keys),
        bias=normal((queries, keys)),
        mask=np.ones((queries, keys), bool),
        segment_ids=(np.zeros(queries, int), np.zeros(keys, int)),
        sinks=normal(4, np.float32),
    )
