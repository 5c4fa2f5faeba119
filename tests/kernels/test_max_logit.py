"""`return_max_logit`: each head's largest visible logit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_fmha import (
    dot_product_attention,
    packed_qkv_attention,
    quantize,
    ragged_attention,
    ring_attention,
    sage_attention,
)
from jax_fmha._ffi import routes, scattered_segments
from tests.support.batches import MIXED, Batch
from tests.support.inputs import attention_inputs, normal, with_nan_where_hidden
from tests.support.meshes import BATCH_AND_HEADS, MESH_TYPES, place, use_mesh
from tests.support.option_cases import OPTION_NAMES, option_cases, score_function
from tests.support.options import random_mask
from tests.support.programmable_checks import on_device
from tests.support.reference import Naive, assert_attention


def assert_close(actual, exact, tolerance=1e-5):
    assert (actual.shape, actual.dtype) == (exact.shape, np.float32)
    np.testing.assert_allclose(actual, exact, rtol=tolerance, atol=tolerance)


def check(implementation, inputs, tolerance=1e-5, function=dot_product_attention, **options):
    functions = {name: on_device(options[name]) for name in {"score_mod"} & options.keys()}
    *results, max_logit = function(
        *inputs,
        return_lse=True,
        return_max_logit=True,
        implementation=implementation,
        **options | functions,
    )
    assert_attention(results, *inputs, **options)
    assert_close(max_logit, Naive(*inputs, **options).max_logit, tolerance)


@pytest.mark.parametrize("name", OPTION_NAMES)
@pytest.mark.parametrize("tokens", [(140, 300), (9, 40)], ids=str)
def test_options(implementation, name, tokens):
    inputs = attention_inputs((2,), *tokens, spread=1.5)
    # The kernels' tanh has 11 bits.
    check(implementation, inputs, 1e-3 if name == "scores" else 1e-5, **option_cases(*tokens)[name])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_logits_that_creep_up(kernels, size, dtype):
    """No block raises the row max by enough to make the softmax rescale."""
    query, key, value = attention_inputs((1,), 130, 400, (2, 1), (size, size), dtype, 0.05)
    query[..., 0], key[..., 0] = 1, np.linspace(2, -2, 400)[:, None]
    check(kernels, (query, key, value), scale=1.0)


def test_split_keys_and_a_head_that_sees_nothing(implementation):
    bias = np.float32([0, -np.inf, -50, 3])[:, None, None]
    check(implementation, attention_inputs((1,), 2, 2100), bias=bias, sinks=np.float32([9] * 4))


@pytest.mark.parametrize("tokens", [(0, 5), (5, 0)], ids=str)
def test_no_pairs(implementation, tokens):
    inputs = attention_inputs((2,), *tokens)
    _, max_logit = dot_product_attention(
        *inputs, return_max_logit=True, implementation=implementation
    )
    assert_close(max_logit, np.full((2, 4), -np.inf))


def test_hidden_nan_does_not_count_and_visible_nan_does(implementation):
    mask = random_mask((2, 1, 1, 200))
    inputs = with_nan_where_hidden(attention_inputs((2,), 100, 200), mask=mask)
    check(implementation, inputs, mask=mask)
    inputs[0][1, 50, 2, 0] = np.nan
    _, max_logit = dot_product_attention(
        *inputs, mask=mask, return_max_logit=True, implementation=implementation
    )
    np.testing.assert_array_equal(np.argwhere(np.isnan(max_logit)), [[1, 2]])


def test_a_score_function(implementation):
    check(implementation, attention_inputs((1,), 70, 200), score_mod=score_function(True))


def test_float32_in_short_blocks(kernels):
    check(kernels, attention_inputs((1,), 75, 130, dtype=jnp.float32), 2**-9, precision="default")


def test_float32_on_both_routes(kernels, never_short, monkeypatch):
    monkeypatch.setattr(routes, "_MIN_COPIED_ROWS", 1)
    monkeypatch.setattr(routes, "_MIN_COPIED_PRODUCTS", 0)
    inputs = attention_inputs((1,), 75, 130, dtype=jnp.float32)
    inputs[2][:, 5, 1] *= 1e-12  # This head is left for TF32.
    check(kernels, inputs, 2**-9, precision="default")


def in_stripes(b, h, q, k):
    return (q + k) % 3 > 0


def test_a_mask_that_takes_several_rounds(kernels, little_room):
    inputs = attention_inputs((1,), 300, 400, (2, 1))
    check(kernels, inputs, mask_mod=jax.tree_util.Partial(in_stripes))


def test_sorted_segments(kernels, monkeypatch):
    monkeypatch.setattr(scattered_segments, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(scattered_segments, "_SORTING_COST", 16)
    check(kernels, attention_inputs((1,), 131, 131), segment_ids=np.arange(131)[None] % 3)


def test_packed(implementation):
    def packed(*inputs, **options):
        return packed_qkv_attention(jnp.stack(inputs, -3), **options)

    check(implementation, attention_inputs((2,), 100, heads=(2, 2)), function=packed)


def test_ragged(implementation):
    batch = Batch(MIXED, spare=20)
    _, max_logit = ragged_attention(
        *batch.ragged(), is_causal=True, return_max_logit=True, implementation=implementation
    )
    alone = batch._each_alone({"is_causal": True})
    assert_close(max_logit, np.max([Naive(*own, **x).max_logit for *_, own, x in alone], 0))


def test_8_bits(kernels):
    query, key, value = attention_inputs((1,), 70, 90)
    check(kernels, (query, key, value), function=sage_attention)
    narrow = [quantize(each) for each in (key, value)]
    with pytest.raises(ValueError, match="return_max_logit"):
        dot_product_attention(query, *narrow, return_max_logit=True, implementation=kernels)


def training_step(attend, inputs):
    def loss(*inputs):
        out, max_logit = attend(*inputs, is_causal=True, return_max_logit=True)
        return out.astype(jnp.float32).sum() + max_logit.sum(), max_logit

    def without(*inputs):
        return attend(*inputs, is_causal=True).astype(jnp.float32).sum()

    gradients, max_logit = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*inputs)
    for one, other in zip(gradients, jax.jit(jax.grad(without, (0, 1, 2)))(*inputs), strict=True):
        np.testing.assert_allclose(np.float32(one), np.float32(other), rtol=2**-6, atol=2**-6)
    assert_close(max_logit, Naive(*map(np.asarray, inputs), is_causal=True).max_logit)
    return max_logit


@pytest.mark.parametrize("tokens", [20, 150])
def test_it_has_no_gradient_under_vmap(implementation, tokens):
    def attend(*inputs, **options):
        own = functools.partial(dot_product_attention, implementation=implementation, **options)
        return jax.vmap(own)(*inputs)

    training_step(attend, attention_inputs((2,), tokens, tokens))


def test_a_ring_under_vmap_has_that_of_the_whole(implementation):
    def attend(*inputs, **options):
        own = functools.partial(
            ring_attention, axis_name="ring", implementation=implementation, **options
        )
        axes = (1, None) if options.get("return_max_logit") else 1
        shards = (each.reshape(2, 3, -1, *each.shape[2:]) for each in inputs)
        return jax.vmap(own, 1, axes, axis_name="ring")(*shards)

    training_step(attend, attention_inputs((2,), 96, 96))


@MESH_TYPES
def test_on_a_mesh(on_cpu_devices, types):
    attend = functools.partial(dot_product_attention, implementation=on_cpu_devices)
    with use_mesh(types):
        inputs = place(attention_inputs((2,), 70, 70, (8, 4)), [BATCH_AND_HEADS] * 3)
        assert training_step(attend, inputs).sharding.spec == P("data", "model")


def test_a_ring_on_a_mesh(on_cpu_devices):
    def attend(*inputs, **options):
        own = functools.partial(
            ring_attention, axis_name="model", implementation=on_cpu_devices, **options
        )
        spec = P("data", "model")
        out_specs = (spec, P("data")) if options.get("return_max_logit") else spec
        return jax.shard_map(own, in_specs=spec, out_specs=out_specs)(*inputs)

    with use_mesh((jax.sharding.AxisType.Auto,) * 2):
        training_step(attend, attention_inputs((2,), 96, 96))


def test_it_must_be_a_bool():
    with pytest.raises(TypeError, match="return_max_logit"):
        dot_product_attention(*[normal((3, 1, 8))] * 3, return_max_logit="yes")
