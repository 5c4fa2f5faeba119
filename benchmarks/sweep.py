"""Looks for cliffs: seeded shapes that the table lacks, beside cuDNN and FlashAttention-3."""

import argparse
import itertools
import math
import os
import random
import statistics
from collections.abc import Iterator

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")  # PyTorch needs some too.

import jax
import jax.numpy as jnp

from benchmarks import timing
from benchmarks.attention import Attention
from benchmarks.workload import OURS, Target, check

COUNT, TARGET = 150, 0.97
SIZES = (40, 48, 64, 64, 72, 80, 96, 112, 128, 128, 128, 160, 192, 224, 256)
GROUPS = (1, 1, 2, 3, 4, 5, 7, 8, 12, 16)
MULTIPROCESSORS, TILE_ROWS = 132, 128
MOST_OPERATIONS, MOST_ELEMENTS = 2e13, 2**27


def shapes() -> Iterator[Attention]:
    generator = random.Random(0)
    for index in itertools.count():
        size, group = generator.choice(SIZES), generator.choice(GROUPS)
        key_heads, batch = generator.choice((1, 2, 4, 8)), generator.choice((1, 1, 2, 3, 8, 32))
        tokens = round(100 * 400 ** generator.random())
        if index % 6 == 0:  # A little over one wave of tiles.
            batch = 1
            tokens = math.ceil(1.05 * MULTIPROCESSORS * TILE_ROWS / (group * key_heads))
        name = generator.choice(("fwd/", "fwd/", "train/"))
        workload = Attention(
            name,
            batch,
            (tokens | 1) + (name == "train/"),  # cuDNN cannot train at odd lengths.
            (group * key_heads, key_heads),
            (size, size),
            Target(TARGET),
            causal=generator.random() < 0.5,
        )
        elements = batch * tokens * group * key_heads * size
        if elements <= MOST_ELEMENTS and workload.operations() <= MOST_OPERATIONS:
            yield workload


def measure(workload: Attention) -> dict[str, float]:
    """The float32 reference would not fit, so the contenders check each other."""
    calls = workload.calls(workload.inputs())

    def results_of(name: str) -> list[jax.Array]:
        timing.wait(results := calls[name]())
        arrays = jax.tree.leaves(results)[: 4 if workload.trains else 1]
        return [jnp.from_dlpack(array).astype(jnp.float32) for array in arrays]

    ours = results_of(OURS)
    for peer in calls.keys() - {OURS}:
        try:
            theirs = results_of(peer)
            if not all(jnp.isfinite(each).all() for each in theirs):
                raise RuntimeError("its results are not finite")
        except (NotImplementedError, RuntimeError) as error:
            print(f"{peer} does not take {workload.describe()}: {str(error).splitlines()[0]}")
            del calls[peer]
        else:
            check(f"{OURS}, against {peer},", ours, theirs)
    return workload.rates(calls)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("end", type=int, nargs="?", default=COUNT)
    arguments = parser.parse_args()
    timing.require_gpu()
    print(f"|Index|Pass|Shape|{OURS}|Best peer|Ratio|\n|---:|---|---|---:|---:|---:|")
    ratios = []
    for index, workload in itertools.islice(enumerate(shapes()), arguments.first, arguments.end):
        rates = measure(workload)
        ours = rates.pop(OURS)
        if rates:
            best = max(rates.values())
            ratios.append(ours / best)
            cells = index, workload.name[:-1], workload.describe(), round(ours), round(best)
            print(f"|{'|'.join(map(str, cells))}|{ours / best:.3f}|", flush=True)
    if ratios:
        short = sum(ratio < TARGET for ratio in ratios)
        mean = statistics.geometric_mean(ratios)
        print(f"Geometric mean {mean:.3f}; {short} of {len(ratios)} are below {TARGET}.")


if __name__ == "__main__":
    main()
