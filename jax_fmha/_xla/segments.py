"""Narrows each row's keys to the span of its segment."""

import itertools
import math

import jax
import jax.numpy as jnp

from jax_fmha._integers import is_symbolic
from jax_fmha._problem import Inputs
from jax_fmha._xla.visibility import Rows


def within_segments(rows: Rows, inputs: Inputs) -> tuple[Rows, jax.Array]:
    """Also says which rows are scattered: keys of other segments may lie in their intervals."""
    if inputs.query_segments is None:
        return rows, jnp.zeros_like(rows.index)
    hulls = jnp.vectorize(_segment_hulls, signature="(t),(s)->(t),(t),(t)")
    first, end, is_scattered = hulls(inputs.query_segments, inputs.key_segments)
    narrowed = rows._replace(
        begin=jnp.maximum(rows.begin, first),
        end=jnp.minimum(rows.end, end),
        first_key=jnp.maximum(rows.first_key, first),
        global_end=jnp.minimum(rows.global_end, end),
    )
    return narrowed, is_scattered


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
