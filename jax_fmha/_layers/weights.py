"""The whole matrix of attention weights, for layers that are asked for it."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jax_fmha._frontend.options import dense_bias
from jax_fmha._jax.operation import FallbackWarning, Implementation
from jax_fmha._varying import vary_together
from jax_fmha.attention import dot_product_attention


def fall_back(reason: str, implementation: Implementation) -> None:
    """Warns or raises, as `implementation` says. `reason` continues "the layer"."""
    message = f"the layer {reason}, which needs the whole matrix of attention weights"
    if implementation == "cuda":
        raise ValueError(f"implementation='cuda' is not possible: {message}")
    if implementation is None:
        warnings.warn(
            f"jax_fmha is using plain JAX, in memory quadratic in the tokens: {message}.",
            FallbackWarning,
            stacklevel=3,
        )


def attention_weights(query: jax.Array, key: jax.Array, options: dict[str, Any]) -> jax.Array:
    """`[*B, N, T, S]`, before dropout. They are the gradient of `lse` by the logits."""
    options = options | {"implementation": "xla"}
    (*batch, queries, heads, _), keys = query.shape, key.shape[-3]
    pairs = (*batch, heads, queries, keys)
    bias = dense_bias(options.pop("bias", None), pairs)
    attend = functools.partial(dot_product_attention, query, key, **options)
    if options.get("score_mod") is not None:  # A bias comes before it, and so is not the logit.
        identity = jnp.eye(keys, dtype=key.dtype)[:, None]
        return jnp.swapaxes(
            attend(jnp.broadcast_to(identity, (*key.shape[:-1], keys)), bias), -3, -2
        )

    def total(logits: jax.Array) -> jax.Array:
        _, lse = attend(key[..., :0], logits if bias is None else logits + bias, return_lse=True)
        return lse.sum()

    zeros = jnp.zeros(pairs, query.dtype)
    return jax.grad(total)(vary_together(zeros, query, key)[0])
