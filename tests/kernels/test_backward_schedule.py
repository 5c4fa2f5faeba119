"""How a large backward pass shares out its work: the last wave, summed splits, and overlap."""

import collections

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_fmha._ffi import scratch
from tests import _on_cpu
from tests.kernels.test_backward import check, gradients
from tests.support.inputs import attention_inputs, cotangents_for
from tests.support.reference import assert_gradients

GPU_SMS = 132


def plan_of(batch, tokens, heads, size, num_sms=GPU_SMS, words=2**40, max_partials=1, **window):
    problem = _on_cpu.Problem(batch, *tokens, *heads, size, size, **window)
    return problem.backward_plan(num_sms, max_partials, words)


@settings(max_examples=300)
@given(
    st.integers(1, 9),
    st.tuples(st.integers(1, 5000), st.integers(1, 5000)),
    st.tuples(st.sampled_from([1, 2, 7, 16]), st.integers(1, 6)),
    st.sampled_from([64, 128, 256]),
    st.sampled_from([{}, {"right": 0}, {"left": 300, "right": 0}]),
    st.sampled_from([2, 5, 16, GPU_SMS]),
    st.sampled_from([0, 2**16, 2**20, 2**30]),
)
def test_a_plan_visits_each_block_once_and_in_order(batch, tokens, heads, size, window, sms, words):
    """A wrong count or a ticket out of order would hang the kernel."""
    group, kv_heads = heads
    shape = batch, tokens, (group * kv_heads, kv_heads), size
    plan, whole = plan_of(*shape, sms, words, **window), plan_of(*shape, 10**6, 0, **window)
    assert plan["words"] <= words

    def visits(of):
        additions, found = collections.Counter(), []
        for element, _, first_head, first_key, blocks in of["tiles"]():
            for block, _, ticket in blocks:
                assert ticket == additions[element, first_head, block]
                additions[element, first_head, block] += 1
            found += [(element, first_head, first_key, block) for block, *_ in blocks]
        return found

    firsts = range(0, group, group // plan["heads"])
    assert sorted(visits(plan)) == sorted(
        (element, head + first, *rest) for element, head, *rest in visits(whole) for first in firsts
    )
    if plan["overlaps"]:
        tiles = collections.Counter(
            (element * group * kv_heads + head) // plan["range_heads"]
            for element, _, head, *_ in plan["tiles"]()
        )
        assert plan["whole_ranges"] < len(tiles)
        assert all(tiles[each] == plan["range_tiles"] for each in range(plan["whole_ranges"]))


def test_only_a_last_wave_that_is_mostly_idle_is_split():
    assert plan_of(3, (5700, 5700), (28, 4), 128)["last_wave_parts"] >= 4
    assert plan_of(1, (16896, 16896), (4, 4), 128)["last_wave_parts"] == 1
    assert plan_of(3, (5700, 5700), (28, 4), 128, right=0)["last_wave_parts"] == 1


@pytest.mark.parametrize(("tokens", "heads"), [(4096, 1), (9000, 2), (17000, 4), (40000, 8)])
def test_long_causal_groups_are_split_to_stay_in_l2(tokens, heads):
    words = 8 * scratch.dkv_sums_words(
        partitionable=8,
        shared=1,
        queries=tokens,
        keys=tokens,
        group_heads=8,
        head_size=128,
        value_size=128,
    )
    plan = plan_of(2, (tokens, tokens), (32, 4), 128, words=words, right=0)
    assert (plan["heads"], plan["are_summed"]) == (heads, heads > 1)
    assert plan["words"] == words


@pytest.fixture
def sms(kernels, emulator, monkeypatch, request):
    """The emulator gets a GPU so small that a few tiles are many."""
    if request.node.get_closest_marker("gpu"):
        return GPU_SMS
    emulator(num_sms=3)
    for name in ("_ONE_WAVE_TILES", "_ENOUGH_BACKWARD_TILES", "_FEW_BACKWARD_TILES"):
        monkeypatch.setattr(scratch, name, 0)
    return 3


def check_copies(implementation, batch, inputs, **options):
    """Every element of the batch is `inputs`, which keeps the reference quick."""
    cotangents = cotangents_for(*inputs)
    copies = jax.tree.map(lambda each: jnp.repeat(each, batch, 0), (inputs, cotangents))
    results = gradients(implementation, **options)(*copies)
    for element in sorted({0, batch // 2, batch - 1}):
        own = [each[element : element + 1] for each in results]
        assert_gradients(own, inputs, cotangents, **options)
    for each in results:
        each = each.astype(jnp.float32).reshape(batch, -1)
        errors = jnp.linalg.norm(each - each[0], axis=1) / jnp.linalg.norm(each[0])
        assert errors.max() < 2**-9
    return results


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_split_last_wave(kernels, sms, size):
    batch = 2 * sms + 1 if sms == GPU_SMS else 2
    sizes = {"tile_queries": 2100, "keys": 200, "group_heads": 1, "head_sizes": 2 * size}
    words = scratch.last_wave_words(partitionable=1, shared=batch, **sizes)
    assert plan_of(batch, (2100, 200), (1, 1), size, sms, words)["last_wave_parts"] > 1
    check_copies(kernels, batch, attention_inputs((1,), 2100, 200, (1, 1), (size, size), spread=2))


@pytest.mark.parametrize(("size", "queries"), [(128, 3000), (256, 1700)])
def test_summed_head_splits_add_in_order(kernels, sms, size, queries):
    batch, keys = (86, 768) if sms == GPU_SMS else (1, 60)
    sizes = {"queries": queries, "keys": keys, "head_size": size, "value_size": size}
    words = scratch.dkv_sums_words(partitionable=1, shared=batch, group_heads=16, **sizes)
    plan = plan_of(batch, (queries, keys), (16, 1), size, sms, words, right=0)
    assert plan["are_summed"]
    assert plan["heads"] >= 4  # Two terms have the same sum in either order.
    inputs = attention_inputs((1,), queries, keys, (16, 1), (size, size), spread=2)
    _, dk, dv = check_copies(kernels, batch, inputs, is_causal=True)
    assert (dk == dk[0]).all()
    assert (dv == dv[0]).all()


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize(
    ("heads", "size", "dtype", "is_causal"),
    [((4, 4), 128, jnp.bfloat16, True), ((6, 2), 72, jnp.float16, False)],
)
def test_overlapped_kernels(kernels, sms, heads, size, dtype, is_causal, reproducible):
    batch = max(sms, 4)
    assert plan_of(batch, (200, 140), heads, size, sms)["overlaps"]
    inputs = attention_inputs((batch,), 200, 140, heads, (size, size), dtype, 2)
    check(kernels, inputs, reproducible, is_causal=is_causal)
