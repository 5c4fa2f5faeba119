"""FP8 and INT8 arrays with their scales, and the checks on operands that may be such."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_fmha._frontend import arguments
from jax_fmha._frontend.arguments import describe
from jax_fmha._integers import ceil_div
from jax_fmha._problem import ALL_TOKENS, Scales
from jax_fmha._pytrees import exportable
from jax_fmha._xla.quantization import E4M3, E5M2, LARGEST, by_token, rounded


@exportable
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Stands for `values * scale` as a query, key, value or pool of pages.

    Attributes:
      values: float8_e4m3fn or int8; in a pool also float8_e5m2.
      scale: A scalar or `[heads]`; with `block_size`, `[*B, blocks, heads]`. It may be traced.
      block_size: The tokens that share a scale, for values `[*B, tokens, heads, size]`. A pool in
        any layout may have 1, and then `scale.shape == values.shape[:-1]`.
      head_axis: The axis that a scale `[heads]` runs along, such as -3 in the "HND" layout.
    """

    values: Any
    scale: Any
    block_size: int | None = dataclasses.field(default=None, metadata={"static": True})
    head_axis: int = dataclasses.field(default=-2, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def dequantize(self) -> jax.Array:
        """`values * scale`, in float32."""
        values, scale = checked("Quantized", self)
        return values.astype(jnp.float32) * spread(self, scale, values.shape)


def spread(like: Quantized, scale: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Makes a checked scale broadcast against values of `shape`."""
    if like.block_size == 1:
        return scale[..., None]
    if like.block_size is not None:
        return by_token(Scales(scale, like.block_size), len(shape) - 3, shape[-3])[..., None]
    if scale.ndim == 0:
        return scale
    return jnp.expand_dims(
        scale, [axis for axis in range(len(shape)) if axis != like.head_axis % len(shape)]
    )


def check_layout(name: str, shape: tuple[int, ...], block_size: Any, head_axis: Any) -> None:
    """`name` goes before those of the two arguments."""
    if not (arguments.is_integer(head_axis) and -len(shape) <= head_axis < len(shape)):
        raise ValueError(
            f"{name}head_axis must be an axis of {shape}, but is {describe(head_axis)}"
        )
    if block_size is None:
        return
    if not (arguments.is_integer(block_size) and 0 < block_size <= ALL_TOKENS):
        raise ValueError(
            f"{name}block_size must be a positive int or None, but is {describe(block_size)}"
        )
    if block_size != 1 and (len(shape) < 3 or head_axis % len(shape) != len(shape) - 2):
        raise ValueError(
            f"{name}block_size needs values [*B, tokens, heads, size] and head_axis=-2, but they "
            f"have shape {shape} and head_axis is {head_axis}"
        )


def checked(name: str, array: Quantized) -> tuple[jax.Array, jax.Array]:
    values = arguments.as_array(f"{name}.values", array.values)
    scale = arguments.with_dtype(arguments.real_array(f"{name}.scale", array.scale), np.float32)
    if values.dtype not in LARGEST:
        raise TypeError(
            f"{name}.values must be float8_e4m3fn, float8_e5m2 or int8, but is {values.dtype}"
        )
    if scale.ndim == 0 and array.block_size is None:
        return values, scale
    check_layout(f"{name}.", values.shape, array.block_size, array.head_axis)
    shape: tuple[int, ...] = (values.shape[array.head_axis],)
    accepted = "be a scalar or have one for each head"
    if array.block_size == 1:
        shape, accepted = values.shape[:-1], "have the shape of the values without their last axis"
    elif array.block_size is not None:
        shape = (*values.shape[:-3], ceil_div(values.shape[-3], array.block_size), values.shape[-2])
        accepted = "have shape [*B, blocks, heads]"
    if scale.shape != shape:
        remedy = ""
        if array.block_size is None and scale.shape == values.shape[:-1]:
            remedy = "; scales by token need block_size=1"
        elif array.block_size is None:
            remedy = f"; head_axis={array.head_axis} says where the heads are"
        raise ValueError(
            f"{name}.scale must {accepted}, {shape}, but has shape {scale.shape}{remedy}"
        )
    return values, scale


def operand(
    name: str, value: Any, axes: tuple[str, ...], *, batched: bool = True, has_blocks: bool = True
) -> tuple[jax.Array, Scales | None]:
    """A floating array or a `Quantized`, whose scales broadcast to `[*B, blocks, heads]`.

    `axes` names the last axes, which end with the heads and their size.
    """
    if not isinstance(value, Quantized):
        return arguments.floating_array(name, value, axes, batched=batched, also=(E4M3,)), None
    values, scale = checked(name, value)
    arguments.floating_array(name, values, axes, batched=batched, also=tuple(LARGEST))
    if value.block_size is not None and not has_blocks:
        raise ValueError(f"{name}.block_size must be None here, but is {value.block_size}")
    if scale.ndim > 0 and (value.head_axis + 2) % values.ndim:
        raise ValueError(f"{name}.head_axis must be -2, but is {value.head_axis}")
    return values, by_head(scale) if value.block_size is None else Scales(
        scale, int(value.block_size)
    )


def by_head(scale: jax.Array) -> Scales:
    """A scalar or `[heads]`, which keeps its shape: an eager reshape would be a program."""
    return Scales(scale, ALL_TOKENS)


def check_types(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    names: tuple[str, str],
    *,
    are_pools: bool = False,
) -> None:
    """`names` are those of the key and the value."""
    types = query.dtype, key.dtype, value.dtype
    if are_pools and [each in LARGEST for each in types] == [False, True, True]:
        return
    if all(each not in LARGEST for each in types):
        for name, dtype in zip(names, types[1:], strict=True):
            if dtype != query.dtype:
                raise TypeError(f"{name} must have query's dtype {query.dtype}, but is {dtype}")
    elif (
        value.dtype != E4M3
        or key.dtype == E5M2
        or key.dtype != (query.dtype if query.dtype in LARGEST else E4M3)
    ):
        raise TypeError(
            "query, {} and {} are {}, {} and {}".format(*names, *types)
            + ", but with 8 bits they must be all float8_e4m3fn; int8, int8 and float8_e4m3fn; "
            f"or a wider query with {'any 8-bit types' if are_pools else 'float8_e4m3fn'} for the "
            "other two"
        )


def out_dtype(value: Any, query: Any) -> np.dtype[Any]:
    default = jnp.bfloat16 if query.dtype in LARGEST else query.dtype
    return arguments.floating_dtype("out_dtype", value, default, also=(E4M3,))


def out_scale(value: Any, heads: int) -> jax.Array | None:
    if value is None:
        return None
    scale = arguments.real_array("out_scale", value)
    if scale.shape not in ((), (heads,)):
        raise ValueError(
            f"out_scale must be a scalar or have shape ({heads},), but has {scale.shape}"
        )
    return scale


def scaled_down(array: jax.Array, scale: jax.Array | None, dtype: np.dtype[Any]) -> jax.Array:
    """`array [..., heads, size]` over a scalar or `[heads]`, rounded once."""
    if scale is not None:
        wide = array if array.dtype == np.float64 else array.astype(jnp.float32)
        array = wide / scale.astype(wide.dtype).reshape(*[1] * (array.ndim - 2), scale.size, 1)
    return rounded(array, dtype)
