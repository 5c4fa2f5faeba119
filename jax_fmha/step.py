"""One layer of a serving step, as one call."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_fmha._frontend import arguments, rotation
from jax_fmha._frontend import pools as pool_checks
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.key_lists import KeyLists
from jax_fmha._frontend.options import Given, per_row
from jax_fmha._frontend.paged_call import PagedCall, checked_pools, rows_of
from jax_fmha._frontend.paging import MaskOptions, checked_metadata
from jax_fmha._jax import sharding
from jax_fmha._layouts import Layout
from jax_fmha._ops import append
from jax_fmha._problem import NewTokens, Rotary, is_by_row
from jax_fmha._quantized import Quantized
from jax_fmha._xla.cache import Metadata, Tokens
from jax_fmha._xla.rotary import rotated
from jax_fmha.cache import write_pages
from jax_fmha.paged import paged_attention

_DEFAULTS = dict(paged_attention.__kwdefaults__ or {})
_KERNEL_ROTARY_MULTIPLE = 16  # Rotary::kSizeMultiple


def append_and_attend(
    query: ArrayLike | Quantized,
    key: ArrayLike,
    value: ArrayLike,
    pools: Any,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    *,
    rotary: Rotary | None = None,
    positions: Integers | None = None,
    **paged_options: Any,
) -> tuple[Any, Any]:
    """Rotates `query` and `key`, then does `write_pages` and `paged_attention`, in one custom call.

    docs/serving.md lists the cases in which XLA rotates or writes instead, with the same results.

    Args:
      key, value: The new tokens, one for each of the query's: `[..., K, D]` and `[..., K, Dv]`.
      pools: `(key_pages, value_pages)`, or the one pool of a joint layout. They are updated in
        place if they are donated, or carried by a loop.
      positions: One for each query row, for the rotation alone. By default they are the tokens'
        own. One outside the tables makes NaN of its row. Where the host can tell, that raises.
      **paged_options: Those of `paged_attention`.

    Returns:
      `(out, pools)`, or `((out, lse), pools)` with `return_lse`.
    """
    if unknown := paged_options.keys() - _DEFAULTS.keys():
        raise TypeError(f"{min(unknown)} is not an option of paged_attention")
    options = _DEFAULTS | paged_options
    layout = pool_checks.checked_layout(options["page_layout"])
    given_pools, names = _given_pools(pools, layout)
    both = checked_pools(*given_pools, layout, names)
    metadata = page_table, key_value_seq_lengths, options["query_offsets"]
    lists = KeyLists(options["key_indices"], options["block_size"])
    call = PagedCall.checked(
        query, *both, names, metadata, Given.among(options), options["draft_parents"], lists=lists
    )
    if lists.indices is not None:  # The new tokens need their pages, listed or not.
        rows = call.inputs.query.shape[:-2]
        checked_metadata(both[0].sizes, *metadata, rows=rows, masks=MaskOptions((0, 0)))
    new = NewTokens(
        _checked_tokens("key", key, both[0], names[0], call.inputs.query),
        _checked_tokens("value", value, both[1], names[1], call.inputs.query),
    )
    new = _checked_rotation(call, new, rotary, positions)

    is_fused = _can_fuse(call, new, layout)
    if new.rotary is not None and not (is_fused and _kernel_takes(new.rotary)):
        call, new = _after_rotation(call, new, new.rotary)
    if not is_fused:
        table, lengths, offsets = call.metadata
        written = write_pages(
            pools,
            new[:2],
            table,
            lengths,
            query_offsets=offsets,
            page_layout=options["page_layout"],
        )
        keys, values = checked_pools(*_given_pools(written, layout)[0], layout, names)
        inputs = call.inputs._replace(
            key=keys.array,
            value=values.array,
            key_scales=keys.scales[0],
            value_scales=values.scales[-1],
        )
        result = call._replace(inputs=inputs).run()[0]
        return result, written if layout.is_joint else pool_checks.like(pools, written)

    form = dataclasses.replace(call.form, operation=append.append_and_attend)
    result, arrays = call._replace(inputs=call.inputs._replace(new_tokens=new), form=form).run()
    of_keys = 1 + is_by_row(both[0].scales[0])
    updated = pool_checks.rebuilt(given_pools[0], arrays[:of_keys])
    if layout.is_joint:
        return result, updated
    pair = updated, pool_checks.rebuilt(given_pools[1], arrays[of_keys:])
    return result, pool_checks.like(pools, pair)


def _given_pools(pools: Any, layout: Layout) -> tuple[tuple[Any, Any], tuple[str, str]]:
    """Those of keys and values, as `paged_attention` takes them, and their names."""
    is_several = isinstance(pools, tuple | list)
    if layout.is_joint and not is_several:
        return (pools, None), ("pools", "pools")
    if not layout.is_joint and is_several and len(pools) == 2:
        return (pools[0], pools[1]), ("pools[0]", "pools[1]")
    wanted = "one pool for keys and values" if layout.is_joint else "(key_pages, value_pages)"
    raise TypeError(
        f"pools must be {wanted} in the layout {layout.name!r}, but is "
        f"{arguments.describe(pools)}; page_layout says how they are laid out"
    )


def _checked_tokens(
    name: str, tokens: Any, pool: pool_checks.CheckedPool, pool_name: str, query: jax.Array
) -> jax.Array:
    array = pool_checks.checked_tokens(name, tokens, pool, pool_name)
    if array.shape[:-2] != query.shape[:-2]:
        raise ValueError(
            f"{name} must match query {query.shape} before its heads, but has shape {array.shape}"
        )
    return array


def _checked_rotation(call: PagedCall, new: NewTokens, rotary: Any, positions: Any) -> NewTokens:
    query = call.inputs.query
    if rotary is None:
        if positions is not None:
            raise ValueError("positions are for the rotation alone, but rotary is None")
        return new
    for name, array in (("query", query), ("key", new.key)):
        if array.dtype.itemsize == 1:
            raise TypeError(f"{name} must have 16 bits or more to be rotated, but is {array.dtype}")
    rotary, rows = rotation.checked_rotary(rotary, query.shape[-1]), rows_of(query, call.metadata)
    if positions is not None:
        positions = arguments.saturated("positions", positions)
        positions = per_row("positions", positions, rows)
    if 0 in (*rows, *call.metadata.lengths.shape):
        return new
    _check_on_host(call, rotary, positions, rows)
    if positions is not None and positions.shape[-1] != rows[-1]:
        positions = jnp.broadcast_to(positions, (*positions.shape[:-1], rows[-1]))
    return new._replace(rotary=rotary, positions=positions)


def _check_on_host(call: PagedCall, rotary: Rotary, positions: Any, rows: tuple[int, ...]) -> None:
    """Padding rows are left out: by the metadata if it is on the host, or else as negative."""
    if arguments.is_on_device(positions):
        return
    if arguments.is_on_device((call.metadata[1:], rows)):
        if positions is not None:
            rotation.check_positions("positions", positions, rotary, positions >= 0)
        return
    tokens = Tokens.of(call.metadata, math.prod(rows), np)
    is_live = ((tokens.count > 0) & (tokens.positions() >= 0)).reshape(rows)
    if positions is not None:
        rotation.check_positions("positions", positions, rotary, is_live)
    elif not arguments.is_on_device(depths := call.inputs.draft_depths):
        own = _own_positions(call.metadata, depths, rows, np)
        rotation.check_positions(
            "the positions that key_value_seq_lengths give", own, rotary, is_live
        )


def _own_positions(metadata: Metadata, depths: Any, rows: tuple[int, ...], xp: Any) -> Any:
    depths = None if depths is None else xp.broadcast_to(depths, rows).ravel()
    return Tokens.of(metadata, math.prod(rows), xp).positions(depths).reshape(rows)


def _kernel_takes(rotary: Rotary) -> bool:
    size = 2 * rotary.cos.shape[1]
    return (
        size > 0
        and size % _KERNEL_ROTARY_MULTIPLE == 0
        and rotary.cos.dtype == rotary.sin.dtype == jnp.float32
    )


def _after_rotation(call: PagedCall, new: NewTokens, rotary: Rotary) -> tuple[PagedCall, NewTokens]:
    query, positions = call.inputs.query, new.positions
    rows = rows_of(query, call.metadata)
    if positions is None:
        metadata, depths = sharding.replicated(
            (call.metadata._replace(table=None), call.inputs.draft_depths)
        )
        positions = _own_positions(metadata, depths, rows, jnp)
    if len(rows) > query.ndim - 2:
        positions = positions[:, 0]
    query, key = (rotated(array, rotary, positions) for array in (query, new.key))
    return call._replace(inputs=call.inputs._replace(query=query)), NewTokens(key, new.value)


def _can_fuse(call: PagedCall, new: NewTokens, layout: Layout) -> bool:
    """Otherwise XLA writes the tokens, in place too."""
    inputs = call.inputs
    query, dtype = inputs.query, inputs.query.dtype
    # A mask_mod may take several calls.
    if (
        call.given.mask_mod is not None
        or dtype.itemsize == 1
        or not new.key.dtype == new.value.dtype == dtype
    ):
        return False

    # Each device must attend to just what it writes: its own heads, of all sequences.
    def varying(*arrays: Any) -> set[str]:
        return {
            axis
            for each in jax.tree.leaves(arrays)
            for axis in jax.typeof(each).manual_axis_type.varying
        }

    if varying(query) - varying(inputs.key, new.key, call.metadata):
        return False
    *of_rows, of_heads, _ = sharding.spec_of(query)
    for pool in (inputs.key, inputs.value):
        spec = list(sharding.spec_of(pool))
        own = spec.pop(next(index for index, axis in enumerate(layout.given_axes) if "K" in axis))
        if any(spec) or of_heads not in (None, own):
            return False
    return not any(of_rows)
