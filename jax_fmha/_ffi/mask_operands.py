"""Brings the mask options into the form that the kernels read.

This is plain JAX, so that XLA fuses it with whatever makes a mask, and does it once for all layers
and both passes.
"""

import jax
import jax.numpy as jnp

from jax_fmha._problem import Inputs, Options
from jax_fmha._xla import dropout
from jax_fmha._xla.resizing import in_whole_groups
from jax_fmha._xla.segments import within_segments
from jax_fmha._xla.visibility import indices, rows_of

_WORD_BITS = 32


def row_table(inputs: Inputs, options: Options) -> jax.Array:
    """`int32[*b, T, 12]`: the `RowInfo` of cc/core/mask/row_info.h."""
    if inputs.row_table is not None:
        return inputs.row_table
    rows = rows_of(inputs, options)
    narrowed, is_scattered = within_segments(rows, inputs)
    bounds = narrowed.begin, narrowed.end, narrowed.first_key, narrowed.global_end
    zeros = jnp.zeros_like(rows.index)
    segment = zeros if inputs.query_segments is None else inputs.query_segments
    mask_origin = zeros if has_block_mask(inputs, options) else rows.mask_origin
    fields = [*bounds, segment, is_scattered, mask_origin, rows.position]
    fields += [*dropout.counters_of(inputs, options, rows), zeros]
    return jnp.stack(jnp.broadcast_arrays(*fields), -1, dtype=jnp.int32)


def packed_mask(mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`MaskBits` of cc/core/mask/pair_arrays.h: words `[*b, G, T, S / 32]`, and cells."""
    mask = in_whole_groups(mask, -1, _WORD_BITS)
    bits = mask.reshape(*mask.shape[:-1], -1, _WORD_BITS).astype(jnp.uint32)
    words = (bits << indices(_WORD_BITS, bits.ndim).astype(jnp.uint32)).sum(-1, jnp.uint32)

    squares = in_whole_groups(words, -2, _WORD_BITS)
    squares = squares.reshape(*words.shape[:-2], -1, _WORD_BITS, words.shape[-1])
    some, every = (squares != 0).any((-4, -2)), (~squares == 0).all((-4, -2))
    return words, (some.astype(jnp.uint8) + every.astype(jnp.uint8))[..., None, :, :]


def has_block_mask(inputs: Inputs, options: Options) -> bool:
    """Whether the kernels get the mask as `Blocks`."""
    has_dense_mask = inputs.mask is not None and inputs.is_dense
    return has_dense_mask or inputs.mask_blocks is not None or options.mask_mod is not None
