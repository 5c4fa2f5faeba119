"""Inputs like those of trained models, whose gradients are small differences of large terms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import dot_product_attention, merge_states
from tests.support.batches import Batch
from tests.support.forms import check_ragged, ring_under_vmap, whole_ring
from tests.support.inputs import (
    attention_inputs,
    cotangents_for,
    normal,
    real_activations,
    with_a_sink,
    with_offsets,
)
from tests.support.options import both_passes, runs
from tests.support.reference import (
    GRADIENTS,
    Naive,
    assert_all_as_accurate,
    assert_as_accurate,
    distance,
)

DTYPES = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])


def check(implementation, inputs, function=dot_product_attention, loss_scale=1, **options):
    """lse has no cotangent, which would hide the differences."""
    dout, dlse = cotangents_for(*inputs)
    cotangents, dtype = (dout * loss_scale, 0 * dlse), inputs[0].dtype
    (out, _), gradients, learned = both_passes(
        function, inputs, cotangents, implementation=implementation, **options
    )
    exact, recipe = Naive(*inputs, **options), Naive(*inputs, recipe=dtype, **options)
    assert_all_as_accurate(out, gradients, learned, cotangents, exact, recipe, dtype)


@DTYPES
@pytest.mark.parametrize("size", [64, 128, 192, 256])
def test_keys_and_values_with_an_offset(implementation, size, dtype):
    inputs = attention_inputs((1,), 400, heads=(2, 2), sizes=(size, size), dtype=dtype)
    check(implementation, with_offsets(inputs), is_causal=True)


OPTIONS = {
    "segments": {"segment_ids": runs([100, 300])},
    "bias": {"bias": normal((400, 400))},
    "dropout": {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)},
    "slopes": {"alibi_slopes": np.float32([0.01, 0.1])},
    "sinks": {"sinks": np.float32([1, 20])},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_offset_with_options(implementation, option):
    inputs = with_offsets(attention_inputs((1,), 400, heads=(2, 1), sizes=(128, 128)))
    check(implementation, inputs, is_causal=True, **OPTIONS[option])


@DTYPES
@pytest.mark.parametrize("cap", [None, 30.0])
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
def test_dq_carries_only_two_roundings(kernels, sizes, cap, dtype):
    """The recipe's one and the forward pass's P make 1.41 times its error, and a third 1.73.

    With a third, ordinary calls would now and then break the accuracy rule.
    """
    inputs = with_offsets(attention_inputs((4,), 256, 128, (1, 1), sizes, dtype))
    cotangents = cotangents_for(*inputs)[0], np.zeros((4, 256, 1), np.float32)
    _, gradients, _ = both_passes(
        dot_product_attention, inputs, cotangents, implementation=kernels, logits_soft_cap=cap
    )
    exact, recipe = (
        Naive(*inputs, recipe=each, logits_soft_cap=cap).gradients(*cotangents)[0]
        for each in (None, dtype)
    )
    assert distance(gradients[0], exact) < 1.57 * distance(recipe, exact)


@pytest.mark.parametrize("margin", [6, 10, 13, 16])
def test_an_attention_sink(implementation, margin):
    inputs = with_a_sink(attention_inputs((2,), 300, heads=(2, 2)), margin)
    check(implementation, inputs, is_causal=True)


def test_an_attention_sink_in_the_middle_of_a_block(implementation):
    """As after left padding. The tensor cores cut the small terms that they add after it."""
    query, key, value = with_a_sink(attention_inputs((2,), 300, heads=(2, 2)))
    inputs = query[:, 70:], np.roll(key, 70, 1), value
    check(implementation, inputs, is_causal=True, first_query_position=70)


def test_an_attention_sink_with_dropout(implementation):
    inputs = with_a_sink(attention_inputs((2,), 300, heads=(2, 2)))
    check(implementation, inputs, is_causal=True, **OPTIONS["dropout"])


@pytest.mark.parametrize("margin", [13, 16, 18])
def test_an_attention_sink_in_float16(implementation, margin):
    """The other keys' probabilities are subnormal there. The loss is scaled, as is usual."""
    inputs = with_a_sink(attention_inputs((2,), 300, heads=(2, 2), dtype=jnp.float16), margin)
    check(implementation, inputs, loss_scale=1024, is_causal=True)


@pytest.mark.parametrize("position", [0, 600])
def test_plain_jax_loses_no_digits_to_a_sink(position):
    """The recipe's dQ and dK are over 1% off here. The keys take three blocks."""
    query, key, value = with_a_sink(attention_inputs((1,), 40, 1100, (1, 1), dtype=np.float32), 20)
    inputs = query, np.roll(key, position, 1), value
    cotangents = cotangents_for(*inputs)[0], np.zeros((1, 40, 1), np.float32)
    _, gradients, _ = both_passes(dot_product_attention, inputs, cotangents, implementation="xla")
    for actual, exact in zip(gradients, Naive(*inputs).gradients(*cotangents), strict=False):
        assert distance(actual, exact) < 1e-4 * distance(exact)


def test_a_row_max_with_little_weight_in_float32():
    """The rounding of a whole row's gradients must not go to its largest logit, here the sink."""
    query, key, value = attention_inputs((1,), 4, 8192, (8, 8), (16, 16), np.float32)
    inputs, sinks = (query / 64, key, value), np.full(8, 0.5, np.float32)
    cotangents = cotangents_for(*inputs)[0], np.zeros((1, 4, 8), np.float32)
    _, _, learned = both_passes(
        dot_product_attention, inputs, cotangents, implementation="xla", sinks=sinks
    )
    exact = Naive(*inputs, sinks=sinks).gradients(*cotangents)[GRADIENTS.index("sinks")]
    assert distance(learned["sinks"], exact) < 1e-5 * distance(exact)


