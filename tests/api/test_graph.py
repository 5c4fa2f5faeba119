"""Traced functions: when two are equal, and which indices their values depend on."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_fmha._graph import SCORE_ROLES, dependence, trace
from tests.support.lowered_calls import DTYPES, table


def test_graphs_differ_by_constants_but_not_by_arrays():
    def graph_of(array, constant):
        def function(score, b, h, q, kv):
            looped = lax.fori_loop(0, 3, lambda i, x: x * array[i], score)
            return jax.nn.relu(looped) + jnp.take(array, q) * constant

        return trace(function, *DTYPES)[0]

    assert len({graph_of(table(4), 2.0), graph_of(table(4) + 1, 2.0)}) == 1
    assert len({graph_of(table(4), constant) for constant in (2.0, 3.0, 0.0, -0.0)}) == 4


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda h, q, kv: 2 * (q + h) - kv * 2, {"h", "distance"}),
        (lambda h, q, kv: -kv + abs(q - kv) + q > 3, {"distance"}),
        (lambda h, q, kv: q <= kv + 3, {"distance"}),
        (lambda h, q, kv: (q + 2**30) * 5 - kv * 5, {"distance"}),
        (lambda h, q, kv: q <= kv + (2**31 - 1), {"q", "kv"}),
        (lambda h, q, kv: q * 40503001 < kv * 40503001, {"q", "kv"}),
        (lambda h, q, kv: q - h <= kv, {"h", "q", "kv"}),
        (lambda h, q, kv: q + kv, {"q", "kv"}),
        (lambda h, q, kv: q // 2 - kv // 2, {"q", "kv"}),
        (lambda h, q, kv: (q - kv) * q, {"q", "kv"}),
        (lambda h, q, kv: q.astype("uint32") < kv.astype("uint32"), {"q", "kv"}),
    ],
)
def test_dependence(function, expected):
    graph, _ = trace(lambda s, b, *rest: function(*rest), *DTYPES)
    assert dependence(graph, SCORE_ROLES)[graph.output] == expected
