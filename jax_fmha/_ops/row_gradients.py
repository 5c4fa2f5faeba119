"""The gradients that follow from a few numbers for each query row."""

import jax
import jax.numpy as jnp

from jax_fmha._problem import Cotangents, Request
from jax_fmha._xla.visibility import rows_with_gradient


def sink_terms(operands: Cotangents) -> jax.Array:
    """Each row's gradient of its sink, which is a key like any other but for its value of zero."""
    terms = jnp.exp(_log_sink_probs(operands)) * (_dlse(operands) - _delta(operands))
    return jnp.where(rows_with_gradient(operands), terms, 0)


def gradient_of_row_bias(operands: Cotangents, request: Request) -> jax.Array:
    """Of a bias that is the same for all keys."""
    rows, shape = _logit_sums(operands), request.gradient_shape("bias", operands)
    gradient = jnp.broadcast_to(rows, operands.batch_shape + rows.shape[-2:]).mT[..., None]
    return gradient.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)


def slope_correction(operands: Cotangents, row_sums: dict[str, jax.Array]) -> jax.Array:
    """What the slopes' gradient lacks because the forward pass rounded P.

    That error shifts all the gradients of a row's logits, each by its probability. So it shows in
    their sum, and the row's mean distance magnifies it.
    """
    errors, distances = row_sums["logit_sums"] - _logit_sums(operands), row_sums["distances"]
    applies = rows_with_gradient(operands) & (distances != 0)
    return jnp.where(applies, errors * distances, 0).sum(-2)


def corrected_dlse(operands: Cotangents, row_sums: dict[str, jax.Array]) -> jax.Array:
    """With this, a second backward pass is free of that error in all its gradients."""
    errors = row_sums["logit_sums"] - _logit_sums(operands)
    return _dlse(operands) - jnp.where(
        rows_with_gradient(operands) & jnp.isfinite(errors), errors, 0
    )


def _logit_sums(operands: Cotangents) -> jax.Array:
    """With the sink's, the gradients of a row's logits add up to lse's."""
    rows = _dlse(operands)
    if operands.inputs.sinks is not None:
        # Subtracting `sink_terms` would leave only rounding where the sink has all the mass.
        logs = _log_sink_probs(operands)
        rows = jnp.exp(logs) * _delta(operands) - jnp.expm1(logs) * rows
    return jnp.where(rows_with_gradient(operands), rows, 0)


def _log_sink_probs(operands: Cotangents) -> jax.Array:
    assert operands.inputs.sinks is not None
    lse = operands.saved.lse
    # Callers drop the empty rows, but NaN there would reach a ring's second derivatives.
    lse = jnp.where(lse == -jnp.inf, 0, lse)
    return operands.inputs.sinks[..., None, :] - lse - operands.saved.lse_low


def _delta(operands: Cotangents) -> jax.Array:
    out, _, _, out_low = operands.saved
    out = out.astype(jnp.float32) + (0 if out_low is None else out_low.astype(jnp.float32))
    dout = operands.dout.astype(jnp.float32)
    return (out * jnp.where((out == 0) & ~jnp.isfinite(dout), 0, dout)).sum(-1)


def _dlse(operands: Cotangents) -> jax.Array | float:
    return 0.0 if operands.dlse is None else operands.dlse
