"""`mask_mod` and `block_mask`, in both passes.

Dense calls of at least 128 queries, with head sizes up to 128 and no score options, run kernels
that walk lists of blocks. The others run the general kernels.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jax_fmha import (
    BlockMask,
    and_masks,
    create_block_mask,
    dot_product_attention,
    or_masks,
)
from tests.support.batches import MIXED, Batch
from tests.support.forms import attend_packed, check_paged, ring_under_vmap, whole_ring
from tests.support.inputs import (
    attention_inputs,
    cotangents_for,
    normal,
    real_activations,
    with_a_sink,
    with_offsets,
)
from tests.support.options import random_mask, random_ranges, runs
from tests.support.programmable_checks import (
    as_array,
    attend_paged,
    both_passes,
    check,
    check_ragged,
    eight_bit_pools,
    on_device,
)
from tests.support.programs import assert_same
from tests.support.reference import Naive, assert_all_as_accurate, assert_attention


def looked_up(array, b, h, q, k):
    return array[b if array.shape[0] > 1 else 0, h if array.shape[1] > 1 else 0, q, k]


def scattered(queries, keys, batch=1, heads=1, seed=0):
    """Blocks that are hidden, full and partial, in no order."""
    return Partial(looked_up, random_mask((batch, heads, queries, keys), 128, seed))


def documents(ids, b, h, q, k):
    return (ids[q] == ids[k]) & (k <= q)


def neighbours(b, h, q, k):
    """5 x 5 pixels of a 24 x 24 image."""
    rows = jnp.abs(jnp.clip(q // 24, 2, 21) - k // 24) <= 2
    return rows & (jnp.abs(jnp.clip(q % 24, 2, 21) - k % 24) <= 2)


def stripes(b, h, q, k):
    """It depends on all four, and is defined at any position."""
    return (q + 40 * h) // 150 % 3 != (k + 70 * b) // 260 % 3


def check_built(implementation, inputs, mask_mod, batch=None, heads=None, **options):
    """With a block mask that is built beforehand."""
    lengths = inputs[0].shape[-3], inputs[1].shape[-3]
    position = {"first_query_position": options.get("first_query_position", 0)}
    mask_mod = on_device(mask_mod)
    block_mask = create_block_mask(mask_mod, *lengths, batch=batch, heads=heads, **position)
    holds = as_array(mask_mod, *lengths, batch or 1, heads or 1, **position)
    return check(implementation, inputs, block_mask=block_mask, holds=holds, **options)


def check_inline(implementation, inputs, mask_mod, batch=None, heads=None, **options):
    return check(implementation, inputs, mask_mod=mask_mod, **options)


BOTH_WAYS = pytest.mark.parametrize("way", [check_built, check_inline], ids=["built", "inline"])


@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        *((1, 1), (1, 300), (64, 129), (127, 257), (128, 1), (128, 128), (129, 127)),
        *((191, 385), (193, 383), (256, 640), (257, 64), (513, 255)),
    ],
)
def test_lengths_around_block_edges(implementation, queries, keys):
    inputs = attention_inputs((1,), queries, keys, (2, 1))
    check_built(implementation, inputs, scattered(queries, keys, seed=2), with_nan=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "sizes", [(32, 32), (64, 64), (72, 72), (128, 128), (192, 128), (256, 256)], ids=str
)
def test_head_sizes_and_dtypes(implementation, sizes, dtype):
    inputs = attention_inputs((1,), 300, 520, (2, 1), sizes, dtype)
    check_built(implementation, inputs, scattered(300, 520), with_nan=True)


@BOTH_WAYS
@pytest.mark.parametrize(("heads", "size"), [((3, 3), 64), ((6, 2), 64), ((4, 1), 128)], ids=str)
def test_masks_that_differ_by_element_and_head(implementation, way, heads, size):
    inputs = attention_inputs((2,), 260, 390, heads, (size, size))
    way(implementation, inputs, scattered(260, 390, 2, heads[0]), 2, heads[0], with_nan=True)


@pytest.mark.parametrize("heads", [(6, 2), (8, 1)], ids=str)
def test_a_mask_that_a_group_shares(choices, heads):
    inputs = attention_inputs((1,), 260, 390, heads)
    check_built(inputs=inputs, mask_mod=scattered(260, 390), **choices)


def test_b_counts_through_the_batch_axes(implementation):
    inputs = attention_inputs((2, 3), 130, 260, (1, 1))
    check(implementation, inputs, mask_mod=scattered(130, 260, 6))


@pytest.mark.parametrize("size", [64, 128])
def test_few_sms_walk_many_lists(cpu_handlers, emulator, size):
    """Some lists are empty, and the pipeline carries on from one to the next."""
    emulator(num_sms=2)
    mask_mod = scattered(900, 900, heads=2)
    mask_mod.args[0][..., 256:512, :] = mask_mod.args[0][..., 384:640] = False
    inputs = attention_inputs((1,), 900, 900, (2, 2), (size, size))
    check_built("cuda", inputs, mask_mod, heads=2, with_nan=True)


def test_a_list_of_more_blocks_than_a_warp_has_lanes(implementation):
    for queries, keys in ((130, 4500), (4500, 130)):
        inputs = attention_inputs((1,), queries, keys, (1, 1))
        check_built(implementation, inputs, scattered(queries, keys))


def causal(b, h, q, k):
    return k <= q


MASKS = {
    "all": Partial(lambda b, h, q, k: k >= 0),
    "none": Partial(lambda b, h, q, k: k < 0),
    "documents": Partial(documents, runs([200, 3, 300, 73])),
    "neighbours": Partial(neighbours),
    "prefix LM": Partial(or_masks(causal, lambda b, h, q, k: k < 200)),
    "dilated": Partial(and_masks(causal, lambda b, h, q, k: (q - k) % 3 == 0)),
    "one pair hidden": Partial(lambda b, h, q, k: (q != 190) | (k != 333)),
    "one pair visible": Partial(lambda b, h, q, k: (q == 190) & (k == 333)),
}


@BOTH_WAYS
@pytest.mark.parametrize("name", MASKS)
def test_each_mask(implementation, way, name):
    inputs = attention_inputs((1,), 576, heads=(1, 1))
    # Any error in this pair would decide its row.
    inputs[1][0, 333] = 2 * inputs[0][0, 190]
    way(implementation, inputs, MASKS[name], with_nan=True)


@BOTH_WAYS
def test_an_array_that_ends_inside_a_block(implementation, way):
    keep = np.random.default_rng(0).random(130) < 0.7
    keep[-1] = True
    mask_mod = Partial(lambda keep, b, h, q, k: keep[q] & keep[k], keep)
    way(implementation, attention_inputs((2,), 130), mask_mod, with_nan=True)


OPTIONS = {
    "causal": {"is_causal": True, "first_query_position": 130},
    "window": {"local_window_size": (137, 5), "global_keys": 3},
    "lengths": {"query_seq_lengths": [260, 90], "key_value_seq_lengths": [0, 300]},
    "segments": {"segment_ids": (runs([130, 130]), runs([100, 260, 30]))},
    "ranges": {"key_ranges": random_ranges((2, 260), 390)},
    "mask": {"mask": random_mask((2, 260, 390), 128)},
    "a mask of keys": {"mask": random_mask((2, 1, 1, 390), 128)},
    "a negative scale": {"scale": -0.2},
    "sinks": {"sinks": np.float32([3, -2])},
    "cap": {"logits_soft_cap": 2.0},
    "bias": {"bias": normal((260, 390), np.float32)},
    "ALiBi": {"alibi_slopes": np.float32([0.1, 0.01])},
    "dropout": {"dropout_rate": 0.3, "dropout_rng": jax.random.key(5)},
}


@BOTH_WAYS
@pytest.mark.parametrize("name", OPTIONS)
def test_with_each_option_and_nan_in_what_is_hidden(implementation, way, name):
    inputs = attention_inputs((2,), 260, 390, (2, 1))
    way(implementation, inputs, Partial(stripes), 2, 2, with_nan=True, **OPTIONS[name])


def test_a_position_for_each_element(implementation):
    inputs, position = attention_inputs((2,), 260, 390), np.int32([700, -90])
    check(implementation, inputs, mask_mod=Partial(stripes), first_query_position=position)


def test_a_block_mask_a_function_and_an_array_all_hide(implementation):
    built, inputs = scattered(260, 390, heads=2, seed=2), attention_inputs((2,), 260, 390, (2, 1))
    options = {"mask_mod": Partial(stripes), "mask": np.arange(390) % 7 > 0}
    block_mask = create_block_mask(on_device(built), 260, 390, heads=2)
    check(implementation, inputs, block_mask=block_mask, holds=built.args[0], **options)


@BOTH_WAYS
@pytest.mark.parametrize("queries", [1, 4])
def test_decoding_on_split_keys(implementation, way, queries):
    options = {"first_query_position": 4096 - queries, "with_nan": True}
    way(implementation, attention_inputs((2,), queries, 4096), Partial(stripes), 2, 4, **options)


def blocks_as_pairs(visible, block_size, queries, keys):
    rows, columns = np.broadcast_to(block_size, 2)
    return visible.repeat(rows, -2).repeat(columns, -1)[..., :queries, :keys]


def test_lists_without_a_function(implementation):
    """The last row lists its block twice."""
    block_mask = BlockMask.from_indices(np.int32([[[[row, 3, -1] for row in range(4)]]]), 512)
    holds = blocks_as_pairs(np.eye(4, dtype=bool) | (np.arange(4) == 3), 128, 512, 512)
    inputs = attention_inputs((2,), 512, heads=(2, 1))
    check(implementation, inputs, block_mask=block_mask, holds=holds)


@pytest.mark.parametrize("mask_mod", [None, causal], ids=["alone", "causal"])
@pytest.mark.parametrize("block_size", [16, (48, 80), 128, (256, 64)], ids=str)
def test_blocks_of_any_size(implementation, block_size, mask_mod):
    counts = -(-np.array([300, 420]) // block_size)
    visible = np.random.default_rng(0).random((1, 2, *counts)) < 0.5
    block_mask = BlockMask.from_dense(visible, block_size=block_size, mask_mod=mask_mod)
    holds = blocks_as_pairs(visible, block_size, 300, 420)
    holds &= np.tri(300, 420, dtype=bool) if mask_mod else True
    inputs = attention_inputs((1,), 300, 420, (2, 1))
    check(implementation, inputs, block_mask=block_mask, holds=holds, with_nan=True)


@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(2, 500, 500), (2, 640, 640), (2, 512, 500), (3, 512, 512)]
)
def test_a_block_mask_for_other_sizes_raises(implementation, batch, queries, keys):
    block_mask = create_block_mask(lambda b, h, q, k: k <= q + b, 512, 512, batch=2)
    inputs = attention_inputs((batch,), queries, keys)
    with pytest.raises(ValueError, match="block_mask"):
        dot_product_attention(*inputs, block_mask=block_mask, implementation=implementation)


def test_a_block_mask_for_a_batch_of_one_broadcasts(implementation):
    inputs = attention_inputs((3,), 260, heads=(2, 1))
    check_built(implementation, inputs, scattered(260, 260), batch=1, heads=1)


@pytest.mark.parametrize("is_built", [False, True], ids=["inline", "built"])
def test_traced_ids_compile_once(implementation, is_built):
    inputs, traces = attention_inputs((1,), 400, heads=(2, 1)), []

    @jax.jit
    def step(ids, *inputs):
        traces.append(ids)
        mask = {"mask_mod": functools.partial(documents, ids)}
        if is_built:
            mask = {"block_mask": create_block_mask(mask["mask_mod"], 400, 400)}
        return dot_product_attention(
            *inputs, return_lse=True, implementation=implementation, **mask
        )

    for ids in (runs([400]), runs([128, 7, 265]), np.arange(400, dtype=np.int32) % 3):
        assert_attention(step(ids, *inputs), *inputs, segment_ids=ids, is_causal=True)
    assert len(traces) == 1


def test_mask_functions_that_differ_in_a_python_constant(implementation):
    def window(left):
        return lambda b, h, q, k: q - k <= left

    inputs = attention_inputs((1,), 260, heads=(2, 1))
    for left in (3, 140, 3):
        results = dot_product_attention(
            *inputs, mask_mod=window(left), return_lse=True, implementation=implementation
        )
        assert_attention(results, *inputs, local_window_size=(left, None))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("index", range(4), ids=["query", "key", "value", "cotangent"])
def test_a_nan_stays_in_its_document(implementation, index, size):
    ids = runs([100, 7, 193])
    inputs = attention_inputs((1,), 300, heads=(2, 1), sizes=(size, size))
    arrays = [*inputs, *cotangents_for(*inputs)]
    options = {"mask_mod": Partial(documents, ids), "reproducible": True}

    def elsewhere():
        results = both_passes(
            dot_product_attention,
            arrays[:3],
            (*arrays[3:],),
            implementation=implementation,
            **options,
        )
        return [each[0, ids != 1] for each in jax.tree.leaves(results)]

    clean = elsewhere()
    arrays[index][0, ids == 1] = np.nan
    assert_same(elsewhere(), clean)


@pytest.mark.parametrize("mask_heads", [1, 4])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_gradients_are_reproducible(kernels, emulator, size, mask_heads):
    inputs = attention_inputs((1,), 390, 650, sizes=(size, size))
    mask_mod, results = scattered(390, 650, heads=mask_heads), []
    for seed in (1, 2):
        emulator(seed=seed, num_sms=3)
        results.append(check_built(kernels, inputs, mask_mod, heads=mask_heads, reproducible=True))
    jax.tree.map(np.testing.assert_array_equal, *results)


def check_small_differences(implementation, inputs):
    """lse has no cotangent, which would hide them."""
    dout, dlse = cotangents_for(*inputs)
    cotangents, dtype = (dout, 0 * dlse), inputs[0].dtype
    options = {"mask_mod": Partial(lambda b, h, q, k: (k <= q) & ((k < 4) | (q - k < 200)))}
    (out, _), gradients, _ = both_passes(
        dot_product_attention, inputs, cotangents, implementation=implementation, **options
    )
    exact, recipe = Naive(*inputs, **options), Naive(*inputs, recipe=dtype, **options)
    assert_all_as_accurate(out, gradients, {}, cotangents, exact, recipe, dtype)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("change", [with_offsets, with_a_sink])
def test_inputs_like_those_of_trained_models(implementation, change, size):
    inputs = attention_inputs((1,), 600, heads=(2, 2), sizes=(size, size))
    check_small_differences(implementation, change(inputs))


@pytest.mark.parametrize(("model", "layer"), [("gpt2", 4), ("gpt2", 11), ("pythia", 5)])
def test_real_activations(implementation, model, layer):
    inputs = real_activations(model, layer, jnp.bfloat16)
    check_small_differences(implementation, tuple(inputs))


FORMS = {
    "packed": functools.partial(attend_packed, "grouped"),
    "ring": whole_ring(functools.partial(ring_under_vmap, shards=2), 2, "contiguous"),
    "zigzag ring": whole_ring(functools.partial(ring_under_vmap, shards=2), 2, "zigzag"),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms(implementation, form):
    inputs = attention_inputs((2,), 520, heads=(2, 1))
    check(implementation, inputs, FORMS[form], mask_mod=Partial(stripes), is_causal=True)


@pytest.mark.parametrize("is_causal", [False, True])
def test_ragged(implementation, is_causal):
    batch = Batch(MIXED, spare=9)
    check_ragged(implementation, batch, mask_mod=Partial(stripes), is_causal=is_causal)


def test_ragged_self_attention(implementation):
    batch = Batch([(length, length) for length in (300, 0, 1, 129, 64)], spare=9)
    check_ragged(implementation, batch, is_self_attention=True, mask_mod=scattered(300, 300, 5, 4))


@pytest.mark.parametrize("page_size", [1, 16])
def test_paged_prefill(implementation, page_size):
    batch = Batch(MIXED, spare=9)
    check_paged(
        implementation, batch, page_size, attend_paged, mask_mod=Partial(stripes), is_causal=True
    )


@pytest.mark.parametrize("heads", [1, 4])
def test_decoding_sequences_that_share_a_row_of_blocks(implementation, heads):
    """The table calls most blocks partial, which each sequence's own bits hide or show wholly."""
    lengths = [(1, 900), (3, 130), (1, 640), (31, 700), (0, 5), (33, 400), (2, 899)]
    mask_mod = scattered(900, 900, len(lengths), heads)
    batch = Batch(lengths, spare=2)
    check_paged(implementation, batch, 16, attend_paged, mask_mod=mask_mod, is_causal=False)


