"""Looks for calls that `jax.nn` runs faster: seeded shapes, over all dtypes and modes."""

import argparse
import collections
import functools
import itertools
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.calls import CHAIN_OPTIONS, Launch, wait
from benchmarks.drop_in import XLA, DropIn, Mode
from benchmarks.measurement import summary
from benchmarks.workload import OURS

COUNT = 200
SIZES = (8, 16, 32, 32, 40, 64, 64, 64, 72, 96, 128, 128, 128, 192, 256, 320, 512)
DTYPES = ("bfloat16", "float16", "float32")
MODES: tuple[Mode, ...] = ("forward", "train", "jvp")
MAX_ELEMENTS, MAX_PAIRS = 2**24, 2**28
BEHIND = 0.95
# Every call is a CUDA graph, so that the host's pace does not count.
_OPTIONS = CHAIN_OPTIONS | {"xla_gpu_graph_min_graph_size": 1}
_SHAPES_IN_A_TRACE, _LAUNCHES = 25, 6
_COMPARED = 2**20  # Elements of each result.


def shapes() -> Iterator[DropIn]:
    generator = random.Random(0)
    while True:
        queries, keys = (round(4096 ** generator.random()) for _ in range(2))
        is_self_attention = generator.random() < 0.7
        keys = queries if is_self_attention else keys
        kv_heads, group = generator.choice((1, 2, 4, 8, 16)), generator.choice((1, 1, 1, 2, 4))
        batch, size = round(2048 ** generator.random()), generator.choice(SIZES)
        row = DropIn(
            "sweep",
            batch,
            (queries, keys),
            (group * kv_heads, kv_heads),
            size,
            generator.choice(MODES),
            generator.choice(DTYPES),
            causal=is_self_attention and generator.random() < 0.4,
        )
        heads = batch * group * kv_heads
        if heads * max(row.tokens) * size <= MAX_ELEMENTS and heads * queries * keys <= MAX_PAIRS:
            yield row


@functools.cache
def _normals(dtype: Any) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(2 * MAX_ELEMENTS, np.float32).astype(dtype)


def inputs_of(row: DropIn) -> list[jax.Array]:
    """They come from the host, since making them on the GPU would take a program for each shape."""
    return [
        jax.device_put(_normals(each.dtype)[1_000_003 * index :][: each.size].reshape(each.shape))
        for index, each in enumerate(jax.eval_shape(row.inputs))
    ]


def compiled(row: DropIn) -> dict[str, Launch]:
    """The contenders that take the call."""
    inputs, launches = inputs_of(row), {}
    for name, attend in row.contenders().items():
        program = jax.jit(row.whole_step(attend), compiler_options=_OPTIONS)
        try:
            launches[name] = functools.partial(program.lower(*inputs).compile(), *inputs)
        except Exception as error:
            if name == OURS:
                raise
            print(f"{row.mode} at {row.describe()}: {name} failed with {summary(error)[:100]}")
    return launches


def check(row: DropIn, launches: dict[str, Launch]) -> None:
    """It also warms them up. A CUDA graph cannot be captured while other threads compile."""
    results = {name: wait(launch()) for name, launch in launches.items()}
    if XLA in results and not (error := _difference(results[OURS], results[XLA])) < 0.03:
        raise ValueError(f"{row.mode} at {row.describe()} differs from {XLA} by {error:.2g}")


def _difference(ours: Any, theirs: Any) -> float:
    """Over all results together, since with one key dQ and dK are only rounding."""
    one, other = (
        np.concatenate(
            [np.asarray(leaf).ravel()[-_COMPARED:].astype(jnp.float32) for leaf in leaves]
        )
        for leaves in map(jax.tree.leaves, (ours, theirs))
    )
    return float(np.linalg.norm(one - other) / np.linalg.norm(other))


def timed(calls: list[dict[str, Launch]]) -> list[dict[str, float]]:
    """In seconds."""
    with timing.recording() as trace:
        for index, launches in enumerate(calls):
            for name, launch in launches.items():
                trace.burst(f"{index} {name}", launch, _LAUNCHES)
    return [
        {
            name: timing.median(timings).seconds
            for name in launches
            if (timings := trace.timings[f"{index} {name}"])
        }
        for index, launches in enumerate(calls)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drop_in_sweep", description=__doc__)
    parser.add_argument("indices", type=int, nargs="*", default=range(COUNT))
    indices = parser.parse_args().indices
    timing.require_gpu()
    rows = list(itertools.islice(shapes(), max(indices) + 1))
    print(f"|Index|Mode|Shape|{OURS}, microseconds|Best peer|Microseconds|Ratio|")
    print("|---:|---|---|---:|---|---:|---:|")
    groups = collections.defaultdict(list)
    for first in range(0, len(indices), _SHAPES_IN_A_TRACE):
        some = indices[first : first + _SHAPES_IN_A_TRACE]
        with ThreadPoolExecutor() as pool:
            calls = list(pool.map(compiled, (rows[index] for index in some)))
        for index, launches in zip(some, calls, strict=True):
            check(rows[index], launches)
        for index, seconds in zip(some, timed(calls), strict=True):
            row, ours = rows[index], seconds.pop(OURS, None)
            if ours is None or not seconds:
                print(f"{index}: the launches differ in the trace")
                continue
            best, peer = min(zip(seconds.values(), seconds, strict=True))
            groups[row.mode, "float32" if row.dtype == "float32" else "16-bit"].append(best / ours)
            cells = index, row.mode, row.describe(), f"{ours * 1e6:.1f}", peer, f"{best * 1e6:.1f}"
            print(f"|{'|'.join(map(str, cells))}|{best / ours:.2f}|", flush=True)

    print("\n|Mode|Inputs|Shapes|Geometric mean|Lowest|More than 5% behind|")
    print("|---|---|---:|---:|---:|---:|")
    for (mode, kind), ratios in sorted(groups.items()):
        mean, behind = statistics.geometric_mean(ratios), sum(each < BEHIND for each in ratios)
        print(f"|{mode}|{kind}|{len(ratios)}|{mean:.2f}|{min(ratios):.2f}|{behind}|")


if __name__ == "__main__":
    main()
