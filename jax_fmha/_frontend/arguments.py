"""Checks and converts the kinds of argument that the public functions share.

Each error names the argument, what was given and what is accepted.
"""

import numbers
from collections.abc import Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_fmha._integers import is_at_most, is_symbolic
from jax_fmha._jax import sharding
from jax_fmha._jax.operation import Implementation
from jax_fmha._xla.offsets import rising

Integers = ArrayLike | Sequence[Any]
Int32s = jax.Array | np.ndarray[Any, np.dtype[np.int32]]  # On the host if they were given there.
Array = TypeVar("Array", jax.Array, np.ndarray[Any, Any])

_INT32 = np.iinfo(np.int32)
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))


def _names(more_dtypes: tuple[Any, ...]) -> str:
    *others, last = map(str, more_dtypes + _FLOATS)
    return f"{', '.join(others)} or {last}"


def describe(value: Any) -> str:
    if isinstance(value, jax.core.Tracer):
        return f"a traced {jax.typeof(value).str_short()}"
    if isinstance(value, jax.Array) and value.size > 8:
        return f"an array of {value.dtype} with shape {value.shape}"
    if isinstance(value, np.ndarray) and len(repr(value)) > 60:
        return f"a NumPy array of {value.dtype} with shape {value.shape}"
    return repr(value) if len(repr(value)) <= 60 else f"a {type(value).__name__}"


def is_on_device(value: Any) -> bool:
    """Whether `value` is or holds a JAX array or a symbolic size, which the host cannot read."""
    if isinstance(value, jax.Array):
        return True
    return any(isinstance(leaf, jax.Array) or is_symbolic(leaf) for leaf in jax.tree.leaves(value))


def with_dtype(array: jax.Array, dtype: Any) -> jax.Array:
    """`astype` takes an eager call 15 microseconds even where it has nothing to do."""
    return array if array.dtype == dtype and not array.weak_type else array.astype(dtype)


def as_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, jax.Array):  # Eager calls would spend a tenth of their time below.
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array, but is {describe(value)}") from error


def real_array(name: str, value: Any) -> jax.Array:
    array = as_array(name, value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} must hold real numbers, but holds {array.dtype}")
    return array


def floating_array(
    name: str,
    value: Any,
    axes: tuple[str, ...],
    *,
    batched: bool = True,
    also: tuple[Any, ...] = (),
) -> jax.Array:
    """`axes` names the last axes. If `batched`, there may be any number of others before them."""
    array = as_array(name, value)
    if array.dtype not in _FLOATS + also:
        raise TypeError(f"{name} must be {_names(also)}, but is {array.dtype}")
    if array.ndim < len(axes) or (array.ndim > len(axes) and not batched):
        shape = ", ".join(["..."] * batched + list(axes))
        raise ValueError(f"{name} must have shape [{shape}], but has {array.shape}")
    return array


def floating_dtype(
    name: str, value: Any, default: Any, also: tuple[Any, ...] = ()
) -> np.dtype[Any]:
    try:
        dtype = np.dtype(default if value is None else value)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in _FLOATS + also:
        raise TypeError(f"{name} must be {_names(also)}, but is {describe(value)}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError(f"{name} is {dtype}, which needs jax_enable_x64")
    return dtype


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_, numbers.Integral)):
        raise TypeError(
            f"{name} must be True or False, and static under jit, but is {describe(value)}"
        )
    return bool(value)


def implementation(value: Any) -> Implementation:
    if value is not None and not (isinstance(value, str) and value in ("cuda", "xla")):
        raise ValueError(f"implementation must be 'cuda', 'xla' or None, but is {describe(value)}")
    return cast(Implementation, value)


def axis_size(axis_name: Any) -> int:
    try:
        return jax.lax.axis_size(axis_name)
    except NameError as error:
        raise ValueError(
            f"axis_name must name an axis of an enclosing shard_map or vmap, but is {axis_name!r}"
        ) from error


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def integers(name: str, value: Any, low: int = _INT32.min, high: int = _INT32.max) -> jax.Array:
    """Any integers as int32. Values on the host must lie from `low` to `high`.

    Values on a device cannot be checked without waiting for it. They saturate instead of wrapping.
    """
    if is_on_device(value):
        return _device_integers(name, value)
    return jnp.asarray(host_integers(name, value, low, high))


def _device_integers(name: str, value: Any) -> jax.Array:
    array = as_array(name, value)
    if array.dtype != np.int32:
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"{name} must hold integers, but holds {array.dtype}")
        own = jnp.iinfo(array.dtype)
        if own.max > _INT32.max:
            array = jnp.clip(array, max(own.min, _INT32.min), _INT32.max)
    return with_dtype(array, np.int32)


def integers_in_place(
    name: str, value: Any, low: int = _INT32.min, high: int = _INT32.max
) -> Int32s:
    """The same, but values on the host stay there, where they can be read even under `jit`."""
    if is_on_device(value):
        return _device_integers(name, value)
    return host_integers(name, value, low, high)


