"""Attention over prefixes that many sequences share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jax_fmha import _quantized
from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.options import Given
from jax_fmha._frontend.paged_call import attend_to_pools
from jax_fmha._jax.operation import Implementation
from jax_fmha._layouts import PageLayout
from jax_fmha._problem import working_dtype
from jax_fmha._quantized import Quantized
from jax_fmha.states import merge_states

_MAX_STATES = 4  # More would be summed in an order that depends on the number of rows.


class CascadeLevel(NamedTuple):
    """Groups of consecutive query rows, and the keys that each group shares at this level."""

    query_offsets: Integers  # int[groups + 1]
    page_table: Integers  # int[groups, M]
    key_value_seq_lengths: Integers  # int[groups]


jax.export.register_namedtuple_serialization(CascadeLevel, serialized_name="jax_fmha.CascadeLevel")


def cascade_attention(
    query: ArrayLike | Quantized,
    key_pages: ArrayLike | Quantized,
    value_pages: ArrayLike | Quantized | None,
    levels: Sequence[CascadeLevel],
    *,
    is_causal: bool = True,
    page_layout: PageLayout = "NHD",
    scale: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    out_dtype: DTypeLike | None = None,
    reproducible: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> Any:
    """`paged_attention` over the keys of all levels in order, reading shared keys once per group.

    Args:
      query: `[Tq, N, D]`.
      levels: From the most shared to the one with a group for each sequence. Only that last one is
        causal.

    Returns:
      `out [Tq, N, Dv]`, or `(out, lse [Tq, N])`.
    """
    given = Given.among(locals())
    rows, _ = _quantized.operand("query", query, ("Tq", "N", "D"), batched=False)
    if not (
        isinstance(levels, Sequence)
        and levels
        and all(isinstance(level, CascadeLevel) for level in levels)
    ):
        raise TypeError("levels must be a sequence of one or more CascadeLevel")
    is_causal = arguments.flag("is_causal", is_causal)
    return_lse = arguments.flag("return_lse", return_lse)
    out_dtype = _quantized.out_dtype(out_dtype, rows)

    own = given._replace(is_causal=is_causal, return_lse=True, out_dtype=working_dtype(rows.dtype))
    shared = own._replace(is_causal=False, sinks=None)
    states: list[Any] = []
    for index, level in enumerate(levels):
        if level.query_offsets is None:
            raise TypeError(f"levels[{index}].query_offsets must hold integers, but is None")
        metadata = level.page_table, level.key_value_seq_lengths, level.query_offsets
        options = own if index == len(levels) - 1 else shared
        try:
            state = attend_to_pools(query, key_pages, value_pages, page_layout, metadata, options)
        except (TypeError, ValueError) as error:
            error.add_note(f"This is in levels[{index}].")
            raise
        if len(states) == _MAX_STATES:
            states = [merge_states(*zip(*states, strict=True), implementation=implementation)]
        states.append(state)
    outs, lses = zip(*states, strict=True)
    merged_dtype = None if out_dtype.itemsize == 1 else out_dtype
    out, lse = merge_states(outs, lses, out_dtype=merged_dtype, implementation=implementation)
    out = _quantized.scaled_down(out, None, out_dtype)
    return (out, lse) if return_lse else out
