"""The decode kernel: how it shares work out, its options, and reproducible splits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import Quantized, paged_attention, paged_mla_attention
from tests import _on_cpu
from tests.support import caches
from tests.support.batches import Batch, offsets_of
from tests.support.caches import assert_same_bits
from tests.support.inputs import normal, real_activations

SKEWED = (1900, 0, 1, 15, 16, 17, 700, 0, 129, 257)


def decode(implementation, batch, cache=None, page_size=16, **options):
    left = (options.get("local_window_size") or (None,))[0]
    query = batch.query.reshape(len(batch.lengths), -1, *batch.query.shape[1:])
    pools = caches.paged(batch, page_size, cache=cache, left=left)
    return paged_attention(query, *pools, return_lse=True, implementation=implementation, **options)


def check(implementation, batch, cache=None, page_size=16, **options):
    results = decode(implementation, batch, cache, page_size, **options)
    batch.assert_attention(results, **{"is_causal": True, **options})


def batch_of(tokens, keys, *shapes, **options):
    return Batch([(tokens, each) for each in keys], *shapes, **options)


@pytest.mark.parametrize("cache", [None, "e4m3 by head", "int8 by token"])
@pytest.mark.parametrize(
    "sizes", [(64, 64), (80, 128), (192, 128), (256, 256), (512, 496)], ids=str
)
def test_every_head_size(kernels, emulator, sizes, cache):
    emulator(num_sms=5)
    dtype = jnp.float16 if sizes[0] in (80, 256) else jnp.bfloat16
    check(kernels, batch_of(2, (700, 0, 33, 260), (6, 2), sizes, dtype, spread=2), cache)


@pytest.mark.parametrize(
    ("tokens", "group"), [(1, 1), (1, 7), (1, 17), (1, 64), (3, 7), (5, 8), (16, 3), (16, 4)]
)
def test_any_group_size_and_number_of_new_tokens(kernels, emulator, tokens, group):
    emulator(num_sms=7)
    check(kernels, batch_of(tokens, (1100, 2, 0, 140), (2 * group, 2), (32, 32)), page_size=5)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("num_sms", [1, 2, 3, 11, 132])
def test_skewed_lengths_on_any_number_of_sms(kernels, emulator, num_sms, reproducible):
    """With few SMs, a tile has several KV heads."""
    emulator(num_sms=num_sms)
    batch = batch_of(1, SKEWED, (16, 8), (16, 16))
    batch.assert_attention(decode(kernels, batch, reproducible=reproducible), is_causal=True)


@pytest.mark.parametrize("cache", [None, "e5m2 by token"])
@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": (127, 0), "sinks": np.float32([3, -2, 9, -np.inf])},
        {"local_window_size": (3, 1), "is_causal": False, "scale": -0.2},
        {"logits_soft_cap": 3.0, "alibi_slopes": np.float32([0.5, 0.01, 0, -0.001])},
        {"mask": np.random.default_rng(0).random((len(SKEWED), 3, 40)) < 0.5},
        {"mask": np.zeros((3, 3000), bool)},
        {"scale": 0.0},
    ],
    ids=lambda options: " ".join(options),
)
def test_options(kernels, emulator, options, cache):
    emulator(num_sms=9)
    if "mask" in options:
        options = {
            "mask": np.broadcast_to(options["mask"], (len(SKEWED), *options["mask"].shape[-2:]))
        }
    check(kernels, batch_of(3, SKEWED), cache, **options)


def test_a_traced_scale(kernels):
    batch = batch_of(1, (300, 20))
    results = jax.jit(lambda scale: decode(kernels, batch, scale=scale))(0.3)
    batch.assert_attention(results, scale=0.3)


@pytest.mark.parametrize("cache", [None, "e4m3 by token"])
@pytest.mark.parametrize(("model", "layer"), [("gpt2", 4), ("pythia", 5)])
def test_a_trained_models_activations(kernels, model, layer, cache):
    query, key, value = real_activations(model, layer, jnp.bfloat16)
    batch = batch_of(4, [len(key)], (4, 4), (key.shape[-1],) * 2)
    batch.query, batch.key, batch.value = query[-4:], key, value
    check(kernels, batch, cache)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_an_8_bit_cache_takes_queries_of_any_size(kernels, size):
    batch = batch_of(1, (200, 20))
    batch.query = (batch.query.astype(np.float32) * size).astype(jnp.bfloat16)
    check(kernels, batch, "e4m3 by head", scale=0.125 / size)


def test_values_whose_scales_lie_far_apart(kernels):
    """The first key takes nearly all of P, and its value adds almost nothing."""
    batch = batch_of(1, [300])
    batch.key[0] = batch.query[0, ::2] * 3
    batch.value = (
        batch.value.astype(np.float32) * np.float32([1e-12, *[1e4] * 299])[:, None, None]
    ).astype(jnp.bfloat16)
    check(kernels, batch, "int8 by token")


@pytest.mark.parametrize("block_size", [None, 1])
def test_tiny_values_beside_a_large_sink(implementation, block_size):
    scale = np.full((1, 16, 1) if block_size else (), 1e-30, np.float32)
    pool = Quantized(np.full((1, 16, 1, 128), 100, np.int8), scale, block_size)
    query = np.zeros((1, 1, 128), jnp.bfloat16)
    out = paged_attention(
        query, pool, pool, [[0]], [16], sinks=[12.0], implementation=implementation
    )
    np.testing.assert_allclose(np.float32(out), 16e-28 / (16 + np.exp(12)), rtol=2**-8)


@pytest.mark.parametrize("cache", [None, "e4m3 by head", "int8 by token"])
def test_a_nan_spoils_only_the_rows_that_see_it(kernels, cache):
    batch, mask = batch_of(4, (50, 30)), np.tri(4, dtype=bool)
    mask[3, 2] = False
    key, value, *metadata = caches.paged(batch, 64, cache=cache)
    query = batch.query.reshape(2, 4, 4, 64)
    attend = functools.partial(
        paged_attention, query, key, value, *metadata, mask=mask, implementation=kernels
    )
    clean = np.asarray(attend())
    for pool in (key, value):
        spoilt = pool if cache is None else pool.scale if "token" in cache else pool.values
        spoilt[metadata[0][0, 0], 48] = np.nan
    out = np.array(attend())
    assert np.isnan(out[0, 2]).all()
    out[0, 2] = clean[0, 2]
    assert_same_bits(out, clean)


def test_spare_capacity_in_a_large_batch(kernels, emulator):
    """Each thread surveys several sequences."""
    emulator(num_sms=6)
    lengths = [(0, 0)] * 900
    lengths[3], lengths[500:503], lengths[870] = (1, 600), [(2, 40), (1, 0), (40, 90)], (1, 300)
    batch = Batch(lengths, spare=3)
    results = paged_attention(
        batch.query,
        *batch.paged(16),
        query_offsets=batch.query_offsets,
        return_lse=True,
        implementation=kernels,
    )
    batch.assert_attention(results, is_causal=True)


def test_launches(cpu_handlers):
    """Counters are cleared only where a tile may be split."""

    def launches(keys):
        _on_cpu.take_launches()
        jax.block_until_ready(decode("cuda", batch_of(1, keys)))
        return sorted(
            name
            for each in _on_cpu.take_launches()
            for name in ("append", "decode", "forward", "plan", "combine")
            if f"attention_{name}" in each
        )

    assert launches((100, 20)) == ["decode"]
    assert launches((2000, 20)) == ["append", "decode"]


def with_neighbours(batch, first, others, attend):
    """The first sequence's results, in a batch of it and `others`."""
    *pools, table, lengths = batch.paged(16)
    chosen, spans = [first, *others], list(batch.sequences())
    query = np.concatenate([batch.query[spans[index][0]] for index in chosen])
    counts = np.diff(batch.query_offsets)[chosen]
    if len(set(counts)) == 1:
        query, offsets = query.reshape(len(chosen), -1, *query.shape[1:]), None
    else:
        offsets = offsets_of(counts)
    width = -(-lengths[chosen].max() // 16)
    out, lse = attend(query, *pools, table[chosen, :width], lengths[chosen], query_offsets=offsets)
    return out.reshape(-1, *out.shape[-2:])[: counts[0]], lse.reshape(-1, lse.shape[-1])[
        : counts[0]
    ]


def latent(query, key_pages, _, *metadata, **options):
    return paged_mla_attention(
        query, key_pages[:, :, 0], *metadata, scale=0.2, value_dim=16, **options
    )


@pytest.mark.parametrize(
    ("function", "heads", "options"),
    [
        (paged_attention, (4, 2), {}),
        (paged_attention, (4, 2), {"global_keys": 4, "local_window_size": (5000, 0)}),
        (latent, (40, 1), {}),
    ],
    ids=["decode kernel", "row table", "latents"],
)
def test_fixed_splits_give_the_same_bits_in_any_batch(kernels, emulator, function, heads, options):
    batch = Batch([(2, 4700), (2, 7000), (2, 30), (5, 300), (70, 70)], heads, (16, 16), spread=2)
    attend = functools.partial(
        function, reproducible=True, return_lse=True, implementation=kernels, **options
    )
    alone = with_neighbours(batch, 0, [], attend)
    for num_sms, others in ((3, [1, 2]), (16, [3, 4, 2])):
        emulator(num_sms=num_sms)
        assert_same_bits(with_neighbours(batch, 0, others, attend), alone)
    batch = Batch([(2, 4700)], heads, (16, 16), spread=2)
    results = with_neighbours(batch, 0, [], attend)
    if function is latent:
        batch.value, options = batch.key, {"scale": 0.2}
    batch.assert_attention(results, is_causal=True, **options)


@pytest.mark.parametrize("cache", [None, "e4m3 by head"])
@pytest.mark.parametrize(
    "options", [{}, {"alibi_slopes": np.float32([0.01] * 4)}], ids=["plain", "alibi"]
)
@pytest.mark.parametrize("tokens", [4, 70])
def test_a_reproducible_row_owes_nothing_to_one_whose_logits_climb(kernels, tokens, options, cache):
    batch = batch_of(tokens, [900], (4, 2), (128, 128))
    batch.key[:, :, 0], batch.query[..., 0] = np.abs(np.linspace(-4, 4, 900))[:, None], 0
    pools = caches.paged(batch, 16, cache=cache)
    attend = functools.partial(
        paged_attention,
        reproducible=True,
        return_lse=True,
        out_dtype=jnp.float32,
        implementation=kernels,
        **options,
    )
    calm = attend(batch.query[None], *pools)
    batch.query[1::2, 0, 0], batch.query[1::2, 3, 0] = 300, -300
    beside = attend(batch.query[None], *pools)
    assert_same_bits([each[0, ::2] for each in beside], [each[0, ::2] for each in calm])


@pytest.mark.gpu
@pytest.mark.parametrize("reproducible", [False, True])
def test_splits_are_combined_whoever_comes_last(reproducible):
    lengths = np.random.default_rng(0).integers(0, 9000, 40)
    batch = batch_of(1, lengths, (8, 2), (128, 128))
    arguments = jax.device_put((batch.query, *batch.paged(16)))
    attend = jax.jit(
        functools.partial(
            paged_attention, return_lse=True, reproducible=reproducible, implementation="cuda"
        )
    )
    first, *others = (attend(*arguments) for _ in range(200))
    batch.assert_attention(first)
    for results in others:
        assert_same_bits(results, first)


def test_one_key_is_its_value(kernels):
    value = normal((3, 1, 2, 64))
    out = paged_attention(
        normal((3, 4, 64), seed=1), value, value, [[0], [1], [2]], [1] * 3, implementation=kernels
    )
    assert_same_bits(out, np.repeat(value[:, 0], 2, 1))
