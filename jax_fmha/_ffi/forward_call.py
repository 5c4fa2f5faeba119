"""The custom call of attention's forward pass."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fmha._extension import FORWARD_TARGET
from jax_fmha._ffi import attention_call, score_tables, scratch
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
    parts = _split_kv_parts(inputs, options, Arrangement(inputs, inputs.batch_shape))
    call = functools.partial(_call, inputs, options, blocks, types)
    if parts is None or not is_symbolic(parts):
        return call(parts)
    unsplit = None if inputs.is_dense else 0
    return switch_on(parts, (0, 1), lambda is_split: call(parts if is_split else unsplit))


def _call(
    inputs: Inputs,
    options: Options,
    blocks: Blocks | None,
    types: Sequence[ResultType],
    parts: int | None,
) -> list[jax.Array]:
    rows, value_size = inputs.query.shape[-3:-1], options.value_size(inputs)
    padded_size = attention_call.padded_size(value_size, inputs)
    dtype = _dtype_to_write(inputs, options)
    arrangement = Arrangement(inputs, inputs.batch_shape)
    needs_plan = parts is not None or attention_call.needs_row_table(inputs, options)
    # The portable kernels make a plan in any case.
    words = scratch.forward_words(
        shared=arrangement.shared_size,
        sequences=inputs.sequences,
        parts=parts or 0,
        group_heads=rows[1],
        value_size=padded_size,
    )
    o_accum = _o_accum(inputs, options, arrangement)
    out_low = [arrangement.result((*rows, padded_size), jnp.bfloat16)] * options.has_out_low
    lse = arrangement.result(rows, jnp.float32)
    results = [arrangement.result((*rows, padded_size), dtype), lse]
    results += [lse] * options.has_low_parts + out_low
    lists = attention_call.block_lists(inputs, options, arrangement, blocks, is_backward=False)

    has_function = options.score_mod.function is not None
    arrays, attributes = attention_call.arguments(
        inputs,
        options,
        arrangement,
        blocks,
        score_tables.lower(inputs, options, None) if has_function else None,
        has_lse_low=options.has_low_parts,
        has_out_low=bool(out_low),
    )
    if is_symbolic(parts):
        partitionable = math.prod(arrangement.split_shape)
        parts = scratch.max_split_kv_parts(partitionable=partitionable, group_heads=rows[1])
    values = custom_call(
        FORWARD_TARGET,
        arrays,
        [*results, arrangement.scratch((words,), jnp.int32), *o_accum, *lists],
        arrangement.split_rank,
        **attributes,
        parts=np.int32((parts or 0) if needs_plan else -1),
        has_totals=bool(o_accum),
    )
    return [
        arrangement.restore(array)[..., : result.shape[-1]].astype(result.dtype)
        for array, result in zip(values, types, strict=False)
    ]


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
    batch_heads = math.prod(inputs.batch_shape)
    may_split = (
        scratch.dense_may_split_kv(batch_heads=batch_heads, **sizes) if inputs.is_dense else 1
    )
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
