"""Attention as two nested scans over blocks, with an online softmax.

Memory is linear in the tokens. Both scan bodies are recomputed when differentiating, so that holds
for gradients too.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._integers import ceil_div, maximum, minimum
from jax_fmha._problem import Inputs, Options, Scales, captured_dtype, working_dtype
from jax_fmha._xla import scores, softmax, visibility
from jax_fmha._xla.coordinates import coordinates_of
from jax_fmha._xla.quantization import widened
from jax_fmha._xla.resizing import padded_to, truncated_to
from jax_fmha._xla.visibility import Rows

BLOCK_TOKENS = 512
# The axes of tokens, counted from the end.
_QUERY_AXES = {"query": -3, "query_segments": -1, "mask": -2, "bias": -2}
_KEY_AXES = {"key": -2, "value": -2, "key_segments": -1, "mask": -1, "bias": -1}


def attention(inputs: Inputs, options: Options) -> tuple[jax.Array, ...]:
    """Returns `out [*b, T, G, Dv]`, `lse [*b, T, G]`, and maybe its low part."""
    axis, input_dtype = inputs.batch_rank, softmax.precision_of(inputs)
    queries, group_heads, _ = inputs.query.shape[axis:]
    keys, value_size = inputs.value.shape[axis:]
    rows = visibility.rows_of(inputs, options)
    coordinates = coordinates_of(inputs, options) if options.has_functions else None
    inputs = _without_dead_data(inputs, rows)
    key_axes = {name: each for name, each in _KEY_AXES.items() if inputs.is_dense or name != "mask"}

    def attend(_: None, first_query: jax.Array, block: dict[str, Any]) -> tuple[None, Any]:
        tile_rows = Rows(*(block[name] for name in Rows._fields))
        tile = inputs._replace(**{name: block[name] for name in _QUERY_AXES if name in block})

        def attend_block(state: softmax.State, first_key: jax.Array, block: Any) -> softmax.State:
            pairs = tile._replace(**block)
            columns = first_key + visibility.indices(pairs.key.shape[axis], axis + 3)
            places = None
            if coordinates is not None:
                own_rows = first_query + visibility.indices(tile.query.shape[axis], 1)
                places = coordinates.of_block(own_rows, columns.ravel())
            logits = scores.logits(pairs, options, tile_rows, columns, places, input_dtype)
            factors = scores.dropout_factors(pairs, options, tile_rows, first_key)
            return softmax.update(
                state, logits, pairs.value, factors, confines_nan=options.confines_nan(inputs)
            )

        def attend_unless_hidden(
            state: softmax.State, first_key: jax.Array, block: Any
        ) -> tuple[softmax.State, None]:
            near: jax.Array | None
            if inputs.is_dense:
                near = visibility.may_meet(inputs, options, first_key - first_query, BLOCK_TOKENS)
            else:
                near = scores.sees_some(tile_rows, first_key, first_key + BLOCK_TOKENS).any()
            if near is None:
                return attend_block(state, first_key, block), None
            # On a boolean, JAX 0.10's partitioner would lose the results' sharding.
            branches = [lambda state, *_: state, attend_block]
            return lax.switch(near.astype(jnp.int32), branches, state, first_key, block), None

        shape = (*inputs.batch_shape, tile.query.shape[axis], group_heads)
        empty = softmax.empty_state(shape, value_size, tile.query)
        state, _ = _scan_blocks(attend_unless_hidden, empty, keys, _along(tile, key_axes))
        return None, softmax.finalize(state, options, scores.sinks(tile, tile_rows))

    arrays = _along(inputs, _QUERY_AXES) | _along(rows, dict.fromkeys(Rows._fields, -1))
    _, results = _scan_blocks(attend, None, queries, arrays)
    return tuple(_from_blocks(result, axis, queries) for result in results)


def _without_dead_data(inputs: Inputs, rows: Rows) -> Inputs:
    """Dead data may be NaN, which P = 0 would not cancel. Gradients add up widened."""
    dtype = working_dtype(inputs.query.dtype)
    live_keys = visibility.live_keys(rows, inputs.keys)[..., None]

    def live_part(is_live: jax.Array, array: jax.Array, scales: Scales | None) -> jax.Array:
        wide = widened(array, scales, inputs.batch_rank, dtype)
        if array.dtype == jnp.bfloat16:
            # Fused with the `where`, its gradient can abort LLVM on CPUs that lack AVX-512.
            wide = lax.optimization_barrier(wide)
        return jnp.where(is_live, wide, 0)

    return inputs._replace(
        query=live_part(rows.sees_a_key[..., None, None], inputs.query, inputs.query_scales),
        key=live_part(live_keys, inputs.key, inputs.key_scales),
        value=live_part(live_keys, inputs.value, inputs.value_scales),
        bias=None if inputs.bias is None else inputs.bias.astype(dtype),
        score_arrays=tuple(each.astype(captured_dtype(each.dtype)) for each in inputs.score_arrays),
    )


def _along(arrays: Any, axes: dict[str, int]) -> dict[str, tuple[jax.Array, int]]:
    present = {name: getattr(arrays, name) for name in axes}
    return {name: (array, axes[name]) for name, array in present.items() if array is not None}


def _scan_blocks(
    body: Callable[[Any, jax.Array, dict[str, jax.Array]], Any],
    carry: Any,
    tokens: int,
    arrays: dict[str, tuple[jax.Array, int]],
) -> Any:
    """Scans over blocks of tokens, with each one's first token. Zeros fill the last one up.

    `arrays` come with their axis of tokens. Those that broadcast along it are left out.
    """
    size = minimum(maximum(tokens, 1), BLOCK_TOKENS)
    count = maximum(ceil_div(tokens, size), 1)

    def cut(array: jax.Array, axis: int) -> jax.Array:
        shape = (*array.shape[:axis], count, size, *array.shape[axis + 1 :])
        return jnp.moveaxis(padded_to(array, axis, count * size).reshape(shape), axis, 0)

    blocks = {
        name: cut(array, array.ndim + axis)
        for name, (array, axis) in arrays.items()
        if array.shape[axis] == tokens
    }

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carry: Any, block: Any) -> Any:
        return body(carry, *block)

    return lax.scan(step, carry, (jnp.arange(count, dtype=jnp.int32) * size, blocks))


def _from_blocks(blocks: jax.Array, axis: int, tokens: int) -> jax.Array:
    joined = lax.collapse(jnp.moveaxis(blocks, 0, axis), axis, axis + 2)
    return truncated_to(joined, axis, tokens)
