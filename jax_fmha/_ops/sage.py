"""Quantizes dense inputs, and runs the forward pass on them."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fmha._ffi import quantize_call
from jax_fmha._ffi.attention_call import MAX_TOKENS
from jax_fmha._integers import is_symbolic
from jax_fmha._jax.derivatives import refuse_derivatives
from jax_fmha._ops.forward import Forward
from jax_fmha._problem import Inputs, Options, Scales
from jax_fmha._xla import quantization, scores, visibility
from jax_fmha._xla.quantization import E4M3, Rounded, Unrounded

_BLOCK_KEYS = quantize_call.TILE_TOKENS  # A block of the kernels then mostly has one scale.


class Sage(Forward):
    def has_derivatives(self, operands: Inputs) -> bool:
        return False

    def unsupported_reason(self, operands: Inputs, options: Options) -> str | None:
        if operands.query.dtype.itemsize > 2:
            dtype = operands.query.dtype
            return f"query, key and value are {dtype}, but Sage's kernels take float16 or bfloat16"
        size = max(operands.query.shape[-1], operands.value.shape[-1])
        if size > quantize_call.MAX_SIZE:
            return (
                f"the head size is {size}, but Sage's kernels take at most {quantize_call.MAX_SIZE}"
            )
        return super().unsupported_reason(operands, options)

    def with_xla(self, operands: Inputs, options: Options) -> Sequence[jax.Array]:
        def quantize(rows: Unrounded, dtype: DTypeLike, block_tokens: int, _: int) -> Rounded:
            return quantization.quantize_rows(rows, dtype, block_tokens)

        return _attend(super().with_xla, quantize, operands, options)

    def with_kernels(self, operands: Inputs, options: Options) -> Sequence[jax.Array]:
        return _attend(super().with_kernels, quantize_call.quantize_rows, operands, options)


def _narrowed(
    quantize: Callable[..., Rounded], inputs: Inputs, options: Options, rows: visibility.Rows
) -> tuple[Inputs, jax.Array]:
    """Also gives what each row's logits lose with the keys' mean."""
    is_live = visibility.live_keys(rows, inputs.keys)

    def live_part(array: jax.Array) -> jax.Array:
        return jnp.where(is_live[..., None], array.astype(jnp.float32), 0)

    # An offset that all keys share shifts a row's logits alike, unless a score mod bends them.
    count = jnp.maximum(is_live.sum(-1, jnp.float32, keepdims=True), 1)
    mean = live_part(inputs.key).sum(-2) / count * float(options.score_mod.is_identity)
    largest = quantization.magnitudes(live_part(inputs.value)).max((-2, -1), initial=0)
    value_scales = quantization.scale_for(largest, E4M3)[..., None]

    # A padded query's scale would have a say in how the kernels exponentiate its neighbours.
    live_queries = None if inputs.query_lengths is None else rows.is_live[..., None, :]
    by_head = Unrounded(
        jnp.swapaxes(inputs.query, -3, -2), live_queries, directions=mean[..., None, :]
    )
    query = jax.tree.map(
        lambda array: jnp.swapaxes(array, inputs.batch_rank, inputs.batch_rank + 1),
        quantize(by_head, jnp.int8, 1, 2),
    )
    key = quantize(Unrounded(inputs.key, is_live, offsets=mean), jnp.int8, _BLOCK_KEYS, 1)
    value = quantize(Unrounded(inputs.value, is_live, scales=value_scales), E4M3, _BLOCK_KEYS, 1)

    scale = options.scale if inputs.scale is None else inputs.scale[..., None, None]
    shifts = query.products * jnp.asarray(scale, jnp.float32)
    narrow = inputs._replace(
        query=query.values,
        key=key.values,
        value=value.values,
        sinks=None,
        # int8 has no NaN. One in a query or a live key reaches the row's shift, and so its scale.
        query_scales=Scales(query.scales + 0 * shifts, 1),
        key_scales=Scales(key.scales, _BLOCK_KEYS),
        value_scales=Scales(
            value.scales, MAX_TOKENS if is_symbolic(inputs.keys) else max(inputs.keys, 1)
        ),
    )
    return narrow, shifts


def _attend(
    attend: Callable[..., Sequence[jax.Array]],
    quantize: Callable[..., Rounded],
    inputs: Inputs,
    options: Options,
) -> Sequence[jax.Array]:
    if options.hides_pairs(inputs) or options.has_max_logit:
        # Masks may part documents, or hide padding, which must not share a mean and scales.
        return attend(inputs, options)
    rows = visibility.rows_of(inputs, options)
    narrow, shifts = _narrowed(quantize, inputs, options, rows)
    sinks = scores.sinks(inputs, rows)
    dtype = options.out_dtype if sinks is None else jnp.dtype(jnp.float32)
    out, lse = attend(narrow, dataclasses.replace(options, out_dtype=dtype, approximates_exp=True))
    lse = jnp.where(lse == -jnp.inf, lse, lse + shifts)
    if sinks is None:
        return out, lse
    total = jnp.logaddexp(lse, sinks.astype(lse.dtype))
    weights = jnp.where(lse == -jnp.inf, 0, jnp.exp(lse - total))
    return (out * weights[..., None]).astype(options.out_dtype), total


sage = Sage("sage")
refuse_derivatives(sage, "sage_attention cannot be differentiated")
