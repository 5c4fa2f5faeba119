"""Combining attention states."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_fmha._ffi import merge_call
from jax_fmha._jax import derivatives
from jax_fmha._jax.operation import Operation
from jax_fmha._jax.sharding import ResultType
from jax_fmha._problem import MergeOptions, Parts, working_dtype
from jax_fmha._xla import states


class Merge(Operation[Parts, MergeOptions]):
    """Gives `out [*b, R, D]`, and `lse [*b, R]` unless it is a plain sum."""

    def result_types(self, operands: Parts, options: MergeOptions) -> Sequence[ResultType]:
        out = ResultType((operands.groups, operands.outs[0].shape[-1]), options.out_dtype)
        return [out, ResultType((operands.groups,), jnp.float32)] if operands.lses else [out]

    def unsupported_reason(self, operands: Parts, options: MergeOptions) -> str | None:
        return merge_call.unsupported_reason(operands, options)

    def with_xla(self, operands: Parts, options: MergeOptions) -> Sequence[jax.Array]:
        dtype = working_dtype(operands.outs[0].dtype)
        rank = len(operands.batch_shape)

        def joined(arrays: Sequence[jax.Array]) -> jax.Array:
            return jnp.concatenate(list(map(operands.spanning, arrays)), rank).astype(dtype)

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
        if 0 in (*operands.batch_shape, operands.groups, *operands.outs[0].shape[-2:]):
            return self.with_xla(operands, options)
        return merge_call.call_merge(operands, options, self.result_types(operands, options))


merge = Merge("merge")
# The derivative is elementwise and bound by memory, which XLA's own fusions do well.
derivatives.differentiate_with_xla(merge)
