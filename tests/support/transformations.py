"""Ways to call a function through a JAX transformation that leave its results as they are."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from jax_fmha import EXPORT_DISABLED_CHECKS, RESIDUAL_NAME

# Each takes a function of a list of arrays, and gives another.


def directly(function):
    return function


def recomputed(function):
    return jax.checkpoint(function)


def with_saved_residuals(function):
    policy = jax.checkpoint_policies.save_only_these_names(RESIDUAL_NAME)
    return jax.checkpoint(function, policy=policy)


def _after_zeros(array):
    return jnp.stack([jnp.zeros_like(array), array])


def _last(results):
    return jax.tree.map(lambda result: result[-1], results)


def in_a_scan(function):
    def call(arrays):
        firsts = _after_zeros(arrays[0])
        return _last(jax.lax.map(lambda first: function([first, *arrays[1:]]), firsts))

    return call


def _mapped(function, is_mapped):
    def call(arrays):
        axes = [0 if is_mapped(index, len(arrays)) else None for index in range(len(arrays))]
        pairs = zip(arrays, axes, strict=True)
        arrays = [array if axis is None else _after_zeros(array) for array, axis in pairs]
        return _last(jax.vmap(function, (axes,))(arrays))

    return call


def with_the_first_mapped(function):
    return _mapped(function, lambda index, count: index == 0)


def with_the_last_mapped(function):
    return _mapped(function, lambda index, count: index == count - 1)


def with_every_other_mapped(function):
    return _mapped(function, lambda index, count: index % 2 == 1)


def with_all_mapped(function):
    return _mapped(function, lambda index, count: True)


def in_a_shard_map(function):
    """On one device, where the first array varies and the others are replicated."""

    def on_shard(first, *others):
        return jax.tree.map(lambda result: result[None], function([first[0], *others]))

    def call(arrays):
        device = jax.config.jax_default_device or jax.devices()[0]
        mesh, specs = Mesh([device], ("one",), (AxisType.Auto,)), [P()] * (len(arrays) - 1)
        sharded = jax.shard_map(
            on_shard, mesh=mesh, in_specs=(P("one"), *specs), out_specs=P("one")
        )
        return _last(sharded(jnp.asarray(arrays[0])[None], *arrays[1:]))

    return call


def at_odd_addresses(function):
    """The barrier keeps XLA from seeing through the slices."""

    def shifted(array):
        if not jnp.issubdtype(array.dtype, jnp.number):
            return array
        flat = jax.lax.optimization_barrier(jnp.pad(jnp.ravel(array), (1, 0)))
        return flat[1:].reshape(array.shape)

    return lambda arrays: function([shifted(array) for array in arrays])


def in_place(function):
    """The first array is a slice of a buffer, and a result like it is written back there."""

    def call(arrays):
        buffer = jax.lax.optimization_barrier(_after_zeros(arrays[0]))

        def written_back(result):
            if (result.shape, result.dtype) != (buffer.shape[1:], buffer.dtype):
                return result
            return jax.lax.optimization_barrier(buffer.at[1].set(result))[1]

        return jax.tree.map(written_back, function([buffer[1], *arrays[1:]]))

    return call


def exported(function):
    def call(arrays):
        device = jax.config.jax_default_device or jax.devices()[0]
        export = jax.export.export(
            jax.jit(function),
            platforms=["cuda" if device.platform == "gpu" else "cpu"],
            disabled_checks=EXPORT_DISABLED_CHECKS,
        )
        return export([jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays]).call(
            arrays
        )

    return call


ALL = [
    directly,
    recomputed,
    with_saved_residuals,
    in_a_scan,
    with_the_first_mapped,
    with_the_last_mapped,
    with_every_other_mapped,
    with_all_mapped,
    in_a_shard_map,
    at_odd_addresses,
    in_place,
    exported,
]


def through(transformation, function):
    """`function` under `jit` and the transformation, which sees all arguments that are arrays."""

    def call(*arguments, **options):
        leaves, tree = jax.tree.flatten((arguments, options))
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]

        def of_arrays(arrays):
            given = dict(zip(places, arrays, strict=True))
            arguments, options = tree.unflatten(given.get(*pair) for pair in enumerate(leaves))
            return function(*arguments, **options)

        return jax.jit(transformation(of_arrays))([leaves[at] for at in places])

    return call
