"""A score function as the custom call takes it: a list of ops, and the tables that they read."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._ffi.score_hoisting import HoistedValues
from jax_fmha._ffi.score_layout import TableLayout
from jax_fmha._ffi.score_lowering import Lowered, Table, lowered, stored_axis
from jax_fmha._ffi.score_ops import Axis, UnsupportedError
from jax_fmha._graph import SCORE_ROLES
from jax_fmha._integers import exceeds, is_symbolic, maximum
from jax_fmha._problem import Inputs, Options
from jax_fmha._xla.coordinates import coordinates_of

GradientType = tuple[tuple[int, ...], Any]  # A shape and a dtype.

_MAX_ELEMENTS = 2**31 - 1
# Many pairs add to the same few numbers of some gradients, so those have copies, up to this size.
_COPIED_WORDS = 2**20
_MAX_COPIES = 512
# A reproducible gradient has int64 bins for each entry. Bin i counts units of 2^(16 i - 150).
_BINS = 16
_UNITS = np.exp2(16 * np.arange(_BINS - 1) - 150.0).astype(np.float32)


def unsupported_reason(
    inputs: Inputs, options: Options, wanted: Sequence[int] | None
) -> str | None:
    """`wanted` is None for the forward pass, or else says which `score_arrays` need gradients."""
    layout = TableLayout.of(inputs, options)
    try:
        parts = _lowered(layout, options, wanted)
    except UnsupportedError as error:
        return f"the kernels cannot run a score_mod that {error}"

    heads = math.prod(inputs.batch_shape) * inputs.query.shape[-2]
    words = 2 * _BINS if options.reproducible and wanted else 1
    sizes = (math.prod(_shape_of(table, parts, layout)) for table in parts.tables)
    if (
        options.reproducible
        and wanted
        and is_symbolic(*inputs.batch_shape, layout.queries, layout.keys)
    ):
        return (
            "score_mod's arrays have no reproducible gradients on the kernels with symbolic sizes"
        )
    if not exceeds(heads * maximum(0, *sizes) * words, _MAX_ELEMENTS):
        return None

    def arrays(inputs: Inputs) -> list[jax.Array]:
        program = ScoreProgram(inputs, options, wanted)
        return program.tables + [jnp.zeros(*each) for each in program.gradient_types]

    types = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), inputs)
    largest = maximum(*(math.prod(each.shape) for each in jax.eval_shape(arrays, types)))
    return too_large("score_mod", largest)


def too_large(what: str, elements: int) -> str | None:
    if not exceeds(elements, _MAX_ELEMENTS):
        return None
    return f"{what} needs a table of {elements} elements, but the kernels take {_MAX_ELEMENTS}"


def gradient_type(
    shape: tuple[int, ...], *, is_contended: bool, reproducible: bool
) -> GradientType:
    """Of the result that holds the gradient of a table of `shape`."""
    *leading, rows, entries = shape
    words, dtype = (2 * _BINS, np.uint32) if reproducible else (1, np.float32)
    copies = 1
    if is_contended and not is_symbolic(*shape):
        copies = min(max(_COPIED_WORDS // max(math.prod(shape) * words, 1), 1), _MAX_COPIES)
    return (*leading, copies * rows, entries * words), dtype


def lower(inputs: Inputs, options: Options, wanted: Sequence[int] | None) -> "ScoreProgram | None":
    """None for a call without a score function."""
    return None if options.score_mod.function is None else ScoreProgram(inputs, options, wanted)


class ScoreProgram:
    attribute: tuple[int, ...]
    tables: list[jax.Array]  # [*b, G, rows, entries], with size 1 where they do not vary.
    gradient_types: list[GradientType]  # Of the tables that get one.

    def __init__(self, inputs: Inputs, options: Options, wanted: Sequence[int] | None) -> None:
        self._layout = layout = TableLayout.of(inputs, options)
        self._lowered = parts = _lowered(layout, options, wanted)
        self._rank = rank = inputs.batch_rank + 2
        self._reproducible = options.reproducible
        first = len(SCORE_ROLES)
        self._wanted = {first + index: inputs.score_arrays[index].shape for index in wanted or ()}

        arrays = [jnp.expand_dims(each, (rank - 2, rank - 1)) for each in inputs.score_arrays]
        coordinates = coordinates_of(inputs, options)
        self._hoisted = {}
        for axis in dict.fromkeys(table.axis for table in parts.tables):
            known = dict(enumerate([*layout.arguments(axis, coordinates), *arrays], start=1))
            values = [each for table in parts.tables if table.axis == axis for each in table.values]
            self._hoisted[axis] = HoistedValues(parts.graph, known, values, rank)

        self.attribute = parts.attribute
        self.tables = [self._stored(table) for table in parts.tables]
        self.gradient_types = [
            gradient_type(
                array.shape,
                is_contended=table.is_gathered or table.axis == Axis.NONE,
                reproducible=options.reproducible,
            )
            for table, array in zip(parts.tables, self.tables, strict=True)
            if table.has_gradient
        ]

    def pull_back(self, table_gradients: Sequence[jax.Array]) -> list[jax.Array]:
        """From arrays of `gradient_types` to the float32 gradients of the wanted arrays."""
        learned = [table for table in self._lowered.tables if table.has_gradient]
        seeds: dict[Axis, list[tuple[int, jax.Array]]] = {}
        for table, gradient in zip(learned, table_gradients, strict=True):
            seeds.setdefault(table.axis, []).extend(self._seeds(table, gradient))
        found = [
            self._hoisted[axis].pull_back(each, list(self._wanted), reproducible=self._reproducible)
            for axis, each in seeds.items()
        ]
        return [
            sum(
                (each[value].reshape(shape).astype(np.float32) for each in found if value in each),
                jnp.zeros(shape, np.float32),
            )
            for value, shape in self._wanted.items()
        ]

    def _stored(self, table: Table) -> jax.Array:
        values = jnp.broadcast_arrays(*(self._hoisted[table.axis].values[v] for v in table.values))
        rows = jnp.stack([each.astype(table.type.dtype) for each in values], -1)
        leading = rows.shape[: self._rank - 1]
        rows = rows.reshape(*rows.shape[: self._rank], -1).mT
        rows = jnp.broadcast_to(rows, (*rows.shape[:-1], self._layout.entries(table.axis)))
        if stored_axis(table.axis, self._layout) != table.axis:
            return rows.reshape(*leading, -1, 1)
        return jnp.pad(rows, [*[(0, 0)] * self._rank, self._layout.margins(table.axis)])

    def _seeds(self, table: Table, gradient: jax.Array) -> list[tuple[int, jax.Array]]:
        """Undoes `_stored`."""
        if self._reproducible:
            gradient = from_bins(gradient)
        leading = gradient.shape[:-2]
        gradient = gradient.reshape(
            *leading, -1, *_shape_of(table, self._lowered, self._layout)
        ).sum(-3)
        entries = self._layout.entries(table.axis)
        if stored_axis(table.axis, self._layout) != table.axis:
            gradient = gradient.reshape(*leading, -1, entries)
        else:
            first, _ = self._layout.margins(table.axis)
            gradient = gradient[..., first : first + entries]
        seeds = []
        for value, rows in zip(
            table.values, jnp.split(gradient, len(table.values), -2), strict=True
        ):
            seed = rows.mT.reshape(*leading, entries, *self._lowered.graph.types[value].shape)
            is_finite = jnp.isfinite(self._hoisted[table.axis].values[value])
            seeds.append((value, jnp.where(is_finite, seed, 0)))
        return seeds


def _lowered(layout: TableLayout, options: Options, wanted: Sequence[int] | None) -> Lowered:
    return lowered(options.score_mod.function, layout, None if wanted is None else tuple(wanted))


def _shape_of(table: Table, parts: Lowered, layout: TableLayout) -> tuple[int, int]:
    """Its rows and entries."""
    rows = sum(math.prod(parts.graph.types[value].shape) for value in table.values)
    entries = layout.entries(table.axis)
    if stored_axis(table.axis, layout) != table.axis:
        return rows * entries, 1
    return rows, entries + sum(layout.margins(table.axis))


def from_bins(words: jax.Array) -> jax.Array:
    """A reproducible gradient in float32."""
    words = lax.bitcast_convert_type(words, np.int32)
    low, high = jnp.unstack(words.reshape(*words.shape[:-1], -1, _BINS, 2), axis=-1)
    # With the low word unsigned, a small negative sum would cancel to zero in float32.
    bins = (high + (low < 0)).astype(np.float32) * 2.0**32 + low.astype(np.float32)
    return jnp.where(bins[..., -1] == 0, (bins[..., :-1] * _UNITS).sum(-1), np.nan)
