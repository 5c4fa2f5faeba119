"""Attributes that depend on symbolic sizes."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax.numpy as jnp
from jax import lax

from jax_fmha._integers import exceeds, is_symbolic, one_if_at_most

Results = TypeVar("Results")


def switch_on(size: int, choices: Iterable[int], call: Callable[[int], Results]) -> Results:
    """`call(size)`, or for a symbolic size the call with the largest choice that is not above it.

    The size is a constant by the time that XLA compiles the program, so it keeps only that call.
    """
    if not is_symbolic(size):
        return call(size)
    possible = sorted({each for each in choices if not exceeds(each, size)})
    index = sum(one_if_at_most(each, size) for each in possible[1:])
    branches = [functools.partial(call, each) for each in possible]
    return lax.switch(jnp.asarray(index, jnp.int32), branches)
