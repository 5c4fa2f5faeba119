"""Python gives each call exactly the scratch that its handler asks for."""

import math

from hypothesis import given
from hypothesis import strategies as st

from jax_fmha._ffi import scratch
from tests import _on_cpu

needed = _on_cpu.scratch
counts, tokens = st.integers(1, 70), st.integers(1, 300) | st.integers(1, 10**9)
head_sizes = st.integers(1, 72).map(lambda eighths: 8 * eighths)


@given(counts, counts, st.integers(0, 2**20), counts, head_sizes)
def test_forward(shared, sequences, parts, group_heads, value_size):
    words = scratch.forward_words(
        shared=shared,
        sequences=sequences,
        parts=parts,
        group_heads=group_heads,
        value_size=value_size,
    )
    assert words == needed.forward_words(shared * sequences, parts, group_heads, value_size)


@given(counts, counts, tokens, tokens, st.integers(1, 2000))
def test_fixed_splits(sequences, min_queries, more, keys, group_heads):
    sizes = {"sequences": sequences, "min_queries": min_queries, "max_queries": min_queries + more}
    sizes |= {"keys": keys, "group_heads": group_heads}
    assert scratch.fixed_split_parts(**sizes) == needed.fixed_split_parts(*sizes.values())


@given(tokens, counts, st.integers(1, 64), tokens, head_sizes, st.booleans())
def test_decoding_has_room_for_a_cta(partitionable, sequences, rows, keys, value_size, is_fixed):
    sizes = {"rows": rows, "keys": keys, "value_size": value_size, "reproducible": is_fixed}
    words = scratch.decode_words(partitionable=partitionable, sequences=sequences, **sizes)
    assert needed.decode_words(*sizes.values()) <= words <= 2**25 + 256


def test_o_accum():
    def slots(keys):
        return scratch.o_accum_slots(
            partitionable=1, shared=1, queries=1, keys=keys, group_heads=1, max_head_size=256
        )

    assert scratch.O_ACCUM_SLOT_WORDS == needed.O_ACCUM_SLOT_WORDS
    assert slots(needed.MAX_KEYS_WITHOUT_O_ACCUM) == 0 < slots(needed.MAX_KEYS_WITHOUT_O_ACCUM + 1)


@given(counts, tokens, tokens, counts, counts, head_sizes, head_sizes)
def test_backward(shared, queries, keys, group_heads, splits, head_size, value_size):
    shapes = [
        scratch.dq_accum_shape(
            shared=shared, queries=queries, group_heads=group_heads, head_size=head_size
        ),
        scratch.block_bounds_shape(
            shared=shared, queries=queries, keys=keys, group_heads=group_heads
        ),
        scratch.row_ranges_shape(shared=shared, queries=queries, keys=keys),
        scratch.dkv_partials_shape(
            shared=shared, keys=keys, splits=splits, head_size=head_size, value_size=value_size
        ),
    ]
    assert list(map(math.prod, shapes)) == [
        needed.dq_accum_words(shared, queries, group_heads, head_size),
        needed.block_bounds_words(shared, queries, keys, group_heads),
        needed.row_ranges_words(shared, queries, keys),
        needed.dkv_partials_words(shared, keys, splits, head_size, value_size),
    ]


@given(counts, st.integers(0, 2**40), tokens, tokens, counts, head_sizes)
def test_float16_copies(shared, elements, queries, keys, group_heads, sizes):
    words = scratch.float16_words(
        shared=shared,
        elements=elements,
        queries=queries,
        keys=keys,
        group_heads=group_heads,
        head_sizes=sizes,
    )
    assert words == needed.float16_words(shared, elements, queries, keys, group_heads, sizes)


@given(tokens, tokens, st.booleans())
def test_block_lists(queries, keys, is_backward):
    shape = scratch.block_lists_shape(queries=queries, keys=keys, is_backward=is_backward)
    assert shape == needed.block_lists_shape(queries, keys, is_backward)


@given(tokens, tokens, head_sizes, st.booleans())
def test_lists_of_keys(rows, positions, size, reproducible):
    assert [
        scratch.resolved_list_words(positions=positions),
        scratch.list_partial_words(rows=rows, value_size=size),
        scratch.dkv_accum_row_words(sizes=[size, 40], reproducible=reproducible),
    ] == [
        needed.resolved_list_words(positions),
        needed.list_partial_words(rows, size),
        needed.dkv_accum_row_words(32 * math.ceil(size / 32) + 64, reproducible),
    ]
