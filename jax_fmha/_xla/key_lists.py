"""The keys that each row of a top-k call lists, and which of them it sees."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._integers import ceil_div, minimum
from jax_fmha._problem import Inputs, Options
from jax_fmha._xla import scores, visibility
from jax_fmha._xla.coordinates import Coordinates, coordinates_of
from jax_fmha._xla.visibility import Rows


class Lists(NamedTuple):
    """A call in which each query row is a batch element, since it has keys of its own.

    All arrays start with `[*b, T]` or `[*b, 1]`, and an element has one row. `inputs` lack the
    keys, the values and their scales.
    """

    inputs: Inputs
    rows: Rows
    places: Coordinates | None

    @classmethod
    def of(cls, inputs: Inputs, options: Options) -> "Lists":
        rank = inputs.batch_rank

        def own(tree: Any) -> Any:
            return jax.tree.map(lambda array: jnp.expand_dims(array, rank + 1), tree)

        def shared(tree: Any) -> Any:
            return jax.tree.map(lambda array: jnp.expand_dims(array, rank), tree)

        places = None
        if options.has_functions:
            batch, head, position, *_ = coordinates_of(inputs, options)
            places = Coordinates(own(batch), shared(head), own(position), own(position))
        names = "scale", "slopes", "sinks", "global_keys", "page_table"
        arrays = {name: getattr(inputs, name) for name in (*names, "score_arrays", "mask_arrays")}
        by_row = Inputs(
            own(inputs.query),
            None,  # type: ignore[arg-type]
            None,  # type: ignore[arg-type]
            key_indices=inputs.key_indices,
            mask=None if inputs.mask is None else own(jnp.swapaxes(inputs.mask, -3, -2)),
            **shared(arrays),
        )
        return cls(by_row, own(visibility.rows_of(inputs, options)), places)

    def columns(self, block_size: int, keys: int) -> jax.Array:
        """`int32[*b, T, L]`: the listed keys one by one. A negative one is none."""
        entries = self.inputs.key_indices
        assert entries is not None
        if block_size == 1:
            return entries
        is_block = (entries >= 0) & (entries < ceil_div(keys, block_size))
        inside = visibility.indices(minimum(block_size, keys), entries.ndim + 1)
        columns = jnp.where(is_block[..., None], entries[..., None] * block_size + inside, -1)
        return lax.collapse(columns, entries.ndim - 1)

    def places_of(self, columns: jax.Array) -> Coordinates | None:
        return None if self.places is None else self.places._replace(key=columns)

    def visible(self, options: Options, columns: jax.Array) -> jax.Array:
        """The columns, with -1 for those that are hidden from all the row's heads."""
        pairs = scores.visible_pairs(
            self.inputs, options, self.rows, columns[..., None, None, :], self.places_of(columns)
        )
        return jnp.where(pairs.any((-3, -2)), columns, -1)


def with_masks_in_lists(inputs: Inputs, options: Options) -> tuple[Inputs, Options]:
    """Takes the keys that masks hide off the lists, since the kernels know only the plain window.

    A mask_mod must not depend on the head.
    """
    if not options.has_row_masks(inputs):
        return inputs, options
    lists = Lists.of(inputs, options)
    inputs = inputs._replace(
        key_indices=lists.visible(options, lists.columns(options.block_size, inputs.keys)),
        range_starts=None,
        range_ends=None,
        global_keys=None,
        mask=None,
        mask_arrays=(),
    )
    if options.score_mod.function is None:
        inputs = inputs._replace(batch_index=None, head_index=None)
    return inputs, dataclasses.replace(options, left=None, right=None, mask_mod=None, block_size=1)
