"""Offsets, page tables, segment ids, biases and scales in the forms that programs have them."""

import functools
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_fmha import (
    CascadeLevel,
    cascade_attention,
    check_metadata,
    dot_product_attention,
    merge_states,
    multi_item_ranges,
    paged_attention,
    paged_mla_attention,
    ragged_attention,
    ring_attention,
    sum_states,
    write_pages,
)
from tests.support.batches import Batch
from tests.support.gpu_compiler import Program, array, mesh_of
from tests.support.inputs import attention_inputs, cotangents_for, normal, states
from tests.support.meshes import MESH_TYPES, use_mesh
from tests.support.programs import assert_same, needs_kernels

LENGTHS = [(20, 20), (1, 1), (0, 0), (0, 0)]
OFFSETS = [0, 20, 21, 21, 21]
PADDED = [
    [0, 20, 21, 0, 0],
    np.int64([-1, 20, 21, -(2**40), 7]),
    np.uint8([0, 20, 21, 0, 20]),
    [0, 20, 21, -1, -1],
]
SINKS = np.float32([3, -2, 8, 0])


def assert_equal(actual, expected):
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*(np.asarray(each, np.float32) for each in pair))


def assert_padding_is_empty(function):
    expected = function(OFFSETS)
    for offsets in (*PADDED, jnp.uint32(PADDED[0])):
        assert_equal(function(offsets), expected)
    assert_equal(jax.jit(function)(jnp.int8(PADDED[-1])), expected)


def train(query, key, value, *offsets, cotangents, **options):
    def attend(*inputs):
        return ragged_attention(*inputs, *offsets, return_lse=True, **options)

    results, pull_back = jax.vjp(attend, query, key, value)
    return results, pull_back(cotangents)


def test_padded_offsets_of_ragged_attention(implementation):
    inputs = Batch(LENGTHS, spare=3).ragged()[:3]
    options = {"reproducible": True, "implementation": implementation}
    step = functools.partial(train, *inputs, cotangents=cotangents_for(*inputs), **options)
    assert_padding_is_empty(step)
    assert_equal(step(OFFSETS, jnp.array(PADDED[0])), step(OFFSETS))


@pytest.mark.parametrize("kind", ["paged", "latent", "cascade"])
def test_padded_offsets_of_paged_attention(implementation, kind):
    batch = Batch(LENGTHS, spare=3)
    key, value, table, lengths = batch.paged(8)
    options = {"scale": 0.1, "return_lse": True, "implementation": implementation}

    def attend(offsets):
        if kind == "cascade":
            levels = [CascadeLevel(offsets, table, lengths)] * 2
            return cascade_attention(batch.query, key, value, levels, **options)
        metadata = {"page_table": table, "key_value_seq_lengths": lengths, "query_offsets": offsets}
        if kind == "latent":
            return paged_mla_attention(
                batch.query, key[:, :, 0], **metadata, value_dim=32, **options
            )
        return paged_attention(batch.query, key, value, **metadata, **options)

    assert_padding_is_empty(attend)


def test_padded_offsets_of_states(implementation):
    outs, lses = states((24, 2, 8))
    assert_padding_is_empty(
        lambda offsets: (
            merge_states(outs, lses, offsets=offsets, implementation=implementation),
            sum_states(np.nan_to_num(lses[..., None], neginf=0), offsets=offsets),
        )
    )


def test_padded_offsets_of_the_helpers():
    batch = Batch(LENGTHS, spare=3)
    pool, _, table, lengths = batch.paged(8)
    assert_padding_is_empty(
        lambda offsets: (
            write_pages(np.zeros_like(pool), batch.key, table, lengths, query_offsets=offsets),
            multi_item_ranges(np.arange(24) % 3, first_query_position=5, query_offsets=offsets),
        )
    )
    for offsets in PADDED:
        check_metadata(pool, table, lengths, query_offsets=offsets)


def test_many_padded_offsets():
    offsets = np.arange(80_001) * (np.arange(80_001) % 7 < 4)
    total = functools.partial(sum_states, np.ones((80_000, 1, 1), np.float32))
    counts = np.diff(np.maximum.accumulate(offsets))
    assert_equal(total(offsets=jnp.asarray(offsets))[:, 0, 0], counts)


@MESH_TYPES
def test_padded_offsets_on_a_mesh(types):
    inputs = Batch(LENGTHS[:3], spare=3).ragged()[:3]
    offsets = np.int32([[0, 20, 21, 0], [3, 0, 9, -1]])

    def attend(offsets):
        return jax.vmap(functools.partial(ragged_attention, *inputs))(offsets)

    expected = attend(np.maximum.accumulate(offsets, 1))
    with use_mesh(types):
        assert_same(jax.jit(attend)(jax.device_put(offsets, P("data", "model"))), expected)
        by_shard = jax.shard_map(attend, in_specs=P("data"), out_specs=P("data"))
        assert_same(jax.jit(by_shard)(jax.device_put(offsets, P("data"))), expected)


