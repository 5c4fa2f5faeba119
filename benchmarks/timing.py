"""Times calls as the sum of their kernels' durations, as CUPTI reports them."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

BURSTS = 3
PAUSE_SECONDS = 0.05  # Lets the card recover, so that no contender inherits another's throttling.
BURST_SECONDS = 0.006
FEWEST_CALLS, MOST_CALLS = 3, 15

Call = Callable[[], Any]


def require_gpu() -> None:
    if jax.default_backend() != "gpu":
        sys.exit("The benchmark needs a GPU, and JAX has found none.")


def kernel_seconds(call: Call, count: int = 1) -> list[float]:
    """The duration of each kernel that `count` calls launch, from any library, in order."""
    # The public profiler around this takes only jitted functions, and so no PyTorch ones.
    from jax._src.lib import mosaic_gpu

    cupti = mosaic_gpu._mosaic_gpu_ext
    cupti._cupti_init()
    try:
        wait([call() for _ in range(count)])
    finally:
        timings = cupti._cupti_get_timings(False)
    return [milliseconds / 1e3 for _, milliseconds in timings]


def wait(results: Any) -> None:
    for leaf in jax.tree.leaves(results):
        if isinstance(leaf, jax.Array):
            leaf.block_until_ready()
        else:
            import torch

            torch.cuda.synchronize()


def median_seconds(calls: Mapping[str, Call], *, cold_cache: bool = False) -> dict[str, float]:
    """The contenders take turns, a burst of calls each."""
    slowest = max(sum(kernel_seconds(call)) for call in calls.values())
    count = min(max(round(BURST_SECONDS / slowest), FEWEST_CALLS), MOST_CALLS)
    burst = _cold_burst() if cold_cache else lambda call, count: sum(kernel_seconds(call, count))
    bursts: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(BURSTS):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            bursts[name].append(burst(call, count) / count)
    return {name: statistics.median(seconds) for name, seconds in bursts.items()}


def _cold_burst() -> Callable[[Call, int], float]:
    """Empties L2 before each call, by reading, which leaves nothing to be written back."""
    large = jnp.ones(2**26, jnp.float32)
    wait(large.sum())
    flush_kernels = len(kernel_seconds(large.sum))

    def burst(call: Call, count: int) -> float:
        seconds = kernel_seconds(lambda: (large.sum(), call()), count)
        per_call = len(seconds) // count
        return sum(each for index, each in enumerate(seconds) if index % per_call >= flush_kernels)

    return burst
