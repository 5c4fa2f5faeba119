"""Brings the mask options into the form that the kernels read.

This is plain JAX, so that XLA fuses it with whatever makes a mask, and does it once for all layers
and both passes.
"""

import itertools
import math

import jax
import jax.numpy as jnp

from jax_fmha._integers import is_symbolic
from jax_fmha._problem import Inputs, Options
from jax_fmha._xla.resizing import in_whole_groups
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
    (keys,) = key_ids.shape
    buckets = 2 * keys + 1 if is_symbolic(keys) else _prime_from(keys + 2)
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
