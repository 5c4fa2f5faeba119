"""The kernels of `jax.jvp`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention, ragged_attention
from jax_fmha._ffi import routes
from tests.support.batches import MIXED, Batch
from tests.support.inputs import (
    attention_inputs,
    normal,
    real_activations,
    with_a_sink,
    with_nan_where_hidden,
    with_offsets,
)
from tests.support.option_cases import OPTION_NAMES, option_cases, score_function
from tests.support.options import random_mask
from tests.support.programmable_checks import on_device
from tests.support.reference import assert_attention, assert_tangents


@pytest.fixture(params=["families", "short"])
def route(request, monkeypatch):
    if request.param == "families":
        request.getfixturevalue("never_short")
    monkeypatch.setattr(routes, "_MIN_16_BIT_SPLITS", 2)


def tangents_for(inputs):
    return tuple(
        normal(each.shape, each.dtype, seed=11 + index) for index, each in enumerate(inputs)
    )


def push_forward(implementation, inputs, tangents, function=dot_product_attention, **options):
    """A tangent of None is not given."""
    moving = [index for index, each in enumerate(tangents) if each is not None]
    options |= {
        name: on_device(options[name]) for name in {"score_mod", "mask_mod"} & options.keys()
    }

    def attend(*arrays):
        arrays = dict(enumerate(inputs)) | dict(zip(moving, arrays, strict=True))
        return function(*arrays.values(), return_lse=True, implementation=implementation, **options)

    pairs = ([each[index] for index in moving] for each in (inputs, tangents))
    return jax.tree.map(np.asarray, jax.jit(functools.partial(jax.jvp, attend))(*pairs))


def check(implementation, inputs, tangents=None, **options):
    tangents = tangents or tangents_for(inputs)
    if inputs[0].dtype == np.float32:
        options["precision"] = "default"
    results, changes = push_forward(implementation, inputs, tangents, **options)
    assert_attention(results, *inputs, **options)
    whole = [0 * x if each is None else each for x, each in zip(inputs, tangents, strict=True)]
    assert_tangents(changes, inputs, whole, **options)


@pytest.mark.parametrize("given", [(0, 1, 2), (0,), (1,), (2,)], ids=str)
def test_causal_gqa_with_an_empty_row(implementation, given):
    inputs = attention_inputs((1,), 130, 130, (4, 2))
    tangents = [each if index in given else None for index, each in enumerate(tangents_for(inputs))]
    check(implementation, inputs, tangents, is_causal=True, first_query_position=-1)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("sizes", [(40, 64), (128, 128), (264, 200)], ids=str)
@pytest.mark.parametrize("cap", [None, 5.0])
def test_every_variant(kernels, never_short, emulator, sizes, cap, dtype):
    emulator(num_sms=2)
    inputs = attention_inputs((1,), 150, 270, (2, 1), sizes, dtype, 1.5)
    check(kernels, inputs, logits_soft_cap=cap, local_window_size=(100, 150))


@pytest.mark.parametrize("name", OPTION_NAMES)
def test_options(kernels, route, name):
    check(kernels, attention_inputs((2,), 140, 300, spread=1.5), **option_cases(140, 300)[name])


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    ("tokens", "sizes"),
    [
        ((1, 2), (320, 72)),
        ((32, 64), (40, 24)),
        ((17, 5), (8, 8)),
        ((70, 40), (264, 200)),
        ((2, 300), (24, 40)),
    ],
    ids=str,
)
def test_every_variant_for_short_sequences(kernels, emulator, tokens, sizes, dtype):
    emulator(num_sms=1)
    check(kernels, attention_inputs((7,), *tokens, (4, 2), sizes, dtype, 1.5))


def test_several_sequences_in_a_tile(kernels):
    check(kernels, attention_inputs((601,), 3, 3, (2, 2), (16, 16)), is_causal=True)


def test_functions_and_alibi(kernels):
    options = {"score_mod": score_function(False), "alibi_slopes": np.float32([0.5, 0.1, 0, 0.01])}
    check(kernels, attention_inputs((1,), 140, 200), **options)


def in_stripes(b, h, q, k):
    return (q + k) % 3 > 0


def test_a_mask_that_takes_several_rounds(kernels, little_room):
    options = {"mask_mod": jax.tree_util.Partial(in_stripes), "sinks": normal(2, np.float32)}
    check(kernels, attention_inputs((1,), 300, 400, (2, 1)), **options)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("hider", ["mask", "bias"])
def test_hidden_data_may_be_nan(kernels, route, hider, dtype):
    queries, keys = 100, 200
    inputs = attention_inputs((2,), queries, keys, dtype=dtype)
    mask = random_mask((2, 1, 1, keys)) & random_mask((2, 1, queries, 1), seed=1)
    options = {hider: mask if hider == "mask" else np.where(mask, 0, -np.inf).astype(np.float32)}
    spoil = functools.partial(with_nan_where_hidden, **options)
    check(kernels, spoil(inputs), spoil(tangents_for(inputs)), **options)


@pytest.mark.parametrize("change", [with_offsets, with_a_sink])
@pytest.mark.parametrize("given", [1, 3])
def test_what_trained_models_have(kernels, route, change, given):
    inputs = change(attention_inputs((1,), 300, 300))
    tangents = [*with_offsets(tangents_for(inputs))[:given], *[None] * (3 - given)]
    check(kernels, inputs, tangents, is_causal=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(("model", "layer"), [("gpt2", 4), ("pythia", 5)])
def test_real_activations(kernels, route, model, layer, dtype):
    inputs = real_activations(model, layer, dtype, 400)
    # Another token's activations have the offsets that a change of the weights would give.
    check(kernels, inputs, tuple(np.roll(each, 7, 0) for each in inputs), is_causal=True)


def test_ragged(kernels):
    batch = Batch(MIXED, spare=20)
    *inputs, query_offsets, key_value_offsets = batch.ragged()
    tangents = tangents_for(inputs)
    offsets = {"query_offsets": query_offsets, "key_value_offsets": key_value_offsets}
    _, changes = push_forward(
        kernels, inputs, tangents, ragged_attention, is_causal=True, **offsets
    )
    for rows, keys, own, options in batch._each_alone({"is_causal": True}):
        own_tangents = tangents[0][rows], tangents[1][keys], tangents[2][keys]
        assert_tangents([each[rows] for each in changes], own, own_tangents, **options)
    assert not any(each[query_offsets[-1] :].any() for each in changes)


def test_several_tangents_under_vmap(kernels, route):
    query, key, value = attention_inputs((), 70, 90)
    directions = normal((3, *key.shape), seed=5)

    def attend(key):
        return dot_product_attention(query, key, value, return_lse=True, implementation=kernels)

    changes = jax.vmap(lambda direction: jax.jvp(attend, (key,), (direction,))[1])(directions)
    for *own, direction in zip(*changes, directions, strict=True):
        assert_tangents(own, (query, key, value), (0 * query, direction, 0 * value))
