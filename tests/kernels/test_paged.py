"""`paged_attention`, `cascade_attention` and split-KV, against each sequence alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_fmha import CascadeLevel, cascade_attention, dot_product_attention, paged_attention
from tests import _on_cpu
from tests.support import strategies
from tests.support.batches import MASKS, MIXED, Batch, offsets_of
from tests.support.inputs import attention_inputs, normal, with_dead_data
from tests.support.programs import assert_same
from tests.support.reference import assert_attention


def check(implementation, batch, page_size=16, layout="NHD", *, tokens=None, **options):
    """With `tokens`, every sequence has so many queries, and there are no offsets."""
    left = (options.get("local_window_size") or (None,))[0]
    query, offsets = batch.query, batch.query_offsets
    if tokens is not None:
        query, offsets = query.reshape(-1, tokens, *query.shape[1:]), None
    results = paged_attention(
        query,
        *batch.paged(page_size, layout, left),
        query_offsets=offsets,
        page_layout=layout,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    assert results[0].shape[:-1] == results[1].shape == query.shape[:-1]
    batch.assert_attention(results, **{"is_causal": True, **options})


PLANNED = _on_cpu.forward_variants(planned=True)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("variant", PLANNED)
def test_every_variant(kernels, never_decode, variant, dtype):
    *sizes, consumer_wgs, _ = PLANNED[variant]
    if consumer_wgs == 1:
        tokens, lengths = 2, [(2, keys) for keys in (2500, 0, 1, 129, 640, *range(5, 140, 2))]
    else:
        tokens, lengths = None, [(1, 2500), *MIXED, *[(1, 20)] * 60]
    batch = Batch(lengths, (4, 2), sizes, dtype, spread=3)
    queries = tokens or len(batch.query)
    chosen = _on_cpu.Problem(1, queries, 2500, 4, 2, *sizes).planned_variant()
    assert chosen == variant
    check(kernels, batch, tokens=tokens)


@pytest.mark.parametrize("options", MASKS, ids=str)
def test_each_mask(implementation, options):
    check(implementation, Batch(MIXED, spare=40), 48, **options)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("page_size", [1, 4, 17, 128, 1000])
def test_any_page_size(implementation, page_size, layout):
    check(implementation, Batch([(1, 13), (40, 300), (2, 1001)], sizes=(72, 40)), page_size, layout)


@pytest.mark.parametrize("heads", [(1, 1), (9, 3), (7, 1), (40, 1), (71, 1), (142, 2)], ids=str)
def test_any_group_size(implementation, heads):
    check(implementation, Batch([(1, 1200), (20, 50), (0, 0)], heads, (16, 16), spare=2))
    check(implementation, Batch([(1, 1200), (1, 50)], heads, (16, 16)), tokens=1)


@settings(max_examples=15)
@given(
    strategies.sequence_batches(), st.sampled_from([1, 3, 16, 64]), st.sampled_from(["NHD", "HND"])
)
def test_random_batches(implementation, problem, page_size, layout):
    batch, options = problem
    check(implementation, batch, page_size, layout, **options)


def test_one_token_needs_no_axis_and_idle_slots_are_empty(implementation):
    batch = Batch([(1, 32), (1, 0), (1, 96), (1, 0)], (8, 8))
    batch.query[1::2] = np.nan
    out, lse = paged_attention(
        batch.query,
        *batch.paged(32),
        return_lse=True,
        out_dtype=jnp.float32,
        implementation=implementation,
    )
    assert (out.shape, out.dtype, lse.shape) == ((4, 8, 64), jnp.float32, (4, 8))
    batch.assert_attention((out.astype(jnp.bfloat16), lse), is_causal=True)


@pytest.mark.parametrize(
    "options", [{"local_window_size": (333, None), "is_causal": False}, {}], ids=str
)
def test_split_kv(implementation, options):
    check(implementation, Batch([(300, 4096)], (2, 1), (32, 32)), **options)


def test_pages_may_be_shared_and_repeated(implementation):
    query, pages = normal((2, 4, 64)), normal((3, 8, 2, 64), seed=1)
    table = np.array([[2, 2, 0], [2, 1, 2]])
    results = paged_attention(
        query[:, None],
        pages,
        pages,
        table,
        [24, 19],
        return_lse=True,
        implementation=implementation,
    )
    key = pages[table].reshape(2, 24, 2, 64)
    assert_attention(results, query[:, None], key, key, key_value_seq_lengths=[24, 19])


@pytest.mark.parametrize("empty", ["sequences", "table", "pool", "rows"])
def test_zero_size_arrays(implementation, empty):
    sizes = {"sequences": 2, "table": 3, "pool": 4, "rows": 5} | {empty: 0}
    pages = normal((sizes["pool"], 8, 2, 64))
    table = np.zeros((sizes["sequences"], sizes["table"]), int)
    out, lse = paged_attention(
        normal((sizes["rows"], 4, 64)),
        pages,
        pages,
        table,
        [0] * len(table),
        query_offsets=[0] * (len(table) + 1),
        return_lse=True,
        implementation=implementation,
    )
    assert out.shape == (sizes["rows"], 4, 64)
    assert not out.any()
    assert (lse == -jnp.inf).all()


@pytest.mark.parametrize(
    "fault", ["length", "negative-length", "negative-page", "page-past-the-pool"]
)
def test_bad_metadata_spares_the_other_sequences(implementation, fault):
    batch = Batch([(1, 300), (1, 512), (1, 70)])
    key, value, table, lengths = batch.paged(256)
    table, lengths = table[:, :2].copy(), lengths.copy()
    attend = functools.partial(
        paged_attention, batch.query, key, value, implementation=implementation
    )
    good = attend(table, lengths)
    if fault.endswith("length"):
        lengths[1] = 513 if fault == "length" else -5
    else:
        table[1, 1] = -1 if fault == "negative-page" else len(key)
    out = attend(jnp.asarray(table), jnp.asarray(lengths))
    assert_same(out[::2], good[::2])
    assert (jnp.isfinite if fault.endswith("length") else jnp.isnan)(out[1]).all()
    with pytest.raises(
        ValueError, match=r"key_value_seq_lengths must lie|page_table must name.*sequence 1"
    ):
        attend(table, lengths)


def test_a_reproducible_sequence_is_the_same_alone_and_in_any_batch(kernels):
    batch = Batch([(1, 5000), *[(1, 9 * index) for index in range(62)], (90, 200)])
    key, value, table, lengths = batch.paged(16)
    attend = functools.partial(paged_attention, reproducible=True, implementation=kernels)
    mixed = attend(batch.query, key, value, table, lengths, query_offsets=batch.query_offsets)
    alone = attend(batch.query[:1], key, value, table[:1], lengths[:1])
    assert jnp.array_equal(mixed[:1], alone)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_there_is_no_gradient(implementation):
    batch = Batch([(1, 20)])
    with pytest.raises(NotImplementedError, match="pages cannot be differentiated"):
        jax.grad(
            lambda query: paged_attention(
                query, *batch.paged(4), implementation=implementation
            ).sum()
        )(batch.query)


@pytest.mark.parametrize(("queries", "heads"), [(1, (8, 2)), (5, (7, 1)), (150, (2, 2))])
@pytest.mark.parametrize(
    "options",
    [
        {"key_value_seq_lengths": [2500, 0, 131], "query_seq_lengths": [150, 150, 0]},
        {"is_causal": True, "first_query_position": [2300, -1, 900]},
    ],
    ids=["lengths", "positions"],
)
def test_dense_calls_with_few_tiles_use_split_kv_too(kernels, queries, heads, options):
    if "query_seq_lengths" in options:
        options = options | {"query_seq_lengths": np.minimum(options["query_seq_lengths"], queries)}
    inputs = with_dead_data(attention_inputs((3,), queries, 2500, heads), np.nan, **options)
    attend = jax.jit(
        functools.partial(dot_product_attention, return_lse=True, implementation=kernels, **options)
    )
    assert "parts = -1" not in attend.lower(*inputs).as_text()
    assert_attention(attend(*inputs), *inputs, **options)


@pytest.mark.gpu
def test_a_pool_of_over_2_to_the_32_elements():
    batch, pages = Batch([(1, 200)], (8, 8), (128, 128)), 2**14 + 1

    @functools.partial(jax.jit, static_argnums=0)
    def from_the_last_page(pages, query, page):
        pool = jnp.pad(page[None], [(pages - 1, 0), (0, 56), (0, 0), (0, 0)])
        return paged_attention(query, pool, pool, [[pages - 1]], [200], implementation="cuda")

    assert jnp.array_equal(
        *(from_the_last_page(each, batch.query, batch.key) for each in (pages, 1))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("reproducible", [False, True])
def test_a_batch_of_65536(reproducible):
    batch = Batch([(1, keys) for keys in range(0, 320, 5)])
    key, value, table, lengths = batch.paged(16)
    query, table, lengths = (
        np.concatenate([each] * 1024) for each in (batch.query, table, lengths)
    )
    options = {"return_lse": True, "reproducible": reproducible, "implementation": "cuda"}
    results = paged_attention(query, key, value, table, lengths, **options)
    out, lse = (np.asarray(result).reshape(1024, 64, *result.shape[1:]) for result in results)
    # A sequence that two SMs share is added up in another order.
    others = np.flatnonzero((np.float32(out) != np.float32(out[-1])).any((1, 2, 3)))
    assert not (reproducible and others.size)
    for copy in (-1, *others):
        batch.assert_attention((out[copy], lse[copy]), is_causal=True)


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_cascade_equals_its_levels_keys_in_order(implementation, is_causal):
    """Three levels: all sequences, two groups of them, and each one."""
    key, value = (normal((60, 16, 2, 64), seed=seed) for seed in (1, 2))
    queries, own_keys, group_of = [1, 30, 0, 2, 1], [5, 40, 7, 2, 33], [0, 0, 0, 1, 1]
    query, own_pages = normal((40, 4, 64)), np.arange(40, 55).reshape(5, 3)
    levels = [
        CascadeLevel([0, 34], [np.arange(35)], [550]),
        CascadeLevel([0, 31, 34], [[36, 37], [-1, -1]], [19, 0]),
        CascadeLevel(offsets_of(queries), own_pages, own_keys),
    ]
    results = cascade_attention(
        query,
        key,
        value,
        levels,
        is_causal=is_causal,
        return_lse=True,
        implementation=implementation,
    )

    def keys_of(pool, sequence):
        groups = zip(levels, (0, group_of[sequence], sequence), strict=True)
        return [
            pool[level.page_table[group]].reshape(-1, 2, 64)[: level.key_value_seq_lengths[group]]
            for level, group in groups
        ]

    batch = Batch(
        [(count, sum(map(len, keys_of(key, index)))) for index, count in enumerate(queries)]
    )
    batch.query = query
    batch.key, batch.value = (
        np.concatenate([part for index in range(5) for part in keys_of(pool, index)])
        for pool in (key, value)
    )
    assert results[0].dtype == query.dtype
    batch.assert_attention(results, is_causal=is_causal)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_layout": "NDH"}, "page_layout must be 'NHD', 'HND', .* or 'NH2D'"),
        ({"page_layout": "HND"}, "heads of key_pages must divide"),
        (
            {"key_pages": np.ones((8, 2, 64), jnp.bfloat16)},
            r"key_pages must have shape \[P, page, K, D\]",
        ),
        (
            {"value_pages": np.ones((6, 8, 2, 64), np.float32)},
            "value_pages must have query's dtype",
        ),
        ({"page_table": [0, 1]}, r"page_table must have shape \[B, M\]"),
        ({"key_value_seq_lengths": [1]}, r"key_value_seq_lengths must have shape \(2,\)"),
        ({"query_offsets": [0, 2]}, r"query_offsets must have shape \(3,\)"),
        ({"query_offsets": [0, 3, 1]}, "query_offsets must lie from 0 to 2"),
        (
            {"query": np.ones((3, 4, 64), jnp.bfloat16)},
            "without query_offsets, query must have shape",
        ),
    ],
)
def test_bad_arguments(changes, message):
    batch = Batch([(1, 5), (1, 9)])
    names = ("query", "key_pages", "value_pages", "page_table", "key_value_seq_lengths")
    arguments = dict(zip(names, (batch.query, *batch.paged(8)), strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        paged_attention(**arguments | changes)


def test_pages_are_never_padded_by_a_copy(cpu_handlers):
    batch = Batch([(1, 5)], sizes=(20, 20))
    with pytest.raises(ValueError, match=r"head sizes \(20, 20\).*multiples of 8"):
        paged_attention(batch.query, *batch.paged(8), implementation="cuda")
    check("xla", batch)


@pytest.mark.parametrize(
    "table",
    [np.array([[1, 2**32 - 1]], np.uint32), [[1, 2**70]], np.array([[1, -1]], np.int8)],
    ids=str,
)
def test_dead_entries_on_the_host_may_be_anything(table):
    query, pages = normal((1, 4, 64)), normal((2, 4, 2, 64))
    attend = functools.partial(paged_attention, query, pages, pages)
    assert jnp.array_equal(attend(table, [3]), attend([[1, 0]], [3]))
    with pytest.raises(ValueError, match="page_table must name pages from 0 to 1"):
        attend(table, [5])


def test_a_cascade_of_many_levels(implementation):
    batch = Batch([(1, 9 * 16)])
    key, value, table, _ = batch.paged(16)
    levels = [CascadeLevel([0, 1], [[page]], [16]) for page in table[0, :9]]
    results = cascade_attention(
        batch.query, key, value, levels, return_lse=True, implementation=implementation
    )
    batch.assert_attention(results)
