"""Score functions whose captured arrays get gradients."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from tests.support.inputs import normal


def table_of(*shape, dtype=np.float32, seed=20):
    return normal(shape, dtype, seed=seed)


def relative(table, score, b, h, q, k):
    reach = table.shape[1] // 2
    return score + table[h, jnp.clip(q - k, -reach, reach) + reach]


def relative_bias(heads=4, reach=150, dtype=np.float32):
    return Partial(relative, table_of(heads, 2 * reach + 1, dtype=dtype))


def of_every_kind(temperature, by_query, by_key, by_distance, by_pair, score, b, h, q, k):
    score = 4 * jnp.tanh(score * temperature / 4) * by_query[b, h, q] + by_key[b, h, k]
    return relative(by_distance, score, b, h, q, k) + by_pair[h, q % 5, k % 7]


def every_kind(batch, queries, keys, heads=4):
    return Partial(
        of_every_kind,
        np.array(1.5, np.float32),
        1 + table_of(batch, heads, queries, seed=21) / 4,
        table_of(batch, heads, keys, seed=22),
        table_of(heads, 41, seed=23),
        table_of(heads, 5, 7, seed=24),
    )
