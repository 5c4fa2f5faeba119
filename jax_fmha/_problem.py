"""The operations' operands and options after they are checked, as every back end takes them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fmha._graph import Graph, acts_as_bias, is_narrow_float
from jax_fmha._layouts import NHD, Layout
from jax_fmha._pytrees import exportable

Packing = Literal["stacked", "grouped", "key_value", "latent"] | None

ALL_TOKENS = 2**30
"""The `Scales.block_tokens` of a single block."""

COLLECTIVE_SMS = 4
"""The `Options.sm_margin` of a call that overlaps its own transfers."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scales:
    """What an 8-bit array stands to be multiplied by. A single block covers all tokens.

    With blocks of no tokens, there is one for each row of a pool, in the pool's shape.
    """

    values: jax.Array
    block_tokens: int = dataclasses.field(metadata={"static": True})


def is_by_row(scales: Scales | None) -> TypeGuard[Scales]:
    return scales is not None and scales.block_tokens == 0


@exportable
@dataclasses.dataclass(frozen=True)
class Rotary:
    """The tables of a rotary position embedding (RoPE), which turns a head's first `R` entries.

    Attributes:
      cos, sin: `[max positions, R / 2]`.
      interleaved: Whether neighbouring entries are paired, or else entry `i` with `i + R / 2`.
    """

    cos: Any
    sin: Any
    interleaved: bool = dataclasses.field(default=False, metadata={"static": True})


class NewTokens(NamedTuple):
    """What a step appends to the pools before it attends, one for each query token."""

    key: jax.Array  # [*b, T, D]
    value: jax.Array  # [*b, T, Dv]
    rotary: Rotary | None = None  # float32[*b, max positions, R / 2]; it turns the query too.
    positions: jax.Array | None = None  # int32[*b, T], unless they are the tokens' own.


class Blocks(NamedTuple):
    """A mask as blocks of 128 query rows by 128 keys. Indices clamp, so a size of 1 broadcasts.

    An entry of the table is 0 for a hidden block, 1 for a full one, and otherwise 2 more than the
    block's index in `words`. There the lowest bit is the first key. Padding pairs hold anything.
    """

    table: jax.Array  # int32[*b, G, query blocks, key blocks]
    words: jax.Array  # uint32[*b, G, C, rows, 4]; rows is min(T, 128), or 1 if all are alike.


