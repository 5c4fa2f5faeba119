"""DeepSeek-V3.2's indexer: 64 heads of 128 in e4m3, with a scale for each token and head."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from benchmarks.calls import Call
from benchmarks.workload import OURS, Case, normal

HEADS, SIZE = 64, 128
PLAIN = "plain JAX"
_CHECKED_QUERIES = 8
_MAX_PLAIN_PAIRS = 2**27


@dataclasses.dataclass(frozen=True)
class Indexer:
    """The queries are each sequence's last tokens."""

    name: str
    sequences: int
    tokens: int
    keys: int
    causal: bool = True
    page_size: int | None = None
    k: int = 2048
    unit: str = "TFLOP/s"

    def describe(self) -> str:
        return (
            f"{self.sequences} x {self.tokens} queries, {HEADS} heads of {SIZE}, e4m3, "
            f"best {self.k} of {self.keys} keys"
            + ", causal" * self.causal
            + f", pages of {self.page_size}" * bool(self.page_size)
        )

    def find(self, implementation: Any, query: Any, key: Any, weights: Any, metadata: Any) -> Any:
        position = 0 if metadata else self.keys - weights.shape[1]
        options = {"is_causal": self.causal, "first_query_position": position, **metadata}
        return jax_fmha.top_k_keys(
            query, key, weights, self.k, implementation=implementation, **options
        )

    def prepare(self) -> Case:
        rows, slots, metadata = (self.sequences, self.tokens), (self.sequences, self.keys), {}
        if self.page_size:
            slots = (self.sequences * self.keys // self.page_size, self.page_size)
            table = np.random.default_rng(0).permutation(slots[0]).reshape(self.sequences, -1)
            metadata = {
                "page_table": jnp.asarray(table, jnp.int32),
                "key_value_seq_lengths": jnp.full(self.sequences, self.keys, jnp.int32),
            }
        query = jax_fmha.quantize(normal((*rows, HEADS, SIZE), 0), block_size=1)
        key = jax_fmha.quantize(normal((*slots, SIZE), 1), block_size=1)
        weights = normal((*rows, HEADS), 7).astype(jnp.float32)

        @functools.cache
        def expected() -> Any:
            last = jax.tree.map(lambda array: array[:, -_CHECKED_QUERIES:], (query, weights))
            return np.asarray(self.find("xla", last[0], key, last[1], metadata)).reshape(-1, self.k)

        def check(results: list[jax.Array]) -> None:
            found = np.asarray(results[0][:, -_CHECKED_QUERIES:]).reshape(-1, self.k)
            share = np.mean([np.isin(*pair) for pair in zip(found, expected(), strict=True)])
            if share < 0.99:  # Near ties may fall either way.
                raise AssertionError(f"only {share:.1%} of the keys are the reference's")

        pairs = self.sequences * self.tokens * (self.keys - self.causal * (self.tokens - 1) / 2)
        contenders = {OURS: "cuda"} | ({PLAIN: "xla"} if pairs <= _MAX_PLAIN_PAIRS else {})
        calls: dict[str, Any] = {
            name: Call(functools.partial(self.find, each), query, key, weights, metadata)
            for name, each in contenders.items()
        }
        if self.unit == "GB/s":
            return Case((key.values.nbytes + key.scale.nbytes) / 1e9, calls, check)
        return Case(2 * pairs * HEADS * SIZE / 1e12, calls, check)


ROWS = (
    Indexer("topk/indexer", 1, 4096, 32768, causal=False),
    Indexer("topk/indexer-1m", 1, 1024, 2**20),
    Indexer("topk/indexer-decode", 64, 1, 32768, page_size=64, unit="GB/s"),
)
