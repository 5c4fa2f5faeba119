"""Block-sparse masks, whose tiles are visible or hidden and need not be the kernels' blocks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._xla.blocks import BLOCK, Bounds, Index, element


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """A term."""

    visible: jax.Array  # bool[..., query tiles, key tiles]
    size: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def at(self, index: Index, row: jax.Array, key: jax.Array) -> jax.Array:
        return element(self.visible, *index, row // self.size[0], key // self.size[1])

    def bounds(self, queries: int, keys: int) -> Bounds:
        """They are exact."""
        must = may = self.visible
        for axis, tokens, size in zip((-2, -1), (queries, keys), self.size, strict=True):
            if size != BLOCK:
                starts = np.arange(0, tokens, BLOCK)[:, None]
                samples = np.minimum(starts + np.arange(0, BLOCK, np.gcd(size, BLOCK)), tokens - 1)
                tiles = (samples // size).astype(np.int32)
                must = jnp.take(must, tiles, axis, mode="clip").all(axis)
                may = jnp.take(may, tiles, axis, mode="clip").any(axis)
        return Bounds(must, may)


def listed(indices: jax.Array, count: int) -> jax.Array:
    """`bool[..., count]` from `int32[..., M]`. An index out of range lists nothing."""

    def of_row(row: jax.Array) -> jax.Array:
        return jnp.zeros(count, bool).at[row].set(True, mode="drop", wrap_negative_indices=False)

    return jnp.vectorize(of_row, signature="(m)->(n)")(indices)  # type: ignore[no-any-return]