@needs_kernels
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin")
@pytest.mark.parametrize("sequences", [8, 256, 1024])
def test_offsets_take_one_kernel_for_all_layers(sequences):
    def layers(query, offsets):
        for _ in range(2):
            query = ragged_attention(query, query, query, offsets, offsets)
        return query

    mesh = mesh_of(AxisType.Explicit)
    query, offsets = array(mesh, (4096, 1, 128), P()), array(mesh, (sequences + 1,), P(), jnp.int32)
    entry = Program(layers, mesh, query, offsets).text.split("\nENTRY")[1]
    assert len(re.findall(r" (fusion|copy|while)\(", entry)) == 1


def after(count, array):
    return np.concatenate([np.full((count, *array.shape[1:]), np.nan, array.dtype), array])


@pytest.mark.parametrize("convert", [list, jnp.array])
@pytest.mark.parametrize(
    "options",
    [{"sinks": SINKS}, {"local_window_size": (5, 0), "global_keys": 2}],
    ids=["sinks", ""],
)
def test_rows_before_the_first_offset_of_ragged_attention(implementation, convert, options):
    batch = Batch([(20, 30), (0, 0), (70, 70)], spare=2)
    inputs = batch.ragged()[:3]
    cotangents = cotangents_for(*inputs)
    (out, lse), (query, key, value) = train(
        *map(after, (8, 131, 131), inputs),
        convert(batch.query_offsets + 8),
        convert(batch.key_offsets + 131),
        cotangents=tuple(after(8, each) for each in cotangents),
        implementation=implementation,
        **options,
    )
    batch.assert_attention((out[8:], lse[8:]), **options)
    batch.assert_gradients((query[8:], key[131:], value[131:]), cotangents, **options)
    assert not any(each.any() for each in (out[:8], query[:8], key[:131], value[:131]))
    assert (lse[:8] == -jnp.inf).all()


@pytest.mark.parametrize("convert", [list, jnp.array])
@pytest.mark.parametrize("options", [{}, {"logits_soft_cap": 5.0}], ids=["plain", "cap"])
def test_rows_before_the_first_offset_of_paged_attention(implementation, convert, options):
    batch = Batch([(20, 30), (1, 70)], spare=2)
    options = options | {"sinks": SINKS, "is_causal": True}
    out, lse = paged_attention(
        after(8, batch.query),
        *batch.paged(8),
        query_offsets=convert(batch.query_offsets + 8),
        return_lse=True,
        implementation=implementation,
        **options,
    )
    batch.assert_attention((out[8:], lse[8:]), **options)
    assert not out[:8].any()
    assert (lse[:8] == -jnp.inf).all()


@pytest.mark.parametrize("convert", [list, jnp.array])
def test_rows_before_the_first_offset_are_not_written(convert):
    pool, tokens = np.zeros((4, 8, 2, 8), np.float32), normal((5, 2, 8), np.float32)
    write = functools.partial(
        write_pages, page_table=[[0, 1], [2, 3]], key_value_seq_lengths=[14, 9]
    )
    assert_equal(
        write(pool, after(8, tokens), query_offsets=convert([8, 10, 13])),
        write(pool, tokens, query_offsets=[0, 2, 5]),
    )
    ranges = multi_item_ranges([0] * 8 + [0, 1, 0, 1, 2], query_offsets=convert([8, 10, 13]))
    assert_equal(
        [each[8:] for each in ranges], [np.int32([1, 1, 1, 1, 1]), np.int32([1, 2, 1, 2, 3])]
    )


