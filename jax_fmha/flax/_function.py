"""The attention function for Flax's own layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Window
from jax_fmha._frontend.functions import Function
from jax_fmha._frontend.options import Given, KeyRanges
from jax_fmha._jax.operation import Implementation
from jax_fmha._layers.operands import booleans, promoted
from jax_fmha._layers.weights import attention_weights, fall_back
from jax_fmha._problem import Rotary
from jax_fmha.attention import dot_product_attention
from jax_fmha.block_mask import BlockMask
from jax_fmha.flax._rotation import given_positions, rotated


def attention_fn(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    # linen passes only the keywords that are named here.
    broadcast_dropout: bool = True,
    dropout_rng: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    *,
    is_causal: bool | None = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., Any] | None = None,
    attn_weights_value_einsum: Callable[..., Any] | None = None,
    reproducible: bool = False,
    implementation: Implementation = None,
    score_mod: Function | None = None,
    mask_mod: Function | None = None,
    block_mask: BlockMask | None = None,
    scale: ArrayLike | None = None,
    query_seq_lengths: Integers | None = None,
    key_value_seq_lengths: Integers | None = None,
    local_window_size: Window = None,
    first_query_position: Integers | None = None,
    segment_ids: Integers | tuple[Integers, Integers] | None = None,
    key_ranges: KeyRanges | None = None,
    global_keys: Integers | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    rotary: Rotary | None = None,
    positions: Integers | None = None,
    input_positions: Integers | None = None,
    **refused: Any,
) -> jax.Array:
    """For `attention_fn=` of `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    Bind the options from `reproducible` on with `functools.partial`. They mean what they do in
    `dot_product_attention`. What the layer passes itself replaces what is bound: the mask, dropout,
    `dtype`, `precision`, and in nnx `is_causal`.

    A mask hides its zeros, in any dtype. Sums and the softmax are always in float32 or wider, so
    `force_fp32_for_softmax` has nothing to add. If the layer sows its weights or has its own
    einsums, this warns and computes the weights in plain JAX.

    Args:
      first_query_position: Flax's layers do not say where a decoded token lies. Without this, its
        `q_idx` is 0, and a window, ALiBi or `rotary` raises.
      rotary: Turns the queries and keys.
      positions: `int[*B, T]`, for the rotation of both. nnx passes them as `input_positions`.
    """
    _refuse(refused)
    query, key, value = promoted(query, key, value, dtype=dtype)
    options: dict[str, Any] = {
        "scale": scale,
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
        "local_window_size": local_window_size,
        "first_query_position": first_query_position,
        "segment_ids": segment_ids,
        "key_ranges": key_ranges,
        "global_keys": global_keys,
        "logits_soft_cap": logits_soft_cap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "out_dtype": out_dtype,
        "score_mod": score_mod,
        "mask_mod": mask_mod,
        "block_mask": block_mask,
    }
    options = {name: each for name, each in options.items() if each is not None}
    may_be_decoding = mask is not None and query.shape[-3] == 1 and key.shape[-3] != 1
    if may_be_decoding and first_query_position is None:
        _require_no_position(
            local_window_size=local_window_size, alibi_slopes=alibi_slopes, rotary=rotary
        )
        # Some releases of nnx pass `is_causal` on while decoding, when the mask already holds it.
        is_causal = False
    positions = given_positions(rotary, positions, input_positions)
    query, key = rotated(query, key, rotary, positions, options.get("first_query_position", 0))

    has_einsums = qk_attn_weights_einsum or attn_weights_value_einsum
    if has_einsums and options:
        raise ValueError(f"{min(options)} must be None in a layer that has its own einsums")
    if module is not None or has_einsums:
        fall_back("has its own einsums" if module is None else "sows its weights", implementation)
    is_nnx = module is not None and not isinstance(module, linen.Module)
    if (module is not None or has_einsums) and not options:
        if is_causal:
            earlier = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
            mask = earlier if mask is None else earlier & jnp.asarray(mask, bool)
        arguments: list[Any] = [query, key, value, bias, mask, broadcast_dropout, dropout_rng]
        arguments += [dropout_rate, deterministic, dtype, precision, module]
        if is_nnx:
            return _nnx().dot_product_attention(*arguments)
        return linen.dot_product_attention(  # type: ignore[misc]
            *arguments,
            force_fp32_for_softmax=force_fp32_for_softmax,
            qk_attn_weights_einsum=qk_attn_weights_einsum,
            attn_weights_value_einsum=attn_weights_value_einsum,
        )

    options |= {
        "bias": bias,
        "mask": booleans(mask),
        "is_causal": False if is_causal is None else is_causal,
        "reproducible": reproducible,
        "precision": precision,
        "implementation": implementation,
    }
    if module is not None:
        kind = _nnx().Intermediate if is_nnx else "intermediates"
        module.sow(kind, "attention_weights", attention_weights(query, key, options))
    return dot_product_attention(
        query,
        key,
        value,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        **options,
    )


def _nnx() -> Any:
    """Only an nnx layer gets here, so linen works where nnx cannot be imported."""
    from flax import nnx

    return nnx


def _refuse(keywords: dict[str, Any]) -> None:
    for name in keywords:
        if name not in Given._fields:
            raise TypeError(f"{name} is not an option of attention_fn")
        raise TypeError(
            f"{name} is not an option of attention_fn, since Flax's layer takes the result to be "
            "the plain output; call dot_product_attention in a function of your own"
        )


def _require_no_position(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"{name} needs first_query_position for a single query with a mask, since Flax's "
                "layers do not say where a decoded token lies; bind it too, or use "
                "jax_fmha.flax.MultiHeadAttention"
            )
