"""Which axes of an operation's inputs hold tokens and heads, for code that shards them."""

import dataclasses
import functools
from typing import Any

import jax

from jax_fmha._problem import Blocks, Inputs


@dataclasses.dataclass(frozen=True)
class Axes:
    """They count from the end. None is an axis that the array lacks, or broadcasts along."""

    rows: int | None = None  # The query tokens.
    keys: int | None = None  # In a dense call.
    group: int | None = None  # The query heads that share a KV head.

    @property
    def tokens(self) -> int | None:
        """The one along which context parallelism shards it."""
        return self.keys if self.rows is None else self.rows

    def spanned_by(self, array: jax.Array) -> "Axes":
        axes = dataclasses.astuple(self)
        return Axes(*(None if each is None or array.shape[each] == 1 else each for each in axes))


OUT, LSE, OF_HEADS = Axes(rows=-3, group=-2), Axes(rows=-2, group=-1), Axes(group=-1)

_OF_INPUTS = {
    "query": OUT,
    "query_scales": LSE,
    "key_indices": Axes(rows=-2),
    "dropout_seeds": Axes(group=-2),
    **dict.fromkeys(("key", "value"), Axes(keys=-2)),
    **dict.fromkeys(("key_segments", "key_scales", "value_scales"), Axes(keys=-1)),
    **dict.fromkeys(("query_segments", "range_starts", "range_ends"), Axes(rows=-1)),
    **dict.fromkeys(("mask", "bias"), Axes(rows=-2, keys=-1, group=-3)),
    **dict.fromkeys(("slopes", "sinks", "head_index", "out_scales"), OF_HEADS),
}
_MAY_BROADCAST = ("mask", "bias", "query_scales", "key_scales", "value_scales")


def axes_of(inputs: Inputs) -> Any:
    """`Inputs` with `Axes` in place of each array."""

    def own(name: str, array: jax.Array) -> Axes:
        axes = _OF_INPUTS.get(name, Axes())
        spanned = axes.spanned_by(array)
        return spanned if name in _MAY_BROADCAST else dataclasses.replace(axes, group=spanned.group)

    fields = {
        name: jax.tree.map(functools.partial(own, name), field)
        for name, field in inputs._asdict().items()
    }
    if (blocks := inputs.mask_blocks) is not None:  # Their tokens are never sharded.
        of_blocks: Any = map(Axes.spanned_by, (Axes(group=-3), Axes(group=-4)), blocks)
        fields["mask_blocks"] = Blocks(*of_blocks)
    return Inputs(**fields)
