"""ALiBi as a score function of the backward pass, whose tables' gradients give the slopes'."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._ffi import score_tables
from jax_fmha._ffi.arrangement import Arrangement
from jax_fmha._ffi.score_layout import MARGIN
from jax_fmha._ffi.score_ops import Axis, Code, OpList, Place, Type
from jax_fmha._integers import is_symbolic
from jax_fmha._problem import ROW_SUMS, Inputs, Options
from jax_fmha._xla.visibility import indices, rows_of


def unsupported_reason(
    inputs: Inputs, options: Options, batch_shape: tuple[int, ...]
) -> str | None:
    if is_symbolic(Arrangement(inputs, batch_shape).shared_size):  # It would be in an attribute.
        return "alibi_slopes has no gradient on the kernels if a symbolic number share key or value"
    reasons = (
        score_tables.too_large("the gradient of alibi_slopes", math.prod(shape))
        for shape, _ in _gradient_types(inputs, options, batch_shape)
    )
    return next(filter(None, reasons), None)


class SlopeProgram:
    """Has the fields of a `ScoreProgram`, and stands in for `inputs.slopes`.

    Its tables are the slopes, what gives the distances, and for each of `ROW_SUMS` zeros that are
    only there to be added to.
    """

    def __init__(self, inputs: Inputs, options: Options, batch_shape: tuple[int, ...]) -> None:
        assert inputs.slopes is not None
        self._queries, self._reproducible = inputs.query.shape[-3], options.reproducible
        positions = rows_of(inputs, options).position

        def as_table(values: jax.Array, first: int = 0) -> jax.Array:
            margins = [(0, 0)] * (values.ndim + 1) + [(first, MARGIN)]
            return jnp.pad(values[..., None, None, :], margins)

        if _has_distance_table(inputs, options):
            entries = indices(self._queries + inputs.keys, positions.ndim) - inputs.keys
            entries += positions[..., :1] if inputs.is_dense else 0
            distances = [as_table(jnp.abs(entries).astype(jnp.float32), MARGIN)]
        else:
            distances = [as_table(positions), as_table(indices(inputs.keys, positions.ndim))]
        zeros = as_table(jnp.zeros((*[1] * (positions.ndim - 1), self._queries), jnp.float32))
        self._distances = distances[0] if len(distances) == 1 else None
        self.attribute = _attribute(self._distances is not None)
        self.tables = [inputs.slopes[..., None, None], *distances, *[zeros] * len(ROW_SUMS)]
        self.gradient_types = _gradient_types(inputs, options, batch_shape)

    def gradients(self, table_gradients: Sequence[jax.Array]) -> dict[str, jax.Array]:
        """The slopes' gradient before its correction, and `ROW_SUMS`."""
        if self._reproducible:
            table_gradients = list(map(score_tables.from_bins, table_gradients))
        terms, *of_rows = table_gradients
        if self._distances is not None:
            terms *= -self._distances
        sums = (each[..., 0, : self._queries].mT for each in of_rows)
        return {"slopes": terms.sum((-2, -1)), **dict(zip(ROW_SUMS, sums, strict=True))}


def _has_distance_table(inputs: Inputs, options: Options) -> bool:
    """That takes far fewer instructions, but in ragged cross-attention each sequence is shifted."""
    return inputs.is_dense or options.has_equal_offsets


def _gradient_types(
    inputs: Inputs, options: Options, batch_shape: tuple[int, ...]
) -> list[score_tables.GradientType]:
    queries, group_heads, _ = inputs.query.shape[-3:]
    by_distance = _has_distance_table(inputs, options)
    first = (queries + inputs.keys + 2 * MARGIN, False) if by_distance else (1, True)
    return [
        score_tables.gradient_type(
            (*batch_shape, group_heads, 1, entries),
            is_contended=is_contended,
            reproducible=options.reproducible,
        )
        for entries, is_contended in (first, *[(queries + MARGIN, False)] * len(ROW_SUMS))
    ]


def _attribute(has_distance_table: bool) -> tuple[int, ...]:
    between = [Axis.DISTANCE] if has_distance_table else [Axis.QUERY, Axis.KEY]
    axes = [Axis.NONE, *between, Axis.QUERY, Axis.QUERY]
    kinds = [Type.FLOAT32] * len(axes)
    if not has_distance_table:
        kinds[1:3] = Type.INT32, Type.INT32
    ops = OpList()
    slope, *reads, logit_sum, mean = map(ops.read, range(len(axes)), axes, kinds)
    one = ops.constant(np.float32(1), Type.FLOAT32)
    if has_distance_table:
        (distance,) = reads
        of_slope = ops.apply(Code.DTABLE, distance, one)  # XLA multiplies by the distances.
    else:
        difference = ops.convert(Code.CAST, ops.apply(Code.SUB, *reads), Type.FLOAT32)
        distance = ops.apply(Code.ABS, difference)
        of_slope = ops.apply(Code.DTABLE, slope, ops.apply(Code.NEG, distance))
    # Negating the score keeps its product out of the sum, which then rounds as the forward pass's.
    terms = ops.apply(Code.NEG, ops.score()), ops.apply(Code.MUL, slope, distance)
    results = [
        ops.apply(Code.LOGIT, ops.apply(Code.NEG, ops.apply(Code.ADD, *terms))),
        ops.apply(Code.DSCORE, one),
        of_slope,
        ops.apply(Code.DTABLE, logit_sum, one),
        ops.apply(Code.EXPECT, mean, distance),
    ]
    places = {table: Place(table, 0) for table in range(len(axes))}
    return ops.encode(ops.needed_for(results), axes, places)