class Inputs(NamedTuple):
    """`*b` is the batch axes, with the KV heads last. An array may have size 1 along any of them.

    `G` is the number of query heads that share a KV head (GQA). A ragged (varlen) batch element
    holds `Q` sequences and has both offsets. One with a paged KV cache has a table, lengths, and
    query offsets unless `Q` is 1.
    """

    query: jax.Array  # [*b, T, G, D]
    key: jax.Array  # [*b, S, D], or a pool [*b, P, page, D]
    value: jax.Array  # [*b, S, Dv]. A joint pool [*b, P, 2, page, D] is both of these.
    query_lengths: jax.Array | None = None  # int32[*b]
    key_lengths: jax.Array | None = None  # int32[*b]
    first_query_position: jax.Array | None = None  # int32[*b]; replaces the option.
    scale: jax.Array | None = None  # float[*b]; replaces the option.
    query_offsets: jax.Array | None = None  # int32[*b, Q + 1]
    key_offsets: jax.Array | None = None  # int32[*b, Q + 1]
    page_table: jax.Array | None = None  # int32[*b, Q, M]
    page_lengths: jax.Array | None = None  # int32[*b, Q]
    new_tokens: NewTokens | None = None
    # int32[*b, T], or -1 for a token of no tree. The mask says what drafts see of each other.
    draft_depths: jax.Array | None = None
    # int32[*b, T, M]: a row sees only the keys that it lists, in blocks of `Options.block_size`.
    key_indices: jax.Array | None = None

    query_segments: jax.Array | None = None  # int32[*b, T]
    key_segments: jax.Array | None = None  # int32[*b, S]
    range_starts: jax.Array | None = None  # int32[*b, T]
    range_ends: jax.Array | None = None  # int32[*b, T]
    global_keys: jax.Array | None = None  # int32[*b, Q]
    row_table: jax.Array | None = None  # What the kernels get for these, if it is made already.
    # These two may also have size 1 along G, T and S. A mask that is not dense is [*b, 1, T, W].
    mask: jax.Array | None = None  # bool[*b, G, T, S]
    bias: jax.Array | None = None  # float[*b, G, T, S]
    slopes: jax.Array | None = None  # float[*b, G]
    sinks: jax.Array | None = None  # float[*b, G]
    dropout_seeds: jax.Array | None = None  # uint32[*b, G, 2]
    # int32[*b, 2]: a dense call that is part of a longer one draws the bits of that one's rows and
    # keys from these on.
    dropout_offsets: jax.Array | None = None

    # What score_mod and mask_mod close over, each as [*b, *its own shape].
    score_arrays: tuple[jax.Array, ...] = ()
    mask_arrays: tuple[jax.Array, ...] = ()
    # Their b and h. These are data, so each device sees its own however they are sharded.
    batch_index: jax.Array | None = None  # int32[*b]
    head_index: jax.Array | None = None  # int32[*b, G]
    first_key_position: jax.Array | None = None  # int32[*b]; added to their q_idx and kv_idx.
    # A BlockMask. If there is a mask_mod too, that takes the query's row for q_idx and alone
    # defines the mask, and these are its first round.
    mask_blocks: Blocks | None = None
    first_mask_row: jax.Array | None = None  # int32[*b]; added to the rows that that mask_mod gets.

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
        return jnp.broadcast_shapes(*shapes)

    @property
    def differentiable(self) -> dict[str, Any]:
        """The arrays that may have gradients, by the names that gradients and tangents go by."""
        arrays = {name: getattr(self, name) for name in _DIFFERENTIABLE}
        arrays |= {captured_name(index): each for index, each in enumerate(self.score_arrays)}
        return {name: each for name, each in arrays.items() if each is not None}

    def with_arrays(self, arrays: Mapping[str, Any]) -> "Inputs":
        """Replaces some of `differentiable`."""
        captured = enumerate(self.score_arrays)
        return self._replace(
            score_arrays=tuple(arrays.get(captured_name(index), each) for index, each in captured),
            **{name: each for name, each in arrays.items() if name in _DIFFERENTIABLE},
        )


_DIFFERENTIABLE = ("query", "key", "value", "scale", "bias", "slopes", "sinks")
_CAPTURED = "score_arrays."


