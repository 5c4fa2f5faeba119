"""Calls that `jax.nn.dot_product_attention` takes too, beside both its implementations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

import jax_fmha
from benchmarks.attention import compiled_quickly, in_float32, with_gradients
from benchmarks.calls import Call, TorchCall
from benchmarks.workload import OURS, Case, against, normal, widened

XLA, CUDNN = "jax.nn", "cuDNN"
Mode = Literal["forward", "train", "jvp"]

# Of the forward pass's two GEMMs: all gradients take five more, and a tangent four.
_WORK = {"forward": 1, "train": 3.5, "jvp": 3}
_MAX_XLA_PAIRS = 2**31


@dataclasses.dataclass(frozen=True)
class DropIn:
    name: str
    batch: int
    tokens: tuple[int, int]
    heads: tuple[int, int]
    size: int
    mode: Mode = "forward"
    dtype: str = "bfloat16"
    causal: bool = False
    has_bias: bool = False  # One for each head, which training learns.
    unit: str = "TFLOP/s"

    def describe(self) -> str:
        tokens = "/".join(map(str, dict.fromkeys(self.tokens)))
        parts = [f"{self.batch} x {tokens}", "{}/{}".format(*self.heads), f"d{self.size}"]
        parts += [self.dtype] * (self.dtype != "bfloat16") + ["causal"] * self.causal
        return ", ".join(parts + ["bias"] * self.has_bias)

    def work(self) -> float:
        """In TFLOP, or in the GB that must be read and written."""
        queries, keys = self.tokens
        if self.unit == "GB/s":
            rows = self.batch * (queries * self.heads[0] + keys * self.heads[1])
            passes = 2 if self.mode == "forward" else 5.5
            return passes * rows * self.size * jnp.dtype(self.dtype).itemsize / 1e9
        pairs = sum(min(row + 1, keys) for row in range(queries)) if self.causal else queries * keys
        return 4 * self.size * pairs * self.batch * self.heads[0] * _WORK[self.mode] / 1e12

    def inputs(self) -> list[jax.Array]:
        """Q, K, V and any bias; then dO, or a tangent for each."""
        rows, keys = (
            (self.batch, *pair, self.size) for pair in zip(self.tokens, self.heads, strict=True)
        )
        shapes = [rows, keys, keys] + [(1, self.heads[0], *self.tokens)] * self.has_bias
        shapes += {"forward": [], "train": [rows], "jvp": shapes}[self.mode]
        return [normal(shape, seed).astype(self.dtype) for seed, shape in enumerate(shapes)]

    def whole_step(self, attend: Callable[..., Any]) -> Callable[..., Any]:
        def with_tangent(*arrays: jax.Array) -> Any:
            return jax.jvp(attend, arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :])

        return {"forward": attend, "train": with_gradients(attend), "jvp": with_tangent}[self.mode]

    def contenders(self) -> dict[str, Callable[..., Any]]:
        def calling(function: Callable[..., Any], implementation: str | None) -> Callable[..., Any]:
            return functools.partial(function, is_causal=self.causal, implementation=implementation)

        # "cuda" rules out a fallback. But by default, one key needs no kernel.
        implementation = None if self.tokens[1] == 1 else "cuda"
        contenders = {OURS: calling(jax_fmha.dot_product_attention, implementation)}
        if self.batch * self.heads[0] * self.tokens[0] * self.tokens[1] <= _MAX_XLA_PAIRS:
            contenders[XLA] = calling(jax.nn.dot_product_attention, "xla")
        if self.suits_cudnn():
            contenders[CUDNN] = calling(jax.nn.dot_product_attention, "cudnn")
        return contenders

    def suits_cudnn(self) -> bool:
        fits = self.dtype != "float32" and self.size <= 256 and self.size % 8 == 0
        is_even = not any(each % 2 for each in self.tokens)
        return fits and (self.mode == "forward" or (self.mode == "train" and is_even))

    def prepare(self) -> Case:
        inputs = self.inputs()
        calls: dict[str, Call | TorchCall] = {
            name: Call(self.whole_step(attend), *inputs)
            for name, attend in self.contenders().items()
        }
        exact = compiled_quickly(self.whole_step(functools.partial(in_float32, causal=self.causal)))
        count = {"forward": 1, "train": 4, "jvp": 2}[self.mode]
        check = against(
            lambda: jax.tree.leaves(exact(*widened(self.sample(inputs))))[:count], self.sample
        )
        return Case(self.work(), calls, check)

    def sample(self, arrays: list[jax.Array]) -> list[jax.Array]:
        """The last batch element's last KV head, with its query heads."""
        group = self.heads[0] // self.heads[1]
        return [
            array[-1, -group:]
            if self.has_bias and index == 3 and len(array) == 1
            else array[-1, :, -(array.shape[2] // self.heads[1]) :]
            for index, array in enumerate(arrays)
        ]


def _both_passes(row: DropIn) -> tuple[DropIn, DropIn]:
    return row, dataclasses.replace(row, name=f"{row.name}-train", mode="train")


ROWS = (
    *_both_passes(
        DropIn("float32/d64", 8, (2048, 2048), (12, 12), 64, dtype="float32", causal=True)
    ),
    *_both_passes(DropIn("float32/d128", 2, (4096, 4096), (16, 16), 128, dtype="float32")),
    *_both_passes(DropIn("wide/d512", 1, (8192, 8192), (32, 4), 512, causal=True)),
    DropIn("jvp/d64", 4, (4096, 4096), (16, 16), 64, "jvp"),
    *_both_passes(DropIn("short/swin", 4096, (49, 49), (4, 4), 32, has_bias=True, unit="GB/s")),
    *_both_passes(DropIn("short/16", 8192, (16, 16), (8, 8), 64, unit="GB/s")),
)
