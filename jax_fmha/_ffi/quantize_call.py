"""The kernel that does what `quantize_rows` does in plain JAX, and reads its input once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fmha._extension import QUANTIZE_TARGET
from jax_fmha._ffi.custom_call import Operand, Order, Result, custom_call
from jax_fmha._integers import ceil_div
from jax_fmha._xla import quantization
from jax_fmha._xla.quantization import Rounded, Unrounded

TILE_TOKENS = 128
MAX_SIZE = 256
_LANE_COLUMNS = 8


def quantize_rows(rows: Unrounded, dtype: DTypeLike, block_tokens: int, head_rank: int) -> Rounded:
    """`block_tokens` is 1 or `TILE_TOKENS`. In memory, the last `head_rank` batch axes follow T."""
    *_, tokens, size = rows.values.shape
    rank = rows.values.ndim - 2
    batch = jnp.broadcast_shapes(*(array.shape[:rank] for array in jax.tree.leaves(rows)))
    if 0 in (*batch, tokens, size):
        return quantization.quantize_rows(rows, dtype, block_tokens)
    outer_rank, padding = rank - head_rank, -size % _LANE_COLUMNS
    by_token: Order = (*range(outer_rank), rank, *range(outer_rank, rank))
    by_head: Order = tuple(range(rank + 1))

    def operand(array: jax.Array | None, order: Order, is_padded: bool = False) -> list[Operand]:
        if array is None:
            return []
        if is_padded and padding:
            array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, padding)])
        return [Operand(jnp.broadcast_to(array, batch + array.shape[rank:]), order)]

    def floats(count: int, exists: bool) -> list[Result]:
        return [Result((*batch, count), jnp.float32, by_token)] * exists

    values, *others = custom_call(
        QUANTIZE_TARGET,
        [
            *operand(rows.values, (*by_token, rank + 1), True),
            *operand(rows.is_live, by_token),
            *operand(rows.offsets, by_head, True),
            *operand(rows.scales, by_head),
            *operand(rows.directions, by_head, True),
        ],
        [
            Result((*batch, tokens, size + padding), dtype, (*by_token, rank + 1)),
            *floats(ceil_div(tokens, block_tokens), rows.scales is None),
            *floats(tokens, rows.directions is not None),
        ],
        rank,
        inner_rank=np.int32(head_rank),
        block_tokens=np.int32(block_tokens if rows.scales is None else 0),
        has_is_live=rows.is_live is not None,
        has_offsets=rows.offsets is not None,
        has_directions=rows.directions is not None,
    )
    return Rounded(
        values[..., :size],
        others[0] if rows.scales is None else rows.scales,
        None if rows.directions is None else others[-1],
    )