@pytest.mark.parametrize("sink", [10, 20, 45])
@pytest.mark.parametrize("keys", [100, 2100])
def test_a_bias_of_rows_beside_sinks_that_take_all_the_weight(implementation, keys, sink):
    """Its gradient is in proportion to the keys' share, however small."""
    inputs = attention_inputs((1,), 30, keys, (2, 1))
    options = {"bias": normal((2, 30, 1), np.float32), "sinks": np.float32([sink, sink + 1])}
    cotangents = cotangents_for(*inputs)
    _, _, learned = both_passes(
        dot_product_attention, inputs, cotangents, implementation=implementation, **options
    )
    exact = Naive(*inputs, **options).gradients(*cotangents)[GRADIENTS.index("bias")]
    assert distance(learned["bias"], exact) < jnp.finfo(jnp.bfloat16).eps * distance(exact)


def in_two_parts(query, key, value, return_lse, **options):
    options |= {"return_lse": return_lse, "out_dtype": jnp.float32}
    parts = (
        dot_product_attention(query, key[:, keys], value[:, keys], **options)
        for keys in (slice(100), slice(100, None))
    )
    return merge_states(*zip(*parts, strict=True), out_dtype=query.dtype)


FORMS = {
    "merged": (in_two_parts, 300, 300),
    "ring": (whole_ring(functools.partial(ring_under_vmap, shards=3), 3, "zigzag"), 300, 300),
    "split-KV": (dot_product_attention, 30, 2100),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("change", [with_offsets, with_a_sink])
def test_states_that_are_combined(implementation, form, change):
    function, queries, keys = FORMS[form]
    check(implementation, change(attention_inputs((1,), queries, keys, (2, 1))), function)


def test_an_offset_in_a_ragged_batch(implementation):
    batch = Batch([(200, 200), (70, 300)], spare=3)
    batch.query, batch.key, batch.value = with_offsets(batch.ragged()[:3])
    check_ragged(implementation, batch, is_causal=True)


@DTYPES
def test_the_gradient_of_the_scale(implementation, dtype):
    """One number's error is a matter of luck, so each batch element has a scale of its own."""
    inputs = with_offsets(attention_inputs((24,), 100, heads=(1, 1), dtype=dtype))
    cotangents = cotangents_for(*inputs)[0], np.zeros((24, 100, 1))

    def gradient(query, key, value, cotangent):
        attend = functools.partial(dot_product_attention, implementation=implementation)
        return jax.vjp(lambda scale: attend(query, key, value, scale=scale), 0.125)[1](cotangent)[0]

    def naive(**rounding):
        each = zip(zip(*inputs, strict=True), zip(*cotangents, strict=True), strict=True)
        return np.array([Naive(*own, **rounding).gradients(*given)[3] for own, given in each])

    actual = jax.jit(jax.vmap(gradient))(*inputs, cotangents[0])
    assert_as_accurate("scale", actual, naive(), naive(recipe=dtype), dtype)


@DTYPES
def test_calls_with_two_rows(implementation, dtype):
    """Nearly all of a row's mass is on one key. Each batch element is held to the rule alone."""
    inputs = attention_inputs((60,), 2, 300, (1, 1), dtype=dtype, spread=3)
    cotangents = cotangents_for(*inputs)[0], np.zeros((60, 2, 1), np.float32)
    _, gradients, _ = both_passes(
        dot_product_attention, inputs, cotangents, implementation=implementation
    )
    exact, recipe = (Naive(*inputs, recipe=each).gradients(*cotangents) for each in (None, dtype))
    for name, *arrays in zip(GRADIENTS, map(np.asarray, gradients), exact, recipe, strict=False):
        for element in zip(*arrays, strict=True):
            assert_as_accurate(name, *element, dtype)


@pytest.mark.parametrize("options", [{}, {"segment_ids": runs([50, 20])}], ids=["plain", "masked"])
def test_a_gradient_changes_no_bit_of_the_results(kernels, options):
    inputs = attention_inputs(spread=2)
    attend = functools.partial(
        dot_product_attention, return_lse=True, implementation=kernels, **options
    )
    for one, other in zip(attend(*inputs), jax.vjp(attend, *inputs)[0], strict=True):
        np.testing.assert_array_equal(np.float32(one), np.float32(other))


@pytest.mark.gpu
@pytest.mark.parametrize("change", [with_offsets, with_a_sink, tuple])
def test_against_jax_nn_itself(change):
    """It is also what the recipe stands for."""
    inputs = change(attention_inputs((2,), 400, heads=(4, 4)))
    cotangents = cotangents_for(*inputs)[0], np.zeros((2, 400, 4))

    def gradients(attend, implementation):
        attend = functools.partial(attend, is_causal=True, implementation=implementation)
        return jax.jit(lambda *arrays: jax.vjp(attend, *arrays)[1](cotangents[0]))(*inputs)

    exact, recipe = (
        Naive(*inputs, recipe=each, is_causal=True).gradients(*cotangents)
        for each in (None, jnp.bfloat16)
    )
    ours = gradients(dot_product_attention, "cuda")
    theirs = gradients(jax.nn.dot_product_attention, "xla")
    for index, name in enumerate(GRADIENTS[:3]):
        for actual in (ours[index], recipe[index]):
            assert_as_accurate(name, actual, exact[index], theirs[index], jnp.bfloat16)


LAYERS = [("gpt2", 0), ("gpt2", 4), ("gpt2", 11), ("pythia", 3), ("pythia", 4), ("pythia", 5)]


@DTYPES
@pytest.mark.parametrize(("model", "layer"), LAYERS)
def test_real_activations(implementation, model, layer, dtype):
    inputs = real_activations(model, layer, dtype)
    check(implementation, inputs, is_causal=True)
