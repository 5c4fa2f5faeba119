"""The arguments of top-k attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import append_and_attend, paged_attention, paged_mla_attention, sparse_attention
from tests.support.caches import assert_same_bits
from tests.support.inputs import attention_inputs, normal

QUERY, KEY, VALUE = attention_inputs((2,), 3, 9)
LISTS = np.arange(48).reshape(2, 3, 2, 4) % 11
GOOD = {"query": QUERY, "key": KEY, "value": VALUE, "key_indices": LISTS}
POOL, TABLE, LENGTHS = normal((4, 8, 2, 64)), np.int32([[0, 1], [2, 3]]), [9, 16]


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [
        (TypeError, {"key_indices": None}, "key_indices must hold integers"),
        (TypeError, {"key_indices": LISTS * 0.5}, "key_indices must hold integers"),
        (TypeError, {"key_indices": jnp.asarray(LISTS) > 0}, "key_indices must hold integers"),
        (TypeError, {"key_indices": [[0, 1], [2]]}, "key_indices .* pad its lists .* with -1"),
        (ValueError, {"key_indices": LISTS[:, :, 0]}, r"key_indices .* \[2, 3, 2 or 1, M\]"),
        (ValueError, {"key_indices": LISTS[:, :2]}, r"key_indices .* \(2, 2, 2, 4\)"),
        (ValueError, {"key_indices": LISTS.repeat(2, 2)}, "key_indices .* KV head"),
        (ValueError, {"key_indices": 3}, "key_indices must have shape"),
        (ValueError, {"block_size": 0}, "block_size must be a positive int"),
        (ValueError, {"block_size": 2.0}, "block_size must be a positive int"),
        (ValueError, {"value_dim": 32}, "value_dim must be given if value is None, and only then"),
        (ValueError, {"value": None}, "value_dim must be given"),
        (ValueError, {"value": None, "value_dim": 65}, "value_dim .* from 1 to the rows' 64"),
        (ValueError, {"value": None, "value_dim": 0}, "value_dim .* from 1"),
        (TypeError, {"key": KEY.astype(jnp.float8_e4m3fn)}, "key must be .*bfloat16"),
        (ValueError, {"value": VALUE[:, :8]}, "value must match key"),
        (ValueError, {"key_value_seq_lengths": [1, 10]}, "key_value_seq_lengths"),
    ],
)
def test_bad_arguments(error, changes, message):
    with pytest.raises(error, match=message):
        sparse_attention(**GOOD | changes)


def test_bad_arguments_of_paged_calls():
    arrays = QUERY, POOL, POOL, TABLE, LENGTHS
    with pytest.raises(ValueError, match="block_size is 4, but key_indices is None"):
        paged_attention(*arrays, block_size=4)
    with pytest.raises(ValueError, match=r"key_indices .* \[2, 2 or 1, M\]"):
        paged_attention(QUERY[:, 0], *arrays[1:], key_indices=LISTS)
    with pytest.raises(ValueError, match=r"key_indices .* \[2, 3, M\]"):
        paged_mla_attention(
            QUERY, POOL[:, :, 0], TABLE, LENGTHS, scale=1.0, value_dim=32, key_indices=LISTS
        )


def test_new_tokens_need_their_pages_though_nobody_lists_them():
    new, table = normal((2, 3, 2, 64)), np.int32([[0, 1], [2, 99]])
    with pytest.raises(ValueError, match=r"page_table .* sequence 1"):
        append_and_attend(QUERY, new, new, (POOL, POOL), table, LENGTHS, key_indices=LISTS % 8)


def test_the_host_leaves_out_the_pages_outside_a_window():
    arrays = QUERY, POOL, POOL, np.int32([[0, 1], [-1, 3]]), LENGTHS
    out = paged_attention(*arrays, key_indices=LISTS, local_window_size=5, implementation="xla")
    assert np.isfinite(np.float32(out)).all()
    with pytest.raises(ValueError, match=r"page_table .* sequence 1"):
        paged_attention(*arrays, key_indices=LISTS % 8 | 7, local_window_size=6)


def test_lists_of_any_integers():
    def attend(lists):
        return sparse_attention(QUERY, KEY, VALUE, lists, implementation="xla")

    expected, wide = attend(LISTS), np.where(LISTS < 9, LISTS, LISTS * 2**32)
    for lists in (LISTS.tolist(), np.uint8(LISTS), jnp.int16(LISTS), wide, np.uint64(wide)):
        assert_same_bits(attend(lists), expected)
    with jax.enable_x64():
        assert_same_bits(jax.jit(attend)(wide), expected)
    assert not attend([[[[]]] * 3] * 2).any()
