"""The maximum that a softmax subtracts, with its derivative.

That term's gradient is zero but for rounding. It cancels the rounding in the largest logit's
gradient, which beside an attention sink is a small difference of large terms.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Reduction = Callable[[jax.Array], jax.Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def peak_over(maximum: Reduction, add: Reduction, logits: jax.Array) -> jax.Array:
    """`maximum(logits)`. Both reductions' results must broadcast against `logits`."""
    return maximum(logits)


@peak_over.defjvp
def _peak_jvp(maximum: Reduction, add: Reduction, primals: Any, tangents: Any) -> Any:
    peak = peak_over(maximum, add, *primals)
    is_peak = (primals[0] == peak) & jnp.isfinite(peak)
    # XLA may work the logits out twice and round them differently, so that none equals the peak.
    count = jnp.maximum(add(is_peak.astype(peak.dtype)), 1)
    return peak, add(jnp.where(is_peak, tangents[0], 0)) / count


def peak_along(axis: int, logits: jax.Array) -> jax.Array:
    """It keeps the axis."""
    maximum = functools.partial(jnp.max, axis=axis, keepdims=True, initial=-jnp.inf)
    return peak_over(maximum, functools.partial(jnp.sum, axis=axis, keepdims=True), logits)
