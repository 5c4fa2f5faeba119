"""The indexer in plain JAX. Each block of queries keeps its best keys so far, block by block."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._integers import ceil_div, is_symbolic, minimum
from jax_fmha._problem import working_dtype
from jax_fmha._varying import vary_together
from jax_fmha._xla.offsets import sequence_of
from jax_fmha._xla.resizing import padded_to, truncated_to

_BLOCK_QUERIES, _BLOCK_KEYS = 128, 2048


@dataclasses.dataclass(frozen=True)
class TopKOptions:
    k: int
    is_causal: bool
    first_query_position: int = 0


class TopKInputs(NamedTuple):
    """Each element has `Q` sequences, which is 1 without offsets."""

    query: jax.Array  # [*b, T, H, D]
    key: jax.Array  # [*b, S, D], or with a table [*b, P, page, D]
    weights: jax.Array  # [*b, T, H]
    query_scales: jax.Array | None = None  # float32[*b, T | 1, H | 1]
    key_scales: jax.Array | None = None  # float32, like the key without D
    lengths: jax.Array | None = None  # int32[*b, Q]
    positions: jax.Array | None = None  # int32[*b], in place of `first_query_position`
    table: jax.Array | None = None  # int32[*b, Q, M]
    offsets: jax.Array | None = None  # int32[*b, Q + 1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        rank = self.query.ndim - 3
        return jnp.broadcast_shapes(*(array.shape[:rank] for array in jax.tree.leaves(self)))

    @property
    def keys(self) -> int:
        """The most that a sequence has."""
        return self.key.shape[-2] * (1 if self.table is None else self.table.shape[-1])


def top_k_keys(inputs: TopKInputs, options: TopKOptions) -> jax.Array:
    batch, queries = inputs.batch_shape, inputs.query.shape[-3]
    sequences = 1 if inputs.table is None else inputs.table.shape[-2]
    if 0 in (*batch, queries, sequences, inputs.keys, options.k):
        return jnp.full((*batch, queries, options.k), -1, jnp.int32)
    return _over_batch(inputs, options)


def _over_batch(inputs: TopKInputs, options: TopKOptions) -> jax.Array:
    if not inputs.batch_shape:
        return _of_element(inputs, options)
    size = inputs.batch_shape[0]
    axes = jax.tree.map(lambda array: 0 if array.shape[0] == size else None, inputs)
    inputs = jax.tree.map(lambda array: array if array.shape[0] == size else array[0], inputs)
    return jax.vmap(functools.partial(_over_batch, options=options), (axes,))(inputs)


def _of_element(inputs: TopKInputs, options: TopKOptions) -> jax.Array:
    queries = inputs.query.shape[0]
    block = _BLOCK_QUERIES if is_symbolic(queries) else min(queries, _BLOCK_QUERIES)

    def of_block(index: jax.Array) -> jax.Array:
        return _of_rows(inputs, options, index * block + jnp.arange(block, dtype=jnp.int32))

    blocks = lax.map(of_block, jnp.arange(ceil_div(queries, block), dtype=jnp.int32))
    best = truncated_to(lax.collapse(blocks, 0, 2), 0, queries)
    return jnp.pad(best, ((0, 0), (0, options.k - best.shape[1])), constant_values=-1)


def _take(array: jax.Array, *indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def _visibility(inputs: TopKInputs, options: TopKOptions, rows: jax.Array) -> tuple[Any, jax.Array]:
    """The rows' sequences, or one for all, and how many of its first keys each row sees."""
    sequence: Any = jnp.zeros(1, jnp.int32)
    begin: Any = 0
    end: Any = inputs.query.shape[0]
    if inputs.offsets is not None:
        sequence = sequence_of(inputs.offsets, rows)
        begin, end = _take(inputs.offsets, sequence), _take(inputs.offsets, sequence + 1)
    visible: Any = inputs.keys
    if inputs.lengths is not None:
        visible = jnp.clip(_take(inputs.lengths, sequence), 0, inputs.keys)
    if options.is_causal:
        first: Any = options.first_query_position if inputs.positions is None else inputs.positions
        if inputs.table is not None:
            first = visible - end
        visible = jnp.clip(jnp.minimum(first, visible) + rows + 1, 0, visible)
    return sequence, jnp.where((begin <= rows) & (rows < end), visible, 0).astype(jnp.int32)


