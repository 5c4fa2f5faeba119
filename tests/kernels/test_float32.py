"""float32 inputs: as exact as TF32 by default, and with all of float32's range."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention, ragged_attention
from jax_fmha._ffi import routes
from tests.support import programmable_checks
from tests.support.batches import Batch
from tests.support.forms import check_paged, check_ragged
from tests.support.inputs import (
    attention_inputs,
    cotangents_for,
    normal,
    real_activations,
    with_a_sink,
    with_dead_data,
    with_offsets,
)
from tests.support.option_cases import OPTION_NAMES, option_cases, score_function
from tests.support.options import both_passes, check, random_mask, runs
from tests.support.reference import Naive, assert_as_accurate

TF32 = {"precision": "default"}
SEQUENCES = [(70, 70), (1, 200), (0, 0), (65, 100), (3, 0), (20, 9)]
floats = functools.partial(attention_inputs, dtype=jnp.float32)


@pytest.fixture(params=["in_float16", "in_tf32"])
def route(request, monkeypatch):
    """Only large calls would try the float16 kernels."""
    if request.param == "in_float16":
        monkeypatch.setattr(routes, "_MIN_COPIED_ROWS", 1)
        monkeypatch.setattr(routes, "_MIN_COPIED_PRODUCTS", 0)
    return request.param


IN_FLOAT16 = pytest.mark.parametrize("route", ["in_float16"], indirect=True)


def attend_by(route):
    """A function of its own, so that no program is shared between routes."""
    return functools.partial(dot_product_attention)


def assert_parts_as_accurate(kernels, route, inputs, cotangents, parts=(...,), **options):
    """The accuracy rule, for each of `parts` of the results by itself."""
    options |= TF32
    (out, _), gradients, _ = both_passes(
        attend_by(route), inputs, cotangents, implementation=kernels, **options
    )
    exact, peer = (
        (each.out, *each.gradients(*cotangents)[:3])
        for each in (Naive(*inputs, **options), Naive(*inputs, recipe=np.float32, **options))
    )
    for name, *arrays in zip(
        ("out", "dQ", "dK", "dV"), (out, *gradients), exact, peer, strict=True
    ):
        for part in parts:
            assert_as_accurate(f"{name}[{part}]", *(each[part] for each in arrays), np.float32)


@pytest.mark.parametrize("sizes", [(20, 20), (64, 64), (128, 128), (264, 72), (512, 512)], ids=str)
def test_every_variant(kernels, emulator, route, sizes):
    emulator(num_sms=3)
    inputs = floats((1,), 130, 150, (2, 1), sizes, spread=1.5)
    check(kernels, inputs, function=attend_by(route), is_causal=True, **TF32)


@pytest.mark.parametrize("name", OPTION_NAMES)
def test_options(kernels, route, name):
    options = option_cases(70, 150)[name]
    check(kernels, floats((2,), 70, 150), function=attend_by(route), **options, **TF32)


@pytest.mark.parametrize("is_linear", [True, False])
@IN_FLOAT16
def test_a_score_function(kernels, route, is_linear):
    inputs = floats((1,), 70, 130)
    inputs[2][:, 5, 1] *= 1e6  # One head is left for TF32, and adds to the same table.
    options = {"score_mod": score_function(is_linear), **TF32}
    programmable_checks.check(kernels, inputs, attend_by(route), **options)


def test_sequences(kernels, route):
    batch = Batch(SEQUENCES, dtype=jnp.float32, spare=10)
    check_ragged(kernels, batch, functools.partial(ragged_attention), is_causal=True, **TF32)
    check_paged(kernels, batch, 16, is_causal=True, **TF32)


def test_split_keys(kernels, route):
    check(kernels, floats((1,), 2, 2100, (2, 1)), function=attend_by(route), **TF32)


@pytest.mark.parametrize("change", [with_offsets, with_a_sink])
def test_what_trained_models_have(kernels, route, change):
    inputs = change(floats((1,), 200, 200))
    assert_parts_as_accurate(kernels, route, inputs, cotangents_for(*inputs), is_causal=True)


@pytest.mark.parametrize(("model", "layer"), [("gpt2", 4), ("gpt2", 11), ("pythia", 5)])
def test_real_activations(kernels, route, model, layer):
    inputs = real_activations(model, layer, jnp.float32, 400)
    assert_parts_as_accurate(kernels, route, inputs, cotangents_for(*inputs), is_causal=True)


@IN_FLOAT16
@pytest.mark.parametrize(
    "factors",
    [
        (1e-15, 1e15, 1e15, 1e-15),
        (1e15, 1e-15, 1e-15, 1e15),
        (1e-15, 1e-15, 1e15, 1e15),
        (1, 1, 1e-15, 1e-15),
        (1e-25, 1e25, 1e30, 1e-30),
        (1, 1, 1, 0),
    ],
    ids=str,
)
def test_inputs_and_cotangents_of_any_size(kernels, route, factors):
    inputs = floats((1,), 100, 130)
    dout, dlse = cotangents_for(*inputs)
    *inputs, dout = (
        each * np.float32(by) for each, by in zip((*inputs, dout), factors, strict=True)
    )
    assert_parts_as_accurate(
        kernels, route, inputs, (dout, dlse * np.float32(factors[2] * factors[3] or 1))
    )


@IN_FLOAT16
@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize("ratio", [1e-3, 1e-5, 1e-12])
def test_documents_of_different_sizes(kernels, route, operand, ratio):
    inputs, ids = floats((1,), 150, 150), runs([100, 50])
    dout, dlse = cotangents_for(*inputs)
    arrays = [*inputs, dout]
    arrays[operand][:, 100:] *= ratio
    parts = np.s_[:, :100], np.s_[:, 100:]
    assert_parts_as_accurate(
        kernels, route, arrays[:3], (arrays[3], 0 * dlse), parts, segment_ids=ids
    )


@IN_FLOAT16
@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize("large", [np.s_[0], np.s_[::2]], ids=["one", "half"])
def test_tokens_whose_sizes_differ(kernels, route, operand, large):
    inputs = floats((1,), 150, 150)
    dout, dlse = cotangents_for(*inputs)
    arrays = [*inputs, dout]
    arrays[operand][0, large] *= 1e5
    assert_parts_as_accurate(kernels, route, arrays[:3], (arrays[3], dlse), is_causal=True)


@IN_FLOAT16
def test_heads_and_batch_elements_of_different_sizes(kernels, route):
    query, key, value = floats((2,), 70, 130, (2, 2))
    dout, dlse = cotangents_for(query, key, value)
    value *= np.float32([[1e-10, 1], [1e8, 1e-3]])[:, None, :, None]
    dout *= np.float32([[1e-9, 1e12], [1, 1]])[:, None, :, None]
    parts = [np.s_[element, :, head] for element in range(2) for head in range(2)]
    assert_parts_as_accurate(kernels, route, (query, key, value), (dout, 0 * dlse), parts)


@IN_FLOAT16
def test_a_bias_that_both_routes_add_to(kernels, route):
    inputs = floats((2,), 70, 130)
    inputs[2][0, 7, 1] *= 1e-9
    inputs[2][1] *= 4
    check(kernels, inputs, function=attend_by(route), bias=normal((70, 130), np.float32), **TF32)


@IN_FLOAT16
def test_a_head_left_for_tf32_keeps_hidden_nan_from_the_bias(kernels, route):
    inputs, bias = floats((1,), 70, 130), normal((70, 130), np.float32)
    inputs[2][0, 7] *= 1e-9
    bias[5] = -np.inf
    programmable_checks.check(kernels, inputs, attend_by(route), with_nan=True, bias=bias, **TF32)


@IN_FLOAT16
def test_a_short_document_with_small_cotangents(kernels, route):
    inputs, ids = floats((1,), 100, 1500, (1, 1)), runs([90, 10])
    dout, dlse = cotangents_for(*inputs)
    dout[:, ids == 1] *= 1e-6
    options = {"segment_ids": (ids[None], runs([100, 1400])[None])}
    parts = [np.s_[:, 90:], np.s_[:, 100:]]
    assert_parts_as_accurate(kernels, route, inputs, (dout, 0 * dlse), parts, **options)


@pytest.mark.parametrize("filler", [np.nan, 3e38, np.finfo(np.float32).min])
def test_dead_and_hidden_data_may_be_anything(kernels, route, filler):
    inputs = floats((2,), 100, 140)
    lengths = option_cases(100, 140)["lengths"]
    check(
        kernels,
        with_dead_data(inputs, filler, **lengths),
        False,
        attend_by(route),
        **lengths,
        **TF32,
    )
    mask = random_mask((2, 1, 1, 140))
    for array in inputs[1:]:
        array[~mask[:, 0, 0]] = filler
    check(kernels, inputs, function=attend_by(route), mask=mask, **TF32)


@IN_FLOAT16
def test_keys_that_vmap_shares(kernels, route):
    query, key, value = floats((2,), 70, 130)
    query[1] *= 1e-3
    attend = functools.partial(dot_product_attention, implementation=kernels, **TF32)

    def shared(query, key, value, **options):
        return jax.vmap(functools.partial(attend, **options), (0, None, 0))(query, key[0], value)

    key[1] = key[0]
    cotangents = cotangents_for(query, key, value)
    (out, _), (dq, dk, dv), _ = both_passes(shared, (query, key, value), cotangents)
    exact, peer = Naive(query, key, value), Naive(query, key, value, recipe=np.float32, **TF32)
    assert_as_accurate("out", out, exact.out, peer.out, np.float32)
    expected = zip(exact.gradients(*cotangents), peer.gradients(*cotangents), strict=True)
    for name, actual, pair in zip(("dQ", "dK", "dV"), (dq, dk[0], dv), expected, strict=False):
        pair = [each.sum(0) for each in pair] if name == "dK" else pair
        assert_as_accurate(name, actual, *pair, np.float32)


@pytest.mark.parametrize(
    ("setting", "precision", "is_exact"),
    [
        (None, None, False),
        ("bfloat16", None, False),
        ("tensorfloat32", None, False),
        ("TF32_TF32_F32", None, False),
        ("highest", "default", False),
        (None, jax.lax.Precision.HIGH, False),
        ("highest", None, True),
        ("float32", None, True),
        ("BF16_BF16_F32_X6", None, True),
        ("default", "highest", True),
        (None, ("default", "highest"), True),
        (None, jax.lax.DotAlgorithmPreset.F32_F32_F32, True),
    ],
    ids=str,
)
def test_precision_means_what_it_does_in_einsum(kernels, setting, precision, is_exact):
    ones = jnp.ones((1, 1, 1, 8))
    attend = functools.partial(
        dot_product_attention, ones, ones, ones + 2**-12, precision=precision
    )
    with jax.default_matmul_precision(setting):
        if not is_exact:
            np.testing.assert_allclose(attend(implementation=kernels), ones, rtol=2**-22)
            return
        np.testing.assert_array_equal(attend(), ones + 2**-12)
        with pytest.raises(ValueError, match="precision"):
            attend(implementation=kernels)
