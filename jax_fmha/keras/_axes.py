"""Between Keras's `attention_axes` and the library's `[*B, T, N, D]`."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._frontend.options import with_shape


class Axes:
    """The attended axes are flattened into tokens. The last of the others serves as the heads.

    Keras's scores are `[*B, N, *query's attended axes, *key's attended axes]`.
    """

    def __init__(
        self, attended: tuple[int, ...], query: jax.Array, key: jax.Array, value: jax.Array
    ) -> None:
        *batch, heads = (axis for axis in range(query.ndim - 1) if axis not in attended)
        self._order = (*batch, *attended, heads, query.ndim - 1)
        # Keras's einsum broadcasts, as for learned queries that a whole batch shares.
        self.batch = jnp.broadcast_shapes(
            *(tuple(x.shape[axis] for axis in batch) for x in (query, key, value))
        )
        self._heads = query.shape[heads]
        self._rows, self._columns = (
            tuple(x.shape[axis] for axis in attended) for x in (query, key)
        )

    def flattened(self, x: jax.Array) -> jax.Array:
        x = jax.lax.collapse(x.transpose(self._order), len(self.batch), x.ndim - 2)
        return jnp.broadcast_to(x, (*self.batch, *x.shape[-3:]))

    def restored(self, out: jax.Array) -> jax.Array:
        out = out.reshape(*self.batch, *self._rows, *out.shape[-2:])
        return out.transpose(np.argsort(self._order).tolist())

    def restored_scores(self, scores: jax.Array) -> jax.Array:
        return scores.reshape(*self.batch, self._heads, *self._rows, *self._columns)

    def flattened_mask(self, mask: jax.Array) -> jax.Array:
        """The axes that a mask lacks are the heads and the batch axes just before them."""
        if (count := len(self._rows)) == 1:
            mask = jnp.atleast_2d(mask)
        shape = (*self.batch, self._heads, *self._rows, *self._columns)
        if (first := mask.ndim - 2 * count) < 0:
            raise ValueError(
                f"attention_mask must end in the attended axes of query and key, "
                f"{(*self._rows, *self._columns)}, but has shape {mask.shape}"
            )
        if mask.ndim < len(shape):
            mask = jnp.expand_dims(mask, range(first, first + len(shape) - mask.ndim))
        mask = with_shape("attention_mask", mask, shape, "the scores' shape")
        split = mask.ndim - count
        outer = mask.shape[: split - count]
        # A side along which the mask is constant stays of size 1.
        rows, columns = (
            own if all(size == 1 for size in own) else full
            for own, full in (
                (mask.shape[split - count : split], self._rows),
                (mask.shape[split:], self._columns),
            )
        )
        mask = jnp.broadcast_to(mask, (*outer, *rows, *columns))
        return mask.reshape(*outer, math.prod(rows), math.prod(columns))
