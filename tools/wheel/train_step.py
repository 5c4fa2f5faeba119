"""Runs a training step on an installed jax_fmha, without and with a `score_mod`.

It checks what `python -m jax_fmha` does not: the backward pass, NVRTC and the embedded headers.
A second run takes the kernels from the disk cache.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha

TOKENS, HEADS, KEY_HEADS, SIZE, REACH = 2048, 16, 4, 64, 16
TOLERANCE = 0.01


def bucket(q_idx: jax.Array, kv_idx: jax.Array) -> jax.Array:
    return jnp.clip(q_idx - kv_idx, -REACH, REACH) + REACH


def fused(query: Any, key: Any, value: Any, table: Any = None) -> jax.Array:
    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> jax.Array:
        return score + table[h, bucket(q_idx, kv_idx)]

    options = {} if table is None else {"score_mod": score_mod}
    return jax_fmha.dot_product_attention(query, key, value, is_causal=True, **options)


def plain(query: Any, key: Any, value: Any, table: Any = None) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        bias, tokens = None, jnp.arange(TOKENS)
        if table is not None:
            # A gather's gradient would be millions of atomic additions to a few addresses.
            one_hot = jax.nn.one_hot(bucket(tokens[:, None], tokens), table.shape[1])
            bias = jnp.einsum("nb,tsb->nts", table, one_hot)[None]
        wide = (each.astype(jnp.float32) for each in (query, key, value))
        return jax.nn.dot_product_attention(*wide, bias, is_causal=True)


def both_passes(attend: Callable[..., jax.Array], *arrays: jax.Array) -> list[jax.Array]:
    out, pull_back = jax.vjp(attend, *arrays)
    return [out, *pull_back(arrays[0].astype(out.dtype))]


def timed(attend: Callable[..., jax.Array], arrays: list[jax.Array]) -> list[np.ndarray]:
    start = time.perf_counter()
    results = jax.jit(functools.partial(both_passes, attend))(*arrays)
    results = [np.asarray(each, np.float32) for each in results]
    print(f"  {attend.__name__}: {time.perf_counter() - start:.1f} s", flush=True)
    return results


def main() -> None:
    print(f"jax_fmha {jax_fmha.__version__} in {jax_fmha.__path__[0]}, on {jax.devices()[0]}")
    random = np.random.default_rng(0)
    shapes = [(2, TOKENS, heads, SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    inputs = [jnp.asarray(random.normal(size=shape), jnp.bfloat16) for shape in shapes]
    table = jnp.asarray(random.normal(size=(HEADS, 2 * REACH + 1)), jnp.float32)
    for name, arrays in (("Causal", inputs), ("With a score_mod", [*inputs, table])):
        print(name, flush=True)
        pairs = zip(timed(fused, arrays), timed(plain, arrays), strict=True)
        error = np.max([np.linalg.norm(x - exact) / np.linalg.norm(exact) for x, exact in pairs])
        print(f"  The largest relative error is {error:.1e}.", flush=True)
        if not error < TOLERANCE:
            sys.exit(f"That is over {TOLERANCE}.")


if __name__ == "__main__":
    main()
