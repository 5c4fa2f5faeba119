"""What programmable attention costs beforehand: building block masks, and compiling kernels."""

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import time
from unittest import mock

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes share the GPU.

import jax

import jax_fmha
from benchmarks import timing
from benchmarks.attention import with_gradients
from benchmarks.calls import Call, Launch, wait
from benchmarks.programmable import ROWS, Programmable
from benchmarks.worker import Worker
from benchmarks.workload import OURS

MASKS, SCORES = ("flex/video", "flex/documents"), ("flex/t5-train", "flex/alibi-train")
BUILDS = 10


def wall_seconds(launch: Launch) -> float:
    start = time.perf_counter()
    jax.block_until_ready(launch())
    return time.perf_counter() - start


def report_mask(row: Programmable) -> None:
    array = wait(row.array())
    jitted = Call(row.block_mask, array)
    for how, build in (("eagerly", lambda: row.block_mask(array)), ("under jit", jitted)):
        first, *later = (wall_seconds(build) for _ in range(1 + BUILDS))
        print(
            f"{row.name}'s mask {how}: {statistics.median(later) * 1e3:.2f} ms by the wall clock, "
            f"and {first:.2f} s the first time"
        )
    for each in timing.time_launches({OURS: jitted}).values():
        print(f"{row.name}'s mask under jit: {each.seconds * 1e3:.2f} ms on the device")


def first_call_seconds(name: str, has_function: bool) -> float:
    """With tracing and all compiling, in a process that has made no call of attention yet."""
    row = ROWS[name]
    inputs, array = wait((row.inputs(), row.array()))
    if has_function:
        return wall_seconds(Call(row.step, None, array, *inputs))
    attend = functools.partial(
        jax_fmha.dot_product_attention, is_causal=row.causal, implementation="cuda"
    )
    return wall_seconds(Call(with_gradients(attend), *inputs))


def report_first_calls(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            variable: os.path.join(folder, variable)
            for variable in ("JAX_FMHA_CACHE_DIR", "CUDA_CACHE_PATH")
        }
        for what, has_function in (
            ("with empty caches", True),
            ("in a second process", True),
            ("without the score function", False),
        ):
            with mock.patch.dict(os.environ, caches), contextlib.closing(Worker()) as process:
                seconds = process.run(first_call_seconds, name, has_function)
            print(f"{name}'s first call {what}: {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.preparation", description=__doc__)
    parser.add_argument("only", nargs="?", choices=("masks", "first-calls"))
    only = parser.parse_args().only
    timing.require_gpu()
    for name in MASKS if only != "first-calls" else ():
        report_mask(ROWS[name])
    for name in SCORES if only != "masks" else ():
        report_first_calls(name)


if __name__ == "__main__":
    main()
