"""Pools in all six layouts, and in every 8-bit format, for prompts, decoding and latents."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import (
    CascadeLevel,
    Quantized,
    cascade_attention,
    check_metadata,
    dot_product_attention,
    paged_attention,
    paged_mla_attention,
    quantize,
    write_pages,
)
from tests import _on_cpu
from tests.support import caches
from tests.support.batches import Batch
from tests.support.caches import FORMATS, LAYOUTS, assert_same_bits
from tests.support.inputs import normal, real_activations
from tests.support.programs import assert_equals_loop
from tests.support.reference import assert_attention

MIXED = [(150, 420), (1, 300), (0, 7), (3, 0), (2, 33)]


def check(
    implementation, batch, layout="NHD", cache=None, page_size=16, reproducible=False, **options
):
    left = (options.get("local_window_size") or (None,))[0]
    pools = caches.paged(batch, page_size, layout, cache, left)
    results = paged_attention(
        batch.query,
        *pools,
        query_offsets=batch.query_offsets,
        page_layout=layout,
        reproducible=reproducible,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    batch.assert_attention(results, is_causal=True, **options)


@pytest.mark.parametrize(
    ("cache", "page_size"), [(None, 16), (None, 3), ("e4m3 by head", 8), ("int8 by token", 16)]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(implementation, layout, cache, page_size):
    check(implementation, Batch(MIXED, (6, 3), spare=2), layout, cache, page_size)


@pytest.mark.parametrize("layout", LAYOUTS[2:])
def test_float32_in_the_other_layouts(implementation, layout):
    check(
        implementation,
        Batch(MIXED[:2], sizes=(16, 16), dtype=jnp.float32),
        layout,
        precision="default",
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("cache", FORMATS)
def test_every_format(implementation, cache, dtype):
    check(implementation, Batch(MIXED, sizes=(128, 128), dtype=dtype, spread=2), cache=cache)


@pytest.mark.parametrize("cache", ["e5m2 by head", "e4m3 by token"])
@pytest.mark.parametrize("sizes", [(48, 32), (96, 128), (256, 192), (512, 400)], ids=str)
def test_every_head_size(kernels, sizes, cache):
    check(kernels, Batch([(70, 200), (1, 70)], (2, 1), sizes), cache=cache)


@pytest.mark.parametrize("cache", ["e4m3 by head", "int8 by token"])
@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": (100, 0), "sinks": np.float32([3, -2, 8, 0]), "scale": -0.1},
        {"logits_soft_cap": 2.0, "alibi_slopes": np.float32([0.01, 0, 0.02, 0])},
        {"mask": np.random.default_rng(0).random((156, 200)) < 0.5},
    ],
    ids=lambda options: " ".join(options),
)
def test_options(kernels, options, size, cache):
    check(kernels, Batch(MIXED, sizes=(size, size)), cache=cache, **options)


def test_a_score_function_beside_scales_by_token(kernels):
    check(
        kernels,
        Batch(MIXED),
        cache="e5m2 by token",
        score_mod=jax.tree_util.Partial(lambda score, b, h, q, kv: score + 0.01 * (kv - q) * b),
    )


@pytest.mark.parametrize("cache", ["e4m3 by head", "int8 by token"])
def test_a_prompt_of_a_trained_model(kernels, cache):
    query, key, value = real_activations("pythia", 5, jnp.bfloat16, 256)
    batch = Batch([(256, 256)], (4, 4), (key.shape[-1],) * 2)
    batch.query, batch.key, batch.value = query, key, value
    check(kernels, batch, cache=cache)


@pytest.mark.parametrize("power", [-95, 110])
@pytest.mark.parametrize("cache", ["e4m3 by head", "e5m2 by token", "int8 by token"])
@pytest.mark.parametrize("size", [128, 512])
def test_values_of_any_size(kernels, size, cache, power):
    batch = Batch([(70, 90), (1, 700)], (2, 1), (size, size), spread=2)
    key, value, *metadata = caches.paged(batch, 16, cache=cache)
    out, lse = paged_attention(
        batch.query,
        key,
        dataclasses.replace(value, scale=np.ldexp(value.scale, power)),
        *metadata,
        query_offsets=batch.query_offsets,
        return_lse=True,
        implementation=kernels,
    )
    batch.assert_attention((out * 2.0**-power, lse), is_causal=True)


@pytest.mark.parametrize("power", [-90, 90])
@pytest.mark.parametrize("cache", ["e4m3 by head", "e4m3 by token"])
def test_keys_of_any_size(kernels, cache, power):
    batch = Batch([(70, 90), (1, 300)], (2, 1))
    key, *others = caches.paged(batch, 16, cache=cache)
    results = paged_attention(
        batch.query,
        dataclasses.replace(key, scale=np.ldexp(key.scale, power)),
        *others,
        scale=0.25 * 2.0**-power,
        query_offsets=batch.query_offsets,
        return_lse=True,
        implementation=kernels,
    )
    batch.assert_attention(results, is_causal=True, scale=0.25)


@pytest.mark.parametrize("size", [64, 512])
def test_a_key_scale_of_nan_spoils_its_head(implementation, size):
    batch = Batch([(70, 90), (1, 30)], (2, 2), (size, size))
    key, *others = caches.paged(batch, 16, cache="e4m3 by head")
    out = paged_attention(
        batch.query,
        dataclasses.replace(key, scale=key.scale * np.float32([1, np.nan])),
        *others,
        query_offsets=batch.query_offsets,
        implementation=implementation,
    )
    assert np.isfinite(out[:, 0]).all()
    assert np.isnan(out[:, 1]).all()


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_prompt_whose_queries_differ_in_size(kernels, size, reproducible):
    """They are narrowed to float16, and a tile's rows must not share a range."""
    batch = Batch([(150, 300)], (2, 1), (size, size))
    sizes = np.resize([1e20, 1e18, 0, 1e-20, 1e20], 150)[:, None, None]
    batch.query = (np.float32(batch.query) * sizes).astype(jnp.bfloat16)
    scale = -2e-20 * size**-0.5
    check(kernels, batch, cache="e4m3 by head", reproducible=reproducible, scale=scale)


