"""Checks of calls with a `score_mod`, a `mask_mod` or a `block_mask`.

The functions are `Partial`s, so their arrays are traced, and a gradient has the same structure.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jax_fmha import BlockMask, Quantized, dot_product_attention, paged_attention, ragged_attention
from tests.support.inputs import cotangents_for, with_nan_where_hidden
from tests.support.memory import remembered
from tests.support.reference import (
    LEARNED,
    Naive,
    Pairs,
    assert_as_accurate,
    assert_attention,
    assert_gradients,
)


def on_device(function):
    """Outside `jit` its arrays would stay NumPy's, which tracers cannot index."""
    return jax.tree.map(jnp.asarray, function)


def as_array(mask_mod, queries, keys, batch=1, heads=1, first_query_position=0):
    return Pairs(np.ones((batch, heads, queries, keys), bool), first_query_position).of(mask_mod)


@remembered
def _step(function, constants):
    def step(inputs, learned, traced, cotangents):
        def attend(inputs, learned):
            return function(*inputs, return_lse=True, **constants, **traced, **learned)

        results, pull_back = jax.vjp(attend, inputs, learned)
        return results, *pull_back(cotangents)

    return jax.jit(step)


def both_passes(function, inputs, cotangents, **options):
    """The results, the inputs' gradients, and those of the options that have one."""
    kinds = np.ndarray | Partial | BlockMask
    traced = {name: value for name, value in options.items() if isinstance(value, kinds)}
    constants = {name: value for name, value in options.items() if name not in traced}
    learned = {name: traced.pop(name) for name in (*LEARNED, "score_mod") if name in traced}
    results = _step(function, constants)(inputs, learned, traced, cotangents)
    return jax.tree.map(np.asarray, results)


def assert_captured_gradients(gradient, score_mod, parts, dtype, exact_recipe=None):
    """`parts` has the inputs, cotangents and options of each sequence that adds to `gradient`."""

    def total(recipe, factor=1):
        each = [
            Naive(*inputs, recipe=recipe, **options).captured_gradients(
                *(factor * np.asarray(cotangent, np.float32) for cotangent in cotangents)
            )
            for inputs, cotangents, options in parts
        ]
        return [sum(terms) / factor for terms in zip(*each, strict=True)]

    arrays = zip(jax.tree.leaves(gradient), jax.tree.leaves(score_mod), strict=True)
    for index, (actual, array) in enumerate(arrays):
        assert (actual.shape, actual.dtype) == (array.shape, array.dtype)
        exact, name = total(exact_recipe)[index], f"the gradient of captured array {index}"
        # A few numbers' error is mostly luck, so the recipe may also round in other ways.
        factors = 2 ** np.linspace(0, 1, 9)[1:-1] if array.size <= 16 else ()
        again = (total(dtype, factor)[index] for factor in factors)
        assert_as_accurate(name, actual, exact, total(dtype)[index], dtype, again)


def check(
    implementation,
    inputs,
    function=dot_product_attention,
    *,
    reproducible=False,
    block_mask=None,
    holds=True,
    with_nan=False,
    **options,
):
    """Both passes. `holds` is `block_mask` as an array. `with_nan` fills all that is hidden."""
    seen = options | {"mask": options.get("mask", True) & holds}
    options |= {"implementation": implementation, "reproducible": reproducible}
    if block_mask is not None:
        options["block_mask"] = block_mask
    cotangents = cotangents_for(*inputs)
    if with_nan:
        inputs = with_nan_where_hidden(inputs, **seen)
        cotangents[0][np.isnan(inputs[0]).any(-1)] = np.nan
    results, gradients, learned = both_passes(function, inputs, cotangents, **options)
    assert_attention(results, *inputs, **seen)
    built_in = {name: each for name, each in learned.items() if name in LEARNED}
    assert_gradients(gradients, inputs, cotangents, built_in, **seen)
    if "score_mod" in learned:
        parts = [(inputs, cotangents, seen)]
        assert_captured_gradients(learned["score_mod"], seen["score_mod"], parts, inputs[0].dtype)
    return results, gradients, learned


def check_ragged(implementation, batch, is_self_attention=False, **options):
    inputs, offsets = batch.ragged()[:3], {"query_offsets": batch.query_offsets}
    if not is_self_attention:
        offsets["key_value_offsets"] = batch.key_offsets
    cotangents = cotangents_for(*inputs)
    for cotangent in cotangents:
        cotangent[batch.query_offsets[-1] :] = np.nan
    results, gradients, learned = both_passes(
        ragged_attention, inputs, cotangents, implementation=implementation, **offsets, **options
    )
    batch.assert_attention(results, **options)
    batch.assert_gradients(gradients, cotangents, **options)
    if "score_mod" in learned and batch.spoilt is None:
        parts = [
            (own_inputs, [each[rows] for each in cotangents], own_options)
            for rows, _, own_inputs, own_options in batch._each_alone(options)
        ]
        dtype = inputs[0].dtype
        assert_captured_gradients(learned["score_mod"], options["score_mod"], parts, dtype)


def eight_bit_pools(batch, page_size, scale=0.25):
    """Pools, table and lengths. The batch's keys and values become what the pools hold."""
    batch.key, batch.value = (
        (each / scale).astype(jnp.float8_e4m3fn).astype(each.dtype) * each.dtype.type(scale)
        for each in (batch.key, batch.value)
    )
    *pools, table, lengths = batch.paged(page_size)
    narrow = (Quantized((pool / scale).astype(jnp.float8_e4m3fn), scale) for pool in pools)
    return *narrow, table, lengths


def attend_paged(*arguments, **options):
    for name in {"score_mod", "mask_mod"} & options.keys():
        options[name] = on_device(options[name])
    return paged_attention(*arguments, **options)
