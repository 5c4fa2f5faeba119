"""A `mask_mod` over the rows and keys of a call: its bounds on each block, and its term.

Values that depend on the row alone, the key alone or their distance alone are computed exactly,
whatever their steps are. Only the steps that combine them need interval arithmetic.
"""

import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._graph import MASK_ROLES, Graph, Step, dependence, map_broadcast
from jax_fmha._integers import is_at_most
from jax_fmha._xla import intervals
from jax_fmha._xla.blocks import BLOCK, Bounds, Index, element, for_each_mask, in_blocks
from jax_fmha._xla.intervals import Interval

BATCH, HEAD, QUERY, KEY = range(4)  # The graph's first inputs.
_MAX_HOISTED = 16  # Elements for each token.


class Along(enum.Enum):
    """What a value varies with, within one mask."""

    NOTHING = enum.auto()
    ROWS = enum.auto()
    KEYS = enum.auto()
    DISTANCES = enum.auto()
    PAIRS = enum.auto()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HoistedMask:
    """A term: the steps of a graph that depend on pairs, and tables of what they read."""

    tables: tuple[jax.Array, ...]  # [..., tokens or 1, *the value's shape]
    values: tuple[tuple[int, Along], ...] = dataclasses.field(metadata={"static": True})
    graph: Graph = dataclasses.field(metadata={"static": True})

    def at(self, index: Index, row: jax.Array, key: jax.Array) -> jax.Array:
        known = {
            value: element(table, *index, key if along is Along.KEYS else row)
            for (value, along), table in zip(self.values, self.tables, strict=True)
        }
        return self.graph.evaluate(known, self.graph.outputs)[0]


class MaskFunction(NamedTuple):
    """The arrays start with the masks' axes."""

    graph: Graph
    captured: Sequence[jax.Array]
    batch: jax.Array  # [..., T or 1]
    head: jax.Array  # [...]
    position: jax.Array  # [..., T]
    key: jax.Array  # [..., S]
    key_batch: jax.Array | None = None  # [..., S]
    is_consecutive: bool = True  # Whether `position` and `key` rise in steps of 1.

    def term(self) -> HoistedMask:
        kinds = self._kinds(with_distances=False)

        def is_hoisted(value: int) -> bool:
            # XLA makes more of a constant than of a table.
            return bool(self.graph.inputs_of(value)) and self._fits_a_table(value, kinds[value])

        _, values = _cut(self.graph, is_hoisted)
        tables = self._tables(values, kinds)
        return HoistedMask(
            tuple(tables[value] for value in values),
            tuple((value, kinds[value]) for value in values),
            self.graph,
        )

    def bounds(self) -> Bounds:
        graph, rank = self.graph, self.head.ndim
        kinds = self._kinds(with_distances=self.is_consecutive)
        steps, values = _cut(graph, lambda value: self._fits_a_table(value, kinds[value]))
        values = [value for value in values if intervals.has_order(graph.types[value].dtype)]
        tables = self._tables(values, kinds)
        known = {value: self._on_blocks(tables[value], kinds[value]) for value in values}
        if not known:
            return Bounds(*intervals.unknown((1,) * (rank + 2), np.dtype(bool)))
        return Bounds(*for_each_mask(functools.partial(_bound, graph, steps), rank + 2, known))

    def _fits_a_table(self, value: int, along: Along) -> bool:
        is_small = is_at_most(math.prod(self.graph.types[value].shape), _MAX_HOISTED)
        return along is Along.NOTHING or (along is not Along.PAIRS and is_small)

    def _kinds(self, with_distances: bool) -> dict[int, Along]:
        graph, has_sequences = self.graph, self.batch.shape[-1] not in (0, 1)
        needs = dependence(graph, MASK_ROLES)

        def kind(value: int) -> Along:
            if with_distances and "distance" in needs[value]:
                return Along.DISTANCES
            inputs = graph.inputs_of(value)
            reads_sequence = has_sequences and BATCH in inputs
            if KEY not in inputs:
                return Along.ROWS if QUERY in inputs or reads_sequence else Along.NOTHING
            is_by_row = QUERY in inputs or (reads_sequence and self.key_batch is None)
            return Along.PAIRS if is_by_row else Along.KEYS

        return {value: kind(value) for value in range(len(graph.types))}

    def _tables(self, values: Iterable[int], kinds: Mapping[int, Along]) -> dict[int, jax.Array]:
        """Each has size 1 along the axes that the arguments that it reads lack."""
        groups = collections.defaultdict(list)
        for value in values:
            groups[kinds[value], tuple(sorted(self.graph.inputs_of(value)))].append(value)
        tables: dict[int, jax.Array] = {}
        for (along, inputs), wanted in groups.items():
            arguments = self._arguments(along)

            def evaluate(
                *given: jax.Array, inputs: Sequence[int] = inputs, wanted: list[int] = wanted
            ) -> list[jax.Array]:
                return self.graph.evaluate(dict(zip(inputs, given, strict=True)), wanted)

            results = map_broadcast(evaluate, self.head.ndim + 1, *(arguments[i] for i in inputs))
            tables.update(zip(wanted, results, strict=True))
        return tables

    def _arguments(self, along: Along) -> list[jax.Array]:
        batch, position, key = self.batch, self.position, self.key
        if along is Along.KEYS and self.key_batch is not None:
            batch = self.key_batch
        if along is Along.DISTANCES:
            distances = jnp.arange(1 - key.shape[-1], position.shape[-1], dtype=jnp.int32)
            position = position[..., :1] + jnp.expand_dims(distances, range(self.head.ndim))
            key = key[..., :1]
        shared = (jnp.expand_dims(array, self.head.ndim) for array in (self.head, *self.captured))
        head, *captured = map(jax.lax.stop_gradient, shared)
        return [batch, head, position, key, *captured]

    def _on_blocks(self, table: jax.Array, along: Along) -> Interval:
        """`[..., query blocks, key blocks, *the value's shape]`"""
        axis = self.head.ndim
        if along is Along.NOTHING:
            return intervals.point(jnp.expand_dims(table, axis))
        if along is not Along.DISTANCES:
            hull = intervals.hull(in_blocks(table, axis), axis + 1)
            return Interval(*(jnp.expand_dims(end, axis + (along is Along.ROWS)) for end in hull))
        keys = self.key.shape[-1]
        row, column = (
            jnp.arange(0, size, BLOCK, jnp.int32) // BLOCK
            for size in (self.position.shape[-1], keys)
        )
        diagonals = jnp.arange(1 - column.size, row.size, dtype=jnp.int32)
        within = jnp.arange(1 - BLOCK, BLOCK, dtype=jnp.int32)
        entries = keys - 1 + BLOCK * diagonals[:, None] + within[None]
        hull = intervals.hull(jnp.take(table, jnp.maximum(entries, 0), axis, mode="clip"), axis + 1)
        diagonal = column.size - 1 + row[:, None] - column[None]
        return Interval(*(jnp.take(end, diagonal, axis, mode="clip") for end in hull))


