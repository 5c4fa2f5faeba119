"""The operations' operands and options after they are checked, as every back end takes them."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Packing = Literal["stacked", "grouped", "key_value", "latent"] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scales:
    """What an 8-bit array stands to be multiplied by. A single block covers all tokens."""

    values: jax.Array
    block_tokens: int = dataclasses.field(metadata={"static": True})


class Inputs(NamedTuple):
    """`*b` is the batch axes, with the KV heads last. An array may have size 1 along any of them.

    `G` is the number of query heads that share a KV head (GQA). A ragged (varlen) batch element
    holds `Q` sequences and has both offsets. One with a paged KV cache has a table, lengths, and
    query offsets unless `Q` is 1.
    """

    query: jax.Array  # [*b, T, G, D]
    key: jax.Array  # [*b, S, D], or with a table [*b, P, page, D]
    value: jax.Array  # [*b, S, Dv]
    query_lengths: jax.Array | None = None  # int32[*b]
    key_lengths: jax.Array | None = None  # int32[*b]
    first_query_position: jax.Array | None = None  # int32[*b]; replaces the option.
    scale: jax.Array | None = None  # float[*b]; replaces the option.
    query_offsets: jax.Array | None = None  # int32[*b, Q + 1]
    key_offsets: jax.Array | None = None  # int32[*b, Q + 1]
    page_table: jax.Array | None = None  # int32[*b, Q, M]
    page_lengths: jax.Array | None = None  # int32[*b, Q]

    query_segments: jax.Array | None = None  # int32[*b, T]
    key_segments: jax.Array | None = None  # int32[*b, S]
    range_starts: jax.Array | None = None  # int32[*b, T]
    range_ends: jax.Array | None = None  # int32[*b, T]
    global_keys: jax.Array | None = None  # int32[*b, Q]
    # These two may also have size 1 along G, T and S. A mask that is not dense is [*b, 1, T, W].
    mask: jax.Array | None = None  # bool[*b, G, T, S]
    bias: jax.Array | None = None  # float[*b, G, T, S]
    slopes: jax.Array | None = None  # float[*b, G]
    sinks: jax.Array | None = None  # float[*b, G]
    dropout_seeds: jax.Array | None = None  # uint32[*b, G, 2]

    query_scales: Scales | None = None  # float32[*b, blocks, G]
    key_scales: Scales | None = None  # float32[*b, blocks]
    value_scales: Scales | None = None  # float32[*b, blocks]
    out_scales: jax.Array | None = None  # float32[*b, G]; they divide an FP8 output.

    # [*b, S, slots, D]: what key and value, and maybe query, were cut from. The kernels read this
    # in their place, so XLA drops the cuts, and gradients still flow through them.
    packed: jax.Array | None = None

    @property
    def is_dense(self) -> bool:
        return self.query_offsets is None and self.page_table is None

    @property
    def has_8_bit_keys(self) -> bool:
        """Then the values have 8 bits too, and the queries may."""
        return self.key.dtype.itemsize == 1

    @property
    def has_row_masks(self) -> bool:
        """Whether rows differ in more than their positions."""
        return any(
            each is not None
            for each in (self.query_segments, self.range_starts, self.global_keys, self.mask)
        )

    @property
    def confines_nan(self) -> bool:
        """Whether rows and keys may lie side by side that must not spoil each other."""
        return not self.is_dense or self.has_row_masks or self.bias is not None

    @property
    def sequences(self) -> int:
        return 1 if self.query_offsets is None else self.query_offsets.shape[-1] - 1

    @property
    def keys(self) -> int:
        """The most that a sequence can have."""
        return self.key.shape[-2] * (1 if self.page_table is None else self.page_table.shape[-1])

    @property
    def batch_rank(self) -> int:
        return self.query.ndim - 3

    @property
    def batch_shape(self) -> tuple[int, ...]:
        shapes = (array.shape[: self.batch_rank] for array in jax.tree.leaves(self))
        return np.broadcast_shapes(*shapes)


class Residuals(NamedTuple):
    """The forward pass's results, and what their rounding lost, which gradients would magnify."""

    out: jax.Array  # [*b, T, G, Dv]
    lse: jax.Array  # float32[*b, T, G]
    lse_low: jax.Array  # The same. It is all of log(sum) where the row max is -1e9.
    out_low: jax.Array | None = None  # In bfloat16, beside an output of 16 bits.


