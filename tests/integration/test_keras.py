"""The Keras layers against Keras's own."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import FallbackWarning, create_block_mask
from tests.support.inputs import normal
from tests.support.layers import assert_as_exact, assert_equal_in_float32, skip_without
from tests.support.options import random_mask, runs
from tests.support.reference import Naive

skip_without("keras")

import keras  # noqa: E402

import jax_fmha.keras  # noqa: E402

X, MEMORY = normal((2, 24, 32), np.float32), normal((2, 37, 32), np.float32, seed=1)
GRID = normal((2, 3, 5, 32), np.float32, seed=2)
# Padding on the right, and on the left with a hole.
LIVE = np.stack([np.arange(37) < 20, (np.arange(37) > 2) & (np.arange(37) != 9)])
SIZES = {"MultiHeadAttention": (4, 16), "GroupQueryAttention": (16, 4, 2)}
KINDS = pytest.mark.parametrize("kind", SIZES)


def layer_of(package, kind, inputs, **keywords):
    """With the same weights from either package. Keras's own initializers compile slowly."""
    layer = getattr(package, kind)(*SIZES[kind], kernel_initializer="zeros", **keywords)
    layer.build(*(each.shape for each in inputs))
    layer.set_weights(
        [normal(w.shape, np.float32, seed=i) / 6 for i, w in enumerate(layer.weights)]
    )
    return layer


def with_gradients(layer, inputs, **options):
    def loss(weights, inputs):
        others = layer.non_trainable_variables
        outs, _ = layer.stateless_call(weights, others, *inputs, **options)
        outs = jax.tree.leaves(outs)
        return sum((out * normal(out.shape, np.float32, seed=9)).sum() for out in outs), outs

    weights = [each.value for each in layer.trainable_variables]
    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(weights, inputs)


def visible(*shape):
    return random_mask(shape, 5) | (np.arange(shape[-1]) == 3)


CASES = {
    "padding, a window and a gate": (
        "MultiHeadAttention",
        {"sliding_window": 12, "use_gate": True},
        (X, MEMORY, MEMORY[..., :20]),
        {"value_mask": LIVE, "key_mask": np.arange(37)[None] != 14},
    ),
    "grouped and causal": (
        "GroupQueryAttention",
        {"sliding_window": 7, "use_gate": True, "use_bias": False},
        (X, MEMORY),
        {"use_causal_mask": True, "attention_mask": np.int32(np.eye(24, 37) + visible(2, 24, 37))},
    ),
    "empty rows": (
        "GroupQueryAttention",
        {},
        (X, X),
        {"query_mask": LIVE[:, :24], "value_mask": LIVE[:, :24], "use_causal_mask": True},
    ),
    "empty rows beyond a window": ("MultiHeadAttention", {"sliding_window": 3}, (MEMORY, X), {}),
    "empty rows with dropout": (
        "MultiHeadAttention",
        {"dropout": 0.5},
        (X, X),
        {"query_mask": LIVE[:, :24]},
    ),
    "scores with empty rows": (
        "GroupQueryAttention",
        {},
        (X, X),
        {"query_mask": LIVE[:, :24], "value_mask": LIVE[:, :24], "return_attention_scores": True},
    ),
    "shared queries and other sizes": (
        "MultiHeadAttention",
        {"value_dim": 10, "output_shape": (3, 5), "dropout": 0.5},
        (X[:1], MEMORY),
        {"attention_mask": visible(2, 4, 24, 37)},
    ),
    "lists, and a mask of the keys alone": (
        "GroupQueryAttention",
        {"dropout": 0.5},
        (X[:1], MEMORY, MEMORY[:1]),
        {"key_mask": LIVE[:1].tolist(), "attention_mask": LIVE[1], "use_causal_mask": None},
    ),
    "two axes": (
        "MultiHeadAttention",
        {"attention_axes": (2, 1)},
        (GRID, GRID[:, :2, :4]),
        {"attention_mask": visible(2, 5, 1, 1, 2), "return_attention_scores": True},
    ),
    "the last axis": (
        "MultiHeadAttention",
        {"attention_axes": 2},
        (GRID, GRID),
        {"value_mask": visible(2, 3, 5)},
    ),
    "the first axis": (
        "MultiHeadAttention",
        {"attention_axes": 1},
        (GRID, GRID),
        {"value_mask": np.array([[1, 0, 1], [1, 1, 0]]), "use_causal_mask": True},
    ),
}


@pytest.mark.usefixtures("exact_float32")
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case):
    kind, keywords, inputs, options = CASES[case]
    ours = layer_of(jax_fmha.keras, kind, inputs, implementation="xla", **keywords)
    theirs = layer_of(keras.layers, kind, inputs, **keywords)
    assert_equal_in_float32(*(with_gradients(each, inputs, **options) for each in (ours, theirs)))


