"""Ring attention and its derivatives, made of those of attention and `ppermute`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jax_fmha._ffi.attention_call import left_bound
from jax_fmha._jax.derivatives import summed_to, tangents_of
from jax_fmha._jax.linear_call import linear_call
from jax_fmha._jax.operation import Implementation
from jax_fmha._ops.attention_derivatives import RESIDUAL_NAME
from jax_fmha._ops.backward import backward
from jax_fmha._ops.forward import forward
from jax_fmha._ops.row_gradients import corrected_dlse, sink_terms, slope_correction
from jax_fmha._ops.tangent import Tangents, part_tangent
from jax_fmha._parallel.collectives import shifted
from jax_fmha._parallel.ring_schedule import STAYING, TRAVELLING, Schedule, chunk, with_chunk
from jax_fmha._parallel.shards import Shards
from jax_fmha._problem import (
    COLLECTIVE_SMS,
    Cotangents,
    Inputs,
    Options,
    Request,
    Residuals,
    captured_dtype,
    captured_name,
    working_dtype,
)
from jax_fmha._varying import vary_together
from jax_fmha._xla.softmax import split_sum
from jax_fmha._xla.states import combine_two, share_of
from jax_fmha._xla.visibility import indices

Arrays = dict[str, jax.Array]
State = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Ring:
    """Stands in for the forward operation, on one device's shards."""

    shards: Shards

    def __call__(
        self, inputs: Inputs, options: Options, batch_rank: int, implementation: Implementation
    ) -> list[jax.Array]:
        shards = self.shards
        # Outside the custom derivative, so that replicated inputs get their gradients summed.
        leaves, tree = jax.tree.flatten(inputs)
        inputs = jax.tree.unflatten(tree, vary_together(*leaves, shards.rank)[:-1])
        # Along an axis of vmap, nothing leaves the device.
        has_transfers = shards.size > 1 and shards.is_on_mesh
        schedule = Schedule(
            shards,
            inputs.query.shape[-3] // shards.chunks,
            inputs.keys // shards.chunks,
            left_bound(inputs, options),
            options.right,
            dataclasses.replace(
                options, has_max_logit=False, sm_margin=COLLECTIVE_SMS * has_transfers
            ),
            batch_rank,
            implementation,
        )
        out, whole, max_logit = _attend(schedule, options.has_max_logit, inputs)
        return [out, whole.lse, *lax.pmax(lax.stop_gradient(max_logit), shards.axis_name)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attend(
    schedule: Schedule, has_max_logit: bool, inputs: Inputs
) -> tuple[jax.Array, Residuals, list[jax.Array]]:
    """The rounded output is a result of its own, so that its cotangent stays narrow."""
    whole, max_logit = _unrounded(schedule, has_max_logit, inputs)
    return whole.out.astype(schedule.options.out_dtype), whole, max_logit


def _unrounded(
    schedule: Schedule, has_max_logit: bool, inputs: Inputs
) -> tuple[Residuals, list[jax.Array]]:
    dtype = working_dtype(inputs.query.dtype)
    options = dataclasses.replace(
        schedule.options,
        out_dtype=dtype,
        has_low_parts=True,
        is_part=True,
        has_max_logit=has_max_logit,
    )

    def merge_part(so_far: Any, own: Inputs, row: jax.Array, _: jax.Array) -> Any:
        states, largest = so_far
        results = forward(own, options, schedule.axis, schedule.implementation)
        part, max_logit = options.without_max_logit(results)
        merged = combine_two(chunk(states, row), Residuals(*part))
        return with_chunk(states, row, merged), list(map(jnp.maximum, largest, max_logit))

    def visit(so_far: Any, _: None, meet_all: Callable[..., Any]) -> Any:
        return meet_all(merge_part, so_far), None

    # A sink is a state of its own, and so counts once.
    zeros = _zeros_like(inputs.query, dtype).sum(-1)
    lse = zeros + (-jnp.inf if inputs.sinks is None else inputs.sinks[..., None, :])
    out = jnp.broadcast_to(zeros[..., None], (*zeros.shape, inputs.value.shape[-1]))
    empty = schedule.cut(Residuals(out, lse, zeros))
    lowest = [zeros.sum(-2).astype(jnp.float32) - jnp.inf] * has_max_logit
    (states, max_logit), _ = schedule.rotate(visit, (empty, lowest), None, inputs)
    out, lse, lse_low, _ = schedule.join(states)
    # An empty sum, so that vmap maps both: a shared lse's cotangent would count once per example.
    return Residuals(out, *split_sum(lse + out[..., :0].sum(-1), lse_low)), max_logit


def _zeros_like(array: jax.Array, dtype: Any) -> jax.Array:
    return vary_together(jnp.zeros_like(array, dtype), array)[0]


def _jvp(
    schedule: Schedule, has_max_logit: bool, primals: tuple[Inputs], tangents: tuple[Inputs]
) -> tuple[Any, Any]:
    """JAX's own transpose of the ring would keep every shard's keys on every device."""
    (inputs,) = primals
    _, whole, max_logit = schedule.shards.with_axis_bound(
        lambda: _attend(schedule, has_max_logit, inputs)
    )
    whole = jax.tree.map(lambda result: checkpoint_name(result, RESIDUAL_NAME), whole)
    out = whole.out.astype(schedule.options.out_dtype)
    moving = {
        name: each
        for name, each in tangents[0].differentiable.items()
        if type(each) is not SymbolicZero and jnp.issubdtype(each.dtype, jnp.inexact)
    }
    narrow, *changes = linear_call(
        functools.partial(_push_forward, schedule),
        functools.partial(_pull_back, schedule, tuple(moving)),
        (inputs, whole),
        moving,
        like=(out, whole.out, whole.lse),
    )
    zeros: list[Any] = [
        SymbolicZero(jax.typeof(each).to_tangent_aval()) for each in (whole.lse_low, *max_logit)
    ]
    return (out, whole, max_logit), (narrow, Residuals(changes[0], changes[1], zeros[0]), zeros[1:])


def _push_forward(schedule: Schedule, residuals: Any, moving: Arrays) -> list[jax.Array]:
    inputs, state = residuals
    options = dataclasses.replace(schedule.options, out_dtype=state.out.dtype)
    saved = schedule.cut(state)
    of_queries, of_keys = (
        schedule.cut({name: moving[name] for name in names if name in moving})
        for names in (STAYING, TRAVELLING)
    )
    others = {name: moving[name] for name in moving if name not in (*of_queries, *of_keys, "sinks")}

    def visit(changes: Any, of_keys: Any, meet_all: Callable[..., Any]) -> Any:
        def add_part(changes: Any, own: Inputs, row: jax.Array, column: jax.Array) -> Any:
            own_moving = chunk(of_queries, row) | chunk(of_keys, column) | others
            operands = Tangents(own, chunk(saved, row), own_moving)
            parts = part_tangent(operands, options, schedule.axis, schedule.implementation)
            return with_chunk(changes, row, list(map(jnp.add, chunk(changes, row), parts)))

        return meet_all(add_part, changes), None

    def rotate() -> Any:
        first = shifted(schedule.shards, of_keys, schedule.shifts[0])
        return schedule.join(schedule.rotate(visit, schedule.cut(changes), first, inputs)[0])

    def share_of_sinks(sinks: jax.Array) -> State:
        no_out, no_lse = (jnp.zeros_like(each) for each in (state.out, state.lse))
        by_row = no_lse + sinks[..., None, :]
        if (lengths := schedule.own_lengths(inputs.query_lengths)) is not None:
            is_live = indices(by_row.shape[-2], lengths.ndim + 1) < lengths[..., None]
            by_row = jnp.where(is_live[..., None], by_row, lax.stop_gradient(by_row))
        return share_of(Residuals(no_out, by_row, no_lse), state)

    changes = [_zeros_like(each, each.dtype) for each in (state.out, state.lse)]
    if "sinks" in moving:
        of_sinks = tangents_of(share_of_sinks, [inputs.sinks], [moving["sinks"]])
        changes = [one.astype(like.dtype) for one, like in zip(of_sinks, changes, strict=True)]
    if of_queries or of_keys or others:
        changes = schedule.shards.with_axis_bound(rotate)
    return [changes[0].astype(schedule.options.out_dtype), *changes]


def _pull_back(
    schedule: Schedule, wanted: Sequence[str], residuals: Any, cotangents: Sequence[Any]
) -> Arrays:
    (inputs, state), (dout, wide_dout, dlse) = residuals, cotangents
    if wide_dout is not None:
        dout = wide_dout if dout is None else wide_dout + dout.astype(wide_dout.dtype)
    if dout is None:
        dout = _zeros_like(state.out, schedule.options.out_dtype)
    names = tuple(name for name in wanted if name != "sinks")
    arrays = inputs.differentiable
    shapes = {name: arrays[name].shape[: schedule.axis] for name in names}
    request = Request.for_shapes(schedule.options, shapes, is_part=True)
    dtype = working_dtype(inputs.query.dtype)

    def zeros(*kinds: str) -> Arrays:
        return {name: _zeros_like(arrays[name], dtype) for name in names if name in kinds}

    def add_part(saved: Any, accums: Any, own: Inputs, row: jax.Array, column: jax.Array) -> Any:
        operands = Cotangents(own, *chunk(saved, row))
        results = backward(operands, request, schedule.axis, schedule.implementation)
        parts = dict(zip(names + request.row_sums, results, strict=True))
        of_queries, of_keys, others = accums

        def plus_parts(accums: Arrays) -> Arrays:
            return {
                name: each + summed_to(parts[name], jax.typeof(each))
                for name, each in accums.items()
            }

        return (
            with_chunk(of_queries, row, plus_parts(chunk(of_queries, row))),
            with_chunk(of_keys, column, plus_parts(chunk(of_keys, column))),
            plus_parts(others),
        )

    def visit(meet: Callable[..., Any], accums: Any, _: Any, meet_all: Callable[..., Any]) -> Any:
        # dK and dV follow a step behind the keys, and so travel while this step computes.
        of_queries, added, others = meet_all(meet, (accums[0], no_keys, accums[1]))
        return (of_queries, others), added

    def rotate(dlse: jax.Array | None) -> Arrays:
        meet = functools.partial(add_part, schedule.cut((state, dout, dlse)))
        (of_queries, others), of_keys = schedule.rotate(
            functools.partial(visit, meet), (no_rows, of_all), no_keys, inputs
        )
        of_keys = shifted(schedule.shards, of_keys, -schedule.shifts[-1])
        return schedule.join(of_queries | of_keys) | others

    of_rows = zeros("query") | dict.fromkeys(request.row_sums, _zeros_like(state.lse, jnp.float32))
    of_all = zeros("scale", "slopes") | {
        name: _zeros_like(arrays[name], captured_dtype(arrays[name].dtype))
        for name in map(captured_name, request.captured)
    }
    no_rows, no_keys = schedule.cut((of_rows, zeros("key", "value")))
    accums = schedule.shards.with_axis_bound(lambda: rotate(dlse)) if names else {}
    lengths = schedule.own_lengths(inputs.query_lengths)
    whole = Cotangents(inputs._replace(query_lengths=lengths), state, dout, dlse)
    if request.corrects_delta:
        corrected = corrected_dlse(whole, accums)
        accums = schedule.shards.with_axis_bound(lambda: rotate(corrected))
    if "sinks" in wanted:
        accums["sinks"] = sink_terms(whole).sum(-2)
    if "slopes" in wanted:
        accums["slopes"] += summed_to(slope_correction(whole, accums), jax.typeof(accums["slopes"]))
    return {name: summed_to(accums[name], jax.typeof(arrays[name])) for name in wanted}


_attend.defjvp(_jvp, symbolic_zeros=True)
