"""Draws the pictures of masks.md, by running the options in its table."""

import re
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha

FOLDER = Path(__file__).parent
TOKENS, CELL = 12, 9


def probs_of(options: str) -> np.ndarray:
    """With zero queries and one-hot values, an output row is that query's probabilities."""
    names = {"jax": jax, "jnp": jnp, "i": jnp.arange(TOKENS), **vars(jax_fmha)}
    zeros, values = jnp.zeros((TOKENS, 1, 8)), jnp.eye(TOKENS)[:, None]
    out = jax_fmha.dot_product_attention(
        zeros, zeros, values, implementation="xla", **eval(f"dict({options})", names)
    )
    return np.asarray(out[:, 0])


def picture_of(probs: np.ndarray) -> str:
    side = TOKENS * CELL + 1
    shades = probs / np.maximum(probs.max(1, keepdims=True), 1e-9)
    cells = "".join(
        f'<rect x="{column * CELL + 1}" y="{row * CELL + 1}" width="{CELL - 1}" '
        f'height="{CELL - 1}" opacity="{shade:.1f}"/>'
        for (row, column), shade in np.ndenumerate(shades)
        if shade > 0
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{side}" height="{side}" fill="#0b7a53">'
        f'<rect width="{side}" height="{side}" fill="#eef0f2"/>{cells}</svg>\n'
    )


def pictures() -> Iterator[tuple[Path, str]]:
    page = (FOLDER / "masks.md").read_text()
    for options, name in re.findall(r"\|`([^`]+)`\|!\[\]\((.+)\)", page):
        yield FOLDER / name, picture_of(probs_of(options))


if __name__ == "__main__":
    for path, picture in pictures():
        path.parent.mkdir(exist_ok=True)
        path.write_text(picture)
