"""The indexer's arguments, and the indexer under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jax_fmha
from jax_fmha import Quantized, top_k_keys
from jax_fmha._ffi import custom_call, top_k_call
from tests.support import gpu_compiler
from tests.support.meshes import AUTO, EXPLICIT, MESH_TYPES, place, use_mesh
from tests.support.programs import needs_kernels
from tests.support.top_k import E4M3, page_table, paged_reference, powers, reference, whole_inputs

QUERY, KEY, WEIGHTS = whole_inputs((2, 3), (2, 40))
PAGED = {"page_table": [[0], [1]], "key_value_seq_lengths": [9, 40]}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": -1}, ValueError, "k must lie from 0"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"k": jnp.int32(2)}, TypeError, "k must be an int, and static"),
        ({"query": QUERY[0, 0]}, ValueError, r"query must have shape \[..., T, H, D\]"),
        ({"key": KEY[:1]}, ValueError, "key .* must have the batch axes of query"),
        ({"key": KEY[..., :8]}, ValueError, "key must have query's head size 16"),
        ({"key": KEY.astype(np.int8)}, TypeError, "key must be float8_e4m3fn"),
        ({"key": Quantized(KEY.astype(E4M3), np.ones((2, 40)))}, ValueError, "need block_size=1"),
        ({"key": jax_fmha.quantize(KEY, block_size=2)}, ValueError, "key.scale must be a scalar"),
        ({"weights": WEIGHTS[0]}, ValueError, "weights must have the shape of query"),
        ({"weights": WEIGHTS > 0}, TypeError, "weights must hold real numbers"),
        ({"is_causal": None}, TypeError, "is_causal must be True or False"),
        ({"first_query_position": [1, 2, 3]}, ValueError, "first_query_position must be a scalar"),
        ({"first_query_position": 0.5}, TypeError, "first_query_position must hold integers"),
        ({"key_value_seq_lengths": [41, 0]}, ValueError, "key_value_seq_lengths must lie from 0"),
        ({"query_offsets": [0, 1]}, ValueError, "query_offsets needs a page_table"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be"),
        ({"page_table": [[0], [1]]}, ValueError, "key_value_seq_lengths must be given"),
        (PAGED | {"page_table": [[0], [2]]}, ValueError, "page_table must name pages from 0 to 1"),
        (PAGED | {"first_query_position": 1}, ValueError, "first_query_position must be 0"),
        (PAGED | {"key": KEY[None]}, ValueError, r"key must have shape \[P, page, D\]"),
        (PAGED | {"query_offsets": [0, 1, 2]}, ValueError, "query must have 3 axes"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        top_k_keys(**{"query": QUERY, "key": KEY, "weights": WEIGHTS, "k": 2} | change)


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda array: array.astype(jnp.float32), "query must be float16"),
        (0, lambda array: array.astype(jnp.float16), "two different 16-bit types"),
        (1, lambda array: array[..., :8], "key has shape"),
        (2, lambda array: array[..., :1], "weights has shape"),
        (3, lambda array: array.astype(jnp.int16), "lengths has type"),
    ],
)
def test_the_handler_checks_again(emulated, monkeypatch, index, change, message):
    def spoiled(target, operands, *arguments, **attributes):
        operands[index] = operands[index]._replace(array=change(operands[index].array))
        return custom_call.custom_call(target, operands, *arguments, **attributes)

    monkeypatch.setattr(top_k_call, "custom_call", spoiled)
    inputs = whole_inputs((1,), (11 + len(message),))  # Programs are cached by their shapes.
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        top_k_keys(*inputs, 2, key_value_seq_lengths=5, implementation="cuda").block_until_ready()


@pytest.mark.parametrize("mapped", ["query", "key", "scale", "lengths"])
def test_vmap_over_one_argument(on_cpu_devices, mapped):
    key = KEY.astype(E4M3)
    given = {"query": QUERY, "key": key, "scale": powers((2, 40), 1), "lengths": np.array([30, 9])}

    def call(function, array, **options):
        query, key, scale, lengths = (given | {mapped: array}).values()
        options |= {"is_causal": False, "key_value_seq_lengths": lengths}
        return function(query, Quantized(key, scale, 1), WEIGHTS, 4, **options)

    stack = np.stack([given[mapped], given[mapped][::-1], given[mapped]])
    out = jax.vmap(functools.partial(call, top_k_keys, implementation=on_cpu_devices))(stack)
    assert_array_equal(out, [call(reference, each) for each in stack])


@pytest.mark.parametrize("offsets", [None, [0, 1, 2]])
@pytest.mark.parametrize("pool_axis", [None, 0])
def test_vmap_with_pages(on_cpu_devices, offsets, pool_axis):
    table, pages = page_table([20, 31], 4)
    query, pools, weights = whole_inputs((2, 2), (2, pages, 4))
    tables, lengths = np.stack([table, table[::-1]]), np.array([[20, 31], [29, 17]])

    def find(query, pool, weights, table, lengths):
        options = {"page_table": table, "key_value_seq_lengths": lengths, "query_offsets": offsets}
        return top_k_keys(query, pool, weights, 5, implementation=on_cpu_devices, **options)

    given = pools if pool_axis == 0 else pools[0]
    out = jax.vmap(find, (0, pool_axis, 0, 0, 0))(query, given, weights, tables, lengths)
    for at in range(2):
        inputs = query[at], pools[at if pool_axis == 0 else 0], weights[at]
        assert_array_equal(out[at], paged_reference(*inputs, 5, tables[at], lengths[at], offsets))


def test_inside_grad_and_checkpoint(on_cpu_devices):
    @jax.checkpoint
    def loss(query, key, weights):
        best = top_k_keys(query, key, weights, 1, is_causal=False, implementation=on_cpu_devices)
        return jnp.take_along_axis(key, best, 1).sum()

    of_query, of_key, of_weights = jax.grad(loss, (0, 1, 2))(QUERY, KEY, WEIGHTS)
    best = reference(QUERY, KEY, WEIGHTS, 1, is_causal=False)
    assert_array_equal(of_key[..., 0].astype(int), (best == np.arange(40)).sum(1))
    assert not of_query.any()
    assert not of_weights.any()


@MESH_TYPES
def test_on_a_mesh(on_cpu_devices, types):
    find = functools.partial(top_k_keys, k=4, implementation=on_cpu_devices)
    query, key, weights = whole_inputs((2, 4), (2, 40))
    table, lengths = np.array([[1], [0]]), np.array([40, 22])
    with use_mesh(types):
        inputs = place((query, key, weights), (P("data", "model"), P("data"), P("data")))
        out = jax.jit(functools.partial(find, first_query_position=[30, 9]))(*inputs)
        assert out.sharding.spec[0] == "data"
        assert_array_equal(out, reference(query, key, weights, 4, first_query_position=[30, 9]))

        pool, *metadata = place((key, table, lengths), (P(), P("data"), P("data")))
        out = jax.jit(find)(
            inputs[0], pool, inputs[2], page_table=metadata[0], key_value_seq_lengths=metadata[1]
        )
        assert_array_equal(out, paged_reference(query, key, weights, 4, table, lengths))


def test_shard_map_over_queries(on_cpu_devices):
    query, key, weights = whole_inputs((8,), (2100,))

    def find(query, key, weights):
        position = 2090 + 2 * jax.lax.axis_index("model")
        options = {"first_query_position": position, "implementation": on_cpu_devices}
        return top_k_keys(query, key, weights, 4, **options)

    with use_mesh((EXPLICIT, EXPLICIT)):
        inputs = place((query, key, weights), (P("model"), P(), P("model")))
        out = jax.jit(jax.shard_map(find, out_specs=P("model")))(*inputs)
    assert_array_equal(out, reference(query, key, weights, 4, first_query_position=2090))


@pytest.mark.parametrize("is_paged", [False, True])
def test_export_with_symbolic_sizes(on_cpu_devices, is_paged):
    def find(query, key, weights, table, lengths):
        options = {"page_table": table} if is_paged else {"first_query_position": 20}
        options |= {"key_value_seq_lengths": lengths, "implementation": on_cpu_devices}
        return top_k_keys(query, key, weights, 4, **options)

    table, lengths = np.int32([[1], [0]]), np.int32([40, 22])
    inputs = QUERY, KEY, WEIGHTS, table, lengths
    shapes = ("b, t, _, _", "p, _, _" if is_paged else "b, s, _", "b, t, _", "b, m", "b")
    exported = jax.export.export(jax.jit(find), disabled_checks=jax_fmha.EXPORT_DISABLED_CHECKS)(
        *jax.export.symbolic_args_specs(inputs, shapes)
    )
    assert_array_equal(exported.call(*inputs), find(*inputs))


@needs_kernels
@gpu_compiler.needs_the_gpu_compiler
@pytest.mark.parametrize("implementation", ["cuda", "xla"])
@pytest.mark.parametrize("is_paged", [False, True])
def test_gpu_memory_is_bounded_and_keys_are_not_copied(implementation, is_paged):
    mesh, keys = gpu_compiler.mesh_of(AUTO), 2**23
    array = functools.partial(gpu_compiler.array, mesh)
    key = array((keys // 64, 64, 128), P(), E4M3)
    options = {"page_table": array((2, keys // 64), P(), jnp.int32)} if is_paged else {}
    options["key_value_seq_lengths"] = array((2,), P() if is_paged else P("data"), jnp.int32)
    rows = P() if is_paged else P("data")
    program = gpu_compiler.Program(
        lambda *inputs: top_k_keys(*inputs[:3], 2048, **inputs[3], implementation=implementation),
        mesh,
        array((2, 1024, 64, 128), rows, E4M3),
        key if is_paged else array((2, keys, 128), rows, E4M3),
        array((2, 1024, 64), rows, jnp.float32),
        options,
    )
    assert program.memory.temp_size_in_bytes < keys * 128 / 2
    if implementation == "cuda":
        program.assert_only_custom_calls()
