"""NaN reaches the rows that see it, and no other sequence, segment or row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention, paged_attention, ragged_attention
from tests.support.batches import Batch, offsets_of
from tests.support.forms import ring_under_vmap, whole_ring
from tests.support.inputs import attention_inputs, cotangents_for, normal
from tests.support.options import both_passes, runs
from tests.support.programs import assert_same

LENGTHS = [5, 7, 100, 80]
IDS = runs(LENGTHS)
SAME_ID = IDS[:, None] == IDS
ARRAYS = ("query", "key", "value", "out's cotangent", "lse's cotangent")


def unbatched_ragged(*inputs, **options):
    results = ragged_attention(*(each[0] for each in inputs), offsets_of(LENGTHS), **options)
    return jax.tree.map(lambda result: result[None], results)


RING = whole_ring(functools.partial(ring_under_vmap, shards=2), 2, "zigzag")
# Each keeps the same four sequences apart.
FORMS = {
    "ragged": (unbatched_ragged, {}),
    "ragged with a cap": (unbatched_ragged, {"logits_soft_cap": 9.0}),
    "segments": (dot_product_attention, {"segment_ids": IDS}),
    "ranges": (dot_product_attention, {"key_ranges": (SAME_ID.argmax(1), np.cumsum(LENGTHS)[IDS])}),
    "mask": (dot_product_attention, {"mask": SAME_ID}),
    "bias": (dot_product_attention, {"bias": np.where(SAME_ID, 0, -np.inf).astype(jnp.bfloat16)}),
    "ring": (RING, {"segment_ids": IDS[None]}),
}


def results_of(function, implementation, arrays, **options):
    """out, lse and the gradients, each with its tokens first."""
    results, gradients, _ = both_passes(
        function, tuple(arrays[:3]), tuple(arrays[3:]), implementation=implementation, **options
    )
    return [np.asarray(each[0]) for each in (*results, *gradients)]


def check_sequence(implementation, form, index, filler, sizes=(64, 64), dtype=jnp.bfloat16):
    function, options = FORMS[form]
    inputs = attention_inputs((1,), len(IDS), heads=(2, 1), sizes=sizes, dtype=dtype)
    arrays = [*inputs, *cotangents_for(*inputs)]
    run = functools.partial(results_of, function, implementation, is_causal=True, **options)
    clean = run(arrays)
    arrays[index][0, 8, 0, ...] = filler
    dirty = run(arrays)
    assert_same([each[IDS != 1] for each in dirty], [each[IDS != 1] for each in clean])
    if np.isnan(filler):
        out, _, dq, dk, _ = (np.isnan(each[8, 0]).all() for each in dirty)
        assert dq
        assert dk
        assert out == (index < 3)


@pytest.mark.parametrize("index", range(5), ids=ARRAYS)
@pytest.mark.parametrize("form", FORMS)
def test_nan_stays_in_its_sequence(implementation, form, index):
    check_sequence(implementation, form, index, np.nan)


@pytest.mark.parametrize("index", range(4), ids=ARRAYS[:4])
@pytest.mark.parametrize("form", ["ragged", "ragged with a cap", "segments"])
@pytest.mark.parametrize("sizes", [(128, 128), (192, 128), (256, 256)], ids=str)
def test_infinity_does_at_every_head_size(kernels, form, index, sizes):
    check_sequence(kernels, form, index, np.inf, sizes, jnp.float16)


def garbage(shape, dtype):
    """Like uninitialised memory: NaN, infinities and numbers of any size."""
    bits = np.random.default_rng(0).integers(0, 2**16, shape, np.uint16)
    return np.where(bits % 5 == 0, bits | 0x7F00, bits).view(dtype)


KEYS = np.arange(300)
IS_REAL = (KEYS >= 9) & (KEYS // 10 != 13) & (KEYS < 250)
PADDINGS = {
    "segments": {"segment_ids": (np.ones((1, 140), int), IS_REAL[None].astype(int))},
    "mask": {"mask": IS_REAL},
    "bias": {"bias": np.where(IS_REAL, 0, -np.inf).astype(jnp.bfloat16)},
    "float32 bias and cap": {
        "bias": np.where(IS_REAL, normal((140, 300), np.float32), -np.inf),
        "logits_soft_cap": 5.0,
        "scale": -0.3,
    },
    "ranges": {
        "key_ranges": (np.where(np.arange(140) % 2, 9, 140), np.where(np.arange(140) % 2, 130, 250))
    },
}


@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("padding", PADDINGS)
def test_hidden_padding_changes_no_bit(implementation, padding, size):
    inputs = attention_inputs((1,), 140, 300, (2, 1), (size, size))
    arrays = [*inputs, *cotangents_for(*inputs)]
    run = functools.partial(
        results_of, dot_product_attention, implementation, reproducible=True, **PADDINGS[padding]
    )
    clean = run(arrays)
    for array in arrays[1:3]:
        array[:, ~IS_REAL] = garbage(array.shape, array.dtype)[:, ~IS_REAL]
    for one, other in zip(run(arrays), clean, strict=True):
        assert np.isfinite(np.float32(one)).all()
        np.testing.assert_array_equal(np.float32(one), np.float32(other))


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("name", ["mask", "bias", "segment_ids", "causality", "a cap"])
def test_a_row_that_a_mask_leaves_empty_may_hold_anything(implementation, name, has_sinks):
    late = {"is_causal": True, "first_query_position": -9}
    sees = np.arange(140) >= 9 if name in ("causality", "a cap") else np.arange(140) % 50 != 7
    options = {
        "causality": late,
        "a cap": late | {"logits_soft_cap": 9.0},
        "mask": {"mask": sees[:, None]},
        "bias": {"bias": np.where(sees[:, None], normal((140, 140), np.float32), -np.inf)},
        "segment_ids": {"segment_ids": (sees[None].astype(int), np.ones((1, 140), int))},
    }[name] | ({"sinks": np.float32([0, 1])} if has_sinks else {})
    inputs = attention_inputs((1,), 140, heads=(2, 1))
    dout, dlse = cotangents_for(*inputs)

    def run():
        cotangents = dout, dlse
        return both_passes(
            dot_product_attention, inputs, cotangents, implementation=implementation, **options
        )

    clean = run()
    inputs[0][:, ~sees] = np.nan
    assert_same(run(), clean)
    dout[:, ~sees] = np.nan
    assert_same(run(), clean)


@pytest.mark.parametrize("types", ["16 bits", "e4m3 cache", "e4m3"])
@pytest.mark.parametrize("page_size", [5, 16])
def test_a_branch_of_a_draft_tree_spoils_no_other(implementation, types, page_size):
    batch = Batch([(4, 1500), (4, 70)], sizes=(128, 128))
    tree = np.tile(np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], bool), (2, 1))
    for name in {"16 bits": (), "e4m3 cache": ("key", "value"), "e4m3": ARRAYS[:3]}[types]:
        setattr(batch, name, getattr(batch, name).astype(jnp.float8_e4m3fn))

    def attend():
        options = {"query_offsets": batch.query_offsets, "mask": tree}
        pages = batch.paged(page_size)
        return np.asarray(
            paged_attention(batch.query, *pages, **options, implementation=implementation)
        )

    clean = attend()
    batch.value[1497] = np.nan
    dirty = attend()
    assert np.isnan(dirty[1]).any()
    assert_same(np.delete(dirty, 1, 0), np.delete(clean, 1, 0))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("name", ["key", "value"])
@pytest.mark.parametrize("queries", [1, 70])
def test_nan_in_an_e4m3_cache_shows_in_its_sequence(implementation, name, queries, dtype):
    batch = Batch([(queries, 200), (queries, 200)], dtype=dtype)
    batch.key, batch.value = (each.astype(jnp.float8_e4m3fn) for each in (batch.key, batch.value))
    batch.key[3, 0, 0], batch.value[4, 0, 0] = 448, -448
    getattr(batch, name)[205, :, 9] = np.nan
    out = paged_attention(
        batch.query,
        *batch.paged(16),
        query_offsets=batch.query_offsets,
        implementation=implementation,
    )
    is_nan = np.isnan(np.float32(out)).any(-1)
    assert not is_nan[:queries].any()
    assert is_nan[queries:].all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("spoilt", [np.nan, np.inf])
def test_a_scale_of_zero_hides_no_bad_query(implementation, spoilt, dtype):
    ones = np.ones((1, 200, 1, 128), dtype)
    query = ones.copy()
    query[0, 7, 0, 3] = spoilt
    out = dot_product_attention(query, ones, ones, scale=0.0, implementation=implementation)
    expected = np.ones(ones.shape, np.float32)
    expected[0, 7] = np.nan
    np.testing.assert_array_equal(np.float32(out), expected)
