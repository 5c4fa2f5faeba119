"""FP8, INT8 and MLA workloads."""

import dataclasses
import functools
import importlib.util

import jax
import jax.numpy as jnp

import jax_fmha
from benchmarks.attention import Attention, compiled_quickly, in_float32
from benchmarks.calls import Call, TorchCall
from benchmarks.serving import (
    HEADS,
    KV_HEADS,
    OPTIONS,
    SIZE,
    last_kv_head,
    paged_reference,
    shuffled_pages,
)
from benchmarks.workload import OURS, WITHOUT_OPTION, Case, against, normal, widened

LATENT_SIZE, LATENT_VALUE_SIZE = 576, 512


class Float8(Attention):
    def describe(self) -> str:
        return f"{super().describe()}, e4m3"

    def prepare(self) -> Case:
        inputs = [array.astype(jnp.float8_e4m3fn) for array in self.inputs()]
        attend = functools.partial(
            jax_fmha.dot_product_attention, **OPTIONS | {"is_causal": self.causal}
        )
        scaled = [jax_fmha.Quantized(array, jnp.ones(array.shape[2])) for array in inputs]
        calls: dict[str, Call | TorchCall] = {OURS: Call(attend, *scaled)}
        if importlib.util.find_spec("fa3_fwd"):
            calls["FA3"] = TorchCall(self.fa3_in_torch, inputs)
        exact = compiled_quickly(functools.partial(in_float32, causal=self.causal))
        check = against(lambda: exact(*self.sample(inputs)), self.sample, 0.03)
        return Case(self.operations() / 1e12, calls, check)


class Sage(Attention):
    def describe(self) -> str:
        return f"{super().describe()}, quantizing included"

    def prepare(self) -> Case:
        inputs, options = self.inputs(), OPTIONS | {"is_causal": self.causal}
        functions = {OURS: jax_fmha.sage_attention, WITHOUT_OPTION: jax_fmha.dot_product_attention}
        calls = {
            name: Call(functools.partial(function, **options), *inputs)
            for name, function in functions.items()
        }
        check = against(lambda: widened(calls[WITHOUT_OPTION]()[:1]), widened, 0.05)
        return Case(self.operations() / 1e12, calls, check, unchecked=(WITHOUT_OPTION,))


@dataclasses.dataclass(frozen=True)
class Float8Cache:
    name: str
    sequences: int
    keys: int
    unit: str = "GB/s"

    def describe(self) -> str:
        return f"{self.sequences} x {self.keys} keys, 1 new, 32/8, d128, page 16, e4m3 KV cache"

    def prepare(self) -> Case:
        *pools, table = shuffled_pages([self.keys] * self.sequences, 16)
        pools = [jax_fmha.quantize(pool) for pool in pools]
        query, lengths = normal((self.sequences, HEADS, SIZE), 0), jnp.full(len(table), self.keys)
        attend = functools.partial(jax_fmha.paged_attention, **OPTIONS)
        call = Call(attend, query, *pools, jnp.asarray(table), lengths)
        check = against(
            lambda: paged_reference(
                query[:1], [pool.dequantize() for pool in pools], table[0], self.keys
            ),
            last_kv_head(slice(1)),
        )
        moved = 2 * query.nbytes + 2 * self.sequences * self.keys * KV_HEADS * SIZE
        return Case(moved / 1e9, {OURS: call}, check)


@dataclasses.dataclass(frozen=True)
class MLA:
    heads: int
    sequences: int
    keys: int
    unit: str
    is_fp8: bool = False  # Then it is measured beside 16 bits.

    @property
    def name(self) -> str:
        return "cache/fp8-mla" if self.is_fp8 else f"mla/{self.heads}-heads"

    def describe(self) -> str:
        return (
            f"{self.sequences} x {self.keys} keys, 1 new, {self.heads}/1, d576/512, page 64"
            + ", e4m3 KV cache" * self.is_fp8
        )

    def prepare(self) -> Case:
        pages = self.sequences * self.keys // 64
        table = jax.random.permutation(jax.random.key(0), pages).reshape(self.sequences, -1)
        query, pool = (
            normal((self.sequences, self.heads, LATENT_SIZE), 0),
            normal((pages, 64, LATENT_SIZE), 1),
        )
        attend = functools.partial(jax_fmha.paged_mla_attention, scale=LATENT_SIZE**-0.5, **OPTIONS)
        metadata = table, jnp.full(len(table), self.keys)
        calls: dict[str, Call | TorchCall] = {OURS: Call(attend, query, pool, *metadata)}
        moved = query.nbytes * (1 + LATENT_VALUE_SIZE / LATENT_SIZE) + pool.nbytes
        if self.is_fp8:
            stored = jax_fmha.quantize(pool, head_axis=None)
            calls = {OURS: Call(attend, query, stored, *metadata), WITHOUT_OPTION: calls[OURS]}
            pool = stored.dequantize()

        def reference() -> jax.Array:
            rows = pool[table[0]].reshape(-1, 1, LATENT_SIZE)
            return compiled_quickly(in_float32)(query[:1], rows, rows[..., :LATENT_VALUE_SIZE])

        operations = 2 * (LATENT_SIZE + LATENT_VALUE_SIZE) * self.heads * self.sequences * self.keys
        work = moved / 1e9 if self.unit == "GB/s" else operations / 1e12
        return Case(
            work, calls, against(reference, lambda arrays: arrays[0][:1]), (WITHOUT_OPTION,)
        )
