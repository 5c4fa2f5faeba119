"""Dense attention on inputs that one projection made."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fmha._frontend import arguments
from jax_fmha._frontend.attend import Form, check_agreement
from jax_fmha._frontend.dense import dense_attention
from jax_fmha._frontend.options import Given
from jax_fmha._problem import Inputs


def packed_qkv_attention(
    qkv: ArrayLike, *, layout: Literal["stacked", "grouped"] = "stacked", **options: Any
) -> Any:
    """`dot_product_attention` on queries, keys and values in one array, which is read in place.

    Args:
      qkv: `[*B, T, 3, N, D]` if `layout` is "stacked". If it is "grouped", `[*B, T, K, G + 2, D]`:
        for each KV head, its `G` queries, its key and its value.
      **options: Those of `dot_product_attention`, `bias` and `mask` included.

    Returns:
      `out [*B, T, N, D]`, or a tuple of that and any `lse [*B, T, N]` and `max_logit [*B, N]`.
    """
    if not (isinstance(layout, str) and layout in ("stacked", "grouped")):
        raise ValueError(f"layout must be 'stacked' or 'grouped', but is {layout!r}")
    axes = ("T", "3", "N", "D") if layout == "stacked" else ("T", "K", "G + 2", "D")
    qkv = arguments.floating_array("qkv", qkv, axes)
    if qkv.shape[-3] != 3 if layout == "stacked" else qkv.shape[-2] < 3:
        raise ValueError(
            f"qkv must have shape [..., {', '.join(axes)}] in the {layout!r} layout, "
            f"but has {qkv.shape}"
        )
    if layout == "stacked":
        query, key, value = jnp.unstack(qkv, axis=-3)
    else:
        query = jax.lax.collapse(qkv[..., :-2, :], qkv.ndim - 3, qkv.ndim - 1)
        key, value = qkv[..., -2, :], qkv[..., -1, :]
    return dense_attention(
        Inputs(query, key, value, packed=qkv), Form(packing=layout), Given.of_keywords(options)
    )


def packed_kv_attention(query: ArrayLike, key_value: ArrayLike, **options: Any) -> Any:
    """`dot_product_attention` on keys and values in one array, which is read in place.

    Args:
      query: `[*B, T, N, D]`.
      key_value: `[*B, S, 2, K, D]`.
      **options: Those of `dot_product_attention`, `bias` and `mask` included.

    Returns:
      `out [*B, T, N, D]`, or a tuple of that and any `lse [*B, T, N]` and `max_logit [*B, N]`.
    """
    query = arguments.floating_array("query", query, ("T", "N", "D"))
    key_value = arguments.floating_array("key_value", key_value, ("S", "2", "K", "D"))
    if key_value.shape[-3] != 2 or key_value.shape[:-4] != query.shape[:-3]:
        raise ValueError(
            f"key_value must have shape [*B, S, 2, K, D] with the batch axes of query "
            f"{query.shape}, but has {key_value.shape}"
        )
    key, value = jnp.unstack(key_value, axis=-3)
    check_agreement(query, key, value, ("key_value", "key_value"))
    return dense_attention(
        Inputs(query, key, value, packed=key_value),
        Form(packing="key_value"),
        Given.of_keywords(options),
    )
