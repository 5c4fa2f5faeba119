"""Masks that are worked out once, block by block, for many layers and steps."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_fmha._frontend import arguments
from jax_fmha._frontend.functions import checked_mask_mod
from jax_fmha._graph import Graph, trace
from jax_fmha._integers import ceil_div, is_symbolic
from jax_fmha._ops.mask_builder import MaskSources, build_mask
from jax_fmha._problem import Blocks
from jax_fmha._xla import blocks, tiles
from jax_fmha._xla.blocks import BLOCK, FULL, HIDDEN, MaskLayout, Stored, Term
from jax_fmha._xla.mask_function import BATCH, HEAD, QUERY
from jax_fmha._xla.tiles import Tiles

MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]

_TILE_MULTIPLE = 16
_MAX_BLOCKS = 2**30
_MAX_DRAWN = 32  # Cells along each side.


class _CallShapes(NamedTuple):
    """The calls that a mask fits."""

    queries: range
    keys: range
    # Whether a mask_mod read b or h where the caller gave no size, so that 1 does not broadcast.
    reads_batch: bool = False
    reads_head: bool = False


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_blocks", "_terms"],
    meta_fields=["_fit"],
    drop_fields=["_position"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """Which blocks of a mask are hidden, which are wholly visible, and the pairs of the others.

    Make one with `create_block_mask`, `from_dense` or `from_indices`, and pass it as `block_mask=`.
    It is a pytree whose arrays start with the axes `[*B|1, N|1]`. It describes query rows and keys
    by their indices in the arrays, so the call's `first_query_position` does not move it.
    """

    _blocks: Blocks
    # What gives the bits of the partial blocks, if there may be more of those than room for them.
    _terms: tuple[Term, ...]
    _fit: _CallShapes
    # The first query's, if it matters and the host knows it. It is no part of the pytree, where
    # each new value would cause a compilation.
    _position: np.ndarray[Any, Any] | None = None

    @classmethod
    def from_dense(
        cls,
        visible: ArrayLike | Sequence[Any],
        *,
        block_size: int | Sequence[int] = 128,
        mask_mod: MaskMod | None = None,
    ) -> "BlockMask":
        """A block-sparse mask, from a flag for each block.

        It fits any call whose lengths round up to its numbers of blocks.

        Args:
          visible: `bool[*B|1, N|1, ceil(T / size), ceil(S / size)]`. Leading axes may be left out.
          block_size: An int or a pair (queries, keys), each a multiple of 16. Multiples of 128 are
            the fastest.
          mask_mod: `mask_mod(b, h, q_idx, kv_idx) -> bool` hides pairs within the visible blocks.
        """
        size = _block_size(block_size)
        array = arguments.as_array("visible", visible)
        if array.dtype != bool:
            raise TypeError(f"visible must be boolean, but is {array.dtype}")
        array = _with_leading_axes("visible", array, "key blocks")
        return _from_tiles(array, size, _rounding_to(array.shape[-1], size[1]), mask_mod)

    @classmethod
    def from_indices(
        cls,
        indices: ArrayLike | Sequence[Any],
        kv_len: int,
        *,
        block_size: int | Sequence[int] = 128,
        mask_mod: MaskMod | None = None,
    ) -> "BlockMask":
        """A block-sparse mask, from the key blocks that each block of queries sees.

        It fits any call with `kv_len` keys whose queries round up to its number of blocks.

        Args:
          indices: `int[*B|1, N|1, ceil(T / size), M]`, in any order and with any repeats. A
            negative index lists nothing. One past the last block raises if it is on the host, and
            lists nothing if it is in a JAX array.
          kv_len: The number of keys.
          block_size: As for `from_dense`.
          mask_mod: As for `from_dense`.
        """
        size, keys = _block_size(block_size), _count("kv_len", kv_len)
        count = ceil_div(keys, size[1])
        array = arguments.saturated("indices", indices)
        if isinstance(array, np.ndarray) and (array >= count).any():
            raise ValueError(
                f"indices must be below {count}, the number of blocks of {size[1]} in "
                f"kv_len={keys}, but holds {arguments.any_host_integers('indices', indices).max()}"
            )
        visible = _listed(_with_leading_axes("indices", jnp.asarray(array), "M"), count)
        return _from_tiles(visible, size, range(keys, keys + 1), mask_mod)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(*B|1, N|1, T, S)`, with the largest lengths that it fits."""
        return *self._blocks.table.shape[:-2], self._fit.queries[-1], self._fit.keys[-1]

    @property
    def density(self) -> float | jax.Array:
        """The share of the 128 x 128 blocks that are not hidden, and so of the work that is left.

        It is a float, unless the mask is traced.
        """
        table = self._blocks.table
        if not table.size:
            return 0.0
        if isinstance(table, jax.core.Tracer):
            return (table != HIDDEN).mean(dtype=jnp.float32)
        with jax.ensure_compile_time_eval():
            return float((table != HIDDEN).mean(dtype=jnp.float32))

    def to_dense(self) -> jax.Array:
        """`bool[*B|1, N|1, T, S]`, as `mask=` takes it."""
        if 0 in self.shape:
            return jnp.zeros(self.shape, bool)
        return _dense(self._all_terms, self.shape)

    def as_mask_mod(self) -> MaskMod:
        """The mask as a function of b, h, the query's row and the key's index."""
        *batch_shape, _ = self._blocks.table.shape[:-2]

        def mask_mod(b: jax.Array, h: jax.Array, row: jax.Array, key: jax.Array) -> jax.Array:
            if 0 in self.shape:
                return jnp.array(False)
            index = *(jnp.unravel_index(b, batch_shape) if len(batch_shape) > 1 else [b]), h
            visible = (term.at(index, row, key) for term in self._all_terms)
            return functools.reduce(jnp.logical_and, visible)

        return mask_mod

    def for_call(
        self, batch_shape: tuple[int, ...], heads: int, queries: int, keys: int, position: int = 0
    ) -> tuple[Blocks, Graph | None, tuple[jax.Array, ...]]:
        """What the attention functions take from it. It raises if it was built for another call.

        Returns:
          The blocks, with leading axes `[*B|1, N|1]`. If they may lack bits, also the graph of
          `as_mask_mod` and the arrays that it reads.
        """
        self._check_fit(batch_shape, heads, queries, keys)
        if position and self._position is not None and (self._position != position).any():
            raise ValueError(
                f"block_mask was built for first_query_position={self._position.squeeze()}, "
                f"but the call has {position}; give the same to create_block_mask"
            )
        *own_batch, own_heads = self._blocks.table.shape[:-2]
        leading = *(batch_shape if math.prod(own_batch) != 1 else [1] * len(batch_shape)), own_heads
        table, words = (
            jnp.reshape(array, leading + array.shape[len(own_batch) + 1 :])
            for array in self._blocks
        )
        layout = MaskLayout(leading, queries, keys)
        if table.shape[-2:] != layout.grid or words.shape[-2] != layout.rows:
            table = table[..., : layout.grid[0], : layout.grid[1]]
            words = words[..., : layout.rows, :]
        if not self._terms:
            return Blocks(table, words), None, ()
        return Blocks(table, words), *trace(self.as_mask_mod(), *[jnp.int32] * 4)

    def __repr__(self) -> str:
        table = self._blocks.table if isinstance(self._blocks, Blocks) else None
        if not isinstance(table, jax.Array | np.ndarray) or table.ndim < 2:
            return f"BlockMask({self._blocks})"  # A tree of shardings, shapes or the like.
        if isinstance(table, jax.core.Tracer):
            return f"BlockMask(shape={self.shape}, traced)"
        if not table.size or not getattr(table, "is_fully_addressable", True):
            return f"BlockMask(shape={self.shape})"
        with jax.ensure_compile_time_eval():
            first = np.asarray(table.reshape(-1, *table.shape[-2:])[0])
        which = ", the first of which is drawn" * (table.size > first.size)
        count = f"  # {table.size // first.size} masks{which}" * bool(which)
        return f"BlockMask(shape={self.shape}, density={self.density:.3g}){count}\n{_drawn(first)}"

    @property
    def _all_terms(self) -> tuple[Term, ...]:
        return self._terms or (Stored(self._blocks),)

    def _check_fit(self, batch_shape: tuple[int, ...], heads: int, queries: int, keys: int) -> None:
        fit, (*own_batch, own_heads) = self._fit, self._blocks.table.shape[:-2]
        if is_symbolic(queries, keys) or queries not in fit.queries or keys not in fit.keys:
            raise ValueError(
                f"block_mask was built for {_spelled(fit.queries)} queries and "
                f"{_spelled(fit.keys)} keys, but the call has {queries} and {keys}"
                + "; for symbolic lengths, pass its function as mask_mod"
                * is_symbolic(queries, keys)
            )
        size, own_size = math.prod(batch_shape), math.prod(own_batch)
        long_axes, own_long_axes = ([n for n in s if n != 1] for s in (batch_shape, own_batch))
        is_same = own_long_axes in (long_axes, [size])
        if not is_same and (own_size != 1 or fit.reads_batch):
            raise ValueError(
                f"block_mask was built for a batch of shape {tuple(own_batch)}"
                f"{' with a mask_mod that reads b' * (own_size == 1)}, "
                f"but the call's has shape {tuple(batch_shape)}"
            )
        if own_heads != heads and (own_heads != 1 or fit.reads_head):
            raise ValueError(
                f"block_mask was built for {own_heads} query heads"
                f"{' with a mask_mod that reads h' * (own_heads == 1)}, but the call has {heads}"
            )


