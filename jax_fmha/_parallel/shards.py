"""Where each device's tokens lie in the sequence."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun


@dataclasses.dataclass(frozen=True)
class Shards:
    """A shard is one chunk of consecutive tokens, or two in zigzag."""

    axis_name: Hashable
    size: int
    is_zigzag: bool

    @property
    def chunks(self) -> int:
        """In a shard."""
        return 1 + self.is_zigzag

    @property
    def rank(self) -> jax.Array:
        """This device's shard."""
        return lax.axis_index(self.axis_name)

    @property
    def is_on_mesh(self) -> bool:
        """Or else the axis is vmap's."""
        manual_axes = jax.sharding.get_abstract_mesh().manual_axes
        return isinstance(self.axis_name, tuple) or self.axis_name in manual_axes

    def chunk_of(self, shard: Any, half: Any) -> Any:
        return shard + half * (2 * self.size - 1 - 2 * shard)

    def in_token_order(self, array: jax.Array, axis: int) -> jax.Array:
        """From all shards, end to end along `axis`."""
        if not self.is_zigzag or array.shape[axis] == 1:
            return array
        axis %= array.ndim
        chunks = array.reshape(*array.shape[:axis], self.size, 2, -1, *array.shape[axis + 1 :])
        first, second = jnp.unstack(chunks, axis=axis + 1)
        return jnp.stack([first, jnp.flip(second, axis)], axis).reshape(array.shape)

    def in_shard_order(self, array: jax.Array, axis: int) -> jax.Array:
        """The opposite."""
        if not self.is_zigzag:
            return array
        axis %= array.ndim
        chunks = array.reshape(*array.shape[:axis], 2, self.size, -1, *array.shape[axis + 1 :])
        first, second = jnp.unstack(chunks, axis=axis)
        return jnp.stack([first, jnp.flip(second, axis)], axis + 1).reshape(array.shape)

    def with_axis_bound(self, function: Callable[[], Any]) -> Any:
        """Unlike shard_map, vmap does not bind its axis while a custom derivative is traced."""
        if not self.is_on_mesh:
            axes = [(self.axis_name, self.size)]
            # The jit keeps the collectives from being traced again, without the axis.
            jaxpr, shapes = jax.make_jaxpr(jax.jit(function), axis_env=axes, return_shape=True)()
            return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)())
        return function()
