"""The attention forward pass."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._cudnn import attention as cudnn
from jax_fmha._ffi import attention_call
from jax_fmha._ffi.forward_call import call_forward
from jax_fmha._ffi.rounds import forward_rounds
from jax_fmha._ffi.scattered_segments import forward_sorting
from jax_fmha._jax.operation import Operation
from jax_fmha._jax.sharding import ResultType
from jax_fmha._ops.one_key_head import by_query_heads
from jax_fmha._problem import Blocks, Inputs, Options, is_by_row
from jax_fmha._xla.attention import attention
from jax_fmha._xla.paged import paged_attention
from jax_fmha._xla.quantization import E4M3, rounded


class Forward(Operation[Inputs, Options]):
    """Gives `out [*b, T, G, Dv]` and `lse [*b, T, G]`, or with low parts all of `Residuals`.

    Any `max_logit [*b, G]` comes last.
    """

    def result_types(self, operands: Inputs, options: Options) -> Sequence[ResultType]:
        rows = operands.query.shape[-3:-1]
        out = ResultType((*rows, options.value_size(operands)), options.out_dtype)
        lse = ResultType(rows, jnp.float32)
        out_low = [out._replace(dtype=jnp.bfloat16)] * options.has_out_low
        max_logit = [ResultType(rows[1:], jnp.float32)] * options.has_max_logit
        return [out, lse, *[lse] * options.has_low_parts, *out_low, *max_logit]

    def unsupported_reason(self, operands: Inputs, options: Options) -> str | None:
        return attention_call.unsupported_reason(operands, options)

    def has_derivatives(self, operands: Inputs) -> bool:
        return operands.page_table is None

    def with_xla(self, operands: Inputs, options: Options) -> Sequence[jax.Array]:
        attend = attention if operands.page_table is None else paged_attention
        if options.out_dtype != E4M3:
            results = list(attend(operands, options))
            if options.has_out_low:  # This form's backward pass works the output out again.
                results.insert(3, jnp.zeros_like(results[0], jnp.bfloat16))
            return results
        wide = dataclasses.replace(options, out_dtype=np.dtype(np.float32))
        out, *others = attend(operands, wide)
        if operands.out_scales is not None:
            out = out / operands.out_scales[..., None, :, None].astype(out.dtype)
        return rounded(out, E4M3), *others

    def with_cudnn(
        self, operands: Inputs, options: Options, with_kernels: Callable[..., Sequence[jax.Array]]
    ) -> Sequence[jax.Array]:
        attend = cudnn.forward if cudnn.takes_forward(operands, options) else with_kernels
        return attend(operands, options)

    def with_partitioned_kernels(self, operands: Inputs, options: Options) -> Sequence[jax.Array]:
        return by_query_heads(self.with_kernels, operands, options)

    def with_kernels(self, operands: Inputs, options: Options) -> Sequence[jax.Array]:
        if attention_call.is_empty(operands, operands.batch_shape):
            return Forward.with_xla(self, operands, options)  # Not what a subclass adds to it.
        operands = _with_a_pool_for_all_scales(operands)
        if operands.key_indices is not None:  # Its masks take no rounds.
            return call_forward(operands, options, None, forward.result_types(operands, options))

        def call(inputs: Inputs, options: Options, blocks: Blocks | None) -> Sequence[jax.Array]:
            return call_forward(inputs, options, blocks, self.result_types(inputs, options))

        return forward_sorting(functools.partial(forward_rounds, call), operands, options)


def _with_a_pool_for_all_scales(inputs: Inputs) -> Inputs:
    """The kernels find a token's scale where they find its row, but `vmap` may map only one."""
    rank = inputs.batch_rank
    for name in ("key", "value"):
        pool, scales = getattr(inputs, name), getattr(inputs, f"{name}_scales")
        if is_by_row(scales):
            batch = jnp.broadcast_shapes(pool.shape[:rank], scales.values.shape[:rank])
            both = {name: pool, f"{name}_scales": scales}
            inputs = inputs._replace(**jax.tree.map(functools.partial(_spanning, batch), both))
    return inputs


def _spanning(batch: tuple[int, ...], array: jax.Array) -> jax.Array:
    return jnp.broadcast_to(array, batch + array.shape[len(batch) :])


forward = Forward("forward")
