"""FP8 and INT8 inputs, outputs and KV caches."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_fmha
from jax_fmha import Quantized, dot_product_attention, quantize, sage_attention
from jax_fmha._ffi import quantize_call
from jax_fmha._xla.quantization import Unrounded
from tests.support.batches import MIXED, Batch
from tests.support.eight_bits import OPTIONS, relative_error
from tests.support.inputs import attention_inputs, normal, with_dead_data
from tests.support.meshes import BATCH_AND_HEADS, MESH_TYPES, use_mesh
from tests.support.options import random_mask
from tests.support.programs import assert_equals_loop, assert_same
from tests.support.reference import Naive, assert_attention

E4M3, INT8 = jnp.float8_e4m3fn, jnp.int8
FIRST_PRODUCTS = pytest.mark.parametrize("dtype", [E4M3, INT8], ids=["e4m3", "int8"])


def quantized(inputs, dtype=E4M3, block_size=None):
    types = dtype, dtype, E4M3
    return [quantize(*pair, block_size=block_size) for pair in zip(inputs, types, strict=True)]


def wide(arrays):
    return [
        np.asarray(each.dequantize() if isinstance(each, Quantized) else each) for each in arrays
    ]


def assert_near(results, exact_out, exact_lse, bound=0.03):
    out, lse = map(np.asarray, results)
    assert relative_error(out, exact_out) < bound
    # The first product's sums have about 14 bits.
    np.testing.assert_allclose(lse, exact_lse, rtol=2e-3, atol=bound / 3)
    assert not out[exact_lse == -np.inf].astype(float).any()


def check(implementation, inputs, out_dtype=None, reproducible=False, **options):
    choices = {
        "implementation": implementation,
        "out_dtype": out_dtype,
        "reproducible": reproducible,
    }
    results = dot_product_attention(*inputs, return_lse=True, **choices, **options)
    exact = Naive(*wide(inputs), **options)
    assert results[0].dtype == (out_dtype or jnp.bfloat16)
    assert_near(results, exact.out, exact.lse)


@FIRST_PRODUCTS
@pytest.mark.parametrize("out_dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_every_variant(kernels, emulator, size, dtype, out_dtype):
    """Rows of the first tiles see enough keys for two flushes into o_accum."""
    emulator(num_sms=2)
    keys = 2400 if size < 256 else 4400
    inputs = quantized(attention_inputs((), 130, keys, (2, 1), (size, size)), dtype)
    options = {"is_causal": True, "first_query_position": keys - 130, "reproducible": True}
    check(kernels, inputs, out_dtype=out_dtype, **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(implementation, name):
    check(
        implementation, quantized(attention_inputs((2,), 200, 500, sizes=(40, 72))), **OPTIONS[name]
    )


@pytest.mark.parametrize(
    ("dtype", "block_size"), [(E4M3, 64), (INT8, 128), (E4M3, 256), (INT8, 50)]
)
def test_scales_for_blocks_with_one_of_zeros(implementation, dtype, block_size):
    inputs = [each.astype(np.float32) for each in attention_inputs((2,), 300, 700)]
    for seed, array in enumerate(inputs):
        shape = (2, -(-array.shape[1] // block_size), array.shape[2], 1)
        factors = np.random.default_rng(seed).uniform(0.3, 1.3, shape)
        factors[0, 1] = 0
        array *= factors.repeat(block_size, 1)[:, : array.shape[1]]
    options = {"first_query_position": 400, "local_window_size": (500, 0)}
    check(implementation, quantized(inputs, dtype, block_size), **options)


def test_scales_of_any_form_and_sign(implementation):
    query, key, value = attention_inputs((2,), 150, 300, dtype=E4M3)
    check(implementation, [query, Quantized(key, 0.25), Quantized(value, 0.5)])
    inputs = (
        Quantized(query, np.float32([1, -1, 0, 0.5])),
        Quantized(key, -1),
        Quantized(value, [2, -3]),
    )
    check(implementation, inputs, is_causal=True)


def test_dead_data_and_dead_scales(implementation):
    bounds = {"query_seq_lengths": [70, 0], "key_value_seq_lengths": [130, 64]}
    inputs = with_dead_data(attention_inputs((2,), 200, 300), np.nan, **bounds)
    inputs = [
        Quantized(each.values, each.scale.at[:, 3:].set(np.nan), 64)
        for each in quantized(inputs, block_size=64)
    ]
    check(implementation, inputs, **bounds)


def test_logits_that_climb_towards_the_first_key(implementation):
    query, key, value = attention_inputs((), 70, 1500, (1, 1))
    query[..., 0], key[..., 0] = 4, np.linspace(24, 0, 1500)[:, None]
    check(implementation, quantized((query, key, value)))


@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize("step", [3, 12, 160])
def test_logits_that_rise_between_flushes(kernels, step, size):
    """The flushed sums' units shrink a little, a lot, or to zero. In odd rows they stay."""
    query, key, value = attention_inputs((), 16, 3000, (1, 1), (size, size), E4M3)
    query[::2], query[1::2, :, 0] = 16 * np.eye(size)[0], 0
    key[:, 0, 0] = np.repeat([2, 1, 0, -1, -2], 600) * step * size**0.5 / 16
    check(kernels, (query, key, value), reproducible=True)


