"""The GPUs that a program is compiled for, which JAX mostly hides from lowering rules."""

from typing import Any

import jax
from jax._src import dispatch, xla_bridge
from jax.extend.core import Primitive

from jax_fmha import _extension
from jax_fmha._jax import sharding


def reveal_if_mixed(primitive: Primitive) -> None:
    """Has JAX name the devices when it lowers `primitive`, if only some local GPUs have kernels.

    Not always, because such a program cannot be lowered for an abstract mesh.
    """
    if not xla_bridge.backends_are_initialized():  # Tracing must not be what starts them.
        return
    if (
        len({_extension.gpu_unsupported_reason([gpu]) is None for gpu in _extension.local_gpus()})
        > 1
    ):
        dispatch.prim_requires_devices_during_lowering.add(primitive)


def gpus_of(context: Any) -> list[jax.Device]:
    """The local GPUs that the program being lowered may run on."""
    named = getattr(context.module_context.axis_context, "device_assignment", None)
    named = named or [sharding.mesh_of(context.avals_in).abstract_device]
    kinds = {device.device_kind for device in named if device is not None}
    return [gpu for gpu in _extension.local_gpus() if not kinds or gpu.device_kind in kinds]


def prefers_cudnn(context: Any) -> bool:
    """Whether cuDNN is much faster here than the portable kernels, and may be called.

    An exported program must serve any GPU. And along Auto axes, JAX's cuDNN attention refuses many
    shardings, when it is too late to choose again.
    """
    if context.module_context.lowering_parameters.for_export:
        return False
    mesh = sharding.mesh_of(context.avals_in)
    if mesh.empty:
        is_partitioned = sharding.partitioned_devices(context) > 1
    else:
        is_partitioned = any(mesh.shape[name] > 1 for name in mesh.auto_axes)
    gpus = gpus_of(context)
    return not is_partitioned and bool(gpus) and all(map(has_tensor_memory, gpus))


def has_tensor_memory(gpu: jax.Device) -> bool:
    """Then `mma.sync` reaches only a small part of the tensor cores' speed."""
    return int(float(gpu.compute_capability)) == 10
