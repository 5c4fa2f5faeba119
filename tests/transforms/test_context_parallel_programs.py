"""What each of eight H100s computes, sends and holds when tokens, or latent heads, are sharded."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jax_fmha
from benchmarks.context_parallel_model import costs_of
from jax_fmha import context_parallel_attention, dot_product_attention
from jax_fmha._problem import COLLECTIVE_SMS
from tests.support.context_parallel import STRATEGIES
from tests.support.gpu_compiler import (
    COLLECTIVES,
    Program,
    array,
    h100s,
    mesh_of,
    needs_the_gpu_compiler,
)
from tests.support.meshes import AUTO, BATCH_AND_HEADS, EXPLICIT
from tests.support.programs import ROOT, needs_kernels
from tests.support.transfers import transfers_of

pytestmark = [needs_kernels, needs_the_gpu_compiler]

TOKENS = P(None, "tokens")


def line_of_eight():
    return Mesh(h100s(), ("tokens",), (EXPLICIT,))


def training(attend, mesh, query, key, *others):
    def step(query, key, value, cotangent, *others):
        out, pull_back = jax.vjp(lambda *inputs: attend(*inputs, *others), query, key, value)
        return out, pull_back(cotangent)

    return Program(step, mesh, query, key, key, query, *others)


def work_of(program):
    """The shapes of query and key, which all kernel calls share."""
    assert program.calls("forward")
    [shapes] = {tuple(each[:2]) for each in program.calls("forward") + program.calls("backward")}
    return shapes


@pytest.mark.parametrize(
    ("strategy", "key_heads", "queries", "keys", "gigabytes", "collectives"),
    [
        ("ring", 8, 2**16, 2**16, 20, {"collective-permute"}),
        ("all_gather", 8, 2**16, 2**20, 26, {"all-gather", "reduce-scatter"}),
        ("all_to_all", 1, 2**20, 2**20, 13, {"all-to-all"}),
    ],
)
def test_training_on_a_million_tokens(strategy, key_heads, queries, keys, gigabytes, collectives):
    mesh, options = line_of_eight(), {"strategy": strategy, "layout": "zigzag", "is_causal": True}
    query, key = (array(mesh, (1, 2**20, heads, 128), TOKENS) for heads in (32, 8))
    attend = functools.partial(context_parallel_attention, axis_name="tokens", **options)
    program = training(attend, mesh, query, key)
    assert work_of(program) == ((1, key_heads, 1, queries, 4, 128), (1, key_heads, 1, keys, 128))

    transfers, costs = transfers_of(program), costs_of(2**20, 8)
    sent = sum(each.bytes_sent(8) for each in transfers)
    print(f"{strategy}: {sent / 1e9:.2f} GB sent, {program.total_bytes / 1e9:.1f} GB held")
    assert {each.kind for each in transfers} == collectives
    assert sent == costs.bytes_sent(strategy) + costs.bytes_sent(strategy, is_backward=True)
    assert f'|`"{strategy}"`|{sent / 1e9:.1f} GB|' in (ROOT / "docs/sharding.md").read_text()
    assert program.total_bytes < gigabytes * 1e9
    assert (f"sm_margin = {COLLECTIVE_SMS} " in program.text) == (strategy == "ring")


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_a_rings_transfers_start_before_its_kernels_and_end_after(layout):
    def attend(query, key, value, ids):
        options = {"strategy": "ring", "layout": layout, "is_causal": True, "segment_ids": ids}
        return context_parallel_attention(query, key, value, axis_name="tokens", **options)

    mesh = line_of_eight()
    query, key = (array(mesh, (8, 2**14, 32, 128), TOKENS) for _ in range(2))
    program = training(attend, mesh, query, key, array(mesh, (8, 2**14), TOKENS, jnp.int32))
    permutes = [each for each in transfers_of(program) if each.kind == "collective-permute"]
    assert [each.count for each in permutes if each.overlaps] == [7, 7, 1]
    # Only the finished dK and dV, on their way home, have no kernel beside them.
    assert sum(each.bytes_sent(8) for each in permutes if not each.overlaps) <= 2 * 4 * key.size / 8


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_auto_axes_keep_the_batch_and_heads_sharded(strategy):
    mesh = Mesh(np.reshape(h100s(), (2, 2, 2)), ("data", "tokens", "model"), (AUTO,) * 3)
    query, key = (array(mesh, (2, 2**14, heads, 128), P(*mesh.axis_names)) for heads in (32, 8))
    attend = functools.partial(context_parallel_attention, axis_name="tokens", strategy=strategy)
    program = training(attend, mesh, query, key)
    assert np.prod(work_of(program)[0]) == query.size / 8
    assert program.has(*COLLECTIVES) == ["collective-permute"]


def test_no_layer_keeps_the_gathered_keys():
    def layers(count, query, key, value):
        def layer(query, factor):
            inputs = query, key * factor, value * factor
            options = {"axis_name": "tokens", "strategy": "all_gather"}
            return context_parallel_attention(*inputs, **options), None

        return jax.lax.scan(layer, query, jnp.arange(count, dtype=query.dtype))[0]

    mesh = line_of_eight()
    inputs = [array(mesh, (1, 2**16, 8, 128), TOKENS)] * 2
    few, many = (training(functools.partial(layers, count), mesh, *inputs) for count in (2, 10))
    # A layer saves five arrays of a shard's size. The gathered keys and values would be 16 more.
    assert (many.total_bytes - few.total_bytes) / 8 < 6 * inputs[0].size * 2 / 8
    assert len(many.calls("forward")) == 1


@pytest.mark.parametrize(
    ("key_spec", "collectives"),
    [(P("data", "model"), ["all-gather", "reduce-scatter"]), (P("data"), ["all-reduce"])],
    ids=["sharded keys", "replicated keys"],
)
def test_on_explicit_axes_each_device_computes_only_its_rows(key_spec, collectives):
    mesh = mesh_of(EXPLICIT)
    query = array(mesh, (2, 2**14, 32, 128), P("data", "model"))
    key = array(mesh, (2, 2**14, 8, 128), key_spec)
    program = training(functools.partial(dot_product_attention, is_causal=True), mesh, query, key)
    assert work_of(program) == ((1, 8, 1, 2**12, 4, 128), (1, 8, 1, 2**14, 128))
    assert program.has(*COLLECTIVES) == collectives


@pytest.mark.parametrize("spec", [BATCH_AND_HEADS, P("data")], ids=["heads", "batch"])
def test_one_key_head_on_auto_axes(spec):
    has_heads = spec == BATCH_AND_HEADS
    mesh = mesh_of(AUTO) if has_heads else Mesh(h100s(), ("data",), (AUTO,))
    query, key = array(mesh, (8, 4096, 32, 128), spec), array(mesh, (8, 4096, 1, 128), P("data"))
    program = training(dot_product_attention, mesh, query, key)
    batch, group = (4, 8) if has_heads else (1, 32)
    assert work_of(program) == ((batch, 1, 1, 4096, group, 128), (batch, 1, 1, 4096, 128))
    assert program.has(*COLLECTIVES) == ["all-reduce"] * has_heads  # Of dK and dV.


@pytest.mark.parametrize(
    ("data", "axis_type", "spmd_axis_name"),
    [(1, AUTO, None), (2, EXPLICIT, None), (2, AUTO, "data")],
    ids=["one device", "Explicit", "vmap's"],
)
def test_one_key_head_after_a_data_axis_that_xla_does_not_split(data, axis_type, spmd_axis_name):
    """The second axis divides the batch too, and must not pass for the data axis."""
    mesh = Mesh(np.reshape(h100s(), (data, -1)), ("data", "model"), (axis_type, AUTO))
    query = array(mesh, (2, 8, 512, 32, 128), P("data", None, None, "model"))
    key = array(mesh, (2, 8, 512, 1, 128), P("data"))
    attend = dot_product_attention
    attend = jax.vmap(attend, spmd_axis_name=spmd_axis_name) if spmd_axis_name else attend
    program = training(attend, mesh, query, key)
    assert np.prod(work_of(program)[0]) == query.size / 8
    assert program.has(*COLLECTIVES) == ["all-reduce"]


@pytest.mark.parametrize("wrap", [lambda attend: attend, jax.vmap], ids=["batched", "vmap"])
def test_axes_for_data_parallelism_repeat_no_key_head(wrap):
    mesh = Mesh(np.reshape(h100s(), (2, 4)), ("replica", "fsdp"), (AUTO, AUTO))
    query, key = (array(mesh, (8, 512, heads, 128), P(mesh.axis_names)) for heads in (8, 1))
    Program(wrap(dot_product_attention), mesh, query, key, key).assert_only_custom_calls()


def test_the_copies_of_one_key_head_are_not_kept():
    mesh = mesh_of(AUTO)
    query, key = (array(mesh, (2, 512, heads, 128), P("data")) for heads in (8, 1))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        _, kept = jax.eval_shape(lambda *x: jax.vjp(dot_product_attention, *x), query, key, key)
    sizes = [each.size for each in jax.tree.leaves(kept)]
    assert sizes.count(key.size) == 2
    assert 4 * key.size not in sizes


@pytest.mark.parametrize("is_latent", [True, False], ids=["latents", "appended keys"])
def test_the_heads_of_one_pool_on_auto_axes(is_latent):
    def step(pool, query, tokens, table, lengths):
        if is_latent:
            pool = jax_fmha.write_pages(pool, tokens, table, lengths)
            return jax_fmha.paged_mla_attention(query, pool, table, lengths, scale=0.1), pool
        layout = {"page_layout": "NH2D"}
        return jax_fmha.append_and_attend(query, tokens, tokens, pool, table, lengths, **layout)

    mesh = mesh_of(AUTO)
    in_pool, token = ((576,), (576,)) if is_latent else ((2, 256), (1, 256))
    pool, tokens = array(mesh, (2**14, 64, *in_pool), P()), array(mesh, (8, *token), P())
    query = array(mesh, (8, 128, token[-1]), P(None, "model"))
    metadata = [array(mesh, shape, P(), jnp.int32) for shape in ((8, 100), (8,))]
    program = Program(step, mesh, pool, query, tokens, *metadata, donate_argnums=0)
    [[query_shape, *_]] = program.calls("forward")
    assert query_shape[-2] == 32
    assert not program.has(*COLLECTIVES)
    assert program.memory.temp_size_in_bytes < 2**28  # The pool has at least 2**30.
