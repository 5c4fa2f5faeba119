"""Operations on device meshes.

XLA partitions along Auto axes by itself. Along Explicit ones, shardings are part of the types:
batch axes keep the sharding of the first operand that spans them, and other axes are gathered.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src import core
from jax.sharding import NamedSharding, PartitionSpec

from jax_fmha._integers import is_symbolic

# The usual names of mesh axes for data parallelism.
_BATCH_AXES = frozenset({"batch", "data", "ddp", "dp", "fsdp", "replica"})


class ResultType(NamedTuple):
    shape: tuple[int, ...]  # After the batch axes.
    dtype: Any
    # The batch axes that it is summed along, and has size 1 in. They count from the last, as -1, so
    # they stay the same when vmap adds more.
    summed_axes: tuple[int, ...] = ()

    def along_batch(self, entries: Sequence[Any], summed: Any) -> tuple[Any, ...]:
        axes = range(-len(entries), 0)
        return tuple(summed if axis in self.summed_axes else entries[axis] for axis in axes)


def mesh_of(avals: Sequence[Any]) -> Any:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def spec_of(array: Any) -> tuple[Any, ...]:
    """An entry for each axis: None, a mesh axis, or a tuple of them."""
    return tuple(jax.typeof(array).sharding.spec)


def mesh_axes(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def shard_count(array: jax.Array, axis: int) -> int:
    mesh = jax.typeof(array).sharding.mesh
    return math.prod(mesh.shape[name] for name in mesh_axes(spec_of(array)[axis]))


def auto_shard_count(names: Sequence[str]) -> int:
    """The devices along those of `names` that are Auto axes of the current mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    return math.prod(mesh.shape[name] for name in names if name in mesh.auto_axes)


