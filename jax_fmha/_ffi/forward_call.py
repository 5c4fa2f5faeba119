"""The custom call of attention's forward pass."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._extension import FORWARD_TARGET
from jax_fmha._ffi import (
    attention_call,
    forward_results,
    routes,
    score_tables,
    scratch,
    short_call,
    sparse_call,
)
from jax_fmha._ffi.arrangement import Arrangement
from jax_fmha._ffi.custom_call import Result, custom_call
from jax_fmha._ffi.serving_call import ServingCall
from jax_fmha._ffi.size_switch import switch_on
from jax_fmha._integers import is_symbolic
from jax_fmha._jax.sharding import ResultType
from jax_fmha._problem import Blocks, Inputs, Options


def call_forward(
    inputs: Inputs, options: Options, blocks: Blocks | None, types: Sequence[ResultType]
) -> list[jax.Array]:
    if inputs.key_indices is not None:
        return sparse_call.forward(inputs, options, types)
    if routes.is_short(inputs, options, "training" if options.has_low_parts else "inference"):
        return short_call.forward(inputs, options, blocks)
    arrangement, serving = Arrangement(inputs, inputs.batch_shape), None
    parts = _split_kv_parts(inputs, options, arrangement)
    if inputs.page_table is not None:
        serving = ServingCall(inputs, options, arrangement)
        inputs, options = serving.for_families()
        parts = 0 if serving.decodes_all else parts
    call = functools.partial(_call, inputs, options, arrangement, serving, blocks, types)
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
    if routes.is_short(inputs, options, "tangent"):
        return short_call.tangent(inputs, tangents, options, blocks)
    arrays, attributes = attention_call.arguments(
        inputs,
        options,
        arrangement,
        blocks,
        score_tables.lower(inputs, options, ()),
        has_lse_low=False,
        has_out_low=False,
        tangents=tangents,
    )
    results = forward_results.state(inputs, options, arrangement)
    results.append(_plan(inputs, options, arrangement, 0))
    attributes |= {"parts": np.int32(0), "has_totals": False}
    out, lse, *_ = custom_call(
        FORWARD_TARGET, arrays, results, arrangement.split_rank, **attributes
    )
    out, lse = arrangement.restore(out)[..., : options.value_size(inputs)], arrangement.restore(lse)
    # The kernels mark a row that sees no key as the forward pass does.
    return [out.astype(options.out_dtype), jnp.where(lse == -jnp.inf, 0, lse)]


def _plan(inputs: Inputs, options: Options, arrangement: Arrangement, parts: int) -> Result:
    words = scratch.forward_words(
        shared=arrangement.shared_size,
        sequences=inputs.sequences,
        parts=parts,
        group_heads=inputs.query.shape[-2],
        value_size=attention_call.padded_size(options.value_size(inputs), inputs),
    )
    return arrangement.scratch((words,), jnp.int32)


def _call(
    inputs: Inputs,
    options: Options,
    arrangement: Arrangement,
    serving: ServingCall | None,
    blocks: Blocks | None,
    types: Sequence[ResultType],
    parts: int | None,
) -> list[jax.Array]:
    """`types` leave out the pools that it updates, which it gives last."""
    needs_plan = parts is not None or attention_call.needs_row_table(inputs, options)
    out, lse = results = forward_results.state(inputs, options, arrangement)
    out_low = [out._replace(dtype=jnp.bfloat16)] * options.has_out_low
    results += (
        [lse] * options.has_low_parts
        + out_low
        + forward_results.max_logit(inputs, options, arrangement)
    )
    # The portable kernels make a plan in any case.
    fixed_parts = 0 if serving is None else serving.fixed_split_parts()
    buffers = [_plan(inputs, options, arrangement, parts or fixed_parts)]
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
    results += [*buffers, *o_accum, *lists]
    aliases = None if serving is None else serving.extend(arrays, results, attributes)
    values = custom_call(
        FORWARD_TARGET,
        arrays,
        results,
        arrangement.split_rank,
        aliases,
        **attributes,
        parts=np.int32((parts or 0) if needs_plan else -1),
        has_totals=bool(o_accum),
    )
    restored = [
        arrangement.restore(array)[..., : result.shape[-1]].astype(result.dtype)
        for array, result in zip(values, types, strict=False)
    ]
    of_rows, max_logit = options.without_max_logit(restored)
    pools = [] if serving is None else serving.updated_pools(values)
    return [*of_rows, *map(forward_results.decoded_max_logit, max_logit), *pools]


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
