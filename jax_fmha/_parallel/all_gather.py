"""Each device attends with its own query rows to all keys and values, which it gathers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._axes import Axes
from jax_fmha._ops.attention_derivatives import RESIDUAL_NAME
from jax_fmha._parallel.collectives import copied, gathered
from jax_fmha._parallel.parts import part_of
from jax_fmha._parallel.shards import Shards
from jax_fmha._problem import Inputs, Options


def attend_to_gathered_keys(
    attend: Callable[[Inputs], Sequence[jax.Array]],
    inputs: Inputs,
    options: Options,
    axes: Any,
    shards: Shards,
) -> list[jax.Array]:
    """This device's shard of what `attend` gives. `axes` are the whole inputs'."""

    def by_chunk(inputs: Inputs) -> list[jax.Array]:
        leaves, tree = jax.tree.flatten(inputs)
        lists = map(functools.partial(_for_chunks, shards), leaves, jax.tree.leaves(axes))
        results = []
        for half, arrays in enumerate(zip(*lists, strict=True)):
            own, chunk = jax.tree.unflatten(tree, arrays), shards.chunk_of(shards.rank, half)
            results.append(attend(part_of(own, options, chunk * own.query.shape[-3])))
        of_rows, of_heads = options.without_max_logit(list(zip(*results, strict=True)))
        largest = [functools.reduce(jnp.maximum, each) for each in lax.stop_gradient(of_heads)]
        joined = [jnp.concatenate(each, inputs.batch_rank) for each in of_rows]
        return [*joined, *lax.pmax(largest, shards.axis_name)]

    if axes.key.tokens is None:
        return by_chunk(inputs)
    # The backward pass gathers again. Otherwise every layer would keep all keys on each device.
    policy = jax.checkpoint_policies.save_only_these_names(RESIDUAL_NAME)
    results: list[jax.Array] = jax.checkpoint(by_chunk, policy=policy)(inputs)
    return results


def _for_chunks(shards: Shards, array: jax.Array, axes: Axes) -> Sequence[jax.Array]:
    """What each chunk of this device's rows takes, with all keys in the order of positions."""
    keys = axes.keys
    if axes.rows is not None:
        array = array if keys is None else shards.in_token_order(array, keys)
        return jnp.split(array, shards.chunks, axes.rows)

    def copies(shard: jax.Array) -> list[jax.Array]:
        if keys is None:
            return [shard] * shards.chunks
        whole = shards.with_axis_bound(lambda: gathered(shards, shard, keys))
        return [shards.in_token_order(whole, keys)] * shards.chunks

    return copied(copies, array)
