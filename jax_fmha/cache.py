"""Writing to a paged KV cache, and checking its metadata."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify

from jax_fmha import _quantized
from jax_fmha._frontend import arguments
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Window
from jax_fmha._frontend.options import KeyRanges
from jax_fmha._frontend.paging import (
    MaskOptions,
    Metadata,
    PageLayout,
    Pool,
    broken_rules,
    checked_latents,
    checked_metadata,
    checked_pool,
)
from jax_fmha._jax import sharding
from jax_fmha._problem import Scales
from jax_fmha._quantized import Quantized
from jax_fmha._varying import vary_together
from jax_fmha._xla.offsets import sequence_of


def write_pages(
    pages: Any,
    tokens: Any,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    *,
    query_offsets: Integers | None = None,
    page_layout: PageLayout = "NHD",
) -> Any:
    """Stores `tokens` as each sequence's last, in place if the pool is donated.

    It takes the metadata of the `paged_attention` call that follows it. Tokens at a negative
    position, outside the offsets, past the table's end, or on a page outside the pool are dropped.

    Args:
      pages: A pool, or a tuple of pools such as `(key_pages, value_pages)`. An FP8 pool gets the
        tokens over its scale, with saturation.
      tokens: For each pool, `[B, K, D]` or `[B, T, K, D]`; with `query_offsets`, `[Tq, K, D]`.
        A pool of MLA latents `[P, page, D]` has no `K`, and nor do its tokens.

    Returns:
      The pool, or the tuple of them.
    """
    if isinstance(pages, tuple | list):
        if not isinstance(tokens, tuple | list) or len(tokens) != len(pages):
            raise ValueError(
                f"tokens must be a tuple of {len(pages)} arrays, one for each of pages"
            )
        options: Any = {"query_offsets": query_offsets, "page_layout": page_layout}
        return tuple(
            write_pages(*pair, page_table, key_value_seq_lengths, **options)
            for pair in zip(pages, tokens, strict=True)
        )

    given = pages
    pages, scales, pool = _checked_pages(pages, page_layout)
    is_latent = _is_latent(given)
    axes = ("B", "D") if is_latent else ("B", "K", "D")
    tokens = arguments.floating_array(
        "tokens", tokens, axes, also=(pages.dtype,) * (pages.dtype.itemsize == 1)
    )
    tokens = tokens[..., None, :] if is_latent else tokens
    if tokens.dtype != pages.dtype and pages.dtype.itemsize > 1:
        raise TypeError(
            f"tokens must have the dtype of pages, {pages.dtype}, but is {tokens.dtype}"
        )
    row_shape = (1 if is_latent else pages.shape[pool.heads_axis], pages.shape[-1])
    if tokens.shape[-2:] != row_shape:
        raise ValueError(
            f"tokens must end with the heads and size of pages, {row_shape}, "
            f"but has shape {tokens.shape}"
        )
    metadata = checked_metadata(
        pool,
        page_table,
        key_value_seq_lengths,
        query_offsets,
        rows=tokens.shape[:-2],
        masks=MaskOptions((0, 0)),
        rows_name="tokens",
    )
    if 0 not in (pages.size, tokens.size, metadata.table.size):
        if tokens.dtype != pages.dtype or scales is not None:
            tokens = _quantized.scaled_down(
                tokens, None if scales is None else scales.values[0], pages.dtype
            )
        pages = _write(pages, tokens, metadata, pool)
    return dataclasses.replace(given, values=pages) if isinstance(given, Quantized) else pages


def _checked_pages(pages: Any, page_layout: Any) -> tuple[jax.Array, Scales | None, Pool]:
    if _is_latent(pages) and page_layout == "NHD":
        return checked_latents("pages", pages)
    return checked_pool("pages", pages, page_layout)


def _is_latent(pages: Any) -> bool:
    return np.ndim(pages.values if isinstance(pages, Quantized) else pages) == 3


def check_metadata(
    pages: Any,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    *,
    query_offsets: Integers | None = None,
    page_layout: PageLayout = "NHD",
    local_window_size: Window = None,
    is_causal: bool = True,
    key_ranges: KeyRanges | None = None,
    global_keys: Integers | None = None,
    query_tokens: int | None = None,
) -> None:
    """Checks metadata that is on a device, which no other function does.

    Under `jit`, wrap the caller in `checkify.checkify`. Give it the options of the
    `paged_attention` call, since table entries that no query needs are not checked.

    Args:
      query_tokens: `T` of a query `[B, T, N, D]`, or `Tq` with `query_offsets`. By default there
        is a query row for each entry of `key_ranges`, or else `T` is 1.
    """
    pages = pages[0] if isinstance(pages, tuple | list) and pages else pages
    *_, pool = _checked_pages(pages, page_layout)
    window = arguments.window(local_window_size, arguments.flag("is_causal", is_causal))
    masks = MaskOptions(window, key_ranges, global_keys)
    sequences = arguments.saturated("page_table", page_table).shape[:1]
    rows = _query_rows(query_tokens, key_ranges, sequences if query_offsets is None else None)
    metadata = checked_metadata(
        pool, page_table, key_value_seq_lengths, query_offsets, rows=rows, masks=masks
    )
    metadata, masks = jax.tree.map(_unsharded, (metadata, masks))
    for is_broken, message in broken_rules(metadata, pool, rows, masks):
        if is_broken.size:
            checkify.check(~is_broken.any(), message, is_broken.argmax())


def _unsharded(value: Any) -> Any:
    """The rules gather across sequences, for which Explicit axes have no rule."""
    if not isinstance(value, jax.Array):
        return value
    return sharding.with_spec(value, (None,) * value.ndim)


def _query_rows(
    tokens: Any, key_ranges: Any, batch: tuple[int, ...] | None
) -> tuple[int, ...] | None:
    """The query's axes before its heads, if they matter. `batch` is None if there are offsets."""
    if tokens is not None:
        if not arguments.is_integer(tokens) or tokens < 0:
            raise ValueError(
                "query_tokens must be an int from 0, and static under jit, but is "
                f"{arguments.describe(tokens)}"
            )
        return (*(batch or ()), int(tokens))
    if key_ranges is None:
        return batch
    shape = max(
        (bound.shape for bound in option_checks.key_range_bounds(key_ranges)), key=math.prod
    )
    if batch is None and math.prod(shape) != 1:
        return (math.prod(shape),)
    if batch is not None and shape in ((), (1,), batch):
        return batch
    if batch is not None and len(shape) == 2:
        return (*batch, shape[1])
    raise ValueError(f"query_tokens must be given with key_ranges of shape {shape}, but is None")


