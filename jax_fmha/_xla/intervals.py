"""Interval arithmetic on JAX's primitives.

Bounds are sound: a result that may wrap, is not finite or comes from a primitive without a rule
spans its whole type. Bounds of floats are wider than rounding needs, since XLA may contract,
reorder or widen the same steps differently when it computes the values themselves.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._graph.opaque import opaque

_FLOATS = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
_MAX_TERMS = 16  # Of a sum or a power, which are unrolled.


class Interval(NamedTuple):
    """Each element's bounds, which count as inside. Both are NaN for a float that may be NaN."""

    low: jax.Array
    high: jax.Array


def has_order(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype in _FLOATS)


def point(value: jax.Array) -> Interval:
    return Interval(value, value)


def hull(values: jax.Array, axis: int) -> Interval:
    bounds = Interval(values.min(axis), values.max(axis))
    return _if(~jnp.isnan(values).any(axis), bounds) if _is_float(values) else bounds


def unknown(shape: tuple[int, ...], dtype: Any) -> Interval:
    limits: tuple[Any, Any] = (False, True) if dtype == np.bool_ else (np.nan, np.nan)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    return Interval(*(jnp.full(shape, np.array(limit, dtype)) for limit in limits))


def bounds_of(
    name: str,
    params: Mapping[str, Any],
    apply: Callable[..., Sequence[jax.Array]],
    operands: Sequence[Interval],
) -> list[Interval] | None:
    """The results of the primitive `name`, which `apply` computes. None if nothing is known."""

    def at_ends(*intervals: Interval) -> list[Interval]:
        lows, highs = zip(*intervals, strict=True)
        return list(map(Interval, apply(*lows), apply(*highs)))

    has_floats = any(_is_float(each.low) for each in operands)
    if name in _RISING or (name in _RISING_WITHOUT_NAN and not has_floats):
        return at_ends(*operands)
    if name in ("and", "or", "reduce_and", "reduce_or") and operands[0].low.dtype == bool:
        return at_ends(*operands)
    if name in _RISING_INEXACTLY:
        (result,) = at_ends(*operands)
        return [_widened(result, 16 * (_magnitude(result) + 1))]
    if name in ("gather", "dynamic_slice"):
        array, *indices = operands
        (result,) = at_ends(array, *(point(index.low) for index in indices))
        return [_if(_all_of(_is_point(index).all() for index in indices), result)]
    if name in _ELEMENTWISE_ON_INTEGERS and not has_floats:
        # Between points nothing is lost, not even where they wrap.
        (exact,) = apply(*(each.low for each in operands))
        loose = _RULES[name](*operands) if name in _RULES else None
        is_exact = _all_of(map(_is_point, operands))
        return [_where(is_exact, point(exact), loose or unknown(exact.shape, exact.dtype))]
    if name in _RULES_WITH_PARAMS:
        found = _RULES_WITH_PARAMS[name](*operands, params)
    else:
        found = _RULES[name](*operands) if name in _RULES else None
    return None if found is None else [found]


def _is_float(array: jax.Array) -> bool:
    return array.dtype in _FLOATS


def _is_point(x: Interval) -> jax.Array:
    return x.low == x.high


def _all_of(conditions: Any) -> jax.Array:
    return functools.reduce(jnp.logical_and, conditions, jnp.array(True))


def _where(condition: jax.Array, x: Interval, y: Interval) -> Interval:
    return Interval(jnp.where(condition, x.low, y.low), jnp.where(condition, x.high, y.high))


def _if(is_valid: jax.Array, x: Interval) -> Interval:
    return _where(is_valid, x, unknown((), x.low.dtype))


def _around(values: Sequence[jax.Array]) -> Interval:
    return Interval(functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values))


def _magnitude(x: Interval) -> jax.Array:
    return jnp.maximum(opaque(jnp.abs(x.low)), opaque(jnp.abs(x.high)))


def _widened(x: Interval, magnitude: jax.Array) -> Interval:
    """By a few roundings of a number of that size, and by what a flushed subnormal loses."""
    limits = jnp.finfo(x.low.dtype)
    slack = magnitude * (4 * float(limits.eps)) + 2 * float(limits.tiny)
    low, high = x.low - slack, x.high + slack
    return _if(jnp.isfinite(low) & jnp.isfinite(high), Interval(low, high))


