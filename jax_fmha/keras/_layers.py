"""Keras's layers, with the two methods replaced that make the mask and attend.

Keras still builds the weights, projects, gates and hands on its masks.
"""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import keras

from jax_fmha._frontend.functions import Function
from jax_fmha._frontend.options import with_shape
from jax_fmha._jax.operation import Implementation
from jax_fmha._layers.empty_rows import attend_or_average
from jax_fmha._layers.operands import booleans, promoted
from jax_fmha._layers.settings import checked_settings
from jax_fmha._layers.weights import attention_weights, fall_back
from jax_fmha.attention import dot_product_attention
from jax_fmha.block_mask import BlockMask
from jax_fmha.keras._axes import Axes

# One that a later Keras adds might act in the replaced methods, and so be ignored silently.
_KNOWN_ARGUMENTS = {
    *("num_heads", "key_dim", "value_dim", "output_shape", "attention_axes"),
    *("head_dim", "num_query_heads", "num_key_value_heads"),
    *("dropout", "seed", "use_bias", "use_gate", "sliding_window", "flash_attention"),
    *("kernel_initializer", "kernel_regularizer", "kernel_constraint", "activity_regularizer"),
    *("bias_initializer", "bias_regularizer", "bias_constraint", "kwargs"),
}
_CALL_OPTIONS = ("segment_ids", "score_mod", "mask_mod", "block_mask")
_MASK_METHODS = ("_compute_causal_mask", "_compute_sliding_window_mask")


@dataclasses.dataclass
class _Request:
    """Takes the place of `attention_mask`, which Keras's `call` hands to both replaced methods."""

    mask: Any
    options: dict[str, Any]
    returns_scores: bool
    training: Any  # It may be traced, as long as there is no dropout.
    # Keras's padding masks, `bool[*B, T]` and `bool[*B, S]`.
    live_queries: jax.Array | None = None
    live_keys: jax.Array | None = None


class _Fused(keras.layers.Layer):  # type: ignore[misc]
    """Comes before one of Keras's layers among a class's bases."""

    def __init__(
        self,
        *arguments: Any,
        scale: float | None = None,
        logits_soft_cap: float | None = None,
        alibi_slopes: Any = None,
        reproducible: bool = False,
        implementation: Implementation = None,
        **keywords: Any,
    ) -> None:
        if (backend := keras.backend.backend()) != "jax":
            raise RuntimeError(
                f"jax_fmha.keras needs Keras's JAX back end, but it is {backend!r}; set "
                "KERAS_BACKEND=jax before importing Keras"
            )
        super().__init__(*arguments, **keywords)
        signature = inspect.signature(super().__init__)
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            if name not in _KNOWN_ARGUMENTS and value != signature.parameters[name].default:
                raise NotImplementedError(
                    f"{name} must keep its default, as jax_fmha does not know this argument of "
                    f"Keras {keras.__version__}"
                )
        self._settings = checked_settings(
            self._num_query_heads(),
            scale=scale,
            logits_soft_cap=logits_soft_cap,
            alibi_slopes=alibi_slopes,
            reproducible=reproducible,
            implementation=implementation,
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._settings}

    def call(
        self,
        query: Any,
        value: Any,
        key: Any = None,
        query_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        attention_mask: Any = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        segment_ids: Any = None,
        score_mod: Function | None = None,
        mask_mod: Function | None = None,
        block_mask: BlockMask | None = None,
    ) -> Any:
        """As in Keras, with the options from `segment_ids` on as in `dot_product_attention`."""
        options = dict(
            zip(_CALL_OPTIONS, (segment_ids, score_mod, mask_mod, block_mask), strict=True)
        )
        return super().call(
            query,
            value,
            key=key,
            query_mask=query_mask,
            value_mask=value_mask,
            key_mask=key_mask,
            attention_mask=_Request(attention_mask, options, return_attention_scores, training),
            return_attention_scores=return_attention_scores,
            training=training,
            use_causal_mask=use_causal_mask,
        )

    def compute_output_spec(self, *arguments: Any, **keywords: Any) -> Any:
        own = {name: each for name, each in keywords.items() if name not in _CALL_OPTIONS}
        return super().compute_output_spec(*arguments, **own)

    def _overrides(self, method: str) -> bool:
        owners = (each for each in type(self).__mro__ if method in vars(each))
        return any(not each.__module__.startswith("keras.") for each in owners)

    def _compute_attention_mask(
        self,
        query: Any,
        value: Any,
        query_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        attention_mask: Any = None,
        use_causal_mask: bool = False,
    ) -> Any:
        """Says the masks with options, or leaves it to Keras where they do not follow the tokens.

        Keras lays padding masks along the last axis before the features, and sizes the causal mask
        and the window by axis 1, whatever `attention_axes` is.
        """
        request, attended, window = attention_mask, self._attended_axes(), self._window()
        query_mask = booleans(query_mask, "query_mask")
        value_mask, key_mask = booleans(value_mask, "value_mask"), booleans(key_mask, "key_mask")
        keras_mask = functools.partial(
            super()._compute_attention_mask, query, value, query_mask, value_mask, key_mask
        )
        if not isinstance(request, _Request):  # A subclass's own `call` asks.
            return keras_mask(request, use_causal_mask)
        is_ordered = use_causal_mask or window is not None
        if is_ordered and len(attended) != 1:
            raise ValueError(
                "use_causal_mask and sliding_window need one attended axis, but attention_axes "
                f"is {attended}"
            )
        padding = [each for each in (query_mask, value_mask, key_mask) if each is not None]
        is_misaligned = any(
            attended != (query.ndim - 2,) or each.ndim != query.ndim - 1 for each in padding
        ) or (is_ordered and any(x.shape[1] != x.shape[attended[0]] for x in (query, value)))
        if is_misaligned or (is_ordered and any(map(self._overrides, _MASK_METHODS))):
            request.mask = keras_mask(request.mask, use_causal_mask)
            return request

        request.options["is_causal"] = bool(use_causal_mask)
        request.options["local_window_size"] = None if window is None else window - 1
        request.live_queries = _live("query_mask", query_mask, query)
        for name, mask in (("value_mask", value_mask), ("key_mask", key_mask)):
            request.live_keys = _both(request.live_keys, _live(name, mask, value))
        return request

    def _compute_attention(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        attention_mask: Any = None,
        training: bool | None = None,
        return_attention_scores: bool = False,
        use_causal_mask: bool = False,
    ) -> tuple[jax.Array, jax.Array | None]:
        if self._overrides("_masked_softmax"):
            raise NotImplementedError(
                f"{type(self).__name__} must not override _masked_softmax, which jax_fmha never "
                "calls; pass score_mod instead"
            )
        request = attention_mask
        if not isinstance(request, _Request):  # A subclass's own `call` asks.
            options: dict[str, Any] = {"is_causal": bool(use_causal_mask)}
            request = _Request(request, options, return_attention_scores, training)
        # Keras has a fused path, which averages in empty rows, and another that gives zeros.
        dropout, masks = self._dropout_layer, (request.live_queries, request.live_keys)
        is_fused = query.ndim == 4 and dropout.rate == 0 and not request.returns_scores
        is_masked = any(each is not None for each in (*masks, request.mask, self._window()))
        attend = attend_or_average if is_fused and is_masked else dot_product_attention

        axes = Axes(self._attended_axes(), query, key, value)
        query, key, value = map(axes.flattened, promoted(query, key, value))
        options = {**self._settings, **_with_masks(request, axes, query, key)}
        scores = None
        if request.returns_scores:
            fall_back("returns its attention scores", options["implementation"])
            scores = axes.restored_scores(attention_weights(query, key, options))
        if dropout.rate > 0 and request.training:
            options |= {"dropout_rate": dropout.rate, "dropout_rng": dropout.seed_generator.next()}
        return axes.restored(attend(query, key, value, **options)), scores


