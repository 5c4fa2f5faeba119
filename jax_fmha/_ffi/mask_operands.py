"""Brings the mask options into the form that the kernels read.

This is plain JAX, so that XLA fuses it with whatever makes a mask, and does it once for all layers
and both passes.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fmha._integers import ceil_div
from jax_fmha._problem import Blocks, Inputs, Options
from jax_fmha._xla import blocks
from jax_fmha._xla.blocks import BLOCK, Bounds, Index, Layout, Stored, Term, element, in_blocks
from jax_fmha._xla.coordinates import coordinates_of
from jax_fmha._xla.mask_function import MaskFunction
from jax_fmha._xla.visibility import indices, rows_of

_WORD_BITS = 32


def row_table(inputs: Inputs, options: Options) -> jax.Array:
    """`int32[*b, T, 12]`: the `RowInfo` of cc/core/mask/row_info.h."""
    rows = rows_of(inputs, options)
    bounds = [rows.begin, rows.end, rows.first_key, rows.global_end]
    segment = is_scattered = zeros = jnp.zeros_like(rows.index)
    if inputs.query_segments is not None:
        segment = inputs.query_segments
        hulls = jnp.vectorize(_segment_hulls, signature="(t),(s)->(t),(t),(t)")
        first, end, is_scattered = hulls(segment, inputs.key_segments)
        bounds[0::2] = (jnp.maximum(begin, first) for begin in bounds[0::2])
        bounds[1::2] = (jnp.minimum(each, end) for each in bounds[1::2])
    has_streams = options.dropout is not None and not options.dropout.is_broadcast
    stream = rows.sequence if has_streams else zeros
    mask_origin = zeros if has_block_mask(inputs, options) else rows.mask_origin
    fields = (*bounds, segment, is_scattered, mask_origin, rows.position)
    fields += (rows.first_key, rows.index, stream, zeros)
    return jnp.stack(jnp.broadcast_arrays(*fields), -1, dtype=jnp.int32)


def _segment_hulls(query_ids: jax.Array, key_ids: jax.Array) -> tuple[jax.Array, ...]:
    """For each query: the first and the end of the keys with its id, and if others lie between.

    Runs of ids meet in a hash table. Ids that collide count as scattered, which is only slower.
    """
    keys = len(key_ids)
    buckets = _prime_from(keys + 2)
    column = jnp.arange(keys, dtype=jnp.int32)
    is_start = (column == 0) | (key_ids != jnp.roll(key_ids, 1))
    is_end = (column == keys - 1) | (key_ids != jnp.roll(key_ids, -1))
    of_starts = jnp.where(is_start, keys - column, 0), jnp.where(is_start, column, 0)
    marks = jnp.stack([*of_starts, jnp.where(is_end, column + 1, 0)], -1)
    bucket = jnp.where(is_start | is_end, key_ids % buckets, buckets)
    table = jnp.zeros((buckets, 3), jnp.int32).at[bucket].max(marks, mode="drop")

    from_the_end, last_start, end = jnp.unstack(table[query_ids % buckets], axis=-1)
    first = keys - from_the_end
    is_scattered = last_start > first
    is_present = is_scattered | (key_ids.at[first].get(mode="clip") == query_ids)
    return first, jnp.where(is_present, end, 0), is_scattered


def _prime_from(least: int) -> int:
    def is_prime(number: int) -> bool:
        return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))

    return next(filter(is_prime, itertools.count(least)))


def in_whole_groups(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Fills an axis up to a multiple of `size` with its last entry, so that one of 1 broadcasts."""
    extra = -array.shape[axis] % size
    padding = [(0, extra if each == axis % array.ndim else 0) for each in range(array.ndim)]
    return jnp.pad(array, padding, mode="edge") if extra else array


