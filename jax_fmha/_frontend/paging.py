"""The metadata of a paged KV cache, and the rules that it must follow."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._frontend import arguments
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.pools import Pool
from jax_fmha._integers import exceeds
from jax_fmha._xla.cache import Metadata
from jax_fmha._xla.offsets import sequence_of
from jax_fmha._xla.pages import any_in_runs, reaches_outside

MAX_TABLE_TOKENS = 10**9
_FAR = 2**30  # Further than any key, and safe to add.
GivenMetadata = tuple[Integers, Integers, Integers | None]  # Table, lengths and query offsets.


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
    masks: MaskOptions | None,
    rows_name: str = "query",
) -> Metadata:
    """Checks the shapes, and those values that are on the host, where they stay.

    `rows` are the axes of the queries before their heads, if those are known. Without `masks`, the
    caller checks the pages.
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

    metadata = Metadata(table, lengths, offsets)
    if masks is None:
        return metadata
    needed = table, lengths, offsets, masks.key_ranges, masks.global_keys, pool, rows
    if not any(map(arguments.is_on_device, needed)):
        for is_broken, message in broken_rules(metadata, pool, rows, masks):
            if is_broken.any():
                raise ValueError(message.format(int(is_broken.argmax())))
    return metadata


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
