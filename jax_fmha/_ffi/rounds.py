"""Calls the kernels several times for a mask with more partial blocks than there is room for.

Each round sees other blocks, so its results are parts, like those of a ring.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._ffi.block_operands import block_rounds
from jax_fmha._problem import Blocks, Inputs, Options, Residuals
from jax_fmha._varying import vary_together
from jax_fmha._xla.quantization import E4M3, rounded
from jax_fmha._xla.softmax import split_sum
from jax_fmha._xla.states import combine_two

Results = TypeVar("Results")
Gradients = dict[str, jax.Array]


def forward_rounds(
    call: Callable[[Inputs, Options, Blocks | None], Sequence[jax.Array]],
    inputs: Inputs,
    options: Options,
) -> Sequence[jax.Array]:
    """What `call` would give if it could take the whole mask."""
    rounds = block_rounds(inputs, options)
    if rounds is None or rounds.count is None:
        return call(inputs, options, None if rounds is None else rounds.first)
    count, has_low_parts = rounds.count, inputs.page_table is None
    wide = dataclasses.replace(options, out_dtype=np.dtype(np.float32), has_low_parts=has_low_parts)

    def merge_round(index: jax.Array, so_far: tuple[Residuals, Any]) -> tuple[Residuals, Any]:
        sinks = None if inputs.sinks is None else jnp.where(index == 0, inputs.sinks, -jnp.inf)
        own = inputs._replace(sinks=sinks, out_scales=None)
        (out, lse, *low), max_logit = wide.without_max_logit(call(own, wide, rounds.at(index)))
        part = Residuals(out, lse, low[0] if low else jnp.zeros_like(lse))
        return combine_two(so_far[0], part), list(map(jnp.maximum, so_far[1], max_logit))

    def in_rounds() -> list[jax.Array]:
        zeros = jnp.zeros((*inputs.batch_shape, *inputs.query.shape[-3:-1]), jnp.float32)
        out = jnp.zeros((*zeros.shape, options.value_size(inputs)), jnp.float32)
        lowest = [zeros[..., 0, :] - jnp.inf] * options.has_max_logit
        empty = Residuals(out, zeros - jnp.inf, zeros), lowest
        state, max_logit = _loop(count, merge_round, empty, inputs)
        return [*_narrowed(state, inputs, options), *max_logit]

    return _either(count, lambda: list(call(inputs, options, rounds.first)), in_rounds)


def backward_rounds(
    call: Callable[[Blocks | None, bool], Gradients], inputs: Inputs, options: Options
) -> Gradients:
    """The same for `call(blocks, wide)`, whose results are all in float32 if `wide`."""
    rounds = block_rounds(inputs, options)
    if rounds is None or rounds.count is None:
        return call(None if rounds is None else rounds.first, False)
    count = rounds.count

    def at_once() -> Gradients:
        return call(rounds.first, False)

    def add_round(index: jax.Array, sums: Gradients) -> Gradients:
        return jax.tree.map(jnp.add, sums, call(rounds.at(index), True))

    def in_rounds() -> Gradients:
        types = jax.eval_shape(at_once)
        zeros = {name: jnp.zeros(each.shape, jnp.float32) for name, each in types.items()}
        sums = _loop(count, add_round, zeros, inputs)
        return {name: each.astype(types[name].dtype) for name, each in sums.items()}

    return _either(count, at_once, in_rounds)


def _either(
    count: jax.Array, at_once: Callable[[], Results], in_rounds: Callable[[], Results]
) -> Results:
    # On a boolean, JAX 0.10's partitioner would lose the results' sharding, and gather them.
    return lax.switch(count - 1, (at_once, in_rounds))


def _loop(
    count: jax.Array, body: Callable[[jax.Array, Results], Results], start: Results, inputs: Inputs
) -> Results:
    def varying(array: jax.Array) -> Any:
        return vary_together(array, inputs.query)[0]

    first, count = vary_together(jnp.int32(0), count.astype(jnp.int32))
    return lax.fori_loop(first, count, body, jax.tree.map(varying, start))


def _narrowed(state: Residuals, inputs: Inputs, options: Options) -> list[jax.Array]:
    """The forward pass's results."""
    wide, (lse, lse_low) = state.out, split_sum(state.lse, state.lse_low)
    if inputs.out_scales is not None:
        wide = wide / inputs.out_scales[..., None, :, None]
    out = rounded(wide, E4M3) if options.out_dtype == E4M3 else wide.astype(options.out_dtype)
    results = [out, lse, *[lse_low] * options.has_low_parts]
    if options.has_out_low:
        # Without the barrier, XLA may skip a rounding that is widened again.
        lost = wide - lax.optimization_barrier(out).astype(wide.dtype)
        results.append(lost.astype(jnp.bfloat16))
    return results
