"""The kernels for short sequences and small calls. They are the same in both families."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention
from jax_fmha._ffi import routes
from tests.support import programmable_checks
from tests.support.forms import attend_packed
from tests.support.inputs import (
    attention_inputs,
    cotangents_for,
    normal,
    with_a_sink,
    with_dead_data,
    with_offsets,
)
from tests.support.option_cases import OPTION_NAMES, option_cases
from tests.support.options import both_passes, check, random_mask, runs
from tests.support.reference import assert_attention, assert_gradients

DTYPES = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])


@pytest.fixture(autouse=True)
def only_short_calls(monkeypatch, emulator):
    emulator(num_sms=1)  # So that each CTA takes several tiles.
    is_short = routes.is_short
    monkeypatch.setattr(routes, "is_short", lambda *call: is_short(*call) or pytest.fail("long"))


def tf32(dtype):
    return {"precision": "default"} if dtype == jnp.float32 else {}


@DTYPES
def test_every_variant_on_swins_windows(kernels, dtype):
    inputs = attention_inputs((9,), 49, 49, (2, 2), (32, 32), dtype, 1.5)
    check(kernels, inputs, bias=normal((1, 2, 49, 49), dtype), **tf32(dtype))


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "sizes"),
    [
        (1, 2, (2, 2), (8, 8)),
        (16, 16, (3, 3), (64, 64)),
        (17, 15, (2, 2), (40, 72)),
        (3, 64, (10, 2), (128, 20)),
        (32, 33, (4, 2), (24, 136)),
        (64, 64, (1, 1), (128, 128)),
        (9, 12, (1, 1), (512, 512)),
        (33, 7, (6, 2), (16, 48)),
        (130, 30, (1, 1), (72, 8)),
    ],
    ids=str,
)
def test_shapes(kernels, queries, keys, heads, sizes):
    check(kernels, attention_inputs((11,), queries, keys, heads, sizes, spread=1.5))
    if max(sizes) < 128:
        inputs = attention_inputs((3,), queries, keys, heads, sizes, jnp.float32, 1.5)
        check(kernels, inputs, precision="default")


@DTYPES
@pytest.mark.parametrize("sizes", [(512, 512), (328, 72), (24, 496)], ids=str)
def test_every_variant_for_rows_that_come_in_chunks(kernels, emulator, sizes, dtype):
    emulator(num_sms=1, capability=86)  # It has the least shared memory.
    inputs = attention_inputs((3,), 30, 55, (2, 1), sizes, dtype, 1.5)
    mask = random_mask((3, 1, 1, 55)) & random_mask((3, 1, 30, 1), seed=1)
    programmable_checks.check(kernels, inputs, with_nan=True, mask=mask, **tf32(dtype))


@pytest.mark.parametrize("num_sms", [1, 132])
@pytest.mark.parametrize("name", [name for name in OPTION_NAMES[1:] if name != "scores"])
def test_options_on_blocks_of_rows(kernels, emulator, name, num_sms):
    emulator(num_sms=num_sms)
    check(kernels, attention_inputs((2,), 75, 40, (4, 2)), **option_cases(75, 40)[name])


@pytest.mark.parametrize("shape", [(3, 2, 70, 130), (70, 130), (2, 1, 130), (70, 1)], ids=str)
def test_every_variant_with_a_bias_on_blocks_of_keys(kernels, shape):
    inputs = attention_inputs((3,), 70, 130, (2, 1), (16, 24), np.float32)
    check(kernels, inputs, bias=normal(shape, np.float32), precision="default")


@pytest.mark.parametrize("padding", [-1e9, np.finfo(np.float32).min])
def test_padded_rows_weigh_their_blocks_of_keys_by_size(kernels, padding):
    bias = np.where(np.arange(100) < 80, padding, 0).astype(np.float32)[None]
    inputs = attention_inputs((1,), 100, 100, (1, 1), (16, 16), np.float32)
    check(kernels, inputs, bias=bias, is_causal=True, precision="default")


def test_several_cotangents_of_shared_blocks(kernels):
    inputs = attention_inputs((), 70, 130, (2, 1), (16, 16), np.float32)
    douts, dlse = normal((3, 70, 2, 16), np.float32, seed=7), cotangents_for(*inputs)[1]

    def pulled(dout):
        return both_passes(dot_product_attention, inputs, (dout, dlse), implementation=kernels)[1]

    for *gradients, dout in zip(*jax.vmap(pulled)(douts), douts, strict=True):
        assert_gradients(gradients, inputs, (dout, dlse), precision="default")


def test_a_row_that_sees_one_key_has_no_gradient_whatever_its_cotangent(kernels):
    inputs = attention_inputs((40,), 9, 9, (2, 2), (16, 16), np.float32)
    dout, dlse = cotangents_for(*inputs)
    _, (dq, _, _), _ = both_passes(
        dot_product_attention,
        inputs,
        (1e6 * dout, 0 * dlse),
        implementation=kernels,
        is_causal=True,
    )
    np.testing.assert_array_equal(dq[:, 0], 0)


@pytest.mark.parametrize("name", [name for name in OPTION_NAMES[1:] if name != "scores"])
def test_options(kernels, name):
    check(kernels, attention_inputs((2,), 27, 50, (6, 3)), **option_cases(27, 50, 6)[name])


@pytest.mark.parametrize("shape", [(7, 4, 20, 20), (7, 1, 1, 20), (20, 20), (4, 20, 1)], ids=str)
def test_a_bias_of_any_shape(kernels, shape):
    check(kernels, attention_inputs((7,), 20, 20, (4, 2)), bias=normal(shape, np.float32))


def test_padding_given_as_a_bias(kernels):
    bias = np.where(np.arange(40) < 8, np.finfo(np.float32).min, 0).astype(np.float32)[None]
    check(kernels, attention_inputs((2,), 40, 40, (2, 2)), bias=bias, is_causal=True)


@DTYPES
def test_dead_and_hidden_data_may_be_nan(kernels, dtype):
    inputs = attention_inputs((2,), 30, 45, (4, 2), (40, 40), dtype)
    lengths = option_cases(30, 45)["lengths"]
    check(kernels, with_dead_data(inputs, np.nan, **lengths), **lengths, **tf32(dtype))
    mask = random_mask((2, 1, 1, 45), seed=2) & random_mask((2, 1, 30, 1), seed=1)
    bias = np.where(mask, 0, -np.inf).astype(np.float32)
    for options in ({"mask": mask}, {"bias": bias}):
        programmable_checks.check(kernels, inputs, with_nan=True, **options, **tf32(dtype))


@DTYPES
@pytest.mark.parametrize(
    ("tokens", "heads", "options"),
    [
        ((1, 1), (2, 2), {}),
        ((5, 5), (2, 2), {"is_causal": True}),
        ((2, 7), (3, 1), {"local_window_size": (1, 1)}),
        ((3, 2), (2, 2), {"is_causal": True, "first_query_position": -1}),
    ],
    ids=str,
)
def test_several_sequences_in_a_tile(kernels, tokens, heads, options, dtype):
    """The batch is a prime, and has enough tiles for any GPU."""
    inputs = attention_inputs((1103,), *tokens, heads, (16, 8), dtype)
    check(kernels, with_dead_data(inputs, np.nan, **options), **options, **tf32(dtype))


@pytest.mark.parametrize("spoilt", range(4))
def test_nan_stays_in_its_sequence_of_a_tile(kernels, spoilt):
    inputs = attention_inputs((601,), 3, 3, (1, 1), (8, 8))
    arrays = [each.copy() for each in (*inputs, *cotangents_for(*inputs))]
    step = functools.partial(both_passes, dot_product_attention, implementation=kernels)
    clean = step(arrays[:3], tuple(arrays[3:]))
    arrays[spoilt][1] = np.nan
    results = step(arrays[:3], tuple(arrays[3:]))
    for actual, expected in zip(*map(jax.tree.leaves, (results, clean)), strict=True):
        np.testing.assert_array_equal(np.delete(actual, 1, 0), np.delete(expected, 1, 0))
    assert np.isnan(results[1][0][1].astype(float)).all()


def test_hidden_data_may_round_to_infinity(kernels):
    inputs, mask = (
        attention_inputs((2,), 30, 45, (2, 2), (32, 32), np.float32),
        random_mask((2, 1, 1, 45)),
    )
    for array in inputs[1:]:
        array[~mask[:, 0, 0]] = np.finfo(np.float32).max
    check(kernels, inputs, mask=mask, precision="default")


@DTYPES
@pytest.mark.parametrize("spoilt", range(4))
def test_nan_stays_in_its_document(kernels, spoilt, dtype):
    inputs, ids = attention_inputs((), 40, 40, (2, 2), (32, 32), dtype), runs([10, 13, 17])
    arrays = [each.copy() for each in (*inputs, *cotangents_for(*inputs))]
    step = functools.partial(both_passes, dot_product_attention, implementation=kernels)
    clean = step(arrays[:3], tuple(arrays[3:]), segment_ids=ids)
    arrays[spoilt][15, :, 3] = np.nan
    results = step(arrays[:3], tuple(arrays[3:]), segment_ids=ids)
    for actual, expected in zip(*map(jax.tree.leaves, (results, clean)), strict=True):
        np.testing.assert_array_equal(actual[ids != 1], expected[ids != 1])
    assert all(np.isnan(gradient[ids == 1].astype(float)).any() for gradient in results[1])
    assert np.isnan(results[0][0].astype(float)).any() == (spoilt < 3)


@pytest.mark.parametrize("change", [with_offsets, with_a_sink])
def test_what_trained_models_have(kernels, change):
    check(kernels, change(attention_inputs((4,), 60, 60, (2, 2))), is_causal=True)


@pytest.mark.parametrize(("layout", "heads"), [("stacked", (3, 3)), ("grouped", (6, 2))])
def test_packed_inputs(kernels, layout, heads):
    inputs = attention_inputs((5,), 18, heads=heads)
    cotangents, attend = cotangents_for(*inputs), functools.partial(attend_packed, layout)
    results, gradients, _ = both_passes(attend, inputs, cotangents, implementation=kernels)
    assert_attention(results, *inputs)
    assert_gradients(gradients, inputs, cotangents)