def create_block_mask(
    mask_mod: MaskMod,
    q_len: int,
    kv_len: int,
    *,
    batch: int | Sequence[int] | None = None,
    heads: int | None = None,
    first_query_position: ArrayLike | Sequence[Any] = 0,
) -> BlockMask:
    """Works out a mask once, for many calls. It makes no `[T, S]` array.

    `mask_mod` is bounded on each block of 128 x 128 pairs, and evaluated only where its bounds
    leave a block undecided. It may close over arrays, traced ones too. New values in them cause no
    new compilation.

    Args:
      mask_mod: `mask_mod(b, h, q_idx, kv_idx) -> bool`, of int32 scalars. True is visible.
      q_len: The number of queries, `T`.
      kv_len: The number of keys, `S`.
      batch: The batch's size or shape, through which `b` counts. None says that `mask_mod` ignores
        `b`. A batch of 1 broadcasts.
      heads: The number of query heads. None says that `mask_mod` ignores `h`.
      first_query_position: The `q_idx` of the first query: an integer, or one for each batch
        element.
    """
    queries, keys = _count("q_len", q_len), _count("kv_len", kv_len)
    sizes = batch if isinstance(batch, tuple | list) else [1 if batch is None else batch]
    batch_shape = tuple(_count("batch", size) for size in sizes) or (1,)
    shape = *batch_shape, 1 if heads is None else _count("heads", heads)
    positions: Any = arguments.integers_in_place("first_query_position", first_query_position)
    positions = arguments.per_batch("first_query_position", positions, batch_shape)
    graph, captured = _traced(mask_mod)
    for name, size, letter, index in (("batch", batch, "b", BATCH), ("heads", heads, "h", HEAD)):
        if size is None and index in graph.inputs_of(graph.output):
            raise ValueError(f"{name} is None, but mask_mod reads {letter}; give its size")
    fit = _CallShapes(range(queries, queries + 1), range(keys, keys + 1))
    mask = _built(MaskSources(None, captured, positions), graph, shape, fit)
    is_known = isinstance(positions, np.ndarray) and QUERY in graph.inputs_of(graph.output)
    return dataclasses.replace(mask, _position=positions if is_known else None)


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    """The `mask_mod` that shows what all of these show."""
    return _combined("and_masks", mask_mods, jnp.logical_and, if_none=True)


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    """The `mask_mod` that shows what any of these shows."""
    return _combined("or_masks", mask_mods, jnp.logical_or, if_none=False)


