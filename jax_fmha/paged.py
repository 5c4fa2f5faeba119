"""Attention over a paged KV cache: decoding, chunked prefill and MLA."""

from typing import Any

from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Window
from jax_fmha._frontend.functions import Function
from jax_fmha._frontend.key_lists import KeyLists, checked_value_dim
from jax_fmha._frontend.options import Given, KeyRanges
from jax_fmha._frontend.paged_call import PagedCall, attend_to_pools
from jax_fmha._frontend.pools import checked_pool
from jax_fmha._jax.operation import Implementation
from jax_fmha._layouts import NHD, PageLayout
from jax_fmha._quantized import Quantized


def paged_attention(
    query: ArrayLike | Quantized,
    key_pages: ArrayLike | Quantized,
    value_pages: ArrayLike | Quantized | None,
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
    draft_parents: Integers | None = None,
    key_indices: Integers | None = None,
    block_size: int = 1,
) -> Any:
    """Attention of each sequence's last tokens over all its tokens in a paged KV cache.

    Token `j` of sequence `b` lies in slot `j % page` of page `page_table[b, j // page]`. Tables,
    lengths and offsets may be traced, so one compiled program serves every batch. Slots, pages and
    table entries that no query sees may hold anything. There is no gradient. The other options are
    as in `dot_product_attention`. The kernels use split-KV where it pays, or if `reproducible` at
    places that follow from a sequence's own length.

    Args:
      query: `[B, N, D]` or `[B, T, N, D]`; with `query_offsets`, `[Tq, N, D]`.
      key_pages: By `page_layout`: "NHD" is `[P, page, K, D]`, "HND" `[P, K, page, D]` and "HPND"
        `[K, P, page, D]`. The joint layouts hold the values too: "2NHD" is `[P, 2, page, K, D]`,
        "2HND" `[P, 2, K, page, D]` and "NH2D" `[P, page, 2K, D]`.
      value_pages: The same with `Dv` for `D`, or None in a joint layout. Pools may be `Quantized`.
      page_table: `int[B, M]`. If a query needs a page outside the pool, all rows of its sequence
        are NaN. Where the host can tell, that raises.
      key_value_seq_lengths: `int[B]`, the queries' own tokens included. 0 marks an idle slot.
      query_offsets: `int[B + 1]`, as in `ragged_attention`, for batches that mix prompts and
        decoding. Rows before the first offset or past the last give `out = 0` and `lse = -inf`.
      key_ranges: `(start, end)`, each with an entry for each query row.
      global_keys: An int or `int[B]`.
      mask: `bool[query rows, W]`, over the last `W` keys of the row's sequence.
      score_mod, mask_mod: `b` is the sequence, from whose first token `q_idx` and `kv_idx` count.
        The pages that they hide must still lie in the pool.
      draft_parents: `int[B, T]` or `int[T]`: each query's parent among its sequence's, or -1. It
        sees the cache, its ancestors and itself, and its position follows from its depth. With
        `query_offsets`, a sequence of more than `T` queries is an ordinary prompt.
      key_indices, block_size: As in `sparse_attention`, with `int[query rows, K or 1, M]` that
        count from the sequence's first token. Then only the listed keys that a row sees need lie
        in the pool. One that does not makes NaN of that row and KV head alone.

    Returns:
      `out`, shaped like `query` with `Dv` for `D`, or `(out, lse)`.
    """
    given = Given.among(locals())
    metadata = page_table, key_value_seq_lengths, query_offsets
    lists = KeyLists(key_indices, block_size)
    return attend_to_pools(
        query, key_pages, value_pages, page_layout, metadata, given, draft_parents, lists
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
    local_window_size: Window = None,
    mask: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    draft_parents: Integers | None = None,
    key_indices: Integers | None = None,
) -> Any:
    """Multi-head latent attention (MLA): `paged_attention` where all heads share a token's row.

    The whole row is their key, and its first `value_dim` entries are their value.

    Args:
      query: `[B, N, D]` or `[B, T, N, D]`; with `query_offsets`, `[Tq, N, D]`. `D` is mostly 576.
      latent_pages: `[P, page, D]`, in the query's dtype, or `Quantized` as a whole or by token.
      scale: It has no default, since models derive it from sizes that the latent form hides.
      key_indices: `int[query rows, M]`, such as `top_k_keys` gives. All heads share the lists.

    Returns:
      `out`, shaped like `query` with `value_dim` for `D`, or `(out, lse)`.
    """
    given = Given.among(locals())
    pool = checked_pool("latent_pages", latent_pages, NHD, holds_latents=True)
    value_dim = checked_value_dim(value_dim, pool.array.shape[-1])
    given = given._replace(scale=arguments.real_scalar("scale", scale))
    metadata = page_table, key_value_seq_lengths, query_offsets
    names = "latent_pages", "latent_pages"
    return PagedCall.checked(
        query, pool, pool, names, metadata, given, draft_parents, value_dim, KeyLists(key_indices)
    ).run()[0]
