"""The indexer of top-k attention, which chooses the keys that each query attends to."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_fmha import _quantized
from jax_fmha._frontend import arguments, pools
from jax_fmha._frontend.arguments import Integers
from jax_fmha._frontend.paging import MaskOptions, checked_metadata
from jax_fmha._jax.operation import Implementation
from jax_fmha._layouts import NHD
from jax_fmha._ops.top_k import top_k
from jax_fmha._problem import Scales, is_by_row
from jax_fmha._quantized import Quantized
from jax_fmha._xla.quantization import E4M3, LARGEST, by_token
from jax_fmha._xla.top_k import TopKInputs, TopKOptions


def top_k_keys(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    weights: ArrayLike,
    k: int,
    *,
    is_causal: bool = True,
    first_query_position: Integers = 0,
    key_value_seq_lengths: Integers | None = None,
    page_table: Integers | None = None,
    query_offsets: Integers | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Finds each query's best `k` keys, as DeepSeek-V3.2's indexer does.

    Key `s` scores `sum_h weights[t, h] * relu(query[t, h] . key[s])` for query `t`. Ties go to the
    earlier key, and NaN ranks above everything. Gradients stop here.

    Args:
      query: `[*B, T, H, D]`. With `page_table`, its rows are laid out as in `paged_attention`.
      key: `[*B, S, D]`, or with `page_table` a pool `[P, page, D]`. A `Quantized` one has a scalar
        scale, or with `block_size=1` one for each token.
      weights: The query's shape without `D`.
      k: Static. It may exceed the number of keys.
      first_query_position: An int or `int[*B]`. With pages, queries are a sequence's last tokens.
      key_value_seq_lengths: An int or `int[*B]`. With pages it is `int[B]`, and is required.
      page_table: `int[B, M]`. A visible key on a page outside the pool scores NaN.
      query_offsets: `int[B + 1]`, with pages. Rows outside them see no key.
      implementation: As in `dot_product_attention`.

    Returns:
      `int32[*B, T, k]`: the best visible keys in ascending order, and then -1.
    """
    if not arguments.is_integer(k):
        raise TypeError(f"k must be an int, and static under jit, but is {arguments.describe(k)}")
    k, is_causal = int(arguments.host_integers("k", k, 0)), arguments.flag("is_causal", is_causal)
    implementation = arguments.implementation(implementation)
    query, query_scales = _quantized.operand("query", query, ("T", "H", "D"))
    is_typed = hasattr(weights, "dtype")  # With x64, a list would become float64.
    weights = arguments.real_array("weights", weights)
    weights = weights if is_typed else weights.astype(jnp.float32)
    if weights.shape != query.shape[:-1]:
        raise ValueError(
            f"weights must have the shape of query without its last axis, {query.shape[:-1]}, but "
            f"has {weights.shape}"
        )
    position, positions = 0, None
    if arguments.is_integer(first_query_position):
        position = int(arguments.host_integers("first_query_position", first_query_position))
    else:
        positions = arguments.integers("first_query_position", first_query_position)

    if page_table is None:
        if query_offsets is not None:
            raise ValueError("query_offsets needs a page_table, but that is None")
        inputs, key_scale = _dense_inputs(query, key, weights, key_value_seq_lengths, positions)
    else:
        if position != 0 or positions is not None:
            raise ValueError(
                "first_query_position must be 0 with a page_table, where the queries are each "
                f"sequence's last tokens, but is {arguments.describe(first_query_position)}"
            )
        metadata = page_table, key_value_seq_lengths, query_offsets
        inputs, key_scale = _paged_inputs(query, key, weights, metadata, is_causal)
    if inputs.key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"key must have query's head size {query.shape[-1]}, but has shape {inputs.key.shape}"
        )
    options = TopKOptions(k, is_causal, position)
    return _run(inputs, query_scales, key_scale, options, implementation)


