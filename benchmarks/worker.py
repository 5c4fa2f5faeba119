"""Measures in another process, since a CUDA error or a crash spoils the one that it happens in."""

import dataclasses
import importlib.metadata
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any

import jax

from benchmarks import measurement, timing
from benchmarks.table import WORKLOADS

TIMEOUT_SECONDS = 240  # FlexAttention compiles its kernels within this time.


class Worker:
    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A failure ends the process. If earlier work may be to blame, a new one tries again."""
        is_new = self._pool is None
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._pid = self._pool.submit(os.getpid).result()
        future = self._pool.submit(function, *arguments)
        try:
            return future.result(TIMEOUT_SECONDS)
        except Exception as error:
            traceback.print_exc()
            if not isinstance(error, BrokenExecutor):
                os.kill(self._pid, signal.SIGKILL)
            self.close()
            if is_new:
                raise
        return self.run(function, *arguments)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


def describe_machine() -> tuple[str, str]:
    """The card, and the versions of JAX and the peers."""
    timing.require_gpu()
    found = {
        each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()
    }
    names = ("jax", "nvidia-cudnn-cu13", "fa3-fwd", "flash-attn3-jax", "torch")
    versions = ", ".join(f"{name} {found[name]}" for name in names if name in found)
    return jax.devices()[0].device_kind, versions


def measure(name: str, without: Collection[str] = ()) -> measurement.Result:
    [workload] = [each for each in WORKLOADS if each.name == name]
    case = workload.prepare()
    calls = {contender: call for contender, call in case.calls.items() if contender not in without}
    return measurement.measure(dataclasses.replace(case, calls=calls))
