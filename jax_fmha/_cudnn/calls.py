"""cuDNN's forward and backward passes, each on its own, by way of `jax.nn`.

Arrays are `[B, tokens, heads, D]`, and `lse` is `[B, N, T]`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_fmha import _extension


class Settings(NamedTuple):
    scale: float
    is_causal: bool
    window: int | None  # The keys before its own that a causal query sees.


class Operands(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    key_lengths: jax.Array | None  # At least 1.


def is_available() -> bool:
    """JAX says only while tracing that its cuDNN is missing, or too old for this GPU."""
    array: Any = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16)
    attend = functools.partial(_forward, Settings(1.0, False, None))
    try:
        with _without_a_mesh():
            jax.eval_shape(attend, Operands(array, array, array, None))
    except RuntimeError:
        return False
    return True


def forward(operands: Operands, settings: Settings) -> list[jax.Array]:
    """Gives `out` and `lse`."""
    rows = operands.query.shape[:-1]
    lse = (rows[0], rows[2], rows[1]), jnp.dtype(jnp.float32)
    types = (operands.query.shape, operands.query.dtype), lse
    return _on_one_gpu(functools.partial(_forward, settings), types, operands)


def backward(
    operands: Operands, out: jax.Array, lse: jax.Array, dout: jax.Array, settings: Settings
) -> list[jax.Array]:
    """Gives dQ, dK and dV."""
    types = tuple((array.shape, array.dtype) for array in operands[:3])
    return _on_one_gpu(functools.partial(_backward, settings), types, operands, out, lse, dout)


def _linearized(settings: Settings, operands: Operands) -> tuple[jax.Array, jax.Array, Any]:
    """`jax.nn` rounds the `lse` that it returns, so this takes the one that it saves."""
    attend = functools.partial(
        jax.nn.dot_product_attention,
        scale=settings.scale,
        is_causal=settings.is_causal,
        key_value_seq_lengths=operands.key_lengths,
        local_window_size=None if settings.window is None else (settings.window, 0),
        implementation="cudnn",
    )
    out, pull_back = jax.vjp(attend, *operands[:3])
    [lse] = (leaf for leaf in jax.tree.leaves(pull_back) if leaf.dtype == jnp.float32)
    return out, lse, pull_back


def _forward(settings: Settings, operands: Operands) -> list[jax.Array]:
    queries = operands.query.shape[1]
    out, lse, _ = _linearized(settings, _with_even_tokens(operands))
    return [out[:, :queries], lse[..., :queries]]


def _backward(
    settings: Settings, operands: Operands, out: jax.Array, lse: jax.Array, dout: jax.Array
) -> list[jax.Array]:
    # With other residuals in the place of its own, the forward pass is dead code.
    own_out, own_lse, pull_back = _linearized(settings, _with_even_tokens(operands))
    out, lse, dout = _even(out), _even(lse, 2), _even(dout)
    leaves, tree = jax.tree.flatten(pull_back)
    assert any(leaf is own_out for leaf in leaves)
    leaves = [out if leaf is own_out else lse if leaf is own_lse else leaf for leaf in leaves]
    gradients = jax.tree.unflatten(tree, leaves)(dout)
    return [each[:, : like.shape[1]] for each, like in zip(gradients, operands[:3], strict=True)]


def _with_even_tokens(operands: Operands) -> Operands:
    """JAX refuses odd numbers under `vjp`."""
    (batch, keys, *_), lengths = operands.key.shape, operands.key_lengths
    if keys % 2 and lengths is None:
        lengths = jnp.full(batch, keys, jnp.int32)
    return Operands(_even(operands.query), _even(operands.key), _even(operands.value), lengths)


def _even(array: jax.Array, axis: int = 1) -> jax.Array:
    return jnp.pad(array, [(0, array.shape[axis] % 2 * (at == axis)) for at in range(array.ndim)])


def _on_one_gpu(function: Callable[..., Any], types: Any, *operands: Any) -> list[jax.Array]:
    """Lowers `function` as if there were no mesh.

    The arrays are one device's already. JAX would still ask for a partitioning rule, and for the
    devices, which it names only if its own primitive was there before lowering.
    """
    leaves, tree = jax.tree.flatten(operands)
    return _primitive.bind(*leaves, function=function, tree=tree, types=types)


def _without_a_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _abstract_eval(*avals: Any, types: Any, **_: Any) -> list[Any]:
    sharding = avals[0].sharding.update(spec=jax.sharding.PartitionSpec())
    return [avals[0].update(shape=shape, dtype=dtype, sharding=sharding) for shape, dtype in types]


def _lower(context: Any, *values: Any, function: Callable[..., Any], tree: Any, types: Any) -> Any:
    alone = mlir.ShardingContext(1, tuple(_extension.local_gpus()[:1]))
    with _without_a_mesh():
        context = context.replace(
            module_context=context.module_context.replace(axis_context=alone),
            avals_in=[jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in],
        )
        return mlir.lower_fun(lambda *leaves: function(*tree.unflatten(leaves)))(context, *values)


_primitive = Primitive("jax_fmha_cudnn")
_primitive.multiple_results = True
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)
