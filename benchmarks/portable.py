"""Measures the portable kernels beside FlashAttention-2, which is PyTorch's flash back end."""

import functools
import os
import statistics
from typing import Any

os.environ["JAX_FMHA_KERNELS"] = "portable"
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")

import jax_fmha
from benchmarks import timing
from benchmarks.attention import Attention
from benchmarks.calls import Call, TorchCall, results_of
from benchmarks.measurement import measure
from benchmarks.table import WORKLOADS
from benchmarks.workload import OURS, Case, Workload, against, widened


def flash_attention_2(workload: Attention, *tensors: Any) -> list[Any]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    *leaves, dout = [each.transpose(1, 2) for each in (*tensors[:3], tensors[-1])]
    leaves = [each.requires_grad_(workload.trains) for each in leaves]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(
            *leaves, is_causal=workload.causal, enable_gqa=True
        )
    gradients = torch.autograd.grad(out, leaves, dout) if workload.trains else ()
    return [each.detach().transpose(1, 2) for each in (out, *gradients)]


def prepare(workload: Attention) -> Case:
    inputs = workload.inputs()
    attend = functools.partial(
        jax_fmha.dot_product_attention, is_causal=workload.causal, implementation="cuda"
    )
    peer = TorchCall(functools.partial(flash_attention_2, workload), inputs)
    calls = {OURS: Call(workload.whole_step(attend), *inputs), "FA2": peer}
    check = against(lambda: widened(results_of(lambda: [each.contiguous() for each in peer()])))
    return Case(workload.operations() / 1e12, calls, check, unchecked=("FA2",))


def is_plain(workload: Workload) -> bool:
    return (
        type(workload) is Attention
        and workload.name.startswith(("fwd/", "train/"))
        and workload.left is None
        and workload.sizes[0] == workload.sizes[1]
    )


def main() -> None:
    timing.require_gpu()
    print(f"|Workload|{OURS}|FA2|Ratio|\n|---|---:|---:|---:|")
    ratios = []
    for workload in filter(is_plain, WORKLOADS):
        result = measure(prepare(workload))
        for problem in result.problems:
            print(f"{workload.name}: {problem}")
        if len(rates := result.rates) == 2:
            ratios.append(rates[OURS] / rates["FA2"])
            print(f"|{workload.name}|{rates[OURS]:.0f}|{rates['FA2']:.0f}|{ratios[-1]:.3f}|")
    if ratios:
        print(f"Geometric mean {statistics.geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}")


if __name__ == "__main__":
    main()
