"""The Flax adapters against Flax's own layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import jax_fmha
from jax_fmha.flax import MultiHeadAttention, attention_fn
from tests.support.inputs import normal
from tests.support.layers import assert_as_exact
from tests.support.meshes import EXPLICIT, use_mesh
from tests.support.options import random_mask, runs
from tests.support.reference import Naive, distance

TOKENS, WIDTH = 24, 128
X, MEMORY = normal((2, TOKENS, WIDTH), np.float32), normal((2, 37, WIDTH), np.float32, seed=1)
MASK = np.float32(random_mask((2, 1, TOKENS, TOKENS), 5) | np.eye(TOKENS, dtype=bool))
NARROW = jnp.bfloat16

pytestmark = pytest.mark.filterwarnings("ignore:Using .Module.sow")


def nnx_layer(kind=nnx.MultiHeadAttention, **keywords):
    defaults = {"num_kv_heads": 2, "decode": False, "bias_init": nnx.initializers.normal(0.1)}
    return kind(4, WIDTH, rngs=nnx.Rngs(0), **defaults | keywords)


def ours(form, implementation, **keywords):
    if form == "module":
        return nnx_layer(MultiHeadAttention, implementation=implementation, **keywords)
    function = functools.partial(attention_fn, implementation=implementation)
    return nnx_layer(attention_fn=function, **keywords)


@functools.partial(nnx.jit, static_argnames="is_causal")
def with_gradients(layer, *inputs, **options):
    def loss(layer, inputs):
        out = layer(*inputs, **options)
        return (out.astype(jnp.float32) * X).sum(), out

    return nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, inputs)


FORMS = pytest.mark.parametrize("form", ["function", "module"])


@FORMS
@pytest.mark.parametrize(
    ("inputs", "options", "keywords"),
    [
        ((X,), {"mask": MASK}, {"normalize_qk": True}),
        ((X,), {"is_causal": True}, {"num_kv_heads": 4}),
        ((X, MEMORY), {}, {"qkv_features": 80}),
    ],
    ids=["float mask", "causal", "cross"],
)
def test_nnx_outputs_and_gradients(implementation, form, inputs, options, keywords):
    layer = ours(form, implementation, dtype=NARROW, **keywords)
    flax_layers = [nnx_layer(dtype=dtype, **keywords) for dtype in (None, NARROW)]
    assert_as_exact(*(with_gradients(each, *inputs, **options) for each in (layer, *flax_layers)))


def test_the_gradient_of_the_keys_bias_is_only_noise(implementation):
    """It is zero in exact arithmetic. What the values have in common would magnify a leak."""

    def noise(layer):
        layer.value.bias[...] += 3
        (gradients, _), _ = with_gradients(layer, X, is_causal=True)
        return distance(gradients["key"]["bias"][...])

    keywords = {"dtype": NARROW, "num_kv_heads": 4}
    assert noise(ours("function", implementation, **keywords)) <= 2 * noise(nnx_layer(**keywords))


def linen_layer(implementation=None, **keywords):
    if implementation:
        keywords["attention_fn"] = functools.partial(attention_fn, implementation=implementation)
    return linen.MultiHeadDotProductAttention(4, **keywords)


def test_linen_outputs_and_gradients(implementation):
    parameters = linen_layer().init(jax.random.key(0), X)

    @functools.partial(jax.jit, static_argnums=0)
    def both(layer):
        out, pull_back = jax.vjp(functools.partial(layer.apply, mask=MASK), parameters, X)
        return out, pull_back(X.astype(out.dtype))

    layers = linen_layer(implementation, dtype=NARROW), linen_layer(), linen_layer(dtype=NARROW)
    assert_as_exact(*map(both, layers))


def test_passing_the_function_is_enough():
    options = {"force_fp32_for_softmax": True, "precision": "highest"}
    layer = linen.MultiHeadDotProductAttention(4, attention_fn=attention_fn, **options)
    with jax.default_device(jax.devices("cpu")[0]):
        out, parameters = layer.init_with_output(jax.random.key(0), X, mask=MASK)
        np.testing.assert_allclose(out, linen_layer().apply(parameters, X, mask=MASK), atol=1e-5)
        expected = nnx_layer()(X, mask=MASK)
        np.testing.assert_allclose(
            nnx_layer(attention_fn=attention_fn)(X, mask=MASK), expected, atol=1e-5
        )


def test_the_module_loads_the_state_of_flax():
    theirs = nnx.MultiHeadAttention(4, WIDTH, num_kv_heads=2, decode=False, rngs=nnx.Rngs(7))
    layer = ours("module", "xla")
    state = nnx.state(layer)
    nnx.replace_by_pure_dict(state, nnx.to_pure_dict(nnx.state(theirs)))
    nnx.update(layer, state)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(layer(X), theirs(X), atol=1e-5)
    with_options = ours("module", "xla", alibi_slopes=True, local_window_size=3)
    assert jax.tree.structure(nnx.state(with_options)) == jax.tree.structure(nnx.state(theirs))


@FORMS
def test_nnx_decoding_equals_the_causal_pass(implementation, form):
    layer = ours(form, implementation, dtype=NARROW, decode=True)
    layer.init_cache((2, 40, WIDTH), NARROW)
    step = nnx.jit(lambda layer, token: layer(token, is_causal=True))
    actual = jnp.concatenate([step(layer, X[:, index, None]) for index in range(TOKENS)], 1)
    expected = (nnx_layer(dtype=dtype)(X, is_causal=True) for dtype in (None, NARROW))
    assert_as_exact(actual, *expected)


def test_linen_decoding_equals_the_causal_pass(implementation):
    layer = linen_layer(implementation, dtype=NARROW, decode=True)
    variables, outs = layer.init(jax.random.key(0), X), []
    step = jax.jit(functools.partial(layer.apply, mutable="cache"))
    for index in range(TOKENS):
        out, cache = step(variables, X[:, index, None])
        variables, outs = variables | cache, [*outs, out]
    mask = linen.make_causal_mask(X[..., 0])
    expected = (linen_layer(dtype=dtype).apply(variables, X, mask=mask) for dtype in (None, NARROW))
    assert_as_exact(jnp.concatenate(outs, 1), *expected)


OPTIONS = {
    "local_window_size": (9, 0),
    "logits_soft_cap": 3.0,
    "alibi_slopes": True,
    "sinks": [1, 0, 2, -1],
}


def test_the_module_prefills_and_decodes_with_its_options(implementation):
    layer = ours("module", implementation, dtype=NARROW, **OPTIONS)
    layer.init_cache((2, 2000, WIDTH))
    for cache in (layer.cached_key, layer.cached_value):
        cache[...] += np.nan
    chunks = np.split(X, [17, 18, 19], 1)
    actual = jnp.concatenate([layer(chunk, decode=True) for chunk in chunks], 1)
    expected = (ours("module", "xla", dtype=dtype, **OPTIONS)(X) for dtype in (None, NARROW))
    assert_as_exact(actual, *expected)


def test_the_modules_options_and_weights_are_the_references():
    layer = ours("module", "xla", **OPTIONS)
    per_call = {
        "segment_ids": runs([10, 14]),
        "query_seq_lengths": [24, 20],
        "key_value_seq_lengths": [22, 20],
    }
    with jax.default_matmul_precision("highest"):
        out = layer(X, sow_weights=True, **per_call)
        options = OPTIONS | {"alibi_slopes": jax_fmha.alibi_slopes(4)} | per_call
        expected = Naive(layer.query(X), layer.key(X), layer.value(X), **options)
        np.testing.assert_allclose(out, layer.out(expected.out), atol=1e-5)
    np.testing.assert_allclose(layer.attention_weights[0], expected.probabilities, atol=1e-5)
    assert np.all(with_gradients(layer, X)[0][0].sinks[...] != 0)


def test_a_full_cache_or_an_error_loses_nothing():
    layer = ours("module", "xla", decode=True)
    layer.init_cache((2, 5, WIDTH))
    layer(X[:, :4])
    before = jax.tree.map(np.array, nnx.state(layer, nnx.Cache))
    with pytest.raises(ValueError, match=r"inputs_k has 2 tokens.*room"):
        layer(X[:, :2])
    with pytest.raises(ValueError, match="mask must broadcast"):
        layer(X[:, :1], mask=np.ones((1, 3)))
    assert np.isnan(nnx.jit(lambda layer: layer(X[:, :2]))(layer)).all()
    jax.tree.map(np.testing.assert_array_equal, nnx.state(layer, nnx.Cache), before)


@pytest.mark.parametrize("form", ["function", "module", "linen"])
@pytest.mark.parametrize("is_broadcast", [False, True])
def test_dropout(implementation, form, is_broadcast):
    twice = np.stack([X[0], X[0]])
    keywords = {"dtype": NARROW, "dropout_rate": 0.5, "broadcast_dropout": is_broadcast}
    if form == "linen":
        layer, seeds = (
            linen_layer(implementation, **keywords),
            iter(jax.random.split(jax.random.key(0), 4)),
        )
        parameters = layer.init(jax.random.key(0), X, deterministic=True)

        def call(**options):
            return layer.apply(parameters, twice, rngs={"dropout": next(seeds)}, **options)
    else:
        call = functools.partial(ours(form, implementation, **keywords), twice)
    first, second, *exact = (call(deterministic=each) for each in (False, False, True, True))
    assert np.array_equal(*exact)
    assert not np.array_equal(first, second)
    assert np.array_equal(first[0], first[1]) == is_broadcast


def test_asking_for_the_weights_falls_back_with_a_warning():
    theirs = nnx_layer()
    expected = theirs(X, mask=MASK, sow_weights=True)
    for layer in (nnx_layer(attention_fn=attention_fn), nnx_layer(MultiHeadAttention)):
        with pytest.warns(jax_fmha.FallbackWarning, match="sows its weights"):
            np.testing.assert_allclose(layer(X, mask=MASK, sow_weights=True), expected, atol=1e-2)
        np.testing.assert_allclose(
            layer.attention_weights[0], theirs.attention_weights[0], atol=1e-2
        )

    layer = linen.MultiHeadDotProductAttention(4, attention_fn=attention_fn)
    parameters = linen_layer().init(jax.random.key(0), X)
    with pytest.warns(jax_fmha.FallbackWarning, match="sows its weights"):
        _, sown = layer.apply(parameters, X, sow_weights=True, mutable="intermediates")
    assert sown["intermediates"]["attention_weights"][0].shape == (2, 4, TOKENS, TOKENS)
    with pytest.raises(ValueError, match="'cuda' is not possible"):
        ours("module", "cuda")(X, sow_weights=True)


@pytest.mark.parametrize(
    ("keywords", "call", "message"),
    [
        ({"attention_fn": nnx.dot_product_attention}, {}, "attention_fn"),
        ({"sinks": [1.0]}, {}, r"sinks.*\(4,\)"),
        ({"local_window_size": -1}, {}, "local_window_size"),
        ({"decode": None}, {}, "decode must be given"),
        ({}, {"decode": True}, "init_cache"),
        ({}, {"decode": True, "query_seq_lengths": 3}, "query_seq_lengths"),
        ({}, {"input_positions": np.arange(TOKENS)}, "input_positions"),
        ({}, {"inputs_v": X}, "inputs_k"),
        ({"dropout_rate": 0.1}, {}, "deterministic"),
        ({"dropout_rate": 0.1, "keep_rngs": False}, {"deterministic": False}, "rngs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(keywords, call, message):
    with pytest.raises(ValueError, match=message):
        ours("module", "xla", **keywords)(X, **call)


def test_a_function_that_is_set_later_is_not_ignored():
    layer = ours("module", "xla")
    layer.attention_fn = nnx.dot_product_attention
    with pytest.raises(ValueError, match="attention_fn must keep its default"):
        layer(X)


@FORMS
def test_none_is_not_causal(form):
    layer = ours(form, "xla")
    np.testing.assert_array_equal(layer(X, is_causal=None), layer(X))


def test_the_fallback_stays_causal():
    function = functools.partial(attention_fn, is_causal=True, implementation="xla")
    layer = linen.MultiHeadDotProductAttention(4, attention_fn=function)
    out, parameters = layer.init_with_output(jax.random.key(0), X)
    np.testing.assert_allclose(layer.apply(parameters, X, sow_weights=True), out, atol=1e-2)


def test_decoding_and_sowing_on_a_mesh():
    def weights(x):
        layer = ours("module", "xla")
        layer(x, sow_weights=True)
        return layer.attention_weights[0]

    with use_mesh((EXPLICIT, EXPLICIT)):
        placed, layer = jax.device_put(X, P("data")), ours("module", "xla")
        layer.init_cache(X.shape)
        decoded, expected = layer(placed, decode=True), layer(placed, is_causal=True)
        sown = jax.jit(jax.shard_map(weights, out_specs=P("data")))(placed)
    np.testing.assert_allclose(decoded, expected, atol=1e-5)
    np.testing.assert_allclose(np.asarray(sown).sum(-1), 1, atol=1e-5)
