"""Ring attention, from inside `shard_map`, and the zigzag order of tokens."""

from collections.abc import Hashable
from typing import Any, Literal

import jax
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Form, Window
from jax_fmha._frontend.dense import checked_inputs, dense_attention
from jax_fmha._frontend.functions import Function
from jax_fmha._frontend.options import Given, KeyRanges
from jax_fmha._frontend.token_shards import checked_shards
from jax_fmha._jax import sharding
from jax_fmha._jax.operation import Implementation
from jax_fmha._parallel.ring import Ring
from jax_fmha._parallel.shards import Shards
from jax_fmha._quantized import Quantized


def ring_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    *,
    axis_name: Hashable,
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: Window = None,
    segment_ids: Integers | tuple[Integers, Integers] | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    precision: PrecisionLike = None,
    return_max_logit: bool = False,
    implementation: Implementation = None,
    score_mod: Function | None = None,
    mask_mod: Function | None = None,
    query_seq_lengths: Integers | None = None,
    key_value_seq_lengths: Integers | None = None,
    key_ranges: KeyRanges | None = None,
    global_keys: Integers | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
) -> Any:
    """`dot_product_attention` on the whole sequence, from inside `shard_map`.

    Keys and values travel round the devices, in both passes, so each holds only a few shards.
    The other options are as in `dot_product_attention`, and positions count through the whole.

    Args:
      query, key, value, segment_ids, key_ranges: This device's shards of the tokens.
      axis_name: The axis of `shard_map` or `vmap` that cuts them.
      layout: With "contiguous", shard `r` of `n` holds the `r`-th run of tokens. With "zigzag" it
        holds chunks `r` and `2n - 1 - r` of `2n`, which balances causal work; see `to_zigzag`.
      score_mod, mask_mod: `q_idx` and `kv_idx` count through the whole sequence, in either layout.
        So the arrays that they index by token must be whole on each device, and in token order.
      query_seq_lengths, key_value_seq_lengths, global_keys: Those of the whole sequence.
      dropout_rng: The same key on all devices drops the pairs that it does on one device.

    Returns:
      This device's shard of `out` and of any `lse`, and then any `max_logit` of the whole sequence.
    """
    given = Given.among(locals())
    inputs = checked_inputs(query, key, value)
    axis_name = _checked_axis_name(axis_name)
    size = arguments.axis_size(axis_name)
    shards = checked_shards(inputs, axis_name, size, layout, held=1)
    scales = inputs.query_scales, inputs.key_scales, inputs.value_scales
    for name, each in zip(("query", "key", "value"), scales, strict=True):
        if each is not None and each.values.ndim > 1 and each.values.shape[-2] > 1:
            raise ValueError(
                f"{name}.block_size must be None in a ring, but is {each.block_tokens}"
            )
    return dense_attention(inputs, Form(operation=Ring(shards)), given, shards)


def _checked_axis_name(axis_name: Any) -> Hashable:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not names or len({name for name in names if isinstance(name, Hashable)}) < len(names):
        raise ValueError(
            "axis_name must name an axis, or be a tuple of different ones, "
            f"but is {arguments.describe(axis_name)}"
        )
    return names if len(names) > 1 else names[0]


def to_zigzag(x: ArrayLike, num_shards: int, axis: int = 1) -> jax.Array:
    """Reorders tokens so that cutting `axis` into `num_shards` runs gives the "zigzag" layout."""
    return _reordered(x, _zigzag_order(num_shards), axis)


def from_zigzag(x: ArrayLike, num_shards: int, axis: int = 1) -> jax.Array:
    """Undoes `to_zigzag`."""
    return _reordered(x, np.argsort(_zigzag_order(num_shards)), axis)


def _zigzag_order(shards: int) -> np.ndarray[Any, Any]:
    if not arguments.is_integer(shards) or shards < 1:
        given = arguments.describe(shards)
        raise ValueError(f"num_shards must be a positive int, and static under jit, but is {given}")
    return Shards(None, shards, True).chunk_of(np.arange(shards)[:, None], np.arange(2)).ravel()


def _reordered(x: ArrayLike, order: np.ndarray[Any, Any], axis: int) -> jax.Array:
    array = arguments.as_array("x", x)
    if not arguments.is_integer(axis) or not -array.ndim <= axis < array.ndim:
        raise ValueError(f"axis must be one of x {array.shape}, but is {arguments.describe(axis)}")
    axis, spec = axis % array.ndim, sharding.spec_of(array)
    if array.shape[axis] % len(order):
        raise ValueError(
            f"x must have a multiple of 2 * num_shards = {len(order)} tokens along axis {axis}, "
            f"but has shape {array.shape}"
        )
    whole = sharding.whole_along(array, axis)
    chunks = whole.reshape(
        *array.shape[:axis], len(order), array.shape[axis] // len(order), *array.shape[axis + 1 :]
    )
    return sharding.with_spec(chunks[(slice(None),) * axis + (order,)].reshape(array.shape), spec)
