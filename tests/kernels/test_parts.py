"""What a call that is one device's share needs: free SMs, and the whole call's dropout bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention
from jax_fmha._frontend import dense
from tests import _on_cpu
from tests.support import reference
from tests.support.inputs import attention_inputs
from tests.support.options import check, runs


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"segment_ids": runs([90, 210])}], ids=str
)
@pytest.mark.parametrize("margin", [3, 4])
def test_an_sm_margin_changes_no_result(kernels, emulator, monkeypatch, margin, options):
    emulator(num_sms=margin + 1)
    monkeypatch.setenv("JAX_FMHA_SM_MARGIN", str(margin))
    own = functools.partial(dot_product_attention)  # A CUDA graph would keep an earlier margin.
    check(kernels, attention_inputs((2,), 300, heads=(8, 4)), function=own, **options)


@pytest.mark.parametrize(("capability", "margin"), [(90, 4), (100, 4), (80, 4), (90, 0)])
def test_a_placeholder_keeps_room_for_a_cluster(
    emulated, emulator, monkeypatch, capability, margin
):
    emulator(num_sms=8, capability=capability)
    monkeypatch.setenv("JAX_FMHA_SM_MARGIN", str(margin))
    _on_cpu.take_launches()
    check("cuda", attention_inputs((1,), 130, heads=(2, 2)))
    is_held = any("hold_sms" in name for name in _on_cpu.take_launches())
    assert is_held == (capability >= 90 and margin > 0)


@pytest.mark.parametrize("margin", ["-1", "1000", "4 SMs", "0.5"])
def test_a_bad_sm_margin_is_named(kernels, monkeypatch, margin):
    monkeypatch.setenv("JAX_FMHA_SM_MARGIN", margin)
    with pytest.raises(Exception, match=f"JAX_FMHA_SM_MARGIN must be .* but is '{margin}'"):
        dot_product_attention(*attention_inputs(), implementation=kernels).block_until_ready()


@pytest.mark.parametrize(
    ("offsets", "shapes", "options"),
    [
        ((300, 1024), {"sizes": (128, 128)}, {"is_causal": True}),
        ((7, 37), {}, {}),
        ((129, 15), {"sizes": (128, 128)}, {"logits_soft_cap": 20.0, "local_window_size": 90}),
        ((5, 9), {"queries": 20, "sizes": (264, 264)}, {}),
    ],
)
def test_dropout_offsets(implementation, monkeypatch, offsets, shapes, options):
    attend, kept_pairs = dense.attend, reference.kept_pairs

    def attend_as_part(inputs, *others):
        return attend(inputs._replace(dropout_offsets=jnp.int32([offsets])), *others)

    def kept_in_part(rng, rate, shape, *others):
        whole = *shape[:-2], *np.add(shape[-2:], offsets)
        return kept_pairs(rng, rate, whole, *others)[..., offsets[0] :, offsets[1] :]

    monkeypatch.setattr(dense, "attend", attend_as_part)
    monkeypatch.setattr(reference, "kept_pairs", kept_in_part)
    inputs = attention_inputs(**{"batch": (1,), "queries": 150, "heads": (2, 1)} | shapes)
    own = functools.partial(dot_product_attention)  # No other test may share its compiled step.
    dropout = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(sum(offsets))}
    check(implementation, inputs, function=own, **dropout, **options)
