"""Attention states.

A state is the `(out, lse)` of attention over some of the keys. Merging the states of disjoint sets
of keys gives the state of their union, as in split-KV. `(0, -inf)` is the empty state.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._ffi.merge_call import MAX_SEPARATE_PARTS
from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import Integers
from jax_fmha._jax import sharding
from jax_fmha._jax.operation import Implementation
from jax_fmha._ops.merge import merge
from jax_fmha._problem import MergeOptions, Parts, working_dtype
from jax_fmha._xla.states import max_lse_over, weighted_mean

Arrays = ArrayLike | Sequence[ArrayLike]
_Checked = jax.Array | list[jax.Array]  # Stacked on axis 0, or separate.


def merge_state(
    out: ArrayLike,
    lse: ArrayLike,
    other_out: ArrayLike,
    other_lse: ArrayLike,
    *,
    where: ArrayLike | Sequence[Any] | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Merges a second state into a first, in place if the first is donated or not used again.

    Args:
      out: `[..., N, Dv]`. The result has its dtype.
      lse: `[..., N]`.
      other_out: Like `out`, in any floating dtype.
      other_lse: Like `lse`.
      where: `bool[...]`. Where it is false, the result is the first state.
      implementation: As in `dot_product_attention`.

    Returns:
      `(out, lse)`, with `lse` in float32.
    """
    out, lse = _checked_state("out", out, "lse", lse)
    other_out, other_lse = _checked_state("other_out", other_out, "other_lse", other_lse)
    if other_out.shape != out.shape:
        raise ValueError(f"other_out must have out's shape {out.shape}, but has {other_out.shape}")
    if where is not None:
        where = arguments.booleans("where", where, out.shape[:-2])
    options = MergeOptions(lse.ndim, out.dtype, _common_dtype([out, other_out]) == out.dtype)
    implementation = arguments.implementation(implementation)
    return _combine([out, other_out], [lse, other_lse], None, where, options, implementation)


def merge_states(
    outs: Arrays,
    lses: Arrays,
    *,
    offsets: Integers | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Merges any number of states. One with `lse = -inf` is ignored, even if its `out` is NaN.

    Args:
      outs: A sequence of arrays `[..., N, Dv]`, or one array of them stacked on axis 0.
      lses: The same of `[..., N]`.
      offsets: `int[R + 1]`. Result `r` merges `outs[offsets[r]:offsets[r + 1]]`, and the results
        are stacked on axis 0. An offset below an earlier one counts as that one.
      out_dtype: The default is that of `outs`.
      implementation: As in `dot_product_attention`.

    Returns:
      `(out, lse)`, with `lse` in float32. An empty sequence has no shape, and gives scalars.
    """
    outs = _checked_parts("outs", outs, ("N", "Dv"))
    lses = _checked_parts("lses", lses, ("N",))
    if _stacked_shape(lses) != (expected := _stacked_shape(outs)[:-1] or (0,)):
        raise ValueError(
            f"lses must have the shape of outs without its last axis, {expected} when stacked, "
            f"but have {_stacked_shape(lses)}"
        )
    return _checked_combine(outs, lses, offsets, out_dtype, implementation)


def sum_states(
    outs: Arrays,
    *,
    offsets: Integers | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Adds outputs up in float32, without weights. The arguments are those of `merge_states`."""
    outs = _checked_parts("outs", outs, ("N", "Dv"))
    return _checked_combine(outs, None, offsets, out_dtype, implementation)[0]


def merge_states_across(
    out: ArrayLike, lse: ArrayLike, axis_name: Hashable
) -> tuple[jax.Array, jax.Array]:
    """Merges the states along a named axis of `shard_map` or `vmap`. Every member gets the result.

    Args:
      out: `[..., N, Dv]`. The result has its dtype, and is summed in float32.
      lse: `[..., N]`.
      axis_name: One name, or a tuple of them.
    """
    out, lse = _checked_state("out", out, "lse", lse)
    arguments.axis_size(axis_name)
    dtype = working_dtype(out.dtype)
    maximum = functools.partial(jax.lax.pmax, axis_name=axis_name)
    add = functools.partial(jax.lax.psum, axis_name=axis_name)
    merged, lse = weighted_mean(
        out.astype(dtype),
        lse.astype(dtype),
        functools.partial(max_lse_over, maximum, add),
        add,
        lambda values: values,
    )
    return merged.astype(out.dtype), lse.astype(jnp.float32)


def _checked_state(out_name: str, out: Any, lse_name: str, lse: Any) -> tuple[jax.Array, jax.Array]:
    out = arguments.floating_array(out_name, out, ("N", "Dv"))
    lse = arguments.floating_array(lse_name, lse, ("N",))
    if lse.shape != out.shape[:-1]:
        raise ValueError(
            f"{lse_name} must have the shape of {out_name} without its last axis, "
            f"{out.shape[:-1]}, but has {lse.shape}"
        )
    return out, lse


def _checked_parts(name: str, parts: Any, axes: tuple[str, ...]) -> _Checked:
    if not isinstance(parts, Sequence):
        return arguments.floating_array(name, parts, ("parts", *axes))
    arrays = [arguments.floating_array(f"{name}[{i}]", part, axes) for i, part in enumerate(parts)]
    for index, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"{name}[{index}] must have the shape of {name}[0], {arrays[0].shape}, "
                f"but has {array.shape}"
            )
    return arrays


