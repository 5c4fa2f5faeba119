"""Attention over a paged KV cache: decoding, chunked prefill and MLA."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_fmha import _quantized
from jax_fmha._frontend import arguments
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Form, Window, attend, check_agreement, check_head_size
from jax_fmha._frontend.options import KeyRanges
from jax_fmha._frontend.paging import (
    MaskOptions,
    PageLayout,
    Pool,
    checked_latents,
    checked_metadata,
    checked_pool,
)
from jax_fmha._jax.derivatives import without_derivative
from jax_fmha._jax.operation import Implementation
from jax_fmha._problem import Inputs, Scales
from jax_fmha._quantized import Quantized

_NO_DERIVATIVE = (
    "attention over pages cannot be differentiated; use ragged_attention, or stop the gradients of "
    "its inputs"
)


def paged_attention(
    query: ArrayLike | Quantized,
    key_pages: ArrayLike | Quantized,
    value_pages: ArrayLike | Quantized,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    *,
    query_offsets: Integers | None = None,
    is_causal: bool = True,
    page_layout: PageLayout = "NHD",
    scale: ArrayLike | None = None,
    local_window_size: Window = None,
    key_ranges: KeyRanges | None = None,
    global_keys: Integers | None = None,
    mask: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    reproducible: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Attention of each sequence's last tokens over all its tokens in a paged KV cache.

    Token `j` of sequence `b` lies in slot `j % page` of page `page_table[b, j // page]`. Tables,
    lengths and offsets may be traced, so one compiled program serves every batch. Slots, pages and
    table entries that no query sees may hold anything. There is no gradient. The other options are
    as in `dot_product_attention`. Unless `reproducible`, the kernels use split-KV where it pays.

    Args:
      query: `[B, N, D]` or `[B, T, N, D]`; with `query_offsets`, `[Tq, N, D]`.
      key_pages: `[P, page, K, D]`, or `[P, K, page, D]` if `page_layout` is "HND".
      value_pages: The same, with `Dv` for `D`. Either pool may be FP8 `Quantized`, without blocks.
      page_table: `int[B, M]`. If a query needs a page outside the pool, all rows of its sequence
        are NaN. Where the host can tell, that raises.
      key_value_seq_lengths: `int[B]`, the queries' own tokens included. 0 marks an idle slot.
      query_offsets: `int[B + 1]`, as in `ragged_attention`, for batches that mix prompts and
        decoding. Rows before the first offset or past the last give `out = 0` and `lse = -inf`.
      key_ranges: `(start, end)`, each with an entry for each query row.
      global_keys: An int or `int[B]`.
      mask: `bool[query rows, W]`, over the last `W` keys of the row's sequence: a draft tree.

    Returns:
      `out`, shaped like `query` with `Dv` for `D`, or `(out, lse)`.
    """
    key, key_scales, pool = checked_pool("key_pages", key_pages, page_layout)
    value, value_scales, _ = checked_pool("value_pages", value_pages, page_layout)
    inputs = _with_query(query, query_offsets, key, value, key_scales, value_scales)
    check_agreement(inputs.query, key, value, ("key_pages", "value_pages"), pool.heads_axis)
    return _attend_to_pages(
        inputs,
        Form(pages_have_heads_first=pool.heads_first),
        pool,
        (page_table, key_value_seq_lengths, query_offsets),
        key_ranges=key_ranges,
        global_keys=global_keys,
        mask=mask,
        return_lse=return_lse,
        scale=scale,
        is_causal=is_causal,
        local_window_size=local_window_size,
        logits_soft_cap=logits_soft_cap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        out_dtype=out_dtype,
        out_scale=out_scale,
        reproducible=reproducible,
        implementation=implementation,
    )


