"""The custom call of attention's forward pass."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fmha._extension import FORWARD_TARGET
from jax_fmha._ffi import attention_call
from jax_fmha._ffi.arrangement import Arrangement
from jax_fmha._ffi.custom_call import Result, custom_call
from jax_fmha._jax.sharding import ResultType
from jax_fmha._problem import Inputs, Options
from jax_fmha._xla.quantization import E4M3

# The GPU may be unknown until the program runs, so these suit any. A plan splits less if it must.
_SLAB_ROWS, _TILE_ROWS = 64, 128
_FEW_TILES = 64
_SPLIT_TILES, _SPLIT_ROWS = 4096, 49152  # The most that scratch holds the states of.
_SHORTEST_PIECE = 128
_MOST_MULTIPROCESSORS = 160
_MOST_KEYS_WITHOUT_TOTALS = 256


def call_forward(inputs: Inputs, options: Options, types: Sequence[ResultType]) -> list[jax.Array]:
    rows, value_size = inputs.query.shape[-3:-1], options.value_size(inputs)
    padded_size = attention_call.padded_size(value_size, inputs)
    dtype = _dtype_to_write(inputs, options)
    arrangement = Arrangement(inputs, inputs.batch_shape)
    may_split = _may_split(inputs, options)
    parts = _parts_to_hold(inputs, options, arrangement) if may_split else 0
    needs_plan = may_split or attention_call.needs_row_table(inputs, options)
    # As in cc/core/plan.h. The portable kernels make a plan in any case.
    sequences = arrangement.shared_size * inputs.sequences
    words = 8 * (sequences + 33) + parts * (4 + rows[1] * (padded_size + 2))
    totals = _room_for_totals(inputs, options, arrangement)
    out_low = [arrangement.result((*rows, padded_size), jnp.bfloat16)] * options.has_out_low
    lse = arrangement.result(rows, jnp.float32)
    results = [arrangement.result((*rows, padded_size), dtype), lse]
    results += [lse] * options.has_low_parts + out_low

    arrays, attributes = attention_call.arguments(
        inputs,
        options,
        arrangement,
        has_lse_low=options.has_low_parts,
        has_out_low=bool(out_low),
    )
    values = custom_call(
        FORWARD_TARGET,
        arrays,
        [*results, arrangement.scratch((words,), jnp.int32), *totals],
        arrangement.split_rank,
        **attributes,
        parts=np.int32(parts if needs_plan else -1),
        has_totals=bool(totals),
    )
    return [
        arrangement.restore(array)[..., : result.shape[-1]].astype(result.dtype)
        for array, result in zip(values, types, strict=False)
    ]


def _dtype_to_write(inputs: Inputs, options: Options) -> DTypeLike:
    """What the kernels cannot write is rounded from float32, and so still only once."""
    is_narrow = inputs.query.dtype.itemsize == 1
    possible = (jnp.float16, jnp.bfloat16) if is_narrow else (inputs.query.dtype,)
    return options.out_dtype if options.out_dtype in (*possible, E4M3) else jnp.float32


def _keys_in_sight(inputs: Inputs, options: Options) -> int:
    """The most that a tile of queries can see."""
    left = attention_call.left_bound(inputs, options)
    if left is None or options.right is None:
        return inputs.keys
    return min(inputs.keys, left + options.right + min(inputs.query.shape[-3], _TILE_ROWS))


def _may_split(inputs: Inputs, options: Options) -> bool:
    """A dense call may with few queries or few tiles, and keys to repay two more launches."""
    if not inputs.is_dense:
        return True
    if options.reproducible:
        return False
    rows, keys = math.prod(inputs.query.shape[-3:-1]), _keys_in_sight(inputs, options)
    tiles = math.prod(inputs.batch_shape) * -(-rows // _TILE_ROWS)
    return (rows <= _SLAB_ROWS and keys >= 1024) or (tiles <= _FEW_TILES and keys >= 2048)


def _parts_to_hold(inputs: Inputs, options: Options, arrangement: Arrangement) -> int:
    """The states of a token's query heads that each element of the split axes makes room for."""
    queries, group_heads = inputs.query.shape[-3:-1]
    pieces = _keys_in_sight(inputs, options) // _SHORTEST_PIECE
    if options.reproducible or pieces < 2:
        return 0
    rows = min(_SPLIT_TILES * queries * group_heads, _SPLIT_ROWS)
    rows_of_one_part = math.prod(arrangement.split_shape) * group_heads
    return min(rows // rows_of_one_part, arrangement.shared_size * queries * pieces)


def _room_for_totals(inputs: Inputs, options: Options, arrangement: Arrangement) -> list[Result]:
    """As in cc/core/forward_choice.h. Partitioning must leave each device a slot for each tile."""
    size = max(inputs.query.shape[-1], options.value_size(inputs))
    has_wide_8_bit_sums = inputs.query.dtype.itemsize == 1 and 128 < size <= 256
    if not has_wide_8_bit_sums or inputs.keys <= _MOST_KEYS_WITHOUT_TOTALS:
        return []
    tiles = arrangement.shared_size * -(-math.prod(inputs.query.shape[-3:-1]) // _TILE_ROWS)
    share = -(-_MOST_MULTIPROCESSORS // math.prod(arrangement.split_shape))
    slots = min(max(tiles, share), _MOST_MULTIPROCESSORS)
    return [arrangement.scratch((slots, _TILE_ROWS * 256), jnp.float32)]