@functools.partial(jax.jit, static_argnames="pool")
def _write(pages: jax.Array, tokens: jax.Array, metadata: Metadata, pool: Pool) -> jax.Array:
    if _is_latent(pages):
        return _write(jnp.expand_dims(pages, 2), tokens, metadata, pool).squeeze(2)
    scatter = functools.partial(_scatter, pool=pool)
    operands = (pages, tokens, metadata)
    mesh = sharding.mesh_of([jax.typeof(array) for array in jax.tree.leaves(operands)])
    if not mesh.explicit_axes:
        return scatter(*operands)
    # XLA keeps a scatter with the pool's shards, for which JAX's own types have no rule.
    with jax.sharding.use_abstract_mesh(mesh):
        spec = jax.sharding.PartitionSpec(*sharding.spec_of(pages))
        return jax.sharding.auto_axes(scatter, axes=mesh.explicit_axes, out_sharding=spec)(
            *operands
        )


def _scatter(pages: jax.Array, tokens: jax.Array, metadata: Metadata, pool: Pool) -> jax.Array:
    tokens = lax.collapse(tokens, 0, -2)
    page, slot = _places(metadata, tokens.shape[0], pool)

    # XLA transposes the pool unless the indices are those of its first axes. So "HND" gets one
    # for its heads too, where the token's window starts at 0.
    indices = jnp.stack((page, jnp.zeros_like(page), slot) if pool.heads_first else (page, slot), 1)
    axes = lax.ScatterDimensionNumbers(
        update_window_dims=(1, 2),
        inserted_window_dims=(0, 2) if pool.heads_first else (0, 1),
        scatter_dims_to_operand_dims=tuple(range(indices.shape[1])),
    )
    pages, indices, tokens = vary_together(pages, indices, tokens)
    return lax.scatter(pages, indices, tokens, axes, mode="drop")


def _places(metadata: Metadata, tokens: int, pool: Pool) -> tuple[jax.Array, jax.Array]:
    """Each token's page and slot. A token to be dropped gets a page outside the pool."""
    table, lengths, offsets = metadata
    rows = jnp.arange(tokens, dtype=jnp.int32)
    if offsets is None:
        each = tokens // table.shape[0]
        sequence, to_end = rows // each, each - rows % each
    else:
        sequence = sequence_of(offsets, rows)
        to_end = jnp.where(rows < offsets[0], 0, offsets[sequence + 1] - rows)
    position = jnp.maximum(lengths[sequence], 0) - to_end
    is_kept = (to_end > 0) & (position >= 0) & (position < table.shape[1] * pool.page_size)
    page = table.at[sequence, position // pool.page_size].get(mode="clip")
    return jnp.where(is_kept, page, -1), position % pool.page_size
