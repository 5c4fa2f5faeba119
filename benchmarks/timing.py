"""Elapsed time on the device, from a call's first start to its last end, as CUPTI reports it."""

import collections
import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.calls import Launch, wait

BURSTS = 3
PAUSE_SECONDS = 0.05  # Lets the card recover, so that no contender inherits another's throttling.
BURST_SECONDS = 0.006
MIN_LAUNCHES, MAX_LAUNCHES = 2, 15


class Event(NamedTuple):
    """A kernel, a memset or a copy. Times are in seconds."""

    start: float
    end: float
    name: str


class Timing(NamedTuple):
    seconds: float
    events: int


def require_gpu() -> None:
    if jax.default_backend() != "gpu":
        sys.exit("The benchmark needs a GPU, and JAX has found none.")


def time_launches(launches: Mapping[str, Launch]) -> dict[str, Timing]:
    """The contenders take turns, a burst each."""
    count = min(map(warm_up, launches.values()))
    with recording() as trace:
        for _, (name, launch) in itertools.product(range(BURSTS), launches.items()):
            time.sleep(PAUSE_SECONDS)
            trace.burst(name, launch, count)
    return {name: median(trace.timings[name]) for name in launches if trace.timings[name]}


def warm_up(launch: Launch) -> int:
    """Gives the number of launches for a burst."""
    for _ in range(3):  # XLA builds its CUDA graph in the second.
        start = time.perf_counter()
        wait(launch())
    count = round(BURST_SECONDS / (time.perf_counter() - start))
    return min(max(count + 1, MIN_LAUNCHES), MAX_LAUNCHES)


def median(timings: Sequence[Timing]) -> Timing:
    seconds, events = zip(*timings, strict=True)
    return Timing(statistics.median(seconds), statistics.mode(events))


class Trace:
    """Bursts in one profiler trace, which is slow to start and to stop."""

    def __init__(self) -> None:
        self.timings: dict[str, list[Timing]] = collections.defaultdict(list)
        self._bursts: list[tuple[str, int]] = []
        self._word = jnp.zeros(1, jnp.int32)

    def mark(self) -> None:
        """A kernel that no contender has separates the bursts."""
        jax.lax.population_count(self._word).block_until_ready()

    def burst(self, name: str, launch: Launch, count: int) -> None:
        for _ in range(count - 1):
            launch()
        wait(launch())
        self.mark()
        self._bursts.append((name, count))

    def read(self, events: Sequence[Event]) -> None:
        """Fills `timings`."""
        events = sorted(events)
        marks = [index for index, event in enumerate(events) if event.name == events[-1].name]
        if len(marks) != len(self._bursts) + 1:
            raise RuntimeError(
                f"the profiler gave {len(events)} events, with {len(marks)} of the "
                f"{len(self._bursts) + 1} marks between bursts"
            )
        for (name, count), (first, end) in zip(
            self._bursts, itertools.pairwise(marks), strict=True
        ):
            self.timings[name] += elapsed(events[first + 1 : end], count)


def elapsed(events: Sequence[Event], count: int) -> list[Timing]:
    """Times the launches of a burst, from its sorted events. Gives none if some are missing.

    The first launch is left out: it finds the device idle, so its gaps are the host's.
    """
    size, rest = divmod(len(events), count)
    if rest or not size:
        return []
    launches = [events[start : start + size] for start in range(0, len(events), size)]
    if len({tuple(sorted(event.name for event in each)) for each in launches}) > 1:
        return []
    return [Timing(max(event.end for event in each) - each[0].start, size) for each in launches[1:]]


@contextlib.contextmanager
def recording() -> Iterator[Trace]:
    """Sees the work of every library in the process. The timings are there once it has ended."""
    trace, options = Trace(), jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    options.enable_hlo_proto = False
    trace.mark()  # Compiles it.
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            # The profiler drops events that its clock puts outside the trace.
            time.sleep(PAUSE_SECONDS / 2)
            trace.mark()
            yield trace
            time.sleep(PAUSE_SECONDS / 2)
        [path] = Path(folder).rglob("*.xplane.pb")
        trace.read(device_events(jax.profiler.ProfileData.from_file(str(path))))


def device_events(profile: jax.profiler.ProfileData) -> list[Event]:
    return [
        Event(event.start_ns / 1e9, (event.start_ns + event.duration_ns) / 1e9, event.name)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")  # Others hold the profiler's own overhead.
        for event in line.events
    ]
