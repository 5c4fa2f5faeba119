"""Logits so large that float32 cannot add log(sum) to them, as in padding by a finite bias."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention
from tests.support.forms import ring_under_vmap, whole_ring
from tests.support.inputs import attention_inputs, cotangents_for, normal
from tests.support.options import both_passes
from tests.support.reference import (
    Naive,
    assert_all_as_accurate,
    assert_lse_close,
    distance,
)

PADDINGS = {
    "lowest bfloat16": (jnp.finfo(jnp.bfloat16).min, jnp.bfloat16),
    "lowest float32": (np.finfo(np.float32).min, np.float32),
    "-1e9": (-1e9, np.float32),
    "-1e4": (-1e4, jnp.bfloat16),
}


def padding_bias(is_visible, padding):
    value, dtype = PADDINGS[padding]
    return np.where(is_visible, 0, float(value)).astype(dtype)[:, None, None]


def check(implementation, inputs, function=dot_product_attention, **options):
    """The right logits are float32's, as in `jax.nn`: -1e9 leaves nothing of a score."""
    cotangents = cotangents_for(*inputs)
    (out, lse), gradients, learned = both_passes(
        function, inputs, cotangents, implementation=implementation, **options
    )
    dtype = inputs[0].dtype
    exact, recipe = (Naive(*inputs, recipe=each, **options) for each in (np.float32, dtype))
    assert_lse_close(lse, exact.lse)
    assert_all_as_accurate(out, gradients, learned, cotangents, exact, recipe, dtype)


@pytest.mark.parametrize("padding", PADDINGS)
def test_left_padding(implementation, padding):
    bias = padding_bias(np.arange(512) >= np.array([[64], [3]]), padding)
    check(implementation, attention_inputs((2,), 512, heads=(2, 2)), bias=bias, is_causal=True)


@pytest.mark.parametrize("size", [32, 128, 256])
@pytest.mark.parametrize("padding", ["lowest bfloat16", "-1e9"])
def test_an_element_that_is_all_padding(implementation, padding, size):
    bias = padding_bias(np.arange(200) < np.array([[0], [150]]), padding)
    check(implementation, attention_inputs((2,), 200, heads=(2, 1), sizes=(size, size)), bias=bias)


def test_padding_gives_the_gradients_of_jax_nn(implementation):
    inputs = attention_inputs((2,), 130, heads=(2, 2))
    bias = padding_bias(np.arange(130) >= np.array([[64], [130]]), "-1e9")
    cotangent = cotangents_for(*inputs)[0]

    def gradients(attend, dtype):
        *wide, wide_cotangent = (each.astype(dtype) for each in (*inputs, cotangent))
        attend = functools.partial(attend, bias=bias, is_causal=True)
        return jax.vjp(attend, *wide)[1](wide_cotangent)

    ours = functools.partial(dot_product_attention, implementation=implementation)
    with jax.default_matmul_precision("highest"):
        expected = gradients(jax.nn.dot_product_attention, np.float32)
    for one, other in zip(gradients(ours, jnp.bfloat16), expected, strict=True):
        assert distance(one, np.asarray(other)) < 2**-7 * distance(other)


@pytest.mark.parametrize("padding", ["lowest float32", "-1e9"])
def test_a_padded_row_with_split_kv_gives_the_mean_of_the_values(implementation, padding):
    """The last KV split is short, and its values stand out."""
    query, key, value = attention_inputs((1,), 2, 4100, (2, 1))
    value[:, 4096:] += 100
    bias = padding_bias(np.zeros((1, 4100), bool), padding)
    out = dot_product_attention(query, key, value, bias, implementation=implementation)
    mean = np.broadcast_to(value.astype(float).mean(1), out.shape)
    np.testing.assert_allclose(np.asarray(out, float), mean, rtol=2**-7)
    check(implementation, (query, key, value), bias=bias)


def test_a_sink_as_low_as_the_padding(implementation):
    bias = padding_bias(np.zeros((1, 70), bool), "-1e9")
    check(
        implementation, attention_inputs((1,)), bias=bias, sinks=np.float32([-1e9, 0, -1e9, -2e9])
    )


def tied_logits(dtype):
    """Each row's largest products are an exact tie of a third of the keys."""
    query, key, value = attention_inputs((1,), 192, heads=(2, 1), dtype=dtype)
    query[..., 8:], key[..., :8] = 0, 0
    query[..., 0], key[..., 0] = 300, 100 * (np.arange(192)[:, None] % 3 - 1)
    return query, key, value


@pytest.mark.parametrize("logit", [3e3, 5e6, -7e8, 1e12])
@pytest.mark.parametrize("options", [{}, {"key_ranges": (3, 190)}], ids=["plain", "masked"])
def test_huge_logits(implementation, logit, options):
    inputs = tied_logits(jnp.bfloat16)
    check(implementation, inputs, scale=logit / 30_000, is_causal=True, **options)


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_huge_logits_round_a_ring(implementation, layout):
    ring = whole_ring(functools.partial(ring_under_vmap, shards=3), 3, layout)
    check(implementation, tied_logits(jnp.bfloat16), ring, scale=7e8 / 30_000, is_causal=True)


@pytest.mark.parametrize("scale", [1e6, 1e15, 1e30])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_hard_maximum_has_finite_gradients(implementation, scale, has_bias):
    """Each row then takes one value, whose gradient is the row's."""
    inputs = attention_inputs((1,), 150, heads=(1, 1))
    options = {"scale": scale} | ({"bias": normal((150, 150))} if has_bias else {})
    cotangents = cotangents_for(*inputs)[0], np.zeros((1, 150, 1), np.float32)
    _, gradients, _ = both_passes(
        dot_product_attention, inputs, cotangents, implementation=implementation, **options
    )
    assert all(np.isfinite(np.float32(each)).all() for each in gradients)
    exact = Naive(*inputs, **options).gradients(*cotangents)[2]
    assert distance(gradients[2], exact) < 2**-7 * distance(exact)
