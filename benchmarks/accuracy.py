"""Prints the errors of the 8-bit modes, for docs/quantization.md. Without a GPU it emulates one.

Run `python -m tests.support.capture_activations` first.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from jax_fmha import _extension, quantize

attend = functools.partial(jax_fmha.dot_product_attention, is_causal=True, implementation="cuda")
MODES: dict[str, Callable[..., Any]] = {
    "16 bits": attend,
    "e4m3 cache": lambda query, *others: attend(query, *map(quantize, others)),
    "e4m3, by head": lambda *inputs: attend(*map(quantize, inputs)),
    "e4m3, by 64 tokens": lambda *inputs: attend(
        *(quantize(each, block_size=64) for each in inputs)
    ),
    "int8 and e4m3, by 64 tokens": lambda query, key, value: attend(
        *(quantize(each, jnp.int8, block_size=64) for each in (query, key)),
        quantize(value, block_size=64),
    ),
    "Sage": functools.partial(jax_fmha.sage_attention, **attend.keywords),
}


def main() -> None:
    if not _extension.local_gpus():
        from tests import _on_cpu

        for target, handler in _on_cpu.handlers().items():
            jax.ffi.register_ffi_target(target, handler, platform="cpu")
        _extension.platform_unsupported_reason = lambda platform: None
    captured = np.load("tests/data/gpt2.npz")
    data = {"Unit normal": np.random.default_rng(0).standard_normal(captured["layer0"].shape)}
    data |= {f"GPT-2 {name}": captured[name] for name in captured}
    inputs = [jnp.asarray(each, jnp.bfloat16) for each in data.values()]
    exact = [attend(*each.astype(jnp.float32), implementation="xla") for each in inputs]

    print(f"|Mode|{'|'.join(data)}|\n|---|" + "---:|" * len(data))
    for mode, function in MODES.items():
        errors = (
            jnp.linalg.norm(function(*each) - right) / jnp.linalg.norm(right)
            for each, right in zip(inputs, exact, strict=True)
        )
        print(f"|{mode}|" + "".join(f"{float(error):.1%}|" for error in errors))


if __name__ == "__main__":
    main()
