"""Which kernels a call is for, where that decides its operands and scratch."""

import math

import jax.numpy as jnp

from jax_fmha._ffi.attention_call import MAX_ROWS
from jax_fmha._integers import ceil_div, exceeds, is_at_most
from jax_fmha._problem import Inputs, Options

_SHORT_ROWS, _SHORT_GROUP = 64, 16
_ROW_PADDING, _MARGIN = 16, 128  # In bytes.
_SHARED_BYTES = 99 * 1024  # What any GPU gives a CTA.

# Below these, copying float32 inputs takes longer than the float16 kernels save.
_MIN_COPIED_ROWS = 128
_MIN_COPIED_PRODUCTS = 2**29


def is_short(inputs: Inputs, options: Options, *, has_tangents: bool = False) -> bool:
    """Whether a key head's sequence fits a tile of cc/kernels/short/, in both passes or `jvp`."""
    if not inputs.is_dense or inputs.has_8_bit_keys or options.is_part:
        return False
    if not options.score_mod.is_identity or inputs.slopes is not None or inputs.sinks is not None:
        return False
    if options.reproducible:
        return False  # A sequence's bits would depend on the length that its batch is padded to.
    queries, group_heads, head_size = inputs.query.shape[-3:]
    sizes = queries * group_heads, inputs.keys
    if not all(isinstance(size, int) and size <= _SHORT_ROWS for size in sizes):
        return False
    if exceeds(math.prod(inputs.batch_shape) * inputs.keys, MAX_ROWS):
        return False
    # No less than `ShortLayout` takes for a derivative. Only small tiles get a second stage.
    rows, keys = (ceil_div(size, _SHORT_GROUP) * _SHORT_GROUP for size in sizes)
    itemsize = inputs.query.dtype.itemsize
    head, value = (
        ceil_div(max(size, 1) * itemsize, 32) * 32 + _ROW_PADDING
        for size in (head_size, inputs.value.shape[-1])
    )
    of_inputs = (rows + keys) * head + keys * value
    dout_p_and_ds = rows * (value + 2 * (keys * itemsize + _ROW_PADDING))
    return of_inputs + (of_inputs if has_tangents else dout_p_and_ds) + _MARGIN <= _SHARED_BYTES


def tries_float16(inputs: Inputs, options: Options) -> bool:
    """Whether float32 inputs are copied for the float16 kernels, before TF32 gets what is left."""
    if inputs.query.dtype != jnp.float32 or inputs.page_table is not None:
        return False
    if options.reproducible:
        return inputs.is_dense  # Sequences end to end would share their units.
    queries, group_heads, head_size = inputs.query.shape[-3:]
    if any(exceeds(_MIN_COPIED_ROWS, each) for each in (queries * group_heads, inputs.keys)):
        return False
    pairs = math.prod(inputs.batch_shape) * queries * group_heads * inputs.keys
    return not is_at_most(pairs, _MIN_COPIED_PRODUCTS // max(head_size + inputs.value.shape[-1], 1))
