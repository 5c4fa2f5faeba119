"""Head sizes over 256."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import programmable_checks
from tests.support.batches import Batch
from tests.support.forms import check_paged, check_ragged
from tests.support.inputs import attention_inputs, with_a_sink, with_dead_data, with_offsets
from tests.support.option_cases import OPTION_NAMES, option_cases, score_function
from tests.support.options import check, random_mask

WIDE = 512, 512
SEQUENCES = [(70, 70), (1, 200), (0, 0), (65, 100), (3, 0), (20, 9)]


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_variant_with_gemmas_heads(choices, emulator, dtype):
    emulator(num_sms=5)
    check(inputs=attention_inputs((1,), 257, 257, (8, 4), WIDE, dtype), is_causal=True, **choices)


def test_within_99_kb_of_shared_memory(emulated, emulator):
    emulator(capability=86)
    check("cuda", attention_inputs((1,), 70, 130, (2, 1), WIDE), is_causal=True)
    check("cuda", attention_inputs((1,), 257, 257, (8, 4), WIDE), is_causal=True)
    check_paged("cuda", Batch([(1, 100), (1, 37)], (16, 1), WIDE), 16, is_causal=True)


@pytest.mark.parametrize("sizes", [(264, 264), (384, 320), (512, 64), (72, 500)], ids=str)
def test_every_variant_between(kernels, sizes):
    check(kernels, attention_inputs((), 100, 130, (2, 1), sizes, spread=1.5))


@pytest.mark.parametrize("name", OPTION_NAMES[1:])
def test_every_variant_with_options(kernels, emulator, name):
    emulator(num_sms=3)
    inputs = attention_inputs((2,), 70, 150, (2, 1), WIDE)
    check(kernels, inputs, **option_cases(70, 150, 2)[name])


def test_a_reproducible_bias_gradient(kernels):
    inputs = attention_inputs((2,), 70, 130, (2, 1), WIDE)
    check(kernels, inputs, reproducible=True, **option_cases(70, 130, 2)["bias"])


def test_a_score_function(kernels):
    inputs = attention_inputs((1,), 70, 130, (2, 1), WIDE)
    programmable_checks.check(kernels, inputs, score_mod=score_function(False, 2))


def test_dead_and_hidden_data_may_be_nan(kernels):
    inputs = attention_inputs((2,), 100, 140, (2, 1), WIDE)
    lengths = option_cases(100, 140)["lengths"]
    check(kernels, with_dead_data(inputs, np.nan, **lengths), **lengths)
    mask = random_mask((2, 1, 1, 140)) & random_mask((2, 1, 100, 1), seed=1)
    programmable_checks.check(kernels, inputs, mask=mask, with_nan=True)


@pytest.mark.parametrize("change", [with_offsets, with_a_sink])
def test_what_trained_models_have(kernels, change):
    check(kernels, change(attention_inputs((), 130, 130, (2, 1), WIDE)), is_causal=True)


def test_ragged(kernels):
    batch = Batch(SEQUENCES, (2, 1), WIDE, spare=10)
    check_ragged(kernels, batch, is_causal=True)
    batch.spoil(0)
    check_ragged(kernels, batch, is_causal=True, local_window_size=(40, 0))


@pytest.mark.parametrize("page_size", [1, 16])
def test_every_variant_for_pages(kernels, page_size):
    check_paged(
        kernels, Batch([(1, 700), (1, 37), (1, 0)], (16, 1), WIDE), page_size, is_causal=True
    )
    check_paged(
        kernels, Batch(SEQUENCES, (2, 1), WIDE), page_size, is_causal=True, logits_soft_cap=5.0
    )


def test_every_variant_for_an_8_bit_cache(kernels):
    batch = Batch(SEQUENCES, (2, 1), WIDE)
    pools = programmable_checks.eight_bit_pools(batch, 16)
    results = programmable_checks.attend_paged(
        batch.query,
        *pools,
        query_offsets=batch.query_offsets,
        is_causal=True,
        return_lse=True,
        implementation=kernels,
    )
    batch.assert_attention(results, is_causal=True)
