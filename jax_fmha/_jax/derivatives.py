"""Differentiation rules for operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jax_fmha._jax import sharding
from jax_fmha._jax.operation import Call, Operation


def tangents_of(
    function: Callable[..., Sequence[jax.Array]],
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
) -> list[jax.Array]:
    """`jax.jvp` of `function`, holding the primals whose tangent is None constant."""
    moving = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}

    def of_moving(values: dict[int, jax.Array]) -> list[jax.Array]:
        return list(function(*(values.get(index, primal) for index, primal in enumerate(primals))))

    return jax.jvp(of_moving, ({index: primals[index] for index in moving},), (moving,))[1]


def unless_zero(tangent: Any) -> jax.Array | None:
    return None if isinstance(tangent, ad.Zero) else tangent


def is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and jnp.issubdtype(tangent.dtype, jnp.inexact)


def summed_to(gradient: jax.Array, aval: Any) -> jax.Array:
    """Adds up the gradients of the batch elements that share an operand."""
    shared = tuple(axis for axis, size in enumerate(aval.shape) if size != gradient.shape[axis])
    if shared:
        gradient = gradient.sum(shared, keepdims=True)
    return sharding.with_spec(gradient.astype(aval.dtype), tuple(aval.sharding.spec))


def differentiate_with_xla(operation: Operation[Any, Any]) -> None:
    """The results stay the kernel's. Derivatives of any order are those of the plain-JAX form."""

    def rule(
        primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call[Any]
    ) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
        def with_xla(*leaves: jax.Array) -> Sequence[jax.Array]:
            return operation(call.tree.unflatten(leaves), call.options, call.batch_rank, "xla")

        results = operation.primitive.bind(*primals, call=call)
        return results, tangents_of(with_xla, primals, list(map(unless_zero, tangents)))

    ad.primitive_jvps[operation.primitive] = rule


def refuse_derivatives(operation: Operation[Any, Any], message: str) -> None:
    def rule(*_: Any, **__: Any) -> Any:
        raise NotImplementedError(message)

    ad.primitive_jvps[operation.primitive] = rule


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def without_derivative(message: str, arrays: Any) -> Any:
    """Gives `arrays`, but raises with `message` if any is being differentiated."""
    return arrays


@without_derivative.defjvp
def _refuse(message: str, *_: Any) -> NoReturn:
    raise NotImplementedError(message)
