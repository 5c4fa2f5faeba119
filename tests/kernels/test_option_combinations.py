"""Options together, in dense, packed, ragged, paged and cascade form."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jax_fmha
from tests import _on_cpu
from tests.support import programmable_checks
from tests.support.batches import MIXED, Batch
from tests.support.forms import attend_packed, check_paged, check_ragged
from tests.support.inputs import attention_inputs, cotangents_for, normal
from tests.support.options import both_passes, check, random_mask, random_ranges, runs
from tests.support.programs import assert_same
from tests.support.reference import Naive, assert_attention, assert_gradients, assert_within_rule

SCORE_MODS = ("cap", "bias", "slopes", "dropout")
# Between them, these reach every kernel of both passes but the plain ones.
VARIANT_CASES = [
    *((300, sizes, ()) for sizes in [(64, 64), (128, 128), (192, 128)]),
    *((300, (size, size), SCORE_MODS) for size in (64, 128, 256)),
    *((3, (size, size), SCORE_MODS) for size in (128, 256)),
    *((300, (size, size), ("cap",)) for size in (128, 256)),
    *((380, (size, size), ("bias",)) for size in (32, 64)),
    (300, (128, 128), ("slopes",)),
    *((300, (size, size), ("dropout",)) for size in (64, 128)),
]
PROGRAMMABLE_CASES = [
    *((300, (size, size), ("lists",)) for size in (64, 128)),
    *((300, (size, size), ("lists", "function")) for size in (64, 128)),
    # These kernels do not pack GQA, and are chosen where that adds no tile.
    *((380, (size, size), ("function",)) for size in (64, 128, 192, 256)),
    (300, (128, 128), ("function",)),
]


def test_the_cases_reach_every_variant():
    problems = [
        _on_cpu.Problem(1, queries, 700, 4, 2, *sizes).with_rows(
            *(each in score_mods for each in (*SCORE_MODS, "lists", "function"))
        )
        for queries, sizes, score_mods in VARIANT_CASES + PROGRAMMABLE_CASES
    ]
    # test_forward_mode.py and test_wide_heads.py have the others.
    forward = _on_cpu.forward_variants(planned=True, plain=False)
    forward = {name for name in forward if "jvp" not in name and "512" not in name}
    assert {problem.planned_variant() for problem in problems} == forward
    backward = _on_cpu.backward_variants(plain=False)
    assert {problem.backward_variant() for problem in problems} == set(backward)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(("queries", "sizes", "score_mods"), VARIANT_CASES, ids=str)
def test_every_variant(kernels, emulator, queries, sizes, score_mods, dtype):
    emulator(num_sms=3)  # So that each takes several tiles.
    options = {
        "segment_ids": (runs([queries - queries // 3, queries // 3]), runs([610, 90])),
        "mask": random_mask((queries if score_mods else 1, 700), 128),  # A whole one has lists.
        "sinks": normal(4, np.float32),
    }
    of_score_mods = {
        "cap": {"logits_soft_cap": 9.0},
        "bias": {"bias": normal((4, queries, 700), dtype)},
        "slopes": {"alibi_slopes": jnp.float32([0.02, 0, 0.01, -0.01])},  # Not learned.
        # With key 0, the naive formula's errors in a sink's gradient happen to cancel.
        "dropout": {"dropout_rate": 0.2, "dropout_rng": jax.random.key(1)},
    }
    for name in score_mods:
        options |= of_score_mods[name]
    if len(score_mods) == 1 and dtype == jnp.float16:  # Then interior blocks follow one another.
        del options["segment_ids"], options["mask"]
        options["first_query_position"] = 190
    check(kernels, attention_inputs((), queries, 700, (4, 2), sizes, dtype, 2), **options)


def by_distance(table, score, b, h, q, k):
    return score + table[h, jnp.clip(q - k, -20, 20)]


def visible_in(array, b, h, q, k):
    return array[q, k]


@pytest.mark.parametrize(("queries", "sizes", "features"), PROGRAMMABLE_CASES, ids=str)
def test_every_variant_for_functions(kernels, emulator, queries, sizes, features):
    emulator(num_sms=3)
    options = {
        "segment_ids": (runs([200, queries - 200]), runs([610, 90])),
        "sinks": normal(4, np.float32),
    }
    if "lists" in features:
        options["mask_mod"] = Partial(visible_in, random_mask((queries, 700), 128))
    if "function" in features:
        options["score_mod"] = Partial(by_distance, normal((4, 41), np.float32))
    inputs = attention_inputs((1,), queries, 700, (4, 2), sizes, jnp.bfloat16, 2)
    programmable_checks.check(kernels, inputs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "score_mods"),
    [(64, {}), (128, {}), (128, {"dropout_rate": 0.2})]
    + [(size, {"logits_soft_cap": 9.0}) for size in (64, 128, 192, 256)],
    ids=str,
)
def test_every_variant_with_too_large_a_dq_accum_to_clear(size, score_mods):
    """Tiles then claim its blocks. The emulator gets there above, with its few SMs."""
    inputs = attention_inputs((), 300, 400, (72, 36), (size, size), spread=2)
    if "dropout_rate" in score_mods:
        score_mods = score_mods | {"dropout_rng": jax.random.key(0)}
    check("cuda", inputs, mask=random_mask((300, 400), 128), **score_mods)


def test_all_options_of_sequences_at_once(implementation):
    batch = Batch(MIXED, spare=30)
    options = {
        "is_causal": True,
        "key_ranges": random_ranges(len(batch.query), 300),
        "global_keys": np.arange(len(MIXED)) * 20,
        "mask": random_mask((len(batch.query), 150), 40),
        "logits_soft_cap": 3.0,
        "alibi_slopes": np.asarray(jax_fmha.alibi_slopes(4)),
        "sinks": normal(4, np.float32),
    }
    check_paged(implementation, batch, 16, **options)
    check_ragged(implementation, batch, dropout_rate=0.2, dropout_rng=jax.random.key(0), **options)


def test_cascade_counts_its_sink_once(implementation):
    query, key, value = attention_inputs((), 3, 96, spread=2)
    pools = key.reshape(6, 16, 2, 64), value.reshape(6, 16, 2, 64)
    levels = [
        jax_fmha.CascadeLevel([0, 3], [[0, 1, 2, 3]], [64]),
        jax_fmha.CascadeLevel([0, 3], [[4, 5]], [32]),
    ]
    options = {"logits_soft_cap": 4.0, "sinks": np.float32([6, 0, -3, 9])}
    results = jax_fmha.cascade_attention(
        query, *pools, levels, return_lse=True, implementation=implementation, **options
    )
    assert_attention(results, query, key, value, is_causal=True, first_query_position=93, **options)


PACKED = pytest.mark.parametrize(
    ("layout", "heads"), [("stacked", (3, 3)), ("grouped", (6, 2)), ("key_value", (6, 2))]
)


@PACKED
@pytest.mark.parametrize(
    ("size", "options"),
    [(64, {"is_causal": True}), (20, {}), (128, {"bias": normal((150, 150), np.float32)})],
)
def test_packed_inputs(implementation, layout, heads, size, options):
    inputs = attention_inputs((2,), 150, heads=heads, sizes=(size, size))
    cotangents, attend = cotangents_for(*inputs), functools.partial(attend_packed, layout)
    results, gradients, learned = both_passes(
        attend, inputs, cotangents, implementation=implementation, **options
    )
    assert_attention(results, *inputs, **options)
    assert_gradients(gradients, inputs, cotangents, learned, **options)


@PACKED
def test_packed_inputs_under_vmap(kernels, layout, heads):
    inputs = attention_inputs((3,), 40, heads=heads)
    masks = random_mask((2, 40, 40))

    def nested(attend):
        def over_masks(*inputs):
            return jax.vmap(lambda mask: attend(*inputs, mask=mask, implementation=kernels))(masks)

        return jax.vmap(over_masks)(*inputs)

    actual = nested(functools.partial(attend_packed, layout))
    assert_same(actual, nested(jax_fmha.dot_product_attention))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    "options",
    [
        {"bias": normal((1, 4, 70, 70)), "scale": 0.2},
        {"mask": random_mask((70, 70)) | np.eye(70, dtype=bool), "is_causal": True},
        {"local_window_size": 5, "bias": normal(70, np.float32), "return_residual": True},
        {"local_window_size": (60, 2), "query_seq_lengths": 50, "key_value_seq_lengths": 55},
    ],
    ids=lambda options: ", ".join(options),
)
def test_it_replaces_the_function_of_jax_nn(implementation, batch, options):
    inputs = attention_inputs(batch, 70)
    options = {
        name: np.full(batch or 1, value, np.int32) if name.endswith("lengths") else value
        for name, value in options.items()
    }
    ours = jax_fmha.dot_product_attention(*inputs, implementation=implementation, **options)
    wide, narrow = (
        jax.nn.dot_product_attention(*(each.astype(dtype) for each in inputs), **options)
        for dtype in (np.float32, jnp.bfloat16)
    )
    for actual, *expected in zip(*map(jax.tree.leaves, (ours, wide, narrow)), strict=True):
        assert actual.dtype == expected[1].dtype
        assert_within_rule("result", actual, *(np.asarray(each, float) for each in expected))


def test_every_option_changes_the_reference():
    inputs = attention_inputs((2,), 40)
    window = {"local_window_size": 5}
    plain = Naive(*inputs, **window).out
    for option in (
        {"segment_ids": np.arange(40) // 7},
        {"key_ranges": random_ranges(40, 40)},
        {"global_keys": 2},
        {"mask": random_mask((40, 40))},
        {"bias": normal((40, 40))},
        {"logits_soft_cap": 1.0},
        {"alibi_slopes": np.ones(4)},
        {"sinks": np.ones(4)},
        {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)},
    ):
        assert np.abs(Naive(*inputs, **window, **option).out - plain).max() > 0.1, option
