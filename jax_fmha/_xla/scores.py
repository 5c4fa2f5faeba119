"""What the options make of one block of pairs, `[*b, T, G, S]`.

`pairs` holds the block's part of each input, `rows` its rows, and `columns` its keys' indices.
`places` has the same for score_mod and mask_mod, if there are any.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fmha._problem import Inputs, Options
from jax_fmha._xla import dropout, functions, softmax
from jax_fmha._xla.blocks import visible_in
from jax_fmha._xla.confinement import finite_part
from jax_fmha._xla.coordinates import Coordinates, mask_rows
from jax_fmha._xla.visibility import Rows


def _by_row(array: jax.Array) -> jax.Array:
    return array[..., None, None]


def visible_pairs(
    pairs: Inputs, options: Options, rows: Rows, columns: jax.Array, places: Coordinates | None
) -> jax.Array:
    """Takes all into account but score_mod."""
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
    if options.mask_mod is not None:
        assert places is not None
        if pairs.mask_blocks is not None:
            places = places._replace(position=mask_rows(pairs, rows.index))
        visible &= functions.on_pairs(options.mask_mod, places, pairs.mask_arrays)
    elif pairs.mask_blocks is not None:
        visible &= visible_in(pairs.mask_blocks, rows.index, columns[..., 0, 0, :])
    return visible


def logits(
    pairs: Inputs,
    options: Options,
    rows: Rows,
    columns: jax.Array,
    places: Coordinates | None,
    input_dtype: DTypeLike,
) -> jax.Array:
    """They are -inf for hidden pairs."""
    visible = visible_pairs(pairs, options, rows, columns, places)
    query, key = pairs.query, pairs.key
    if options.confines_nan(pairs):
        (query, query_marks), (key, key_marks) = map(finite_part, (query, key))
    products = softmax.product("...tgd,...sd->...tgs", query, key, input_dtype)
    if (function := options.score_mod.function) is not None:
        assert places is not None
        # It sees the finite products here, so that its -inf hides NaN as a bias's does.
        unmarked = _scores(pairs, options, rows, columns, products)
        captured, unmarked = jax.lax.stop_gradient((pairs.score_arrays, unmarked))
        visible &= functions.on_pairs(function, places, captured, unmarked) != -jnp.inf
    if options.confines_nan(pairs):
        marks = query_marks[..., None].astype(products.dtype)
        marks += key_marks[..., None, None, :].astype(products.dtype)
        products = jnp.where(visible, products + marks, 0)
    result = _scores(pairs, options, rows, columns, products)
    if function is not None and places is not None:
        result = functions.on_visible_pairs(function, places, pairs.score_arrays, result, visible)
    return jnp.where(visible, result, -jnp.inf)


def _scores(
    pairs: Inputs, options: Options, rows: Rows, columns: jax.Array, products: jax.Array
) -> jax.Array:
    """What the built-in options make of the products."""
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
    return result.astype(products.dtype)


def dropout_factors(
    pairs: Inputs, options: Options, rows: Rows, first_key: jax.Array
) -> jax.Array | None:
    if options.dropout is None or pairs.dropout_seeds is None:
        return None
    counters = dropout.counters_of(pairs, options, rows)
    kept = dropout.kept_pairs(
        pairs.dropout_seeds,
        counters.stream,
        counters.row,
        first_key - counters.first_key,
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
