"""Trains a model with an indexer in DeepSeek-V3.2's stages, and decodes from its paged cache.

A prompt lists links "a -> b" in random order, which form one chain. The text after it follows the
chain, so each next token must be fetched from one place in the prompt. The model is one layer of
latent attention in its absorbed form.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_fmha

EMBEDDING, LATENT, VALUE, INDEX_HEADS, INDEX_SIZE = 64, 128, 64, 8, 64
SCALE = LATENT**-0.5
PAGE = 16
BLANK = 0  # A token is a pair of names: (a, b) in the prompt, and (BLANK, b) in the text.

Weights = dict[str, jax.Array]


class Sizes(NamedTuple):
    prompt: int
    text: int
    k: int
    heads: int
    batch: int
    steps: int


class Projections(NamedTuple):
    query: jax.Array  # [B, T, heads, LATENT]
    latent: jax.Array  # [B, S, LATENT]
    index_query: jax.Array  # [B, T, INDEX_HEADS, INDEX_SIZE]
    index_key: jax.Array  # [B, S, INDEX_SIZE]
    index_weights: jax.Array  # [B, T, INDEX_HEADS]


def examples(sizes: Sizes, steps: int, generator: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Tokens `[steps, B, prompt + text, 2]`, and the name that follows each one of the text."""
    names = np.broadcast_to(np.arange(1, sizes.prompt + 1), (steps, sizes.batch, sizes.prompt))
    chain = generator.permuted(names, axis=-1).astype(np.int32)
    links = np.stack([chain, np.roll(chain, -1, -1)], -1)
    prompt = np.take_along_axis(links, generator.permuted(names - 1, axis=-1)[..., None], -2)
    name, answer = np.moveaxis(links[:, :, : sizes.text], -1, 0)
    return np.concatenate([prompt, np.stack([np.full_like(name, BLANK), name], -1)], -2), answer


def initial_weights(sizes: Sizes, generator: np.random.Generator) -> Weights:
    width = 2 * EMBEDDING
    shapes = {
        "query": (width, sizes.heads, LATENT),
        "latent": (width, LATENT),
        "index_query": (width, INDEX_HEADS, INDEX_SIZE),
        "index_key": (width, INDEX_SIZE),
        "index_weights": (width, INDEX_HEADS),
    }
    weights = {name: generator.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    weights["names"] = generator.normal(size=(sizes.prompt + 1, EMBEDDING))
    # Heads start out copying what they attend to. Otherwise the loss begins on a long plateau.
    weights["out"] = np.tile(weights["latent"][EMBEDDING:, :VALUE].T, (sizes.heads, 1))
    return {name: jax.device_put(array.astype(np.float32)) for name, array in weights.items()}


def project(weights: Weights, tokens: jax.Array, first_query: int) -> Projections:
    """With one layer, nothing reads the prompt's outputs, so it needs no queries."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        return jnp.tensordot(x, weights[name].astype(jnp.bfloat16), 1)

    x = jax.lax.collapse(weights["names"][tokens], -2).astype(jnp.bfloat16)
    detached = jax.lax.stop_gradient(x)  # The indexer's loss does not reach the model.
    return Projections(
        linear("query", x[:, first_query:]),
        linear("latent", x),
        linear("index_query", detached[:, first_query:]),
        linear("index_key", detached),
        linear("index_weights", detached[:, first_query:]) / (INDEX_HEADS * INDEX_SIZE) ** 0.5,
    )


def logits_of(weights: Weights, out: jax.Array) -> jax.Array:
    features = jax.lax.collapse(out, -2) @ weights["out"].astype(jnp.bfloat16) / out.shape[-2]
    names = weights["names"].astype(jnp.bfloat16)
    return jnp.matmul(features, names.T, preferred_element_type=jnp.float32) / EMBEDDING**0.5


def in_fp8(x: jax.Array) -> jax_fmha.Quantized:
    return jax_fmha.quantize(x, block_size=1)


def indexer_loss(parts: Projections, lse: jax.Array, is_seen: jax.Array) -> jax.Array:
    """KL from the heads' mean attention. Keys are `[B, S, D]`, or each query's `[B, T, k, D]`."""
    product = "bthd,bsd->bths" if parts.latent.ndim == 3 else "bthd,btsd->bths"
    multiply = functools.partial(jnp.einsum, product, preferred_element_type=jnp.float32)
    attention = jnp.exp(SCALE * multiply(parts.query, parts.latent) - lse[..., None])
    target = jax.lax.stop_gradient(jnp.where(is_seen, attention.mean(2), 0))
    by_head = jax.nn.relu(multiply(parts.index_query, parts.index_key))
    scores = (parts.index_weights[..., None] * by_head).sum(2)
    guess = jax.nn.log_softmax(jnp.where(is_seen, scores, -1e30))
    return optax.losses.kl_divergence(guess, target).mean()


def dense(sizes: Sizes, weights: Weights, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The logits, and the indexer's loss over all earlier keys."""
    parts = project(weights, tokens, sizes.prompt)
    key = parts.latent[:, :, None]
    out, lse = jax_fmha.dot_product_attention(
        parts.query,
        key,
        key[..., :VALUE],
        is_causal=True,
        first_query_position=sizes.prompt,
        scale=SCALE,
        return_lse=True,
    )
    is_seen = jnp.tri(sizes.text, tokens.shape[1], sizes.prompt, bool)
    return logits_of(weights, out), indexer_loss(parts, lse, is_seen)


def sparse(sizes: Sizes, weights: Weights, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The logits, and the indexer's loss over the keys that it chose."""
    parts = project(weights, tokens, sizes.prompt)
    chosen = jax_fmha.top_k_keys(
        in_fp8(parts.index_query),
        in_fp8(parts.index_key),
        parts.index_weights,
        sizes.k,
        first_query_position=sizes.prompt,
    )
    out, lse = jax_fmha.sparse_attention(
        parts.query,
        parts.latent[:, :, None],
        None,
        chosen[:, :, None],
        value_dim=VALUE,
        scale=SCALE,
        return_lse=True,
    )
    listed = jnp.arange(len(tokens))[:, None, None], chosen
    parts = parts._replace(latent=parts.latent[listed], index_key=parts.index_key[listed])
    return logits_of(weights, out), indexer_loss(parts, lse, chosen >= 0)


def loss_of(stage: str, sizes: Sizes, weights: Weights, tokens: Any, answers: Any) -> jax.Array:
    """The two losses share no weights, so a stage freezes those of the one that it leaves out."""
    logits, of_indexer = (sparse if stage == "sparse" else dense)(sizes, weights, tokens)
    of_model = optax.softmax_cross_entropy_with_integer_labels(logits, answers).mean()
    return {"dense": of_model, "warm-up": of_indexer, "sparse": of_model + of_indexer}[stage]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def train(stage: str, sizes: Sizes, rate: float, weights: Weights, batches: Any) -> Any:
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, len(batches[0])), b2=0.95)

    def step(carry: Any, batch: Any) -> Any:
        weights, state = carry
        loss, gradients = jax.value_and_grad(loss_of, 2)(stage, sizes, weights, *batch)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(weights, updates), state), loss

    (weights, _), losses = jax.lax.scan(step, (weights, optimizer.init(weights)), batches)
    return weights, losses


