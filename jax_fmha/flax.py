"""Attention for Flax. This module needs the `flax` extra."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import jax_fmha
from jax_fmha._frontend import arguments as argument_checks
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Window
from jax_fmha._frontend.functions import Function
from jax_fmha._jax import sharding
from jax_fmha._jax.operation import FallbackWarning, Implementation
from jax_fmha._varying import vary_together
from jax_fmha.block_mask import BlockMask

try:
    from flax import linen, nnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jax_fmha.flax needs Flax: install 'jax_fmha[flax]'") from error

__all__ = ["MultiHeadAttention", "attention_fn"]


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
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., Any] | None = None,
    attn_weights_value_einsum: Callable[..., Any] | None = None,
    reproducible: bool = False,
    implementation: Implementation = None,
    score_mod: Function | None = None,
    mask_mod: Function | None = None,
    block_mask: BlockMask | None = None,
) -> jax.Array:
    """For `attention_fn=` of `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    A mask hides its zeros, in any dtype. Sums and the softmax are always in float32 or wider, so
    `force_fp32_for_softmax` has nothing to add. If the layer sows its weights or has its own
    einsums, this warns and runs Flax's function.

    Bind `score_mod`, `mask_mod` or `block_mask` with `functools.partial`. Flax's layers do not say
    where a decoded token lies, so its `q_idx` is 0; `MultiHeadAttention` gives its position.
    """
    query, key, value = _promoted(query, key, value, dtype=dtype)
    # Some releases of nnx pass `is_causal` on while decoding, when the mask already holds it.
    is_causal = is_causal and not (mask is not None and query.shape[-3] == 1)
    programmed: dict[str, Any] = {
        "score_mod": score_mod,
        "mask_mod": mask_mod,
        "block_mask": block_mask,
    }
    given = [name for name, each in programmed.items() if each is not None]
    if given and (qk_attn_weights_einsum or attn_weights_value_einsum):
        raise ValueError(f"{given[0]} must be None in a layer that has its own einsums")
    if given and module is not None:
        _fall_back("sows its weights", implementation)
        options = {"mask": _booleans(mask), "is_causal": is_causal, **programmed}
        kind = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
        module.sow(kind, "attention_weights", _weights(query, key, options, bias))
    elif module is not None or qk_attn_weights_einsum or attn_weights_value_einsum:
        _fall_back("sows its weights" if module else "has its own einsums", implementation)
        if is_causal:
            earlier = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
            mask = earlier if mask is None else earlier & jnp.asarray(mask, bool)
        arguments: list[Any] = [query, key, value, bias, mask, broadcast_dropout, dropout_rng]
        arguments += [dropout_rate, deterministic, dtype, precision, module]
        if isinstance(module, nnx.Module):
            return nnx.dot_product_attention(*arguments)
        return linen.dot_product_attention(  # type: ignore[misc]
            *arguments,
            force_fp32_for_softmax=force_fp32_for_softmax,
            qk_attn_weights_einsum=qk_attn_weights_einsum,
            attn_weights_value_einsum=attn_weights_value_einsum,
        )
    return jax_fmha.dot_product_attention(
        query,
        key,
        value,
        bias,
        _booleans(mask),
        is_causal=is_causal,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        reproducible=reproducible,
        precision=precision,
        implementation=implementation,
        **programmed,
    )


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention`, with its arguments, parameters and KV cache, and more options.

    Args:
      local_window_size, logits_soft_cap, reproducible, implementation: As in
        `dot_product_attention`.
      alibi_slopes: `float[num_heads]`, or True for the usual ones. They are not learned.
      sinks: `float[num_heads]` to start the parameter `sinks` from, or True for zeros.
    """

    def __init__(
        self,
        *arguments: Any,
        local_window_size: Window = None,
        logits_soft_cap: float | None = None,
        alibi_slopes: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        reproducible: bool = False,
        implementation: Implementation = None,
        **keywords: Any,
    ) -> None:
        if keywords.setdefault("attention_fn", attention_fn) is not attention_fn:
            raise ValueError(
                "attention_fn must be left out, as this layer calls jax_fmha itself; "
                "nnx.MultiHeadAttention takes any"
            )
        super().__init__(*arguments, **keywords)

        def per_head(name: str, value: Any, default: Callable[[int], Any]) -> jax.Array | None:
            value = default(self.num_heads) if value is True else None if value is False else value
            return option_checks.per_head(name, value, self.num_heads)

        self.local_window_size = argument_checks.window(local_window_size, False)
        self.logits_soft_cap = option_checks.soft_cap(logits_soft_cap)
        self.reproducible = argument_checks.flag("reproducible", reproducible)
        self.implementation = argument_checks.implementation(implementation)
        # As numbers they stay out of the state, which is then that of Flax's layer.
        with jax.ensure_compile_time_eval():
            slopes = per_head("alibi_slopes", alibi_slopes, jax_fmha.alibi_slopes)
        self.alibi_slopes = None if slopes is None else tuple(np.asarray(slopes).tolist())
        start = per_head("sinks", sinks, jnp.zeros)
        self.sinks = None if start is None else nnx.Param(start.astype(self.param_dtype))

    def __call__(  # type: ignore[override]
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        mask: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool = False,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: None = None,
        query_seq_lengths: Integers | None = None,
        key_value_seq_lengths: Integers | None = None,
        segment_ids: Integers | tuple[Integers, Integers] | None = None,
        score_mod: Function | None = None,
        mask_mod: Function | None = None,
        block_mask: BlockMask | None = None,
    ) -> jax.Array:
        """As in Flax, with the options from the lengths on as in `dot_product_attention`.

        Decoding is always causal, and takes any number of tokens at a time. `q_idx` and `kv_idx`
        then count through the cache, and a `block_mask` is for the new tokens and the whole cache.
        """
        if input_positions is not None:
            raise ValueError("input_positions must be None, as only an attention_fn could use them")
        query, key, value = self._project(inputs_q, inputs_k, inputs_v, qkv_sharding)
        options: dict[str, Any] = {
            "mask": _booleans(mask),
            "is_causal": is_causal,
            "query_seq_lengths": query_seq_lengths,
            "key_value_seq_lengths": key_value_seq_lengths,
            "segment_ids": segment_ids,
            "local_window_size": self.local_window_size,
            "logits_soft_cap": self.logits_soft_cap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": None if self.sinks is None else self.sinks[...],
            "score_mod": score_mod,
            "mask_mod": mask_mod,
            "block_mask": block_mask,
        }
        fits = None
        if self._setting("decode", decode):
            if query_seq_lengths is not None:
                raise ValueError(
                    "query_seq_lengths must be None while decoding: padding would be cached"
                )
            key, value, position, fits = self._extend_cache(key, value)
            options |= {"is_causal": True, "first_query_position": position}
        if sow_weights:
            _fall_back("sows its weights", self.implementation)
            self.sow(nnx.Intermediate, "attention_weights", _weights(query, key, options))

        out = jax_fmha.dot_product_attention(
            query,
            key,
            value,
            reproducible=self.reproducible,
            precision=self.precision,
            implementation=self.implementation,
            **self._dropout(deterministic, rngs),
            **options,
        )
        out = out if fits is None else jnp.where(fits, out, jnp.nan)
        return self.out(out, **_sharded_as(out_sharding))

    def init_cache(self, input_shape: Any, dtype: DTypeLike | None = None) -> None:
        """As in Flax, except that the KV cache has the layer's dtype by default."""
        super().init_cache(input_shape, dtype or self.dtype or jnp.float32)

    def _setting(self, name: str, given: bool | None) -> bool:
        value = getattr(self, name) if given is None else given
        if value is None:
            raise ValueError(f"{name} must be given to the layer or to the call, but is None")
        return value

    def _project(self, inputs_q: Any, inputs_k: Any, inputs_v: Any, spec: Any) -> list[Any]:
        if inputs_k is None and inputs_v is not None:
            raise ValueError("inputs_k must be given if inputs_v is, but is None")
        if inputs_q.shape[-1] != self.in_features:
            raise ValueError(
                f"inputs_q must have {self.in_features} features, but has shape {inputs_q.shape}"
            )
        inputs_k = inputs_q if inputs_k is None else inputs_k
        query = self.query(inputs_q, **_sharded_as(spec))
        key = self.key(inputs_k, **_sharded_as(spec))
        value = self.value(inputs_k if inputs_v is None else inputs_v, **_sharded_as(spec))
        if self.query_ln is not None and self.key_ln is not None:
            query, key = self.query_ln(query), self.key_ln(key)
        return _promoted(query, key, value, dtype=self.dtype)

    def _dropout(self, deterministic: bool | None, rngs: Any) -> dict[str, Any]:
        if self.dropout_rate == 0 or self._setting("deterministic", deterministic):
            return {}
        stream = rngs.dropout if isinstance(rngs, nnx.Rngs) else self.rngs if rngs is None else rngs
        if stream is None:
            raise ValueError("rngs must be given for dropout, as the layer has keep_rngs=False")
        return {
            "dropout_rate": self.dropout_rate,
            "dropout_rng": stream(),
            "broadcast_dropout": self.broadcast_dropout,
        }

    def _extend_cache(self, key: jax.Array, value: jax.Array) -> tuple[jax.Array, ...]:
        """Gives all keys and values, the new tokens' position, and whether there was room."""
        if self.cached_key is None or self.cached_value is None or self.cache_index is None:
            raise ValueError("decode is True, but there is no cache; call init_cache first")
        cache, position = self.cached_key[...], self.cache_index[...]
        axis, tokens, capacity = key.ndim - 3, key.shape[-3], cache.shape[-3]
        if key.shape[:-3] != cache.shape[:-3] or key.dtype != cache.dtype:
            raise ValueError(
                f"inputs_k gives keys {jax.typeof(key).str_short()}, which must have the batch and "
                f"dtype of the cache {jax.typeof(cache).str_short()}; see init_cache"
            )
        fits = position + tokens <= capacity
        if tokens > capacity or not (isinstance(fits, jax.core.Tracer) or fits):
            raise ValueError(f"inputs_k has {tokens} tokens, more than the cache has room for")

        # JAX would move a write past the end back over the last tokens.
        for variable, new in ((self.cached_key, key), (self.cached_value, value)):
            whole = sharding.with_spec(
                variable[...], sharding.spec_of(new), jax.typeof(new).sharding.mesh
            )
            old = jax.lax.dynamic_slice_in_dim(whole, position, tokens, axis)
            new = jnp.where(fits, new, old)
            variable.set_value(jax.lax.dynamic_update_slice_in_dim(whole, new, position, axis))
        self.cache_index[...] = jnp.where(fits, position + tokens, position)
        return self.cached_key[...], self.cached_value[...], position, fits


