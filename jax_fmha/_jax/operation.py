"""Makes a JAX primitive of an operation that has both a kernel and a plain-JAX form.

Every operand and result starts with the same number of batch axes, along which the operation is
independent. Heads are one of them. An operand may have size 1 along any, and is then shared. That
one convention is all that the rules for vmap, meshes and shard_map need to know.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef

from jax_fmha import _extension
from jax_fmha._jax import devices, sharding
from jax_fmha._jax.sharding import ResultType
from jax_fmha._varying import vary_together

Implementation = Literal["cuda", "xla"] | None
Operands = TypeVar("Operands")
Options = TypeVar("Options", bound=Hashable)
_GPU_PLATFORMS = "cuda", "rocm"  # Where users expect kernels.


class FallbackWarning(UserWarning):
    """`implementation=None` is compiling for a GPU, but cannot use the kernels."""


@dataclasses.dataclass(frozen=True, repr=False)
class Call(Generic[Options]):
    """The static part of one use of a primitive."""

    tree: PyTreeDef
    batch_rank: int
    options: Options
    implementation: Implementation

    def __repr__(self) -> str:
        return f"{self.options}, batch_rank={self.batch_rank}, implementation={self.implementation}"


class Operation(Generic[Operands, Options]):
    """Subclasses say what is computed. Operands are a pytree of arrays, and results a sequence."""

    def __init__(self, name: str) -> None:
        self.primitive = primitive = Primitive(f"jax_fmha_{name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_eval)
        batching.fancy_primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, platform=None))
        for platform in ("cpu", *_GPU_PLATFORMS):
            rule = functools.partial(self._lower, platform=platform)
            mlir.register_lowering(primitive, rule, platform=platform)
        self._jitted = jax.jit(primitive.bind, static_argnames="call")

    def __repr__(self) -> str:
        return self.primitive.name

    def result_types(self, operands: Operands, options: Options) -> Sequence[ResultType]:
        raise NotImplementedError

    def unsupported_reason(self, operands: Operands, options: Options) -> str | None:
        """Why the kernels cannot take these shapes and dtypes, or None if they can."""
        raise NotImplementedError

    def with_kernels(self, operands: Operands, options: Options) -> Sequence[jax.Array]:
        raise NotImplementedError

    def with_partitioned_kernels(self, operands: Operands, options: Options) -> Sequence[jax.Array]:
        """Where XLA's partitioner has a say, which forgets what a custom call updates in place."""
        return self.with_kernels(operands, options)

    def with_cudnn(
        self,
        operands: Operands,
        options: Options,
        with_kernels: Callable[[Operands, Options], Sequence[jax.Array]],
    ) -> Sequence[jax.Array]:
        """On a GPU where cuDNN is faster. The kernels keep what it would get wrong."""
        return with_kernels(operands, options)

    def with_xla(self, operands: Operands, options: Options) -> Sequence[jax.Array]:
        raise NotImplementedError

    def has_derivatives(self, operands: Operands) -> bool:
        return True

    def unread_by_xla(self, operands: Operands, options: Options) -> Any:
        """The operands that the plain-JAX form works out again, and whose tangents it can spare."""
        return None

    def __call__(
        self, operands: Operands, options: Options, batch_rank: int, implementation: Implementation
    ) -> Sequence[jax.Array]:
        leaves, tree = jax.tree.flatten(operands)
        call = Call(tree, batch_rank, options, implementation)
        leaves = vary_together(*leaves)
        if implementation == "xla" and self.has_derivatives(operands):
            # Without the primitive, JAX can differentiate this in any mode and to any order.
            return self._apply(self.with_xla, call, *leaves)
        devices.reveal_if_mixed(self.primitive)
        return self.primitive.bind(*leaves, call=call)

    def _apply(
        self,
        form: Callable[[Operands, Options], Sequence[jax.Array]],
        call: Call[Options],
        *leaves: jax.Array,
    ) -> Sequence[jax.Array]:
        def on_one_device(*shards: jax.Array) -> list[jax.Array]:
            return list(form(call.tree.unflatten(vary_together(*shards)), call.options))

        types = self.result_types(call.tree.unflatten(leaves), call.options)
        return sharding.on_each_device(on_one_device, leaves, call.batch_rank, types)

    def _run_eagerly(self, *leaves: jax.Array, call: Call[Options]) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return self._jitted(*leaves, call=call)

    def _abstract_eval(self, *avals: Any, call: Call[Options]) -> list[Any]:
        types = self.result_types(call.tree.unflatten(avals), call.options)
        return [sharding.result_aval(avals, call.batch_rank, result) for result in types]

    def _batch(
        self,
        axis_data: Any,
        leaves: Sequence[jax.Array],
        axes: Sequence[int | None],
        *,
        call: Call[Options],
    ) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
        if all(axis is None for axis in axes):
            results = self.primitive.bind(*leaves, call=call)
            return results, [None] * len(results)

        # A new axis, not a larger one: merging axes that are sharded would make devices trade data.
        leaves = [
            jnp.expand_dims(leaf, 0) if axis is None else jnp.moveaxis(leaf, axis, 0)
            for leaf, axis in zip(leaves, axes, strict=True)
        ]
        # XLA partitions only an axis that every operand spans. So when vmap says that its axis is
        # sharded, the shards become an axis of their own, and shared operands are spread over that.
        shards = sharding.auto_shard_count(axis_data.spmd_name or ())
        by_shard = None in axes and 1 < shards <= axis_data.size and axis_data.size % shards == 0
        if by_shard:
            leaves = [sharding.split_by_shard(leaf, shards) for leaf in leaves]
        call = dataclasses.replace(call, batch_rank=call.batch_rank + 1 + by_shard)
        results = self.primitive.bind(*vary_together(*leaves), call=call)
        if by_shard:
            results = [jax.lax.collapse(result, 0, 2) for result in results]
        return results, [0] * len(results)

    def _lower(self, context: Any, *values: Any, call: Call[Options], platform: str | None) -> Any:
        form: Callable[[Operands, Options], Sequence[jax.Array]] = self.with_xla
        if self._uses_kernels(context, call, platform or "another platform"):
            is_partitioned = sharding.partitioned_devices(context, call.batch_rank) > 1
            form = self.with_partitioned_kernels if is_partitioned else self.with_kernels
            if call.implementation is None and devices.prefers_cudnn(context):
                form = functools.partial(self.with_cudnn, with_kernels=form)
        function = functools.partial(self._apply, form, call)
        return mlir.lower_fun(function, multiple_results=True)(context, *values)

    def _uses_kernels(self, context: Any, call: Call[Options], platform: str) -> bool:
        is_gpu = platform in _GPU_PLATFORMS
        if call.implementation == "xla" or (call.implementation is None and not is_gpu):
            return False
        of_call = self.unsupported_reason(call.tree.unflatten(context.avals_in), call.options)
        of_machine = _extension.platform_unsupported_reason(platform)
        of_machine = of_machine or _extension.gpu_unsupported_reason(devices.gpus_of(context))
        if of_call is None and of_machine is None:
            return True
        if call.implementation == "cuda":
            raise ValueError(
                f"implementation='cuda' is not possible: {of_call or of_machine}. "
                "Pass implementation='xla' to use plain JAX."
            )
        _warn_once(of_machine or of_call)  # What holds for every call is the only warning.
        return False


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"jax_fmha is using its much slower XLA implementation: {reason}. "
        "Pass implementation='xla' to accept that without a warning.",
        FallbackWarning,
        stacklevel=1,  # Lowering runs far from the caller's line.
    )
