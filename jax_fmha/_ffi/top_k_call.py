"""The custom call of the indexer. cc/ffi/decode_top_k.cc is the other side."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._extension import TOP_K_TARGET
from jax_fmha._ffi.custom_call import Operand, Result, custom_call
from jax_fmha._integers import ceil_div, exceeds, is_at_most, maximum, minimum
from jax_fmha._xla.resizing import padded_to
from jax_fmha._xla.top_k import TopKInputs, TopKOptions

MAX_SIZE = 128
MAX_HEADS, MAX_TOKENS, MAX_ROWS = 2**20, 10**9, 2 * 10**9
MAX_SCRATCH_BYTES = 2**28
_STEP_KEYS = 64


def unsupported_reason(inputs: TopKInputs, options: TopKOptions) -> str | None:
    query, key = inputs.query, inputs.key
    tokens, heads, size = query.shape[-3:]
    for name, array in (("query", query), ("key", key)):
        if array.dtype.itemsize > 2:
            return f"{name} is {array.dtype}, but the indexer's kernels take 8 or 16 bits"
    if inputs.weights.dtype == np.float64:
        return "weights is float64, but the indexer's kernels sum in float32"
    if query.dtype != key.dtype and query.dtype.itemsize == key.dtype.itemsize == 2:
        return f"query is {query.dtype} and key is {key.dtype}, and neither type holds the other"
    if not is_at_most(size, MAX_SIZE):
        return f"the head size is {size}, but the indexer's kernels take at most {MAX_SIZE}"
    if inputs.table is not None and size % 8:
        return f"the pool's head size is {size}, but the indexer's kernels need a multiple of 8"
    for name, count, limit in (
        ("heads", heads, MAX_HEADS),
        ("tokens", maximum(tokens, inputs.keys, options.k), MAX_TOKENS),
        ("query rows", math.prod(inputs.batch_shape) * tokens, MAX_ROWS),
        ("keys in a pool", math.prod(key.shape[query.ndim - 3 : -1]), MAX_ROWS),
    ):
        if exceeds(count, limit):
            return f"the call has {count} {name}, but the kernels take at most {limit}"
    return None


def scratch_words(pools: int, rows: int, keys: int) -> int:
    """For each pool, which has `rows` queries. A device may get only one, so that holds a row."""
    row_words = ceil_div(keys, _STEP_KEYS) * _STEP_KEYS
    return row_words * maximum(1, minimum(rows, MAX_SCRATCH_BYTES // 4 // pools // row_words))


def call_top_k(inputs: TopKInputs, options: TopKOptions) -> jax.Array:
    batch, (tokens, heads, size) = inputs.batch_shape, inputs.query.shape[-3:]
    rank = len(batch)
    # The axes along which keys are shared become one, which XLA does not partition: it would have
    # to repeat the keys along it.
    of_keys = jax.tree.leaves((inputs.key, inputs.key_scales))
    pools = jnp.broadcast_shapes(*(array.shape[:rank] for array in of_keys))
    own = [axis for axis in range(rank) if pools[axis] == batch[axis]]
    order = own + [axis for axis in range(rank) if axis not in own]
    split = tuple(batch[axis] for axis in own)
    shared = math.prod(batch[axis] for axis in order[len(own) :])

    def by_element(array: jax.Array | None, inner: tuple[int, ...] = ()) -> jax.Array | None:
        if array is None:
            return None
        inner = inner or array.shape[rank:]
        array = jnp.moveaxis(jnp.broadcast_to(array, batch + inner), order, range(rank))
        return array.reshape(*split, shared, *inner)

    def by_pool(array: jax.Array | None) -> jax.Array | None:
        if array is None:
            return None
        inner = array.shape[rank:]
        return jnp.broadcast_to(array, pools + inner).reshape(split + inner)

    query, key = inputs.query, inputs.key
    if inputs.table is None and size % 16:
        query, key = (padded_to(array, -1, ceil_div(size, 16) * 16) for array in (query, key))
    required = [by_element(query), by_pool(key), by_element(inputs.weights.astype(jnp.float32))]
    optional = [
        by_element(inputs.query_scales, (tokens, heads)),
        by_pool(inputs.key_scales),
        *map(by_element, (inputs.lengths, inputs.positions, inputs.table, inputs.offsets)),
    ]
    words = scratch_words(math.prod(split), shared * tokens, inputs.keys)
    results = [((*split, shared, tokens, options.k), jnp.int32), ((*split, words), jnp.uint32)]
    out, _ = custom_call(
        TOP_K_TARGET,
        [Operand(each, tuple(range(each.ndim))) for each in jax.tree.leaves(required + optional)],
        [Result(shape, dtype, tuple(range(len(shape)))) for shape, dtype in results],
        len(split),
        optional_operands=np.uint32(
            sum(1 << bit for bit, array in enumerate(optional) if array is not None)
        ),
        is_causal=options.is_causal,
        first_query_position=np.int32(options.first_query_position),
    )
    out = out.reshape(*(batch[axis] for axis in order), tokens, options.k)
    return jnp.moveaxis(out, range(rank), order)
