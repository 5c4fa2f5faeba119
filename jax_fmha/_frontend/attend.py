"""What the attention functions share: common checks, and the way to the primitive."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_fmha import _quantized
from jax_fmha._frontend import arguments, programmable
from jax_fmha._frontend import options as option_checks
from jax_fmha._frontend.options import Given
from jax_fmha._frontend.precision import exceeds_tf32
from jax_fmha._integers import is_at_most
from jax_fmha._jax import sharding
from jax_fmha._jax.derivatives import without_derivative
from jax_fmha._jax.operation import Implementation
from jax_fmha._layouts import NHD, Layout
from jax_fmha._ops.attention_derivatives import RESIDUAL_NAME
from jax_fmha._ops.forward import Forward, forward
from jax_fmha._parallel.collectives import copied
from jax_fmha._parallel.whole_arrays import ContextParallel
from jax_fmha._problem import (
    Blocks,
    Inputs,
    NewTokens,
    Options,
    Packing,
    Scales,
    is_by_row,
    working_dtype,
)
from jax_fmha._xla import one_key
from jax_fmha._xla.dropout import head_seeds
from jax_fmha._xla.quantization import E4M3
from jax_fmha._xla.visibility import indices

Window = int | Sequence[int | None] | None
Bind = Callable[[Inputs], list[jax.Array]]
_NO_DERIVATIVE = "attention with 8-bit inputs or outputs cannot be differentiated"


@dataclasses.dataclass(frozen=True)
class Form:
    """What sets the public functions apart. All fields but the last three are `Options`'s."""

    first_query_position: int = 0
    page_layout: Layout = NHD
    packing: Packing = None
    latent_value_size: int | None = None
    has_equal_offsets: bool = False
    block_size: int = 1
    operation: Callable[..., Sequence[jax.Array]] = forward
    refusal: str | None = None  # Why it cannot be differentiated.
    # Calls `bind`, between changes to the arrays, which under `jit` cost the host nothing.
    frame: Callable[[Bind, Inputs, Options], list[jax.Array]] | None = None


def check_head_size(query: jax.Array, key: jax.Array, name: str) -> None:
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"{name} must have the head size of query {query.shape}, but has shape {key.shape}"
        )


def check_agreement(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    names: tuple[str, str],
    pool_heads: int | None = None,
) -> None:
    """`names` are those of the key and the value. Pools come with their number of heads."""
    _quantized.check_types(query, key, value, names, are_pools=pool_heads is not None)
    key_name, value_name = names
    check_head_size(query, key, key_name)
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"{value_name} must match {key_name} {key.shape} in all but the last axis, "
            f"but has shape {value.shape}"
        )
    query_heads, key_heads = query.shape[-2], key.shape[-2] if pool_heads is None else pool_heads
    if query_heads % key_heads if key_heads else query_heads:
        raise ValueError(
            f"the heads of {key_name} must divide those of query, but {key_name} has {key_heads} "
            f"and query {query_heads}"
        )


