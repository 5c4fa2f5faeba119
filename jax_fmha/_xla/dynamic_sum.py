"""A sum whose number of terms is traced, with derivatives of any mode and order.

JAX cannot transpose a `while_loop`, and each step that a `scan` skips still adds zeros to whole
gradients. But the derivative of a sum is a sum with as many terms, and so is its transpose.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_fmha._varying import vary_together

Term = Callable[..., Sequence[jax.Array]]


def dynamic_sum(term: Term, count: jax.Array, *operands: Any) -> list[jax.Array]:
    """The sum of `term(index, *operands)` for `index < count`. Derivatives recompute each term.

    `term` must close over no traced array.
    """
    leaves, tree = jax.tree.flatten(operands)
    jaxpr = jax.make_jaxpr(lambda index, *own: term(index, *jax.tree.unflatten(tree, own)))(
        count, *leaves
    )
    return _primitive.bind(count, *leaves, jaxpr=jaxpr)  # type: ignore[no-any-return]


def _loop(count: jax.Array, *operands: jax.Array, jaxpr: Any) -> list[jax.Array]:
    def add(index: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        return list(map(jnp.add, sums, jaxpr_as_fun(jaxpr)(index, *operands)))

    first, _ = vary_together(jnp.int32(0), count)
    return lax.fori_loop(first, count, add, list(map(ad.zeros_like_aval, jaxpr.out_avals)))


def _of_some(jaxpr: Any, index: jax.Array, fixed: Sequence[Any]) -> Callable[..., Any]:
    """The term as a function of a dictionary of some operands, by their places."""
    return lambda moving: jaxpr_as_fun(jaxpr)(
        index, *(moving.get(place, each) for place, each in enumerate(fixed))
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any) -> Any:
    def term(index: jax.Array, operands: Any, moving: dict[int, jax.Array]) -> Any:
        at = {place: operands[place] for place in moving}
        return jax.jvp(_of_some(jaxpr, index, operands), (at,), (moving,))[1]

    count, *operands = primals
    moving = {place: each for place, each in enumerate(tangents[1:]) if type(each) is not ad.Zero}
    return _primitive.bind(*primals, jaxpr=jaxpr), dynamic_sum(term, count, operands, moving)


def _transpose(cotangents: Sequence[Any], count: jax.Array, *operands: Any, jaxpr: Any) -> Any:
    linear = {place: x.aval for place, x in enumerate(operands) if ad.is_undefined_primal(x)}
    fixed = [None if place in linear else each for place, each in enumerate(operands)]
    given = {place: each for place, each in enumerate(cotangents) if type(each) is not ad.Zero}

    def term(index: jax.Array, fixed: Any, given: dict[int, jax.Array]) -> Any:
        def results(moving: dict[int, jax.Array]) -> dict[int, jax.Array]:
            values = _of_some(jaxpr, index, fixed)(moving)
            return {place: values[place] for place in given}

        zeros = {place: ad.zeros_like_aval(aval) for place, aval in linear.items()}
        return jax.tree.leaves(jax.vjp(results, zeros)[1](given))

    gradients = dict(zip(linear, dynamic_sum(term, count, fixed, given), strict=True))
    return [None, *map(gradients.get, range(len(operands)))]


def _batch(axis_data: Any, arrays: Sequence[Any], axes: Sequence[int | None], *, jaxpr: Any) -> Any:
    if all(axis is None for axis in axes):
        return _primitive.bind(*arrays, jaxpr=jaxpr), [None] * len(jaxpr.out_avals)

    def term(index: jax.Array, count: jax.Array, *operands: jax.Array) -> Any:
        values = jaxpr_as_fun(jaxpr)(index, *operands)
        return values if axes[0] is None else [jnp.where(index < count, x, 0) for x in values]

    mapped = jax.vmap(term, (None, *axes), spmd_axis_name=axis_data.spmd_name)
    return dynamic_sum(mapped, arrays[0].max(initial=0), *arrays), [0] * len(jaxpr.out_avals)


_primitive = Primitive("jax_fmha_dynamic_sum")
_primitive.multiple_results = True
_primitive.def_impl(_loop)
_primitive.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_primitive, mlir.lower_fun(_loop))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
