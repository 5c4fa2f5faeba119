"""The custom calls of the short kernels, in all three passes.

A tile has up to 64 rows and 64 keys. Each block of keys is an attention of its own, so as in
split-KV its results are partials. They are combined here, and so are their derivatives.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._extension import BACKWARD_TARGET, FORWARD_TARGET
from jax_fmha._ffi import attention_call, forward_results
from jax_fmha._ffi.arrangement import Arrangement
from jax_fmha._ffi.custom_call import Result, custom_call
from jax_fmha._ffi.routes import short_blocks
from jax_fmha._jax.derivatives import tangents_of
from jax_fmha._problem import Blocks, Cotangents, Inputs, Options, Request, Residuals
from jax_fmha._xla.softmax import split_sum
from jax_fmha._xla.states import State, share_of, weighted_mean

_arguments = functools.partial(
    attention_call.arguments, program=None, has_out_low=False, is_short=True
)


def forward(inputs: Inputs, options: Options, blocks: Blocks | None) -> list[jax.Array]:
    results, max_logit = options.without_max_logit(_partials(inputs, options, blocks))
    if short_blocks(inputs).of_keys == 1:
        out, lse = (each[0] for each in results)
        lse_low = jnp.zeros_like(lse)  # The backward pass is short too, and reads no residuals.
    else:
        # Under vmap, the backward pass may have a larger batch, and so go to the families.
        whole = _combined(Residuals(*results))
        out, (lse, lse_low) = whole.out, split_sum(whole.lse, whole.lse_low)
    lows = [lse_low] * options.has_low_parts + [
        jnp.zeros_like(out, jnp.bfloat16)
    ] * options.has_out_low
    return [out.astype(options.out_dtype), lse, *lows, *max_logit]


def tangent(
    inputs: Inputs, tangents: Inputs, options: Options, blocks: Blocks | None
) -> list[jax.Array]:
    changes = _partials(inputs, options, blocks, tangents)
    if short_blocks(inputs).of_keys == 1:
        out, lse = (each[0] for each in changes)
    else:
        parts = Residuals(*_partials(inputs, options, blocks))
        out, lse = tangents_of(_with_derivative_of_combined(parts), parts[:2], changes)
    return [out.astype(options.out_dtype), lse]


def backward(
    operands: Cotangents, request: Request, blocks: Blocks | None, results: Mapping[str, Result]
) -> dict[str, jax.Array]:
    """`results` are dQ, dK and dV. They keep their padding."""
    inputs, options = operands.inputs, request.options
    arrangement, counts = Arrangement(inputs, operands.batch_shape), short_blocks(inputs)
    parts = {"query": counts.of_keys, "key": counts.of_rows, "value": counts.of_rows}
    partials = [
        arrangement.partials(result._replace(dtype=jnp.float32), count) if count > 1 else result
        for result, count in zip(results.values(), parts.values(), strict=True)
    ]
    if has_dbias := request.has_bias_by_key(operands):
        shape = request.gradient_shape("bias", operands)
        partials.append(arrangement.pairs_result(shape, jnp.float32))

    dout, *dlse = _cotangents_of_partials(operands, options, blocks)
    dout = attention_call.padded(dout.astype(inputs.query.dtype), inputs)
    arrays, attributes = _arguments(inputs, options, arrangement, blocks, has_lse_low=False)
    values = custom_call(
        BACKWARD_TARGET,
        [*arrays, *map(arrangement.partials_operand, (dout, *dlse))],
        partials,
        arrangement.split_rank,
        **attributes,
        has_lse_gradient=bool(dlse),
        has_bias_gradient=has_dbias,
        has_slope_gradient=False,
    )
    gradients = {}
    for (name, count), value in zip(parts.items(), values, strict=False):
        terms = arrangement.restore_partials(value, count)
        gradients[name] = terms.sum(0).astype(results[name].dtype) if count > 1 else terms[0]
    return gradients | ({"bias": arrangement.restore_pairs(values[3])} if has_dbias else {})


def _partials(
    inputs: Inputs, options: Options, blocks: Blocks | None, tangents: Inputs | None = None
) -> list[jax.Array]:
    """`out` and `lse`, or their tangents, for each block of keys. Any `max_logit` comes last.

    With several blocks they are in float32, and `lse` has a low part. A derivative makes this call
    again, and XLA then keeps only one.
    """
    arrangement, count = Arrangement(inputs, inputs.batch_shape), short_blocks(inputs).of_keys
    if count > 1:
        options = dataclasses.replace(options, out_dtype=np.dtype(np.float32))
    has_lse_low = count > 1 and tangents is None
    arrays, attributes = _arguments(
        inputs, options, arrangement, blocks, has_lse_low=has_lse_low, tangents=tangents
    )
    state = forward_results.state(inputs, options, arrangement)
    results = [arrangement.partials(each, count) for each in state + state[1:] * has_lse_low]
    results += forward_results.max_logit(inputs, options, arrangement)
    values, max_logit = options.without_max_logit(
        custom_call(FORWARD_TARGET, arrays, results, arrangement.split_rank, **attributes)
    )
    out, *lses = (arrangement.restore_partials(each, count) for each in values)
    max_logit = [forward_results.decoded_max_logit(arrangement.restore(x)) for x in max_logit]
    return [out[..., : options.value_size(inputs)], *lses, *max_logit]


def _combined(parts: Residuals) -> Residuals:
    """Its `lse` is the largest of theirs, and its low part has all the rest."""
    max_lse = parts.lse.max(0)
    shift = jnp.where(max_lse == -jnp.inf, 0, max_lse)
    logs, add = parts.lse - shift + parts.lse_low, functools.partial(jnp.sum, axis=0)
    out, rest = weighted_mean(parts.out, logs, lambda _: jnp.zeros_like(shift), add, lambda x: x)
    return Residuals(out, shift, rest)


def _with_derivative_of_combined(parts: Residuals) -> Callable[[jax.Array, jax.Array], State]:
    """A function of their `out` and `lse`. Its derivative is exact where one has all the weight."""
    whole = _combined(parts)

    def sum_of_shares(outs: jax.Array, lses: jax.Array) -> State:
        out, lse = share_of(Residuals(outs, lses, parts.lse_low), whole)
        return out.sum(0), lse.sum(0)

    return sum_of_shares


def _cotangents_of_partials(
    operands: Cotangents, options: Options, blocks: Blocks | None
) -> Sequence[jax.Array]:
    """That of `lse` may be left out."""
    dout, dlse = operands.dout, operands.dlse
    count, rank = short_blocks(operands.inputs).of_keys, operands.inputs.batch_rank
    if count == 1:
        return [each[None] for each in (dout, dlse) if each is not None]

    def spanning(array: jax.Array, *leading: int) -> Any:
        shape = (*leading, *operands.batch_shape, *array.shape[len(leading) + rank :])
        return jnp.broadcast_to(array.astype(jnp.float32), shape)

    parts = Residuals(*(spanning(x, count) for x in _partials(operands.inputs, options, blocks)))
    _, pull_back = jax.vjp(_with_derivative_of_combined(parts), parts.out, parts.lse)
    dlse = jnp.zeros_like(dout[..., 0]) if dlse is None else dlse
    return list(pull_back((spanning(dout), spanning(dlse))))
