"""The hand-off to cuDNN, forced: on this GPU's cuDNN, or on a model of it beside the emulator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import _extension, dot_product_attention, packed_qkv_attention
from jax_fmha._cudnn import attention, calls
from jax_fmha._jax import devices, operation
from jax_fmha._ops.backward import backward
from tests.support.gpus import Gpu, cudnn_model
from tests.support.inputs import (
    attention_inputs,
    cotangents_for,
    normal,
    real_activations,
    with_a_sink,
    with_nan_where_hidden,
    with_offsets,
)
from tests.support.meshes import BATCH_AND_HEADS, EXPLICIT, place, use_mesh
from tests.support.options import both_passes
from tests.support.programs import assert_same
from tests.support.reference import (
    Naive,
    assert_all_as_accurate,
    assert_attention,
    assert_gradients,
)


@pytest.fixture(params=["model", pytest.param("cuda", marks=pytest.mark.gpu)])
def passes(request, monkeypatch):
    """Forces the hand-off, and lists the passes that cuDNN has run."""
    if request.param == "model":
        request.getfixturevalue("emulated")
        monkeypatch.setattr(operation, "_GPU_PLATFORMS", ["cpu"])
        monkeypatch.setattr(_extension, "local_gpus", lambda: [Gpu("cpu", "9.0")])
        monkeypatch.setattr(jax.nn, "dot_product_attention", cudnn_model)
    monkeypatch.setattr(devices, "has_tensor_memory", lambda gpu: True)
    monkeypatch.setattr(attention, "_MIN_TOKENS", 64)
    monkeypatch.setattr(attention, "_MIN_BACKWARD_PRODUCTS", 0)
    names = []

    def noted(name, function, *arguments):
        names.append(name)
        return function(*arguments)

    for name in ("forward", "backward"):
        monkeypatch.setattr(calls, name, functools.partial(noted, name, getattr(calls, name)))
    jax.clear_caches()
    yield names
    jax.clear_caches()


def infer(inputs, **options):
    return dot_product_attention(*inputs, return_lse=True, **options)


@pytest.fixture
def only_cudnn(passes, monkeypatch):
    """The data choose the backward pass's branch. This spoils that of the kernels."""

    def spoilt(operands, request):
        return [operands.inputs.differentiable[name] * jnp.nan for name in request.names]

    monkeypatch.setattr(backward, "with_kernels", spoilt)


