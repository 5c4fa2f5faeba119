"""The calls on which cuDNN gives the documented results, and what it needs for that."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_fmha._cudnn import calls
from jax_fmha._cudnn.delta import output_with_delta
from jax_fmha._problem import Cotangents, Inputs, Options, Request
from jax_fmha._xla.visibility import live_keys, rows_of

_MAX_HEAD_SIZE = 128
_MAX_ELEMENTS = 2**31 - 1
_MIN_TOKENS = 256  # With fewer, memory is the limit, and the kernels have split-KV.
_MIN_BACKWARD_PRODUCTS = 2**34  # The host waits for a branch, which smaller calls do not repay.
_MAX_LSE = 2**13  # cuDNN takes it as one float32, whose rounding scales a row of P.
_TAKEN = {"query", "key", "value", "query_lengths", "key_lengths", "packed"}


def takes_forward(inputs: Inputs, options: Options) -> bool:
    """Not under a gradient, which needs the bits of `out` that cuDNN rounds away."""
    return _takes(inputs, options) and not (options.has_low_parts or options.has_max_logit)


def takes_backward(operands: Cotangents, request: Request) -> bool:
    inputs = operands.inputs
    if request.is_part or operands.saved.out_low is None or not _takes(inputs, request.options):
        return False
    if inputs.query.dtype != jnp.bfloat16:
        return False  # Its small dS underflow in float16.
    products = inputs.query.size * inputs.keys
    return operands.batch_shape == inputs.batch_shape and products >= _MIN_BACKWARD_PRODUCTS


def _takes(inputs: Inputs, options: Options) -> bool:
    given = {name for name, each in inputs._asdict().items() if jax.tree.leaves(each)}
    if given - _TAKEN or options.has_functions or not options.score_mod.is_identity:
        return False
    query, key, value = arrays = inputs.query, inputs.key, inputs.value
    if query.dtype.itemsize != 2 or {key.dtype, options.out_dtype} != {query.dtype}:
        return False
    if any(array.shape[: inputs.batch_rank] != inputs.batch_shape for array in arrays):
        return False
    queries, _, head_size = query.shape[-3:]
    return (
        not options.reproducible
        and 0 < options.scale < math.inf
        and head_size == value.shape[-1]
        and head_size in range(8, _MAX_HEAD_SIZE + 1, 8)
        and min(queries, inputs.keys) >= _MIN_TOKENS
        and all(0 < array.size <= _MAX_ELEMENTS for array in arrays)
        and _settings(inputs, options) is not None
        and calls.is_available()
    )


def _settings(inputs: Inputs, options: Options) -> calls.Settings | None:
    """cuDNN's diagonal starts at the first key. Its window is causal, and needs `T <= S`."""
    queries, position = inputs.query.shape[-3], options.first_query_position
    last = None if options.right is None else position + options.right  # Of the first row.
    first = None if options.left is None else position - options.left
    is_causal = last is not None and last < inputs.keys - 1
    if is_causal and last != 0:
        return None
    if first is None or first + queries - 1 <= 0:
        return calls.Settings(options.scale, is_causal, None)
    if is_causal and first < 0 and queries <= inputs.keys:
        return calls.Settings(options.scale, True, -first)
    return None


