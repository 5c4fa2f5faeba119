"""Rotary embedding and the library's other options in Flax's layers."""

import functools
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.tree_util import Partial

from jax_fmha import Rotary, dot_product_attention
from jax_fmha.flax import MultiHeadAttention, attention_fn
from tests.support.inputs import normal
from tests.support.layers import assert_as_exact, assert_equal_in_float32
from tests.support.options import runs
from tests.support.reference import Naive

TOKENS, WIDTH = 24, 128
X = normal((2, TOKENS, WIDTH), np.float32)
ANGLES = np.outer(np.arange(40), 100.0 ** -(np.arange(8) / 8))
ROTARY = Rotary(np.cos(ANGLES), np.sin(ANGLES))
POSITIONS = np.stack([np.arange(TOKENS) % 10, np.arange(TOKENS) * 3 // 2])

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using .Module.sow"),
    pytest.mark.usefixtures("exact_float32"),
]


def layer_of(kind=MultiHeadAttention, **keywords):
    defaults = {"num_kv_heads": 2, "decode": False}
    if kind is MultiHeadAttention:
        defaults["implementation"] = "xla"
    return kind(4, WIDTH, rngs=nnx.Rngs(0), **defaults | keywords)


def turned(x, positions):
    """As complex numbers, for the first 16 of a head's 32 entries."""
    pairs = (x[..., :8] + 1j * x[..., 8:16]) * np.exp(1j * ANGLES[positions])[..., None, :]
    return jnp.concatenate([pairs.real, pairs.imag, x[..., 16:]], -1).astype(x.dtype)


def flax_with_rotary(positions, **keywords):
    def attend(query, key, value, **options):
        query, key = turned(query, positions), turned(key, positions)
        return nnx.dot_product_attention(query, key, value, **options)

    return layer_of(nnx.MultiHeadAttention, attention_fn=attend, **keywords)


@pytest.mark.parametrize("form", ["function", "module"])
def test_every_option_reaches_the_call(form):
    settings = {
        "scale": 0.3,
        "local_window_size": (9, 2),
        "logits_soft_cap": 3.0,
        "alibi_slopes": [0.1, 0.2, 0.0, 0.05],
        "sinks": [1, 0, 2, -1],
    }
    per_call = {
        "bias": normal((4, TOKENS, TOKENS), np.float32, seed=1).tolist(),
        "query_seq_lengths": [24, 20],
        "key_value_seq_lengths": [22, 21],
        "first_query_position": np.array([0, 3]),
        "segment_ids": runs([18, 6]),
        "key_ranges": (np.arange(TOKENS) // 3 * 2, TOKENS),
        "global_keys": 2,
    }
    if form == "module":
        layer = layer_of(rotary=ROTARY, **settings)
        call = functools.partial(layer, **per_call, return_lse=True, return_max_logit=True)
    else:
        options = {"rotary": ROTARY, "implementation": "xla", **settings, **per_call}
        function = functools.partial(attention_fn, **options)
        layer = call = layer_of(nnx.MultiHeadAttention, attention_fn=function)
    out, *others = jax.tree.leaves(call(X, sow_weights=True))

    query = turned(layer.query(X), np.arange(TOKENS) + np.array([[0], [3]]))
    key = turned(layer.key(X), np.arange(TOKENS))
    expected = Naive(query, key, layer.value(X), **settings, **per_call)
    np.testing.assert_allclose(out, layer.out(expected.out), atol=1e-5)
    np.testing.assert_allclose(layer.attention_weights[0], expected.probabilities, atol=1e-5)
    if form == "module":
        np.testing.assert_allclose(others[0], expected.lse, atol=1e-5)
        assert others[1].shape == (2, 4)


def test_the_function_takes_or_refuses_each_option():
    refused = inspect.signature(dot_product_attention).parameters.keys()
    refused -= inspect.signature(attention_fn).parameters.keys()
    assert refused == {"return_lse", "return_residual", "return_max_logit", "out_scale"}
    for name in (*refused, "causal"):
        with pytest.raises(TypeError, match=f"{name} is not an option of attention_fn"):
            attention_fn(X, X, X, **{name: True})


def test_rotary_at_given_positions_and_its_gradients():
    def results(layer, **options):
        def loss(layer, x):
            return (layer(x, is_causal=True, **options) * X).sum()

        return nnx.jit(nnx.value_and_grad(loss, argnums=(0, 1)))(layer, X)

    expected = results(flax_with_rotary(POSITIONS, normalize_qk=True))
    layer = layer_of(rotary=ROTARY, normalize_qk=True)
    assert_equal_in_float32(results(layer, positions=POSITIONS), expected)


def test_each_way_to_give_tables_and_positions():
    @nnx.jit
    def traced_tables(rotary):
        return layer_of(rotary=rotary)

    @jax.jit
    def outputs(rotary, positions):
        function = functools.partial(attention_fn, rotary=rotary, input_positions=positions)
        return [
            flax_with_rotary(POSITIONS)(X),
            layer_of()(X, rotary=rotary, input_positions=positions),
            layer_of(nnx.MultiHeadAttention, attention_fn=function)(X),
            built(X, positions=positions),
        ]

    built = traced_tables(ROTARY)
    expected, *others = outputs(ROTARY, POSITIONS)
    assert_equal_in_float32(others, [expected] * 3)
    theirs = layer_of(nnx.MultiHeadAttention)
    assert jax.tree.structure(nnx.state(built, nnx.Param)) == jax.tree.structure(nnx.state(theirs))


def test_tables_stay_out_of_the_state():
    layer, theirs = layer_of(rotary=ROTARY), layer_of(nnx.MultiHeadAttention)
    graph, state = nnx.split(nnx.eval_shape(lambda: layer_of(rotary=ROTARY)))
    assert jax.tree.structure(state) == jax.tree.structure(nnx.state(theirs))
    np.testing.assert_array_equal(nnx.merge(graph, nnx.state(theirs))(X), layer(X))
    assert layer_of(rotary=jax.tree.map(np.asfortranarray, ROTARY)).rotary == layer.rotary
    assert pickle.loads(pickle.dumps(layer.rotary)) == layer.rotary
    for other in (Rotary(ROTARY.cos, -ROTARY.sin), Rotary(ROTARY.cos, ROTARY.sin, True)):
        assert layer_of(rotary=other).rotary != layer.rotary


def test_decoding_caches_rotated_keys(implementation):
    with jax.default_matmul_precision("default"):
        layer = layer_of(rotary=ROTARY, dtype=jnp.bfloat16, implementation=implementation)
        layer.init_cache((2, 64, WIDTH))
        step = nnx.jit(lambda layer, tokens: layer(tokens, decode=True))
        actual = jnp.hstack([step(layer, chunk) for chunk in np.split(X, [22, 23], 1)])
    whole = nnx.jit(lambda layer: layer(X, is_causal=True))
    positions = np.arange(TOKENS)
    expected = (whole(flax_with_rotary(positions, dtype=each)) for each in (None, jnp.bfloat16))
    assert_as_exact(actual, *expected)


def test_linen_decodes_with_a_bound_position():
    def layer(decode=False, **options):
        options |= {"rotary": ROTARY, "local_window_size": 2, "alibi_slopes": [0.5, 0.1]}
        function = functools.partial(attention_fn, is_causal=True, **options)
        return linen.MultiHeadDotProductAttention(2, attention_fn=function, decode=decode)

    @jax.jit
    def step(variables, token, position):
        return layer(True, first_query_position=position).apply(variables, token, mutable="cache")

    tokens, outs = X[:, :5], []
    expected, variables = jax.jit(layer(True).init_with_output)(jax.random.key(0), tokens)
    with pytest.raises(ValueError, match="local_window_size needs first_query_position"):
        layer(True).apply(variables, tokens[:, :1], mutable="cache")
    for position in range(5):
        out, cache = step(variables, tokens[:, position, None], position)
        variables, outs = variables | cache, [*outs, out]
    assert_equal_in_float32(jnp.hstack(outs), expected)


def test_the_layers_own_functions_and_their_parameters():
    class Temperature(nnx.Module):
        def __init__(self):
            self.factor = nnx.Param(jnp.array([0.5, 1.0, 2.0, 3.0]))

        def __call__(self, score, b, h, q, k):
            return score * self.factor[h]

    def scaled(factor, score, b, h, q, k):
        return score * factor[h]

    def causal(b, h, q, k):
        return k <= q

    factor = Temperature().factor[...]
    plain = layer_of(score_mod=lambda score, b, h, q, k: 0 * score)
    expected = jax.jit(
        jax.value_and_grad(lambda x: plain(X, is_causal=True, score_mod=Partial(scaled, x)).sum())
    )(factor)
    layer = layer_of(score_mod=Temperature(), mask_mod=causal)
    loss, gradients = nnx.jit(nnx.value_and_grad(lambda layer: layer(X).sum()))(layer)
    assert_equal_in_float32((loss, gradients["score_mod"]), expected)
    layer = layer_of(score_mod=Partial(scaled, factor), mask_mod=causal)
    assert_equal_in_float32(nnx.jit(lambda layer: layer(X).sum())(layer), loss)


@pytest.mark.parametrize(
    ("keywords", "call", "message"),
    [
        ({"rotary": (ANGLES, ANGLES)}, {}, "rotary must be a Rotary"),
        ({"rotary": Rotary(ANGLES.T, ANGLES.T)}, {}, "rotary.cos.*head size 32"),
        ({"score_mod": lambda score: score}, {}, "score_mod must take"),
        ({"scale": "large"}, {}, "scale must be a real number"),
        ({}, {"positions": POSITIONS}, "positions must be None without rotary"),
        ({"rotary": ROTARY}, {"positions": 0, "input_positions": 0}, "both are given"),
        ({"rotary": ROTARY}, {"positions": POSITIONS, "inputs_k": X[:, :5]}, "positions serve"),
        ({"rotary": ROTARY}, {"first_query_position": 20}, "positions must lie in rotary's"),
        ({}, {"decode": True, "first_query_position": 1}, "first_query_position must be None"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(keywords, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        layer_of(**keywords)(X, **call)


def test_decoding_past_the_tables_raises_and_caches_nothing():
    layer = layer_of(rotary=ROTARY, decode=True)
    layer.init_cache((2, 64, WIDTH))
    layer.cache_index[...] = 20
    with pytest.raises(ValueError, match="from 0 to 39, but one is 40"):
        layer(X)
    assert layer.cache_index[...] == 20
