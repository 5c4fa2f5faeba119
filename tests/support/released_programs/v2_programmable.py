"""The programs of 0.2.0 for block masks and score functions. Each function costs a compilation."""

import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_fmha
from tests.support.released_programs.builders import (
    BF16,
    F16,
    F32,
    by_suffix,
    coarse,
    dense,
    draw,
    forward_mode,
    inference,
    pages,
    training,
)


def block_lists(rng):
    """Each head has hidden, full and partial blocks of its own."""

    def close_over(reach, **others):
        return others | {"mask_mod": lambda b, h, q, k: abs(k - q - 128 * h) <= reach}

    options = {"traced": {"reach": np.int32(127)}, "close_over": close_over}
    return dense(rng, (1,), (132, 270), (2, 1), (8, 8), **options)


def block_mask(rng):
    """Too few queries for lists, or to fill a block."""

    def close_over(visible, **others):
        mask = jax_fmha.BlockMask.from_dense(
            visible, block_size=16, mask_mod=lambda b, h, q, k: (q + 2 * k) % 5 > 0
        )
        return others | {"block_mask": mask}

    options = {"traced": {"visible": rng.random((2, 1, 2, 9)) < 0.6}, "close_over": close_over}
    return dense(rng, (2,), (32, 144), (2, 1), (8, 8), F16, **options)


def _float_terms(x, y):
    """The steps are exact for multiples of a quarter, so no rounding decides one."""
    size = abs(x) + 1
    smooth = lax.exp, lax.exp2, lax.expm1, lax.tanh, lax.logistic, lax.sin, lax.cos, lax.erf
    return [
        *(each(x / 4) for each in smooth),
        *(each(size) for each in (lax.log, lax.log1p, lax.sqrt, lax.rsqrt, lax.cbrt)),
        *(each(x) for each in (lax.neg, lax.sign, lax.floor, lax.ceil, lax.round, jnp.round)),
        *(
            size ** (y / 8),
            y / size,
            abs(x - y),
            lax.rem(x, F32(0.75)),
            jnp.minimum(x, y),
            jnp.maximum(x, 0.5),
        ),
        *(jnp.where(each, 1.0, y) for each in (x == y, x != 0, x < y, x <= 0)),
        (x + 300).astype(BF16).astype(F32) - 300,
        (x + 1500).astype(F16).astype(F32) - 1500,
    ]


def _integer_terms(i, j):
    unsigned, three = lax.bitcast_convert_type(i, jnp.uint32), np.int32(3)
    return [
        *(i - j, i & j, i | j, i ^ j, ~i, i << 1, i >> 1, lax.div(i, three), lax.rem(i, three)),
        *(lax.population_count(unsigned), lax.clz(unsigned), unsigned >> 29),
    ]


def every_operation(rng):
    """Each term has a weight of its own, so that `lse` shows if two operations change places."""

    def close_over(of_query, of_key):
        def score_mod(score, b, h, q, k):
            x, y = of_query[h, q] * of_key[k], of_query[h, q] - of_key[k]
            integers = _integer_terms((4 * x).astype(jnp.int32), (2 * y).astype(jnp.int32))
            terms = *_float_terms(x, y), *(each.astype(F32) / 8 for each in integers)
            for index, term in enumerate(terms):
                score += term * F32((-1) ** index * (0.05 + index / 400))
            return score

        return {"score_mod": score_mod}

    traced = {"of_query": coarse(rng, (2, 24), F32), "of_key": coarse(rng, 19, F32)}
    arrays = draw(rng, (1,), (24, 19), (2, 1), (32, 32))[:3]
    return inference("dot_product_attention", arrays, traced=traced, close_over=close_over)


def learned_tables(rng):
    """A table along each axis, and a gathered one. The temperature needs the rows' logit sums."""

    def close_over(temperature, gates, by_distance, by_kinds, kinds, **others):
        def score_mod(score, b, h, q, k):
            score = score * temperature[h] + gates[b, q] * gates[b, k]
            return score + by_distance[h, jnp.clip(k - q + 4, 0, 8)] + by_kinds[kinds[q], kinds[k]]

        return others | {"score_mod": score_mod}

    learned = {
        "temperature": np.float32([0.7, 1.2]),
        "gates": coarse(rng, (2, 30), F32),
        "by_distance": coarse(rng, (2, 9), F32),
        "by_kinds": coarse(rng, (3, 3), F32),
    }
    options = {"learned": learned, "traced": {"kinds": rng.integers(3, size=30)}}
    options |= {"close_over": close_over, "first_query_position": 9}
    return dense(rng, (2,), (21, 30), (2, 1), (32, 32), **options)


def by_distance(table, **others):
    return others | {
        "score_mod": lambda score, b, h, q, k: score + table[h, jnp.clip(q - k + 3, 0, 15)],
        "mask_mod": lambda b, h, q, k: (q + k + b) % 4 > 0,
    }


def reproducible_tables(rng):
    """The table's gradient comes in integer bins."""
    options = {
        "learned": {"table": coarse(rng, (2, 16), F32)},
        "traced": {"query_offsets": np.int32([0, 7, 30, 41])},
    }
    arrays = draw(rng, (), (41, 41), (2, 1), (32, 32))
    return training(
        "ragged_attention", arrays, close_over=by_distance, reproducible=True, **options
    )


def learned_slopes(rng):
    """Their gradient is a score function's, with the operation `expect`."""
    options = {"learned": {"alibi_slopes": np.float32([0.2, 0.05, 0.01, -0.05])}}
    return dense(rng, (1,), (21, 30), (4, 2), (32, 32), first_query_position=4, **options)


def tangent_of_a_function(rng):
    def close_over(of_key):
        return {"score_mod": lambda score, b, h, q, k: score * of_key[k]}

    options = {"traced": {"of_key": coarse(rng, 21, F32)}, "close_over": close_over}
    return forward_mode(rng, (1,), (13, 21), (2, 1), (32, 32), **options)


def paged_functions(rng):
    """With pages, a table by distance has other columns."""
    arrays = coarse(rng, (12, 2, 32)), *coarse(rng, (2, 9, 8, 1, 32))
    traced = {"table": coarse(rng, (2, 16), F32), "query_offsets": np.int32([0, 9, 10, 12])}
    arrays = [*arrays, *pages(rng, [20, 150, 7], 8, 9)]
    return inference("paged_attention", arrays, traced=traced, close_over=by_distance)


PROGRAMS = by_suffix(
    *(block_lists, block_mask, every_operation, learned_tables, reproducible_tables),
    *(learned_slopes, tangent_of_a_function, paged_functions),
)