def _combined(
    name: str, mask_mods: Sequence[MaskMod], join: Callable[..., jax.Array], if_none: bool
) -> MaskMod:
    checked = [checked_mask_mod(each, f"each argument of {name}") for each in mask_mods]

    def mask_mod(b: jax.Array, h: jax.Array, q_idx: jax.Array, kv_idx: jax.Array) -> jax.Array:
        results = [each(b, h, q_idx, kv_idx) for each in checked]
        return functools.reduce(join, results) if results else jnp.array(if_none)

    return mask_mod


def _traced(mask_mod: Any) -> tuple[Graph, tuple[jax.Array, ...]]:
    return trace(checked_mask_mod(mask_mod), *[jnp.int32] * 4)


def _count(name: str, value: Any) -> int:
    if is_symbolic(value):
        raise TypeError(
            f"{name} must be a fixed int, but is the symbolic {value}; pass the function to the "
            "call as mask_mod instead"
        )
    if not arguments.is_integer(value):
        raise TypeError(
            f"{name} must be an int, and static under jit, but is {arguments.describe(value)}"
        )
    if not 0 <= value < 2**31 - BLOCK:
        raise ValueError(f"{name} must lie from 0 to {2**31 - BLOCK - 1}, but is {value}")
    return int(value)


def _block_size(value: Any) -> tuple[int, int]:
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2 or not all(map(arguments.is_integer, sides)):
        raise TypeError(
            "block_size must be an int or a pair (queries, keys) of ints, and static under jit, "
            f"but is {arguments.describe(value)}"
        )
    if any(side <= 0 or side % _TILE_MULTIPLE for side in sides):
        raise ValueError(
            f"block_size must be a positive multiple of {_TILE_MULTIPLE}, but is {value}"
        )
    return int(sides[0]), int(sides[1])


