"""Looks for cliffs: seeded shapes that the table lacks, beside cuDNN and FlashAttention-3."""

import argparse
import collections
import dataclasses
import itertools
import math
import os
import random
import statistics
from collections.abc import Iterator

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")  # PyTorch needs some too.

from benchmarks import timing
from benchmarks.attention import Attention
from benchmarks.calls import results_of
from benchmarks.measurement import measure
from benchmarks.workload import OURS, Case, against, widened

COUNT, TRAINING_COUNT = 150, 40
SIZES = (40, 48, 64, 64, 72, 80, 96, 112, 128, 128, 128, 160, 192, 224, 256)
GROUPS = (1, 1, 2, 3, 4, 5, 7, 8, 12, 16)
NUM_SMS, TILE_ROWS = 132, 128
MAX_OPERATIONS, MAX_ELEMENTS = 2e13, 2**27
# Query and KV heads of size 128 in open models, whole or as tensor parallelism leaves them.
MODEL_HEADS = (
    *((12, 12), (24, 24), (32, 32), (16, 8), (24, 8), (32, 8), (40, 8), (48, 8), (12, 2)),
    *((28, 4), (64, 8), (16, 2), (96, 8), (64, 4), (32, 2), (4, 1), (7, 1), (8, 1)),
)


def shapes() -> Iterator[Attention]:
    generator = random.Random(0)
    for index in itertools.count():
        size, group = generator.choice(SIZES), generator.choice(GROUPS)
        kv_heads, batch = generator.choice((1, 2, 4, 8)), generator.choice((1, 1, 2, 3, 8, 32))
        tokens = round(100 * 400 ** generator.random())
        if index % 6 == 0:  # A little over one wave of tiles.
            batch = 1
            tokens = math.ceil(1.05 * NUM_SMS * TILE_ROWS / (group * kv_heads))
        name = generator.choice(("fwd/", "fwd/", "train/"))
        workload = Attention(
            name,
            batch,
            (tokens | 1) + (name == "train/"),  # cuDNN cannot train at odd lengths.
            (group * kv_heads, kv_heads),
            (size, size),
            causal=generator.random() < 0.5,
        )
        elements = batch * tokens * group * kv_heads * size
        if elements <= MAX_ELEMENTS and workload.operations() <= MAX_OPERATIONS:
            yield workload


def training_shapes() -> Iterator[Attention]:
    generator = random.Random(0)
    for heads in itertools.cycle(MODEL_HEADS):
        while True:
            batch = generator.choice((1, 1, 2, 3, 4, 6, 8))
            tokens = 2 * round(500 * 40 ** generator.random())
            is_causal = generator.random() < 0.75
            workload = Attention("train/", batch, tokens, heads, (128, 128), causal=is_causal)
            if workload.operations() <= 2 * MAX_OPERATIONS:
                break
        yield workload


def prepare(workload: Attention) -> Case:
    """The float32 reference would not fit, so the peers are checked against our results."""
    case, count = workload.prepare(), 4 if workload.trains else 1
    check = against(lambda: widened(results_of(case.calls[OURS])[:count]), widened)
    return dataclasses.replace(case, check=check, unchecked=(OURS,))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("end", type=int, nargs="?")
    parser.add_argument("--training", action="store_true", help="real models' training shapes")
    arguments = parser.parse_args()
    timing.require_gpu()
    print(f"|Index|Pass|Shape|{OURS}|Best peer|Ratio|\n|---:|---|---|---:|---:|---:|")
    groups = collections.defaultdict(list)
    workloads, count = (
        (training_shapes(), TRAINING_COUNT) if arguments.training else (shapes(), COUNT)
    )
    end = count if arguments.end is None else arguments.end
    for index, workload in itertools.islice(enumerate(workloads), arguments.first, end):
        result = measure(prepare(workload))
        for problem in result.problems:
            print(f"{index}, {workload.describe()}: {problem}")
        peers = [rate for name, rate in result.rates.items() if name != OURS]
        if peers and OURS in result.rates:
            ours, best = result.rates[OURS], max(peers)
            kind = "Training" if workload.trains else "Forward"
            length = "100 microseconds or more" if result.seconds[OURS] >= 100e-6 else "Less"
            groups[kind, length].append(ours / best)
            cells = index, kind, workload.describe(), round(ours), round(best)
            print(f"|{'|'.join(map(str, cells))}|{ours / best:.3f}|", flush=True)

    print("\n|Pass|A call takes|Shapes|Geometric mean|Lowest|More than 3% behind|")
    print("|---|---|---:|---:|---:|---:|")
    for (kind, length), ratios in sorted(groups.items()):
        mean, behind = statistics.geometric_mean(ratios), sum(ratio < 0.97 for ratio in ratios)
        print(f"|{kind}|{length}|{len(ratios)}|{mean:.2f}|{min(ratios):.2f}|{behind}|")


if __name__ == "__main__":
    main()
