"""Sorts the tokens of a long call by their segment ids, if those are scattered.

A row's interval spans all keys with its id. So with one id for the padding between documents, each
tile that has a padding row visits the whole sequence. After a stable sort, what a row sees is a
range of keys.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._ffi.mask_operands import row_table
from jax_fmha._integers import is_symbolic
from jax_fmha._problem import Cotangents, Inputs, Options, Request
from jax_fmha._varying import vary_together
from jax_fmha._xla.batch_max import batch_max
from jax_fmha._xla.resizing import in_whole_groups
from jax_fmha._xla.visibility import indices, rows_of

Operands = TypeVar("Operands")
Results = TypeVar("Results")
Gradients = dict[str, jax.Array]

# The host waits for a branch. With this many elements in the query and the output, a forward pass
# over documents of a few thousand tokens takes a hundred times as long as that.
_MIN_ELEMENTS = 2**29
_USUAL_KEYS = 2**16
_BACKWARD_COST = 4  # In forward passes.
_SORTING_COST = 1024  # In keys for each row.
_TILE_TOKENS = 64
_HEAD_GROUPS = 4


def forward_sorting(
    call: Callable[[Inputs, Options], Sequence[jax.Array]], inputs: Inputs, options: Options
) -> Sequence[jax.Array]:
    """What `call` gives."""
    # The whole batch is sorted or not, so an output's bits would depend on the other elements.
    if options.reproducible or not _may_pay(inputs, options, 1):
        return call(inputs, options)

    def as_given(table: jax.Array, own: Inputs) -> list[jax.Array]:
        return list(call(own._replace(row_table=table), options))

    def when_sorted(order: _Order, own: Inputs) -> list[jax.Array]:
        of_rows, max_logit = options.without_max_logit(call(*order.sort(own, options)))
        return [*_permuted(of_rows, order.query_places), *max_logit]

    return _either(as_given, when_sorted, inputs, inputs, options)


def backward_sorting(
    call: Callable[[Cotangents, Request], Gradients], operands: Cotangents, request: Request
) -> Gradients:
    """The same for the gradients."""
    if not _may_pay(operands.inputs, request.options, _BACKWARD_COST):
        return call(operands, request)

    def as_given(table: jax.Array, own: Cotangents) -> Gradients:
        return call(own._replace(inputs=own.inputs._replace(row_table=table)), request)

    def when_sorted(order: _Order, own: Cotangents) -> Gradients:
        inputs, options = order.sort(own.inputs, request.options)
        own = Cotangents(inputs, *_permuted(own[1:], order.queries))
        gradients = call(own, dataclasses.replace(request, options=options))
        places = {"query": order.query_places, "key": order.key_places, "value": order.key_places}
        return gradients | {name: _permuted(gradients[name], places[name]) for name in places}

    return _either(as_given, when_sorted, operands, operands.inputs, request.options)


def _may_pay(inputs: Inputs, options: Options, cost: int) -> bool:
    if inputs.query_segments is None or not _can_sort(inputs, options):
        return False
    sizes = *inputs.batch_shape, *inputs.query.shape[-3:-1]
    elements = math.prod(sizes) * (inputs.query.shape[-1] + options.value_size(inputs))
    if is_symbolic(elements, inputs.keys):
        return False
    left, right = (inputs.keys if side is None else side for side in (options.left, options.right))
    is_wide = min(inputs.keys, left + right) > 2 * _SORTING_COST
    # What sorting saves also grows with the keys.
    return (
        is_wide and elements * cost * max(inputs.keys, _USUAL_KEYS) >= _MIN_ELEMENTS * _USUAL_KEYS
    )


def _can_sort(inputs: Inputs, options: Options) -> bool:
    """Not if anything depends on a token's place, or if shared or packed keys would need copies."""
    by_place = inputs.global_keys, inputs.mask, inputs.mask_blocks, inputs.bias, inputs.slopes
    if options.has_functions or any(each is not None for each in (*by_place, options.dropout)):
        return False
    if inputs.packed is not None:
        return False
    rank, scales = inputs.batch_rank, (inputs.query_scales, inputs.key_scales, inputs.value_scales)
    if any(each is not None and each.values.shape[rank] != 1 for each in scales):
        return False
    return all(
        size in (1, own)
        for metadata in jax.tree.leaves((inputs.key_segments, inputs.key_lengths))
        for array in (inputs.key, inputs.value)
        for size, own in zip(metadata.shape[:rank], array.shape, strict=False)
    )


def _either(
    as_given: Callable[[jax.Array, Operands], Results],
    when_sorted: Callable[["_Order", Operands], Results],
    operands: Operands,
    inputs: Inputs,
    options: Options,
) -> Results:
    table = row_table(inputs, options)
    begin, end, _, _, _, is_scattered, *_ = jnp.unstack(table, axis=-1)
    spans = in_whole_groups(jnp.where(is_scattered != 0, end - begin, 0), -1, _TILE_TOKENS)
    of_tiles = spans.reshape(*spans.shape[:-1], -1, _TILE_TOKENS).max(-1, initial=0)
    pays = of_tiles.mean(-1, jnp.float32, keepdims=True) > _SORTING_COST
    # Where XLA shards the batch, the devices would have to agree, and where it shards the heads, to
    # trade their groups.
    pays = jnp.broadcast_to(pays.astype(jnp.int32), (*inputs.batch_shape, 1))

    # JAX 0.10 copies what enters a branch or a loop with its axes out of their order in memory.
    def swapped(arrays: Any) -> Any:
        rank = inputs.batch_rank
        return jax.tree.map(lambda x: x.swapaxes(rank - 1, _heads_axis(x, rank)), arrays)

    def in_given_order(own: Operands) -> Any:
        return swapped(as_given(table, swapped(own)))

    def in_sorted_order(own: Operands) -> Any:
        order = _Order.of(inputs, options)
        return _by_heads(lambda part: swapped(when_sorted(order, swapped(part))), own, inputs)

    index = batch_max(pays, if_sharded=0)[0]
    return swapped(lax.switch(index, (in_given_order, in_sorted_order), swapped(operands)))  # type: ignore[no-any-return]


