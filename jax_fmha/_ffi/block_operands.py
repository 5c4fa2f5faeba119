"""Brings `mask`, `mask_mod` and a `BlockMask` together into the blocks that the kernels read."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fmha._ffi.mask_operands import has_block_mask, row_table
from jax_fmha._integers import ceil_div
from jax_fmha._problem import Blocks, Inputs, Options
from jax_fmha._xla import blocks
from jax_fmha._xla.blocks import BLOCK, Bounds, Index, MaskLayout, Stored, Term, element, in_blocks
from jax_fmha._xla.coordinates import coordinates_of, mask_rows
from jax_fmha._xla.mask_function import MaskFunction
from jax_fmha._xla.visibility import indices, rows_of


class Rounds(NamedTuple):
    """A mask as disjoint parts, each with as many partial blocks as there is room for."""

    first: Blocks
    # An int32 of at least 1, or None if there can only be one.
    count: jax.Array | None  # type: ignore[assignment]
    at: Callable[[jax.Array], Blocks]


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
        bounds.append(functools.partial(_bounds_of_rows, inputs, options, layout))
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
        at = at._replace(position=mask_rows(inputs, indices(inputs.query.shape[-3], rank + 1)))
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


def _bounds_of_rows(inputs: Inputs, options: Options, layout: MaskLayout) -> Bounds:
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
