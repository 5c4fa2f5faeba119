"""The operands and attributes that attention's forward and backward targets share."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._ffi import score_tables, scratch
from jax_fmha._ffi.arrangement import Arrangement
from jax_fmha._ffi.custom_call import Operand, Result
from jax_fmha._ffi.logit_sums import WithLogitSums
from jax_fmha._ffi.mask_operands import packed_mask, row_table
from jax_fmha._ffi.score_tables import ScoreProgram
from jax_fmha._ffi.slope_program import SlopeProgram
from jax_fmha._integers import ceil_div, exceeds, is_symbolic, maximum, minimum
from jax_fmha._problem import Blocks, Inputs, Options, Packing, Scales, is_by_row
from jax_fmha._xla.resizing import in_whole_groups

Program = ScoreProgram | SlopeProgram | WithLogitSums | None

MAX_HEAD_SIZE = 512
MAX_TOKENS = 10**9
MAX_HEADS = 2**20
MAX_ROWS = 2 * 10**9
MAX_RUNS = 4
MAX_LATENT_SIZES = 576, 512
_BIAS_COLUMNS = 8
_MIN_LISTED_QUERIES = 128  # With fewer, a tile's rows come from several heads.
_MAX_LISTED_HEAD_SIZE = 128
_UNBOUNDED = 2**32  # Further than any 32-bit position is from any key.
_PACKINGS = (None, "stacked", "grouped", "key_value", "latent")


def unsupported_reason(
    inputs: Inputs, options: Options, wanted: Sequence[int] | None = None
) -> str | None:
    """In the backward pass, `wanted` says which captured arrays get gradients."""
    queries, group_heads, head_size = inputs.query.shape[-3:]
    keys, value_size = inputs.keys, options.value_size(inputs)
    dtype, batch_shape = inputs.query.dtype, inputs.batch_shape
    if dtype.itemsize > 2 and (inputs.has_8_bit_keys or options.packing == "latent"):
        beside = "8-bit keys" if inputs.has_8_bit_keys else "latents"
        return f"query is {dtype}, but beside {beside} the kernels take float16 or bfloat16"
    if inputs.key_indices is not None and (reason := _reason_against_lists(inputs, options)):
        return reason
    if options.has_max_logit and inputs.has_8_bit_keys:
        return "return_max_logit is True, but the kernels for 8-bit keys do not report it"
    if dtype.itemsize > 4:
        return f"query, key and value are {dtype}, but the kernels take at most float32"
    is_paged, sizes = inputs.page_table is not None, (head_size, value_size)
    if is_paged and any(size != padded_size(size, inputs) for size in sizes):
        multiple = padded_size(1, inputs)
        return (
            f"the pages have head sizes {sizes}, but the kernels take only multiples of {multiple}"
        )
    largest = MAX_LATENT_SIZES if options.packing == "latent" else (MAX_HEAD_SIZE,) * 2
    pool_rows = (
        maximum(*(math.prod(pool.shape[:-1]) for pool in (inputs.key, inputs.value))) * is_paged
    )
    limits = (
        ("pages x page size x heads of a pool", pool_rows, MAX_ROWS),
        (
            "the number of sequences",
            math.prod(batch_shape[:-1]) * inputs.sequences * (inputs.sequences != 1),
            MAX_TOKENS,
        ),
        ("the head size of query and key", head_size, largest[0]),
        ("the head size of value", value_size, largest[1]),
        ("the number of tokens in a sequence", maximum(queries, keys), MAX_TOKENS),
        ("the number of query heads", batch_shape[-1] * group_heads, MAX_HEADS),
        (
            "batch x tokens x heads of query",
            math.prod(batch_shape) * queries * group_heads,
            MAX_ROWS,
        ),
        *(
            (
                f"the number of runs of batch and head axes that {name} spans or lacks",
                runs,
                MAX_RUNS,
            )
            for name in ("bias", "mask")
            if (runs := _runs(getattr(inputs, name), inputs))
        ),
        (
            "the number of batch and head axes beside score_mod, mask_mod or block_mask",
            sum(size not in (0, 1) for size in batch_shape)
            * (options.has_functions or inputs.mask_blocks is not None),
            2 * MAX_RUNS,
        ),
    )
    for what, size, limit in limits:
        if exceeds(size, limit):  # The handler checks symbolic sizes.
            return f"{what} is {size}, but the kernels take at most {limit}"
    has_pairs = any(each is not None for each in (inputs.mask, inputs.bias, inputs.mask_blocks))
    if (has_pairs or options.has_functions) and is_symbolic(*batch_shape):
        shared = Arrangement(inputs, batch_shape).shared_size
        if is_symbolic(shared):  # It would be part of the attribute `shared_axes`.
            return (
                f"a symbolic number of elements, {shared}, share key or value, but with bias, "
                "mask, score_mod, mask_mod or block_mask the kernels take only a fixed number"
            )
    if options.score_mod.function is None or is_empty(inputs, batch_shape):
        return None
    return score_tables.unsupported_reason(inputs, options, wanted)


def _reason_against_lists(inputs: Inputs, options: Options) -> str | None:
    assert inputs.key_indices is not None
    if (dtype := inputs.query.dtype).itemsize > 2:
        return f"query is {dtype}, but with key_indices the kernels take float16 or bfloat16"
    positions = inputs.key_indices.shape[-1] * minimum(options.block_size, inputs.keys)
    if exceeds(positions, MAX_TOKENS):
        return f"key_indices lists {positions} keys a row, but the kernels take {MAX_TOKENS}"
    others = {
        "score_mod": options.score_mod.function is not None,
        "a mask_mod that reads its head": inputs.head_index is not None,
        "alibi_slopes beside draft_parents": all(
            each is not None for each in (inputs.slopes, inputs.draft_depths)
        ),
    }
    lacking = [name for name, is_given in others.items() if is_given]
    return f"the kernels for key_indices do not take {lacking[0]}" if lacking else None


def _runs(pairs: jax.Array | None, inputs: Inputs) -> int:
    """Of either kind, whichever has more. The kernels find an element with a division for each."""
    if pairs is None:
        return 0
    shape = inputs.batch_shape
    axes = [axis for axis in Arrangement(inputs, shape).axes_in_memory if shape[axis] not in (0, 1)]
    return ceil_div(len(list(itertools.groupby(pairs.shape[axis] != 1 for axis in axes))), 2)


def is_empty(inputs: Inputs, batch_shape: tuple[int, ...]) -> bool:
    """Whether there is no pair of a query and a key, and so nothing for a kernel to do."""
    key_axes = inputs.key.shape[inputs.batch_rank : -1]
    key_axes += () if inputs.key_indices is None else inputs.key_indices.shape[-1:]
    return 0 in (*batch_shape, *inputs.query.shape[-3:-1], *key_axes, inputs.keys, inputs.sequences)


def padded_size(head_size: int, inputs: Inputs) -> int:
    multiple = 16 if inputs.has_8_bit_keys else 8  # The kernels move at least 16 bytes.
    return max(ceil_div(head_size, multiple), 1) * multiple


def padded(array: jax.Array, inputs: Inputs) -> jax.Array:
    extra = padded_size(array.shape[-1], inputs) - array.shape[-1]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, extra)]) if extra else array


def needs_row_table(inputs: Inputs, options: Options) -> bool:
    """Whether the call is one for the masked, the general or the 8-bit kernels."""
    if inputs.query.dtype.itemsize == 1 and options.packing != "latent":
        return True
    others = (inputs.bias, inputs.slopes, options.dropout)
    changes_scores = not options.score_mod.is_identity or any(each is not None for each in others)
    return options.has_row_masks(inputs) or changes_scores or inputs.row_table is not None


def left_bound(inputs: Inputs, options: Options) -> int | None:
    """How far back a query can see, global keys included."""
    return options.left if inputs.global_keys is None else None


def arguments(
    inputs: Inputs,
    options: Options,
    arrangement: Arrangement,
    blocks: Blocks | None,
    program: Program,
    *,
    has_lse_low: bool,
    has_out_low: bool,
    is_backward: bool = False,
    is_short: bool = False,
    tangents: Inputs | None = None,
) -> tuple[list[Operand], dict[str, Any]]:
    """`tangents` has those of query, key and value in their places."""

    def side(value: int | None) -> np.int64:
        return np.int64(-1 if value is None else min(value, _UNBOUNDED))

    packing = options.packing if _can_read_packed(inputs, options, arrangement) else None
    has_table = needs_row_table(inputs, options) or tangents is not None
    has_table = options.has_row_masks(inputs) if is_short else has_table
    table = row_table(inputs, options) if has_table else None
    optional = _optional_operands(inputs, options, arrangement, table, blocks, is_backward)
    of_mask = [] if blocks is None else _block_arrays(blocks)
    tables = [] if program is None else program.tables
    has_strict_metadata = not inputs.is_dense
    bits = [*optional, has_lse_low, has_out_low, has_strict_metadata]
    bits += [blocks is not None, program is not None, tangents is not None]
    bits += [options.has_max_logit, is_short, inputs.page_table is not None]
    bits += [inputs.dropout_offsets is not None]
    present = sum(1 << bit for bit, is_set in enumerate(bits) if is_set)
    attributes: dict[str, Any] = {
        "optional_operands": np.uint32(present),
        "window_left": side(left_bound(inputs, options)),
        "window_right": side(options.right),
        "first_query_position": np.int32(options.first_query_position),
        "scale": np.float32(options.scale),
        "soft_cap": np.float32(options.score_mod.soft_cap or 0),
        "has_row_masks": options.has_row_masks(inputs),
        "reproducible": options.reproducible,
        "pages_have_heads_first": False,  # `page_layout` takes its place.
        "packing": np.int32(_PACKINGS.index(packing)),
    }
    if options.dropout is not None:
        attributes["dropout_threshold"] = np.uint32(options.dropout.threshold)
        attributes["dropout_factor"] = np.float32(options.dropout.factor)
    if options.approximates_exp:
        attributes["approximates_exp"] = True
    if options.sm_margin:
        attributes["sm_margin"] = np.int32(options.sm_margin)
    if packing == "latent":
        attributes["value_size"] = np.int32(padded_size(options.value_size(inputs), inputs))
    for name in ("query", "key", "value"):
        if (scales := getattr(inputs, f"{name}_scales")) is not None:
            attributes[f"{name}_scale_tokens"] = np.int32(scales.block_tokens)
    if blocks is not None:
        attributes["mask_block_rows"] = np.int32(blocks.words.shape[-2])
        attributes["has_block_lists"] = tangents is None and _has_block_lists(
            inputs, options, is_backward
        )
    if program is not None:
        attributes["score_function"] = program.attribute
    if any(each is not None for each in (inputs.mask, inputs.bias, blocks, program)):
        attributes["shared_axes"] = (1, *arrangement.shared_shape)
    arrays = _query_key_value(inputs, options, arrangement, packing)
    pairs = map(arrangement.pairs, (*of_mask, *tables))
    last = [] if tangents is None else _query_key_value(tangents, options, arrangement, None)
    return [*arrays, *itertools.chain(*optional), *pairs, *last], attributes


def float16_scratch(inputs: Inputs, arrangement: Arrangement, *, is_backward: bool) -> Result:
    queries, group_heads, _ = inputs.query.shape[-3:]
    head_size, value_size = (padded_size(x.shape[-1], inputs) for x in (inputs.key, inputs.value))
    rows = arrangement.shared_size * queries * group_heads
    of_keys = arrangement.shared_size_of(inputs.key) * head_size
    of_values = arrangement.shared_size_of(inputs.value) * value_size
    words = scratch.float16_words(
        shared=arrangement.shared_size,
        elements=rows * (head_size + is_backward * value_size)
        + inputs.keys * (of_keys + of_values),
        queries=queries,
        keys=inputs.keys,
        group_heads=group_heads,
        head_sizes=head_size + value_size,
    )
    return arrangement.scratch((words,), jnp.int32)


def block_lists(
    inputs: Inputs,
    options: Options,
    arrangement: Arrangement,
    blocks: Blocks | None,
    *,
    is_backward: bool,
) -> list[Result]:
    """The scratch in which the handler lists each tile's blocks, if it does."""
    if blocks is None or not _has_block_lists(inputs, options, is_backward):
        return []
    # Batch elements share lists unless the mask, the row table or their lengths tell them apart.
    of_batch = row_table(inputs, options), inputs.query_lengths, inputs.key_lengths
    leading = jnp.broadcast_shapes(
        _block_arrays(blocks)[0].shape[:-2],
        *((*each.shape[: inputs.batch_rank], 1) for each in of_batch if each is not None),
    )
    shape = scratch.block_lists_shape(
        queries=inputs.query.shape[-3], keys=inputs.keys, is_backward=is_backward
    )
    return [arrangement.pairs_result((*leading, *shape), jnp.int32)]


