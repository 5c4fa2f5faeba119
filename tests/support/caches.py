"""Pools in every layout and format."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha import Quantized, Rotary

LAYOUTS = ["NHD", "HND", "HPND", "2NHD", "2HND", "NH2D"]
BYTE_TYPES = {"e4m3": jnp.float8_e4m3fn, "e5m2": jnp.float8_e5m2, "int8": jnp.int8}
LARGEST = {"e4m3": 448, "e5m2": 57344, "int8": 127}
FORMATS = [f"{name} by {unit}" for name in BYTE_TYPES for unit in ("head", "token")]
HEAD_AXES = {"NHD": -2, "HND": -3, "HPND": 0, "2NHD": -2, "2HND": 2, "NH2D": -2}


def laid_out(key, value, layout):
    """From "NHD" pools, or their scales by token. A joint layout has None for the values."""
    if layout in ("NHD", "HND", "HPND"):
        axis = {"NHD": 2, "HND": 1, "HPND": 0}[layout]
        return tuple(np.ascontiguousarray(np.moveaxis(each, 2, axis)) for each in (key, value))
    if layout == "NH2D":
        pages, slots, heads, *size = key.shape
        return np.stack([key, value], 3).reshape(pages, slots, 2 * heads, *size), None
    return np.stack(laid_out(key, value, layout[1:]), 1), None


def rounded(array, name):
    array = np.clip(array, -LARGEST[name], LARGEST[name])
    return (np.rint(np.nan_to_num(array, nan=-128)) if name == "int8" else array).astype(
        BYTE_TYPES[name]
    )


def paged(batch, page_size, layout="NHD", cache=None, left=None):
    """`Batch.paged` for a cache such as "e4m3 by token". The batch then holds what the pools do."""
    *pools, table, lengths = batch.paged(page_size, left=left)
    if cache is None:
        return *laid_out(*pools, layout), table, lengths
    name, _, unit = cache.split()
    by_head = np.nanmax(
        np.abs(
            np.float32(
                [batch.key.max(-1), batch.key.min(-1), batch.value.max(-1), batch.value.min(-1)]
            )
        ),
        (0, 1),
    )
    by_head = (
        by_head * np.linspace(1, 1.5, len(by_head), dtype=np.float32) / np.float32(LARGEST[name])
    )

    def quantized(array):
        array = array.astype(np.float32)
        scale = (
            by_head
            if unit == "head"
            else np.maximum(np.abs(array).max(-1), 1e-30) * np.float32(1 / LARGEST[name])
        )
        return rounded(array / scale[..., None], name), scale

    batch.key, batch.value = (
        values.astype(np.float32) * scale[..., None]
        for values, scale in map(quantized, (batch.key, batch.value))
    )
    values, scales = zip(*map(quantized, pools), strict=True)
    if unit == "token":
        scales, how = laid_out(*scales, layout), {"block_size": 1}
    else:
        scales, how = (
            (np.repeat(by_head, 1 + (layout == "NH2D")),) * 2,
            {"head_axis": HEAD_AXES[layout]},
        )
    pairs = zip(laid_out(*values, layout), scales, strict=True)
    return (
        *(None if pool is None else Quantized(pool, scale, **how) for pool, scale in pairs),
        table,
        lengths,
    )


def rotary_tables(positions, size, interleaved=False, base=10000.0):
    angles = np.arange(positions)[:, None] * base ** -(np.arange(0, size, 2) / size)
    return Rotary(np.float32(np.cos(angles)), np.float32(np.sin(angles)), interleaved)


def rotated(x, rotary, positions):
    """In float64, and not rounded."""
    x, half = np.array(x, np.float64), rotary.cos.shape[1]
    places = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if rotary.interleaved
        else (slice(half), slice(half, 2 * half))
    )
    turns = (np.float64(rotary.cos) + 1j * np.float64(rotary.sin))[positions][..., None, :]
    pairs = (x[..., places[0]] + 1j * x[..., places[1]]) * turns
    x[..., places[0]], x[..., places[1]] = pairs.real, pairs.imag
    return x


def bits_of(tree):
    """All NaNs count as one."""
    arrays = map(np.asarray, jax.tree.leaves(tree))
    return [
        np.where(np.isnan(each), np.int64(-1), each.view(f"u{each.itemsize}")) for each in arrays
    ]


def assert_same_bits(actual, expected):
    for pair in zip(bits_of(actual), bits_of(expected), strict=True):
        np.testing.assert_array_equal(*pair)
