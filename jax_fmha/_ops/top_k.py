"""Finding each query's best keys."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_fmha._ffi import top_k_call
from jax_fmha._jax.operation import Operation
from jax_fmha._jax.sharding import ResultType
from jax_fmha._xla.top_k import TopKInputs, TopKOptions, top_k_keys


class TopK(Operation[TopKInputs, TopKOptions]):
    """Gives `int32[*b, T, k]`."""

    def result_types(self, operands: TopKInputs, options: TopKOptions) -> Sequence[ResultType]:
        return [ResultType((operands.query.shape[-3], options.k), jnp.int32)]

    def unsupported_reason(self, operands: TopKInputs, options: TopKOptions) -> str | None:
        return top_k_call.unsupported_reason(operands, options)

    def has_derivatives(self, operands: TopKInputs) -> bool:
        return False

    def with_xla(self, operands: TopKInputs, options: TopKOptions) -> Sequence[jax.Array]:
        return [top_k_keys(operands, options)]

    def with_kernels(self, operands: TopKInputs, options: TopKOptions) -> Sequence[jax.Array]:
        if options.k == 0 or any(0 in array.shape for array in jax.tree.leaves(operands)):
            return self.with_xla(operands, options)
        return [top_k_call.call_top_k(operands, options)]


top_k = TopK("top_k")