def saturated(name: str, value: Any) -> Int32s:
    """The same for bounds and page ids, where any value beyond int32 means what its limit does."""
    if is_on_device(value):
        return _device_integers(name, value)
    array = any_host_integers(name, value)
    is_low, is_high = array < _INT32.min, array > _INT32.max
    fitting = np.where(is_low | is_high, 0, array).astype(np.int32)
    return np.where(is_low, _INT32.min, np.where(is_high, _INT32.max, fitting))


def any_host_integers(name: str, value: Any) -> np.ndarray[Any, Any]:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise TypeError(f"{name} must be an array, but is {describe(value)}") from error
    if array.dtype.kind == "f":  # As is an empty list, or one with ints on both sides of 2**63.
        array = np.asarray(value, object)
    if array.dtype.kind not in "iu" and not all(map(is_integer, array.flat)):
        raise TypeError(f"{name} must hold integers, but is {describe(value)}")
    return array


def host_integers(
    name: str, value: Any, low: int = _INT32.min, high: int = _INT32.max
) -> np.ndarray[Any, np.dtype[np.int32]]:
    array = any_host_integers(name, value)
    high = _INT32.max if is_symbolic(high) else high  # The device then clamps them.
    outside = array[(array < low) | (array > high)]
    if outside.size:
        raise ValueError(f"{name} must lie from {low} to {high}, but holds {outside[0]}")
    return array.astype(np.int32)


def offsets(name: str, value: Any, total: int) -> Int32s:
    """Boundaries of consecutive runs among `total` things. The result never falls.

    An offset below 0 or an earlier one counts as that, since servers pad with zeros or -1.
    """
    array = integers(name, value) if is_on_device(value) else any_host_integers(name, value)
    if array.ndim != 1 or array.size == 0:
        raise ValueError(f"{name} must have shape [count + 1], but has {array.shape}")
    if is_symbolic(array.size) and not is_at_most(2, array.size):
        raise ValueError(
            f"{name} must have a symbolic shape like 'count + 1', which is known to be at least 2, "
            f"but has {array.shape}"
        )
    if is_symbolic(total):
        return rising(sharding.with_spec(jnp.asarray(saturated(name, array)), (None,)), total)
    if isinstance(array, jax.Array):
        return rising(sharding.with_spec(array, (None,)), min(total, _INT32.max))
    return np.maximum.accumulate(host_integers(name, np.maximum(array, 0), 0, total))


def booleans(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """A boolean array that broadcasts to `shape`. The result has that shape's rank."""
    array = as_array(name, value)
    if array.dtype != bool:
        raise TypeError(f"{name} must be boolean, but is {array.dtype}")
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    sizes = zip(padded, shape, strict=False)
    if array.ndim > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(f"{name} must broadcast to shape {shape}, but has {array.shape}")
    return array.reshape(padded)


def per_batch(name: str, array: Array, batch_shape: tuple[int, ...]) -> Array:
    """One value for all, or one for each batch element. The result has the batch's rank."""
    # jax.nn takes [1] for inputs without a batch axis.
    if array.shape == () or (array.shape == (1,) and batch_shape == ()):
        return array.reshape([1] * len(batch_shape))
    if array.shape != batch_shape:
        raise ValueError(
            f"{name} must be a scalar or have the batch's shape {batch_shape}, "
            f"but has shape {array.shape}"
        )
    return array


def real_scalar(name: str, value: Any) -> float | jax.Array:
    """A Python float, unless the value is on a device. As in jax.nn, it may have axes of 1."""
    if type(value) is float and abs(value) <= _LARGEST_FLOAT32:  # As every call's defaults are.
        return value
    array = as_array(name, value) if is_on_device(value) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} must be a real number, but is {describe(value)}")
    if array.size != 1:
        raise ValueError(f"{name} must be a scalar, but has shape {array.shape}")
    array = array.reshape(())
    if isinstance(array, jax.Array):
        return array
    if not abs(float(array)) <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} must be finite in float32, but is {value}")
    return float(array)


def window(value: Any, is_causal: bool) -> tuple[int | None, int | None]:
    """`local_window_size` and causality as bounds to the left and right of a query."""
    if value is None:
        return None, 0 if is_causal else None
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        value = value.tolist()
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2 or not all(side is None or is_integer(side) for side in sides):
        raise TypeError(
            "local_window_size must be an int or a pair (left, right) of ints or None, and static "
            f"under jit, but is {describe(value)}"
        )
    if any(side is not None and side < 0 for side in sides):
        raise ValueError(
            f"local_window_size must not be negative, but is {value}; use None for a side "
            "without a bound"
        )
    left, right = (None if side is None else int(side) for side in sides)
    return left, 0 if is_causal else right