@pytest.mark.parametrize("keys", [3, 6, 1030])
def test_equal_probs_are_not_rounded(implementation, keys):
    query, value = np.zeros((2, 1, 128), E4M3), np.ones((keys, 1, 128), E4M3)
    options = {"reproducible": True, "out_dtype": jnp.float32, "implementation": implementation}
    np.testing.assert_allclose(dot_product_attention(query, value, value, **options), 1, 1e-3)


@pytest.mark.parametrize("scale", [-1e6, 1e20])
def test_huge_logits(implementation, scale):
    query, key, value = attention_inputs((), 3, 700, (1, 1), dtype=E4M3)
    query[:], key[:, :, 0], key[300, :, 0] = np.eye(64)[0], 8, 8 + np.sign(scale)
    check(implementation, (query, key, value), scale=scale)


@pytest.mark.parametrize("keys", [256, 890, 16384, 2**17])
@pytest.mark.parametrize("spread", [0, 1])
@pytest.mark.parametrize("size", [128, 256])
def test_long_sums_keep_their_mean(implementation, size, spread, keys):
    """With a spread, many probabilities are small beside the sum that they join."""
    query = normal((16, 1, size), E4M3, seed=1, spread=spread)
    key = normal((keys, 1, size), E4M3, seed=2, spread=spread)
    value = (normal((keys, 1, size), np.float32) + 1).astype(E4M3)
    options = {"reproducible": True, "out_dtype": jnp.float32, "implementation": implementation}
    out, exact = dot_product_attention(query, key, value, **options), Naive(query, key, value).out
    assert relative_error(out, exact) < 0.03
    assert abs(out.mean() / exact.mean() - 1) < 0.005


