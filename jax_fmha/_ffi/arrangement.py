"""Arranges the batch axes as attention's FFI targets take them.

A target's arrays start with the batch axes that XLA may partition, the last of which is the key
heads. One more axis, `R`, merges those along which keys or values are shared: XLA can only
partition an axis that every operand spans.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_fmha._ffi.custom_call import Operand, Order, Result
from jax_fmha._layouts import Layout
from jax_fmha._problem import Inputs


class Arrangement:
    """Converts between `[*b, ...]` and a target's `[*split, R, ...]`."""

    def __init__(self, inputs: Inputs, shape: tuple[int, ...]) -> None:
        self._batch_shape = shape
        axes = range(len(shape))
        lacks_key = [inputs.key.shape[axis] != shape[axis] for axis in axes]
        lacks_value = [inputs.value.shape[axis] != shape[axis] for axis in axes]
        self._split = [axis for axis in axes if not (lacks_key[axis] or lacks_value[axis])]
        # The handler takes values to vary along the outer part of R, and keys along the inner part.
        self._shared = sorted(
            set(axes) - set(self._split), key=lambda axis: (lacks_value[axis], not lacks_key[axis])
        )
        self.split_shape = tuple(shape[axis] for axis in self._split)
        self.split_rank = len(self._split)
        self.shared_shape = tuple(shape[axis] for axis in self._shared)
        self.shared_size = math.prod(self.shared_shape)
        self.axes_in_memory = (*self._shared, *self._split)

    def operand(self, array: jax.Array, axes_before_heads: int = 1) -> Operand:
        inner = array.shape[len(self._batch_shape) :]
        spanning = jnp.broadcast_to(array, self._batch_shape + inner)
        return Operand(self._arranged(spanning), self._order(len(inner), axes_before_heads))

    def keys(self, array: jax.Array, axes_before_heads: int) -> Operand:
        """Keys or values, which are never copied for the elements that share them."""
        inner_rank = array.ndim - len(self._batch_shape)
        return Operand(self._arranged(array), self._order(inner_rank, axes_before_heads))

    def pool(self, array: jax.Array, layout: Layout) -> Operand:
        """The same for a pool, or its scales by row."""
        array = self._arranged(array)
        *batch, heads, shared = range(self.split_rank + 1)
        own = heads, *range(shared + 1, array.ndim)
        return Operand(
            array,
            (shared, *batch, *(own[axis] for axis in layout.order), *own[len(layout.order) :]),
        )

    def restore_pool(self, array: jax.Array) -> jax.Array:
        """Of a pool that the whole of `R` shares."""
        return jnp.expand_dims(array.squeeze(self.split_rank), sorted(self._shared))

    def compact(self, array: jax.Array, *, is_large: bool = False) -> Operand:
        """A `Compact` of cc/core/problem/serving_step.h, broadcast as little as that allows."""
        shape = list(array.shape)
        for axes in (self._shared, self._split[:-1]):
            if any(size != 1 for size in (shape[axis] for axis in axes)):
                for axis in (*axes, *self._split[:-1]):
                    shape[axis] = self._batch_shape[axis]
        inner_rank = array.ndim - len(self._batch_shape)
        return Operand(
            self._arranged(jnp.broadcast_to(array, shape)), self._order(inner_rank, 0), is_large
        )

    def shared_size_of(self, array: jax.Array) -> int:
        """The size of `R` in keys or values."""
        return math.prod(array.shape[axis] for axis in self._shared)

    def metadata(self, array: jax.Array) -> Operand:
        """What all KV heads have in common. It keeps size 1 along them, and has them outermost."""
        shape = (*self._batch_shape[:-1], 1, *array.shape[len(self._batch_shape) :])
        array = self._arranged(jnp.broadcast_to(array, shape))
        *batch, heads, shared = range(self.split_rank + 1)
        return Operand(array, (heads, shared, *batch, *range(shared + 1, array.ndim)))

    def lists(self, array: jax.Array) -> Operand:
        """`[*b, T, M]`, which keeps size 1 along the KV heads if it has it."""
        spanning = jnp.broadcast_to(array, (*self._batch_shape[:-1], *array.shape[-3:]))
        return Operand(self._arranged(spanning), self._order(2))

    def pairs(self, array: jax.Array) -> Operand:
        """A bias or mask. It keeps size 1 wherever it has it, so the axes of R stay apart."""
        array = array.transpose(*self._split, *self._shared, *range(array.ndim - 3, array.ndim))
        return Operand(array, self._order_of_pairs(), is_large=True)

    def pairs_result(self, shape: tuple[int, ...], dtype: Any) -> Result:
        batch = (shape[axis] for axis in self._split + self._shared)
        return Result((*batch, *shape[-3:]), dtype, self._order_of_pairs())

    def restore_pairs(self, array: jax.Array) -> jax.Array:
        return jnp.moveaxis(array, range(array.ndim - 3), self._split + self._shared)

    def result(self, inner: tuple[int, ...], dtype: Any, axes_before_heads: int = 1) -> Result:
        order = self._order(len(inner), axes_before_heads)
        return Result((*self.split_shape, self.shared_size, *inner), dtype, order)

    def scratch(self, inner: tuple[int, ...], dtype: Any) -> Result:
        return Result(self.split_shape + inner, dtype, tuple(range(self.split_rank + len(inner))))

    def restore(self, array: jax.Array) -> jax.Array:
        axes = self._split + self._shared
        inner = array.shape[self.split_rank + 1 :]
        array = array.reshape(*(self._batch_shape[axis] for axis in axes), *inner)
        return jnp.moveaxis(array, range(len(axes)), axes)

    def partials(self, result: Result, count: int) -> Result:
        """Several such results, one after another along `R`."""
        inner = result.shape[self.split_rank + 1 :]
        return result._replace(shape=(*self.split_shape, count * self.shared_size, *inner))

    def restore_partials(self, array: jax.Array, count: int) -> jax.Array:
        """Gives `[count, *b, ...]`."""
        inner = array.shape[self.split_rank + 1 :]
        array = array.reshape(*self.split_shape, count, self.shared_size, *inner)
        return jax.vmap(self.restore, self.split_rank)(array)

    def partials_operand(self, array: jax.Array) -> Operand:
        """The opposite."""
        rank = self.split_rank
        arranged = jax.vmap(lambda each: self.operand(each).array, out_axes=rank)(array)
        inner_rank = array.ndim - 1 - len(self._batch_shape)
        return Operand(jax.lax.collapse(arranged, rank, rank + 2), self._order(inner_rank))

    def _arranged(self, array: jax.Array) -> jax.Array:
        rank = len(self._batch_shape)
        array = array.transpose(*self._split, *self._shared, *range(rank, array.ndim))
        shared = math.prod(array.shape[self.split_rank : rank])
        return array.reshape(*array.shape[: self.split_rank], shared, *array.shape[rank:])

    def _order_of_pairs(self) -> Order:
        rank = len(self._batch_shape)
        return (*range(self.split_rank, rank), *range(self.split_rank), *range(rank, rank + 3))

    def _order(self, inner_rank: int, axes_before_heads: int = 1) -> Order:
        """In memory: R, the batch, tokens, KV heads and the rest, as in the caller's arrays."""
        *batch, heads, shared = range(self.split_rank + 1)
        inner = range(shared + 1, shared + 1 + inner_rank)
        return (shared, *batch, *inner[:axes_before_heads], heads, *inner[axes_before_heads:])