def _has_block_lists(inputs: Inputs, options: Options, is_backward: bool) -> bool:
    queries, _, head_size = inputs.query.shape[-3:]
    if not inputs.is_dense or exceeds(_MIN_LISTED_QUERIES, queries):
        return False
    # No kernel that reads lists has these.
    others = options.score_mod.soft_cap, options.dropout, inputs.bias, inputs.slopes
    is_wide = max(head_size, options.value_size(inputs)) > _MAX_LISTED_HEAD_SIZE
    if is_wide or any(each is not None for each in others):
        return False
    if inputs.mask is None or inputs.mask_blocks is not None or options.mask_mod is not None:
        return True
    # An array mostly marks padding or causality, and so has long block runs. It does without lists
    # if those would outgrow it, or cost small heads their third warpgroup.
    return inputs.mask.shape[-2:] == (queries, inputs.keys) and (is_backward or head_size > 64)


def _block_arrays(blocks: Blocks) -> list[jax.Array]:
    """The table and the words, as `[*b, G, rows, columns]` with the same leading shape."""
    arrays = blocks.table, jax.lax.collapse(blocks.words, -3, -1)
    leading = jnp.broadcast_shapes(*(array.shape[:-2] for array in arrays))
    return [jnp.broadcast_to(array, leading + array.shape[-2:]) for array in arrays]


