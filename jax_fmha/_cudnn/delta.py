"""Gets an exact delta into cuDNN's backward pass.

cuDNN works out `delta = out . dout` from a 16-bit `out`, whose rounding ruins dQ and dK if the keys
have a common offset or a sink, and it takes no dlse. But it reads `out` for nothing else. So it
gets another array, whose product with `dout` is `delta - dlse` as exactly as float32 holds it.
"""

import jax
import jax.numpy as jnp
from jax import lax

_QUARTERS = 4  # Of the columns. Each carries 8 more bits, unless its dout is zero.


def output_with_delta(
    out: jax.Array, dout: jax.Array, dlse: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """From float32 to bfloat16. Also says which rows it worked for, given their `dout`."""
    wide = dout.astype(jnp.float32)
    delta = (out * wide).sum(-1) - (0 if dlse is None else dlse)
    quarters = wide.reshape(*wide.shape[:-1], _QUARTERS, -1)
    missing, shares = delta, []
    for total in jnp.unstack(jnp.abs(quarters).sum(-1), axis=-1):
        # XLA may skip a conversion that is widened again.
        shares.append(lax.reduce_precision(missing / jnp.where(total == 0, 1, total), 8, 7))
        missing -= shares[-1] * total
    stand_in = jnp.sign(quarters) * jnp.stack(shares, -1)[..., None]
    is_exact = jnp.abs(missing) <= jnp.finfo(jnp.float32).eps * jnp.abs(delta)
    return stand_in.reshape(out.shape).astype(dout.dtype), is_exact
