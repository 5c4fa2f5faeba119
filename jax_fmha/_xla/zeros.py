"""Zeros that have a derivative."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def zeros_with_derivative(array: jax.Array) -> jax.Array:
    """Like `array - stop_gradient(array)`, but XLA sees constants, and drops the work on them.

    Through a scan, `custom_jvp` gives wrong second derivatives on JAX 0.10.
    """
    return _primitive.bind(array)


_primitive = Primitive("jax_fmha_zeros_with_derivative")
_primitive.def_impl(jnp.zeros_like)
_primitive.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_primitive, mlir.lower_fun(jnp.zeros_like, multiple_results=False))
batching.defvectorized(_primitive)
ad.defjvp(_primitive, lambda tangent, _: tangent)
