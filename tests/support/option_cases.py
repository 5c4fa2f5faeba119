"""Every option of a dense call with a batch of 2, for kernels that must take them all."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from tests.support.inputs import normal
from tests.support.options import random_mask, random_ranges, random_runs


def option_cases(queries, keys, heads=4):
    pairs = queries, keys
    return {
        "plain": {},
        "causal": {"is_causal": True, "first_query_position": keys - queries, "scale": -0.1},
        "window": {"local_window_size": (keys // 3, 2), "first_query_position": [-3, 5]},
        "lengths": {
            "query_seq_lengths": [queries // 2, queries],
            "key_value_seq_lengths": [keys, keys // 3],
        },
        "rows": {
            "segment_ids": (random_runs((2, queries), 3), random_runs((2, keys), 3)),
            "key_ranges": random_ranges((2, queries), keys),
            "global_keys": 3,
        },
        "mask": {"mask": random_mask((2, heads, *pairs), max(keys // 3, 1))},
        "bias": {"bias": normal((1, heads, *pairs), np.float32), "is_causal": True},
        "dropout": {"dropout_rate": 0.3, "dropout_rng": jax.random.key(0)},
        "scores": {
            "logits_soft_cap": 4.0,
            "sinks": normal(heads, np.float32),
            "bias": normal((2, 1, *pairs), np.float32),
        },
    }


OPTION_NAMES = list(option_cases(1, 1))


def _shifted(table, score, b, h, q, k):
    return score + table[h, jnp.clip(q - k, -20, 20) + 20]


def _bent(table, score, *indices):
    return _shifted(table, 3 * jnp.tanh(score), *indices)


def score_function(is_linear, heads=4):
    return Partial(_shifted if is_linear else _bent, normal((heads, 41), np.float32))
