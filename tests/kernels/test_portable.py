"""The kernels for GPUs other than Hopper. JAX_FMHA_KERNELS=portable runs any test on them."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha import _extension
from tests import _on_cpu
from tests.support.batches import Batch
from tests.support.inputs import attention_inputs, normal
from tests.support.options import check, random_mask, runs
from tests.support.reference import assert_attention

DTYPES = [jnp.bfloat16, jnp.float16]


@pytest.fixture(autouse=True)
def portable(monkeypatch):
    monkeypatch.setenv("JAX_FMHA_KERNELS", "portable")


def train(kernels, size, dtype, queries, keys, is_general):
    options = {"is_causal": True, "first_query_position": keys - queries}
    if is_general:
        options |= {
            "segment_ids": (runs([queries]), runs([keys // 2, 3, keys - keys // 2 - 3], [0, 1, 0])),
            "mask": random_mask((queries, keys), 64),
            "bias": normal((queries, keys), dtype),
            "logits_soft_cap": 9.0,
            "alibi_slopes": jnp.asarray(normal(2, dtype, spread=0.02)),  # Not learned.
            "sinks": normal(2, dtype),
            "dropout_rate": 0.2,
            "dropout_rng": jax.random.key(0),
        }
    check(
        kernels,
        attention_inputs((), queries, keys, (2, 1), (size, size), dtype, 2),
        is_general,
        **options,
    )


def serve(kernels, size, dtype, queries, keys, has_8_bits):
    """Beyond 512, `size` is that of latents."""
    batch = Batch([(queries, keys), (queries, queries + 1)], (2, 1), (size, size), dtype)
    if has_8_bits:
        batch.key, batch.value = (
            each.astype(jnp.float8_e4m3fn) for each in (batch.key, batch.value)
        )
    key, value, *metadata = batch.paged(5)
    options = {"query_offsets": batch.query_offsets, "return_lse": True, "implementation": kernels}
    if size > 512:
        batch.value = batch.key[..., :512]
        results = jax_fmha.paged_mla_attention(
            batch.query, key[:, :, 0], *metadata, scale=size**-0.5, **options
        )
    else:
        results = jax_fmha.paged_attention(batch.query, key, value, *metadata, **options)
    batch.assert_attention(results, is_causal=True)


CASES = [
    *((train, size, 150, is_general) for size in (64, 128, 256) for is_general in (False, True)),
    *(
        (serve, size, 2, has_8_bits)
        for size in (128, 256, 512, 576)
        for has_8_bits in (False, True)
    ),
    *((serve, size, 70, True) for size in (128, 256)),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("run", "size", "queries", "flag"), CASES)
def test_every_variant(kernels, never_decode, emulator, run, size, queries, flag, dtype):
    emulator(num_sms=2)
    run(kernels, size, dtype, queries, 300, flag)


def launched_variants():
    names = (
        re.search(r"(sm80_\w+?ward|sm90)\w*?_variants\d+(\w+?)E", each)
        for each in _on_cpu.take_launches()
    )
    return {match.groups() for match in names if match}


@pytest.mark.parametrize("capability", [80, 86, 89, 100, 120])
def test_the_largest_problem_of_each_kernel_fits_each_gpu(
    cpu_handlers, never_short, never_decode, emulator, monkeypatch, capability
):
    """The emulator refuses too much shared memory, and Hopper's instructions."""
    monkeypatch.delenv("JAX_FMHA_KERNELS")
    emulator(num_sms=1, capability=capability)
    _on_cpu.take_launches()
    for run, size, queries, flag in CASES:
        run("cuda", size, jnp.bfloat16, min(queries, 17), 70, flag)
    # The files on large heads, float32 and forward mode check these kernels' results.
    for size, dtype in itertools.product((64, 512), (jnp.bfloat16, jnp.float32)):
        inputs = attention_inputs((), 17, 70, (1, 1), (size, size), dtype)
        attend = functools.partial(jax_fmha.dot_product_attention, implementation="cuda")
        jax.block_until_ready(jax.jvp(attend, inputs, inputs))
        for options in ({}, {"logits_soft_cap": 9.0}):
            out, pull_back = jax.vjp(functools.partial(attend, **options), *inputs)
            jax.block_until_ready(pull_back(out))
    built = _extension.kernel_names().items()
    assert launched_variants() == {
        (family.replace("portable", "sm80"), name)
        for family, names in built
        if "portable" in family
        for name in names
        if not name.startswith("slopes")  # Only programs that 0.1.0 exported ask for those.
    }


@pytest.mark.parametrize("size", [64, 128, 256, 512, 576])
@pytest.mark.parametrize("has_8_bits", [False, True])
def test_each_decode_kernel_fits_the_smallest_gpu(
    cpu_handlers, emulator, monkeypatch, size, has_8_bits
):
    monkeypatch.delenv("JAX_FMHA_KERNELS")
    emulator(num_sms=2, capability=86)
    _on_cpu.take_launches()
    serve("cuda", size, jnp.bfloat16, 1, 90, has_8_bits)
    assert any("attention_decode" in each for each in _on_cpu.take_launches())


def test_hopper_keeps_its_own_kernels(cpu_handlers, monkeypatch):
    monkeypatch.delenv("JAX_FMHA_KERNELS")
    inputs = attention_inputs((), 70)
    _on_cpu.take_launches()
    assert_attention(
        jax_fmha.dot_product_attention(*inputs, return_lse=True, implementation="cuda"), *inputs
    )
    assert [family for family, _ in launched_variants()] == ["sm90"]


def test_the_handler_refuses_an_old_gpu_and_an_unknown_family(cpu_handlers, emulator, monkeypatch):
    def attend():
        return np.asarray(
            jax_fmha.dot_product_attention(*attention_inputs((), 9), implementation="cuda")
        )

    monkeypatch.setenv("JAX_FMHA_KERNELS", "fast")
    with pytest.raises(Exception, match=r"JAX_FMHA_KERNELS.*'fast'"):
        attend()
    emulator(capability=75)
    with pytest.raises(Exception, match=r"8\.0 or later.*7\.5"):
        attend()
