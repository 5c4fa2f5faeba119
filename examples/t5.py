"""Translates with a pretrained T5, whose relative position bias is a `score_mod`."""

import argparse
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import jax_fmha

PROMPT = "translate English to German: The house is wonderful, and the garden behind it is large."
START, END, HEAD_SIZE, MAX_DISTANCE = 0, 1, 64, 128
TABLE = "{}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"

Weights = dict[str, jax.Array]  # Under Hugging Face's names.
# Takes query, key and value, and in self-attention the table [buckets, heads] and `is_causal`.
Attend = Callable[..., jax.Array]


def bucket_of(q: jax.Array, k: jax.Array, buckets: int, is_causal: bool) -> jax.Array:
    """Near distances have a bucket each, and far ones share them. The encoder has two sides."""
    if is_causal:
        first, distance = 0, jnp.maximum(q - k, 0)
    else:
        buckets //= 2
        first, distance = jnp.where(k > q, buckets, 0), jnp.abs(q - k)
    near = buckets // 2
    # Some distances are exactly on an edge, where the logarithm's rounding must not decide.
    far = near + jnp.log((distance + 0.01) / near) / math.log(MAX_DISTANCE / near) * near
    far = jnp.minimum(far.astype(jnp.int32), buckets - 1)
    return first + jnp.where(distance < near, distance, far)


def with_score_mod(
    *inputs: jax.Array, table: jax.Array | None = None, is_causal: bool = False
) -> jax.Array:
    def add_bias(
        score: jax.Array, b: jax.Array, h: jax.Array, q: jax.Array, k: jax.Array
    ) -> jax.Array:
        return score + table[bucket_of(q, k, len(table), is_causal), h]

    score_mod = None if table is None else add_bias
    return jax_fmha.dot_product_attention(
        *inputs, score_mod=score_mod, is_causal=is_causal, scale=1.0
    )


def with_dense_bias(
    *inputs: jax.Array, table: jax.Array | None = None, is_causal: bool = False
) -> jax.Array:
    """The usual way, with an array [heads, tokens, tokens]."""
    bias, positions = None, jnp.arange(len(inputs[0]))
    if table is not None:
        buckets = bucket_of(positions[:, None], positions, len(table), is_causal)
        bias = table[buckets].transpose(2, 0, 1)
    return jax.nn.dot_product_attention(*inputs, bias, is_causal=is_causal, scale=1.0)


def normalize(x: jax.Array, scale: jax.Array) -> jax.Array:
    power = jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True)
    return (x * jax.lax.rsqrt(power + 1e-6)).astype(x.dtype) * scale


@functools.partial(jax.jit, static_argnums=0)
def features_of(
    attend: Attend, weights: Weights, tokens: jax.Array, encoded: jax.Array | None = None
) -> jax.Array:
    """Runs the encoder, or with the encoder's features the decoder."""
    stack = "encoder" if encoded is None else "decoder"
    bias = {"table": weights[TABLE.format(stack)], "is_causal": encoded is not None}

    def attention(name: str, x: jax.Array, source: jax.Array, **options: object) -> jax.Array:
        inputs = (
            (each @ weights[f"{name}.{part}.weight"].T).reshape(len(each), -1, HEAD_SIZE)
            for part, each in zip("qkv", (x, source, source), strict=True)
        )
        return attend(*inputs, **options).reshape(len(x), -1) @ weights[f"{name}.o.weight"].T

    x = weights["shared.weight"][tokens]
    for index in range(sum(f"{stack}." in name and ".wi." in name for name in weights)):
        layer, last = f"{stack}.block.{index}.layer", 1 if encoded is None else 2
        normal = normalize(x, weights[f"{layer}.0.layer_norm.weight"])
        x += attention(f"{layer}.0.SelfAttention", normal, normal, **bias)
        if encoded is not None:
            normal = normalize(x, weights[f"{layer}.1.layer_norm.weight"])
            x += attention(f"{layer}.1.EncDecAttention", normal, encoded)
        normal = normalize(x, weights[f"{layer}.{last}.layer_norm.weight"])
        up, down = (weights[f"{layer}.{last}.DenseReluDense.{w}.weight"] for w in ("wi", "wo"))
        x += jax.nn.relu(normal @ up.T) @ down.T
    return normalize(x, weights[f"{stack}.final_layer_norm.weight"])


