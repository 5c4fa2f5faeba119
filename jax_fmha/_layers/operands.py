"""Arrays as the frameworks' layers take them, which is more loosely than the library does."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._frontend import arguments


def promoted(*arrays: Any, dtype: DTypeLike | None = None) -> list[jax.Array]:
    common = jnp.result_type(*arrays, float) if dtype is None else dtype
    return [jnp.asarray(array, common) for array in arrays]


def booleans(mask: ArrayLike | None, name: str = "mask") -> jax.Array | None:
    """A mask of any dtype hides its zeros."""
    return None if mask is None else arguments.as_array(name, mask).astype(bool)
