"""Attention as two nested loops over blocks, with an online softmax.

Memory is linear in the tokens. Both loops' bodies are recomputed when differentiating, so that
holds for gradients too.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._integers import is_at_most, is_symbolic, maximum
from jax_fmha._problem import Inputs, Options, Scales, captured_dtype, working_dtype
from jax_fmha._xla import one_key, scores, softmax, visibility
from jax_fmha._xla.coordinates import Coordinates, coordinates_of
from jax_fmha._xla.dynamic_sum import dynamic_sum
from jax_fmha._xla.key_blocks import (
    Chunks,
    KeyBlocks,
    has_narrow_rows,
    key_blocks_of,
    stacked_blocks,
)
from jax_fmha._xla.quantization import widened
from jax_fmha._xla.resizing import truncated_to
from jax_fmha._xla.softmax import State
from jax_fmha._xla.sparse import sparse_attention
from jax_fmha._xla.visibility import Rows

BLOCK_TOKENS = 512
_MAX_UNCUT_BLOCKS = 2  # Sequences up to so many blocks are one, since loops would cost more.
_MAX_SCANNED_BLOCKS = 16  # Up to so many, stepping over the hidden ones costs less than listing.
# The axes of tokens, counted from the end.
_QUERY_AXES = {"query": -3, "query_segments": -1, "mask": -2, "bias": -2}
_KEY_AXES = {"key": -2, "value": -2, "key_segments": -1, "mask": -1, "bias": -1}


class _Block(NamedTuple):
    """Some queries or keys. Several such blocks are stacked on axis 0."""

    first: jax.Array
    arrays: dict[str, jax.Array]  # By their names in `Inputs` or `Rows`, unless they broadcast.


def attention(inputs: Inputs, options: Options) -> tuple[jax.Array, ...]:
    """Returns `out [*b, T, G, Dv]`, `lse [*b, T, G]`, and maybe its low part and `max_logit`."""
    if inputs.key_indices is not None:
        return sparse_attention(inputs, options)
    if one_key.applies(inputs, options):
        return one_key.attention(inputs, options)
    queries, keys = inputs.query.shape[-3], inputs.keys
    size = BLOCK_TOKENS * _MAX_UNCUT_BLOCKS
    size = size if is_at_most(maximum(queries, keys), size) else BLOCK_TOKENS
    rows = visibility.rows_of(inputs, options)
    may_skip = queries != 0 and not is_at_most(keys, size)
    key_blocks = key_blocks_of(inputs, options, rows, size) if may_skip else None
    coordinates = coordinates_of(inputs, options) if options.has_functions else None
    steps = _Steps(options, softmax.precision_of(inputs), size)
    inputs = _without_dead_data(inputs, rows)
    arrays = _along(inputs, _QUERY_AXES) | _along(rows, dict.fromkeys(Rows._fields, -1))
    tiles = _cut(arrays, queries, size)
    if key_blocks is not None and _is_worth_listing(inputs, options, size):
        results = _visit_listed(steps, inputs, coordinates, tiles, key_blocks)
    else:
        results = _visit_all(steps, inputs, coordinates, tiles, key_blocks)
    results = [_from_blocks(result, inputs.batch_rank, queries) for result in results]
    if options.has_max_logit:
        results[-1] = lax.stop_gradient(results[-1]).max(-2, initial=-jnp.inf)
    return tuple(results)


def _is_worth_listing(inputs: Inputs, options: Options, size: int) -> bool:
    """Not beside an array of all pairs, whose whole gradient each chunk would add to."""
    tokens = inputs.query.shape[-3], inputs.keys
    pairs = inputs.bias, inputs.mask if inputs.is_dense else None
    if is_symbolic(*tokens) or any(
        each is not None and each.shape[-2:] == tokens for each in pairs
    ):
        return False
    return has_narrow_rows(inputs, options) and min(tokens) > _MAX_SCANNED_BLOCKS * size


class _Steps(NamedTuple):
    """What both orders do with a tile, which is a block of queries."""

    options: Options
    input_dtype: Any
    size: int

    def cut_keys(self, inputs: Inputs) -> _Block:
        axes = {name: each for name, each in _KEY_AXES.items() if inputs.is_dense or name != "mask"}
        return _cut(_along(inputs, axes), inputs.keys, self.size)

    def start(self, inputs: Inputs, tiles: _Block) -> State:
        shape = (*inputs.batch_shape, *tiles.arrays["query"].shape[-3:-1])
        return softmax.empty_state(shape, inputs.value.shape[-1], inputs.query)

    def update(
        self,
        inputs: Inputs,
        coordinates: Coordinates | None,
        state: State,
        tile: _Block,
        block: _Block,
    ) -> State:
        options, (pairs, rows) = self.options, _of_tile(inputs, tile)
        pairs = pairs._replace(**block.arrays)  # type: ignore[arg-type]
        columns = block.first + visibility.indices(pairs.keys, inputs.batch_rank + 3)
        places = None
        if coordinates is not None:
            own_rows = tile.first + visibility.indices(pairs.query.shape[-3], 1)
            places = coordinates.of_block(own_rows, columns.ravel())
        logits = scores.logits(pairs, options, rows, columns, places, self.input_dtype)
        factors = scores.dropout_factors(pairs, options, rows, block.first)
        return softmax.update(
            state, logits, pairs.value, factors, confines_nan=options.confines_nan(inputs)
        )

    def finish(self, inputs: Inputs, state: State, tile: _Block) -> tuple[jax.Array, ...]:
        return softmax.finalize(state, self.options, scores.sinks(*_of_tile(inputs, tile)))


def _visit_all(
    steps: _Steps,
    inputs: Inputs,
    coordinates: Coordinates | None,
    tiles: _Block,
    key_blocks: KeyBlocks | None,
) -> Any:
    """Each tile goes through all blocks of keys, and steps over the hidden ones."""

    def attend(_: None, both: tuple[_Block, KeyBlocks | None]) -> tuple[None, Any]:
        tile, visible = both
        update = functools.partial(steps.update, inputs, coordinates)

        def step(state: State, block: _Block) -> tuple[State, None]:
            if visible is None:
                return update(state, tile, block), None
            return _only_if(
                visible.holds(block.first // steps.size), update, state, tile, block
            ), None

        blocks = steps.cut_keys(_of_tile(inputs, tile)[0])
        state, _ = _scan(step, steps.start(inputs, tile), blocks)
        return None, steps.finish(inputs, state, tile)

    return _scan(attend, None, (tiles, key_blocks))[1]


def _visit_listed(
    steps: _Steps,
    inputs: Inputs,
    coordinates: Coordinates | None,
    tiles: _Block,
    key_blocks: KeyBlocks,
) -> Any:
    """Goes through only the visible pairs of blocks, a chunk at a time.

    A chunk reads and writes whole arrays, and has room for as many pairs as those have blocks. So
    that cost too is in proportion to the pairs.
    """
    blocks = steps.cut_keys(inputs)
    capacity = max(len(tiles.first), len(blocks.first))

    def attend(chunk: jax.Array, chunks: Chunks, *operands: Any) -> Any:
        inputs, coordinates, tiles, blocks = operands
        empty = steps.start(inputs, tiles)
        update = functools.partial(steps.update, inputs, coordinates)

        def step(state: State, slot: tuple[_Block, _Block, jax.Array]) -> tuple[State, State]:
            tile, block, rank = slot
            state = _only_if(rank >= 0, update, _where(rank == 0, empty, state), tile, block)
            return state, state

        rows, columns, ranks = chunks.pairs(chunk, capacity)
        _, states = _scan(step, empty, (_take(tiles, rows), _take(blocks, columns), ranks))

        def finish(state: State, tile: _Block, own: Chunks) -> Any:
            is_here = own.chunk == chunk
            state = _where(is_here & (own.key_blocks.counts > 0), state, empty)
            return [jnp.where(is_here, each, 0) for each in steps.finish(inputs, state, tile)]

        return jax.vmap(finish)(_take(states, chunks.end - 1), tiles, chunks)

    chunks = Chunks.of(key_blocks, capacity)
    return dynamic_sum(attend, chunks.chunk[-1] + 1, chunks, inputs, coordinates, tiles, blocks)


def _without_dead_data(inputs: Inputs, rows: Rows) -> Inputs:
    """Dead data may be NaN, which P = 0 would not cancel. Gradients add up widened."""
    dtype = working_dtype(inputs.query.dtype)
    live_keys = visibility.live_keys(rows, inputs.keys)[..., None]

    def live_part(is_live: jax.Array, array: jax.Array, scales: Scales | None) -> jax.Array:
        wide = widened(array, scales, inputs.batch_rank, dtype)
        if array.dtype == jnp.bfloat16:
            # Fused with the `where`, its gradient can abort LLVM on CPUs that lack AVX-512.
            wide = lax.optimization_barrier(wide)
        return jnp.where(is_live, wide, 0)

    return inputs._replace(
        query=live_part(rows.sees_a_key[..., None, None], inputs.query, inputs.query_scales),
        key=live_part(live_keys, inputs.key, inputs.key_scales),
        value=live_part(live_keys, inputs.value, inputs.value_scales),
        bias=None if inputs.bias is None else inputs.bias.astype(dtype),
        score_arrays=tuple(each.astype(captured_dtype(each.dtype)) for each in inputs.score_arrays),
    )


def _along(arrays: Any, axes: dict[str, int]) -> dict[str, tuple[jax.Array, int]]:
    present = {name: getattr(arrays, name) for name in axes}
    return {name: (array, axes[name]) for name, array in present.items() if array is not None}


def _cut(arrays: dict[str, tuple[jax.Array, int]], tokens: int, size: int) -> _Block:
    """`arrays` come with their axis of tokens."""
    blocks = {
        name: stacked_blocks(array, array.ndim + axis, size)
        for name, (array, axis) in arrays.items()
        if array.shape[axis] == tokens
    }
    count = next(iter(blocks.values())).shape[0]
    return _Block(jnp.arange(count, dtype=jnp.int32) * size, blocks)


def _of_tile(inputs: Inputs, tile: _Block) -> tuple[Inputs, Rows]:
    own: dict[str, Any] = {name: tile.arrays[name] for name in _QUERY_AXES if name in tile.arrays}
    return inputs._replace(**own), Rows(*(tile.arrays[name] for name in Rows._fields))


def _scan(body: Callable[[Any, Any], Any], carry: Any, stacks: Any) -> Any:
    return lax.scan(jax.checkpoint(body, prevent_cse=False), carry, stacks)


def _only_if(condition: jax.Array, update: Callable[..., State], *operands: Any) -> State:
    # On a boolean, JAX 0.10's partitioner would lose the results' sharding.
    return lax.switch(condition.astype(jnp.int32), [lambda state, *_: state, update], *operands)


def _where(condition: jax.Array, chosen: State, other: State) -> State:
    return State(*(jnp.where(condition, *pair) for pair in zip(chosen, other, strict=True)))


def _take(stacks: Any, indices: jax.Array) -> Any:
    return jax.tree.map(lambda stack: jnp.take(stack, indices, 0, mode="clip"), stacks)


def _from_blocks(blocks: jax.Array, axis: int, tokens: int) -> jax.Array:
    joined = lax.collapse(jnp.moveaxis(blocks, 0, axis), axis, axis + 2)
    return truncated_to(joined, axis, tokens)
