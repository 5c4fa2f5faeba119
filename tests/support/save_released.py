"""Saves the programs of released_programs.py, and Flax checkpoints, in tests/released.

Run `python -m tests.support.save_released v2` at a release, on the oldest JAX. It writes only
the files that are missing, and only if the emulated kernels pass with them.

Beside a program, an .npz holds `input/<index>`, `output/<name>` from plain JAX in float64, and
`allowed/<name>`, the error that the output may have.
"""

import functools
import io
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

import jax_fmha
from jax_fmha import _extension
from tests import conftest  # noqa: F401  (It registers the emulator, and makes the CPU devices.)
from tests.integration import test_released as released
from tests.support.released_programs import BF16, E4M3, F16, F32, PROGRAMS, coarse

LSE_ERROR = 1e-3


class Library:
    """What a program calls. The exact one takes float64, and rounds nothing that it computes."""

    def __init__(self, implementation, is_exact=False):
        self.implementation, self.is_exact = implementation, is_exact

    def __getattr__(self, name):
        return functools.partial(self._call, name)

    def _call(self, name, *arguments, **options):
        if name in ("Quantized", "quantize"):
            narrow = getattr(jax_fmha, name)(*arguments, **options)
            return narrow.dequantize().astype(float) if self.is_exact else narrow
        if not self.is_exact:
            function = getattr(jax_fmha, name)
            return function(*arguments, implementation=self.implementation, **options)

        function = getattr(jax_fmha, "dot_product_attention" if name == "sage_attention" else name)
        arguments = jax.tree.map(lambda x: x.astype(float) if x.dtype == E4M3 else x, arguments)
        options.pop("out_dtype", None)
        out_scale = options.pop("out_scale", None)
        results = function(*arguments, implementation="xla", **options)
        return results if out_scale is None else (results[0] / out_scale[:, None], *results[1:])


def allowed_errors(exact, plain, dtype, bounds):
    """Twice the error of plain JAX in 16 bits, or their epsilon if that is more."""

    def allowed(name):
        if name in bounds or name.endswith("lse"):
            return bounds.get(name, LSE_ERROR)
        error = released.error_of(name, plain[name], np.asarray(exact[name]))
        return max(2 * error, float(jnp.finfo(dtype).eps))

    exact, plain = released.by_name(exact), released.by_name(plain)
    arrays = {f"allowed/{name}": np.float64(allowed(name)) for name in exact}
    # float16 takes half the room, and its rounding adds little to any of these errors.
    return arrays | {
        f"output/{name}": np.asarray(each, F32 if name.endswith("lse") else F16)
        for name, each in exact.items()
    }


def write(path, data):
    with path.open("xb") as file:
        file.write(data)
    print(f"Wrote {path.name}: {len(data)} bytes")


def write_arrays(path, arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    write(path, buffer.getvalue())


def save_program(name, define, rng):
    function, inputs, bounds = define(rng)
    inputs = jax.tree.map(lambda array: np.asarray(jnp.asarray(array)), inputs)  # In 32 bits.
    leaves, structure = jax.tree.flatten(inputs)

    def compiled(library):
        # Flat arguments keep the file's signature plain.
        return jax.jit(lambda *leaves: function(library, *structure.unflatten(leaves)))

    path = released.SAVED / f"{name}.export"
    if path.exists():
        data = path.read_bytes()
    else:
        data = jax.export.export(
            compiled(Library("cuda")),
            platforms=("cpu", "cuda"),
            disabled_checks=jax_fmha.EXPORT_DISABLED_CHECKS,
        )(*leaves).serialize()

    plain = compiled(Library("xla"))(*leaves)
    with jax.enable_x64():
        wide = [each.astype(float) if each.dtype in (BF16, F16) else each for each in leaves]
        exact = compiled(Library("xla", is_exact=True))(*wide)
    dtype = F16 if any(each.dtype == F16 for each in leaves) else BF16
    arrays = allowed_errors(exact, plain, dtype, bounds or {})
    arrays |= {f"input/{i}": each.view(f"u{each.itemsize}") for i, each in enumerate(leaves)}
    program = jax.export.deserialize(bytearray(data))
    released.assert_outputs(released.run_program(program, arrays), arrays)
    if not path.exists():
        write(path, data)
    write_arrays(path.with_suffix(".npz"), arrays)


def save_checkpoint(name, kind, rng):
    fresh, _ = released.LAYERS[kind](BF16, "xla")
    arrays = {"input/0": coarse(rng, (2, 24, 64), F32)}
    for path, each in traverse_util.flatten_dict(fresh, sep="/").items():
        # Sinks that take a good part of a row's weight, and projections of unit size.
        factor = 2 if path == "sinks" else 1 / 8
        arrays[f"parameter/{path}"] = coarse(rng, each.shape, F32) * F32(factor)
    plain = released.run_layer(kind, arrays, "xla")
    with jax.enable_x64():
        exact = released.run_layer(kind, arrays, "xla", jnp.float64)
    arrays |= allowed_errors(exact, plain, BF16, {})
    released.assert_outputs(released.run_layer(kind, arrays, "cuda"), arrays)
    write_arrays(released.SAVED / f"{name}.npz", arrays)


def main(version):
    _extension.platform_unsupported_reason = lambda platform: (
        None
    )  # The emulator takes the CPU's calls.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_traceback_in_locations_limit", 0)  # They would hold local paths.
    jobs = {suffix: (save_program, define) for suffix, define in PROGRAMS.items()}
    jobs |= {f"_{kind}_checkpoint": (save_checkpoint, kind) for kind in released.LAYERS}
    for suffix, (save, what) in jobs.items():
        if not (released.SAVED / f"{version}{suffix}.npz").exists():
            save(version + suffix, what, np.random.default_rng(zlib.crc32(suffix.encode())))


if __name__ == "__main__":
    main(sys.argv[1])
