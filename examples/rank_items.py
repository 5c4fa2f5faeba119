"""Ranks candidates after one prompt in a single pass, each as if it were alone."""

import argparse
from typing import Any

import jax
import language_model
import numpy as np
from language_model import Model

import jax_fmha

PROMPT = "Question: Which city is the capital of France?\nAnswer: The capital of France is"
ITEMS = [" a kind of cheese.", " Paris.", " Berlin, of course.", " Lyon.", " twelve."]


@jax.jit
def logits_of_all(model: Model, tokens: jax.Array, in_item: jax.Array, prompt: int) -> jax.Array:
    ranges = jax_fmha.multi_item_ranges(in_item)
    # Every item continues from the prompt's last position.
    positions = jax.numpy.where(in_item > 0, prompt + in_item - 1, np.arange(len(tokens)))

    def attend(_: None, query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
        query, key = (model.rotate(x, positions) for x in (query, key))
        options = {"is_causal": True, "global_keys": prompt, "key_ranges": ranges}
        return jax_fmha.dot_product_attention(query, key, value, **options), None

    return model.logits(model(tokens, attend)[0])


def score(logits: np.ndarray, item: list[int]) -> float:
    """The mean log-probability of its tokens, from the rows before each."""
    return float(jax.nn.log_softmax(logits)[np.arange(len(item)), np.array(item)].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    language_model.add_arguments(parser)
    model, text = language_model.load(parser.parse_args())
    prompt, items = text.encode(PROMPT), [text.encode(item) for item in ITEMS]

    tokens = np.concatenate([prompt, *items])
    in_item = np.concatenate(
        [np.zeros(len(prompt), int), *(1 + np.arange(len(each)) for each in items)]
    )
    logits = np.asarray(logits_of_all(model, tokens, in_item, len(prompt)))
    scores = [
        score(logits[[len(prompt) - 1, *range(first, first + len(item) - 1)]], item)
        for first, item in zip(np.flatnonzero(in_item == 1), items, strict=True)
    ]
    print(PROMPT)
    for each, item in sorted(zip(scores, ITEMS, strict=True), reverse=True):
        print(f"{each:8.3f} {item}")

    def alone(item: list[int]) -> float:
        padded = np.pad(prompt + item, (0, max(map(len, items)) - len(item)))
        return score(
            np.asarray(language_model.dense_logits(model, padded))[len(prompt) - 1 :], item
        )

    error = np.abs(np.subtract(scores, list(map(alone, items)))).max()
    print(f"The scores are within {error:.5f} of each item's alone.")
    assert error < (1e-3 if model.embedding.dtype == np.float32 else 0.25)


if __name__ == "__main__":
    main()
