"""The size of every scratch buffer, from shapes and flags alone.

The GPU may be unknown until the program runs, so these suit any. Exported programs keep the sizes
that they were lowered with, and the handlers check that they suffice (cc/ffi/scratch.h).

A word has four bytes. Sizes are for one element of the axes that XLA may partition, which include
the KV heads; the handlers pool them. `partitionable` counts those elements, and `shared` is the
axis `R` of `Arrangement`. Head sizes are padded as the kernels get them, and `group_heads` is the
query heads of one KV head.

Tokens and batch sizes may be symbolic. JAX then works these sizes out in 32 bits.
"""

import itertools
from collections.abc import Sequence

from jax_fmha._integers import ceil_div, is_at_most, is_symbolic, maximum, minimum, one_if_at_most

_WG_ROWS, _TILE_ROWS = 64, 128  # Of a warpgroup, and of a forward tile.
_FEW_FORWARD_TILES = 64
_MAX_SPLIT_TILES, _MAX_SPLIT_ROWS = 4096, 49152  # That split-KV holds partial results for.
_MAX_HANDLED_SPLIT_ROWS = 2**24  # kMaxSplitKvRows
_MIN_SPLIT_KEYS = 128
_MAX_SMS = 160
_MAX_KEYS_WITHOUT_O_ACCUM = 256
O_ACCUM_SLOT_WORDS = _TILE_ROWS * 256

_FIXED_SPLIT_KEYS, _MAX_FIXED_PARTS, _MAX_FIXED_PART_ROWS = 2048, 16, 1024  # FixedSplits
_DECODE_COUNTERS, _DECODE_SPLIT_KEYS, _MAX_DECODE_SPLITS = 256, 512, 32  # DecodeScratch
_MAX_DECODE_WORDS, _MAX_REPRODUCIBLE_DECODE_WORDS = 3 * 2**22, 2**25

_LIST_TILES, _MIN_SPLIT_POSITIONS, _MAX_LIST_SPLITS = 8 * _MAX_SMS, 64, 32

_TILE_KEYS, _Q_BLOCK_ROWS = 128, 64
_ENOUGH_BACKWARD_TILES, _FEW_BACKWARD_TILES = 512, 288  # A few waves, and two.
_MAX_PER_HEAD_WORDS = 2**30
_ONE_WAVE_TILES, _MAX_LAST_WAVE_PARTS, _MIN_LAST_WAVE_STEPS = 100, 1056, 32
_L2_BYTES = 20 * 2**20  # head_splits_for_l2
_MAX_DKV_SUMS_WORDS = 2**27


def max_tile_keys(*, queries: int, keys: int, left: int | None, right: int | None) -> int:
    """The most keys that a forward tile can see through a window."""
    if left is None or right is None:
        return keys
    return minimum(keys, min(left + right, 2**30) + minimum(queries, _TILE_ROWS))


def dense_may_split_kv(
    *, batch_heads: int, queries: int, group_heads: int, tile_keys: int, is_tf32: bool = False
) -> int:
    """1 or 0. It takes few queries or few tiles, and enough keys to repay two more launches."""
    rows = queries * group_heads
    tiles = batch_heads * ceil_div(rows, _TILE_ROWS)
    keys = 2 * _MIN_SPLIT_KEYS if is_tf32 else 1024
    return maximum(
        one_if_at_most(rows, _WG_ROWS) * one_if_at_most(keys, tile_keys),
        one_if_at_most(tiles, _FEW_FORWARD_TILES) * one_if_at_most(2 * keys, tile_keys),
    )