def _can_read_packed(inputs: Inputs, options: Options, arrangement: Arrangement) -> bool:
    """Only in 16 bits, and not if rows need padding or vmap gives the array many queries."""
    if options.packing == "latent":
        return True
    if inputs.packed is None or inputs.packed.dtype.itemsize != 2:
        return False
    if inputs.packed.shape[-1] != padded_size(inputs.packed.shape[-1], inputs):
        return False
    rank = inputs.batch_rank
    if any(each.shape[:rank] != inputs.packed.shape[:rank] for each in (inputs.key, inputs.value)):
        return False
    return options.packing == "key_value" or arrangement.shared_size == 1


def _query_key_value(
    inputs: Inputs, options: Options, arrangement: Arrangement, packing: Packing
) -> list[Operand]:
    query = arrangement.operand(padded(inputs.query, inputs))
    if packing is not None and inputs.packed is not None:
        packed = arrangement.keys(inputs.packed, 1 if packing == "grouped" else 2)
        return [query, packed] if packing == "key_value" else [packed]
    arrays = (inputs.key, inputs.value)[: 2 - options.has_one_pool]
    if inputs.page_table is not None:
        return [query, *(arrangement.pool(array, options.page_layout) for array in arrays)]
    return [query, *(arrangement.keys(padded(array, inputs), 1) for array in arrays)]


