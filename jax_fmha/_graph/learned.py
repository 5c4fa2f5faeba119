"""How the arrays that a score function learns reach its result."""

from collections.abc import Sequence

from jax_fmha._graph.graph import MOVES, Graph, Step, is_float
from jax_fmha._graph.roles import SCORE_ROLES, dependence

_WITHOUT_GRADIENT = frozenset({"stop_gradient", "floor", "ceil", "round", "sign"})
_ADDITIVE = MOVES | {"add", "sub", "neg", "select_n", "convert_element_type", "concatenate"}


def differentiable_values(graph: Graph, inputs: Sequence[int]) -> set[int]:
    """Those that a gradient can flow through to `inputs`."""
    found = {value for value in inputs if is_float(graph.types[value].dtype)}
    for step in graph.steps:
        if step.name not in _WITHOUT_GRADIENT and not found.isdisjoint(step.inputs):
            found.update(value for value in step.outputs if is_float(graph.types[value].dtype))
    return found


def acts_as_bias(graph: Graph, captured: Sequence[int]) -> bool:
    """Whether these arrays' entries are only chosen and added, once the key matters.

    Otherwise, as with a slope or a temperature, the logits' derivative by an entry may be large
    and nearly the same for all the keys that a row attends to.
    """
    learned = differentiable_values(graph, [len(SCORE_ROLES) + index for index in captured])
    needs = dependence(graph, SCORE_ROLES)

    def varies(value: int) -> bool:
        return not needs[value].isdisjoint({"score", "kv", "distance"})

    def is_additive(step: Step) -> bool:
        if step.name in _ADDITIVE or not any(map(varies, step.inputs)):
            return True
        if step.name not in ("mul", "div"):
            return False
        factors = step.inputs if step.name == "mul" else step.inputs[1:]
        return any(value not in learned and not varies(value) for value in factors)

    return all(is_additive(step) for step in graph.steps if not learned.isdisjoint(step.outputs))
