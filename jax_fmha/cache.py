"""Writing to a paged KV cache, and checking its metadata."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import checkify

from jax_fmha._frontend import arguments, pools
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Window
from jax_fmha._frontend.options import KeyRanges
from jax_fmha._frontend.paging import MaskOptions, broken_rules, checked_metadata
from jax_fmha._frontend.pools import CheckedPool
from jax_fmha._jax import sharding
from jax_fmha._layouts import Layout, PageLayout
from jax_fmha._problem import Scales, is_by_row
from jax_fmha._xla.cache import Metadata, written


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
      pages: A pool, or a tuple of pools such as `(key_pages, value_pages)`. An 8-bit pool gets
        the tokens over its scale, with saturation. Scales by token are worked out and stored.
      tokens: For each pool, `[B, K, D]` or `[B, T, K, D]`; with `query_offsets`, `[Tq, K, D]`.
        A pool of MLA latents `[P, page, D]` has no `K`, and nor do its tokens. A joint pool takes
        `(key, value)`.

    Returns:
      The pool, or the tuple of them.
    """
    layout = pools.checked_layout(page_layout)
    if isinstance(pages, tuple | list):
        if layout.is_joint:
            raise TypeError(
                f"pages must be one pool for keys and values in the layout {layout.name!r}, but is "
                f"{arguments.describe(pages)}"
            )
        if not isinstance(tokens, tuple | list) or len(tokens) != len(pages):
            raise ValueError(
                f"tokens must be a tuple of {len(pages)} arrays, one for each of pages"
            )
        options: Any = {"query_offsets": query_offsets, "page_layout": page_layout}
        return tuple(
            write_pages(*pair, page_table, key_value_seq_lengths, **options)
            for pair in zip(pages, tokens, strict=True)
        )

    pool = _checked_pages(pages, layout)
    if layout.is_joint and not (isinstance(tokens, tuple | list) and len(tokens) == 2):
        raise TypeError(
            f"tokens must be (key, value) in the layout {layout.name!r}, but is "
            f"{arguments.describe(tokens)}"
        )
    named = (
        {"tokens[0]": tokens[0], "tokens[1]": tokens[1]} if layout.is_joint else {"tokens": tokens}
    )
    arrays = [pools.checked_tokens(*each, pool, "pages") for each in named.items()]
    if arrays[-1].shape != arrays[0].shape:
        raise ValueError(
            f"tokens[1] must have the shape of tokens[0], {arrays[0].shape}, but has "
            f"{arrays[-1].shape}"
        )
    metadata = checked_metadata(
        pool.sizes,
        page_table,
        key_value_seq_lengths,
        query_offsets,
        rows=arrays[0].shape[: -1 if pool.array.ndim == 3 else -2],
        masks=MaskOptions((0, 0)),
        rows_name="tokens",
    )
    return pools.rebuilt(pages, _write(pool.array, pool.scales, arrays, metadata, layout))


def _checked_pages(pages: Any, layout: Layout) -> CheckedPool:
    return pools.checked_pool("pages", pages, layout, holds_latents=pools.is_latent(pages, layout))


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
    pool = _checked_pages(pages, pools.checked_layout(page_layout)).sizes
    window = arguments.window(local_window_size, arguments.flag("is_causal", is_causal))
    masks = MaskOptions(window, key_ranges, global_keys)
    sequences = arguments.saturated("page_table", page_table).shape[:1]
    rows = _query_rows(query_tokens, key_ranges, sequences if query_offsets is None else None)
    metadata = checked_metadata(
        pool, page_table, key_value_seq_lengths, query_offsets, rows=rows, masks=masks
    )
    metadata, masks = sharding.replicated((jax.tree.map(jnp.asarray, metadata), masks))
    for is_broken, message in broken_rules(metadata, pool, rows, masks):
        if is_broken.size:
            checkify.check(~is_broken.any(), message, is_broken.argmax())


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


@functools.partial(jax.jit, static_argnames="layout")
def _write(
    pages: jax.Array,
    scales: tuple[Scales | None, ...],
    tokens: list[jax.Array],
    metadata: Metadata,
    layout: Layout,
) -> list[jax.Array]:
    """Gives the pool, and any scales by row."""
    holds_latents = pages.ndim == 3

    def write(
        pages: jax.Array, scales: Any, tokens: list[jax.Array], metadata: Metadata
    ) -> list[jax.Array]:
        arrange = functools.partial(pools.with_axes_of, layout, holds_latents=holds_latents)
        scales = [jax.tree.map(arrange, each) if is_by_row(each) else each for each in scales]
        rows = [
            lax.collapse(each[..., None, :] if holds_latents else each, 0, -2) for each in tokens
        ]
        arrays = written(arrange(pages), scales, rows, metadata, layout)
        return [each.squeeze(2) if holds_latents else layout.merged(each) for each in arrays]

    operands = (pages, scales, tokens, metadata)
    mesh = sharding.mesh_of([jax.typeof(array) for array in jax.tree.leaves(operands)])
    if not mesh.explicit_axes:
        return write(*operands)
    # XLA keeps a scatter with the pool's shards, for which JAX's own types have no rule.
    with jax.sharding.use_abstract_mesh(mesh):
        updated = [pages, *(each.values for each in scales[:1] if is_by_row(each))]
        specs = [jax.P(*sharding.spec_of(each)) for each in updated]
        return jax.sharding.auto_axes(write, axes=mesh.explicit_axes, out_sharding=specs)(*operands)
