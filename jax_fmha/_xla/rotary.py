"""Rotary position embedding."""

import jax
import jax.numpy as jnp

from jax_fmha._problem import Rotary, working_dtype
from jax_fmha._varying import vary_together


@jax.jit
def rotated(x: jax.Array, rotary: Rotary, positions: jax.Array) -> jax.Array:
    """`positions` broadcast to `x.shape[:-2]`. One outside the tables gives NaN."""
    dtype, half = working_dtype(x.dtype), rotary.cos.shape[-1]
    sharding = jax.typeof(positions).sharding

    def rows_of(table: jax.Array) -> jax.Array:
        table, indices = vary_together(table, positions)
        own = sharding.update(spec=jax.P(*sharding.spec, None)) if any(sharding.spec) else None
        return table.at[indices].get(mode="clip", out_sharding=own).astype(dtype)[..., None, :]

    cos, sin = rows_of(rotary.cos), rows_of(rotary.sin)
    axis, pairs = (-1, (half, 2)) if rotary.interleaved else (-2, (2, half))
    first, second = jnp.unstack(
        x[..., : 2 * half].astype(dtype).reshape(*x.shape[:-1], *pairs), axis=axis
    )
    turned = jnp.stack([first * cos - second * sin, second * cos + first * sin], axis)
    result = jnp.concatenate([jax.lax.collapse(turned, -2).astype(x.dtype), x[..., 2 * half :]], -1)
    is_known = (positions >= 0) & (positions < rotary.cos.shape[0])
    return jnp.where(is_known[..., None, None], result, jnp.nan)
