"""Forward mode and derivatives of any order, against a naive formula in float64."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jax_fmha import FallbackWarning, dot_product_attention, ragged_attention
from jax_fmha._jax.operation import Operation
from jax_fmha.flax import attention_fn
from tests.support.forms import attend_packed, ring_under_vmap, whole_ring
from tests.support.inputs import attention_inputs, normal
from tests.support.meshes import AUTO, BATCH_AND_HEADS, EXPLICIT, place, use_mesh
from tests.support.programs import needs_kernels
from tests.support.reference import distance

TOKENS = 16
SINKS = np.float32([0.5, -1, 2, 0, 1, 0, -np.inf, 1])


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def as_on_a_gpu(emulated, emulator, monkeypatch, fresh_warnings):
    """The default takes the emulated kernels where it can, and plain JAX for the rest."""
    decide = Operation._uses_kernels
    monkeypatch.setattr(Operation, "_uses_kernels", lambda *given: decide(*given[:-1], "cuda"))
    emulator(num_sms=4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        yield
    jax.clear_caches()


def inputs_in(dtype):
    return attention_inputs((2,), TOKENS, heads=(8, 4), sizes=(8, 8), dtype=dtype)


def naive(query, key, value, bias=0, sinks=None, alibi_slopes=None, scale=8**-0.5, mask=True):
    key, value = (jnp.repeat(each, query.shape[-2] // key.shape[-2], -2) for each in (key, value))
    logits = jnp.einsum("btnd,bsnd->bnts", query, key) * scale + bias
    distances = np.arange(TOKENS)[:, None] - np.arange(TOKENS)
    if alibi_slopes is not None:
        logits -= alibi_slopes[:, None, None] * distances
    probs = jnp.exp(logits) * (mask & (distances >= 0))
    total = probs.sum(-1) + (0 if sinks is None else jnp.exp(sinks)[:, None])
    return jnp.einsum("bnts,bsnd->btnd", probs / total[..., None], value), jnp.log(total).mT


def causal(function, **options):
    return functools.partial(function, is_causal=True, return_lse=True, **options)


def ragged(*inputs, **options):
    rows = (jax.lax.collapse(each, 0, 2) for each in inputs)
    results = ragged_attention(*rows, np.arange(3) * TOKENS, **options)
    return tuple(each.reshape(2, TOKENS, *each.shape[1:]) for each in results)


def ring_over(axis, shards):
    spec = P(None, axis)
    spread = functools.partial(jax.shard_map, in_specs=spec, out_specs=spec, axis_names={axis})
    return whole_ring(spread, shards, "zigzag", axis)


dense = causal(dot_product_attention)
ring = causal(whole_ring(functools.partial(ring_under_vmap, shards=2), 2, "zigzag"))


def direction(arrays):
    """The same in every dtype."""
    return jax.tree.map(lambda x: normal(x.shape, np.float16, seed=x.size).astype(x.dtype), arrays)


def total(results):
    return sum(jnp.hypot(each.astype(float) - 1, 2).sum() for each in jax.tree.leaves(results))


def forward(function):
    return lambda *inputs: jax.jvp(function, inputs, direction(inputs))


def reverse(function):
    return lambda *inputs: jax.grad(lambda inputs: total(function(*inputs)))(inputs)


def consistency(function):
    """The gradient of a loss like MeanFlow's, whose target holds the model's own tangent."""

    def loss(*inputs):
        results, changes = forward(function)(*inputs)
        return jax.tree.map(
            lambda one, other: one + other / 8, results, jax.lax.stop_gradient(changes)
        )

    return reverse(loss)


ORDERS = {
    "forward": forward,
    "consistency": consistency,
    "forward-forward": lambda function: forward(forward(function)),
    "forward-reverse": lambda function: forward(reverse(function)),
    "reverse-forward": lambda function: reverse(forward(function)),
    "reverse-reverse": lambda function: reverse(reverse(function)),
    "third": lambda function: reverse(reverse(reverse(function))),
}


def check(transform, function, inputs, reference=naive):
    actual = jax.jit(transform(function))(*inputs)
    with jax.enable_x64(True), jax.set_mesh(None):
        wide = jax.tree.map(lambda each: np.asarray(each).astype(np.float64), inputs)
        exact = jax.tree.map(np.asarray, jax.jit(transform(reference))(*wide))
    allowed = 8 * np.finfo(np.float16).eps if inputs[0].dtype == np.float16 else 2e-5
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(exact), strict=True):
        assert one.shape == other.shape
        assert distance(one, other) <= allowed * distance(other)


@pytest.mark.parametrize("order", ["forward-forward", "forward-reverse", "third"])
def test_in_plain_jax(order):
    check(ORDERS[order], dense, inputs_in(np.float32))


@pytest.mark.parametrize("order", ["consistency", "reverse-forward", "reverse-reverse"])
def test_beside_the_kernels(as_on_a_gpu, order):
    check(ORDERS[order], dense, inputs_in(np.float16))


@pytest.mark.parametrize("order", ["forward", "consistency"])
def test_a_ring_beside_the_kernels(as_on_a_gpu, order):
    check(ORDERS[order], ring, inputs_in(np.float16))


def through_flax(*inputs, **options):
    out = attention_fn(*inputs, is_causal=True)
    return out, dot_product_attention(*inputs, **options)[1]


@pytest.mark.parametrize(
    ("function", "order"),
    [
        (ragged, "reverse-reverse"),
        (functools.partial(attend_packed, "grouped"), "reverse-forward"),
        (through_flax, "consistency"),
    ],
    ids=["ragged", "packed", "flax"],
)
def test_other_forms(function, order):
    check(ORDERS[order], causal(function), inputs_in(np.float32))


@pytest.mark.parametrize(
    ("function", "order"),
    [(dense, "reverse-reverse"), (ring, "forward"), (ring, "reverse-reverse")],
    ids=["dense", "ring-forward", "ring-reverse"],
)
def test_learned_options(function, order):
    options = {"scale": np.float32(0.3), "alibi_slopes": np.linspace(0, 1, 8, dtype=np.float32)}
    options["sinks"] = SINKS
    if function is dense:
        options["bias"] = normal((1, 8, TOKENS, TOKENS), np.float32)

    def by_options(attend):
        return ORDERS[order](lambda query, key, value, own: attend(query, key, value, **own))

    check(by_options, function, (*inputs_in(np.float32), options))


def test_the_hessian_by_a_table_that_score_mod_reads():
    def hessian(attend):
        return jax.hessian(lambda table, *inputs: total(attend(table, *inputs)))

    check(
        hessian,
        lambda table, *inputs: dense(*inputs, score_mod=lambda s, b, h, q, kv: s + table[kv]),
        (normal(TOKENS, np.float32), *inputs_in(np.float32)),
        lambda table, *inputs: naive(*inputs, bias=table),
    )


def in_layers(attend):
    """Two of them, in a scan and under checkpoint."""

    def model(query, key, value):
        layer = jax.checkpoint(lambda query, _: attend(query, key, value))
        return jax.lax.scan(layer, query, length=2)

    return model


@pytest.mark.parametrize("function", [dense, ring], ids=["dense", "ring"])
def test_in_a_scan_under_checkpoint(function):
    check(lambda each: forward(reverse(in_layers(each))), function, inputs_in(np.float32))


def test_under_vmap_with_shared_keys():
    query, key, value = inputs_in(np.float32)

    def transform(attend):
        return reverse(jax.vmap(reverse(attend), (0, None, None)))

    check(transform, dense, (np.stack([query, -query, query / 2]), key, value))


@pytest.mark.parametrize("types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT)], ids=["auto", "explicit"])
def test_on_a_mesh(types):
    def transform(attend):
        return reverse(reverse(lambda *inputs: attend(*inputs[:3], sinks=inputs[3])))

    with use_mesh(types):
        inputs = place((*inputs_in(np.float32), SINKS), [BATCH_AND_HEADS] * 3 + [P()])
        check(transform, dense, inputs)


def test_a_ring_under_shard_map():
    with use_mesh((AUTO, AUTO)):
        check(ORDERS["reverse-forward"], causal(ring_over("model", 4)), inputs_in(np.float32))


@pytest.mark.parametrize(
    ("function", "order"), [(dense, "third"), (ring, "reverse-reverse")], ids=["dense", "ring"]
)
def test_memory_is_linear(function, order):
    tokens = 2**18
    array = jax.ShapeDtypeStruct((1, tokens, 1, 64), jnp.float32)
    program = jax.jit(ORDERS[order](function)).lower(*[array] * 3).compile()
    # Twenty arrays of one block of queries by all keys. A dK for each block would be 32.
    assert program.memory_analysis().temp_size_in_bytes < 20 * 4 * 512 * tokens


def for_a_gpu(function):
    """The program, and the reasons of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        traced = jax.jit(function).trace(*inputs_in(np.float16))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return text, [str(each.message) for each in caught if each.category is FallbackWarning]