def _arithmetic(
    operation: Callable[..., jax.Array], corners: Sequence[tuple[jax.Array, jax.Array]]
) -> Interval:
    """For an operation that has its extremes at those pairs of operands."""
    results = [opaque(operation(*corner)) for corner in corners]
    if _is_float(results[0]):
        return _around(results)

    def is_unwrapped(result: jax.Array, corner: tuple[jax.Array, jax.Array]) -> jax.Array:
        # Wrapping moves a result by far more than float32 rounds it.
        estimate = operation(*(each.astype(jnp.float32) for each in corner))
        return jnp.abs(result.astype(jnp.float32) - estimate) < 2.0 ** (8 * result.itemsize - 2)

    return _if(_all_of(map(is_unwrapped, results, corners)), _around(results))


def _add(x: Interval, y: Interval) -> Interval:
    result = _arithmetic(jnp.add, [(x.low, y.low), (x.high, y.high)])
    return _widened(result, _magnitude(x) + _magnitude(y)) if _is_float(x.low) else result


def _sub(x: Interval, y: Interval) -> Interval:
    result = _arithmetic(jnp.subtract, [(x.low, y.high), (x.high, y.low)])
    return _widened(result, _magnitude(x) + _magnitude(y)) if _is_float(x.low) else result


def _mul(x: Interval, y: Interval) -> Interval:
    result = _arithmetic(jnp.multiply, list(itertools.product(x, y)))
    return _widened(result, _magnitude(result)) if _is_float(x.low) else result


def _div(x: Interval, y: Interval) -> Interval:
    result = _around([lax.div(*corner) for corner in itertools.product(x, y)])
    if _is_float(x.low):
        return _if((y.low > 0) | (y.high < 0), _widened(result, _magnitude(result)))
    if y.low.dtype.kind == "u":
        return _if(y.low > 0, result)
    return _if((y.low > 0) | (y.high < -1), result)  # Dividing by -1 may wrap.


def _rem(x: Interval, y: Interval) -> Interval | None:
    if _is_float(x.low):
        return None
    largest = y.high - 1
    anywhere = Interval(jnp.where(x.low < 0, -largest, 0), jnp.where(x.high > 0, largest, 0))
    is_in_one_period = _is_point(y) & (lax.div(x.low, y.low) == lax.div(x.high, y.low))
    in_period = Interval(lax.rem(x.low, y.low), lax.rem(x.high, y.low))
    return _if(y.low > 0, _where(is_in_one_period, in_period, anywhere))


def _neg(x: Interval) -> Interval:
    return Interval(-x.high, -x.low) if _is_float(x.low) else _sub(point(x.low * 0), x)


def _abs(x: Interval) -> Interval:
    result = Interval(jnp.maximum(jnp.maximum(x.low, opaque(-x.high)), 0), _magnitude(x))
    return result if _is_float(x.low) else _if(x.low > np.iinfo(x.low.dtype).min, result)


def _power(x: Interval, exponent: int) -> Interval | None:
    if not 1 <= exponent <= _MAX_TERMS:
        return None
    base = x if exponent % 2 or x.low.dtype.kind == "u" else _abs(x)
    return functools.reduce(_mul, [base] * exponent)


def _sum(x: Interval, params: Mapping[str, Any]) -> Interval | None:
    if len(params["axes"]) != x.low.ndim or not 1 <= x.low.size <= _MAX_TERMS:
        return None
    terms = map(Interval, jnp.unstack(x.low.ravel()), jnp.unstack(x.high.ravel()))
    result = functools.reduce(_add, terms)
    # Another order of the terms rounds other partial sums.
    return _widened(result, x.low.size * _magnitude(x).sum()) if _is_float(x.low) else result


def _not(x: Interval) -> Interval:
    return Interval(~x.high, ~x.low)


