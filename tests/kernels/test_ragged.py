"""`ragged_attention` (varlen) and its gradients against each sequence alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from jax_fmha import ragged_attention
from tests import _on_cpu
from tests.support import strategies
from tests.support.batches import MASKS, MIXED, Batch, offsets_of
from tests.support.inputs import cotangents_for, normal
from tests.support.memory import remembered
from tests.support.programs import assert_same


@remembered
def step(implementation, **options):
    """Gives the results and the gradients."""
    attend = functools.partial(
        ragged_attention, return_lse=True, implementation=implementation, **options
    )

    def both(query, key, value, *offsets, cotangents):
        results, pull_back = jax.vjp(lambda *inputs: attend(*inputs, *offsets), query, key, value)
        return results, pull_back(cotangents)

    return jax.jit(both)


def check(implementation, batch, reproducible=False, **options):
    cotangents = cotangents_for(*batch.ragged()[:3])
    for cotangent in cotangents:
        cotangent[batch.query_offsets[-1] :] = np.nan
    results, gradients = step(implementation, reproducible=reproducible, **options)(
        *batch.ragged(), cotangents=cotangents
    )
    batch.assert_attention(results, **options)
    batch.assert_gradients(gradients, cotangents, **options)


@pytest.mark.parametrize("options", MASKS, ids=str)
def test_each_mask(implementation, options):
    check(implementation, Batch(MIXED, spare=150), **options)


@pytest.mark.parametrize("variant", _on_cpu.backward_variants())
def test_every_variant(kernels, variant):
    sizes = _on_cpu.backward_variants()[variant][:2]
    check(kernels, Batch(MIXED, (2, 1), sizes, jnp.float16, spare=7, spread=3), is_causal=True)


@pytest.mark.parametrize(
    "lengths",
    [
        [(100, 100), (60, 60)],
        [(0, 0), (1, 3), (0, 0), (1, 5)],
        [(0, 0), (0, 1), (1023, 2045)],
        [(5, 2)],
        [(30, 30), (0, 600), (30, 30), (300, 0), (1, 1)],
        [(0, 0)],
        [],
    ],
    ids=str,
)
@pytest.mark.parametrize("reproducible", [False, True])
def test_empty_sequences_and_rows(implementation, lengths, reproducible):
    check(implementation, Batch(lengths, (9, 3), (20, 12), spare=96), reproducible, is_causal=True)


@settings(max_examples=15)
@given(strategies.sequence_batches())
def test_random_batches(implementation, problem):
    batch, options = problem
    check(implementation, batch, **options)


def test_the_keys_take_the_offsets_of_the_queries_by_default(implementation):
    batch = Batch([(5, 5), (70, 70)], spare=3)
    batch.assert_attention(
        ragged_attention(
            *batch.ragged()[:3], [0, 5, 75], return_lse=True, implementation=implementation
        )
    )


@pytest.mark.parametrize("spoilt", ["query", "key", "value"])
@pytest.mark.parametrize("sequence", [0, 1])
def test_nan_stays_in_its_sequence(implementation, spoilt, sequence):
    batch = Batch([(5, 5), (7, 7)])
    attend = functools.partial(ragged_attention, implementation=implementation)
    clean = np.asarray(attend(*batch.ragged()), np.float32)
    inside = (np.arange(12) >= 5) == sequence
    getattr(batch, spoilt)[inside] = np.nan
    out = np.asarray(attend(*batch.ragged()), np.float32)
    assert np.isnan(out[inside]).all()
    np.testing.assert_array_equal(out[~inside], clean[~inside])


@pytest.mark.parametrize("reproducible", [False, True])
def test_bad_offsets(implementation, reproducible):
    batch = Batch([(100, 100), (200, 200), (100, 100)])
    inputs = batch.ragged()[:3]
    run = functools.partial(
        step(implementation, reproducible=reproducible), *inputs, cotangents=cotangents_for(*inputs)
    )
    good = batch.query_offsets
    assert_same(run(np.array([-7, 100, 300, 2**31 - 1], np.int32), good), run(good, good))
    assert_same(run(good, good[[0, 2, 1, 3]]), run(good, good[[0, 2, 2, 3]]))
    assert_same(run(good[[0, 3, 0, 3]], good), run(good[[0, 3, 3, 3]], good))


def test_a_traced_scale_has_a_gradient(implementation):
    batch = Batch([(20, 30), (70, 70)], dtype=jnp.float16, spare=5)

    def loss(scale, implementation):
        return ragged_attention(
            *batch.ragged(), scale=scale, out_dtype=jnp.float32, implementation=implementation
        ).sum()

    np.testing.assert_allclose(
        jax.grad(loss)(0.2, implementation), jax.grad(loss)(0.2, "xla"), 5e-3
    )


@pytest.mark.gpu
def test_reproducible_results_repeat_and_ignore_the_other_sequences():
    batch = Batch([(333, 2000), (1, 5000), (1500, 1500), (77, 77)], (8, 2), (128, 128))
    inputs, run = jax.device_put(batch.ragged()), step("cuda", is_causal=True, reproducible=True)
    cotangents = jax.device_put(cotangents_for(*inputs[:3]))
    first = run(*inputs, cotangents=cotangents)
    same = jax.jit(
        lambda *pair: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, *pair))).all()
    )
    assert all(same(first, run(*inputs, cotangents=cotangents)) for _ in range(50))
    for rows, keys in batch.sequences():
        alone = (batch.query[rows], batch.key[keys], batch.value[keys])
        out = ragged_attention(
            *alone,
            [0, len(alone[0])],
            [0, len(alone[1])],
            is_causal=True,
            reproducible=True,
            implementation="cuda",
        )
        np.testing.assert_array_equal(np.float32(out), np.float32(first[0][0])[rows])


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "tokens", "heads"), [(80_000, 16, 2), (8208, 64, 32)])
def test_many_sequences_equal_the_last_alone(count, tokens, heads):
    """The second has arrays of over 2^31 elements."""
    one, run = normal((tokens, heads, 128)), step("cuda", is_causal=True)

    def last_rows(count, one):
        array = jnp.tile(one, (count, 1, 1))
        cotangents = (array, jnp.zeros(array.shape[:2]))
        results = run(array, array, array, offsets_of([tokens] * count), cotangents=cotangents)
        return jax.tree.map(lambda result: result[-tokens:], results)

    last_rows = jax.jit(last_rows, static_argnums=0)
    assert_same(last_rows(count, one), last_rows(1, one))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query_offsets": [0, 5, 13]}, "query_offsets must lie from 0 to 12"),
        ({"query_offsets": [[0, 5, 12]]}, "query_offsets must have shape"),
        ({"key_value_offsets": [0, 12]}, "key_value_offsets must have the shape"),
        ({"key_value_offsets": [0.0, 5.0, 12.0]}, "key_value_offsets must hold integers"),
        ({"query": np.ones((1, 12, 4, 64), jnp.bfloat16)}, r"query must have shape \[Tq, N, D\]"),
        ({"value": np.ones((11, 2, 64), jnp.bfloat16)}, "value must match key"),
    ],
)
def test_bad_arguments(changes, message):
    names = ("query", "key", "value", "query_offsets", "key_value_offsets")
    arguments = dict(zip(names, Batch([(5, 5), (7, 7)]).ragged(), strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        ragged_attention(**arguments | changes)
