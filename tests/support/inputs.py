"""Seeded inputs."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.reference import Naive, visible_pairs


def normal(shape, dtype=jnp.bfloat16, *, seed=0, spread=1.0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return (values * spread).astype(dtype)


def attention_inputs(
    batch=(2,), queries=70, keys=None, heads=(4, 2), sizes=(64, 64), dtype=jnp.bfloat16, spread=1.0
):
    keys = queries if keys is None else keys
    return (
        normal((*batch, queries, heads[0], sizes[0]), dtype, seed=1, spread=spread),
        normal((*batch, keys, heads[1], sizes[0]), dtype, seed=2, spread=spread),
        normal((*batch, keys, heads[1], sizes[1]), dtype, seed=3, spread=spread),
    )


def real_activations(model, layer, dtype, tokens=None):
    """Q, K and V of a trained model's last four heads."""
    path = Path(__file__).parents[1] / "data" / f"{model}.npz"
    if not path.exists():
        pytest.skip("run tests.support.capture_activations first")
    return tuple(np.load(path)[f"layer{layer}"][:, :tokens, -4:].astype(dtype))


def with_dead_data(inputs, filler, **options):
    """Overwrites the rows past a length, and the keys that no row sees."""
    query, key, value = (array.copy() for array in inputs)
    options.pop("scale", None)
    visible = visible_pairs(query.shape[:-3], query.shape[-3], key.shape[-3], **options)
    key[~visible.any(-2)] = value[~visible.any(-2)] = filler
    if (lengths := options.get("query_seq_lengths")) is not None:
        query[np.arange(query.shape[-3]) >= np.asarray(lengths)[..., None]] = filler
    return query, key, value


def with_nan_where_hidden(inputs, **options):
    """In the rows that see no key, and the keys that no row sees, whatever hides them."""
    query, key, value = (array.copy() for array in inputs)
    *batch, queries, heads, _ = query.shape
    visible = Naive(*inputs, **options).visible
    visible = np.broadcast_to(visible, (*batch, heads, queries, key.shape[-3]))
    query[~visible.any(-1).mT] = np.nan
    key[~visible.any((-3, -2))] = value[~visible.any((-3, -2))] = np.nan
    return query, key, value


def states(shape, dtype=jnp.bfloat16):
    """Stacked states, a fifth of them empty with NaN for an output."""
    outs, lses = normal(shape, dtype, seed=4), normal(shape[:-1], np.float32, seed=5, spread=3)
    empty = np.random.default_rng(6).random(lses.shape) < 0.2
    outs[empty], lses[empty] = np.nan, -np.inf
    return outs, lses


# For a batch of 2, 530 queries and 600 keys.
OPTIONS = [
    {"is_causal": True},
    {"scale": 0.3},
    {"scale": -0.2, "is_causal": True},
    {"scale": 0, "local_window_size": 40},
    {"local_window_size": (3, 0)},
    {"local_window_size": (None, 5)},
    {"local_window_size": (200, None)},
    {"local_window_size": (300, 150)},
    {"local_window_size": (100, 7), "is_causal": True},
    {"query_seq_lengths": [0, 333]},
    {"key_value_seq_lengths": [130, 0]},
    {"is_causal": True, "first_query_position": -140},
    {"is_causal": True, "first_query_position": [77, -5]},
    {"local_window_size": (2**31 + 9, 2**40), "first_query_position": [2**31 - 1, -(2**31)]},
]


def cotangents_for(query, key, value):
    return (
        normal((*query.shape[:-1], value.shape[-1]), query.dtype, seed=7),
        normal(query.shape[:-1], np.float32, seed=8),
    )


def with_offsets(inputs):
    """The keys share a large vector, and the values a mean, as in trained models."""
    query, key, value = inputs
    offset = normal(key.shape[-1], np.float32, seed=9, spread=30)
    return query, (key + offset).astype(key.dtype), (value + np.float32(3)).astype(value.dtype)


def with_a_sink(inputs, margin=16):
    """At the default scale, the first key's logit is `margin` above what it was."""
    query, key, value = (array.copy() for array in inputs)
    query[..., 0], key[..., 0] = 4, 0
    key[..., :1, :, 0] = margin * query.shape[-1] ** 0.5 / 4
    return query, key, value
