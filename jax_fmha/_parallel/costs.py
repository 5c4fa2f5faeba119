"""The work and the traffic of each strategy, and the choice of "auto"."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

from jax_fmha._parallel.all_to_all import HeadSplit
from jax_fmha._parallel.ring_schedule import Steps

Strategy = Literal["ring", "all_gather", "all_to_all"]
# A tie goes to the earlier. The ring's transfers overlap its kernels, and it holds the fewest keys.
STRATEGIES: tuple[Strategy, ...] = ("ring", "all_gather", "all_to_all")

_SUM_BYTES = 4  # dK and dV are added up in float32.
_MAX_IMBALANCE = 1.25  # The busiest device's work over the mean. Causality on two gives 1.5.


@dataclasses.dataclass(frozen=True)
class Costs:
    """For one batch element. Of the masks, it knows only causality and the window."""

    steps: Steps
    key_heads: int
    group_heads: int
    head_size: int
    value_size: int
    query_itemsize: int = 2
    key_itemsize: int = 2
    out_itemsize: int = 2
    first_query_position: int = 0

    @property
    def head_split(self) -> HeadSplit | None:
        return HeadSplit.among(self.steps.shards.size, self.key_heads, self.group_heads)

    def bytes_sent(self, strategy: Strategy, *, is_backward: bool = False) -> int:
        """By each device, in one pass."""
        steps, devices = self.steps, self.steps.shards.size
        rows, keys = (steps.shards.chunks * x for x in (steps.chunk_queries, steps.chunk_keys))
        of_keys = keys * self.key_heads * (self.head_size + self.value_size)
        if strategy == "all_to_all":  # The gradients retrace the forward pass's steps.
            assert self.head_split is not None
            row = self.head_size * self.query_itemsize + self.value_size * self.out_itemsize
            held = rows * self.key_heads * self.group_heads * row
            held += of_keys * self.head_split.of_groups * self.key_itemsize
            return held * (devices - 1) // devices
        key_hops = gradient_hops = devices - 1
        if strategy == "ring":
            first, last = (steps.shifts[end] % devices != 0 for end in (0, -1))
            key_hops, gradient_hops = first + len(steps.shifts) - 1, len(steps.shifts) + last
        return of_keys * (key_hops * self.key_itemsize + is_backward * gradient_hops * _SUM_BYTES)

    def pairs_of(self, shard: int) -> int:
        """That its rows see, in one head."""
        steps, shards = self.steps, self.steps.shards
        keys = shards.size * shards.chunks * steps.chunk_keys

        def before(position: int) -> int:
            """The sum of `clip(p, 0, keys)` over all `p` below `position`."""
            within = min(max(position, 0), keys)
            return within * (within - 1) // 2 + max(position - keys, 0) * keys

        def left_of(first: int) -> int:
            return before(first + steps.chunk_queries) - before(first)

        pairs = 0
        for half in range(shards.chunks):
            first = shards.chunk_of(shard, half) * steps.chunk_queries + self.first_query_position
            all_pairs = steps.chunk_queries * keys
            pairs += all_pairs if steps.right is None else left_of(first + steps.right + 1)
            pairs -= 0 if steps.left is None else left_of(first - steps.left)
        return pairs

    def is_balanced(self, strategy: Strategy) -> bool:
        pairs = list(map(self.pairs_of, range(self.steps.shards.size)))
        return strategy == "all_to_all" or max(pairs) * len(pairs) <= _MAX_IMBALANCE * sum(pairs)

    def cheapest(self, strategies: Sequence[Strategy]) -> Strategy:
        """Whether a call will be differentiated is not known, so only the forward pass counts."""
        fitting = [each for each in strategies if each != "all_to_all" or self.head_split]
        return min(fitting, key=lambda each: (not self.is_balanced(each), self.bytes_sent(each)))
