"""Merging of states, which is bound by memory."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

import jax_fmha
from benchmarks.calls import Call
from benchmarks.workload import OURS, Case, against, normal

HEADS, SIZE = 32, 128


@dataclasses.dataclass(frozen=True)
class Merge:
    parts: int
    tokens: int
    unit: str = "GB/s"

    @property
    def name(self) -> str:
        return f"merge/{self.parts}x{self.tokens}"

    def describe(self) -> str:
        return f"{self.parts} states of [{self.tokens}, {HEADS}, {SIZE}]"

    def prepare(self) -> Case:
        outs = normal((self.parts, self.tokens, HEADS, SIZE), 0)
        lses = normal(outs.shape[:-1], 5).astype(jnp.float32)
        call = Call(functools.partial(jax_fmha.merge_states, implementation="cuda"), outs, lses)
        check = against(
            lambda: ((jax.nn.softmax(lses, 0)[..., None] * outs).sum(0), jax.nn.logsumexp(lses, 0))
        )
        moved = (outs.nbytes + lses.nbytes) * (1 + 1 / self.parts)
        return Case(moved / 1e9, {OURS: call}, check)
