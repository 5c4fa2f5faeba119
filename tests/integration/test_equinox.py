"""The Equinox layer against Equinox's own."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.inputs import normal
from tests.support.layers import assert_as_exact, assert_equal_in_float32, skip_without
from tests.support.options import random_mask, runs
from tests.support.reference import Naive

skip_without("equinox")

import equinox as eqx  # noqa: E402

from jax_fmha.equinox import MultiheadAttention  # noqa: E402

X = normal((2, 24, 64), np.float32)
KEY = jax.random.key(0)


def loaded(theirs, ours):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, theirs)
    file.seek(0)
    return eqx.tree_deserialise_leaves(file, ours)


@eqx.filter_jit
def with_gradients(layer, inputs, **options):
    def loss(both):
        layer, inputs = both
        out = jax.vmap(lambda *one: layer(*one, **options))(*inputs)
        return (out.astype(jnp.float32) * normal(out.shape, np.float32, seed=9)).sum(), out

    return jax.tree.leaves(eqx.filter_grad(loss, has_aux=True)((layer, inputs)))


@pytest.mark.usefixtures("exact_float32")
@pytest.mark.parametrize("mask_shape", [(24, 37), (4, 24, 37)], ids=["shared", "per head"])
def test_saved_leaves_give_the_same_outputs_and_gradients(mask_shape):
    def process_heads(query, key, value):
        rope = jax.vmap(eqx.nn.RotaryPositionalEmbedding(12), 1, 1)
        return rope(query), rope(key), jnp.tanh(value)

    # Every size differs, and the saved dropout and inference mode replace the new layer's.
    sizes = 4, 64, 20, 28, 36, 12, 10, True, True, True, True
    theirs = eqx.nn.MultiheadAttention(*sizes, 0.5, True, key=KEY)
    ours = loaded(theirs, MultiheadAttention(*sizes, key=jax.random.key(1)))
    inputs = X, *(normal((2, 37, size), np.float32, seed=size) for size in (20, 28))
    mask = random_mask(mask_shape, 5) | np.eye(24, 37, dtype=bool)
    mask[..., 5, :] = False
    options = {"mask": np.float32(mask), "process_heads": process_heads}
    assert_equal_in_float32(*(with_gradients(each, inputs, **options) for each in (ours, theirs)))


def test_16_bits_are_as_exact_as_equinox(implementation):
    narrow = eqx.nn.MultiheadAttention(2, 64, dtype=jnp.bfloat16, key=KEY)
    ours = MultiheadAttention(2, 64, dtype=jnp.bfloat16, implementation=implementation, key=KEY)
    inputs, mask = (jnp.bfloat16(X),) * 3, np.tri(24, dtype=bool)
    wide = jax.tree.map(lambda x: jnp.float32(x) if eqx.is_array(x) else x, (narrow, inputs))
    assert_as_exact(
        with_gradients(ours, inputs, is_causal=True),
        with_gradients(*wide, mask=mask),
        with_gradients(narrow, inputs, mask=mask),
    )


def test_dropout(implementation):
    layer = MultiheadAttention(2, 64, dropout_p=0.5, implementation=implementation, key=KEY)

    @eqx.filter_jit
    def call(layer, keys, **options):
        return jax.vmap(lambda key: layer(X[0], X[0], X[0], key=key, **options))(keys)

    keys = jnp.stack([jax.random.PRNGKey(seed) for seed in (0, 0, 1)])
    first, again, other = call(layer, keys)
    exact = call(eqx.nn.inference_mode(layer), keys)
    np.testing.assert_array_equal(first, again)
    np.testing.assert_array_equal(exact[0], exact[2])
    assert not np.allclose(first, other, atol=1e-2)
    assert not np.allclose(first, exact[0], atol=1e-2)


@pytest.mark.usefixtures("exact_float32")
def test_the_librarys_options():
    settings = {"scale": 0.3, "local_window_size": 5, "logits_soft_cap": 0.5}
    settings["alibi_slopes"] = [0.1, 0.3]
    per_call = {"segment_ids": runs([10, 14]), "query_seq_lengths": 20, "scale": 0.4}
    layer, x = MultiheadAttention(2, 64, dropout_p=0.5, key=KEY, **settings), X[0]
    with pytest.warns(UserWarning, match="deterministic is deprecated"):
        out, lse = layer(x, x, x, deterministic=True, return_lse=True, **per_call)
    projections = layer.query_proj, layer.key_proj, layer.value_proj
    heads = ((x @ each.weight.T).reshape(24, 2, 32) for each in projections)
    expected = Naive(*heads, **settings | per_call)
    np.testing.assert_allclose(lse, expected.lse, atol=1e-5)
    np.testing.assert_allclose(
        out, expected.out.reshape(24, 64) @ layer.output_proj.weight.T, atol=1e-5
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"query": X}, ValueError, "query must have shape.*vmap"),
        ({"value": X[0, :5]}, ValueError, "value must have the 24 tokens"),
        ({"mask": np.ones((3, 24, 24))}, ValueError, "mask must broadcast"),
        ({"process_heads": lambda q, k, v: (q[1:], k, v)}, ValueError, "process_heads"),
        ({"key": None}, RuntimeError, "key must be given"),
        ({"dropout_rate": 0.1}, TypeError, "dropout_rate.*dropout_p"),
        ({"causal": True}, TypeError, "causal is not an option"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(call, error, message):
    layer = MultiheadAttention(2, 64, dropout_p=0.5, key=KEY)
    with pytest.raises(error, match=message):
        layer(**{"query": X[0], "key_": X[0], "value": X[0], "key": KEY} | call)


def test_traced_dropout_settings_raise_unless_they_do_not_matter():
    layer, inputs = MultiheadAttention(2, 64, key=KEY), (X[0],) * 3
    with pytest.raises(TypeError, match="filter_jit"):
        jax.eval_shape(lambda layer: layer(*inputs), layer)
    assert jax.eval_shape(lambda layer: layer(*inputs, inference=True), layer).shape == (24, 64)
