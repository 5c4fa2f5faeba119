"""Which parts of a score function become tables, and how large those are."""

import math

import jax
import jax.numpy as jnp
import pytest

from tests.support.lowered_calls import LAYOUTS, Call, table


def t5(table, score, b, h, q, kv):
    far = 2 + (jnp.log((abs(kv - q) + 0.5) / 2) * 1.3).astype(jnp.int32)
    bucket = jnp.where(abs(kv - q) < 2, abs(kv - q), jnp.clip(far, 2, 3))
    return score + table[h, bucket + jnp.where(kv > q, 4, 0)]


def test_biases_by_distance_share_one_list():
    functions = [
        t5,
        lambda a, s, b, h, q, kv: s + a[h, 0] * (kv - q),
        lambda a, s, b, h, q, kv: s - a[h, 0] * abs(q - kv),
        lambda a, s, b, h, q, kv: a[h][q - kv] + s,
        lambda a, s, b, h, q, kv: s + a[h, q - kv] - jnp.cos(kv - q) + 0.5,
        lambda a, s, b, h, q, kv: s + jnp.where(q >= kv + 3, a[h, 1], -jnp.inf),
    ]
    calls = [Call(function, table(4, 13)) for function in functions]
    calls.append(Call(t5, table(4, 8), queries=300, keys=500))
    assert len({call.traced()[0] for call in calls}) == 1
    assert len({call.traced([0])[0] for call in calls}) == 1
    assert calls[0].ops([0]) == ["score", "load", "add", "logit", "constant", "dscore", "dtable"]


def test_a_difference_of_running_sums_keeps_its_precision():
    sums = 2.0**20 + jnp.arange(13.0)
    Call(lambda a, s, b, h, q, kv: s + (a[q] - a[kv]), sums).check(1e-6)


def test_a_dense_bias_is_one_gather_whatever_its_shape():
    def function(a, score, b, h, q, kv):
        return score + a[b, h, q, kv]

    calls = [Call(function, table(2, 4, *sizes)) for sizes in [(9, 12), (20, 30)]]
    assert calls[0].traced()[0] == calls[1].traced()[0]
    assert calls[0].ops() == ["score", "load", "load", "add", "gather", "add", "logit"]
    calls[0].check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_array_grows_as_queries_times_keys(layout):
    def function(a, score, b, h, q, kv):
        return score + a[q % 4][kv] + jnp.exp(a[kv % 4])[q] + a[h][q - kv] + a[b][kv]

    call = Call(function, table(4, 3000), layout, queries=3000, keys=3000)

    def both_passes():
        program = call.lowered([0])
        return program.tables, program.pull_back([jnp.ones(*x) for x in program.gradient_types])

    equations = jax.make_jaxpr(both_passes)().eqns
    assert max(math.prod(x.aval.shape) for each in equations for x in each.outvars) <= 2**20


@pytest.mark.parametrize("layout", ["paged", "paged_offsets"])
def test_sequences_share_the_tables_that_do_not_depend_on_them(layout):
    call = Call(
        lambda a, s, b, h, q, kv: s + a[h, q - kv] + a[b, 0] + a[0, kv],
        table(4, 13),
        layout,
        keys=999,
    )
    assert sorted(shape[:3] for shape in call.traced()[1] if shape[-1] > 999) == [
        (1, 1, 1),
        (1, 2, 2),
    ]


@pytest.mark.parametrize("layout", ["paged", "paged_offsets"])
def test_no_paged_sequence_has_a_table_of_the_caches_capacity(layout):
    def function(a, score, b, h, q, kv):
        return score + a[b, h] * (kv - q) + (kv < 9 * a[b, 0])

    call = Call(function, table(4, 13), layout, keys=999)
    assert all(shape[0] == 1 for shape in call.traced()[1] if shape[-1] > 999)
