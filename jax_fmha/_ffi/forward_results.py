"""The results that the forward target's calls have in common."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_fmha._ffi.arrangement import Arrangement
from jax_fmha._ffi.attention_call import padded_size
from jax_fmha._ffi.custom_call import Result
from jax_fmha._problem import Inputs, Options
from jax_fmha._xla.quantization import E4M3


def state(inputs: Inputs, options: Options, arrangement: Arrangement) -> list[Result]:
    """`out` and `lse`."""
    rows = inputs.query.shape[-3:-1]
    columns = padded_size(options.value_size(inputs), inputs)
    out = arrangement.result((*rows, columns), _dtype_to_write(inputs, options))
    return [out, arrangement.result(rows, jnp.float32)]


def max_logit(inputs: Inputs, options: Options, arrangement: Arrangement) -> list[Result]:
    return [arrangement.result(inputs.query.shape[-2:-1], jnp.float32, 0)] * options.has_max_logit


def decoded_max_logit(values: jax.Array) -> jax.Array:
    """A head that sees nothing keeps `MaxLogits::kNone`."""
    return jnp.where(values.view(jnp.int32) == -1, -jnp.inf, values)


def _dtype_to_write(inputs: Inputs, options: Options) -> DTypeLike:
    """What the kernels cannot write is rounded from float32, and so still only once."""
    is_narrow = inputs.query.dtype.itemsize == 1
    possible = (jnp.float16, jnp.bfloat16) if is_narrow else (inputs.query.dtype,)
    return options.out_dtype if options.out_dtype in (*possible, E4M3) else jnp.float32
