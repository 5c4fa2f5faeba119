"""A program that a release exported must keep running, with the same meaning.

`python -m tests.test_released v2`, on the oldest JAX, saves one for a new version of the targets.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha import _extension
from tests.inputs import attention_inputs
from tests.programs import assert_same

SAVED = Path(__file__).parent / "released"
INPUTS = (*attention_inputs((2,), 144, 144, (4, 2), (64, 64)), np.int32([144, 70]))


def program(query, key, value, lengths):
    """Reaches every target, with most optional operands. The saved programs must still match it."""
    common = {"is_causal": True, "implementation": "cuda"}
    tokens = jnp.arange(144)

    def train(query, key, value, bias, slopes):
        return jax_fmha.dot_product_attention(
            *(query, key, value, bias, (tokens[:, None] + tokens) % 7 > 0),
            key_value_seq_lengths=lengths,
            segment_ids=jnp.stack([tokens // 100] * 2),
            logits_soft_cap=9.0,
            alibi_slopes=slopes,
            sinks=jnp.ones(4),
            dropout_rate=0.1,
            dropout_rng=jax.random.key(0),
            **common,
        )

    learned = (
        each.astype(query.dtype) for each in (jnp.sin(tokens)[None], jax_fmha.alibi_slopes(4))
    )
    out, pull_back = jax.vjp(train, query, key, value, *learned)
    pools = [each.reshape(18, 16, 2, 64) for each in (key, value)]
    table = jnp.arange(18).reshape(2, 9)
    states = [
        jax_fmha.paged_attention(query[:, 0], *each, table, lengths, return_lse=True, **common)
        for each in (pools, map(jax_fmha.quantize, pools))
    ]
    return (
        out,
        pull_back(query),
        jax_fmha.merge_state(*states[0], *states[1], implementation="cuda")[0],
        jax_fmha.ragged_attention(query[0], key[0], value[0], jnp.array([0, 9, 130]), **common),
        jax_fmha.sage_attention(query, key, value, **common),
    )


@pytest.mark.parametrize("version", ["v1"])
def test_a_saved_program_gives_todays_results(kernels, version):
    saved = jax.export.deserialize(bytearray((SAVED / f"{version}.export").read_bytes()))
    assert saved.mlir_module().count("custom_call @jax_fmha_") >= 4
    assert_same(saved.call(*INPUTS), jax.jit(program)(*INPUTS))


if __name__ == "__main__":
    _extension.platform_obstacle = lambda platform: None  # The emulator takes the CPU's calls.
    jax.config.update("jax_traceback_in_locations_limit", 0)  # They would hold local paths.
    exported = jax.export.export(
        jax.jit(program), platforms=("cpu", "cuda"), disabled_checks=jax_fmha.EXPORT_DISABLED_CHECKS
    )(*INPUTS)
    with (SAVED / f"{sys.argv[1]}.export").open("xb") as file:
        file.write(exported.serialize())
