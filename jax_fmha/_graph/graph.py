"""A user's function of scalars as a flat list of steps, which compares by structure."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jax_fmha._graph.opaque import opaque
from jax_fmha._varying import vary_together

MOVES = frozenset(
    {
        "gather",
        "dynamic_slice",
        "slice",
        "squeeze",
        "reshape",
        "transpose",
        "rev",
        "broadcast_in_dim",
        "take",
    }
)
"""Steps whose result holds only elements of their first input, or a fill value."""

_KEEP_WIDTH = MOVES | {"concatenate", "convert_element_type", "select_n", "stop_gradient"}


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A primitive's equation, or one of these, which have no primitive:

    - "constant": `value` is a NumPy array without axes.
    - "take": the first input's row that the second gives, which is in range.
    - "custom_jvp": `call` is a `Graph` of the inputs. `rule` takes them and the tangents of the
      floats among them, and gives the tangents of the float outputs.
    - "custom_vjp": the same, but `rule` goes from the outputs' cotangents to the inputs'.
    - "scan" and "while": `body`, and the latter's `condition`, are graphs of all the inputs. Those
      are `constants` of them, then `carries`, then what a scan runs along.
    """

    name: str
    primitive: Primitive | None
    params: Mapping[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @functools.cached_property
    def operation(self) -> Hashable:
        """What the step does, wherever its results go."""
        return self.name, self.primitive, _hashable(self.params), self.inputs

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Step)
            and self.operation == other.operation
            and self.outputs == other.outputs
        )

    def __hash__(self) -> int:
        return hash((self.operation, self.outputs))


@dataclasses.dataclass(frozen=True, repr=False)
class Graph:
    """Values are numbered. The first are the inputs: the arguments, then the captured arrays."""

    input_count: int
    types: tuple[jax.ShapeDtypeStruct, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @property
    def output(self) -> int:
        (output,) = self.outputs
        return output

    @functools.cached_property
    def producers(self) -> Mapping[int, Step]:
        return {value: step for step in self.steps for value in step.outputs}

    def inputs_of(self, value: int) -> frozenset[int]:
        """The graph's inputs that it takes to compute `value`."""
        return self._inputs_of[value]

    def constant(self, value: int) -> np.ndarray | None:
        step = self.producers.get(value)
        return step.params["value"] if step and step.name == "constant" else None

    def steps_for(self, wanted: Iterable[int], known: Iterable[int] = ()) -> list[Step]:
        return needed_steps(self.steps, wanted, known)

    def evaluate(
        self, known: Mapping[int, jax.Array], wanted: Sequence[int], *, widen: bool = False
    ) -> list[jax.Array]:
        """Runs the steps that lead from `known` to `wanted`.

        A narrow float may be given in float32. It stays so while it is only indexed, and so its
        gradient is summed in float32. With `widen`, narrow results come in float32 too.
        """
        values = dict(known)

        def narrow(value: int) -> jax.Array:
            dtype = self.types[value].dtype
            return values[value].astype(dtype) if is_narrow_float(dtype) else values[value]

        def wide(value: int) -> jax.Array:
            is_narrow = is_narrow_float(self.types[value].dtype)
            return values[value].astype(np.float32) if is_narrow else values[value]

        for step in self.steps_for(wanted, known):
            operands = list(map(wide if step.name in _KEEP_WIDTH else narrow, step.inputs))
            values.update(zip(step.outputs, _run(step, vary_together(*operands)), strict=True))
        return [(wide if widen else narrow)(value) for value in wanted]

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        return self.evaluate(dict(enumerate(inputs)), self.outputs)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Graph({len(self.steps)} steps)"

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.input_count, self.types, self.steps, self.outputs))

    @functools.cached_property
    def _inputs_of(self) -> Mapping[int, frozenset[int]]:
        found = {value: frozenset({value}) for value in range(self.input_count)}
        for step in self.steps:
            union = frozenset[int]().union(*(found[value] for value in step.inputs))
            found.update(dict.fromkeys(step.outputs, union))
        return found


def needed_steps(
    steps: Sequence[Step], wanted: Iterable[int], known: Iterable[int] = ()
) -> list[Step]:
    given = set(known)
    needed = set(wanted) - given
    kept = []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed |= set(step.inputs) - given
    return kept[::-1]


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_narrow_float(dtype: Any) -> bool:
    return is_float(dtype) and dtype.itemsize < 4