@pytest.mark.parametrize(
    ("narrow_inputs", "queries", "keys", "out_scale"),
    [
        (3, 100, 300, 0.002),
        *((count, 100, 300, np.float32([0.001, -0.002, 0.004, 1e-5])) for count in (0, 2, 3)),
        *((count, 1, 3000, np.float32([0.001, -0.002, 0.004, 1e-5])) for count in (2, 3)),
        (3, 100, 300, None),
    ],
    ids=str,
)
def test_an_e4m3_output_is_scaled_and_saturates(
    implementation, narrow_inputs, queries, keys, out_scale
):
    """With one query, the keys are split."""
    inputs = attention_inputs((2,), queries, keys, sizes=(64, 80))
    inputs = [*inputs[: 3 - narrow_inputs], *quantized(inputs)[3 - narrow_inputs :]]
    options = {"key_value_seq_lengths": [keys, keys // 2], "sinks": np.float32([3, -2, 6, 0])}
    attend = functools.partial(
        dot_product_attention, out_dtype=E4M3, implementation=implementation, **options
    )
    out = jax.jit(attend)(*inputs, out_scale=out_scale)
    assert out.dtype == E4M3
    divisors = 1 if out_scale is None else np.reshape(out_scale, (-1, 1))
    exact = np.clip(Naive(*wide(inputs), **options).out / divisors, -448, 448)
    assert relative_error(out[..., :3, :], exact[..., :3, :]) < 0.045
    assert np.abs(np.asarray(out, float)).max() <= 448


def test_the_kernels_round_to_e4m3_exactly(kernels):
    """Every bfloat16 goes through the conversion, which is in software except on Hopper."""
    values = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16).reshape(1, 256, 256)
    rows = Unrounded(values, scales=np.ones((1, 1), np.float32))
    actual = jax.jit(lambda rows: quantize_call.quantize_rows(rows, E4M3, 1, 1).values)(rows)
    with np.errstate(invalid="ignore"):
        expected = np.clip(values.astype(np.float32), -448, 448).astype(E4M3)
    np.testing.assert_array_equal(np.asarray(actual).astype(float), expected.astype(float))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("size", "block_tokens"), [(20, 1), (64, 128), (104, 1), (128, 128), (256, 128)]
)
def test_every_variant_that_quantizes(kernels, size, block_tokens, dtype):
    values, is_live = normal((2, 3, 300, size), dtype, spread=5), random_mask((2, 1, 300))
    values[0, 0, 130:] = 0
    values = np.where(is_live[..., None], values, dtype(np.nan))
    offsets, directions = normal((2, 2, 3, size), np.float32)
    rows = Unrounded(values, is_live, offsets, directions=directions)
    actual = jax.jit(lambda rows: quantize_call.quantize_rows(rows, INT8, block_tokens, 1))(rows)

    exact = np.where(is_live[..., None], values.astype(np.float32) - offsets[..., None, :], 0)
    maxima = np.maximum.reduceat(np.abs(exact).max(-1), range(0, 300, block_tokens), -1)
    np.testing.assert_allclose(actual.scales, np.maximum(maxima, 1e-30) / 127, rtol=1e-6)
    steps = np.repeat(actual.scales, block_tokens, -1)[..., :300, None]
    assert (np.abs(np.asarray(actual.values) - exact / steps) < 0.5001).all()
    np.testing.assert_allclose(actual.products, (exact @ directions[..., None])[..., 0], atol=1e-3)


def quantize_batch(batch, dtype):
    """Gives 8-bit arrays, and leaves what they stand for in the batch. None spares the queries."""
    arrays = quantized(batch.ragged()[:3], dtype or E4M3)
    arrays[0] = arrays[0] if dtype else batch.query
    batch.query, batch.key, batch.value = wide(arrays)
    return arrays


def pools_for(batch, arrays, page_size, layout="NHD"):
    stand_ins = batch.key, batch.value
    batch.key, batch.value = (np.asarray(each.values) for each in arrays[1:])
    is_whole = batch.key.dtype == np.int8
    batch.key = batch.key.astype(np.float32) if is_whole else batch.key
    key, value, *metadata = batch.paged(page_size, layout)
    batch.key, batch.value = stand_ins
    key = np.nan_to_num(key).astype(np.int8) if is_whole else key
    axis = -3 if layout == "HND" else -2
    return (
        Quantized(key, arrays[1].scale, None, axis),
        Quantized(value, arrays[2].scale, None, axis),
        *metadata,
    )


@FIRST_PRODUCTS
@pytest.mark.parametrize("form", ["ragged", 16, 5])
def test_ragged_and_paged_prefill(implementation, dtype, form):
    batch = Batch(MIXED, sizes=(128, 128), spare=20)
    arrays = quantize_batch(batch, dtype)
    options = {"is_causal": True, "return_lse": True}
    expected = jax_fmha.ragged_attention(*batch.ragged(), implementation="xla", **options)
    options["implementation"] = implementation
    if form == "ragged":
        results = jax_fmha.ragged_attention(*arrays, *batch.ragged()[3:], **options)
    else:
        pools = pools_for(batch, arrays, form)
        results = jax_fmha.paged_attention(
            arrays[0], *pools, query_offsets=batch.query_offsets, **options
        )
    assert_near(results, *map(np.asarray, expected))


