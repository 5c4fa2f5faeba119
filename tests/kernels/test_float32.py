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
    with_nan_where_hidden,
    with_offsets,
)
from tests.support.option_cases import OPTION_NAMES, option_cases, score_function
from tests.support.options import both_passes, check, random_mask, runs
from tests.support.reference import Naive, assert_as_accurate, assert_attention

TF32 = {"precision": "default"}
SEQUENCES = [(70, 70), (1, 200), (0, 0), (65, 100), (3, 0), (20, 9)]
floats = functools.partial(attention_inputs, dtype=jnp.float32)


@pytest.fixture(params=["in_float16", "in_tf32", "short"])
def route(request, monkeypatch):
    """Only large calls would run the first two."""
    if request.param != "short":
        request.getfixturevalue("never_short")
    if request.param == "in_float16":
        monkeypatch.setattr(routes, "_MIN_COPIED_ROWS", 1)
        monkeypatch.setattr(routes, "_MIN_COPIED_PRODUCTS", 0)
    return request.param


IN_FAMILIES = pytest.mark.parametrize("route", ["in_float16", "in_tf32"], indirect=True)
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


@IN_FAMILIES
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


@pytest.mark.parametrize("route", ["in_float16", "short"], indirect=True)
@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize("large", [np.s_[0], np.s_[::2]], ids=["one", "half"])
def test_tokens_whose_sizes_differ(kernels, route, operand, large):
    inputs = floats((1,), 150, 150)
    dout, dlse = cotangents_for(*inputs)
    arrays = [*inputs, dout]
    arrays[operand][0, large] *= 1e5
    assert_parts_as_accurate(kernels, route, arrays[:3], (arrays[3], dlse), is_causal=True)


@IN_FLOAT16
@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize("ratio", [1e-2, 1e-6, 1e-12])
def test_a_channel_that_is_far_smaller_than_the_others(kernels, route, operand, ratio):
    inputs = floats((1,), 100, 130, (2, 1), (72, 72))
    dout, dlse = cotangents_for(*inputs)
    arrays = [*inputs, dout]
    arrays[operand][..., 69] *= ratio
    assert_parts_as_accurate(kernels, route, arrays[:3], (arrays[3], dlse), [np.s_[..., 69]])


@IN_FLOAT16
@pytest.mark.parametrize("operand", range(4))
def test_a_channel_that_is_small_in_one_document(kernels, route, operand):
    inputs = floats((1,), 130, 130, (1, 1), (16, 16))
    dout, dlse = cotangents_for(*inputs)
    arrays = [*inputs, dout]
    arrays[operand][:, :60, :, 3] *= 1e-10
    parts, ids = [np.s_[:, :60, :, 3]], runs([60, 70])
    assert_parts_as_accurate(kernels, route, arrays[:3], (arrays[3], dlse), parts, segment_ids=ids)


def test_widened_activations_whose_values_have_an_offset(kernels, route):
    """They are exact in TF32, and so is the baseline's dP."""
    query, key, value = floats((1,), 40, 150, (1, 1))
    dout, dlse = cotangents_for(query, key, value)
    *inputs, dout = (np.float32(x.astype(jnp.bfloat16)) for x in (query, key, value + 100, dout))
    assert_parts_as_accurate(kernels, route, inputs, (dout, 0 * dlse))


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


def is_even_and_near(b, h, q, k):
    return (k % 2 == 0) & (abs(q - k) < 40) & (q % 7 > 0)


PADDED = random_mask((2, 1, 1, 300)) & random_mask((2, 1, 150, 1), seed=1)
HIDERS = {
    "causality": {"is_causal": True, "first_query_position": -20},
    "lengths and a window": {
        "query_seq_lengths": np.int32([150, 70]),
        "key_value_seq_lengths": np.int32([210, 300]),
        "first_query_position": np.int32([100, 60]),
        "local_window_size": (30, 0),
    },
    "a mask with causality": {"mask": PADDED & random_mask((4, 150, 300), 50), "is_causal": True},
    "a bias": {"bias": np.where(PADDED, 0, -np.inf).astype(np.float32)},
    "a bias of keys": {"bias": np.where(PADDED.any(-2, keepdims=True), 0, np.float32(-np.inf))},
    "segments": {"segment_ids": (runs([70, 30, 50])[None], np.int32([0, 2, 5] * 100)[None])},
    "ranges": {"key_ranges": (np.arange(150) // 50 * 90, np.arange(150) // 50 * 110)},
    "mask_mod": {"mask_mod": jax.tree_util.Partial(is_even_and_near)},
    "global keys": {"local_window_size": (9, 0), "first_query_position": 140, "global_keys": 5},
}


def assert_hidden_data_changes_no_bit(attend, inputs, is_hidden):
    """`is_hidden` is NaN there."""
    cotangents = cotangents_for(*inputs)
    clean = attend(inputs, cotangents)
    for size in (1e-20, 1e3, 1e30):
        spoilt = [
            np.where(np.isnan(x), size * each, each)
            for each, x in zip(inputs, is_hidden, strict=True)
        ]
        dout = np.where(np.isnan(is_hidden[0][..., :1]), size, cotangents[0]).astype(np.float32)
        jax.tree.map(
            np.testing.assert_array_equal, attend(tuple(spoilt), (dout, cotangents[1])), clean
        )


@IN_FLOAT16
@pytest.mark.parametrize("name", HIDERS)
def test_the_size_of_hidden_data_changes_no_bit(kernels, route, name):
    inputs, options = floats((2,), 150, 300, sizes=(32, 32)), HIDERS[name] | TF32
    function = attend_by(route)
    check(kernels, inputs, True, function, **options)
    attend = functools.partial(
        both_passes, function, implementation=kernels, reproducible=True, **options
    )
    assert_hidden_data_changes_no_bit(attend, inputs, with_nan_where_hidden(inputs, **options))


@IN_FLOAT16
def test_nor_does_that_of_rows_outside_all_sequences(kernels, route):
    inputs = floats((), 150, 150, sizes=(32, 32))
    is_hidden = [each.copy() for each in inputs]
    for array in is_hidden:
        array[:9] = array[120:] = np.nan
    attend = functools.partial(
        both_passes,
        functools.partial(ragged_attention),
        query_offsets=np.int32([9, 60, 60, 120]),
        implementation=kernels,
        **TF32,
    )
    assert_hidden_data_changes_no_bit(attend, inputs, is_hidden)


@IN_FLOAT16
def test_shared_keys_are_live_if_any_element_sees_them(kernels, route):
    query, key, value = floats((2,), 70, 130)
    lengths = np.int32([40, 100])
    key[:], value[:] = key[0], value[0]

    def attend(query, length):
        options = {"key_value_seq_lengths": length, "implementation": kernels, **TF32}
        return dot_product_attention(query, key[0], value[0], return_lse=True, **options)

    results = jax.jit(jax.vmap(attend))(query, lengths)
    assert_attention(results, query, key, value, key_value_seq_lengths=lengths, **TF32)


@pytest.mark.usefixtures("emulated")
def test_queries_that_share_many_keys_get_no_partials_for_each_block():
    attend = functools.partial(dot_product_attention, implementation="cuda")
    query, key = (
        jax.ShapeDtypeStruct(each, jnp.float32) for each in ((1024, 32, 8, 128), (16384, 8, 128))
    )
    program = jax.jit(jax.vmap(attend, (0, None, None))).lower(query, key, key).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 4 * (query.size + 2 * key.size)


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
