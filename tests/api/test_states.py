"""Merging and summing states, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_fmha import (
    dot_product_attention,
    merge_state,
    merge_states,
    merge_states_across,
    sum_states,
)
from tests.support.inputs import attention_inputs, normal, states
from tests.support.reference import assert_attention, assert_merged, assert_rounded, distance

DTYPES = [jnp.float16, jnp.bfloat16, jnp.float32]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 5, 3, 64), jnp.bfloat16),
        ((2, 300, 65, 128), jnp.bfloat16),
        ((2, 3, 2, 4, 20), jnp.float32),
        ((3, 7, 1), jnp.float16),
        ((5, 9, 2, 1000), jnp.float16),
        ((40, 2, 2, 1030), jnp.float32),
        ((257, 3, 4, 72), jnp.float16),
        ((2000, 1, 2, 128), jnp.bfloat16),
        ((2000, 2, 3, 33), jnp.float32),
    ],
    ids=str,
)
def test_stacked_parts(implementation, shape, dtype):
    outs, lses = states(shape, dtype)
    results = merge_states(outs, lses, implementation=implementation)
    assert results[0].dtype == dtype
    assert_merged(results, outs, lses)


@pytest.mark.parametrize("count", [1, 2, 32, 33])
def test_a_list_of_parts(implementation, count):
    outs, lses = states((count, 3, 2, 520))
    assert_merged(merge_states(list(outs), tuple(lses), implementation=implementation), outs, lses)
    outs = normal(outs.shape)
    assert_rounded(sum_states(list(outs), implementation=implementation), outs.astype(float).sum(0))


@pytest.mark.parametrize("out_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_result_type(implementation, dtype, out_dtype):
    outs, lses = states((6, 9, 4, 64), dtype)
    results = merge_states(outs, lses, out_dtype=out_dtype, implementation=implementation)
    assert results[0].dtype == out_dtype
    assert_merged(results, outs, lses)


@settings(max_examples=12)
@given(
    st.lists(st.integers(0, 3) | st.integers(0, 150), min_size=1, max_size=12),
    st.integers(0, 3),
    st.sampled_from([8, 35, 128]),
)
def test_offsets(implementation, counts, unused, size):
    offsets = unused + np.cumsum([0, *counts])
    outs, lses = states((offsets[-1] + unused, 3, size))
    for array in (outs, lses):
        array[: offsets[0]] = array[offsets[-1] :] = np.nan
    out, lse = jax.device_get(
        merge_states(outs, lses, offsets=offsets, implementation=implementation)
    )
    for row, part in enumerate(map(slice, offsets, offsets[1:])):
        assert_merged((out[row], lse[row]), outs[part], lses[part])


def test_each_row_of_a_long_sum_starts_from_zero(implementation):
    offsets = np.cumsum([0, *np.arange(70_000) % 3])
    outs = normal((offsets[-1], 2, 8), jnp.float32)
    prefix_sums = np.concatenate([np.zeros((1, 2, 8)), outs.astype(float).cumsum(0)])
    result = sum_states(outs, offsets=offsets, implementation=implementation)
    assert_rounded(result, np.diff(prefix_sums[offsets], axis=0))


def test_bad_offsets_on_the_device_stay_in_bounds(implementation):
    outs, lses = states((10, 2, 64))
    offsets = jnp.array([-5, 4, 2**31 - 1])
    out, lse = merge_states(outs, lses, offsets=offsets, implementation=implementation)
    assert_merged((out[0], lse[0]), outs[:4], lses[:4])
    assert_merged((out[1], lse[1]), outs[4:], lses[4:])
    falling = merge_states(outs, lses, offsets=offsets[::-1], implementation=implementation)
    assert not np.isnan(falling[1]).any()


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (4, 0, 2, 8), (4, 3, 0, 8), (4, 3, 2, 0)])
def test_zero_size_arrays(implementation, shape):
    outs, lses = states(shape)
    assert_merged(merge_states(outs, lses, implementation=implementation), outs, lses)


def test_an_empty_list_is_the_empty_state():
    assert merge_states([], []) == (0, -np.inf)
    assert sum_states([]) == 0


@pytest.mark.parametrize("dtypes", [DTYPES[1:], DTYPES[:0:-1], DTYPES[:1] * 2], ids=str)
@pytest.mark.parametrize("size", [128, 1100])
def test_two_states_with_where(implementation, dtypes, size):
    outs, lses = states((2, 3, 50, 4, size), jnp.bfloat16)
    first, second = outs[0].astype(dtypes[0]), outs[1].astype(dtypes[1])
    where = np.arange(150).reshape(3, 50) % 4 > 0
    merge = functools.partial(
        merge_state, first, lses[0], second, lses[1], implementation=implementation
    )
    out, lse = jax.device_get(merge(where=where))
    assert out.dtype == dtypes[0]
    both = np.stack([first.astype(float), second.astype(float)])
    assert_merged((out[where], lse[where]), both[:, where], lses[:, where])
    np.testing.assert_array_equal(out[~where].astype(float), first[~where].astype(float))
    np.testing.assert_array_equal(lse[~where], lses[0][~where])
    assert_merged(merge(), both, lses)


def test_a_donated_state_is_updated_in_place(kernels):
    outs, lses = states((2, 64, 4, 128))
    first = jnp.array(outs[0]), jnp.array(lses[0])
    addresses = [array.unsafe_buffer_pointer() for array in first]
    merge = functools.partial(merge_state, implementation=kernels)
    kept = merge(*first, outs[1], lses[1])
    np.testing.assert_array_equal(first[1], lses[0])
    results = jax.jit(merge, donate_argnums=(0, 1))(*first, outs[1], lses[1])
    assert [array.unsafe_buffer_pointer() for array in results] == addresses
    assert_merged(results, outs, lses)
    assert_merged(kept, outs, lses)


def test_huge_and_nan_lse(implementation):
    outs = normal((2, 3, 8), jnp.float32)
    lses = np.array([[3e38, -245_000, np.nan], [-3e38, -245_001, 0]], np.float32)
    out, lse = jax.device_get(merge_states(outs, lses, implementation=implementation))
    assert_merged((out[:2], lse[:2]), outs[:, :2], lses[:, :2])
    assert np.isnan(out[2]).all()
    assert np.isnan(lse[2])


def test_a_long_and_a_short_state_equal_one_pass(implementation):
    query, key, value = attention_inputs((1,), 20, 4112)
    parts = [
        dot_product_attention(
            query,
            key[:, keys],
            value[:, keys],
            return_lse=True,
            out_dtype=jnp.float32,
            implementation=implementation,
        )
        for keys in (slice(4096), slice(4096, None))
    ]
    results = merge_states(
        *zip(*parts, strict=True), out_dtype=query.dtype, implementation=implementation
    )
    assert_attention(results, query, key, value)


@pytest.mark.parametrize("form", ["stacked", "offsets", "where"])
def test_gradients(implementation, form):
    outs, lses = states((2, 6, 3, 16), jnp.float32)
    lses[:, 0], outs[:, 0] = -np.inf, np.nan
    cotangents = (
        normal(outs.shape[1:], jnp.float32, seed=7),
        normal(lses.shape[1:], jnp.float32, seed=8),
    )
    options = {"implementation": implementation}
    forms = {
        "stacked": lambda o, s: merge_states(o, s, **options),
        "offsets": lambda o, s: tuple(
            x[1] for x in merge_states(o, s, offsets=[0, 0, 2], **options)
        ),
        "where": lambda o, s: merge_state(o[0], s[0], o[1], s[1], where=True, **options),
    }
    dout, dlse = jax.vjp(forms[form], outs, lses)[1](cotangents)

    with np.errstate(invalid="ignore"):
        weights = np.nan_to_num(np.exp(lses - np.logaddexp(*lses.astype(float))))
    clean = np.nan_to_num(outs)
    moved = ((clean - (weights[..., None] * clean).sum(0)) * cotangents[0]).sum(-1)
    np.testing.assert_allclose(dout, weights[..., None] * cotangents[0], atol=1e-5)
    np.testing.assert_allclose(dlse, weights * (moved + cotangents[1]), atol=1e-5)


@pytest.mark.parametrize("form", ["stacked", "offsets", "across"])
def test_gradients_beside_an_attention_sink(implementation, form):
    """The heaviest part's output is the result but for 1e-6, and so its gradient that small."""
    outs, lses = normal((3, 20, 2, 64)), np.zeros((3, 20, 2), np.float32)
    lses[1] = 14
    cotangent = normal(outs.shape[1:], seed=7)
    merge = functools.partial(merge_states, implementation=implementation)
    across = functools.partial(merge_states_across, axis_name="parts")
    forms = {
        "stacked": merge,
        "offsets": functools.partial(merge, offsets=[0, 3]),
        "across": jax.vmap(jax.jit(across), axis_name="parts", out_axes=None),
    }

    def loss(lses):
        return (forms[form](outs, lses)[0] * cotangent).astype(jnp.float32).sum()

    weights = np.exp(lses - np.logaddexp.reduce(lses.astype(float)))
    products = (outs.astype(float) * cotangent.astype(float)).sum(-1)
    exact = weights * (products - (weights * products).sum(0))
    assert distance(jax.jit(jax.grad(loss))(lses), exact) < 1e-5 * distance(exact)


