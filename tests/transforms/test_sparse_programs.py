"""Top-k attention under JAX's transformations, and its memory in plain JAX."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_fmha
from jax_fmha import FallbackWarning, Quantized, paged_attention, sparse_attention
from jax_fmha._jax.operation import Operation
from tests.support import caches
from tests.support.batches import Batch
from tests.support.gpu_compiler import COLLECTIVES, Program, array, mesh_of, needs_the_gpu_compiler
from tests.support.inputs import attention_inputs, normal
from tests.support.meshes import AUTO, BATCH_AND_HEADS, EXPLICIT, MESH_TYPES, place, use_mesh
from tests.support.programs import assert_equals_loop, assert_same
from tests.support.reference import distance
from tests.support.sparse import (
    ListedBatch,
    assert_sparse,
    assert_sparse_gradients,
    bias_of,
    both_passes,
    random_lists,
    sparse_cotangents,
)

KEYS = 40
OPTIONS = {"is_causal": True, "first_query_position": 30}
FORMS = pytest.mark.parametrize("value_dim", [None, 16], ids=["values", "latents"])


def problem(heads=(8, 4), list_heads=None, value_dim=None, batch=2, queries=3, keys=KEYS):
    query, key, value = attention_inputs((batch,), queries, keys, heads, (32, 32))
    lists = random_lists((batch, queries, list_heads or heads[1], 12), keys)
    return (query, key, None if value_dim else value), lists


@pytest.fixture
def attend(on_cpu_devices):
    return functools.partial(sparse_attention, implementation=on_cpu_devices, **OPTIONS)


def with_gradients(attend):
    def step(query, key, value, lists):
        out, pull_back = jax.vjp(lambda *inputs: attend(*inputs, lists), query, key, value)
        return out, pull_back(jnp.ones_like(out))

    return step


@pytest.mark.parametrize("mapped", [(0, 1, 2, 3), (0, 3), (3,), (1, 2)], ids=str)
def test_vmap(attend, mapped):
    inputs, lists = problem((4, 2))
    assert_equals_loop(jax.jit(with_gradients(attend)), [*inputs, lists], mapped)


@pytest.mark.parametrize("reproducible", [False, True])
def test_the_gradients_of_keys_that_vmap_shares(attend, reproducible):
    (query, key, value), lists = problem((4, 2))
    attend = functools.partial(attend, reproducible=reproducible)
    mapped = with_gradients(jax.vmap(attend, (0, None, None, 0)))
    _, actual = jax.jit(mapped)(query, key[0], value[0], lists)
    _, each = jax.jit(with_gradients(attend))(query, key[[0, 0]], value[[0, 0]], lists)
    assert_same(actual, (each[0], each[1].sum(0), each[2].sum(0)))


@MESH_TYPES
@pytest.mark.parametrize(
    ("heads", "list_heads", "value_dim", "key_spec", "list_spec"),
    [
        ((8, 4), 4, None, BATCH_AND_HEADS, BATCH_AND_HEADS),
        ((8, 4), 1, None, BATCH_AND_HEADS, P()),
        ((8, 2), 2, None, P("data"), P("data")),
        ((8, 1), 1, 16, P("data"), P("data")),
    ],
    ids=["batch-heads", "shared-lists", "few-heads", "latents"],
)
def test_on_a_mesh(on_cpu_devices, types, heads, list_heads, value_dim, key_spec, list_spec):
    inputs, lists = problem(heads, list_heads, value_dim)
    cotangents, options = sparse_cotangents(inputs, value_dim), OPTIONS | {"value_dim": value_dim}
    with use_mesh(types):
        results, gradients, _ = both_passes(
            place(inputs, (BATCH_AND_HEADS, key_spec, key_spec)),
            jax.device_put(lists, list_spec),
            place(cotangents, [BATCH_AND_HEADS] * 2),
            implementation=on_cpu_devices,
            **options,
        )
    assert_sparse(results, inputs, lists, **options)
    assert_sparse_gradients(gradients, inputs, lists, cotangents, **options)


@MESH_TYPES
def test_pages_on_a_mesh(on_cpu_devices, types):
    batch = ListedBatch([(1, 40), (1, 9)], 12, (8, 4), (32, 32))
    *pools, table, lengths = batch.paged(16)
    attend = functools.partial(paged_attention, return_lse=True, implementation=on_cpu_devices)
    with use_mesh(types):
        query, lists = place((batch.query, batch.lists), [P("data", "model")] * 2)
        pools = place(pools, [P(None, None, "model")] * 2)
        results = jax.jit(attend)(query, *pools, table, lengths, key_indices=lists)
    batch.assert_attention(results, is_causal=True)


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("types", [(AUTO, AUTO), (EXPLICIT, EXPLICIT)], ids=["auto", "explicit"])
def test_shard_map_with_replicated_keys(attend, types, reproducible):
    inputs, lists = problem((8, 1))
    attend = functools.partial(attend, reproducible=reproducible)
    specs = BATCH_AND_HEADS, P("data"), P("data"), P("data")
    with use_mesh(types):
        sharded = jax.shard_map(attend, in_specs=specs, out_specs=specs[0])
        actual = jax.jit(with_gradients(sharded))(*place((*inputs, lists), specs))
    assert_same(actual, jax.jit(with_gradients(attend))(*inputs, lists))


@pytest.mark.parametrize("block_size", [1, 8])
def test_lists_that_are_constants(attend, block_size):
    inputs, _ = problem((4, 2))
    lists = random_lists((2, 3, 2, 3), KEYS, block_size)
    step = with_gradients(functools.partial(attend, block_size=block_size))
    with_constants = jax.jit(lambda *inputs: step(*inputs, lists))
    assert_same(with_constants(*inputs), jax.jit(step)(*inputs, lists))


def test_checkpoint(attend):
    inputs, lists = problem((4, 2))
    policy = jax.checkpoint_policies.save_only_these_names(jax_fmha.RESIDUAL_NAME)
    expected = jax.jit(with_gradients(attend))(*inputs, lists)
    for function in (jax.checkpoint(attend), jax.checkpoint(attend, policy=policy)):
        assert_same(jax.jit(with_gradients(function))(*inputs, lists), expected)


@pytest.fixture(params=["xla", "default", "as on a GPU"])
def any_route(request, monkeypatch):
    """The default takes the kernels where it can, and plain JAX for the rest."""
    if request.param == "as on a GPU":
        request.getfixturevalue("emulated")
        request.getfixturevalue("fresh_warnings")
        decide = Operation._uses_kernels
        monkeypatch.setattr(Operation, "_uses_kernels", lambda *given: decide(*given[:-1], "cuda"))
    with jax.default_device(jax.devices("cpu")[0]), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        yield "xla" if request.param == "xla" else None
    jax.clear_caches()


@FORMS
@pytest.mark.parametrize("order", ["jvp", "jvp of grad", "grad of grad"])
def test_other_derivatives(any_route, order, value_dim):
    inputs, lists = problem((4, 2), value_dim=value_dim)
    tangents = jax.tree.map(lambda each: normal(each.shape, seed=5), inputs)
    counts = np.float32(np.exp(bias_of(lists, 4, KEYS)))

    def ours(query, key, value):
        options = {"value_dim": value_dim, "implementation": any_route}
        return sparse_attention(query, key, value, lists, out_dtype=np.float32, **options)

    def naive(query, key, value):
        value = key[..., :value_dim] if value is None else value
        key, value = (jnp.repeat(each, 2, -2) for each in (key, value))
        probs = counts * jnp.exp(jnp.einsum("btnd,bsnd->bnts", query, key) * 32**-0.5)
        return jnp.einsum("bnts,bsnd->btnd", probs / probs.sum(-1, keepdims=True), value)

    @functools.partial(jax.jit, static_argnums=0)
    def derivative(function, inputs, tangents):
        gradient = jax.grad(lambda inputs: jnp.sin(function(*inputs)).sum())
        if order == "jvp":
            return jax.jvp(function, inputs, tangents)[1]
        if order == "jvp of grad":
            return jax.jvp(gradient, (inputs,), (tangents,))[1]
        return jax.vjp(gradient, inputs)[1](tangents)

    actual = derivative(ours, inputs, tangents)
    expected = derivative(naive, *jax.tree.map(np.float32, (inputs, tangents)))
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert distance(one, np.asarray(other)) < 0.02 * distance(other)


def exported(function, arguments, shapes):
    checks = jax_fmha.EXPORT_DISABLED_CHECKS
    export = jax.export.export(jax.jit(function), platforms=["cpu"], disabled_checks=checks)
    return jax.jit(export(*jax.export.symbolic_args_specs(arguments, shapes)).call)


@pytest.mark.parametrize(("block_size", "reproducible"), [(1, True), (4, False)])
def test_symbolic_sizes(attend, block_size, reproducible):
    step = with_gradients(
        functools.partial(attend, block_size=block_size, reproducible=reproducible)
    )
    cases = [problem((4, 2), batch=b, queries=t, keys=s) for b, t, s in [(2, 3, 40), (1, 5, 3)]]
    cases = [(*inputs, lists) for inputs, lists in cases]
    program = exported(step, cases[0], ("b, t, ...", "b, s, ...", "b, s, ...", "b, t, ..."))
    for case in cases:
        assert_same(program(*case), jax.jit(step)(*case))


@pytest.mark.parametrize("options", [{}, {"mask": np.arange(9)[None] != 4}], ids=["plain", "mask"])
def test_symbolic_sizes_of_pages(on_cpu_devices, options):
    def decode(query, lists, *cache):
        own = {"key_indices": lists, "return_lse": True, "implementation": on_cpu_devices}
        return paged_attention(query, *cache, **own, **options)

    batches = [ListedBatch([(1, 40), (1, 9), (1, 70)][:count], 12) for count in (2, 3)]
    cases = [(each.query, each.lists, *each.paged(16)) for each in batches]
    program = exported(decode, cases[0], ("b, ...", "b, ...", "p, ...", "p, ...", "b, m", "b"))
    for case in cases:
        assert_same(program(*case), decode(*case))


@pytest.mark.parametrize("has_lists", [False, True])
@pytest.mark.parametrize("mapped", [(0,), (1,)], ids=["values", "scales"])
def test_vmap_over_part_of_a_quantized_pool(on_cpu_devices, mapped, has_lists):
    batch, lists = Batch([(1, 40), (1, 9)]), random_lists((2, 1, 12), KEYS)
    keys, *others = caches.paged(batch, 16, cache="int8 by token")
    own = {"key_indices": lists if has_lists else None, "implementation": on_cpu_devices}

    def decode(values, scale):
        return paged_attention(batch.query, Quantized(values, scale, 1), *others, **own)

    arrays = [np.stack([each, -each]) for each in (keys.values, keys.scale)]
    assert_equals_loop(decode, arrays, mapped)


def compiled(function, *shapes):
    """The last argument is the lists."""
    dtypes = [np.float32] * (len(shapes) - 1) + [np.int32]
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function).lower(*map(jax.ShapeDtypeStruct, shapes, dtypes)).compile()


@pytest.mark.parametrize("is_paged", [False, True])
def test_memory_does_not_follow_the_context(is_paged):
    def attend(query, key, value, lists):
        if not is_paged:
            return sparse_attention(query, key, value, lists, implementation="xla")
        table, lengths = jnp.arange(len(key)).reshape(2, -1), jnp.full(2, 8 * len(key))
        options = {"key_indices": lists, "implementation": "xla"}
        return paged_attention(query, key, value, table, lengths, **options)

    def temporary_bytes(keys):
        shape = (keys // 8, 16, 2, 64) if is_paged else (2, keys, 2, 64)
        program = compiled(attend, (2, 512, 8, 64), shape, shape, (2, 512, 2, 256))
        return program.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**20) < temporary_bytes(2**10) + 2**21


def test_the_backward_pass_holds_one_chunk_and_scatters_in_place():
    step = with_gradients(functools.partial(sparse_attention, implementation="xla"))
    program = compiled(step, (1, 8192, 4, 64), *[(1, 12345, 2, 64)] * 2, (1, 8192, 2, 1024))
    gathered_bytes = 8192 * 2 * 1024 * 128 * 4
    assert program.memory_analysis().temp_size_in_bytes < gathered_bytes / 20
    assert not re.search(r"f32\[[\d,]*12345[\d,]*\]\S* add\(", program.as_text())


@needs_the_gpu_compiler
@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"])
@pytest.mark.parametrize("reproducible", [False, True])
def test_plain_jax_needs_no_collective_on_gpus(axis_type, reproducible):
    mesh = mesh_of(axis_type)
    query, key = (array(mesh, (2, 4096, heads, 64), BATCH_AND_HEADS) for heads in (16, 4))
    lists = array(mesh, (2, 4096, 4, 256), BATCH_AND_HEADS, jnp.int32)
    attend = functools.partial(sparse_attention, reproducible=reproducible, implementation="xla")
    assert not Program(with_gradients(attend), mesh, query, key, key, lists).has(*COLLECTIVES)
