"""What every kind of workload provides."""

import dataclasses
import functools
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp

OURS = "jax_fmha"
WITHOUT_OPTION = "without the option"  # The peer by which an option's cost is measured.
SEED_DISTANCE = 2**25  # All inputs are slices of the same noise, which start so far apart.


@dataclasses.dataclass(frozen=True)
class Target:
    """Our speed should be `multiple` times the best peer's.

    `peer_share` is the rate of the best known peer as a share of `anchor`'s, on an H100 and on an
    H200. It stands in for that peer when it is not installed.
    """

    multiple: float
    peer: str = "cuDNN"
    peer_share: tuple[float, float] = (1, 1)
    anchor: str = "cuDNN"


class Workload(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def target(self) -> Target: ...

    @property
    def unit(self) -> str: ...

    def describe(self) -> str: ...

    def measure(self) -> dict[str, float]:
        """Each contender's rate, after its results have been checked."""
        ...


@functools.cache
def _noise() -> jax.Array:
    # Drawn in bfloat16 it would have only 128 different values, whose roundings do not average out.
    return jax.random.normal(jax.random.key(0), (2**28,), jnp.float32).astype(jnp.bfloat16)


def normal(shape: tuple[int, ...], seed: int) -> jax.Array:
    """Unit-normal bfloat16. Zeros would draw less power, and run over 10% faster."""
    start = seed * SEED_DISTANCE
    count, noise = math.prod(shape), _noise()
    if start + count > len(noise):
        noise = jnp.tile(noise, -(-(start + count) // len(noise)))
    return noise[start : start + count].reshape(shape)


@jax.jit
def _relative_errors(actual: Any, exact: Any) -> jax.Array:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(exact), strict=True)
    return jnp.stack(
        [jnp.linalg.norm(one - other) / jnp.linalg.norm(other) for one, other in pairs]
    )


def check(contender: str, actual: Any, exact: Any, bound: float = 0.01) -> None:
    errors = _relative_errors(actual, exact).tolist()
    if not all(error < bound for error in errors):
        raise AssertionError(f"{contender} differs from float32 by {errors} in relative L2")
