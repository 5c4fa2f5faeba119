"""A contender's call, and the chain that repeats a short one in a single CUDA graph."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

CHAIN_LENGTH = 128
CYCLE_BYTES = 2**29  # Many times L2, whose replacement is not strictly by age.
MAX_COPIES = 8  # Each buffer adds to the host's time for a launch.
CHAIN_OPTIONS = {
    # XLA otherwise launches kernels one by one under a profiler, at the host's pace.
    "xla_enable_command_buffers_during_profiling": True,
    "xla_gpu_command_buffer_scheduling_mode": "SERIALIZE",
}

Launch = Callable[[], Any]


class Call:
    """A JAX function under `jit`, with its arguments."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = jax.jit(function), arguments

    def __call__(self) -> Any:
        return self.function(*self.arguments)

    def chain(self) -> Launch:
        program = jax.jit(functools.partial(chained, self.function), compiler_options=CHAIN_OPTIONS)
        return functools.partial(program, self.arguments, copies_of(self.arguments))


@dataclasses.dataclass
class TorchCall:
    """A PyTorch function, with JAX arrays as its arguments."""

    function: Callable[..., Any]
    arguments: Sequence[jax.Array]

    @functools.cached_property
    def _tensors(self) -> list[Any]:
        return _as_tensors(self.arguments)

    def __call__(self) -> Any:
        return self.function(*self._tensors)

    def chain(self) -> Launch:
        import torch

        sets = [_as_tensors(_with_copy(self.arguments, copy)) for copy in copies_of(self.arguments)]
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call from one of XLA's threads would end the capture.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            for index in range(CHAIN_LENGTH):
                results = self.function(*sets[index % len(sets)])

        def replay() -> Any:
            graph.replay()
            return results, sets  # The graph does not keep its inputs alive.

        return replay


def chained(function: Callable[..., Any], arguments: Any, copies: Sequence[dict[int, Any]]) -> Any:
    """Calls `function` again and again, each time after the last call and on the next copy."""
    results: Any = ()
    for index in range(CHAIN_LENGTH):
        # The barrier orders the calls, and keeps XLA from sharing work on their inputs.
        inputs, results = jax.lax.optimization_barrier(
            (_with_copy(arguments, copies[index % len(copies)]), results)
        )
        if index:
            keep(results)
        results = function(*inputs)
    return results


def keep(results: Any) -> None:
    """XLA drops what a barrier passes to nobody. This target is a user that launches nothing."""
    unused = jax.ShapeDtypeStruct((1,), jnp.int32)
    jax.ffi.ffi_call("AllocateBuffer", unused, has_side_effect=True)(*jax.tree.leaves(results))


def copies_of(arguments: Any) -> list[dict[int, jax.Array]]:
    """Replacements for the large leaves, by index. The first is empty, and keeps the originals.

    They are whole arrays, since XLA would copy a slice of a stack for some contenders.
    """
    leaves = jax.tree.leaves(arguments)
    sizes = [leaf.size * leaf.dtype.itemsize for leaf in leaves]
    large = [index for index, size in enumerate(sizes) if size >= sum(sizes) / 128]
    count = min(-(-CYCLE_BYTES // sum(sizes)), MAX_COPIES)
    others = [{index: jnp.copy(leaves[index]) for index in large} for _ in range(count - 1)]
    return [{}, *others]


def _with_copy(arguments: Any, copy: dict[int, Any]) -> Any:
    leaves, structure = jax.tree.flatten(arguments)
    return structure.unflatten([copy.get(index, leaf) for index, leaf in enumerate(leaves)])


def _as_tensors(arrays: Sequence[jax.Array]) -> list[Any]:
    import torch

    return [torch.from_dlpack(array) for array in jax.block_until_ready(arrays)]


def wait(results: Any) -> Any:
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(results)):
        return jax.block_until_ready(results)
    import torch

    torch.cuda.synchronize()
    return results


def results_of(call: Launch) -> list[jax.Array]:
    leaves = jax.tree.leaves(wait(call()))
    return [leaf if isinstance(leaf, jax.Array) else jnp.from_dlpack(leaf) for leaf in leaves]
