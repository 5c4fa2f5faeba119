"""Makes and reads `Blocks`: a table of hidden, full and partial blocks, and the latter's bits.

A mask is the conjunction of terms. All their arrays start with the same `rank` axes, one element
of which is one mask, and may have size 1 along any of them.

Shapes are static, so the words have room for a fixed number of partial blocks. The table numbers
them all the same. Round `r` then holds those from `r * capacity` on, and round 0 the full ones too.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._graph import map_broadcast
from jax_fmha._integers import ceil_div, is_at_most, is_symbolic, maximum, minimum
from jax_fmha._problem import Blocks
from jax_fmha._varying import vary_together
from jax_fmha._xla.resizing import in_whole_groups

BLOCK = 128
HIDDEN, FULL, PARTIAL = 0, 1, 2
_WORD_BITS = 32
_BLOCK_WORDS = BLOCK // _WORD_BITS

# Each iteration of a loop costs a GPU a round trip to the host, as long as so many pairs take.
_CHUNK_PAIRS = 2**25
_SMALL_MASK_PAIRS = 2**26  # Masks up to this size have room for all their blocks.
_PARTIAL_PER_EDGE = 8  # Others have room for so many for each block along the two edges.

Index = tuple[jax.Array, ...]


class Term(Protocol):
    """A pytree that says which pairs it shows."""

    def at(self, index: Index, row: jax.Array, key: jax.Array) -> jax.Array:
        """One pair, of the mask with `index` along the leading axes."""


class Bounds(NamedTuple):
    """For each block, as `bool[..., query blocks, key blocks]`."""

    must: jax.Array  # Only if it shows every pair.
    may: jax.Array  # If it shows any.


class Stored(NamedTuple):
    """Blocks that hold all their bits, as a term."""

    blocks: Blocks

    def at(self, index: Index, row: jax.Array, key: jax.Array) -> jax.Array:
        table, words = self.blocks
        entry = element(table, *index, row // BLOCK, key // BLOCK)
        word = element(words, *index, entry - PARTIAL, row % BLOCK, key % BLOCK // _WORD_BITS)
        is_set = ((word >> (key % _WORD_BITS).astype(jnp.uint32)) & 1) == 1
        return jnp.where(entry < PARTIAL, entry == FULL, is_set)


@dataclasses.dataclass(frozen=True)
class MaskLayout:
    """The sizes of an array of masks."""

    shape: tuple[int, ...]
    queries: int
    keys: int

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.queries, BLOCK), ceil_div(self.keys, BLOCK)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def rows(self) -> int:
        return block_rows(self.queries)

    @property
    def capacity(self) -> int:
        """How many partial blocks each mask has room for, if their number is not known."""
        if is_at_most(self.blocks, self._blocks_in(_SMALL_MASK_PAIRS)):
            return self.blocks
        return minimum(self.blocks, _PARTIAL_PER_EDGE * sum(self.grid))

    @property
    def chunk(self) -> int:
        """How many blocks of each mask are evaluated at once."""
        if is_at_most(self.blocks, self._blocks_in(_CHUNK_PAIRS // 2)):
            return self.blocks
        return maximum(1, minimum(self.blocks, self._blocks_in(_CHUNK_PAIRS), 4 * sum(self.grid)))

    def _blocks_in(self, pairs: int) -> int:
        return pairs // max(1, self.rows * BLOCK) // maximum(1, math.prod(self.shape))


def block_rows(queries: int) -> int:
    """Of `Blocks.words`. The kernels get it as an attribute, so it cannot be symbolic."""
    return BLOCK if is_symbolic(queries) else min(queries, BLOCK)


def layout_of(arrays: Any, rank: int, queries: int, keys: int) -> MaskLayout:
    shapes = (leaf.shape[:rank] for leaf in jax.tree.leaves(arrays))
    return MaskLayout(jnp.broadcast_shapes((1,) * rank, *shapes), queries, keys)


def element(array: jax.Array, *index: jax.Array) -> jax.Array:
    """Indices clamp, and an axis of size 1 makes the result depend on none."""
    sizes = zip(index, array.shape, strict=False)
    clamped = tuple(0 if size == 1 else each for each, size in sizes)
    return jnp.asarray(array).at[clamped].get(mode="clip", wrap_negative_indices=False)


def for_each_mask(function: Callable[..., Any], rank: int, *trees: Any) -> Any:
    leaves, structure = jax.tree.flatten(trees)
    return map_broadcast(
        lambda *each: function(*jax.tree.unflatten(structure, each)), rank, *leaves
    )


def in_blocks(array: jax.Array, axis: int, size: int = BLOCK) -> jax.Array:
    """Splits an axis into `[blocks, size]`. The last entry fills the last block."""
    axis %= array.ndim
    array = in_whole_groups(array, axis, size)
    shape = array.shape
    return array.reshape(*shape[:axis], shape[axis] // size, size, *shape[axis + 1 :])


def bounds_of_table(table: jax.Array) -> Bounds:
    return Bounds(table == FULL, table != HIDDEN)


def without_bits(visible: jax.Array, rows: int) -> Blocks:
    """From `bool[..., query blocks, key blocks]`."""
    words = jnp.zeros((*visible.shape[:-2], 1, rows, _BLOCK_WORDS), jnp.uint32)
    return Blocks(*vary_together(visible.astype(jnp.int32), words))


def packed(mask: jax.Array) -> Blocks:
    """From `bool[..., T, S]`. It is read once, and only its bits are transposed."""
    words = _words(in_blocks(mask, -1, _WORD_BITS))
    if is_symbolic(mask.shape[-1]):
        words = _words(in_blocks(in_whole_groups(mask, -1, BLOCK), -1, _WORD_BITS))
    elif extra := -words.shape[-1] % _BLOCK_WORDS:
        of_last_key = (words[..., -1:] >> (_WORD_BITS - 1)) * ~np.uint32(0)
        words = jnp.concatenate([words, *[of_last_key] * extra], -1)
    words = in_blocks(in_blocks(words, -1, _BLOCK_WORDS), -3, block_rows(mask.shape[-2]))
    return _in_place(jnp.swapaxes(words, -3, -2))


def build(
    terms: Sequence[Term], bounds: Sequence[Callable[[], Bounds]], layout: MaskLayout, capacity: int
) -> Blocks:
    """Evaluates the terms on the blocks that their bounds leave undecided."""
    if layout.chunk == capacity == layout.blocks:  # Bounds would save nothing.

        def all_words(terms: Sequence[Term]) -> jax.Array:
            words = _words_of(terms, layout, jnp.arange(layout.blocks, dtype=jnp.int32))
            return words.reshape(*layout.grid, *words.shape[1:])

        return _in_place(for_each_mask(all_words, layout.rank, terms))
    of_terms = zip(*(each() for each in bounds), strict=True)
    must, may = (functools.reduce(jnp.logical_and, each) for each in of_terms)
    return _evaluate_partial_blocks(terms, _entries(must, may, PARTIAL), layout, capacity)


def partial_count(table: jax.Array) -> jax.Array:
    """The most that any of the masks has."""
    return table.max(initial=FULL) - FULL


def first_round(blocks: Blocks) -> Blocks:
    capacity = blocks.words.shape[-3]
    return blocks._replace(table=jnp.where(blocks.table - PARTIAL < capacity, blocks.table, HIDDEN))


def round_of(terms: Sequence[Term], blocks: Blocks, layout: MaskLayout, round: jax.Array) -> Blocks:
    capacity = blocks.words.shape[-3]
    is_partial = (blocks.table - PARTIAL) // capacity == round
    is_full = (blocks.table == FULL) & (round == 0)
    return _evaluate_partial_blocks(
        terms, _entries(is_full, is_full | is_partial, PARTIAL), layout, capacity
    )


def visible_pairs(terms: Sequence[Term], rows: jax.Array, keys: jax.Array) -> jax.Array:
    """`bool[T, S]` of a single mask."""

    def at(row: jax.Array, key: jax.Array) -> jax.Array:
        return functools.reduce(jnp.logical_and, (term.at((), row, key) for term in terms))

    return jax.vmap(jax.vmap(at, (None, 0)), (0, None))(rows, keys)


def visible_in(blocks: Blocks, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """`bool[*b, T, G, S]`, from indices `[T]` or `[*b, T]`, and `[S]` or `[*b, S]`."""
    rank = blocks.table.ndim - 2

    def for_all_heads(indices: jax.Array) -> jax.Array:
        return jnp.expand_dims(indices, range(rank - indices.ndim))[..., None, :]

    visible = for_each_mask(
        visible_pairs, rank, [Stored(blocks)], for_all_heads(rows), for_all_heads(columns)
    )
    return jnp.swapaxes(visible, -3, -2)


def _words(bits: jax.Array) -> jax.Array:
    shifts = lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 1)
    return (bits.astype(jnp.uint32) << shifts).sum(-1, jnp.uint32)


def _entries(is_full: jax.Array, is_shown: jax.Array, partial: jax.Array | int) -> jax.Array:
    return jnp.where(is_shown, jnp.where(is_full, FULL, partial), HIDDEN).astype(jnp.int32)


def _bounds_of_words(words: jax.Array) -> Bounds:
    return Bounds((~words == 0).all((-2, -1)), (words != 0).any((-2, -1)))


def _in_place(words: jax.Array) -> Blocks:
    """From the words of all blocks, `[..., query blocks, key blocks, rows, 4]`."""
    shape = words.shape[:-2]
    row, column = (lax.broadcasted_iota(jnp.int32, shape, len(shape) - each) for each in (2, 1))
    table = _entries(*_bounds_of_words(words), PARTIAL + row * shape[-1] + column)
    return Blocks(table, lax.collapse(words, words.ndim - 4, words.ndim - 2))


def _words_of(terms: Sequence[Term], layout: MaskLayout, ids: jax.Array) -> jax.Array:
    """`uint32[len(ids), rows, 4]` of a single mask. Padding repeats the last row and key."""

    def of_block(row_block: jax.Array, key_block: jax.Array) -> jax.Array:
        rows = row_block * BLOCK + jnp.arange(layout.rows, dtype=jnp.int32)
        keys = key_block * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)
        rows, keys = jnp.minimum(rows, layout.queries - 1), jnp.minimum(keys, layout.keys - 1)
        words = jnp.full((layout.rows, _BLOCK_WORDS), ~np.uint32(0))
        if unpacked := [term for term in terms if not isinstance(term, Stored)]:
            words = _words(in_blocks(visible_pairs(unpacked, rows, keys), -1, _WORD_BITS))
        for table, stored in (term.blocks for term in terms if isinstance(term, Stored)):
            entry = element(table, row_block, key_block)
            uniform = jnp.where(entry == FULL, ~np.uint32(0), np.uint32(0))
            words &= jnp.where(entry < PARTIAL, uniform, element(stored, entry - PARTIAL))
        return words

    columns = jnp.int32(layout.grid[1]) if is_symbolic(layout.keys) else np.int32(layout.grid[1])
    return jax.vmap(of_block)(lax.div(ids, columns), lax.rem(ids, columns))


class _Progress(NamedTuple):
    table: jax.Array  # Flat.
    words: jax.Array
    partials: jax.Array  # How many there are so far.


def _evaluate_partial_blocks(
    terms: Sequence[Term], table: jax.Array, layout: MaskLayout, capacity: int
) -> Blocks:
    """Evaluates the blocks that `table` calls partial, and numbers those that are."""
    blocks, chunk = layout.blocks, layout.chunk

    def undecided(table: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Their places, then `blocks` to the end of the last chunk; and their number."""
        size = blocks + chunk if is_symbolic(chunk) else ceil_div(blocks, chunk) * chunk
        ends = jnp.cumsum(table == PARTIAL, dtype=jnp.int32)
        slots = jnp.where(table == PARTIAL, ends - 1, size)
        ids = jnp.arange(blocks, dtype=jnp.int32)
        return jnp.full(size, blocks, jnp.int32).at[slots].set(ids, mode="drop"), ends[-1]

    def advance(
        start: jax.Array, terms: Sequence[Term], all_ids: jax.Array, done: _Progress
    ) -> _Progress:
        ids = lax.dynamic_slice_in_dim(all_ids, start, chunk, allow_negative_indices=False)
        words = _words_of(terms, layout, jnp.minimum(ids, blocks - 1))
        is_full, is_shown = _bounds_of_words(words)
        is_partial = is_shown & ~is_full & (ids < blocks)
        ends = done.partials + jnp.cumsum(is_partial, dtype=jnp.int32)
        return _Progress(
            done.table.at[ids].set(_entries(is_full, is_shown, PARTIAL + ends - 1), mode="drop"),
            done.words.at[jnp.where(is_partial, ends - 1, capacity)].set(words, mode="drop"),
            ends[-1],
        )

    def iteration(state: tuple[jax.Array, _Progress]) -> tuple[jax.Array, _Progress]:
        start, done = state
        step = functools.partial(advance, start)
        return start + chunk, for_each_mask(step, layout.rank, terms, ids, done)

    table = jnp.broadcast_to(table, layout.shape + layout.grid).reshape(*layout.shape, blocks)
    ids, counts = for_each_mask(undecided, layout.rank, table)
    most = counts.max()
    words = jnp.zeros((*layout.shape, capacity, layout.rows, _BLOCK_WORDS), jnp.uint32)
    start, table, words, counts, *_ = vary_together(
        jnp.int32(0), table, words, jnp.zeros_like(counts), *jax.tree.leaves(terms)
    )
    state = start, _Progress(table, words, counts)
    _, done = lax.while_loop(lambda state: state[0] < most, iteration, state)
    return Blocks(done.table.reshape(layout.shape + layout.grid), done.words)
