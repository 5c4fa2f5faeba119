"""Mask functions that several tests share, and their values by brute force."""

import jax
import jax.numpy as jnp
import numpy as np


def causal(b, h, q, kv):
    return q >= kv


def stripes(b, h, q, kv):
    """Every block is partial."""
    return (q + 2 * kv) % 5 != 0


def documents(ids):
    return lambda b, h, q, kv: (ids[b, q] == ids[b, kv]) & (q >= kv)


def document_ids(seed, batch, tokens):
    return np.sort(np.random.default_rng(seed).integers(0, 4, (batch, tokens), np.int32))


def brute_force(mask_mod, queries, keys, batch=1, heads=1, first=0):
    for axis in reversed(range(4)):
        mask_mod = jax.vmap(mask_mod, [0 if each == axis else None for each in range(4)])
    b, h, q, kv = (np.arange(size, dtype=np.int32) for size in (batch, heads, queries, keys))
    return np.asarray(jax.jit(mask_mod)(b, h, q + np.int32(first), kv))


def by_block(visible):
    """Whether all, and whether any, of each block's pairs are visible."""
    found = []
    for reduce in (np.logical_and.reduceat, np.logical_or.reduceat):
        by_rows = reduce(visible, range(0, visible.shape[-2], 128), -2)
        found.append(reduce(by_rows, range(0, visible.shape[-1], 128), -1))
    return found


def unpacked(found, queries, keys):
    """Reads `Blocks` as the kernels do."""
    table, words = map(np.asarray, found)
    assert table.max() < 2 + words.shape[-3]
    bits = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, bitorder="little")
    row, key = np.ogrid[:queries, :keys]
    visible = np.empty((*table.shape[:-2], queries, keys), bool)
    for index in np.ndindex(table.shape[:-2]):
        height, width = table.shape[-2:]
        entry = table[index][np.minimum(row // 128, height - 1), np.minimum(key // 128, width - 1)]
        in_block = np.minimum(row % 128, bits.shape[-2] - 1), key % 128
        bit = bits[index][np.maximum(entry - 2, 0), *in_block]
        visible[index] = np.where(entry < 2, entry, bit)
    return visible


def assert_is(mask, expected):
    """Also that no block is called partial that is not."""
    np.testing.assert_array_equal(mask.to_dense(), expected, strict=True)
    table = np.asarray(mask._blocks.table)
    np.testing.assert_array_equal([table == 1, table != 0], by_block(expected))


def held(values):
    array = np.asarray(values)
    return jnp.asarray(array, jnp.int32 if array.dtype.kind == "i" else None)
