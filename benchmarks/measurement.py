"""Checks and times the contenders of one workload. One that fails does not stop the others."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from benchmarks import timing
from benchmarks.calls import CHAIN_LENGTH, Launch, results_of, wait
from benchmarks.workload import OURS, Case

CHAIN_BELOW_SECONDS = 200e-6


@dataclasses.dataclass
class Result:
    """The dictionaries are by contender."""

    rates: dict[str, float] = dataclasses.field(default_factory=dict)
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    # Where `seconds` is from a chain, the time of a call that is launched by itself.
    unchained_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    problems: list[str] = dataclasses.field(default_factory=list)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def measure(case: Case) -> Result:
    result = Result()

    @contextlib.contextmanager
    def reporting(what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            result.problems.append(f"{what} failed with {summary(error)}")

    def timed(launches: Mapping[str, Launch]) -> dict[str, timing.Timing]:
        if OURS not in launches:
            return {}
        timings = timing.time_launches(launches)
        missing = [name for name in launches if name not in timings]
        result.problems += [f"{name}'s launches differ in the trace" for name in missing]
        return timings

    calls = {}
    for name, call in case.calls.items():
        with reporting(name):
            if name in case.unchecked:
                wait(call())
            else:
                case.check(results_of(call))
            calls[name] = call
    singles = timed(calls)
    result.seconds = {name: each.seconds for name, each in singles.items()}

    if OURS in singles and singles[OURS].seconds < CHAIN_BELOW_SECONDS:
        launches = {}
        for name in singles:
            with reporting(f"{name}'s chain"):
                wait((chain := calls[name].chain())())
                launches[name] = chain
        chains = timed(launches)
        # XLA shares a kernel that depends on no input among the calls, which would flatter us.
        if OURS in chains and chains[OURS].events >= CHAIN_LENGTH * singles[OURS].events:
            result.unchained_seconds = result.seconds
            result.seconds = {name: each.seconds / CHAIN_LENGTH for name, each in chains.items()}
            result.problems += [
                f"{name}'s chain has {each.events} kernels, memsets and copies, "
                f"where one call has {singles[name].events}"
                for name, each in chains.items()
                if each.events > CHAIN_LENGTH * singles[name].events
            ]
    result.rates = {name: case.work / each for name, each in result.seconds.items()}
    return result
