"""Attention on whole arrays whose tokens are sharded across devices."""

import math
from collections.abc import Hashable
from typing import Any, Literal

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import ArrayLike

from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import describe
from jax_fmha._frontend.attend import Form
from jax_fmha._frontend.dense import checked_inputs, dense_attention
from jax_fmha._frontend.options import Given
from jax_fmha._frontend.token_shards import checked_shards, has_symbolic_sizes
from jax_fmha._parallel.costs import STRATEGIES, Strategy
from jax_fmha._parallel.whole_arrays import ContextParallel
from jax_fmha._quantized import Quantized


def context_parallel_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    *,
    axis_name: str | tuple[str, ...],
    mesh: Mesh | AbstractMesh | None = None,
    strategy: Literal["auto", "ring", "all_gather", "all_to_all"] = "auto",
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    **options: Any,
) -> Any:
    """`dot_product_attention`, with the tokens and the work sharded along an axis of a mesh.

    It takes whole arrays, as under `jit`. Their batch and heads may be sharded along other axes.
    `b`, `h` and dropout's bits are those of the same call on one device.

    Args:
      axis_name: The Auto or Explicit axis that shards the tokens, or a tuple of several.
      mesh: The default is the current mesh, or else the query's.
      strategy: "ring" passes keys and values from device to device, while each computes. It takes
        no `bias`, `mask` or `first_query_position`. "all_gather" gives each device all keys and
        values. "all_to_all" gives each all tokens of some heads, so the devices must divide the
        query heads. "auto" takes the one that sends the fewest bytes in the forward pass, among
        those that take the call and, if any does, balance its work.
      layout: With "zigzag", which balances causal work, every axis of tokens in the arguments and
        results is in the order of `to_zigzag`. Positions, lengths and `block_mask` are not
        reordered. "contiguous" takes any number of tokens.
      **options: Those of `dot_product_attention`, `bias` and `mask` included.

    Returns:
      What `dot_product_attention` does.
    """
    given = Given.of_keywords(options)
    inputs = checked_inputs(query, key, value)
    mesh = _checked_mesh(mesh, inputs.query)
    names = _checked_axes(axis_name, mesh)
    size = math.prod(mesh.shape[name] for name in names)
    shards = checked_shards(inputs, names if len(names) > 1 else names[0], size, layout, held=size)
    if size > 1 and has_symbolic_sizes(inputs):
        raise ValueError(
            "query, key and value must have fixed shapes, as JAX cannot call an exported shard_map "
            f"with symbolic ones, but query has {inputs.query.shape} and key {inputs.key.shape}"
        )
    operation = ContextParallel(mesh, shards, _strategies(strategy, given))
    return dense_attention(inputs, Form(operation=operation), given)


def _checked_mesh(mesh: Any, query: jax.Array) -> Any:
    current, own = jax.sharding.get_abstract_mesh(), jax.typeof(query).sharding.mesh
    if mesh is None:
        mesh = own if current.empty else current
        if mesh.empty:
            raise ValueError("mesh must be given, or set with jax.set_mesh, but is None")
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or None, but is {describe(mesh)}")
    if current.empty and not own.explicit_axes:
        return mesh
    whose, binding = ("query's", own) if current.empty else ("current", current)
    if mesh.shape_tuple != binding.shape_tuple:
        raise ValueError(
            f"mesh must have the axes of the {whose} mesh, {dict(binding.shape)}, "
            f"but has {dict(mesh.shape)}"
        )
    return binding  # It knows which axes are Explicit, and which an enclosing shard_map has taken.


def _checked_axes(axis_name: Any, mesh: Any) -> tuple[str, ...]:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    known = {name for name in names if isinstance(name, Hashable) and name in mesh.axis_names}
    if not names or len(known) < len(names):
        raise ValueError(
            f"axis_name must be one of the mesh's axes {mesh.axis_names}, or a tuple of different "
            f"ones, but is {describe(axis_name)}"
        )
    if any(name in mesh.manual_axes for name in names):
        raise ValueError(
            f"axis_name {axis_name!r} is an axis of an enclosing shard_map, so the arrays are "
            "shards already; call ring_attention on them"
        )
    return names


def _strategies(strategy: Any, given: Given) -> tuple[Strategy, ...]:
    """Those that the call leaves to choose among."""
    if not (isinstance(strategy, str) and strategy in ("auto", *STRATEGIES)):
        raise ValueError(
            "strategy must be 'auto', 'ring', 'all_gather' or 'all_to_all', "
            f"but is {describe(strategy)}"
        )
    position = given.first_query_position
    beyond_a_ring = [name for name in ("bias", "mask") if getattr(given, name) is not None]
    if not (arguments.is_integer(position) and position == 0):
        beyond_a_ring.append("first_query_position")
    if strategy == "ring" and beyond_a_ring:
        raise ValueError(
            f"{beyond_a_ring[0]} is given, but strategy 'ring' does not take it; use 'auto', "
            "'all_gather' or 'all_to_all'"
        )
    chosen = (each for each in STRATEGIES if strategy in ("auto", each))
    return tuple(each for each in chosen if each != "ring" or not beyond_a_ring)
