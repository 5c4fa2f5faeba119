"""The custom calls of top-k attention. cc/ffi/decode_sparse.cc is the other side."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._extension import SPARSE_BACKWARD_TARGET, SPARSE_FORWARD_TARGET
from jax_fmha._ffi import attention_call, forward_results, routes, scratch
from jax_fmha._ffi.arrangement import Arrangement
from jax_fmha._ffi.attention_call import padded, padded_size
from jax_fmha._ffi.custom_call import Operand, Result, custom_call
from jax_fmha._ffi.serving_call import ServingCall
from jax_fmha._integers import is_symbolic, minimum
from jax_fmha._jax.sharding import ResultType
from jax_fmha._problem import Cotangents, Inputs, Options, Request, ScoreMod
from jax_fmha._xla.key_lists import with_masks_in_lists
from jax_fmha._xla.quantization import E4M3, rounded, widened


def forward(inputs: Inputs, options: Options, types: Sequence[ResultType]) -> list[jax.Array]:
    """`types` leave out the pools that it updates, which it gives last."""
    inputs, options = with_masks_in_lists(inputs, options)
    if inputs.query.dtype.itemsize == 1:
        query = widened(inputs.query, inputs.query_scales, inputs.batch_rank, jnp.float32)
        inputs = inputs._replace(query=query.astype(jnp.bfloat16), query_scales=None)
    if options.out_dtype == E4M3:
        wide = dataclasses.replace(options, out_dtype=np.dtype(np.float32))
        types = [types[0]._replace(dtype=np.float32), *types[1:]]
        exact, *others = forward(inputs._replace(out_scales=None), wide, types)
        if inputs.out_scales is not None:
            exact /= inputs.out_scales[..., None, :, None]
        return [rounded(exact, E4M3), *others]

    arrangement = Arrangement(inputs, inputs.batch_shape)
    out, lse = results = forward_results.state(inputs, options, arrangement)
    has_out_low = options.has_out_low and out.dtype == inputs.query.dtype
    results += [lse] * options.has_low_parts + [out._replace(dtype=jnp.bfloat16)] * has_out_low
    results += [
        _resolved_lists(inputs, options, arrangement),
        _partials(inputs, options, arrangement),
    ]
    operands, attributes = _arguments(inputs, options, arrangement, has_out_low=has_out_low)
    serving = None if inputs.page_table is None else ServingCall(inputs, options, arrangement)
    aliases = None if serving is None else serving.extend(operands, results, attributes)
    values = custom_call(
        SPARSE_FORWARD_TARGET, operands, results, arrangement.split_rank, aliases, **attributes
    )
    restored = [
        arrangement.restore(array)[..., : result.shape[-1]].astype(result.dtype)
        for array, result in zip(values, types, strict=False)
    ]
    return [*restored, *([] if serving is None else serving.updated_pools(values))]


def backward(operands: Cotangents, request: Request, *, wide: bool) -> dict[str, jax.Array]:
    """dQ, dK and dV, by the inputs' names. They are in float32 if `wide`, or need more work."""
    inputs, options = operands.inputs, dataclasses.replace(request.options, has_low_parts=True)
    arrangement, dtype = Arrangement(inputs, operands.batch_shape), inputs.query.dtype
    rows, head_size = inputs.query.shape[-3:-1], inputs.query.shape[-1]
    sizes = {"query": head_size, "key": head_size}
    if options.packing != "latent":
        sizes["value"] = options.value_size(inputs)

    def gradient(name: str) -> Result:
        is_query = name == "query"
        is_wide = wide or (is_query and inputs.scale is not None)
        shape = (*(rows if is_query else (inputs.keys,)), padded_size(sizes[name], inputs))
        return arrangement.result(shape, jnp.float32 if is_wide else dtype)

    out, lse, lse_low, out_low = operands.saved
    if out.dtype != dtype or out_low is None:
        out, out_low = _high_and_low(out.astype(jnp.float32), dtype)
    out, out_low, dout = (padded(x, inputs) for x in (out, out_low, operands.dout.astype(dtype)))
    arrays, attributes = _arguments(inputs, options, arrangement, has_out_low=True)
    saved = out, lse, lse_low, out_low, dout, operands.dlse
    arrays += [arrangement.operand(array) for array in saved if array is not None]
    if has_pairs := routes.sorts_pairs_by_block(inputs, options):
        arrays += [arrangement.operand(array, 0) for array in _pairs_by_block(inputs)]
    words = scratch.dkv_accum_row_words(
        sizes=list(sizes.values())[1:], reproducible=options.reproducible
    )
    buffers = [
        arrangement.scratch((arrangement.shared_size, *rows, 4), jnp.float32),
        arrangement.scratch((arrangement.shared_size, inputs.keys, words), jnp.float32),
        _resolved_lists(inputs, options, arrangement),
    ]
    values = custom_call(
        SPARSE_BACKWARD_TARGET,
        arrays,
        [*map(gradient, sizes), *buffers],
        arrangement.split_rank,
        **attributes,
        has_lse_gradient=operands.dlse is not None,
        has_pairs=has_pairs,
    )
    gradients = {
        name: arrangement.restore(array)[..., :size]
        for (name, size), array in zip(sizes.items(), values, strict=False)
    }
    return {"value": jnp.zeros_like(gradients["key"])} | gradients  # No latent's value is read.


