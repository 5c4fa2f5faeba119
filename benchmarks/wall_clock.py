"""What bursts on the device leave out: sustained load, ten times the size, and the host's time."""

import dataclasses
import functools
import os
import statistics
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")  # PyTorch needs some too.

import jax
import jax.numpy as jnp

import jax_fmha
from benchmarks import timing
from benchmarks.attention import Attention
from benchmarks.calls import Launch, wait
from benchmarks.table import WORKLOADS
from benchmarks.workload import OURS, normal

HEADLINES = ("model/llama-8k", "train/llama-8k")
LOAD_SECONDS = 3.0
QUEUED_CALLS, EAGER_CALLS = 10, 200


def sustained_seconds(call: Launch) -> float:
    """For each call in the second half of the load, by when the card has throttled."""
    wait(call())
    ends = [time.perf_counter()]
    while len(ends) < 3 or ends[-1] - ends[0] < LOAD_SECONDS:
        wait([call() for _ in range(QUEUED_CALLS)])
        ends.append(time.perf_counter())
    ends = ends[len(ends) // 2 :]
    return (ends[-1] - ends[0]) / (len(ends) - 1) / QUEUED_CALLS


def report_sustained(workload: Attention) -> None:
    for name, call in workload.prepare().calls.items():
        rate = workload.operations() / sustained_seconds(call) / 1e12
        print(f"{workload.name} under sustained load: {name} {rate:.0f} TFLOP/s")


def report_growth(workload: Attention) -> None:
    """The rate stays if time grows as the work does."""
    for grown in (
        dataclasses.replace(workload, batch=10 * workload.batch),
        dataclasses.replace(workload, tokens=10 * workload.tokens),
    ):
        case = grown.prepare()
        rate = case.work / timing.time_launches({OURS: case.calls[OURS]})[OURS].seconds
        print(f"{workload.name} at {grown.describe()}: {rate:.0f} TFLOP/s")


def report_host_times() -> None:
    query, pool = normal((1, 16, 8, 64), 0), normal((4, 16, 8, 64), 1)
    metadata = jnp.zeros((1, 1), jnp.int32), jnp.full(1, 16, jnp.int32)
    for function, arguments in (
        (jax_fmha.dot_product_attention, (query,) * 3),
        (jax_fmha.paged_attention, (query[:, 0], pool, pool, *metadata)),
    ):
        for how, caller in (("eagerly", function), ("under jit", jax.jit(function))):
            call, seconds = functools.partial(caller, *arguments), []
            for _ in range(EAGER_CALLS):
                start, result = time.perf_counter(), call()
                seconds.append(time.perf_counter() - start)
                wait(result)
            print(
                f"{function.__name__} {how}: {statistics.median(seconds) * 1e6:.0f} us on the host"
            )


def main() -> None:
    timing.require_gpu()
    report_host_times()
    for workload in WORKLOADS:
        if workload.name in HEADLINES and isinstance(workload, Attention):
            report_sustained(workload)
            report_growth(workload)


if __name__ == "__main__":
    main()
