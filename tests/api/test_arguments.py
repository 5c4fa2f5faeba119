"""Bad input gets an error that names the argument, and usual forms of good input all work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import (
    alibi_slopes,
    dot_product_attention,
    multi_item_ranges,
    packed_kv_attention,
    packed_qkv_attention,
)
from tests.support.inputs import attention_inputs, normal

QUERY, KEY, VALUE = attention_inputs((2,), 6, 9)
GOOD = {"query": QUERY, "key": KEY, "value": VALUE}


@pytest.mark.parametrize(
    ("error", "name", "bad", "message"),
    [
        (TypeError, "query", None, "must be an array"),
        (TypeError, "query", QUERY.astype(np.int32), "int32"),
        (ValueError, "query", QUERY[0, 0], r"T, N, D.*\(4, 64\)"),
        (TypeError, "key", KEY.astype(np.float16), "bfloat16.*float16"),
        (ValueError, "key", KEY[:1], "batch axes"),
        (ValueError, "key", KEY[..., :32], "head size"),
        (ValueError, "value", VALUE[:, :8], r"\(2, 8, 2, 64\)"),
        (ValueError, "query", normal((2, 6, 3, 64)), "key has 2 and query 3"),
        (TypeError, "scale", "1", "real number"),
        (TypeError, "scale", 1j, "real number"),
        (ValueError, "scale", [1.0, 2.0], "scalar"),
        (ValueError, "scale", float("nan"), "finite"),
        (TypeError, "is_causal", "no", "True or False"),
        (TypeError, "return_lse", None, "True or False"),
        (ValueError, "local_window_size", (-1, 0), "use None"),
        (ValueError, "local_window_size", -1, "use None"),
        (TypeError, "local_window_size", (1, 2, 3), "pair"),
        (TypeError, "local_window_size", 2.5, "2.5"),
        (TypeError, "local_window_size", True, "True"),
        (ValueError, "query_seq_lengths", [1, 7], "0 to 6.*7"),
        (ValueError, "query_seq_lengths", [1, 2, 3], r"\(2,\).*\(3,\)"),
        (ValueError, "key_value_seq_lengths", np.array([-1, 2]), "0 to 9.*-1"),
        (ValueError, "key_value_seq_lengths", [2**70, 2], "0 to 9"),
        (TypeError, "key_value_seq_lengths", [1.0, 2.0], "integers"),
        (TypeError, "key_value_seq_lengths", [True, False], "integers"),
        (TypeError, "key_value_seq_lengths", [[1], [2, 3]], "array"),
        (TypeError, "first_query_position", 1.5, "integers"),
        (TypeError, "first_query_position", None, "integers"),
        (ValueError, "first_query_position", 2**31, "2147483647"),
        (TypeError, "out_dtype", jnp.int8, "float32"),
        (TypeError, "out_dtype", "half-ish", "float32"),
        (TypeError, "out_dtype", np.float64, "jax_enable_x64"),
        (TypeError, "mask", np.ones((6, 9)), "boolean.*float"),
        (ValueError, "mask", np.ones((9, 6), bool), r"\(2, 4, 6, 9\).*\(9, 6\)"),
        (TypeError, "bias", np.ones((6, 9), np.complex64), "complex64"),
        (ValueError, "bias", normal((2, 6, 9)), r"\(2, 4, 6, 9\).*\(2, 6, 9\)"),
        (ValueError, "segment_ids", np.zeros((2, 6), int), "pair.*6 queries and 9 keys"),
        (ValueError, "segment_ids", (np.zeros(6, int), np.zeros(8, int)), r"9.*\(8,\)"),
        (TypeError, "segment_ids", (np.zeros(6), np.zeros(9)), "integers"),
        (TypeError, "key_ranges", np.zeros((2, 6), int), "pair"),
        (ValueError, "key_ranges", (np.zeros(5, int), 3), r"\(2, 6\).*\(5,\)"),
        (TypeError, "key_ranges", (0, 2.5), "integers"),
        (ValueError, "global_keys", -1, "-1"),
        (ValueError, "global_keys", [1, 2, 3], r"\(3,\)"),
        (ValueError, "logits_soft_cap", 0, "positive.*None"),
        (ValueError, "logits_soft_cap", float("inf"), "finite"),
        (ValueError, "alibi_slopes", np.ones(2), r"\(4,\).*\(2,\)"),
        (TypeError, "sinks", np.ones(4, bool), "real numbers"),
        (ValueError, "dropout_rate", 1.5, "0 to 1.*1.5"),
        (ValueError, "dropout_rate", 0.1, "None"),
        (TypeError, "broadcast_dropout", "no", "True or False"),
        (ValueError, "implementation", "cudnn", "'cuda', 'xla' or None.*cudnn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(error, name, bad, message):
    with pytest.raises(error, match=f"{name}.*{message}"):
        dot_product_attention(**{**GOOD, name: bad})


@pytest.mark.parametrize("rng", [3, np.ones(5, np.uint32), jax.random.split(jax.random.key(0))])
def test_bad_dropout_keys(rng):
    with pytest.raises((TypeError, ValueError), match="dropout_rng must be one key"):
        dot_product_attention(**GOOD, dropout_rate=0.1, dropout_rng=rng)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: packed_qkv_attention(normal((5, 4, 2, 8))), r"qkv.*T, 3, N, D.*\(5, 4, 2, 8\)"),
        (lambda: packed_qkv_attention(normal((5, 4, 2, 8)), layout="grouped"), r"qkv.*G \+ 2"),
        (lambda: packed_qkv_attention(normal((5, 3, 2, 8)), layout="flat"), "layout.*'flat'"),
        (lambda: packed_kv_attention(QUERY, normal((2, 9, 3, 2, 64))), "key_value.*S, 2, K, D"),
        (lambda: packed_kv_attention(QUERY, normal((2, 9, 2, 3, 64))), "heads of key_value"),
        (lambda: packed_kv_attention(QUERY, normal((2, 9, 2, 2, 64)), causal=True), "causal"),
        (lambda: alibi_slopes(-1), "num_heads"),
        (lambda: multi_item_ranges([0, -1]), "position_in_item"),
        (lambda: multi_item_ranges([0, 1], query_offsets=[0, 3]), "query_offsets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_of_the_helpers_and_packed_forms(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_only_one_form_of_lse():
    with pytest.raises(ValueError, match="return_lse and return_residual"):
        dot_product_attention(**GOOD, return_lse=True, return_residual=True)


@pytest.mark.parametrize(
    "name", ["is_causal", "local_window_size", "logits_soft_cap", "dropout_rate"]
)
def test_static_options_refuse_tracers(name):
    with pytest.raises(TypeError, match=f"{name}.*static under jit.*traced"):
        jax.jit(lambda value: dot_product_attention(**GOOD, **{name: value}))(1)


def test_traced_lengths_must_be_integers():
    with pytest.raises(TypeError, match=r"query_seq_lengths.*float32"):
        jax.jit(lambda value: dot_product_attention(**GOOD, query_seq_lengths=value))(np.ones(2))


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        lambda values: np.array(values, np.uint8),
        lambda values: np.array(values, np.int64),
        lambda values: jnp.array(values, jnp.int8),
        lambda values: [jnp.int32(value) for value in values],
    ],
)
def test_integers_in_any_form(convert):
    def attend(values):
        options = ("query_seq_lengths", "key_value_seq_lengths", "first_query_position")
        return dot_product_attention(**GOOD, is_causal=True, **dict.fromkeys(options, values))

    assert jnp.array_equal(attend(convert([3, 5])), attend([3, 5]))


def test_one_length_without_a_batch_axis_as_jax_nn_takes_it():
    inputs = QUERY[0], KEY[0], VALUE[0]
    assert jnp.array_equal(
        dot_product_attention(*inputs, key_value_seq_lengths=[4]),
        dot_product_attention(*inputs, key_value_seq_lengths=4),
    )
