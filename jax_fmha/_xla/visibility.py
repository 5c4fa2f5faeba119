"""The mask model: a query row sees an interval of keys, and its sequence's global keys."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._integers import is_symbolic
from jax_fmha._problem import Cotangents, Inputs, Options
from jax_fmha._xla.offsets import sequence_of

_INT32 = np.iinfo(np.int32)


class Rows(NamedTuple):
    """Each query row's mask data, as `[*b, T]`.

    Keys count through the batch element, except that paged ones count from their sequence's first.
    """

    begin: jax.Array  # The interval, which holds no global key.
    end: jax.Array
    first_key: jax.Array  # Of the sequence. The row sees those from here up to `global_end`.
    global_end: jax.Array
    position: jax.Array
    mask_origin: jax.Array  # The key of the mask's first column.
    index: jax.Array  # type: ignore[assignment]  # Within the sequence.
    sequence: jax.Array
    is_live: jax.Array

    @property
    def sees_a_key(self) -> jax.Array:
        return (self.begin < self.end) | (self.first_key < self.global_end)


def indices(count: int, rank: int) -> jax.Array:
    """0 to `count - 1`, along the last of `rank` axes."""
    return jnp.arange(count, dtype=jnp.int32).reshape(*[1] * (rank - 1), count)


def rows_of(inputs: Inputs, options: Options) -> Rows:
    """Takes all into account but segments and the boolean mask."""
    rows = (_dense_rows if inputs.is_dense else _rows_of_sequences)(inputs, options)
    begin, limit = rows.begin, jnp.where(rows.is_live, rows.end, 0)
    end, global_end = limit, rows.global_end
    if inputs.range_starts is not None and inputs.range_ends is not None:
        begin = jnp.maximum(begin, jnp.minimum(inputs.range_starts, inputs.keys))
        end = jnp.clip(inputs.range_ends, 0, limit)
    if inputs.global_keys is not None:
        global_end = jnp.clip(_of_sequence(inputs.global_keys, rows.sequence), 0, limit)
        begin = jnp.maximum(begin, global_end)
    return rows._replace(
        begin=rows.first_key + begin,
        end=rows.first_key + end,
        global_end=rows.first_key + global_end,
    )


def _of_sequence(values: jax.Array, sequence: jax.Array) -> jax.Array:
    if values.shape[-1] in (0, 1):
        return values.sum(-1, jnp.int32, keepdims=True) + jnp.zeros_like(sequence)
    return jnp.take_along_axis(values, sequence, -1, mode="clip")


def _dense_rows(inputs: Inputs, options: Options) -> Rows:
    queries, keys = inputs.query.shape[-3], inputs.key.shape[-2]
    rows = indices(queries, inputs.batch_rank + 1)
    zeros = jnp.zeros_like(rows)

    def clipped(offset: int, low: int, high: int) -> jax.Array | int:
        if is_symbolic(low, high):
            return jnp.clip(clipped(offset, _INT32.min, _INT32.max), low, high).astype(jnp.int32)
        if inputs.first_query_position is None:
            return min(max(options.first_query_position + offset, low), high)
        return _clipped_sum(inputs.first_query_position, offset, low, high)[..., None]

    def position_plus(offset: int, low: int = -queries, high: int = keys) -> jax.Array:
        return rows + clipped(offset, low, high)

    begin = zeros if options.left is None else position_plus(-options.left)
    end = zeros + keys if options.right is None else position_plus(options.right + 1)
    begin, end = jnp.clip(begin, 0, keys), jnp.clip(end, 0, keys)
    if inputs.key_lengths is not None:
        end = jnp.clip(inputs.key_lengths[..., None], 0, end)
    is_live = rows < (queries if inputs.query_lengths is None else inputs.query_lengths[..., None])
    # Its distance from any key fits int32.
    position = position_plus(0, _INT32.min + 2 * keys + 1024, _INT32.max - queries)
    return Rows(begin, end, zeros, zeros, position, zeros, rows, zeros, is_live)


def _rows_of_sequences(inputs: Inputs, options: Options) -> Rows:
    queries = inputs.query.shape[-3]
    offsets = inputs.query_offsets
    if offsets is None:
        offsets = indices(2, inputs.batch_rank + 1) * queries
    is_paged = inputs.page_lengths is not None
    spans = functools.partial(_spans, queries=queries, keys=inputs.keys, is_paged=is_paged)
    sequence, index, remaining, first_key, keys = jnp.vectorize(
        spans, signature="(q),(k)->(t),(t),(t),(t),(t)"
    )(offsets, inputs.page_lengths if is_paged else inputs.key_offsets)

    position, far = keys - remaining, 2**30  # Further than any key, and safe to add.
    left, right = (
        far if side is None else min(side, far) for side in (options.left, options.right)
    )
    begin, end = position - left, position + right + 1
    if (depths := inputs.draft_depths) is not None:
        cached = position - index
        begin = jnp.where(depths < 0, begin, cached + jnp.minimum(depths - left, 0))
        end = jnp.where(depths < 0, end, keys)
    return Rows(
        jnp.clip(begin, 0, keys),
        jnp.clip(end, 0, keys),
        first_key,
        jnp.zeros_like(keys),
        first_key + position,
        first_key + keys - (0 if inputs.mask is None else inputs.mask.shape[-1]),
        index,
        sequence,
        remaining > 0,
    )


def _spans(
    query_offsets: jax.Array, key_bounds: jax.Array, queries: int, keys: int, is_paged: bool
) -> tuple[jax.Array, ...]:
    """Each row's sequence, the rows before it and from it on, and the first key and their count."""
    rows = jnp.arange(queries, dtype=jnp.int32)
    if query_offsets.size == 1:
        return (rows * 0,) * 5
    if is_paged:
        first_keys, lengths = jnp.zeros_like(key_bounds), jnp.clip(key_bounds, 0, keys)
    else:
        first_keys, lengths = key_bounds[:-1], jnp.diff(key_bounds)
    sequence = sequence_of(query_offsets, rows)
    index = rows - query_offsets[sequence]
    remaining = jnp.where(index < 0, 0, jnp.maximum(query_offsets[sequence + 1] - rows, 0))
    return sequence, jnp.maximum(index, 0), remaining, first_keys[sequence], lengths[sequence]


