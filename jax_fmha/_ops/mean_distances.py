"""Each row's mean distance from its keys, by which the slopes' gradient is corrected."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_fmha._ops.forward import forward
from jax_fmha._problem import Cotangents, Request
from jax_fmha._xla.visibility import rows_of


def mean_distances(operands: Cotangents, request: Request) -> jax.Array:
    """The sum of P times the distance, as `[*b, T, G]`, with the kernels.

    That is how fast lse falls as the slope rises. A difference quotient will do, since it only
    multiplies a rounding error.
    """
    inputs, saved, slopes = operands.inputs, operands.saved, operands.inputs.slopes
    assert slopes is not None
    options = dataclasses.replace(
        request.options, out_dtype=inputs.query.dtype, dropout=None, packing=None
    )
    inputs = inputs._replace(value=inputs.value[..., :8], dropout_seeds=None, packed=None)

    def lse_with(slopes: jax.Array) -> jax.Array:
        return forward.with_kernels(inputs._replace(slopes=slopes), options)[1]

    # The step hardly changes P within the slope's reach, but stands out from lse's rounding.
    steeper = slopes + jnp.maximum(
        jnp.abs(slopes) / 256, 1 / (32 * jnp.asarray(inputs.keys, jnp.float32))
    )
    lse = lse_with(slopes) if request.is_part else saved.lse
    distances = (lse - lse_with(steeper)) / (steeper - slopes)[..., None, :]
    # With logits in the millions, it no longer does.
    rows = rows_of(inputs, options)
    edges = rows.first_key, jnp.maximum(rows.end, rows.global_end)
    farthest = jnp.maximum(*(jnp.abs(rows.position - edge) for edge in edges))
    distances = jnp.clip(distances, 0, farthest[..., None].astype(jnp.float32))
    if request.is_part:
        distances *= jnp.exp(lse - saved.lse)
    distances = jnp.where(jnp.isfinite(lse), distances, 0)
    return jnp.broadcast_to(distances, operands.batch_shape + distances.shape[-2:])
