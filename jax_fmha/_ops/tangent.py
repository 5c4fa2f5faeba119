"""Attention in forward mode: the tangents of its results."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._ffi import attention_call
from jax_fmha._ffi.forward_call import call_forward, call_tangent
from jax_fmha._ffi.rounds import backward_rounds
from jax_fmha._jax.derivatives import tangents_of
from jax_fmha._jax.operation import Operation
from jax_fmha._jax.sharding import ResultType
from jax_fmha._ops.forward import forward
from jax_fmha._problem import Blocks, Inputs, Options, Residuals
from jax_fmha._xla.attention import attention
from jax_fmha._xla.states import share_of

_ON_KERNELS = ("query", "key", "value")


class Tangents(NamedTuple):
    inputs: Inputs
    saved: Residuals
    moving: dict[str, jax.Array]  # The tangents that are not zero, by the inputs' names.

    @property
    def batch_shape(self) -> tuple[int, ...]:
        rank = self.inputs.batch_rank
        return jnp.broadcast_shapes(*(each.shape[:rank] for each in jax.tree.leaves(self)))


class Tangent(Operation[Tangents, Options]):
    """Gives the tangents of `out` and `lse`."""

    is_part = False

    def result_types(self, operands: Tangents, options: Options) -> Sequence[ResultType]:
        return forward.result_types(operands.inputs, options)

    def unsupported_reason(self, operands: Tangents, options: Options) -> str | None:
        if operands.inputs.key_indices is not None:
            return "the kernels for key_indices have no forward mode"
        if others := [name for name in operands.moving if name not in _ON_KERNELS]:
            name = "what score_mod closes over" if others[0].startswith("score_") else others[0]
            name = "alibi_slopes" if name == "slopes" else name
            return f"{name} has a tangent, but the kernels take only those of query, key and value"
        return attention_call.unsupported_reason(operands.inputs, options, ())

    def with_kernels(self, operands: Tangents, options: Options) -> Sequence[jax.Array]:
        if attention_call.is_empty(operands.inputs, operands.batch_shape):
            return self.with_xla(operands, options)
        pairs = {}
        for name in _ON_KERNELS:
            primal = getattr(operands.inputs, name)
            moving = operands.moving.get(name, jnp.zeros_like(primal))
            pairs[name] = jnp.broadcast_arrays(primal, moving)
        inputs, tangents = (
            operands.inputs.with_arrays({name: pair[index] for name, pair in pairs.items()})
            for index in range(2)
        )

        def call(blocks: Blocks | None, is_round: bool) -> dict[str, jax.Array]:
            if is_round or self.is_part:
                out, lse = _of_part(inputs, tangents, operands.saved, options, blocks)
            else:
                out, lse = call_tangent(inputs, tangents, options, blocks)
            return {"out": out, "lse": lse}

        sums = backward_rounds(call, inputs, options)
        return [
            jnp.broadcast_to(sums[name], operands.batch_shape + result.shape).astype(result.dtype)
            for name, result in zip(
                ("out", "lse"), self.result_types(operands, options), strict=True
            )
        ]

    def with_xla(self, operands: Tangents, options: Options) -> Sequence[jax.Array]:
        inputs, rank, batch_shape = (
            operands.inputs,
            operands.inputs.batch_rank,
            operands.batch_shape,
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
    """The residuals are of more keys than the inputs hold. The parts' results add up."""

    is_part = True

    def state(self, inputs: Inputs, saved: Residuals, options: Options) -> Sequence[jax.Array]:
        part = attention(inputs, dataclasses.replace(options, has_low_parts=True))
        return share_of(Residuals(*part), saved)

    def unread_by_xla(self, operands: Tangents, options: Options) -> Any:
        return None


def _of_part(
    inputs: Inputs, tangents: Inputs, whole: Residuals, options: Options, blocks: Blocks | None
) -> list[jax.Array]:
    """What some keys add to the tangents of the whole's results, in float32."""
    inputs = inputs._replace(sinks=None)
    wide = dataclasses.replace(options, out_dtype=np.dtype(np.float32))
    saving = dataclasses.replace(wide, has_low_parts=True, is_part=True)
    out, lse, lse_low = call_forward(inputs, saving, blocks, forward.result_types(inputs, saving))
    return tangents_of(
        lambda *state: share_of(Residuals(state[0], state[1], lse_low), whole),
        (out, lse),
        call_tangent(inputs, tangents, wide, blocks),
    )


tangent, part_tangent = Tangent("tangent"), PartTangent("part_tangent")
