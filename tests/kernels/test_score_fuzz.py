"""Seeded random score functions on the kernels, against plain JAX. `--rounds` adds more.

Each function compiles kernels for every family and pass, so there are few.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention
from tests.support.inputs import attention_inputs, cotangents_for
from tests.support.reference import assert_lse_close, distance
from tests.support.score_functions import (
    SHARES,
    function_with_share,
    random_arrays,
    random_function,
)

DTYPE = jnp.float16  # Its rounding hides less than bfloat16's.


def both_passes(function, arrays, inputs, cotangents, **options):
    def attend(arrays, *inputs):
        score_mod = functools.partial(function, arrays)
        return dot_product_attention(*inputs, score_mod=score_mod, return_lse=True, **options)

    @jax.jit
    def run(arrays, inputs, cotangents):
        results, pull_back = jax.vjp(attend, arrays, *inputs)
        return results, pull_back(cotangents)

    (out, lse), (learned, *gradients) = jax.tree.map(np.asarray, run(arrays, inputs, cotangents))
    # One array's gradient may all but cancel, so the error of each is held against them all.
    captured = np.concatenate([each.ravel() for each in learned.values()])
    names = "out", "dq", "dk", "dv", "the captured arrays' gradient"
    return lse, dict(zip(names, (out, *gradients, captured), strict=True))


def check(kernels, function, seed):
    rng = np.random.default_rng(seed)
    queries, keys = rng.integers(40, 200, 2).tolist()
    inputs = attention_inputs((2,), queries, keys, (4, 2), dtype=DTYPE)
    operands = inputs, cotangents_for(*inputs)
    run = functools.partial(
        both_passes,
        function,
        random_arrays(seed),
        is_causal=bool(rng.integers(2)),
        first_query_position=int(rng.integers(-9, 30)),
        reproducible=seed % 3 == 1,
    )
    lse, actual = run(*operands, implementation=kernels)
    wide = jax.tree.map(lambda each: each.astype(np.float32), operands)
    with jax.default_matmul_precision("highest"):
        exact_lse, exact = run(*wide, implementation="xla")
    assert_lse_close(lse, exact_lse)
    for name, expected in exact.items():
        assert distance(actual[name], expected) <= 2 * jnp.finfo(DTYPE).eps * distance(expected), (
            name
        )


@pytest.mark.parametrize("share", range(SHARES))
def test_every_opcode(kernels, share):
    """tests/api/test_score_ops.py checks that these have them all."""
    check(kernels, function_with_share(share), share)


def test_random_functions(kernels, campaign_round):
    check(kernels, random_function(campaign_round), campaign_round)