@pytest.mark.parametrize("page", [-1, 1000])
@pytest.mark.parametrize("kind", ["decode", "offsets", "masked", "latent", "cascade"])
def test_a_lost_page_makes_its_sequence_nan(implementation, kind, page):
    """With offsets, only the last row of the second sequence sees the page."""
    has_offsets = kind != "decode"
    batch = Batch([(1, 30), (40 if has_offsets else 1, 41), (1, 9)], spare=2 * has_offsets)
    key, value, table, lengths = batch.paged(8)
    options = {"scale": 0.1, "return_lse": True, "implementation": implementation}
    offsets = batch.query_offsets if has_offsets else None

    def attend(table):
        if kind == "cascade":
            prefix = CascadeLevel([0, 42], table[:1], [16])
            levels = [prefix, CascadeLevel(offsets, table, lengths)]
            return cascade_attention(batch.query, key, value, levels, **options)
        metadata = {"page_table": table, "key_value_seq_lengths": lengths, "query_offsets": offsets}
        if kind == "latent":
            return paged_mla_attention(
                batch.query, key[:, :, 0], **metadata, value_dim=32, **options
            )
        mask = np.arange(2) < 1 if kind == "masked" else None  # It hides the page's only key.
        return paged_attention(batch.query, key, value, **metadata, mask=mask, **options)

    is_lost = np.zeros(len(batch.query), bool)
    is_lost[slice(*batch.query_offsets[1:3])] = True
    for result, good in zip(
        attend(jnp.array(table).at[1, 5].set(page)), attend(table), strict=True
    ):
        assert jnp.isnan(result[is_lost]).all()
        assert_same(result[~is_lost], good[~is_lost])


def test_every_page_of_an_empty_pool_is_lost(implementation):
    query, pool = normal((2, 4, 64)), normal((0, 8, 2, 64))
    table = jnp.zeros((2, 1), int)
    out = paged_attention(query, pool, pool, table, [3, 0], implementation=implementation)
    assert jnp.isnan(out[0]).all()
    assert not out[1].any()


# For two sequences of 2 rows and 64 keys, in pages of 8: the options, and each one's live pages.
LIVE_PAGES = {
    "left of the ranges": ({"key_ranges": (40, 64)}, [[5, 6, 7]] * 2),
    "between the ranges": (
        {"key_ranges": (np.int32([[8, 56], [3, 0]]), np.int32([[16, 64], [3, 9]]))},
        [[1, 7], [0, 1]],
    ),
    "global keys": ({"key_ranges": (56, 99), "global_keys": [9, 0]}, [[0, 1, 7], [7]]),
    "a window": (
        {"key_ranges": (0, 50), "local_window_size": (22, 0), "global_keys": 1},
        [[0, 5, 6]] * 2,
    ),
    "causality": ({"key_ranges": ([[63, 0]], [[64, 1]])}, [[0]] * 2),
    "no causality": ({"key_ranges": ([[63, 0]], [[64, 1]]), "is_causal": False}, [[0, 7]] * 2),
    "only a window": ({"local_window_size": (7, 0), "global_keys": [0, 8]}, [[6, 7], [0, 6, 7]]),
}


def with_freed_pages(name, has_offsets):
    """The query, the pool, the whole table, the table of live pages, and the options."""
    options, live = LIVE_PAGES[name]
    query, whole = normal((2, 2, 4, 64)), np.arange(16).reshape(2, 8)
    table = np.where([np.isin(range(8), pages) for pages in live], whole, -1)
    if has_offsets:
        query, options = query.reshape(4, 4, 64), options | {"query_offsets": [0, 2, 4]}
        if "key_ranges" in options:
            ranges = (np.broadcast_to(each, (2, 2)).ravel() for each in options["key_ranges"])
            options["key_ranges"] = tuple(ranges)
    return query, normal((16, 8, 2, 64), seed=1), whole, table, options


@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize("name", list(LIVE_PAGES)[:-1])
def test_pages_that_no_row_reaches_are_dead(implementation, name, has_offsets):
    query, pool, whole, table, options = with_freed_pages(name, has_offsets)

    def attend(pool, table, **changes):
        settings = options | changes | {"implementation": implementation}
        return paged_attention(query, pool, pool, table, [64, 64], **settings)

    expected = attend(pool, whole)
    for each in (table, table.tolist(), jnp.array(table)):
        assert_same(attend(pool, each), expected)
    on_device = tuple(map(jnp.array, options["key_ranges"]))
    assert_same(attend(pool, table, key_ranges=on_device), expected)
    pool[whole[table < 0]] = np.nan
    assert_same(attend(pool, whole), expected)


@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize("name", LIVE_PAGES)
def test_all_agree_on_the_live_pages(name, has_offsets):
    query, pool, _, table, options = with_freed_pages(name, has_offsets)

    def attend(table):
        return paged_attention(query, pool, pool, table, [64, 64], **options)

    @jax.jit
    @checkify.checkify
    def check(table):
        check_metadata(pool, table, [64, 64], query_tokens=query.shape[-3], **options)

    assert check(table)[0].get() is None
    for sequence, page in np.argwhere(table >= 0):
        broken, message = table.copy(), f"page_table must name.*sequence {sequence}"
        broken[sequence, page] = -1
        with pytest.raises(ValueError, match=message):
            attend(broken)
        assert re.match(message, check(broken)[0].get())
        is_nan = np.isnan(np.float32(attend(jnp.array(broken)))).reshape(2, -1)
        assert is_nan[sequence].all()
        assert not is_nan[1 - sequence].any()