def _with_leading_axes(name: str, array: jax.Array, last: str) -> jax.Array:
    if array.ndim < 2:
        raise ValueError(
            f"{name} must have shape [*B|1, N|1, query blocks, {last}], but has {array.shape}"
        )
    return array.reshape((1,) * (4 - array.ndim) + array.shape)


def _rounding_to(count: int, size: int) -> range:
    """The lengths that take `count` blocks."""
    return range(max((count - 1) * size + 1, 0), count * size + 1)


def _spelled(lengths: range) -> str:
    return str(lengths[0]) if len(lengths) == 1 else f"{lengths[0]} to {lengths[-1]}"


def _drawn(table: np.ndarray[Any, Any]) -> str:
    """A cell is solid if all its blocks are full, and blank if all are hidden."""
    step = ceil_div(max(table.shape), _MAX_DRAWN)
    is_full, is_shown = table == FULL, table != HIDDEN
    for axis, size in enumerate(table.shape):
        is_full = np.logical_and.reduceat(is_full, range(0, size, step), axis)
        is_shown = np.logical_or.reduceat(is_shown, range(0, size, step), axis)
    cells = np.where(is_full, "██", np.where(is_shown, "░░", "  "))
    return "\n".join(f"│{''.join(row)}│" for row in cells)


_listed = jax.jit(tiles.listed, static_argnums=1)


def _from_tiles(
    visible: jax.Array, size: tuple[int, int], keys: range, mask_mod: MaskMod | None
) -> BlockMask:
    graph, captured = (None, ()) if mask_mod is None else _traced(mask_mod)
    reads = graph.inputs_of(graph.output) if graph else frozenset()
    fit = _CallShapes(_rounding_to(visible.shape[-2], size[0]), keys, BATCH in reads, HEAD in reads)
    position = None if graph is None else np.zeros((1,) * (visible.ndim - 3), np.int32)
    return _built(
        MaskSources(Tiles(visible, size), captured, position), graph, visible.shape[:-2], fit
    )


def _built(
    sources: MaskSources, graph: Graph | None, shape: tuple[int, ...], fit: _CallShapes
) -> BlockMask:
    layout = MaskLayout(shape, fit.queries[-1], fit.keys[-1])
    if layout.blocks > _MAX_BLOCKS:
        raise ValueError(
            f"a mask can have at most 2**30 blocks of {BLOCK} x {BLOCK}, but {layout.queries} "
            f"queries and {layout.keys} keys make {layout.blocks}"
        )
    return BlockMask(*build_mask(sources, graph, layout), fit)


@functools.partial(jax.jit, static_argnums=1)
def _dense(terms: Sequence[Term], shape: tuple[int, ...]) -> jax.Array:
    def of_one(terms: Sequence[Term]) -> jax.Array:
        return blocks.visible_pairs(terms, *(jnp.arange(n, dtype=jnp.int32) for n in shape[-2:]))

    return jnp.broadcast_to(blocks.for_each_mask(of_one, len(shape) - 2, terms), shape)
