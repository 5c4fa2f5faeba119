"""Inputs that have broken other attention kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention
from tests.support.inputs import attention_inputs, normal, with_dead_data
from tests.support.reference import assert_attention


@pytest.fixture
def attend(choices):
    return functools.partial(dot_product_attention, return_lse=True, **choices)


@pytest.mark.parametrize("filler", [np.nan, np.inf, 3e4])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        (((4,), 1, 128, (8, 8)), {"key_value_seq_lengths": [32, 64, 96, 48]}),
        (((2,), 300, 500), {"query_seq_lengths": [5, 203], "key_value_seq_lengths": [499, 261]}),
        (((1,), 40, 600), {"local_window_size": (150, 0), "first_query_position": 333}),
    ],
    ids=["cache", "padding", "window"],
)
def test_dead_data_changes_no_bit(attend, shapes, options, filler):
    inputs = attention_inputs(*shapes, spread=3)
    clean = attend(*with_dead_data(inputs, 0, **options), **options)
    dirty = attend(*with_dead_data(inputs, filler, **options), **options)
    assert_attention(clean, *inputs, **options)
    for one, other in zip(clean, dirty, strict=True):
        np.testing.assert_array_equal(np.asarray(one, np.float32), np.asarray(other, np.float32))


def test_nan_in_live_data_shows_and_stays_in_its_sequence(attend):
    query, key, value = attention_inputs((3,), 200)
    query[0, 7] = key[1, 20] = np.nan
    out, lse = map(np.asarray, attend(query, key, value, out_dtype=jnp.float32))
    expected = np.zeros(lse.shape, bool)
    expected[0, 7] = expected[1] = True
    np.testing.assert_array_equal(np.isnan(lse), expected)
    np.testing.assert_array_equal(np.isnan(out).any(-1), expected)


@pytest.mark.parametrize(
    ("shapes", "query_lengths", "key_lengths"),
    [
        (((3,), 1023, 2045, (1, 1)), [0, 0, 1023], [0, 1, 2045]),
        (((4,), 1, 5, (9, 3)), [0, 1, 0, 1], [0, 3, 0, 5]),
    ],
)
def test_empty_sequences(attend, shapes, query_lengths, key_lengths):
    options = {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}
    inputs = with_dead_data(attention_inputs(*shapes), np.nan, **options)
    assert_attention(attend(*inputs, **options), *inputs, **options)


def test_rows_before_the_first_key_see_nothing(attend):
    query, key, value = attention_inputs((), 5, 2)
    value[1] = np.nan
    out, lse = map(np.asarray, attend(query, key, value, is_causal=True, first_query_position=-3))
    assert not out[:3].any()
    assert (lse[:3] == -np.inf).all()
    assert np.isfinite(lse[3:]).all()


@pytest.mark.parametrize(
    "shapes",
    [
        {"batch": (0,)},
        {"queries": 0, "keys": 9},
        {"keys": 0},
        {"heads": (0, 2)},
        {"heads": (0, 0)},
        {"sizes": (64, 0)},
        {"sizes": (0, 64)},
    ],
    ids=str,
)
def test_zero_size_arrays(attend, shapes):
    query, key, value = attention_inputs(**shapes)
    out, lse = attend(query, key, value, is_causal=True)
    assert (out.shape, lse.shape) == ((*query.shape[:-1], value.shape[-1]), query.shape[:-1])
    if lse.size:
        assert_attention((out, lse), query, key, value, is_causal=True, scale=1 / 8)


def test_lse_is_a_natural_logarithm(attend):
    query, key, value = attention_inputs((), 1, 8)
    np.testing.assert_allclose(attend(np.zeros_like(query), key, value)[1], np.log(8), 1e-6)


def test_a_window_includes_its_edges(attend):
    positions = np.arange(200, dtype=np.float16)
    value = np.broadcast_to(positions[:, None, None], (200, 1, 64))
    out, lse = attend(np.zeros_like(value), value, value, local_window_size=(1, 0))
    np.testing.assert_array_equal(out[1:, 0, 0], positions[1:] - 0.5)
    np.testing.assert_allclose(lse[1:], np.log(2), 1e-6)


@pytest.mark.parametrize("keys", [64, 700])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("logit", [-245_000, 3e10])
def test_huge_logits(attend, keys, dtype, logit):
    query, key = np.zeros((3, 1, 64), dtype), np.zeros((keys, 1, 64), dtype)
    query[..., 0], key[..., 0] = 1000, np.sign(logit) * 245
    key[0, 0, 0] += 5
    value = normal((keys, 1, 64), dtype)
    out, lse = attend(query, key, value, scale=abs(logit) / 245_000)
    np.testing.assert_array_equal(np.asarray(out, float), np.asarray(value[[0, 0, 0]], float))
    np.testing.assert_allclose(lse, logit + abs(logit) / 49, 1e-5)


def test_products_accumulate_in_float32(attend):
    query = np.full((300, 2, 64), 32, np.float16)
    value = normal(query.shape, np.float16)
    out, lse = attend(query, query, value)
    mean = np.broadcast_to(value.astype(float).mean(0), out.shape)
    np.testing.assert_allclose(np.asarray(out, float), mean, atol=2e-4)
    np.testing.assert_allclose(lse, 8192 + np.log(300), 1e-5)


def test_lengths_on_the_device_are_clamped(attend):
    inputs = attention_inputs((3,))
    results = attend(
        *inputs,
        query_seq_lengths=jnp.array([2**32 - 1, 71, 70], jnp.uint32),
        key_value_seq_lengths=jnp.array([2**31 - 1, -(2**31), -1]),
    )
    assert_attention(results, *inputs, key_value_seq_lengths=[70, 0, 0])


@pytest.mark.gpu
def test_a_batch_of_65536():
    inputs = attention_inputs((65536,), 1, 16, (2, 1), (32, 32))
    lengths = np.arange(65536) % 17
    results = dot_product_attention(
        *inputs, key_value_seq_lengths=lengths, return_lse=True, implementation="cuda"
    )
    assert_attention(results, *inputs, key_value_seq_lengths=lengths)


@pytest.mark.gpu
def test_arrays_of_over_2_to_the_32_elements():
    element = normal((1, 128, 32, 128))

    @jax.jit
    def last_of_many(element):
        many = jnp.pad(element, [(8200, 0), (0, 0), (0, 0), (0, 0)])
        assert many.size > 2**32
        return dot_product_attention(many, many, many, is_causal=True, implementation="cuda")[-1:]

    alone = dot_product_attention(element, element, element, is_causal=True, implementation="cuda")
    assert jnp.array_equal(last_of_many(element), alone)
