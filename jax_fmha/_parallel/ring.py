"""Ring attention and its derivatives, made of those of attention and `ppermute`.

A shard is one or two chunks of tokens, which are kept stacked on axis 0. At shift `s`, device `r`
has the keys of shard `r - s`, and each of its chunks of queries may meet each chunk of those.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxpr_as_fun

from jax_fmha._integers import is_symbolic
from jax_fmha._jax.derivatives import summed_to, tangents_of
from jax_fmha._jax.linear_call import linear_call
from jax_fmha._jax.operation import Implementation
from jax_fmha._ops.attention_derivatives import RESIDUAL_NAME
from jax_fmha._ops.backward import backward
from jax_fmha._ops.forward import forward
from jax_fmha._ops.row_gradients import corrected_dlse, sink_terms, slope_correction
from jax_fmha._ops.tangent import Tangents, part_tangent
from jax_fmha._problem import (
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

Arrays = dict[str, jax.Array]
State = tuple[jax.Array, jax.Array]
_STAYING = ("query", "query_segments")
_TRAVELLING = ("key", "value", "key_segments")


@dataclasses.dataclass(frozen=True)
class Ring:
    axis_name: Hashable
    size: int
    is_zigzag: bool

    def chunk_of(self, shard: Any, half: Any) -> Any:
        return shard + half * (2 * self.size - 1 - 2 * shard)

    def shifted(self, arrays: Any, shift: int) -> Any:
        pairs = [(rank, (rank + shift) % self.size) for rank in range(self.size)]
        return lax.ppermute(arrays, self.axis_name, pairs) if shift % self.size else arrays

    def with_axis_bound(self, function: Callable[[], Any]) -> Any:
        """Unlike shard_map, vmap does not bind its axis while a custom derivative is traced."""
        if (
            not isinstance(self.axis_name, tuple)
            and self.axis_name not in jax.sharding.get_abstract_mesh().manual_axes
        ):
            axes = [(self.axis_name, self.size)]
            # The jit keeps the collectives from being traced again, without the axis.
            jaxpr, shapes = jax.make_jaxpr(jax.jit(function), axis_env=axes, return_shape=True)()
            return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)())
        return function()

    def __call__(
        self, inputs: Inputs, options: Options, batch_rank: int, implementation: Implementation
    ) -> list[jax.Array]:
        """Stands in for the forward operation."""
        # Outside the custom derivative, so that replicated inputs get their gradients summed.
        leaves, tree = jax.tree.flatten(inputs)
        inputs = jax.tree.unflatten(
            tree, vary_together(*leaves, lax.axis_index(self.axis_name))[:-1]
        )
        tokens = (each // (1 + self.is_zigzag) for each in (inputs.query.shape[-3], inputs.keys))
        own = dataclasses.replace(options, has_max_logit=False)
        schedule = _Schedule(self, own, batch_rank, implementation, *tokens)
        out, whole, max_logit = _attend(schedule, options.has_max_logit, inputs)
        return [out, whole.lse, *lax.pmax(lax.stop_gradient(max_logit), self.axis_name)]


def _chunk(stacks: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, index, 0, False), stacks)


def _with_chunk(stacks: Any, index: jax.Array, chunks: Any) -> Any:
    return jax.tree.map(
        lambda *pair: lax.dynamic_update_index_in_dim(*pair, index, 0), stacks, chunks
    )


@dataclasses.dataclass(frozen=True)
class _Schedule:
    ring: Ring
    options: Options
    axis: int  # Of tokens.
    implementation: Implementation
    chunk_queries: int
    chunk_keys: int

    def cut(self, arrays: Any) -> Any:
        count = 1 + self.ring.is_zigzag
        return jax.tree.map(lambda array: jnp.stack(jnp.split(array, count, self.axis)), arrays)

    def join(self, stacks: Any) -> Any:
        return jax.tree.map(lambda stack: jnp.concatenate(jnp.unstack(stack), self.axis), stacks)

    def first_key(self, rank: Any, shift: Any, column: Any) -> Any:
        return self.ring.chunk_of((rank - shift) % self.ring.size, column) * self.chunk_keys

    def place(self, rank: Any, shift: Any, row: Any, column: Any) -> tuple[Any, Any]:
        """The first query's position among the chunk's keys, and whether the window spares any."""
        first_key = self.first_key(rank, shift, column)
        position = self.ring.chunk_of(rank, row) * self.chunk_queries - first_key
        far = 10**9
        left, right = (
            far if side is None else min(side, far)
            for side in (self.options.left, self.options.right)
        )
        return position, (position - left < self.chunk_keys) & (
            position + right > -self.chunk_queries
        )

    @functools.cached_property
    def visible(self) -> dict[tuple[int, ...], np.ndarray[Any, Any]]:
        """For each row and column: at which shifts any device sees something."""
        ranks = np.arange(self.ring.size)
        pairs = itertools.product(range(1 + self.ring.is_zigzag), repeat=2)
        if is_symbolic(self.chunk_queries, self.chunk_keys):
            if self.chunk_queries != self.chunk_keys:
                return dict.fromkeys(pairs, np.ones(self.ring.size, bool))
            # A window reaches over the most chunks when they are shortest.
            return dataclasses.replace(self, chunk_queries=1, chunk_keys=1).visible
        return {pair: self.place(ranks[:, None], ranks, *pair)[1].any(0) for pair in pairs}

    @functools.cached_property
    def shifts(self) -> range:
        """The shortest run that has all the work. With a window, keys need not go all the way."""
        size = self.ring.size
        needed = np.flatnonzero(np.any(list(self.visible.values()), 0) | (np.arange(size) == 0))
        gaps = np.diff(needed, append=size)
        widest = len(gaps) - 1 - int(gaps[::-1].argmax())
        last = int(needed[widest])
        return range(last + int(gaps[widest]) - size, last + 1)

    def rotate(self, visit: Callable[..., Any], carry: Any, inputs: Inputs) -> Any:
        """Calls `visit(carry, meet_all)` at each shift. No transfer of keys waits for it.

        `meet_all(meet, accums)` calls `meet(accums, inputs, row, column)` for the chunks that see
        each other.
        """
        queries, keys = (
            self.cut({name: getattr(inputs, name) for name in names})
            for names in (_STAYING, _TRAVELLING)
        )
        # Each device may have scales of its own, which are the same for all its chunks.
        for name in ("key_scales", "value_scales"):
            keys[name] = jax.tree.map(
                lambda each: jnp.stack([each] * len(keys["key"])), getattr(inputs, name)
            )
        inputs = inputs._replace(**dict.fromkeys([*queries, *keys, "sinks"]))  # type: ignore[arg-type]

        def step(both: Any, shift: Any, distance: int = 1) -> tuple[Any, None]:
            carry, keys = both
            following = self.ring.shifted(keys, distance)
            meet_all = functools.partial(self._meet_all, inputs, queries, keys, shift)
            return (visit(carry, meet_all), following), None

        both = carry, self.ring.shifted(keys, self.shifts[0])
        if len(self.shifts) > 1:
            both, _ = lax.scan(step, both, np.array(self.shifts[:-1], np.int32))
        return step(both, self.shifts[-1], 0)[0][0]

    def _meet_all(
        self,
        inputs: Inputs,
        queries: Any,
        keys: Any,
        shift: Any,
        meet: Callable[..., Any],
        accums: Any,
    ) -> Any:
        def unless_hidden(accums: Any, pair: Any) -> tuple[Any, None]:
            row, column = pair
            rank = lax.axis_index(self.ring.axis_name)
            position, is_visible = self.place(rank, shift, row, column)
            if queries["query_segments"] is not None:
                ids = _chunk(queries["query_segments"], row), _chunk(keys["key_segments"], column)
                lows, highs = [each.min(-1) for each in ids], [each.max(-1) for each in ids]
                is_visible &= (jnp.maximum(*lows) <= jnp.minimum(*highs)).any()

            def attend(accums: Any) -> Any:
                chunks = _chunk(queries, row) | _chunk(keys, column)
                chunks["first_query_position"] = position.reshape([1] * self.axis)
                if self.options.has_functions:
                    first_key = self.first_key(rank, shift, column)
                    chunks["first_key_position"] = first_key.reshape([1] * self.axis)
                return meet(accums, inputs._replace(**chunks), *pair)

            return lax.cond(is_visible, attend, lambda accums: accums, accums), None

        pairs = np.array(
            [pair for pair, at_shift in self.visible.items() if at_shift.any()], np.int32
        )
        if 0 in (len(pairs), self.chunk_queries, self.chunk_keys):
            return accums
        if len(pairs) == 1:
            return unless_hidden(accums, tuple(pairs[0]))[0]
        return lax.scan(unless_hidden, accums, tuple(pairs.T))[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _attend(
    schedule: _Schedule, has_max_logit: bool, inputs: Inputs
) -> tuple[jax.Array, Residuals, list[jax.Array]]:
    """The rounded output is a result of its own, so that its cotangent stays narrow."""
    whole, max_logit = _unrounded(schedule, has_max_logit, inputs)
    return whole.out.astype(schedule.options.out_dtype), whole, max_logit


def _unrounded(
    schedule: _Schedule, has_max_logit: bool, inputs: Inputs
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
        merged = combine_two(_chunk(states, row), Residuals(*part))
        return _with_chunk(states, row, merged), list(map(jnp.maximum, largest, max_logit))

    def visit(so_far: Any, meet_all: Callable[..., Any]) -> Any:
        return meet_all(merge_part, so_far)

    # A sink is a state of its own, and so counts once.
    zeros = _zeros_like(inputs.query, dtype).sum(-1)
    lse = zeros + (-jnp.inf if inputs.sinks is None else inputs.sinks[..., None, :])
    out = jnp.broadcast_to(zeros[..., None], (*zeros.shape, inputs.value.shape[-1]))
    empty = schedule.cut(Residuals(out, lse, zeros))
    lowest = [zeros.sum(-2).astype(jnp.float32) - jnp.inf] * has_max_logit
    states, max_logit = schedule.rotate(visit, (empty, lowest), inputs)
    out, lse, lse_low, _ = schedule.join(states)
    # An empty sum, so that vmap maps both: a shared lse's cotangent would count once per example.
    return Residuals(out, *split_sum(lse + out[..., :0].sum(-1), lse_low)), max_logit


def _zeros_like(array: jax.Array, dtype: Any) -> jax.Array:
    return vary_together(jnp.zeros_like(array, dtype), array)[0]


def _jvp(
    schedule: _Schedule, has_max_logit: bool, primals: tuple[Inputs], tangents: tuple[Inputs]
) -> tuple[Any, Any]:
    """JAX's own transpose of the ring would keep every shard's keys on every device."""
    (inputs,) = primals
    _, whole, max_logit = schedule.ring.with_axis_bound(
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


def _push_forward(schedule: _Schedule, residuals: Any, moving: Arrays) -> list[jax.Array]:
    inputs, state = residuals
    options = dataclasses.replace(schedule.options, out_dtype=state.out.dtype)
    saved = schedule.cut(state)
    of_queries, of_keys = (
        schedule.cut({name: moving[name] for name in names if name in moving})
        for names in (_STAYING, _TRAVELLING)
    )
    others = {name: moving[name] for name in moving if name not in (*of_queries, *of_keys, "sinks")}

    def visit(carry: Any, meet_all: Callable[..., Any]) -> Any:
        changes, of_keys = carry

        def add_part(changes: Any, own: Inputs, row: jax.Array, column: jax.Array) -> Any:
            own_moving = _chunk(of_queries, row) | _chunk(of_keys, column) | others
            operands = Tangents(own, _chunk(saved, row), own_moving)
            parts = part_tangent(operands, options, schedule.axis, schedule.implementation)
            return _with_chunk(changes, row, list(map(jnp.add, _chunk(changes, row), parts)))

        return meet_all(add_part, changes), schedule.ring.shifted(of_keys, 1)

    def rotate() -> Any:
        carry = schedule.cut(changes), schedule.ring.shifted(of_keys, schedule.shifts[0])
        return schedule.join(schedule.rotate(visit, carry, inputs)[0])

    def share_of_sinks(sinks: jax.Array) -> State:
        no_out, no_lse = (jnp.zeros_like(each) for each in (state.out, state.lse))
        return share_of(Residuals(no_out, no_lse + sinks[..., None, :], no_lse), state)

    changes = [_zeros_like(each, each.dtype) for each in (state.out, state.lse)]
    if "sinks" in moving:
        of_sinks = tangents_of(share_of_sinks, [inputs.sinks], [moving["sinks"]])
        changes = [one.astype(like.dtype) for one, like in zip(of_sinks, changes, strict=True)]
    if of_queries or of_keys or others:
        changes = schedule.ring.with_axis_bound(rotate)
    return [changes[0].astype(schedule.options.out_dtype), *changes]


def _pull_back(
    schedule: _Schedule, wanted: Sequence[str], residuals: Any, cotangents: Sequence[Any]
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
        operands = Cotangents(own, *_chunk(saved, row))
        results = backward(operands, request, schedule.axis, schedule.implementation)
        parts = dict(zip(names + request.row_sums, results, strict=True))
        of_queries, of_keys, others = accums

        def plus_parts(accums: Arrays) -> Arrays:
            return {
                name: each + summed_to(parts[name], jax.typeof(each))
                for name, each in accums.items()
            }

        return (
            _with_chunk(of_queries, row, plus_parts(_chunk(of_queries, row))),
            _with_chunk(of_keys, column, plus_parts(_chunk(of_keys, column))),
            plus_parts(others),
        )

    def visit(meet: Callable[..., Any], accums: Any, meet_all: Callable[..., Any]) -> Any:
        of_queries, of_keys, others = accums
        # dK and dV follow a step behind the keys, and so travel while this step computes.
        arriving = schedule.ring.shifted(of_keys, 1)
        of_queries, added, others = meet_all(meet, (of_queries, empty[1], others))
        return of_queries, jax.tree.map(jnp.add, arriving, added), others

    def rotate(dlse: jax.Array | None) -> Arrays:
        meet = functools.partial(add_part, schedule.cut((state, dout, dlse)))
        of_queries, of_keys, others = schedule.rotate(functools.partial(visit, meet), empty, inputs)
        of_keys = schedule.ring.shifted(of_keys, -schedule.shifts[-1])
        return schedule.join(of_queries | of_keys) | others

    of_rows = zeros("query") | dict.fromkeys(request.row_sums, _zeros_like(state.lse, jnp.float32))
    of_all = zeros("scale", "slopes") | {
        name: _zeros_like(arrays[name], captured_dtype(arrays[name].dtype))
        for name in map(captured_name, request.captured)
    }
    empty = *schedule.cut((of_rows, zeros("key", "value"))), of_all
    accums = schedule.ring.with_axis_bound(lambda: rotate(dlse)) if names else {}
    whole = Cotangents(inputs, state, dout, dlse)
    if request.corrects_delta:
        corrected = corrected_dlse(whole, accums)
        accums = schedule.ring.with_axis_bound(lambda: rotate(corrected))
    if "sinks" in wanted:
        accums["sinks"] = sink_terms(whole).sum(-2)
    if "slopes" in wanted:
        accums["slopes"] += summed_to(slope_correction(whole, accums), jax.typeof(accums["slopes"]))
    return {name: summed_to(accums[name], jax.typeof(arrays[name])) for name in wanted}


_attend.defjvp(_jvp, symbolic_zeros=True)
