"""Rotary embedding in Flax's layers: the tokens' positions, and tables that are not state."""

import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._frontend import arguments
from jax_fmha._integers import is_symbolic
from jax_fmha._problem import Rotary
from jax_fmha.rotary import apply_rotary


class StaticRotary:
    """Hides tables from nnx. Equal tables compare equal, so equal layers share their programs."""

    def __init__(self, rotary: Rotary) -> None:
        self.rotary = rotary

    @functools.cached_property
    def _contents(self) -> tuple[Any, ...]:
        tables = np.stack([self.rotary.cos, self.rotary.sin])
        digest = hashlib.sha256(tables.tobytes()).digest()
        return tables.shape, tables.dtype, digest, self.rotary.interleaved

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticRotary) and self._contents == other._contents

    def __hash__(self) -> int:
        return hash(np.shape(self.rotary.cos))

    def __repr__(self) -> str:
        return f"Rotary(shape={np.shape(self.rotary.cos)}, interleaved={self.rotary.interleaved})"


def given_positions(rotary: Rotary | None, positions: Any, input_positions: Any) -> Any:
    """`input_positions` is nnx's name for them."""
    if positions is not None and input_positions is not None:
        raise ValueError("positions and input_positions are the same option, but both are given")
    name = "positions" if input_positions is None else "input_positions"
    positions = positions if input_positions is None else input_positions
    if positions is not None and rotary is None:
        raise ValueError(f"{name} must be None without rotary, as only the rotation uses them")
    return positions


def rotated(
    query: jax.Array,
    key: jax.Array,
    rotary: Rotary | None,
    positions: Any,
    first_query_position: Any,
    first_key_position: Any = 0,
) -> tuple[jax.Array, jax.Array]:
    """Without `positions`, each side's tokens count up from its first position."""
    if rotary is None:
        return query, key
    if positions is None:
        return (
            apply_rotary(query, rotary, _counted_from(first_query_position, query)),
            apply_rotary(key, rotary, _counted_from(first_key_position, key)),
        )
    if query.shape[-3] != key.shape[-3]:
        raise ValueError(
            f"positions serve both queries and keys, but there are {query.shape[-3]} queries and "
            f"{key.shape[-3]} keys; give first_query_position instead"
        )
    return apply_rotary(query, rotary, positions), apply_rotary(key, rotary, positions)


def _counted_from(first: Any, x: jax.Array) -> Any:
    """What is known on the host stays there, so that a position past the tables raises."""
    name, tokens = "first_query_position", x.shape[-3]
    first = arguments.integers_in_place(name, first)
    first = arguments.per_batch(name, first, x.shape[:-3])
    is_on_host = isinstance(first, np.ndarray) and not is_symbolic(tokens)
    return first[..., None] + (np.arange(tokens) if is_on_host else jnp.arange(tokens))
