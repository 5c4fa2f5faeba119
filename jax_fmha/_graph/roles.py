"""Which of a function's arguments each of its values depends on."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._graph.graph import Graph, Step

SCORE_ROLES = ("score", "b", "h", "q", "kv")
MASK_ROLES = SCORE_ROLES[1:]

_POSITIONS = frozenset({"q", "kv"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


class _Affine(NamedTuple):
    """`q * q_idx + kv * kv_idx`, plus something that depends on `rest`."""

    q: int
    kv: int
    rest: frozenset[str]

    def times(self, factor: int) -> "_Affine":
        return _Affine(self.q * factor, self.kv * factor, self.rest)

    def plus(self, other: "_Affine") -> "_Affine":
        return _Affine(self.q + other.q, self.kv + other.kv, self.rest | other.rest)


class Dependences:
    """Works out `dependence` step by step, also for a graph that is still being built."""

    def __init__(self, types: Sequence[jax.ShapeDtypeStruct], roles: Sequence[str]) -> None:
        self._types = types
        self._found = {value: frozenset({role}) for value, role in enumerate(roles)}
        self._forms = {
            value: _Affine(int("q" in each), int("kv" in each), each - _POSITIONS)
            for value, each in self._found.items()
        }
        self._constants: dict[int, np.ndarray] = {}

    def __getitem__(self, value: int) -> frozenset[str]:
        return self._found.get(value, frozenset())

    def add(self, step: Step) -> None:
        if step.name == "constant":
            self._constants[step.outputs[0]] = step.params["value"]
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
        forms = [self._forms.get(value, _Affine(0, 0, self[value])) for value in step.inputs]
        if step.name == "convert_element_type":
            return forms[0]
        if step.name == "neg":
            return forms[0].times(-1)
        if step.name == "add":
            return forms[0].plus(forms[1])
        if step.name == "sub" or step.name in _COMPARISONS:
            return forms[0].plus(forms[1].times(-1))
        if step.name == "mul":
            for value, other in zip(step.inputs, reversed(forms), strict=True):
                if value in self._constants:
                    return other.times(int(self._constants[value]))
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