def map_broadcast(function: Callable[..., Any], rank: int, *arrays: jax.Array) -> Any:
    """Maps `function` over the arrays' first `rank` axes, along which size 1 means shared.

    The results have size 1 along an axis that no array spans.
    """
    if rank == 0:
        return function(*arrays)
    axes = [None if array.shape[0] == 1 else 0 for array in arrays]
    operands = [
        lax.squeeze(array, (0,)) if axis is None else array
        for array, axis in zip(arrays, axes, strict=True)
    ]
    inner = functools.partial(map_broadcast, function, rank - 1)
    if 0 not in axes:
        return jax.tree.map(lambda result: jnp.expand_dims(result, 0), inner(*operands))
    return jax.vmap(inner, in_axes=tuple(axes))(*operands)


def _hashable(value: Any) -> Hashable:
    """Numbers go by their bits: NaN must equal itself, and -0.0 must not equal 0.0."""
    if isinstance(value, np.ndarray | np.generic | float):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    if isinstance(value, Mapping):
        return tuple((name, _hashable(each)) for name, each in sorted(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(_hashable, value))
    return value if isinstance(value, Hashable) else id(value)


def _run(step: Step, operands: list[jax.Array]) -> Sequence[jax.Array]:
    if step.primitive is None:
        return _OWN_STEPS[step.name](*operands, **step.params)
    params = step.primitive.get_bind_params(dict(step.params))  # type: ignore[no-untyped-call]
    results = step.primitive.bind(*operands, **params)  # type: ignore[no-untyped-call]
    if step.name in ("abs", "mul", "neg", "sub"):
        return [opaque(results)]
    return results if step.primitive.multiple_results else [results]  # type: ignore[no-any-return]


def _call_varying(graph: Graph, *operands: jax.Array) -> list[jax.Array]:
    """Carries and tangents must vary as their counterparts do, even if they are constant."""
    return vary_together(*operands, *graph(*operands))[len(operands) :]


def _floats(arrays: Iterable[jax.Array], like: Iterable[Any]) -> list[jax.Array]:
    return [array for array, each in zip(arrays, like, strict=True) if is_float(each.dtype)]


def _custom_jvp(*operands: jax.Array, call: Graph, rule: Graph) -> Sequence[jax.Array]:
    function = jax.custom_jvp(lambda *primals: _call_varying(call, *primals))

    @function.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        outs = function(*primals)
        floats = iter(_call_varying(rule, *primals, *_floats(tangents, primals)))
        return outs, [
            next(floats) if is_float(out.dtype) else np.zeros(out.shape, jax.dtypes.float0)
            for out in outs
        ]

    return function(*operands)


def _custom_vjp(*operands: jax.Array, call: Graph, rule: Graph) -> Sequence[jax.Array]:
    function = jax.custom_vjp(lambda *primals: _call_varying(call, *primals))

    def backward(primals: Any, cotangents: Any) -> Any:
        outs = [call.types[value] for value in call.outputs]
        floats = iter(_call_varying(rule, *primals, *_floats(cotangents, outs)))
        return tuple(next(floats) if is_float(each.dtype) else None for each in primals)

    function.defvjp(lambda *primals: (function(*primals), primals), backward)
    return function(*operands)


def _scan(
    *operands: jax.Array, body: Graph, constants: int, carries: int, length: int, reverse: bool
) -> Sequence[jax.Array]:
    def advance(carry: list[jax.Array], rows: Any) -> Any:
        results = _call_varying(body, *operands[:constants], *carry, *rows)
        return results[:carries], results[carries:]

    rest = list(operands[constants:])
    carry, stacked = lax.scan(advance, rest[:carries], rest[carries:], length, reverse)
    return [*carry, *stacked]


def _while(
    *operands: jax.Array, condition: Graph, body: Graph, constants: int
) -> Sequence[jax.Array]:
    return lax.while_loop(
        lambda carry: condition(*operands[:constants], *carry)[0],
        lambda carry: _call_varying(body, *operands[:constants], *carry),
        list(operands[constants:]),
    )


_OWN_STEPS: Mapping[str, Callable[..., Sequence[jax.Array]]] = {
    "constant": lambda value: [jnp.asarray(value)],
    "take": lambda array, row: [
        lax.dynamic_index_in_dim(array, row, keepdims=False, allow_negative_indices=False)
    ],
    "custom_jvp": _custom_jvp,
    "custom_vjp": _custom_vjp,
    "scan": _scan,
    "while": _while,
}
