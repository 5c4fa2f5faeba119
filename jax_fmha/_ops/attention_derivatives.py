"""Differentiates attention.

The forward pass's derivative is a linear operation, `tangent`, whose transpose is the backward
pass. Their own derivatives are those of their plain-JAX forms.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from jax_fmha._jax.derivatives import summed_to, tangents_of, unless_zero
from jax_fmha._jax.higher_order import differentiate_lazily
from jax_fmha._jax.operation import Call, Operation
from jax_fmha._jax.sharding import ResultType
from jax_fmha._ops.backward import backward
from jax_fmha._ops.forward import forward
from jax_fmha._problem import Cotangents, Inputs, Options, Request, Residuals, working_dtype
from jax_fmha._xla.attention import attention
from jax_fmha._xla.states import share_of

RESIDUAL_NAME = "jax_fmha_residuals"
"""The `checkpoint_name` of what the backward pass needs of the output and `lse`."""


class Tangents(NamedTuple):
    inputs: Inputs
    saved: Residuals
    moving: dict[str, jax.Array]  # The tangents that are not zero, by the inputs' names.


class Tangent(Operation[Tangents, Options]):
    """Gives the tangents of `out` and `lse`."""

    def result_types(self, operands: Tangents, options: Options) -> Sequence[ResultType]:
        return forward.result_types(operands.inputs, options)

    def unsupported_reason(self, operands: Tangents, options: Options) -> str | None:
        return "the kernels have no forward-mode derivative"

    def with_xla(self, operands: Tangents, options: Options) -> Sequence[jax.Array]:
        inputs, rank = operands.inputs, operands.inputs.batch_rank
        batch_shape = jnp.broadcast_shapes(
            *(each.shape[:rank] for each in jax.tree.leaves(operands))
        )

        def spanning(array: jax.Array) -> jax.Array:
            return jnp.broadcast_to(array, batch_shape + array.shape[rank:])

        def attend(*arrays: Any) -> list[jax.Array]:
            moved = inputs.with_arrays(dict(zip(operands.moving, arrays, strict=True)))
            return list(map(spanning, self.state(moved, operands.saved, options)))

        pairs = [
            jnp.broadcast_arrays(inputs.differentiable[name], moving)
            for name, moving in operands.moving.items()
        ]
        return tangents_of(attend, *zip(*pairs, strict=True))

    def state(self, inputs: Inputs, saved: Residuals, options: Options) -> Sequence[jax.Array]:
        """What it is the tangent of."""
        return attention(inputs, options)

    def unread_by_xla(self, operands: Tangents, options: Options) -> Any:
        return operands.saved


class PartTangent(Tangent):
    """The residuals are of more keys than the inputs hold. The parts' results add up.

    The kernels need not know: with P from the whole's `lse`, their sums over keys are the part's.
    """

    def state(self, inputs: Inputs, saved: Residuals, options: Options) -> Sequence[jax.Array]:
        part = attention(inputs, dataclasses.replace(options, has_low_parts=True))
        return share_of(Residuals(*part), saved)

    def unread_by_xla(self, operands: Tangents, options: Options) -> Any:
        return None


tangent, part_tangent = Tangent("tangent"), PartTangent("part_tangent")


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
    saved = Residuals(*(checkpoint_name(result, RESIDUAL_NAME) for result in results))
    operands = Tangents(inputs, saved, moving)
    options = dataclasses.replace(call.options, has_low_parts=False)
    changes = tangent(operands, options, call.batch_rank, call.implementation)
    # An outer derivative meets the call that an inner one made, and shares its residuals.
    lows = jax.tree.leaves(saved[2:]) if call.options.has_low_parts else []
    zeros = [ad.Zero(jax.typeof(low).to_tangent_aval()) for low in lows]
    return [saved.out.astype(dtype), saved.lse, *lows], [*changes, *zeros]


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
