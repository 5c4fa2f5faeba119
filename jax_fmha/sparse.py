"""Top-k attention: each query attends to the keys that it lists."""

from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Form
from jax_fmha._frontend.dense import checked_inputs, dense_attention
from jax_fmha._frontend.key_lists import KeyLists, checked_value_dim
from jax_fmha._frontend.options import Given
from jax_fmha._jax.operation import Implementation


def sparse_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    key_indices: Integers,
    *,
    block_size: int = 1,
    value_dim: int | None = None,
    is_causal: bool = False,
    first_query_position: Integers = 0,
    key_value_seq_lengths: Integers | None = None,
    scale: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Attention of each query to the keys that it lists, at a cost that follows the lists.

    Causality and lengths still hide listed keys. Keys that no query sees may hold NaN, and get zero
    gradients. The other options are as in `dot_product_attention`.

    Args:
      query: `[*B, T, N, D]`.
      key: `[*B, S, K, D]`.
      value: `[*B, S, K, Dv]`, or None for latents, whose first `value_dim` entries are their value.
      key_indices: `int[*B, T, K, M]`, or `[*B, T, 1, M]` if all heads share the lists. Entries may
        come in any order. One that is negative or past the length lists nothing, and one that is
        given twice counts twice.
      block_size: An entry `m` stands for the keys from `m * block_size` up to the next block's.

    Returns:
      `out [*B, T, N, Dv]`, or `(out, lse)`.
    """
    given = Given.among(locals())
    if (value is None) == (value_dim is None):
        raise ValueError(
            "value_dim must be given if value is None, and only then, but is "
            f"{arguments.describe(value_dim)}"
        )
    if key_indices is None:
        raise TypeError("key_indices must hold integers, but is None")
    query = arguments.floating_array("query", query, ("T", "N", "D"))
    key = arguments.floating_array("key", key, ("S", "K", "D"))
    if value is None:
        # Nothing reads this value, so the key's gradient holds both parts.
        value, value_dim = jax.lax.stop_gradient(key), checked_value_dim(value_dim, key.shape[-1])
    inputs = checked_inputs(query, key, arguments.floating_array("value", value, ("S", "K", "Dv")))
    keys, heads, _ = key.shape[-3:]
    lists = KeyLists(key_indices, block_size).checked(query.shape[:-2], heads, keys)
    form = Form(
        packing=None if value_dim is None else "latent",
        latent_value_size=value_dim,
        block_size=lists.block_size,
    )
    return dense_attention(inputs._replace(key_indices=lists.indices), form, given)
