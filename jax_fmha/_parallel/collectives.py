"""The transfers among the devices that shard the tokens."""

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._graph import is_narrow_float
from jax_fmha._jax import sharding
from jax_fmha._parallel.shards import Shards

Copies = TypeVar("Copies")


def shifted(shards: Shards, arrays: Any, shift: int) -> Any:
    """Shard `r` gets those of shard `r - shift`."""
    if shift % shards.size == 0:
        return arrays
    name, places = shards.axis_name, np.arange(shards.size)
    mesh = jax.sharding.get_abstract_mesh()
    if isinstance(name, tuple) and set(name) <= set(mesh.axis_names):
        # Unlike the other collectives, ppermute takes several axes only in the mesh's order.
        ordered = tuple(sorted(name, key=mesh.axis_names.index))
        places = places.reshape([mesh.shape[each] for each in ordered])
        name, places = ordered, places.transpose(*map(ordered.index, name)).ravel()
    pairs = zip(places.tolist(), np.roll(places, -shift).tolist(), strict=True)
    return lax.ppermute(arrays, name, list(pairs))


def shifted_beside(shards: Shards, arrays: Any, results: Any) -> tuple[Any, Any]:
    """Shifts `arrays` by one while the kernels compute `results`. Gives both.

    XLA keeps one transfer in flight beside a kernel, and runs any others before it. So the arrays
    that differ only in their last axis and dtype travel as one.
    """
    if shards.size == 1 or not shards.is_on_mesh:
        return shifted(shards, arrays, 1), results
    leaves, tree = jax.tree.flatten(arrays)
    groups = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        spec = sharding.spec_of(leaf)
        groups[(leaf.shape[:-1], spec) if spec[-1] is None else index].append(index)
    for indices in groups.values():
        moved, results = _as_one(shards, [leaves[index] for index in indices], results)
        for index, leaf in zip(indices, moved, strict=True):
            leaves[index] = leaf
    return jax.tree.unflatten(tree, leaves), results


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_one(shards: Shards, arrays: list[jax.Array], results: Any) -> tuple[list[jax.Array], Any]:
    """Wider entries travel as several words, each in a run of its own, so all is elementwise."""
    word_bits = 8 * min(array.dtype.itemsize for array in arrays)

    def bits_of(array: jax.Array) -> np.dtype[Any]:
        return np.dtype(f"u{array.dtype.itemsize}")

    def places_of(array: jax.Array) -> range:
        return range(0, 8 * array.dtype.itemsize, word_bits)

    runs = [
        (lax.bitcast_convert_type(array, bits_of(array)) >> place).astype(f"u{word_bits // 8}")
        for array in arrays
        for place in places_of(array)
    ]
    message = shifted(shards, jnp.concatenate(runs, -1), 1)
    # XLA takes the kernels for short, and might wait for the message before it starts them.
    message, results = lax.optimization_barrier((message, results))
    sizes = [run.shape[-1] for run in runs]
    arrived = iter(lax.split(message, sizes, message.ndim - 1) if len(runs) > 1 else [message])

    def restored(array: jax.Array) -> jax.Array:
        words = (next(arrived).astype(bits_of(array)) << place for place in places_of(array))
        return lax.bitcast_convert_type(functools.reduce(jnp.bitwise_or, words), array.dtype)

    return list(map(restored, arrays)), results


@_as_one.defjvp
def _as_one_jvp(shards: Shards, primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _as_one(shards, *primals), (shifted(shards, tangents[0], 1), tangents[1])


def gathered(shards: Shards, array: jax.Array, axis: int) -> jax.Array:
    """All shards, end to end along `axis`, which counts from the end."""
    if _is_partly_manual(shards):
        return end_to_end(_by_permutes(shards, [array] * shards.size), axis)
    return lax.all_gather(array, shards.axis_name, axis=array.ndim + axis, tiled=True)


def exchanged(shards: Shards, stack: jax.Array) -> jax.Array:
    """Sends entry `r` to shard `r`, and stacks what arrives by its sender."""
    if _is_partly_manual(shards):
        return _by_permutes(shards, jnp.unstack(jnp.roll(stack, -shards.rank, 0)))
    result: jax.Array = lax.all_to_all(stack, shards.axis_name, 0, 0, tiled=True)
    return result


def _is_partly_manual(shards: Shards) -> bool:
    """Then XLA gathers the operand of an all-gather or an all-to-all along the other axes."""
    mesh = jax.sharding.get_abstract_mesh()
    others = (size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    return shards.is_on_mesh and any(size > 1 for size in others)


def _by_permutes(shards: Shards, by_distance: Any) -> jax.Array:
    arrived = [shifted(shards, array, shift) for shift, array in enumerate(by_distance)]
    return jnp.roll(jnp.stack(arrived[::-1]), shards.rank + 1, 0)


def end_to_end(stack: jax.Array, axis: int) -> jax.Array:
    """Joins the entries along their `axis`, which counts from the end."""
    return lax.collapse(
        jnp.moveaxis(stack, 0, axis - 1), stack.ndim + axis - 1, stack.ndim + axis + 1
    )


def copied(copy: Callable[[jax.Array], Copies], array: jax.Array) -> Copies:
    """`copy(array)`, for a function that makes copies, whose gradients then add up in float32."""
    return _copied(copy, array) if is_narrow_float(array.dtype) else copy(array)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _copied(copy: Callable[[jax.Array], Any], array: jax.Array) -> Any:
    return copy(array)


@_copied.defjvp
def _copied_jvp(copy: Callable[[jax.Array], Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    (array,), (tangent,) = primals, tangents
    wide = copy(tangent.astype(jnp.float32))
    return _copied(copy, array), jax.tree.map(lambda each: each.astype(array.dtype), wide)
