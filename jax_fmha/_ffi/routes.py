"""Which kernels a call is for, where that decides its operands and scratch."""

import math
from typing import Literal, NamedTuple

import jax.numpy as jnp

from jax_fmha._ffi.attention_call import MAX_ROWS, MAX_TOKENS
from jax_fmha._integers import ceil_div, exceeds, is_at_most, is_symbolic
from jax_fmha._problem import Inputs, Options

Mode = Literal["inference", "training", "tangent"]

# The limits of the short kernels are where the others got faster, on an H100.
_SHORT_SIDE, _HALF_A_TILE = 64, 32
_MAX_KEYS_OF_DKV_PARTIALS = 48
_MAX_SPLIT_WORK = 80_000  # Tiles times the head size, with several blocks of keys.
_MAX_SPLIT_ROWS = 32
_MIN_16_BIT_SPLITS = 4
_FEW_HEADS = 32  # The families' forward-mode kernels have no split-KV.

# Below these, copying float32 inputs takes longer than the float16 kernels save.
_MIN_COPIED_ROWS = 128
_MIN_COPIED_PRODUCTS = 2**29


_DECODE_ROWS = (128, 64), (256, 32)  # `max_decode_rows`, by head size.
_MIN_DECODE_ROWS = 16
_MAX_DECODE_BLOCKS = 2**30  # Of a sequence: `DecodeBatch::max_sequences`.
_MAX_USUAL_DRAFTS = 8

_MIN_WIDE_LATENTS = 257  # Narrower ones would leave most of the Hopper kernels' columns empty.
_MAX_SORTED_HEAD_SIZE = 256  # `PairsByBlock::kMaxHeadSize`
_MIN_SORTED_BLOCK = 8  # Smaller blocks would fill too little of a tile.


class ShortBlocks(NamedTuple):
    """How many the short kernels cut a key head's sequence into."""

    of_rows: int
    of_keys: int


def short_blocks(inputs: Inputs) -> ShortBlocks:
    rows = math.prod(inputs.query.shape[-3:-1])
    return ShortBlocks(ceil_div(rows, _SHORT_SIDE), ceil_div(inputs.keys, _SHORT_SIDE))


def is_short(inputs: Inputs, options: Options, mode: Mode) -> bool:
    """Whether the call is for cc/kernels/short/."""
    if not _suits_short_kernels(inputs, options):
        return False
    rows, keys, counts = math.prod(inputs.query.shape[-3:-1]), inputs.keys, short_blocks(inputs)
    size = max(inputs.query.shape[-1], inputs.value.shape[-1])
    is_float32 = inputs.query.dtype == jnp.float32
    if counts.of_keys == 1:
        if is_float32 or mode == "tangent":
            return True
        if mode == "training":
            return counts.of_rows == 1 or keys <= _MAX_KEYS_OF_DKV_PARTIALS
        # The families' forward kernels catch up once half of their tile is filled.
        return min(rows, keys) < _HALF_A_TILE or (counts.of_rows == 1 and size <= 128)

    # A mask's rounds would cut through the blocks of keys.
    if options.mask_mod is not None or inputs.mask_blocks is not None:
        return False
    if is_float32 and mode != "tangent" and tries_float16(inputs, options):
        return False
    # In 16 bits only the tangent is split, and it needs a forward pass of its own for the partials.
    if not is_float32 and (mode != "tangent" or counts.of_keys < _MIN_16_BIT_SPLITS):
        return False
    heads = math.prod(inputs.batch_shape)
    most = _MAX_SPLIT_WORK * (2 if is_float32 and mode == "tangent" else 1)
    if is_at_most(heads * counts.of_rows * counts.of_keys * size, most):
        return True
    if not is_float32 and not is_at_most(heads, _FEW_HEADS):
        return False
    # With few rows to a stored head, partials are small beside K and V. But no tile is skipped.
    return _sees_all_keys(inputs, options) and all(
        is_at_most(heads * rows, _MAX_SPLIT_ROWS * math.prod(each.shape[:-2]))
        for each in (inputs.key, inputs.value)
    )


