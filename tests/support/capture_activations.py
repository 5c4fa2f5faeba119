"""Saves the queries, keys and values that two trained models compute on real text.

Run `python -m tests.support.capture_activations`. It downloads openai-community/gpt2 (550 MB) and
EleutherAI/pythia-14m (30 MB) from Hugging Face. The text is this project's licence.
Each file in tests/data has a `[3, tokens, heads, size]` for some layers, named like `layer4`.
"""

import math
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

TOKENS = 1024
TESTS = Path(__file__).parents[1]


def softmax(logits):
    probs = np.exp(logits - logits.max(-1, keepdims=True))
    return probs / probs.sum(-1, keepdims=True)


def normalize(weights, x, name):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def logits_of(packed):
    query, key, _ = packed.swapaxes(1, 2)
    return query @ key.mT / math.sqrt(query.shape[-1])


def attend(packed):
    """From `[3, tokens, heads, size]` to `[tokens, heads * size]`."""
    logits = np.where(np.tri(TOKENS, dtype=bool), logits_of(packed), -np.inf)
    return (softmax(logits) @ packed[2].swapaxes(0, 1)).swapaxes(0, 1).reshape(TOKENS, -1)


def run_gpt2(weights, tokens):
    """Returns the logits, and each layer's [3, tokens, heads, size]."""
    layers, heads = 12, 12

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][:TOKENS]
    captured = []
    for layer in (f"h.{index}" for index in range(layers)):
        packed = linear(normalize(weights, x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        captured.append(packed.reshape(TOKENS, 3, heads, -1).swapaxes(0, 1))
        x = x + linear(attend(captured[-1]), f"{layer}.attn.c_proj")
        hidden = linear(normalize(weights, x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        hidden *= 0.5 * (1 + np.tanh((2 / np.pi) ** 0.5 * (hidden + 0.044715 * hidden**3)))
        x = x + linear(hidden, f"{layer}.mlp.c_proj")
    return normalize(weights, x, "ln_f") @ weights["wte.weight"].T, captured


def run_pythia(weights, tokens):
    """The same for GPT-NeoX. The queries and keys are those after the rotary embedding."""
    layers, heads, pairs = 6, 4, 4  # Only a quarter of a head's 32 columns rotate.
    weights = {name.removeprefix("gpt_neox."): np.float64(each) for name, each in weights.items()}
    angles = np.arange(TOKENS)[:, None, None] * 10000.0 ** (-np.arange(pairs) / pairs)
    cos, sin = np.cos(angles), np.sin(angles)

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def rotate(x):
        first, second, rest = np.split(x, [pairs, 2 * pairs], -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    x = weights["embed_in.weight"][tokens]
    captured = []
    for layer in (f"layers.{index}" for index in range(layers)):
        normalized = normalize(weights, x, f"{layer}.input_layernorm")
        packed = linear(normalized, f"{layer}.attention.query_key_value")
        query, key, value = np.moveaxis(packed.reshape(TOKENS, heads, 3, -1), 2, 0)
        captured.append(np.stack([rotate(query), rotate(key), value]))
        # Attention and the MLP run side by side, on the same input.
        normalized = normalize(weights, x, f"{layer}.post_attention_layernorm")
        hidden = linear(normalized, f"{layer}.mlp.dense_h_to_4h")
        hidden *= 0.5 * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2)))
        x = x + linear(attend(captured[-1]), f"{layer}.attention.dense")
        x = x + linear(hidden, f"{layer}.mlp.dense_4h_to_h")
    return normalize(weights, x, "final_layer_norm") @ weights["embed_out.weight"].T, captured


def capture(name, model, run, layers, dtype):
    text = " ".join((TESTS.parent / "LICENSE").read_text().split())
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
    tokens = np.array(tokenizer.encode(text).ids[:TOKENS])
    logits, captured = run(load_file(hf_hub_download(model, "model.safetensors")), tokens)

    # A wrongly wired model would be near ln(50257) = 10.8.
    loss = -np.log(softmax(logits[:-1])[np.arange(TOKENS - 1), tokens[1:]]).mean()
    assert loss < 4, f"{model} does not predict the text: its loss is {loss:.2f}"
    path = TESTS / "data" / f"{name}.npz"
    path.parent.mkdir(exist_ok=True)
    np.savez(path, **{f"layer{layer}": captured[layer].astype(dtype) for layer in layers})
    max_logits = [round(np.abs(logits_of(each)).max()) for each in captured]
    print(f"Wrote {path}. Loss {loss:.2f}; largest logit by layer: {max_logits}")


if __name__ == "__main__":
    # Layer 4 has the largest logits.
    capture("gpt2", "openai-community/gpt2", run_gpt2, (0, 4, 11), np.float16)
    # Its keys differ little beside what they have in common, and 16 bits would blur that.
    capture("pythia", "EleutherAI/pythia-14m", run_pythia, (3, 4, 5), np.float32)
