"""Seeded values for the mask and score options, and a check of both passes with any of them."""

import jax
import numpy as np

from jax_fmha import dot_product_attention
from tests.support.inputs import cotangents_for
from tests.support.memory import remembered
from tests.support.reference import LEARNED, assert_attention, assert_gradients


def runs(lengths, ids=None):
    return np.repeat(np.arange(len(lengths)) if ids is None else ids, lengths).astype(np.int32)


def random_runs(shape, count, seed=0):
    """Runs of ids that are in no order."""
    generator = np.random.default_rng(seed)
    places = np.sort(generator.integers(0, count, shape), -1)
    return generator.permutation(count).astype(np.int32)[places] * 7 - 9


def random_ranges(shape, keys, seed=0):
    start = np.random.default_rng(seed).integers(-3, keys, shape)
    return start, start + np.random.default_rng(seed + 1).integers(-2, keys // 2 + 2, shape)


def random_mask(shape, block=1, seed=0):
    """Squares of `block` pairs a side that are empty, full or mixed."""
    generator = np.random.default_rng(seed)
    coarse = (*shape[:-2], *(-(-size // block) for size in shape[-2:]))
    shares = generator.choice([0, 0.5, 1], coarse).repeat(block, -1).repeat(block, -2)
    return generator.random(shape) < shares[..., : shape[-2], : shape[-1]]


@remembered
def _step(function, constants):
    def step(inputs, learned, arrays, cotangents):
        def attend(inputs, learned):
            return function(*inputs, return_lse=True, **constants, **arrays, **learned)

        results, pull_back = jax.vjp(attend, inputs, learned)
        return results, *pull_back(cotangents)

    return jax.jit(step)


def both_passes(function, inputs, cotangents, **options):
    """The results, the inputs' gradients, and those of the options that have one."""
    arrays = {name: value for name, value in options.items() if isinstance(value, np.ndarray)}
    constants = {name: value for name, value in options.items() if name not in arrays}
    learned = {name: arrays.pop(name) for name in LEARNED if name in arrays}
    return _step(function, constants)(inputs, learned, arrays, cotangents)


def check(implementation, inputs, reproducible=False, function=dot_product_attention, **options):
    cotangents = cotangents_for(*inputs)
    choices = {"implementation": implementation, "reproducible": reproducible}
    results, gradients, learned = both_passes(function, inputs, cotangents, **choices, **options)
    assert_attention(results, *inputs, **options)
    assert_gradients(gradients, inputs, cotangents, learned, **options)
    return results, gradients, learned
