"""Helpers for tests that look at whole programs."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import _extension

ROOT = Path(__file__).parents[2]

needs_kernels = pytest.mark.skipif(not _extension.kernel_names(), reason="a Python-only build")


def run(*arguments, **environment):
    """Runs Python in the checkout, and returns all that it prints."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stdout
    return process.stdout


def run_python(source, **environment):
    return run("-c", textwrap.dedent(source), **environment)


def assert_same(actual, expected):
    """Equal but for the last rounding, which other tiles or another order of sums may change."""
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        step = max(2 * float(jnp.finfo(one.dtype).eps), 1e-5)
        one, other = np.asarray(one).astype(float), np.asarray(other).astype(float)
        assert not np.isnan(one).any()
        largest = np.abs(other[np.isfinite(other)]).max(initial=0)
        np.testing.assert_allclose(one, other, rtol=0, atol=step * largest)


def loop(function, in_axes):
    def looped(*arguments):
        pairs = list(zip(arguments, in_axes, strict=True))
        size = next(array.shape[axis] for array, axis in pairs if axis is not None)
        results = [
            function(*(array if axis is None else np.take(array, i, axis) for array, axis in pairs))
            for i in range(size)
        ]
        return jax.tree.map(lambda *parts: np.stack(parts), *results)

    return looped


def assert_equals_loop(function, arguments, mapped):
    in_axes = [0 if index in mapped else None for index in range(len(arguments))]
    arguments = [array if index in mapped else array[0] for index, array in enumerate(arguments)]
    assert_same(jax.vmap(function, in_axes)(*arguments), loop(function, in_axes)(*arguments))
