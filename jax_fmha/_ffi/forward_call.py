"""The custom call of attention's forward pass."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fmha._extension import FORWARD_TARGET
from jax_fmha._ffi import attention_call, routes, score_tables, scratch
from jax_fmha._ffi.arrangement import Arrangement
from jax_fmha._ffi.custom_call import Result, custom_call
from jax_fmha._ffi.size_switch import switch_on
from jax_fmha._integers import is_symbolic
from jax_fmha._jax.sharding import ResultType
from jax_fmha._problem import Blocks, Inputs, Options
from jax_fmha._xla.quantization import E4M3


def call_forward(
    inputs: Inputs, options: Options, blocks: Blocks | None, types: Sequence[ResultType]
) -> list[jax.Array]:
    if routes.is_short(inputs, options):
        return _call_short(inputs, options, blocks, types)
    parts = _split_kv_parts(inputs, options, Arrangement(inputs, inputs.batch_shape))
    call = functools.partial(_call, inputs, options, blocks, types)
    if parts is None or not is_symbolic(parts):
        return call(parts)
    unsplit = None if inputs.is_dense else 0
    return switch_on(parts, (0, 1), lambda is_split: call(parts if is_split else unsplit))


def call_tangent(
    inputs: Inputs, tangents: Inputs, options: Options, blocks: Blocks | None
) -> list[jax.Array]:
    """The tangents of `out` and `lse`. Those of query, key and value have their primals' shapes."""
    arrangement = Arrangement(inputs, inputs.batch_shape)
    options = dataclasses.replace(options, packing=None)
    is_short = routes.is_short(inputs, options, has_tangents=True)
    arrays, attributes = attention_call.arguments(
        inputs,
        options,
        arrangement,
        blocks,
        score_tables.lower(inputs, options, ()),
        has_lse_low=False,
        has_out_low=False,
        is_short=is_short,
        tangents=tangents,
    )
    results = _state(inputs, options, arrangement)
    if not is_short:
        results.append(_plan(inputs, options, arrangement, 0))
        attributes |= {"parts": np.int32(0), "has_totals": False}
    out, lse, *_ = custom_call(
        FORWARD_TARGET, arrays, results, arrangement.split_rank, **attributes
    )
    out, lse = arrangement.restore(out)[..., : options.value_size(inputs)], arrangement.restore(lse)
    # The others mark a row that sees no key as the forward pass does.
    return [out.astype(options.out_dtype), lse if is_short else jnp.where(lse == -jnp.inf, 0, lse)]


def _call_short(
    inputs: Inputs, options: Options, blocks: Blocks | None, types: Sequence[ResultType]
) -> list[jax.Array]:
    arrangement = Arrangement(inputs, inputs.batch_shape)
    arrays, attributes = attention_call.arguments(
        inputs,
        options,
        arrangement,
        blocks,
        None,
        has_lse_low=False,
        has_out_low=False,
        is_short=True,
    )
    results = [*_state(inputs, options, arrangement), *_max_logit(inputs, options, arrangement)]
    values = custom_call(FORWARD_TARGET, arrays, results, arrangement.split_rank, **attributes)
    (out, lse, *lows), of_heads = options.without_max_logit(types)
    restored = _restored(values, [out, lse, *of_heads], options, arrangement)
    # Their backward pass reads no residuals.
    restored[2:2] = [jnp.zeros(inputs.batch_shape + each.shape, each.dtype) for each in lows]
    return restored


def _state(inputs: Inputs, options: Options, arrangement: Arrangement) -> list[Result]:
    """`out` and `lse`."""
    rows = inputs.query.shape[-3:-1]
    columns = attention_call.padded_size(options.value_size(inputs), inputs)
    out = arrangement.result((*rows, columns), _dtype_to_write(inputs, options))
    return [out, arrangement.result(rows, jnp.float32)]


def _max_logit(inputs: Inputs, options: Options, arrangement: Arrangement) -> list[Result]:
    return [arrangement.result(inputs.query.shape[-2:-1], jnp.float32, 0)] * options.has_max_logit


def _plan(inputs: Inputs, options: Options, arrangement: Arrangement, parts: int) -> Result:
    words = scratch.forward_words(
        shared=arrangement.shared_size,
        sequences=inputs.sequences,
        parts=parts,
        group_heads=inputs.query.shape[-2],
        value_size=attention_call.padded_size(options.value_size(inputs), inputs),
    )
    return arrangement.scratch((words,), jnp.int32)


