"""What the card can do at best, measured like the workloads."""

import functools

import jax.numpy as jnp

from benchmarks import timing
from benchmarks.workload import normal

COPY, READ, PRODUCT = "copy", "read", "product"

# On an H100 and on an H200, beside which the rates of peers that are not run were measured.
KNOWN = {COPY: (3023, 4254), READ: (3117, 4407), PRODUCT: (814, 796)}


@functools.cache
def measure(name: str) -> dict[str, float]:
    """GB/s of a long copy or sum, or TFLOP/s of a product of two matrices."""
    if name == PRODUCT:
        left, right = (normal((8192, 8192), seed) for seed in (0, 2))
        return {
            name: 2 * 8192**3 / timing.median_seconds({name: lambda: left @ right})[name] / 1e12
        }
    # In 16 bits XLA's accesses are too narrow to reach the limit.
    large = jnp.tile(normal((2**28,), 0).astype(jnp.float32), 2)
    call, moved = (large.__neg__, 2 * large.nbytes) if name == COPY else (large.sum, large.nbytes)
    return {name: moved / timing.median_seconds({name: call}, cold_cache=True)[name] / 1e9}