def _dense_inputs(
    query: jax.Array, key: Any, weights: jax.Array, lengths: Any, positions: jax.Array | None
) -> tuple[TopKInputs, jax.Array | None]:
    """With the key's scale, if it has one for all tokens."""
    values, scale = _quantized.checked("key", key) if isinstance(key, Quantized) else (key, None)
    also = (E4M3,) if scale is None else tuple(LARGEST)
    values, batch = arguments.floating_array("key", values, ("S", "D"), also=also), query.shape[:-3]
    if values.shape[:-2] != batch:
        raise ValueError(
            f"key [*B, S, D] must have the batch axes of query {query.shape}, but has shape "
            f"{values.shape}"
        )
    if lengths is not None:
        name = "key_value_seq_lengths"
        lengths = arguments.integers(name, lengths, 0, values.shape[-2])
        lengths = arguments.per_batch(name, lengths, batch)
    if positions is not None:
        positions = arguments.per_batch("first_query_position", positions, batch)
    inputs = TopKInputs(query, values, weights, lengths=lengths, positions=positions)
    if scale is None or scale.ndim == 0:
        return inputs, scale
    # By default, `quantize` takes the tokens for heads, and gives each position a scale.
    is_by_position = key.block_size is None and (key.head_axis + 2) % values.ndim == 0
    if key.block_size != 1 and not is_by_position:
        raise ValueError(
            "key.scale must be a scalar, or have one for each token with block_size=1, but has "
            f"shape {scale.shape} with block_size={key.block_size}"
        )
    return inputs._replace(key_scales=scale), None


def _paged_inputs(
    query: jax.Array, key: Any, weights: jax.Array, metadata: tuple[Any, Any, Any], is_causal: bool
) -> tuple[TopKInputs, jax.Array | None]:
    """The same for a pool."""
    if metadata[1] is None:
        raise ValueError("key_value_seq_lengths must be given with a page_table, but is None")
    pool, (scales,), sizes = pools.checked_pool("key", key, NHD, holds_latents=True)
    masks = MaskOptions(arguments.window(None, is_causal))
    table, lengths, offsets = checked_metadata(sizes, *metadata, rows=query.shape[:-2], masks=masks)
    inputs = TopKInputs(query, pool, weights, lengths=lengths, table=table, offsets=offsets)
    if is_by_row(scales):
        return inputs._replace(key_scales=scales.values), None
    return inputs, None if scales is None else scales.values


@functools.partial(jax.jit, static_argnames=("options", "implementation"))
def _run(
    inputs: TopKInputs,
    query_scales: Scales | None,
    key_scale: jax.Array | None,
    options: TopKOptions,
    implementation: Implementation,
) -> jax.Array:
    """Under `jit`, since an eager reshape would copy a pool."""
    inputs, query_scales, key_scale = jax.lax.stop_gradient((inputs, query_scales, key_scale))
    rows = inputs.query.shape[:-2]

    def with_rank(array: jax.Array, rank: int) -> jax.Array:
        return jnp.expand_dims(array, range(rank - array.ndim))

    # A scale for all keys joins the query's.
    factors = [] if key_scale is None else [with_rank(key_scale, len(rows) + 1)]
    if query_scales is not None:
        blocks = Scales(with_rank(query_scales.values, len(rows) + 1), query_scales.block_tokens)
        factors.append(by_token(blocks, len(rows) - 1, rows[-1]))
    if factors:
        inputs = inputs._replace(query_scales=functools.reduce(jnp.multiply, factors))
    if inputs.key_scales is not None:
        inputs = inputs._replace(key_scales=with_rank(inputs.key_scales, inputs.key.ndim - 1))

    def with_axis(axis: int, *names: str) -> TopKInputs:
        arrays = {name: getattr(inputs, name) for name in names}
        return inputs._replace(**jax.tree.map(lambda array: jnp.expand_dims(array, axis), arrays))

    if inputs.table is None:
        inputs = with_axis(-1, "lengths")
    elif inputs.offsets is None:  # The sequences become a batch axis that shares the pool.
        inputs = with_axis(0, "key", "key_scales")
        inputs = with_axis(1, "lengths", "table")
        if len(rows) == 1:
            inputs = with_axis(1, "query", "weights", "query_scales")
    [best] = top_k(inputs, options, inputs.query.ndim - 3, implementation)
    return best.reshape(*rows, options.k)
