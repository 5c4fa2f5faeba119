"""Keeps NaN from the rows and keys that a mask parts from it, in both passes.

Their P is zero, but zero times NaN is NaN. So products take only the finite elements, and a
mark for each row of an operand carries the rest along the visible pairs.
"""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def finite_part(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Also gives the marks: 0 or NaN for each row. Transposed, they spread a NaN over that row."""
    return jnp.where(jnp.isfinite(array), array, 0), (0 * array).sum(-1)


def with_finite_cotangent(array: jax.Array) -> jax.Array:
    """The identity, whose transpose is a `finite_part`. `custom_vjp` would forbid `jvp`."""
    return _primitive.bind(array)


_primitive = Primitive("jax_fmha_finite_cotangent")
_primitive.def_impl(lambda array: array)
_primitive.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_primitive, lambda _, value: [value])
batching.defvectorized(_primitive)
ad.deflinear2(_primitive, lambda cotangent, _: [finite_part(cotangent)[0]])
