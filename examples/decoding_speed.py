"""Times the decoding of generate.py, beside the same model on a dense cache and `jax.nn`.

The model has random weights. Both loops bring each step's tokens to the host.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import language_model
import numpy as np
from generate import Request, Server
from language_model import Config, Model

# KV heads, head size and the other sizes of Llama-3.2-1B and 3B, and of a model for trying it out.
SHAPES = {
    "1B": (8, 64, {"layers": 16, "heads": 32, "hidden": 8192, "vocabulary": 128256}),
    "3B": (8, 128, {"layers": 28, "heads": 24, "hidden": 8192, "vocabulary": 128256}),
    "tiny": (2, 64, {"layers": 2, "heads": 4, "hidden": 256, "vocabulary": 256}),
}
WARM_UP = 5


@functools.partial(jax.jit, donate_argnames="caches")
def dense_step(model: Model, caches: Any, tokens: jax.Array, lengths: jax.Array) -> Any:
    implementation: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    new = jnp.arange(len(tokens)), lengths - 1

    def attend(cache: Any, query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
        query, key = (model.rotate(x, lengths - 1) for x in (query, key))
        cache = [cache[0].at[new].set(key), cache[1].at[new].set(value)]
        options = {"key_value_seq_lengths": lengths, "implementation": implementation}
        return jax.nn.dot_product_attention(query[:, None], *cache, **options), cache

    features, caches = model(tokens, attend, caches)
    return model.logits(features).argmax(-1), caches


def dense_loop(model: Model, slots: int, cached: int, longest: int) -> Callable[[], None]:
    shape = (slots, longest, model.config.key_heads, model.config.head_size)
    caches = [[jnp.zeros(shape, model.embedding.dtype) for _ in "kv"] for _ in model.layers]
    tokens, lengths = np.ones(slots, np.int32), np.full(slots, cached, np.int32)

    def advance() -> None:
        nonlocal caches, tokens, lengths
        lengths = lengths + 1
        chosen, caches = dense_step(model, caches, tokens, lengths)
        tokens = np.asarray(chosen)

    return advance


def paged_loop(model: Model, slots: int, cached: int, longest: int) -> Callable[[], None]:
    requests = [Request([1] * (cached + 1), longest, cached=cached) for _ in range(slots)]
    return functools.partial(Server(model, [], longest, slots).advance, requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1B")
    parser.add_argument("--sequences", type=int, choices=range(1, 33), default=8, metavar="1..32")
    parser.add_argument("--cached", type=int, default=2048, help="tokens in each one's cache")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    key_heads, head_size, sizes = SHAPES[arguments.shape]
    config = Config(key_heads, head_size, rope_theta=5e5, epsilon=1e-5, end_token=0)
    model = language_model.with_random_weights(config, **sizes)
    model = jax.tree.map(lambda array: array.astype(jnp.bfloat16), model)

    longest = -(-(arguments.cached + WARM_UP + arguments.steps) // 128) * 128
    for name, loop in (("jax_fmha", paged_loop), ("jax.nn", dense_loop)):
        advance, seconds = loop(model, arguments.sequences, arguments.cached, longest), []
        for _ in range(WARM_UP + arguments.steps):
            start = time.perf_counter()
            advance()
            seconds.append(time.perf_counter() - start)
        rate = arguments.sequences / np.median(seconds[WARM_UP:])
        print(f"{name}: {rate:.0f} tokens per second on {jax.devices()[0].device_kind}.")


if __name__ == "__main__":
    main()
