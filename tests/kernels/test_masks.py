"""Segments, ranges, global keys and boolean masks, in both passes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention, multi_item_ranges, paged_attention, ragged_attention
from tests.support.batches import Batch
from tests.support.inputs import attention_inputs, normal, with_dead_data
from tests.support.options import check, random_mask, random_ranges, random_runs, runs
from tests.support.reference import assert_attention

TOKENS = 700
ROWS = np.arange(TOKENS)
CHUNKS = ROWS // 256 * 256
TREE = random_mask((TOKENS, TOKENS), 192)

MASKS = {
    "runs": {"segment_ids": runs([300, 1, 63, 336])},
    "causal runs out of order": {
        "segment_ids": runs([129, 400, 171], [5, -2, 0]),
        "is_causal": True,
    },
    "an id in two runs": {"segment_ids": runs([100, 300, 200, 100], [1, 2, 1, 3])},
    "scattered ids": {"segment_ids": np.random.default_rng(0).integers(0, 3, (2, TOKENS))},
    "an id for each token": {"segment_ids": ROWS[::-1] * 1009},
    "ids of their own for keys": {
        "segment_ids": (runs([350, 350])[None], runs([200, 500], [1, 7])[None])
    },
    "prefix": {"key_ranges": (ROWS * 0, np.maximum(ROWS + 1, 300))},
    "chunks": {"key_ranges": (CHUNKS, CHUNKS + 256), "is_causal": True},
    "random ranges": {"key_ranges": random_ranges((2, TOKENS), TOKENS)},
    "falling ranges": {"key_ranges": (TOKENS - 200 - ROWS, TOKENS - ROWS)},
    "first keys and a window": {"global_keys": 4, "local_window_size": (100, 0)},
    "many global keys": {"global_keys": [300, 0], "local_window_size": (30, 10)},
    "global keys in segments": {
        "global_keys": 150,
        "local_window_size": (50, 50),
        "segment_ids": runs([100, 600]),
    },
    "causal array": {"mask": np.tri(TOKENS, dtype=bool)},
    "blocks": {"mask": TREE},
    "blocks and a window": {"mask": TREE, "local_window_size": (333, 77), "global_keys": 130},
    "a mask for each head": {"mask": random_mask((2, 4, TOKENS, TOKENS), 256)},
    "a mask of keys": {"mask": random_mask((2, 1, 1, TOKENS), 130)},
    "a mask of rows": {"mask": random_mask((TOKENS, 1), 130)},
    "nothing visible": {"mask": np.array(False)},
}


@pytest.mark.parametrize("name", MASKS)
def test_each_mask(implementation, name):
    check(implementation, attention_inputs((2,), TOKENS, sizes=(128, 32)), **MASKS[name])


@pytest.mark.parametrize("name", ["an id in two runs", "blocks and a window", "falling ranges"])
def test_reproducible_gradients_keep_their_order_around_skipped_blocks(kernels, name):
    inputs = attention_inputs((1,), TOKENS, heads=(2, 1))
    first, second = (check(kernels, inputs, True, **MASKS[name]) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1023), (63, 129), (257, 65), (3, 2500)])
def test_all_masks_with_lengths_and_dead_data(implementation, queries, keys):
    bounds = {
        "query_seq_lengths": [queries, queries // 2],
        "key_value_seq_lengths": [keys - 30, keys],
        "first_query_position": [keys - queries, 40],
        "is_causal": True,
    }
    check(
        implementation,
        with_dead_data(attention_inputs((2,), queries, keys), np.nan, **bounds),
        segment_ids=(random_runs((2, queries), 2), random_runs((2, keys), 2)),
        key_ranges=random_ranges((2, queries), keys),
        global_keys=[33, 5],
        mask=random_mask((queries, keys), 100),
        **bounds,
    )


def test_ids_beyond_32_bits_stay_apart():
    inputs = attention_inputs((), 9, dtype=np.float32)
    ids = runs([4, 5])
    expected = dot_product_attention(*inputs, segment_ids=ids, implementation="xla")
    for wide in (ids.astype(np.int64) << 40, ids.astype(np.uint32) + 2**31):
        with jax.enable_x64():
            actual = dot_product_attention(*inputs, segment_ids=wide, implementation="xla")
        np.testing.assert_allclose(actual, expected, atol=1e-6)


IN_ITEM = np.array([0, 0, 0, 0, 0, 1, 2, 0, 1, 2, 0])


def score_items(form, implementation, query, key, value):
    options = {"is_causal": True, "global_keys": 4, "implementation": implementation}
    if form == "dense":
        ranges = multi_item_ranges(IN_ITEM)
        return dot_product_attention(query, key, value, key_ranges=ranges, **options)[4:]
    if form == "ragged":
        offsets = [0, 0, len(query)]
        ranges = multi_item_ranges(IN_ITEM, query_offsets=offsets)
        return ragged_attention(query, key, value, offsets, key_ranges=ranges, **options)[4:]
    ranges = multi_item_ranges(IN_ITEM[None, 4:], first_query_position=[4])
    cache = key[:, None], value[:, None], [list(range(11))], [11]
    return paged_attention(query[None, 4:], *cache, key_ranges=ranges, **options)[0]


@pytest.mark.parametrize("form", ["dense", "ragged", "paged"])
def test_each_item_is_scored_as_if_alone(implementation, form):
    inputs = attention_inputs((), len(IN_ITEM))
    out = np.asarray(score_items(form, implementation, *inputs))
    for item in ([5, 6], [8, 9]):
        query, key, value = (array[[0, 1, 2, 3, *item]] for array in inputs)
        options = {"is_causal": True, "first_query_position": 4}
        _, lse = dot_product_attention(
            query[4:], key, value, return_lse=True, implementation="xla", **options
        )
        assert_attention((out[np.subtract(item, 4)], lse), query[4:], key, value, **options)


def test_multi_item_ranges_restart_in_each_sequence():
    start, end = multi_item_ranges(
        [0, 1, 2, 0, 1], first_query_position=[10, 0, 20], query_offsets=[0, 3, 3, 5]
    )
    assert (start.tolist(), end.tolist()) == ([11, 11, 11, 21, 21], [11, 12, 13, 21, 22])


@pytest.mark.gpu
def test_an_item_of_70000_tokens():
    in_item = np.concatenate([np.zeros(101, int), np.arange(1, 70_001), [0, 1, 2]])
    inputs = attention_inputs((), len(in_item), heads=(1, 1))
    ranges = multi_item_ranges(in_item)
    options = {"is_causal": True, "global_keys": 100}
    results = dot_product_attention(*inputs, key_ranges=ranges, return_lse=True, **options)
    assert_attention(
        [result[-20:] for result in results],
        inputs[0][-20:],
        *inputs[1:],
        key_ranges=[bound[-20:] for bound in ranges],
        first_query_position=len(in_item) - 20,
        **options,
    )


@pytest.mark.gpu
def test_80000_segments():
    inputs = [normal((80_000 * 16, 1, 64), seed=seed) for seed in range(3)]
    ids = jnp.repeat(jnp.arange(80_000)[::-1], 16)
    results = dot_product_attention(*inputs, segment_ids=ids, is_causal=True, return_lse=True)
    assert_attention([each[-16:] for each in results], *(x[-16:] for x in inputs), is_causal=True)


@pytest.mark.parametrize("page_size", [1, 16])
def test_pages_between_the_global_keys_and_the_window_are_dead(implementation, page_size):
    batch, counts = Batch([(1, 3000), (70, 900), (2, 50), (1, 2)]), [4, 200, 4, 4]
    options = {"local_window_size": (200, 0), "global_keys": counts}
    results = paged_attention(
        batch.query,
        *batch.paged(page_size, left=200, global_keys=counts),
        query_offsets=batch.query_offsets,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    batch.assert_attention(results, is_causal=True, **options)


@pytest.mark.parametrize("shape", [(3, 5, 5), (15, 5), (5, 5)])
def test_draft_tree(implementation, shape):
    batch = Batch([(5, 2000), (5, 5), (5, 130)], (8, 2), (128, 128))
    parents = [0, 0, 0, 1, 2]
    tree = np.eye(5, dtype=bool)
    for token, parent in enumerate(parents):
        tree[token] |= tree[parent]
    trees = np.broadcast_to(tree, (3, 5, 5))
    results = paged_attention(
        batch.query.reshape(3, 5, 8, 128),
        *batch.paged(16),
        mask=tree if shape == tree.shape else trees.reshape(shape),
        return_lse=True,
        implementation=implementation,
    )
    batch.assert_attention(results, is_causal=True, mask=trees)


@pytest.mark.parametrize("size", [64, 128])
def test_a_reproducible_sequence_ignores_its_neighbours_mask(kernels, size):
    batch, mask = Batch([(8, 384), (8, 384)], (1, 1), (size, size)), np.ones((16, 384), bool)
    options = {"reproducible": True, "implementation": kernels}
    before = ragged_attention(*batch.ragged(), mask=mask, **options)
    mask = mask.copy()
    mask[8:, ::7] = mask[8:, :128] = False
    after = ragged_attention(*batch.ragged(), mask=mask, **options)
    np.testing.assert_array_equal(before[:8], after[:8])


def test_a_tile_with_more_block_runs_than_the_kernels_announce_ahead(kernels, emulator):
    emulator(num_sms=2)
    mask = np.arange(5000) // 128 % 2 == 0
    check(kernels, attention_inputs((), 200, 5000, heads=(2, 2)), True, mask=mask)
    check(kernels, attention_inputs((), 5000, 200, heads=(1, 1)), mask=mask[:, None])
