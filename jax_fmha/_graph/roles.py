"""Which of a function's arguments each of its values depends on."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_fmha._graph.graph import Graph, Step

SCORE_ROLES = ("score", "b", "h", "q", "kv")
MASK_ROLES = SCORE_ROLES[1:]

_POSITIONS = frozenset({"q", "kv"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_SMALL_OFFSET = 2**20


class _Affine(NamedTuple):
    """`q * q_idx + kv * kv_idx + offset`, modulo the integers' range."""

    q: int
    kv: int
    offset: int | None  # None unless it is a constant.
    rest: frozenset[str]  # What the offset depends on.

    @property
    def may_wrap(self) -> bool:
        is_small = self.offset is not None and abs(self.offset) <= _SMALL_OFFSET
        return not (is_small and max(abs(self.q), abs(self.kv), abs(self.q + self.kv)) <= 1)

    def times(self, factor: int) -> "_Affine":
        offset = None if self.offset is None else self.offset * factor
        return _Affine(self.q * factor, self.kv * factor, offset, self.rest)

    def plus(self, other: "_Affine") -> "_Affine":
        offset = None if self.offset is None or other.offset is None else self.offset + other.offset
        return _Affine(self.q + other.q, self.kv + other.kv, offset, self.rest | other.rest)


class Dependences:
    """Works out `dependence` step by step, also for a graph that is still being built."""

    def __init__(self, types: Sequence[jax.ShapeDtypeStruct], roles: Sequence[str]) -> None:
        self._types = types
        self._found = {value: frozenset({role}) for value, role in enumerate(roles)}
        self._forms = {
            value: _Affine(int(role == "q"), int(role == "kv"), 0, frozenset())
            for value, role in enumerate(roles)
            if role in _POSITIONS
        }

    def __getitem__(self, value: int) -> frozenset[str]:
        return self._found.get(value, frozenset())

    def add(self, step: Step) -> None:
        needs = joined(*(self[value] for value in step.inputs))
        form = self._affine_form(step)
        if form and needs >= _POSITIONS and form.q == -form.kv and not form.rest & _POSITIONS:
            needs = form.rest | {"distance"}
        self._found.update(dict.fromkeys(step.outputs, needs))
        if form and step.name not in _COMPARISONS:
            self._forms[step.outputs[0]] = form

    def _affine_form(self, step: Step) -> _Affine | None:
        """That of the result, or for a comparison that of the difference of its sides."""
        numbers = step.inputs if step.name in _COMPARISONS else (*step.inputs, *step.outputs)
        dtypes = [self._types[value].dtype for value in numbers]
        if not all(
            jnp.issubdtype(each, jnp.signedinteger) and each.itemsize >= 4 for each in dtypes
        ):
            return None
        if step.name == "constant":
            return _Affine(0, 0, int(step.params["value"]), frozenset())
        forms = [self._forms.get(value, _Affine(0, 0, None, self[value])) for value in step.inputs]
        # Sums and multiples stay exact when they wrap. Comparing or widening them does not.
        may_wrap = any(form.may_wrap for form in forms)
        if step.name == "convert_element_type":
            return None if may_wrap and dtypes[1].itemsize > dtypes[0].itemsize else forms[0]
        if step.name == "neg":
            return forms[0].times(-1)
        if step.name == "add":
            return forms[0].plus(forms[1])
        if step.name == "sub" or (step.name in _COMPARISONS and not may_wrap):
            return forms[0].plus(forms[1].times(-1))
        if step.name == "mul":
            for form, other in (forms, forms[::-1]):
                if form.q == form.kv == 0 and form.offset is not None:
                    return other.times(form.offset)
        return None


def dependence(graph: Graph, roles: Sequence[str]) -> list[frozenset[str]]:
    """For each value, the roles of the arguments that it depends on.

    "distance" stands in place of "q" and "kv" if they matter only through `q - kv`. Such a value
    can be evaluated at any pair with that distance. It never comes together with either.
    """
    found = Dependences(graph.types, roles)
    for step in graph.steps:
        found.add(step)
    return [found[value] for value in range(len(graph.types))]


def joined(*dependences: frozenset[str]) -> frozenset[str]:
    """What a function of values with these dependences depends on."""
    union = frozenset[str]().union(*dependences)
    return (
        union - {"distance"} | _POSITIONS if "distance" in union and union & _POSITIONS else union
    )
