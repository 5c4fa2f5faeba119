"""The attention backward pass."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_fmha._cudnn import attention as cudnn
from jax_fmha._ffi import attention_call, logit_sums, slope_program
from jax_fmha._ffi.backward_call import call_backward
from jax_fmha._ffi.scattered_segments import backward_sorting
from jax_fmha._jax.operation import Operation
from jax_fmha._jax.sharding import ResultType
from jax_fmha._ops.row_gradients import (
    corrected_dlse,
    gradient_of_row_bias,
    sink_terms,
    slope_correction,
)
from jax_fmha._problem import (
    Cotangents,
    Options,
    Request,
    Residuals,
    captured_dtype,
    captured_name,
    working_dtype,
)
from jax_fmha._varying import vary_together
from jax_fmha._xla.attention import attention
from jax_fmha._xla.states import share_of


class Backward(Operation[Cotangents, Request]):
    """Gives the gradients that are asked for. All but `summed_axes` keep their batch axes."""

    def result_types(self, operands: Cotangents, options: Request) -> Sequence[ResultType]:
        def result_type(name: str, summed_axes: tuple[int, ...]) -> ResultType:
            array = operands.inputs.differentiable[name]
            dtype = working_dtype(operands.inputs.query.dtype) if name == "bias" else array.dtype
            if name in map(captured_name, options.captured):
                dtype = captured_dtype(dtype)
            return ResultType(array.shape[operands.inputs.batch_rank :], dtype, summed_axes)

        of_rows = ResultType(operands.saved.lse.shape[-2:], jnp.dtype(jnp.float32))
        gradients = map(result_type, options.names, options.summed_axes)
        return [*gradients, *(of_rows for _ in options.row_sums)]

    def unsupported_reason(self, operands: Cotangents, options: Request) -> str | None:
        inputs, own = operands.inputs, options.options
        reason = attention_call.unsupported_reason(inputs, own, options.captured)
        if reason is None and "slopes" in options.names:
            return slope_program.unsupported_reason(inputs, own, operands.batch_shape)
        if reason is None and options.corrects_delta:
            return logit_sums.unsupported_reason(operands, options)
        return reason

    def unread_by_xla(self, operands: Cotangents, options: Request) -> Any:
        return None if options.is_part else operands.saved

    def with_xla(self, operands: Cotangents, options: Request) -> Sequence[jax.Array]:
        inputs, batch_shape = operands.inputs, operands.batch_shape
        dtype = working_dtype(inputs.query.dtype) if options.is_part else options.options.out_dtype
        own_options = dataclasses.replace(
            options.options, out_dtype=dtype, has_low_parts=options.is_part
        )

        def spanning(array: jax.Array) -> jax.Array:
            return jnp.broadcast_to(array, batch_shape + array.shape[len(batch_shape) :])

        def attend(*changes: jax.Array) -> tuple[jax.Array, ...]:
            named = zip(options.names, changes, strict=True)
            arrays = inputs.differentiable
            changed = {name: arrays[name].astype(each.dtype) + each for name, each in named}
            state = attention(inputs.with_arrays(changed), own_options)
            return jax.tree.map(spanning, state)

        def share(state: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
            return share_of(Residuals(*state), operands.saved)

        # Differentiating by what is added gives each gradient its own shape, not the input's.
        zeros = [
            jnp.zeros(result.along_batch(batch_shape, 1) + result.shape, result.dtype)
            for result in self.result_types(operands, options)[: len(options.names)]
        ]
        *zeros, _ = vary_together(*zeros, inputs.query)
        _, pull_back = jax.vjp(attend, *zeros)
        dlse = operands.dlse
        dlse = jnp.zeros_like(operands.saved.lse) if dlse is None else dlse
        cotangents = spanning(operands.dout.astype(dtype)), spanning(dlse)
        if options.is_part:
            # Not the state that `vjp` gave, whose own derivative would keep every block's P.
            (cotangents,) = jax.vjp(share, attend(*zeros))[1](cotangents)
        gradients = pull_back(cotangents)
        row_sums = _row_sums(operands, own_options) if options.row_sums else []
        return [*gradients, *(spanning(each.astype(jnp.float32)) for each in row_sums)]

    def with_cudnn(
        self,
        operands: Cotangents,
        options: Request,
        with_kernels: Callable[..., Sequence[jax.Array]],
    ) -> Sequence[jax.Array]:
        if cudnn.takes_backward(operands, options):
            return cudnn.backward(operands, options, with_kernels)
        return with_kernels(operands, options)

    def with_kernels(self, operands: Cotangents, options: Request) -> Sequence[jax.Array]:
        if attention_call.is_empty(operands.inputs, operands.batch_shape):
            return self.with_xla(operands, options)
        gradients = backward_sorting(call_backward, operands, options)
        if options.corrects_delta and not options.is_part:
            corrected = operands._replace(dlse=corrected_dlse(operands, gradients))
            gradients = call_backward(corrected, options)
        if "slopes" in options.names and not options.is_part:
            gradients["slopes"] += slope_correction(operands, gradients)
        if "sinks" in options.names:
            gradients["sinks"] = sink_terms(operands).sum(-2)
        if "bias" in options.names and "bias" not in gradients:
            gradients["bias"] = gradient_of_row_bias(operands, options)
        types = zip(
            options.names + options.row_sums, self.result_types(operands, options), strict=True
        )
        return [gradients[name].astype(result.dtype) for name, result in types]


def _row_sums(operands: Cotangents, options: Options) -> list[jax.Array]:
    """A part's `ROW_SUMS`, in plain JAX. There are distances only with slopes."""
    inputs = operands.inputs
    state, (_, lse_change, _) = jax.jvp(
        lambda slopes: attention(inputs._replace(slopes=slopes), options),
        (inputs.slopes,),
        (jax.tree.map(jnp.ones_like, inputs.slopes),),
    )
    difference, share = share_of(Residuals(*state), operands.saved)
    sums = (difference * operands.dout.astype(difference.dtype)).sum(-1)
    if operands.dlse is not None:
        sums += share * operands.dlse
    return [sums] if inputs.slopes is None else [sums, -share * lse_change]


backward = Backward("backward")
