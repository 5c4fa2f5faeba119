"""Dropout's bits as docs/masks.md defines them, one number at a time."""

import jax
import numpy as np


def philox(counter):
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for step in range(7):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        keys = np.uint64(step * 0x9E3779B9 % 2**32), np.uint64(step * 0xBB67AE85 % 2**32)
        a, b = second >> 32 ^ b ^ keys[0], second % 2**32
        c, d = first >> 32 ^ d ^ keys[1], first % 2**32
    return a, b, c, d


def kept_pairs(rng, rate, shape, is_broadcast, first_element=0):
    """bool[*B, N, T, S]"""
    *batch, heads, queries, keys = shape
    element = (first_element + np.arange(np.prod(batch, dtype=int))).reshape(*batch, 1, 1, 1)
    head = np.arange(heads)[:, None, None]
    if is_broadcast:
        element, head = element * 0, head * 0
    seed = philox([head, 0, *np.asarray(jax.random.bits(rng, (2,), np.uint32))])
    groups, row = np.arange(-(-keys // 16)), np.arange(queries)[:, None]
    rest = row, seed[0] ^ element.astype(np.uint64), seed[1]
    words = philox([groups, *rest])
    mixed = (words[0] ^ words[1] ^ words[2] ^ words[3]) * np.uint64(0x9E3779B9) % 2**32
    numbers = (mixed >> 24).astype(np.uint16)[..., None]
    for bit in range(8):
        plane = (words[bit // 2] >> 16 * (bit % 2)).astype(np.uint16)
        numbers = numbers + ((plane[..., None] >> np.arange(16, dtype=np.uint16) & 1) << 8 + bit)
    numbers = numbers.reshape(*numbers.shape[:-2], 16 * len(groups))[..., :keys]
    return numbers < min(round((1 - rate) * 65536), 65535)
