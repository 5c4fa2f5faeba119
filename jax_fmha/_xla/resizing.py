"""Pads axes and cuts them back. JAX cannot prove that a symbolic size fits its own round-up."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._integers import ceil_div, is_symbolic


def padded_to(
    array: jax.Array, axis: int, size: int, mode: Literal["constant", "edge"] = "constant"
) -> jax.Array:
    """With zeros, or with its last entry."""
    axis, own = axis % array.ndim, array.shape[axis]
    padding = [(0, size - own if each == axis else 0) for each in range(array.ndim)]
    if not is_symbolic(size - own):
        return jnp.pad(array, padding, mode=mode)
    if mode == "edge":
        return jnp.take(array, jnp.arange(size, dtype=jnp.int32), axis, mode="clip")
    return lax.pad(array, jnp.zeros((), array.dtype), [(*each, 0) for each in padding])


def truncated_to(array: jax.Array, axis: int, size: int) -> jax.Array:
    if is_symbolic(array.shape[axis] - size):
        return padded_to(array, axis, size)  # By a negative amount.
    return lax.slice_in_dim(array, 0, size, axis=axis)


def in_whole_groups(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Fills an axis up to a multiple of `size` with its last entry, so that one of 1 broadcasts."""
    whole = ceil_div(array.shape[axis], size) * size
    return array if whole == array.shape[axis] else padded_to(array, axis, whole, "edge")
