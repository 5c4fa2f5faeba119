"""The first half of a serving step: rotates the new tokens, and writes them to the pools."""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._layouts import Layout
from jax_fmha._problem import Inputs, Options, Scales, is_by_row
from jax_fmha._xla.cache import Metadata, Tokens, written
from jax_fmha._xla.paged import map_batch
from jax_fmha._xla.rotary import rotated


def with_new_tokens(inputs: Inputs, options: Options) -> Inputs:
    """What is left is attention alone. The pools come to span the axes of `vmap`."""
    if 0 in inputs.batch_shape or inputs.sequences == 0:
        return inputs._replace(new_tokens=None)
    append = functools.partial(_one_element, layout=options.page_layout)
    query, *updated = map_batch(
        append, inputs.batch_rank - 1 - (inputs.query_offsets is None), inputs
    )
    return with_updated(inputs, options.page_layout, updated)._replace(query=query, new_tokens=None)


def updated_arrays(inputs: Inputs, layout: Layout) -> list[jax.Array]:
    """Each pool, followed by any scales by row."""
    pools = (inputs.key, inputs.key_scales), (inputs.value, inputs.value_scales)
    return [
        array
        for pool, scales in pools[: 2 - layout.is_joint]
        for array in (pool, *([scales.values] if is_by_row(scales) else []))
    ]


def with_updated(inputs: Inputs, layout: Layout, arrays: list[jax.Array]) -> Inputs:
    """The opposite."""
    left = iter(arrays * (1 + layout.is_joint))
    changes: dict[str, Any] = {}
    for name in ("key", "value"):
        changes[name] = next(left)
        if is_by_row(scales := getattr(inputs, f"{name}_scales")):
            changes[f"{name}_scales"] = dataclasses.replace(scales, values=next(left))
    return inputs._replace(**changes)


def _one_element(inputs: Inputs, layout: Layout) -> tuple[jax.Array, ...]:
    """Without offsets, the sequences are still an axis before the heads."""
    has_sequences = inputs.query_offsets is None
    if not has_sequences:
        inputs = jax.tree.map(lambda array: array[None], inputs)
    new, table, lengths = cast(Any, (inputs.new_tokens, inputs.page_table, inputs.page_lengths))
    rows = table.shape[0], inputs.query.shape[2]
    offsets = None if inputs.query_offsets is None else inputs.query_offsets[0, 0]
    metadata = Metadata(lax.collapse(table, 0, 3), lax.collapse(lengths, 0, 3), offsets)

    def by_token(array: jax.Array) -> jax.Array:
        array = jnp.swapaxes(array, 1, 2)
        return lax.collapse(jnp.broadcast_to(array, rows + array.shape[2:]), 0, 2)

    query, key, value = inputs.query, by_token(new.key), by_token(new.value)
    if new.rotary is not None and 0 not in rows:
        rotary = jax.tree.map(lambda table: table[0, 0], new.rotary)
        depths = None if inputs.draft_depths is None else by_token(inputs.draft_depths)[:, 0]
        positions = (
            Tokens.of(metadata, key.shape[0]).positions(depths)
            if new.positions is None
            else by_token(new.positions)[:, 0]
        )
        query, key = (
            rotated(query, rotary, positions.reshape(rows)[:, None]),
            rotated(key, rotary, positions),
        )

    def of_pool(scales: Scales | None) -> Scales | None:
        arrange = layout.as_in_memory if is_by_row(scales) else jnp.transpose
        return jax.tree.map(lambda values: arrange(values[0]), scales)

    scales = [of_pool(inputs.key_scales), of_pool(inputs.value_scales)]
    writes = [(inputs.key, scales[:1], [key]), (inputs.value, scales[1:], [value])]
    if layout.is_joint:
        writes = [(inputs.key, scales, [key, value])]
    results = [
        layout.heads_first(array)[None]
        for pool, own_scales, tokens in writes
        for array in written(layout.as_in_memory(pool[0]), own_scales, tokens, metadata, layout)
    ]
    return tuple(array if has_sequences else array[0] for array in (query, *results))
