"""The custom call of attention's backward pass."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._extension import BACKWARD_TARGET
from jax_fmha._ffi import attention_call, routes, score_tables, scratch, short_call, sparse_call
from jax_fmha._ffi.arrangement import Arrangement
from jax_fmha._ffi.attention_call import Program, padded, padded_size
from jax_fmha._ffi.custom_call import Result, custom_call
from jax_fmha._ffi.logit_sums import WithLogitSums
from jax_fmha._ffi.mask_operands import row_table
from jax_fmha._ffi.rounds import backward_rounds
from jax_fmha._ffi.size_switch import switch_on
from jax_fmha._ffi.slope_program import SlopeProgram
from jax_fmha._integers import ceil_div, is_symbolic
from jax_fmha._problem import Blocks, Cotangents, Inputs, Options, Request, captured_name
from jax_fmha._xla.resizing import truncated_to
from jax_fmha._xla.visibility import rows_with_gradient

_BIAS_GROUP = 16


def call_backward(operands: Cotangents, request: Request) -> dict[str, jax.Array]:
    """The gradients that need the scores, by the inputs' names, and any of `ROW_SUMS`."""
    inputs = operands.inputs
    program = _score_program(operands, request)
    if isinstance(program, SlopeProgram):
        inputs = inputs._replace(slopes=None, row_table=row_table(inputs, request.options))
        operands = operands._replace(inputs=inputs)

    def call(blocks: Blocks | None, wide: bool) -> dict[str, jax.Array]:
        if inputs.query.dtype == jnp.float16 and operands.dout.dtype != jnp.float16:
            return _call_in_range(operands, request, blocks, program)
        return _call(operands, request, blocks, program, wide=wide)

    gradients = backward_rounds(call, inputs, request.options)
    if inputs.scale is not None:
        # The kernel left the scale out of dQ, as zero could not be divided out.
        dq = gradients["query"]
        terms = jnp.where(dq == 0, 0, dq * inputs.query.astype(dq.dtype))
        gradients["scale"] = terms.sum((-3, -2, -1))
        gradients["query"] = dq * inputs.scale[..., None, None, None]
    return gradients


def _score_program(operands: Cotangents, request: Request) -> Program:
    if "slopes" in request.names:
        return SlopeProgram(operands.inputs, request.options, operands.batch_shape)
    arrays = operands.inputs.differentiable
    spanning = {
        name: jnp.broadcast_to(arrays[name], request.gradient_shape(name, operands))
        for name in map(captured_name, request.captured)
    }
    program = score_tables.lower(
        operands.inputs.with_arrays(spanning), request.options, request.captured
    )
    if program is not None and request.corrects_delta:
        return WithLogitSums(program, operands, request)
    return program


def _call_in_range(
    operands: Cotangents, request: Request, blocks: Blocks | None, program: Program
) -> dict[str, jax.Array]:
    """For wider cotangents, which float16 could not hold: divides them by a power of two."""
    dout = operands.dout.astype(jnp.float32)
    sizes = jnp.abs(dout).max(-1, initial=0)
    if operands.dlse is not None:
        sizes = jnp.maximum(sizes, jnp.abs(operands.dlse))
    largest = jnp.where(rows_with_gradient(operands) & jnp.isfinite(sizes), sizes, 0).max((-2, -1))
    largest = largest.max(sorted(set().union(*request.summed_axes)), keepdims=True)
    factor = jnp.ldexp(jnp.float32(1), jnp.clip(jnp.frexp(largest)[1], -120, 120))

    def spread(like: jax.Array) -> jax.Array:
        return jnp.expand_dims(factor, range(factor.ndim, like.ndim))

    dout, dlse = jax.tree.map(lambda gradient: gradient / spread(gradient), (dout, operands.dlse))
    operands = operands._replace(dout=dout, dlse=dlse)
    gradients = _call(operands, request, blocks, program, wide=True)
    return {name: each * spread(each) for name, each in gradients.items()}


