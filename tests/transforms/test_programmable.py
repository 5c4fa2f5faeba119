"""score_mod, mask_mod and block_mask under transformations, on meshes and in a ring."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

import jax_fmha
from jax_fmha import create_block_mask, dot_product_attention, paged_attention, sage_attention
from jax_fmha._xla.blocks import MaskLayout
from tests.support import gpu_compiler, transformations
from tests.support.forms import ring_under_vmap, whole_ring
from tests.support.inputs import attention_inputs, cotangents_for, normal
from tests.support.meshes import AUTO, BATCH_AND_HEADS, EXPLICIT, MESH_TYPES, place, use_mesh
from tests.support.programmable_cases import (
    DOCUMENTS,
    FUNCTIONS,
    HEADS,
    TABLE,
    TOKENS,
    assert_close,
    dense,
    in_document,
    relative,
    small_inputs,
    striped,
)
from tests.support.programmable_checks import as_array, both_passes, check
from tests.support.programs import assert_equals_loop, assert_same, needs_kernels


@pytest.mark.parametrize("transformation", transformations.ALL)
def test_transformations(implementation, transformation):
    function = transformations.through(transformation, dot_product_attention)
    check(implementation, small_inputs(), function, **FUNCTIONS)


@pytest.mark.parametrize(
    "transformation", [transformations.in_a_shard_map, transformations.exported]
)
def test_a_block_mask_through_transformations(implementation, transformation):
    mask_mod = Partial(in_document, jnp.asarray(DOCUMENTS))
    check(
        implementation,
        small_inputs(),
        transformations.through(transformation, dot_product_attention),
        block_mask=create_block_mask(mask_mod, TOKENS, TOKENS, batch=2, heads=HEADS),
        holds=as_array(mask_mod, TOKENS, TOKENS, 2, HEADS),
    )


@pytest.mark.parametrize("mapped", [(0, 1, 2), (3,), (4,), (0, 3)], ids=str)
def test_vmap_of_gradients(implementation, mapped):
    """Each example has its own gradient of the table, and counts b from 0."""

    def loss(query, key, value, table, ids):
        out = dot_product_attention(
            query,
            key,
            value,
            score_mod=Partial(relative, table),
            mask_mod=Partial(in_document, ids),
            implementation=implementation,
        )
        return (out.astype(jnp.float32) * normal(out.shape, np.float32)).sum()

    arguments = *small_inputs((2, 2)), np.stack([TABLE, -TABLE]), np.stack([DOCUMENTS] * 2)
    arguments[-1][1] //= 2
    assert_equals_loop(jax.jit(jax.grad(loss, (0, 3))), arguments, mapped)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_forward_mode(implementation):
    def attend(function, inputs, table):
        mask_mod = Partial(in_document, jnp.asarray(DOCUMENTS))
        return function(*inputs, score_mod=Partial(relative, table), mask_mod=mask_mod)

    @functools.partial(jax.jit, static_argnums=0)
    def tangents(function, point):
        direction = jax.tree.map(lambda each: normal(each.shape, each.dtype, seed=5), point)
        return jax.jvp(functools.partial(attend, function), point, direction)

    point = small_inputs(dtype=np.float32), TABLE
    ours = functools.partial(dot_product_attention, implementation=implementation)
    assert_close(tangents(ours, point), tangents(dense, point))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_of_a_function_that_is_nan_on_hidden_pairs(outer):
    inputs = small_inputs((1,), dtype=np.float32)

    def loss(function, distance, weights):
        def score_mod(score, b, h, q, k):
            return jnp.tanh(weights[0] * score) - jnp.sqrt(weights[1] * (distance(q - k) + 0.5))

        return (
            function(*inputs, score_mod=score_mod, mask_mod=lambda b, h, q, k: q >= k) ** 2
        ).sum()

    def hessian(*arguments):
        return jax.jit(outer(jax.grad(functools.partial(loss, *arguments))))(np.float32([1.5, 0.3]))

    ours = functools.partial(dot_product_attention, implementation="xla")
    assert_close(hessian(ours, lambda distance: distance), hessian(dense, jnp.abs), 1e-4)


def test_plain_jax_over_several_blocks():
    ids = np.int32([np.arange(600) // 250])
    functions = {"score_mod": Partial(relative, TABLE), "mask_mod": Partial(in_document, ids)}
    inputs = attention_inputs((1,), 530, 600, sizes=(8, 8))
    check("xla", inputs, first_query_position=70, with_nan=True, **functions)


def test_plain_jax_takes_memory_linear_in_the_tokens():
    def loss(query, gates):
        def score_mod(score, b, h, q, k):
            return score * jnp.cumsum(gates)[q] + gates[k]

        options = {"score_mod": score_mod, "mask_mod": striped, "implementation": "xla"}
        return dot_product_attention(query, query, query, **options).sum()

    tokens = 2**15
    types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((tokens, 1, 8), (tokens,)))
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens**2 // 16


def test_a_bias_that_is_the_same_for_all_keys(implementation):
    """Its gradient is not zero, as the function bends the logits after it."""
    bias = normal((2, 1, TOKENS, 1), np.float32, seed=3)
    bias[1, 0, 5] = -np.inf
    bend = Partial(lambda score, b, h, q, k: jnp.tanh(score))
    positions = np.int32([3, -4])
    check(implementation, small_inputs(), bias=bias, score_mod=bend, first_query_position=positions)


@MESH_TYPES
@pytest.mark.parametrize("key_heads", [2, 4])
def test_b_and_h_are_the_whole_arrays_on_a_mesh(on_cpu_devices, types, key_heads):
    def attend(*inputs, **options):
        specs = [BATCH_AND_HEADS, *[BATCH_AND_HEADS if key_heads == 4 else P("data")] * 2]
        sharded = map(constrained, inputs, specs)
        return dot_product_attention(*sharded, **options)

    def constrained(array, spec):
        explicit = P(*(name if name in mesh.explicit_axes else None for name in spec))
        automatic = P(*(name if name in mesh.auto_axes else None for name in spec))
        array = jax.sharding.reshard(array, explicit) if mesh.explicit_axes else array
        return jax.lax.with_sharding_constraint(array, automatic) if mesh.auto_axes else array

    def gathered(*inputs, **options):
        results = attend(*inputs, **options)
        return jax.sharding.reshard(results, P()) if mesh.explicit_axes else results

    inputs = small_inputs(heads=(HEADS, key_heads))
    cotangents = cotangents_for(*inputs)
    options = FUNCTIONS | {"implementation": on_cpu_devices, "reproducible": key_heads == 4}
    expected = both_passes(dot_product_attention, inputs, cotangents, **options)
    with use_mesh(types):
        mesh = jax.sharding.get_abstract_mesh()
        actual = both_passes(gathered, inputs, cotangents, **options)
    assert_same(actual, expected)


@MESH_TYPES
def test_sharded_block_masks_and_captured_arrays(on_cpu_devices, types):
    def closed_over(function, array):
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return Partial(function, array)
        return lambda *arguments: function(jax.sharding.reshard(array, P()), *arguments)

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=3)
    def step(query, key, value, table, ids):
        mask = create_block_mask(
            closed_over(in_document, ids), TOKENS, TOKENS, batch=2, heads=HEADS
        )
        out = dot_product_attention(
            query,
            key,
            value,
            score_mod=closed_over(relative, table),
            block_mask=mask,
            implementation=on_cpu_devices,
        )
        return (out.astype(jnp.float32) ** 2).sum()

    arrays = *small_inputs(heads=(HEADS, HEADS)), TABLE, DOCUMENTS
    expected = step(*arrays)
    with use_mesh(types):
        actual = step(*place(arrays, [*[BATCH_AND_HEADS] * 3, P("model"), P("data")]))
    assert_same(actual, expected)


def test_an_index_that_jax_refuses_on_an_explicit_axis_is_explained():
    with use_mesh((EXPLICIT, EXPLICIT)):
        ids = jax.device_put(DOCUMENTS, P("data"))
        with pytest.raises(TypeError, match=r"^mask_mod .* jax.sharding.reshard"):
            dot_product_attention(*small_inputs(), mask_mod=lambda b, h, q, k: ids[b][q] > 0)


def test_b_and_h_are_the_calls_in_a_shard_map(on_cpu_devices):
    def loss(first_head, query, key, value, table, ids):
        out = dot_product_attention(
            query,
            key,
            value,
            score_mod=lambda score, b, h, q, k: relative(table, score, b, first_head + h, q, k),
            mask_mod=lambda b, h, q, k: in_document(ids, b, first_head + h, q, k),
            implementation=on_cpu_devices,
        )
        return (out.astype(jnp.float32) ** 2).sum()

    def on_shard(*arrays):
        return jax.lax.psum(loss(jax.lax.axis_index("model"), *arrays), ("data", "model"))

    arrays = *small_inputs(heads=(HEADS, HEADS)), TABLE, DOCUMENTS
    expected = jax.jit(jax.grad(functools.partial(loss, 0), (0, 3)))(*arrays)
    with use_mesh((AUTO, AUTO)):
        specs = *[BATCH_AND_HEADS] * 3, P(), P("data")
        sharded = jax.shard_map(on_shard, in_specs=specs, out_specs=P())
        assert_same(jax.jit(jax.grad(sharded, (0, 3)))(*arrays), expected)


@needs_kernels
@pytest.mark.parametrize("updates", [True, False], ids=["update", "gradients"])
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_a_training_step_on_eight_gpus_sums_only_the_tables_gradient(axis_type, updates):
    def step(*learned):
        gradients = jax.grad(loss, (0, 1))(*learned)
        return jax.tree.map(jnp.subtract, learned, gradients) if updates else gradients

    def loss(inputs, table):
        options = {"score_mod": Partial(relative, table), "mask_mod": striped}
        out = dot_product_attention(*inputs, implementation="cuda", **options)
        return out.astype(jnp.float32).sum()

    mesh, tokens = gpu_compiler.mesh_of(axis_type), 2**15
    inputs = [gpu_compiler.array(mesh, (2, tokens, HEADS, 64), BATCH_AND_HEADS)] * 3
    table = gpu_compiler.array(mesh, TABLE.shape, P(), np.float32)
    program = gpu_compiler.Program(step, mesh, inputs, table)
    for operation in ("forward", "backward"):
        assert {math.prod(call[0]) for call in program.calls(operation)} == {tokens * 64}
    assert program.has(*gpu_compiler.COLLECTIVES) == ["all-reduce"]
    assert program.memory.temp_size_in_bytes < tokens**2 // 4


@needs_kernels
def test_a_mask_for_each_head_adds_little_memory_to_a_long_batch():
    """The batch shares the block lists, and a GQA group's heads do not each get dK and dV."""
    tokens = 2**17

    def temporary_bytes(block_mask):
        def loss(inputs, block_mask):
            out = dot_product_attention(*inputs, block_mask=block_mask, implementation="cuda")
            return out.astype(jnp.float32).sum()

        mesh = Mesh(np.array(gpu_compiler.h100s()[:1]), ("data",))
        inputs = [gpu_compiler.array(mesh, (4, tokens, heads, 128), P()) for heads in (32, 8, 8)]
        block_mask = jax.tree.map(
            lambda each: gpu_compiler.array(mesh, each.shape, P(), each.dtype), block_mask
        )
        program = gpu_compiler.Program(jax.grad(loss), mesh, inputs, block_mask)
        return program.memory.temp_size_in_bytes

    visible = jax.ShapeDtypeStruct((1, 32, tokens // 128, tokens // 128), bool)
    table_bytes = 4 * math.prod(visible.shape)
    block_mask = jax.eval_shape(jax_fmha.BlockMask.from_dense, visible)
    assert temporary_bytes(block_mask) < temporary_bytes(None) + 7 * table_bytes


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
@pytest.mark.parametrize("axis", ["shard_map", "vmap"])
def test_a_ring_counts_through_the_whole_sequence(on_cpu_devices, layout, axis):
    options = FUNCTIONS | {"is_causal": layout == "zigzag", "sinks": np.float32([2, 0, -1, 5])}
    if axis == "vmap":
        check(on_cpu_devices, small_inputs(), whole_ring(ring_under_vmap, 4, layout), **options)
        return
    mesh, spec = Mesh(jax.devices("cpu")[:4], ("ring",), (AUTO,)), P(None, "ring")
    spread = functools.partial(jax.shard_map, mesh=mesh, in_specs=spec, out_specs=spec)
    check(on_cpu_devices, small_inputs(), whole_ring(spread, 4, layout), **options)


@pytest.fixture
def room_for_two_blocks(monkeypatch):
    monkeypatch.setattr(MaskLayout, "capacity", property(lambda self: min(self.blocks, 2)))
    jax.clear_caches()
    yield
    jax.clear_caches()


def hides_a_corner(b, h, q, k):
    return (q >= 128) | (k >= 128) | (q > k)


ROUNDS = {
    "one": {"mask_mod": Partial(hides_a_corner)},
    "several": {"mask_mod": Partial(striped), "sinks": np.float32([3, 0, -np.inf, 6])},
    "with a table": {"mask_mod": Partial(striped), "score_mod": Partial(relative, TABLE)},
    "with options": {
        "mask_mod": Partial(striped),
        "scale": np.array(0.2, np.float32),
        "alibi_slopes": np.float32([0.1, 0.02, 0, -0.01]),
        "bias": normal((1, HEADS, 1, 260), np.float32),
        "query_seq_lengths": np.int32([190]),
    },
}


@pytest.mark.parametrize("name", ROUNDS)
def test_more_partial_blocks_than_there_is_room_for(kernels, room_for_two_blocks, name):
    check(kernels, attention_inputs((1,), 200, 260), **ROUNDS[name])


@pytest.mark.parametrize(
    "transformation", [transformations.in_a_shard_map, transformations.with_all_mapped]
)
def test_a_traced_block_mask_that_needs_rounds(implementation, room_for_two_blocks, transformation):
    def attend(*inputs, mask_mod, **options):
        mask = create_block_mask(mask_mod, 200, 260, first_query_position=60)
        return dot_product_attention(*inputs, block_mask=mask, **options)

    mask_mod = Partial(lambda ids, b, h, q, k: ids[q] == ids[k], np.arange(260, dtype=np.int32) % 3)
    function = transformations.through(transformation, attend)
    inputs = attention_inputs((1,), 200, 260)
    check(implementation, inputs, function, mask_mod=mask_mod, first_query_position=60)


def test_pages_in_rounds(kernels, room_for_two_blocks):
    query, key, value = attention_inputs((1,), 5, 640)
    options = {"mask_mod": striped, "sinks": np.float32([3, 0, -1, 6]), "return_lse": True}
    pools = (each.reshape(40, 16, *each.shape[2:]) for each in (key, value))
    actual = paged_attention(query, *pools, [range(40)], [640], implementation=kernels, **options)
    options |= {"is_causal": True, "first_query_position": 635, "implementation": "xla"}
    expected = dot_product_attention(query, key, value, **options)
    assert_same(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-3)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_sage_attention_stays_in_16_bits(implementation, name):
    function = jax.tree.map(jnp.asarray, FUNCTIONS[name])
    options = {name: function, "implementation": implementation}
    np.testing.assert_array_equal(
        sage_attention(*small_inputs(), **options),
        dot_product_attention(*small_inputs(), **options),
    )


def test_pages_refuse_derivatives_of_captured_arrays():
    query, *pools = small_inputs()

    def loss(table):
        score_mod = Partial(relative, table)
        return paged_attention(query, *pools, [[0], [1]], [TOKENS] * 2, score_mod=score_mod).sum()

    with pytest.raises(NotImplementedError, match="over pages cannot be differentiated"):
        jax.grad(loss)(TABLE)


def test_a_mask_may_read_what_is_being_differentiated():
    query, key, value = small_inputs()

    def loss(levels):
        narrow = map(jax_fmha.quantize, (key, value))
        out = dot_product_attention(query, *narrow, mask_mod=lambda b, h, q, k: levels[k] > 0)
        return out.astype(jnp.float32).sum() * 0 + levels.sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(normal(TOKENS, np.float32)), 1)


def test_eager_calls_compile_once_for_all_values(caplog):
    inputs = jax.tree.map(jnp.asarray, small_inputs(dtype=np.float32))

    def attend(function, table, ids):
        return function(
            *inputs,
            score_mod=lambda *arguments: relative(table, *arguments),
            mask_mod=lambda *arguments: in_document(ids, *arguments),
        )

    first, second = jax.tree.map(jnp.asarray, [(TABLE, DOCUMENTS), (-TABLE, DOCUMENTS // 2)])
    attend(dot_product_attention, *first)
    with jax.log_compiles():
        out = attend(dot_product_attention, *second)
    assert "Compiling" not in caplog.text
    assert_close(out, jax.jit(functools.partial(attend, dense))(*second))


BAD_FUNCTIONS = [
    ("score_mod", 3, TypeError, "must be a function of"),
    ("score_mod", striped, TypeError, r"must take \(score, b, h, q_idx, kv_idx\)"),
    ("score_mod", lambda s, b, h, q, k: None, TypeError, "must return a scalar"),
    ("score_mod", lambda s, b, h, q, k: (s, s), TypeError, "must return a scalar"),
    ("score_mod", lambda s, b, h, q, k: s + TABLE[0], ValueError, r"returns shape \(17,\)"),
    ("score_mod", lambda s, b, h, q, k: q > k, TypeError, "must return a real number"),
    ("score_mod", lambda s, b, h, q, k: s + TABLE[h, 0], TypeError, "jnp.asarray"),
    ("score_mod", lambda s, b, h, q, k: s * [1, 2, 3, 4][h], TypeError, "jnp.asarray"),
    ("score_mod", lambda s, b, h, q, k: s if q > k else 0, TypeError, "jnp.where"),
    ("score_mod", lambda s, b, h, q, k: math.exp(s), TypeError, "Python numbers"),
    ("mask_mod", DOCUMENTS, TypeError, "must be a function of"),
    ("mask_mod", lambda q, k: q > k, TypeError, r"must take \(b, h, q_idx, kv_idx\)"),
    ("mask_mod", lambda b, h, q, k: q - k, TypeError, "must return a boolean"),
    ("mask_mod", lambda b, h, q, k: jnp.arange(2) < q, ValueError, "must return a scalar"),
    ("mask_mod", lambda b, h, q, k: DOCUMENTS[0, q] == 0, TypeError, "jnp.asarray"),
    ("mask_mod", lambda b, h, q, k: 0 <= q - k < 5, TypeError, "chained comparisons"),
    ("block_mask", striped, TypeError, "must be a BlockMask"),
    ("mask", striped, TypeError, "pass it as mask_mod="),
]


@pytest.mark.parametrize(("name", "function", "error", "message"), BAD_FUNCTIONS)
def test_bad_arguments(name, function, error, message):
    with pytest.raises(error, match=f"^{name} .*{message}"):
        dot_product_attention(*small_inputs(), **{name: function})


def test_functions_may_return_python_numbers():
    query, key, value = small_inputs(heads=(2, 2), dtype=np.float32)
    out = dot_product_attention(query, key, value, score_mod=lambda *_: 0, mask_mod=lambda *_: True)
    assert_close(out, np.broadcast_to(value.mean(1, keepdims=True), out.shape))
