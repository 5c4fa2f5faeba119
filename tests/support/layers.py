"""Compares the library's layers with the frameworks' own."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.reference import assert_within_rule


def skip_without(framework):
    """The `test` extra installs it. Unlike `importorskip`, this lets a broken one fail."""
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed", allow_module_level=True)


def assert_as_exact(actual, wide, narrow):
    """`wide` and `narrow` come from the framework's layer, in float32 and in bfloat16."""
    assert jax.tree.structure(actual) == jax.tree.structure(wide)
    for one, *others in zip(*map(jax.tree.leaves, (actual, wide, narrow)), strict=True):
        assert one.dtype == others[1].dtype
        # Gradients reach float32 parameters through the layer's dtype.
        exact, rounded = (np.asarray(each).astype(float) for each in others)
        assert_within_rule("a result", one.astype(jnp.bfloat16), exact, rounded, absolute=1e-3)


def assert_equal_in_float32(actual, expected):
    """A gradient that is zero in exact arithmetic is noise, so the bound is not only relative."""
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        bound = 1e-5 * max(np.abs(other).max(), 1)
        np.testing.assert_allclose(one, other, rtol=0, atol=bound, equal_nan=False)