def split_kv_parts(
    *, partitionable: int, shared: int, queries: int, group_heads: int, tile_keys: int
) -> int:
    """A part is one KV split's `out` and `lse` for one token. A plan splits less if it must."""
    kv_splits = minimum(tile_keys // _MIN_SPLIT_KEYS, _MAX_SPLIT_TILES)
    rows = _MAX_SPLIT_TILES * minimum(queries * group_heads, _MAX_SPLIT_ROWS // _MAX_SPLIT_TILES)
    wanted = minimum(shared * queries, _MAX_SPLIT_ROWS) * kv_splits
    return one_if_at_most(2, kv_splits) * minimum(rows // (partitionable * group_heads), wanted)


def max_split_kv_parts(*, partitionable: int, group_heads: int) -> int:
    """The attribute for a symbolic number of parts that is not 0. The scratch then limits them."""
    if is_symbolic(partitionable):
        return _MAX_HANDLED_SPLIT_ROWS // _MAX_SPLIT_ROWS
    return _MAX_SPLIT_ROWS // (partitionable * group_heads)


def forward_words(
    *, shared: int, sequences: int, parts: int, group_heads: int, value_size: int
) -> int:
    """The plan's header, entries and 32 end marks, and then split-KV's parts."""
    return 8 * (1 + shared * sequences + 32) + parts * (4 + group_heads * (value_size + 2))


def fixed_split_parts(
    *, sequences: int, min_queries: int, max_queries: int, keys: int, group_heads: int
) -> int:
    """For a reproducible paged call, whose splits must not depend on the room that they find."""
    most, splits = (
        min(_MAX_FIXED_PARTS, _MAX_FIXED_PART_ROWS // group_heads),
        keys // _FIXED_SPLIT_KEYS,
    )
    may_split = one_if_at_most(2, splits) * one_if_at_most(min_queries, most // 2)
    return may_split * sequences * minimum(most, minimum(max_queries, most) * splits)


def decode_words(
    *, partitionable: int, sequences: int, rows: int, keys: int, value_size: int, reproducible: bool
) -> int:
    """Counters, and each CTA's partials. A device with few of the heads may run fewer CTAs."""
    splits = minimum(ceil_div(keys, _DECODE_SPLIT_KEYS), _MAX_DECODE_SPLITS) if reproducible else 1
    of_cta = 2 * splits * rows * (value_size + 2)
    ctas = minimum(minimum(sequences, _MAX_SMS) * minimum(ceil_div(keys, 16), _MAX_SMS), _MAX_SMS)
    most = _MAX_REPRODUCIBLE_DECODE_WORDS if reproducible else _MAX_DECODE_WORDS
    return _DECODE_COUNTERS + maximum(of_cta, minimum(ctas * of_cta, most // partitionable))


def o_accum_slots(
    *,
    partitionable: int,
    shared: int,
    queries: int,
    keys: int,
    group_heads: int,
    max_head_size: int,
) -> int:
    """For the second accumulator of 8-bit queries, unless shared memory holds it or keys are few.

    Partitioning must leave each device a slot for each tile that runs at once.
    """
    if not 128 < max_head_size <= 256 or is_at_most(keys, _MAX_KEYS_WITHOUT_O_ACCUM):
        return 0
    tiles = shared * ceil_div(queries * group_heads, _TILE_ROWS)
    return minimum(maximum(tiles, ceil_div(_MAX_SMS, partitionable)), _MAX_SMS)


def float16_words(
    *, shared: int, elements: int, queries: int, keys: int, group_heads: int, head_sizes: int
) -> int:
    """The float16 copies of float32 operands, and then what decides each head's scales.

    That is the sizes of its rows and columns, and a bit for each token that is live. `elements` are
    those of Q, K, V and any dO, and `head_sizes` is that of key plus value.
    """
    live = group_heads * ceil_div(queries, 32) + 2 * ceil_div(keys, 32)
    return elements // 2 + shared * (68 + 2 * head_sizes + live) + 2


def dq_accum_shape(
    *, shared: int, queries: int, group_heads: int, head_size: int
) -> tuple[int, int]:
    """The q_blocks, which come in pairs, and the words of each.

    Those are float32 dQ in chunks of 64 columns, each row's lse and delta, flags and semaphores.
    """
    q_blocks = shared * group_heads * 2 * ceil_div(queries, 2 * _Q_BLOCK_ROWS)
    return q_blocks, _Q_BLOCK_ROWS * (64 * ceil_div(head_size, 64) + 2) + 6


def block_bounds_shape(
    *, shared: int, queries: int, keys: int, group_heads: int
) -> tuple[int, int]:
    """Backward with a row table: key bounds by q_block, query bounds and dbias tickets by keys."""
    return shared, 8 * ceil_div(queries, _Q_BLOCK_ROWS) + (2 + group_heads) * ceil_div(keys, 64)


def row_ranges_shape(*, shared: int, queries: int, keys: int) -> tuple[int, int, int]:
    """Varlen backward without a row table: a range for each query and key, and one more."""
    return shared, 1 + queries + keys, 2


def block_lists_shape(*, queries: int, keys: int, is_backward: bool) -> tuple[int, int]:
    """For each tile, two words for each block that it may visit, and two more."""
    key_blocks = ceil_div(keys, _TILE_KEYS)
    if is_backward:
        return key_blocks, 2 * (ceil_div(queries, _Q_BLOCK_ROWS) + 1)
    return ceil_div(queries, _TILE_ROWS), 2 * (key_blocks + 1)


def dkv_splits(
    *,
    batch_heads: int,
    queries: int,
    keys: int,
    group_heads: int,
    head_sizes: int,
    reproducible: bool,
    splits_heads: bool,
) -> int:
    """With few tiles, the kernels share out a GQA group's heads, and then its queries.

    With `splits_heads` the heads go apart in any case, unless their float32 dK and dV would take
    too much memory: then each visits only its own mask's blocks, and wide ones stay in L2.
    `head_sizes` is that of key plus value.
    """
    tiles = batch_heads * ceil_div(keys, _TILE_KEYS)
    heads = maximum(
        1,
        *(
            more * one_if_at_most(tiles * fewer, _ENOUGH_BACKWARD_TILES - 1)
            for fewer, more in itertools.pairwise(_divisors(group_heads))
        ),
    )
    if splits_heads:
        most_keys = _MAX_PER_HEAD_WORDS // (group_heads * max(head_sizes, 1))
        heads = maximum(heads, group_heads * one_if_at_most(batch_heads * keys, most_keys))
    # Where this is not 0, all heads go apart.
    tokens = _FEW_BACKWARD_TILES // (tiles * group_heads)
    tokens = 0 if reproducible else minimum(tokens, ceil_div(queries, _Q_BLOCK_ROWS))
    return maximum(heads, group_heads * tokens)


def dkv_split_choices(group_heads: int) -> tuple[int, ...]:
    """A symbolic number of splits is rounded down to one of these."""
    return *_divisors(group_heads), 2 * group_heads, 8 * group_heads


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def dkv_partials_shape(
    *, shared: int, keys: int, splits: int, head_size: int, value_size: int
) -> tuple[int, int, int, int]:
    """Each split's float32 dK and dV. A single split needs none."""
    return shared, keys, splits, head_size + value_size


def last_wave_words(
    *,
    partitionable: int,
    shared: int,
    tile_queries: int,
    keys: int,
    group_heads: int,
    head_sizes: int,
) -> int:
    """The partials of equal tiles in the last wave. Longer tiles repay more parts."""
    steps = group_heads * ceil_div(tile_queries, _Q_BLOCK_ROWS)
    tiles = partitionable * shared * ceil_div(keys, _TILE_KEYS)
    if tiles < _ONE_WAVE_TILES or steps < _MIN_LAST_WAVE_STEPS:
        return 0
    rows = min(4 * steps, _MAX_LAST_WAVE_PARTS) * _TILE_KEYS
    return ceil_div(rows, partitionable) * head_sizes


def dkv_sums_words(
    *,
    partitionable: int,
    shared: int,
    queries: int,
    keys: int,
    group_heads: int,
    head_size: int,
    value_size: int,
) -> int:
    """Where L2 is too small for a causal tile's GQA group: its head splits' sums and semaphores.

    The largest calls do without, since they are the ones that run out of memory.
    """
    mean_rows = group_heads * (queries - min(queries, keys) // 2)
    if group_heads == 1 or mean_rows * (6 * head_size + 2 * value_size) <= _L2_BYTES:
        return 0
    words = shared * (keys * (head_size + value_size) + 2 * ceil_div(keys, 16))
    return words if partitionable * words <= _MAX_DKV_SUMS_WORDS else 0


def resolved_list_words(*, positions: int) -> int:
    return 2 + positions


def list_splits(*, lists: int, group_heads: int, positions: int) -> int:
    """For how many partials of each row there is room: enough to fill any GPU, or else none."""
    tiles = lists * ceil_div(group_heads, 16)
    splits = minimum(_LIST_TILES // tiles, positions // _MIN_SPLIT_POSITIONS, _MAX_LIST_SPLITS)
    return splits * (1 - one_if_at_most(splits, 1))


def list_partial_words(*, rows: int, value_size: int) -> int:
    return rows * (value_size + 2)


def dkv_accum_row_words(*, sizes: Sequence[int], reproducible: bool) -> int:
    """`sizes` are the head sizes of dK and of any dV."""
    columns = sum(32 * max(ceil_div(size, 32), 1) for size in sizes)
    return 2 * (columns + 1) if reproducible else columns
