"""Differentiates attention.

The forward pass's derivative is a linear operation, `tangent`, whose transpose is the backward
pass. Their own derivatives are those of their plain-JAX forms.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from jax_fmha._jax.derivatives import summed_to, unless_zero
from jax_fmha._jax.higher_order import differentiate_lazily
from jax_fmha._jax.operation import Call
from jax_fmha._ops.backward import backward
from jax_fmha._ops.forward import forward
from jax_fmha._ops.tangent import Tangents, part_tangent, tangent
from jax_fmha._problem import Cotangents, Options, Request, Residuals, working_dtype

RESIDUAL_NAME = "jax_fmha_residuals"
"""The `checkpoint_name` of what the backward pass needs of the output and `lse`."""


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call[Options]
) -> tuple[Sequence[jax.Array], Sequence[Any]]:
    moving = call.tree.unflatten(map(unless_zero, tangents)).differentiable
    inputs, dtype = call.tree.unflatten(primals), call.options.out_dtype
    # The kernels round to no other 16-bit type than their inputs'. With dropout's factor even a
    # lone value rounds, and its low part would then be too coarse.
    is_narrow = dtype == inputs.query.dtype and call.options.dropout is None
    saved_dtype = dtype if is_narrow or call.options.has_low_parts else working_dtype(dtype)
    options = dataclasses.replace(call.options, out_dtype=saved_dtype, has_low_parts=True)
    results = forward.primitive.bind(*primals, call=dataclasses.replace(call, options=options))
    results, max_logit = options.without_max_logit(results)
    saved = Residuals(*(checkpoint_name(result, RESIDUAL_NAME) for result in results))
    operands = Tangents(inputs, saved, moving)
    options = dataclasses.replace(call.options, has_low_parts=False, has_max_logit=False)
    changes = tangent(operands, options, call.batch_rank, call.implementation)
    # An outer derivative meets the call that an inner one made, and shares its residuals.
    constants = [*jax.tree.leaves(saved[2:]) * call.options.has_low_parts, *max_logit]
    zeros = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in constants]
    return [saved.out.astype(dtype), saved.lse, *constants], [*changes, *zeros]


def _transpose(cotangents: Sequence[Any], *leaves: Any, call: Call[Options]) -> list[Any]:
    inputs, saved, moving = call.tree.unflatten(leaves)
    dout, dlse = map(unless_zero, cotangents)
    if dout is None and dlse is None:
        return [None] * len(leaves)
    if dout is None:
        dout = ad.instantiate_zeros(cotangents[0])
    operands = Cotangents(inputs, saved, dout, dlse)
    wanted = {name: each.aval for name, each in moving.items() if ad.is_undefined_primal(each)}
    shapes = {name: aval.shape[: call.batch_rank] for name, aval in wanted.items()}
    request = Request.for_shapes(call.options, shapes)
    results = backward(operands, request, call.batch_rank, call.implementation)
    gradients = dict(zip(wanted, results, strict=True))

    # Dictionaries flatten in the order of their keys, and `moving` comes last.
    return [None] * (len(leaves) - len(moving)) + [
        summed_to(gradients[name], wanted[name]) if name in wanted else None
        for name in sorted(moving)
    ]


for _operation in (tangent, part_tangent, backward):
    differentiate_lazily(_operation)
ad.primitive_jvps[forward.primitive] = _jvp
ad.primitive_transposes[tangent.primitive] = _transpose
