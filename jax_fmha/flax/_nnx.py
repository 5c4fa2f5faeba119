"""The nnx layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._frontend import arguments as argument_checks
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Window
from jax_fmha._frontend.functions import Function, checked_mask_mod, checked_score_mod
from jax_fmha._frontend.options import KeyRanges
from jax_fmha._frontend.rotation import checked_rotary
from jax_fmha._jax import sharding
from jax_fmha._jax.operation import Implementation
from jax_fmha._layers.operands import booleans, promoted
from jax_fmha._layers.settings import checked_settings
from jax_fmha._layers.weights import attention_weights, fall_back
from jax_fmha._problem import Rotary
from jax_fmha.attention import dot_product_attention
from jax_fmha.block_mask import BlockMask
from jax_fmha.flax._function import attention_fn
from jax_fmha.flax._rotation import StaticRotary, given_positions, rotated


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention`, with its arguments, parameters and KV cache, and more options.

    Args:
      local_window_size, logits_soft_cap, reproducible, implementation, score_mod, mask_mod: As in
        `dot_product_attention`.
      alibi_slopes: `float[num_heads]`, or True for the usual ones. They are not learned.
      sinks: `float[num_heads]` to start the parameter `sinks` from, or True for zeros.
      scale: A number. The default is `head_dim ** -0.5`.
      rotary: Turns the queries and keys, after any `normalize_qk`. Its tables stay out of the
        layer's state, unless they are traced: then they are a variable, but not a parameter.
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
        scale: float | None = None,
        rotary: Rotary | None = None,
        score_mod: Function | None = None,
        mask_mod: Function | None = None,
        **keywords: Any,
    ) -> None:
        _require_own(keywords.setdefault("attention_fn", attention_fn))
        super().__init__(*arguments, **keywords)
        settings = checked_settings(
            self.num_heads,
            scale=scale,
            logits_soft_cap=logits_soft_cap,
            alibi_slopes=alibi_slopes,
            reproducible=reproducible,
            implementation=implementation,
        )
        self.scale = settings["scale"]
        self.logits_soft_cap = settings["logits_soft_cap"]
        self.alibi_slopes = settings["alibi_slopes"]
        self.reproducible = settings["reproducible"]
        self.implementation = settings["implementation"]
        self.local_window_size = argument_checks.window(local_window_size, False)

        if isinstance(sinks, bool):
            sinks = jnp.zeros(self.num_heads) if sinks else None
        start = option_checks.per_head("sinks", sinks, self.num_heads)
        self.sinks = None if start is None else nnx.Param(start.astype(self.param_dtype))

        self.rotary = None if rotary is None else _stored_rotary(rotary, self.head_dim)
        if score_mod is not None:
            checked_score_mod(score_mod, jnp.float32)
        if mask_mod is not None:
            checked_mask_mod(mask_mod)
        self.score_mod, self.mask_mod = _stored_function(score_mod), _stored_function(mask_mod)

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
        is_causal: bool | None = False,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: Integers | None = None,
        query_seq_lengths: Integers | None = None,
        key_value_seq_lengths: Integers | None = None,
        segment_ids: Integers | tuple[Integers, Integers] | None = None,
        score_mod: Function | None = None,
        mask_mod: Function | None = None,
        block_mask: BlockMask | None = None,
        bias: ArrayLike | None = None,
        key_ranges: KeyRanges | None = None,
        global_keys: Integers | None = None,
        first_query_position: Integers | None = None,
        rotary: Rotary | None = None,
        positions: Integers | None = None,
        return_lse: bool = False,
        return_max_logit: bool = False,
    ) -> Any:
        """As in Flax, with the options from the lengths on as in `dot_product_attention`.

        `score_mod`, `mask_mod` and `rotary` replace the layer's own. `positions` (`int[*B, T]`, or
        by Flax's name `input_positions`) are those of the tokens given, for the rotation alone.

        Decoding is always causal, and takes any number of tokens at a time. Positions then count
        through the cache, and masks are for the new tokens and the whole cache.

        Returns:
          The output, or a tuple of that and any `lse [*B, T, N]` and `max_logit [*B, N]`.
        """
        _require_own(self.attention_fn)
        rotary = self._own_rotary() if rotary is None else rotary
        positions = given_positions(rotary, positions, input_positions)
        query, key, value = self._project(inputs_q, inputs_k, inputs_v, qkv_sharding)
        fits: Any = None
        if self._setting("decode", decode):
            if query_seq_lengths is not None:
                raise ValueError(
                    "query_seq_lengths must be None while decoding: padding would be cached"
                )
            if first_query_position is not None:
                raise ValueError(
                    "first_query_position must be None while decoding: the cache's index gives it"
                )
            tokens, (position, fits) = key.shape[-3], self._room_for(key)
            known = position if isinstance(position, jax.core.Tracer) else int(position)
            query, key = rotated(query, key, rotary, positions, known, known)
            key, value = self._extended_cache(key, value, position, fits)
            is_causal = True
        else:
            position = 0 if first_query_position is None else first_query_position
            query, key = rotated(query, key, rotary, positions, position)

        options: dict[str, Any] = {
            "bias": bias,
            "mask": booleans(mask),
            "scale": self.scale,
            "is_causal": False if is_causal is None else is_causal,
            "query_seq_lengths": query_seq_lengths,
            "key_value_seq_lengths": key_value_seq_lengths,
            "local_window_size": self.local_window_size,
            "first_query_position": position,
            "segment_ids": segment_ids,
            "key_ranges": key_ranges,
            "global_keys": global_keys,
            "logits_soft_cap": self.logits_soft_cap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": None if self.sinks is None else self.sinks[...],
            "score_mod": self.score_mod if score_mod is None else score_mod,
            "mask_mod": self.mask_mod if mask_mod is None else mask_mod,
            "block_mask": block_mask,
            "reproducible": self.reproducible,
            "precision": self.precision,
            "implementation": self.implementation,
        }
        if sow_weights:
            fall_back("sows its weights", self.implementation)
            self.sow(nnx.Intermediate, "attention_weights", attention_weights(query, key, options))

        results = dot_product_attention(
            query,
            key,
            value,
            return_lse=return_lse,
            return_max_logit=return_max_logit,
            **self._dropout(deterministic, rngs),
            **options,
        )
        out, *others = (
            each if fits is None else jnp.where(fits, each, jnp.nan)
            for each in jax.tree.leaves(results)
        )
        out = self.out(out, **_sharded_as(out_sharding))
        if fits is not None:  # Only now, so that a call that raises caches nothing.
            keys, values, index = self._cache()
            keys.set_value(key)
            values.set_value(value)
            index[...] = jnp.where(fits, position + tokens, position)
        return (out, *others) if others else out

    def init_cache(self, input_shape: Any, dtype: DTypeLike | None = None) -> None:
        """As in Flax, except that the KV cache has the layer's dtype by default."""
        super().init_cache(input_shape, dtype or self.dtype or jnp.float32)

    def _setting(self, name: str, given: bool | None) -> bool:
        value = getattr(self, name) if given is None else given
        if value is None:
            raise ValueError(f"{name} must be given to the layer or to the call, but is None")
        return value

    def _own_rotary(self) -> Rotary | None:
        if isinstance(self.rotary, nnx.Variable):
            return self.rotary.get_value()
        return None if self.rotary is None else self.rotary.rotary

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
        return promoted(query, key, value, dtype=self.dtype)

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

    def _cache(self) -> tuple[Any, Any, Any]:
        if self.cached_key is None or self.cached_value is None or self.cache_index is None:
            raise ValueError("decode is True, but there is no cache; call init_cache first")
        return self.cached_key, self.cached_value, self.cache_index

    def _room_for(self, key: jax.Array) -> tuple[Any, jax.Array]:
        """Gives the new tokens' position, and whether they fit."""
        cache, _, position = (each[...] for each in self._cache())
        tokens, capacity = key.shape[-3], cache.shape[-3]
        if key.shape[:-3] != cache.shape[:-3] or key.dtype != cache.dtype:
            raise ValueError(
                f"inputs_k gives keys {jax.typeof(key).str_short()}, which must have the batch and "
                f"dtype of the cache {jax.typeof(cache).str_short()}; see init_cache"
            )
        fits = position + tokens <= capacity
        if tokens > capacity or not (isinstance(fits, jax.core.Tracer) or fits):
            raise ValueError(f"inputs_k has {tokens} tokens, more than the cache has room for")
        return position, fits

    def _extended_cache(
        self, key: jax.Array, value: jax.Array, position: jax.Array, fits: jax.Array
    ) -> list[jax.Array]:
        """Gives all keys and values."""
        keys, values, _ = self._cache()
        axis, tokens, extended = key.ndim - 3, key.shape[-3], []
        # JAX would move a write past the end back over the last tokens.
        for variable, new in ((keys, key), (values, value)):
            whole = sharding.with_spec(
                variable[...], sharding.spec_of(new), jax.typeof(new).sharding.mesh
            )
            old = jax.lax.dynamic_slice_in_dim(whole, position, tokens, axis)
            new = jnp.where(fits, new, old)
            extended.append(jax.lax.dynamic_update_slice_in_dim(whole, new, position, axis))
        return extended


def _require_own(function: Any) -> None:
    if function is not attention_fn:
        raise ValueError(
            "attention_fn must keep its default, as this layer calls jax_fmha itself; "
            "nnx.MultiHeadAttention takes any"
        )


def _stored_rotary(rotary: Rotary, head_size: int) -> StaticRotary | nnx.Variable[Rotary]:
    """Tables in the state would be saved, cast and donated with it. But a tracer must be there."""
    checked = checked_rotary(rotary, head_size)
    if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(rotary)):
        return nnx.Variable(checked)
    return StaticRotary(rotary)


def _stored_function(function: Function | None) -> Any:
    """nnx must be told of a function that is a pytree, such as a `jax.tree_util.Partial`."""
    is_plain = function is None or jax.tree_util.all_leaves([function])
    return function if is_plain else nnx.data(function)


def _sharded_as(spec: Any) -> dict[str, Any]:
    """Older releases of Flax lack the keyword."""
    return {} if spec is None else {"out_sharding": spec}
