"""`score_mod` in packed, ring, ragged and paged calls."""

import functools

import pytest

from tests.support.batches import MIXED, Batch
from tests.support.forms import attend_packed, check_paged, ring_under_vmap, whole_ring
from tests.support.inputs import attention_inputs
from tests.support.learned_scores import every_kind, relative_bias
from tests.support.programmable_checks import (
    attend_paged,
    check,
    check_ragged,
    eight_bit_pools,
)

FORMS = {
    "packed": functools.partial(attend_packed, "grouped"),
    "ring": whole_ring(functools.partial(ring_under_vmap, shards=2), 2, "contiguous"),
    "zigzag ring": whole_ring(functools.partial(ring_under_vmap, shards=2), 2, "zigzag"),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms(implementation, form):
    inputs, score_mod = attention_inputs((2,), 200), every_kind(2, 200, 200)
    check(implementation, inputs, FORMS[form], score_mod=score_mod, is_causal=True)


def test_ragged_self_attention(implementation):
    batch = Batch([(length, length) for length in (200, 0, 1, 129, 64)], spare=9)
    check_ragged(implementation, batch, is_self_attention=True, score_mod=relative_bias())


def test_ragged_with_more_or_fewer_keys_than_queries(implementation):
    batch = Batch(MIXED, spare=9)
    check_ragged(implementation, batch, score_mod=relative_bias(), is_causal=True)


def test_ragged_with_arrays_for_each_sequence(implementation):
    batch = Batch([(length, length) for length in (130, 0, 70)], spare=9)
    check_ragged(implementation, batch, is_self_attention=True, score_mod=every_kind(3, 130, 130))


def test_a_nan_stays_in_its_sequence(implementation):
    batch = Batch([(length, length) for length in (5, 7, 100)])
    batch.spoil(1)
    check_ragged(implementation, batch, is_self_attention=True, score_mod=relative_bias())


@pytest.mark.parametrize("page_size", [1, 16])
def test_paged_prefill(implementation, page_size):
    batch = Batch(MIXED, spare=9)
    check_paged(
        implementation, batch, page_size, attend_paged, score_mod=relative_bias(), is_causal=True
    )


def test_paged_with_arrays_for_each_sequence(implementation):
    batch = Batch([(70, 200), (0, 5), (1, 130)], spare=2)
    check_paged(
        implementation, batch, 16, attend_paged, score_mod=every_kind(3, 200, 200), is_causal=True
    )


@pytest.mark.parametrize("cache", ["16 bits", "e4m3"])
@pytest.mark.parametrize("queries", [1, 3])
def test_paged_decoding(implementation, queries, cache):
    batch = Batch([(queries, keys) for keys in (2500, 3, 129)])
    pools = eight_bit_pools(batch, 16) if cache == "e4m3" else batch.paged(16)
    options = {"score_mod": relative_bias(reach=2000), "is_causal": True}
    query = batch.query.reshape(3, queries, *batch.query.shape[1:])
    results = attend_paged(query, *pools, return_lse=True, implementation=implementation, **options)
    batch.assert_attention(results, **options)