def attend(inputs: Inputs, form: Form, given: Given) -> list[jax.Array]:
    """Gives `out`, `lse`, and any `max_logit` or updated pools.

    `inputs` are checked and laid out as the caller's. Pools have no batch axes, and the frame
    puts their heads first.
    """
    heads, head_size = inputs.query.shape[-2:]
    scale: float | jax.Array = max(head_size, 1) ** -0.5
    if given.scale is not None:
        scale = arguments.real_scalar("scale", given.scale)
    # Constants become attributes of the call, which saves the kernels that would fill arrays.
    constant_scale, scales = (scale, None) if isinstance(scale, float) else (1.0, scale)
    dropout, rng = option_checks.dropout(given)
    out_dtype, out_scale = (
        _quantized.out_dtype(given.out_dtype, inputs.query),
        _quantized.out_scale(given.out_scale, heads),
    )
    # Only the kernels for 8-bit keys can write e4m3.
    writes_bytes = (
        out_dtype == E4M3 and inputs.has_8_bit_keys and isinstance(form.operation, Forward)
    )
    rounds_later = not writes_bytes and (out_dtype == E4M3 or out_scale is not None)
    options = Options(
        *arguments.window(given.local_window_size, arguments.flag("is_causal", given.is_causal)),
        form.first_query_position,
        constant_scale,
        working_dtype(out_dtype) if rounds_later else out_dtype,
        arguments.flag("reproducible", given.reproducible),
        form.page_layout,
        option_checks.score_mod(given),
        dropout,
        form.packing,
        form.latent_value_size,
        has_max_logit=arguments.flag("return_max_logit", given.return_max_logit),
        block_size=form.block_size,
    )
    inputs = inputs._replace(
        scale=scales,
        slopes=option_checks.per_head("alibi_slopes", given.alibi_slopes, heads),
        sinks=option_checks.per_head("sinks", given.sinks, heads),
    )
    inputs, options = programmable.with_functions(inputs, options, given)
    if options.has_functions or inputs.slopes is not None:
        options = dataclasses.replace(options, has_equal_offsets=form.has_equal_offsets)
    if inputs.global_keys is not None and options.left is None and inputs.range_starts is None:
        inputs = inputs._replace(global_keys=None)  # Nothing hides them anyway.
    refusal = form.refusal or (
        _NO_DERIVATIVE if inputs.has_8_bit_keys or out_dtype == E4M3 else None
    )
    if refusal and out_scale is not None:
        out_scale = without_derivative(refusal, out_scale)
    if writes_bytes and out_scale is not None:
        inputs = inputs._replace(out_scales=jnp.broadcast_to(out_scale, (heads,)))
    out, *others = _run(
        inputs, rng, options, _implementation(inputs, given), form.operation, refusal, form.frame
    )
    return [_quantized.scaled_down(out, out_scale, out_dtype) if rounds_later else out, *others]


def returned(results: Sequence[jax.Array], return_lse: bool) -> Any:
    """What a public function makes of `attend`'s results."""
    out, lse, *max_logit = results
    return (out, *[lse] * return_lse, *max_logit) if return_lse or max_logit else out


def _implementation(inputs: Inputs, given: Given) -> Implementation:
    implementation = arguments.implementation(given.implementation)
    if not exceeds_tf32(given.precision) or inputs.query.dtype != jnp.float32:
        return implementation
    if implementation == "cuda":
        raise ValueError(
            "implementation='cuda' is not possible: the kernels multiply float32 as TF32 does, but "
            "precision, or else jax.default_matmul_precision, asks for more"
        )
    return "xla"


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _run(
    inputs: Inputs,
    rng: jax.Array | None,
    options: Options,
    implementation: Implementation,
    operation: Callable[..., Sequence[jax.Array]],
    refusal: str | None,
    frame: Any,
) -> list[jax.Array]:
    if refusal:
        inputs = without_derivative(refusal, inputs)
    bind = functools.partial(
        _bind, rng=rng, options=options, implementation=implementation, operation=operation
    )
    return bind(inputs) if frame is None else frame(bind, inputs, options)