def _restored(
    values: Sequence[jax.Array],
    types: Sequence[ResultType],
    options: Options,
    arrangement: Arrangement,
) -> list[jax.Array]:
    results = [
        arrangement.restore(array)[..., : result.shape[-1]].astype(result.dtype)
        for array, result in zip(values, types, strict=False)
    ]
    if options.has_max_logit:  # A head that sees nothing keeps `MaxLogits::kNone`.
        results[-1] = jnp.where(results[-1].view(jnp.int32) == -1, -jnp.inf, results[-1])
    return results


def _call(
    inputs: Inputs,
    options: Options,
    blocks: Blocks | None,
    types: Sequence[ResultType],
    parts: int | None,
) -> list[jax.Array]:
    arrangement = Arrangement(inputs, inputs.batch_shape)
    needs_plan = parts is not None or attention_call.needs_row_table(inputs, options)
    out, lse = results = _state(inputs, options, arrangement)
    out_low = [out._replace(dtype=jnp.bfloat16)] * options.has_out_low
    results += [lse] * options.has_low_parts + out_low + _max_logit(inputs, options, arrangement)
    # The portable kernels make a plan in any case.
    buffers = [_plan(inputs, options, arrangement, parts or 0)]
    if tries_float16 := routes.tries_float16(inputs, options):
        buffers.append(attention_call.float16_scratch(inputs, arrangement, is_backward=False))
    o_accum = _o_accum(inputs, options, arrangement)
    lists = attention_call.block_lists(inputs, options, arrangement, blocks, is_backward=False)

    arrays, attributes = attention_call.arguments(
        inputs,
        options,
        arrangement,
        blocks,
        score_tables.lower(inputs, options, None),
        has_lse_low=options.has_low_parts,
        has_out_low=bool(out_low),
    )
    if tries_float16:
        attributes["has_float16_scratch"] = True
    if is_symbolic(parts):
        partitionable = math.prod(arrangement.split_shape)
        parts = scratch.max_split_kv_parts(
            partitionable=partitionable, group_heads=inputs.query.shape[-2]
        )
    values = custom_call(
        FORWARD_TARGET,
        arrays,
        [*results, *buffers, *o_accum, *lists],
        arrangement.split_rank,
        **attributes,
        parts=np.int32((parts or 0) if needs_plan else -1),
        has_totals=bool(o_accum),
    )
    return _restored(values, types, options, arrangement)


def _dtype_to_write(inputs: Inputs, options: Options) -> DTypeLike:
    """What the kernels cannot write is rounded from float32, and so still only once."""
    is_narrow = inputs.query.dtype.itemsize == 1
    possible = (jnp.float16, jnp.bfloat16) if is_narrow else (inputs.query.dtype,)
    return options.out_dtype if options.out_dtype in (*possible, E4M3) else jnp.float32


def _split_kv_parts(inputs: Inputs, options: Options, arrangement: Arrangement) -> int | None:
    """None for a dense call that never uses split-KV, and so needs no plan for it."""
    if options.reproducible:
        return None if inputs.is_dense else 0
    queries, group_heads = inputs.query.shape[-3:-1]
    left = attention_call.left_bound(inputs, options)
    tile_keys = scratch.max_tile_keys(
        queries=queries, keys=inputs.keys, left=left, right=options.right
    )
    sizes = {"queries": queries, "group_heads": group_heads, "tile_keys": tile_keys}
    may_split = 1
    if inputs.is_dense:
        is_tf32 = inputs.query.dtype == jnp.float32 and not routes.tries_float16(inputs, options)
        batch_heads = math.prod(inputs.batch_shape)
        may_split = scratch.dense_may_split_kv(batch_heads=batch_heads, is_tf32=is_tf32, **sizes)
    if may_split == 0:
        return None
    return may_split * scratch.split_kv_parts(
        partitionable=math.prod(arrangement.split_shape), shared=arrangement.shared_size, **sizes
    )


def _o_accum(inputs: Inputs, options: Options, arrangement: Arrangement) -> list[Result]:
    if inputs.query.dtype.itemsize > 1:
        return []
    queries, group_heads, head_size = inputs.query.shape[-3:]
    slots = scratch.o_accum_slots(
        partitionable=math.prod(arrangement.split_shape),
        shared=arrangement.shared_size,
        queries=queries,
        keys=inputs.keys,
        group_heads=group_heads,
        max_head_size=max(head_size, options.value_size(inputs)),
    )
    return [arrangement.scratch((slots, scratch.O_ACCUM_SLOT_WORDS), jnp.float32)] if slots else []
