"""Attention for Equinox. This module needs the `equinox` extra."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_fmha._frontend import arguments as argument_checks
from jax_fmha._frontend.attend import Window
from jax_fmha._frontend.options import Given, static_number
from jax_fmha._jax.operation import Implementation
from jax_fmha._layers.empty_rows import attend_or_average
from jax_fmha._layers.operands import booleans, promoted
from jax_fmha._layers.settings import checked_settings
from jax_fmha.attention import dot_product_attention

try:
    import equinox as eqx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jax_fmha.equinox needs Equinox: install 'jax_fmha[equinox]'"
    ) from error

__all__ = ["MultiheadAttention"]

Heads = tuple[jax.Array, jax.Array, jax.Array]
_REFUSED = {
    "dropout_rate": "give the constructor dropout_p",
    "dropout_rng": "pass key",
    "out_scale": "the output projection takes the plain output",
}


class MultiheadAttention(eqx.nn.MultiheadAttention):
    """`equinox.nn.MultiheadAttention`, with its arguments and leaves, and more options.

    Args:
      local_window_size, logits_soft_cap, reproducible, implementation: As in
        `dot_product_attention`.
      scale: A number. The default is `qk_size ** -0.5`.
      alibi_slopes: `float[num_heads]`, or True for the usual ones. They are not learned.
    """

    settings: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    def __init__(
        self,
        *arguments: Any,
        scale: float | None = None,
        local_window_size: Window = None,
        logits_soft_cap: float | None = None,
        alibi_slopes: ArrayLike | None = None,
        reproducible: bool = False,
        implementation: Implementation = None,
        **keywords: Any,
    ) -> None:
        super().__init__(*arguments, **keywords)
        settings = checked_settings(
            self.num_heads,
            scale=scale,
            logits_soft_cap=logits_soft_cap,
            alibi_slopes=alibi_slopes,
            reproducible=reproducible,
            implementation=implementation,
        )
        settings["local_window_size"] = argument_checks.window(local_window_size, False)
        self.settings = tuple(settings.items())

    @jax.named_scope("jax_fmha.equinox.MultiheadAttention")
    def __call__(
        self,
        query: jax.Array,
        key_: jax.Array,
        value: jax.Array,
        mask: ArrayLike | None = None,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
        deterministic: bool | None = None,
        process_heads: Callable[[jax.Array, jax.Array, jax.Array], Heads] | None = None,
        **options: Any,
    ) -> Any:
        """As in Equinox: one sequence, `[T, query_size]`, with `jax.vmap` for a batch.

        `options` are those of `dot_product_attention`, such as `is_causal` and `segment_ids`,
        without batch axes. They replace the constructor's.

        Returns:
          `[T, output_size]`, or a tuple of that and any `lse [T, N]` and `max_logit [N]`.
        """
        for name in options:
            if name in _REFUSED or name not in Given._fields:
                advice = f"; {_REFUSED[name]}" if name in _REFUSED else ""
                raise TypeError(f"{name} is not an option of MultiheadAttention{advice}")
        if deterministic is not None:
            inference = deterministic
            warnings.warn("deterministic is deprecated in Equinox; pass inference", stacklevel=2)

        heads = self._heads(query, key_, value)
        if process_heads is not None:
            shapes, heads = [each.shape for each in heads], process_heads(*heads)
            if (new_shapes := [each.shape for each in heads]) != shapes:
                raise ValueError(
                    f"process_heads must keep the shapes {shapes}, but gives {new_shapes}"
                )
        options = dict(self.settings) | options | self._dropout(key, inference)
        query, key_, value = promoted(*heads)
        attend = dot_product_attention if mask is None else attend_or_average
        out, *others = jax.tree.leaves(attend(query, key_, value, mask=booleans(mask), **options))
        out = jax.vmap(self.output_proj)(jax.lax.collapse(out, 1))
        return (out, *others) if others else out

    def _heads(self, query: jax.Array, key: jax.Array, value: jax.Array) -> Heads:
        for name, x in (("query", query), ("key_", key), ("value", value)):
            if x.ndim != 2:
                raise ValueError(
                    f"{name} must have shape [tokens, features], but has {x.shape}; use jax.vmap "
                    "for a batch"
                )
        if key.shape[0] != value.shape[0]:
            raise ValueError(
                f"value must have the {key.shape[0]} tokens of key_, but has shape {value.shape}"
            )
        return (
            self._project(self.query_proj, query),
            self._project(self.key_proj, key),
            self._project(self.value_proj, value),
        )

    def _dropout(self, key: jax.Array | None, inference: bool | None) -> dict[str, Any]:
        inference = self.dropout.inference if inference is None else inference
        if not isinstance(inference, jax.core.Tracer) and inference:
            return {}
        if any(isinstance(each, jax.core.Tracer) for each in (self.dropout.p, inference)):
            raise TypeError(
                "dropout.p and inference must not be traced; use equinox.filter_jit, which keeps "
                "them static"
            )
        if (rate := static_number("dropout_p", self.dropout.p)) == 0:
            return {}
        if key is None:  # Equinox raises this type too.
            raise RuntimeError("key must be given for dropout, unless inference is True")
        return {"dropout_rate": rate, "dropout_rng": key}