@needs_kernels
@pytest.mark.usefixtures("fresh_warnings")
@pytest.mark.parametrize(
    ("function", "forward_calls"),
    # The tangent is one more call, and for a ring's part two. Its last shift is outside its loop.
    [(dense, 1 + 1), (in_layers(dense), 2 + 1), (ring, 2 * (1 + 2))],
    ids=["dense", "layers", "ring"],
)
def test_stop_gradient_leaves_no_second_derivative(function, forward_calls):
    text, reasons = for_a_gpu(consistency(function))
    assert not any("second derivatives" in reason for reason in reasons)
    plain, _ = for_a_gpu(reverse(function))
    assert text.count("@jax_fmha_forward") == forward_calls
    assert text.count("@jax_fmha_backward") == plain.count("@jax_fmha_backward") > 0


@needs_kernels
@pytest.mark.usefixtures("fresh_warnings")
def test_a_jvp_under_stop_gradient_runs_on_the_kernels():
    for function in (dense, ring):
        for implementation in (None, "cuda"):
            attend = functools.partial(function, implementation=implementation)
            text, reasons = for_a_gpu(consistency(attend))
            assert not reasons
            assert "dot_general" not in text


@needs_kernels
@pytest.mark.usefixtures("fresh_warnings")
def test_second_derivatives_warn_on_a_gpu_or_say_to_use_xla():
    _, reasons = for_a_gpu(reverse(reverse(dense)))
    assert len(reasons) == 1
    assert "second derivatives" in reasons[0]
    with pytest.raises(ValueError, match=r"second derivatives.*implementation='xla'"):
        for_a_gpu(reverse(reverse(functools.partial(dense, implementation="cuda"))))