def _arguments(
    inputs: Inputs, options: Options, arrangement: Arrangement, *, has_out_low: bool
) -> tuple[list[Operand], dict[str, Any]]:
    """The cap and the slopes have places of their own, where they need no row table."""
    assert inputs.key_indices is not None
    operands, attributes = attention_call.arguments(
        inputs._replace(slopes=None),
        dataclasses.replace(options, score_mod=ScoreMod()),
        arrangement,
        None,
        None,
        has_lse_low=options.has_low_parts,
        has_out_low=has_out_low,
    )
    operands.append(arrangement.lists(inputs.key_indices))
    if inputs.slopes is not None:
        operands.append(arrangement.operand(inputs.slopes, 0))
    return operands, attributes | {
        "block_size": np.int64(options.block_size),
        "lists_soft_cap": np.float32(options.score_mod.soft_cap or 0),
        "has_slopes": inputs.slopes is not None,
    }


def _positions(inputs: Inputs, options: Options) -> int:
    assert inputs.key_indices is not None
    return inputs.key_indices.shape[-1] * minimum(options.block_size, inputs.keys)


def _resolved_lists(inputs: Inputs, options: Options, arrangement: Arrangement) -> Result:
    """Its axes stay apart, since a product of symbolic sizes is computed in int32."""
    if not routes.has_wide_latents(inputs, options):
        return arrangement.scratch((1,), jnp.int32)
    words = scratch.resolved_list_words(positions=_positions(inputs, options))
    shape = arrangement.shared_size, inputs.query.shape[-3], words
    return arrangement.scratch(shape, jnp.int32)


def _partials(inputs: Inputs, options: Options, arrangement: Arrangement) -> Result:
    queries, group_heads = inputs.query.shape[-3:-1]
    splits = 0
    if not (options.reproducible or options.has_low_parts or is_symbolic(group_heads)):
        splits = scratch.list_splits(
            lists=math.prod(inputs.batch_shape) * queries,
            group_heads=group_heads,
            positions=_positions(inputs, options),
        )
    words = scratch.list_partial_words(
        rows=arrangement.shared_size * queries * group_heads,
        value_size=padded_size(options.value_size(inputs), inputs),
    )
    return arrangement.scratch((splits * words + 4,), jnp.float32)


def _high_and_low(out: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    # XLA would drop a conversion there and back.
    high = lax.reduce_precision(out, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return high.astype(dtype), (out - high).astype(jnp.bfloat16)


def _pairs_by_block(inputs: Inputs) -> Sequence[jax.Array]:
    """`PairsByBlock`, as two arrays `[*b, T * M]`."""
    assert inputs.key_indices is not None
    rank, entries = inputs.batch_rank, inputs.key_indices
    tokens = lax.broadcasted_iota(jnp.int32, entries.shape, rank)
    # Not a bitcast, which XLA folds wrongly on a transposed constant.
    blocks, tokens = lax.sort_key_val(
        lax.collapse(entries.astype(jnp.uint32), rank), lax.collapse(tokens, rank)
    )
    return blocks.astype(jnp.int32), tokens
