"""Context parallelism, called like dense attention, on a mesh or on one device."""

import dataclasses
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh
from jax.sharding import PartitionSpec as P

from jax_fmha import context_parallel_attention, from_zigzag, to_zigzag
from jax_fmha._parallel import whole_arrays

STRATEGIES = ("ring", "all_gather", "all_to_all")


def use_axes(axis_type, devices=None, **sizes):
    """`axis_type` is one for all axes, or a tuple."""
    devices = (devices or jax.devices("cpu"))[: math.prod(sizes.values())]
    types = axis_type if isinstance(axis_type, tuple) else (axis_type,) * len(sizes)
    return jax.set_mesh(Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes), types))


def in_token_order(shards, layout="contiguous", spec=None, axis_name="tokens", **choices):
    """With the arguments and results of `dot_product_attention`. `spec` places the operands."""

    def reordered(function, arrays, axes=(1,)):
        def of_array(array):
            for axis in axes:
                if layout == "zigzag" and array.shape[axis] > 1:
                    array = function(array, shards, axis)
            return array

        return jax.tree.map(of_array, arrays)

    def attend(*inputs, **options):
        inputs = reordered(to_zigzag, inputs)
        if spec is not None:
            inputs = [placed(each, spec) for each in inputs]
        for name in options.keys() & {"segment_ids", "key_ranges", "bias", "mask"}:
            axes = (-2, -1) if name in ("bias", "mask") else (1,)
            options[name] = reordered(to_zigzag, options[name], axes)
        results = context_parallel_attention(
            *inputs, axis_name=axis_name, layout=layout, **choices, **options
        )
        if spec is not None:
            assert jax.typeof(results[0]).sharding == jax.typeof(inputs[0]).sharding
            results = placed(results, P())
        return (*reordered(from_zigzag, results[:2]), *results[2:])

    return attend


def placed(arrays, spec):
    """On Auto and Explicit axes alike. An array stays whole along axes that they do not divide."""
    mesh = jax.sharding.get_abstract_mesh()

    def place(array):
        entries = [() if each is None else np.ravel(each).tolist() for each in spec]
        entries = [
            names if size % math.prod(mesh.shape[name] for name in names) == 0 else ()
            for names, size in zip(entries, array.shape, strict=False)
        ]

        def along(axes):
            return P(*(tuple(name for name in each if name in axes) or None for each in entries))

        if mesh.explicit_axes:
            array = jax.sharding.reshard(array, along(mesh.explicit_axes))
        if mesh.auto_axes:
            array = jax.lax.with_sharding_constraint(array, along(mesh.auto_axes))
        return array

    return jax.tree.map(place, arrays)


@dataclasses.dataclass(frozen=True)
class _UnderVmap(whole_arrays.ContextParallel):
    def _map(self, function, inputs, axes, has_max_logit):
        def shards_of(array, axes):
            if axes.tokens is None:
                return array
            return jnp.stack(jnp.split(array, self.shards.size, axes.tokens))

        in_axes = jax.tree.map(lambda own: None if own.tokens is None else 0, axes)
        out, lse, *max_logit = jax.vmap(function, (in_axes,), axis_name=self.shards.axis_name)(
            jax.tree.map(shards_of, inputs, axes)
        )
        of_rows = (jnp.concatenate(jnp.unstack(each), inputs.batch_rank) for each in (out, lse))
        return [*of_rows, *(each[0] for each in max_logit)]


def on_one_device(shards, layout, strategy):
    """The same, with vmap in place of the mesh, so that one GPU runs what each of several would."""
    mesh = AbstractMesh((shards,), ("tokens",), (AxisType.Auto,))
    attend = in_token_order(shards, layout, mesh=mesh, strategy=strategy)

    def patched(*inputs, **options):
        with mock.patch("jax_fmha.context_parallel.ContextParallel", _UnderVmap):
            return attend(*inputs, **options)

    return patched
