"""`append_and_attend` against its three parts, and rotary embedding."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import (
    Quantized,
    Rotary,
    append_and_attend,
    apply_rotary,
    paged_attention,
    write_pages,
)
from tests import _on_cpu
from tests.support import caches
from tests.support.batches import Batch
from tests.support.caches import LAYOUTS, assert_same_bits, rotary_tables
from tests.support.inputs import normal
from tests.support.programs import assert_same
from tests.support.reference import assert_rounded

MIXED = [(70, 90), (1, 600), (0, 7), (3, 0), (2, 33)]
DECODING = [(2, 600), (2, 0), (2, 33), (2, 1)]


def is_joint(layout):
    return "2" in layout


class Step:
    """New tokens for a batch whose pools hold others in their place."""

    def __init__(
        self, lengths, layout="NHD", cache=None, heads=(6, 3), sizes=(64, 64), dtype=jnp.bfloat16
    ):
        has_offsets = len({queries for queries, _ in lengths}) > 1
        batch = Batch(lengths, heads, sizes, dtype, spare=2 * has_offsets)
        *pools, self.table, self.lengths = caches.paged(batch, 16, layout, cache)
        self.pools = pools[0] if is_joint(layout) else tuple(pools)
        self.options = {
            "page_layout": layout,
            "query_offsets": batch.query_offsets if has_offsets else None,
        }
        self.rows = (len(batch.query),) if has_offsets else (len(lengths), lengths[0][0])
        self.query = batch.query.reshape(*self.rows, heads[0], -1)
        self.key, self.value = (
            normal((*self.rows, heads[1], size), dtype, seed=9 + index)
            for index, size in enumerate(sizes)
        )
        positions = [
            position for queries, keys in lengths for position in range(keys - queries, keys)
        ]
        self.positions = np.maximum(positions + [0] * (2 * has_offsets), 0).reshape(self.rows)

    def fused(self, implementation, **options):
        arrays = self.query, self.key, self.value, self.pools, self.table, self.lengths
        return append_and_attend(
            *arrays, return_lse=True, implementation=implementation, **self.options, **options
        )

    def in_parts(self, implementation, rotary=None, positions=None, **options):
        query, key = self.query, self.key
        if rotary is not None:
            query, key = (
                apply_rotary(each, rotary, self.positions if positions is None else positions)
                for each in (query, key)
            )
        metadata = self.table, self.lengths
        pools = write_pages(self.pools, (key, self.value), *metadata, **self.options)
        both = (pools, None) if is_joint(self.options["page_layout"]) else pools
        return paged_attention(
            query,
            *both,
            *metadata,
            return_lse=True,
            implementation=implementation,
            **self.options,
            **options,
        ), pools

    def check(self, implementation, **options):
        (results, pools), expected = (
            self.fused(implementation, **options),
            self.in_parts(implementation, **options),
        )
        assert jax.tree.structure(pools) == jax.tree.structure(self.pools)
        if "rotary" not in options:
            assert_same_bits(pools, expected[1])
        for actual, wanted in zip(
            jax.tree.leaves(pools), jax.tree.leaves(expected[1]), strict=True
        ):
            assert_nearly_equal(actual, wanted)
        assert_same(results[0], expected[0][0])
        np.testing.assert_allclose(results[1], expected[0][1], atol=5e-3)


def assert_nearly_equal(actual, expected):
    """XLA may fuse another product of the rotation, and so break a tie otherwise."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.dtype == np.float32:
        return np.testing.assert_allclose(
            actual, expected, rtol=1e-6, atol=5e-7 * (actual.ndim > 3)
        )
    is_number = ~np.isnan(np.float32(expected))
    np.testing.assert_array_equal(~np.isnan(np.float32(actual)), is_number)
    steps = np.subtract(
        *(each[is_number].view(f"i{each.itemsize}").astype(int) for each in (actual, expected))
    )
    assert np.abs(steps).max(initial=0) <= 1
    assert np.count_nonzero(steps) <= 1e-3 * steps.size


