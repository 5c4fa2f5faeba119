"""Boundaries of consecutive runs, such as a ragged batch's sequences."""

import functools

import jax
import jax.numpy as jnp

_MAX_COMPARED_IN_PAIRS = 2048


@functools.partial(jax.jit, static_argnames="capacity")
def rising(offsets: jax.Array, capacity: int) -> jax.Array:
    """The running maximum of `int32[Q + 1]`, clamped from 0 to `capacity`."""
    offsets = jnp.clip(offsets, 0, capacity)
    if len(offsets) > _MAX_COMPARED_IN_PAIRS:
        return jax.lax.cummax(offsets)
    # On a GPU this is one kernel and `cummax` is several, which a decoding step would feel.
    index = jnp.arange(len(offsets), dtype=jnp.int32)
    return jnp.where(index[None] <= index[:, None], offsets[None], 0).max(1)


def count_up_to(offsets: jax.Array, values: jax.Array) -> jax.Array:
    """How many offsets are at most each value.

    `jnp.searchsorted` would be a loop of kernels, and fails inside `shard_map` on JAX 0.10.
    """
    counts = jnp.zeros_like(values)
    for bit in reversed(range(len(offsets).bit_length())):
        more = counts + (1 << bit)
        holds = (more <= len(offsets)) & (offsets.at[more - 1].get(mode="clip") <= values)
        counts = jnp.where(holds, more, counts)
    return counts


def sequence_of(offsets: jax.Array, rows: jax.Array) -> jax.Array:
    """Rows outside the offsets count to the first or the last sequence."""
    return count_up_to(offsets[1:-1], rows)
