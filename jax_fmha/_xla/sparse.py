"""Top-k attention as a loop over chunks of rows, each of which gathers its listed keys.

The loop's body is recomputed when differentiating, so only one chunk's keys are ever held.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._graph import map_broadcast
from jax_fmha._integers import is_at_most, is_symbolic, maximum, minimum
from jax_fmha._problem import Inputs, Options, working_dtype
from jax_fmha._varying import vary_together
from jax_fmha._xla import scores, softmax
from jax_fmha._xla.gathers import DenseSource, PagedSource
from jax_fmha._xla.key_blocks import stacked_blocks
from jax_fmha._xla.key_lists import Lists
from jax_fmha._xla.quantization import widened
from jax_fmha._xla.resizing import truncated_to

STEP_NUMBERS = 2**23  # Gathered or computed at a time, over a batch.
_MIN_STEP_PAIRS = 128
_NOMINAL_ELEMENTS = 8

# From a chunk and its visible columns to keys, values, and the rows that need a bad page.
Read = Callable[[Lists, jax.Array], tuple[jax.Array, jax.Array, jax.Array | None]]


def sparse_attention(inputs: Inputs, options: Options) -> tuple[jax.Array, ...]:
    """Returns `out [*b, T, G, Dv]`, `lse [*b, T, G]`, and maybe its low part."""
    assert inputs.key_indices is not None
    rank, queries = inputs.batch_rank, inputs.query.shape[-3]
    listed = inputs.key_indices.shape[-1] * minimum(options.block_size, inputs.keys)
    if inputs.has_8_bit_keys:
        query = widened(inputs.query, inputs.query_scales, rank, softmax.precision_of(inputs))
        inputs = inputs._replace(query=query, query_scales=None)
    lists = Lists.of(inputs, options)
    read = (
        _dense_reader(inputs, options, lists) if inputs.is_dense else _page_reader(inputs, options)
    )
    pairs = _pairs_per_step(inputs, options)
    # A loop over a row's list has a gradient of all keys to itself, so that must be worth it.
    piece = maximum(pairs, inputs.keys) if inputs.is_dense else pairs
    attend = functools.partial(_attend, inputs, options, read, piece)
    chunk = maximum(pairs // maximum(listed, 1), 1)
    if is_at_most(queries, chunk):
        return jax.checkpoint(attend, prevent_cse=False)(lists)

    leaves, tree = jax.tree.flatten(lists)
    chunks = {
        index: stacked_blocks(leaf, rank, chunk)
        for index, leaf in enumerate(leaves)
        if leaf.shape[rank] == queries
    }

    def step(_: None, own: dict[int, jax.Array]) -> tuple[None, Any]:
        return None, attend(
            jax.tree.unflatten(tree, [own.get(*each) for each in enumerate(leaves)])
        )

    _, results = lax.scan(jax.checkpoint(step, prevent_cse=False), None, chunks)
    return tuple(
        truncated_to(lax.collapse(jnp.moveaxis(each, 0, rank), rank, rank + 2), rank, queries)
        for each in results
    )


def _pairs_per_step(inputs: Inputs, options: Options) -> int:
    """Of one batch element. They set the order of sums, so `reproducible` ignores the batch."""
    elements = math.prod(inputs.batch_shape)
    if options.reproducible or is_symbolic(elements):
        elements = _NOMINAL_ELEMENTS
    group_heads, head_size = inputs.query.shape[-2:]
    numbers = elements * (head_size + options.value_size(inputs) + group_heads)
    return maximum(STEP_NUMBERS // maximum(numbers, 1), _MIN_STEP_PAIRS)


def _attend(
    whole: Inputs, options: Options, read: Read, piece: int, lists: Lists
) -> tuple[jax.Array, ...]:
    """Goes through a chunk's lists, `piece` keys at a time."""
    rank, query = whole.batch_rank, lists.inputs.query
    wide = query.astype(working_dtype(query.dtype))
    if query.dtype == jnp.bfloat16:
        wide = lax.optimization_barrier(wide)  # As in `attention._without_dead_data`.

    def update(carry: Any, columns: jax.Array) -> tuple[Any, None]:
        state, has_bad_page = carry
        columns = lists.visible(options, columns)
        key, value, is_bad = read(lists, columns)
        # An empty row's query may be NaN, which P = 0 would not cancel.
        sees_a_key = (columns >= 0).any(-1)[..., None, None, None]
        logits = scores.logits(
            lists.inputs._replace(query=jnp.where(sees_a_key, wide, 0), key=key),
            options,
            lists.rows,
            columns[..., None, None, :],
            lists.places_of(columns),
            softmax.precision_of(whole),
        )
        state = softmax.update(state, logits, value, confines_nan=options.has_functions)
        return (state, has_bad_page if is_bad is None else has_bad_page | is_bad), None

    rows = (*whole.batch_shape, *query.shape[rank:-1])
    state = softmax.empty_state(rows, options.value_size(whole), query)
    carry = state, vary_together(jnp.zeros(rows[:-2], bool), query)[0]
    columns = lists.columns(options.block_size, whole.keys)
    if 0 in (*rows, columns.size, whole.keys, whole.sequences):
        pass
    elif is_at_most(columns.shape[-1], piece):
        carry, _ = update(carry, columns)
    else:
        pieces = ~stacked_blocks(~columns, rank + 1, piece)  # Padded with -1.
        carry, _ = lax.scan(jax.checkpoint(update, prevent_cse=False), carry, pieces)
    state, has_bad_page = carry
    results = softmax.finalize(state, options, scores.sinks(lists.inputs, lists.rows))
    out, lse, *lse_low = (each.squeeze(rank + 1) for each in results)
    if not whole.is_dense:
        out = jnp.where(has_bad_page[..., None, None], jnp.nan, out)
        lse = jnp.where(has_bad_page[..., None], jnp.nan, lse)
    return out, lse, *lse_low


