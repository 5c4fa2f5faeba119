"""The online softmax over blocks of keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_fmha._problem import Inputs, Options, working_dtype
from jax_fmha._varying import vary_together
from jax_fmha._xla.confinement import finite_part, with_finite_cotangent
from jax_fmha._xla.zeros import zeros_with_derivative


class State(NamedTuple):
    """The softmax over the keys so far: `weighted / total` is the output."""

    peak: jax.Array  # [*b, T, G]
    total: jax.Array  # [*b, T, G]
    weighted: jax.Array  # [*b, T, G, Dv]


def empty_state(rows: tuple[int, ...], value_size: int, query: jax.Array) -> State:
    dtype = working_dtype(query.dtype)
    state = State(
        jnp.full(rows, -jnp.inf, dtype),
        jnp.zeros(rows, dtype),
        jnp.zeros((*rows, value_size), dtype),
    )
    return State(*vary_together(*state, query)[:-1])


def precision_of(inputs: Inputs) -> DTypeLike:
    """The `input_dtype` of the functions below. Scales make 8-bit inputs as wide as their sums."""
    return working_dtype(inputs.query.dtype) if inputs.has_8_bit_keys else inputs.query.dtype


def product(
    subscripts: str, left: jax.Array, right: jax.Array, input_dtype: DTypeLike
) -> jax.Array:
    dtype = working_dtype(input_dtype)
    # HIGH is enough to multiply 16-bit inputs exactly.
    precision = lax.Precision.HIGHEST if input_dtype == dtype else lax.Precision.HIGH
    return jnp.einsum(subscripts, left.astype(dtype), right.astype(dtype), precision=precision)


def absorb(
    state: State,
    logits: jax.Array,
    value: jax.Array,
    dropout_factors: jax.Array | None = None,
    *,
    confines_nan: bool,
) -> State:
    """Takes `logits [*b, T, G, S]`, with -inf for hidden pairs, and `value [*b, S, Dv]`."""
    state, weights = _raised_to(state, logits)
    if dropout_factors is not None:
        weights *= dropout_factors

    def weigh(weights: jax.Array, value: jax.Array) -> jax.Array:
        # At full precision: the gradients are what is left when this cancels against the total.
        return product("...tgs,...sd->...tgd", weights, value, weights.dtype)

    if not confines_nan:
        return state._replace(weighted=state.weighted + weigh(weights, value))
    visible, (value, marks) = logits != -jnp.inf, finite_part(value.astype(weights.dtype))
    weighted = with_finite_cotangent(weigh(jnp.where(visible, weights, 0), value))
    weighted += jnp.where(visible, marks[..., None, None, :], 0).sum(-1, keepdims=True)
    return state._replace(weighted=state.weighted + weighted)


def _raised_to(state: State, logits: jax.Array) -> tuple[State, jax.Array]:
    """Gives the weights of `logits`, and the state with them in its total."""
    peak = lax.stop_gradient(jnp.maximum(state.peak, logits.max(-1)))
    shift = jnp.where(peak == -jnp.inf, 0, peak)
    weights, shrink = jnp.exp(logits - shift[..., None]), jnp.exp(state.peak - shift)
    total = state.total * shrink + weights.sum(-1)
    # A softmax does not depend on its shift, whose gradient is thus only rounding. If the shift has
    # the derivative of the log-sum-exp, that cancels the rounding in an attention sink's gradient.
    zero = zeros_with_derivative(jnp.log(jnp.where(total == 0, 1, total)))
    weights, shrink = weights * jnp.exp(-zero)[..., None], shrink * jnp.exp(-zero)
    total = state.total * shrink + weights.sum(-1)
    return State(peak + zero, total, state.weighted * shrink[..., None]), weights


def finish(state: State, options: Options, sinks: jax.Array | None = None) -> tuple[jax.Array, ...]:
    """Gives `out` and `lse`, and its low part if the options have low parts."""
    # Cutting an empty row off also keeps NaN in its cotangents from the keys.
    saw_nothing = state.total == 0
    if sinks is not None:
        state = state._replace(total=jnp.where(saw_nothing, 0, state.total))
        state, _ = _raised_to(state, sinks[..., None])
    is_empty = state.total == 0
    total = jnp.where(is_empty, 1, state.total)
    out = jnp.where(saw_nothing[..., None], 0, state.weighted / total[..., None])
    lse, lse_low = split_sum(jnp.where(is_empty, -jnp.inf, state.peak), jnp.log(total))
    return out.astype(options.out_dtype), lse, *[lse_low] * options.has_low_parts


def split_sum(large: jax.Array, small: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Their sum in float32, and what its rounding lost, which is finite and has no derivative."""
    high = (large + small).astype(jnp.float32)
    low = jnp.where(jnp.isfinite(high), large - high + small, 0)
    return high, lax.stop_gradient(low).astype(jnp.float32)