@functools.partial(jax.jit, static_argnums=(0, 1))
def predict(forward: Callable[..., Any], sizes: Sizes, weights: Weights, tokens: Any) -> jax.Array:
    return forward(sizes, weights, tokens)[0].argmax(-1)


@functools.partial(jax.jit, static_argnums=0)
def decode(sizes: Sizes, weights: Weights, tokens: jax.Array) -> jax.Array:
    """Caches the prompt, and predicts after each token of the text in turn."""
    pages = sizes.batch * -(-tokens.shape[1] // PAGE)
    table = jnp.arange(pages).reshape(-1, sizes.batch).T
    index_keys = jnp.zeros((pages, PAGE, INDEX_SIZE), jnp.float8_e4m3fn)
    pools = (
        jnp.zeros((pages, PAGE, LATENT), jnp.bfloat16),
        jax_fmha.Quantized(index_keys, jnp.ones((pages, PAGE)), block_size=1),
    )
    parts = project(weights, tokens[:, : sizes.prompt], sizes.prompt)
    lengths = jnp.full(sizes.batch, sizes.prompt, jnp.int32)
    pools = jax_fmha.write_pages(pools, (parts.latent, parts.index_key), table, lengths)

    def step(carry: Any, token: jax.Array) -> Any:
        parts, lengths = project(weights, token[:, None], 0), carry[1] + 1
        pools = jax_fmha.write_pages(carry[0], (parts.latent, parts.index_key), table, lengths)
        chosen = jax_fmha.top_k_keys(
            in_fp8(parts.index_query),
            pools[1],
            parts.index_weights,
            sizes.k,
            page_table=table,
            key_value_seq_lengths=lengths,
        )
        out = jax_fmha.paged_mla_attention(
            parts.query, pools[0], table, lengths, scale=SCALE, value_dim=VALUE, key_indices=chosen
        )
        return (pools, lengths), logits_of(weights, out)[:, 0].argmax(-1)

    return jax.lax.scan(step, (pools, lengths), tokens[:, sizes.prompt :].swapaxes(0, 1))[1].T


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {
        "prompt": (1024, 64),
        "text": (256, 32),
        "k": (32, 4),
        "heads": (16, 2),
        "batch": (16, 8),
        "steps": (400, 200),
    }
    for name, (large, small) in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=large if on_gpu else small)
    sizes = Sizes(**vars(parser.parse_args()))
    if sizes.text > sizes.prompt:
        parser.error("--text must be at most --prompt, the length of the chain")
    generator = np.random.default_rng(0)
    weights = initial_weights(sizes, generator)
    (tokens,), (answers,) = examples(sizes, 1, generator)
    print(f"The best {sizes.k} of {tokens.shape[1]} keys, on {jax.devices()[0].device_kind}.")

    for stage, rate, steps in (
        ("dense", 5e-3, sizes.steps),
        ("warm-up", 5e-3, sizes.steps // 2),
        ("sparse", 5e-4, sizes.steps // 4),
    ):
        weights, losses = train(stage, sizes, rate, weights, examples(sizes, steps, generator))
        losses = np.asarray(losses)
        full, few = (np.asarray(predict(each, sizes, weights, tokens)) for each in (dense, sparse))
        print(
            f"{stage}: loss from {losses[0]:.3f} to {losses[-1]:.3f}. Accuracy "
            f"{np.mean(full == answers):.1%} with all keys, {np.mean(few == answers):.1%} with "
            "the indexer's."
        )

    decoded = np.asarray(decode(sizes, weights, tokens))
    accuracy, agreement = np.mean(decoded == answers), np.mean(decoded == few)
    print(f"decoding: accuracy {accuracy:.1%}, and {agreement:.1%} as in the full forward pass.")


if __name__ == "__main__":
    main()
