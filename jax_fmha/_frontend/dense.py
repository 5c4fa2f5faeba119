"""The arguments of dense attention, which its packed and ring forms share."""

import dataclasses
from typing import Any

import jax

from jax_fmha import _quantized
from jax_fmha._frontend import arguments, token_shards
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.attend import Form, attend, check_agreement, returned
from jax_fmha._frontend.options import Given
from jax_fmha._jax import sharding
from jax_fmha._parallel.shards import Shards
from jax_fmha._problem import Inputs


def checked_inputs(query: Any, key: Any, value: Any) -> Inputs:
    query, query_scales = _quantized.operand("query", query, ("T", "N", "D"))
    key, key_scales = _quantized.operand("key", key, ("S", "K", "D"))
    value, value_scales = _quantized.operand("value", value, ("S", "K", "Dv"))
    if key.shape[:-3] != query.shape[:-3]:
        raise ValueError(
            f"key [*B, S, K, D] must have the batch axes of query {query.shape}, "
            f"but has shape {key.shape}"
        )
    check_agreement(query, key, value, ("key", "value"))
    return Inputs(
        query,
        key,
        value,
        query_scales=query_scales,
        key_scales=key_scales,
        value_scales=value_scales,
    )


def dense_attention(inputs: Inputs, form: Form, given: Given, shards: Shards | None = None) -> Any:
    """`inputs` holds the checked query, key and value, or with `shards` one device's."""
    batch, (queries, heads, _) = inputs.query.shape[:-3], inputs.query.shape[-3:]
    keys, devices = inputs.key.shape[-3], 1 if shards is None else shards.size
    return_lse = arguments.flag("return_lse", given.return_lse)
    return_residual = arguments.flag("return_residual", given.return_residual)
    if return_lse and return_residual:
        raise ValueError("return_lse and return_residual are both True, but at most one may be")

    def per_batch(name: str, values: Any, *bounds: int) -> jax.Array | None:
        if values is None:
            return None
        return arguments.per_batch(name, arguments.integers(name, values, *bounds), batch)

    def of_all_keys(ids: jax.Array) -> jax.Array:
        if shards is None:
            return sharding.whole_along(ids, -1)
        return jax.lax.all_gather(ids, shards.axis_name, axis=ids.ndim - 1, tiled=True)

    position, positions = 0, None
    if given.first_query_position is None or arguments.is_integer(given.first_query_position):
        position = int(arguments.host_integers("first_query_position", given.first_query_position))
    else:
        positions = per_batch("first_query_position", given.first_query_position)
    rows, pairs = (*batch, queries), (*batch, heads, queries, keys)
    query_segments, key_segments = option_checks.segment_ids(
        given.segment_ids, rows, (*batch, keys), of_all_keys
    )
    range_starts, range_ends = option_checks.key_ranges(given.key_ranges, rows)
    global_keys = option_checks.global_keys(given.global_keys, batch)

    inputs = inputs._replace(
        query_lengths=per_batch("query_seq_lengths", given.query_seq_lengths, 0, queries * devices),
        key_lengths=per_batch(
            "key_value_seq_lengths", given.key_value_seq_lengths, 0, keys * devices
        ),
        first_query_position=positions,
        query_segments=query_segments,
        key_segments=key_segments,
        range_starts=range_starts,
        range_ends=range_ends,
        global_keys=None if global_keys is None else global_keys[..., None],
        mask=option_checks.dense_mask(given.mask, pairs),
        bias=option_checks.dense_bias(given.bias, pairs),
    )
    inputs, form, given = token_shards.prepared(inputs, form, given)
    results = attend(inputs, dataclasses.replace(form, first_query_position=position), given)
    if return_residual:
        dtype = _quantized.out_dtype(None, inputs.query)
        results[1] = jax.lax.stop_gradient(results[1]).astype(dtype)
    return returned(results, return_lse or return_residual)
