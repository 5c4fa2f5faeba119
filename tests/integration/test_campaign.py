"""Functions, options, shapes, dtypes and transformations, drawn at random and together.

`make campaign` runs many more rounds. A round's number is its seed, so `-k` can repeat it.
"""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st

import jax_fmha
from tests.support import strategies, transformations
from tests.support.batches import Batch, offsets_of
from tests.support.context_parallel import on_one_device
from tests.support.forms import (
    attend_packed,
    check_paged,
    check_ragged,
    ring_under_vmap,
    whole_ring,
)
from tests.support.inputs import attention_inputs, normal, states, with_nan_where_hidden
from tests.support.options import check
from tests.support.reference import Naive, assert_merged, assert_rounded

PAGE_SIZES = st.sampled_from([1, 5, 16, 24, 128])
DTYPES = st.sampled_from([jnp.float16, jnp.bfloat16])


def check_both_passes(draw, implementation, function, shapes, options):
    inputs = draw(strategies.TRAITS)(attention_inputs(**shapes))
    if draw(st.booleans()):
        inputs = with_nan_where_hidden(inputs, **options)
    check(implementation, inputs, draw(st.booleans()), function, **options)


def dense(draw, implementation, through):
    shapes, options = draw(strategies.problems())
    options |= draw(strategies.dense_options(shapes))
    function = through(jax_fmha.dot_product_attention)
    check_both_passes(draw, implementation, function, shapes, options)


def packed(draw, implementation, through):
    shapes, options = draw(strategies.problems(is_square=True))
    options |= draw(strategies.dense_options(shapes))
    layouts = ["grouped", "key_value", *["stacked"] * (len(set(shapes["heads"])) == 1)]
    function = through(functools.partial(attend_packed, draw(st.sampled_from(layouts))))
    check_both_passes(draw, implementation, function, shapes, options)


def token_shards(draw, implementation, through):
    shapes, options = draw(strategies.problems())
    shards, layout, strategy = draw(strategies.TOKEN_SHARDS)
    if layout == "zigzag" or strategy is None:
        for name in ("queries", "keys"):
            shapes[name] += -shapes[name] % (2 * shards)
    heads, key_heads = shapes["heads"]
    if strategy == "all_to_all" and heads % shards:
        shapes["heads"] = key_heads * shards, key_heads
    options |= draw(strategies.dense_options(shapes))
    if strategy in (None, "ring"):
        for name in ("bias", "mask", "first_query_position"):
            options.pop(name, None)
    if strategy is None:
        function = whole_ring(functools.partial(ring_under_vmap, shards=shards), shards, layout)
    else:
        function = on_one_device(shards, layout, strategy)
    check_both_passes(draw, implementation, through(function), shapes, options)


def ragged(draw, implementation, through):
    batch, options = draw(strategies.sequence_batches())
    options |= draw(strategies.sequence_options(batch)) | draw(strategies.DROPOUT)
    batch.query, batch.key, batch.value = draw(strategies.TRAITS)(batch.ragged()[:3])
    check_ragged(implementation, batch, through(jax_fmha.ragged_attention), **options)


def paged(draw, implementation, through):
    batch, options = draw(strategies.sequence_batches())
    options |= draw(strategies.sequence_options(batch))
    batch.query, batch.key, batch.value = draw(strategies.TRAITS)(batch.ragged()[:3])
    if batch.key.shape[-1] % 16 == 0 and draw(st.booleans()):
        batch.key, batch.value = (
            each.astype(jnp.float8_e4m3fn) for each in (batch.key, batch.value)
        )
    function = through(jax_fmha.paged_attention)
    check_paged(implementation, batch, draw(PAGE_SIZES), function, **options)


def cascade(draw, implementation, through):
    """All sequences share their first pages."""
    queries = draw(st.lists(st.sampled_from([0, 1, 3, 70]), min_size=1, max_size=5))
    page_size, pages = draw(PAGE_SIZES), draw(st.integers(0, 9))
    own_keys = np.int32([count + draw(st.integers(0, 150)) for count in queries])
    shared, size = pages * page_size, draw(st.sampled_from([16, 64, 128]))
    lengths = list(zip(queries, shared + own_keys, strict=True))
    batch = Batch(lengths, (6, 2), (size, size), draw(DTYPES), spare=draw(st.integers(0, 3)))
    for array in (batch.key, batch.value):
        for first in batch.key_offsets[:-1]:
            array[first : first + shared] = array[:shared]
    key, value, table, _ = batch.paged(page_size)
    levels = [
        jax_fmha.CascadeLevel(offsets_of([sum(queries)]), table[:1], np.int32([shared])),
        jax_fmha.CascadeLevel(batch.query_offsets, table[:, pages:], own_keys),
    ]
    optional = {"logits_soft_cap": st.just(3.0), "sinks": st.just(normal(6, np.float32))}
    options = draw(st.fixed_dictionaries({"is_causal": st.booleans()}, optional=optional))
    results = through(jax_fmha.cascade_attention)(
        batch.query, key, value, levels, return_lse=True, implementation=implementation, **options
    )
    batch.assert_attention(results, **options)


