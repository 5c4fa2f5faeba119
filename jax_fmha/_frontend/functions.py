"""Traces a user's score_mod or mask_mod, and explains what is wrong with one that fails."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fmha._frontend.arguments import describe

Function = Callable[..., Any]
_INDICES = ("b", "h", "q_idx", "kv_idx")


def checked_score_mod(function: Any, dtype: DTypeLike) -> Function:
    """The same function, with errors that name it, and a result of `dtype`."""
    call = _explained("score_mod", function, ("score", *_INDICES))

    def score_mod(*arguments: jax.Array) -> jax.Array:
        result = call(*arguments)
        if not any(jnp.issubdtype(result.dtype, kind) for kind in (jnp.floating, jnp.integer)):
            raise TypeError(
                f"score_mod must return a real number, but returns {result.dtype}; to hide keys, "
                "return -inf or use mask_mod"
            )
        return result.astype(dtype)

    return score_mod


def checked_mask_mod(function: Any, name: str = "mask_mod") -> Function:
    """The same function, with errors that name it."""
    call = _explained(name, function, _INDICES)

    def mask_mod(*arguments: jax.Array) -> jax.Array:
        result = call(*arguments)
        if result.dtype != bool:
            raise TypeError(
                f"{name} must return a boolean, with True for visible, but returns {result.dtype}"
            )
        return result

    return mask_mod


def _explained(name: str, function: Any, parameters: tuple[str, ...]) -> Callable[..., jax.Array]:
    form = f"({', '.join(parameters)})"
    if not callable(function):
        raise TypeError(f"{name} must be a function of {form}, but is {describe(function)}")
    try:
        signature = inspect.signature(function)
        signature.bind(*parameters)
    except ValueError:  # Some built-in callables have no signature.
        pass
    except TypeError:
        raise TypeError(f"{name} must take {form}, but takes {signature}") from None

    def call(*arguments: jax.Array) -> jax.Array:
        try:
            result = function(*arguments)
        except jax.errors.TracerBoolConversionError as error:
            raise TypeError(
                f"{name} gets traced scalars, so it cannot use Python's if, and, or, not, min, max "
                "or chained comparisons on them; use jnp.where, &, |, ~, jnp.minimum and "
                "jnp.maximum"
            ) from error
        except (
            jax.errors.TracerArrayConversionError,
            jax.errors.TracerIntegerConversionError,
        ) as error:
            raise TypeError(
                f"{name} gets traced scalars, so it cannot index a NumPy array or a list with "
                "them, or pass them to NumPy; convert the array with jnp.asarray, and use jnp"
            ) from error
        except jax.errors.ConcretizationTypeError as error:
            raise TypeError(
                f"{name} gets traced scalars, so it cannot make Python numbers of them; use "
                "astype, and jnp in place of math"
            ) from error
        except Exception as error:
            if type(error).__name__ != "ShardingTypeError":  # JAX does not export it.
                raise
            raise TypeError(
                f"{name} uses an array that is sharded along an Explicit mesh axis in a way that "
                "JAX refuses; index jax.sharding.reshard(array, PartitionSpec()) in its place"
            ) from error
        if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
            raise TypeError(f"{name} must return a scalar, but returns {describe(result)}")
        if np.ndim(result):
            raise ValueError(f"{name} must return a scalar, but returns shape {np.shape(result)}")
        return jnp.asarray(result)

    return call
