"""Attention over a paged KV cache: decoding, chunked prefill and MLA."""

from typing import Any

from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_fmha import _quantized
from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Form, Window, check_head_size
from jax_fmha._frontend.functions import Function
from jax_fmha._frontend.options import Given, KeyRanges
from jax_fmha._frontend.paging import (
    PageLayout,
    attend_to_pages,
    attend_to_pools,
    checked_latents,
    with_query,
)
from jax_fmha._jax.operation import Implementation
from jax_fmha._quantized import Quantized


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
    precision: PrecisionLike = None,
    implementation: Implementation = None,
    score_mod: Function | None = None,
    mask_mod: Function | None = None,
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
      score_mod, mask_mod: `b` is the sequence, from whose first token `q_idx` and `kv_idx` count.
        The pages that they hide must still lie in the pool.

    Returns:
      `out`, shaped like `query` with `Dv` for `D`, or `(out, lse)`.
    """
    given = Given.among(locals())
    metadata = page_table, key_value_seq_lengths, query_offsets
    return attend_to_pools(query, key_pages, value_pages, page_layout, metadata, given)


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
    given = Given.among(locals())
    latents, scales, pool = checked_latents("latent_pages", latent_pages)
    inputs = with_query(query, query_offsets, latents, latents, scales, scales)
    _quantized.check_types(inputs.query, latents, latents, ("latent_pages", "latent_pages"))
    check_head_size(inputs.query, latents, "latent_pages")
    if not (arguments.is_integer(value_dim) and 0 < value_dim <= latents.shape[-1]):
        raise ValueError(
            f"value_dim must be an int from 1 to the rows' {latents.shape[-1]}, and static "
            f"under jit, but is {arguments.describe(value_dim)}"
        )
    return attend_to_pages(
        inputs,
        Form(packing="latent", latent_value_size=int(value_dim)),
        pool,
        (page_table, key_value_seq_lengths, query_offsets),
        given._replace(scale=arguments.real_scalar("scale", scale)),
    )
