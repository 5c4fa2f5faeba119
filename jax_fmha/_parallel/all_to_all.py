"""The devices trade tokens for heads, so that each attends over the whole sequence (Ulysses)."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._axes import LSE, OF_HEADS, OUT, Axes
from jax_fmha._parallel.collectives import copied, end_to_end, exchanged
from jax_fmha._parallel.shards import Shards
from jax_fmha._problem import Inputs, Options


@dataclasses.dataclass(frozen=True)
class HeadSplit:
    """The devices form a grid. Those that split a group of query heads each get its KV head."""

    of_key_heads: int
    of_groups: int

    @classmethod
    def among(cls, devices: int, key_heads: int, group_heads: int) -> "HeadSplit | None":
        """The one that repeats KV heads least, unless the devices do not divide the query heads."""
        outer = math.gcd(devices, key_heads)
        return None if key_heads * group_heads % devices else cls(outer, devices // outer)

    def by_device(self, array: jax.Array, key_heads: int, group: int | None) -> jax.Array:
        """Stacks each device's heads on a new axis 0. The arguments are those heads' axes."""
        rank, grid = array.ndim, (self.of_key_heads, self.of_groups)
        if group is None:
            array = array[None]
        else:
            array = jnp.moveaxis(_split(array, rank + group, self.of_groups, -1), group - 1, 0)
        if array.shape[key_heads + 1] == 1:
            array = array[None]
        else:
            # Devices take turns, so that the outer part stays sharded along any Auto axes.
            array = _split(array, key_heads + 1, -1, self.of_key_heads)
            array = jnp.moveaxis(array, key_heads + 2, 0)
        if array.shape[:2] != grid:
            array = copied(lambda own: jnp.broadcast_to(own, grid + own.shape[2:]), array)
        return lax.collapse(array, 0, 2)

    def joined(self, stack: jax.Array, key_heads: int, group: int) -> jax.Array:
        """The opposite, for an array that has all heads."""
        array = _split(stack, 0, self.of_key_heads, self.of_groups)
        array = lax.collapse(jnp.moveaxis(array, 0, key_heads + 2), key_heads + 1, key_heads + 3)
        return end_to_end(array, group)


def attend_by_heads(
    attend: Callable[[Inputs], Sequence[jax.Array]],
    inputs: Inputs,
    options: Options,
    axes: Any,
    shards: Shards,
    split: HeadSplit,
) -> list[jax.Array]:
    """This device's shard of what `attend` gives. `axes` are the whole inputs'."""
    key_heads = inputs.batch_rank - 1

    def own_heads(array: jax.Array, axes: Axes) -> jax.Array:
        if axes.tokens is not None:
            stack = split.by_device(array, key_heads, axes.group)
            array = end_to_end(exchanged(shards, stack), axes.tokens)
        elif axes.group is not None or array.shape[key_heads] != 1:
            stack = split.by_device(array, key_heads, axes.group)
            array = lax.dynamic_index_in_dim(stack, shards.rank, keepdims=False)
        for axis in (axes.rows, axes.keys):
            array = array if axis is None else shards.in_token_order(array, axis)
        return array

    def own_rows(array: jax.Array, axes: Any) -> jax.Array:
        axis = array.ndim + axes.rows
        by_shard = _split(shards.in_shard_order(array, axis), axis, shards.size, -1)
        stack = exchanged(shards, jnp.moveaxis(by_shard, axis, 0))
        return split.joined(stack, key_heads, axes.group)

    def all_heads(array: jax.Array, axes: Any) -> jax.Array:
        """By a maximum, whose result JAX knows to be the same on all devices."""
        is_own = jnp.expand_dims(jnp.arange(shards.size) == shards.rank, range(1, array.ndim + 1))
        stack = jnp.where(is_own, lax.stop_gradient(array)[None], -jnp.inf)
        return split.joined(lax.pmax(stack, shards.axis_name), key_heads, axes.group)

    results = attend(jax.tree.map(own_heads, inputs, axes))
    of_rows, max_logit = options.without_max_logit(results)
    return [*map(own_rows, of_rows, (OUT, LSE)), *map(all_heads, max_logit, [OF_HEADS])]


def _split(array: jax.Array, axis: int, *sizes: int) -> jax.Array:
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])
