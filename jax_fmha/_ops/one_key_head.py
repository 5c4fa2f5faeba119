"""Splits the query heads of a call with one KV head, such as MLA's, along Auto mesh axes.

XLA partitions the kernels only along axes that the keys span, and a KV cache is too large to
repeat. So a `shard_map` splits the heads, and each device reads the cache in place.
"""

import math
from collections.abc import Callable, Sequence

import jax
from jax.sharding import PartitionSpec

from jax_fmha._axes import Axes, axes_of
from jax_fmha._integers import is_symbolic
from jax_fmha._jax import sharding
from jax_fmha._problem import Inputs, Options
from jax_fmha._varying import vary_together


def by_query_heads(
    attend: Callable[[Inputs, Options], Sequence[jax.Array]], inputs: Inputs, options: Options
) -> Sequence[jax.Array]:
    """What `attend` gives."""
    names, rank = _head_axes(inputs), inputs.batch_rank
    if not names:
        return attend(inputs, options)

    def spec_of(array: jax.Array, axes: Axes) -> PartitionSpec:
        return PartitionSpec() if axes.group is None else along(array.ndim + axes.group)

    def along(axis: int) -> PartitionSpec:
        return PartitionSpec(*[None] * axis, names)

    def on_shard(own: Inputs) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(own)
        return list(attend(jax.tree.unflatten(tree, vary_together(*leaves)), options))

    inputs = inputs._replace(packed=None)
    of_rows = [along(rank + 1)] * (2 + options.has_low_parts + options.has_out_low)
    return jax.shard_map(
        on_shard,
        mesh=sharding.mesh_for(inputs.query),
        axis_names=set(names),
        in_specs=(jax.tree.map(spec_of, inputs, axes_of(inputs)),),
        out_specs=of_rows + [along(rank)] * options.has_max_logit,
    )(inputs)


def _head_axes(inputs: Inputs) -> tuple[str, ...]:
    """Those that cannot shard the keys, so that no choice of XLA's is undone by moving them."""
    batch = inputs.key.shape[: inputs.batch_rank]
    sizes = (size for array in jax.tree.leaves(inputs) for size in array.shape)
    if inputs.batch_shape[-1] != 1 or is_symbolic(*sizes) or 0 in inputs.query.shape:
        return ()
    axes = list(sharding.auto_axes(inputs.query).items())
    names, heads = [], inputs.query.shape[-2]
    # Of several axes, the first is for data. Heads that it does not shard would have to move.
    for name, size in axes[len(axes) > 1 :]:
        if heads % size == 0 and math.prod(batch) % size:
            names.append(name)
            heads //= size
    return tuple(names)