def _stacked_shape(parts: _Checked) -> tuple[int, ...]:
    if isinstance(parts, list):
        return (len(parts), *parts[0].shape) if parts else (0,)
    return parts.shape


def _common_dtype(parts: _Checked) -> np.dtype[Any]:
    """One that holds every part exactly."""
    dtypes = {part.dtype for part in jax.tree.leaves(parts)}
    if len(dtypes) == 1:
        return dtypes.pop()
    return np.dtype(np.float64 if np.dtype(np.float64) in dtypes else np.float32)


def _checked_combine(
    outs: _Checked, lses: _Checked | None, offsets: Any, out_dtype: Any, implementation: Any
) -> tuple[jax.Array, jax.Array]:
    implementation = arguments.implementation(implementation)
    count, *shape = _stacked_shape(outs)
    dtype = _common_dtype(outs)
    dtype = arguments.floating_dtype("out_dtype", out_dtype, dtype)
    if offsets is not None:
        offsets = jnp.asarray(arguments.offsets("offsets", offsets, count))
    if not shape:
        groups = () if offsets is None else (offsets.size - 1,)
        return jnp.zeros(groups, dtype), jnp.full(groups, -np.inf, jnp.float32)
    return _combine(outs, lses, offsets, None, MergeOptions(len(shape) - 1, dtype), implementation)


@functools.partial(jax.jit, static_argnames=("options", "implementation"))
def _combine(
    outs: _Checked,
    lses: _Checked | None,
    offsets: jax.Array | None,
    where: jax.Array | None,
    options: MergeOptions,
    implementation: Implementation,
) -> Any:
    """Moves the parts' axis behind the batch axes, as the primitive needs, and back."""
    rank = options.inner_rank
    # Separate arrays are read where they are, unless there are too many or offsets run across them.
    separate = offsets is None and all(
        isinstance(parts, list) and len(parts) <= MAX_SEPARATE_PARTS
        for parts in ([outs] if lses is None else [outs, lses])
    )

    def arranged(parts: _Checked, dtype: Any) -> tuple[jax.Array, ...]:
        if separate:
            return tuple(jnp.expand_dims(part, rank).astype(dtype) for part in parts)
        if isinstance(parts, list):
            spec = sharding.spec_of(parts[0])
            parts = jnp.stack([sharding.with_spec(part, spec).astype(dtype) for part in parts])
        return (jnp.moveaxis(parts, 0, rank).astype(dtype),)

    operands = Parts(
        arranged(outs, _common_dtype(outs)),
        () if lses is None else arranged(lses, jnp.float32),
        None if offsets is None else offsets.reshape(*[1] * rank, -1),
        None if where is None else where[..., None, None],
    )
    results = merge(operands, options, rank, implementation)
    if offsets is None:
        return tuple(result.squeeze(rank) for result in results)
    return tuple(jnp.moveaxis(result, rank, 0) for result in results)
