"""Boundaries of consecutive runs, such as a ragged batch's sequences."""

import functools

import jax
import jax.numpy as jnp

from jax_fmha._integers import is_at_most, is_symbolic

_MAX_COMPARED_IN_PAIRS = 2048
_SIZE_BITS = 30


@functools.partial(jax.jit, static_argnames="capacity")
def rising(offsets: jax.Array, capacity: int) -> jax.Array:
    """The running maximum of `int32[Q + 1]`, clamped from 0 to `capacity`."""
    offsets = jnp.clip(offsets, 0, capacity)
    if not is_at_most(offsets.size, _MAX_COMPARED_IN_PAIRS):
        return jax.lax.cummax(offsets)
    # On a GPU this is one kernel and `cummax` is several, which a decoding step would feel.
    index = jnp.arange(offsets.size, dtype=jnp.int32)
    return jnp.where(index[None] <= index[:, None], offsets[None], 0).max(1)


def count_up_to(offsets: jax.Array, values: jax.Array) -> jax.Array:
    """How many offsets are at most each value.

    `jnp.searchsorted` would be a loop of kernels, and fails inside `shard_map` on JAX 0.10.
    """
    counts, size = jnp.zeros_like(values), offsets.size
    if is_symbolic(size):
        offsets = jnp.pad(offsets, (0, 1))  # JAX gathers from nothing that may be empty.
    for bit in reversed(range(_SIZE_BITS if is_symbolic(size) else size.bit_length())):
        more = counts + (1 << bit)
        holds = (more <= size) & (offsets.at[more - 1].get(mode="clip") <= values)
        counts = jnp.where(holds, more, counts)
    return counts


def sequence_of(offsets: jax.Array, rows: jax.Array) -> jax.Array:
    """Rows outside the offsets count to the first or the last sequence."""
    return count_up_to(offsets[1:-1], rows)
