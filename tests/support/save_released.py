"""Saves a release's programs from released_programs/, and Flax checkpoints, in tests/released.

Run `python -m tests.support.save_released v2` at a release, on the oldest JAX. It writes only
the files that are missing, and only if the emulated kernels pass with them.

Beside a program, an .npz holds `input/<index>`, `output/<name>` from plain JAX in float64, and
`allowed/<name>`, the error that the output may have.
"""

import contextlib
import functools
import io
import sys
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

import jax_fmha
from jax_fmha import _extension
from tests import conftest  # noqa: F401  (It registers the emulator, and makes the CPU devices.)
from tests.integration import test_released as released
from tests.support.released_programs import CHECKPOINTS, PROGRAMS
from tests.support.released_programs.builders import BF16, E4M3, F16, F32, coarse

LSE_ERROR = 1e-3


def is_bare_e4m3(argument):
    return isinstance(argument, jax.Array) and argument.dtype == E4M3


class Library:
    """What a program calls. The exact one takes float64, and rounds nothing that it computes.

    The exception is a write to a pool that the program made with `jax_fmha.Quantized` itself.
    """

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
        arguments = [x.astype(float) if is_bare_e4m3(x) else x for x in arguments]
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


def exported(program, inputs):
    if program.shapes is not None:
        inputs = jax.export.symbolic_args_specs(inputs, program.shapes)
    # Flat arguments keep the file's signature plain.
    is_whole = (lambda node: node is not inputs) if program.keeps_pytrees else None
    arguments, structure = jax.tree.flatten(inputs, is_whole)
    with contextlib.ExitStack() as stack:
        for name, value in (program.thresholds or {}).items():
            stack.enter_context(mock.patch(f"jax_fmha._ffi.{name}", value))
        return jax.export.export(
            jax.jit(lambda *given: program.function(Library("cuda"), *structure.unflatten(given))),
            platforms=("cpu", "cuda"),
            disabled_checks=jax_fmha.EXPORT_DISABLED_CHECKS,
        )(*arguments).serialize()


def save_program(name, define, rng):
    defined = define(rng)
    inputs = jax.tree.map(lambda x: np.asarray(jnp.asarray(x)), defined.inputs)  # In 32 bits.
    leaves = jax.tree.leaves(inputs)
    path = released.SAVED / f"{name}.export"
    data = path.read_bytes() if path.exists() else exported(defined, inputs)

    def in_plain_jax(inputs, **options):
        return jax.jit(functools.partial(defined.function, Library("xla", **options)))(*inputs)

    # On the kernels, a float32 call has the significand of float16.
    is_float32 = all(each.itemsize == 4 or each.dtype == bool for each in leaves)
    narrow = (F32,) if is_float32 else (BF16, F16)
    dtype = F16 if is_float32 or any(each.dtype == F16 for each in leaves) else BF16
    plain = in_plain_jax(inputs)
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: x.astype(float) if x.dtype in narrow else x, inputs)
        exact = in_plain_jax(wide, is_exact=True)
    arrays = allowed_errors(exact, plain, dtype, defined.bounds or {})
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
    jobs = {suffix: (save_program, define) for suffix, define in PROGRAMS[version].items()}
    jobs |= {f"_{kind}_checkpoint": (save_checkpoint, kind) for kind in CHECKPOINTS[version]}
    for suffix, (save, what) in jobs.items():
        if not (released.SAVED / f"{version}{suffix}.npz").exists():
            save(version + suffix, what, np.random.default_rng(zlib.crc32(suffix.encode())))


if __name__ == "__main__":
    main(sys.argv[1])
