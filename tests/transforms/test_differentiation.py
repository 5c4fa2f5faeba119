"""Derivatives under JAX's other transformations, and in a whole model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jax_fmha import RESIDUAL_NAME, FallbackWarning, dot_product_attention
from tests.support.inputs import attention_inputs, cotangents_for, normal
from tests.support.programs import assert_same, loop, needs_kernels
from tests.support.reference import assert_gradients

INPUTS = attention_inputs((3,), 40, 50, sizes=(16, 16), dtype=jnp.float16)
COTANGENTS = cotangents_for(*INPUTS)


@pytest.fixture
def attend(implementation):
    return functools.partial(
        dot_product_attention, is_causal=True, return_lse=True, implementation=implementation
    )


def pull_back(function):
    return lambda query, key, value, cotangents: jax.vjp(function, query, key, value)[1](cotangents)


@pytest.mark.parametrize(
    "axes", [(0, 0, 0), (0, None, None), (None, 0, None), (None,) * 3], ids=str
)
def test_vmap_of_grad(attend, axes):
    inputs = [array if axis == 0 else array[0] for array, axis in zip(INPUTS, axes, strict=True)]
    gradients = jax.vmap(pull_back(attend), (*axes, 0))(*inputs, COTANGENTS)
    spread = [
        np.broadcast_to(array, like.shape) for array, like in zip(inputs, INPUTS, strict=True)
    ]
    assert_gradients(gradients, spread, COTANGENTS, is_causal=True)


def test_grad_of_vmap_with_shared_keys(attend):
    query, key, value = INPUTS
    gradients = pull_back(jax.vmap(attend, (0, None, None)))(query, key[0], value[0], COTANGENTS)
    each = pull_back(attend)(query, key[[0, 0, 0]], value[[0, 0, 0]], COTANGENTS)
    assert_same(gradients, (each[0], each[1].sum(0), each[2].sum(0)))


def test_jacrev(attend):
    """The output is not rounded, since the gradients would inherit that error."""
    attend = functools.partial(attend, out_dtype=jnp.float32)
    query, key, value = attention_inputs((), 3, 4, (2, 1), (8, 8), jnp.float16)
    wide = [array.astype(np.float32) for array in (query, key, value)]
    exact = jax.jacfwd(functools.partial(attend, implementation="xla"), (0, 1, 2))(*wide)
    jacobians = jax.jacrev(attend, (0, 1, 2))(query, key, value)
    assert_same(jacobians, jax.tree.map(lambda array: array.astype(jnp.float16), exact))


def test_jacrev_of_a_rounded_output(attend):
    inputs = attention_inputs((), 3, 4, (2, 1), (8, 8), jnp.float16)
    out, pull = jax.vjp(lambda *inputs: attend(*inputs)[0], *inputs)
    jacobians = jax.jacrev(lambda *inputs: attend(*inputs)[0].ravel(), (0, 1, 2))(*inputs)
    units = np.eye(out.size, dtype=out.dtype).reshape(-1, *out.shape)
    assert_same(jacobians, loop(pull, [0])(units))


@pytest.mark.parametrize("saved", [None, (), (RESIDUAL_NAME,)], ids=str)
def test_scan_over_layers(attend, saved):
    def layer(query, key_and_value):
        return attend(query, *key_and_value)[0], None

    if saved is not None:
        layer = jax.checkpoint(layer, policy=jax.checkpoint_policies.save_only_these_names(*saved))

    def scanned(query, keys, values):
        return jax.lax.scan(layer, query, (keys, values))[0]

    def unrolled(query, keys, values):
        for key, value in zip(keys, values, strict=True):
            query = attend(query, key, value)[0]
        return query

    arguments = INPUTS[0][0], *INPUTS[1:], COTANGENTS[0][0]
    assert_same(pull_back(scanned)(*arguments), pull_back(unrolled)(*arguments))


def test_xla_has_every_mode_and_order():
    inputs = attention_inputs((), 5, 1100, (2, 1), (4, 4), np.float64)
    attend = functools.partial(
        dot_product_attention, key_value_seq_lengths=555, implementation="xla"
    )
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        check_grads(jax.jit(attend), inputs, order=2)


def test_the_xla_gradient_is_linear_in_memory():
    def scratch_bytes(tokens, implementation):
        array = jax.ShapeDtypeStruct((1, tokens, 2, 64), jnp.bfloat16)
        step = pull_back(functools.partial(dot_product_attention, implementation=implementation))
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.jit(step).lower(*[array] * 4).compile().memory_analysis().temp_size_in_bytes

    for implementation in ("xla", None):
        assert scratch_bytes(2**17, implementation) <= 8.1 * scratch_bytes(2**14, implementation)


def forward_mode(implementation):
    attend = functools.partial(dot_product_attention, implementation=implementation)
    return jax.jit(
        lambda query, key, value: jax.jvp(attend, (query, key, value), (query, value, key))
    )


@needs_kernels
@pytest.mark.usefixtures("fresh_warnings")
def test_forward_mode_uses_the_kernels_on_a_gpu_only():
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(forward_mode(None)(*INPUTS), forward_mode("xla")(*INPUTS))
    text = forward_mode(None).trace(*INPUTS).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jax_fmha_forward") == 2


@needs_kernels
@pytest.mark.usefixtures("fresh_warnings")
def test_other_tangents_use_xla_or_say_to():
    def lower(implementation):
        def attend(sinks):
            return dot_product_attention(*INPUTS, sinks=sinks, implementation=implementation)

        sinks = jnp.zeros(INPUTS[0].shape[-2])
        program = jax.jit(lambda sinks: jax.jvp(attend, (sinks,), (sinks + 1,)))
        program.trace(sinks).lower(lowering_platforms=("cuda",))

    with pytest.warns(FallbackWarning, match="sinks has a tangent"):
        lower(None)
    with pytest.raises(ValueError, match=r"sinks has a tangent.*implementation='xla'"):
        lower("cuda")


def train(implementation, steps=200):
    """A two-layer transformer learns to repeat the first half of a sequence. Returns its losses."""
    vocabulary, width, half = 32, 128, 80
    shapes = {"in": (vocabulary, width), "place": (2 * half, width), "out": (width, vocabulary)}
    shapes |= {"qkv": (2, width, 3, 2, 64), "mix": (2, 2, 64, width), "mlp": (2, width, width)}
    weights = {
        name: normal(shape, np.float32, seed=len(shape) + seed, spread=0.08)
        for seed, (name, shape) in enumerate(shapes.items())
    }

    def loss_of(weights, tokens):
        x = weights["in"][tokens] + weights["place"]
        for qkv, mix, mlp in zip(weights["qkv"], weights["mix"], weights["mlp"], strict=True):
            inputs = jnp.einsum("btw,wpnd->pbtnd", jax.nn.standardize(x), qkv).astype(jnp.bfloat16)
            out = dot_product_attention(*inputs, is_causal=True, implementation=implementation)
            x += jnp.einsum("btnd,ndw->btw", out, mix)
            x += jax.nn.gelu(jax.nn.standardize(x) @ mlp)
        log_probabilities = jax.nn.log_softmax(x[:, half - 1 : -1] @ weights["out"])
        return -jnp.take_along_axis(log_probabilities, tokens[:, half:, None], -1).mean()

    def adam_step(state, batch):
        (weights, means, squares), (tokens, rate) = state, batch
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens)
        means = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, means, gradients)
        squares = jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new**2, squares, gradients)
        weights = jax.tree.map(
            lambda weight, mean, square: weight - rate * mean / (jnp.sqrt(square) + 1e-6),
            *(weights, means, squares),
        )
        return (weights, means, squares), loss

    batches = np.tile(np.random.default_rng(0).integers(vocabulary, size=(steps, 32, half)), 2)
    # Without momentum and warm-up, training is chaotic: any change of rounding moves the curve.
    rates = 1e-3 * np.minimum(np.arange(1, steps + 1) / 30, 1)
    zeros = jax.tree.map(np.zeros_like, weights)
    run = jax.jit(lambda state: jax.lax.scan(adam_step, state, (batches, rates))[1])
    return np.asarray(run((weights, zeros, zeros)))


@pytest.mark.gpu
def test_a_transformer_learns_alike_on_both_implementations():
    with_kernels, with_xla = train("cuda"), train("xla")
    assert with_kernels[-1] < 0.5 * with_kernels[0]
    np.testing.assert_allclose(with_kernels, with_xla, atol=0.01)
