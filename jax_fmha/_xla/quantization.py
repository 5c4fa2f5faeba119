"""Rounds to 8 bits, and back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fmha._integers import ceil_div
from jax_fmha._problem import Scales
from jax_fmha._xla.resizing import padded_to, truncated_to

E4M3 = jnp.dtype(jnp.float8_e4m3fn)
E5M2 = jnp.dtype(jnp.float8_e5m2)
LARGEST: dict[Any, float] = {E4M3: 448.0, E5M2: 57344.0, jnp.dtype(jnp.int8): 127.0}


class Unrounded(NamedTuple):
    """What to quantize. An array may have size 1 along any of the batch axes."""

    values: jax.Array  # [*b, T, D]
    is_live: jax.Array | None = None  # bool[*b, T]; the others count as zeros.
    offsets: jax.Array | None = None  # float32[*b, D], to subtract from live rows.
    scales: jax.Array | None = None  # float32[*b, 1], if they are not to be found.
    directions: jax.Array | None = None  # float32[*b, D]


class Rounded(NamedTuple):
    values: jax.Array  # [*b, T, D]
    scales: jax.Array  # float32[*b, blocks]
    products: jax.Array | None  # float32[*b, T], of the rows with their direction.


def quantize_rows(rows: Unrounded, dtype: DTypeLike, block_tokens: int) -> Rounded:
    """Unless scales are given, each `block_tokens` rows share one."""
    wide, axis = rows.values.astype(jnp.float32), rows.values.ndim - 2
    if rows.offsets is not None:
        wide -= rows.offsets[..., None, :]
    if rows.is_live is not None:
        wide = jnp.where(rows.is_live[..., None], wide, 0)
    scales = rows.scales
    if scales is None:
        maxima = block_maxima(magnitudes(wide).max(-1, initial=0), axis, block_tokens)
        scales = scale_for(maxima, dtype)
    divisors = by_token(Scales(scales, block_tokens), axis, wide.shape[axis])[..., None]
    products = None if rows.directions is None else (wide * rows.directions[..., None, :]).sum(-1)
    return Rounded(rounded(wide / divisors, dtype), scales, products)


def rounded(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    """To the nearest. The 8-bit types saturate."""
    if (largest := LARGEST.get(jnp.dtype(dtype))) is not None:
        array = jnp.clip(array.astype(jnp.float32), -largest, largest)
    return (jnp.round(array) if dtype == jnp.int8 else array).astype(dtype)


def magnitudes(array: jax.Array) -> jax.Array:
    """In float32. What is not finite may be dead data, and counts as zero."""
    wide = array.astype(jnp.float32)
    return jnp.where(jnp.isfinite(wide), jnp.abs(wide), 0)


def block_maxima(array: jax.Array, axis: int, block_tokens: int) -> jax.Array:
    """Of magnitudes, along an axis of tokens that counts from the first."""
    blocks = ceil_div(array.shape[axis], block_tokens)
    shape = (*array.shape[:axis], blocks, block_tokens, *array.shape[axis + 1 :])
    return padded_to(array, axis, blocks * block_tokens).reshape(shape).max(axis + 1)


def scale_for(maxima: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Zeros get a tiny one, since the kernels fit P times scales into e4m3."""
    return jnp.maximum(maxima, 1e-30) / LARGEST[jnp.dtype(dtype)]


def by_token(scales: Scales, axis: int, tokens: int) -> jax.Array:
    """An entry for each token, or one for all, along an axis that counts from the first."""
    values = scales.values
    if values.shape[axis] == 1:
        return values
    shape = (*values.shape[: axis + 1], scales.block_tokens, *values.shape[axis + 1 :])
    repeated = jnp.broadcast_to(jnp.expand_dims(values, axis + 1), shape)
    return truncated_to(jax.lax.collapse(repeated, axis, axis + 2), axis, tokens)


def widened(array: jax.Array, scales: Scales | None, axis: int, dtype: DTypeLike) -> jax.Array:
    """`scales` have the array's axes but the last, with blocks for the tokens along `axis`."""
    wide = array.astype(dtype)
    if scales is None:
        return wide
    return wide * by_token(scales, axis, array.shape[axis])[..., None].astype(dtype)
