"""Builds a score function's graph of scalars, with its indices and sums grouped for hoisting."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._ffi.score_layout import TableLayout
from jax_fmha._ffi.score_ops import Axis, UnsupportedError
from jax_fmha._graph import SCORE_ROLES, Builder, Dependences, Step, is_float, joined
from jax_fmha._integers import exceeds, is_at_most, is_symbolic, minimum

SMALL_ARRAY = 2**18  # Elements that XLA makes in the time that a launch takes anyway.
_MAX_STEPS = 20_000

Index = tuple[int, ...]  # For each axis, an int32 value of the graph that is in range.

_FOLDED: Mapping[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "lt")
}


class ScalarBuilder(Builder):
    """It is `affordable` to make an array of so many elements for all heads."""

    def __init__(self, layout: TableLayout, affordable: int) -> None:
        super().__init__(keeps_rules=True)
        self.layout, self.affordable = layout, affordable
        self._needs = Dependences(self.types, SCORE_ROLES)
        self._seen = 0

    def needs(self, value: int) -> frozenset[str]:
        for step in self.steps[self._seen :]:
            self._needs.add(step)
        self._seen = len(self.steps)
        if self._seen > _MAX_STEPS:
            raise UnsupportedError(f"takes more than {_MAX_STEPS} operations on scalars")
        return self._needs[value]

    def axis(self, *values: int) -> Axis | None:
        return self.layout.axis_for(joined(*map(self.needs, values)))

    def one(self, function: Callable[..., jax.Array], *values: int) -> int:
        return self.call(function, *values)[0]

    def constant(self, value: Any, dtype: Any) -> int:
        """A symbolic size is computed by XLA, and reaches the kernels in a table."""
        if is_symbolic(value):
            return self.one(lambda: jnp.asarray(value, dtype))
        return super().constant(value, dtype)

    def number(self, value: int) -> int:
        return self.constant(value, np.int32)

    def known(self, value: int) -> int | None:
        return int(self.constants[value]) if value in self.constants else None

    def indices(self, shape: Sequence[int]) -> list[Index]:
        return [tuple(map(self.number, each)) for each in np.ndindex(*shape)]

    def weighted_sum(self, terms: Iterable[tuple[int, int]], offset: int = 0) -> int:
        """Of values and factors. Terms along one axis are added first, to be hoisted as one."""
        groups: dict[Axis | None, list[int]] = {axis: [] for axis in (*Axis, None)}
        for value, factor in terms:
            if (known := self.known(value)) is not None:
                offset += known * factor
            else:
                term = value if factor == 1 else self.one(lax.mul, value, self.number(factor))
                groups[self.axis(value)].append(term)
        if offset or not any(groups.values()):
            groups[Axis.NONE].append(self.number(offset))
        return self.total(lax.add, [self.total(lax.add, each) for each in groups.values() if each])

    def total(self, function: Callable[..., jax.Array], values: Iterable[int]) -> int:
        return functools.reduce(functools.partial(self.one, function), values)

    def ravel(self, index: Index, shape: Sequence[int]) -> int:
        return self.weighted_sum(
            (each, math.prod(shape[at + 1 :])) for at, each in enumerate(index)
        )

    def unravel(self, flat: int, shape: Sequence[int]) -> Index:
        if (known := self.known(flat)) is not None and not is_symbolic(*shape):
            return tuple(self.number(int(each)) for each in np.unravel_index(known, shape))
        index = []
        for at, size in enumerate(shape):
            value = self.one(lax.div, flat, self.number(math.prod(shape[at + 1 :])))
            index.append(self.one(lax.rem, value, self.number(size)))
        return tuple(index)

    def clamped(self, start: int, last: int) -> int:
        """An integer of any type, as an int32 from 0 to `last`."""
        if (known := self.known(start)) is not None or last == 0:
            return self.number(minimum(max(known or 0, 0), last))
        if self.types[start].dtype.itemsize < 4:
            start = self.one(lambda x: x.astype(np.int32), start)
        low, high = (self.constant(each, self.types[start].dtype) for each in (0, last))
        return self.one(lambda *x: lax.clamp(*x).astype(np.int32), low, start, high)

    def choice(self, index: int, count: int, case: Callable[[int], int]) -> int:
        if (known := self.known(index)) is not None:
            return case(known)
        return self.one(lax.select_n, index, *map(case, range(count)))

    def read(self, array: int, index: Index) -> int:
        """One element, by a "take" from a vector."""
        if not index:
            return array
        shape = self.types[array].shape
        known = [self.known(each) for each in index]
        starts = [each or 0 for each in known]
        limits = [size if at is None else at + 1 for at, size in zip(known, shape, strict=True)]
        moving = [axis for axis, at in enumerate(known) if at is None]
        index, shape = tuple(index[axis] for axis in moving), tuple(shape[axis] for axis in moving)
        if exceeds(math.prod(shape), 2**31 - 1):
            raise UnsupportedError(
                f"indexes an array of shape {shape}, with 2**31 elements or more"
            )
        array = self.one(lambda x: lax.slice(x, starts, limits).reshape(shape), array)
        if not index:
            return array

        # Each head first gets its own slice, unless heads that share one would copy too much.
        first = [axis for axis, each in enumerate(index) if self.axis(each) == Axis.NONE]
        rows = math.prod(shape[axis] for axis in first)
        copies = self.layout.copies(joined(*(self.needs(index[axis]) for axis in first)))
        if not (
            is_at_most(copies, rows) or is_at_most(copies * math.prod(shape) // rows, SMALL_ARRAY)
        ):
            first = []
        stages = [first, [axis for axis in range(len(index)) if axis not in first]]
        stages = [axes for axes in stages if axes]
        sizes = [math.prod(shape[axis] for axis in axes) for axes in stages]
        order = list(itertools.chain(*stages))
        array = self.one(lambda x: x.transpose(order).reshape(sizes), array)
        for axes in stages:
            row = self.ravel(tuple(index[axis] for axis in axes), [shape[axis] for axis in axes])
            kind = self.types[array]
            result = jax.ShapeDtypeStruct(kind.shape[1:], kind.dtype)
            (array,) = self.add("take", None, {}, [array, row], [result])
        return array

    def elementwise(self, step: Step, operands: Sequence[int], dtype: Any) -> int:
        constants = [self.constants.get(each) for each in operands]
        source = self.types[operands[-1]].dtype
        if step.name == "select_n" and constants[0] is not None:
            return operands[1 + min(max(int(constants[0]), 0), len(operands) - 2)]
        is_integer = jnp.issubdtype(source, jnp.integer)
        if step.name in _FOLDED and is_integer and all(each is not None for each in constants):
            with np.errstate(over="ignore"):
                return self.constant(_FOLDED[step.name](*constants), dtype)
        if self.axis(*operands) is None:
            if step.name in ("add", "sub") and is_float(dtype) and dtype.itemsize >= 4:
                return self._sum(*operands, is_difference=step.name == "sub")
            is_pair = {self.axis(each) for each in operands} == {Axis.QUERY, Axis.KEY}
            if step.name in ("eq", "ne") and is_integer and source.itemsize == 8 and is_pair:
                equal = self.one(_equal_by_halves, *operands)
                return equal if step.name == "eq" else self.one(lax.bitwise_not, equal)
        return self.copy(step, operands, [jax.ShapeDtypeStruct((), dtype)])[0]

    def _sum(self, left: int, right: int, *, is_difference: bool) -> int:
        """Makes `x + (a + b)` of `(x + a) + b` if that saves a table.

        Other parentheses stay, as `score + (sums[q] - sums[k])` needs them for its precision.
        """
        if is_difference:
            if self.axis(right) is None or right in self.constants:
                return self.one(lax.sub, left, right)
            right = self.one(lax.neg, right)
        for outer, term in ((left, right), (right, left)):
            step = self.producers.get(outer)
            if step and step.name == "add" and self.axis(outer) is None:
                for kept, other in (step.inputs, step.inputs[::-1]):
                    if self._share_a_table(other, term):
                        return self.one(lax.add, kept, self.one(lax.add, other, term))
        return self.one(lax.add, left, right)

    def _share_a_table(self, one: int, other: int) -> bool:
        """Whether their sum's table is no larger than the larger of theirs."""
        needs = self.needs(one), self.needs(other)
        return self.axis(one, other) is not None and joined(*needs) in needs


def _equal_by_halves(x: jax.Array, y: jax.Array) -> jax.Array:
    """IDs from NumPy have 64 bits in x64 mode, and tables only 32."""
    return (x.astype(np.uint32) == y.astype(np.uint32)) & (
        (x >> 32).astype(np.uint32) == (y >> 32).astype(np.uint32)
    )
