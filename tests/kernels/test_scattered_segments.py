"""Long calls sort their tokens if segment ids are scattered. Here short ones count as long."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_fmha import dot_product_attention
from jax_fmha._ffi import attention_call, scattered_segments
from tests.support import gpu_compiler
from tests.support.forms import ring_under_vmap, whole_ring
from tests.support.inputs import attention_inputs, cotangents_for
from tests.support.options import both_passes, check, random_ranges
from tests.support.programs import needs_kernels
from tests.support.reference import assert_attention, assert_gradients

SIZES = 40, 40  # No other test has these, and so none shares a traced program with these.


@pytest.fixture
def short_is_long(monkeypatch):
    monkeypatch.setattr(scattered_segments, "_MIN_ELEMENTS", 0)
    monkeypatch.setattr(scattered_segments, "_SORTING_COST", 8)


def padded_documents(tokens, length=37, padding=3):
    """The documents' ids are in no order, and lie on both sides of the padding's."""
    document, place = np.divmod(np.arange(tokens, dtype=np.int32), length + padding)
    return np.where(place < length, (document + 1) * (-1) ** document, 0).astype(np.int32)


IDS = np.stack([padded_documents(200), padded_documents(200, 90, 1)])
CASES = {
    "causal": {"segment_ids": IDS, "is_causal": True, "scale": jnp.float32(0.2)},
    "all that depends on no place": {
        "segment_ids": (IDS[:1], IDS[::-1]),
        "local_window_size": (120, 30),
        "first_query_position": np.int32([-20, 15]),
        "key_ranges": random_ranges((2, 200), 200),
        "query_seq_lengths": np.int32([200, 130]),
        "logits_soft_cap": 5.0,
        "sinks": np.float32([1, -2, 0, 3]),
    },
    "ALiBi": {"segment_ids": IDS, "alibi_slopes": jnp.float32([0.1, 0.02, 0, 0.3])},
}


@pytest.mark.usefixtures("short_is_long")
@pytest.mark.parametrize("name", CASES)
def test_both_passes(kernels, name):
    check(kernels, attention_inputs((2,), 200, sizes=SIZES), **CASES[name])


@pytest.mark.usefixtures("short_is_long")
def test_nan_beyond_the_keys_length(kernels):
    inputs = attention_inputs((2,), 200, sizes=SIZES)
    inputs[1][1, 110:] = inputs[2][1, 110:] = np.nan
    options = {"segment_ids": IDS, "key_value_seq_lengths": np.int32([999, 110])}
    check(kernels, inputs, **options)


@pytest.mark.usefixtures("short_is_long", "emulated")
def test_a_ring():
    ring = whole_ring(functools.partial(ring_under_vmap, shards=2), 2, "contiguous")
    inputs = attention_inputs((2,), 200, sizes=SIZES)
    check("cuda", inputs, function=ring, segment_ids=IDS, is_causal=True)


@pytest.mark.usefixtures("short_is_long", "emulated")
def test_the_visited_blocks_follow_the_visible_pairs(monkeypatch):
    """A tile visits the blocks that its rows' intervals span, in the row table that it gets."""
    visited, arguments = [], attention_call.arguments

    def count(table):
        begin, end = np.asarray(table).reshape(-1, 64, 12)[..., :2].transpose(2, 0, 1)
        visited.append(int((-(-end.max(1) // 64) - begin.min(1) // 64).sum()))
        return np.zeros((), jnp.bfloat16)

    def counted(inputs, options, *rest, **others):
        table = attention_call.row_table(inputs, options)
        zero = jax.pure_callback(count, jax.ShapeDtypeStruct((), jnp.bfloat16), table)
        return arguments(inputs._replace(query=inputs.query + zero), options, *rest, **others)

    def blocks_for(ids):
        visited.clear()
        inputs = attention_inputs((), len(ids), heads=(1, 1), sizes=SIZES)
        cotangents, options = cotangents_for(*inputs), {"segment_ids": ids, "is_causal": True}
        results, gradients, _ = both_passes(
            dot_product_attention, inputs, cotangents, implementation="cuda", **options
        )
        assert_attention(results, *inputs, **options)
        assert_gradients(gradients, inputs, cotangents, **options)
        return np.array(visited)

    monkeypatch.setattr(attention_call, "arguments", counted)
    # Without sorting, the 20 tiles would visit 210 blocks in each pass.
    np.testing.assert_array_less(blocks_for(padded_documents(1280, 62, 2)), [41, 41])
    # Sorting these would move the documents off the blocks' edges.
    ordinary = np.int32([9] * 64 + [8] * 1152 + [7] * 30 + [10] * 34)
    np.testing.assert_array_equal(blocks_for(ordinary), [2 + 18 * 19 // 2] * 2)


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(("tokens", "sorts"), [(2**16, False), (2**17, False), (2**18, True)])
def test_few_heads_are_sorted_too_once_keys_are_many(tokens, sorts):
    """Even the longest has only half of `_MIN_ELEMENTS`."""

    def attend(query, ids):
        return dot_product_attention(query, query, query, segment_ids=ids, implementation="cuda")

    query = jax.ShapeDtypeStruct((tokens, 8, 64), jnp.bfloat16)
    program = jax.jit(attend).lower(query, jax.ShapeDtypeStruct((tokens,), jnp.int32))
    assert ("stablehlo.case" in program.as_text()) == sorts


@needs_kernels
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_long_call_on_a_mesh_has_no_collective_and_little_more_memory(kind):
    def step(query, key, value, ids):
        attend = functools.partial(dot_product_attention, segment_ids=ids, is_causal=True)
        return jax.vjp(attend, query, key, value)[1](query)

    mesh, spec = gpu_compiler.mesh_of(kind), P("data", None, "model")
    query, key = (gpu_compiler.array(mesh, (2, 2**17, heads, 128), spec) for heads in (64, 16))
    ids = gpu_compiler.array(mesh, (2, 2**17), P("data"), jnp.int32)
    program = gpu_compiler.Program(step, mesh, query, key, key, ids)
    assert not program.has(*gpu_compiler.COLLECTIVES)
    assert bool(program.has("conditional")) == (kind == AxisType.Explicit)
    # The output, its low part and float32 dQ take four times the query's bytes in any case.
    assert program.memory.temp_size_in_bytes < 4.5 * 2 * query.size / mesh.size
