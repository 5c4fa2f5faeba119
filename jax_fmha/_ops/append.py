"""A serving step: attention over pages, after its own tokens have been appended to them."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jax_fmha._ffi import attention_call
from jax_fmha._ffi.forward_call import call_forward
from jax_fmha._jax.sharding import ResultType
from jax_fmha._ops.forward import Forward, forward
from jax_fmha._problem import Inputs, Options
from jax_fmha._xla.append import updated_arrays, with_new_tokens, with_updated


class AppendAndAttend(Forward):
    """Gives `out`, `lse` and `updated_arrays`. It takes no mask that needs several rounds.

    Where the sequences are a batch axis they share the pools, so that axis must not be sharded.
    """

    def result_types(self, operands: Inputs, options: Options) -> Sequence[ResultType]:
        pools = updated_arrays(operands, options.page_layout)
        return [
            *forward.result_types(operands, options),
            *(_type_of(pool, operands) for pool in pools),
        ]

    def with_xla(self, operands: Inputs, options: Options) -> Sequence[jax.Array]:
        return _after_a_scatter(forward.with_xla, operands, options)

    def with_partitioned_kernels(self, operands: Inputs, options: Options) -> Sequence[jax.Array]:
        return _after_a_scatter(forward.with_partitioned_kernels, operands, options)

    def with_kernels(self, operands: Inputs, options: Options) -> Sequence[jax.Array]:
        if attention_call.is_empty(operands, operands.batch_shape):
            return self.with_xla(operands, options)
        inputs = _with_own_pools(operands, options, operands.batch_shape)
        return call_forward(inputs, options, None, forward.result_types(inputs, options))


def _after_a_scatter(
    attend: Callable[[Inputs, Options], Sequence[jax.Array]], operands: Inputs, options: Options
) -> list[jax.Array]:
    inputs = _with_own_pools(with_new_tokens(operands, options), options, operands.batch_shape)
    return [*attend(inputs, options), *updated_arrays(inputs, options.page_layout)]


def _type_of(pool: jax.Array, inputs: Inputs) -> ResultType:
    sequence_axes = (-2,) * (inputs.query_offsets is None)
    return ResultType(pool.shape[inputs.batch_rank :], pool.dtype, sequence_axes)


def _with_own_pools(inputs: Inputs, options: Options, batch: tuple[int, ...]) -> Inputs:
    """Each element of a `vmap` writes to a copy."""

    def spread(pool: jax.Array) -> jax.Array:
        own = _type_of(pool, inputs)
        return jnp.broadcast_to(pool, own.along_batch(batch, 1) + own.shape)

    layout = options.page_layout
    return with_updated(inputs, layout, list(map(spread, updated_arrays(inputs, layout))))


append_and_attend = AppendAndAttend("append_and_attend")