def test_mixed_precision_is_as_exact_as_keras(implementation):
    make = functools.partial(layer_of, kind="GroupQueryAttention", inputs=(X, MEMORY))
    layers = (
        make(jax_fmha.keras, dtype="mixed_bfloat16", implementation=implementation),
        make(keras.layers),
        make(keras.layers, dtype="mixed_bfloat16"),
    )
    options = {"value_mask": LIVE | (np.arange(37) == 0), "use_causal_mask": True}
    assert_as_exact(*(with_gradients(each, (X, MEMORY), **options) for each in layers))


def test_dropout_draws_from_the_layers_seed(implementation):
    keywords = {"dropout": 0.5, "seed": 1, "implementation": implementation}
    layer = layer_of(jax_fmha.keras, "GroupQueryAttention", (X, X), **keywords)

    @functools.partial(jax.jit, static_argnums=1)
    def call(seeds, training):
        masks = {"query_mask": LIVE[:, :24], "value_mask": LIVE[:, :24]}
        weights = layer.trainable_variables
        return layer.stateless_call(weights, seeds, X, X, training=training, **masks)

    seeds = [each.value for each in layer.non_trainable_variables]
    (first, advanced), (exact, kept) = call(seeds, True), call(seeds, False)
    np.testing.assert_array_equal(kept, seeds)
    np.testing.assert_array_equal(call(seeds, True)[0], first)
    assert not np.allclose(first, exact, atol=1e-2)
    assert not np.allclose(first, call(advanced, True)[0], atol=1e-2)
    np.testing.assert_allclose(first[0, -1], layer.weights[-1], atol=1e-6)  # A padded query.


@pytest.mark.usefixtures("exact_float32")
def test_a_residual_stack_that_loses_its_mask():
    """The second layer attends to the padding, and so to what the first one wrote there."""

    def predict(package):
        tokens = keras.Input((None,), dtype="int32")
        x = keras.layers.Embedding(9, 32, "zeros", mask_zero=True)(tokens)
        for _ in range(2):
            x = x + package.MultiHeadAttention(2, 8, kernel_initializer="zeros")(x, x)
        model = keras.Model(tokens, x)
        model.set_weights([normal(w.shape, np.float32, seed=w.shape) / 4 for w in model.weights])
        return model.predict_on_batch(np.int32(LIVE * (np.arange(37) % 8 + 1)))

    assert_equal_in_float32(predict(jax_fmha.keras), predict(keras.layers))


def model_of(package, **keywords):
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(9, 32, "zeros", mask_zero=True)(tokens)
    for kind, sizes in SIZES.items():
        layer = getattr(package, kind)(*sizes, dropout=0.1, kernel_initializer="zeros", **keywords)
        x = layer(x, x, use_causal_mask=kind == "GroupQueryAttention")
    # This averages over the tokens that the mask, handed on by both layers, calls live.
    return keras.Model(tokens, keras.layers.GlobalAveragePooling1D()(x))


@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")  # As Keras's GQA warns.
@pytest.mark.usefixtures("exact_float32")
def test_saved_models_and_weights(tmp_path):
    tokens = np.int32(LIVE * (np.arange(37) % 8 + 1))
    theirs, ours = model_of(keras.layers), model_of(jax_fmha.keras)
    theirs.set_weights([normal(w.shape, np.float32, seed=w.shape) / 4 for w in theirs.weights])
    theirs.save_weights(tmp_path / "theirs.weights.h5")
    ours.load_weights(tmp_path / "theirs.weights.h5")
    expected = theirs.predict_on_batch(tokens)
    assert_equal_in_float32(ours.predict_on_batch(tokens), expected)

    ours.save_weights(tmp_path / "ours.weights.h5")
    (again := model_of(keras.layers)).load_weights(tmp_path / "ours.weights.h5")
    np.testing.assert_equal(again.get_weights(), theirs.get_weights())

    settings = {"scale": 0.5, "logits_soft_cap": 2.0, "reproducible": True, "implementation": "xla"}
    ours = model_of(jax_fmha.keras, alibi_slopes=True, **settings)
    ours.load_weights(tmp_path / "theirs.weights.h5")
    ours.save(tmp_path / "ours.keras")
    loaded = keras.saving.load_model(tmp_path / "ours.keras")
    np.testing.assert_equal(loaded.get_weights(), theirs.get_weights())
    for kind in SIZES:
        [one], [other] = (
            [each for each in model.layers if type(each) is getattr(jax_fmha.keras, kind)]
            for model in (loaded, ours)
        )
        assert one.get_config() == other.get_config()
        assert one.get_config().items() >= settings.items()
        assert one.get_config()["alibi_slopes"] == (2**-2, 2**-4, 2**-6, 2**-8)