@pytest.mark.parametrize("lengths", [MIXED, DECODING], ids=["mixed", "decoding"])
@pytest.mark.parametrize("cache", [None, "e4m3 by head", "int8 by token"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(implementation, layout, cache, lengths):
    Step(lengths, layout, cache).check(implementation, rotary=rotary_tables(600, 64))


@pytest.mark.parametrize(
    "cache", ["e4m3 by token", "e5m2 by head", "e5m2 by token", "int8 by head"]
)
def test_the_other_formats(implementation, cache):
    Step(DECODING, cache=cache, dtype=jnp.float16).check(implementation)


@pytest.mark.parametrize(
    ("sizes", "turned", "dtype"),
    [
        ((128, 128), 32, jnp.bfloat16),
        ((80, 48), 20, jnp.float16),
        ((512, 264), 480, jnp.bfloat16),
        ((24, 8), 16, jnp.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("interleaved", [False, True])
def test_partial_rotations_and_positions_of_their_own(
    implementation, interleaved, sizes, turned, dtype
):
    step = Step([(3, 40), (3, 3)], heads=(2, 1), sizes=sizes, dtype=dtype)
    positions = np.array([[7, 0, 99], [5, 5, 1]], np.uint8)
    step.check(implementation, rotary=rotary_tables(100, turned, interleaved), positions=positions)


@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": (20, 0), "sinks": np.arange(6.0), "logits_soft_cap": 4.0},
        {"global_keys": 3, "local_window_size": (9, 0), "reproducible": True},
        {"mask_mod": lambda b, h, q, kv: (q - kv) % 3 != 1},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_options_of_paged_attention(implementation, options):
    Step(MIXED).check(implementation, rotary=rotary_tables(600, 64), **options)


@pytest.mark.parametrize("layout", ["NHD", "2HND"])
def test_scales_by_token_beside_a_function_that_reads_arrays(implementation, layout):
    slopes = jnp.linspace(0.01, 0.1, 6)

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + slopes[h] * (kv_idx - q_idx)

    Step(MIXED, layout, "e4m3 by token").check(implementation, score_mod=score_mod)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32], ids=["fused", "in parts"])
def test_a_loop_can_carry_the_pools_in_any_container(implementation, dtype):
    step = Step(DECODING, cache="int8 by token")
    step.key, step.value = step.key.astype(dtype), step.value.astype(dtype)
    for pools in (list(step.pools), collections.namedtuple("Cache", "keys values")(*step.pools)):
        step.pools = pools
        assert jax.tree.structure(step.fused(implementation)[1]) == jax.tree.structure(pools)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["key", "value"])
@pytest.mark.parametrize("cache", ["int8 by token", "e4m3 by token"])
def test_scales_by_token_do_not_hide_an_overflow(implementation, cache, name, bad):
    step = Step([(1, 40), (1, 9)], cache=cache)
    tokens = np.array(getattr(step, name))
    tokens[1, 0, 2, 5] = bad
    setattr(step, name, tokens)
    (out, _), pools = step.fused(implementation)
    assert np.argwhere(np.isnan(out).any(-1)).tolist() == [[1, 0, 4], [1, 0, 5]]
    scales = pools[name == "value"].scale[step.table[1, 0], 8]
    assert np.isnan(scales).tolist() == [False, False, True]


def test_scales_by_token_are_not_converted():
    step = Step(DECODING, cache="int8 by token")
    step.pools = [Quantized(each.values, each.scale.astype(np.float16), 1) for each in step.pools]
    with pytest.raises(TypeError, match=r"pools\[0\].scale must be float32"):
        step.fused("xla")


def test_one_token_needs_no_axis(implementation):
    step = Step([(1, 40), (1, 0), (1, 9)])
    step.query, step.key, step.value, step.positions = (
        each[:, 0] for each in (step.query, step.key, step.value, step.positions)
    )
    for size in (16, 6):
        step.check(implementation, rotary=rotary_tables(40, size))
    step.check(implementation, rotary=rotary_tables(40, 16), positions=[3, 0, 11])


def test_a_step_is_one_custom_call_and_two_launches(cpu_handlers):
    step = Step(DECODING, cache="e4m3 by head")
    arrays = step.query, step.key, step.value, step.pools, step.table, step.lengths
    options = {"rotary": rotary_tables(600, 64), "sinks": np.float32([0] * 6)}
    run = jax.jit(functools.partial(append_and_attend, implementation="cuda"))
    text = run.lower(*arrays, **options).as_text()
    assert text.count("custom_call @jax_fmha") == 1
    assert "scatter" not in text
    _on_cpu.take_launches()
    jax.block_until_ready(run(*arrays, **options))
    assert len(_on_cpu.take_launches()) == 2


@pytest.mark.parametrize(("interleaved", "partner"), [(False, 32), (True, 1)])
def test_the_first_unit_vector_at_position_1(implementation, interleaved, partner):
    unit, pool = np.eye(1, 64, dtype=np.float16)[None], np.zeros((1, 2, 1, 64), np.float16)
    rotary, expected = rotary_tables(2, 64, interleaved), np.zeros(64, np.float16)
    expected[[0, partner]] = np.cos(1), np.sin(1)
    np.testing.assert_array_equal(apply_rotary(unit, rotary, [1])[0, 0], expected)
    # The key before reads the entry that the query is turned into.
    keys = pool.copy()
    keys[0, 0, 0, partner] = 1
    (_, lse), pools = append_and_attend(
        unit,
        unit,
        unit,
        (keys, pool),
        [[0]],
        [2],
        rotary=rotary,
        scale=1.0,
        return_lse=True,
        implementation=implementation,
    )
    np.testing.assert_array_equal(pools[0][0, 1, 0], expected)
    np.testing.assert_allclose(
        lse[0, 0],
        np.logaddexp(np.float64(expected[partner]), np.square(np.float64(expected)).sum()),
        rtol=1e-6,
    )


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("cached", [10, 131069])
def test_new_tokens_take_the_next_positions(implementation, cached, is_causal):
    rotary, tokens = rotary_tables(131072, 16), normal((1, 3, 1, 16), jnp.float16)
    pool, table = np.zeros((1, 16, 1, 16), np.float16), np.zeros((1, 8192), np.int32)
    _, (keys, _) = append_and_attend(
        tokens,
        tokens,
        tokens,
        (pool, pool),
        table,
        [cached + 3],
        rotary=rotary,
        is_causal=is_causal,
        local_window_size=(5, 5),
        implementation=implementation,
    )
    positions = cached + np.arange(3)
    assert_nearly_equal(
        keys[0, positions % 16], np.float16(caches.rotated(tokens[0], rotary, positions))
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_apply_rotary(interleaved):
    x, rotary = normal((2, 5, 3, 24)), rotary_tables(9, 16, interleaved)
    positions = np.array([8, 0, 3, 3, 1])
    assert_rounded(apply_rotary(x, rotary, positions), caches.rotated(x, rotary, positions))
    turn = functools.partial(apply_rotary, rotary=rotary, positions=positions)
    x = x.astype(np.float32)
    np.testing.assert_allclose(jax.vjp(turn, x)[1](turn(x))[0], x, atol=1e-6)


def test_a_key_is_rotated_and_then_saturates(implementation):
    pool, tokens = np.zeros((1, 4, 1, 16), jnp.float8_e4m3fn), np.zeros((1, 1, 16), jnp.bfloat16)
    tokens[..., 0] = 200

    def step(*scales):
        pools = tuple(Quantized(pool, scale) for scale in scales)
        out, pools = append_and_attend(
            tokens,
            tokens,
            tokens,
            pools,
            [[0]],
            [2],
            rotary=rotary_tables(2, 16),
            implementation=implementation,
        )
        return out, [each.values for each in pools]

    out, (keys, values) = results = step(0.25, 2.0)
    assert_same_bits(jax.jit(step)(0.25, 2.0), results)
    assert np.float32(keys[0, 1, 0, ::8]).tolist() == [
        448,
        448,
    ]  # 200 cos 1 is 432 times the scale.
    assert (values[0, 1, 0, 0], out[0, 0, 0]) == (96, 192)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("cache", ["e4m3 by head", "int8 by token"])
def test_a_new_token_sees_itself_as_later_ones_will(implementation, cache, tokens):
    step = Step([(tokens, tokens)], cache=cache)
    (out, lse), pools = step.fused(implementation)
    later = paged_attention(
        step.query, *pools, step.table, step.lengths, return_lse=True, implementation=implementation
    )
    assert_same((out, lse), later)
    assert_rounded(out[0, 0, ::2], np.float64(pools[1].dequantize()[step.table[0, 0], 0]))


def test_sequences_see_what_the_others_write_to_pages_that_they_share(implementation):
    """A chain of drafts, as sequences of one token each."""
    step = Step([(4, 600)])
    chain = step.fused(implementation)
    step.query, step.key, step.value = (
        each[0, ::-1, None] for each in (step.query, step.key, step.value)
    )
    step.table, step.lengths = step.table[[0] * 4], np.arange(600, 596, -1)
    (out, _), pools = step.fused(implementation)
    assert_same(out[::-1, 0], chain[0][0][0])
    assert_same_bits(pools, chain[1])


@pytest.mark.parametrize(
    "fault", ["past the table", "negative length", "negative page", "page past the pool"]
)
def test_bad_metadata_writes_nothing(implementation, fault):
    step = Step([(1, 20), (1, 32)])
    step.table = step.table[:, :2].copy()
    (good, _), expected = step.fused(implementation)
    expected = jax.tree.map(np.array, expected)
    for pool, before in zip(expected, step.pools, strict=True):
        pool[step.table[1, 1]] = before[step.table[1, 1]]
    if "page" in fault:
        step.table[1, 1] = -1 if "negative" in fault else len(step.pools[0])
    else:
        step.lengths[1] = -(2**31) if "negative" in fault else 33
    step.table, step.lengths = jnp.asarray(step.table), jnp.asarray(step.lengths)
    (out, _), pools = step.fused(implementation)
    assert_same_bits(pools, expected)
    assert_same(out[0], good[0])
    assert np.isnan(out[1]).all() == ("page" in fault)


@pytest.mark.parametrize("size", [16, 6])
def test_a_position_past_the_tables(implementation, size):
    step, rotary = Step([(3, 41), (3, 9)]), rotary_tables(40, size)
    with pytest.raises(
        ValueError, match=r"key_value_seq_lengths give must lie .* 0 to 39, but one is 40"
    ):
        step.fused(implementation, rotary=rotary)
    step.lengths = jnp.asarray(step.lengths)
    with pytest.raises(ValueError, match="positions must lie in rotary's tables"):
        step.fused(implementation, rotary=rotary, positions=[0, 1, 40])
    is_nan = np.isnan(step.fused(implementation, rotary=rotary)[0][0])
    assert is_nan.all((2, 3)).tolist() == is_nan.any((2, 3)).tolist() == [[0, 0, 1], [0, 0, 0]]
    assert np.isnan(apply_rotary(step.key, rotary, jnp.array([-1, 40, 2**30]))).all()


def test_padding_may_have_any_position(implementation):
    step, rotary = Step(MIXED), rotary_tables(600, 64)
    positions = step.positions.copy()
    positions[71:74], positions[-2:] = -1, 10**6
    assert_same(
        step.fused(implementation, rotary=rotary, positions=positions)[0],
        step.fused(implementation, rotary=rotary)[0],
    )


@pytest.mark.parametrize("empty", ["sequences", "tokens", "table"])
def test_zero_size_arrays(implementation, empty):
    sizes = {"sequences": 2, "tokens": 1, "table": 1} | {empty: 0}
    tokens, pool = normal((sizes["sequences"], sizes["tokens"], 2, 16)), normal((3, 4, 2, 16))
    table = np.zeros((sizes["sequences"], sizes["table"]), int)
    out, pools = append_and_attend(
        tokens,
        tokens,
        tokens,
        [pool, pool],
        table,
        [0] * len(table),
        rotary=rotary_tables(4, 16),
        implementation=implementation,
    )
    assert out.shape == tokens.shape
    assert not out.any()
    assert isinstance(pools, list)
    assert_same_bits(pools, [pool, pool])


TOKENS, POOL = normal((2, 2, 16)), normal((4, 8, 2, 16))
TABLES = rotary_tables(8, 16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pools": POOL}, r"pools must be \(key_pages, value_pages\) in the layout 'NHD'"),
        ({"page_layout": "NH2D"}, "pools must be one pool for keys and values"),
        ({"key": TOKENS[:, :1]}, r"key must end with the heads and size of pools\[0\]"),
        ({"value": TOKENS[:, None]}, r"value must match query \(2, 2, 16\) before its heads"),
        ({"value": np.float32(TOKENS)}, r"value must have the dtype of pools\[1\]"),
        ({"positions": [0, 1]}, "positions are for the rotation alone"),
        ({"rotary": (TABLES.cos, TABLES.sin)}, "rotary must be a Rotary"),
        ({"rotary": rotary_tables(8, 32)}, "R at most the head size 16"),
        (
            {"rotary": Rotary(TABLES.cos, TABLES.sin[:4])},
            "rotary.sin must have the shape of rotary.cos",
        ),
        ({"rotary": TABLES, "positions": [0, 1, 2]}, "positions must broadcast to"),
        ({"rotary": TABLES, "positions": [0.5, 1]}, "positions must hold integers"),
        ({"dropout_rate": 0.1}, "dropout_rate is not an option of paged_attention"),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {"query": TOKENS, "key": TOKENS, "value": TOKENS, "pools": (POOL, POOL)}
    with pytest.raises((TypeError, ValueError), match=message):
        append_and_attend(
            **arguments | changes, page_table=[[0], [1]], key_value_seq_lengths=[1, 2]
        )
