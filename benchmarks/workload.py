"""What every kind of workload provides."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from benchmarks.calls import Call, TorchCall

OURS = "jax_fmha"
WITHOUT_OPTION = "without the option"  # The contender by which an option's cost is measured.
SEED_DISTANCE = 2**25  # All inputs are slices of the same noise, which start so far apart.

Check = Callable[[list[jax.Array]], None]


@dataclasses.dataclass(frozen=True)
class Case:
    """A workload with its inputs on the device."""

    work: float  # Of one call, in TFLOP or GB.
    calls: dict[str, Call | TorchCall]  # By contender.
    check: Check  # Raises if a contender's results are wrong.
    unchecked: tuple[str, ...] = ()  # Contenders that compute something else, or the reference.


class Workload(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def unit(self) -> str: ...

    def describe(self) -> str: ...

    def prepare(self) -> Case: ...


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


def require_close(actual: Any, exact: Any, bound: float = 0.01) -> None:
    errors = _relative_errors(actual, exact).tolist()
    if not all(error < bound for error in errors):
        raise AssertionError(f"the results differ from the reference by {errors} in relative L2")


def against(
    reference: Callable[[], Any],
    sample: Callable[[list[jax.Array]], Any] = lambda arrays: arrays,
    bound: float = 0.01,
) -> Check:
    """A check of `sample` of the first results, which computes `reference` when first used."""
    exact = functools.cache(lambda: jax.tree.leaves(reference()))
    return lambda results: require_close(sample(results[: len(exact())]), exact(), bound)


def widened(arrays: list[jax.Array]) -> list[jax.Array]:
    return [array.astype(jnp.float32) for array in arrays]
