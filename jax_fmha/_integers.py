"""Integer arithmetic on sizes, which under `jax.export` may be symbolic.

A symbolic size is at least 1, and equals only itself. `<`, `min`, `len` and `int` may raise on it.
"""

import functools
from typing import Any

import jax


def ceil_div(dividend: int, divisor: int) -> int:
    # In the form that JAX gives the size of an `arange` with steps, so that the two are equal.
    return (dividend + divisor - 1) // divisor


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def minimum(*sizes: int) -> int:
    return functools.reduce(jax.core.min_dim, sizes)


def maximum(*sizes: int) -> int:
    return functools.reduce(jax.core.max_dim, sizes)


def is_at_most(size: int, limit: int) -> bool:
    """Whether that is sure to hold."""
    return minimum(size, limit) == size


def exceeds(size: int, limit: int) -> bool:
    """The same for the opposite."""
    return is_at_most(limit + 1, size)


def one_if_at_most(size: int, limit: int) -> int:
    """1 or 0, as a size, which is symbolic if that is not yet known."""
    return minimum(maximum(limit + 1 - size, 0), 1)
