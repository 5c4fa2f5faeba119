"""The b, h, q_idx and kv_idx that score_mod and mask_mod get for each row and key."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fmha._problem import Inputs, Options
from jax_fmha._xla.offsets import sequence_of
from jax_fmha._xla.visibility import indices, rows_of


class Coordinates(NamedTuple):
    """All are int32, with size 1 along the batch axes where they do not vary.

    Keys are those of the row table: they count through the batch element, or through a paged
    sequence.
    """

    batch: jax.Array  # [*b, T] with offsets, or else [*b, 1]
    head: jax.Array  # [*b, G], or [*b, 1] if no function reads it
    position: jax.Array  # [*b, T]
    key: jax.Array  # [*b, S]
    key_batch: jax.Array | None = None  # [*b, S] in ragged calls: `batch`, on every visible pair.

    def of_block(self, rows: jax.Array, keys: jax.Array) -> "Coordinates":
        """Those of some rows and keys, each `int32[count]`. Indices clamp."""

        def take(array: jax.Array, chosen: jax.Array) -> jax.Array:
            if array.shape[-1] in (0, 1):
                return array.sum(-1, jnp.int32, keepdims=True)
            return jnp.take(array, chosen, -1, mode="clip")

        return Coordinates(
            take(self.batch, rows), self.head, take(self.position, rows), take(self.key, keys)
        )


def coordinates_of(inputs: Inputs, options: Options) -> Coordinates:
    rank = inputs.batch_rank + 1
    zeros, key = indices(1, rank), indices(inputs.keys, rank)
    batch = zeros if inputs.batch_index is None else inputs.batch_index[..., None]
    head = zeros if inputs.head_index is None else inputs.head_index
    if inputs.is_dense:
        position = indices(inputs.query.shape[-3], rank)
        if inputs.first_query_position is None:
            position += options.first_query_position
        else:
            position += inputs.first_query_position[..., None]
        if inputs.first_key_position is not None:
            position, key = (
                each + inputs.first_key_position[..., None] for each in (position, key)
            )
        return Coordinates(batch, head, position, key)

    rows = rows_of(inputs, options)
    if inputs.query_offsets is not None:
        batch = rows.sequence
    coordinates = Coordinates(batch, head, rows.position - rows.first_key, key)
    if inputs.key_offsets is None:
        return coordinates
    places = jnp.vectorize(_places, signature="(q),(s)->(s),(s)")
    key_batch, key = places(inputs.key_offsets, key)
    return coordinates._replace(key=key, key_batch=key_batch)


def mask_rows(inputs: Inputs, rows: jax.Array) -> jax.Array:
    """The q_idx of a `BlockMask`'s function, for `rows [*b, T]`."""
    return rows if inputs.first_mask_row is None else rows + inputs.first_mask_row[..., None]


def _places(offsets: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each key's sequence, and its index there."""
    sequence = sequence_of(offsets, keys)
    return sequence, keys - offsets[sequence]