@keras.saving.register_keras_serializable(package="jax_fmha")
class MultiHeadAttention(_Fused, keras.layers.MultiHeadAttention):  # type: ignore[misc]
    """`keras.layers.MultiHeadAttention`, with its arguments and weights, and more options.

    Args:
      logits_soft_cap, reproducible, implementation: As in `dot_product_attention`.
      scale: A number. The default is `key_dim ** -0.5`.
      alibi_slopes: `float[num_heads]`, or True for the usual ones. They are not learned.
    """

    def _num_query_heads(self) -> int:
        return self.num_heads

    def _attended_axes(self) -> tuple[int, ...]:
        return tuple(self.attention_axes)

    def _window(self) -> int | None:
        return getattr(self, "_sliding_window", None)  # Older releases of Keras have none.


@keras.saving.register_keras_serializable(package="jax_fmha")
class GroupedQueryAttention(_Fused, keras.layers.GroupQueryAttention):  # type: ignore[misc]
    """`keras.layers.GroupQueryAttention`, with the options that `MultiHeadAttention` adds."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.num_repeats = 1  # Keras's `call` would repeat the KV heads, which the kernels share.

    def _num_query_heads(self) -> int:
        return self.num_query_heads

    def _attended_axes(self) -> tuple[int, ...]:
        return (1,)

    def _window(self) -> int | None:
        return getattr(self, "sliding_window", None)


def _live(name: str, live: jax.Array | None, x: jax.Array) -> jax.Array | None:
    if live is None:
        return None
    shape = x.shape[:-1]
    if x.shape[0] == 1:  # The whole batch shares these tokens, but not their mask.
        shape = (live.shape[0], *shape[1:])
    return jnp.broadcast_to(with_shape(name, live, shape, "the tokens' shape"), shape)


def _both(one: jax.Array | None, other: jax.Array | None) -> jax.Array | None:
    return other if one is None else one if other is None else one & other


def _with_masks(request: _Request, axes: Axes, query: jax.Array, key: jax.Array) -> dict[str, Any]:
    """The call's options. Padding may lie anywhere, so lengths cannot say it."""
    options = dict(request.options)
    if (mask := booleans(request.mask, "attention_mask")) is not None:
        mask = axes.flattened_mask(mask)
    if request.live_queries is not None:
        options["key_ranges"] = 0, jnp.where(request.live_queries, key.shape[-3], 0)
    if request.live_keys is not None and options["segment_ids"] is None:
        rows = jnp.ones((1,) * len(axes.batch) + (query.shape[-3],), jnp.int32)
        options["segment_ids"] = rows, request.live_keys.astype(jnp.int32)
    elif request.live_keys is not None:
        mask = _both(mask, request.live_keys[..., None, None, :])
    return options | {"mask": mask}
