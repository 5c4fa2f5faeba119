"""The layouts that a pool of pages may have in memory.

The operations take every pool with its axes in one order. The transposes to and from it are never
carried out: a custom call states the order in memory, and plain JAX undoes them.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

PageLayout = Literal["NHD", "HND", "HPND", "2NHD", "2HND", "NH2D"]
_ORDER = ("K", "P", "2", "page")  # "2" is a key and its value.


class Layout(NamedTuple):
    """The methods take a pool, or its scales by token, which lack the last axis."""

    name: str
    axes: tuple[str, ...]  # As they lie in memory, before the head size.

    @property
    def is_joint(self) -> bool:
        return "2" in self.axes

    @property
    def given_axes(self) -> tuple[str, ...]:
        """As the caller has them."""
        return ("P", "page", "2K") if self.name == "NH2D" else self.axes

    @property
    def order(self) -> tuple[int, ...]:
        """For each of `axes`, its place in the operations' order."""
        own = [axis for axis in _ORDER if axis in self.axes]
        return tuple(map(own.index, self.axes))

    def split(self, given: jax.Array) -> jax.Array:
        """From `given_axes` to `axes`."""
        if self.given_axes == self.axes:
            return given
        pages, slots, heads, *size = given.shape
        return given.reshape(pages, slots, heads // 2, 2, *size)

    def merged(self, array: jax.Array) -> jax.Array:
        return array if self.given_axes == self.axes else jax.lax.collapse(array, 2, 4)

    def heads_first(self, array: jax.Array, rank: int = 0) -> jax.Array:
        """From `axes` to `[K, P, page]` or `[K, P, 2, page]`, after `rank` batch axes."""
        return jnp.moveaxis(array, *self._moves(rank))

    def as_in_memory(self, array: jax.Array, rank: int = 0) -> jax.Array:
        return jnp.moveaxis(array, *self._moves(rank)[::-1])

    def _moves(self, rank: int) -> tuple[list[int], list[int]]:
        return list(range(rank, rank + len(self.axes))), [rank + axis for axis in self.order]


# In the order of `PageLayout` in cc/core/problem/sequences.h.
LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("NHD", ("P", "page", "K")),
        Layout("HND", ("P", "K", "page")),
        Layout("HPND", ("K", "P", "page")),
        Layout("2NHD", ("P", "2", "page", "K")),
        Layout("2HND", ("P", "2", "K", "page")),
        Layout("NH2D", ("P", "page", "K", "2")),
    )
}
NHD = LAYOUTS["NHD"]
