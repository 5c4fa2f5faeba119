"""`score_mod`, in both passes, with the gradients of the arrays that it captures.

Each new list of operations compiles kernels, which takes seconds. So most cases add something that
depends only on the distance, and share theirs.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.tree_util import Partial

from jax_fmha import dot_product_attention
from tests.support.inputs import (
    attention_inputs,
    cotangents_for,
    real_activations,
    with_a_sink,
    with_offsets,
)
from tests.support.learned_scores import every_kind, relative, relative_bias, table_of
from tests.support.options import random_mask, random_ranges, runs
from tests.support.programmable_checks import (
    assert_captured_gradients,
    both_passes,
    check,
)
from tests.support.reference import (
    Naive,
    assert_all_as_accurate,
    assert_attention,
    assert_lse_close,
)


@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 1), (63, 65), (64, 64), (127, 129), (128, 128), (129, 127), (193, 385), (385, 191)],
)
def test_lengths_around_tile_edges(implementation, queries, keys):
    inputs = attention_inputs((1,), queries, keys, (2, 1))
    check(implementation, inputs, score_mod=relative_bias(2, 400))


@pytest.mark.parametrize(
    ("size", "dtype"), [(64, jnp.float16), (128, jnp.bfloat16), (256, jnp.bfloat16)]
)
def test_head_sizes_and_dtypes(implementation, size, dtype):
    inputs = attention_inputs((1,), 200, 270, (2, 1), (size, size), dtype)
    options = {"is_causal": True, "first_query_position": 70}
    check(implementation, inputs, score_mod=relative_bias(2), **options)


@pytest.mark.parametrize("heads", [(3, 3), (6, 2), (8, 1)], ids=str)
def test_each_query_head_has_its_own_table(choices, heads):
    inputs = attention_inputs((1,), 150, 200, heads)
    check(inputs=inputs, score_mod=relative_bias(heads[0]), **choices)


def test_b_counts_through_the_batch_axes(implementation):
    def by_element(tables, score, b, h, q, k):
        return relative(tables[b], score, b, h, q, k)

    inputs = attention_inputs((2, 3), 40, 70, (2, 1))
    check(implementation, inputs, score_mod=Partial(by_element, table_of(6, 2, 61)))


@pytest.mark.parametrize("queries", [1, 4])
def test_decoding_on_split_keys(implementation, queries):
    lengths = np.int32([3000, 130])
    options = {"key_value_seq_lengths": lengths, "first_query_position": lengths - queries}
    inputs = attention_inputs((2,), queries, 3000)
    score_mod = relative_bias(reach=2000)
    check(implementation, inputs, score_mod=score_mod, is_causal=True, with_nan=True, **options)


OPTIONS = {
    "cap": {"logits_soft_cap": 2.0, "scale": -0.3},
    "bias": {"bias": np.where(random_mask((200, 270), 70), table_of(200, 270), -np.inf)},
    "ALiBi": {"alibi_slopes": np.float32([0.5, 0.01, 0, -0.02])},
    "sinks": {"sinks": np.float32([3, -2, 8, 0]), "is_causal": True, "first_query_position": -20},
    "dropout": {"dropout_rate": 0.3, "dropout_rng": jax.random.key(5)},
    "segments": {"segment_ids": (runs([130, 70]), runs([100, 140, 30]))},
    "window": {"local_window_size": (37, 5), "global_keys": 3},
    "ranges": {"key_ranges": random_ranges((2, 200), 270)},
    "lengths": {"query_seq_lengths": [200, 90], "key_value_seq_lengths": [0, 131]},
    "positions": {"first_query_position": np.int32([700, -90])},
    "mask": {"mask": random_mask((4, 200, 270), 128)},
    "mask_mod": {"mask_mod": Partial(lambda b, h, q, k: (q + h) // 50 % 3 != (k + b) // 40 % 3)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_with_each_option_and_nan_in_what_it_hides(implementation, name):
    inputs = attention_inputs((2,), 200, 270)
    check(implementation, inputs, score_mod=relative_bias(), with_nan=True, **OPTIONS[name])


def test_the_function_comes_after_cap_bias_and_alibi(implementation):
    options = OPTIONS["cap"] | OPTIONS["bias"] | OPTIONS["ALiBi"] | OPTIONS["dropout"]
    inputs, score_mod = attention_inputs((2,), 200, 270), every_kind(2, 200, 270)
    check(implementation, inputs, score_mod=score_mod, sinks=np.float32([3, -2, 8, 0]), **options)


@pytest.mark.parametrize(("queries", "keys"), [(130, 200), (257, 70), (2, 2500)])
def test_gradients_of_every_kind_of_array(implementation, queries, keys):
    inputs = attention_inputs((2,), queries, keys)
    check(implementation, inputs, score_mod=every_kind(2, queries, keys))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_integer_division_at_its_edges(kernels, dtype):
    values = np.array([0, 1, -1, 2, 7, -7, 100, 2**31 - 1, -(2**31)]).astype(dtype)
    pairs = np.broadcast_arrays(values[:, None], values)
    values, quotients, remainders = jnp.asarray(values), lax.div(*pairs), lax.rem(*pairs)

    def score_mod(score, b, h, q, k):
        is_right = lax.div(values[q], values[k]) == quotients[q, k]
        is_right &= lax.rem(values[q], values[k]) == remainders[q, k]
        return jnp.where(is_right, 0.0, -jnp.inf)

    inputs = attention_inputs((1,), 9, 9)
    _, lse = dot_product_attention(
        *inputs, score_mod=score_mod, return_lse=True, implementation=kernels
    )
    assert_lse_close(lse, np.full(lse.shape, np.log(9)))


def test_nan_in_entries_that_only_hidden_pairs_read(implementation):
    score_mod = every_kind(2, 130, 200)
    _, by_query, by_key, by_distance, _ = score_mod.args
    by_query[0, :, 100:] = by_key[1, :, 70:] = by_key[..., 130:] = by_distance[:, :20] = np.nan
    lengths = {"query_seq_lengths": [100, 130], "key_value_seq_lengths": [200, 70]}
    inputs = attention_inputs((2,), 130, 200)
    *_, learned = check(
        implementation, inputs, score_mod=score_mod, is_causal=True, with_nan=True, **lengths
    )
    for gradient, array in zip(learned["score_mod"].args, score_mod.args, strict=True):
        assert not gradient[np.isnan(array)].any()


def test_a_learned_scalar(implementation):
    score_mod = Partial(lambda t, score, *_: score * t, np.array(0.7, np.float32))
    check(implementation, attention_inputs((2,), 130, 200), score_mod=score_mod)


def test_a_table_that_is_sliced_and_then_indexed(implementation):
    def sliced(table, score, b, h, q, k):
        return score + table[:, 0][jnp.clip(q - k, -2, 1) + 2]

    inputs, score_mod = attention_inputs((2,), 130), Partial(sliced, table_of(4, 3))
    [gradient] = check(implementation, inputs, score_mod=score_mod)[2]["score_mod"].args
    assert gradient[:, 0].all()
    assert not gradient[:, 1:].any()


def test_an_index_out_of_range_is_as_in_jnp(implementation):
    """A negative one counts from the end, and one beyond that is clamped."""
    score_mod = Partial(lambda table, score, b, h, q, k: score + table[h, q - k], table_of(4, 50))
    check(implementation, attention_inputs((1,), 130), score_mod=score_mod)


def test_a_comparison_whose_sides_wrap_around(implementation):
    """So it is no function of the distance."""

    def unbounded(score, b, h, q, k):
        return jnp.where(q <= k + (2**31 - 1), score, -jnp.inf)

    inputs = attention_inputs((1,), 130)
    results = dot_product_attention(
        *inputs, score_mod=unbounded, return_lse=True, implementation=implementation
    )
    assert_attention(results, *inputs, mask=np.arange(130)[None] == 0)


def test_a_16_bit_table_has_its_gradient_summed_in_float32(implementation):
    score_mod = relative_bias(reach=3, dtype=jnp.bfloat16)
    check(implementation, attention_inputs((2,), 300), score_mod=score_mod)


def test_a_forgetting_gate(implementation):
    """The running sums are large beside their differences."""

    def forget(sums, score, b, h, q, k):
        return score + (sums[b, q, h] - sums[b, k, h])

    sums = np.cumsum(-np.logaddexp(0, -2 - table_of(2, 300, 4)), 1, np.float32)
    score_mod = Partial(forget, sums)
    check(implementation, attention_inputs((2,), 300), score_mod=score_mod, is_causal=True)


def test_the_padding_rows_of_a_tile_do_not_overflow(implementation):
    score_mod = Partial(lambda score, b, h, q, k: score + (q - k))
    check(implementation, attention_inputs((1,), 257), score_mod=score_mod, is_causal=True)


def test_a_function_that_is_not_finite_on_hidden_pairs(implementation):
    def kerple(power, score, b, h, q, k):
        return score - power[h] * jnp.log(1.0 + (q - k))

    score_mod = Partial(kerple, np.float32([0.5, 1, 2, 0.1]))
    check(implementation, attention_inputs((1,), 200), score_mod=score_mod, is_causal=True)


def test_minus_infinity_hides_even_nan(implementation):
    score_mod = relative_bias()
    score_mod.args[0][:, :140] = score_mod.args[0][:, 170:] = -np.inf
    inputs, position = attention_inputs((2,), 200, 270), np.int32([-60, 120])
    (_, lse), *_ = check(
        implementation, inputs, score_mod=score_mod, first_query_position=position, with_nan=True
    )
    assert (lse[0, :50] == -np.inf).all()


def test_rows_that_the_functions_hide_from_split_keys(implementation):
    def hide(by_query, score, b, h, q, k):
        return jnp.where(q == 2, -jnp.inf, score * by_query[q])

    (out, lse), gradients, learned = check(
        implementation,
        attention_inputs((1,), 4, 4096),
        score_mod=Partial(hide, np.float32([1, 0.5, 2, 1.5])),
        mask_mod=Partial(lambda b, h, q, k: q != 1),
        with_nan=True,
    )
    assert (lse[:, 1:3] == -np.inf).all()
    assert not out[:, 1:3].any()
    assert not gradients[0][:, 1:3].any()
    assert (learned["score_mod"].args[0] != 0).tolist() == [True, False, False, True]


@pytest.mark.parametrize("padding", [-1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (4, 2500)])
def test_rows_that_see_only_a_large_negative_entry(implementation, queries, keys, padding):
    """The right logits are float32's, as in `jax.nn`: -1e9 leaves nothing of a score."""
    score_mod = relative_bias(2)
    score_mod.args[0][0] = score_mod.args[0][1, :152] = padding
    inputs = attention_inputs((1,), queries, keys, (2, 1))
    cotangents, dtype, options = cotangents_for(*inputs), inputs[0].dtype, {"score_mod": score_mod}
    (out, lse), gradients, learned = both_passes(
        dot_product_attention, inputs, cotangents, implementation=implementation, **options
    )
    exact, recipe = (Naive(*inputs, recipe=each, **options) for each in (np.float32, dtype))
    assert_lse_close(lse, exact.lse)
    assert_all_as_accurate(out, gradients, {}, cotangents, exact, recipe, dtype)
    parts = [(inputs, cotangents, options)]
    assert_captured_gradients(learned["score_mod"], score_mod, parts, dtype, np.float32)