def _promoted(*arrays: Any, dtype: DTypeLike | None) -> list[jax.Array]:
    common = jnp.result_type(*arrays, float) if dtype is None else dtype
    return [jnp.asarray(array, common) for array in arrays]


def _booleans(mask: ArrayLike | None) -> jax.Array | None:
    return None if mask is None else argument_checks.as_array("mask", mask).astype(bool)


def _sharded_as(spec: Any) -> dict[str, Any]:
    """Older releases of Flax lack the keyword."""
    return {} if spec is None else {"out_sharding": spec}


def _fall_back(reason: str, implementation: Implementation) -> None:
    message = f"the layer {reason}, which needs the whole matrix of attention weights"
    if implementation == "cuda":
        raise ValueError(f"implementation='cuda' is not possible: {message}")
    if implementation is None:
        warnings.warn(
            f"jax_fmha is using plain JAX, in memory quadratic in the tokens: {message}.",
            FallbackWarning,
            stacklevel=3,
        )


def _weights(
    query: jax.Array, key: jax.Array, options: dict[str, Any], bias: ArrayLike | None = None
) -> jax.Array:
    """`[*B, N, T, S]`. They are the gradient of `lse` with respect to the logits."""
    attend = functools.partial(
        jax_fmha.dot_product_attention, query, key, implementation="xla", **options
    )
    (*batch, queries, heads, _), keys = query.shape, key.shape[-3]
    if options["score_mod"] is not None:  # A bias comes before it, and so is not the logit.
        identity = jnp.eye(keys, dtype=key.dtype)[:, None]
        return jnp.swapaxes(
            attend(jnp.broadcast_to(identity, (*key.shape[:-1], keys)), bias), -3, -2
        )

    def total(logits: jax.Array) -> jax.Array:
        return attend(key[..., :0], logits + (0 if bias is None else bias), return_lse=True)[
            1
        ].sum()

    zeros = jnp.zeros((*batch, heads, queries, keys), query.dtype)
    return jax.grad(total)(vary_together(zeros, query, key)[0])
