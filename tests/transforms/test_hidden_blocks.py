"""Plain JAX skips hidden blocks. Blocks are tiny here, so that short sequences have many."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

from jax_fmha import dot_product_attention, ragged_attention
from jax_fmha._xla import attention
from tests.support import gpu_compiler
from tests.support.batches import Batch
from tests.support.forms import check_ragged
from tests.support.inputs import attention_inputs, cotangents_for, normal
from tests.support.meshes import AUTO, BATCH_AND_HEADS, EXPLICIT, place, use_mesh
from tests.support.options import check, random_runs
from tests.support.reference import assert_gradients

# No other test has these sizes, and so none shares a traced program with these.
TOKENS, SIZES = 155, (6, 6)
IDS = random_runs((2, TOKENS), 9)
attend = functools.partial(dot_product_attention, implementation="xla")


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_TOKENS", 8)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def _nearness(table, score, b, h, q, kv):
    return score + table[h, jnp.abs(q - kv) % 5]


STARTS = np.arange(TOKENS)[::-1] - 20
CASES = {
    "window": {
        "local_window_size": (11, 3),
        "first_query_position": np.int32([-30, 17]),
        "global_keys": np.int32([10, 0]),
        "sinks": np.float32([1, -200, 0, 3]),
        "query_seq_lengths": np.int32([TOKENS, 90]),
    },
    "segments": {
        "segment_ids": np.where(np.arange(TOKENS) % 70 == 3, 1, IDS),
        "is_causal": True,
        "bias": normal((4, 1, TOKENS), np.float32),
        "dropout_rate": 0.2,
        "dropout_rng": jax.random.key(0),
    },
    "ranges": {
        "key_ranges": (STARTS, STARTS + 12),
        "score_mod": jax.tree_util.Partial(_nearness, jnp.asarray(normal((4, 5), np.float32))),
    },
    "a bias for all pairs": {"segment_ids": IDS, "bias": normal((TOKENS, TOKENS), np.float32)},
}


@pytest.mark.parametrize("name", CASES)
def test_dense_calls(name):
    check("xla", attention_inputs((2,), TOKENS, sizes=SIZES), **CASES[name])


def test_a_ragged_batch_with_a_spoilt_sequence():
    lengths = [(20, 20), (1, 70), (0, 0), (60, 65), (30, 0), (0, 40), (9, 9), (25, 3)]
    batch = Batch(lengths, sizes=SIZES, spare=30)
    batch.spoil(6)
    check_ragged(None, batch, is_causal=True, local_window_size=(30, 0), global_keys=2)


def test_every_mode_and_order():
    def in_segments(inputs):
        return attend(inputs, inputs, inputs, segment_ids=IDS[0])

    gradient = jax.jit(jax.grad(lambda inputs: (in_segments(inputs) ** 2).sum()))
    with jax.enable_x64(True):
        check_grads(gradient, (normal((TOKENS, 1, 3), np.float64),), order=1, eps=1e-5)


def test_vmap_of_a_gradient_through_a_branch():
    """The number of chunks crosses from one branch to another there, and so vmap maps it."""
    inputs = attention_inputs((2,), TOKENS, sizes=SIZES)
    cotangents = cotangents_for(*inputs)

    def in_branch(*arrays):
        zeros = tuple(np.zeros_like(each[0]) for each in cotangents)
        return jax.lax.cond(arrays[3][0] > -99, in_segments, lambda *_: zeros, *arrays)

    gradients = jax.jit(jax.vmap(gradients_of(in_branch)))(*inputs, IDS, *cotangents)
    assert_gradients(gradients, inputs, cotangents, segment_ids=IDS, local_window_size=20)


FORMS = {
    "window": lambda x, ids, _: attend(x, x, x, local_window_size=9, first_query_position=ids[0]),
    "segments": lambda x, ids, _: attend(x, x, x, segment_ids=ids),
    "ragged": lambda x, _, offsets: ragged_attention(x, x, x, offsets, implementation="xla"),
}


@pytest.mark.parametrize("form", FORMS)
def test_ten_times_the_tokens_take_ten_times_the_steps(monkeypatch, form):
    """Under vmap, and in both passes. Steps over hidden blocks count too."""
    steps, only_if = [], attention._only_if

    def count(condition):
        steps.append(condition)
        return condition

    def counted(condition, *rest):
        return only_if(jax.pure_callback(count, jax.typeof(condition), condition), *rest)

    def steps_for(tokens):
        steps.clear()
        ids = np.arange(tokens, dtype=np.int32) // np.int32([[10], [13]])
        offsets = np.int32([np.searchsorted(each, np.arange(tokens)) for each in ids])
        gradient = jax.grad(lambda x: jax.vmap(FORMS[form])(x, ids, offsets).sum())
        jax.block_until_ready(jax.jit(gradient)(normal((2, tokens, 1, 5), np.float32)))
        return len(steps)

    monkeypatch.setattr(attention, "_only_if", counted)
    assert 0 < steps_for(1600) <= 10.5 * steps_for(160)


def gradients_of(function):
    def gradients(query, key, value, ids, *cotangents):
        return jax.vjp(lambda *inputs: function(*inputs, ids), query, key, value)[1](cotangents)

    return gradients


def in_segments(query, key, value, ids):
    return attend(query, key, value, segment_ids=ids, local_window_size=20, return_lse=True)


SPECS = (*[BATCH_AND_HEADS] * 3, P("data"), *[BATCH_AND_HEADS] * 2)
ON_MESHES = {
    "auto": (AUTO, lambda: in_segments),
    "explicit": (EXPLICIT, lambda: in_segments),
    "vmap": (EXPLICIT, lambda: jax.vmap(in_segments)),
    "manual": (AUTO, lambda: jax.shard_map(in_segments, in_specs=SPECS[:4], out_specs=SPECS[0])),
}


@pytest.mark.parametrize("name", ON_MESHES)
def test_a_mesh_gets_no_collective(name):
    inputs = attention_inputs((2,), TOKENS, heads=(4, 4), sizes=SIZES)
    cotangents, (kind, function) = cotangents_for(*inputs), ON_MESHES[name]
    with use_mesh((kind, kind)):
        placed = place((*inputs, IDS, *cotangents), SPECS)
        compiled = jax.jit(gradients_of(function())).lower(*placed).compile()
        gradients = compiled(*placed)
    assert not [each for each in gpu_compiler.COLLECTIVES if each in compiled.as_text()]
    assert_gradients(gradients, inputs, cotangents, segment_ids=IDS, local_window_size=20)
