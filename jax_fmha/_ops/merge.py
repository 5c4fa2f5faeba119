"""Combining attention states."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._extension import MERGE_TARGET
from jax_fmha._ffi.custom_call import Operand, Order, Result, custom_call
from jax_fmha._jax import derivatives
from jax_fmha._jax.operation import Operation
from jax_fmha._jax.sharding import ResultType
from jax_fmha._problem import working_dtype
from jax_fmha._xla import states

MAX_SEPARATE_PARTS = 32
MAX_ROWS = 2 * 10**9


class Parts(NamedTuple):
    """One array of `P` parts, or several arrays of one part each."""

    outs: tuple[jax.Array, ...]  # [*b, P, D]
    lses: tuple[jax.Array, ...]  # [*b, P]; none for a plain sum.
    offsets: jax.Array | None = None  # int32[*b, R + 1]; without them R is 1.
    where: jax.Array | None = None  # bool[*b, 1]; false keeps the first part.

    @property
    def batch_shape(self) -> tuple[int, ...]:
        rank = self.outs[0].ndim - 2
        return np.broadcast_shapes(*(array.shape[:rank] for array in jax.tree.leaves(self)))

    @property
    def groups(self) -> int:
        return 1 if self.offsets is None else self.offsets.shape[-1] - 1


@dataclasses.dataclass(frozen=True)
class MergeOptions:
    inner_rank: int  # The last batch axes, which lie inside the parts in memory.
    out_dtype: np.dtype[Any]
    in_place: bool = False


class Merge(Operation[Parts, MergeOptions]):
    """Gives `out [*b, R, D]`, and `lse [*b, R]` unless it is a plain sum."""

    def result_types(self, operands: Parts, options: MergeOptions) -> Sequence[ResultType]:
        out = ResultType((operands.groups, operands.outs[0].shape[-1]), options.out_dtype)
        return [out, ResultType((operands.groups,), jnp.float32)] if operands.lses else [out]

    def obstacle(self, operands: Parts, options: MergeOptions) -> str | None:
        if np.float64 in (operands.outs[0].dtype, options.out_dtype):
            return "the states are float64, but the kernels take float16, bfloat16 or float32"
        rows = math.prod(operands.batch_shape) * operands.groups
        if rows > MAX_ROWS:
            return f"the result has {rows} rows, but the kernels take at most {MAX_ROWS}"
        return None

    def with_xla(self, operands: Parts, options: MergeOptions) -> Sequence[jax.Array]:
        dtype = working_dtype(operands.outs[0].dtype)
        rank = len(operands.batch_shape)

        def joined(arrays: Sequence[jax.Array]) -> jax.Array:
            return jnp.concatenate([_spanning(operands, each) for each in arrays], rank).astype(
                dtype
            )

        outs, lses = joined(operands.outs), joined(operands.lses) if operands.lses else None
        if operands.offsets is not None:
            results = states.combine_groups(outs, lses, operands.offsets)
        elif operands.where is not None and lses is not None:
            # Hiding the parts as well keeps NaN in them out of the gradients.
            out, lse = states.combine_stacked(outs, jnp.where(operands.where, lses, -jnp.inf))
            results = (
                jnp.where(operands.where[..., None], out, outs[..., :1, :]),
                jnp.where(operands.where, lse, lses[..., :1]),
            )
        else:
            results = states.combine_stacked(outs, lses)
        types = self.result_types(operands, options)
        return [array.astype(each.dtype) for array, each in zip(results, types, strict=True)]

    def with_kernels(self, operands: Parts, options: MergeOptions) -> Sequence[jax.Array]:
        batch_shape = operands.batch_shape
        if 0 in (*batch_shape, operands.groups, *operands.outs[0].shape[-2:]):
            return self.with_xla(operands, options)
        rank = len(batch_shape)
        outer_rank = rank - options.inner_rank

        def order(ndim: int) -> Order:
            return (*range(outer_rank), rank, *range(outer_rank, rank), *range(rank + 1, ndim))

        return custom_call(
            MERGE_TARGET,
            [
                Operand(_spanning(operands, array), order(array.ndim))
                for array in jax.tree.leaves(operands)
            ],
            [
                Result(batch_shape + shape, dtype, order(rank + len(shape)))
                for shape, dtype, _ in self.result_types(operands, options)
            ],
            rank,
            aliases={0: 0, len(operands.outs): 1} if options.in_place else {},
            arrays=np.int32(len(operands.outs)),
            inner_rank=np.int32(options.inner_rank),
            has_lse=bool(operands.lses),
            has_offsets=operands.offsets is not None,
            has_where=operands.where is not None,
        )


def _spanning(parts: Parts, array: jax.Array) -> jax.Array:
    return jnp.broadcast_to(array, parts.batch_shape + array.shape[len(parts.batch_shape) :])


merge = Merge("merge")
# The derivative is elementwise and bound by memory, which XLA's own fusions do well.
derivatives.differentiate_with_xla(merge)