class _Problem:
    """A call in cuDNN's layout. cuDNN reads dead data, and has no answer for an empty row."""

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.inputs = inputs
        settings = _settings(inputs, options)
        assert settings is not None
        self.settings = settings
        rows = rows_of(inputs, options)
        has_lengths = inputs.key_lengths is not None or inputs.query_lengths is not None
        has_later_keys = settings.is_causal and inputs.keys > inputs.query.shape[-3]
        self.sees_a_key = rows.sees_a_key if has_lengths else None
        self.is_live_key = live_keys(rows, inputs.keys) if has_lengths or has_later_keys else None
        key_lengths = None
        if inputs.key_lengths is not None:
            spanning = jnp.broadcast_to(inputs.key_lengths, inputs.batch_shape)
            key_lengths = jnp.clip(spanning[..., 0].ravel(), 1, inputs.keys)
        self.operands = calls.Operands(
            self.rows(inputs.query), self.keys(inputs.key), self.keys(inputs.value), key_lengths
        )

    def rows(self, array: jax.Array, filler: float = 0) -> jax.Array:
        """From `[*b, T, G, ...]` to `[B, T, N, ...]`, with `filler` in the empty rows."""
        return self._merged(self._where(self.sees_a_key, array, filler), 2)

    def keys(self, array: jax.Array) -> jax.Array:
        return self._merged(self._where(self.is_live_key, array, 0), 1)

    def restored_rows(self, array: jax.Array, filler: float = 0) -> jax.Array:
        heads = self.inputs.batch_shape[-1], self.inputs.query.shape[-2]
        return self._where(self.sees_a_key, self._restored(array, heads), filler)

    def restored_keys(self, array: jax.Array) -> jax.Array:
        return self._where(self.is_live_key, self._restored(array, self.inputs.batch_shape[-1:]), 0)

    def _merged(self, array: jax.Array, head_axes: int) -> jax.Array:
        rank = self.inputs.batch_rank
        array = lax.collapse(array.swapaxes(rank - 1, rank), rank, rank + head_axes)
        return array.reshape(-1, *array.shape[rank - 1 :])

    def _restored(self, array: jax.Array, heads: tuple[int, ...]) -> jax.Array:
        batch = self.inputs.batch_shape[:-1]
        array = array.reshape(*batch, array.shape[1], *heads, *array.shape[3:])
        return array.swapaxes(len(batch), len(batch) + 1)

    @staticmethod
    def _where(is_live: jax.Array | None, array: jax.Array, filler: float) -> jax.Array:
        if is_live is None:
            return array
        return jnp.where(jnp.expand_dims(is_live, range(is_live.ndim, array.ndim)), array, filler)


def forward(inputs: Inputs, options: Options) -> list[jax.Array]:
    problem = _Problem(inputs, options)
    out, lse = calls.forward(problem.operands, problem.settings)
    return [problem.restored_rows(out), problem.restored_rows(lse.mT, -jnp.inf)]


def backward(
    operands: Cotangents,
    request: Request,
    with_kernels: Callable[[Cotangents, Request], Sequence[jax.Array]],
) -> list[jax.Array]:
    """From the residuals of the kernels' forward pass. The kernels take the unusual data."""
    problem, saved = _Problem(operands.inputs, request.options), operands.saved
    assert saved.out_low is not None
    dout = problem.rows(operands.dout)
    out, is_exact = output_with_delta(
        problem.rows(saved.out.astype(jnp.float32) + saved.out_low.astype(jnp.float32)),
        dout,
        None if operands.dlse is None else problem.rows(operands.dlse),
    )
    lse = problem.rows(saved.lse + saved.lse_low)
    is_exact &= jnp.abs(lse) < _MAX_LSE

    rank = operands.inputs.batch_rank

    def in_memory_order(arrays: Any) -> Any:
        """And back. JAX 0.10 copies what enters a branch with its axes in any other."""
        return jax.tree.map(lambda x: x.swapaxes(rank - 1, rank) if x.ndim > rank else x, arrays)

    def by_cudnn(_: Cotangents) -> list[jax.Array]:
        dq, dk, dv = calls.backward(problem.operands, out, lse.mT, dout, problem.settings)
        gradients = {
            "query": problem.restored_rows(dq),
            "key": problem.restored_keys(dk),
            "value": problem.restored_keys(dv),
        }
        return in_memory_order([gradients[name] for name in request.names])

    def by_kernels(own: Cotangents) -> list[jax.Array]:
        return in_memory_order(list(with_kernels(in_memory_order(own), request)))

    unpacked = operands._replace(inputs=operands.inputs._replace(packed=None))
    return in_memory_order(
        lax.cond(is_exact.all(), by_cudnn, by_kernels, in_memory_order(unpacked))
    )