def _heads_axis(array: Any, batch_rank: int) -> int:
    """In memory, where the KV heads of all large arrays follow the tokens."""
    return batch_rank if array.ndim > batch_rank + 1 else batch_rank - 1


def _by_heads(
    function: Callable[[Operands], Results], operands: Operands, inputs: Inputs
) -> Results:
    """A few KV heads at a time, since XLA reserves the sorted copies even for ordinary ids."""
    rank, heads = inputs.batch_rank, inputs.batch_shape[-1]
    groups = next((each for each in range(_HEAD_GROUPS, heads) if heads % each == 0), heads)

    def of_group(first: Any) -> Results:
        def part(array: jax.Array) -> jax.Array:
            if array.shape[axis := _heads_axis(array, rank)] == 1:
                return array
            return lax.dynamic_slice_in_dim(array, first, heads // groups, axis)

        return function(jax.tree.map(part, operands))

    def add_group(results: Results, first: jax.Array) -> tuple[Results, None]:
        def place(whole: jax.Array, part: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(whole, part, first, _heads_axis(part, rank))

        return jax.tree.map(place, results, of_group(first)), None

    def whole(part: Any) -> jax.Array:
        axis = _heads_axis(part, rank)
        zeros = jnp.zeros((*part.shape[:axis], heads, *part.shape[axis + 1 :]), part.dtype)
        return vary_together(zeros, inputs.query)[0]

    firsts = jnp.arange(0, heads, heads // groups, dtype=jnp.int32)
    return lax.scan(add_group, jax.tree.map(whole, jax.eval_shape(of_group, 0)), firsts)[0]


class _Order(NamedTuple):
    """All are `int32[*b, tokens]`. Dead tokens stay last, so lengths still hold."""

    queries: jax.Array  # Which token comes to each place.
    keys: jax.Array
    query_places: jax.Array  # Where each token goes.
    key_places: jax.Array
    starts: jax.Array  # The sorted rows' ranges of sorted keys.
    ends: jax.Array

    @classmethod
    def of(cls, inputs: Inputs, options: Options) -> "_Order":
        queries = _by_id(inputs.query_segments, inputs.query_lengths)
        keys = _by_id(inputs.key_segments, inputs.key_lengths)
        rows = rows_of(inputs, options)
        ids, *bounds = _permuted((inputs.query_segments, rows.begin, rows.end), queries)
        places = (jnp.argsort(each).astype(jnp.int32) for each in (queries, keys))
        return cls(queries, keys, *places, *(_keys_before(inputs, keys, ids, x) for x in bounds))

    def sort(self, inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
        """The same problem, with key ranges in place of the segments and the window."""
        key, value = _permuted((inputs.key, inputs.value), self.keys)
        inputs = inputs._replace(
            query=_permuted(inputs.query, self.queries),
            key=key,
            value=value,
            range_starts=self.starts,
            range_ends=self.ends,
            query_segments=None,
            key_segments=None,
            first_query_position=None,
        )
        return inputs, dataclasses.replace(options, left=None, right=None)


def _by_id(ids: Any, lengths: jax.Array | None) -> jax.Array:
    tokens = indices(ids.shape[-1], ids.ndim)
    is_dead = [] if lengths is None else [tokens >= lengths[..., None]]
    arrays = vary_together(*jnp.broadcast_arrays(*is_dead, ids, tokens))
    return lax.sort(arrays, num_keys=len(arrays) - 1, is_stable=True)[-1]


def _keys_before(inputs: Inputs, keys: jax.Array, ids: jax.Array, bounds: jax.Array) -> jax.Array:
    """Counts the live keys with a lower id, or with the same and left of the bound."""
    key_ids, lengths = _permuted(inputs.key_segments, keys), inputs.key_lengths
    live = inputs.keys if lengths is None else jnp.minimum(lengths, inputs.keys)[..., None]

    def bisect(counts: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        key, own = _permuted((keys, key_ids), counts + step - 1)
        is_before = (own < ids) | ((own == ids) & (key < bounds))
        return jnp.where(is_before & (counts + step <= live), counts + step, counts), None

    steps = 1 << jnp.arange(inputs.keys.bit_length(), dtype=jnp.int32)
    return lax.scan(bisect, jnp.zeros_like(ids + bounds + keys[..., :1]), steps, reverse=True)[0]


def _permuted(arrays: Any, tokens: jax.Array) -> Any:
    """Takes `tokens [*b, count]` from arrays `[*b, tokens, ...]`."""

    def take(array: jax.Array) -> jax.Array:
        chosen = jnp.expand_dims(tokens, range(tokens.ndim, array.ndim))
        return jnp.take_along_axis(array, chosen, tokens.ndim - 1, mode="clip")

    return jax.tree.map(take, arrays)
