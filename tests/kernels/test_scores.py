"""Bias, soft cap, ALiBi, sinks and dropout, in both passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import alibi_slopes, dot_product_attention, merge_states, ragged_attention
from tests.support import dropout_reference, programmable_checks
from tests.support.batches import Batch
from tests.support.forms import ring_under_vmap, whole_ring
from tests.support.inputs import attention_inputs, cotangents_for, normal
from tests.support.options import both_passes, check, random_mask
from tests.support.reference import Naive, assert_attention, assert_gradients, distance

SLOPES, SINKS = np.float32([0.5, 0.01, 0, -0.02]), np.float32([3, -2, 8, 0])
DROPOUT = {"dropout_rate": 0.3, "dropout_rng": jax.random.key(5)}

SCORES = {
    "cap": {"logits_soft_cap": 2.0},
    "cap and a negative scale": {"logits_soft_cap": 30.0, "scale": -0.3, "is_causal": True},
    "slopes": {"alibi_slopes": SLOPES},
    "slopes and positions": {"alibi_slopes": SLOPES, "first_query_position": [70, -9]},
    "fixed slopes": {"alibi_slopes": jnp.asarray(SLOPES), "first_query_position": [70, -9]},
    "sinks": {"sinks": SINKS},
    "sinks beside empty rows": {
        "sinks": np.float32([3, -np.inf, 80, -80]),
        "is_causal": True,
        "first_query_position": -20,
        "query_seq_lengths": [200, 90],
    },
    "bias and a scale of zero": {"bias": normal((200, 270), np.float32), "scale": 0.0},
    "dropout": DROPOUT,
    "broadcast dropout": {**DROPOUT, "broadcast_dropout": True},
    "dropout in a window": {**DROPOUT, "local_window_size": (37, 5)},
    "dropping all": {**DROPOUT, "dropout_rate": 1.0},
}


@pytest.mark.parametrize("name", SCORES)
def test_each_option(implementation, name):
    check(implementation, attention_inputs((2,), 200, 270, spread=2), **SCORES[name])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, np.float32])
@pytest.mark.parametrize("shape", [(2, 4, 130, 141), (4, 130, 141)])
def test_bias_in_each_dtype(implementation, shape, dtype):
    check(implementation, attention_inputs((2,), 130, 141), bias=normal(shape, dtype, spread=3))


@pytest.mark.parametrize(
    "shape",
    [(2, 1, 1, 70, 200), (3, 1, 70, 200), (2, 1, 4, 1, 200), (200,), (3, 4, 70, 1), (4, 1, 1), ()],
    ids=str,
)
def test_broadcast_bias(implementation, shape):
    inputs = attention_inputs((2, 3), 70, 200, sizes=(32, 32))
    check(implementation, inputs, bias=normal(shape, np.float32), sinks=SINKS)


def test_a_bias_of_minus_infinity_hides(implementation):
    visible = random_mask((150, 300), 70)
    visible[3] = False
    bias = np.where(visible, normal(visible.shape, np.float32), -np.inf)
    (_, lse), _, learned = check(implementation, attention_inputs((2,), 150, 300), bias=bias)
    assert (lse[:, 3] == -np.inf).all()
    assert not np.asarray(learned["bias"])[~visible].any()


def test_the_bias_of_padding_is_dead(implementation):
    bias = normal((1, 1, 70, 200), np.float32)
    bias[..., 50:, :] = bias[..., 150:] = np.nan
    lengths = {"query_seq_lengths": 50, "key_value_seq_lengths": 150}
    check(implementation, attention_inputs((2,), 70, 200), bias=bias, **lengths)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_the_lowest_finite_bias(implementation, dtype):
    """Models use it as a mask. A row with nothing else averages the values, as in jax.nn."""
    inputs = attention_inputs((), 40, 300)
    is_open = np.arange(300) < np.arange(40)[:, None] * 7
    bias = np.where(is_open, 0, jnp.finfo(dtype).min).astype(dtype)
    results, *gradients = both_passes(
        dot_product_attention,
        inputs,
        cotangents_for(*inputs),
        bias=bias,
        implementation=implementation,
    )
    assert_attention(results, *inputs, bias=bias)
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(gradients))


def test_the_lowest_finite_bias_multiplies_the_slopes_gradient_only_by_the_keys(implementation):
    inputs, bias = attention_inputs((), 1, 300), np.full((1, 300), np.finfo(np.float32).min)
    dout, dlse = cotangents_for(*inputs)
    *_, learned = both_passes(
        dot_product_attention,
        inputs,
        (np.zeros_like(dout), np.ones_like(dlse)),
        bias=bias,
        alibi_slopes=SLOPES,
        implementation=implementation,
    )
    assert (np.abs(learned["alibi_slopes"]) <= 1.01 * np.arange(300).sum()).all()


def test_a_shared_bias_has_a_reproducible_gradient(kernels):
    inputs, bias = attention_inputs((5,), 130, 260), normal((130, 260), np.float32)
    first, second = (check(kernels, inputs, True, bias=bias, alibi_slopes=SLOPES) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


def test_dropout_on_a_lone_key_leaves_its_score_no_gradient(implementation):
    inputs = attention_inputs((2,), 300, 40, (1, 1), (128, 128), jnp.float16)
    options = {"dropout_rate": 0.6, "dropout_rng": jax.random.key(0)}
    check(implementation, inputs, key_value_seq_lengths=[1, 35], **options)


def test_dropout_on_a_dominant_key_far_from_the_first_block(implementation):
    """The naive formula rounds its probability to one, and so gives its score no gradient."""
    query, key, value = attention_inputs((8,), 1, 300, (1, 1))
    query[...], key[..., 0] = np.arange(64) == 0, -10
    key[:, 5, 0, 0], key[:, 256:, 0, 0] = np.linspace(9, 10.3, 8), [0] + [-10] * 43
    check(
        implementation, (query, key, (value * 32).astype(value.dtype)), True, scale=1.0, **DROPOUT
    )


FAR = {"alibi_slopes": SLOPES / 8, "first_query_position": [900, -9]}
SLOPE_CASES = {
    "far keys": (dot_product_attention, FAR),
    "other options": (
        dot_product_attention,
        {**FAR, **DROPOUT, "sinks": SINKS - 9, "is_causal": True, "query_seq_lengths": [70, 99]},
    ),
    "a ring": (
        whole_ring(functools.partial(ring_under_vmap, shards=2), 2, "contiguous"),
        {"alibi_slopes": SLOPES, "sinks": SINKS},
    ),
}


@pytest.mark.parametrize("name", SLOPE_CASES)
def test_the_slopes_gradient_does_not_show_the_inputs_rounding_step(implementation, name):
    function, options = SLOPE_CASES[name]
    inputs = attention_inputs((2,), 100, 200, spread=2)
    *_, learned = check(implementation, inputs, function=function, **options)
    exact = Naive(*inputs, **options).gradients(*cotangents_for(*inputs))[5]
    np.testing.assert_allclose(learned["alibi_slopes"], exact, atol=2e-5 * np.abs(exact).max())


@pytest.mark.parametrize("size", [64, 256])
def test_the_slopes_gradient_where_rows_attend_to_a_few_far_keys(implementation, size):
    """Distances counted from the mean that ALiBi alone would give leave it 19% off."""
    inputs = query, key, _ = attention_inputs((1,), 512, heads=(4, 4), sizes=(size, size))
    query[..., 0], key[..., 0] = size**0.5, np.where(np.arange(512) < 4, 14, 0)[:, None]
    options = {"is_causal": True, "alibi_slopes": np.float32([0.004, 0.002, 0.001, 0.008])}
    cotangents = cotangents_for(*inputs)[0], np.zeros((1, 512, 4), np.float32)
    *_, learned = both_passes(
        dot_product_attention, inputs, cotangents, implementation=implementation, **options
    )
    exact = Naive(*inputs, **options).gradients(*cotangents)[5]
    assert distance(learned["alibi_slopes"], exact) < 1e-3 * distance(exact)


def _sloped(slopes, score, b, h, q, k):
    return score - slopes[h] * jnp.abs(q - k)


def _tempered(temperatures, score, b, h, q, k):
    return score * (1 + temperatures[h])


@pytest.mark.parametrize(
    ("score_mod", "function"),
    [
        (_sloped, dot_product_attention),
        (_tempered, dot_product_attention),
        (_sloped, SLOPE_CASES["a ring"][0]),
    ],
    ids=["slopes", "temperatures", "a ring"],
)
def test_a_learned_factor_where_rows_attend_to_a_few_far_keys(implementation, score_mod, function):
    """Without a correction of delta, slopes are 31% off."""
    inputs = query, key, _ = attention_inputs((1,), 512, heads=(4, 4))
    query[..., 0], key[..., 0] = 8, np.where(np.arange(512) < 4, 14, 0)[:, None]
    factors = np.float32([0.004, 0.002, 0.001, 0.008])
    options = {"is_causal": True, "score_mod": jax.tree_util.Partial(score_mod, factors)}
    cotangents = cotangents_for(*inputs)[0], np.zeros((1, 512, 4), np.float32)
    *_, learned = programmable_checks.both_passes(
        function, inputs, cotangents, implementation=implementation, **options
    )
    [exact] = Naive(*inputs, **options).captured_gradients(*cotangents)
    assert distance(*jax.tree.leaves(learned), exact) < 1e-3 * distance(exact)


@pytest.mark.parametrize("is_self_attention", [True, False])
def test_learned_slopes_in_a_ragged_call(kernels, is_self_attention):
    batch = Batch([(70, 70), (0, 0), (5, 5), (90, 90)], spare=7)
    inputs, cotangents = batch.ragged()[:3], cotangents_for(*batch.ragged()[:3])
    offsets = {"query_offsets": batch.query_offsets}
    if not is_self_attention:
        offsets["key_value_offsets"] = batch.key_offsets

    def attend(*inputs, **options):
        return ragged_attention(*inputs, **offsets, **options)

    *_, learned = both_passes(
        attend, inputs, cotangents, implementation=kernels, alibi_slopes=SLOPES
    )
    exact = sum(
        Naive(*own, **options).gradients(*(each[rows] for each in cotangents))[5]
        for rows, _, own, options in batch._each_alone({"alibi_slopes": SLOPES})
    )
    assert distance(learned["alibi_slopes"], exact) < 1e-4 * distance(exact)


def test_a_traced_scale_under_a_cap(implementation):
    inputs = attention_inputs((2,), 100, 130, spread=2)
    options = {"logits_soft_cap": 5.0, "bias": normal((100, 130), np.float32)}
    cotangents, scale = cotangents_for(*inputs), np.float32(0.2)

    def attend(inputs, scale):
        return dot_product_attention(
            *inputs, scale=scale, return_lse=True, implementation=implementation, **options
        )

    gradients, of_scale = jax.vjp(attend, inputs, jnp.asarray(scale))[1](cotangents)
    assert_gradients(gradients, inputs, cotangents, {"scale": of_scale}, scale=scale, **options)


def test_kv_splits_with_slopes_and_sinks_merge_into_one_pass(implementation):
    inputs, window = attention_inputs((1,), 200), {"local_window_size": (30, 0)}
    attend = functools.partial(
        dot_product_attention, implementation=implementation, out_dtype=jnp.float32, **window
    )

    def in_two_parts(query, key, value, sinks, **options):
        first = attend(query, key[:, :77], value[:, :77], sinks=sinks, **options)
        second = attend(query, key[:, 77:], value[:, 77:], first_query_position=-77, **options)
        outs, lses = zip(first, second, strict=True)
        return merge_states(outs, lses, out_dtype=query.dtype, implementation=implementation)

    cotangents, options = cotangents_for(*inputs), {"alibi_slopes": SLOPES, "sinks": SINKS}
    results, gradients, learned = both_passes(in_two_parts, inputs, cotangents, **options)
    assert_attention(results, *inputs, **options, **window)
    assert_gradients(gradients, inputs, cotangents, learned, **options, **window)


def test_a_sink_counts_once_under_split_kv(implementation):
    inputs = attention_inputs((2,), 1, 5000)
    options = {"sinks": SINKS + 6, "key_value_seq_lengths": [5000, 0]}
    results = dot_product_attention(
        *inputs, return_lse=True, implementation=implementation, **options
    )
    assert_attention(results, *inputs, **options)


def test_alibi_slopes():
    np.testing.assert_array_equal(alibi_slopes(8), 2.0 ** -np.arange(1, 9))
    expected = 2.0 ** -np.array([1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5])
    np.testing.assert_allclose(alibi_slopes(12), expected, rtol=1e-7)
    assert alibi_slopes(1).dtype == np.float32


def test_the_reference_has_the_published_philox():
    words = dropout_reference.philox([0, 0, 0, 0])
    assert list(map(int, words)) == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]


def test_dropout_is_even_and_independent(implementation):
    """Zero queries and one-hot values show the pairs that are kept."""
    query = key = np.zeros((3, 256, 2, 8), jnp.bfloat16)
    value = np.broadcast_to(np.eye(256, dtype=jnp.bfloat16)[:, None], (3, 256, 2, 256))

    @jax.jit
    def kept(rng):
        options = {"dropout_rate": 0.1, "dropout_rng": rng, "implementation": implementation}
        return dot_product_attention(query, key, value, **options) > 0

    pairs = np.stack([kept(jax.random.key(0)), kept(jax.random.PRNGKey(1))]).astype(float)
    deviation = pairs.size**-0.5
    assert abs(pairs.mean() - 0.9) < 4 * 0.3 * deviation
    for axis in range(pairs.ndim):
        correlation = np.corrcoef(pairs.ravel(), np.roll(pairs, 1, axis).ravel())[0, 1]
        assert abs(correlation) < 6 * deviation
