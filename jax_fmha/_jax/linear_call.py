"""A linear function with a transpose of its own.

`custom_vjp` would forbid forward mode, and JAX's `linear_call` cannot be mapped over an axis that
the function's collectives name.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jax_fmha._jax.derivatives import is_moving, tangents_of, unless_zero


@dataclasses.dataclass(frozen=True, eq=False)
class _Functions:
    tree: PyTreeDef  # Of the operands: `(like, fixed, linear)`.
    apply: Callable[[Any, Any], Any]
    transposed: Callable[[Any, Any], Any]


def linear_call(
    apply: Callable[[Any, Any], Any],
    transposed: Callable[[Any, Any], Any],
    fixed: Any,
    linear: Any,
    like: Sequence[jax.Array],
) -> Sequence[jax.Array]:
    """Gives `apply(fixed, linear)`, a list of arrays with the types of `like`.

    `transposed(fixed, cotangents)` gets None for those that are zero, and gives a pytree like
    `linear`. Neither function may close over traced values.
    """
    leaves, tree = jax.tree.flatten((list(like), fixed, linear))
    return _primitive.bind(*leaves, functions=_Functions(tree, apply, transposed))


def _apply(*leaves: jax.Array, functions: _Functions) -> Sequence[jax.Array]:
    return functions.apply(*functions.tree.unflatten(leaves)[1:])


def _abstract_eval(*avals: Any, functions: _Functions) -> list[Any]:
    return functions.tree.unflatten(avals)[0]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, functions: _Functions
) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
    def apply(*leaves: jax.Array) -> Sequence[jax.Array]:
        return _apply(*leaves, functions=functions)

    moving = [each if is_moving(each) else None for each in tangents]
    return _primitive.bind(*primals, functions=functions), tangents_of(apply, primals, moving)


def _transpose(cotangents: Sequence[Any], *leaves: Any, functions: _Functions) -> list[Any]:
    given = list(map(unless_zero, cotangents))
    if all(each is None for each in given):
        return [None] * len(leaves)
    gradients = jax.tree.leaves(functions.transposed(functions.tree.unflatten(leaves)[1], given))
    gradients = [None] * (len(leaves) - len(gradients)) + gradients
    pairs = zip(leaves, gradients, strict=True)
    return [gradient if ad.is_undefined_primal(leaf) else None for leaf, gradient in pairs]


def _batch(
    axis_data: Any,
    leaves: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    functions: _Functions,
) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
    if all(axis is None for axis in axes):
        results = _primitive.bind(*leaves, functions=functions)
        return results, [None] * len(results)

    def mapped(function: Callable[..., Any], *in_axes: Any) -> Callable[..., Any]:
        return jax.vmap(
            function,
            in_axes,
            axis_name=axis_data.name,
            axis_size=axis_data.size,
            spmd_axis_name=axis_data.spmd_name,
        )

    def in_front(index: int) -> jax.Array:
        size, mesh_axis = axis_data.size, axis_data.explicit_mesh_axis
        return batching.bdim_at_front(leaves[index], axes[index], size, mesh_axis=mesh_axis)

    like, fixed, linear = functions.tree.unflatten(range(len(leaves)))
    fixed_axes = jax.tree.map(axes.__getitem__, fixed)
    results = linear_call(
        mapped(functions.apply, fixed_axes, 0),
        mapped(functions.transposed, fixed_axes, 0),
        jax.tree.map(leaves.__getitem__, fixed),
        *jax.tree.map(in_front, (linear, like)),
    )
    return results, [0] * len(results)


_primitive = Primitive("jax_fmha_linear_call")
_primitive.multiple_results = True
_primitive.def_impl(_apply)
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
