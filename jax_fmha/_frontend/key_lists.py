"""The arguments of top-k attention: each query's list of keys, and the size of a latent's value."""

import math
from typing import Any, NamedTuple

import numpy as np

from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import Int32s
from jax_fmha._frontend.pools import Pool
from jax_fmha._integers import is_symbolic
from jax_fmha._xla.cache import Metadata, Tokens
from jax_fmha._xla.pages import reaches_outside

_MAX_KEYS = 2**31 - 1


class KeyLists(NamedTuple):
    """`key_indices` and `block_size`, before or after they are checked."""

    indices: Any = None
    block_size: Any = 1

    def checked(self, rows: tuple[int, ...], heads: int | None, keys: int) -> "KeyLists":
        """Gives `[*rows, K | 1, M]`. If `heads` is None, the caller's lists lack that axis."""
        if not (arguments.is_integer(self.block_size) and self.block_size >= 1):
            raise ValueError(
                "block_size must be a positive int, and static under jit, but is "
                f"{arguments.describe(self.block_size)}"
            )
        if self.indices is None:
            if self.block_size != 1:
                raise ValueError(f"block_size is {self.block_size}, but key_indices is None")
            return NO_LISTS
        # A larger block lists no more keys, but would cost more.
        largest = _MAX_KEYS if is_symbolic(keys) else max(keys, 1)
        return KeyLists(_indices(self.indices, rows, heads), min(int(self.block_size), largest))


NO_LISTS = KeyLists()


def _indices(value: Any, rows: tuple[int, ...], heads: int | None) -> Int32s:
    try:
        array = arguments.saturated("key_indices", value)
    except TypeError as error:
        if not isinstance(error.__cause__, ValueError):  # NumPy's, for ragged lists.
            raise
        raise TypeError(f"{error}; pad its lists to one length with -1") from error
    wanted = [rows] if heads is None else [(*rows, heads), (*rows, 1)]
    if array.shape[:-1] not in wanted:
        of_heads = [] if heads is None else ["1" if heads == 1 else f"{heads} or 1"]
        raise ValueError(
            f"key_indices must have shape [{', '.join([*map(str, rows), *of_heads, 'M'])}], a list "
            f"for each query row{' and KV head' * len(of_heads)}, but has {array.shape}"
        )
    return array[..., None, :] if heads is None else array


def checked_value_dim(value_dim: Any, size: int) -> int:
    """`size` is that of a latent."""
    if not (arguments.is_integer(value_dim) and 0 < value_dim <= size):
        raise ValueError(
            f"value_dim must be an int from 1 to the rows' {size}, and static under jit, but is "
            f"{arguments.describe(value_dim)}"
        )
    return int(value_dim)


def check_listed_pages(
    lists: KeyLists, metadata: Metadata, pool: Pool, window: tuple[int | None, int | None]
) -> None:
    """Raises if the host can tell that a listed key in a row's window lies outside the pool."""
    table, lengths, _ = metadata
    if arguments.is_on_device((lists.indices, metadata, pool)):
        return
    if 0 in (lists.indices.size, table.size, pool.page_size):
        return
    rows = math.prod(lists.indices.shape[:-2])
    tokens = Tokens.of(metadata, rows, np)
    positions = tokens.positions().astype(np.int64)[:, None]
    keys = np.where(tokens.count > 0, lengths[tokens.sequence], 0)[:, None]
    left, right = (_MAX_KEYS if side is None else min(side, _MAX_KEYS) for side in window)
    firsts = lists.indices.reshape(rows, -1).astype(np.int64) * lists.block_size
    begin = np.maximum(np.maximum(firsts, 0), positions - left)
    end = np.minimum(np.minimum(firsts + lists.block_size, keys), positions + right + 1)
    is_bad = reaches_outside(
        table, pool.pages, pool.page_size, tokens.sequence[:, None], begin, end
    ).any(1)
    if is_bad.any():
        raise ValueError(
            f"page_table must name pages from 0 to {pool.pages - 1} for the keys that key_indices "
            f"lists, but does not for sequence {tokens.sequence[is_bad.argmax()]}"
        )
