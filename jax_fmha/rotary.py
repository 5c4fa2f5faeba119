"""Rotary position embedding (RoPE)."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_fmha._frontend import arguments, rotation
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.options import with_shape
from jax_fmha._problem import Rotary
from jax_fmha._xla.rotary import rotated


def apply_rotary(x: ArrayLike, rotary: Rotary, positions: Integers) -> jax.Array:
    """Turns the first `R` entries of each head, in float32, and rounds once. It is plain JAX.

    Args:
      x: `[..., tokens, heads, size]`.
      positions: `int[..., tokens]`, which broadcasts. One outside the tables gives a token of NaN.
        Where the host can tell, that raises.
    """
    array = arguments.floating_array("x", x, ("tokens", "heads", "size"))
    rotary = rotation.checked_rotary(rotary, array.shape[-1])
    places: Any = arguments.saturated("positions", positions)
    places = with_shape("positions", places, array.shape[:-2], "[..., tokens]")
    rotation.check_positions("positions", places, rotary)
    return rotated(array, rotary, places)
