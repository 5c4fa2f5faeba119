"""Brings a call's tokens to counts that the devices divide."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_fmha._axes import Axes, axes_of
from jax_fmha._integers import ceil_div
from jax_fmha._jax import sharding
from jax_fmha._problem import ALL_TOKENS, Inputs, Scales
from jax_fmha._xla.resizing import padded_to


def in_equal_chunks(inputs: Inputs, row_chunks: int, key_chunks: int) -> Inputs:
    """Lengths hide any padding, and no block of scales crosses from one chunk into the next."""
    rank, queries, keys = inputs.batch_rank, inputs.query.shape[-3], inputs.keys
    chunk_rows, chunk_keys = ceil_div(queries, row_chunks), ceil_div(keys, key_chunks)

    def padded(array: jax.Array, axes: Axes) -> jax.Array:
        for axis, size in (
            (axes.rows, chunk_rows * row_chunks),
            (axes.keys, chunk_keys * key_chunks),
        ):
            if axis is not None and array.shape[axis] != size:
                array = padded_to(sharding.whole_along(array, axis), axis, size)
        return array

    def at_most(count: int, lengths: jax.Array | None) -> jax.Array:
        if lengths is None:
            return jnp.full([1] * rank, count, jnp.int32)
        return jnp.minimum(lengths, count)

    changed: dict[str, Any] = {
        "query_scales": _in_chunks(inputs.query_scales, rank, chunk_rows, row_chunks),
        "key_scales": _in_chunks(inputs.key_scales, rank, chunk_keys, key_chunks),
        "value_scales": _in_chunks(inputs.value_scales, rank, chunk_keys, key_chunks),
    }
    if queries % row_chunks:
        changed["query_lengths"] = at_most(queries, inputs.query_lengths)
    if keys % key_chunks:
        changed["key_lengths"] = at_most(keys, inputs.key_lengths)
    others = inputs._replace(**dict.fromkeys(changed))  # type: ignore[arg-type]
    result: Inputs = jax.tree.map(padded, others, axes_of(others))
    return result._replace(**changed)


def _in_chunks(scales: Scales | None, axis: int, chunk_tokens: int, chunks: int) -> Scales | None:
    if scales is None or chunks == 1:
        return scales
    values, size = scales.values, math.gcd(scales.block_tokens, chunk_tokens)
    if values.shape[axis] == 1:
        return Scales(values, ALL_TOKENS)
    count = chunk_tokens * chunks // size
    if (size, count) == (scales.block_tokens, values.shape[axis]):
        return scales
    blocks = jnp.arange(count) // (scales.block_tokens // size)
    return Scales(jnp.take(sharding.whole_along(values, axis), blocks, axis, mode="clip"), size)
