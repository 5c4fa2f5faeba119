"""Segment ids and key ranges beyond int32, on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention, paged_attention
from tests.support.inputs import attention_inputs

INPUTS = attention_inputs((), 4, sizes=(8, 8), dtype=np.float32)
QUERY_IDS, KEY_IDS = np.array([0, 1, 1, 2]), np.array([1, 0, 1, 3])


def assert_same_results(name, wide, clean):
    results = (dot_product_attention(*INPUTS, **{name: each}) for each in (wide, clean))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    "ids",
    [
        (QUERY_IDS << 40, KEY_IDS << 40),
        (QUERY_IDS + 2**62, (KEY_IDS + 2**62).astype(np.uint64)),
        ([5, 2**63, 2**63, 2**63 + 1], [2**63, 5, 2**63, -(2**127)]),
        (np.int32([0, 1, 1, -1]), np.uint32([1, 0, 1, 2**32 - 1])),
    ],
    ids=["int64", "uint64", "lists", "uint32"],
)
def test_ids_keep_their_equality(ids):
    assert_same_results("segment_ids", ids, (QUERY_IDS, KEY_IDS))


def test_an_unsigned_id_is_no_negative_one():
    ids = jnp.int32([0, 1, 1, -1]), jnp.uint32([1, 0, 1, 2**32 - 1])
    assert_same_results("segment_ids", ids, (QUERY_IDS, KEY_IDS))


def test_one_array_of_ids():
    assert_same_results("segment_ids", KEY_IDS << 40, KEY_IDS)
    with jax.enable_x64():
        assert_same_results("segment_ids", jnp.asarray(KEY_IDS << 40), KEY_IDS)


def test_ranges_are_clamped():
    wide = [-(2**70), 1, 2**32, 0], np.int64([2, 2**63 - 1, 4, -(2**32) + 3])
    clean = [0, 1, 4, 0], [2, 4, 4, 0]
    assert_same_results("key_ranges", wide, clean)
    query, key, value = (each[None] for each in INPUTS)
    np.testing.assert_array_equal(
        *(paged_attention(query, key, value, [[0]], [4], key_ranges=each) for each in (wide, clean))
    )
