"""Rewrites a score function's graph so that what cannot be hoisted works on scalars alone.

It asks of each step where one element of its result comes from. So `table[h][q - k]` reads one
element of `table`, and no row is ever made for it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._ffi.score_layout import TableLayout
from jax_fmha._ffi.score_ops import Axis, UnsupportedError
from jax_fmha._ffi.score_primitives import ELEMENTWISE
from jax_fmha._ffi.score_scalar_builder import SMALL_ARRAY, Index, ScalarBuilder
from jax_fmha._graph import Graph, Step, is_float, joined
from jax_fmha._integers import is_at_most, maximum, minimum

MAX_UNROLLED = 256

_CUSTOM = frozenset({"custom_jvp", "custom_vjp"})
_REDUCTIONS: Mapping[str, Callable[..., jax.Array]] = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
    "reduce_xor": lax.bitwise_xor,
}


def scalarized(graph: Graph, layout: TableLayout, *, keeps_rules: bool) -> Graph:
    """Without `keeps_rules`, only the steps that can be hoisted keep custom derivatives."""
    target = ScalarBuilder(layout, affordable=maximum(SMALL_ARRAY, largest_input(graph)))
    inputs = [target.new_value(each) for each in graph.types[: graph.input_count]]
    source = _Source(graph, target, keeps_rules)
    return target.graph(inputs, [source.whole(value) for value in graph.outputs])


def largest_input(graph: Graph) -> int:
    return maximum(*(math.prod(each.shape) for each in graph.types[: graph.input_count]))


@dataclasses.dataclass
class _Source:
    """A graph that is being rewritten. All results are values of the new one."""

    graph: Graph
    target: ScalarBuilder
    keeps_rules: bool
    # For the graph of a custom derivative's call: the graph around it, and the step's inputs there.
    caller: "tuple[_Source, Sequence[int]] | None" = None

    def __post_init__(self) -> None:
        self._wholes: dict[int, int] = {}
        self._elements: dict[tuple[int, Index], int] = {}
        self._inlined: dict[Step, _Source] = {}
        self._needs: dict[int, frozenset[str]] = {}
        for value in range(self.graph.input_count):
            if self.caller:
                self._needs[value] = self.caller[0]._needs[self.caller[1][value]]
            else:
                self._wholes[value], self._needs[value] = value, self.target.needs(value)
        for step in self.graph.steps:
            needs = joined(*(self._needs[value] for value in step.inputs))
            self._needs.update(dict.fromkeys(step.outputs, needs))
            # Going through the scalars in order keeps the recursion shallow.
            for value in step.outputs:
                if not self._shape(value):
                    self._needs[value] = self.target.needs(self.element(value, ()))

    def whole(self, value: int) -> int:
        if self.caller and value < self.graph.input_count:
            return self.caller[0].whole(self.caller[1][value])
        if value not in self._wholes:
            step, shape = self.graph.producers[value], self._shape(value)
            if not shape:
                self._wholes[value] = self.element(value, ())
            elif self._axis(value) is not None or self._stays(step):
                self._copy(step)
            else:
                elements = [self.element(value, each) for each in self._unrolled(step, shape)]
                stack = self.target.one(lambda *x: jnp.stack(x).reshape(shape), *elements)
                self._wholes[value] = stack
        return self._wholes[value]

    def element(self, value: int, index: Index) -> int:
        zero = self.target.number(0)
        sizes = self._shape(value)
        index = tuple(zero if size == 1 else at for at, size in zip(index, sizes, strict=True))
        if (value, index) not in self._elements:
            self._elements[value, index] = self._element(value, index)
        return self._elements[value, index]

    def _shape(self, value: int) -> tuple[int, ...]:
        return self.graph.types[value].shape  # type: ignore[no-any-return]

    def _axis(self, value: int) -> Axis | None:
        return self.target.layout.axis_for(self._needs[value])

    def _stays(self, step: Step) -> bool:
        return step.name in _CUSTOM and self.keeps_rules

    def _unrolled(self, step: Step, shape: Sequence[int]) -> list[Index]:
        if 0 in shape or not is_at_most(math.prod(shape), MAX_UNROLLED):
            raise UnsupportedError(f"uses {step.name} on {math.prod(shape)} elements for each pair")
        return self.target.indices(shape)

    def _copy(self, step: Step) -> None:
        types = [self.graph.types[value] for value in step.outputs]
        results = self.target.copy(step, [self.whole(value) for value in step.inputs], types)
        self._wholes.update(zip(step.outputs, results, strict=True))

    def _element(self, value: int, index: Index) -> int:
        if self.caller and value < self.graph.input_count:
            return self.caller[0].element(self.caller[1][value], index)
        if step := self.graph.producers.get(value):
            if rule := self._rule(step, value, index):
                return rule(step, value, index)
            if self._axis(value) is None and not self._stays(step):
                raise UnsupportedError(f"uses {step.name}")
            if value not in self._wholes:
                self._copy(step)
        return self.target.read(self._wholes[value], index)

    def _rule(self, step: Step, value: int, index: Index) -> Callable[..., int] | None:
        """None if it is better, or only possible, to read the step's whole result."""
        axis, size = self._axis(value), math.prod(self._shape(value))
        is_moving = any(self.target.known(each) is None for each in index)
        total = size * self.target.layout.copies(self._needs[value])
        is_cheap = axis == Axis.NONE and (
            is_at_most(total, self.target.affordable) or not self._needs[value]
        )
        if is_moving and is_cheap and not self._only_selects(step):
            return None
        if step.name in ELEMENTWISE:
            ranks = {len(self._shape(each)) for each in step.inputs}
            is_same_size = step.name != "bitcast_convert_type" or ranks == {len(index)}
            return self._elementwise if is_same_size else None
        if step.name in _CUSTOM:
            return None if axis is not None or self.keeps_rules else self._custom
        if step.name in ("argmax", "argmin"):
            return self._position if axis is None else None
        if step.name in _REDUCTIONS or step.name == "dot_general":
            contraction = self._dot if step.name == "dot_general" else self._reduce
            return (
                contraction
                if axis is None or (axis != Axis.NONE and not is_at_most(size, MAX_UNROLLED))
                else None
            )
        if step.name in ("pad", "concatenate", "stack") and is_moving and axis is not None:
            return None
        return getattr(self, f"_from_{step.name}", None)

    def _only_selects(self, step: Step) -> bool:
        """Whether following the step back costs no arithmetic for each pair."""
        return step.name in ("squeeze", "transpose", "broadcast_in_dim", "iota") or (
            step.name == "dynamic_slice"
            and all(
                size in (1, whole)
                for size, whole in zip(
                    step.params["slice_sizes"], self._shape(step.inputs[0]), strict=True
                )
            )
        )

    def _broadcast(self, value: int, index: Index) -> int:
        return self.element(value, index if self._shape(value) else ())

    def _elementwise(self, step: Step, value: int, index: Index) -> int:
        operands = [self._broadcast(each, index) for each in step.inputs]
        return self.target.elementwise(step, operands, self.graph.types[value].dtype)

    def _custom(self, step: Step, value: int, index: Index) -> int:
        call = step.params["call"]
        if step not in self._inlined:
            self._inlined[step] = _Source(call, self.target, self.keeps_rules, (self, step.inputs))
        return self._inlined[step].element(call.outputs[step.outputs.index(value)], index)

    def _reduced(self, step: Step, index: Index) -> list[int]:
        (operand,), axes = step.inputs, step.params["axes"]
        places = self._unrolled(step, [self._shape(operand)[axis] for axis in axes])
        return [self.element(operand, _merged(index, axes, place)) for place in places]

    def _reduce(self, step: Step, value: int, index: Index) -> int:
        return self._accumulated(_REDUCTIONS[step.name], self._reduced(step, index), value)

    def _position(self, step: Step, value: int, index: Index) -> int:
        """Of the first extreme or NaN, as `jnp.select` needs it."""
        pick = lax.max if step.name == "argmax" else lax.min

        def position(*terms: jax.Array) -> jax.Array:
            best, found = functools.reduce(pick, terms), jnp.int32(0)
            for at, term in reversed(list(enumerate(terms))):
                found = jnp.where((term == best) | jnp.isnan(term), at, found)
            return found.astype(self.graph.types[value].dtype)

        return self.target.one(position, *self._reduced(step, index))

    def _dot(self, step: Step, value: int, index: Index) -> int:
        summed, shared = step.params["dimension_numbers"]
        batch = len(shared[0])
        middle = len(self._shape(step.inputs[0])) - len(summed[0])
        free = index[batch:middle], index[middle:]
        dtype = self.graph.types[value].dtype
        wide = jnp.promote_types(dtype, np.float32) if is_float(dtype) else dtype
        terms = []
        for place in self._unrolled(
            step, [self._shape(step.inputs[0])[each] for each in summed[0]]
        ):
            factors = [
                self.element(each, _merged(own, (*common, *axes), (*index[:batch], *place)))
                for each, own, common, axes in zip(step.inputs, free, shared, summed, strict=True)
            ]
            terms.append(self.target.one(lambda x, y: x.astype(wide) * y.astype(wide), *factors))
        return self._accumulated(jnp.add, terms, value)

    def _accumulated(self, function: Callable[..., Any], terms: Sequence[int], value: int) -> int:
        """Narrow floats are rounded only at the end, as XLA does."""
        dtype = self.graph.types[value].dtype
        wide = jnp.promote_types(dtype, np.float32) if is_float(dtype) else dtype
        return self.target.one(
            lambda *x: functools.reduce(function, (each.astype(wide) for each in x)).astype(dtype),
            *terms,
        )

    def _from_iota(self, step: Step, value: int, index: Index) -> int:
        dtype = self.graph.types[value].dtype
        return self.target.one(lambda x: x.astype(dtype), index[step.params["dimension"]])

    def _from_broadcast_in_dim(self, step: Step, value: int, index: Index) -> int:
        axes = step.params["broadcast_dimensions"]
        return self.element(step.inputs[0], tuple(index[axis] for axis in axes))

    def _from_squeeze(self, step: Step, value: int, index: Index) -> int:
        axes = step.params["dimensions"]
        zeros = [self.target.number(0)] * len(axes)
        return self.element(step.inputs[0], _merged(index, axes, zeros))

    def _from_transpose(self, step: Step, value: int, index: Index) -> int:
        return self.element(step.inputs[0], _merged((), step.params["permutation"], index))

    def _from_reshape(self, step: Step, value: int, index: Index) -> int:
        source, shape = self._shape(step.inputs[0]), self._shape(value)
        order = step.params["dimensions"] or range(len(source))
        sizes = [source[axis] for axis in order]
        if [size for size in sizes if size != 1] == [size for size in shape if size != 1]:
            kept = (at for at, size in zip(index, shape, strict=True) if size != 1)
            index = tuple(self.target.number(0) if size == 1 else next(kept) for size in sizes)
        else:
            index = self.target.unravel(self.target.ravel(index, shape), sizes)
        return self.element(step.inputs[0], _merged((), order, index))

    def _from_rev(self, step: Step, value: int, index: Index) -> int:
        mirrored = list(index)
        for axis in step.params["dimensions"]:
            last = self._shape(value)[axis] - 1
            mirrored[axis] = self.target.weighted_sum([(index[axis], -1)], last)
        return self.element(step.inputs[0], tuple(mirrored))

    def _from_slice(self, step: Step, value: int, index: Index) -> int:
        strides = step.params["strides"] or [1] * len(index)
        axes = zip(index, strides, step.params["start_indices"], strict=True)
        moved = tuple(self.target.weighted_sum([(at, stride)], start) for at, stride, start in axes)
        return self.element(step.inputs[0], moved)

    def _from_split(self, step: Step, value: int, index: Index) -> int:
        axis, moved = step.params["axis"], list(index)
        start = int(sum(step.params["sizes"][: step.outputs.index(value)]))
        moved[axis] = self.target.weighted_sum([(index[axis], 1)], start)
        return self.element(step.inputs[0], tuple(moved))

    def _from_unstack(self, step: Step, value: int, index: Index) -> int:
        row = self.target.number(step.outputs.index(value))
        return self.element(step.inputs[0], _merged(index, [step.params["axis"]], [row]))

    def _from_stack(self, step: Step, value: int, index: Index) -> int:
        axis = step.params["axis"]
        rest = index[:axis] + index[axis + 1 :]
        return self.target.choice(
            index[axis], len(step.inputs), lambda at: self.element(step.inputs[at], rest)
        )

    def _from_concatenate(self, step: Step, value: int, index: Index) -> int:
        axis = step.params["dimension"]
        ends = list(itertools.accumulate(self._shape(each)[axis] for each in step.inputs))
        rest = index[:axis] + index[axis + 1 :]

        def case(at: int) -> int:
            part = next(number for number, end in enumerate(ends) if at < end)
            place = self.target.number(at - [0, *ends][part])
            return self.element(step.inputs[part], _merged(rest, [axis], [place]))

        if self.target.known(index[axis]) is None:
            self._unrolled(step, ends[-1:])
        return self.target.choice(index[axis], ends[-1], case)

    def _from_pad(self, step: Step, value: int, index: Index) -> int:
        operand, filler = step.inputs
        places = []
        for at, size, (low, _, between) in zip(
            index, self._shape(operand), step.params["padding_config"], strict=True
        ):
            if (known := self.target.known(at)) is None:
                raise UnsupportedError("indexes the result of pad")
            place, remainder = divmod(known - int(low), int(between) + 1)
            if remainder or not 0 <= place < size:
                return self.element(filler, ())
            places.append(self.target.number(place))
        return self.element(operand, tuple(places))

    def _from_take(self, step: Step, value: int, index: Index) -> int:
        array, row = step.inputs
        if self._axis(array) is None:
            return self.element(array, (self.element(row, ()), *index))
        self._copy(step)
        return self.target.read(self._wholes[value], index)

    def _from_dynamic_slice(self, step: Step, value: int, index: Index) -> int:
        operand, *starts = step.inputs
        elements = {axis: self.element(each, ()) for axis, each in enumerate(starts)}
        return self._in_window(operand, step.params["slice_sizes"], elements, index)

    def _in_window(
        self, operand: int, sizes: Sequence[int], starts: Mapping[int, int], offsets: Index
    ) -> int:
        index = list(offsets)
        for axis, start in starts.items():
            first = self.target.clamped(start, self._shape(operand)[axis] - sizes[axis])
            index[axis] = self.target.weighted_sum([(first, 1), (offsets[axis], 1)])
        return self.element(operand, tuple(index))

    def _from_gather(self, step: Step, value: int, index: Index) -> int:
        (operand, indices), target = step.inputs, self.target
        numbers, sizes = step.params["dimension_numbers"], step.params["slice_sizes"]
        batch = tuple(at for axis, at in enumerate(index) if axis not in numbers.offset_dims)
        starts = {
            axis: self.element(indices, (*batch, target.number(column)))
            for column, axis in enumerate(numbers.start_index_map)
        }
        offsets = _merged(
            tuple(index[axis] for axis in numbers.offset_dims),
            (*numbers.operand_batching_dims, *numbers.collapsed_slice_dims),
            [batch[axis] for axis in numbers.start_indices_batching_dims]
            + [target.number(0)] * len(numbers.collapsed_slice_dims),
        )
        result, mode = self._in_window(operand, sizes, starts, offsets), step.params["mode"]
        dtype = self.graph.types[value].dtype
        fills = mode == lax.GatherScatterMode.FILL_OR_DROP
        if not starts or mode == lax.GatherScatterMode.CLIP or not (fills or is_float(dtype)):
            return result

        def in_range(axis: int, start: int) -> int:
            limits = jnp.iinfo(target.types[start].dtype)
            last = minimum(self._shape(operand)[axis] - sizes[axis], min(limits.max, 2**31 - 1))
            return target.one(lambda x: (x >= 0) & (x <= last), start)

        is_valid = target.total(lax.bitwise_and, itertools.starmap(in_range, starts.items()))
        if fills:
            outside = target.constant(step.params["fill_value"], dtype)
        else:  # An index out of range is clamped, but its gradient is dropped.
            outside = target.one(lax.stop_gradient, result)
        return target.one(lax.select, is_valid, result, outside)


def _merged(rest: Index, axes: Sequence[int], values: Sequence[int]) -> Index:
    """An index with `values` at `axes`, and `rest` elsewhere."""
    given, others = dict(zip(axes, values, strict=True)), iter(rest)
    return tuple(given[at] if at in given else next(others) for at in range(len(rest) + len(axes)))
