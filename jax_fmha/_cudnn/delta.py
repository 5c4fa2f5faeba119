"""Gets an exact delta into cuDNN's backward pass.

cuDNN works out `delta = out . dout` from a 16-bit `out`, whose rounding ruins dQ and dK if the keys
have a common offset or a sink, and it takes no dlse. But it reads `out` for nothing else. So it
gets another array, whose product with `dout` is `delta - dlse` to twice as many bits.
"""

import jax
import jax.numpy as jnp
from jax import lax

_TOLERANCE = 2**-15  # Of the size of delta's terms. `out` with its low part is hardly better.


def output_with_delta(
    out: jax.Array, dout: jax.Array, dlse: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """From float32 to bfloat16. Also says which rows it worked for, given their `dout`."""
    terms = out * dout.astype(jnp.float32)
    missing, size = terms.sum(-1), jnp.abs(terms).sum(-1)
    if dlse is not None:
        missing, size = missing - dlse, size + jnp.abs(dlse)

    # The first half of the columns carries delta, and the second what rounding lost of it.
    halves = []
    for own in jnp.split(dout.astype(jnp.float32), 2, -1):
        square = (own * own).sum(-1)
        half = own * (missing / jnp.where(square == 0, 1, square))[..., None]
        half = lax.reduce_precision(half, 8, 7)  # XLA may skip a conversion that is widened again.
        missing -= (half * own).sum(-1)
        halves.append(half.astype(dout.dtype))
    return jnp.concatenate(halves, -1), jnp.abs(missing) <= _TOLERANCE * size
