"""The argument `precision`, which means what it does in `jnp.einsum`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

from jax_fmha._frontend.arguments import describe

_TF32_BITS = 10  # Of the significand.


def exceeds_tf32(precision: Any) -> bool:
    """Whether it asks for more of float32 inputs than the kernels give."""
    try:
        return _exceeds_tf32(precision, jax.config.jax_default_matmul_precision)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "precision must be one that jnp.einsum takes, such as 'highest', "
            f"but is {describe(precision)}"
        ) from error


@functools.cache
def _exceeds_tf32(precision: Any, _default: str | None) -> bool:
    # JAX's own reading of names, pairs and the default.
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    dot = jax.make_jaxpr(functools.partial(jax.lax.dot, precision=precision))(vector, vector)
    chosen = dot.eqns[-1].params["precision"]
    if isinstance(chosen, DotAlgorithmPreset):
        return chosen.name.startswith(("F32", "F64")) or "_X" in chosen.name
    if isinstance(chosen, DotAlgorithm):
        types = chosen.lhs_precision_type, chosen.rhs_precision_type
        bits = max(jnp.finfo(each).nmant for each in types)
        return bits > _TF32_BITS or chosen.num_primitive_operations > 1
    return Precision.HIGHEST in (chosen or ())
