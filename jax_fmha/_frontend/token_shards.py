"""Checks and prepares dense calls whose tokens are sharded across devices."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax

from jax_fmha._frontend.arguments import describe
from jax_fmha._frontend.attend import Form
from jax_fmha._frontend.options import Given
from jax_fmha._integers import exceeds, is_symbolic
from jax_fmha._jax import sharding
from jax_fmha._ops.forward import Forward
from jax_fmha._parallel.shards import Shards
from jax_fmha._parallel.whole_arrays import ContextParallel
from jax_fmha._problem import Inputs
from jax_fmha._xla.blocks import BLOCK
from jax_fmha.block_mask import and_masks


def checked_shards(
    inputs: Inputs, axis_name: Hashable, size: int, layout: Any, *, held: int
) -> Shards:
    """`inputs` hold `held` of the `size` shards."""
    if not (isinstance(layout, str) and layout in ("contiguous", "zigzag")):
        raise ValueError(f"layout must be 'contiguous' or 'zigzag', but is {describe(layout)}")
    shards = Shards(axis_name, size, layout == "zigzag")
    for name, array in (("query", inputs.query), ("key", inputs.key)):
        tokens = array.shape[-3]
        if shards.is_zigzag and tokens % (2 * held):
            raise ValueError(
                f"{name} must have {2 * held} equal chunks in 'zigzag', but has {tokens} tokens"
            )
        if exceeds(total := tokens * (size // held), 10**9):
            raise ValueError(f"{name} may have 10**9 tokens in all, but has {total}")
    return shards


def has_symbolic_sizes(inputs: Inputs) -> bool:
    return is_symbolic(*(size for array in jax.tree.leaves(inputs) for size in array.shape))


def prepared(inputs: Inputs, form: Form, given: Given) -> tuple[Inputs, Form, Given]:
    """If Explicit axes shard the query's tokens, each device computes only its own rows."""
    operation = form.operation
    if isinstance(operation, Forward) and (size := sharding.shard_count(inputs.query, -3)) > 1:
        if has_symbolic_sizes(inputs):  # JAX cannot call an exported shard_map on those.
            return inputs, form, given
        mesh, axes = jax.typeof(inputs.query).sharding.mesh, sharding.spec_of(inputs.query)[-3]
        has_whole_keys = sharding.spec_of(inputs.key)[-3] != axes
        shards = Shards(axes, size, is_zigzag=False)
        operation = ContextParallel(mesh, shards, ("all_gather",), operation, has_whole_keys)
    if not isinstance(operation, ContextParallel) or operation.shards.size == 1:
        return inputs, form, given

    shards = operation.shards
    tokens = [inputs.query.shape[-3], *[inputs.key.shape[-3]] * (not operation.has_whole_keys)]
    cuts_blocks = any(each % (BLOCK * shards.chunks * shards.size) for each in tokens)
    if cuts_blocks and given.block_mask is not None and given.mask_mod is None:
        given = given._replace(mask_mod=and_masks())  # Beside a function, it becomes one too.
    if given.score_mod is not None and inputs.bias is not None and inputs.bias.shape[-1] == 1:
        # This joins score_mod, which finds a row by its position.
        bias = shards.in_token_order(sharding.whole_along(inputs.bias, -2), -2)
        inputs = inputs._replace(bias=bias)
    return inputs, dataclasses.replace(form, operation=operation), given