def mesh_for(array: jax.Array) -> Any:
    """Its own, or else the current one."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.sharding.get_abstract_mesh() if mesh.empty else mesh


def axes_of_vmap() -> frozenset[str]:
    """Any enclosing `spmd_axis_name`. JAX needs a `shard_map` within to make those axes manual."""
    names = frozenset(core.get_axis_env().spmd_axis_names)
    return names.difference(jax.sharding.get_abstract_mesh().manual_axes)


def auto_axes(array: jax.Array, taken: Sequence[str] = ()) -> dict[str, int]:
    """The sizes of the Auto axes that may shard `array`'s heads, in order, but for `taken`.

    The data axis stays first, with size 1 if it cannot shard heads, so that no other passes for it.
    """
    mesh = mesh_for(array)
    names = [name for name in mesh.axis_names if name not in (*taken, *mesh.manual_axes)]
    free = set(mesh.auto_axes) - axes_of_vmap() - _BATCH_AXES
    sizes = {name: mesh.shape[name] if name in free else 1 for name in names}
    return {name: size for name, size in sizes.items() if size > 1 or name == names[0]}


def likely_head_shards(axes: Mapping[str, int], batch: int, heads: int) -> int:
    """Among how many devices Auto `axes` shard the heads, which XLA decides after tracing.

    Meshes list their data axis first, so that one is taken to shard the batch if it divides it.
    """
    sizes = list(axes.values())
    sizes = sizes[1:] if sizes and batch % sizes[0] == 0 else sizes
    return math.gcd(heads, math.prod(size for size in sizes if heads % size == 0))


def split_by_shard(array: jax.Array, shards: int) -> jax.Array:
    """Turns axis 0 into `[shards, rest]`. An array with size 1 there is repeated for each shard."""
    size, *inner = array.shape
    if size == 1:
        return jnp.broadcast_to(array, (shards, 1, *inner))
    return array.reshape(shards, size // shards, *inner)


def with_spec(array: jax.Array, spec: Sequence[Any], mesh: Any = None) -> jax.Array:
    """Reshards `array`, unless it has that sharding already."""
    if spec_of(array) == tuple(spec):
        return array
    mesh = mesh or jax.typeof(array).sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh):  # The caller may not have set one.
        return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))


def whole_along(array: jax.Array, axis: int) -> jax.Array:
    """Gathers one axis, if Explicit mesh axes shard it."""
    spec = list(spec_of(array))
    spec[axis] = None
    return with_spec(array, spec)


def replicated(tree: Any) -> Any:
    """For small arrays that are gathered from, for which Explicit axes have no rule."""

    def whole(leaf: Any) -> Any:
        return with_spec(leaf, (None,) * leaf.ndim) if isinstance(leaf, jax.Array) else leaf

    return jax.tree.map(whole, tree)


def _batch_shape(avals: Sequence[Any], batch_rank: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(aval.shape[:batch_rank] for aval in avals))


def _batch_spec(avals: Sequence[Any], batch_rank: int) -> tuple[Any, ...]:
    spec: list[Any] = []
    used: set[str] = set()
    for axis, size in enumerate(_batch_shape(avals, batch_rank)):
        entry = next(tuple(aval.sharding.spec)[axis] for aval in avals if aval.shape[axis] == size)
        spec.append(entry if used.isdisjoint(mesh_axes(entry)) else None)
        used.update(mesh_axes(spec[-1]))
    return tuple(spec)


def batch_specs(
    operands: Any, batch_rank: int, taken: Sequence[str] = ()
) -> tuple[tuple[Any, ...], Callable[[jax.Array], list[Any]]]:
    """The Explicit sharding of the batch axes, and what gives each operand's.

    It leaves out the entries that name a mesh axis in `taken`.
    """
    avals = [jax.typeof(operand) for operand in jax.tree.leaves(operands)]
    batch_shape = _batch_shape(avals, batch_rank)
    batch_spec = tuple(
        entry if set(taken).isdisjoint(mesh_axes(entry)) else None
        for entry in _batch_spec(avals, batch_rank)
    )

    def spec_for(operand: jax.Array) -> list[Any]:
        batch = zip(operand.shape, batch_shape, batch_spec, strict=False)
        spec = [entry if own == size else None for own, size, entry in batch]
        return spec + [None] * (operand.ndim - batch_rank)

    return batch_spec, spec_for


def partitioned_devices(context: Any, batch_rank: int = 0) -> int:
    """Among how many XLA may partition what is lowered, once `on_each_device` has split it."""
    axis_context, mesh = context.module_context.axis_context, mesh_of(context.avals_in)
    if mesh.manual_axes or not hasattr(axis_context, "num_devices"):
        devices = mesh.size // math.prod(mesh.shape[name] for name in mesh.manual_axes)
    else:
        devices = axis_context.num_devices
    split = [
        name for entry in _batch_spec(context.avals_in, batch_rank) for name in mesh_axes(entry)
    ]
    return max(devices // math.prod(mesh.shape[name] for name in split), 1)


def result_aval(avals: Sequence[Any], batch_rank: int, result: ResultType) -> Any:
    batch_spec = result.along_batch(_batch_spec(avals, batch_rank), None)
    # Updating an operand's type keeps its varying axes.
    return avals[0].update(
        shape=result.along_batch(_batch_shape(avals, batch_rank), 1) + result.shape,
        dtype=jnp.dtype(result.dtype),
        weak_type=False,
        sharding=NamedSharding(
            mesh_of(avals), PartitionSpec(*batch_spec, *[None] * len(result.shape))
        ),
    )


def on_each_device(
    function: Callable[..., list[jax.Array]],
    operands: Sequence[jax.Array],
    batch_rank: int,
    results: Sequence[ResultType],
) -> list[jax.Array]:
    """Applies `function` to the shards that Explicit mesh axes make, or else to whole operands."""
    avals = [jax.typeof(operand) for operand in operands]
    mesh = mesh_of(avals)
    if not mesh.explicit_axes:
        return function(*operands)

    batch_spec, spec_for = batch_specs(operands, batch_rank)
    specs = [spec_for(operand) for operand in operands]
    operands = [with_spec(*pair, mesh) for pair in zip(operands, specs, strict=True)]
    # Only the mesh axes in use: an enclosing vmap may have taken others.
    names = frozenset(name for entry in batch_spec for name in mesh_axes(entry))
    if not names:
        return function(*operands)
    if is_symbolic(*(size for aval in avals for size in aval.shape)):
        # JAX would export the shard_map, and then crash when the program is called.
        raise ValueError(
            "arrays with symbolic shapes cannot be sharded along the Explicit axes "
            f"{sorted(names)}; use Auto axes, or fixed shapes"
        )

    def on_shards(*shards: jax.Array) -> list[jax.Array]:
        return [
            jax.lax.psum(array, sum((mesh_axes(batch_spec[axis]) for axis in summed), ()))
            for array, (_, _, summed) in zip(function(*shards), results, strict=True)
        ]

    return jax.shard_map(
        # JAX cannot lower residuals that cross a shard_map inside another, so leave none.
        jax.checkpoint(on_shards, prevent_cse=False),
        mesh=mesh,
        axis_names=names,
        in_specs=tuple(PartitionSpec(*spec) for spec in specs),
        out_specs=[PartitionSpec(*result.along_batch(batch_spec, None)) for result in results],
    )(*operands)
