"""The custom call that merges or sums attention states."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jax_fmha._extension import MERGE_TARGET
from jax_fmha._ffi.custom_call import Operand, Order, Result, custom_call
from jax_fmha._integers import exceeds
from jax_fmha._jax.sharding import ResultType
from jax_fmha._problem import MergeOptions, Parts

MAX_SEPARATE_PARTS = 32
MAX_ROWS = 2 * 10**9


def unsupported_reason(operands: Parts, options: MergeOptions) -> str | None:
    if np.float64 in (operands.outs[0].dtype, options.out_dtype):
        return "the states are float64, but the kernels take float16, bfloat16 or float32"
    rows = math.prod(operands.batch_shape) * operands.groups
    if exceeds(rows, MAX_ROWS):
        return f"the result has {rows} rows, but the kernels take at most {MAX_ROWS}"
    return None


def call_merge(
    operands: Parts, options: MergeOptions, types: Sequence[ResultType]
) -> list[jax.Array]:
    batch_shape = operands.batch_shape
    rank = len(batch_shape)
    outer_rank = rank - options.inner_rank

    def order(ndim: int) -> Order:
        return (*range(outer_rank), rank, *range(outer_rank, rank), *range(rank + 1, ndim))

    return custom_call(
        MERGE_TARGET,
        [
            Operand(operands.spanning(array), order(array.ndim))
            for array in jax.tree.leaves(operands)
        ],
        [Result(batch_shape + shape, dtype, order(rank + len(shape))) for shape, dtype, _ in types],
        rank,
        aliases={0: 0, len(operands.outs): 1} if options.in_place else {},
        arrays=np.int32(len(operands.outs)),
        inner_rank=np.int32(options.inner_rank),
        has_lse=bool(operands.lses),
        has_offsets=operands.offsets is not None,
        has_where=operands.where is not None,
    )
