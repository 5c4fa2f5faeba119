"""Times the indexer and top-k attention beside dense paged MLA, at DeepSeek-V3.2's sizes.

The inputs are random, so the chosen keys are scattered over the whole cache.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha

LATENT, INDEX_HEADS, INDEX_SIZE = 576, 64, 128
SCALE = 192**-0.5
PAGE = 64


class Step(NamedTuple):
    latents: jax.Array  # [P, PAGE, LATENT]
    index_keys: jax_fmha.Quantized  # [P, PAGE, INDEX_SIZE]
    query: jax.Array  # [B, T, heads, LATENT]
    index_query: jax_fmha.Quantized  # [B, T, INDEX_HEADS, INDEX_SIZE]
    index_weights: jax.Array  # [B, T, INDEX_HEADS]


@jax.jit(static_argnums=(0, 1, 2, 3))
def random_step(sequences: int, queries: int, heads: int, pages: int) -> Step:
    seeds = iter(jax.random.split(jax.random.key(0, impl="rbg"), 5))

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(seeds), shape, jnp.bfloat16)

    return Step(
        normal(pages, PAGE, LATENT),
        jax_fmha.quantize(normal(pages, PAGE, INDEX_SIZE), block_size=1),
        normal(sequences, queries, heads, LATENT),
        jax_fmha.quantize(normal(sequences, queries, INDEX_HEADS, INDEX_SIZE), block_size=1),
        normal(sequences, queries, INDEX_HEADS),
    )


@jax.jit
def dense(step: Step, table: jax.Array, lengths: jax.Array) -> jax.Array:
    return jax_fmha.paged_mla_attention(step.query, step.latents, table, lengths, scale=SCALE)


@jax.jit(static_argnums=3)
def top_k(step: Step, table: jax.Array, lengths: jax.Array, k: int) -> jax.Array:
    chosen = jax_fmha.top_k_keys(
        step.index_query,
        step.index_keys,
        step.index_weights,
        k,
        page_table=table,
        key_value_seq_lengths=lengths,
    )
    return jax_fmha.paged_mla_attention(
        step.query, step.latents, table, lengths, scale=SCALE, key_indices=chosen
    )


def milliseconds(calls: int, function: Callable[..., jax.Array], *arguments: Any) -> float:
    """The mean of calls that are queued one behind the other, in the best of three rounds."""
    out, times = function(*arguments).block_until_ready(), []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls):
            out = function(*arguments)
        out.block_until_ready()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times) / calls


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"k": (2048, 32), "heads": (128, 4), "chunk": (1024, 16), "sequences": (16, 2)}
    for name, (large, small) in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=large if on_gpu else small)
    tokens = [8192, 16384, 32768, 65536, 131072] if on_gpu else [256]
    parser.add_argument("--tokens", type=int, nargs="+", default=tokens, help="in each sequence")
    sizes = parser.parse_args()
    print(f"{sizes.heads} heads and the best {sizes.k} keys, on {jax.devices()[0].device_kind}.")

    for title, sequences, queries, calls in (
        (f"A prompt's last {sizes.chunk} tokens", 1, sizes.chunk, 3),
        (f"A decode step of {sizes.sequences} sequences", sizes.sequences, 1, 50),
    ):
        print(f"{title}:")
        pages = sequences * -(-max(sizes.tokens) // PAGE)
        step = random_step(sequences, queries, sizes.heads, pages)
        table = np.random.default_rng(0).permutation(pages).reshape(sequences, -1)
        for length in sizes.tokens:
            metadata = jax.device_put((table[:, : -(-length // PAGE)], np.full(sequences, length)))
            full = milliseconds(calls, dense, step, *metadata)
            few = milliseconds(calls, top_k, step, *metadata, sizes.k)
            print(
                f"{length:8} tokens: dense {full:7.3f} ms, indexer and top-k {few:7.3f} ms, "
                f"{full / few:4.1f} times as fast."
            )


if __name__ == "__main__":
    main()