def _dense_reader(inputs: Inputs, options: Options, lists: Lists) -> Read:
    assert inputs.key_indices is not None
    apart = None
    if options.reproducible:
        apart = (inputs.key_indices.sum(-1) + lists.rows.end[..., 0]).sum(-1)
    dtype = working_dtype(inputs.query.dtype)
    keys, values = (DenseSource.of(each, dtype, apart) for each in (inputs.key, inputs.value))

    def read(_: Lists, columns: jax.Array) -> tuple[jax.Array, jax.Array, None]:
        key, size = keys.read(columns), options.latent_value_size
        return key, values.read(columns) if size is None else key[..., :size], None

    return read


def _page_reader(inputs: Inputs, options: Options) -> Read:
    assert inputs.page_table is not None
    table, rank, layout = inputs.page_table, inputs.batch_rank, options.page_layout
    keys = PagedSource.of(inputs.key, inputs.key_scales, layout, 0, rank)
    values = PagedSource.of(inputs.value, inputs.value_scales, layout, 1, rank)
    pool_pages, page_size = inputs.key.shape[rank], inputs.key.shape[-2]

    def look_up(table: jax.Array, sequence: jax.Array, entry: jax.Array) -> jax.Array:
        return table.at[sequence, entry].get(mode="clip", wrap_negative_indices=False)

    def read(lists: Lists, columns: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        pages = map_broadcast(look_up, rank, table, lists.rows.sequence, columns // page_size)
        is_bad = (columns >= 0) & ((pages < 0) | (pages >= pool_pages))
        place = (
            jnp.where(columns >= 0, pages, -1),
            columns % page_size,
            softmax.precision_of(inputs),
        )
        key, size = keys.read(*place), options.latent_value_size
        return key, values.read(*place) if size is None else key[..., :size], is_bad.any(-1)

    return read