def test_a_window_that_is_longer_than_the_pages(implementation):
    batch = Batch([(257, 257)], (64, 8))
    arrays = quantize_batch(batch, E4M3)
    options = {"local_window_size": (511, 0)}
    results = jax_fmha.paged_attention(
        arrays[0],
        *pools_for(batch, arrays, 32),
        query_offsets=batch.query_offsets,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    exact = Naive(batch.query, batch.key, batch.value, **options)
    assert_near(results, exact.out, exact.lse)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize(
    "lengths", [MIXED, [(1, 3000), (1, 0), (2, 77)]], ids=["prefill", "decode"]
)
def test_an_8_bit_cache_loses_nothing_more(implementation, lengths, layout):
    batch = Batch(lengths, (8, 2), (128, 64))
    query, *_ = arrays = quantize_batch(batch, None)
    options = {"sinks": normal(8, np.float32), "local_window_size": (2000, 0)}
    results = jax_fmha.paged_attention(
        query,
        *pools_for(batch, arrays, 16, layout),
        query_offsets=batch.query_offsets,
        page_layout=layout,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    batch.assert_attention(results, is_causal=True, **options)


def test_a_cascade_over_an_8_bit_cache(implementation):
    query, key, value = attention_inputs((), 3, 96)
    pools = [quantize(each.reshape(6, 16, 2, 64)) for each in (key, value)]
    levels = [
        jax_fmha.CascadeLevel([0, 3], [[0, 1, 2, 3]], [64]),
        jax_fmha.CascadeLevel([0, 3], [[4, 5]], [32]),
    ]
    results = jax_fmha.cascade_attention(
        query, *pools, levels, return_lse=True, implementation=implementation
    )
    key, value = (each.reshape(key.shape) for each in wide(pools))
    assert_attention(results, query, key, value, is_causal=True, first_query_position=93)


def test_writing_quantizes_with_saturation():
    pool = Quantized(jnp.zeros((3, 2, 4, 16), E4M3), np.float32([0.25, 0.5]), head_axis=-3)
    tokens = np.broadcast_to(np.float32([[[1], [-1000]], [[0.3], [np.inf]]]), (2, 2, 16))
    written, bare = jax.jit(jax_fmha.write_pages, static_argnames="page_layout")(
        (pool, pool.values),
        (tokens, tokens),
        np.array([[2], [0]]),
        np.array([2, 1]),
        page_layout="HND",
    )
    assert written.dequantize()[[2, 0], :, [1, 0], 0].tolist() == [[1, -224], [0.3125, 224]]
    assert bare.astype(float)[2, :, 1, 0].tolist() == [1, -448]


@FIRST_PRODUCTS
def test_quantize(dtype):
    array = normal((2, 100, 3, 8), np.float32) * np.float32([[1], [0], [1000]])
    by_head, by_block = quantize(array, dtype), quantize(array, dtype, block_size=64)
    assert (by_head.scale.shape, by_block.scale.shape, by_head.dtype) == ((3,), (2, 2, 3), dtype)
    assert by_head.scale[1] == 1
    assert quantize(array, dtype, head_axis=None).scale == by_head.scale[2]
    for each in (by_head, by_block):
        for head in (0, 2):
            assert relative_error(each.dequantize()[:, :, head], array[:, :, head]) < 0.03
        assert not each.dequantize()[:, :, 1].any()


GPT2 = Path(__file__).parents[1] / "data" / "gpt2.npz"


@pytest.mark.skipif(not GPT2.exists(), reason="run tests.support.capture_activations first")
def test_real_activations(implementation):
    inputs = np.load(GPT2)["layer11"][:, :, :3]
    check(implementation, quantized(inputs), is_causal=True)
    out = sage_attention(*inputs, is_causal=True, implementation=implementation)
    assert relative_error(out, Naive(*inputs, is_causal=True).out) < 0.05


@pytest.mark.parametrize("mapped", [(0, 3), (1, 2), (4,)], ids=str)
def test_vmap(implementation, mapped):
    def attend(query, key, value, query_scale, key_scale):
        inputs = Quantized(query, query_scale, 64), Quantized(key, key_scale), value
        return dot_product_attention(*inputs, implementation=implementation)

    scales = normal((3, 2, 2, 4), np.float32), normal((3, 2), np.float32)
    assert_equals_loop(attend, (*attention_inputs((3, 2), 70, dtype=E4M3), *scales), mapped)


@MESH_TYPES
@pytest.mark.parametrize("key_heads", [4, 2, 1])
def test_on_a_mesh(on_cpu_devices, types, key_heads):
    inputs = attention_inputs((2,), 70, heads=(8, key_heads), sizes=(16, 16))

    @jax.jit
    def attend(query, key, value):
        narrow = quantize(query, block_size=64), quantize(key), quantize(value, block_size=64)
        options = {"implementation": on_cpu_devices}
        return dot_product_attention(*narrow, **options), sage_attention(
            query, key, value, **options
        )

    key_spec = BATCH_AND_HEADS if key_heads == 4 else P("data")
    with use_mesh(types):
        results = attend(*jax.device_put(inputs, (BATCH_AND_HEADS, key_spec, key_spec)))
    assert_same(results, attend(*inputs))


def test_a_ring_whose_shards_have_scales_of_their_own():
    inputs = [each.reshape(4, 16, -1, 64) for each in attention_inputs((), 64, dtype=np.float32)]
    inputs[2] *= np.float32([1, 4, 0.5, 2]).reshape(4, 1, 1, 1)

    def on_shard(*arrays):
        arrays = quantized(arrays)
        results = jax_fmha.ring_attention(
            *arrays, axis_name="ring", is_causal=True, return_lse=True
        )
        return results, [each.dequantize() for each in arrays]

    outcome = jax.vmap(on_shard, axis_name="ring")(*inputs)
    results, inputs = jax.tree.map(lambda each: jax.lax.collapse(each, 0, 2), outcome)
    exact = Naive(*inputs, is_causal=True)
    assert_near(results, exact.out, exact.lse)


def test_a_large_value_spares_the_rows_that_cannot_see_it(implementation):
    inputs = attention_inputs((), 256, dtype=np.float32)
    inputs[2][192:] *= 1e5
    inputs = quantized(inputs, block_size=64)
    out = dot_product_attention(*inputs, is_causal=True, implementation=implementation)
    exact = Naive(*wide(inputs), is_causal=True).out
    for rows in (slice(128, 192), slice(192, None)):
        assert relative_error(out[rows], exact[rows]) < 0.03


@pytest.mark.parametrize(
    "function",
    [
        lambda x: dot_product_attention(*quantized([x] * 3)),
        lambda x: dot_product_attention(x, *[np.ones(x.shape, E4M3)] * 2, implementation="xla"),
        lambda x: dot_product_attention(x, x, x, out_dtype=E4M3),
        lambda x: sage_attention(x, x, x, implementation="xla"),
    ],
)
def test_there_are_no_gradients(function):
    with pytest.raises(NotImplementedError, match=r"(8-bit|sage).*cannot be differentiated"):
        jax.grad(lambda x: function(x).astype(jnp.float32).sum())(normal((5, 2, 16)))


WIDE, BYTES = normal((5, 2, 16)), normal((5, 2, 16), E4M3)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((BYTES, WIDE, WIDE), {}, "are float8_e4m3fn, bfloat16 and bfloat16, but"),
        ((WIDE, BYTES, WIDE), {}, "are bfloat16, float8_e4m3fn and bfloat16, but"),
        ((WIDE.astype(np.int8), BYTES, BYTES), {}, "query must be.*int8"),
        ((Quantized(WIDE, 1.0), BYTES, BYTES), {}, r"query\.values.*bfloat16"),
        ((BYTES, Quantized(BYTES, np.ones(3)), BYTES), {}, r"key\.scale.*\(2,\).*\(3,\)"),
        ((BYTES, Quantized(BYTES, np.ones(2), 4), BYTES), {}, r"key\.scale.*blocks.*\(2, 2\)"),
        ((BYTES, Quantized(BYTES, 1.0, 0), BYTES), {}, r"key\.block_size"),
        (
            (BYTES, BYTES, Quantized(BYTES, np.ones(5), head_axis=-3)),
            {},
            r"value\.head_axis must be -2",
        ),
        ((WIDE, WIDE, WIDE), {"out_scale": np.ones(3)}, r"out_scale.*\(2,\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dot_product_attention(*arguments, **options)


def test_other_refusals():
    pool = quantize(normal((2, 64, 2, 16)), block_size=64)
    with pytest.raises(ValueError, match=r"key_pages\.block_size must be None"):
        jax_fmha.paged_attention(WIDE[:1], pool, pool, [[0]], [1])
    with pytest.raises(TypeError, match="dtype must be float8_e4m3fn, float8_e5m2 or int8"):
        quantize(WIDE, jnp.float16)
    with pytest.raises(TypeError, match="key must have 16 bits"):
        sage_attention(BYTES, BYTES, BYTES)
    pool = np.zeros((2, 4, 2, 8), E4M3)
    with pytest.raises(ValueError, match=r"'cuda' is not possible.*multiples of 16"):
        jax_fmha.paged_attention(WIDE[:1, :, :8], pool, pool, [[0]], [1], implementation="cuda")
