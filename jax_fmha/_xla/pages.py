"""Finds the rows that need a page outside the pool, with NumPy and JAX arrays alike."""

from typing import Any


def reaches_outside(
    table: Any, pages: int, page_size: int, sequence: Any, begin: Any, end: Any
) -> Any:
    """Whether a key of `sequence` from `begin` up to `end` lies outside a pool of `pages`."""
    is_outside, last = (table < 0) | (table >= pages), table.shape[1] - 1
    counts = is_outside.cumsum(1, dtype="int32")
    first_page, last_page = ((key // page_size).clip(0, last) for key in (begin, end - 1))
    after_first = counts[sequence, last_page] > counts[sequence, first_page]
    return (begin < end) & (is_outside[sequence, first_page] | after_first)


def any_in_runs(flags: Any, offsets: Any) -> Any:
    """Whether a flag is set from each offset up to the next."""
    if flags.size == 0:
        return offsets[1:] < 0
    before = flags.cumsum(dtype="int32")[(offsets - 1).clip(0)] * (offsets > 0).astype("int32")
    return before[1:] > before[:-1]
