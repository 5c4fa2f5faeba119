"""What Keras and Equinox give a query that their masks leave no key."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_fmha._problem import working_dtype
from jax_fmha.attention import dot_product_attention


def attend_or_average(query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> Any:
    """`dot_product_attention`, but with the mean of all values in the empty rows.

    Such rows are padding, but a model that has lost its mask attends to them in later layers.
    """
    wants_lse = any(options.get(name) for name in ("return_lse", "return_residual"))
    out, lse, *others = dot_product_attention(
        query, key, value, **options | ({} if wants_lse else {"return_lse": True})
    )
    mean = value.sum(-3, working_dtype(value.dtype), keepdims=True) / max(value.shape[-3], 1)
    # Unlike `jnp.repeat`, this has a rule for heads on Explicit axes.
    groups = (*mean.shape[:-1], query.shape[-2] // value.shape[-2], mean.shape[-1])
    mean = jax.lax.collapse(jnp.broadcast_to(mean[..., None, :], groups), -3, -1)
    out = jnp.where(lse[..., None] == -jnp.inf, mean.astype(out.dtype), out)
    return (out, *[lse] * wants_lse, *others) if wants_lse or others else out
