"""Measures the portable kernels beside FlashAttention-2, which is PyTorch's flash back end."""

import functools
import os
import statistics
from typing import Any

os.environ["JAX_FMHA_KERNELS"] = "portable"
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")

import jax
import jax.numpy as jnp

import jax_fmha
from benchmarks import timing
from benchmarks.attention import Attention
from benchmarks.table import WORKLOADS
from benchmarks.workload import OURS, check

MEAN_TARGET, ROW_TARGET = 1.00, 0.90


def flash_attention_2(workload: Attention, inputs: list[jax.Array]) -> timing.Call:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    tensors = [torch.from_dlpack(each).transpose(1, 2) for each in jax.block_until_ready(inputs)]
    leaves = [each.requires_grad_(workload.trains) for each in tensors[:3]]

    def call() -> Any:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(
                *leaves, is_causal=workload.causal, enable_gqa=True
            )
        gradients = torch.autograd.grad(out, leaves, tensors[3]) if workload.trains else ()
        return [each.detach().transpose(1, 2) for each in (out, *gradients)]

    return call


def ratio(workload: Attention) -> float:
    inputs = workload.inputs()
    attend = functools.partial(
        jax_fmha.dot_product_attention, is_causal=workload.causal, implementation="cuda"
    )
    calls = {
        OURS: functools.partial(jax.jit(workload.whole_step(attend)), *inputs),
        "FA2": flash_attention_2(workload, inputs),
    }
    timing.wait(theirs := [each.float().contiguous() for each in calls["FA2"]()])
    check(OURS, calls[OURS](), [jnp.from_dlpack(each) for each in theirs])
    rates = workload.rates(calls)
    print(
        f"|{workload.name}|{rates[OURS]:.0f}|{rates['FA2']:.0f}|{rates[OURS] / rates['FA2']:.3f}|"
    )
    return rates[OURS] / rates["FA2"]


def main() -> None:
    timing.require_gpu()
    print(f"|Workload|{OURS}|FA2|Ratio|\n|---|---:|---:|---:|")
    ratios = [
        ratio(each)
        for each in WORKLOADS
        if type(each) is Attention and each.name.startswith(("fwd/", "train/"))
        if each.left is None and each.sizes[0] == each.sizes[1]
    ]
    print(f"Geometric mean {statistics.geometric_mean(ratios):.3f} (target {MEAN_TARGET:.2f})")
    print(f"Lowest {min(ratios):.3f} (target {ROW_TARGET:.2f})")


if __name__ == "__main__":
    main()