def _keys_at(inputs: TopKInputs, sequence: jax.Array, keys: jax.Array) -> tuple[jax.Array, Any]:
    """`[sequences, keys, D]`, and their scales, which are NaN on a page outside the pool."""
    pool, scales = inputs.key, inputs.key_scales
    if inputs.table is None:
        return _take(pool, keys[None]), None if scales is None else _take(scales, keys[None])
    pages, page_size, _ = pool.shape
    if pages == 0:
        pool, scales = padded_to(pool, 0, 1), None
    page, slot = _take(inputs.table, sequence[:, None], keys // page_size), keys % page_size
    factors = 1 if scales is None else _take(scales, page, slot)
    return _take(pool, page, slot), jnp.where((page >= 0) & (page < pages), factors, jnp.nan)


def _scores(inputs: TopKInputs, rows: jax.Array, key: jax.Array, key_scales: Any) -> jax.Array:
    query = _take(inputs.query, rows)
    dtype = jnp.result_type(*(working_dtype(each.dtype) for each in (query, key, inputs.weights)))
    # TF32 holds all the narrower types exactly.
    is_wide = max(query.dtype.itemsize, key.dtype.itemsize) > 2
    multiply = functools.partial(jnp.einsum, precision="highest" if is_wide else "default")
    query, key = query.astype(dtype), key.astype(dtype)
    if key.shape[0] == 1:
        products = multiply("thd,sd->ths", query, key[0])
    else:
        products = multiply("thd,tsd->ths", query, key)
    if inputs.query_scales is not None:
        products *= _take(inputs.query_scales, rows)[..., None].astype(dtype)
    weights = _take(inputs.weights, rows)[..., None].astype(dtype)
    if key_scales is None:
        return (weights * jnp.maximum(products, 0)).sum(1)
    key_scales = key_scales.astype(dtype)
    products = jnp.where(key_scales[:, None] < 0, -products, products)
    return (weights * jnp.maximum(products, 0)).sum(1) * jnp.abs(key_scales)


def _ranks(scores: jax.Array, is_visible: jax.Array) -> jax.Array:
    """Integers that rise as scores fall. NaN comes first, hidden keys last, and -0 equals +0."""
    limits = jnp.iinfo(f"int{8 * scores.dtype.itemsize}")
    sizes = lax.bitcast_convert_type(jnp.abs(scores), limits.dtype)
    ranks = jnp.where(jnp.isnan(scores), limits.min, jnp.where(scores < 0, sizes, -sizes))
    return jnp.where(is_visible, ranks, limits.max)


def _of_rows(inputs: TopKInputs, options: TopKOptions, rows: jax.Array) -> jax.Array:
    sequence, visible = _visibility(inputs, options, rows)
    kept, block = options.k, max(options.k, _BLOCK_KEYS)
    if not is_symbolic(inputs.keys):
        kept, block = minimum(kept, inputs.keys), minimum(block, inputs.keys)

    def ranked(step: Any) -> list[jax.Array]:
        keys = step * block + jnp.arange(block, dtype=jnp.int32)
        scores = _scores(inputs, rows, *_keys_at(inputs, sequence, keys))
        ranks = _ranks(scores, keys < visible[:, None])
        return vary_together(ranks, jnp.broadcast_to(keys, ranks.shape))

    def best_of(ranks: jax.Array, keys: jax.Array) -> list[jax.Array]:
        """A stable sort leaves ties to the earlier key."""
        return [each[:, :kept] for each in lax.sort((ranks, keys), is_stable=True, num_keys=1)]

    def merged(step: jax.Array, best: list[jax.Array]) -> list[jax.Array]:
        return best_of(*(jnp.concatenate(pair, 1) for pair in zip(best, ranked(step), strict=True)))

    best = best_of(*ranked(0))
    if block != inputs.keys:
        best = lax.fori_loop(jnp.int32(1), -(-visible.max() // block), merged, best)
    keys = jnp.sort(best[1])  # Hidden keys come after all visible ones.
    return jnp.where(keys < visible[:, None], keys, -1)
