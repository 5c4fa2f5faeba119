"""The maximum that a softmax subtracts, with the derivative of the log-sum-exp.

A softmax does not depend on its shift, so any derivative is right, and the shift's gradient is zero
but for rounding. This one spreads that over the logits by their weights, which cancels the rounding
in their gradients. An attention sink's is a small difference of large terms.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Reduction = Callable[[jax.Array], jax.Array]


def _weights(logits: jax.Array, peak: jax.Array) -> jax.Array:
    """XLA may work the logits out twice and round them differently, so some may pass the peak."""
    return lax.stop_gradient(jnp.nan_to_num(jnp.exp(jnp.minimum(logits - peak, 0))))


def _weighted(weights: jax.Array, tangents: jax.Array) -> jax.Array:
    return jnp.where(weights > 0, weights * tangents, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def peak_over(maximum: Reduction, add: Reduction, logits: jax.Array) -> jax.Array:
    """`maximum(logits)`. Both reductions' results must broadcast against `logits`."""
    return maximum(logits)


@peak_over.defjvp
def _peak_over_jvp(maximum: Reduction, add: Reduction, primals: Any, tangents: Any) -> Any:
    peak = peak_over(maximum, add, *primals)
    weights = _weights(primals[0], peak)
    return peak, add(_weighted(weights, tangents[0])) / jnp.maximum(add(weights), 1)


@jax.custom_jvp
def raised_peak(old_peak: jax.Array, old_total: jax.Array, logits: jax.Array) -> jax.Array:
    """The same for an online softmax, whose next block of `logits` lies along the last axis."""
    return jnp.maximum(old_peak, logits.max(-1))


@raised_peak.defjvp
def _raised_peak_jvp(primals: Any, tangents: Any) -> Any:
    old_peak, old_total, logits = primals
    peak = raised_peak(*primals)
    old_weight = _weights(old_peak, peak) * lax.stop_gradient(old_total)
    weights = _weights(logits, peak[..., None])
    total = jnp.maximum(old_weight + weights.sum(-1), 1)
    return peak, (
        _weighted(old_weight, tangents[0]) + _weighted(weights, tangents[2]).sum(-1)
    ) / total
