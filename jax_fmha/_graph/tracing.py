"""Turns a user's function into a `Graph` and the arrays that it closes over."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.typing import DTypeLike

from jax_fmha._graph.graph import Graph, Step, is_float, is_narrow_float, needed_steps
from jax_fmha._graph.opaque import OPAQUE

_CALLS = frozenset(
    {"jit", "closed_call", "call", "core_call", "eval_jaxpr", "remat2", "checkpoint"}
)
_IDENTITIES = frozenset(
    {
        "copy",
        "device_put",
        "mesh_cast",
        "name",
        "optimization_barrier",
        "pcast",
        OPAQUE,
        "pvary",
        "reshard",
        "sharding_constraint",
    }
)


def trace(function: Callable[..., Any], *dtypes: DTypeLike) -> tuple[Graph, tuple[jax.Array, ...]]:
    """`function` takes one scalar of each dtype. The graph's outputs are its result's leaves."""
    return trace_arrays(function, [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes])


def trace_arrays(
    function: Callable[..., Any], types: Sequence[jax.ShapeDtypeStruct]
) -> tuple[Graph, tuple[jax.Array, ...]]:
    # JAX caches traces by function, but one whose closure has changed must be retraced.
    jaxpr = jax.make_jaxpr(lambda *arguments: function(*arguments))(*types)
    graph, captured = _flatten(jaxpr)
    return graph, tuple(jnp.asarray(array) for array in captured)


def _flatten(jaxpr: Any, *, keeps_rules: bool = True) -> tuple[Graph, list[Any]]:
    builder = Builder(keeps_rules=keeps_rules)
    arguments = [builder.new_value(each.aval) for each in _open(jaxpr).invars]
    outputs = builder.inline(jaxpr, arguments)
    steps = needed_steps(builder.steps, outputs)
    used = {*outputs, *(value for step in steps for value in step.inputs)}
    captured = {value: array for value, array in builder.captured.values() if value in used}
    graph = _renumbered(builder.types, [*arguments, *captured], steps, outputs)
    return graph, list(captured.values())


def _open(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _type_of(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def _renumbered(
    types: Sequence[jax.ShapeDtypeStruct],
    inputs: Sequence[int],
    steps: Sequence[Step],
    outputs: Sequence[int],
) -> Graph:
    order = [*inputs, *(value for step in steps for value in step.outputs)]
    numbers = {value: number for number, value in enumerate(order)}

    def renumber(values: Iterable[int]) -> tuple[int, ...]:
        return tuple(numbers[value] for value in values)

    return Graph(
        len(inputs),
        tuple(types[value] for value in order),
        tuple(
            dataclasses.replace(step, inputs=renumber(step.inputs), outputs=renumber(step.outputs))
            for step in steps
        ),
        renumber(outputs),
    )


class Builder:
    """Collects steps, and makes equal ones only once."""

    def __init__(self, *, keeps_rules: bool) -> None:
        self.keeps_rules = keeps_rules
        self.types: list[jax.ShapeDtypeStruct] = []
        self.steps: list[Step] = []
        self.captured: dict[int, tuple[int, Any]] = {}  # By the array's identity.
        self.constants: dict[int, np.ndarray] = {}
        self.producers: dict[int, Step] = {}
        self.results: dict[Hashable, tuple[int, ...]] = {}

    def new_value(self, aval: Any) -> int:
        self.types.append(_type_of(aval))
        return len(self.types) - 1

    def capture(self, array: Any) -> int:
        if id(array) not in self.captured:
            self.captured[id(array)] = self.new_value(jax.typeof(array)), array
        return self.captured[id(array)][0]

    def constant(self, value: Any, dtype: Any) -> int:
        array = np.asarray(value).astype(dtype)
        (result,) = self.add("constant", None, {"value": array}, [], [array])
        self.constants[result] = array
        return result

    def add(
        self,
        name: str,
        primitive: Primitive | None,
        params: Mapping[str, Any],
        inputs: Sequence[int],
        avals: Sequence[Any],
    ) -> Sequence[int]:
        step = Step(name, primitive, params, tuple(inputs), ())
        if step.operation not in self.results:
            outputs = self.results[step.operation] = tuple(map(self.new_value, avals))
            self.steps.append(dataclasses.replace(step, outputs=outputs))
            self.producers.update(dict.fromkeys(outputs, self.steps[-1]))
        return self.results[step.operation]

    def copy(self, step: Step, inputs: Sequence[int], avals: Sequence[Any]) -> Sequence[int]:
        if step.name == "constant":
            return [self.constant(step.params["value"], avals[0].dtype)]
        return self.add(step.name, step.primitive, step.params, inputs, avals)

    def graph(self, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
        return _renumbered(self.types, inputs, needed_steps(self.steps, outputs), outputs)

    def inline(self, jaxpr: Any, inputs: Sequence[int]) -> list[int]:
        constants = [self.capture(array) for array in getattr(jaxpr, "consts", ())]
        jaxpr = _open(jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> int:
            if not isinstance(atom, Literal):
                return values[atom]
            if isinstance(atom.val, jax.Array) or np.ndim(atom.val):
                return self.capture(atom.val)
            return self.constant(atom.val, _type_of(atom.aval).dtype)

        for equation in jaxpr.eqns:
            results = self.equation(equation, [read(atom) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def call(self, function: Callable[..., Any], *inputs: int) -> list[int]:
        return self.inline(jax.make_jaxpr(function)(*(self.types[each] for each in inputs)), inputs)

    def equation(self, equation: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        name, params = equation.primitive.name, equation.params
        if name in _IDENTITIES or not equation.outvars:
            return inputs[: len(equation.outvars)]
        if name in _CALLS:
            return self.inline(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], inputs)
        if name == "axis_index":  # The axis is bound here, but maybe not where the graph runs.
            return [self.capture(lax.axis_index(params["axis_name"]))]
        special = {
            "cond": self.branches,
            "convert_element_type": self.conversion,
            "custom_jvp_call": self.custom_derivative,
            "custom_vjp_call": self.custom_derivative,
            "dynamic_slice": self.indexing,
            "scan": self.scan,
            "while": self.loop,
        }
        return special.get(name, self.primitive)(equation, inputs)

    def primitive(self, equation: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        neutral = {"sharding": None, "out_sharding": None, "weak_type": False}
        params = {name: neutral.get(name, value) for name, value in equation.params.items()}
        avals = [each.aval for each in equation.outvars]
        # Some of jnp's functions, such as searchsorted, share a primitive that holds the operation.
        name = type(params["_prim"]).__name__.lower() if "_prim" in params else None
        return self.add(name or equation.primitive.name, equation.primitive, params, inputs, avals)

    def conversion(self, equation: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        source, target = self.types[inputs[0]].dtype, equation.params["new_dtype"]
        if source == target:
            return inputs
        before = self.producers.get(inputs[0])
        if before and before.name == "convert_element_type" and source == np.float32:
            (original,) = before.inputs
            if is_narrow_float(target) and self.types[original].dtype == target:
                return [original]
        # NumPy does not saturate floats that it makes integers of.
        if inputs[0] in self.constants and (is_float(target) or not is_float(source)):
            with np.errstate(over="ignore"):
                return [self.constant(self.constants[inputs[0]], target)]
        return self.primitive(equation, inputs)

    def indexing(self, equation: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        """Makes `array[i, j]` of `array[i][j]`, which would copy a row for each token."""
        operand, *starts = inputs
        kept = list(range(len(starts)))  # The operand's axes, among those of the first slice.
        while (before := self.producers.get(operand)) and before.name == "squeeze":
            (operand,) = before.inputs
            axes = np.delete(np.arange(self.types[operand].ndim), before.params["dimensions"])
            kept = [int(axes[axis]) for axis in kept]
        if not before or before.name != "dynamic_slice":
            return self.primitive(equation, inputs)
        (array, *all_starts), sizes = before.inputs, list(before.params["slice_sizes"])
        is_whole = all(sizes[axis] == self.types[array].shape[axis] for axis in kept)
        if not is_whole or len({self.types[each].dtype for each in (*starts, *all_starts)}) > 1:
            return self.primitive(equation, inputs)
        for axis, start, size in zip(kept, starts, equation.params["slice_sizes"], strict=True):
            all_starts[axis], sizes[axis] = start, size
        result = jax.ShapeDtypeStruct(sizes, self.types[array].dtype)
        params = {**before.params, "slice_sizes": tuple(sizes)}
        (sliced,) = self.add(before.name, before.primitive, params, [array, *all_starts], [result])
        dropped = [axis for axis in range(len(sizes)) if axis not in kept]
        return self.call(lambda x: lax.squeeze(x, dropped), sliced)

    def branches(self, equation: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        """Runs all branches. Those not taken pass no gradient to scalars, not even NaN."""
        if equation.params.get("branches_platforms") is not None:
            return self.primitive(equation, inputs)
        index, *operands = inputs
        results = []
        for number, branch in enumerate(equation.params["branches"]):

            def gate(index: jax.Array, x: jax.Array, number: int = number) -> jax.Array:
                return lax.select(index == number, x, lax.stop_gradient(x))

            gated = [
                self.call(gate, index, each)[0]
                if is_float(self.types[each].dtype) and not self.types[each].shape
                else each
                for each in operands
            ]
            results.append(self.inline(branch, gated))
        return [self.call(lax.select_n, index, *cases)[0] for cases in zip(*results, strict=True)]

    def nested(self, jaxprs: Sequence[Any], *, keeps_rules: bool) -> tuple[list[Graph], list[int]]:
        """Graphs that take what any of them captures before their own inputs, and those values."""
        flat = [_flatten(jaxpr, keeps_rules=keeps_rules) for jaxpr in jaxprs]
        shared = list(dict.fromkeys(self.capture(each) for _, arrays in flat for each in arrays))
        graphs = []
        for graph, arrays in flat:
            arguments = graph.input_count - len(arrays)
            own = {self.capture(each): arguments + index for index, each in enumerate(arrays)}
            types = [*graph.types, *(self.types[value] for value in shared)]
            first = [own.get(value, len(graph.types) + index) for index, value in enumerate(shared)]
            inputs = [*first, *range(arguments)]
            graphs.append(_renumbered(types, inputs, graph.steps, graph.outputs))
        return graphs, shared

    def custom_derivative(self, equation: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        call = equation.params["call_jaxpr"]
        # A rule calls the function that it belongs to, so rules inside rules would never end.
        if not self.keeps_rules:
            return self.inline(call, inputs)
        name = equation.primitive.name.removesuffix("_call")
        rule = _rule_of(equation, is_forward=name == "custom_jvp")
        (call,), for_call = self.nested([call], keeps_rules=False)
        (rule,), for_rule = self.nested([rule], keeps_rules=False)
        shared = list(dict.fromkeys([*for_call, *for_rule]))
        types = [self.types[value] for value in (*shared, *inputs)]
        count = len(shared)

        def own(arrays: Sequence[jax.Array], values: Sequence[int]) -> list[jax.Array]:
            return [*(arrays[shared.index(value)] for value in values), *arrays[count : len(types)]]

        def whole_rule(*arrays: jax.Array) -> list[jax.Array]:
            floats = [each for each in arrays[:count] if is_float(each.dtype)]
            if name == "custom_jvp":
                return rule(*own(arrays, for_rule), *arrays[len(types) + len(floats) :])
            zeros = [jnp.zeros(each.shape, each.dtype) for each in floats]
            return [*zeros, *rule(*own(arrays, for_rule), *arrays[len(types) :])]

        avals = [_type_of(each.aval) for each in equation.outvars]
        params = {"call": call, "rule": rule}
        if shared:
            linear = [
                each for each in (types if name == "custom_jvp" else avals) if is_float(each.dtype)
            ]
            params = {
                "call": trace_arrays(lambda *arrays: call(*own(arrays, for_call)), types)[0],
                "rule": trace_arrays(whole_rule, [*types, *linear])[0],
            }
        return self.add(name, None, params, [*shared, *inputs], avals)

    def scan(self, equation: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        jaxpr = equation.params["jaxpr"]
        (body,), shared = self.nested([jaxpr], keeps_rules=self.keeps_rules)

        def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        carries = unstacked(equation.outvars, _open(jaxpr).outvars)
        params = {
            "body": body,
            "constants": len(shared) + unstacked(equation.invars, _open(jaxpr).invars) - carries,
            "carries": carries,
            "length": equation.params["length"],
            "reverse": equation.params["reverse"],
        }
        avals = [each.aval for each in equation.outvars]
        return self.add("scan", None, params, [*shared, *inputs], avals)

    def loop(self, equation: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        jaxprs = [equation.params["cond_jaxpr"], equation.params["body_jaxpr"]]
        (condition, body), shared = self.nested(jaxprs, keeps_rules=self.keeps_rules)
        inputs = [*shared, *inputs]
        types = [self.types[value] for value in inputs]
        first = len(shared)
        middle = first + equation.params["cond_nconsts"]
        last = middle + equation.params["body_nconsts"]
        params = {
            "condition": trace_arrays(lambda *x: condition(*x[:middle], *x[last:]), types)[0],
            "body": trace_arrays(lambda *x: body(*x[:first], *x[middle:]), types)[0],
            "constants": last,
        }
        return self.add("while", None, params, inputs, types[last:])


def _rule_of(equation: JaxprEqn, *, is_forward: bool) -> Any:
    """The jaxpr of a custom derivative, as `Step` describes it."""
    primitive: Any = equation.primitive
    avals: list[Any] = [each.aval for each in equation.invars]
    outs: list[Any] = [each.aval for each in equation.outvars]
    floats = [index for index, aval in enumerate(avals) if is_float(aval.dtype)]
    # As in JAX, what the function closes over gets no gradient through it.
    moving = [index for index in floats if index >= equation.params["num_consts"]]

    def rule(primals: list[jax.Array], linear: list[jax.Array]) -> list[jax.Array]:
        def function(*moved: jax.Array) -> list[jax.Array]:
            operands = dict(enumerate(primals)) | dict(zip(moving, moved, strict=True))
            params = primitive.get_bind_params(equation.params)
            results = primitive.bind(*operands.values(), **params)
            return [each for each in results if is_float(each.dtype)]

        at = [primals[index] for index in moving]
        if is_forward:
            tangents = [linear[floats.index(index)] for index in moving]
            return list(jax.jvp(function, at, tangents)[1])
        found = dict(zip(moving, jax.vjp(function, *at)[1](linear), strict=True))
        return [found[each] if each in found else jnp.zeros_like(primals[each]) for each in floats]

    linear = [each for each in (avals if is_forward else outs) if is_float(each.dtype)]
    return jax.make_jaxpr(rule)(avals, linear)