def test_the_pages_of_a_sequence_without_rows_are_dead(implementation):
    query, pool = normal((2, 4, 64)), normal((2, 8, 2, 64))
    options = {"query_offsets": [0, 0, 2], "implementation": implementation}
    attend = functools.partial(paged_attention, query, pool, pool, **options)
    assert_same(attend([[-1], [1]], [8, 8]), attend([[0], [1]], [8, 8]))


@MESH_TYPES
def test_check_metadata_takes_the_rows_from_key_ranges(types):
    _, pool, _, table, options = with_freed_pages("between the ranges", False)
    with use_mesh(types):
        table, lengths, ranges = jax.device_put(
            (table, np.int32([64, 64]), options["key_ranges"]), P("data")
        )

        def check(table, lengths, ranges):
            check_metadata(pool, table, lengths, key_ranges=ranges)

        assert jax.jit(checkify.checkify(check))(table, lengths, ranges)[0].get() is None


def test_check_metadata_asks_for_rows_that_it_cannot_tell():
    check = functools.partial(check_metadata, normal((2, 8, 2, 64)), [[0], [1]], [8, 8])
    with pytest.raises(ValueError, match=r"query_tokens must be given.*shape \(\)"):
        check(query_offsets=[0, 1, 2], key_ranges=(0, 8))
    with pytest.raises(ValueError, match=r"query_tokens must be an int.*1\.5"):
        check(query_tokens=1.5)


IDS = np.int32([[0, 0, 1, 1, 1, 2], [0, 1, 1, 1, 2, 2]])


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.array, jnp.array])
@pytest.mark.parametrize("batch", [(2,), (3, 2), (2, 2)], ids=str)
def test_two_rows_of_segment_ids(batch, convert):
    inputs = attention_inputs(batch, 6)
    attend = functools.partial(dot_product_attention, *inputs)
    first, second = map(convert, IDS)
    for function in (attend, jax.jit(attend)):
        with pytest.raises(
            ValueError, match=r"segment_ids.*rows of one array.*\(query ids, key ids"
        ):
            function(segment_ids=(first, second))
        assert_same(function(segment_ids=[first, second]), attend(segment_ids=IDS))
    pair = tuple(np.reshape(each, (1,) * len(batch) + (6,)) for each in IDS)
    assert_same(attend(segment_ids=pair), attend(mask=IDS[0, :, None] == IDS[1]))


def test_a_tuple_of_segment_ids_is_a_pair_unless_it_could_be_rows():
    for batch, keys in (((), 6), ((3,), 6), ((2, 3), 6), ((2,), 5)):
        attend = functools.partial(dot_product_attention, *attention_inputs(batch, 6, keys))
        ids = IDS[0], IDS[1, :keys]
        assert_same(attend(segment_ids=ids), attend(mask=ids[0][:, None] == ids[1]))
    with pytest.raises(ValueError, match=r"one array \(2, 3, 6\)"):
        dot_product_attention(
            *attention_inputs((2, 3), 6), segment_ids=tuple(np.ones((2, 3, 6), int))
        )
    ring = functools.partial(ring_attention, axis_name="ring", segment_ids=tuple(IDS))
    with pytest.raises(ValueError, match=r"one array \(2, 6\)"):
        jax.vmap(ring, axis_name="ring")(*attention_inputs((4, 2), 6))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint32, np.int64])
def test_a_bias_of_integers_is_added(implementation, dtype):
    inputs = attention_inputs((2,), 6, 9)
    bias = (np.arange(54).reshape(6, 9) % 4).astype(dtype)
    attend = functools.partial(dot_product_attention, *inputs, implementation=implementation)
    expected = attend(np.float32(bias))
    assert_same(expected, jax.nn.dot_product_attention(*inputs, bias))
    for result in (attend(bias), attend(bias.tolist()), jax.jit(attend)(bias)):
        assert_equal(result, expected)


@pytest.mark.parametrize("shape", [(1,), (1, 1, 1, 1)], ids=str)
def test_a_scale_may_have_axes_of_one(implementation, shape):
    inputs = attention_inputs((2,), 6, 9)

    def attend(scale):
        return dot_product_attention(*inputs, scale=scale, implementation=implementation)

    scale = np.full(shape, 0.25, np.float32)
    for each in (scale, scale.tolist(), jnp.array(scale)):
        assert_same(attend(each), attend(0.25))
    gradient = jax.grad(lambda scale: attend(scale).astype(float).sum())
    assert_same(gradient(scale), gradient(0.25).reshape(shape))
