"""Keeps integers that may be negations from a fault in the ptxas of CUDA 13.0.

For Hopper it fuses `max(max(-a, b), c)` into one instruction, and drops the minus. LLVM writes
`abs(x)` as `max(x, -x)`, and joins two comparisons by a maximum. So the fault strikes as plain a
mask as `(abs(dx) <= 6) & (abs(dy) <= 6)`.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

OPAQUE = "jax_fmha_opaque"


def opaque(array: jax.Array) -> jax.Array:
    """The same values. On a GPU, no compiler can tell where signed integers come from."""
    return _primitive.bind(array) if jnp.issubdtype(array.dtype, jnp.signedinteger) else array


def _on_gpu(array: jax.Array) -> jax.Array:
    # A barrier on the array itself would end its fusion, and so write it to memory.
    return array ^ lax.optimization_barrier(jnp.zeros((), array.dtype))


_primitive = Primitive(OPAQUE)
_primitive.def_impl(lambda array: array)
_primitive.def_abstract_eval(lambda aval: aval)
batching.defvectorized(_primitive)
mlir.register_lowering(_primitive, lambda _, value: [value])
mlir.register_lowering(_primitive, mlir.lower_fun(_on_gpu, multiple_results=False), platform="cuda")
