"""What the card can do at best, timed like the workloads."""

import jax.numpy as jnp

from benchmarks import timing
from benchmarks.calls import Call
from benchmarks.workload import normal

COPY, READ, MATMUL = "copy", "read", "matmul"


def measure() -> dict[str, float]:
    """GB/s of a long copy and of a long sum, and TFLOP/s of a large matmul."""
    # In 16 bits XLA's accesses are too narrow to reach the limit.
    large = jnp.tile(normal((2**28,), 0).astype(jnp.float32), 2)
    matrices = [normal((8192, 8192), seed) for seed in (0, 2)]
    timings = timing.time_launches(
        {
            COPY: Call(jnp.negative, large),
            READ: Call(jnp.sum, large),
            MATMUL: Call(jnp.matmul, *matrices),
        }
    )
    work = {COPY: 2 * large.nbytes / 1e9, READ: large.nbytes / 1e9, MATMUL: 2 * 8192**3 / 1e12}
    return {name: work[name] / each.seconds for name, each in timings.items()}
