"""Differentiates a function from its inputs alone, whatever an outer `jax.checkpoint` would save.

The policy of an outer checkpoint overrides an inner one's, but cannot look into a `linear_call`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jax_fmha._jax.derivatives import tangents_of
from jax_fmha._jax.linear_call import linear_call

Function = Callable[..., list[jax.Array]]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def recomputed(function: Function, *arrays: jax.Array) -> list[jax.Array]:
    """`function(*arrays)`, which gives floats and closes over no traced values."""
    return function(*arrays)


def _jvp(function: Function, arrays: Sequence[jax.Array], tangents: Sequence[Any]) -> Any:
    moving = {
        index: each
        for index, each in enumerate(tangents)
        if type(each) is not SymbolicZero and jnp.issubdtype(each.dtype, jnp.inexact)
    }
    indices = tuple(moving)

    def push_forward(arrays: Sequence[jax.Array], moving: dict[int, jax.Array]) -> Any:
        return tangents_of(function, arrays, list(map(moving.get, range(len(arrays)))))

    def pull_back(arrays: Sequence[jax.Array], cotangents: Sequence[Any]) -> Any:
        def of_moving(own: dict[int, jax.Array]) -> list[jax.Array]:
            return function(*(own.get(*pair) for pair in enumerate(arrays)))

        results, transposed = jax.vjp(of_moving, {index: arrays[index] for index in indices})
        pairs = zip(results, cotangents, strict=True)
        return transposed([jnp.zeros_like(like) if each is None else each for like, each in pairs])[
            0
        ]

    results = recomputed(function, *arrays)
    return results, list(linear_call(push_forward, pull_back, list(arrays), moving, like=results))


recomputed.defjvp(_jvp, symbolic_zeros=True)