def captured_name(index: int) -> str:
    return f"{_CAPTURED}{index}"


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
    function: Graph | None = None  # Of score, b, h, q_idx, kv_idx and `Inputs.score_arrays`.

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
    page_layout: Layout = NHD
    score_mod: ScoreMod = ScoreMod()
    dropout: Dropout | None = None
    packing: Packing = None
    latent_value_size: int | None = None  # MLA: the values are so many first columns of the keys.
    has_low_parts: bool = False  # Then the results are all of `Residuals`.
    mask_mod: Graph | None = None  # Of b, h, q_idx, kv_idx and `Inputs.mask_arrays`.
    has_equal_offsets: bool = False  # Whether a ragged call is known to be self-attention.
    is_part: bool = False  # Whether the backward pass will get this call's keys among others.
    has_max_logit: bool = False  # Then the last result is each head's, as `[*b, G]`.
    block_size: int = 1  # The keys that an entry of `Inputs.key_indices` stands for.
    approximates_exp: bool = False  # Whether P may be a little coarser than FP8 makes it.
    sm_margin: int = 0  # The SMs that the kernels leave free, unless JAX_FMHA_SM_MARGIN is set.

    @property
    def has_out_low(self) -> bool:
        return self.has_low_parts and self.out_dtype.itemsize == 2

    @property
    def has_one_pool(self) -> bool:
        """For keys and values."""
        return self.packing == "latent" or self.page_layout.is_joint

    def without_max_logit(self, results: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Parts the forward pass's results into those of rows, and any of heads."""
        count = len(results) - self.has_max_logit
        return list(results[:count]), list(results[count:])

    def value_size(self, inputs: Inputs) -> int:
        return inputs.value.shape[-1] if self.latent_value_size is None else self.latent_value_size

    @property
    def has_functions(self) -> bool:
        return self.score_mod.function is not None or self.mask_mod is not None

    def has_row_masks(self, inputs: Inputs) -> bool:
        """Whether rows differ in more than their positions."""
        of_rows = inputs.query_segments, inputs.range_starts, inputs.global_keys
        of_pairs = inputs.mask, inputs.mask_blocks, self.mask_mod
        return any(each is not None for each in (*of_rows, *of_pairs))

    def hides_pairs(self, inputs: Inputs) -> bool:
        """Whether a mask or a logit of -inf may hide keys that the windows and lengths do not."""
        may_be_infinite = inputs.bias is not None or self.score_mod.function is not None
        return may_be_infinite or self.has_row_masks(inputs)

    def confines_nan(self, inputs: Inputs) -> bool:
        """Whether rows and keys may lie side by side that must not spoil each other."""
        return not inputs.is_dense or self.hides_pairs(inputs)


ROW_SUMS = ("logit_sums", "distances")
"""What corrects the slopes' gradient: a row's sums of logit gradients, and of P times distance."""


class Cotangents(NamedTuple):
    inputs: Inputs
    saved: Residuals
    dout: jax.Array
    dlse: jax.Array | None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        rank = self.inputs.batch_rank
        return jnp.broadcast_shapes(*(array.shape[:rank] for array in jax.tree.leaves(self)))


@dataclasses.dataclass(frozen=True)
class Request:
    """Which gradients are needed."""

    options: Options
    names: tuple[str, ...]  # Keys of `Inputs.differentiable`.
    # For each name, the batch axes that its gradient is summed along, counted from the last.
    summed_axes: tuple[tuple[int, ...], ...]
    is_part: bool = False  # Then the residuals are of more keys than the inputs hold.

    @classmethod
    def for_shapes(
        cls, options: Options, batch_shapes: Mapping[str, tuple[int, ...]], *, is_part: bool = False
    ) -> "Request":
        """A bias and captured arrays may be large, so they get no copy for each batch element."""

        def summed(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            is_large = name == "bias" or name.startswith(_CAPTURED)
            return tuple(axis for axis in range(-len(shape), 0) if is_large and shape[axis] == 1)

        axes = tuple(summed(name, shape) for name, shape in batch_shapes.items())
        return cls(options, tuple(batch_shapes), axes, is_part)

    @property
    def captured(self) -> tuple[int, ...]:
        """The indices of those among `Inputs.score_arrays`."""
        names = (name for name in self.names if name.startswith(_CAPTURED))
        return tuple(int(name.removeprefix(_CAPTURED)) for name in names)

    @property
    def corrects_delta(self) -> bool:
        """Whether a first pass measures the error of delta, which the gradients would magnify."""
        function = self.options.score_mod.function
        return function is not None and not acts_as_bias(function, self.captured)

    @property
    def row_sums(self) -> tuple[str, ...]:
        """Further results. A correction needs those of all parts."""
        if not self.is_part:
            return ()
        return ROW_SUMS if "slopes" in self.names else ROW_SUMS[: self.corrects_delta]

    def has_bias_by_key(self, operands: Cotangents) -> bool:
        """Whether the kernels sum a bias's gradient. They need not if all keys share the bias."""
        return "bias" in self.names and self.gradient_shape("bias", operands)[-1] != 1

    def gradient_shape(self, name: str, operands: Cotangents) -> tuple[int, ...]:
        batch = list(operands.batch_shape)
        for axis in self.summed_axes[self.names.index(name)]:
            batch[axis] = 1
        return (*batch, *operands.inputs.differentiable[name].shape[len(batch) :])


class Parts(NamedTuple):
    """One array of `P` parts, or several arrays of one part each."""

    outs: tuple[jax.Array, ...]  # [*b, P, D]
    lses: tuple[jax.Array, ...]  # [*b, P]; none for a plain sum.
    offsets: jax.Array | None = None  # int32[*b, R + 1]; without them R is 1.
    where: jax.Array | None = None  # bool[*b, 1]; false keeps the first part.

    @property
    def batch_shape(self) -> tuple[int, ...]:
        rank = self.outs[0].ndim - 2
        return jnp.broadcast_shapes(*(array.shape[:rank] for array in jax.tree.leaves(self)))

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


def captured_dtype(dtype: Any) -> Any:
    """What a captured array is held in while its gradient is summed."""
    return np.dtype(np.float32) if is_narrow_float(dtype) else dtype
