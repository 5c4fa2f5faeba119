"""Which chunks meet at each step of a ring, and the loop over those steps.

A shard's chunks are kept stacked on axis 0. At shift `s`, device `r` has the keys of shard `r - s`,
and each of its chunks of queries, a row, may meet each chunk of those, a column.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_fmha._integers import is_symbolic
from jax_fmha._jax.operation import Implementation
from jax_fmha._parallel.collectives import gathered, shifted, shifted_beside
from jax_fmha._parallel.parts import may_see_a_key, part_of
from jax_fmha._parallel.shards import Shards
from jax_fmha._problem import Inputs, Options

STAYING = ("query", "query_scales", "query_segments", "range_starts", "range_ends")
TRAVELLING = ("key", "value")
# These are small. As transfers of their own they would take the keys' place beside the kernel.
_GATHERED = ("key_scales", "value_scales", "key_segments")


@dataclasses.dataclass(frozen=True)
class Steps:
    """What follows from the sizes and the window."""

    shards: Shards
    chunk_queries: int
    chunk_keys: int
    left: int | None  # None beside global keys too.
    right: int | None

    def first_tokens(self, rank: Any, shift: Any, row: Any, column: Any) -> tuple[Any, Any]:
        """Of the chunks of queries and of keys."""
        shards = self.shards
        return (
            shards.chunk_of(rank, row) * self.chunk_queries,
            shards.chunk_of((rank - shift) % shards.size, column) * self.chunk_keys,
        )

    def is_in_window(self, first_row: Any, first_key: Any) -> Any:
        position, far = first_row - first_key, 10**9
        left, right = (far if side is None else min(side, far) for side in (self.left, self.right))
        return (position - left < self.chunk_keys) & (position + right > -self.chunk_queries)

    @functools.cached_property
    def visible(self) -> dict[tuple[int, ...], np.ndarray[Any, Any]]:
        """For each row and column: at which shifts any device sees something."""
        ranks = np.arange(self.shards.size)
        pairs = itertools.product(range(self.shards.chunks), repeat=2)
        if is_symbolic(self.chunk_queries, self.chunk_keys):
            if self.chunk_queries != self.chunk_keys:
                return dict.fromkeys(pairs, np.ones(self.shards.size, bool))
            # A window reaches over the most chunks when they are shortest.
            return dataclasses.replace(self, chunk_queries=1, chunk_keys=1).visible
        return {
            pair: self.is_in_window(*self.first_tokens(ranks[:, None], ranks, *pair)).any(0)
            for pair in pairs
        }

    @functools.cached_property
    def shifts(self) -> range:
        """The shortest run that has all the work. With a window, keys need not go all the way."""
        size = self.shards.size
        needed = np.flatnonzero(np.any(list(self.visible.values()), 0) | (np.arange(size) == 0))
        gaps = np.diff(needed, append=size)
        widest = len(gaps) - 1 - int(gaps[::-1].argmax())
        last = int(needed[widest])
        return range(last + int(gaps[widest]) - size, last + 1)


def chunk(stacks: Any, index: jax.Array) -> Any:
    return jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, index, 0, False), stacks)


def with_chunk(stacks: Any, index: jax.Array, chunks: Any) -> Any:
    return jax.tree.map(
        lambda *pair: lax.dynamic_update_index_in_dim(*pair, index, 0), stacks, chunks
    )


@dataclasses.dataclass(frozen=True)
class Schedule(Steps):
    options: Options
    axis: int  # Of tokens.
    implementation: Implementation

    def cut(self, arrays: Any) -> Any:
        def chunks_of(array: jax.Array) -> list[jax.Array]:
            count = self.shards.chunks
            # Only scales can be one for several chunks.
            return [array] * count if array.shape[self.axis] == 1 else split(array, count)

        split = functools.partial(jnp.split, axis=self.axis)
        return jax.tree.map(lambda array: jnp.stack(chunks_of(array)), arrays)

    def join(self, stacks: Any) -> Any:
        return jax.tree.map(lambda stack: jnp.concatenate(jnp.unstack(stack), self.axis), stacks)

    def own_lengths(self, lengths: jax.Array | None) -> jax.Array | None:
        """How many of this device's rows, which rise in position, lie within `query_lengths`."""
        if lengths is None:
            return None
        rank = self.shards.with_axis_bound(lambda: self.shards.rank)
        firsts = (self.first_tokens(rank, 0, row, 0)[0] for row in range(self.shards.chunks))
        counts = (jnp.clip(lengths, each, each + self.chunk_queries) - each for each in firsts)
        return functools.reduce(jnp.add, counts)

    def rotate(self, visit: Callable[..., Any], carry: Any, sent: Any, inputs: Inputs) -> Any:
        """At each shift, `carry, added = visit(carry, sent, meet_all)`. Gives `carry` and `sent`.

        `sent` travels with the keys, and then gains `added`, unless that is None. So no transfer
        waits for `visit`. `meet_all(meet, accums)` calls `meet(accums, inputs, row, column)` for
        the chunks that see each other.
        """
        queries, keys, of_keys = (
            self.cut({name: getattr(inputs, name) for name in names})
            for names in (STAYING, TRAVELLING, _GATHERED)
        )
        of_keys = jax.tree.map(lambda stack: gathered(self.shards, stack, -stack.ndim), of_keys)
        inputs = inputs._replace(**dict.fromkeys([*queries, *keys, *of_keys, "sinks"]))  # type: ignore[arg-type]

        def step(state: Any, shift: Any, is_last: bool = False) -> tuple[Any, None]:
            carry, sent, keys = state
            meet_all = functools.partial(self._meet_all, inputs, (queries, keys, of_keys), shift)
            (sent, keys), (carry, added) = shifted_beside(
                self.shards, (sent, None if is_last else keys), visit(carry, sent, meet_all)
            )
            return (
                carry,
                sent if added is None else jax.tree.map(jnp.add, sent, added),
                keys,
            ), None

        state = carry, sent, shifted(self.shards, keys, self.shifts[0])
        if len(self.shifts) > 1:
            state, _ = lax.scan(step, state, np.array(self.shifts[:-1], np.int32))
        return step(state, self.shifts[-1], is_last=True)[0][:2]

    def _meet_all(
        self,
        inputs: Inputs,
        stacks: Any,
        shift: Any,
        meet: Callable[..., Any],
        accums: Any,
    ) -> Any:
        def unless_hidden(accums: Any, pair: Any) -> tuple[Any, None]:
            (row, column), (queries, keys, of_keys), shards = pair, stacks, self.shards
            firsts = self.first_tokens(shards.rank, shift, row, column)
            among_all = (shards.rank - shift) % shards.size * shards.chunks + column

            def part() -> Inputs:
                """The branch cuts its own chunks, so a hidden step copies none."""
                chunks = chunk(queries, row) | chunk(keys, column) | chunk(of_keys, among_all)
                return part_of(inputs._replace(**chunks), self.options, *firsts)

            def attend(accums: Any) -> Any:
                return meet(accums, part(), *pair)

            is_visible = self.is_in_window(*firsts) & may_see_a_key(part(), self.options)
            return lax.cond(is_visible, attend, lambda accums: accums, accums), None

        pairs = np.array(
            [pair for pair, at_shift in self.visible.items() if at_shift.any()], np.int32
        )
        if 0 in (len(pairs), self.chunk_queries, self.chunk_keys):
            return accums
        if len(pairs) == 1:
            return unless_hidden(accums, tuple(pairs[0]))[0]
        return lax.scan(unless_hidden, accums, tuple(pairs.T))[0]
