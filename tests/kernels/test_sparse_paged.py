"""Lists of keys in paged calls. Keys that nobody lists are NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jax_fmha import (
    Quantized,
    append_and_attend,
    apply_rotary,
    paged_attention,
    paged_mla_attention,
    quantize,
    write_pages,
)
from jax_fmha._xla import paged, sparse
from jax_fmha._xla.key_lists import with_masks_in_lists
from tests.support import caches
from tests.support.batches import Batch
from tests.support.caches import FORMATS, LAYOUTS, assert_same_bits, rotary_tables
from tests.support.inputs import normal
from tests.support.programs import assert_same
from tests.support.sparse import ListedBatch, random_lists

# A prompt, decoding, each kind of idle slot, and more queries than keys.
MIXED = [(7, 150), (1, 300), (0, 7), (2, 0), (3, 2)]
ROWS = 13
SCALE = 192**-0.5


def attend(implementation, batch, pools, rows=None, **options):
    """With `rows`, the query has those axes, and there are no offsets."""
    query, lists = (
        each.reshape(*rows or [len(each)], *each.shape[1:]) for each in (batch.query, batch.lists)
    )
    return paged_attention(
        query,
        *pools,
        query_offsets=None if rows else batch.query_offsets,
        key_indices=lists,
        block_size=batch.block_size,
        return_lse=True,
        implementation=implementation,
        **options,
    )


def check(implementation, batch, layout="NHD", cache=None, page_size=16, rows=None, **options):
    pools = caches.paged(batch, page_size, layout, cache)
    results = attend(implementation, batch, pools, rows, page_layout=layout, **options)
    batch.assert_attention(results, **{"is_causal": True} | options)


@pytest.mark.parametrize(("cache", "page_size"), [(None, 3), ("int8 by token", 16)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(implementation, layout, cache, page_size):
    check(implementation, ListedBatch(MIXED, 40, (6, 3), spare=2), layout, cache, page_size)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("cache", [None, *FORMATS])
def test_every_format(implementation, cache, dtype):
    check(implementation, ListedBatch(MIXED, 70, (8, 2), (128, 128), dtype), cache=cache)


def test_an_8_bit_cache_on_the_gpu_with_least_shared_memory(emulated, emulator):
    emulator(capability=86)
    check("cuda", ListedBatch(MIXED[:2], 70, (8, 2), (256, 256)), cache="e4m3 by token")


@pytest.mark.parametrize("cache", [None, "e4m3 by head"])
@pytest.mark.parametrize("sizes", [(48, 32), (192, 128), (256, 256)], ids=str)
def test_head_sizes(implementation, sizes, cache):
    check(implementation, ListedBatch(MIXED[:2], 70, (4, 1), sizes), cache=cache)


@pytest.mark.parametrize(
    ("block_size", "page_size"), [(2, 1), (16, 64), (48, 7), (64, 16), (128, 128)]
)
def test_blocks_and_pages_of_any_size(implementation, block_size, page_size):
    batch = ListedBatch(MIXED, 3, (32, 2), block_size=block_size, is_shared=block_size == 16)
    check(implementation, batch, page_size=page_size)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(
    ("rows", "count", "block_size"), [((3,), 1100, 1), ((3, 2), 16, 64)], ids=["tokens", "blocks"]
)
def test_decoding_with_long_lists(implementation, rows, count, block_size, reproducible):
    lengths = [(np.prod(rows) // 3, keys) for keys in (1500, 0, 33)]
    batch = ListedBatch(lengths, count, (16, 2), block_size=block_size)
    sinks = normal(16, np.float32)
    check(implementation, batch, rows=rows, sinks=sinks, reproducible=reproducible)


def test_a_reproducible_sequence_has_the_same_bits_alone(kernels):
    batch = ListedBatch([(1, 1500), (1, 40), (1, 900)], 1100, (8, 1))
    *pools, table, lengths = batch.paged(16)

    def decode(own):
        arrays = batch.query[own], *pools, table[own], lengths[own]
        lists = batch.lists[own]
        return paged_attention(
            *arrays, key_indices=lists, reproducible=True, implementation=kernels
        )

    assert_same_bits(decode(slice(1)), decode(slice(None))[:1])


def test_empty_lists(implementation):
    check(implementation, ListedBatch(MIXED, 0, spare=2), sinks=np.float32([1, 2, 3, 4]))


def test_rows_before_the_first_offset(implementation):
    batch = ListedBatch([(3, 40), (2, 50)], 20)
    *pools, table, lengths = batch.paged(16)
    whole = attend(implementation, batch, (*pools, table, lengths))
    batch.query[:3], batch.query_offsets = np.nan, batch.query_offsets[1:]
    out, lse = attend(implementation, batch, (*pools, table[1:], lengths[1:]))
    assert_same((out[3:], lse[3:]), [each[3:] for each in whole])
    assert not out[:3].any()
    assert (lse[:3] == -np.inf).all()


def latent_pool(batch, page_size, cache):
    """`[P, page, D]`, with the table and the lengths."""
    pool, _, *metadata = caches.paged(batch, page_size, cache=cache)
    batch.value = batch.key[..., :512]
    if cache is None:
        return pool[:, :, 0], *metadata
    if "token" in cache:
        return Quantized(pool.values[:, :, 0], pool.scale[:, :, 0], block_size=1), *metadata
    return Quantized(pool.values[:, :, 0], pool.scale[0]), *metadata


@pytest.mark.parametrize(
    ("heads", "lengths", "count", "page_size", "cache"),
    [
        (16, [(1, 900), (1, 0), (1, 33)], 700, 64, None),
        (128, [(1, 400), (1, 3)], 300, 1, None),
        (64, [(2, 200), (2, 70)], 130, 16, "e4m3 by head"),
        (80, [(2, 200), (0, 9), (1, 70)], 70, 7, "e4m3 by token"),
        (20, [(3, 100), (2, 0), (1, 70)], 70, 16, "int8 by token"),
    ],
)
def test_mla(implementation, heads, lengths, count, page_size, cache):
    tokens = {queries for queries, _ in lengths}
    batch = ListedBatch(lengths, count, (heads, 1), (576, 576), spare=len(tokens) > 1)
    rows = (len(lengths), 2) if tokens == {2} else (len(batch.query),)
    options = {"scale": SCALE, "is_causal": True, "sinks": normal(heads, np.float32)}
    results = paged_mla_attention(
        batch.query.reshape(*rows, heads, 576),
        *latent_pool(batch, page_size, cache),
        query_offsets=batch.query_offsets if len(tokens) > 1 else None,
        key_indices=batch.lists.reshape(*rows, count),
        return_lse=True,
        implementation=implementation,
        **options,
    )
    batch.assert_attention(results, **options)


_rng = np.random.default_rng(0)
MASKS = {
    "ranges": {"key_ranges": (_rng.integers(0, 60, ROWS), _rng.integers(50, 200, ROWS))},
    "global keys": {"local_window_size": (60, 0), "global_keys": np.int32([30, 9, 0, 0, 1])},
    "mask": {"mask": _rng.random((ROWS, 100)) < 0.5},
    "mask_mod": {"mask_mod": Partial(lambda b, h, q, kv: (q + kv + b) % 3 > 0)},
}
OPTIONS = MASKS | {
    "not causal": {"is_causal": False},
    "window": {"local_window_size": (60, 2), "is_causal": False},
    "soft cap": {"logits_soft_cap": 1.5, "scale": -0.2},
    "slopes": {"alibi_slopes": np.float32([0.3, 0, 0.02, 0.1])},
    "sinks": {"sinks": np.float32([3, -2, 8, -np.inf])},
    "float32 out": {"out_dtype": jnp.float32},
}


@pytest.mark.parametrize("block_size", [1, 16])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(implementation, name, block_size):
    batch = ListedBatch(MIXED, 96 // block_size, block_size=block_size)
    check(implementation, batch, **OPTIONS[name])


@pytest.mark.parametrize(
    "options",
    [
        {"score_mod": Partial(lambda score, b, h, q, kv: score + (b + h) * jnp.cos(1.0 * q + kv))},
        {"score_mod": Partial(lambda s, b, h, q, kv: jnp.where((kv + h) % 2, s, -jnp.inf))},
        {
            "mask_mod": Partial(
                lambda shown, b, h, q, kv: jnp.asarray(shown)[h, kv], _rng.random((4, 300)) < 0.5
            )
        },
    ],
    ids=["scores", "scores that hide", "a mask by head"],
)
@pytest.mark.parametrize("rows", [None, (2, 3)], ids=["offsets", "no offsets"])
def test_functions_in_plain_jax(rows, options):
    check("xla", ListedBatch([(3, 150), (3, 300)], 96), rows=rows, **options)


@pytest.mark.parametrize("name", MASKS)
def test_masks_move_into_the_lists(monkeypatch, name):
    def without_masks(inputs, options):
        inputs, options = with_masks_in_lists(inputs, options)
        assert not options.has_row_masks(inputs)
        calls.append(options)
        return sparse.sparse_attention(inputs, options)

    calls = []
    monkeypatch.setattr(paged, "sparse_attention", without_masks)
    jax.clear_caches()
    check("xla", ListedBatch(MIXED, 6, block_size=16), **MASKS[name])
    assert calls


@pytest.mark.parametrize("options", [{}, {"local_window_size": (2, 0)}], ids=["plain", "window"])
def test_draft_trees(implementation, options):
    batch = Batch([(6, 40), (6, 8)])
    trees = np.array([[-1, 0, 0, 1, 3, 2], [4, -1, 1, 0, -1, 3]])
    lists = random_lists((2, 6, 1, 40), 40)
    # The mask ends with its sequence.
    listed = (
        lists[:, :, 0, :, None] == np.arange(-40, 0) + batch.lengths[:, None, None, None]
    ).any(2)
    arrays = batch.query.reshape(2, 6, 4, 64), *batch.paged(16)
    options = options | {"draft_parents": trees, "return_lse": True}
    out, lse = paged_attention(*arrays, key_indices=lists, implementation=implementation, **options)
    expected = paged_attention(*arrays, mask=listed, implementation="xla", **options)
    assert_same(out, expected[0])
    np.testing.assert_allclose(lse, expected[1], atol=1e-3)


@pytest.mark.parametrize("count", [40, 1100], ids=["short", "split"])
@pytest.mark.parametrize("page", [-1, 10**6])
def test_a_bad_page_spoils_only_the_row_and_head_that_see_it(implementation, page, count):
    batch = ListedBatch([(3, 65), (1, 40)], count)
    batch.key, batch.value = map(np.nan_to_num, map(np.float32, (batch.key, batch.value)))
    batch.key, batch.value = (each.astype(jnp.bfloat16) for each in (batch.key, batch.value))
    own = batch.lists[:3]
    own[(own // 16 == 1) | (own == 64)] = -1
    own[1, 1, -1], own[0, 0, 0] = 20, 64  # The second lies in that row's future.
    *pools, table, lengths = batch.paged(16)
    expected = attend(implementation, batch, (*pools, table, lengths))
    table[0, [1, 4]] = page
    actual = attend(implementation, batch, (*pools, jnp.asarray(table), lengths))
    is_spoilt = np.zeros((4, 4), bool)
    is_spoilt[1, 2:] = True
    for one, other in zip(actual, expected, strict=True):
        assert np.isnan(np.float32(one)[is_spoilt]).all()
        assert_same(one[~is_spoilt], other[~is_spoilt])

    with pytest.raises(ValueError, match=r"page_table .* key_indices .* sequence 0"):
        attend(implementation, batch, (*pools, table, lengths))
    own[1, 1, -1] = -1
    assert np.isfinite(np.float32(attend(implementation, batch, (*pools, table, lengths))[0])).all()


@pytest.mark.parametrize(
    ("lengths", "layout", "cache", "drafts"),
    [
        ([(5, 90), (1, 300), (0, 7)], "NHD", None, None),
        ([(2, 300), (2, 33)], "2HND", "e4m3 by token", None),
        ([(3, 100), (3, 3)], "HND", None, [-1, 0, 0]),
    ],
    ids=["mixed", "decoding", "drafts"],
)
def test_a_serving_step(implementation, lengths, layout, cache, drafts):
    batch = Batch(lengths)
    *pools, table, counts = caches.paged(batch, 16, layout, cache)
    pools = pools[0] if "2" in layout else tuple(pools)
    has_offsets = len({queries for queries, _ in lengths}) > 1
    rows = (len(batch.query),) if has_offsets else (len(lengths), lengths[0][0])
    query, key, value = batch.query.reshape(*rows, 4, 64), *normal((2, *rows, 2, 64), seed=9)
    positions = np.concatenate([np.arange(keys - queries, keys) for queries, keys in lengths])
    lists = random_lists((*rows, 2, 9), 300, 16)
    lists[..., 0] = positions.reshape(*rows, 1) // 16
    if drafts:
        positions[2::3] -= 1
    layout = {"page_layout": layout, "query_offsets": batch.query_offsets if has_offsets else None}
    options = {"key_indices": lists, "block_size": 16, "draft_parents": drafts, **layout}
    rotary = rotary_tables(300, 64)

    out, _ = append_and_attend(
        query,
        key,
        value,
        pools,
        table,
        counts,
        rotary=rotary,
        implementation=implementation,
        **options,
    )
    query, key = (apply_rotary(each, rotary, positions.reshape(rows)) for each in (query, key))
    written = write_pages(pools, (key, value), table, counts, **layout)
    both = written if isinstance(pools, tuple) else (written, None)
    assert_same(out, paged_attention(query, *both, table, counts, implementation="xla", **options))


def test_8_bit_queries_in_plain_jax():
    batch = ListedBatch(MIXED, 40)
    query = quantize(batch.query, block_size=4)
    results = paged_attention(
        query,
        *caches.paged(batch, 16, cache="e4m3 by head"),
        query_offsets=batch.query_offsets,
        key_indices=batch.lists,
        return_lse=True,
        implementation="xla",
    )
    batch.query = np.float32(query.dequantize())
    batch.assert_attention(results, is_causal=True)