@dataclasses.dataclass(frozen=True)
class Dropout:
    rate: float
    is_broadcast: bool

    @property
    def threshold(self) -> int:
        """A pair is kept if its random 16-bit number is below this."""
        return min(round((1 - self.rate) * 2**16), 2**16 - 1)

    @property
    def factor(self) -> float:
        return 0.0 if self.rate == 1 else 1 / (1 - self.rate)


@dataclasses.dataclass(frozen=True)
class ScoreMod:
    """The static options that change scores. Those that are arrays are in `Inputs`."""

    soft_cap: float | None = None

    @property
    def is_identity(self) -> bool:
        return self == ScoreMod()


@dataclasses.dataclass(frozen=True)
class Options:
    """A query at position `p` sees the keys from `p - left` to `p + right`. None is no bound."""

    left: int | None
    right: int | None
    first_query_position: int
    scale: float
    out_dtype: np.dtype[np.generic]
    reproducible: bool
    pages_have_heads_first: bool  # In memory.
    score_mod: ScoreMod = ScoreMod()
    dropout: Dropout | None = None
    packing: Packing = None
    latent_value_size: int | None = None  # MLA: the values are so many first columns of the keys.
    has_low_parts: bool = False  # Then the results are all of `Residuals`.

    @property
    def has_out_low(self) -> bool:
        return self.has_low_parts and self.out_dtype.itemsize == 2

    def value_size(self, inputs: Inputs) -> int:
        return inputs.value.shape[-1] if self.latent_value_size is None else self.latent_value_size


ROW_SUMS = ("logit_sums", "distances")
"""What corrects the slopes' gradient: `SlopeTerms` in cc/core/problem/backward_problem.h."""


class Cotangents(NamedTuple):
    inputs: Inputs
    saved: Residuals
    dout: jax.Array
    dlse: jax.Array | None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        rank = self.inputs.batch_rank
        return np.broadcast_shapes(*(array.shape[:rank] for array in jax.tree.leaves(self)))


@dataclasses.dataclass(frozen=True)
class Request:
    """Which gradients are needed."""

    options: Options
    names: tuple[str, ...]  # Fields of `Inputs`.
    bias_summed_axes: tuple[int, ...]  # Batch axes, counted from the last.
    is_part: bool = False  # Then the residuals are of more keys than the inputs hold.

    @property
    def row_sums(self) -> tuple[str, ...]:
        """Further results. The slopes' correction needs those of all parts."""
        return ROW_SUMS if self.is_part and "slopes" in self.names else ()

    def bias_gradient_shape(self, operands: Cotangents) -> tuple[int, ...]:
        assert operands.inputs.bias is not None
        batch = list(operands.batch_shape)
        for axis in self.bias_summed_axes:
            batch[axis] = 1
        return (*batch, *operands.inputs.bias.shape[-3:])


class Parts(NamedTuple):
    """One array of `P` parts, or several arrays of one part each."""

    outs: tuple[jax.Array, ...]  # [*b, P, D]
    lses: tuple[jax.Array, ...]  # [*b, P]; none for a plain sum.
    offsets: jax.Array | None = None  # int32[*b, R + 1]; without them R is 1.
    where: jax.Array | None = None  # bool[*b, 1]; false keeps the first part.

    @property
    def batch_shape(self) -> tuple[int, ...]:
        rank = self.outs[0].ndim - 2
        return np.broadcast_shapes(*(array.shape[:rank] for array in jax.tree.leaves(self)))

    @property
    def groups(self) -> int:
        return 1 if self.offsets is None else self.offsets.shape[-1] - 1

    def spanning(self, array: jax.Array) -> jax.Array:
        return jnp.broadcast_to(array, self.batch_shape + array.shape[len(self.batch_shape) :])


@dataclasses.dataclass(frozen=True)
class MergeOptions:
    inner_rank: int  # The last batch axes, which lie inside the parts in memory.
    out_dtype: np.dtype[Any]
    in_place: bool = False


def working_dtype(dtype: DTypeLike) -> np.dtype[np.generic]:
    """What sums of `dtype` are kept in."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
