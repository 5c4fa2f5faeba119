"""The indexer's results, in every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_fmha
from jax_fmha import Quantized, top_k_keys
from jax_fmha._ffi import top_k_call
from jax_fmha._xla import top_k as plain
from tests.support.inputs import normal
from tests.support.top_k import (
    E4M3,
    E5M2,
    assert_only_near_ties_differ,
    page_table,
    paged_reference,
    powers,
    reference,
    scores_of,
    visible_counts,
    whole_inputs,
)

F16, BF16, INT8 = jnp.float16, jnp.bfloat16, jnp.int8


@pytest.fixture(autouse=True)
def few_sms(emulator):
    """So that CTAs have several steps."""
    emulator(num_sms=3)


def check(implementation, query, key, weights, k, **options):
    out = top_k_keys(query, key, weights, k, implementation=implementation, **options)
    assert out.dtype == np.int32
    assert_array_equal(out, reference(query, key, weights, k, **options))


def check_paged(implementation, query, pool, weights, k, table, lengths, offsets=None, **options):
    out = top_k_keys(
        *(query, pool, weights, k),
        page_table=jnp.asarray(table),
        key_value_seq_lengths=lengths,
        query_offsets=offsets,
        implementation=implementation,
        **options,
    )
    expected = paged_reference(query, pool, weights, k, table, lengths, offsets, **options)
    assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("heads", "size", "dtype"),
    [
        (1, 20, BF16),
        (32, 128, F16),
        (33, 64, E4M3),
        (64, 128, E4M3),
        (100, 72, BF16),
        (130, 8, F16),
    ],
)
def test_heads_and_sizes(implementation, heads, size, dtype):
    inputs = whole_inputs((2, 7), (2, 150), heads, size, (dtype, dtype))
    check(implementation, *inputs, 20, first_query_position=[140, 15])


@pytest.mark.parametrize(
    "types",
    [
        (E4M3, E4M3),
        (INT8, INT8),
        (E4M3, INT8),
        (BF16, E4M3),
        (F16, INT8),
        (INT8, BF16),
        (E4M3, F16),
    ],
    ids=lambda types: "-".join(np.dtype(each).name for each in types),
)
def test_mixed_types_with_scales_of_any_sign(implementation, types):
    query, key, weights = whole_inputs((2, 5), (2, 130), 9, 48, types)
    if query.itemsize == 1:
        query = Quantized(query, powers((2, 5, 9), 4), 1)
    if key.itemsize == 1:
        key = Quantized(key, powers((2, 130), 5), 1)
    check(implementation, query, key, weights.astype(BF16), 30, is_causal=False)


@pytest.mark.parametrize(
    ("query_scale", "block_size", "key_scale"),
    [(-2.0, None, 0.5), (powers(3, 1), None, -1.0), (powers((2, 3, 3), 2), 2, powers(70, 3))],
    ids=["scalars", "heads", "blocks"],
)
def test_forms_of_scales(implementation, query_scale, block_size, key_scale):
    query, key, weights = whole_inputs((2, 5), (2, 70), types=(E4M3, E4M3))
    query, key = Quantized(query, query_scale, block_size), Quantized(key, key_scale)
    check(implementation, query, key, weights, 9, is_causal=False)


def test_lengths_around_steps_with_nan_in_dead_keys(implementation):
    lengths = np.array([0, 1, 8, 9, 63, 64, 65, 127, 128, 129, 200], np.uint8)
    query, key, weights = whole_inputs((lengths.size, 2), (lengths.size, 200), types=(E4M3, E4M3))
    scales = powers(key.shape[:-1], 4)
    is_dead = np.arange(200) >= lengths[:, None]
    key[is_dead] = scales[is_dead] = np.nan
    options = {"is_causal": False, "key_value_seq_lengths": lengths}
    check(implementation, query, Quantized(key, scales, 1), weights, 8, **options)


def test_positions_and_lengths_of_any_size_on_the_device(implementation):
    inputs = whole_inputs((5, 6), (5, 70))
    positions, lengths = jnp.array([-(2**31), -3, 62, 2**31 - 1, 9]), jnp.array([9, 9, 66, 99, -4])
    check(implementation, *inputs, 2, first_query_position=positions, key_value_seq_lengths=lengths)


@pytest.mark.parametrize("k", [1, 69, 70, 300])
def test_any_k(implementation, k):
    check(implementation, *whole_inputs((14,), (70,)), k, first_query_position=60)


@pytest.mark.parametrize("score", [0, np.nan])
def test_many_keys_with_one_score_give_the_first(implementation, score):
    query, key = np.ones((1, 1, 16), jnp.bfloat16), np.ones((50_000, 16), jnp.bfloat16)
    weights = np.full((1, 1), score, np.float32)
    chosen = top_k_keys(query, key, weights, 2048, is_causal=False, implementation=implementation)
    assert_array_equal(chosen[0], np.arange(2048))


def test_ties_go_to_the_earlier_key_and_nan_comes_first(implementation):
    query, key, weights = whole_inputs((4,), (2200,), types=(E4M3, E4M3))
    weights[0], weights[1], query[2] = 0, -np.abs(weights[1]), np.nan
    scales = powers(2200, 4)  # Zeros among them make scores of both signs.
    key[2100, 3] = scales[2150] = np.nan
    check(implementation, query, Quantized(key, scales, 1), weights, 1100, is_causal=False)


@pytest.mark.parametrize("heads", [3, 32])
def test_relu_makes_zero_of_an_infinite_negative_product(implementation, heads):
    query, key, weights = whole_inputs((2,), (70,), heads, types=(F16, F16))
    query[..., 0], weights = 1, np.abs(weights) + 1
    key[5, 0], key[66, 0] = -np.inf, np.inf
    check(implementation, query, key, weights, 3, is_causal=False)


def test_scores_that_differ_in_their_last_bits(implementation):
    """Every digit of the radix select decides for some row."""
    steps = np.random.default_rng(0).permutation(3000) // 2
    key = Quantized(np.ones((3000, 16), E4M3), (1 + steps * 2.0**-23).astype(np.float32), 1)
    query, weights = np.ones((2, 1, 16), E4M3), np.float32([[1], [-1]])
    check(implementation, query, key, weights, 701, is_causal=False)


@pytest.mark.parametrize("dtype", [BF16, E4M3, INT8])
def test_random_inputs(implementation, dtype):
    query, key = normal((7, 64, 128), seed=1), normal((4500, 128), seed=2)
    if dtype != BF16:
        query, key = (jax_fmha.quantize(each, dtype, block_size=1) for each in (query, key))
    weights, options = normal((7, 64), np.float32, seed=3), {"first_query_position": 4490}
    out = top_k_keys(query, key, weights, 256, implementation=implementation, **options)
    scores = scores_of(query, key, weights)
    tolerance = 2e-3 if dtype == E4M3 else 1e-5  # Hopper's FP8 sums keep about 13 bits.
    counts = visible_counts(scores.shape, **options)
    assert_only_near_ties_differ(np.asarray(out), scores, counts, tolerance)


def test_a_ring_of_stages_goes_round_over_several_sequences(kernels, emulator):
    emulator(num_sms=1)
    lengths = [1100, 70, 700, 1300]
    table, pages = page_table(lengths, 64)
    check_paged(kernels, *whole_inputs((4, 2), (pages, 64), 33), 40, table, lengths)


@pytest.mark.parametrize(
    ("rows", "page_size", "types", "is_causal"),
    [
        ((4,), 1, (E4M3, E4M3), True),
        ((4, 5), 16, (BF16, BF16), True),
        ((4, 2), 7, (BF16, E5M2), False),
        ((4,), 100, (F16, INT8), True),
    ],
)
def test_pages(implementation, rows, page_size, types, is_causal):
    lengths = [130, 0, 3, 64]
    table, pages = page_table(lengths, page_size)
    query, pool, weights = whole_inputs(rows, (pages, page_size), 5, 32, types)
    if pool.itemsize == 1:
        pool = Quantized(pool, powers(pool.shape[:-1], 4), 1)
    if query.itemsize == 1:
        query = Quantized(query, powers(query.shape[:-1], 5), 1)
    check_paged(implementation, query, pool, weights, 10, table, lengths, is_causal=is_causal)


@pytest.mark.parametrize("size", [24, 32])
def test_query_offsets(implementation, size):
    lengths, offsets = [90, 40, 5, 140, 77], [2, 3, 3, 11, 26, 27]
    table, pages = page_table(lengths, 8)
    query, pool, weights = whole_inputs((30,), (pages, 8), 4, size, (E4M3, E4M3))
    check_paged(implementation, query, Quantized(pool, -0.5), weights, 4, table, lengths, offsets)


def test_a_page_outside_the_pool_scores_nan(implementation):
    table, pages = page_table([100, 100, 100], 4)
    table[0, 20], table[1, 3] = pages, -7
    check_paged(implementation, *whole_inputs((3,), (pages, 4)), 6, table, [100] * 3)


def test_a_pool_that_write_pages_filled(implementation):
    query, key, weights = normal((2, 4, 32), seed=1), normal((2, 40, 32)), normal((2, 4), seed=2)
    table, pages = page_table([40, 40], 16)
    pool = jax_fmha.quantize(jnp.zeros((pages, 16, 32)), INT8, block_size=1)
    pool = jax_fmha.write_pages(pool, key, table, [40, 40])
    check_paged(implementation, query, pool, weights, 5, table, [40, 40])


@pytest.mark.parametrize("scratch_rows", [0, 5, 13])
def test_several_chunks(kernels, monkeypatch, scratch_rows):
    monkeypatch.setattr(top_k_call, "MAX_SCRATCH_BYTES", scratch_rows * 128 * 4)
    inputs = whole_inputs((29,), (101 + scratch_rows,))  # Programs are cached by their shapes.
    find = functools.partial(top_k_keys, k=7, first_query_position=70, implementation=kernels)
    assert f"<{max(scratch_rows, 1) * 128}xui32>" in jax.jit(find).lower(*inputs).as_text()
    check(kernels, *inputs, 7, first_query_position=70)


def test_several_blocks_in_plain_jax(monkeypatch):
    monkeypatch.setattr(plain, "_BLOCK_QUERIES", 4)
    monkeypatch.setattr(plain, "_BLOCK_KEYS", 16)
    check("xla", *whole_inputs((2, 11), (2, 103)), 6, first_query_position=[-2, 95])
    table, pages = page_table([50, 71], 3)
    check_paged("xla", *whole_inputs((11,), (pages, 3)), 19, table, [50, 71], [0, 3, 10])


@pytest.mark.parametrize(
    ("types", "size"), [((np.float32,) * 2, 16), ((F16, BF16), 16), ((BF16,) * 2, 136)]
)
def test_what_only_plain_jax_takes(emulated, types, size):
    inputs = whole_inputs((9,), (30,), size=size, types=types)
    check("xla", *inputs, 4)
    with pytest.raises(
        ValueError, match=r"implementation='cuda' is not possible: (query|the head)"
    ):
        top_k_keys(*inputs, 4, implementation="cuda")


def test_float64():
    with jax.enable_x64():
        key = 1 + np.arange(20.0)[:, None] % 7 * 1e-12
        check("xla", np.ones((3, 1, 1)), key, np.ones((3, 1)), 4, first_query_position=np.int64(15))


def test_empty_arrays(implementation):
    for batch, queries, keys, heads, size, k in 3 - 3 * np.eye(6, dtype=int):
        inputs = whole_inputs((batch, queries), (batch, 2 * keys), heads, size)
        check(implementation, *inputs, k, is_causal=False)
    table = np.zeros((2, 3), np.int32)
    check_paged(implementation, *whole_inputs((2,), (0, 4)), 3, table, [0, 9])
    check_paged(implementation, *whole_inputs((2,), (5, 4)), 3, table[:, :0], [0, 0])
    check_paged(implementation, *whole_inputs((2,), (5, 4)), 3, table[:0], [], [0])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["", "portable"])
def test_a_million_keys(monkeypatch, family):
    monkeypatch.setenv("JAX_FMHA_KERNELS", family)
    queries, keys = 300, 2**20 + 77
    query, key, weights = whole_inputs((queries,), (keys,), 64, 128, (E4M3, E4M3))
    find = functools.partial(
        top_k_keys, k=2048, first_query_position=keys - queries, implementation="cuda"
    )
    compiled = jax.jit(find).lower(query, key, weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < top_k_call.MAX_SCRATCH_BYTES + 2**23
    out, key = np.asarray(compiled(query, key, weights)), key.astype(np.float64)
    for row in (0, 131, queries - 1):
        rows, position = slice(row, row + 1), keys - queries + row
        expected = reference(query[rows], key, weights[rows], 2048, first_query_position=position)
        assert_array_equal(out[rows], expected)
