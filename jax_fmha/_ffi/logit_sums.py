"""One more table for a score function, whose gradient is each row's sum of logit gradients."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_fmha._ffi import score_ops, score_tables
from jax_fmha._ffi.score_layout import MARGIN
from jax_fmha._ffi.score_tables import ScoreProgram
from jax_fmha._problem import Cotangents, Request


def unsupported_reason(operands: Cotangents, request: Request) -> str | None:
    return score_tables.too_large("score_mod", math.prod(_gradient_type(operands, request)[0]))


class WithLogitSums:
    """Has the fields of a `ScoreProgram`."""

    def __init__(self, program: ScoreProgram, operands: Cotangents, request: Request) -> None:
        self._queries = operands.inputs.query.shape[-3]
        self._reproducible = request.options.reproducible
        shape = (*[1] * (operands.inputs.batch_rank + 2), self._queries + MARGIN)
        self.attribute = score_ops.with_logit_sums(program.attribute)
        self.tables = [*program.tables, jnp.zeros(shape, jnp.float32)]
        self.gradient_types = [*program.gradient_types, _gradient_type(operands, request)]
        self._program = program

    def pull_back(self, table_gradients: Sequence[jax.Array]) -> list[jax.Array]:
        return self._program.pull_back(table_gradients[:-1])

    def logit_sums(self, table_gradients: Sequence[jax.Array]) -> jax.Array:
        sums = table_gradients[-1]
        sums = score_tables.from_bins(sums) if self._reproducible else sums
        return sums[..., 0, : self._queries].mT


def _gradient_type(operands: Cotangents, request: Request) -> score_tables.GradientType:
    queries, group_heads, _ = operands.inputs.query.shape[-3:]
    return score_tables.gradient_type(
        (*operands.batch_shape, group_heads, 1, queries + MARGIN),
        is_contended=False,
        reproducible=request.options.reproducible,
    )
