"""JAX's elementwise primitives as ops, which have only 32-bit types.

A narrow float is a float32 that is rounded after each step, and a narrow integer is wrapped.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._ffi.score_ops import Code, OpList, Type, UnsupportedError
from jax_fmha._graph import Step, is_float, is_narrow_float

_Apply = Callable[..., int]

_SAME_NAME = (
    "add sub mul div rem neg abs sign min max and or xor not shift_left "
    "exp exp2 expm1 log log1p tanh logistic sqrt rsqrt cbrt sin cos floor ceil erf"
)
_DIRECT = {name: Code[name.upper()] for name in _SAME_NAME.split()} | {"add_any": Code.ADD}
_ON_BOOLEANS = {Code.ADD: Code.OR, Code.MAX: Code.OR, Code.MUL: Code.AND, Code.MIN: Code.AND}
_COMPARED = {
    "eq": Code.EQ,
    "ne": Code.NE,
    "lt": Code.LT,
    "le": Code.LE,
    "gt": Code.LT,
    "ge": Code.LE,
}
_ROUNDINGS = {"bfloat16": Code.ROUND_TO_BFLOAT16, "float16": Code.ROUND_TO_FLOAT16}


def _sinh(op: _Apply, x: int) -> int:
    return op(Code.MUL, op(Code.SUB, op(Code.EXPM1, x), op(Code.EXPM1, op(Code.NEG, x))), 0.5)


def _cosh(op: _Apply, x: int) -> int:
    return op(Code.MUL, op(Code.ADD, op(Code.EXP, x), op(Code.EXP, op(Code.NEG, x))), 0.5)


def _atanh(op: _Apply, x: int) -> int:
    return op(Code.MUL, op(Code.SUB, op(Code.LOG1P, x), op(Code.LOG1P, op(Code.NEG, x))), 0.5)


def _multiply_add(op: _Apply, x: int, y: int, z: int) -> int:
    return op(Code.ADD, op(Code.MUL, x, y), z)


def _polynomial(op: _Apply, x: int, first: int, *others: int) -> int:
    return _multiply_add(op, _polynomial(op, x, *others), x, first) if others else first


_COMPOSED: Mapping[str, Callable[..., int]] = {
    "stop_gradient": lambda op, x: x,
    "clamp": lambda op, low, x, high: op(Code.MIN, op(Code.MAX, x, low), high),
    "square": lambda op, x: op(Code.MUL, x, x),
    "one_minus_square": lambda op, x: op(Code.MUL, op(Code.ADD, x, 1.0), op(Code.SUB, 1.0, x)),
    "is_finite": lambda op, x: op(Code.LT, op(Code.ABS, x), math.inf),
    "log2": lambda op, x: op(Code.DIV, op(Code.LOG, x), math.log(2)),
    "tan": lambda op, x: op(Code.DIV, op(Code.SIN, x), op(Code.COS, x)),
    "erfc": lambda op, x: op(Code.SUB, 1.0, op(Code.ERF, x)),
    "fmuladd": _multiply_add,
    "polynomial": _polynomial,
    "sinh": _sinh,
    "cosh": _cosh,
    "atanh": _atanh,
}
_BY_WIDTH = frozenset({"shift_right_logical", "shift_right_arithmetic", "population_count", "clz"})
_OTHERS = {
    "convert_element_type",
    "bitcast_convert_type",
    "select_n",
    "pow",
    "integer_pow",
    "round",
}
_OTHERS |= {"reduce_precision"}
# Their results fit the operands' type as they are.
_EXACT = frozenset({"stop_gradient", "select_n", "min", "max", "clamp", "sign", "and", "or", "xor"})

ELEMENTWISE = frozenset({*_DIRECT, *_COMPARED, *_COMPOSED, *_BY_WIDTH, *_OTHERS})


def type_for(dtype: Any) -> Type:
    if dtype == np.bool_:
        return Type.BOOL
    if is_float(dtype):
        return Type.FLOAT32
    if not jnp.issubdtype(dtype, jnp.integer):
        raise UnsupportedError(f"computes with {dtype}")
    return Type.INT32 if jnp.issubdtype(dtype, jnp.signedinteger) else Type.UINT32


def emit(ops: OpList, step: Step, operands: Sequence[int], source: Any, target: Any) -> int:
    """`source` is the dtype of the step's last operand, and `target` that of its result."""
    name, kind = step.name, type_for(target)
    if name in _COMPARED:
        if source == np.bool_:
            operands = [ops.convert(Code.CAST, each, Type.INT32) for each in operands]
        return ops.apply(_COMPARED[name], *operands[:: -1 if name in ("gt", "ge") else 1])
    if name == "convert_element_type":
        return _convert(ops, operands[0], source, target)
    if name == "bitcast_convert_type":
        if source.itemsize != 4 or target.itemsize != 4:
            raise UnsupportedError(f"uses {name} from {source} to {target}")
        return ops.convert(Code.BITCAST, operands[0], kind)

    if name in _DIRECT:
        code = _ON_BOOLEANS.get(_DIRECT[name]) if kind == Type.BOOL else None
        operands = [ops.convert(Code.CAST, each, kind) for each in operands]
        result = ops.apply(code or _DIRECT[name], *operands)
    elif name in _COMPOSED:
        result = _COMPOSED[name](ops.apply, *operands)
    elif name in _BY_WIDTH:
        result = _bit_operation(ops, name, operands, jnp.iinfo(target).bits)
    else:
        result = _other(ops, step, operands)
    return result if name in _EXACT else _narrowed(ops, result, target)