def packed_mask(mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`MaskBits` of cc/core/mask/pair_arrays.h: words `[*b, G, T, S / 32]`, and cells."""
    mask = in_whole_groups(mask, -1, _WORD_BITS)
    bits = mask.reshape(*mask.shape[:-1], -1, _WORD_BITS).astype(jnp.uint32)
    words = (bits << indices(_WORD_BITS, bits.ndim).astype(jnp.uint32)).sum(-1, jnp.uint32)

    squares = in_whole_groups(words, -2, _WORD_BITS)
    squares = squares.reshape(*words.shape[:-2], -1, _WORD_BITS, words.shape[-1])
    some, every = (squares != 0).any((-4, -2)), (~squares == 0).all((-4, -2))
    return words, (some.astype(jnp.uint8) + every.astype(jnp.uint8))[..., None, :, :]


class Rounds(NamedTuple):
    """A mask as disjoint parts, each with as many partial blocks as there is room for."""

    first: Blocks
    # An int32 of at least 1, or None if there can only be one.
    count: jax.Array | None  # type: ignore[assignment]
    at: Callable[[jax.Array], Blocks]


def has_block_mask(inputs: Inputs, options: Options) -> bool:
    """Whether the kernels get the mask as `Blocks`."""
    has_dense_mask = inputs.mask is not None and inputs.is_dense
    return has_dense_mask or inputs.mask_blocks is not None or options.mask_mod is not None


def block_rounds(inputs: Inputs, options: Options) -> Rounds | None:
    """What `mask`, `mask_mod` and a `BlockMask` leave visible together."""
    if not has_block_mask(inputs, options):
        return None
    given, mask = inputs.mask_blocks, inputs.mask
    terms: list[Term] = []
    bounds: list[Callable[[], Bounds]] = []
    if options.mask_mod is not None:
        function = _mask_function(inputs, options)
        terms.append(function.term())
        if given is None:
            bounds.append(function.bounds)
    elif given is not None:
        terms.append(Stored(given))
    if given is not None:
        bounds.append(functools.partial(blocks.bounds_of_table, given.table))
    if mask is not None and inputs.is_dense:
        packed = blocks.packed(mask)
        terms.append(Stored(packed))
        bounds.append(functools.partial(blocks.bounds_of_table, packed.table))
    elif mask is not None:
        last_keys = _LastKeys(mask, rows_of(inputs, options).mask_origin[..., None, :])
        terms.append(last_keys)
        bounds.append(functools.partial(last_keys.bounds, inputs.keys))
    if len(terms) == 1 and isinstance(only := terms[0], Stored):
        return Rounds(only.blocks, None, lambda _: only.blocks)

    queries, keys = inputs.query.shape[-3], inputs.keys
    layout = blocks.layout_of((terms, given), inputs.batch_rank + 1, queries, keys)
    if given is not None and mask is None:
        numbered = given
    else:
        bounds.append(functools.partial(_reach, inputs, options, layout))
        is_quadratic = mask is not None and mask.shape[-2:] == (queries, keys)
        capacity = layout.blocks if is_quadratic else layout.capacity
        numbered = blocks.build(terms, bounds, layout, capacity)
        if capacity == layout.blocks:
            return Rounds(numbered, None, lambda _: numbered)
    return Rounds(
        blocks.first_round(numbered),
        jnp.maximum(blocks.partial_count(numbered.table) - 1, 0) // numbered.words.shape[-3] + 1,
        functools.partial(blocks.round_of, terms, numbered, layout),
    )


def _mask_function(inputs: Inputs, options: Options) -> MaskFunction:
    """With an axis for the heads of a group, as the last of the masks'."""
    assert options.mask_mod is not None
    rank, at = inputs.batch_rank, coordinates_of(inputs, options)
    if inputs.mask_blocks is not None:
        at = at._replace(position=indices(inputs.query.shape[-3], rank + 1))
    return MaskFunction(
        options.mask_mod,
        [jnp.expand_dims(array, rank) for array in inputs.mask_arrays],
        at.batch[..., None, :],
        at.head,
        at.position[..., None, :],
        at.key[..., None, :],
        None if at.key_batch is None else at.key_batch[..., None, :],
        inputs.is_dense,
    )


class _LastKeys(NamedTuple):
    """The mask of ragged and paged calls, as a term."""

    mask: jax.Array  # [..., T, W]
    origin: jax.Array  # [..., T]

    def at(self, index: Index, row: jax.Array, key: jax.Array) -> jax.Array:
        column = key - element(self.origin, *index, row)
        return (column < 0) | element(self.mask, *index, row, column)

    def bounds(self, keys: int) -> Bounds:
        origin = in_blocks(self.origin, -1).min(-1, keepdims=True)
        must = _first_keys(keys, origin.ndim) + BLOCK <= origin
        return Bounds(must, jnp.ones_like(must))


def _first_keys(keys: int, rank: int) -> jax.Array:
    return BLOCK * indices(ceil_div(keys, BLOCK), rank)


def _reach(inputs: Inputs, options: Options, layout: Layout) -> Bounds:
    """Hides the blocks that the row table hides in all batch elements that share a mask."""
    begin, end, first_key, global_end = jnp.unstack(row_table(inputs, options)[..., :4], axis=-1)

    def meets(begin: jax.Array, end: jax.Array) -> jax.Array:
        first = in_blocks(jnp.where(begin < end, begin, layout.keys), -1).min(-1, keepdims=True)
        last = in_blocks(jnp.where(begin < end, end, 0), -1).max(-1, keepdims=True)
        first_keys = _first_keys(layout.keys, first.ndim)
        return (first < first_keys + BLOCK) & (first_keys < last)

    may = (meets(begin, end) | meets(first_key, global_end))[..., None, :, :]
    may = may.any([axis for axis, size in enumerate(layout.shape) if size == 1], keepdims=True)
    return Bounds(may, may)