def check_small_differences(implementation, inputs):
    """lse has no cotangent, which would hide them."""
    dout, dlse = cotangents_for(*inputs)
    cotangents, dtype = (dout, 0 * dlse), inputs[0].dtype
    options = {"score_mod": relative_bias(), "is_causal": True}
    (out, _), gradients, learned = both_passes(
        dot_product_attention, inputs, cotangents, implementation=implementation, **options
    )
    exact, recipe = Naive(*inputs, **options), Naive(*inputs, recipe=dtype, **options)
    assert_all_as_accurate(out, gradients, {}, cotangents, exact, recipe, dtype)
    parts = [(inputs, cotangents, options)]
    assert_captured_gradients(learned["score_mod"], options["score_mod"], parts, dtype)


@pytest.mark.parametrize("change", [with_offsets, with_a_sink])
def test_inputs_like_those_of_trained_models(implementation, change):
    check_small_differences(implementation, change(attention_inputs((1,), 400)))


@pytest.mark.parametrize(("model", "layer"), [("gpt2", 4), ("gpt2", 11), ("pythia", 5)])
def test_real_activations(implementation, model, layer):
    inputs = real_activations(model, layer, jnp.bfloat16, 512)
    check_small_differences(implementation, tuple(inputs))


def test_a_tables_gradient_is_reproducible(kernels, emulator):
    """Each distance has an entry of its own, so XLA's scatter adds nothing up."""
    inputs, score_mod = attention_inputs((3,), 260), relative_bias(reach=260)
    first = check(kernels, inputs, score_mod=score_mod, reproducible=True)
    for seed, num_sms in ((1, 3), (2, 132)):
        emulator(seed=seed, num_sms=num_sms)
        again = check(kernels, inputs, score_mod=score_mod, reproducible=True)
        jax.tree.map(np.testing.assert_array_equal, first, again)


def test_gradients_of_every_kind_of_array_are_reproducible(cpu_handlers, emulator):
    inputs, score_mod = attention_inputs((2,), 130, 200), every_kind(2, 130, 200)
    first = check("cuda", inputs, score_mod=score_mod, reproducible=True)
    for seed in (1, 2):
        emulator(seed=seed)
        again = check("cuda", inputs, score_mod=score_mod, reproducible=True)
        jax.tree.map(np.testing.assert_array_equal, first, again)
