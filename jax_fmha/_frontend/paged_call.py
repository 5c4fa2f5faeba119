"""What the functions of attention over pages share, from their arguments to the primitive."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha import _quantized
from jax_fmha._frontend import arguments, drafts, pools
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.attend import Bind, Form, attend, check_agreement
from jax_fmha._frontend.key_lists import NO_LISTS, KeyLists, check_listed_pages
from jax_fmha._frontend.options import Given
from jax_fmha._frontend.paging import GivenMetadata, MaskOptions, checked_metadata
from jax_fmha._frontend.pools import CheckedPool
from jax_fmha._integers import is_symbolic
from jax_fmha._layouts import Layout
from jax_fmha._problem import Inputs, Options, Scales, is_by_row
from jax_fmha._xla.cache import Metadata
from jax_fmha._xla.quantization import by_token

_NO_DERIVATIVE = (
    "attention over pages cannot be differentiated; use ragged_attention, or stop the gradients of "
    "its inputs"
)


def checked_pools(
    key_pages: Any, value_pages: Any, layout: Layout, names: tuple[str, str]
) -> tuple[CheckedPool, CheckedPool]:
    """A joint pool is both."""
    keys = pools.checked_pool(names[0], key_pages, layout)
    if layout.is_joint != (value_pages is None):
        wanted = "None, as one pool holds keys and values" if layout.is_joint else "a pool"
        raise TypeError(
            f"{names[1]} must be {wanted} in the layout {layout.name!r}, but is "
            f"{arguments.describe(value_pages)}"
        )
    return keys, keys if layout.is_joint else pools.checked_pool(names[1], value_pages, layout)


class PagedCall(NamedTuple):
    """A checked call. Its arrays have the caller's shapes."""

    inputs: Inputs
    form: Form
    given: Given
    metadata: Metadata

    @classmethod
    def checked(
        cls,
        query: Any,
        keys: CheckedPool,
        values: CheckedPool,
        names: tuple[str, str],
        metadata: GivenMetadata,
        given: Given,
        draft_parents: Any = None,
        latent_value_size: int | None = None,
        lists: KeyLists = NO_LISTS,
    ) -> "PagedCall":
        has_tokens = metadata[2] is not None or np.ndim(getattr(query, "values", query)) > 3
        query, query_scales = _quantized.operand(
            "query", query, ("B", "N", "D"), has_blocks=has_tokens
        )
        check_agreement(query, keys.array, values.array, names, keys.sizes.heads)
        arguments.flag("return_lse", given.return_lse)
        window = arguments.window(
            given.local_window_size, arguments.flag("is_causal", given.is_causal)
        )
        has_lists = lists.indices is not None
        masks = None if has_lists else MaskOptions(window, given.key_ranges, given.global_keys)
        own = checked_metadata(keys.sizes, *metadata, rows=query.shape[:-2], masks=masks)
        lists = lists.checked(
            query.shape[:-2],
            keys.sizes.heads if latent_value_size is None else None,
            own.table.shape[1] * keys.sizes.page_size,
        )
        other_masks = given.key_ranges, given.mask, given.mask_mod, draft_parents
        if has_lists and all(each is None for each in other_masks):
            check_listed_pages(lists, own, keys.sizes, window)
        rows = rows_of(query, own)
        inputs = Inputs(
            query,
            keys.array,
            values.array,
            query_offsets=own.offsets,
            page_table=own.table,
            page_lengths=own.lengths,
            key_indices=lists.indices,
            query_scales=query_scales,
            key_scales=keys.scales[0],
            value_scales=values.scales[-1],
            **option_checks.of_sequences(given, rows, own.table.shape[0]),
        )
        if draft_parents is not None:
            inputs, given = drafts.with_trees(inputs, given, draft_parents, own, rows, window[0])
        packing: Any = None if latent_value_size is None else "latent"
        form = Form(
            page_layout=keys.sizes.layout,
            packing=packing,
            latent_value_size=latent_value_size,
            block_size=lists.block_size,
            refusal=_NO_DERIVATIVE,
            frame=_frame,
        )
        return cls(inputs, form, given, own)

    def run(self) -> tuple[Any, list[jax.Array]]:
        """What the caller gets of attention, and the arrays of any pools that it has updated."""
        out, lse, *updated = attend(self.inputs, self.form, self.given)
        return (out, lse) if self.given.return_lse else out, updated


