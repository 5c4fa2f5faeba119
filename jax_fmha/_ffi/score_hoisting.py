"""Evaluates a graph's steps for all batch elements, heads and entries, and pulls gradients back.

Every value is `[*b, G, entries, *its own shape]`, with size 1 where it does not vary.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._ffi.score_primitives import ELEMENTWISE
from jax_fmha._graph import (
    MOVES,
    Graph,
    Step,
    differentiable_values,
    is_narrow_float,
    map_broadcast,
)
from jax_fmha._integers import is_at_most, minimum
from jax_fmha._varying import vary_together

_FEW = 64
_SMALL_ONE_HOT = 2**24


class HoistedValues:
    """The `wanted` values of `graph` and those that lead to them. Narrow floats are float32."""

    def __init__(
        self, graph: Graph, inputs: Mapping[int, jax.Array], wanted: Sequence[int], rank: int
    ) -> None:
        self._graph, self._rank = graph, rank
        self._steps = graph.steps_for(wanted)
        self.values = {
            value: array.astype(np.float32) if is_narrow_float(array.dtype) else array
            for value, array in inputs.items()
        }
        for step in self._steps:
            results = self._mapped(step, *(self.values[value] for value in step.inputs))
            self.values.update(zip(step.outputs, results, strict=True))

    def pull_back(
        self, seeds: Sequence[tuple[int, jax.Array]], inputs: Sequence[int], *, reproducible: bool
    ) -> dict[int, jax.Array]:
        """From values and their cotangents to those of the `inputs` that they reach."""
        learned = differentiable_values(self._graph, inputs)
        cotangents: dict[int, jax.Array] = {}

        def add(value: int, term: jax.Array) -> None:
            like = self.values[value]
            shared = tuple(axis for axis in range(self._rank) if like.shape[axis] == 1)
            term = term.sum(shared, keepdims=True).astype(like.dtype)
            cotangents[value] = cotangents[value] + term if value in cotangents else term

        for value, seed in seeds:
            add(value, seed)
        for step in reversed(self._steps):
            outputs = [each for each in step.outputs if each in cotangents and each in learned]
            if not outputs:
                continue
            given = [cotangents[value] for value in outputs]
            if step.name == "take":
                array, row = (self.values[value] for value in step.inputs)
                add(step.inputs[0], _sum_by_row(given[0], row, array.shape, reproducible))
                continue
            moving = [value for value in dict.fromkeys(step.inputs) if value in learned]
            terms = self._transposed(step, moving, outputs, given)
            for value, term in zip(moving, terms, strict=True):
                add(value, term)
        return {value: cotangents[value] for value in inputs if value in cotangents}

    def _run(self, step: Step, *operands: jax.Array) -> list[jax.Array]:
        known = dict(zip(step.inputs, operands, strict=True))
        return self._graph.evaluate(known, step.outputs, widen=True)

    def _mapped(self, step: Step, *operands: jax.Array) -> list[jax.Array]:
        return map_broadcast(functools.partial(self._run, step), self._rank, *operands)  # type: ignore[no-any-return]

    def _transposed(
        self, step: Step, moving: Sequence[int], outputs: Sequence[int], given: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        """A cotangent of zero stays zero. Entries that no pair reads may have any derivative."""
        is_small = all(
            is_at_most(math.prod(self._graph.types[each].shape), _FEW) for each in moving
        )
        # Telling entries apart takes a cotangent for each, which only small operands can afford.
        by_entry = step.name in ELEMENTWISE or (is_small and step.name not in MOVES)
        run = functools.partial(self._run if by_entry else self._mapped, step)

        def transpose(*arrays: jax.Array) -> Sequence[jax.Array]:
            arrays = tuple(vary_together(*arrays))
            known = dict(zip(step.inputs, arrays, strict=False))
            cotangents = list(arrays[len(step.inputs) :])

            def function(*moved: jax.Array) -> list[jax.Array]:
                operands = known | dict(zip(moving, moved, strict=True))
                results = run(*(operands[value] for value in step.inputs))
                return [results[step.outputs.index(value)] for value in outputs]

            terms = jax.vjp(function, *(known[value] for value in moving))[1](cotangents)
            if not by_entry:
                return terms  # type: ignore[no-any-return]
            is_read = cotangents[0] != 0
            anywhere = jnp.stack([(each != 0).any() for each in cotangents]).any()
            is_aligned = step.name in ELEMENTWISE
            return [
                jnp.where(
                    is_read if is_aligned and each.shape == is_read.shape else anywhere, each, 0
                )
                for each in terms
            ]

        arrays = [*(self.values[value] for value in step.inputs), *given]
        return map_broadcast(transpose, self._rank, *arrays) if by_entry else transpose(*arrays)  # type: ignore[no-any-return]


def _sum_by_row(
    terms: jax.Array, row: jax.Array, shape: tuple[int, ...], reproducible: bool
) -> jax.Array:
    """The transpose of a "take" from an array of `shape`."""
    rank = row.ndim
    kept = [axis for axis in range(rank) if shape[axis] != 1]
    summed = [axis for axis in range(rank) if shape[axis] == 1]
    rows, width = shape[rank], math.prod(shape[rank + 1 :])
    count = math.prod(terms.shape[axis] for axis in summed)
    leading = [shape[axis] for axis in kept]
    row = jnp.broadcast_to(row, terms.shape[:rank]).transpose(*kept, *summed)
    terms = terms.transpose(*kept, *summed, *range(rank, terms.ndim))
    terms, row = vary_together(terms.reshape(*leading, count, width), row.reshape(*leading, count))

    # Atomic additions to a few buckets would wait for each other.
    is_affordable = width == 1 or is_at_most(terms.size * rows, _SMALL_ONE_HOT)
    if count == 1 or (is_at_most(minimum(count, rows), _FEW) and is_affordable):
        hits = row[..., None, :, None] == jnp.arange(rows, dtype=np.int32)[:, None, None]
        return jnp.where(hits, terms[..., None, :, :], 0).sum(-2).reshape(shape)
    scatter = functools.partial(_scatter_in_order if reproducible else _scatter, rows)
    return map_broadcast(scatter, len(kept), terms, row).reshape(shape)  # type: ignore[no-any-return]


def _scatter(rows: int, terms: jax.Array, row: jax.Array) -> jax.Array:
    # The distances that a mask hides are often clipped to one row. Skipping them avoids contention.
    row = jnp.where((terms != 0).any(-1), row, rows)
    return jnp.zeros_like(terms, shape=(rows, terms.shape[-1])).at[row].add(terms, mode="drop")


def _scatter_in_order(rows: int, terms: jax.Array, row: jax.Array) -> jax.Array:
    """Sums each row's terms by a scan, so that only one is left to add."""
    order = jnp.argsort(row, stable=True)
    terms, row = terms[order], row[order, None]

    def combine(*pairs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (sums, earlier), (more, later) = pairs
        return jnp.where(earlier == later, sums + more, more), later

    sums, _ = lax.associative_scan(combine, (terms, row))
    is_last = row != jnp.append(row[1:], rows)[:, None]
    return _scatter(rows, jnp.where(is_last, sums, 0), row[:, 0])