def _suits_short_kernels(inputs: Inputs, options: Options) -> bool:
    if not inputs.is_dense or inputs.has_8_bit_keys or options.is_part:
        return False
    if not options.score_mod.is_identity or inputs.slopes is not None or inputs.sinks is not None:
        return False
    if inputs.dropout_offsets is not None:
        return False
    if options.reproducible:
        return False  # A sequence's bits would depend on the length that its batch is padded to.
    if is_symbolic(*inputs.query.shape[-3:-1], inputs.keys):
        return False
    rows, counts = math.prod(inputs.query.shape[-3:-1]), short_blocks(inputs)
    of_partials = max(rows * counts.of_keys, inputs.keys * counts.of_rows)
    return not exceeds(math.prod(inputs.batch_shape) * of_partials, MAX_ROWS)


def _sees_all_keys(inputs: Inputs, options: Options) -> bool:
    bounds = inputs.key_lengths, inputs.first_query_position, options.left
    if options.has_row_masks(inputs) or any(each is not None for each in bounds):
        return False
    end = options.first_query_position + inputs.query.shape[-3]
    return options.right is None or end + options.right >= inputs.keys


def decode_queries(inputs: Inputs, options: Options) -> int:
    """Paged sequences with at most so many queries are for cc/kernels/decode/.

    In a reproducible call, it follows from nothing that the rest of a batch could change.
    """
    if inputs.page_table is None or inputs.query.dtype.itemsize != 2 or options.has_functions:
        return 0
    if any(
        each is not None for each in (inputs.range_starts, inputs.global_keys, inputs.key_indices)
    ):
        return 0
    queries, group_heads, head_size = inputs.query.shape[-3:]
    size = max(head_size, inputs.value.shape[-1])
    fitting = (rows for limit, rows in _DECODE_ROWS if size <= limit and options.packing is None)
    most = next(fitting, _MIN_DECODE_ROWS) // group_heads
    if exceeds(inputs.batch_shape[-1] * ceil_div(inputs.keys, 16), _MAX_DECODE_BLOCKS):
        return 0
    if inputs.query_offsets is None:
        return 0 if exceeds(queries, most) else most
    # With room for prompts, one kernel for the whole batch balances it better than two. But
    # that one widens an 8-bit cache more slowly than memory delivers it.
    has_prompts = not is_at_most(queries, inputs.sequences * min(most, _MAX_USUAL_DRAFTS))
    return 0 if has_prompts and not (options.reproducible or inputs.has_8_bit_keys) else most


def tries_float16(inputs: Inputs, options: Options) -> bool:
    """Whether float32 inputs are copied for the float16 kernels, before TF32 gets what is left."""
    if inputs.query.dtype != jnp.float32 or inputs.page_table is not None:
        return False
    if options.reproducible:
        return inputs.is_dense  # Sequences end to end would share their scales.
    queries, group_heads, head_size = inputs.query.shape[-3:]
    if any(exceeds(_MIN_COPIED_ROWS, each) for each in (queries * group_heads, inputs.keys)):
        return False
    pairs = math.prod(inputs.batch_shape) * queries * group_heads * inputs.keys
    return not is_at_most(pairs, _MIN_COPIED_PRODUCTS // max(head_size + inputs.value.shape[-1], 1))


def has_wide_latents(inputs: Inputs, options: Options) -> bool:
    """Whether a top-k call is for Hopper's latent kernels, which need scratch for its lists."""
    return options.packing == "latent" and inputs.query.shape[-1] >= _MIN_WIDE_LATENTS


def sorts_pairs_by_block(inputs: Inputs, options: Options) -> bool:
    """Whether a top-k call's dK and dV come from a kernel that gathers each block's queries."""
    assert inputs.key_indices is not None
    return (
        options.packing != "latent"
        and options.block_size >= _MIN_SORTED_BLOCK
        and max(inputs.query.shape[-1], inputs.value.shape[-1]) <= _MAX_SORTED_HEAD_SIZE
        and not exceeds(math.prod(inputs.key_indices.shape[-2:]), MAX_TOKENS)
    )
