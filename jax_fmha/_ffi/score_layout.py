"""Which tables a call can have, and what their entries stand for."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jax_fmha._ffi.score_ops import Axis
from jax_fmha._problem import Inputs, Options
from jax_fmha._xla.coordinates import Coordinates
from jax_fmha._xla.visibility import indices

MARGIN = 384  # Zeros that the padding rows and keys of a tile read.


@dataclasses.dataclass(frozen=True)
class TableLayout:
    queries: int
    keys: int
    batch: int  # How many values b takes outside of the rows.
    heads: int
    has_offsets: bool  # Then b varies by row.
    is_ragged: bool
    is_paged: bool
    # In ragged cross-attention a row's distance from a key is not their difference. The distances
    # are then the rows of a table with one entry.
    gathers_distances: bool

    @classmethod
    def of(cls, inputs: Inputs, options: Options) -> "TableLayout":
        is_ragged = inputs.key_offsets is not None
        batch, heads = (
            1 if each is None else math.prod(each.shape)
            for each in (inputs.batch_index, inputs.head_index)
        )
        return cls(
            queries=inputs.query.shape[-3],
            keys=inputs.keys,
            batch=batch,
            heads=heads,
            has_offsets=inputs.query_offsets is not None,
            is_ragged=is_ragged,
            is_paged=inputs.page_table is not None,
            gathers_distances=is_ragged and not options.has_equal_offsets,
        )

    def axis_for(self, needs: frozenset[str]) -> Axis | None:
        """Of the table for a value with this `dependence`. None if only a kernel can compute it."""
        # A paged sequence's own table by key or distance would grow with the spare capacity.
        shares_keys = self.is_paged and not needs.isdisjoint({"kv", "distance"})
        along = needs - {"h"} if self.has_offsets or shares_keys else needs - {"b", "h"}
        if not along:
            return Axis.NONE
        if along <= {"b", "q"}:
            return Axis.QUERY
        if along == {"kv"} or (self.is_ragged and along == {"b", "kv"}):
            return Axis.KEY
        return Axis.DISTANCE if along == {"distance"} else None

    def copies(self, needs: frozenset[str]) -> int:
        """How many batch elements and heads have their own value."""
        return (self.batch if "b" in needs else 1) * (self.heads if "h" in needs else 1)

    def entries(self, axis: Axis) -> int:
        """Without margins."""
        distances = self.queries + self.keys * (2 if self.is_paged else 1)
        return (1, self.queries, self.keys, distances)[axis]

    def margins(self, axis: Axis) -> tuple[int, int]:
        return MARGIN * (axis == Axis.DISTANCE), MARGIN * (axis != Axis.NONE)

    def arguments(self, axis: Axis, coordinates: Coordinates) -> list[jax.Array]:
        """b, h, q_idx and kv_idx for each entry, as `[*b, G, entries]`."""
        batch, head, position, key, key_batch = coordinates
        zeros = indices(1, position.ndim)
        if axis == Axis.KEY and key_batch is not None:
            batch = key_batch
        elif axis != Axis.QUERY and self.has_offsets:
            batch = zeros
        if axis == Axis.DISTANCE:
            entry = indices(self.entries(axis), position.ndim)
            if self.is_paged:
                position, key = entry - (self.keys + self.queries), zeros
            elif self.is_ragged:
                position, key = (
                    entry - (self.queries if self.gathers_distances else self.keys),
                    zeros,
                )
            else:
                position = position[..., :1] + jnp.maximum(entry - self.keys, 0)
                key = key[..., :1] + jnp.maximum(self.keys - entry, 0)
        else:
            position = position if axis == Axis.QUERY else zeros
            key = key if axis == Axis.KEY else zeros
        return [batch[..., None, :], head[..., None], position[..., None, :], key[..., None, :]]