@pytest.mark.parametrize("cache", ["e4m3 by head", "e5m2 by head", "int8 by token"])
def test_a_hidden_value_may_be_nan(kernels, cache):
    batch, mask = Batch([(100, 300)]), np.arange(200) != 50
    key, value, table, lengths = caches.paged(batch, 16, cache=cache)
    for pool in (key, value):
        (pool.scale if "token" in cache else pool.values)[table[0, 150 // 16], 150 % 16] = np.nan
    results = paged_attention(
        batch.query[None],
        key,
        value,
        table,
        lengths,
        mask=mask,
        return_lse=True,
        implementation=kernels,
    )
    batch.assert_attention(results, is_causal=True, mask=np.tile(mask, (100, 1)))


def test_keys_and_values_may_differ_in_format(implementation):
    of_keys, of_values = Batch(MIXED), Batch(MIXED)
    key, _, *metadata = caches.paged(of_keys, 16, cache="int8 by token")
    value = caches.paged(of_values, 16, cache="e5m2 by head")[1]
    of_keys.value = of_values.value
    results = paged_attention(
        of_keys.query,
        key,
        value,
        *metadata,
        query_offsets=of_keys.query_offsets,
        return_lse=True,
        implementation=implementation,
    )
    of_keys.assert_attention(results, is_causal=True)


@pytest.mark.parametrize("layout", ["2NHD", "2HND"])
def test_a_joint_pool_with_one_scale_for_keys_and_one_for_values(implementation, layout):
    batch = Batch(MIXED)
    batch.key, batch.value = (each.astype(jnp.float8_e4m3fn) for each in (batch.key, batch.value))
    pool, _, *metadata = caches.paged(batch, 16, layout)
    batch.key, batch.value = np.float32(batch.key) * 0.25, np.float32(batch.value) * 2
    pool = Quantized(pool, np.float32([0.25, 2]), head_axis=1)
    results = paged_attention(
        batch.query,
        pool,
        None,
        *metadata,
        query_offsets=batch.query_offsets,
        page_layout=layout,
        return_lse=True,
        implementation=implementation,
    )
    batch.assert_attention(results, is_causal=True)


def latents(lengths, heads, cache, page_size=32):
    batch = Batch(lengths, (heads, 1), (576, 576))
    batch.value = batch.key
    pool, _, *metadata = caches.paged(batch, page_size, cache=cache)
    batch.value = batch.key[..., :512]
    if cache is None:
        return batch, pool[:, :, 0], *metadata
    scale = pool.scale[..., 0]
    return batch, dataclasses.replace(pool, values=pool.values[:, :, 0], scale=scale), *metadata


@pytest.mark.parametrize("cache", [None, "e4m3 by head", "e5m2 by head", "int8 by token"])
@pytest.mark.parametrize("has_options", [False, True])
def test_latents(implementation, cache, has_options):
    """The decode kernel takes the sequences of one token."""
    batch, *arguments = latents([(1, 300), (9, 330), (1, 0)], 12, cache)
    options = {"scale": 0.06}
    if has_options:
        mask = np.random.default_rng(0).random((11, 70)) < 0.6
        options |= {"local_window_size": (200, 0), "sinks": np.linspace(-3, 6, 12), "mask": mask}
    results = paged_mla_attention(
        batch.query,
        *arguments,
        query_offsets=batch.query_offsets,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    batch.assert_attention(results, is_causal=True, **options)


@pytest.mark.parametrize("cache", [None, "e4m3 by head"])
def test_a_hidden_latent_may_be_nan(kernels, cache):
    batch, pool, table, lengths = latents([(2, 150)], 40, cache)
    (pool.values if cache else pool)[table[0, 100 // 32], 100 % 32, ::7] = np.nan
    mask = np.ones((2, 60), bool)
    mask[0, 10] = False
    out, lse = map(
        np.array,
        paged_mla_attention(
            batch.query[None],
            pool,
            table,
            lengths,
            scale=0.06,
            mask=mask,
            return_lse=True,
            implementation=kernels,
        ),
    )
    assert np.isnan(out[0, 1]).all()
    assert_attention(
        (out[0, :1], lse[0, :1]),
        batch.query[:1],
        batch.key[:149],
        batch.value[:149],
        scale=0.06,
        mask=np.arange(149) != 100,
    )


def test_hopper_has_its_own_kernels_for_8_bit_caches(emulated):
    batch = Batch([(70, 70)])
    _on_cpu.take_launches()
    check("cuda", batch, cache="int8 by token")
    assert any("sm90_forward" in name for name in _on_cpu.take_launches())


@pytest.mark.parametrize("layout", LAYOUTS[2:])
def test_a_cascade_and_the_check_of_metadata(implementation, layout):
    batch = Batch([(1, 80)])
    *pools, table, _ = caches.paged(batch, 16, layout)
    levels = [CascadeLevel([0, 1], table[:, :3], [48]), CascadeLevel([0, 1], table[:, 3:], [32])]
    batch.assert_attention(
        cascade_attention(
            batch.query,
            *pools,
            levels,
            page_layout=layout,
            return_lse=True,
            implementation=implementation,
        )
    )
    check_metadata(pools, table, [80], page_layout=layout)
    with pytest.raises(ValueError, match="page_table must name pages from 0 to 7,"):
        check_metadata(pools[0], table, [81], page_layout=layout)


@pytest.mark.parametrize("layout", ["HPND", "2HND"])
def test_vmap_over_pools(implementation, layout):
    batches = [Batch([(70, 200)], seed=seed) for seed in (0, 5)]
    arguments = [(batch.query[None], *caches.paged(batch, 16, layout)) for batch in batches]
    query, key, value, *metadata = jax.tree.map(lambda *pair: np.stack(pair), *arguments)
    attend = functools.partial(
        paged_attention,
        page_table=metadata[0][0],
        key_value_seq_lengths=metadata[1][0],
        page_layout=layout,
        implementation=implementation,
    )
    assert_equals_loop(
        lambda query, key, value=None: attend(query, key, value),
        [each for each in (query, key, value) if each is not None],
        (0, 1, 2),
    )


@pytest.mark.parametrize("cache", [None, "e5m2 by head", "e4m3 by token", "int8 by token"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_writing_gives_the_pools_that_hold_the_tokens(layout, cache):
    batch = Batch([(21, 21), (0, 0), (5, 5)], (6, 3), (16, 16))
    tokens = batch.key, batch.value
    *full, table, lengths = caches.paged(batch, 4, layout, cache)
    full = full[0] if full[1] is None else tuple(full)

    def emptied(pool):
        pool = jax.tree.map(np.copy, pool)
        arrays = [pool] if cache is None else [pool.values, *[pool.scale] * ("token" in cache)]
        for array in arrays:
            array[array != -128 if array.dtype == np.int8 else ~np.isnan(array)] = 1
        return pool

    empty = tuple(map(emptied, full)) if isinstance(full, tuple) else emptied(full)
    pools = write_pages(
        empty, tokens, table, lengths, query_offsets=batch.query_offsets, page_layout=layout
    )
    assert jax.tree.structure(pools) == jax.tree.structure(full)
    for actual, expected in zip(jax.tree.leaves(pools), jax.tree.leaves(full), strict=True):
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), rtol=2e-7)


def test_quantize_makes_a_pool_with_scales_by_token():
    pool = normal((5, 2, 3, 4, 16))
    stored = quantize(pool, jnp.float8_e5m2, block_size=1)
    assert stored.scale.shape == pool.shape[:-1]
    np.testing.assert_allclose(stored.dequantize(), np.float32(pool), rtol=0.13, atol=1e-4)
    assert_same_bits(
        jnp.abs(stored.values).max(-1), np.full(pool.shape[:-1], 57344, jnp.float8_e5m2)
    )


POOL, JOINT = np.zeros((4, 8, 2, 16), jnp.bfloat16), np.zeros((4, 2, 8, 2, 16), jnp.bfloat16)
BYTES = POOL.astype(jnp.float8_e5m2)


@pytest.mark.parametrize(
    ("pools", "layout", "message"),
    [
        ((POOL, None), "NHD", "value_pages must be a pool in the layout 'NHD'"),
        ((JOINT, JOINT), "2NHD", "value_pages must be None, as one pool holds"),
        ((POOL, None), "2NHD", r"key_pages must have shape \[P, 2, page, K, D\]"),
        (
            (JOINT.swapaxes(1, 2), None),
            "2NHD",
            r"must have shape \[P, 2, page, K, D\] in the layout",
        ),
        ((POOL[:, :, :1], None), "NH2D", r"must have shape \[P, page, 2K, D\] in the layout"),
        ((POOL.astype(np.int8),) * 2, "NHD", "key_pages is int8, so it must be a Quantized"),
        ((BYTES, POOL), "NHD", "any 8-bit types for the other two"),
        (
            (Quantized(BYTES, np.ones((4, 4, 2)), 2),) * 2,
            "NHD",
            "key_pages.block_size must be None or 1",
        ),
        ((Quantized(BYTES, np.ones((4, 8)), 1),) * 2, "NHD", r"key_pages.scale must .*\(4, 8, 2\)"),
        ((Quantized(BYTES, np.ones(2)),) * 2, "HPND", "key_pages.head_axis must be -4, but is -2"),
    ],
)
def test_bad_arguments(pools, layout, message):
    with pytest.raises((TypeError, ValueError), match=message):
        paged_attention(POOL[:1, 0], *pools, [[0]], [1], page_layout=layout)


def test_only_pools_take_e5m2():
    with pytest.raises(TypeError, match="with 8 bits they must be"):
        dot_product_attention(POOL, Quantized(BYTES, 1.0), Quantized(BYTES, 1.0))