def _call(
    operands: Cotangents,
    request: Request,
    blocks: Blocks | None,
    program: Program,
    *,
    wide: bool,
) -> dict[str, jax.Array]:
    """Results are in float32 if `wide`, or if they need more work."""
    inputs, batch_shape = operands.inputs, operands.batch_shape
    if inputs.key_indices is not None:
        return sparse_call.backward(operands, request, wide=wide)
    queries, group_heads, head_size = inputs.query.shape[-3:]
    keys, value_size = inputs.value.shape[-2:]
    dtype, arrangement = inputs.query.dtype, Arrangement(inputs, batch_shape)

    dq_dtype = dtype if inputs.scale is None and not wide else jnp.float32
    dkv_dtype = jnp.float32 if wide else dtype
    results = {
        "query": arrangement.result(
            (queries, group_heads, padded_size(head_size, inputs)), dq_dtype
        ),
        "key": arrangement.result((keys, padded_size(head_size, inputs)), dkv_dtype),
        "value": arrangement.result((keys, padded_size(value_size, inputs)), dkv_dtype),
    }
    may_be_short = program is None and not request.is_part
    if may_be_short and routes.is_short(inputs, request.options, "training"):
        gradients = short_call.backward(operands, request, blocks, results)
    else:
        gradients = _call_families(operands, request, blocks, program, results)
    sizes = {"query": head_size, "key": head_size, "value": value_size}
    return gradients | {name: gradients[name][..., :size] for name, size in sizes.items()}


def _call_families(
    operands: Cotangents,
    request: Request,
    blocks: Blocks | None,
    program: Program,
    results: dict[str, Result],
) -> dict[str, jax.Array]:
    """`results` are dQ, dK and dV. They keep their padding."""
    inputs, batch_shape = operands.inputs, operands.batch_shape
    queries, group_heads, head_size = inputs.query.shape[-3:]
    keys, value_size = inputs.value.shape[-2:]
    dtype, arrangement = inputs.query.dtype, Arrangement(inputs, batch_shape)
    if request.has_bias_by_key(operands):
        *leading, rows, _ = request.gradient_shape("bias", operands)
        columns = 1 if rows == 1 else ceil_div(queries, _BIAS_GROUP) * _BIAS_GROUP
        results = results | {
            "bias": arrangement.pairs_result((*leading, keys, columns), jnp.float32)
        }
    table_types = [] if program is None else program.gradient_types
    in_bins = request.options.reproducible
    of_tables = [
        arrangement.pairs_result(*each)._replace(holds_int64=in_bins) for each in table_types
    ]

    out, lse, lse_low, out_low = operands.saved
    out = out if out.dtype == dtype else out.astype(jnp.float32)
    out, out_low, dout = jax.tree.map(
        lambda array: padded(array, inputs), (out, out_low, operands.dout.astype(dtype))
    )
    saved = out, lse, lse_low, out_low, dout, operands.dlse
    arrays, attributes = attention_call.arguments(
        inputs,
        request.options,
        arrangement,
        blocks,
        program,
        has_lse_low=True,
        has_out_low=out_low is not None,
        is_backward=True,
    )
    if tries_float16 := routes.tries_float16(inputs, request.options):
        attributes |= {"has_float16_scratch": True, "is_part": request.is_part}
    is_wide = max(head_size, value_size) > 256
    splits = scratch.dkv_splits(
        batch_heads=math.prod(batch_shape),
        queries=queries,
        keys=keys,
        group_heads=group_heads,
        head_sizes=head_size + value_size,
        reproducible=request.options.reproducible,
        splits_heads=is_wide or (blocks is not None and blocks.table.shape[-3] > 1),
    )

    def call(splits: int) -> list[jax.Array]:
        buffers = _scratch(inputs, request.options, arrangement, splits)
        extra: dict[str, Any] = {}
        if splits == 1 and (words := _unsplit_partials_words(inputs, request.options, arrangement)):
            buffers.append(arrangement.scratch((words,), jnp.float32))
            extra["has_dkv_partials"] = True
        if tries_float16:
            buffers.append(attention_call.float16_scratch(inputs, arrangement, is_backward=True))
        buffers += attention_call.block_lists(
            inputs, request.options, arrangement, blocks, is_backward=True
        )
        values = custom_call(
            BACKWARD_TARGET,
            [*arrays, *(arrangement.operand(array) for array in saved if array is not None)],
            [*results.values(), *of_tables, *buffers],
            arrangement.split_rank,
            **attributes,
            **extra,
            parts=np.int32(splits),
            has_lse_gradient=operands.dlse is not None,
            has_bias_gradient="bias" in results,
            has_slope_gradient=False,
        )
        return values[: len(results) + len(of_tables)]

    values = switch_on(splits, scratch.dkv_split_choices(group_heads), call)
    named = dict(zip(results, values, strict=False))
    gradients = {name: arrangement.restore(named[name]) for name in ("query", "key", "value")}
    if "bias" in named:
        gradients["bias"] = _in_order(arrangement.restore_pairs(named["bias"]), queries).mT
    tables = list(map(arrangement.restore_pairs, values[len(results) :]))
    if isinstance(program, SlopeProgram):
        gradients |= program.gradients(tables)
    elif program is not None and request.captured:
        pulled = program.pull_back(tables)
        gradients |= zip(map(captured_name, request.captured), pulled, strict=True)
    if isinstance(program, WithLogitSums):
        gradients["logit_sums"] = program.logit_sums(tables)
    return gradients