def _other(ops: OpList, step: Step, operands: Sequence[int]) -> int:
    x, *others = operands
    if step.name == "select_n":
        if ops.type_of(x) == Type.BOOL:
            return ops.select(x, others[-1], others[0])
        result = others[0]
        for number, case in enumerate(others[1:]):
            result = ops.select(ops.apply(Code.LT, float(number), x), case, result)
        return result
    if step.name == "pow":
        return _pow(ops, x, others[0])
    if step.name == "integer_pow":
        return _integer_pow(ops, x, step.params["y"])
    if step.name == "round":
        to_even = step.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        return ops.apply(Code.ROUND_TO_EVEN if to_even else Code.ROUND_AWAY, x)
    bits = step.params["exponent_bits"], step.params["mantissa_bits"]
    if bits == (8, 7):
        return ops.apply(Code.ROUND_TO_BFLOAT16, x)
    if bits[0] >= 8 and bits[1] >= 23:
        return x
    raise UnsupportedError(f"uses {step.name} to other bits than bfloat16's")


def _pow(ops: OpList, x: int, exponent: int) -> int:
    """Small whole and half powers take a few instructions, where the general one takes 100."""
    known = ops.value_of(exponent)
    if known is None or not -5 <= known <= 4 or known % 0.5:  # -5 is for the derivative of -4.
        return ops.apply(Code.POW, x, ops.convert(Code.CAST, exponent, Type.FLOAT32))
    if known % 1 == 0:
        return _integer_pow(ops, x, int(known))
    # Unlike a root, a power takes -inf and -0 for their absolute values.
    x = ops.select(ops.apply(Code.EQ, x, -math.inf), ops.apply(Code.NEG, x), x)
    return _integer_pow(ops, ops.apply(Code.ABS, ops.apply(Code.SQRT, x)), int(2 * known))


def _integer_pow(ops: OpList, x: int, exponent: int) -> int:
    if exponent < 0:
        return ops.apply(Code.DIV, 1.0, _integer_pow(ops, x, -exponent))
    result = ops.constant(1, ops.type_of(x))
    for bit in range(exponent.bit_length()):
        if exponent >> bit & 1:
            result = ops.apply(Code.MUL, result, x)
        x = ops.apply(Code.MUL, x, x)
    return result


def _bit_operation(ops: OpList, name: str, operands: Sequence[int], bits: int) -> int:
    """These see the bits above a narrow integer, so those are first made what they expect."""
    kind = Type.INT32 if name == "shift_right_arithmetic" else Type.UINT32
    x, *counts = (ops.convert(Code.CAST, each, kind) for each in operands)
    result = ops.apply(
        Code.SHIFT_RIGHT if counts else Code[name.upper()], _wrapped(ops, x, bits), *counts
    )
    if name == "clz":
        result = ops.apply(Code.SUB, result, float(32 - bits))
    return ops.convert(Code.CAST, result, ops.type_of(operands[0]))


def _convert(ops: OpList, x: int, source: Any, target: Any) -> int:
    kind = type_for(target)
    if kind == Type.BOOL:
        return ops.apply(Code.NE, x, 0.0)
    result = ops.convert(Code.CAST, x, kind)
    if is_float(source) and kind != Type.FLOAT32 and target.itemsize < 4:
        limits = jnp.iinfo(target)
        result = ops.apply(Code.MAX, result, float(limits.min))
        return ops.apply(Code.MIN, result, float(limits.max))
    return _narrowed(ops, result, target)


def _narrowed(ops: OpList, x: int, dtype: Any) -> int:
    if is_narrow_float(dtype):
        if dtype.name not in _ROUNDINGS:
            raise UnsupportedError(f"computes with {dtype}")
        return ops.apply(_ROUNDINGS[dtype.name], x)
    return _wrapped(ops, x, jnp.iinfo(dtype).bits) if jnp.issubdtype(dtype, jnp.integer) else x


def _wrapped(ops: OpList, x: int, bits: int) -> int:
    if bits >= 32:
        return x
    count = float(32 - bits)
    return ops.apply(Code.SHIFT_RIGHT, ops.apply(Code.SHIFT_LEFT, x, count), count)
