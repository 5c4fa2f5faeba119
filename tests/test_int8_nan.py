"""NaN that `quantize` meets on the way to int8."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha import Quantized, dot_product_attention, quantize
from tests.inputs import attention_inputs
from tests.meshes import BATCH_AND_HEADS, MESH_TYPES, use_mesh
from tests.reference import Naive

TOKENS = np.arange(48)
IDS = TOKENS // 16


def narrowed(query, key, value, block_size=None):
    to_int8 = functools.partial(quantize, dtype=jnp.int8, block_size=block_size)
    return to_int8(query), to_int8(key), quantize(value)


def clean_and_spoilt():
    """Query 3 has NaN in head 0, key 20 in head 1, and all is NaN from token 40 on."""
    clean = attention_inputs((), 48, sizes=(16, 16))
    spoilt = [each.copy() for each in clean]
    for arrays, filler in ((clean, 0), (spoilt, np.nan)):
        query, key, _ = arrays
        query[3, 0, 5] = key[20, 1, 7] = query[40:] = key[40:] = filler
    return clean, spoilt


def assert_nan_where_seen(attend, **options):
    """`options` describe what `attend` sees, and must hide the tokens from 40 on."""
    clean, spoilt = clean_and_spoilt()
    is_hit = np.broadcast_to(Naive(*clean, **options).visible[..., 20], (4, 48)).T.copy()
    is_hit[:, :2], is_hit[3, 0] = False, True
    attend = jax.jit(attend)
    for result, expected in zip(attend(*spoilt), attend(*clean), strict=True):
        result, expected = np.float32(result), np.float32(expected)
        assert np.isnan(result[is_hit]).all()
        assert not np.isnan(expected).any()
        np.testing.assert_array_equal(result[~is_hit], expected[~is_hit])


IS_SEEN = (IDS[:, None] == IDS) & (TOKENS < 40) & (TOKENS[:, None] < 40)
LENGTHS = {"query_seq_lengths": 40, "key_value_seq_lengths": 40}
DENSE = {
    "window": LENGTHS | {"local_window_size": (5, 0), "sinks": np.float32([1, 2, 3, 4])},
    "mask": {"mask": IS_SEEN, "logits_soft_cap": 5.0},
    "bias": {"bias": np.where(IS_SEEN, 0, -np.inf).astype(np.float32)},
}


@pytest.mark.parametrize("name", DENSE)
def test_dense(implementation, name):
    def attend(*inputs):
        options = DENSE[name] | {"return_lse": True, "implementation": implementation}
        return dot_product_attention(*narrowed(*inputs, block_size=32), **options)

    assert_nan_where_seen(attend, **DENSE[name])


@pytest.mark.parametrize("form", ["ragged", "NHD", "HND"])
def test_sequences(implementation, form):
    options = {"is_causal": True, "return_lse": True, "implementation": implementation}
    offsets = [0, 16, 32, 40]

    def attend(query, key, value):
        if form == "ragged":
            return jax_fmha.ragged_attention(*narrowed(query, key, value), offsets, **options)
        axis = -3 if form == "HND" else -2
        pools = (
            quantize(jnp.moveaxis(each.reshape(3, 16, 2, 16), 2, axis), dtype, head_axis=axis)
            for each, dtype in ((key, jnp.int8), (value, jnp.float8_e4m3fn))
        )
        metadata = [[0], [1], [2]], np.diff(offsets)
        return jax_fmha.paged_attention(
            quantize(query, jnp.int8),
            *pools,
            *metadata,
            query_offsets=offsets,
            page_layout=form,
            **options,
        )

    assert_nan_where_seen(attend, mask=IS_SEEN, is_causal=True)


def test_a_ring():
    ids = np.where(TOKENS < 40, 0, 1), np.where(TOKENS < 40, 0, 2)

    def on_shard(query, key, value, *ids):
        options = {"layout": "zigzag", "is_causal": True, "return_lse": True, "segment_ids": ids}
        return jax_fmha.ring_attention(*narrowed(query, key, value), axis_name="ring", **options)

    def attend(*inputs):
        shards = (jax_fmha.to_zigzag(x, 2, 0).reshape(2, 24, *x.shape[1:]) for x in inputs + ids)
        results = jax.vmap(on_shard, axis_name="ring")(*shards)
        return [jax_fmha.from_zigzag(jax.lax.collapse(each, 0, 2), 2, 0) for each in results]

    assert_nan_where_seen(attend, segment_ids=ids, is_causal=True)


@MESH_TYPES
def test_on_a_mesh(on_cpu_devices, types):
    def attend(*inputs):
        return dot_product_attention(*narrowed(*inputs), implementation=on_cpu_devices)

    inputs = attention_inputs((2,), 8, heads=(4, 4), sizes=(16, 16))
    inputs[1][1, 5, 2, 0] = np.nan
    with use_mesh(types):
        out = np.float32(jax.jit(attend)(*jax.device_put(inputs, BATCH_AND_HEADS)))
    assert np.argwhere(np.isnan(out).any((1, 3))).tolist() == [[1, 2]]


def test_decoding_from_written_pages(implementation):
    """The pool starts as NaN, which writing clears."""
    query, key, _ = (each[:, 0] for each in attention_inputs((3,), 1, sizes=(16, 16)))
    query[0, 1, 0] = key[1, 0, 3] = np.nan
    empty, metadata = np.full((3, 4, 2, 16), np.nan, np.float32), ([[2], [0], [1]], [1, 1, 1])

    @jax.jit
    def step(query, key):
        *_, keys, values = narrowed(query, empty, empty)
        pools = jax_fmha.write_pages((keys, values), (key, jnp.ones_like(key)), *metadata)
        query = quantize(query, jnp.int8)
        return jax_fmha.paged_attention(query, *pools, *metadata, implementation=implementation)

    is_nan = np.isnan(np.float32(step(query, key))).any(-1)
    assert np.argwhere(is_nan).tolist() == [[0, 1], [1, 0], [1, 1]]


def test_dequantize_and_checks():
    array = quantize(np.float32([[1, np.nan], [-2, 0]]), jnp.int8, head_axis=None)
    np.testing.assert_allclose(array.dequantize(), [[np.nan, np.nan], [-2, 0]])
    assert np.isnan(quantize(np.nan, jnp.int8, head_axis=None).dequantize())
    assert Quantized(np.int8([-128]), 0.5).dequantize() == -64
    with pytest.raises(ValueError, match=r"is_nan must have shape \(1, 1\)"):
        dataclasses.replace(array, values=array.values[:1]).dequantize()
    with pytest.raises(TypeError, match="is_nan must be None, or boolean"):
        dataclasses.replace(array, is_nan=np.zeros((2, 1))).dequantize()