@jax.jit
def log_probabilities(weights: Weights, features: jax.Array) -> jax.Array:
    logits = jnp.matmul(features, weights["shared.weight"].T, preferred_element_type=jnp.float32)
    return jax.nn.log_softmax(logits * features.shape[-1] ** -0.5)


def translate(weights: Weights, source: np.ndarray, max_tokens: int) -> list[int]:
    """Greedily. For brevity there is no KV cache, and each step runs the decoder on all tokens."""
    encoded, tokens = features_of(with_score_mod, weights, source), [START]
    while len(tokens) <= max_tokens and tokens[-1] != END:
        padded = np.pad(tokens, (0, max_tokens - len(tokens)))
        features = np.asarray(features_of(with_score_mod, weights, padded, encoded))
        tokens.append(int(log_probabilities(weights, features[len(tokens) - 1]).argmax()))
    return tokens


@functools.partial(jax.jit, static_argnums=0)
def training_step(
    attend: Attend, weights: Weights, source: jax.Array, target: jax.Array
) -> tuple[jax.Array, Weights]:
    """The log-probabilities at each place of the target, and the gradients of the two tables."""

    def loss(tables: Weights) -> tuple[jax.Array, jax.Array]:
        encoded = features_of(attend, weights | tables, source)
        features = features_of(attend, weights | tables, target[:-1], encoded)
        logs = log_probabilities(weights, features)
        return -logs[jnp.arange(len(logs)), target[1:]].mean(), logs

    tables = {name: weights[name] for name in map(TABLE.format, ("encoder", "decoder"))}
    return jax.grad(loss, has_aux=True)(tables)[::-1]


def load(name: str, dtype: str) -> tuple[Weights, Tokenizer]:
    def path(file: str) -> str:
        return str(Path(name) / file) if Path(name).is_dir() else hf_hub_download(name, file)

    given = json.loads(Path(path("config.json")).read_text())
    kind = given["model_type"], given.get("d_kv"), given.get("feed_forward_proj", "relu")
    if kind != ("t5", HEAD_SIZE, "relu"):
        raise SystemExit(f"--model must be an original T5 with heads of size 64, but is {name}")
    weights = jax.tree.map(lambda array: array.astype(dtype), load_file(path("model.safetensors")))
    return weights, Tokenizer.from_file(path("tokenizer.json")).compile()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    about = "a T5 on Hugging Face, or a folder with one"
    parser.add_argument("--model", default="google-t5/t5-small", help=about)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"])
    arguments = parser.parse_args()
    dtype = arguments.dtype or ("bfloat16" if jax.default_backend() == "gpu" else "float32")
    if dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")
    weights, tokenizer = load(arguments.model, dtype)

    source = np.array(tokenizer.encode(arguments.prompt).ids)
    target = translate(weights, source, arguments.tokens)
    print(arguments.prompt, tokenizer.decode(target), sep="\n")

    ours, dense = (
        training_step(attend, weights, source, np.array(target))
        for attend in (with_score_mod, with_dense_bias)
    )
    names = "log-probabilities", "decoder's table's gradients", "encoder's table's gradients"
    for name, *pair in zip(names, jax.tree.leaves(ours), jax.tree.leaves(dense), strict=True):
        one, other = np.asarray(pair, np.float32)
        error = np.linalg.norm(one - other) / np.linalg.norm(other)
        print(f"The {name} are within {error:.1e} of those with a dense bias, in relative L2.")
        assert error < (1e-3 if dtype == "float32" else 0.1)


if __name__ == "__main__":
    main()
