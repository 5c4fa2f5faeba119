"""Paged attention as two loops whose lengths follow the tokens present.

The outer goes over tiles of one sequence's queries, and the inner gathers their keys a block at a
time. So no pool is copied, and no sequence meets another's data.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._integers import maximum, minimum
from jax_fmha._layouts import Layout
from jax_fmha._problem import Inputs, Options, Scales, is_by_row
from jax_fmha._varying import vary_together
from jax_fmha._xla import scores, softmax, visibility
from jax_fmha._xla.coordinates import Coordinates, coordinates_of
from jax_fmha._xla.offsets import count_up_to
from jax_fmha._xla.pages import any_in_runs, reaches_outside
from jax_fmha._xla.quantization import widened
from jax_fmha._xla.sparse import sparse_attention
from jax_fmha._xla.visibility import Rows

TILE_TOKENS = 32
BLOCK_KEYS = 256
GATHERED_KEYS = 2**14  # At a time, over a batch. Large batches take smaller blocks.

State = tuple[jax.Array, ...]


def paged_attention(inputs: Inputs, options: Options) -> State:
    """Returns `out [*b, T, G, Dv]` and `lse [*b, T, G]`."""
    if inputs.key_indices is not None:
        return sparse_attention(inputs, options)
    rank = inputs.batch_rank - 1
    # Undoes the caller's transposition, which XLA then drops instead of making a copy.
    restore = functools.partial(options.page_layout.as_in_memory, rank=rank)
    names = ["key", "value"]
    names += [f"{name}_scales" for name in names if is_by_row(getattr(inputs, f"{name}_scales"))]
    pools: dict[str, Any] = {name: jax.tree.map(restore, getattr(inputs, name)) for name in names}
    elements = maximum(math.prod(inputs.batch_shape[:-1]), 1)
    block_keys = maximum(minimum(BLOCK_KEYS, inputs.keys, GATHERED_KEYS // elements), 4)
    attend = functools.partial(_one_element, options=options, block_keys=block_keys)
    rows, coordinates = visibility.rows_of(inputs, options), None
    if options.has_functions:
        # Each block's columns stand for the keys', of which a table may have room for very many.
        coordinates = coordinates_of(inputs, options)._replace(key=visibility.indices(1, rank + 2))
    return map_batch(attend, rank, inputs._replace(**pools), rows, coordinates)


def map_batch(attend: Callable[..., State], rank: int, *arrays: Any) -> State:
    """Maps over `rank` axes, along which an array may have size 1."""
    if rank == 0:
        return attend(*arrays)
    axes = jax.tree.map(lambda array: None if array.shape[0] == 1 else 0, arrays)
    arrays = jax.tree.map(lambda array: array[0] if array.shape[0] == 1 else array, arrays)
    inner = functools.partial(map_batch, attend, rank - 1)
    if not jax.tree.leaves(axes):
        return jax.tree.map(lambda array: array[None], inner(*arrays))
    return jax.vmap(inner, axes)(*arrays)


def _one_element(
    inputs: Inputs, rows: Rows, coordinates: Coordinates | None, options: Options, block_keys: int
) -> State:
    """The pools are as the caller's. All else starts with an axis of KV heads."""
    assert inputs.page_table is not None
    assert inputs.page_lengths is not None
    input_dtype, table = softmax.precision_of(inputs), inputs.page_table[0]
    query = widened(inputs.query, inputs.query_scales, 1, input_dtype)
    heads, queries, group_heads, _ = query.shape
    value_size = options.value_size(inputs)
    layout = options.page_layout
    pages, page_size = (inputs.key.shape[layout.axes.index(axis)] for axis in ("P", "page"))
    nothing = softmax.empty_state((heads, queries, group_heads), value_size, query)
    results = softmax.finalize(nothing, options, scores.sinks(inputs, rows))
    if 0 in (queries, *table.shape, page_size):
        return results

    offsets = (
        jnp.array([0, queries], jnp.int32)
        if inputs.query_offsets is None
        else inputs.query_offsets[0]
    )
    has_bad_page = _rows_with_bad_pages(table, pages, page_size, rows, offsets)[None, :, None]

    def with_nan_for_bad_pages(out: jax.Array, lse: jax.Array) -> State:
        return jnp.where(has_bad_page[..., None], jnp.nan, out), jnp.where(
            has_bad_page, jnp.nan, lse
        )

    if 0 in inputs.key.shape[:-1]:
        return with_nan_for_bad_pages(*results)

    lengths = jnp.clip(inputs.page_lengths[0], 0, table.shape[1] * page_size)
    tile_tokens = minimum(queries, TILE_TOKENS)
    tile_counts = jnp.where(lengths > 0, -(-jnp.diff(offsets) // tile_tokens), 0)
    tile_ends = jnp.cumsum(tile_counts, dtype=jnp.int32)

    def attend_tile(tile: jax.Array, results: State) -> State:
        sequence = count_up_to(tile_ends, tile)
        rank = tile - tile_ends[sequence] + tile_counts[sequence]
        tokens = offsets[sequence] + rank * tile_tokens + jnp.arange(tile_tokens, dtype=jnp.int32)
        last_token = offsets[sequence + 1] - 1

        def of_tile(array: jax.Array, axis: int = 1) -> jax.Array:
            return jnp.take(array, jnp.minimum(tokens, last_token), axis, mode="clip")

        tile_rows = jax.tree.map(of_tile, rows)
        mask = None if inputs.mask is None else of_tile(inputs.mask, 2)
        tile_inputs = inputs._replace(query=of_tile(query), mask=mask)
        # The global keys come first, and then those of the intervals.
        is_open, global_end = tile_rows.begin < tile_rows.end, tile_rows.global_end.max()
        end_key = jnp.maximum(jnp.where(is_open, tile_rows.end, 0).max(), global_end)
        skipped = jnp.where(is_open, tile_rows.begin, end_key).min() - global_end

        def attend_block(block: jax.Array, state: softmax.State) -> softmax.State:
            columns = block * block_keys + jnp.arange(block_keys, dtype=jnp.int32)
            columns = jnp.where(columns < global_end, columns, columns + skipped)
            pages = table.at[sequence, columns // page_size].get(mode="clip")
            pages = jnp.where(columns < end_key, pages, -1)
            read = functools.partial(_read, pages, columns % page_size, layout, input_dtype)
            key, value = (
                read(inputs.key, inputs.key_scales, 0),
                read(inputs.value, inputs.value_scales, 1),
            )
            value = value if options.latent_value_size is None else key[..., :value_size]
            places = None
            if coordinates is not None:
                places = coordinates.of_block(jnp.minimum(tokens, last_token), columns)
                places = places._replace(key=columns[None])
            pairs, columns = tile_inputs._replace(key=key), columns[None, None, None]
            logits = scores.logits(pairs, options, tile_rows, columns, places, input_dtype)
            return softmax.update(state, logits, value, confines_nan=options.hides_pairs(inputs))

        state = softmax.empty_state((heads, tile_tokens, group_heads), value_size, query)
        state = lax.fori_loop(
            jnp.int32(0), -((skipped - end_key) // block_keys), attend_block, state
        )
        targets = jnp.where(tokens <= last_token, tokens, queries)
        return jax.tree.map(
            lambda whole, part: whole.at[:, targets].set(part, mode="drop"),
            results,
            softmax.finalize(state, options, scores.sinks(inputs, tile_rows)),
        )

    first, *_ = vary_together(jnp.int32(0), tile_ends)
    return with_nan_for_bad_pages(*lax.fori_loop(first, tile_ends[-1], attend_tile, results))


def _rows_with_bad_pages(
    table: jax.Array, pages: int, page_size: int, rows: Rows, offsets: jax.Array
) -> jax.Array:
    """`bool[T]`: all rows of each sequence that has a live page outside the pool."""
    rows = jax.tree.map(lambda array: array[0], rows)  # All heads have the same.
    reaches = functools.partial(reaches_outside, table, pages, page_size, rows.sequence)
    needs_one = reaches(rows.begin, rows.end) | reaches(rows.first_key, rows.global_end)
    return rows.is_live & any_in_runs(needs_one, offsets)[rows.sequence]


def _read(
    pages: jax.Array,
    slots: jax.Array,
    layout: Layout,
    dtype: Any,
    pool: jax.Array,
    scales: Scales | None,
    half: int,
) -> jax.Array:
    """Gives `[K, keys, D]`, with zeros for pages outside the pool. `half` is 1 for values."""
    places = {"P": pages, "page": slots, "2": half, "K": slice(None)}

    def gather(array: jax.Array) -> jax.Array:
        place = array.at[tuple(places[axis] for axis in layout.axes)]
        rows = place.get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return rows if layout.axes[0] == "K" else jnp.swapaxes(rows, 0, 1)

    if is_by_row(scales):
        scales = Scales(gather(scales.values), 1)
    return widened(gather(pool), scales, 1, dtype)
