"""Combines attention states by their log-sum-exp, as split-KV does."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._problem import Residuals
from jax_fmha._xla.offsets import count_up_to
from jax_fmha._xla.zeros import zeros_with_derivative

State = tuple[jax.Array, jax.Array]
Reduction = Callable[[jax.Array], jax.Array]


def max_lse_over(maximum: Reduction, add: Reduction, lses: jax.Array) -> jax.Array:
    """`maximum(lses)`, with the derivative of their log-sum-exp. Both must broadcast to `lses`.

    A merge does not depend on its shift, whose gradient is thus zero but for rounding. Spread over
    the parts by their weights, it cancels the rounding in theirs. Beside an attention sink, the
    heaviest part's gradient is a small difference of large terms.
    """
    max_lse = maximum(lax.stop_gradient(lses))
    total = add(jnp.exp(lses - jnp.where(max_lse == -jnp.inf, 0, max_lse)))
    return max_lse + zeros_with_derivative(jnp.log(jnp.where(total == 0, 1, total)))


def weighted_mean(
    outs: jax.Array, lses: jax.Array, maximum: Reduction, add: Reduction, spread: Reduction
) -> tuple[jax.Array, jax.Array]:
    """Merges `outs [..., D]` and `lses [...]`, whatever holds the parts: an axis or a mesh.

    `maximum` and `add` reduce over each result's parts, and `spread` gives each part its result's
    value. An empty part has no effect and gets no gradient, even if its output is NaN. `maximum` is
    differentiated, for the reason in `max_lse_over`.
    """
    max_lse = maximum(lses)
    shift = jnp.where(max_lse == -jnp.inf, 0, max_lse)
    weights = jnp.exp(lses - spread(shift))
    outs = jnp.where((lses == -jnp.inf)[..., None], 0, outs)
    total = add(weights)
    divisor = jnp.where(total == 0, 1, total)
    out = add(weights[..., None] * outs) / divisor[..., None]
    return out, jnp.where(total == 0, -jnp.inf, shift + jnp.log(divisor))


def combine_stacked(outs: jax.Array, lses: jax.Array | None) -> tuple[jax.Array, ...]:
    """`outs [*b, P, D]` and `lses [*b, P]` give `[*b, 1, D]` and `[*b, 1]`. None asks for a sum."""
    axis = outs.ndim - 2
    add = functools.partial(jnp.sum, axis=axis, keepdims=True)
    if lses is None:
        return (add(outs),)
    maximum = functools.partial(jnp.max, axis=axis, keepdims=True, initial=-jnp.inf)
    max_lse = functools.partial(max_lse_over, maximum, add)
    return weighted_mean(outs, lses, max_lse, add, lambda values: values)


def combine_groups(
    outs: jax.Array, lses: jax.Array | None, offsets: jax.Array
) -> tuple[jax.Array, ...]:
    """The same for the groups of parts that `offsets [*b, R + 1]` mark, giving `R` rows."""
    if lses is None:
        return (jnp.vectorize(_sum_groups, signature="(p,d),(o)->(r,d)")(outs, offsets),)
    return jnp.vectorize(_merge_groups, signature="(p,d),(p),(o)->(r,d),(r)")(outs, lses, offsets)


def _reduction(reduce: Any, parts: int, offsets: jax.Array) -> tuple[Reduction, jax.Array]:
    """Also returns each part's group. For a part in none it is out of range, so it is dropped."""
    count = offsets.size - 1
    indices = jnp.arange(parts, dtype=offsets.dtype)
    groups = count_up_to(offsets, indices) - 1
    groups = jnp.where(groups < 0, count, groups)
    return functools.partial(reduce, segment_ids=groups, num_segments=count), groups


def _sum_groups(outs: jax.Array, offsets: jax.Array) -> jax.Array:
    add, _ = _reduction(jax.ops.segment_sum, outs.shape[0], offsets)
    return add(outs)


def _merge_groups(
    outs: jax.Array, lses: jax.Array, offsets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    add, groups = _reduction(jax.ops.segment_sum, outs.shape[0], offsets)
    maximum, _ = _reduction(jax.ops.segment_max, outs.shape[0], offsets)
    lses = jnp.where(groups < offsets.size - 1, lses, -jnp.inf)
    return weighted_mean(outs, lses, maximum, add, lambda values: jnp.pad(values, (0, 1))[groups])


def combine_two(first: Residuals, second: Residuals) -> Residuals:
    """In the first's dtype. It is elementwise, so it suits arrays of any layout.

    The result's `lse` is the larger of the two, and its low part has all the rest.
    """
    second = jax.tree.map(lambda array: array.astype(first.out.dtype), second)
    max_lse = jnp.maximum(first.lse, second.lse)
    is_empty = max_lse == -jnp.inf
    logs = [each.lse - jnp.where(is_empty, 0, max_lse) + each.lse_low for each in (first, second)]
    low = jnp.where(is_empty, 0, jnp.logaddexp(*logs))
    weight, other_weight = (jnp.exp(each - low)[..., None] for each in logs)
    # A rounded total leaves weights that do not quite add up to one.
    both = weight + other_weight
    out = (weight * first.out + other_weight * second.out) / jnp.where(both == 0, 1, both)
    return Residuals(out, max_lse, low)


def share_of(part: Residuals, whole: Residuals) -> State:
    """What has the same derivative by `part` as `whole` has, if that was merged from it."""
    is_empty = part.lse == -jnp.inf
    log = part.lse - jnp.where(is_empty, 0, whole.lse) + (part.lse_low - whole.lse_low)
    weight = jnp.exp(jnp.where(is_empty, -jnp.inf, log))
    return weight[..., None].astype(part.out.dtype) * (part.out - whole.out), weight
