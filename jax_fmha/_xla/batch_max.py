"""A maximum over the batch, for the branches and loops that all its elements take together."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def batch_max(array: jax.Array, *, if_sharded: int) -> jax.Array:
    """From `int32[*b, n]` to `int32[n]`. It covers vmap's axes too, and so is never mapped.

    Where the elements may lie on several devices, it gives `if_sharded` and spares a collective.
    """
    return _primitive.bind(array, if_sharded=if_sharded)  # type: ignore[no-any-return]


def _abstract_eval(aval: Any, **_: Any) -> Any:
    sharding = aval.sharding.update(spec=jax.sharding.PartitionSpec(None))
    return aval.update(shape=aval.shape[-1:], sharding=sharding)


def _may_be_sharded(context: Any) -> bool:
    [aval] = context.avals_in
    mesh = aval.sharding.mesh
    if all(size == 1 for size in aval.shape[:-1]):
        return False
    if mesh.empty:
        return getattr(context.module_context.axis_context, "num_devices", 1) > 1
    return any(aval.sharding.spec) or any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def _lower(context: Any, value: Any, *, if_sharded: int) -> Any:
    def reduce(array: jax.Array) -> jax.Array:
        if _may_be_sharded(context):
            return jnp.full(array.shape[-1:], if_sharded, array.dtype)
        return array.max(range(array.ndim - 1), initial=jnp.iinfo(array.dtype).min)

    return mlir.lower_fun(reduce, multiple_results=False)(context, value)


def _batch(arrays: Sequence[jax.Array], axes: Sequence[int], *, if_sharded: int) -> Any:
    return batch_max(jnp.moveaxis(arrays[0], axes[0], 0), if_sharded=if_sharded), None


def _run_eagerly(array: jax.Array, *, if_sharded: int) -> jax.Array:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(batch_max, if_sharded=if_sharded))(array)


_primitive = Primitive("jax_fmha_batch_max")
_primitive.def_impl(_run_eagerly)
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