def paged_mla_attention(
    query: ArrayLike,
    latent_pages: ArrayLike | Quantized,
    page_table: Integers,
    key_value_seq_lengths: Integers,
    *,
    scale: ArrayLike,
    value_dim: int = 512,
    query_offsets: Integers | None = None,
    is_causal: bool = True,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Multi-head latent attention (MLA): `paged_attention` where all heads share a token's row.

    The whole row is their key, and its first `value_dim` entries are their value.

    Args:
      query: `[B, N, D]` or `[B, T, N, D]`; with `query_offsets`, `[Tq, N, D]`. `D` is mostly 576.
      latent_pages: `[P, page, D]`, in the query's dtype or in float8_e4m3fn with one scale.
      scale: It has no default, since models derive it from sizes that the latent form hides.

    Returns:
      `out`, shaped like `query` with `value_dim` for `D`, or `(out, lse)`.
    """
    latents, scales, pool = checked_latents("latent_pages", latent_pages)
    inputs = _with_query(query, query_offsets, latents, latents, scales, scales)
    _quantized.check_types(inputs.query, latents, latents, ("latent_pages", "latent_pages"))
    check_head_size(inputs.query, latents, "latent_pages")
    if not (arguments.is_integer(value_dim) and 0 < value_dim <= latents.shape[-1]):
        raise ValueError(
            f"value_dim must be an int from 1 to the rows' {latents.shape[-1]}, and static "
            f"under jit, but is {arguments.describe(value_dim)}"
        )
    return _attend_to_pages(
        inputs,
        Form(packing="latent", latent_value_size=int(value_dim)),
        pool,
        (page_table, key_value_seq_lengths, query_offsets),
        return_lse=return_lse,
        scale=arguments.real_scalar("scale", scale),
        is_causal=is_causal,
        out_dtype=out_dtype,
        reproducible=reproducible,
        implementation=implementation,
    )


def _with_query(
    query: Any, offsets: Any, key: jax.Array, value: jax.Array, *scales: Scales | None
) -> Inputs:
    has_tokens = offsets is not None or np.ndim(getattr(query, "values", query)) > 3
    query, own = _quantized.operand("query", query, ("B", "N", "D"), has_blocks=has_tokens)
    return Inputs(query, key, value, query_scales=own, key_scales=scales[0], value_scales=scales[1])


def _attend_to_pages(
    inputs: Inputs,
    form: Form,
    pool: Pool,
    metadata: tuple[Integers, Integers, Integers | None],
    *,
    return_lse: Any,
    key_ranges: Any = None,
    global_keys: Any = None,
    mask: Any = None,
    **options: Any,
) -> Any:
    """`options` are those of `attend`."""
    return_lse = arguments.flag("return_lse", return_lse)
    is_causal = arguments.flag("is_causal", options["is_causal"])
    window = arguments.window(options.get("local_window_size"), is_causal)
    query = inputs.query
    table, lengths, offsets = checked_metadata(
        pool, *metadata, rows=query.shape[:-2], masks=MaskOptions(window, key_ranges, global_keys)
    )

    is_one_token = offsets is None and query.ndim == 3
    if offsets is None:
        # Sequences are then a batch axis that shares the pools, which Explicit axes can shard.
        query = jnp.expand_dims(query, 1) if is_one_token else query
        table, lengths = jnp.expand_dims(table, 1), jnp.expand_dims(lengths, 1)
    masks = option_checks.of_sequences(key_ranges, global_keys, mask, query.shape[:-2], len(table))
    inputs = inputs._replace(
        query=query, query_offsets=offsets, page_table=table, page_lengths=lengths, **masks
    )

    names = ("scale", "alibi_slopes", "sinks", "out_scale")
    traced = {name: options[name] for name in names if arguments.is_on_device(options.get(name))}
    inputs, traced = without_derivative(_NO_DERIVATIVE, (inputs, traced))
    out, lse = attend(inputs, form, **options | traced)
    if is_one_token:
        out, lse = out.squeeze(1), lse.squeeze(1)
    return (out, lse) if return_lse else out
