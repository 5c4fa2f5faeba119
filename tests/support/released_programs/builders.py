"""What the releases' programs are built from."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
# The bounds of docs/quantization.md, and for `lse` those of the tests of 8-bit attention.
EIGHT_BITS, SAGE = {"out": 0.03, "lse": 0.01}, {"out": 0.05, "lse": 0.1}


class Program(NamedTuple):
    function: Callable
    inputs: tuple
    bounds: dict | None = None  # For the outputs that the accuracy rule does not hold for.
    shapes: tuple | None = None  # Symbolic ones, as a prefix of `inputs`.
    thresholds: dict | None = None  # Of `_ffi`, to give a small call the form of a large one.
    keeps_pytrees: bool = False  # Otherwise the saved program takes the inputs' leaves.


def coarse(rng, shape, dtype=BF16, mean=0.0):
    """Unit normal, in steps of a half so that it compresses."""
    return (np.round(2 * rng.standard_normal(shape)) / 2 + mean).astype(dtype)


def repeating(rng, shape, dtype=BF16):
    """Rows drawn from a few, which take little room however many they are."""
    return coarse(rng, (47, shape[-1]), dtype)[rng.integers(47, size=shape[:-1])]


def draw(rng, batch, tokens, heads, sizes, dtype=BF16):
    """A query, key and value, and a cotangent for the output."""
    axes = (0, 0, 0), (1, 1, 0), (1, 1, 1), (0, 0, 1)
    return [coarse(rng, (*batch, tokens[t], heads[n], sizes[d]), dtype) for t, n, d in axes]


def pages(rng, lengths, page_size, pool_size):
    """A table and lengths. The sequences share a small pool."""
    width = -(-max(lengths) // page_size)
    return rng.integers(pool_size, size=(len(lengths), width)), np.int32(lengths)


def state(results):
    return dict(zip(("out", "lse", "max_logit"), results, strict=False))


def both_passes(attend, learned, dout, dlse=None):
    """`attend` takes `learned` by keyword, and returns `out`, `lse` and any `max_logit`."""

    def differentiated(learned):
        results = attend(**learned, return_lse=True)
        return (results[0] if dlse is None else results[:2]), state(results)

    _, pull_back, outputs = jax.vjp(differentiated, learned, has_aux=True)
    dout = dout.astype(outputs["out"].dtype)
    (gradients,) = pull_back(dout if dlse is None else (dout, dlse))
    return outputs | {"gradient": gradients}


def training(function, arrays, *, learned=(), traced=(), dlse=None, close_over=dict, **options):
    """Both passes. `arrays` are the function's first arguments, and then the output's cotangent.

    `close_over` takes `learned` and `traced` by keyword, and gives the call's arguments.
    """
    *arrays, dout = arrays
    names = (["qkv"], ["query", "key_value"], ["query", "key", "value"])[len(arrays) - 1]
    learned = dict(zip(names, arrays, strict=True)) | dict(learned)

    def program(api, learned, traced, *cotangents):
        def attend(**keywords):
            return getattr(api, function)(**close_over(**keywords, **traced), **options)

        return both_passes(attend, learned, *cotangents)

    return Program(program, (learned, dict(traced), dout, dlse))


def dense(rng, *shapes, **options):
    return training("dot_product_attention", draw(rng, *shapes), **options)


def inference(function, arrays, *, scales=(), traced=(), bounds=None, close_over=dict, **options):
    """`scales` has the further arguments of `Quantized`, for some of the first arrays."""
    scales = dict(scales)

    def program(api, arrays, factors, traced):
        arrays = [
            api.Quantized(each, factors[index], *scales[index][1:]) if index in scales else each
            for index, each in enumerate(arrays)
        ]
        keywords = close_over(**traced) | options
        return state(getattr(api, function)(*arrays, return_lse=True, **keywords))

    factors = {index: np.float32(each[0]) for index, each in scales.items()}
    return Program(program, (arrays, factors, dict(traced)), bounds)


def forward_mode(rng, *shapes, traced, close_over=dict, **options):
    def program(api, primals, tangents, traced):
        def attend(*arrays):
            keywords = close_over(**traced) | options
            return state(api.dot_product_attention(*arrays, return_lse=True, **keywords))

        return dict(zip(("primal", "tangent"), jax.jvp(attend, primals, tangents), strict=True))

    return Program(program, (draw(rng, *shapes)[:3], draw(rng, *shapes)[:3], traced))


def wrapped(program, transform):
    def function(api, *inputs):
        return transform(functools.partial(program.function, api))(*inputs)

    return program._replace(function=function)


def ring_training(rng, batch, tokens, spread, dtype=BF16, **options):
    arrays = draw(rng, batch, (tokens, tokens), (2, 1), (32, 32), dtype)
    return wrapped(training("ring_attention", arrays, **options), spread)


def along_ring(function):
    """Under vmap, so that one GPU runs it."""
    return jax.vmap(function, axis_name="ring")


def by_suffix(*definitions):
    return {f"_{each.__name__}": each for each in definitions}


def pool(rng, shape, dtype, scale=None, head_axis=-2):
    """An 8-bit one, by default with a scale for each token."""
    unit = 24 if dtype == np.int8 else 1
    values = (coarse(rng, shape, F32).clip(-5, 5) * unit).astype(dtype)
    if scale is None:
        return jax_fmha.Quantized(values, np.float32(rng.integers(2, 7, shape[:-1]) / 4 / unit), 1)
    return jax_fmha.Quantized(values, np.float32(scale) / unit, head_axis=head_axis)


def rotary(rng, positions, size, interleaved=False):
    """Quarter turns, which round nothing."""
    angles = rng.integers(4, size=(positions, size // 2)) * np.pi / 2
    return jax_fmha.Rotary(*np.float32([np.cos(angles), np.sin(angles)]).round(), interleaved)


def step(rng, rows, heads, size, pools, table, lengths, dtype=BF16, *, traced=(), **options):
    """`append_and_attend`, with the pools that it returns. No two sequences write one page."""

    def program(api, new, pools, table, lengths, traced):
        keywords = {"return_lse": True, **traced, **options}
        results, pools = api.append_and_attend(*new, pools, table, lengths, **keywords)
        return state(results) | {"pools": jax.tree.leaves(pools)}

    new = [coarse(rng, (*rows, heads[index], size), dtype) for index in (0, 1, 1)]
    # This max keeps scales by token away from ties, which a GPU's division might break either way.
    new[1][..., 0] = new[2][..., 0] = 167 / 32
    return Program(program, (new, pools, np.int32(table), np.int32(lengths), dict(traced)))
