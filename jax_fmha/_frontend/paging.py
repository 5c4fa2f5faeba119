"""The arguments of attention over a paged KV cache, and the rules that its metadata must follow."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha import _quantized
from jax_fmha._frontend import arguments
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Form, attend, check_agreement
from jax_fmha._frontend.options import Given
from jax_fmha._integers import exceeds, is_symbolic
from jax_fmha._problem import Inputs, Scales
from jax_fmha._xla.offsets import sequence_of
from jax_fmha._xla.pages import any_in_runs, reaches_outside
from jax_fmha._xla.quantization import by_token

PageLayout = Literal["NHD", "HND"]
MAX_TABLE_TOKENS = 10**9
_FAR = 2**30  # Further than any key, and safe to add.
_NO_DERIVATIVE = (
    "attention over pages cannot be differentiated; use ragged_attention, or stop the gradients of "
    "its inputs"
)
GivenMetadata = tuple[Integers, Integers, Integers | None]  # Table, lengths and query offsets.


class Pool(NamedTuple):
    """The sizes of a pool of pages."""

    pages: int
    page_size: int
    heads_first: bool

    @property
    def heads_axis(self) -> int:
        return -3 if self.heads_first else -2


def checked_pool(name: str, pages: Any, page_layout: Any) -> tuple[jax.Array, Scales | None, Pool]:
    if not (isinstance(page_layout, str) and page_layout in ("NHD", "HND")):
        raise ValueError(f"page_layout must be 'NHD' or 'HND', but is {page_layout!r}")
    heads_first = page_layout == "HND"
    axes = ("P", "K", "page", "D") if heads_first else ("P", "page", "K", "D")
    array, scales = _quantized.operand(name, pages, axes, batched=False, has_blocks=False)
    return array, scales, Pool(array.shape[0], array.shape[axes.index("page")], heads_first)


def checked_latents(name: str, pages: Any) -> tuple[jax.Array, Scales | None, Pool]:
    """They get their axis of one head only under `jit`: an eager reshape would copy the pool."""
    array, scales = _quantized.operand(
        name, pages, ("P", "page", "D"), batched=False, has_blocks=False
    )
    return array, scales, Pool(array.shape[0], array.shape[1], False)


class Metadata(NamedTuple):
    table: jax.Array  # int32[B, M]
    lengths: jax.Array  # int32[B]
    offsets: jax.Array | None  # int32[B + 1]


class MaskOptions(NamedTuple):
    """The options that say which keys the rows see, and so which pages are live."""

    window: tuple[int | None, int | None]
    key_ranges: Any = None
    global_keys: Any = None


def checked_metadata(
    pool: Pool,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    query_offsets: Integers | None,
    *,
    rows: tuple[int, ...] | None,
    masks: MaskOptions,
    rows_name: str = "query",
) -> Metadata:
    """Checks the shapes, and those values that are on the host.

    `rows` are the axes of the queries before their heads, if those are known.
    """
    table = arguments.saturated("page_table", page_table)
    if table.ndim != 2:
        raise ValueError(f"page_table must have shape [B, M], but has {table.shape}")
    sequences, capacity = table.shape[0], table.shape[1] * pool.page_size
    if exceeds(capacity, MAX_TABLE_TOKENS):
        raise ValueError(
            f"page_table may hold {MAX_TABLE_TOKENS} tokens for each sequence, but holds {capacity}"
        )
    lengths = arguments.integers_in_place(
        "key_value_seq_lengths", key_value_seq_lengths, 0, capacity
    )
    if lengths.shape != (sequences,):
        raise ValueError(
            f"key_value_seq_lengths must have shape ({sequences},), as page_table has shape "
            f"{table.shape}, but has {lengths.shape}"
        )
    offsets = None
    if query_offsets is not None:
        if rows is not None and len(rows) != 1:
            raise ValueError(
                f"with query_offsets, {rows_name} must have 3 axes, but has {len(rows) + 2}"
            )
        offsets = arguments.offsets("query_offsets", query_offsets, rows[0] if rows else 2**31 - 1)
        if offsets.shape != (sequences + 1,):
            raise ValueError(
                f"query_offsets must have shape ({sequences + 1},), as page_table has shape "
                f"{table.shape}, but has {offsets.shape}"
            )
    elif rows is not None and (len(rows) not in (1, 2) or rows[0] != sequences):
        raise ValueError(
            f"without query_offsets, {rows_name} must have shape [B, heads, D] or [B, T, heads, D] "
            f"with page_table's B = {sequences}, but has {rows} before its heads"
        )

    metadata = Metadata(*cast(Any, (table, lengths, offsets)))
    if not arguments.is_on_device((metadata, masks.key_ranges, masks.global_keys, pool, rows)):
        for is_broken, message in broken_rules(metadata, pool, rows, masks):
            if is_broken.any():
                raise ValueError(message.format(int(is_broken.argmax())))
    return jax.tree.map(jnp.asarray, metadata)


def broken_rules(
    metadata: Metadata, pool: Pool, rows: tuple[int, ...] | None, masks: MaskOptions
) -> Iterator[tuple[Any, str]]:
    """Gives which sequences break each rule, and a message with a place for the first of them.

    It works on NumPy and JAX arrays alike. Only offsets without key ranges can do without `rows`.
    """
    table, lengths, _ = metadata
    capacity = table.shape[1] * pool.page_size
    yield (
        (lengths < 0) | (lengths > capacity),
        f"key_value_seq_lengths must lie from 0 to {capacity}, but does not for sequence {{}}",
    )
    yield (
        _has_bad_pages(metadata, pool, rows, masks),
        f"page_table must name pages from 0 to {pool.pages - 1}, but does not for sequence {{}}",
    )


def _has_bad_pages(
    metadata: Metadata, pool: Pool, rows: tuple[int, ...] | None, masks: MaskOptions
) -> Any:
    """Whether a live page of each sequence lies outside the pool. It follows `visibility.Rows`."""
    table, lengths, offsets = metadata
    xp: Any = jnp if isinstance(table, jax.Array) else np
    sequences, capacity = table.shape[0], table.shape[1] * pool.page_size
    if 0 in (sequences, capacity):
        return xp.zeros(sequences, bool)
    left, right = (_FAR if side is None else min(side, _FAR) for side in masks.window)
    sequence, lengths = xp.arange(sequences, dtype=np.int32), xp.clip(lengths, 0, capacity)
    global_keys: Any = 0
    if masks.global_keys is not None:
        global_keys = arguments.integers_in_place("global_keys", masks.global_keys, 0)
        global_keys = arguments.per_batch("global_keys", global_keys, (sequences,))
    global_keys = xp.broadcast_to(global_keys, (sequences,))
    if offsets is None:
        assert rows is not None
        offsets = xp.arange(sequences + 1, dtype=np.int32) * math.prod(rows[1:])

    def reach(sequence: Any, begin: Any, end: Any, limit: Any) -> Any:
        """`limit` also bounds the global keys."""
        begins = xp.stack([xp.clip(begin, 0, limit), xp.zeros_like(limit)])
        ends = xp.stack([xp.clip(end, 0, limit), xp.clip(global_keys[sequence], 0, limit)])
        return reaches_outside(table, pool.pages, pool.page_size, sequence[None], begins, ends).any(
            0
        )

    if masks.key_ranges is None:  # Then the intervals of a sequence's rows join up.
        counts = xp.minimum(xp.diff(offsets), capacity)
        return reach(sequence, lengths - counts - left, lengths, xp.where(counts > 0, lengths, 0))

    assert rows is not None
    shape = rows if metadata.offsets is not None else (sequences, math.prod(rows[1:]))
    start, end = (
        xp.broadcast_to(option_checks.per_row(f"key_ranges[{index}]", bound, shape), shape).ravel()
        for index, bound in enumerate(option_checks.key_range_bounds(masks.key_ranges))
    )
    row = xp.arange(start.size, dtype=np.int32)
    sequence = sequence_of(offsets, row) if xp is jnp else offsets[1:-1].searchsorted(row, "right")
    keys = lengths[sequence]
    position = keys - xp.maximum(offsets[sequence + 1] - row, 0)
    begin = xp.maximum(xp.maximum(position, 0) - left, start)
    limit = xp.clip(position + right + 1, 0, keys)
    return any_in_runs(reach(sequence, begin, end, limit), offsets)


def attend_to_pools(
    query: Any,
    key_pages: Any,
    value_pages: Any,
    page_layout: Any,
    metadata: GivenMetadata,
    given: Given,
) -> Any:
    key, key_scales, pool = checked_pool("key_pages", key_pages, page_layout)
    value, value_scales, _ = checked_pool("value_pages", value_pages, page_layout)
    inputs = with_query(query, metadata[2], key, value, key_scales, value_scales)
    check_agreement(inputs.query, key, value, ("key_pages", "value_pages"), pool.heads_axis)
    form = Form(pages_have_heads_first=pool.heads_first)
    return attend_to_pages(inputs, form, pool, metadata, given)


def with_query(
    query: Any, offsets: Any, key: jax.Array, value: jax.Array, *scales: Scales | None
) -> Inputs:
    has_tokens = offsets is not None or np.ndim(getattr(query, "values", query)) > 3
    query, own = _quantized.operand("query", query, ("B", "N", "D"), has_blocks=has_tokens)
    return Inputs(query, key, value, query_scales=own, key_scales=scales[0], value_scales=scales[1])


def attend_to_pages(
    inputs: Inputs, form: Form, pool: Pool, metadata: GivenMetadata, given: Given
) -> Any:
    return_lse = arguments.flag("return_lse", given.return_lse)
    window = arguments.window(given.local_window_size, arguments.flag("is_causal", given.is_causal))
    query, rows = inputs.query, inputs.query.shape[:-2]
    table, lengths, offsets = checked_metadata(
        pool,
        *metadata,
        rows=rows,
        masks=MaskOptions(window, given.key_ranges, given.global_keys),
    )

    if offsets is None:
        # Sequences are then a batch axis that shares the pools, which Explicit axes can shard.
        query = jnp.expand_dims(query, 1) if query.ndim == 3 else query
        table, lengths = jnp.expand_dims(table, 1), jnp.expand_dims(lengths, 1)
    masks = option_checks.of_sequences(given, query.shape[:-2], table.shape[0])
    inputs = inputs._replace(
        query=query, query_offsets=offsets, page_table=table, page_lengths=lengths, **masks
    )

    reads_pairs = any(each is not None for each in (given.mask, given.score_mod, given.mask_mod))
    if offsets is None and reads_pairs and is_symbolic(query.shape[0]):
        inputs = _with_offsets(inputs)

    out, lse = attend(inputs, dataclasses.replace(form, refusal=_NO_DERIVATIVE), given)
    if out.shape[:-2] != rows:
        out, lse = (each.reshape(*rows, *each.shape[out.ndim - 2 :]) for each in (out, lse))
    return (out, lse) if return_lse else out


def _with_offsets(inputs: Inputs) -> Inputs:
    """Joins the sequences. Beside a mask, the kernels cannot share pools along a symbolic axis."""
    sequences, tokens = rows = inputs.query.shape[:2]

    def joined(array: jax.Array) -> jax.Array:
        return jax.lax.collapse(jnp.broadcast_to(array, rows + array.shape[2:]), 0, 2)

    scales, mask, counts = inputs.query_scales, inputs.mask, inputs.global_keys
    if scales is not None and scales.values.ndim == 3:
        scales = Scales(joined(by_token(scales, 1, tokens)), 1)
    of_rows = {name: getattr(inputs, name) for name in ("query", "range_starts", "range_ends")}
    of_sequences = {name: getattr(inputs, name)[:, 0] for name in ("page_table", "page_lengths")}
    return inputs._replace(
        **jax.tree.map(joined, of_rows),
        **of_sequences,
        query_offsets=jnp.arange(sequences + 1, dtype=jnp.int32) * tokens,
        query_scales=scales,
        mask=None if mask is None else joined(mask[:, 0])[None],
        global_keys=None if counts is None else counts[:, 0],
    )