def live_keys(rows: Rows, keys: int) -> jax.Array:
    """False for the keys left or right of all intervals, unless they are global: bool[*b, S]."""
    is_open = rows.begin < rows.end
    first = jnp.where(is_open, rows.begin, keys).min(-1, keepdims=True, initial=keys)
    last = jnp.where(is_open, rows.end, 0).max(-1, keepdims=True, initial=0)
    global_ends = jnp.where(rows.first_key < rows.global_end, rows.global_end, 0)
    columns = indices(keys, first.ndim)
    is_global = columns < global_ends.max(-1, keepdims=True, initial=0)
    is_global &= columns >= rows.first_key.min(-1, keepdims=True, initial=keys)
    return is_global | ((first <= columns) & (columns < last))


def rows_with_gradient(operands: Cotangents) -> jax.Array:
    """`bool[*b, T, G]`: the rows whose cotangents count."""
    is_seeing, lengths = operands.saved.lse != -jnp.inf, operands.inputs.query_lengths
    if lengths is None:
        return is_seeing
    is_live = indices(is_seeing.shape[-2], lengths.ndim + 1) < lengths[..., None]
    return is_seeing & is_live[..., None]


def _as_int32(value: int) -> np.int32:
    return np.int32(min(max(value, _INT32.min), _INT32.max))


def _clipped_sum(array: jax.Array, offset: int, low: int, high: int) -> jax.Array:
    """`clip(array + offset, low, high)` in int32, for an offset of any size."""
    if low - offset > _INT32.max or high - offset < _INT32.min:
        return jnp.full_like(array, low if offset < 0 else high)
    # The true sum fits, so wrapping the offset does no harm.
    wrapped = np.int64(offset).astype(np.int32)
    return jnp.clip(array, _as_int32(low - offset), _as_int32(high - offset)) + wrapped
