"""Past the limits of docs/api.md, tracing refuses. Within them, scratch grows as the work does."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_fmha
from tests.support.gpu_compiler import COLLECTIVES, Program, array, mesh_of
from tests.support.programs import needs_kernels

pytestmark = needs_kernels


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def dense(query, key=None, value=None):
    key = key or query
    return jax_fmha.dot_product_attention, floats(*query), floats(*key), floats(*(value or key))


def paged(pool, table):
    arrays = floats(table[0], *pool[2:]), floats(*pool), floats(*pool), ints(*table), ints(table[0])
    return jax_fmha.paged_attention, *arrays


def latent(size, value_dim):
    function = functools.partial(jax_fmha.paged_mla_attention, scale=1.0, value_dim=value_dim)
    return function, floats(1, 1, size), floats(1, 1, size), ints(1, 1), ints(1)


def ragged(sequences):
    return jax_fmha.ragged_attention, *[floats(1, 1, 8)] * 3, ints(sequences + 1)


def alternating_bias(runs):
    batch = (2, 2) * runs
    return *dense((*batch, 1, 1, 8)), floats(*(2, 1) * runs, 1, 1, 1)


# By the limit: a call that is at it, and one that is past it.
LIMITS = {
    "query and key is 513.*512": [dense((1, 1, size), None, (1, 1, 8)) for size in (512, 513)],
    "value is 513.*512": [dense((1, 1, 8), None, (1, 1, size)) for size in (512, 513)],
    "query and key is 584.*576": [latent(size, 512) for size in (576, 584)],
    "value is 520.*512": [latent(576, size) for size in (512, 520)],
    "tokens.*1000000000": [dense((1, 1, 8), (10**9 + more, 1, 8)) for more in (0, 1)],
    "query heads.*1048576": [dense((1, 2**20 + more, 8), (1, 1, 8)) for more in (0, 1)],
    "batch x tokens x heads.*2000000000": [dense((2000 + more, 1000, 1000, 8)) for more in (0, 1)],
    "of a pool.*2000000000": [paged((2000 + more, 1000, 1000, 8), (1, 1)) for more in (0, 1)],
    "page_table.*1000000000": [paged((1, 1000, 1, 8), (1, 10**6 + more)) for more in (0, 1)],
    "sequences.*1000000000": [ragged(10**9 + more) for more in (0, 1)],
    "runs of batch.*bias.*5.*4": [alternating_bias(runs) for runs in (4, 5)],
    "rows.*2000000000": [
        (jax_fmha.sum_states, floats(2, 2 * 10**6 + more, 1000, 8)) for more in (0, 1)
    ],
}


@pytest.mark.parametrize("message", LIMITS)
def test_a_limit_is_named(message):
    def lower(function, *arrays):
        traced = jax.jit(functools.partial(function, implementation="cuda")).trace(*arrays)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    within, past = LIMITS[message]
    assert "@jax_fmha_" in lower(*within)
    with pytest.raises(ValueError, match=message):
        lower(*past)


def gradient_of(function):
    def step(query, key, *others):
        return jax.grad(lambda *inputs: function(*inputs, *others).sum(), (0, 1, 2))(
            query, key, key
        )

    return step


def _with_segments(query, key, value, ids):
    return jax_fmha.dot_product_attention(query, key, value, segment_ids=ids, logits_soft_cap=9.0)


def _paged(query, pool, table, lengths):
    return jax_fmha.paged_attention(query, pool, pool, table, lengths)


def workloads(times):
    """Each usual one, with so many times the tokens."""
    tokens, sequences = 8192 * times, 64 * times
    query, key = floats(tokens, 32, 128), floats(tokens, 8, 128)
    pool, table = floats(sequences * 256, 16, 8, 128), ints(sequences, 256)
    return {
        "dense": (gradient_of(jax_fmha.dot_product_attention), query, key),
        "segments": (gradient_of(_with_segments), query, key, ints(tokens)),
        "ragged": (gradient_of(jax_fmha.ragged_attention), query, key, ints(sequences + 1)),
        "sage": (jax_fmha.sage_attention, query, key, key),
        "paged": (_paged, floats(sequences, 32, 128), pool, table, ints(sequences)),
    }


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin")
@pytest.mark.parametrize("name", workloads(1))
def test_ten_times_the_tokens_take_ten_times_the_scratch(name):
    mesh = mesh_of(AxisType.Explicit)

    def scratch_bytes(times):
        function, *shapes = workloads(times)[name]
        arrays = [array(mesh, each.shape, P(), each.dtype) for each in shapes]
        return Program(function, mesh, *arrays).memory.temp_size_in_bytes

    assert scratch_bytes(10) <= 10.5 * scratch_bytes(1)


@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_scratch_past_32_bits_is_partitioned(axis_type):
    mesh = mesh_of(axis_type)
    tokens = array(mesh, (16, 4, 8), P(None, "model"))
    offsets = array(mesh, (3 * 10**8,), P(), jnp.int32)
    program = Program(jax_fmha.ragged_attention, mesh, tokens, tokens, tokens, offsets)
    assert program.memory.temp_size_in_bytes > 4 * 2**31
    assert not program.has(*COLLECTIVES)