CASES = {
    "plain": ({"queries": 130, "keys": 203, "sizes": (40, 40)}, {"scale": 0.3}),
    "more keys": ({"queries": 70, "keys": 150, "heads": (3, 1)}, {"is_causal": True}),
    "more queries": ({"queries": 200, "keys": 97}, {"is_causal": True}),
    "lengths": (
        {"batch": (2, 2), "queries": 131, "keys": 140, "heads": (2, 2)},
        {"query_seq_lengths": [[0, 131], [50, 99]], "key_value_seq_lengths": [[9, 0], [140, 65]]},
    ),
    "query lengths": ({"queries": 140}, {"query_seq_lengths": [3, 129], "is_causal": True}),
    "window": (
        {"queries": 270, "heads": (2, 1), "sizes": (128, 128)},
        {"local_window_size": (17, 0), "key_value_seq_lengths": [100, 270]},
    ),
    "two keys": ({"queries": 80, "batch": ()}, {"local_window_size": (1, 0)}),
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_with_dead_data(passes, only_cudnn, case):
    shapes, options = CASES[case]
    options = {name: np.array(x) if type(x) is list else x for name, x in options.items()}
    inputs = attention_inputs(**shapes)
    dirty, cotangents = with_nan_where_hidden(inputs, **options), cotangents_for(*inputs)
    results = infer(dirty, **options)
    assert_attention(results, *inputs, **options)
    assert_same(results, infer(inputs, **options))

    is_empty = np.asarray(results[1]) == -np.inf
    dirty_cotangents = tuple(each.copy() for each in cotangents)
    for each in dirty_cotangents:
        each[is_empty] = np.nan
    _, gradients, _ = both_passes(dot_product_attention, dirty, dirty_cotangents, **options)
    assert passes == ["forward", "backward"]
    assert_gradients(gradients, inputs, cotangents, **options)


def check_gradients(inputs, dout=None, dlse=None):
    dtype, usual = inputs[0].dtype, cotangents_for(*inputs)
    cotangents = usual[0] if dout is None else dout, 0 * usual[1] if dlse is None else dlse
    _, gradients, _ = both_passes(dot_product_attention, inputs, cotangents, is_causal=True)
    exact, recipe = (Naive(*inputs, recipe=each, is_causal=True) for each in (None, dtype))
    out, _ = infer(inputs, is_causal=True)
    assert_all_as_accurate(out, gradients, {}, cotangents, exact, recipe, dtype)


@pytest.mark.parametrize(
    "change", [with_offsets, with_a_sink, functools.partial(with_a_sink, margin=12)]
)
def test_inputs_that_need_an_exact_delta(only_cudnn, change):
    inputs = change(attention_inputs((1,), 300, heads=(4, 2)))
    dout, _ = cotangents_for(*inputs)
    dout[0, 7] *= 1e-25
    check_gradients(inputs, dout)


@pytest.mark.parametrize(("model", "layer"), [("gpt2", 4), ("pythia", 3), ("pythia", 5)])
def test_real_activations(passes, model, layer):
    check_gradients(real_activations(model, layer, jnp.bfloat16, 256))
    assert "backward" in passes


def test_the_kernels_take_a_cotangent_that_cannot_carry_delta(passes):
    inputs = with_offsets(attention_inputs((1,), 200, heads=(2, 1)))
    dout, dlse = cotangents_for(*inputs)
    check_gradients(inputs, dout * (np.arange(64) == 3).astype(dout.dtype))
    check_gradients(inputs, np.zeros_like(dout), dlse)


def test_float16_gradients_stay_on_the_kernels(passes):
    check_gradients(with_a_sink(attention_inputs((1,), 300, heads=(2, 2), dtype=jnp.float16)))
    assert passes == ["forward"]


@pytest.mark.parametrize(("dtype", "spread"), [(jnp.float16, 3e3), (jnp.bfloat16, 1e6)])
def test_huge_logits(passes, dtype, spread):
    query, key, _ = attention_inputs((1,), 150, heads=(2, 1), dtype=dtype, spread=spread)
    inputs = query, key, normal(key.shape, dtype)
    exact = Naive(*inputs, is_causal=True)
    np.testing.assert_allclose(infer(inputs, is_causal=True)[0].astype("f4"), exact.out, atol=0.02)
    cotangents = cotangents_for(*inputs)
    actual, expected = (
        both_passes(dot_product_attention, inputs, cotangents, is_causal=True, **choice)[1][1:]
        for choice in ({}, {"implementation": "cuda"})
    )
    assert_same(actual, expected)


def test_a_nan_stays_in_its_batch_element(passes):
    inputs = attention_inputs((2,), 100)
    spoilt = [each.copy() for each in inputs]
    spoilt[1][0, 3] = np.nan
    cotangents = cotangents_for(*inputs)
    _, gradients, _ = both_passes(dot_product_attention, spoilt, cotangents)
    results = infer(spoilt)
    assert all(np.isnan(each[0].astype("f4")).all() for each in results)
    second = functools.partial(jax.tree.map, lambda each: each[1])
    assert_attention(second(results), *second(inputs))
    assert_gradients(second(gradients), second(inputs), second(cotangents))


def test_packed_inputs_under_vmap_and_remat(passes, only_cudnn):
    inputs = attention_inputs((2, 2), 96, heads=(2, 2))
    cotangents = cotangents_for(*inputs)

    def packed(*inputs, **options):
        attend = jax.checkpoint(jax.vmap(functools.partial(packed_qkv_attention, **options)))
        return attend(jnp.stack(inputs, -3))

    assert_gradients(both_passes(packed, inputs, cotangents)[1], inputs, cotangents)
    assert_attention(packed(*inputs, return_lse=True), *inputs)
    assert passes == ["backward", "forward"]


@pytest.mark.parametrize("passes", ["model"], indirect=True)
def test_explicit_axes(passes, only_cudnn, emulator):
    emulator(num_sms=4)
    inputs = attention_inputs((2,), 70, heads=(8, 2))
    cotangents, options = cotangents_for(*inputs), {"key_value_seq_lengths": np.array([70, 9])}
    with use_mesh((EXPLICIT, EXPLICIT)):
        sharded = place(inputs, [BATCH_AND_HEADS, jax.P("data"), jax.P("data")])
        given = tuple(place(cotangents, [BATCH_AND_HEADS] * 2))
        results = infer(sharded, **options)
        _, gradients, _ = both_passes(dot_product_attention, sharded, given, **options)
    assert passes == ["forward", "backward"]
    assert_attention(results, *inputs, **options)
    assert_gradients(gradients, inputs, cotangents, **options)
