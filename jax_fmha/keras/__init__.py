"""Attention for Keras 3 on its JAX back end. This package needs the `keras` extra."""

try:
    import keras  # noqa: F401
except ModuleNotFoundError as error:
    # Keras imports its back end at once, and that is TensorFlow by default.
    raise ModuleNotFoundError(
        f"jax_fmha.keras needs Keras on its JAX back end, but {error.name} is missing: install "
        "'jax_fmha[keras]', and set KERAS_BACKEND=jax before importing Keras"
    ) from error

from jax_fmha.keras._layers import GroupedQueryAttention, MultiHeadAttention

# Keras has both names. Weight files store the longer one, so that is the class's.
GroupQueryAttention = GroupedQueryAttention

__all__ = ["GroupQueryAttention", "GroupedQueryAttention", "MultiHeadAttention"]