def _bind(
    inputs: Inputs,
    rng: jax.Array | None,
    options: Options,
    implementation: Implementation,
    operation: Callable[..., Sequence[jax.Array]],
) -> list[jax.Array]:
    """Makes the KV heads a batch axis, as the primitive needs, and puts them back."""
    query = inputs.query
    row_spec, mesh = sharding.spec_of(query)[:-1], jax.typeof(query).sharding.mesh
    *batch, queries, query_heads, head_size = query.shape
    rank, is_paged = len(batch), inputs.page_table is not None
    if is_paged:
        query = _following_heads_of(inputs.key, query)
    # On an Explicit mesh, each device needs a KV head of its own.
    key_heads = math.lcm(inputs.key.shape[0 if is_paged else -2], sharding.shard_count(query, -2))
    if key_heads == 1 and implementation != "xla":
        copies = _copies_of_the_key_head(inputs, operation)
        if copies > 1:

            def repeated(array: jax.Array) -> jax.Array:
                return jnp.broadcast_to(array, (*array.shape[:-2], copies, array.shape[-1]))

            def with_copies(own: Inputs) -> list[jax.Array]:
                key, value = (copied(repeated, each) for each in (own.key, own.value))
                own = own._replace(key=key, value=value)
                return _bind(own, rng, options, implementation, operation)

            # The backward pass repeats them again. Otherwise every layer would keep the copies.
            policy = jax.checkpoint_policies.save_only_these_names(RESIDUAL_NAME)
            return jax.checkpoint(with_copies, policy=policy, prevent_cse=False)(inputs)

    def by_key_head(array: jax.Array, is_pool: bool = is_paged) -> jax.Array:
        array = jnp.expand_dims(array, range(rank)) if is_pool else jnp.moveaxis(array, -2, rank)
        return _with_heads(key_heads, array, rank)

    groups = key_heads, query_heads // max(key_heads, 1)
    arranged: dict[str, Any] = {
        "query": jnp.swapaxes(query.reshape(*batch, queries, *groups, head_size), -4, -3),
        "key": by_key_head(inputs.key),
        "value": by_key_head(inputs.value),
        "packed": _packed_by_head(inputs.packed, options.packing, rank, groups[0]),
    }
    for name, array in _with_an_axis_of_heads(inputs, rng, options).items():
        arranged[name] = _in_groups(array, rank, groups, query)
    if inputs.key_indices is not None:
        arranged["key_indices"] = by_key_head(inputs.key_indices, False)
    if inputs.mask_blocks is not None:
        arranged["mask_blocks"] = Blocks(
            *(_in_groups(array, rank, groups, query) for array in inputs.mask_blocks)
        )
    for name in ("score_arrays", "mask_arrays"):
        arranged[name] = tuple(
            jnp.expand_dims(array, range(rank + 1)) for array in getattr(inputs, name)
        )
    if (new := inputs.new_tokens) is not None:
        arranged["new_tokens"] = NewTokens(
            by_key_head(new.key, False),
            by_key_head(new.value, False),
            jax.tree.map(lambda table: jnp.expand_dims(table, range(rank + 1)), new.rotary),
            None if new.positions is None else jnp.expand_dims(new.positions, rank),
        )
    if programmable.reads(options, "b"):
        elements = jnp.arange(math.prod(batch), dtype=jnp.int32)
        inputs = inputs._replace(batch_index=elements.reshape(batch))
    for name in ("query_scales", "key_scales", "value_scales"):
        if is_by_row(scales := getattr(inputs, name)):
            arranged[name] = jax.tree.map(by_key_head, scales)
        elif scales is not None:
            values = jnp.expand_dims(scales.values, range(rank + 2 - scales.values.ndim)).mT
            if name == "query_scales":
                values = _in_groups(values, rank, groups, query).mT
            else:
                values = _with_heads(key_heads, values, rank)
            arranged[name] = Scales(values, scales.block_tokens)
    if inputs.scale is not None:
        inputs = inputs._replace(
            scale=inputs.scale.astype(working_dtype(query.dtype)).reshape([1] * rank)
        )

    metadata = inputs._replace(**dict.fromkeys(arranged))  # type: ignore[arg-type]
    inputs = jax.tree.map(lambda array: jnp.expand_dims(array, rank), metadata)._replace(**arranged)
    if implementation is None and operation is forward and one_key.applies(inputs, options):
        implementation = "xla"
    results, max_logit = options.without_max_logit(
        operation(inputs, options, inputs.batch_rank, implementation)
    )
    out, lse, *pools = results

    out = jnp.swapaxes(out, -4, -3).reshape(*query.shape[:-1], out.shape[-1])
    lse = jnp.swapaxes(lse, -3, -2).reshape(query.shape[:-1])
    mesh = None if mesh.empty else mesh
    head_spec = (*row_spec[:rank], row_spec[-1])
    return [
        sharding.with_spec(out, (*row_spec, None), mesh),
        sharding.with_spec(lse, row_spec, mesh),
        *(sharding.with_spec(x.reshape(*batch, query_heads), head_spec, mesh) for x in max_logit),
        *(pool.squeeze(tuple(range(rank))) for pool in pools),
    ]