def latent(draw, implementation, through):
    counts = st.tuples(st.sampled_from([0, 1, 1, 2, 5]), st.sampled_from([0, 1, 64, 65, 700]))
    lengths, heads = draw(st.lists(counts, min_size=1, max_size=4)), draw(st.integers(1, 128))
    size, value_dim = draw(st.sampled_from([(576, 512), (320, 256), (64, 48)]))
    batch = Batch(lengths, (heads, 1), (size, size), draw(DTYPES), spare=draw(st.integers(0, 2)))
    if draw(st.booleans()):
        batch.key = batch.key.astype(jnp.float8_e4m3fn)
    pool, _, *metadata = batch.paged(draw(PAGE_SIZES))
    batch.value = batch.key[..., :value_dim]
    options = {"scale": draw(st.sampled_from([0.07, -0.2, 0])), "is_causal": draw(st.booleans())}
    results = through(jax_fmha.paged_mla_attention)(
        batch.query,
        pool[:, :, 0],
        *metadata,
        value_dim=value_dim,
        query_offsets=batch.query_offsets,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    batch.assert_attention(results, **options)


def eight_bits(draw, implementation, through):
    shapes, options = draw(strategies.problems())
    options |= draw(strategies.dense_options(shapes))
    inputs = stand_ins = attention_inputs(**shapes | {"spread": 1})
    dtype = draw(st.sampled_from([jnp.float8_e4m3fn, jnp.int8, None]))
    function, bound = jax_fmha.sage_attention, 0.05
    if dtype is None:  # These would keep Sage in 16 bits.
        for name in ("bias", "mask", "segment_ids", "key_ranges", "global_keys"):
            options.pop(name, None)
    else:
        function, bound = jax_fmha.dot_product_attention, 0.03
        inputs = [
            jax_fmha.quantize(*pair, block_size=draw(st.sampled_from([None, 50, 64, 128])))
            for pair in zip(inputs, (dtype, dtype, jnp.float8_e4m3fn), strict=True)
        ]
        stand_ins = [np.asarray(each.dequantize()) for each in inputs]
    exact = Naive(*stand_ins, **options)
    # The bounds are on an average over rows and columns.
    assume(exact.live_rows.sum() >= 50 and min(shapes["sizes"]) >= 16)
    out = through(function)(*inputs, implementation=implementation, **options)
    error = np.asarray(out).astype(float) - exact.out
    assert np.linalg.norm(error) <= bound * np.linalg.norm(exact.out)


def merging(draw, implementation, through):
    parts = draw(st.integers(1, 5) | st.integers(1, 300))
    shape = draw(st.tuples(st.integers(1, 9), st.integers(1, 5), strategies.SIZES))
    outs, lses = states((parts, *shape), draw(DTYPES | st.just(np.float32)))
    given = (list(outs), list(lses)) if parts < 40 and draw(st.booleans()) else (outs, lses)
    assert_merged(through(jax_fmha.merge_states)(*given, implementation=implementation), outs, lses)
    outs, offsets = (
        normal(outs.shape, outs.dtype),
        np.int32([0, draw(st.integers(0, parts)), parts]),
    )
    sums = through(jax_fmha.sum_states)(outs[:, 0], offsets=offsets, implementation=implementation)
    parts = np.split(outs[:, 0].astype(float), offsets[1:2])
    assert_rounded(sums, np.stack([each.sum(0) for each in parts]))


FORMS = [dense, packed, token_shards, ragged, paged, cascade, latent, eight_bits, merging]
ROUND_CASES = 10


@pytest.mark.parametrize("form", FORMS)
def test_round(implementation, form, campaign_round):
    @seed(campaign_round)
    @settings(max_examples=ROUND_CASES)
    @given(st.data())
    def run(data):
        transformation = data.draw(st.sampled_from(transformations.ALL))
        # JAX cannot give the index along an axis of vmap under jit inside shard_map.
        assume((form, transformation) != (token_shards, transformations.in_a_shard_map))
        form(data.draw, implementation, functools.partial(transformations.through, transformation))

    run()
