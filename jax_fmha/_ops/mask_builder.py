"""Builds the blocks of a `BlockMask`, from flags for tiles, a `mask_mod` or both."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fmha._graph import Graph
from jax_fmha._integers import ceil_div
from jax_fmha._jax import sharding
from jax_fmha._problem import Blocks
from jax_fmha._varying import vary_together
from jax_fmha._xla import blocks
from jax_fmha._xla.blocks import BLOCK, Bounds, MaskLayout, Term
from jax_fmha._xla.mask_function import MaskFunction
from jax_fmha._xla.tiles import Tiles


class MaskSources(NamedTuple):
    """The arrays that a mask is built from."""

    tiles: Tiles | None
    captured: tuple[jax.Array, ...]
    first_query_position: Any  # int32[*B|1]


def build_mask(
    sources: MaskSources, graph: Graph | None, layout: MaskLayout
) -> tuple[Blocks, tuple[Term, ...]]:
    """The blocks, and the terms too if those may lack bits.

    A concrete mask gets all its bits. Its room changes in large steps, to spare compilations.
    """
    capacity = layout.capacity
    found, terms, count = _build(sources, graph, layout, capacity)
    if count is None or isinstance(count, jax.core.Tracer):
        return found, terms
    needed = int(count)
    if needed == 0:
        return found._replace(words=_one_block(found.words)), ()
    if needed > capacity:
        capacity <<= (ceil_div(needed, capacity) - 1).bit_length()
        found, _, _ = _build(sources, graph, layout, min(capacity, layout.blocks))
    return found, ()


@jax.jit
def _one_block(words: jax.Array) -> jax.Array:
    return words[..., :1, :, :]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _build(
    sources: MaskSources, graph: Graph | None, layout: MaskLayout, capacity: int
) -> tuple[Blocks, tuple[Term, ...], jax.Array | None]:
    """The blocks. If they may lack bits, also the terms and the number of partial blocks."""
    if 0 in (*layout.shape, layout.blocks):
        return (
            blocks.without_bits(jnp.zeros(layout.shape + layout.grid, bool), layout.rows),
            (),
            None,
        )
    sources = jax.tree.map(lambda array: sharding.with_spec(array, [None] * array.ndim), sources)
    terms: list[Term] = []
    bounds: list[Callable[[], Bounds]] = []
    if sources.tiles is not None:
        terms.append(sources.tiles)
        bounds.append(functools.partial(sources.tiles.bounds, layout.queries, layout.keys))
        if graph is None and not any(side % BLOCK for side in sources.tiles.size):
            return blocks.without_bits(bounds[0]().may, layout.rows), (), None
    if graph is not None:
        function = _mask_function(sources, graph, layout)
        terms.append(function.term())
        bounds.append(function.bounds)

    def spanning(array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, layout.shape + array.shape[layout.rank :])

    spanned = blocks.layout_of(terms, layout.rank, layout.queries, layout.keys)
    found = blocks.build(terms, bounds, spanned, capacity)
    found = Blocks(*vary_together(*map(spanning, found)))
    if capacity == layout.blocks:
        return found, (), None

    # These too can then be sharded and mapped by their first axes, unless copies cost too much.
    def spanning_if_small(array: jax.Array) -> jax.Array:
        is_small = math.prod(array.shape[layout.rank :]) <= capacity * BLOCK
        return spanning(array) if is_small else array

    return found, jax.tree.map(spanning_if_small, tuple(terms)), blocks.partial_count(found.table)


def _mask_function(sources: MaskSources, graph: Graph, layout: MaskLayout) -> MaskFunction:
    def counting(*shape: int) -> jax.Array:
        return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)

    *batch_shape, heads = layout.shape
    ones = (1,) * layout.rank
    return MaskFunction(
        graph,
        [jnp.expand_dims(array, range(layout.rank)) for array in sources.captured],
        counting(*batch_shape, 1, 1),
        counting(*ones[1:], heads),
        sources.first_query_position[..., None, None] + counting(*ones, layout.queries),
        counting(*ones, layout.keys),
    )
