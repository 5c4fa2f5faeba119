"""cc/core/ against brute force."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import _on_cpu
from tests.support import strategies
from tests.support.reference import visible_pairs

INT_MAX = 2**31 - 1
VARIANTS = _on_cpu.forward_variants()


@settings(max_examples=500)
@given(st.integers(0, INT_MAX), st.integers(1, 300) | st.integers(1, INT_MAX))
def test_division(dividend, divisor):
    for value in (dividend, INT_MAX, max(INT_MAX // divisor * divisor - 1, 0)):
        assert _on_cpu.divide(value, divisor) == divmod(value, divisor)


@settings(max_examples=500)
@given(*[st.integers(-20, 280) | st.integers(-2 * 10**9, 2 * 10**9)] * 2, st.sampled_from([0, 32]))
def test_mask_bits(begin, end, first_slot):
    for lane in range(4):
        columns = [_on_cpu.column_of_slot(first_slot + bit, lane) for bit in range(32)]
        expected = sum((begin <= column < end) << bit for bit, column in enumerate(columns))
        assert _on_cpu.slot_bits(begin, end, lane, first_slot) == expected


@settings(max_examples=150)
@given(st.data(), st.sampled_from(sorted(VARIANTS)), strategies.WINDOW_SIDE, strategies.WINDOW_SIDE)
def test_tiles_cover_each_row_once_and_all_that_it_sees(data, variant, left, right):
    _, _, consumer_wgs, block_keys = VARIANTS[variant]
    queries, keys = data.draw(strategies.TOKENS), data.draw(st.integers(1, 900))
    batch, key_heads = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))
    group = data.draw(st.sampled_from([1, 2, 3, 7, 8]))
    position = data.draw(st.integers(-500, 900) | st.sampled_from([-INT_MAX - 1, INT_MAX]))
    lengths = data.draw(st.integers(-1, queries + 1)), data.draw(st.integers(-1, keys + 1))
    # A huge head size makes the sections small, so that there are several.
    size = data.draw(st.sampled_from([64, 4096]))
    problem = _on_cpu.Problem(
        batch,
        queries,
        keys,
        key_heads * group,
        key_heads,
        size,
        size,
        left,
        right,
        position,
        *lengths,
    )
    visible = visible_pairs(
        (),
        queries,
        keys,
        local_window_size=(left, right),
        first_query_position=position,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
    )

    written = np.zeros((batch, queries, key_heads, group), int)
    tiles = problem.forward_tiles(consumer_wgs, block_keys, data.draw(st.sampled_from([1, 132])))
    for element, key_head, first_key, blocks, live_end, wg_tiles in tiles:
        assert blocks >= 1
        seen = np.zeros(keys, bool)
        for rows, interior_begin, interior_end, last_block_keys in wg_tiles:
            tokens, indices = np.array(rows).T
            exists = (tokens >= 0) & (tokens < queries)
            tokens, place = tokens[exists], np.unravel_index(indices[exists], written.shape)
            assert (place[0] == element).all()
            assert (place[1] == tokens).all()
            assert (place[2] == key_head).all()
            np.add.at(written, place, 1)

            live = visible[tokens[tokens < lengths[0]]]
            for block in range(interior_begin, min(interior_end, blocks)):
                start = first_key + block * block_keys
                assert (live[:, start : start + block_keys].sum(1) == block_keys).all()
            last_start = first_key + (blocks - 1) * block_keys
            assert not live[:, max(last_start + last_block_keys, 0) :].any()
            seen |= live.any(0)

        if seen.any():
            low, high = np.flatnonzero(seen)[[0, -1]]
            assert first_key == low
            assert (blocks - 1) * block_keys <= high - first_key < blocks * block_keys
            assert high < live_end
        assert live_end <= max(lengths[1], 0)
    assert (written == 1).all()


def test_the_longest_tiles_start_first():
    tiles = _on_cpu.Problem(2, 4000, 4000, 4, 4, 128, 128, right=0).forward_tiles(2, 128, 132)
    lengths = [tile[3] for tile in tiles]
    assert lengths == sorted(lengths, reverse=True)
    assert lengths[0] > lengths[-1]


@pytest.mark.parametrize("queries", [1, 5000])
def test_every_pair_of_head_sizes_gets_a_kernel_that_fits(queries):
    for head_size in range(8, 257, 8):
        for value_size in range(8, 257, 8):
            problem = _on_cpu.Problem(4, queries, 5000, 8, 2, head_size, value_size)
            largest_head, largest_value, *_ = VARIANTS[problem.forward_variant()]
            assert head_size <= largest_head
            assert value_size <= largest_value
            assert max(largest_head, largest_value) < max(head_size, value_size) + 64


@settings(max_examples=400)
@given(
    st.data(),
    st.sampled_from(sorted(_on_cpu.backward_variants())),
    strategies.WINDOW_SIDE,
    strategies.WINDOW_SIDE,
)
def test_backward_tiles_visit_what_is_seen_and_get_their_tickets_in_order(
    data, variant, left, right
):
    """A semaphore ticket that never comes up would hang the kernel."""
    _, _, block_queries, tile_keys = _on_cpu.backward_variants()[variant]
    queries, keys = data.draw(st.integers(1, 700)), data.draw(st.integers(1, 700))
    position = data.draw(st.integers(-800, 800) | st.sampled_from([-INT_MAX - 1, INT_MAX]))
    lengths = [data.draw(st.just(size) | st.integers(-1, size + 1)) for size in (queries, keys)]
    head_shares, token_shares = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 5))
    size = data.draw(st.sampled_from([64, 4096]))
    problem = _on_cpu.Problem(3, queries, keys, 4, 2, size, size, left, right, position, *lengths)
    visible = visible_pairs(
        (),
        queries,
        keys,
        local_window_size=(left, right),
        first_query_position=position,
        query_seq_lengths=lengths[0],
        key_value_seq_lengths=lengths[1],
    )

    tiles = problem.backward_tiles(head_shares, token_shares, block_queries, tile_keys)
    visited, additions = collections.defaultdict(list), collections.Counter()
    for element, key_head, first_head, first_key, blocks in tiles:
        assert key_head == first_head // 2
        visited[element, first_head, first_key] += [block for block, *_ in blocks]
        for block, is_interior, ticket in blocks:
            rows = visible[block * block_queries :][:block_queries, first_key:][:, :tile_keys]
            assert is_interior == (rows.sum() == block_queries * tile_keys)
            assert ticket == additions[element, first_head, block]
            additions[element, first_head, block] += 1
    assert len(tiles) == len(visited) * token_shares
    assert len(visited) == 3 * 2 * head_shares * -(-keys // tile_keys)
    for (*_, first_key), blocks in visited.items():
        rows = np.flatnonzero(visible[:, first_key : first_key + tile_keys].any(1))
        assert sorted(blocks) == sorted(set(rows // block_queries))


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(1, 16), st.integers(1, 300))
def test_a_backward_pass_keeps_to_its_scratch(queries, keys, group, parts):
    heads, tokens = _on_cpu.Problem(1, queries, keys, group, 1, 64, 64).backward_splits(parts)
    assert group % heads == 0
    assert 1 <= heads * tokens <= parts


def test_a_backward_pass_is_cut_only_while_sms_are_idle():
    def splits(batch, keys):
        return _on_cpu.Problem(batch, 4096, keys, 8, 8, 64, 64).backward_splits(32)

    assert splits(1, 77) == (1, 16)
    assert splits(1, 2048) == splits(16, 77) == (1, 1)


def test_unknown_work_is_not_cut_into_a_second_wave():
    problem = _on_cpu.Problem(1, 2048, 2048, 8, 8, 128, 128, right=0)
    assert problem.backward_splits(2) == (1, 2)
    assert problem.with_rows(*[False] * 6).backward_splits(2) == (1, 1)


def test_a_lane_finds_its_lse_and_delta_four_at_a_time():
    for lane, slot in np.ndindex(4, 16):
        index = _on_cpu.stats_index(_on_cpu.column_of_slot(slot, lane))
        assert index == slot // 4 * 16 + lane * 4 + slot % 4


def kv_splits_for(lengths, queries=1, parts=10_000):
    """The plan for 32/8 heads on 132 SMs, as pairs of a sequence and its KV splits."""
    problem = _on_cpu.Problem(len(lengths), queries, max(lengths), 32, 8, 128, 128)
    return problem.plan(lengths, parts)


@pytest.mark.parametrize(
    ("sequences", "keys", "queries"), [(1, 2**17, 1), (8, 2048, 1), (3, 50_000, 4), (1, 16384, 128)]
)
def test_few_tiles_are_split_into_nearly_full_waves(cpu_handlers, sequences, keys, queries):
    tiles = (
        sum(splits for _, splits in kv_splits_for([keys] * sequences, queries))
        * 8
        * -(-queries // 32)
    )
    assert tiles / -(-tiles // 132) > 118


def test_enough_tiles_are_left_whole(cpu_handlers):
    assert {splits for _, splits in kv_splits_for([4096] * 64)} == {1}


def test_only_long_sequences_are_split_and_idle_ones_are_left_out(cpu_handlers):
    plan = kv_splits_for([100, 0, 60_000, 500, 0])
    assert [sequence for sequence, _ in plan] == [2, 3, 0]
    assert [splits > 1 for _, splits in plan] == [True, False, False]


@pytest.mark.parametrize("parts", [0, 1, 5, 15])
def test_a_plan_keeps_to_its_scratch(cpu_handlers, parts):
    [(_, splits)] = kv_splits_for([2**17], parts=parts)
    assert splits <= max(parts, 1)
