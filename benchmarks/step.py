"""A serving step: one layer's write and attention, for one new token a sequence."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from benchmarks import calls
from benchmarks.workload import OURS, Case, against, normal

PAGE, KV_HEADS = 16, 8


class StepCall(calls.Call):
    """Updates donated pools. Its chain goes through layers that have pages of their own in them."""

    def __init__(
        self, step: Callable[..., Any], pools: Any, tables: np.ndarray, *arguments: Any
    ) -> None:
        self._step, self._pools, self._tables = jax.jit(step), pools, tables
        self.arguments, self._alone = arguments, self._launcher(1)

    def __call__(self) -> Any:
        return self._alone()

    def chain(self) -> calls.Launch:
        return self._launcher(calls.CHAIN_LENGTH)

    def _launcher(self, layers: int) -> calls.Launch:
        @functools.partial(jax.jit, donate_argnums=0, compiler_options=calls.CHAIN_OPTIONS)
        def program(pools: Any, arguments: Any) -> Any:
            for layer in range(layers):
                # The pools order the calls. As constants, the tables cost the host no buffer.
                out, pools = self._step(pools, self._tables[layer % len(self._tables)], *arguments)
                if layer + 1 < layers:
                    calls.keep(out)
            return out, pools

        def launch() -> Any:
            out, self._pools = program(self._pools, self.arguments)
            return out

        return launch


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    sequences: int
    keys: int
    heads: int = 32
    size: int = 128
    left: int | None = None  # With a window come sinks, as in gpt-oss.
    is_fp8: bool = False
    rotates: bool = False
    unit: str = "GB/s"

    def describe(self) -> str:
        shape = f"{self.sequences} x {self.keys} keys, {self.heads}/{KV_HEADS}, d{self.size}"
        window = f", window {self.left}, sinks" * (self.left is not None)
        return (
            f"{shape}, page {PAGE}{window}"
            + ", e4m3 KV cache" * self.is_fp8
            + ", rotary" * self.rotates
        )

    def prepare(self) -> Case:
        seen = self.keys if self.left is None else self.left + 1
        moved = self.sequences * seen * KV_HEADS * self.size * (2 if self.is_fp8 else 4)
        layers = min(-(-calls.CYCLE_BYTES // moved), calls.CHAIN_LENGTH)
        pages = np.random.default_rng(0).permutation(layers * self.sequences * seen // PAGE)
        freed = [(0, 0), (0, 0), ((self.keys - seen) // PAGE, 0)]
        tables = np.pad(
            pages.reshape(layers, self.sequences, -1), freed, constant_values=-1
        ).astype(np.int32)
        pools: Any = tuple(normal((len(pages), PAGE, KV_HEADS, self.size), seed) for seed in (1, 2))
        pools = tuple(map(jax_fmha.quantize, pools)) if self.is_fp8 else pools
        heads = self.heads, KV_HEADS, KV_HEADS
        tokens = [
            normal((self.sequences, each, self.size), seed) for seed, each in enumerate(heads, 3)
        ]
        arrays: dict[str, Any] = (
            {} if self.left is None else {"sinks": jnp.linspace(-1, 3, self.heads)}
        )
        if self.rotates:
            angles = jnp.outer(jnp.arange(self.keys), 1e4 ** -jnp.linspace(0, 1, self.size // 2))
            arrays["rotary"] = jax_fmha.Rotary(jnp.cos(angles), jnp.sin(angles))
        arguments = jnp.full(self.sequences, self.keys), tokens, arrays

        def step(
            pools: Any,
            table: Any,
            lengths: Any,
            tokens: Any,
            arrays: Any,
            implementation: Any = "cuda",
        ) -> Any:
            options = {"local_window_size": (self.left, 0), "implementation": implementation}
            return jax_fmha.append_and_attend(*tokens, pools, table, lengths, **arrays, **options)

        exact = jax.jit(lambda *given: step(*given, "xla")[0].astype(jnp.float32))(
            pools, tables[0], *arguments
        )
        return Case(
            moved / 1e9, {OURS: StepCall(step, pools, tables, *arguments)}, against(lambda: exact)
        )


ROWS = (
    Step("step/1x2k", 1, 2048),
    Step("step/8x2k", 8, 2048),
    Step("step/8x2k-rotary", 8, 2048, rotates=True),
    Step("step/64x2k", 64, 2048),
    Step("step/window", 8, 2048, 64, 64, left=127),
    Step("step/fp8", 64, 2048, is_fp8=True),
)