def test_higher_derivatives_and_sums(implementation):
    def merged_lse(lses):
        return merge_states(jnp.ones((2, 1, 8)), lses[:, None], implementation=implementation)[1][0]

    np.testing.assert_allclose(
        jax.hessian(merged_lse)(jnp.zeros(2)), [[0.25, -0.25], [-0.25, 0.25]]
    )
    total = functools.partial(sum_states, offsets=[1, 3], implementation=implementation)
    gradient = jax.grad(lambda outs: total(outs).sum())(jnp.ones((4, 1, 8)))
    np.testing.assert_array_equal(gradient[:, 0, 0], [0, 1, 1, 0])


OUTS, LSES = states((2, 5, 3, 8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: merge_states(OUTS, LSES[:1]), ValueError, r"lses.*\(2, 5, 3\).*\(1, 5, 3\)"),
        (lambda: merge_states(OUTS[0, 0], LSES[0, 0]), ValueError, "outs.*parts, N, Dv"),
        (lambda: merge_states([OUTS[0], OUTS[1, :4]], LSES), ValueError, r"outs\[1\]"),
        (lambda: merge_states([], LSES), ValueError, "lses"),
        (lambda: merge_states(OUTS, LSES, offsets=[0, 3]), ValueError, "offsets.*0 to 2"),
        (lambda: merge_states(OUTS, LSES, offsets=[]), ValueError, "offsets.*shape"),
        (lambda: sum_states(OUTS, offsets=[0.0, 1.0]), TypeError, "offsets.*integers"),
        (lambda: sum_states(np.ones((2, 3, 4), int)), TypeError, "outs.*int32"),
        (lambda: sum_states(OUTS, out_dtype=int), TypeError, "out_dtype"),
        (lambda: sum_states(OUTS, implementation="gpu"), ValueError, "implementation"),
        (lambda: merge_state(OUTS[0], LSES[0], OUTS, LSES), ValueError, "other_out"),
        (lambda: merge_state(OUTS, LSES, OUTS, LSES[0]), ValueError, "other_lse"),
        (lambda: merge_state(OUTS, LSES, OUTS, LSES, where=1), TypeError, "where.*boolean"),
        (
            lambda: merge_state(OUTS, LSES, OUTS, LSES, where=LSES > 0),
            ValueError,
            r"where.*\(2, 5\)",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
