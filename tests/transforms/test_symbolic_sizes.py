"""One exported program serves every batch size and token count."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.tree_util import Partial

import jax_fmha
from jax_fmha import dot_product_attention, paged_attention, ragged_attention
from jax_fmha.flax import MultiHeadAttention
from tests.support import gpu_compiler
from tests.support.batches import Batch
from tests.support.forms import attend_packed, ring_under_vmap, whole_ring
from tests.support.inputs import attention_inputs, cotangents_for, normal, states
from tests.support.meshes import AUTO, BATCH_AND_HEADS, EXPLICIT
from tests.support.options import random_mask, random_ranges, random_runs
from tests.support.programs import assert_same, needs_kernels
from tests.support.reference import (
    LEARNED,
    Naive,
    assert_as_accurate,
    assert_attention,
    assert_gradients,
    assert_merged,
)

SIZES = (16, 16)
DENSE = "b, t, ...", "b, s, ...", "b, s, ..."
SHAPES = {
    "bias": "1, _, t, s",
    "mask": "b, 1, t, s",
    "segment_ids": ("b, t", "b, s"),
    "key_ranges": "b, t",
    **dict.fromkeys(["query_seq_lengths", "key_value_seq_lengths", "first_query_position"], "b"),
}
# In plain JAX these are dense calls.
ONLY_KERNELS = pytest.mark.parametrize("implementation", ["cuda"], indirect=True)


@pytest.fixture(params=["xla", "cuda"])
def implementation(request):
    """The handlers choose the family of kernels from the same program."""
    if request.param == "cuda":
        request.getfixturevalue("emulated")
    with jax.default_device(jax.devices("cpu")[0]):
        yield request.param


def export(function, platform):
    checks = jax_fmha.EXPORT_DISABLED_CHECKS
    return jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=checks)


def exported(function, arguments, shapes, platform="cpu"):
    return export(function, platform)(*jax.export.symbolic_args_specs(arguments, shapes))


def at_each_size(function, cases, shapes):
    program = exported(function, cases[0], shapes)
    return [(jax.jit(program.call)(*case), case) for case in cases]


def both_passes(function, **constants):
    def step(inputs, cotangents, arrays):
        def attend(inputs, learned):
            return function(*inputs, return_lse=True, **constants, **arrays | learned)

        learned = {name: arrays[name] for name in LEARNED if name in arrays}
        results, pull_back = jax.vjp(attend, inputs, learned)
        return results, *pull_back(cotangents)

    return step


def check_dense(implementation, sizes, arrays_for, function=dot_product_attention, **constants):
    cases = []
    for batch, queries, keys in sizes:
        inputs = attention_inputs((batch,), queries, keys, (2, 1), SIZES)
        cases.append((inputs, cotangents_for(*inputs), arrays_for(batch, queries, keys)))
    shapes = DENSE, DENSE[0], {name: SHAPES.get(name) for name in cases[0][2]}
    step = both_passes(function, implementation=implementation, **constants)
    for (results, gradients, learned), (inputs, cotangents, arrays) in at_each_size(
        step, cases, shapes
    ):
        assert_attention(results, *inputs, **constants, **arrays)
        assert_gradients(gradients, inputs, cotangents, learned, **constants, **arrays)


def test_dense(implementation):
    """With split-KV and without, and with dK and dV in one part and in several."""
    sizes = [(1, 1, 1), (1, 2, 1100), (3, 530, 70), (1, 300, 5)]
    check_dense(implementation, sizes, lambda *_: {}, is_causal=True, first_query_position=3)


def test_masks(implementation):
    def arrays_for(batch, queries, keys):
        return {
            "query_seq_lengths": np.full(batch, queries - 1, np.int32),
            "key_value_seq_lengths": np.full(batch, keys - 2, np.int32),
            "first_query_position": np.arange(batch, dtype=np.int32),
            "segment_ids": (random_runs((batch, queries), 2), random_runs((batch, keys), 2)),
            "key_ranges": tuple(map(np.int32, random_ranges((batch, queries), keys))),
            "global_keys": np.int32(2),
            "mask": random_mask((batch, 1, queries, keys)),
        }

    sizes = [(1, 5, 9), (2, 130, 600)]
    check_dense(implementation, sizes, arrays_for, local_window_size=(2**40, 400))


def test_options_of_scores(implementation):
    def arrays_for(batch, queries, keys):
        return {
            "bias": normal((1, 2, queries, keys), np.float32),
            "alibi_slopes": np.float32([0.1, 0.02]),
            "sinks": np.float32([1, -1]),
        }

    options = {"logits_soft_cap": 5.0, "dropout_rate": 0.25, "dropout_rng": jax.random.key(1)}
    check_dense(implementation, [(2, 1, 33), (3, 70, 140)], arrays_for, **options)


@ONLY_KERNELS
def test_packed(implementation):
    function = functools.partial(attend_packed, "key_value")
    check_dense(implementation, [(1, 3, 40), (2, 70, 9)], lambda *_: {}, function)


@ONLY_KERNELS
def test_a_ring(implementation):
    ring = whole_ring(functools.partial(ring_under_vmap, shards=3), 3, "zigzag")
    inputs = [
        attention_inputs((batch,), tokens, None, (2, 1), SIZES)
        for batch, tokens in [(1, 6), (2, 60)]
    ]
    cases = [(each, cotangents_for(*each), {}) for each in inputs]
    step = both_passes(ring, local_window_size=(2, 0), implementation=implementation)
    for (results, gradients, _), case in at_each_size(step, cases, ("b, 6 * t, ...",) * 2 + ({},)):
        assert_attention(results, *case[0], local_window_size=(2, 0))
        assert_gradients(gradients, *case[:2], local_window_size=(2, 0))


def test_functions_of_arrays_with_symbolic_shapes(implementation):
    def options_for(ids, gates):
        return {
            "mask_mod": Partial(
                lambda ids, b, h, q, kv: (ids[b, q] == ids[b, kv]) & (q >= kv), ids
            ),
            "score_mod": Partial(
                lambda gates, s, b, h, q, kv: s * gates[b, kv] + (q - kv) / 64, gates
            ),
        }

    def step(inputs, cotangents, ids, gates):
        def attend(inputs, gates):
            options = options_for(ids, gates)
            return dot_product_attention(
                *inputs, return_lse=True, implementation=implementation, **options
            )

        results, pull_back = jax.vjp(attend, inputs, gates)
        return results, *pull_back(cotangents)

    cases = []
    for shape in [(1, 20), (2, 150)]:
        inputs = attention_inputs(shape[:1], shape[1], heads=(2, 1), sizes=SIZES)
        arrays = random_runs(shape, 3), normal(shape, np.float32)
        cases.append((inputs, cotangents_for(*inputs), *arrays))
    for (results, gradients, of_gates), case in at_each_size(step, cases, "b, t, ..."):
        inputs, cotangents, *arrays = case
        options = options_for(*arrays)
        assert_attention(results, *inputs, **options)
        assert_gradients(gradients, inputs, cotangents, **options)
        naive = [Naive(*inputs, **options, **each) for each in ({}, {"recipe": inputs[0].dtype})]
        (exact,), (peer,) = (each.captured_gradients(*cotangents) for each in naive)
        assert_as_accurate("the gradient of gates", of_gates, exact, peer, inputs[0].dtype)


BATCHES = [[(3, 3)], [(1, 700), (0, 4), (70, 90), (5, 0)]]


def test_ragged(implementation):
    batches = [Batch(lengths, (2, 1), SIZES, spare=2) for lengths in BATCHES]
    cases = [
        (
            each.ragged()[:3],
            cotangents_for(*each.ragged()[:3]),
            {"query_offsets": each.query_offsets, "key_value_offsets": each.key_offsets},
        )
        for each in batches
    ]
    step = both_passes(ragged_attention, is_causal=True, implementation=implementation)
    shapes = ("t, ...", "s, ...", "s, ..."), "t, ...", "b + 1"
    for batch, ((results, gradients, _), case) in zip(
        batches, at_each_size(step, cases, shapes), strict=True
    ):
        batch.assert_attention(results, is_causal=True)
        batch.assert_gradients(gradients, case[1], is_causal=True)
    with pytest.raises(ValueError, match=r"query_offsets must have a symbolic shape like 'count"):
        exported(step, cases[0], (*shapes[:2], "n"))


@pytest.mark.parametrize("form", ["offsets", "decoding", "drafts"])
def test_paged(implementation, form):
    tokens = {"decoding": 1, "drafts": 3}.get(form)
    lengths = [[(tokens or own, keys) for own, keys in each] for each in BATCHES]
    batches = [Batch(each, (2, 1), SIZES) for each in lengths]
    cases = []
    for batch in batches:
        query, arrays = batch.query, {}
        if form == "offsets":
            arrays = {"query_offsets": batch.query_offsets}
        elif form == "drafts":
            query = query.reshape(-1, tokens, *query.shape[1:])
            arrays = {"mask": random_mask((len(query), tokens, tokens))}
        cases.append((query, *batch.paged(16), arrays))

    def attend(*arguments):
        *arrays, options = arguments
        return paged_attention(*arrays, return_lse=True, implementation=implementation, **options)

    rows, options = ("t, ...", "b + 1") if form == "offsets" else ("b, ...", "b, ...")
    shapes = rows, "p, ...", "p, ...", "b, m", "b", options
    for batch, (results, case) in zip(batches, at_each_size(attend, cases, shapes), strict=True):
        mask = {"mask": case[-1]["mask"]} if form == "drafts" else {}
        batch.assert_attention(results, is_causal=True, **mask)


def test_writing_pages():
    def case(sequences):
        table = np.arange(2 * sequences, dtype=np.int32).reshape(sequences, 2)
        tokens = normal((sequences, 3, 1, 8))
        return np.zeros((2 * sequences, 4, 1, 8), tokens.dtype), tokens, table, table[:, 0] * 0 + 6

    shapes = "p, ...", "b, t, ...", "b, m", "b"
    for pool, (_, tokens, *_) in at_each_size(jax_fmha.write_pages, [case(1), case(3)], shapes):
        expected = np.pad(tokens, [(0, 0), (3, 2), (0, 0), (0, 0)])
        np.testing.assert_array_equal(pool.reshape(expected.shape), expected)


def test_merges(implementation):
    def merge(outs, lses, offsets):
        options = {"implementation": implementation}
        return (
            jax_fmha.merge_states(outs, lses, **options),
            jax_fmha.merge_states(outs, lses, offsets=offsets, **options),
        )

    cases = [
        (*states((2, 1, 2, 16)), np.int32([0, 2])),
        (*states((7, 5, 2, 16)), np.int32([0, 3, 4, 7])),
    ]
    shapes = "n, t, ...", "n, t, ...", "r + 1"
    for (whole, groups), (outs, lses, offsets) in at_each_size(merge, cases, shapes):
        assert_merged(whole, outs, lses)
        last = slice(*offsets[-2:])
        assert_merged([each[-1] for each in groups], outs[last], lses[last])


def test_eight_bits(implementation):
    def attend(query, key, value):
        narrow = [jax_fmha.quantize(each, jnp.float8_e4m3fn) for each in (query, value)]
        blocks = jax_fmha.quantize(key, jnp.float8_e4m3fn, block_size=128)
        return (
            dot_product_attention(narrow[0], blocks, narrow[1], implementation=implementation),
            jax_fmha.sage_attention(query, key, value, implementation=implementation),
        )

    cases = [attention_inputs((1,), 3, 5, (2, 1)), attention_inputs((2,), 70, 140, (2, 1))]
    for results, case in at_each_size(attend, cases, DENSE):
        assert_same(results, jax.jit(attend)(*case))


@ONLY_KERNELS
def test_flax(implementation):
    arguments = {"num_heads": 2, "in_features": 32, "dtype": jnp.float16, "decode": False}
    ours = MultiHeadAttention(**arguments, implementation=implementation, rngs=nnx.Rngs(0))
    theirs = nnx.MultiHeadAttention(**arguments | {"dtype": jnp.float32}, rngs=nnx.Rngs(0))

    def step(layer, x):
        out, pull_back = jax.vjp(lambda x: layer(x).astype(x.dtype), x)
        return [each.astype(jnp.float16) for each in (out, *pull_back(x))]

    cases = [(normal(shape, np.float32),) for shape in [(1, 3, 32), (2, 70, 32)]]
    for results, case in at_each_size(functools.partial(step, ours), cases, "b, t, _"):
        assert_same(results, step(theirs, *case))


def test_a_block_mask_has_fixed_lengths(implementation):
    def is_earlier(b, h, q, kv):
        return kv <= q

    block_mask = jax_fmha.create_block_mask(is_earlier, 40, 40)
    attend = functools.partial(
        dot_product_attention, block_mask=block_mask, return_lse=True, implementation=implementation
    )
    cases = [attention_inputs((batch,), 40, sizes=SIZES) for batch in (1, 3)]
    for results, case in at_each_size(attend, cases, "b, ..."):
        assert_attention(results, *case, is_causal=True)
    with pytest.raises(ValueError, match=r"block_mask was built for 40 queries.*mask_mod"):
        exported(attend, cases[0], DENSE)
    with pytest.raises(TypeError, match=r"q_len must be a fixed int.*mask_mod"):
        jax_fmha.create_block_mask(is_earlier, *jax.export.symbolic_shape("t, s"))


def train(*inputs):
    out, pull_back = jax.vjp(dot_product_attention, *inputs)
    return pull_back(out)


@needs_kernels
def test_auto_axes_partition_the_calls_and_explicit_ones_say_so():
    def program_on(mesh):
        inputs = (gpu_compiler.array(mesh, (4, 1024, 8, 64), BATCH_AND_HEADS),) * 3
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            symbolic = gpu_compiler.array(
                mesh, jax.export.symbolic_shape("2 * b, t, 8, 64"), BATCH_AND_HEADS
            )
            call = export(train, "cuda")(*[symbolic] * 3).call
        return gpu_compiler.Program(call, mesh, *inputs)

    program = program_on(gpu_compiler.mesh_of(AUTO))
    assert not program.has(*gpu_compiler.COLLECTIVES)
    assert [call[0][:2] for call in program.calls("backward")] == [(2, 2)]
    with pytest.raises(ValueError, match=r"symbolic shapes.*Explicit axes.*use Auto"):
        program_on(gpu_compiler.mesh_of(EXPLICIT))


@needs_kernels
@pytest.mark.parametrize(
    "sizes", [(1, 1, 8192), (1, 4096, 128), (64, 4096, 4096), (2**16, 1, 1024)]
)
def test_a_gpu_gets_one_call_for_each_pass_and_no_more_scratch(sizes):
    batch, queries, keys = sizes
    mesh = jax.sharding.Mesh(gpu_compiler.h100s()[:1], ("one",))
    shapes = (batch, queries, 4, 64), *[(batch, keys, 2, 64)] * 2
    inputs = [gpu_compiler.array(mesh, shape, jax.P()) for shape in shapes]
    fixed = gpu_compiler.Program(train, mesh, *inputs)
    program = gpu_compiler.Program(
        exported(train, tuple(inputs), DENSE, "cuda").call, mesh, *inputs
    )
    assert len(re.findall(r'target="jax_fmha', program.text)) == 2
    assert not program.has("conditional", "copy", "transpose")
    assert program.total_bytes <= fixed.total_bytes
