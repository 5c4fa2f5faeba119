"""Dropout's random bits, the same as those of cc/core/dropout.h."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._integers import ceil_div
from jax_fmha._problem import Inputs, Options
from jax_fmha._xla.resizing import truncated_to
from jax_fmha._xla.visibility import Rows

_GROUP_KEYS = 16
_ROUNDS = 7
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_HASH_FACTOR = 0x9E3779B9


def _high_product(words: jax.Array, factor: int) -> jax.Array:
    """The upper half of a 64-bit product, without 64-bit integers."""
    low, high = words & 0xFFFF, words >> 16
    low_factor, high_factor = np.uint32(factor & 0xFFFF), np.uint32(factor >> 16)
    middle = high * low_factor + (low * low_factor >> 16)
    return high * high_factor + (middle >> 16) + ((middle & 0xFFFF) + low * high_factor >> 16)


def philox(counter: Sequence[jax.Array]) -> list[jax.Array]:
    """Philox4x32-7 (Salmon et al., 2011) with a key of zero, on four uint32 arrays."""

    def one_round(words: list[jax.Array], key: jax.Array) -> tuple[list[jax.Array], None]:
        return [
            _high_product(words[2], _MULTIPLIERS[1]) ^ words[1] ^ key[0],
            words[2] * np.uint32(_MULTIPLIERS[1]),
            _high_product(words[0], _MULTIPLIERS[0]) ^ words[3] ^ key[1],
            words[0] * np.uint32(_MULTIPLIERS[0]),
        ], None

    # Each word takes on the shape, sharding and varying axes of all, which the loop must keep.
    nothing = (counter[0] | counter[1] | counter[2] | counter[3]) & 0
    keys = np.outer(np.arange(_ROUNDS), _KEY_STEPS).astype(np.uint32)
    # Unrolled, XLA fuses the rounds into an expression that grows exponentially.
    return jax.lax.scan(one_round, [word | nothing for word in counter], jnp.asarray(keys))[0]


def head_seeds(rng: jax.Array, batch: tuple[int, ...], heads: int, is_broadcast: bool) -> jax.Array:
    """`uint32[*B, N, 2]`. They are data, so each device sees its own however they are sharded."""
    first, second = jax.random.bits(rng, (2,), jnp.uint32)
    head = jnp.zeros(heads, jnp.uint32) if is_broadcast else jnp.arange(heads, dtype=jnp.uint32)
    words = philox([head, jnp.uint32(0), first, second])
    seeds = jnp.stack(words[:2], -1).reshape(*[1] * len(batch), heads, 2)
    if is_broadcast:
        return seeds
    element = jnp.arange(math.prod(batch), dtype=jnp.uint32).reshape(*batch, 1)
    return seeds ^ jnp.stack([element, jnp.zeros_like(element)], -1)


class Counters(NamedTuple):
    """Where each row's bits come from, as `int32[*b, T]`."""

    first_key: jax.Array  # The key whose counter is 0.
    row: jax.Array
    stream: jax.Array


def counters_of(inputs: Inputs, options: Options, rows: Rows) -> Counters:
    has_streams = options.dropout is not None and not options.dropout.is_broadcast
    stream = rows.sequence if has_streams else jnp.zeros_like(rows.index)
    if (offsets := inputs.dropout_offsets) is None:
        return Counters(rows.first_key, rows.index, stream)
    return Counters(rows.first_key - offsets[..., 1:], rows.index + offsets[..., :1], stream)


def kept_pairs(
    seeds: jax.Array,
    stream: jax.Array,
    row: jax.Array,
    first_column: jax.Array,
    columns: int,
    threshold: int,
) -> jax.Array:
    """`bool[*b, T, G, columns]`, from `seeds [*b, G, 2]` and the rest as `int32[*b, T]`."""
    stream, row, first_column = (each[..., None, None] for each in (stream, row, first_column))

    def counting(count: int) -> jax.Array:
        return jnp.arange(count, dtype=jnp.int32).reshape(*[1] * (row.ndim - 1), count)

    groups = first_column // _GROUP_KEYS + counting(ceil_div(columns, _GROUP_KEYS) + 1)
    seeds = seeds[..., None, :, :]
    rest = row.astype(jnp.uint32), seeds[..., :1] ^ stream.astype(jnp.uint32), seeds[..., 1:]
    words = philox([groups.astype(jnp.uint32), *rest])
    # The numbers of 16 keys are compared from their shared low byte up. Half-word h holds bit h of
    # all their high bytes.
    low_byte = (words[0] ^ words[1] ^ words[2] ^ words[3]) * np.uint32(_HASH_FACTOR) >> 24
    is_less = (low_byte < threshold % 256).astype(jnp.uint32) * 0xFFFF
    for bit in range(8):
        is_zero = ~(words[bit // 2] >> bit % 2 * 16)
        is_less = is_zero | is_less if threshold >> 8 + bit & 1 else is_zero & is_less
    shift = (first_column % _GROUP_KEYS).astype(jnp.uint32)
    aligned = (is_less[..., :-1] & 0xFFFF | is_less[..., 1:] << 16) >> shift
    bits = aligned[..., None] >> counting(_GROUP_KEYS)[None].astype(jnp.uint32) & 1
    return truncated_to(jax.lax.collapse(bits, bits.ndim - 2), -1, columns) == 1
