"""Loads the compiled module, and registers its handlers with XLA."""

import importlib.metadata
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import jax

FORWARD_TARGET = "jax_fmha_forward_v1"
BACKWARD_TARGET = "jax_fmha_backward_v1"
SPARSE_FORWARD_TARGET = "jax_fmha_sparse_forward_v1"
SPARSE_BACKWARD_TARGET = "jax_fmha_sparse_backward_v1"
MERGE_TARGET = "jax_fmha_merge_v1"
QUANTIZE_TARGET = "jax_fmha_quantize_v1"
TOP_K_TARGET = "jax_fmha_top_k_v1"
TARGETS = (
    FORWARD_TARGET,
    BACKWARD_TARGET,
    SPARSE_FORWARD_TARGET,
    SPARSE_BACKWARD_TARGET,
    MERGE_TARGET,
    QUANTIZE_TARGET,
    TOP_K_TARGET,
)

EXPORT_DISABLED_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, TARGETS))
"""What `jax.export.export(..., disabled_checks=)` needs for a program that calls the kernels."""


def _load() -> tuple[ModuleType | None, str | None]:
    try:
        return importlib.import_module("jax_fmha._kernels"), None
    except ModuleNotFoundError:
        return None, (
            "this is a Python-only install of jax_fmha, without its CUDA kernels (to get them, "
            "install it again on Linux with JAX_FMHA_PYTHON_ONLY unset)"
        )
    except ImportError as error:
        return None, f"jax_fmha's CUDA kernels failed to load ({error})"


def locate_nvrtc(module: ModuleType) -> None:
    """Points a compiled module at pip's NVRTC, which is not on the dynamic loader's path."""
    try:
        package = importlib.metadata.distribution("nvidia-cuda-nvrtc")
    except importlib.metadata.PackageNotFoundError:
        return
    library = Path(str(package.locate_file("nvidia/cu13/lib/libnvrtc.so.13")))
    if library.exists():
        module.locate_nvrtc(str(library.absolute()), package.version)


_module, _load_failure = _load()

for _target in TARGETS:
    jax.ffi.register_ffi_target_as_batch_partitionable(_target)
if _module is not None:
    locate_nvrtc(_module)
    for _target, _handler in _module.handlers().items():
        jax.ffi.register_ffi_target(_target, _handler, platform="CUDA")


def kernel_names() -> dict[str, list[str]]:
    """The variants in this build, by kernel family."""
    return {} if _module is None else _module.kernel_names()


def local_gpus() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def platform_unsupported_reason(platform: str) -> str | None:
    """Why no kernel can be used when compiling for `platform`, or None if they can."""
    if platform != "cuda":
        return f"the kernels need an NVIDIA GPU, but this program is compiled for {platform!r}"
    return _load_failure


def gpu_unsupported_reason(gpus: Sequence[jax.Device]) -> str | None:
    """The same for some local GPUs. With none, a program is for another machine's handlers."""
    for gpu in gpus:
        if float(gpu.compute_capability) < 8:
            return (
                f"the kernels need compute capability 8.0 or later, but this {gpu.device_kind} has "
                f"{gpu.compute_capability} (place the arrays on a newer GPU, if there is one)"
            )
    if gpus and (0, 0) < (version := driver_version()) < (13, 0):
        return (
            "the kernels need a driver for CUDA 13, but this one is for CUDA "
            f"{version[0]}.{version[1]} (install NVIDIA driver 580 or later, or on a data centre "
            "GPU its forward compatibility package, cuda-compat-13-0)"
        )
    return None


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs, or zeros if that is unknown."""
    return divmod(0 if _module is None else _module.driver_version() // 10, 100)
