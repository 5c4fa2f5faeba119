"""How long a collective would wait for an SM while attention runs, at each JAX_FMHA_SM_MARGIN.

One GPU is enough: an empty kernel on a second stream, launched as NCCL's are, stands in for it.
"""

import functools
import os
import time
from collections.abc import Callable

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")

import jax

import jax_fmha
from benchmarks import timing
from benchmarks.workload import normal

MARGINS = 0, 2, 4, 8
CLUSTERS = 1, 4  # From Hopper on, NCCL launches clusters of four, which need SMs of one GPC.
CTAS, THREADS, SHARED_BYTES = 8, 640, 96 * 1024
SHAPE = 1, 16384, 32, 128
MOMENTS = 0.2, 0.35, 0.5, 0.65, 0.8  # As shares of the call's time.


def collective(cluster: int) -> Callable[[], None]:
    import cupy

    attribute = f"__cluster_dims__({cluster})" if cluster > 1 else ""
    # NCCL's CTAs have so many registers that they share an SM with no attention kernel.
    source = f"""extern "C" __global__ void {attribute} __launch_bounds__({THREADS})
        idle(volatile float* nothing) {{
          if (!nothing) return;
          float held[80];
          for (int i = 0; i < 80; ++i) held[i] = nothing[i];
          for (int i = 0; i < 80; ++i) nothing[i] = held[i];
        }}"""
    kernel = cupy.RawKernel(source, "idle")
    kernel.max_dynamic_shared_size_bytes = SHARED_BYTES
    stream = cupy.cuda.Stream(non_blocking=True, priority=-5)

    def run() -> None:
        kernel((CTAS,), (THREADS,), (cupy.uint64(0),), stream=stream, shared_mem=SHARED_BYTES)
        stream.synchronize()

    run()
    return run


def seconds_of(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def longest_wait(attend: Callable[[], object], seconds: float, other: Callable[[], None]) -> float:
    waits = []
    for moment in MOMENTS:
        result = attend()
        time.sleep(moment * seconds)
        waits.append(seconds_of(other))
        jax.block_until_ready(result)
    return max(waits)


def main() -> None:
    timing.require_gpu()
    attend = functools.partial(jax_fmha.dot_product_attention, implementation="cuda")
    inputs = [normal(SHAPE, seed) for seed in range(3)]
    _, pull_back = jax.vjp(attend, *inputs)
    passes = {
        "Forward": (attend, inputs),
        "Backward": (lambda function, dout: function(dout), (pull_back, inputs[0])),
    }
    others = [collective(cluster) for cluster in CLUSTERS]
    print("|Pass|Margin|Its time|Wait|Wait in clusters|\n|---|---:|---:|---:|---:|")
    for name, (function, arguments) in passes.items():
        for margin in MARGINS:
            os.environ["JAX_FMHA_SM_MARGIN"] = str(margin)
            jax.clear_caches()  # A CUDA graph keeps the margin that it was captured with.
            call = functools.partial(jax.jit(function), *arguments)
            time.sleep(0.5)  # So that each starts with a cool card.
            seconds = min(seconds_of(call) for _ in range(5))
            times = [seconds, *(longest_wait(call, seconds, other) for other in others)]
            print(f"|{name}|{margin}|" + "".join(f"{1e3 * each:.2f}|" for each in times))


if __name__ == "__main__":
    main()
