"""A run of a call's query rows and a run of its keys, as a call of their own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._problem import Inputs, Options
from jax_fmha._xla.blocks import BLOCK, HIDDEN
from jax_fmha._xla.visibility import rows_of

_LAST_POSITION = np.iinfo(np.int32).max


def part_of(
    inputs: Inputs, options: Options, first_row: jax.Array, first_key: jax.Array | None = None
) -> Inputs:
    """`inputs` hold the part's tokens, and the whole call's positions, lengths and block mask.

    With a block mask, the part is made of whole blocks. Without `first_key` it has all keys.
    """
    rows, keys = inputs.query.shape[-3], inputs.keys
    key = jnp.int32(0) if first_key is None else first_key

    def for_batch(index: Any) -> jax.Array:
        return jnp.asarray(index, jnp.int32).reshape([1] * inputs.batch_rank)

    def counted_from(first: jax.Array, count: int, bounds: jax.Array | None) -> Any:
        return None if bounds is None else jnp.clip(bounds, first, first + count) - first

    position = inputs.first_query_position
    position = for_batch(options.first_query_position) if position is None else position
    own: dict[str, Any] = {
        "first_query_position": jnp.minimum(position, _LAST_POSITION - first_row) + first_row - key,
        "query_lengths": counted_from(first_row, rows, inputs.query_lengths),
    }
    if first_key is not None:
        for name in ("key_lengths", "range_starts", "range_ends", "global_keys"):
            own[name] = counted_from(first_key, keys, getattr(inputs, name))
        if options.has_functions:
            own["first_key_position"] = for_batch(first_key)
    if options.dropout is not None:
        own["dropout_offsets"] = jnp.stack([for_batch(first_row), for_batch(key)], -1)
    if (blocks := inputs.mask_blocks) is not None:
        table = lax.dynamic_slice_in_dim(blocks.table, first_row // BLOCK, rows // BLOCK, -2)
        if first_key is not None:
            table = lax.dynamic_slice_in_dim(table, first_key // BLOCK, keys // BLOCK, -1)
        own["mask_blocks"] = blocks._replace(table=table)
        if options.mask_mod is not None:
            own["first_mask_row"] = for_batch(first_row)
    return inputs._replace(**own)


def may_see_a_key(part: Inputs, options: Options) -> jax.Array | bool:
    """False if, in the whole batch, the lengths, ranges, segments or blocks hide every pair."""
    result: jax.Array | bool = True
    bounds = part.query_lengths, part.key_lengths, part.range_starts, part.global_keys
    if any(each is not None for each in bounds):
        result &= rows_of(part, options).sees_a_key.any()
    if part.query_segments is not None and part.key_segments is not None:
        ids = part.query_segments, part.key_segments
        lows, highs = [each.min(-1) for each in ids], [each.max(-1) for each in ids]
        result &= (jnp.maximum(*lows) <= jnp.minimum(*highs)).any()
    if part.mask_blocks is not None:
        result &= (part.mask_blocks.table != HIDDEN).any()
    return result