def _cut(graph: Graph, is_given: Callable[[int], bool]) -> tuple[list[Step], list[int]]:
    """The steps from the given values to the output, and the values that they read."""
    given = [value for value in range(len(graph.types)) if is_given(value)]
    steps = graph.steps_for(graph.outputs, given)
    read = {graph.output, *(value for step in steps for value in step.inputs)}
    return steps, sorted(read.intersection(given))


def _bound(graph: Graph, steps: Sequence[Step], known: Mapping[int, Interval]) -> Interval:
    """The output's interval. Values of types that have no order have none."""
    found = dict(known)
    for step in steps:
        types = [graph.types[value] for value in step.outputs]
        results = None
        if found.keys() >= set(step.inputs) and all(intervals.has_order(t.dtype) for t in types):
            results = _bound_step(graph, step, [found[value] for value in step.inputs])
        for index, (value, each) in enumerate(zip(step.outputs, types, strict=True)):
            if results is not None:
                found[value] = results[index]
            elif intervals.has_order(each.dtype):
                found[value] = intervals.unknown(each.shape, each.dtype)
    return found[graph.output]


def _bound_step(graph: Graph, step: Step, operands: Sequence[Interval]) -> list[Interval] | None:
    def apply(*arrays: jax.Array) -> list[jax.Array]:
        return alone.evaluate(dict(enumerate(arrays)), alone.outputs)

    count = len(step.inputs)
    outputs = tuple(range(count, count + len(step.outputs)))
    alone = Graph(
        count,
        tuple(graph.types[value] for value in (*step.inputs, *step.outputs)),
        (dataclasses.replace(step, inputs=tuple(range(count)), outputs=outputs),),
        outputs,
    )
    return intervals.bounds_of(step.name, step.params, apply, operands)
