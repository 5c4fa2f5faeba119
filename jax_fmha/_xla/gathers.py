"""Gathers each row's listed keys and values, from dense arrays or from pools of pages.

Sources are made outside any loop. There they undo the caller's transposition, which XLA then drops
instead of making a copy.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._graph import map_broadcast
from jax_fmha._integers import is_symbolic
from jax_fmha._layouts import Layout
from jax_fmha._problem import Scales, is_by_row
from jax_fmha._xla.zeros import zeros_with_derivative

_SIZE_BITS = 30


class _Batched(NamedTuple):
    """An array less its batch axes of size 1.

    A reshape inside a loop would make XLA copy it, and add whole gradients where it could scatter.
    """

    array: jax.Array
    shared_axes: tuple[int, ...]
    rank: int

    @classmethod
    def of(cls, array: jax.Array, rank: int) -> "_Batched":
        shared_axes = tuple(axis for axis in range(rank) if array.shape[axis] == 1)
        return cls(array.squeeze(shared_axes), shared_axes, rank)

    def map(self, function: Callable[..., jax.Array], *indices: jax.Array) -> jax.Array:
        whole = jnp.expand_dims(self.array, self.shared_axes)
        return map_broadcast(function, self.rank, whole, *indices)

    def gather(self, axes: Sequence[str], places: dict[str, jax.Array]) -> jax.Array:
        """`axes` follow the batch axes. `places` has indices `[*B, K, T, L]` for all but "K"."""

        def of_element(array: jax.Array, *indices: jax.Array) -> jax.Array:
            heads = jnp.arange(array.shape[axes.index("K")], dtype=jnp.int32)[:, None, None]
            own = dict(zip(places, indices, strict=True), K=heads)
            return _taken(array, *(own[axis] for axis in axes))

        return self.map(of_element, *places.values())


class DenseSource(NamedTuple):
    """Keys or values. Only their tangent is widened as a whole, so that gradients add up wide."""

    given: _Batched  # [*B, S, K, D]
    wide: _Batched  # [*b, S, D]
    reproducible: bool

    @classmethod
    def of(cls, array: jax.Array, dtype: Any, apart: jax.Array | None) -> "DenseSource":
        """If gradients must be reproducible, `apart [*b]` spans the axes along which lists differ.

        Elements that share keys then scatter to copies, even under a `vmap` outside the call.
        """
        rank, wide = array.ndim - 2, array.astype(dtype)
        if apart is not None:
            wide += 0 * apart.astype(dtype)[..., None, None]
        given = lax.stop_gradient(jnp.swapaxes(array, -3, -2))
        return cls(_Batched.of(given, rank - 1), _Batched.of(wide, rank), apart is not None)

    def read(self, columns: jax.Array) -> jax.Array:
        """From `[*b, T, L]` to `[*b, T, L, D]`, with zeros for negative columns."""
        moving = self.wide.map(_taken_in_order if self.reproducible else _taken, columns)
        values = self.given.gather(("S", "K"), {"S": columns})
        return values.astype(moving.dtype) + zeros_with_derivative(moving)


class PagedSource(NamedTuple):
    """A pool, or one half of a joint pool."""

    pool: _Batched
    scales: _Batched | jax.Array | None  # By row, or `[*b, 1]`.
    layout: Layout
    half: int  # 1 for values.

    @classmethod
    def of(
        cls, pool: jax.Array, scales: Scales | None, layout: Layout, half: int, rank: int
    ) -> "PagedSource":
        def as_given(array: jax.Array) -> _Batched:
            return _Batched.of(layout.as_in_memory(array, rank - 1), rank - 1)

        if is_by_row(scales):
            return cls(as_given(pool), as_given(scales.values), layout, half)
        return cls(as_given(pool), None if scales is None else scales.values, layout, half)

    def read(self, pages: jax.Array, slots: jax.Array, dtype: Any) -> jax.Array:
        """From `[*b, T, L]` to `[*b, T, L, D]`, with zeros for pages outside the pool."""
        places = {"P": pages, "page": slots, "2": jnp.full_like(slots, self.half)}
        rows = self.pool.gather(self.layout.axes, places).astype(dtype)
        if isinstance(self.scales, _Batched):
            return rows * self.scales.gather(self.layout.axes, places)[..., None]
        return rows if self.scales is None else rows * self.scales[..., None, None]


def _taken(array: jax.Array, *index: jax.Array) -> jax.Array:
    if 0 in array.shape[: len(index)]:
        shape = jnp.broadcast_shapes(*(each.shape for each in index))
        return jnp.zeros(shape + array.shape[len(index) :], array.dtype)
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _taken_in_order(array: jax.Array, columns: jax.Array) -> jax.Array:
    """`_taken`, whose transpose adds in a fixed order, where a GPU's scatter would use atomics.

    It sorts the columns, reads each key once, and copies it along its run by doubling.
    """
    index = jnp.arange(columns.size, dtype=jnp.int32)
    ordered, order = lax.sort_key_val(columns.ravel(), index)
    is_first = (index == 0) | (ordered != jnp.roll(ordered, 1))
    in_run = (index - lax.cummax(jnp.where(is_first, index, 0)))[:, None]

    def double(rows: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where(in_run // shift == 1, jnp.roll(rows, shift, 0), rows), None

    bits = _SIZE_BITS if is_symbolic(columns.size) else columns.size.bit_length()
    firsts = _taken(array, jnp.where(is_first, ordered, -1))
    rows, _ = lax.scan(double, firsts, 1 << jnp.arange(bits, dtype=jnp.int32))
    return _taken(rows, lax.sort_key_val(order, index)[1].reshape(columns.shape))
