"""An FFI call that XLA may partition along its leading axes.

XLA partitions only axes that come first in every operand and result, whereas heads lie inside
tokens in memory. So the shapes are given in the order that the partitioner needs, and layouts say
how the axes lie in memory. The transposes on either side then compile to nothing.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_fmha._integers import is_symbolic, minimum
from jax_fmha._jax.sharding import partitioned_devices

Order = tuple[int, ...]  # Axes as they lie in memory, outermost first.
_ANY_SIZE = 2**20  # Shardy lets devices split an axis's last factor whatever its size.


class Operand(NamedTuple):
    array: jax.Array
    order: Order
    is_large: bool = False  # Then it is not repeated for every element that shares it.
    holds_scales_by_row: bool = False


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    order: Order
    holds_int64: bool = False  # As pairs of uint32, each with its low word first.


def custom_call(
    target: str,
    operands: Sequence[Operand],
    results: Sequence[Result],
    split_rank: int,
    aliases: Mapping[int, int] | None = None,
    **attributes: Any,
) -> list[jax.Array]:
    """Every operand and result has the same first `split_rank` axes, and at least one more.

    An operand after the first may have size 1 along some of them, if the target takes that too. So
    may a result, which the target sums along them. Either may reach the target in several copies,
    of which it uses the first and clears the others.
    `aliases` says which operands' memory is reused for which results. The partitioner drops them.
    """
    return _primitive.bind(
        *(operand.array for operand in operands),
        target=target,
        orders=tuple(operand.order for operand in operands),
        large=tuple(operand.is_large for operand in operands),
        results=tuple(results),
        split_rank=split_rank,
        aliases=tuple((aliases or {}).items()),
        # The types are listed because NumPy scalars of different types can compare equal.
        attributes=tuple((name, type(value), value) for name, value in attributes.items()),
    )


def _abstract_eval(*avals: Any, results: Sequence[Result], **_: Any) -> list[Any]:
    sharding = avals[0].sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        avals[0].update(shape=result.shape, dtype=jnp.dtype(result.dtype), sharding=sharding)
        for result in results
    ]


def _factor_names() -> Iterator[str]:
    yield from "ijklmnopqrstuvwxyz"
    yield from (f"z_{index}" for index in itertools.count(1))


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], split_rank: int) -> str:
    """Tells the Shardy propagator that the split axes correspond, and that no others do."""
    names, sizes = _factor_names(), {}

    def new_factor(size: int) -> str:
        sizes[name := next(names)] = _ANY_SIZE if is_symbolic(size) else size
        return name

    def factors_by_size(axis: int) -> dict[int, str]:
        """Copies for each device go with the outer part of the axis."""
        size, *_ = own = [aval.shape[axis] for aval in (*operands, *results)]
        least = minimum(*own)
        if size == 0 or least == size or size % least != 0:
            return {each: new_factor(each) for each in dict.fromkeys(own)}
        outer = new_factor(least)
        return {least: outer, size: outer + new_factor(size // least)}

    split = [factors_by_size(axis) for axis in range(split_rank)]

    def factors_of(aval: Any) -> str:
        leading = [known[size] for known, size in zip(split, aval.shape, strict=False)]
        return f"[{', '.join(leading + [new_factor(size) for size in aval.shape[split_rank:]])}]"

    def factors(avals: Sequence[Any]) -> str:
        return ", ".join(map(factors_of, avals))

    mapping = f"({factors(operands)})->({factors(results)})"
    # JAX 0.10 parses these in 32 bits. Only scratch is longer, along an axis that is never split.
    extents = ", ".join(f"{name}={min(size, 2**31 - 1)}" for name, size in sizes.items())
    return f"#sdy.op_sharding_rule<{mapping} {{{extents}}}, custom>"


def _lower(context: Any, *values: Any, large: Sequence[bool], **call: Any) -> Any:
    """XLA partitions only what every array spans, so those of size 1 may need copies."""
    rank, devices = call["split_rank"], partitioned_devices(context)
    split = context.avals_in[0].shape[:rank]
    if all(aval.shape[:rank] == split for aval in (*context.avals_in, *context.avals_out)):
        return _emit(context, *values, **call)
    # An exported program may be called from one that has more devices.
    is_open = context.module_context.lowering_parameters.for_export and not any(large)
    if devices == 1 and not (is_open and not context.avals_in[0].sharding.mesh.manual_axes):
        call["split_rank"] = 0
        return _emit(context, *values, **call)

    def spread(aval: Any, copies: Callable[[int], int]) -> Any:
        sizes = (
            own if own == size else copies(size)
            for own, size in zip(aval.shape, split, strict=False)
        )
        return aval.update(shape=(*sizes, *aval.shape[rank:]))

    # However many devices an axis is split among, each gets a copy. Shards that may be uneven hold
    # padding, which must not be summed with the rest.
    operands = [
        spread(aval, functools.partial(minimum, devices) if is_large else lambda size: size)
        for aval, is_large in zip(context.avals_in, large, strict=True)
    ]
    results = [
        spread(aval, lambda size: devices if size % devices == 0 else size)
        for aval in context.avals_out
    ]

    def repeated(*arrays: jax.Array) -> list[jax.Array]:
        return [jnp.broadcast_to(*pair) for pair in zip(arrays, _shapes(operands), strict=True)]

    def summed(*arrays: jax.Array) -> list[jax.Array]:
        return list(map(_summed_to, arrays, call["results"]))

    values = mlir.lower_fun(repeated)(context.replace(avals_out=operands), *values)
    values = _emit(context.replace(avals_in=operands, avals_out=results), *values, **call)
    return mlir.lower_fun(summed)(context.replace(avals_in=results), *values)


def _shapes(avals: Sequence[Any]) -> list[tuple[int, ...]]:
    return [aval.shape for aval in avals]


def _summed_to(array: jax.Array, result: Result) -> jax.Array:
    axes = tuple(axis for axis, size in enumerate(result.shape) if size != array.shape[axis])
    if not axes:
        return array
    if not result.holds_int64:
        return array.sum(axes, keepdims=True)

    def total(words: jax.Array) -> jax.Array:
        return words.sum(axes, jnp.uint32, keepdims=True)

    low, high = array[..., 0::2], array[..., 1::2]
    carries = (total(low >> 16) + (total(low & 0xFFFF) >> 16)) >> 16
    return jnp.stack([total(low), total(high) + carries], -1).reshape(result.shape)


def _emit(
    context: Any,
    *values: Any,
    target: str,
    orders: Sequence[Order],
    results: Sequence[Result],
    split_rank: int,
    aliases: Sequence[tuple[int, int]],
    attributes: Sequence[tuple[str, type, Any]],
) -> Any:
    frontend, partitioning = {"num_batch_dims": str(split_rank)}, {}
    if jax.config.jax_use_shardy_partitioner:
        rule = _sharding_rule(context.avals_in, context.avals_out, split_rank)
        if is_symbolic(*(size for aval in context.avals_out for size in aval.shape)):
            # Until the sizes are known the call has more operands, which a verified rule would have
            # to cover. In this form, which is how rules pass through HLO, it is read only later.
            frontend["xla.sdy.sharding_rule"] = rule
        else:
            partitioning["sdy.sharding_rule"] = ir.Attribute.parse(rule)
    partitioning["mhlo.frontend_attributes"] = mlir.ir_attribute(frontend)
    lowering = jax.ffi.ffi_lowering(
        target,
        operand_layouts=[order[::-1] for order in orders],
        result_layouts=[result.order[::-1] for result in results],
        operand_output_aliases=dict(aliases),
        extra_attributes=partitioning,
    )
    named = {
        name: np.array(value, np.int64) if kind is tuple else value
        for name, kind, value in attributes
    }
    # XLA would have the call write straight into a slice, even one that is an operand. Each result
    # has a barrier of its own, because XLA can look through one on a tuple.
    written = lowering(context, *values, **named)
    return [stablehlo.OptimizationBarrierOp([value]).results[0] for value in written]


_primitive = Primitive("jax_fmha_custom_call")
_primitive.multiple_results = True
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)
