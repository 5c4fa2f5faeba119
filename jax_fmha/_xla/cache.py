"""Writes tokens to a paged KV cache, by scatters that XLA does in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._layouts import Layout
from jax_fmha._problem import Scales, is_by_row
from jax_fmha._varying import vary_together
from jax_fmha._xla import quantization
from jax_fmha._xla.offsets import sequence_of


class Metadata(NamedTuple):
    """Until they are traced, these may be NumPy's."""

    table: Any  # int32[B, M]
    lengths: Any  # int32[B]
    offsets: Any  # int32[B + 1], or None if all sequences have as many tokens.


class Tokens(NamedTuple):
    """Where each of a step's tokens belongs."""

    sequence: Any
    index: Any  # type: ignore[assignment]  # Among its sequence's new ones.
    count: Any  # type: ignore[assignment]  # Of those. It is 0 for a token outside the offsets.
    keys: Any  # With them.

    @classmethod
    def of(cls, metadata: Metadata, tokens: int, xp: Any = jnp) -> "Tokens":
        """There must be a sequence."""
        rows = xp.arange(tokens, dtype=xp.int32)
        if metadata.offsets is None:
            each = tokens // metadata.lengths.shape[0]
            sequence, index, count = rows // each, rows % each, xp.full_like(rows, each)
        else:
            offsets = xp.asarray(metadata.offsets)
            sequence = (
                sequence_of(offsets, rows)
                if xp is jnp
                else offsets[1:-1].searchsorted(rows, "right")
            )
            first, end = offsets[sequence], offsets[sequence + 1]
            index, count = rows - first, xp.where((first <= rows) & (rows < end), end - first, 0)
        return cls(sequence, index, count, xp.maximum(xp.asarray(metadata.lengths)[sequence], 0))

    def positions(self, depths: Any = None) -> Any:
        """`depths` are as `Inputs.draft_depths`."""
        place = (
            self.index
            if depths is None
            else self.index + (depths - self.index) * (depths >= 0).astype("int32")
        )
        return self.keys - self.count + place


def written(
    pool: jax.Array,
    scales: Sequence[Scales | None],
    tokens: Sequence[jax.Array],
    metadata: Metadata,
    layout: Layout,
) -> list[jax.Array]:
    """Gives the pool, and any scales by row. Both have `layout.axes`.

    There are `scales` and `tokens [n, K, D]` for each thing that it holds: two if it is joint.
    """
    by_row = [each.values for each in scales[:1] if is_by_row(each)]
    if 0 in (pool.size, tokens[0].size, metadata.table.size):
        return [pool, *by_row]
    rows = [_as_stored(*pair, pool.dtype) for pair in zip(tokens, scales, strict=True)]
    places = _places(metadata, tokens[0].shape[0], pool.shape[layout.axes.index("page")])
    return [
        _scatter(array, jnp.stack(new, 2) if layout.is_joint else new[0], places, layout)
        for array, *new in zip([pool, *by_row], *rows, strict=True)
    ]


def _as_stored(tokens: jax.Array, scales: Scales | None, dtype: Any) -> list[jax.Array]:
    if scales is None and tokens.dtype == dtype:
        return [tokens]
    wide = tokens.astype(jnp.float32)
    if is_by_row(scales):
        found = quantization.scale_for(quantization.magnitudes(wide).max(-1), dtype)
        found = jnp.where(jnp.isfinite(wide).all(-1), found, jnp.nan)  # No byte would show it.
        return [quantization.rounded(wide / found[..., None], dtype), found]
    if scales is not None:
        # XLA would multiply by a constant's inverse, which breaks ties otherwise.
        wide /= lax.optimization_barrier(scales.values).reshape(1, -1, 1)
    return [quantization.rounded(wide, dtype)]


def _places(metadata: Metadata, count: int, page_size: int) -> dict[str, jax.Array]:
    """Each token's page and slot. A token to be dropped gets a page outside the pool."""
    tokens, table = Tokens.of(metadata, count), jnp.asarray(metadata.table)
    position = tokens.positions()
    is_kept = (tokens.count > 0) & (position >= 0) & (position < table.shape[1] * page_size)
    page = table.at[tokens.sequence, position // page_size].get(mode="clip")
    return {"P": jnp.where(is_kept, page, -1), "page": position % page_size}


def _scatter(
    pool: jax.Array, rows: jax.Array, places: dict[str, jax.Array], layout: Layout
) -> jax.Array:
    """`rows` are `[n, K]`, then 2 if the pool is joint, and then any columns."""
    if layout.is_joint and layout.axes.index("2") < layout.axes.index("K"):
        rows = jnp.swapaxes(rows, 1, 2)
    # XLA transposes the pool unless the indices are those of its first axes. So each axis before
    # the slots gets one, and a token's window starts at 0 along those that it spans.
    indexed = layout.axes[: layout.axes.index("page") + 1]
    indices = jnp.stack([places.get(axis, jnp.zeros_like(places["P"])) for axis in indexed], 1)
    axes = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(1, rows.ndim)),
        inserted_window_dims=tuple(map(layout.axes.index, places)),
        scatter_dims_to_operand_dims=tuple(range(len(indexed))),
    )
    pool, indices, rows = vary_together(pool, indices, rows)
    return lax.scatter(pool, indices, rows, axes, mode="drop")
