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
    """The softmax over the keys so far: `acc / row_sum` is the output."""

    row_max: jax.Array  # [*b, T, G]
    row_sum: jax.Array  # [*b, T, G]
    acc: jax.Array  # [*b, T, G, Dv]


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


def update(
    state: State,
    logits: jax.Array,
    value: jax.Array,
    dropout_factors: jax.Array | None = None,
    *,
    confines_nan: bool,
) -> State:
    """Takes `logits [*b, T, G, S]`, with -inf for hidden pairs, and `value [*b, S, Dv]`."""
    state, probs = _online_softmax(state, logits)
    if dropout_factors is not None:
        probs *= dropout_factors

    def pv(probs: jax.Array, value: jax.Array) -> jax.Array:
        # At full precision: the gradients are what is left when this cancels against the row sum.
        return product("...tgs,...sd->...tgd", probs, value, probs.dtype)

    if not confines_nan:
        return state._replace(acc=state.acc + pv(probs, value))
    visible, (value, marks) = logits != -jnp.inf, finite_part(value.astype(probs.dtype))
    acc = with_finite_cotangent(pv(jnp.where(visible, probs, 0), value))
    acc += jnp.where(visible, marks[..., None, None, :], 0).sum(-1, keepdims=True)
    return state._replace(acc=state.acc + acc)


def _online_softmax(state: State, logits: jax.Array) -> tuple[State, jax.Array]:
    """Gives the state, rescaled to the new row max and with P in its row sum, and P."""
    row_max = lax.stop_gradient(jnp.maximum(state.row_max, logits.max(-1)))
    shift = jnp.where(row_max == -jnp.inf, 0, row_max)
    probs, rescale = jnp.exp(logits - shift[..., None]), jnp.exp(state.row_max - shift)
    row_sum = state.row_sum * rescale + probs.sum(-1)
    # A softmax does not depend on its shift, whose gradient is thus only rounding. If the shift has
    # the derivative of the log-sum-exp, that cancels the rounding in an attention sink's gradient.
    zero = zeros_with_derivative(jnp.log(jnp.where(row_sum == 0, 1, row_sum)))
    probs, rescale = probs * jnp.exp(-zero)[..., None], rescale * jnp.exp(-zero)
    row_sum = state.row_sum * rescale + probs.sum(-1)
    return State(row_max + zero, row_sum, state.acc * rescale[..., None]), probs


def finalize(
    state: State, options: Options, sinks: jax.Array | None = None
) -> tuple[jax.Array, ...]:
    """Gives `out` and `lse`, and as the options say, its low part and the keys' row max."""
    row_max = [lax.stop_gradient(state.row_max).astype(jnp.float32)] * options.has_max_logit
    # Cutting an empty row off also keeps NaN in its cotangents from the keys.
    saw_nothing = state.row_sum == 0
    if sinks is not None:
        state = state._replace(row_sum=jnp.where(saw_nothing, 0, state.row_sum))
        state, _ = _online_softmax(state, sinks[..., None])
    is_empty = state.row_sum == 0
    row_sum = jnp.where(is_empty, 1, state.row_sum)
    out = jnp.where(saw_nothing[..., None], 0, state.acc / row_sum[..., None])
    lse, lse_low = split_sum(jnp.where(is_empty, -jnp.inf, state.row_max), jnp.log(row_sum))
    return out.astype(options.out_dtype), lse, *[lse_low] * options.has_low_parts, *row_max


def split_sum(large: jax.Array, small: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Their sum in float32, and what its rounding lost, which is finite and has no derivative."""
    high = (large + small).astype(jnp.float32)
    low = jnp.where(jnp.isfinite(high), large - high + small, 0)
    return high, lax.stop_gradient(low).astype(jnp.float32)