def _copies_of_the_key_head(inputs: Inputs, operation: Any) -> int:
    """The only one is repeated, since on Auto axes XLA partitions the kernels by KV head alone.

    A device may get several copies, so this leaves out keys that would outgrow the queries.
    """
    if inputs.page_table is not None or inputs.key_indices is not None:
        return 1
    *batch, queries, heads, _ = inputs.query.shape
    taken = operation.axis_names if isinstance(operation, ContextParallel) else ()
    axes = sharding.auto_axes(inputs.query, taken)
    count = sharding.likely_head_shards(axes, math.prod(batch), heads)
    return count if is_at_most(count * inputs.key.shape[-3], heads * queries) else 1


def _with_an_axis_of_heads(
    inputs: Inputs, rng: jax.Array | None, options: Options
) -> dict[str, jax.Array]:
    """The optional inputs that have one after the batch axes."""
    batch, heads = inputs.query.shape[:-3], inputs.query.shape[-2]
    arrays = {"mask": inputs.mask, "bias": inputs.bias}
    for name in ("slopes", "sinks", "out_scales"):
        if (array := getattr(inputs, name)) is not None:
            array = array.astype(working_dtype(inputs.query.dtype))
            arrays[name] = jnp.expand_dims(array, range(len(batch)))
    if programmable.reads(options, "h"):
        arrays["head_index"] = indices(heads, len(batch) + 1)
    if rng is not None and options.dropout is not None:
        arrays["dropout_seeds"] = head_seeds(rng, batch, heads, options.dropout.is_broadcast)
    return {name: array for name, array in arrays.items() if array is not None}


def _in_groups(array: jax.Array, axis: int, groups: tuple[int, int], query: jax.Array) -> jax.Array:
    """Splits an axis of query heads, which may have size 1, into KV heads and their groups."""
    spec = sharding.spec_of(array)
    if spec[axis] not in (None, sharding.spec_of(query)[-2]):
        array = sharding.whole_along(array, axis)
    groups = (1, 1) if array.shape[axis] == 1 else groups
    return array.reshape(*array.shape[:axis], *groups, *array.shape[axis + 1 :])


def _packed_by_head(
    packed: jax.Array | None, packing: Packing, axis: int, key_heads: int
) -> jax.Array | None:
    if packed is None:
        return None
    packed = jnp.moveaxis(jax.lax.stop_gradient(packed), -3 if packing == "grouped" else -2, axis)
    return packed if packed.shape[axis] == key_heads else None  # Unless they were repeated.


def _following_heads_of(pool: jax.Array, query: jax.Array) -> jax.Array:
    """Sharded pools are too large to move, so queries that are not sharded go to them."""
    heads = sharding.spec_of(pool)[0]
    if heads is None or any(sharding.spec_of(query)):
        return query
    spec = (*[None] * (query.ndim - 2), heads, None)
    return sharding.with_spec(query, spec, jax.typeof(pool).sharding.mesh)


def _with_heads(count: int, array: jax.Array, axis: int) -> jax.Array:
    """Repeats KV heads. Each device keeps only the copy that it needs, and the queries stay.

    A single head is shared as it is.
    """
    if array.shape[axis] in (1, count):
        return array
    repeats = count // array.shape[axis]
    array = sharding.with_spec(
        array, sharding.spec_of(array)[:axis] + (None,) * (array.ndim - axis)
    )
    shape = (*array.shape[: axis + 1], repeats, *array.shape[axis + 1 :])
    return jax.lax.collapse(
        jnp.broadcast_to(jnp.expand_dims(array, axis + 1), shape), axis, axis + 2
    )
