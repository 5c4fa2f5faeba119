"""Which blocks of keys each block of queries must visit in plain JAX, and in what order."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._integers import ceil_div, maximum, minimum
from jax_fmha._problem import Inputs, Options
from jax_fmha._varying import vary_together
from jax_fmha._xla.batch_max import batch_max
from jax_fmha._xla.offsets import count_up_to
from jax_fmha._xla.resizing import padded_to
from jax_fmha._xla.segments import within_segments
from jax_fmha._xla.visibility import Rows, rows_of


class KeyBlocks(NamedTuple):
    """Two runs for each block of queries: one for global keys, and then one for the intervals.

    All are `int32[query blocks]`, and hold for the whole batch.
    """

    global_begin: jax.Array
    global_end: jax.Array
    begin: jax.Array
    end: jax.Array

    @property
    def counts(self) -> jax.Array:
        return self.global_end - self.global_begin + self.end - self.begin

    def holds(self, block: jax.Array) -> jax.Array:
        is_global = (self.global_begin <= block) & (block < self.global_end)
        return is_global | ((self.begin <= block) & (block < self.end))

    def at(self, rank: jax.Array) -> jax.Array:
        past_global = self.global_begin + rank - self.global_end
        return jnp.where(past_global < 0, self.global_end, self.begin) + past_global


def stacked_blocks(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Cuts an axis into blocks of at most `size`, along a new axis 0. Zeros fill the last up."""
    size = minimum(maximum(array.shape[axis], 1), size)
    count = maximum(ceil_div(array.shape[axis], size), 1)
    shape = (*array.shape[:axis], count, size, *array.shape[axis + 1 :])
    return jnp.moveaxis(padded_to(array, axis, count * size).reshape(shape), axis, 0)


def has_narrow_rows(inputs: Inputs, options: Options) -> bool:
    """Whether a row may see few keys however many there are. Causality alone hides only half."""
    of_rows = options.left, inputs.query_segments, inputs.range_starts, inputs.query_offsets
    return any(each is not None for each in of_rows)


def key_blocks_of(inputs: Inputs, options: Options, rows: Rows, size: int) -> KeyBlocks | None:
    """For blocks of `size` tokens. None if no mask can hide a block."""
    bounds = options.right, inputs.query_lengths, inputs.key_lengths
    if not has_narrow_rows(inputs, options) and all(each is None for each in bounds):
        return None
    blocks = jnp.asarray(ceil_div(inputs.keys, size), jnp.int32)

    def largest(values: jax.Array, is_open: jax.Array) -> jax.Array:
        values = jnp.where(is_open, values, 0)
        values = jnp.moveaxis(stacked_blocks(values, values.ndim - 1, size).max(-1), 0, -1)
        if not inputs.is_dense:
            # No window bounds these, so they are worth a collective.
            values = values.max(range(values.ndim - 1), initial=0)
        return jnp.clip(batch_max(values, if_sharded=2**31 - 1), 0, blocks)

    def hull(begin: jax.Array, end: jax.Array) -> tuple[jax.Array, jax.Array]:
        first = blocks - largest(blocks - begin // size, begin < end)
        return first, largest((end - 1) // size + 1, begin < end)

    rows, _ = within_segments(rows, inputs)
    begin, end = hull(rows.begin, rows.end)
    if inputs.is_dense and inputs.first_query_position is None:
        # The window holds on all devices alike, even where `batch_max` gives up.
        windowed = rows_of(Inputs(inputs.query, inputs.key, inputs.value), options)
        first, last = hull(windowed.begin, windowed.end)
        begin, end = jnp.maximum(begin, first), jnp.minimum(end, last)
    global_begin = global_end = jnp.zeros_like(begin)
    if inputs.global_keys is not None:
        global_begin, global_end = hull(rows.first_key, rows.global_end)
        global_begin = jnp.minimum(jnp.minimum(global_begin, begin), global_end)
    begin = jnp.maximum(begin, global_end)
    return KeyBlocks(global_begin, global_end, begin, jnp.maximum(begin, end))


class Chunks(NamedTuple):
    """All pairs of blocks in order, cut into chunks that each hold whole blocks of queries."""

    key_blocks: KeyBlocks
    chunk: jax.Array  # Of each block of queries.
    end: jax.Array  # Of its pairs, within that chunk.

    @classmethod
    def of(cls, key_blocks: KeyBlocks, capacity: int) -> "Chunks":
        def place(last: Any, count: jax.Array) -> tuple[Any, Any]:
            chunk, end = last
            overflows = end + count > capacity
            own = chunk + overflows, jnp.where(overflows, 0, end) + count
            return own, own

        zero, counts = vary_together(jnp.int32(0), key_blocks.counts)
        return cls(key_blocks, *lax.scan(place, (zero, zero), counts)[1])

    def pairs(self, chunk: jax.Array, capacity: int) -> tuple[jax.Array, ...]:
        """Each slot's block of queries, its block of keys, and its rank among the former's pairs.

        The rank is -1 in a slot that is not used.
        """
        slots, _ = vary_together(jnp.arange(capacity, dtype=jnp.int32), chunk)
        ends = jnp.where(self.chunk == chunk, self.end, jnp.where(self.chunk < chunk, 0, capacity))
        row = jnp.minimum(count_up_to(ends, slots), len(ends) - 1)
        own = jax.tree.map(lambda array: array[row], self)
        is_used = (own.chunk == chunk) & (slots < own.end)
        rank = jnp.where(is_used, slots - own.end + own.key_blocks.counts, -1)
        return row, own.key_blocks.at(rank), rank
