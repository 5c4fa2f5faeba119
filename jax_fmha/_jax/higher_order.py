"""Derivatives of any order, for operations whose own derivatives have no kernel.

They are operations too, and expand into plain JAX only when they are lowered. So one that nothing
uses, as under `stop_gradient`, leaves no residuals, no code and no warning behind.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_fmha._jax.derivatives import is_moving, summed_to, unless_zero
from jax_fmha._jax.operation import Call, Operation
from jax_fmha._jax.sharding import ResultType


class Point(NamedTuple):
    operands: Any  # Of the operation that is differentiated.
    vectors: tuple[Any, ...]  # Tangents of the chosen leaves, or cotangents of all results or None.


@dataclasses.dataclass(frozen=True)
class Derivative:
    operation: Operation[Any, Any]
    options: Any
    chosen: tuple[int, ...]  # The leaves of the operands that it is taken by.
    inner_rank: int  # Of the first leaf. Unlike the batch's rank, it stays the same under vmap.
    summed_axes: tuple[tuple[int, ...], ...] = ()  # Of each chosen leaf's gradient.

    def batch_rank(self, point: Point) -> int:
        return jax.tree.leaves(point)[0].ndim - self.inner_rank

    def leaves(self, point: Point) -> list[Any]:
        leaves = jax.tree.leaves(point.operands)
        return [leaves[index] for index in self.chosen]

    def moved(self, point: Point, arrays: Sequence[jax.Array]) -> Any:
        """The operands, with `arrays` for the chosen leaves."""
        leaves, tree = jax.tree.flatten(point.operands)
        given = dict(zip(self.chosen, arrays, strict=True))
        return jax.tree.unflatten(tree, [given.get(at, leaf) for at, leaf in enumerate(leaves)])


class _HigherOrder(Operation[Point, Derivative]):
    def unsupported_reason(self, operands: Point, options: Derivative) -> str | None:
        return "the kernels have no second derivatives"

    def unread_by_xla(self, operands: Point, options: Derivative) -> Any:
        return options.operation.unread_by_xla(operands.operands, options.options)


class PushForward(_HigherOrder):
    """Gives the tangents of an operation's results."""

    def result_types(self, operands: Point, options: Derivative) -> Sequence[ResultType]:
        return options.operation.result_types(operands.operands, options.options)

    def with_xla(self, operands: Point, options: Derivative) -> Sequence[jax.Array]:
        pairs = map(jnp.broadcast_arrays, options.leaves(operands), operands.vectors)
        primals, tangents = zip(*pairs, strict=True)

        def results(*arrays: jax.Array) -> list[jax.Array]:
            return list(
                options.operation.with_xla(options.moved(operands, arrays), options.options)
            )

        return jax.jvp(results, primals, tangents)[1]


class PullBack(_HigherOrder):
    """Gives the gradients of the chosen leaves."""

    def result_types(self, operands: Point, options: Derivative) -> Sequence[ResultType]:
        rank = options.batch_rank(operands)
        leaves = zip(options.leaves(operands), options.summed_axes, strict=True)
        return [ResultType(leaf.shape[rank:], leaf.dtype, summed) for leaf, summed in leaves]

    def with_xla(self, operands: Point, options: Derivative) -> Sequence[jax.Array]:
        rank = options.batch_rank(operands)
        batch = jnp.broadcast_shapes(*(leaf.shape[:rank] for leaf in jax.tree.leaves(operands)))
        types = zip(options.leaves(operands), self.result_types(operands, options), strict=True)
        primals = [
            jnp.broadcast_to(leaf, each.along_batch(batch, 1) + each.shape) for leaf, each in types
        ]

        def product(arrays: Sequence[jax.Array]) -> Any:
            moved = options.moved(operands, arrays)
            return _product(options.operation, moved, options.options, operands.vectors)

        return jax.grad(product)(primals)


def _product(
    operation: Operation[Any, Any], operands: Any, options: Any, cotangents: Sequence[Any]
) -> Any:
    """The inner product of the results with their cotangents."""
    if operation is pull_back:
        # It equals that of a tangent with the gradient's own cotangents. A third transpose of a
        # scan would keep a gradient of all keys for each block of queries.
        pairs = zip(options.chosen, cotangents, strict=True)
        tangents = {index: each for index, each in pairs if each is not None}
        point = Point(operands.operands, tuple(tangents.values()))
        derivative = dataclasses.replace(options, chosen=tuple(tangents))
        return _product(push_forward, point, derivative, operands.vectors)
    pairs = zip(operation.with_xla(operands, options), cotangents, strict=True)
    return sum((one * other).sum(dtype=jnp.float32) for one, other in pairs if other is not None)


push_forward, pull_back = PushForward("push_forward"), PullBack("pull_back")


def differentiate_lazily(operation: Operation[Any, Any]) -> None:
    """The results stay the kernel's. It can also be transposed, where it is linear."""

    def jvp(
        primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call[Any]
    ) -> tuple[Sequence[jax.Array], Sequence[Any]]:
        results = operation.primitive.bind(*primals, call=call)
        indices = range(len(primals))
        unread = jax.tree.leaves(
            operation.unread_by_xla(call.tree.unflatten(indices), call.options)
        )
        chosen = tuple(each for each in indices if each not in unread and is_moving(tangents[each]))
        if not chosen:
            return results, [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]
        point = Point(call.tree.unflatten(primals), tuple(tangents[index] for index in chosen))
        derivative = Derivative(operation, call.options, chosen, primals[0].ndim - call.batch_rank)
        return results, push_forward(point, derivative, call.batch_rank, call.implementation)

    def transpose(cotangents: Sequence[Any], *leaves: Any, call: Call[Any]) -> list[Any]:
        wanted = {i: leaf.aval for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)}
        if all(unless_zero(each) is None for each in cotangents):
            return [None] * len(leaves)
        # A linear function has the same gradient everywhere.
        known = [
            ad.instantiate_zeros(ad.Zero(wanted[index])) if index in wanted else leaf
            for index, leaf in enumerate(leaves)
        ]
        operands, rank = call.tree.unflatten(known), call.batch_rank
        derivative = Derivative(operation, call.options, tuple(wanted), known[0].ndim - rank)
        if operation is push_forward and min(wanted) >= (first := len(leaves) - len(operands[1])):
            # Without the detour through its tangents, this takes one derivative less.
            chosen = tuple(call.options.chosen[index - first] for index in wanted)
            operands, derivative = operands[0], dataclasses.replace(call.options, chosen=chosen)
        summed = tuple(
            tuple(axis - rank for axis in range(rank) if aval.shape[axis] == 1)
            for aval in wanted.values()
        )
        point = Point(operands, tuple(map(unless_zero, cotangents)))
        derivative = dataclasses.replace(derivative, summed_axes=summed)
        results = iter(pull_back(point, derivative, rank, call.implementation))
        return [
            summed_to(next(results), wanted[index]) if index in wanted else None
            for index in range(len(leaves))
        ]

    ad.primitive_jvps[operation.primitive] = jvp
    ad.primitive_transposes[operation.primitive] = transpose


differentiate_lazily(push_forward)
differentiate_lazily(pull_back)
