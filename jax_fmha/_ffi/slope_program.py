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
from jax_fmha._integers import is_at_most, is_symbolic
from jax_fmha._problem import ROW_SUMS, Inputs, Options
from jax_fmha._xla.visibility import indices, rows_of

_MAX_EXACT_FLOAT = 2**24
# Positions, keys, slopes, and for each of `ROW_SUMS` zeros that are only there to be added to.
_AXES = Axis.QUERY, Axis.KEY, Axis.NONE, Axis.QUERY, Axis.QUERY


def unsupported_reason(
    inputs: Inputs, options: Options, batch_shape: tuple[int, ...]
) -> str | None:
    if is_symbolic(Arrangement(inputs, batch_shape).shared_size):  # It would be in an attribute.
        return "alibi_slopes has no gradient on the kernels if a symbolic number share key or value"
    shape, _ = _gradient_types(inputs, options, batch_shape)[-1]
    return score_tables.too_large("the gradient of alibi_slopes", math.prod(shape))


class SlopeProgram:
    """Has the fields of a `ScoreProgram`, and stands in for `inputs.slopes`."""

    def __init__(self, inputs: Inputs, options: Options, batch_shape: tuple[int, ...]) -> None:
        assert inputs.slopes is not None
        self._queries, self._reproducible = inputs.query.shape[-3], options.reproducible
        # Floats spare each pair a conversion.
        is_short = is_at_most(inputs.keys, _MAX_EXACT_FLOAT)
        kind = Type.FLOAT32 if is_short else Type.INT32

        def by_token(values: jax.Array, kind: Type) -> jax.Array:
            values = values[..., None, None, :].astype(kind.dtype)
            return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, MARGIN)])

        rows = rows_of(inputs, options)
        self.attribute = _attribute(kind)
        self.tables = [
            by_token(rows.position, kind),
            by_token(indices(inputs.keys, rows.position.ndim), kind),
            inputs.slopes[..., None, None],
            *[by_token(0 * indices(self._queries, rows.position.ndim), Type.FLOAT32)] * 2,
        ]
        self.gradient_types = _gradient_types(inputs, options, batch_shape)

    def gradients(self, table_gradients: Sequence[jax.Array]) -> dict[str, jax.Array]:
        """The slopes' gradient before its correction, and `ROW_SUMS`."""
        if self._reproducible:
            table_gradients = list(map(score_tables.from_bins, table_gradients))
        of_slopes, *of_rows = table_gradients
        sums = (each[..., 0, : self._queries].mT for each in of_rows)
        return {"slopes": of_slopes.sum((-2, -1)), **dict(zip(ROW_SUMS, sums, strict=True))}


def _gradient_types(
    inputs: Inputs, options: Options, batch_shape: tuple[int, ...]
) -> list[score_tables.GradientType]:
    queries, group_heads, _ = inputs.query.shape[-3:]
    return [
        score_tables.gradient_type(
            (*batch_shape, group_heads, 1, entries),
            is_contended=is_contended,
            reproducible=options.reproducible,
        )
        for entries, is_contended in ((1, True), *[(queries + MARGIN, False)] * len(ROW_SUMS))
    ]


def _attribute(kind: Type) -> tuple[int, ...]:
    ops, kinds = OpList(), (kind, kind, *[Type.FLOAT32] * 3)
    position, key, slope, logit_sum, mean = map(ops.read, range(len(_AXES)), _AXES, kinds)
    difference = ops.convert(Code.CAST, ops.apply(Code.SUB, position, key), Type.FLOAT32)
    distance = ops.apply(Code.ABS, difference)
    # Negating the score keeps its product out of the sum, which then rounds as the forward pass's.
    terms = ops.apply(Code.NEG, ops.score()), ops.apply(Code.MUL, slope, distance)
    one = ops.constant(np.float32(1), Type.FLOAT32)
    results = [
        ops.apply(Code.LOGIT, ops.apply(Code.NEG, ops.apply(Code.ADD, *terms))),
        ops.apply(Code.DSCORE, one),
        ops.apply(Code.DTABLE, slope, ops.apply(Code.NEG, distance)),
        ops.apply(Code.DTABLE, logit_sum, one),
        ops.apply(Code.EXPECT, mean, distance),
    ]
    places = {table: Place(table, 0) for table in range(len(_AXES))}
    return ops.encode(ops.needed_for(results), _AXES, places)
