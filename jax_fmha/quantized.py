"""Quantizing to FP8 and INT8, and attention that does so inside."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_fmha import _quantized
from jax_fmha._frontend import arguments
from jax_fmha._frontend.attend import Form
from jax_fmha._frontend.dense import checked_inputs, dense_attention
from jax_fmha._frontend.options import Given
from jax_fmha._ops.sage import sage
from jax_fmha._quantized import Quantized
from jax_fmha._xla import quantization


def quantize(
    x: ArrayLike,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    *,
    block_size: int | None = None,
    head_axis: int | None = -2,
) -> Quantized:
    """Rounds to 8 bits, with scales that just hold the largest finite magnitudes.

    Args:
      x: `[*B, tokens, heads, size]`, or any array with heads along `head_axis`.
      dtype: float8_e4m3fn or int8, or for a pool float8_e5m2.
      head_axis: With None there is one scale in all, as a pool of MLA latents needs.
      block_size: With None there is one scale for each head, which is 1 if it holds only zeros.
        Otherwise there is one for each head of so many tokens of each batch element. For a pool in
        any layout, 1 gives each token and head its own.
    """
    array = arguments.floating_array("x", x, ())
    try:
        is_known = np.dtype(dtype) in quantization.LARGEST
    except TypeError:
        is_known = False
    if not is_known:
        raise TypeError(
            f"dtype must be float8_e4m3fn, float8_e5m2 or int8, but is {arguments.describe(dtype)}"
        )
    if head_axis is None:
        if block_size is not None:
            raise ValueError(f"block_size must be None with head_axis=None, but is {block_size}")
        whole = _quantize(array[None], np.dtype(dtype), None, 0)
        return Quantized(whole.values[0], whole.scale[0])
    _quantized.check_layout("", array.shape, block_size, head_axis)
    return _quantize(array, np.dtype(dtype), block_size, head_axis)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _quantize(array: jax.Array, dtype: Any, block_size: int | None, head_axis: int) -> Quantized:
    sizes = quantization.magnitudes(array)
    if block_size is None:
        others = [axis for axis in range(array.ndim) if axis != head_axis % array.ndim]
        maxima = sizes.max(others, initial=0)
        # So that an empty pool can be written to.
        scale = jnp.where(maxima == 0, 1, quantization.scale_for(maxima, dtype))
    else:
        maxima = sizes.max(-1, initial=0)
        if block_size > 1:
            maxima = quantization.block_maxima(maxima, array.ndim - 3, block_size)
        scale = quantization.scale_for(maxima, dtype)
    divisors = _quantized.spread(Quantized(None, None, block_size, head_axis), scale, array.shape)
    values = quantization.rounded(array.astype(jnp.float32) / divisors, dtype)
    return Quantized(values, scale, block_size, head_axis)


def sage_attention(query: ArrayLike, key: ArrayLike, value: ArrayLike, **options: Any) -> Any:
    """`dot_product_attention` with 16 bits in and out, and 8 inside (Zhang et al., 2024).

    The first product is in INT8, after the keys' mean is taken out, and the second in FP8. `lse`
    is that of the keys as given. There is no gradient. With a bias, `score_mod`, any kind of mask,
    segment ids, key ranges or global keys it stays in 16 bits, so that no document's scales depend
    on another's.

    Args:
      **options: Those of `dot_product_attention`, `bias` and `mask` included.
    """
    inputs = checked_inputs(query, key, value)
    if inputs.has_8_bit_keys:
        raise TypeError(
            f"key must have 16 bits or more, but is {inputs.key.dtype}; see dot_product_attention"
        )
    return dense_attention(inputs, Form(operation=sage), Given.of_keywords(options))
