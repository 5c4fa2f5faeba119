"""Splits a score function into tables that XLA computes and ops that the kernels run."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._ffi.score_layout import TableLayout
from jax_fmha._ffi.score_ops import (
    MAX_OPS,
    MAX_TABLES,
    Axis,
    Code,
    OpList,
    Place,
    Type,
    UnsupportedError,
)
from jax_fmha._ffi.score_primitives import emit, type_for
from jax_fmha._ffi.score_scalars import MAX_UNROLLED, largest_input, scalarized
from jax_fmha._graph import (
    MOVES,
    SCORE_ROLES,
    Builder,
    Graph,
    Step,
    dependence,
    differentiable_values,
    is_narrow_float,
)
from jax_fmha._integers import is_at_most, is_symbolic, maximum

_SCORE, _, _, _QUERY, _KEY = range(len(SCORE_ROLES))
# These keep 64-bit integers that came from 32-bit ones near that range, as indexing needs.
_INDEX_STEPS = MOVES | {"convert_element_type", "select_n", "add", "sub", "neg", "abs", "sign"}
_INDEX_STEPS |= {"min", "max", "div", "rem", "concatenate", "stack", "iota"}
_FOLDED = frozenset({"constant", "add", "sub", "mul", "div", "neg", "eq", "ne", "lt", "le"})
_SMALL_TABLE = 2**22  # Elements.


@dataclasses.dataclass(frozen=True)
class Table:
    axis: Axis  # That its values are computed along.
    type: Type
    values: tuple[int, ...]  # Scalars, one for each row, or a vector that the kernels gather from.
    is_gathered: bool
    has_gradient: bool


@dataclasses.dataclass(frozen=True)
class Lowered:
    graph: Graph  # Holds the tables' values.
    tables: tuple[Table, ...]
    attribute: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def lowered(function: Graph, layout: TableLayout, wanted: tuple[int, ...] | None) -> Lowered:
    """`wanted` is None for the forward pass. Raises `UnsupportedError`."""
    graph = _with_results(scalarized(function, layout, keeps_rules=True), layout, wanted)
    graph = scalarized(graph, layout, keeps_rules=False)
    return _Emitter(graph, layout).run(is_backward=wanted is not None)


def _kernel_steps(graph: Graph, axes: Sequence[Axis | None], values: Sequence[int]) -> list[Step]:
    return graph.steps_for(values, (value for value, axis in enumerate(axes) if axis is not None))


def _with_results(graph: Graph, layout: TableLayout, wanted: Sequence[int] | None) -> Graph:
    """The outputs become the logit and what else `_Emitter.run` takes."""
    builder = Builder(keeps_rules=False)
    inputs = [builder.new_value(each) for each in graph.types[: graph.input_count]]
    values = dict(enumerate(inputs))
    for step in graph.steps:
        types = [graph.types[value] for value in step.outputs]
        results = builder.copy(step, [values[value] for value in step.inputs], types)
        values.update(zip(step.outputs, results, strict=True))
    outputs = builder.call(lambda x: x.astype(np.float32), values[graph.output])
    outputs += builder.call(lambda q: q + layout.queries, inputs[_QUERY])
    if wanted is None:
        return builder.graph(inputs, outputs)

    axes = [layout.axis_for(needs) for needs in dependence(graph, SCORE_ROLES)]
    steps = _kernel_steps(graph, axes, graph.outputs)
    gathers = [step for step in steps if step.name == "take" and axes[step.inputs[0]] is not None]
    used = [
        graph.output,
        *(value for step in steps if step not in gathers for value in step.inputs),
    ]
    read = [value for value in dict.fromkeys(used) if axes[value] is not None]
    read += [step.outputs[0] for step in gathers]
    learned = differentiable_values(graph, [len(SCORE_ROLES) + index for index in wanted])
    moving = [_SCORE, *(value for value in read if value in learned)]
    fixed = [value for value in read if value not in learned]
    for value in moving:
        if not is_at_most(size := math.prod(graph.types[value].shape), MAX_UNROLLED):
            raise UnsupportedError(f"passes {size} elements that need a gradient to a custom_jvp")

    def derivatives(*arrays: jax.Array) -> list[jax.Array]:
        def logit(moved: list[jax.Array]) -> jax.Array:
            known = dict(zip([*moving, *fixed], [*moved, *arrays[len(moved) :]], strict=True))
            return graph.evaluate(known, graph.outputs, widen=True)[0].astype(np.float32)

        at = arrays[: len(moving)]
        slopes = jax.grad(logit)(
            [x.astype(np.float32) if is_narrow_float(x.dtype) else x for x in at]
        )
        pairs = (
            pair
            for x, dx in zip(at, slopes, strict=True)
            for pair in zip(_scalars(x), _scalars(dx), strict=True)
        )
        return [each for pair in pairs for each in pair][1:]

    outputs += builder.call(derivatives, *(values[value] for value in (*moving, *fixed)))
    return builder.graph(inputs, outputs)


def _scalars(array: jax.Array) -> list[jax.Array]:
    return list(jnp.unstack(array.ravel())) if array.ndim else [array]


class _TableRead(NamedTuple):
    value: int
    is_gathered: bool


class _Emitter:
    def __init__(self, graph: Graph, layout: TableLayout) -> None:
        self._graph, self._layout = graph, layout
        self._needs = dependence(graph, SCORE_ROLES)
        self._axes = [layout.axis_for(needs) for needs in self._needs]
        self._ops = OpList()
        self._results = {_SCORE: self._ops.score()}
        self._sources: list[_TableRead] = []
        self._indices = _index_values(graph)

    def run(self, *, is_backward: bool) -> Lowered:
        """The graph's outputs are the logit and `q_idx + T`. In the backward pass there follow the
        derivative by the score, and pairs of something read and the derivative by that.
        """
        graph, ops = self._graph, self._ops
        logit, _, *derivatives = graph.outputs
        for step in _kernel_steps(graph, self._axes, [logit, *derivatives]):
            self._results[step.outputs[0]] = self._emit(step)

        results = [ops.apply(Code.LOGIT, self._op(logit))]
        slopes: dict[int, int] = {}
        if is_backward:
            results.append(ops.apply(Code.DSCORE, self._op(derivatives[0])))
            for value, slope in zip(derivatives[1::2], derivatives[2::2], strict=True):
                read = self._op(value)
                slopes[read] = ops.apply(Code.ADD, self._op(slope), slopes.get(read, 0.0))
            slopes = {read: slope for read, slope in slopes.items() if ops.value_of(slope) != 0}
            slopes = {read: slope for read, slope in slopes.items() if ops.value_of(read) is None}
            results += [ops.apply(Code.DTABLE, *pair) for pair in slopes.items()]
        order = ops.needed_for(results)
        if len(order) > MAX_OPS:
            raise UnsupportedError(f"takes more than {MAX_OPS} operations for each pair")

        reads = [ops.ops[op] for op in order if ops.ops[op].code in (Code.LOAD, Code.GATHER)]
        tables, places = self._tables(
            {op.source: op.type for op in reads}, {ops.ops[read].source for read in slopes}
        )
        if len(tables) > MAX_TABLES:
            raise UnsupportedError(f"reads more than {MAX_TABLES} tables for each pair")
        self._check_sizes(tables)
        self._check_precision(tables)
        axes = [stored_axis(table.axis, self._layout) for table in tables]
        return Lowered(graph, tables, ops.encode(order, axes, places))

    def _tables(
        self, types: dict[int, Type], learned: set[int]
    ) -> tuple[tuple[Table, ...], dict[int, Place]]:
        """Scalars whose tables would be alike become the rows of one."""
        tables: dict[Hashable, Table] = {}
        places = {}
        for source, kind in types.items():
            value, is_gathered = self._sources[source]
            axis = self._axis(value)
            empty = Table(axis, kind, (), is_gathered, source in learned)
            key = source if is_gathered else (empty, self._needs[value] & {"b", "h"})
            table = tables.get(key, empty)
            tables[key] = dataclasses.replace(table, values=(*table.values, value))
            places[source] = Place(list(tables).index(key), len(table.values))
        return tuple(tables.values()), places

    def _check_sizes(self, tables: Sequence[Table]) -> None:
        """No hoisted step may make a row for each token that the captured arrays do not have."""
        graph = self._graph
        captured = largest_input(graph)
        for step in graph.steps_for(value for table in tables for value in table.values):
            for value in step.outputs:
                axis, size = self._axes[value], math.prod(graph.types[value].shape)
                entries = 1 if axis is None else self._layout.entries(axis)
                is_long = not is_at_most(size, MAX_UNROLLED) and entries not in (0, 1)
                if is_long and not is_at_most(size * entries, maximum(2 * captured, _SMALL_TABLE)):
                    raise UnsupportedError(f"uses {step.name} on {size} elements for each token")

    def _check_precision(self, tables: Sequence[Table]) -> None:
        """Tables are float32, which could lose all of a difference like `time[q] - time[kv]`."""
        graph = self._graph
        axes = {
            table.axis
            for table in tables
            for value in table.values
            if graph.types[value].dtype == np.float64
            and any(graph.types[each].dtype.itemsize == 8 for each in graph.inputs_of(value))
        }
        if len(axes - {Axis.NONE}) > 1:
            raise UnsupportedError("combines arrays by query and by key in float64, not float32")

    def _axis(self, value: int) -> Axis:
        axis = self._axes[value]
        assert axis is not None
        return axis

    def _op(self, value: int) -> int:
        if value not in self._results:
            if (constant := self._graph.constant(value)) is not None:
                self._results[value] = self._ops.constant(constant, self._type(value))
            elif self._is_folded(value):
                self._results[value] = self._emit(self._graph.producers[value])
            else:
                self._results[value] = self._read(value, None)
        return self._results[value]

    def _is_folded(self, value: int) -> bool:
        """Arithmetic on constants, which derivatives are full of, is not worth a table."""
        graph = self._graph
        return not graph.inputs_of(value) and all(
            step.name in _FOLDED and graph.types[step.outputs[0]].dtype.itemsize <= 4
            for step in graph.steps_for([value])
        )

    def _type(self, value: int) -> Type:
        dtype = self._graph.types[value].dtype
        if _is_wide_integer(dtype) and value not in self._indices:
            step = self._graph.producers.get(value)
            what = step.name if step and step.name not in MOVES else "an array"
            raise UnsupportedError(f"uses {what} in {dtype}, not int32")
        return type_for(dtype)

    def _read(self, value: int, row: int | None) -> int:
        ops, axis, kind = self._ops, self._axis(value), self._type(value)
        if axis == Axis.DISTANCE and self._layout.gathers_distances:
            entry = ops.apply(Code.SUB, self._op(self._graph.outputs[1]), self._op(_KEY))
            if row is not None and is_symbolic(self._layout.entries(axis)):
                raise UnsupportedError("gathers by distance in ragged calls with symbolic sizes")
            if row is not None:
                first = ops.apply(Code.MUL, row, float(self._layout.entries(axis)))
                entry = ops.apply(Code.ADD, first, entry)
            row = entry
        source = _TableRead(value, row is not None)
        if source not in self._sources:
            self._sources.append(source)
        stored = Type.INT32 if kind == Type.BOOL else kind
        read = ops.read(self._sources.index(source), axis, stored, row)
        return ops.apply(Code.NE, read, 0.0) if kind == Type.BOOL else read

    def _emit(self, step: Step) -> int:
        graph = self._graph
        if step.name == "take":
            array, row = step.inputs
            if self._axis(array) == stored_axis(self._axis(array), self._layout):
                row = self._without_clamp(row, graph.types[array].shape[0])
            return self._read(array, self._op(row))
        operands = [self._op(value) for value in step.inputs]
        self._type(step.outputs[0])
        dtypes = (graph.types[value].dtype for value in (step.inputs[-1], *step.outputs))
        return emit(self._ops, step, operands, *dtypes)

    def _without_clamp(self, row: int, rows: int) -> int:
        """A gather clamps anyway."""
        step = self._graph.producers.get(row)
        if step and step.name == "clamp" and self._axes[row] is None:
            low, value, high = step.inputs
            if self._graph.constant(low) == 0 and self._graph.constant(high) == rows - 1:
                return value
        return row


def stored_axis(axis: Axis, layout: TableLayout) -> Axis:
    return Axis.NONE if axis == Axis.DISTANCE and layout.gathers_distances else axis


def _is_wide_integer(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 8)


def _index_values(graph: Graph) -> set[int]:
    """The int64 values that are only widened indices, and so can be computed in int32."""
    found: set[int] = set()

    def is_small(value: int) -> bool:
        dtype = graph.types[value].dtype
        is_integer = jnp.issubdtype(dtype, jnp.integer) or dtype == np.bool_
        return value in found or (is_integer and np.can_cast(dtype, np.int32))

    for step in graph.steps:
        if step.name == "constant":
            fits = graph.types[step.outputs[0]].dtype == np.int64 and (
                -(2**31) <= step.params["value"] < 2**31
            )
        elif step.name == "clamp":
            fits = is_small(step.inputs[0]) and is_small(step.inputs[2])
        else:
            operands = step.inputs[:1] if step.name in MOVES else step.inputs
            fits = step.name in _INDEX_STEPS and all(map(is_small, operands))
        found.update(each for each in step.outputs if fits and graph.types[each].dtype == np.int64)
    return found
