"""Attention for Flax. It needs the `flax` extra, or for linen alone the `linen` extra."""

from typing import TYPE_CHECKING, Any

import jax

try:
    import flax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jax_fmha.flax needs Flax: install 'jax_fmha[flax]'") from error

from jax_fmha.flax._function import attention_fn

if TYPE_CHECKING:
    from jax_fmha.flax._nnx import MultiHeadAttention

__all__ = ["MultiHeadAttention", "attention_fn"]


def __getattr__(name: str) -> Any:
    if name != "MultiHeadAttention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # nnx uses JAX's internals, so a new JAX can break it, with any error, and leave linen working.
    try:
        from flax import nnx  # noqa: F401
    except Exception as error:
        raise ImportError(
            f"jax_fmha.flax.MultiHeadAttention needs flax.nnx, which Flax {flax.__version__} "
            f"cannot import on JAX {jax.__version__} ({error}). Install 'jax_fmha[flax]' for "
            "versions that work together, or use attention_fn with linen"
        ) from error
    from jax_fmha.flax._nnx import MultiHeadAttention

    return MultiHeadAttention


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
