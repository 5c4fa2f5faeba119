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
from tests.support.batches import Batch, offsets_of
from tests.support.inputs import attention_inputs, cotangents_for, normal
from tests.support.options import both_passes, check, random_mask, runs
from tests.support.programs import assert_same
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


def launched_backward():
    return {name for family, name in launched_variants() if family == "sm80_backward"}


# The plain backward kernels by head size, for an SM with 164 KB of shared memory and with 100 KB.
PLAIN_BACKWARD = {
    80: {64: {"tall_d64"}, 128: {"paired_d128"}, 256: {"paired_d256"}},
    86: {64: {"both_d64"}, 128: {"both_d128"}, 256: {"values_d256", "keys_d256"}},
}


@pytest.mark.parametrize("capability", PLAIN_BACKWARD)
@pytest.mark.parametrize(
    ("size", "sizes", "dtype", "reproducible"),
    [
        (64, (64, 64), jnp.float16, False),
        (64, (40, 24), jnp.bfloat16, True),
        (128, (128, 128), jnp.float16, False),
        (128, (24, 72), jnp.bfloat16, True),
        (256, (256, 256), jnp.float16, True),
        (256, (192, 128), jnp.bfloat16, False),
        (256, (24, 136), jnp.bfloat16, True),
    ],
)
def test_shared_memory_decides_the_backward_kernel(
    cpu_handlers, emulator, capability, size, sizes, dtype, reproducible
):
    """The first tile of keys has no queries, and the others one M block or several."""
    emulator(num_sms=1, capability=capability)
    _on_cpu.take_launches()
    inputs = attention_inputs((), 150, 500, (2, 1), sizes, dtype)
    check("cuda", inputs, reproducible, local_window_size=(100, 400), first_query_position=240)
    assert launched_backward() == PLAIN_BACKWARD[capability][size]


@pytest.mark.parametrize("capability", PLAIN_BACKWARD)
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("index", range(4), ids=["query", "key", "value", "cotangent"])
def test_each_backward_kernel_confines_nan(cpu_handlers, emulator, capability, size, index):
    """The NaN is in a whole M block that is not a tile's first, and beside another sequence."""
    emulator(num_sms=2, capability=capability)
    inputs = attention_inputs((), 140, heads=(1, 1), sizes=(size, size))
    arrays = [*inputs, *cotangents_for(*inputs)]

    def gradients():
        options = {"query_offsets": offsets_of([9, 131]), "reproducible": True}
        _, found, _ = both_passes(
            jax_fmha.ragged_attention,
            (*arrays[:3],),
            (*arrays[3:],),
            implementation="cuda",
            **options,
        )
        return [np.asarray(each) for each in found]

    _on_cpu.take_launches()
    clean = gradients()
    arrays[index][4] = np.nan
    dirty = gradients()
    assert launched_backward() == PLAIN_BACKWARD[capability][size]
    assert np.isnan(dirty[0][4]).all()
    assert_same([each[9:] for each in dirty], [each[9:] for each in clean])


@pytest.mark.parametrize("size", [64, 128])
def test_few_keys_get_small_tiles(cpu_handlers, emulator, size):
    emulator(num_sms=1, capability=80)
    _on_cpu.take_launches()
    check("cuda", attention_inputs((), 130, 60, (6, 6), (size, size)))
    assert launched_backward() == {f"both_d{size}"}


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
    # `test_shared_memory_decides_the_backward_kernel` runs these on the least that they need.
    plain = {
        ("sm80_backward", name)
        for by_size in PLAIN_BACKWARD.values()
        for names in by_size.values()
        for name in names
    }
    assert (
        launched_variants() - plain
        == {
            (family.replace("portable", "sm80"), name)
            for family, names in built
            if "portable" in family
            for name in names
            if not name.startswith("slopes")  # Only programs that 0.1.0 exported ask for those.
        }
        - plain
    )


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
