"""A Llama-style language model in plain JAX, whose attention is the caller's."""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Takes a layer's cache and its unrotated query, key and value. Gives the output and the new cache.
Attend = Callable[[Any, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Any]]


@dataclasses.dataclass(frozen=True)
class Config:
    key_heads: int
    head_size: int
    rope_theta: float
    epsilon: float
    end_token: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    config: Config = dataclasses.field(metadata={"static": True})
    embedding: jax.Array
    layers: list[dict[str, jax.Array]]  # Under Hugging Face's names.
    final_norm: jax.Array
    unembedding: jax.Array

    def __call__(
        self, tokens: jax.Array, attend: Attend, caches: Sequence[Any] = ()
    ) -> tuple[jax.Array, list[Any]]:
        """Gives the tokens' features, and each layer's new cache."""
        x, size, updated = self.embedding[tokens], self.config.head_size, []
        for weights, cache in itertools.zip_longest(self.layers, caches):
            normal = self._normalize(x, weights["input_layernorm"])
            query, key, value = (
                (normal @ weights[f"self_attn.{name}_proj"].T).reshape(len(x), -1, size)
                for name in "qkv"
            )
            out, new_cache = attend(cache, query, key, value)
            updated.append(new_cache)
            x += out.reshape(len(x), -1) @ weights["self_attn.o_proj"].T
            normal = self._normalize(x, weights["post_attention_layernorm"])
            gate, up = (normal @ weights[f"mlp.{name}_proj"].T for name in ("gate", "up"))
            x += (jax.nn.silu(gate) * up) @ weights["mlp.down_proj"].T
        return self._normalize(x, self.final_norm), updated

    def logits(self, features: jax.Array) -> jax.Array:
        return jnp.matmul(features, self.unembedding.T, preferred_element_type=jnp.float32)

    def angles(self, positions: jax.Array) -> jax.Array:
        half = self.config.head_size // 2
        return positions[:, None] * self.config.rope_theta ** (-jnp.arange(half) / half)

    def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        angles = self.angles(positions)[:, None]
        (low, high), cosine, sine = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        rotated = [low * cosine - high * sine, high * cosine + low * sine]
        return jnp.concatenate(rotated, -1).astype(x.dtype)

    def _normalize(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        power = jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True)
        return (x * jax.lax.rsqrt(power + self.config.epsilon)).astype(x.dtype) * scale


@jax.jit
def dense_logits(model: Model, tokens: jax.Array) -> jax.Array:
    """One sequence through `jax.nn`, to check against."""

    def attend(_: None, query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
        query, key = (model.rotate(x, jnp.arange(len(tokens))) for x in (query, key))
        return jax.nn.dot_product_attention(query, key, value, is_causal=True), None

    return model.logits(model(tokens, attend)[0])


@dataclasses.dataclass
class Text:
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = "a Llama-style model on Hugging Face, a folder with one, or 'random' for a tiny one"
    parser.add_argument("--model", default=DEFAULT, help=about)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"])


def load(arguments: argparse.Namespace) -> tuple[Model, Text]:
    dtype = arguments.dtype or ("bfloat16" if jax.default_backend() == "gpu" else "float32")
    if dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")
    model, text = _random() if arguments.model == "random" else _pretrained(arguments.model)
    return jax.tree.map(lambda array: array.astype(dtype), model), text


def _pretrained(name: str) -> tuple[Model, Text]:
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file
    from tokenizers import Tokenizer

    def path(file: str) -> str:
        return str(Path(name) / file) if Path(name).is_dir() else hf_hub_download(name, file)

    given = json.loads(Path(path("config.json")).read_text())
    if given["model_type"] != "llama" or given.get("rope_scaling") or given.get("attention_bias"):
        raise SystemExit(f"--model must be a Llama without biases or scaled RoPE, but is {name}")
    config = Config(
        given["num_key_value_heads"],
        given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"],
        given["rope_theta"],
        given["rms_norm_eps"],
        given["eos_token_id"],
    )
    weights = load_file(path("model.safetensors"))
    first = "model.layers.0."
    parts = [each[len(first) : -len(".weight")] for each in weights if each.startswith(first)]
    layers = [
        {part: weights[f"model.layers.{index}.{part}.weight"] for part in parts}
        for index in range(given["num_hidden_layers"])
    ]
    embedding = weights["model.embed_tokens.weight"]
    unembedding = weights.get("lm_head.weight", embedding)
    tokenizer = Tokenizer.from_file(path("tokenizer.json")).compile()
    return (
        Model(config, embedding, layers, weights["model.norm.weight"], unembedding),
        Text(lambda text: list(tokenizer.encode(text).ids), tokenizer.decode),
    )


def _random() -> tuple[Model, Text]:
    """It reads bytes, and needs no download."""
    config = Config(key_heads=2, head_size=64, rope_theta=1e4, epsilon=1e-5, end_token=0)
    return (
        with_random_weights(config, layers=2, heads=4, hidden=256, vocabulary=256),
        Text(lambda text: list(text.encode()), lambda tokens: ascii(bytes(tokens))),
    )


def with_random_weights(
    config: Config, *, layers: int, heads: int, hidden: int, vocabulary: int
) -> Model:
    """`hidden` is the size of the MLP's hidden layer."""
    width, keys = heads * config.head_size, config.key_heads * config.head_size
    seeds = map(jax.random.key, itertools.count())

    def matrix(rows: int, columns: int = width) -> jax.Array:
        return jax.random.normal(next(seeds), (rows, columns)) * columns**-0.5

    def layer() -> dict[str, jax.Array]:
        return {
            "input_layernorm": jnp.ones(width),
            "self_attn.q_proj": matrix(width),
            "self_attn.k_proj": matrix(keys),
            "self_attn.v_proj": matrix(keys),
            "self_attn.o_proj": matrix(width),
            "post_attention_layernorm": jnp.ones(width),
            "mlp.gate_proj": matrix(hidden),
            "mlp.up_proj": matrix(hidden),
            "mlp.down_proj": matrix(width, hidden),
        }

    weights = [layer() for _ in range(layers)]
    return Model(config, matrix(vocabulary), weights, jnp.ones(width), matrix(vocabulary))