def test_paged_with_a_mask_of_the_last_keys(implementation):
    batch = Batch([(5, 300), (3, 700), (5, 5)])
    options = {"mask": np.random.default_rng(0).random((13, 5)) < 0.6, "is_causal": True}
    check_paged(implementation, batch, 16, attend_paged, mask_mod=Partial(stripes), **options)


@pytest.mark.parametrize("cache", ["16 bits", "e4m3"])
@pytest.mark.parametrize("queries", [1, 3])
def test_paged_decoding(implementation, queries, cache):
    batch = Batch([(queries, keys) for keys in (2500, 3, 129)])
    pools = eight_bit_pools(batch, 16) if cache == "e4m3" else batch.paged(16)
    options = {"mask_mod": Partial(stripes), "is_causal": True}
    query = batch.query.reshape(3, queries, *batch.query.shape[1:])
    results = attend_paged(query, *pools, return_lse=True, implementation=implementation, **options)
    batch.assert_attention(results, **options)


def in_a_square(b, h, q, k):
    return (abs(jnp.clip(q // 16, 2, 29) - k // 16) <= 2) & (abs(q % 16 - k % 16) <= 3)


def by_largest_step(score, b, h, q, k):
    rows, columns = q // 16 - k // 16, q % 16 - k % 16
    return (
        score
        - jnp.maximum(jnp.maximum(-rows, columns), k % 3) / 4
        - jnp.maximum(abs(rows), abs(columns)) / 4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["xla", "cuda"])
@pytest.mark.parametrize("tokens", [512, 8192])
def test_the_minus_that_one_ptxas_drops_in_maxima(implementation, tokens):
    """At the larger size, bounds decide most blocks."""
    inputs = attention_inputs((1,), tokens, tokens, (1, 1))
    q, k = np.arange(tokens)[:, None], np.arange(tokens)
    rows, columns = q // 16 - k // 16, q % 16 - k % 16
    mask = (abs(np.clip(q // 16, 2, 29) - k // 16) <= 2) & (abs(columns) <= 3)
    steps = np.maximum(np.maximum(-rows, columns), k % 3) + np.maximum(abs(rows), abs(columns))
    functions = {"mask_mod": in_a_square, "score_mod": by_largest_step}
    results = dot_product_attention(
        *inputs, return_lse=True, implementation=implementation, **functions
    )
    assert_attention(results, *inputs, mask=mask, bias=np.float32(-steps / 4))
