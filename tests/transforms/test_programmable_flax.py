"""score_mod, mask_mod and block_mask in Flax layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.tree_util import Partial

from jax_fmha import create_block_mask
from jax_fmha.flax import MultiHeadAttention, attention_fn
from tests.support.inputs import normal
from tests.support.programmable_cases import (
    HEADS,
    TABLE,
    TOKENS,
    assert_close,
    dense,
    dense_weights,
    relative,
    small_inputs,
    striped,
)

X = normal((2, TOKENS, 32), np.float32)


def layer_of(kind, **keywords):
    return kind(HEADS, 32, rngs=nnx.Rngs(0), **{"decode": False} | keywords)


@pytest.mark.parametrize("mask", ["mask_mod", "block_mask"])
@pytest.mark.parametrize("form", ["function", "module"])
def test_flax_layers_learn_a_table(form, mask):
    def loss(form, table):
        functions = {"score_mod": Partial(relative, table), "mask_mod": striped}
        function = lambda *inputs, **_: dense(*inputs, **functions)  # noqa: E731
        if form != "dense":
            if mask == "block_mask":
                functions[mask] = create_block_mask(functions.pop("mask_mod"), TOKENS, TOKENS)
            function = functools.partial(attention_fn, **functions)
        if form == "module":
            return (layer_of(MultiHeadAttention)(X, **functions) * X).sum()
        return (layer_of(nnx.MultiHeadAttention, attention_fn=function)(X) * X).sum()

    step = jax.jit(jax.value_and_grad(loss, 1), static_argnums=0)
    assert_close(step(form, TABLE), step("dense", TABLE))


@pytest.mark.parametrize("mask", ["mask_mod", "block_mask"])
def test_flax_decoding_counts_through_the_cache(mask):
    score_mod = Partial(relative, jnp.asarray(TABLE))

    @nnx.jit
    def decode(layer, tokens):
        options = {"mask_mod": striped}
        if mask == "block_mask":
            position = layer.cache_index[...]
            options = {mask: create_block_mask(striped, 16, TOKENS, first_query_position=position)}
        return layer(tokens, decode=True, score_mod=score_mod, **options)

    layer = layer_of(MultiHeadAttention)
    expected = layer(X, is_causal=True, score_mod=score_mod, mask_mod=striped)
    layer.init_cache(X.shape)
    assert_close(jnp.hstack([decode(layer, each) for each in np.split(X, 3, 1)]), expected)


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_flax_sows_the_weights_that_the_functions_give(kind):
    def bend(score, b, h, q, k):
        return jnp.tanh(score) * (h + 1)

    query, key, value = small_inputs(heads=(2, 2), dtype=np.float32)
    functions = {"score_mod": bend, "mask_mod": striped}
    attend = functools.partial(attention_fn, query, key, value, implementation="xla", **functions)
    if kind == "nnx":
        layer = layer_of(nnx.MultiHeadAttention)
        out, (weights,) = attend(module=layer), layer.attention_weights.get_value()
    else:

        class Layer(linen.Module):
            def __call__(self):
                return attend(module=self)

        out, state = Layer().apply({}, mutable="intermediates")
        (weights,) = state["intermediates"]["attention_weights"]
    assert_close(out, dense(query, key, value, **functions))
    assert_close(weights, dense_weights(query, key, **functions))


def test_flaxs_own_einsums_cannot_take_functions():
    with pytest.raises(ValueError, match="mask_mod must be None in a layer that has its own"):
        attention_fn(*small_inputs(), qk_attn_weights_einsum=jnp.einsum, mask_mod=striped)
