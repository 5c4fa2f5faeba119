"""Sage attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import sage_attention
from tests.support.eight_bits import OPTIONS, relative_error
from tests.support.inputs import attention_inputs, normal
from tests.support.programs import assert_equals_loop
from tests.support.reference import Naive, assert_attention, assert_lse_close


@pytest.mark.parametrize("offset", [0, 20])
@pytest.mark.parametrize("name", ["window", "causal sinks"])
def test_sage(implementation, name, offset):
    query, key, value = attention_inputs((2,), 200, 500, dtype=jnp.float16)
    key += offset * normal((2, 1, 2, 64), jnp.float16)
    options = OPTIONS.get(name) or {"is_causal": True, "sinks": np.float32([3, -2, 8, 0])}
    options = options | {"key_value_seq_lengths": [500, 333], "query_seq_lengths": [190, 200]}
    key[1, 333:] = value[1, 333:] = query[0, 190:] = np.nan
    results = sage_attention(
        query, key, value, return_lse=True, implementation=implementation, **options
    )
    exact = Naive(query, key, value, **options)
    assert results[0].dtype == jnp.float16
    assert relative_error(results[0], exact.out) < 0.05
    np.testing.assert_allclose(results[1], exact.lse, atol=0.1)


@pytest.mark.parametrize("size", [64, 128])
def test_sage_on_long_flat_rows(kernels, size):
    """Hopper then does without exponentials, until a row meets a key far above its max."""
    query, key, value = attention_inputs((), 70, 4500, (1, 1), (size, size))
    query[:32] /= 4
    key[300], query[5, 0, 0] = 2 * query[40], np.nan
    options = {"query_seq_lengths": 60, "reproducible": True, "implementation": kernels}
    out, lse = map(np.array, sage_attention(query, key, value, return_lse=True, **options))
    exact, rows = Naive(query, key, value, query_seq_lengths=60), np.r_[:5, 6:70]
    assert np.isnan(out[5].astype(float)).all()
    assert relative_error(out[rows], exact.out[rows]) < 0.05
    np.testing.assert_allclose(lse[rows], exact.lse[rows], atol=0.1)
    np.testing.assert_allclose(lse[6:32], exact.lse[6:32], atol=0.01)


def test_sage_owes_no_bit_to_padded_queries(kernels):
    query, key, value = attention_inputs((), 70, 4500, (1, 1), (128, 128))
    options = {"query_seq_lengths": 60, "reproducible": True, "implementation": kernels}
    clean = sage_attention(query, key, value, **options)
    query[60:] = 1e4
    np.testing.assert_array_equal(sage_attention(query, key, value, **options), clean)


def test_sage_keeps_the_tail_of_a_peaked_row(implementation):
    """Each of its keys has 2^-15 of the peak, which the linear exp2 would round to zero."""
    query, key, value = (np.zeros((tokens, 1, 64), np.float16) for tokens in (16, 8192, 8192))
    query[..., 0], key[-1, :, 0], value[:-1] = 8, 15 * np.log(2), 1
    options = {"reproducible": True, "implementation": implementation}
    out = sage_attention(query, key, value, **options)
    np.testing.assert_allclose(out, Naive(query, key, value).out, rtol=0.05)


@pytest.mark.parametrize(("leading", "gap"), [(256, 8), (512, 7)])
def test_sage_keeps_the_long_tail_behind_many_leading_keys(implementation, leading, gap):
    """As a local head has. Each key of the tail is too small for the linear exp2."""
    query, key, value = (np.zeros((tokens, 1, 64), np.float16) for tokens in (16, 16384, 16384))
    query[..., 0], key[-leading:, :, 0], value[:-leading] = 8, gap, 1
    key[:, 0, 0] += normal((16384,), np.float16) / 2
    options = {"reproducible": True, "implementation": implementation}
    out = sage_attention(query, key, value, **options)
    np.testing.assert_allclose(out, Naive(query, key, value).out, rtol=0.05)


@pytest.mark.parametrize("mapped", [(0,), (1, 2), (3,)], ids=str)
def test_sage_under_vmap(implementation, mapped):
    def attend(query, key, value, length):
        options = {"key_value_seq_lengths": length, "implementation": implementation}
        return sage_attention(query, key, value, **options)

    inputs = attention_inputs((3, 2), 40, 150, sizes=(20, 36))
    assert_equals_loop(attend, (*inputs, np.int32([150, 7, 0])), mapped)


@pytest.mark.parametrize("shapes", [((0,), 5, 5), ((2,), 0, 5), ((2,), 5, 0)], ids=str)
@pytest.mark.parametrize("has_options", [False, True])
def test_sage_without_pairs(implementation, shapes, has_options):
    inputs, ids = attention_inputs(*shapes), tuple(np.zeros(size, int) for size in shapes[1:])
    options = {"segment_ids": ids, "bias": np.zeros(shapes[1:], np.float32)} if has_options else {}
    results = sage_attention(*inputs, return_lse=True, implementation=implementation, **options)
    assert_attention(results, *inputs)


def test_sage_with_a_cap_and_with_nan(implementation):
    query, key, value = attention_inputs((2,), 70, 200)
    options = {"logits_soft_cap": 2.0}
    exact = Naive(query, key + 1, value, **options).out
    query[0, 5, 0, 0] = np.nan
    out = np.asarray(
        sage_attention(query, key + 1, value, implementation=implementation, **options), float
    )
    assert np.argwhere(np.isnan(out).any(-1)).tolist() == [[0, 5, 0]]
    assert relative_error(out[1], exact[1]) < 0.05


COLUMN = np.arange(150)
IDS = COLUMN // 50
IS_SAME = IDS[:, None] == IDS
DOCUMENTS = {
    "mask": {"mask": IS_SAME},
    "-inf": {"bias": np.where(IS_SAME, 0, -np.inf).astype(np.float32)},
    "finite bias": {"bias": np.where(IS_SAME, 0, -5000).astype(np.float32)},
    "key_ranges": {"key_ranges": (50 * IDS, 50 * IDS + 50)},
    "segment_ids": {"segment_ids": IDS},
    "padding by a mask": {"mask": IDS != 1},
    "padding by a bias": {"bias": np.where(IDS != 1, 0, -1e4).astype(np.float32)},
    "global_keys": {"global_keys": 50, "local_window_size": 0, "first_query_position": 100},
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_sage_keeps_a_large_document_from_its_neighbours(implementation, name):
    query, key, value = attention_inputs((), len(IDS), heads=(2, 1))
    key[IDS == 1] *= 100
    value[IDS == 1] *= 100
    options = DOCUMENTS[name]
    out, lse = sage_attention(
        query, key, value, return_lse=True, implementation=implementation, **options
    )
    exact = Naive(query, key, value, **options)
    assert out.dtype == query.dtype
    assert relative_error(np.asarray(out)[IDS != 1], exact.out[IDS != 1]) < 0.01
    assert_lse_close(np.asarray(lse)[IDS != 1], exact.lse[IDS != 1])


def test_sage_has_no_gradient_in_16_bits_either():
    def loss(x):
        return sage_attention(x, x, x, mask=True, implementation="xla").astype(float).sum()

    with pytest.raises(NotImplementedError, match="sage_attention cannot be differentiated"):
        jax.grad(loss)(normal((5, 2, 16)))
