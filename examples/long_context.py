"""Context parallelism over a long sequence, in both passes, on the GPUs or 8 CPU devices."""

import argparse
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_fmha


def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return jax_fmha.context_parallel_attention(
        query, key, value, axis_name="tokens", layout="zigzag", is_causal=True
    )


@functools.partial(jax.jit, static_argnums=0)
def both_passes(function: Callable[..., jax.Array], *arrays: jax.Array) -> tuple[jax.Array, ...]:
    out, pull_back = jax.vjp(function, *arrays[:3])
    return out, *pull_back(arrays[3])


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    shards, on_gpu = jax.device_count(), jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--chunk", type=int, default=32768 if on_gpu else 128, help="half a device's tokens"
    )
    tokens = 2 * shards * parser.parse_args().chunk

    seeds = jax.random.split(jax.random.key(0), 4)
    arrays = [  # Query, key, value and the output's gradient.
        jax.random.normal(seed, (1, tokens, heads, 128), jnp.bfloat16)
        for seed, heads in zip(seeds, (4, 1, 1, 4), strict=True)
    ]
    # A model would reorder its tokens once, with their positions, and stay in this order.
    zigzag = [jax_fmha.to_zigzag(array, shards) for array in arrays]
    with jax.set_mesh(jax.make_mesh((shards,), ("tokens",), (AxisType.Explicit,))):
        zigzag = jax.device_put(zigzag, P(None, "tokens"))
        jax.block_until_ready(both_passes(attend, *zigzag))
        start = time.perf_counter()
        results = jax.block_until_ready(both_passes(attend, *zigzag))
    seconds = time.perf_counter() - start
    print(f"{tokens} tokens on {shards} x {jax.devices()[0].device_kind}: {1e3 * seconds:.1f} ms.")

    expected = both_passes(
        functools.partial(jax_fmha.dot_product_attention, is_causal=True), *arrays
    )
    for name, result, other in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
        result = jax_fmha.from_zigzag(jax.device_get(result), shards).astype(jnp.float32)
        error = jnp.linalg.norm(result - other) / jnp.linalg.norm(result)
        print(f"{name} is within {error:.4f} of one device's, relatively.")
        assert error < 0.01


if __name__ == "__main__":
    main()
