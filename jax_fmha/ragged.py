"""Varlen attention, over sequences of different lengths that lie end to end."""

from typing import Any

import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_fmha import _quantized
from jax_fmha._frontend import arguments
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.attend import Form, Window, attend, check_agreement, returned
from jax_fmha._frontend.functions import Function
from jax_fmha._frontend.options import Given, KeyRanges
from jax_fmha._jax.operation import Implementation
from jax_fmha._problem import Inputs
from jax_fmha._quantized import Quantized


def ragged_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    query_offsets: Integers,
    key_value_offsets: Integers | None = None,
    *,
    is_causal: bool = False,
    scale: ArrayLike | None = None,
    local_window_size: Window = None,
    key_ranges: KeyRanges | None = None,
    global_keys: Integers | None = None,
    mask: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: ArrayLike | None = None,
    broadcast_dropout: bool = False,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    out_scale: ArrayLike | None = None,
    reproducible: bool = False,
    precision: PrecisionLike = None,
    return_max_logit: bool = False,
    implementation: Implementation = None,
    score_mod: Function | None = None,
    mask_mod: Function | None = None,
) -> Any:
    """Varlen attention: within each sequence of a batch that has no padding between them.

    A sequence's queries are its last tokens. With `is_causal=True`, `query_offsets=[0, 2, 3]` and
    `key_value_offsets=[0, 2, 5]`, four rows see five keys like this:

        key    0 1 2 3 4
        row 0  x . . . .
        row 1  x x . . .
        row 2  . . x x x
        row 3  . . . . .

    Rows before the first offset or past the last give `out = 0`, `lse = -inf` and zero gradients,
    whatever they hold. The other options are as in `dot_product_attention`.

    Args:
      query: `[Tq, N, D]`.
      key: `[Tk, K, D]`.
      value: `[Tk, K, Dv]`.
      query_offsets: `int[B + 1]` (`cu_seqlens`), which may be traced. Sequence `b` has the rows
        from `query_offsets[b]` up to `query_offsets[b + 1]`. An offset below an earlier one counts
        as that one, so padding them with zeros or -1 adds empty sequences.
      key_value_offsets: The same for keys and values. The default is `query_offsets`.
      key_ranges: `(start, end)`, each `int[Tq]`, counted from the row's sequence's first key.
      global_keys: An int or `int[B]`.
      mask: `bool[Tq, W]`, over the last `W` keys of the row's sequence.
      score_mod, mask_mod: `b` is the sequence, from whose first key `q_idx` and `kv_idx` count.

    Returns:
      `out [Tq, N, Dv]`, and then any `lse [Tq, N]` and `max_logit [N]`, over all sequences.
    """
    given = Given.among(locals())
    query, query_scales = _quantized.operand("query", query, ("Tq", "N", "D"), batched=False)
    key, key_scales = _quantized.operand("key", key, ("Tk", "K", "D"), batched=False)
    value, value_scales = _quantized.operand("value", value, ("Tk", "K", "Dv"), batched=False)
    check_agreement(query, key, value, ("key", "value"))
    return_lse = arguments.flag("return_lse", return_lse)
    queries, keys = query.shape[0], key.shape[0]
    row_offsets = jnp.asarray(arguments.offsets("query_offsets", query_offsets, queries))
    name, key_offsets = "key_value_offsets", row_offsets
    if key_value_offsets is None:
        name, key_value_offsets = "query_offsets, used for the keys,", query_offsets
    if key_value_offsets is not query_offsets or keys != queries:
        key_offsets = jnp.asarray(arguments.offsets(name, key_value_offsets, keys))
    if key_offsets.shape != row_offsets.shape:
        raise ValueError(
            f"key_value_offsets must have the shape of query_offsets {row_offsets.shape}, "
            f"but has {key_offsets.shape}"
        )
    masks = option_checks.of_sequences(given, (queries,), row_offsets.size - 1)
    results = attend(
        Inputs(
            query,
            key,
            value,
            query_offsets=row_offsets,
            key_offsets=key_offsets,
            query_scales=query_scales,
            key_scales=key_scales,
            value_scales=value_scales,
            **masks,
        ),
        Form(has_equal_offsets=key_offsets is row_offsets),
        given,
    )
    return returned(results, return_lse)
