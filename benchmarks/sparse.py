"""Top-k attention over random lists, which no mask cuts."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from benchmarks.calls import Call
from benchmarks.workload import OURS, Case, against, normal, widened

LATENTS = 576, 512
_PAGE_SIZE = 64


def random_lists(shape: tuple[int, ...], blocks: int) -> jax.Array:
    """One entry from each of `shape[-1]` equal runs of the blocks, so none is listed twice."""
    run = blocks // shape[-1]
    within = jax.random.randint(jax.random.key(0), shape, 0, run)
    return jnp.arange(shape[-1]) * run + within


@dataclasses.dataclass(frozen=True)
class Sparse:
    name: str
    tokens: int
    keys: int
    heads: tuple[int, int]
    sizes: tuple[int, int]
    count: int
    block_size: int = 1
    reproducible: bool = False
    unit: str = "TFLOP/s"

    @property
    def trains(self) -> bool:
        return "-train" in self.name

    def describe(self) -> str:
        size = "/".join(map(str, dict.fromkeys(self.sizes)))
        listed = f"{self.count}" + f" blocks of {self.block_size}" * (self.block_size > 1)
        return (
            "{} queries, {}/{}, ".format(self.tokens, *self.heads)
            + f"d{size}, {listed} of {self.keys} keys"
            + ", reproducible" * self.reproducible
        )

    def step(self, implementation: Any, lists: Any, arrays: Any, dout: Any) -> Any:
        def attend(query: Any, key: Any, value: Any = None) -> Any:
            return jax_fmha.sparse_attention(
                *(query, key, value, lists),
                block_size=self.block_size,
                value_dim=self.sizes[1] if value is None else None,
                reproducible=self.reproducible and implementation == "cuda",
                implementation=implementation,
            )

        if dout is None:
            return attend(*arrays)
        out, pull_back = jax.vjp(attend, *arrays)
        return out, pull_back(dout)

    def prepare(self) -> Case:
        (heads, kv_heads), (size, value_size) = self.heads, self.sizes
        shapes = [(self.tokens, heads, size), (self.keys, kv_heads, size)]
        shapes += [(self.keys, kv_heads, value_size)] * (self.sizes != LATENTS)
        arrays = [normal(shape, seed) for seed, shape in enumerate(shapes)]
        dout = normal((self.tokens, heads, value_size), 3) if self.trains else None
        lists = random_lists((self.tokens, kv_heads, self.count), self.keys // self.block_size)
        ours, plain = (
            Call(functools.partial(self.step, each), lists, arrays, dout)
            for each in ("cuda", "xla")
        )
        pairs = self.tokens * heads * self.count * self.block_size
        work = 2 * sum(self.sizes) * pairs * (3.5 if self.trains else 1)
        check = against(lambda: widened(jax.tree.leaves(plain())), widened)
        return Case(work / 1e12, {OURS: ours}, check)


@dataclasses.dataclass(frozen=True)
class SparseDecode:
    """DeepSeek-V3.2's decoding step, from a paged cache."""

    name: str
    sequences: int
    is_8_bit: bool = False
    keys: int = 32768
    count: int = 2048
    heads: int = 128
    unit: str = "TFLOP/s"

    def describe(self) -> str:
        return (
            f"{self.sequences} x 1 queries, {self.heads} heads, d576/512, {self.count} of "
            f"{self.keys} keys, pages of {_PAGE_SIZE}" + ", e4m3 by token" * self.is_8_bit
        )

    def prepare(self) -> Case:
        pages = self.sequences * self.keys // _PAGE_SIZE
        pool: Any = normal((pages, _PAGE_SIZE, LATENTS[0]), 1)
        if self.is_8_bit:
            pool = jax_fmha.quantize(pool, block_size=1)
        table = np.random.default_rng(0).permutation(pages).reshape(self.sequences, -1)
        arguments = (
            normal((self.sequences, self.heads, LATENTS[0]), 0),
            pool,
            jnp.asarray(table, jnp.int32),
            jnp.full(self.sequences, self.keys, jnp.int32),
            random_lists((self.sequences, self.count), self.keys),
        )

        def attend(implementation: Any, *arrays: Any) -> Any:
            return jax_fmha.paged_mla_attention(
                *arrays[:-1],
                key_indices=arrays[-1],
                scale=LATENTS[0] ** -0.5,
                implementation=implementation,
            )

        ours, plain = (
            Call(functools.partial(attend, each), *arguments) for each in ("cuda", "xla")
        )
        work = 2 * sum(LATENTS) * self.sequences * self.heads * self.count
        return Case(work / 1e12, {OURS: ours}, against(lambda: widened([plain()]), widened))


def _both_passes(row: Sparse) -> tuple[Sparse, Sparse]:
    return row, dataclasses.replace(row, name=f"{row.name}-train")


_LATENTS = Sparse("topk/latents", 4096, 32768, (128, 1), LATENTS, 2048)
ROWS = (
    *_both_passes(_LATENTS),
    dataclasses.replace(_LATENTS, name="topk/latents-train-reproducible", reproducible=True),
    *_both_passes(Sparse("topk/blocks", 32768, 32768, (64, 4), (128, 128), 16, 64)),
    *_both_passes(Sparse("topk/tokens", 4096, 32768, (64, 4), (128, 128), 2048)),
    SparseDecode("topk/decode", 64),
    SparseDecode("topk/decode-fp8", 64, is_8_bit=True),
    SparseDecode("topk/decode-1", 1),
)
