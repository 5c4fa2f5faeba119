"""Checks pools of pages, with their scales, and the tokens that are written to them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_fmha import _quantized
from jax_fmha._frontend import arguments
from jax_fmha._jax import sharding
from jax_fmha._layouts import LAYOUTS, NHD, Layout
from jax_fmha._problem import Scales
from jax_fmha._quantized import Quantized
from jax_fmha._xla.quantization import E4M3, E5M2, LARGEST

_LATENT_AXES = ("P", "page")


class Pool(NamedTuple):
    """The sizes of a pool of pages."""

    pages: int
    page_size: int
    heads: int
    layout: Layout


class CheckedPool(NamedTuple):
    """The arrays keep the caller's shapes, since an eager reshape would copy them."""

    array: jax.Array
    scales: tuple[Scales | None, ...]  # A joint pool has those of keys and of values.
    sizes: Pool


def checked_layout(page_layout: Any) -> Layout:
    if not (isinstance(page_layout, str) and page_layout in LAYOUTS):
        *others, last = map(repr, LAYOUTS)
        raise ValueError(
            f"page_layout must be {', '.join(others)} or {last}, but is {page_layout!r}"
        )
    return LAYOUTS[page_layout]


def is_latent(pages: Any, layout: Layout) -> bool:
    return layout == NHD and np.ndim(pages.values if isinstance(pages, Quantized) else pages) == 3


def checked_pool(
    name: str, pages: Any, layout: Layout, *, holds_latents: bool = False
) -> CheckedPool:
    axes = _LATENT_AXES if holds_latents else layout.given_axes
    array, scale = (
        _quantized.checked(name, pages) if isinstance(pages, Quantized) else (pages, None)
    )
    if scale is None and getattr(array, "dtype", None) == np.int8:
        raise TypeError(f"{name} is int8, so it must be a Quantized, with its scale")
    also = (E4M3, E5M2) if scale is None else tuple(LARGEST)
    array = arguments.floating_array(name, array, (*axes, "D"), batched=False, also=also)
    sizes = dict(zip(axes, array.shape, strict=False))
    if sizes.get("2", 2) != 2 or sizes.get("2K", 2) % 2:
        raise ValueError(
            f"{name} must have shape [{', '.join(axes)}, D] in the layout {layout.name!r}, but has "
            f"{array.shape}"
        )
    if "2K" in sizes and sizes["2K"] // 2 % (shards := sharding.shard_count(array, 2)):
        raise ValueError(
            f"{name} must keep each key head with its value head, but has {sizes['2K']} heads in "
            f"{shards} shards"
        )
    scales = (None,) * 2 if scale is None else _scales(name, pages, scale, axes)
    pool = Pool(sizes["P"], sizes["page"], sizes.get("K", sizes.get("2K", 2) // 2), layout)
    return CheckedPool(array, scales[: 1 + layout.is_joint], pool)


def _scales(
    name: str, pages: Quantized, scale: jax.Array, axes: tuple[str, ...]
) -> tuple[Scales, ...]:
    """Those of keys and of values."""
    if pages.block_size == 1:
        # They are part of the cache, which a conversion would copy on every call.
        if (dtype := arguments.as_array(name, pages.scale).dtype) != np.float32:
            raise TypeError(f"{name}.scale must be float32 with block_size=1, but is {dtype}")
        return (Scales(scale, 0),) * 2
    if pages.block_size is not None:
        raise ValueError(f"{name}.block_size must be None or 1, but is {pages.block_size}")
    if scale.ndim == 0:
        return (_quantized.by_head(scale),) * 2
    places = {
        index - len(axes) - 1: axis for index, axis in enumerate(axes) if axis in ("K", "2", "2K")
    }
    if not places:
        raise ValueError(
            f"{name}.scale must be a scalar, or have block_size=1, but has shape {scale.shape}"
        )
    axis = places.get(pages.head_axis % pages.values.ndim - pages.values.ndim)
    if axis is None:
        raise ValueError(
            f"{name}.head_axis must be {' or '.join(map(str, places))}, but is {pages.head_axis}"
        )
    if axis == "K":
        return (_quantized.by_head(scale),) * 2
    return tuple(_quantized.by_head(scale.reshape(-1, 2)[:, half]) for half in range(2))


def checked_tokens(name: str, tokens: Any, pool: CheckedPool, pool_name: str) -> jax.Array:
    """`[..., K, D]`, or for latents `[..., D]`."""
    dtype, row = pool.array.dtype, (pool.sizes.heads, pool.array.shape[-1])[pool.array.ndim == 3 :]
    axes = ("B", *("K", "D")[-len(row) :])
    array = arguments.floating_array(name, tokens, axes, also=(dtype,) * (dtype.itemsize == 1))
    if array.dtype != dtype and dtype.itemsize > 1:
        raise TypeError(f"{name} must have the dtype of {pool_name}, {dtype}, but is {array.dtype}")
    if array.shape[-len(row) :] != row:
        raise ValueError(
            f"{name} must end with the heads and size of {pool_name}, {row}, but has shape "
            f"{array.shape}"
        )
    return array


def with_axes_of(layout: Layout, array: jax.Array, holds_latents: bool) -> jax.Array:
    """Gives a pool, or its scales by row, `layout.axes`."""
    return jax.numpy.expand_dims(array, 2) if holds_latents else layout.split(array)


def like(given: Sequence[Any], pools: Sequence[Any]) -> Any:
    """In the container that they came in, so that a loop can carry them."""
    if hasattr(given, "_make"):
        return given._make(pools)
    return list(pools) if isinstance(given, list) else tuple(pools)


def rebuilt(given: Any, arrays: Sequence[jax.Array]) -> Any:
    """A pool in the caller's form, from its values and any scales by row."""
    if not isinstance(given, Quantized):
        return arrays[0]
    scale = arrays[1] if len(arrays) > 1 else given.scale
    return dataclasses.replace(given, values=arrays[0], scale=scale)
