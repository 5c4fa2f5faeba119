"""`python -m jax_fmha` describes the installation, and checks that it computes the right thing."""

import platform
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from jax_fmha import _extension
from jax_fmha._jax.operation import Implementation

TOLERANCE = 0.01


def describe() -> None:
    python = platform.python_version()
    print(f"jax_fmha {jax_fmha.__version__}, JAX {jax.__version__}, Python {python}")
    gpus = [
        f"{gpu.device_kind} (compute capability {gpu.compute_capability})"
        for gpu in _extension.local_gpus()
    ]
    print(f"GPUs: {', '.join(gpus) or 'none that JAX can use'}")
    if any(driver := _extension.driver_version()):
        print(f"Driver: for CUDA {driver[0]}.{driver[1]}")
    print("Kernels built:" if _extension.kernel_names() else "Kernels built: none")
    for family, names in _extension.kernel_names().items():
        print(f"  {family}: {', '.join(names)}")


def self_test(implementation: Implementation) -> float:
    """Attends to two halves of the keys and merges them. Returns the error against float32."""
    shapes = (2, 300, 8, 128), (2, 300, 2, 128), (2, 300, 2, 128)
    random = np.random.default_rng(0)
    query, key, value = (jnp.asarray(random.normal(size=shape), jnp.float16) for shape in shapes)
    first, second = (
        jax_fmha.dot_product_attention(
            query,
            key[:, start : start + 150],
            value[:, start : start + 150],
            is_causal=True,
            first_query_position=-start,
            return_lse=True,
            implementation=implementation,
        )
        for start in (0, 150)
    )
    out, _ = jax_fmha.merge_state(*first, *second, implementation=implementation)
    exact = jax.nn.dot_product_attention(
        query.astype(jnp.float32),
        key.astype(jnp.float32),
        value.astype(jnp.float32),
        is_causal=True,
    )
    return float(jnp.abs(out - exact).max())


def main() -> int:
    describe()
    gpus = _extension.local_gpus()[:1]  # The default device.
    reason = _extension.platform_unsupported_reason("cuda" if gpus else jax.default_backend())
    reason = reason or _extension.gpu_unsupported_reason(gpus)
    if reason:
        print(f"Using the XLA implementation: {reason}.")
    implementation: Implementation = "xla" if reason else "cuda"
    error = self_test(implementation)
    verdict = "passed" if error < TOLERANCE else "FAILED"
    print(f"Self-test of implementation={implementation!r} {verdict}: the error is {error:.1e}.")
    return 0 if error < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
