"""A small call with a `score_mod` and a `mask_mod`, and its dense formula."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from tests.support.inputs import attention_inputs, normal

HEADS, TOKENS, REACH = 4, 48, 8
TABLE = normal((HEADS, 2 * REACH + 1), np.float32, seed=11)
DOCUMENTS = np.int32([np.arange(TOKENS) // 20, np.arange(TOKENS) // 7])


def relative(table, score, b, h, q, k):
    return score + table[h, jnp.clip(q - k, -REACH, REACH) + REACH]


def in_document(ids, b, h, q, k):
    return (ids[b, q] == ids[b, k]) & (q - k != h + 1)


def striped(b, h, q, k):
    return (q + 2 * k) % 5 != 0


FUNCTIONS = {"score_mod": Partial(relative, TABLE), "mask_mod": Partial(in_document, DOCUMENTS)}


def small_inputs(batch=(2,), heads=(HEADS, 2), dtype=jnp.bfloat16):
    return attention_inputs(batch, TOKENS, heads=heads, dtype=dtype)


def on_all_pairs(function, batch, heads, queries, keys, *scores):
    indices = jnp.indices((batch, heads, queries, keys), jnp.int32)
    return jnp.vectorize(function)(*scores, *indices)


def dense_weights(query, key, score_mod, mask_mod):
    key = jnp.repeat(key, query.shape[2] // key.shape[2], 2)
    scores = jnp.einsum("btnd,bsnd->bnts", query, key, precision="highest")
    logits = on_all_pairs(score_mod, *scores.shape, scores * query.shape[-1] ** -0.5)
    return jax.nn.softmax(logits, where=on_all_pairs(mask_mod, *scores.shape))


def dense(query, key, value, score_mod, mask_mod):
    """With the whole matrix, which JAX can differentiate in any way."""
    value = jnp.repeat(value, query.shape[2] // value.shape[2], 2)
    weights = dense_weights(query, key, score_mod, mask_mod)
    return jnp.einsum("bnts,bsnd->btnd", weights, value, precision="highest")


def assert_close(actual, expected, tolerance=1e-5):
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert not np.isnan(one).any()
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * np.abs(other).max())