def _and(x: Interval, y: Interval) -> Interval:
    """Of integers: it keeps no more bits than an operand that is not negative."""
    largest = unknown((), x.low.dtype).high
    high = jnp.minimum(*(jnp.where(each.low >= 0, each.high, largest) for each in (x, y)))
    return _if((x.low >= 0) | (y.low >= 0), Interval(jnp.zeros_like(high), high))


def _shift_right(shift: Callable[..., jax.Array], x: Interval, count: Interval) -> Interval:
    """Either kind rises among values with the same top bit."""
    top = jnp.array(8 * x.low.itemsize - 1, x.low.dtype)
    has_one_sign = lax.shift_right_logical(x.low ^ x.high, top) == 0
    return _if(_is_point(count) & has_one_sign, Interval(*(shift(end, count.low) for end in x)))


def _lt(x: Interval, y: Interval) -> Interval:
    return Interval(x.high < y.low, ~(x.low >= y.high))


def _le(x: Interval, y: Interval) -> Interval:
    return Interval(x.high <= y.low, ~(x.low > y.high))


def _eq(x: Interval, y: Interval) -> Interval:
    return Interval(*map(jnp.logical_and, _le(x, y), _le(y, x)))


def _select(which: Interval, *cases: Interval) -> Interval:
    first, last = (end.astype(jnp.int32) for end in which)
    # A case that is ruled out stands in as one that is not.
    possible = cases[0]
    for index, case in enumerate(cases[1:], 1):
        possible = _where(first == index, case, possible)
    is_in_range = (first >= 0) & (first <= last) & (last < len(cases))
    kept = [
        _where(~is_in_range | ((first <= index) & (index <= last)), case, possible)
        for index, case in enumerate(cases)
    ]
    return _around([end for case in kept for end in case])


def _convert(x: Interval, params: Mapping[str, Any]) -> Interval:
    old, new = x.low.dtype, np.dtype(params["new_dtype"])
    if new == np.bool_:
        return _not(_eq(x, point(jnp.zeros_like(x.low))))
    result = Interval(x.low.astype(new), x.high.astype(new))
    if old in (np.bool_, new):
        return result
    if new in _FLOATS:
        return _widened(result, _magnitude(result))
    limits = np.iinfo(new)
    if old in _FLOATS:
        low, high = (end.astype(jnp.promote_types(old, jnp.float32)) for end in x)
        return _if((low > limits.min - 1.0) & (high < float(limits.max)), result)
    lowest = np.array(max(limits.min, np.iinfo(old).min), old)
    highest = np.array(min(limits.max, np.iinfo(old).max), old)
    return _if(((x.low >= lowest) & (x.high <= highest)) | _is_point(x), result)


# No result of these falls when an operand rises.
_RISING = {
    *("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze"),
    *("stack", "stop_gradient", "transpose", "unstack"),
    *("ceil", "clamp", "floor", "max", "min", "round", "sign"),
}
_RISING_WITHOUT_NAN = {"reduce_max", "reduce_min"}
_RISING_INEXACTLY = {"exp", "exp2", "log", "log1p", "logistic", "sqrt", "tanh"}
_ELEMENTWISE_ON_INTEGERS = {
    *("abs", "add", "div", "mul", "neg", "rem", "sub"),
    *("and", "clz", "or", "population_count", "xor"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical"),
}
_RULES: dict[str, Callable[..., Interval | None]] = {
    "abs": _abs,
    "add": _add,
    "and": _and,
    "div": _div,
    "eq": _eq,
    "ge": lambda x, y: _le(y, x),
    "gt": lambda x, y: _lt(y, x),
    "le": _le,
    "lt": _lt,
    "mul": _mul,
    "ne": lambda x, y: _not(_eq(x, y)),
    "neg": _neg,
    "not": _not,
    "rem": _rem,
    "select_n": _select,
    "shift_right_arithmetic": functools.partial(_shift_right, lax.shift_right_arithmetic),
    "shift_right_logical": functools.partial(_shift_right, lax.shift_right_logical),
    "square": lambda x: _power(x, 2),
    "sub": _sub,
}
_RULES_WITH_PARAMS: dict[str, Callable[..., Interval | None]] = {
    "convert_element_type": _convert,
    "integer_pow": lambda x, params: _power(x, params["y"]),
    "reduce_sum": _sum,
}