@pytest.mark.usefixtures("exact_float32")
def test_the_librarys_options():
    settings = {"scale": 0.3, "logits_soft_cap": 2.0, "alibi_slopes": [0.1, 0.2, 0.0, 0.3]}
    layer = layer_of(jax_fmha.keras, "GroupQueryAttention", (X, X), use_bias=False, **settings)
    ids, live, index = runs([10, 14]), LIVE[:, :24], np.arange(24)
    functions = {
        "score_mod": lambda score, b, h, q, k: score + k / 8,
        "mask_mod": lambda b, h, q, k: k != 4,
        "block_mask": create_block_mask(lambda b, h, q, k: k != 12, 24, 24),
    }
    symbolic = keras.Input((24, 32))
    assert layer(symbolic, symbolic, segment_ids=ids, **functions).shape == (None, 24, 32)
    out = jax.jit(lambda x: layer(x, x, value_mask=live, segment_ids=ids, **functions))(X)

    *projections, last = layer.get_weights()
    heads = (np.einsum("btf,fnd->btnd", X, each) for each in projections)
    mask = (live & (index != 4) & (index != 12))[:, None, None]
    expected = Naive(*heads, bias=index / 8, mask=mask, segment_ids=ids, **settings).out
    np.testing.assert_allclose(out, np.einsum("btnd,ndf->btf", expected, last), atol=1e-5)


@KINDS
def test_masks_and_dropout_make_no_matrix(kind):
    def traced(package):
        layer = layer_of(package, kind, (X, X), sliding_window=9, dropout=0.1)

        def call(x, live):
            masks = {"query_mask": live, "value_mask": live, "use_causal_mask": True}
            state = layer.trainable_variables, layer.non_trainable_variables
            return layer.stateless_call(*state, x, x, training=True, **masks)

        return str(jax.make_jaxpr(call)(np.ones((1, 5000, 32)), np.ones((1, 5000), bool)))

    assert "5000,5000]" in traced(keras.layers)
    assert "5000,5000]" not in traced(jax_fmha.keras)


def test_kv_heads_are_not_repeated(monkeypatch):
    heads = []

    def attend(query, key, value, **_):
        heads.extend(each.shape[-2] for each in (query, key, value))
        return query

    monkeypatch.setattr(jax_fmha.keras._layers, "dot_product_attention", attend)
    jax.eval_shape(layer_of(jax_fmha.keras, "GroupQueryAttention", (X, X)), X, X)
    assert heads == [4, 2, 2]


def test_several_axes_have_no_order_and_need_a_mask_for_all():
    layer = layer_of(jax_fmha.keras, "MultiHeadAttention", (GRID, GRID))
    with pytest.raises(ValueError, match=r"use_causal_mask.*attention_axes is \(1, 2\)"):
        layer(GRID, GRID, use_causal_mask=True)
    with pytest.raises(ValueError, match="attention_mask must end in the attended axes"):
        layer(GRID, GRID, attention_mask=np.ones((3, 5)))


def test_a_subclass_with_its_own_call_keeps_its_masks():
    def run(package):
        class Layer(package.MultiHeadAttention):
            def call(self, query, value):
                mask = self._compute_attention_mask(query, value, use_causal_mask=True)
                heads = self.query_dense(query), self.key_dense(value), self.value_dense(value)
                return self._compute_attention(*heads, mask)[0]

        layer = layer_of(SimpleNamespace(MultiHeadAttention=Layer), "MultiHeadAttention", (X, X))
        with jax.default_matmul_precision("highest"):
            return jax.jit(lambda x: layer(x, x))(X)

    assert_equal_in_float32(run(jax_fmha.keras), run(keras.layers))


@pytest.mark.usefixtures("exact_float32")
def test_a_subclasss_methods_are_not_ignored():
    def run(package, **methods):
        kind = type("Layer", (package.MultiHeadAttention,), methods)
        layer = layer_of(SimpleNamespace(MultiHeadAttention=kind), "MultiHeadAttention", (X, X))
        options = {"value_mask": LIVE[:1, :24], "use_causal_mask": True}
        # Without dropout, `training` may be traced.
        return jax.jit(lambda training: layer(X, X, training=training, **options))(True)

    ahead = {"_compute_causal_mask": lambda *_: np.tri(24, k=2, dtype=bool)[None]}
    assert_equal_in_float32(run(jax_fmha.keras, **ahead), run(keras.layers, **ahead))
    with pytest.raises(NotImplementedError, match="must not override _masked_softmax"):
        run(jax_fmha.keras, _masked_softmax=lambda self, scores, mask: scores)


@KINDS
def test_bad_arguments(kind, monkeypatch):
    def trace(options, **keywords):
        layer = layer_of(jax_fmha.keras, kind, (X, X), **keywords)
        jax.eval_shape(lambda x: layer(x, x, **options), X)

    with pytest.warns(FallbackWarning, match="returns its attention scores"):
        trace({"return_attention_scores": True})
    with pytest.raises(ValueError, match="'cuda' is not possible"):
        trace({"return_attention_scores": True}, implementation="cuda")
    for name in ("attention_mask", "value_mask"):
        with pytest.raises(ValueError, match=f"{name} must broadcast"):
            trace({name: jnp.ones((2, 23))})
    with pytest.raises(ValueError, match="logits_soft_cap"):
        trace({}, logits_soft_cap=-1)

    monkeypatch.setattr(jax_fmha.keras._layers, "_KNOWN_ARGUMENTS", set())
    with pytest.raises(NotImplementedError, match="must keep its default"):
        trace({})
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(RuntimeError, match="JAX back end, but it is 'torch'"):
        trace({})
