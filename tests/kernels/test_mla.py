"""Multi-head latent attention (MLA)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_fmha import Quantized, paged_mla_attention, write_pages
from tests import _on_cpu
from tests.support.batches import Batch
from tests.support.inputs import normal
from tests.support.meshes import MESH_TYPES, use_mesh
from tests.support.programs import assert_equals_loop

SCALE = 192**-0.5


def latents(lengths, heads, page_size, size=576, value_dim=512, cache_scale=None):
    """A batch that knows the right results, and its pool, table and lengths."""
    batch = Batch(lengths, (heads, 1), (size, size))
    if cache_scale:
        batch.key = batch.key.astype(jnp.float8_e4m3fn)
    pool, _, *metadata = batch.paged(page_size)
    pool = pool[:, :, 0]
    if cache_scale:
        pool, batch.key = Quantized(pool, cache_scale), batch.key.astype(np.float32) * cache_scale
    batch.value = batch.key[..., :value_dim]
    return batch, (pool, *metadata)


@pytest.mark.parametrize(
    ("heads", "tokens", "page_size", "cache_scale"),
    [(1, 1, 1, None), (16, 1, 64, None), (128, 1, 16, 0.25), (20, 3, 7, None), (16, 2, 64, 0.5)],
)
def test_decoding(implementation, heads, tokens, page_size, cache_scale):
    lengths = [(tokens, keys) for keys in (700, 0, 33, 3)]
    batch, cache = latents(lengths, heads, page_size, cache_scale=cache_scale)
    query = batch.query.reshape(4, tokens, heads, -1) if tokens > 1 else batch.query
    results = paged_mla_attention(
        query, *cache, scale=SCALE, return_lse=True, implementation=implementation
    )
    assert results[0].shape == (*query.shape[:-1], 512)
    batch.assert_attention(results, scale=SCALE, is_causal=True)


@pytest.mark.parametrize(("dtype", "page_size"), [(jnp.bfloat16, 64), (jnp.float16, 24)])
def test_every_variant_for_many_heads(kernels, emulator, dtype, page_size):
    """The row max climbs towards the first key, so both halves of O are rescaled many times."""
    emulator(num_sms=3)
    lengths = [(1, keys) for keys in (1500, 0, 1, 64, 65, 300, *range(2, 14))]
    batch = Batch(lengths, (100, 1), (576, 576), dtype, spread=2)
    batch.query[..., 0], batch.key[:1500, 0, 0] = 16, np.linspace(90, 0, 1500)
    batch.query[2] = np.nan
    pool, _, *metadata = batch.paged(page_size)
    out, lse = map(
        np.array,
        paged_mla_attention(
            batch.query,
            pool[:, :, 0],
            *metadata,
            scale=SCALE,
            return_lse=True,
            implementation=kernels,
        ),
    )
    assert np.isnan(out[2]).all()
    batch.query[2], batch.value = 0, batch.key[..., :512]
    out[2], lse[2] = batch.value[1500], 0
    batch.assert_attention((out, lse), scale=SCALE)


@pytest.mark.parametrize(("heads", "family"), [(16, "attention_decode"), (17, "sm90_forward")])
def test_hopper_has_a_kernel_for_over_16_rows(cpu_handlers, monkeypatch, heads, family):
    monkeypatch.delenv("JAX_FMHA_KERNELS", raising=False)
    batch, cache = latents([(1, 9)], heads, 16)
    _on_cpu.take_launches()
    np.asarray(paged_mla_attention(batch.query, *cache, scale=SCALE, implementation="cuda"))
    [name] = [each for each in _on_cpu.take_launches() if "latent" in each or "576" in each]
    assert family in name


@pytest.mark.parametrize("is_causal", [True, False])
def test_mixed_batches_and_other_sizes(implementation, is_causal):
    batch, cache = latents([(1, 300), (0, 5), (21, 40)], 5, 16, 320, 264)
    options = {"scale": -SCALE, "is_causal": is_causal}
    results = paged_mla_attention(
        batch.query,
        *cache,
        query_offsets=batch.query_offsets,
        value_dim=264,
        return_lse=True,
        implementation=implementation,
        **options,
    )
    batch.assert_attention(results, **options)


@pytest.mark.parametrize("heads", [16, 32])
def test_a_reproducible_sequence_ignores_the_batch(kernels, heads):
    batch, (pool, table, lengths) = latents([(1, 900), (1, 50), (1, 300)], heads, 64)
    attend = functools.partial(
        paged_mla_attention, scale=SCALE, reproducible=True, implementation=kernels
    )
    alone = attend(batch.query[:1], pool, table[:1], lengths[:1])
    np.testing.assert_array_equal(alone, attend(batch.query, pool, table, lengths)[:1])


def test_vmap(implementation):
    _, (pool, *metadata) = latents([(1, 70), (1, 9)], 4, 16)

    def attend(query, pool):
        return paged_mla_attention(
            query, pool, *metadata, scale=SCALE, implementation=implementation
        )

    for mapped in ((0,), (1,)):
        assert_equals_loop(attend, (normal((2, 2, 4, 576)), np.stack([pool, -pool])), mapped)


@MESH_TYPES
def test_sharded_heads_share_the_pool(on_cpu_devices, types):
    batch, cache = latents([(1, 70), (1, 9)], 8, 16, cache_scale=0.5)
    attend = functools.partial(
        paged_mla_attention, scale=SCALE, return_lse=True, implementation=on_cpu_devices
    )
    with use_mesh(types):
        results = jax.jit(attend)(jax.device_put(batch.query, P(None, "model")), *cache)
    batch.assert_attention(jax.device_get(results), scale=SCALE, is_causal=True)


def test_writing_latents():
    pool, tokens = (
        Quantized(jnp.zeros((2, 4, 576), jnp.float8_e4m3fn), 0.5),
        np.ones((1, 2, 576), np.float32),
    )
    written = write_pages(pool, tokens, [[1]], [3]).dequantize()
    assert written.mean(-1).tolist() == [[0, 0, 0, 0], [0, 1, 1, 0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"value_dim": 577}, "value_dim.*576.*577"),
        ({"scale": None}, "scale must be a real number"),
        ({"latent_pages": normal((2, 4, 1, 576))}, "latent_pages.*P, page, D"),
        ({"latent_pages": normal((2, 4, 512))}, "latent_pages.*head size"),
        ({"latent_pages": Quantized(normal((2, 4, 576), jnp.float8_e4m3fn), np.ones(4))}, "scalar"),
        ({"value_dim": 520, "implementation": "cuda"}, "head size of value is 520.*512"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(changes, message):
    good = {"query": normal((1, 2, 576)), "latent_pages": normal((2, 4, 576)), "scale": 1.0}
    with pytest.raises((TypeError, ValueError), match=message):
        paged_mla_attention(page_table=[[0]], key_value_seq_lengths=[1], **good | changes)


def test_there_is_no_gradient():
    def loss(query):
        return paged_mla_attention(query, normal((2, 4, 576)), [[0]], [1], scale=1.0).sum()

    with pytest.raises(NotImplementedError, match="cannot be differentiated"):
        jax.grad(loss)(normal((1, 2, 576)))
