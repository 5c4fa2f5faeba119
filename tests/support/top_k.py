"""Inputs for the indexer, and its reference in NumPy's float64."""

import jax.numpy as jnp
import numpy as np

from jax_fmha import Quantized

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def whole(shape, dtype, seed, largest=2):
    """Small integers, whose scores are exact in any order of summation, and often tie."""
    return np.random.default_rng(seed).integers(-largest, largest + 1, shape).astype(dtype)


def powers(shape, seed):
    """Scales that keep scores exact."""
    return np.random.default_rng(seed).choice(np.float32([-2, -0.5, 0, 0.5, 1, 1, 2]), shape)


def whole_inputs(rows, keys, heads=3, size=16, types=(jnp.bfloat16,) * 2):
    """`rows` and `keys` are the axes before the heads and before the head size."""
    return (
        whole((*rows, heads, size), types[0], 1),
        whole((*keys, size), types[1], 2),
        whole((*rows, heads), np.float32, 3),
    )


def widened(array):
    return np.asarray(array.dequantize() if isinstance(array, Quantized) else array, np.float64)


def scores_of(query, key, weights):
    products = widened(query) @ widened(key).mT[..., None, :, :]
    return (widened(weights)[..., None] * np.maximum(products, 0)).sum(-2)


def visible_counts(shape, is_causal=True, first_query_position=0, key_value_seq_lengths=None):
    *batch, queries, keys = shape
    lengths = keys if key_value_seq_lengths is None else key_value_seq_lengths
    counts = np.clip(np.asarray(lengths, np.int64), 0, keys)[..., None]
    if is_causal:
        positions = np.asarray(first_query_position, np.int64)[..., None] + np.arange(queries)
        counts = np.clip(positions + 1, 0, counts)
    return np.broadcast_to(counts, (*batch, queries))


def reference(query, key, weights, k, **options):
    scores = scores_of(query, key, weights)
    counts = visible_counts(scores.shape, **options)
    out = np.full((*counts.shape, k), -1, np.int32)
    for row in np.ndindex(counts.shape):
        own = scores[row][: counts[row]]
        best = np.lexsort((-np.nan_to_num(own), ~np.isnan(own)))[:k]
        out[row][: best.size] = np.sort(best)
    return out


def paged_reference(query, pool, weights, k, table, lengths, offsets=None, is_causal=True):
    query, pool, shape = widened(query), widened(pool), weights.shape[:-1]
    query, weights = query.reshape(-1, *query.shape[-2:]), weights.reshape(-1, weights.shape[-1])
    if offsets is None:
        offsets = np.arange(len(table) + 1) * (len(query) // len(table))
    pages = len(pool)
    pool = np.concatenate([pool, np.full((1, *pool.shape[1:]), np.nan)])
    out = np.full((len(query), k), -1, np.int32)
    for row, length, begin, end in zip(table, lengths, offsets, offsets[1:], strict=False):
        key = pool[np.where((row >= 0) & (row < pages), row, pages)].reshape(-1, pool.shape[-1])
        out[begin:end] = reference(
            *(query[begin:end], key[:length], weights[begin:end], k),
            is_causal=is_causal,
            first_query_position=length - (end - begin),
        )
    return out.reshape(*shape, k)


def page_table(lengths, page_size):
    """Shuffled pages with -1 for the dead entries, and the size of a pool that holds them."""
    counts = -(-np.asarray(lengths) // page_size)
    is_live = np.arange(counts.max() + 1) < counts[:, None]
    table = np.full(is_live.shape, -1, np.int32)
    table[is_live] = np.random.default_rng(0).permutation(counts.sum())
    return table, int(counts.sum())


def assert_only_near_ties_differ(out, scores, counts, tolerance):
    for row in np.ndindex(counts.shape):
        own, count = scores[row][: counts[row]], min(counts[row], out.shape[-1])
        taken = out[row][:count]
        assert (out[row][count:] == -1).all()
        assert (np.diff(taken, prepend=-1) > 0).all()
        if count < own.size:
            assert np.delete(own, taken).max() - own[taken].min() <= tolerance * np.abs(own).max()