def _in_order(dbias: jax.Array, queries: int) -> jax.Array:
    """Undoes the order of the columns of `DBias` in cc/core/problem/backward_problem.h."""
    *rows, columns = dbias.shape
    if columns == 1:
        return dbias
    groups = dbias.reshape(*rows, columns // _BIAS_GROUP, 4, 2, 2).swapaxes(-3, -2)
    return truncated_to(groups.reshape(dbias.shape), -1, queries)


def _unsplit_partials_words(inputs: Inputs, options: Options, arrangement: Arrangement) -> int:
    """A pass with many tiles may still split its last wave, or its heads for the sake of L2."""
    queries, group_heads = inputs.query.shape[-3:-1]
    partitionable, shared = math.prod(arrangement.split_shape), arrangement.shared_size
    head_size, value_size = (
        padded_size(each.shape[-1], inputs) for each in (inputs.query, inputs.value)
    )
    if (
        options.reproducible
        or max(head_size, value_size) > 256
        or (inputs.query.dtype.itemsize == 4 and not routes.tries_float16(inputs, options))
        or not inputs.is_dense
        or options.has_row_masks(inputs)
        or is_symbolic(partitionable, shared, queries, inputs.keys, group_heads)
    ):
        return 0
    sizes = {
        "partitionable": partitionable,
        "shared": shared,
        "keys": inputs.keys,
        "group_heads": group_heads,
    }
    # As `has_equal_tiles` in cc/core/scheduler/backward_tile_scheduler.h.
    if options.left is None and options.right is None:
        tile_queries = queries
    elif (
        options.left is None
        or options.right is None
        or options.left + options.right >= queries // 2
    ):
        return scratch.dkv_sums_words(
            **sizes, queries=queries, head_size=head_size, value_size=value_size
        )
    else:
        tile_queries = options.left + options.right
    bounds = inputs.query_lengths, inputs.key_lengths, inputs.first_query_position
    if attention_call.needs_row_table(inputs, options) or any(each is not None for each in bounds):
        return 0
    return scratch.last_wave_words(
        **sizes,
        tile_queries=tile_queries,
        head_sizes=head_size + value_size,
    )


def _scratch(
    inputs: Inputs, options: Options, arrangement: Arrangement, dkv_splits: int
) -> list[Result]:
    queries, group_heads = inputs.query.shape[-3:-1]
    head_size, value_size = (
        padded_size(each.shape[-1], inputs) for each in (inputs.query, inputs.value)
    )
    shared, keys = arrangement.shared_size, inputs.keys
    shape: tuple[int, ...] = scratch.dq_accum_shape(
        shared=shared, queries=queries, group_heads=group_heads, head_size=head_size
    )
    buffers = [arrangement.scratch(shape, jnp.float32)]
    if attention_call.needs_row_table(inputs, options):
        shape = scratch.block_bounds_shape(
            shared=shared, queries=queries, keys=keys, group_heads=group_heads
        )
        buffers.append(arrangement.scratch(shape, jnp.int32))
    elif not inputs.is_dense:
        shape = scratch.row_ranges_shape(shared=shared, queries=queries, keys=keys)
        buffers.append(arrangement.scratch(shape, jnp.int32))
    if dkv_splits > 1:
        shape = scratch.dkv_partials_shape(
            shared=shared, keys=keys, splits=dkv_splits, head_size=head_size, value_size=value_size
        )
        buffers.append(arrangement.scratch(shape, jnp.float32))
    return buffers
