"""One key needs no kernel, so by default it gets none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha import dot_product_attention
from tests.support.inputs import attention_inputs, cotangents_for
from tests.support.options import both_passes, check
from tests.support.programs import needs_kernels


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.3},
        {"is_causal": True, "first_query_position": -2},
        {"local_window_size": (1, 1)},
        {"key_value_seq_lengths": np.int32([0, 1])},
        {"logits_soft_cap": 0.5},
    ],
    ids=str,
)
def test_results_and_gradients(options, dtype):
    check(None, attention_inputs((2,), 5, 1, (4, 2), (24, 40), dtype), **options)


def test_nan_shows_in_its_row_and_in_the_gradients():
    inputs = attention_inputs((), 3, 1, (1, 1))
    inputs[0][1, 0, 5] = np.nan
    (out, _), (dq, dk, dv), _ = both_passes(dot_product_attention, inputs, cotangents_for(*inputs))
    np.testing.assert_array_equal(np.isnan(out.astype(float)).any((1, 2)), [False, True, False])
    assert all(np.isnan(each.astype(float)).all() for each in (dq[1], dk, dv))
    assert not np.isnan(dq[::2].astype(float)).any()


def test_large_values_leave_the_gradient_of_lse():
    query, key, value = attention_inputs((), 1, 1, (1, 1), dtype=np.float32)
    cotangents = np.ones_like(value), np.float32([[1e-3]])
    _, (dq, _, _), _ = both_passes(
        dot_product_attention, (query, key, 1e6 * value), cotangents, scale=1
    )
    np.testing.assert_allclose(dq, 1e-3 * key, rtol=1e-6)


@needs_kernels
@pytest.mark.parametrize(
    "options", [{}, {"implementation": "cuda"}, {"reproducible": True}], ids=str
)
def test_only_these_ask_for_a_kernel(options):
    attend = jax.jit(functools.partial(dot_product_attention, **options))
    exported = jax.export.export(
        attend, platforms=["cuda"], disabled_checks=jax_fmha.EXPORT_DISABLED_CHECKS
    )(*attention_inputs((2,), 5, 1))
    assert ("jax_fmha_forward_v1" in exported.mlir_module()) == bool(options)
