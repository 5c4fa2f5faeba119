"""Draft trees of speculative decoding, as a mask over the last keys and a depth for each row.

A tree on the host is worked out there, so that a program gets only constants.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._frontend import arguments, programmable
from jax_fmha._frontend.options import Given
from jax_fmha._integers import is_symbolic
from jax_fmha._jax import sharding
from jax_fmha._problem import Inputs
from jax_fmha._xla.cache import Metadata, Tokens


def with_trees(
    inputs: Inputs,
    given: Given,
    draft_parents: Any,
    metadata: Metadata,
    rows: tuple[int, ...],
    left: int | None,
) -> tuple[Inputs, Given]:
    """`rows` are `[B, T]`, or with offsets `[Tq]`. `left` is the window's."""
    parents = _checked(draft_parents, metadata, rows)
    if 0 in (*rows, *parents.shape, *metadata.lengths.shape):
        return inputs, given
    if not arguments.is_on_device((parents, metadata.offsets)):
        _check_trees(parents, metadata)
        mask, depths, shifts = _trees(parents, metadata.offsets, rows[-1], left, np)
    else:
        mask, depths, shifts = _trees_on_device(
            *sharding.replicated((parents, metadata.offsets)), rows[-1], left
        )
    inputs = inputs._replace(mask=_both(mask[..., None, :, :], inputs.mask), draft_depths=depths)
    if all(each is None for each in (given.score_mod, given.mask_mod, given.alibi_slopes)):
        return inputs, given

    _, lengths, offsets = jax.tree.map(
        jnp.asarray, sharding.replicated(metadata._replace(table=None))
    )
    cached = lengths - (rows[-1] if offsets is None else jnp.diff(offsets))
    by_draft = jnp.broadcast_to(shifts, (*cached.shape, shifts.shape[1]))

    def position_of(b: jax.Array, index: jax.Array) -> jax.Array:
        draft = index - cached[b]
        return index + jnp.where(draft < 0, 0, by_draft[b, jnp.clip(draft, 0, shifts.shape[1] - 1)])

    return inputs, programmable.at_positions(given, position_of, inputs.query)


def _checked(draft_parents: Any, metadata: Metadata, rows: tuple[int, ...]) -> Any:
    """Gives `[B, T]` or `[1, T]`."""
    parents, sequences = (
        arguments.saturated("draft_parents", draft_parents),
        metadata.lengths.shape[0],
    )
    fits = parents.ndim > 0 and parents.shape[:-1] in ((), (1,), (sequences,))
    if not fits or (metadata.offsets is None and parents.shape[-1] != rows[1]):
        tokens = "" if metadata.offsets is not None else f" and query's T = {rows[1]}"
        raise ValueError(
            "draft_parents must have shape [B, T] or [T] with page_table's B = "
            f"{sequences}{tokens}, but has {parents.shape}"
        )
    if is_symbolic(parents.shape[-1]):
        raise ValueError(
            f"draft_parents must have a fixed number of drafts, but has shape {parents.shape}"
        )
    if metadata.offsets is not None and parents.shape == rows and sequences != 1:
        raise ValueError(
            f"draft_parents of shape {rows} could be one tree for all sequences, or an entry for "
            "each query row; pass [B, T] or [1, T]"
        )
    return parents if parents.ndim == 2 else parents[None]


def _counts(parents: Any, offsets: Any, xp: Any) -> Any:
    """Each sequence's drafts, as `[B, 1]`. One with more queries than the tree has is a prompt."""
    size = parents.shape[1]
    if offsets is None:
        return xp.full((1, 1), size, np.int32)
    counts = xp.diff(offsets)[:, None]
    return xp.where(counts > size, 0, counts)


def _check_trees(parents: Any, metadata: Metadata) -> None:
    counts = _counts(parents, metadata.offsets, np)
    if not arguments.is_on_device(metadata.lengths):
        counts = np.where(metadata.lengths[:, None] > 0, counts, 0)
    is_used = np.arange(parents.shape[1]) < counts
    _, unfinished = _ancestors(parents, counts, np)
    if (is_bad := is_used & ((parents >= counts) | unfinished)).any():
        sequence, draft = np.argwhere(is_bad)[0]
        raise ValueError(
            "draft_parents must name one of its sequence's drafts, or be negative, and form no "
            "cycle, but "
            f"does not for draft {draft} of sequence {sequence}"
        )


def _ancestors(parents: Any, counts: Any, xp: Any) -> tuple[Any, Any]:
    """`bool[B, T, T]` by pointer jumping, each draft's self included; and which reach no root."""
    size = parents.shape[1]
    above = xp.where(parents < counts, parents, -1)
    found = xp.broadcast_to(xp.eye(size, dtype=bool), (*above.shape, size))
    for _ in range(math.ceil(math.log2(size))):
        has_more, place = above >= 0, xp.maximum(above, 0)
        found = found | (has_more[..., None] & xp.take_along_axis(found, place[..., None], 1))
        above = xp.where(has_more, xp.take_along_axis(above, place, 1), -1)
    return found, above >= 0


def _trees(parents: Any, offsets: Any, tokens: int, left: int | None, xp: Any) -> tuple[Any, ...]:
    """The rows' mask and depths, and `[B, T]`: how far each draft's position is from its slot."""
    counts, size = _counts(parents, offsets, xp), parents.shape[1]
    visible, _ = _ancestors(parents, counts, xp)
    depths, drafts = visible.sum(-1, dtype=np.int32) - 1, xp.arange(size, dtype=np.int32)[None]
    if left is not None and left < size:
        visible &= depths[:, :, None] - depths[:, None, :] <= left
    shifts = xp.where(drafts < counts, depths - drafts, 0)
    if offsets is None:
        return visible, depths, shifts

    # The mask ends with the sequence, so a shorter tree has columns of the cache before it.
    rows = Tokens.of(Metadata(None, counts[:, 0], offsets), tokens, xp)
    is_draft, index = (rows.count > 0) & (rows.count <= size), xp.clip(rows.index, 0, size - 1)
    columns = drafts - (size - rows.count[:, None])
    of_drafts = visible[rows.sequence[:, None], index[:, None], xp.clip(columns, 0, size - 1)]
    return (
        of_drafts | (columns < 0) | ~is_draft[:, None],
        xp.where(is_draft, depths[rows.sequence, index], -1),
        shifts,
    )


_trees_on_device = jax.jit(functools.partial(_trees, xp=jnp), static_argnums=(2, 3))


def _both(first: Any, second: jax.Array | None) -> Any:
    """Of two masks that end at the same key."""
    if second is None:
        return first
    width = max(first.shape[-1], second.shape[-1])
    first, second = (
        jnp.pad(
            mask, [(0, 0)] * (mask.ndim - 1) + [(width - mask.shape[-1], 0)], constant_values=True
        )
        for mask in (first, second)
    )
    return first & second
