"""Draws the pictures of masks.md and programmable.md, by running the options in their tables."""

import re
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha

FOLDER = Path(__file__).parent
PAGES = {"masks.md": (12, 9), "programmable.md": (36, 4)}  # Tokens, and pixels for each.


def probs_of(options: str, tokens: int) -> np.ndarray:
    """With zero queries and one-hot values, an output row is that query's probabilities."""
    names = {"jax": jax, "jnp": jnp, "i": jnp.arange(tokens), **vars(jax_fmha)}
    zeros, values = jnp.zeros((tokens, 1, 8)), jnp.eye(tokens)[:, None]
    out = jax_fmha.dot_product_attention(
        zeros, zeros, values, implementation="xla", **eval(f"dict({options})", names)
    )
    return np.asarray(out[:, 0])


def picture_of(probs: np.ndarray, cell: int) -> str:
    side = len(probs) * cell + 1
    shades = probs / np.maximum(probs.max(1, keepdims=True), 1e-9)
    cells = "".join(
        f'<rect x="{column * cell + 1}" y="{row * cell + 1}" width="{cell - 1}" '
        f'height="{cell - 1}" opacity="{shade:.1f}"/>'
        for (row, column), shade in np.ndenumerate(shades)
        if shade > 0
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{side}" height="{side}" fill="#0b7a53">'
        f'<rect width="{side}" height="{side}" fill="#eef0f2"/>{cells}</svg>\n'
    )


def pictures() -> Iterator[tuple[Path, str]]:
    for page, (tokens, cell) in PAGES.items():
        text = (FOLDER / page).read_text()
        for options, name in re.findall(r"\|`([^`]+)`\|!\[\]\((.+)\)", text):
            yield FOLDER / name, picture_of(probs_of(options, tokens), cell)


if __name__ == "__main__":
    for path, picture in pictures():
        path.parent.mkdir(exist_ok=True)
        path.write_text(picture)
