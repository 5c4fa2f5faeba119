"""Turns score_mod, mask_mod and block_mask into a call's inputs and options."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._frontend.arguments import describe
from jax_fmha._frontend.functions import Function, checked_mask_mod, checked_score_mod
from jax_fmha._frontend.options import Given, per_head
from jax_fmha._graph import MASK_ROLES, SCORE_ROLES, trace
from jax_fmha._jax import sharding
from jax_fmha._problem import Inputs, Options, working_dtype
from jax_fmha.block_mask import BlockMask

_INDEX_TYPES = (jnp.int32,) * 4


def with_functions(inputs: Inputs, options: Options, given: Given) -> tuple[Inputs, Options]:
    """`inputs` are laid out as the caller's, and the captured arrays stay in their own shapes."""
    if given.score_mod is not None:
        inputs, options = _with_score_mod(inputs, options, given.score_mod)
    if given.mask_mod is not None or given.block_mask is not None:
        inputs, options = _with_masks(inputs, options, given.mask_mod, given.block_mask)
    return inputs, options


def at_positions(given: Given, position_of: Function, query: jax.Array) -> Given:
    """The functions and ALiBi get `position_of(b, index)` for a query's or a key's index."""

    def moved(function: Function) -> Function:
        def at(*arguments: jax.Array) -> Any:
            *score, b, h, q, kv = arguments
            return function(*score, b, h, position_of(b, q), position_of(b, kv))

        return at

    dtype, function = working_dtype(query.dtype), given.score_mod
    if function is not None:
        function = checked_score_mod(function, dtype)
    if (slopes := per_head("alibi_slopes", given.alibi_slopes, query.shape[-2])) is not None:
        function = _after_alibi(function or (lambda score, *_: score), slopes.astype(dtype))
    return given._replace(
        score_mod=function and moved(function),
        mask_mod=None if given.mask_mod is None else moved(checked_mask_mod(given.mask_mod)),
        alibi_slopes=None,
    )


def reads(options: Options, index: str) -> bool:
    """Whether a function's result depends on its "b" or "h"."""
    functions = (options.score_mod.function, SCORE_ROLES), (options.mask_mod, MASK_ROLES)
    return any(
        graph is not None and roles.index(index) in graph.inputs_of(graph.output)
        for graph, roles in functions
    )


def _with_score_mod(inputs: Inputs, options: Options, score_mod: Any) -> tuple[Inputs, Options]:
    dtype = working_dtype(inputs.query.dtype)
    function = checked_score_mod(score_mod, dtype)
    # The kernels' gradients of these two hold only for logits that nothing changes afterwards.
    if inputs.slopes is not None:
        function = _after_alibi(function, inputs.slopes.astype(dtype))
        inputs = inputs._replace(slopes=None)
    if inputs.bias is not None and inputs.bias.shape[-1] == 1:
        function = _after_row_bias(function, inputs, options)
        inputs = inputs._replace(bias=None)
    graph, captured = trace(function, dtype, *_INDEX_TYPES)
    changes = dataclasses.replace(options.score_mod, function=graph)
    return inputs._replace(score_arrays=captured), dataclasses.replace(options, score_mod=changes)


def _after_alibi(function: Function, slopes: jax.Array) -> Function:
    slopes = sharding.with_spec(slopes, (None,))

    def score_mod(score: jax.Array, b: jax.Array, h: jax.Array, q: jax.Array, kv: jax.Array) -> Any:
        return function(
            score - _entry(slopes, h) * jnp.abs(q - kv).astype(score.dtype), b, h, q, kv
        )

    return score_mod


def _after_row_bias(function: Function, inputs: Inputs, options: Options) -> Function:
    """Takes in a bias that is the same for all keys."""
    assert inputs.bias is not None
    biases, row_of = _by_element(inputs.bias[..., 0], inputs), _row_finder(inputs, options)

    def score_mod(score: jax.Array, b: jax.Array, h: jax.Array, q: jax.Array, kv: jax.Array) -> Any:
        bias = _entry(biases, b, h, row_of(b, q)).astype(score.dtype)
        is_hidden = bias == -jnp.inf
        logit = function(score + jnp.where(is_hidden, 0, bias), b, h, q, kv)
        return jnp.where(is_hidden, -jnp.inf, logit)

    return score_mod


def _with_masks(
    inputs: Inputs, options: Options, mask_mod: Any, block_mask: Any
) -> tuple[Inputs, Options]:
    blocks = None
    if block_mask is not None:
        if not isinstance(block_mask, BlockMask):
            raise TypeError(
                f"block_mask must be a BlockMask, but is {describe(block_mask)}; pass a function "
                "as mask_mod, and an array as mask"
            )
        *batch, queries, heads, _ = inputs.query.shape
        blocks, graph, captured = block_mask.for_call(
            tuple(batch), heads, queries, inputs.key.shape[-3], options.first_query_position
        )
    if mask_mod is not None:
        function = checked_mask_mod(mask_mod)
        if block_mask is not None:
            function, blocks = _within(block_mask, function, _row_finder(inputs, options)), None
        graph, captured = trace(function, *_INDEX_TYPES)
    inputs = inputs._replace(mask_blocks=blocks, mask_arrays=lax.stop_gradient(tuple(captured)))
    return inputs, dataclasses.replace(options, mask_mod=graph)


def _within(block_mask: BlockMask, function: Function, row_of: Function) -> Function:
    in_blocks = block_mask.as_mask_mod()
    return lambda b, h, q, kv: in_blocks(b, h, row_of(b, q), kv) & function(b, h, q, kv)


def _row_finder(inputs: Inputs, options: Options) -> Function:
    """From `b` and `q_idx` to the query's row, in a dense call."""
    if inputs.first_query_position is None:
        return lambda b, q: q - options.first_query_position
    positions = _by_element(inputs.first_query_position, inputs)
    return lambda b, q: q - _entry(positions, b)


def _by_element(array: jax.Array, inputs: Inputs) -> jax.Array:
    """Makes one axis of the batch axes, of size 1 if all elements are alike."""
    batch = inputs.query.shape[:-3]
    array, inner = sharding.with_spec(array, (None,) * array.ndim), array.shape[len(batch) :]
    if math.prod(array.shape[: len(batch)]) == 1:
        return array.reshape(1, *inner)
    return jnp.broadcast_to(array, batch + inner).reshape(math.prod(batch), *inner)


def _entry(array: jax.Array, *indices: jax.Array) -> jax.Array:
    """An axis of size 1 broadcasts."""
    if array.size == 0:
        return jnp.zeros((), array.dtype)
    sizes = zip(indices, array.shape, strict=True)
    return array[tuple(0 if size == 1 else index for index, size in sizes)]
