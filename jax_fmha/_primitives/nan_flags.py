"""Carries the NaN that int8 cannot hold to the rows that see it, as their query scales."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_fmha._problem import Inputs, Options, Scales
from jax_fmha._varying import vary_together
from jax_fmha._xla.quantization import by_token

Attend = Callable[[Inputs, Options], Sequence[jax.Array]]


def with_nan_in_scales(attend: Attend, inputs: Inputs, options: Options) -> Inputs:
    """The same call without flags. `attend` is the forward pass."""
    query_nans, key_nans = inputs.query_nans, inputs.key_nans
    if query_nans is None and key_nans is None:
        return inputs
    inputs = inputs._replace(query_nans=None, key_nans=None)
    is_nan = _no_rows(inputs)
    if query_nans is not None:
        is_nan |= query_nans[..., 0]
    if key_nans is not None:
        is_nan |= _rows_seeing(attend, inputs, options, key_nans)
    assert inputs.query_scales is not None
    scales = by_token(inputs.query_scales, inputs.batch_rank, inputs.query.shape[-3])
    return inputs._replace(query_scales=Scales(jnp.where(is_nan, jnp.nan, scales), 1))


def _no_rows(inputs: Inputs) -> jax.Array:
    return jnp.zeros((*inputs.batch_shape, *inputs.query.shape[-3:-1]), bool)


def _rows_seeing(attend: Attend, inputs: Inputs, options: Options, flags: jax.Array) -> jax.Array:
    """`bool[*b, T, G]`. Attention itself knows every mask, so it runs on keys of one column."""
    inputs = inputs._replace(query_scales=None, key_scales=None, value_scales=None, out_scales=None)

    def probe() -> jax.Array:
        key = jnp.where(flags, jnp.nan, 0).astype(jnp.bfloat16)
        query, key = vary_together(jnp.ones((*inputs.query.shape[:-1], 1), key.dtype), key)
        narrow = inputs._replace(query=query, key=key, value=key)
        return jnp.isnan(attend(narrow, dataclasses.replace(options, out_dtype=key.dtype))[1])

    def nothing() -> jax.Array:
        return vary_together(_no_rows(inputs), flags)[0]

    return jax.lax.cond(flags.any(), probe, nothing)
