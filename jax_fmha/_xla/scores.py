"""What the options make of one block of pairs, `[*b, T, G, S]`.

`pairs` holds the block's part of each input, `rows` its rows, and `columns` its keys' indices.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fmha._problem import Inputs, Options
from jax_fmha._xla import dropout, softmax
from jax_fmha._xla.confinement import finite_part
from jax_fmha._xla.visibility import Rows


def _by_row(array: jax.Array) -> jax.Array:
    return array[..., None, None]


def sees_some(rows: Rows, begin: jax.Array, end: jax.Array) -> jax.Array:
    """Whether a row's interval or global keys meet the keys from `begin` up to `end`."""
    in_interval = jnp.maximum(rows.begin, begin) < jnp.minimum(rows.end, end)
    return in_interval | (jnp.maximum(rows.first_key, begin) < jnp.minimum(rows.global_end, end))


def visible_pairs(pairs: Inputs, rows: Rows, columns: jax.Array) -> jax.Array:
    visible = (_by_row(rows.begin) <= columns) & (columns < _by_row(rows.end))
    if pairs.global_keys is not None:
        visible |= (_by_row(rows.first_key) <= columns) & (columns < _by_row(rows.global_end))
    if pairs.query_segments is not None and pairs.key_segments is not None:
        visible &= _by_row(pairs.query_segments) == pairs.key_segments[..., None, None, :]
    if pairs.mask is not None:
        mask = jnp.swapaxes(pairs.mask, -3, -2)
        if not pairs.is_dense:
            in_mask = columns - _by_row(rows.mask_origin)
            mask = (in_mask < 0) | jnp.take_along_axis(mask, in_mask, -1, mode="clip")
        visible &= mask
    if pairs.bias is not None:
        visible &= jnp.swapaxes(pairs.bias, -3, -2) != -jnp.inf
    return visible


def logits(
    pairs: Inputs, options: Options, rows: Rows, columns: jax.Array, input_dtype: DTypeLike
) -> jax.Array:
    """They are -inf for hidden pairs."""
    visible = visible_pairs(pairs, rows, columns)
    query, key = pairs.query, pairs.key
    if pairs.confines_nan:
        (query, query_marks), (key, key_marks) = map(finite_part, (query, key))
    products = softmax.product("...tgd,...sd->...tgs", query, key, input_dtype)
    if pairs.confines_nan:
        marks = query_marks[..., None].astype(products.dtype)
        marks += key_marks[..., None, None, :].astype(products.dtype)
        products = jnp.where(visible, products + marks, 0)
    result = products * (
        options.scale if pairs.scale is None else pairs.scale[..., None, None, None]
    )
    if (cap := options.score_mod.soft_cap) is not None:
        result = cap * jnp.tanh(result / cap)
    if pairs.bias is not None:
        result += jnp.swapaxes(pairs.bias, -3, -2)
    if pairs.slopes is not None:
        distances = jnp.abs(_by_row(rows.position) - columns).astype(result.dtype)
        result -= pairs.slopes[..., None, :, None] * distances
    return jnp.where(visible, result.astype(products.dtype), -jnp.inf)


def dropout_factors(
    pairs: Inputs, options: Options, rows: Rows, first_key: jax.Array
) -> jax.Array | None:
    if options.dropout is None or pairs.dropout_seeds is None:
        return None
    kept = dropout.kept_pairs(
        pairs.dropout_seeds,
        rows.sequence * int(not options.dropout.is_broadcast),
        rows.index,
        first_key - rows.first_key,
        pairs.key.shape[-2],
        options.dropout.threshold,
    )
    return kept.astype(pairs.key.dtype) * options.dropout.factor


def sinks(inputs: Inputs, rows: Rows) -> jax.Array | None:
    """`[*b, T, G]`. Padding rows pass no gradient, and rows of no sequence have no sink."""
    if inputs.sinks is None:
        return None
    by_row = inputs.sinks[..., None, :]
    of_padding = jax.lax.stop_gradient(by_row) if inputs.is_dense else -jnp.inf
    return jnp.where(rows.is_live[..., None], by_row, of_padding)
