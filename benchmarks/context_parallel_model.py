"""Models the time of each context-parallel strategy, for docs/sharding.md. It measures nothing.

`python -m benchmarks.context_parallel_model` rewrites the table, from the kernels' rates in
docs/performance.md and the bytes that `strategy="auto"` counts.
"""

import re
from pathlib import Path
from typing import NamedTuple

from jax_fmha._parallel.costs import STRATEGIES, Costs, Strategy
from jax_fmha._parallel.ring_schedule import Steps
from jax_fmha._parallel.shards import Shards
from jax_fmha._problem import COLLECTIVE_SMS

DOCS = Path(__file__).parents[1] / "docs"
KEY_HEADS, GROUP_HEADS, HEAD_SIZE = 8, 4, 128
TOKENS = 2**15, 2**17, 2**20
NODE_GPUS, SMS = 8, 132
NVLINK, NETWORK = 360e9, 40e9  # Bytes a second that a GPU sends: 80% of 450 GB/s and of 400 Gb/s.
BACKWARD_FLOPS = 2.5  # In forward passes, as the benchmark counts them.


class Seconds(NamedTuple):
    kernels: float
    waiting: float


def costs_of(tokens: int, devices: int) -> Costs:
    """Causal attention in zigzag order, in 16 bits."""
    chunk = tokens // (2 * devices)
    steps = Steps(Shards("tokens", devices, is_zigzag=True), chunk, chunk, left=None, right=0)
    return Costs(steps, KEY_HEADS, GROUP_HEADS, HEAD_SIZE, HEAD_SIZE)


def kernel_seconds(costs: Costs) -> tuple[float, float]:
    """Of each pass, on one device."""
    page = (DOCS / "performance.md").read_text()
    forward_rate, training_rate = (
        1e12 * float(re.findall(rf"(?m)^\|{name}/llama-8k\|.*?(\d+) TFLOP/s", page)[0])
        for name in ("model", "train")
    )
    flops = 4 * HEAD_SIZE * KEY_HEADS * GROUP_HEADS * costs.pairs_of(0)
    forward = flops / forward_rate
    return forward, (1 + BACKWARD_FLOPS) * flops / training_rate - forward


def link_rate(strategy: Strategy, devices: int) -> float:
    """Bytes a second, over all that a device sends."""
    if devices <= NODE_GPUS:
        return NVLINK
    if strategy == "all_to_all":
        return NETWORK * (devices - 1) / (devices - NODE_GPUS)
    # A ring crosses between two nodes on one GPU's link. NCCL's gathers use all of a node's.
    return NETWORK if strategy == "ring" else min(NVLINK, NODE_GPUS * NETWORK)


def training_step(strategy: Strategy, tokens: int, devices: int) -> Seconds:
    costs, rate = costs_of(tokens, devices), link_rate(strategy, devices)
    passes = kernel_seconds(costs)
    forward, backward = (costs.bytes_sent(strategy, is_backward=x) / rate for x in (False, True))
    if strategy != "ring":
        return Seconds(sum(passes), forward + backward)
    # Each step takes the longer of its kernels and its transfer. Forward, the last sends nothing.
    # Backward, it sends only dK and dV, which then have one more hop to go.
    steps = [each / devices * SMS / (SMS - COLLECTIVE_SMS) for each in passes]
    keys, gradients = forward / (devices - 1), (backward - forward) / (devices + 1)
    waiting = (devices - 1) * (max(keys - steps[0], 0) + max(keys + gradients - steps[1], 0))
    return Seconds(devices * sum(steps), waiting + max(gradients - steps[1], 0) + gradients)


def table() -> str:
    names = "|".join(f'`"{strategy}"`' for strategy in STRATEGIES)
    lines = [f"|GPUs|Tokens|Kernels alone|{names}|", "|---|" + "---:|" * (2 + len(STRATEGIES))]
    for devices in (NODE_GPUS, 4 * NODE_GPUS):
        for tokens in TOKENS:
            times = [sum(kernel_seconds(costs_of(tokens, devices)))]
            times += [sum(training_step(strategy, tokens, devices)) for strategy in STRATEGIES]
            cells = "|".join(f"{1e3 * each:,.{int(each < 0.1)}f}" for each in times)
            where = "on NVLink" if devices == NODE_GPUS else f"in {devices // NODE_GPUS} nodes"
            lines.append(f"|{devices} {where}|{tokens:,}|{cells}|")
    return "\n".join(lines)


def with_table(page: str) -> str:
    return re.sub(r"(?s)(?<=<!-- model -->\n).*(?=<!-- end of model -->)", table() + "\n", page)


if __name__ == "__main__":
    path = DOCS / "sharding.md"
    path.write_text(with_table(path.read_text()))
    print(table())