def rows_of(query: jax.Array, metadata: Metadata) -> tuple[int, ...]:
    """`[Tq]` with offsets, and otherwise `[B, T]`."""
    rows = query.shape[:-2]
    return (*rows, 1) if metadata.offsets is None and len(rows) == 1 else rows


def attend_to_pools(
    query: Any,
    key_pages: Any,
    value_pages: Any,
    page_layout: Any,
    metadata: GivenMetadata,
    given: Given,
    draft_parents: Any = None,
    lists: KeyLists = NO_LISTS,
) -> Any:
    names = "key_pages", "value_pages"
    both = checked_pools(key_pages, value_pages, pools.checked_layout(page_layout), names)
    call = PagedCall.checked(query, *both, names, metadata, given, draft_parents, lists=lists)
    return call.run()[0]


def _frame(bind: Bind, inputs: Inputs, options: Options) -> list[jax.Array]:
    layout, rows = options.page_layout, inputs.query.shape[:-2]

    def heads_first(array: jax.Array) -> jax.Array:
        return layout.heads_first(pools.with_axes_of(layout, array, options.packing == "latent"))

    names = ["key", "value"]
    names += [f"{name}_scales" for name in names if is_by_row(getattr(inputs, f"{name}_scales"))]
    inputs = inputs._replace(
        **{name: jax.tree.map(heads_first, getattr(inputs, name)) for name in names}
    )
    if inputs.query_offsets is None:
        inputs = _with_a_batch_axis(inputs)
        if (inputs.mask is not None or options.has_functions) and is_symbolic(rows[0]):
            inputs = _with_offsets(inputs)
    out, lse, *updated = bind(inputs)
    if out.shape[:-2] != rows:
        out, lse = (each.reshape(*rows, *each.shape[out.ndim - 2 :]) for each in (out, lse))
    return [out, lse, *(layout.merged(layout.as_in_memory(array)) for array in updated)]


def _with_a_batch_axis(inputs: Inputs) -> Inputs:
    """The sequences become one that shares the pools, and which Explicit axes can shard."""

    def with_tokens(array: jax.Array) -> jax.Array:
        return jnp.expand_dims(array, 1) if array.ndim == 3 else array

    if (new := inputs.new_tokens) is not None:
        new = new._replace(key=with_tokens(new.key), value=with_tokens(new.value))
    of_sequences: dict[str, Any] = {
        name: jnp.expand_dims(getattr(inputs, name), 1) for name in ("page_table", "page_lengths")
    }
    query, lists = jax.tree.map(with_tokens, (inputs.query, inputs.key_indices))
    return inputs._replace(query=query, key_indices=lists, new_tokens=new, **of_sequences)


def _with_offsets(inputs: Inputs) -> Inputs:
    """Joins the sequences. Beside a mask, the kernels cannot share pools along a symbolic axis."""
    sequences, tokens = rows = inputs.query.shape[:2]

    def joined(array: jax.Array) -> jax.Array:
        return jax.lax.collapse(jnp.broadcast_to(array, rows + array.shape[2:]), 0, 2)

    scales, mask, counts = inputs.query_scales, inputs.mask, inputs.global_keys
    if scales is not None and scales.values.ndim == 3:
        scales = Scales(joined(by_token(scales, 1, tokens)), 1)
    if (new := inputs.new_tokens) is not None:
        new = jax.tree.map(joined, new._replace(rotary=None))._replace(rotary=new.rotary)
    of_rows = {
        name: getattr(inputs, name)
        for name in ("query", "range_starts", "range_ends", "draft_depths", "key_indices")
    }
    of_sequences = {name: getattr(inputs, name)[:, 0] for name in ("page_table", "page_lengths")}
    return inputs._replace(
        **jax.tree.map(joined, of_rows),
        **of_sequences,
        new_tokens=new,
        query_offsets=jnp.arange(sequences + 1, dtype=jnp.int32) * tokens,
        query_scales=scales,
        mask=None if mask is None else joined(mask[:, 0])[None],
        global_keys=None if counts is None else counts[:, 0],
    )