def _optional_operands(
    inputs: Inputs,
    options: Options,
    arrangement: Arrangement,
    table: jax.Array | None,
    blocks: Blocks | None,
    transposes_bias: bool,
) -> list[list[Operand]]:
    """In the order of the first bits of `optional_operands`."""
    mask = inputs.mask if blocks is None else None  # Blocks hold it already.

    def metadata(*arrays: jax.Array | None) -> list[Operand]:
        return [arrangement.metadata(array) for array in arrays if array is not None]

    def per_head(array: jax.Array | None) -> list[Operand]:
        return [] if array is None else [arrangement.operand(array, 0)]

    def scales(given: Scales | None, *heads: int) -> list[Operand]:
        if given is None:
            return []
        if is_by_row(given):
            operand = arrangement.pool(given.values, options.page_layout)
            return [operand._replace(holds_scales_by_row=True)]
        shape = given.values.shape[: inputs.batch_rank + 1]
        return [arrangement.operand(jnp.broadcast_to(given.values, shape + heads))]

    def aligned(bias: jax.Array) -> jax.Array:
        bias = bias if bias.dtype == inputs.query.dtype else bias.astype(jnp.float32)
        return in_whole_groups(bias.mT if transposes_bias else bias, -1, _BIAS_COLUMNS)

    return [
        metadata(inputs.query_lengths),
        metadata(inputs.key_lengths),
        metadata(inputs.first_query_position),
        metadata(inputs.scale),
        metadata(inputs.query_offsets),
        metadata(inputs.key_offsets),
        metadata(inputs.page_table, inputs.page_lengths),
        per_head(inputs.sinks),
        metadata(table),
        metadata(inputs.key_segments),
        [] if mask is None else list(map(arrangement.pairs, packed_mask(mask))),
        [] if inputs.bias is None else [arrangement.pairs(aligned(inputs.bias))],
        per_head(inputs.slopes),
        per_head(inputs.dropout_seeds),
        scales(inputs.query_scales, inputs.query.shape[-2]),
        scales(inputs.key_scales),
        []
        if options.has_one_pool and is_by_row(inputs.value_scales)
        else scales(inputs.value_scales),
        per_head(inputs.out_scales),
    ]
