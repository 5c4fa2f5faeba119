"""Runs a strategy on whole arrays, in a `shard_map` of its own.

The arrays already hold each element's b, h and dropout seeds, so those stay the whole call's.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_fmha._axes import Axes, axes_of
from jax_fmha._ffi.attention_call import left_bound
from jax_fmha._jax import sharding
from jax_fmha._jax.operation import Implementation
from jax_fmha._jax.recomputation import recomputed
from jax_fmha._ops.forward import forward
from jax_fmha._parallel.all_gather import attend_to_gathered_keys
from jax_fmha._parallel.all_to_all import HeadSplit, attend_by_heads
from jax_fmha._parallel.collectives import copied
from jax_fmha._parallel.costs import Costs, Strategy
from jax_fmha._parallel.padding import in_equal_chunks
from jax_fmha._parallel.ring import Ring
from jax_fmha._parallel.ring_schedule import Steps
from jax_fmha._parallel.shards import Shards
from jax_fmha._problem import Inputs, Options


@dataclasses.dataclass(frozen=True)
class ContextParallel:
    """Stands in for `operation`."""

    mesh: Any
    shards: Shards
    strategies: tuple[Strategy, ...]  # To choose among.
    operation: Callable[..., Sequence[jax.Array]] = forward
    has_whole_keys: bool = False  # Then each device gets all of them, with "all_gather".

    @property
    def axis_names(self) -> tuple[str, ...]:
        return sharding.mesh_axes(self.shards.axis_name)

    def __call__(
        self, inputs: Inputs, options: Options, batch_rank: int, implementation: Implementation
    ) -> Sequence[jax.Array]:
        def attend(inputs: Inputs) -> Sequence[jax.Array]:
            return self.operation(inputs, options, batch_rank, implementation)

        shards, queries = self.shards, inputs.query.shape[-3]
        if shards.size == 1 or 0 in (*inputs.query.shape, *inputs.value.shape):
            return attend(inputs)
        chunks = shards.size * shards.chunks
        inputs = in_equal_chunks(
            inputs._replace(packed=None), chunks, 1 if self.has_whole_keys else chunks
        )
        axes = axes_of(inputs)
        if self.has_whole_keys:
            axes = jax.tree.map(functools.partial(dataclasses.replace, keys=None), axes)
        strategy, split = self._chosen(inputs, options)

        def on_shards(own: Inputs) -> list[jax.Array]:
            if strategy == "ring":
                return Ring(shards)(own, options, batch_rank, implementation)
            if strategy == "all_gather":
                return attend_to_gathered_keys(attend, own, options, axes, shards)
            assert split is not None
            return attend_by_heads(attend, own, options, axes, shards, split)

        of_rows, max_logit = options.without_max_logit(
            self._map(on_shards, inputs, axes, options.has_max_logit)
        )
        if queries % chunks:
            whole = (sharding.whole_along(each, batch_rank) for each in of_rows)
            of_rows = [lax.slice_in_dim(each, 0, queries, axis=batch_rank) for each in whole]
        return [*of_rows, *max_logit]

    def _chosen(self, inputs: Inputs, options: Options) -> tuple[Strategy, HeadSplit | None]:
        shards = self.shards
        *batch, _, queries, group_heads, head_size = inputs.query.shape
        keys, chunks = inputs.keys, shards.size * shards.chunks
        position = options.first_query_position
        costs = Costs(
            Steps(
                shards,
                queries // chunks,
                keys // chunks,
                left_bound(inputs, options),
                options.right,
            ),
            self._own_key_heads(inputs),
            group_heads,
            head_size,
            inputs.value.shape[-1],
            inputs.query.dtype.itemsize,
            inputs.key.dtype.itemsize,
            options.out_dtype.itemsize,
            position if inputs.first_query_position is None else keys - queries,
        )
        # Trading the heads that Auto axes shard would make their devices repeat the work. Leave
        # room for all those axes, or else for the likely ones, or, if there is no choice, for none.
        axes = sharding.auto_axes(inputs.query, self.axis_names)
        kept = [math.prod(axes.values())]
        kept += [sharding.likely_head_shards(axes, math.prod(batch), costs.key_heads)]
        kept += [1] * (self.strategies == ("all_to_all",))
        candidates = [
            dataclasses.replace(costs, key_heads=costs.key_heads // math.gcd(costs.key_heads, each))
            for each in kept
        ]
        own = next((each for each in candidates if each.head_split), candidates[0])
        if self.strategies == ("all_to_all",) and own.head_split is None:
            raise ValueError(
                f"strategy 'all_to_all' needs the {shards.size} devices along axis_name to divide "
                f"the heads of query, but each has {costs.key_heads * group_heads}"
            )
        return own.cheapest(self.strategies), own.head_split

    def _own_key_heads(self, inputs: Inputs) -> int:
        """Those that Explicit axes leave a device."""
        batch_spec, _ = sharding.batch_specs(inputs, inputs.batch_rank, self.axis_names)
        sizes = (self.mesh.shape[name] for name in sharding.mesh_axes(batch_spec[-1]))
        return inputs.batch_shape[-1] // math.prod(sizes)

    def _map(
        self,
        function: Callable[[Inputs], list[jax.Array]],
        inputs: Inputs,
        axes: Any,
        has_max_logit: bool,
    ) -> list[jax.Array]:
        """Explicit axes that shard the batch or heads become manual too. Auto ones stay XLA's."""
        batch_spec, spec_for = sharding.batch_specs(inputs, inputs.batch_rank, self.axis_names)
        names = sum(map(sharding.mesh_axes, batch_spec), self.axis_names)
        mesh = self.mesh.abstract_mesh
        explicit = tuple(name for name in self.axis_names if name in mesh.explicit_axes)

        def spec_of(token_axes: tuple[str, ...], array: jax.Array, axes: Axes) -> PartitionSpec:
            spec = spec_for(array)
            if axes.tokens is not None:
                spec[axes.tokens] = token_axes or None
            return PartitionSpec(*spec)

        def placed(array: jax.Array, axes: Axes) -> jax.Array:
            return sharding.with_spec(array, tuple(spec_of(explicit, array, axes)), mesh)

        def varying(array: jax.Array) -> jax.Array:
            own = jax.typeof(array).manual_axis_type.varying
            lacking = tuple(name for name in names if name not in own)
            cast = functools.partial(lax.pcast, axis_name=lacking, to="varying")
            return copied(cast, array) if lacking else array

        def on_shards(*arrays: jax.Array) -> list[jax.Array]:
            return function(jax.tree.unflatten(tree, map(varying, arrays)))

        (leaves, tree), axes = jax.tree.flatten(inputs), jax.tree.leaves(axes)
        of_rows = PartitionSpec(*batch_spec, self.axis_names)
        mapped = jax.shard_map(
            mesh=self.mesh,
            axis_names={*names, *sharding.axes_of_vmap()},
            # JAX loses track of what varies along those.
            check_vma=bool(mesh.manual_axes) or not sharding.axes_of_vmap(),
            in_specs=tuple(map(functools.partial(spec_of, self.axis_names), leaves, axes)),
            out_specs=[of_rows, of_rows, *[PartitionSpec(*batch_spec)] * has_max_logit],
        )
        leaves = list(map(placed, leaves, axes))
        if mesh.manual_axes:
            # JAX cannot lower residuals that cross a shard_map inside another, so leave none.
            return recomputed(mapped(jax.checkpoint(on_shards)), *leaves)
        return mapped(on_shards)(*leaves)
