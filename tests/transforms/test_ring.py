"""Ring attention equals attention over the whole sequence."""

import functools
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jax_fmha import RESIDUAL_NAME, from_zigzag, ring_attention, to_zigzag
from jax_fmha._parallel import ring as ring_passes
from tests.support import transformations
from tests.support.forms import ring_under_vmap, whole_ring
from tests.support.inputs import attention_inputs, cotangents_for, with_nan_where_hidden
from tests.support.meshes import AUTO, EXPLICIT, MESH_TYPES, use_mesh
from tests.support.options import check, random_ranges, random_runs, runs
from tests.support.programs import run_python
from tests.support.reference import assert_attention, assert_gradients

LAYOUTS = pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
TOKENS = 96
EVERYTHING = {
    "is_causal": True,
    "segment_ids": random_runs((2, TOKENS), 3),
    "logits_soft_cap": 6.0,
    "alibi_slopes": np.float32([0.1, 0.02, 0, -0.01]),
    "sinks": np.float32([2, 0, -np.inf, 5]),
    "scale": np.array(0.3, np.float32),
    "reproducible": True,
}
BOUNDS = {
    "query_seq_lengths": np.array([70, 29]),
    "key_value_seq_lengths": np.array([41, TOKENS]),
    "key_ranges": random_ranges((2, TOKENS), TOKENS),
    "global_keys": np.array([15, 2]),
    "local_window_size": (30, 9),
    "sinks": EVERYTHING["sinks"],
    "dropout_rate": 0.25,
    "dropout_rng": jax.random.key(3),
}
CASES = {
    "plain": {},
    "causal window": {"local_window_size": (20, 0)},
    "two-sided window": {"local_window_size": (5, 30)},
    "everything": EVERYTHING,
}


def over_devices(attend, spec=P(None, "ring")):  # noqa: B008
    names = set(jax.tree.leaves(tuple(spec)))
    return jax.shard_map(attend, in_specs=spec, out_specs=spec, axis_names=names)


def ring_of_eight():
    return jax.set_mesh(Mesh(jax.devices("cpu"), ("ring",), (AUTO,)))


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        *(("contiguous", name) for name in CASES),
        ("zigzag", "two-sided window"),
        ("zigzag", "everything"),
    ],
)
def test_on_eight_devices(on_cpu_devices, layout, name):
    inputs = attention_inputs((2,), TOKENS, sizes=(16, 24), spread=2)
    with ring_of_eight():
        check(on_cpu_devices, inputs, function=whole_ring(over_devices, 8, layout), **CASES[name])


@pytest.mark.parametrize(
    ("implementation", "layout"),
    [
        ("xla", "contiguous"),
        ("cpu-handlers", "zigzag"),
        pytest.param("cuda", "zigzag", marks=pytest.mark.gpu),
    ],
    indirect=["implementation"],
)
def test_lengths_ranges_global_keys_and_dropout(implementation, layout):
    inputs = with_nan_where_hidden(attention_inputs((2,), TOKENS, sizes=(16, 16)), **BOUNDS)
    check(implementation, inputs, function=whole_ring(ring_under_vmap, 4, layout), **BOUNDS)


def test_steps_that_the_bounds_hide_are_skipped(monkeypatch):
    steps, forward = [], ring_passes.forward

    def counted(part, *others):
        firsts = part.dropout_offsets.ravel() // 8
        jax.debug.callback(lambda firsts: steps.append(tuple(firsts.tolist())), firsts)
        return forward(part, *others)

    monkeypatch.setattr(ring_passes, "forward", counted)
    start = np.full((1, 64), 24)
    with ring_of_eight():
        out = jax.jit(
            lambda *inputs: whole_ring(over_devices, 8, "contiguous")(
                *inputs,
                query_seq_lengths=[17],
                key_value_seq_lengths=[40],
                key_ranges=(start, start + 99),
                global_keys=3,
                dropout_rate=0.5,
                dropout_rng=jax.random.key(0),
            )
        )(*attention_inputs((1,), 64, heads=(1, 1), sizes=(8, 8)))
    jax.block_until_ready(out)
    jax.effects_barrier()
    assert sorted(steps) == [(rows, keys) for rows in range(3) for keys in (0, 3, 4)]


@LAYOUTS
def test_under_vmap(implementation, layout):
    inputs = attention_inputs((2,), TOKENS)
    check(implementation, inputs, function=whole_ring(ring_under_vmap, 4, layout), **EVERYTHING)


@pytest.mark.parametrize("mapped", ["query", "key", "value", "scale", "alibi_slopes", "sinks"])
def test_gradients_when_another_vmap_maps_one_argument(implementation, mapped):
    ring = whole_ring(functools.partial(ring_under_vmap, shards=2), 2, "contiguous")

    def attend(query, key, value, **options):
        options |= {"query": query, "key": key, "value": value}
        mapping = transformations.with_all_mapped(lambda own: ring(**options | {mapped: own[0]}))
        return mapping([options[mapped]])

    options = {name: EVERYTHING[name] for name in ("scale", "alibi_slopes", "sinks")}
    check(implementation, attention_inputs((1,), 48, sizes=(16, 16)), function=attend, **options)


@LAYOUTS
@pytest.mark.gpu
def test_long_shards_under_vmap(layout):
    inputs = attention_inputs((1,), 2400, sizes=(128, 128), spread=2)
    check("cuda", inputs, function=whole_ring(ring_under_vmap, 4, layout), is_causal=True)


def test_more_keys_than_queries_and_rows_that_see_nothing(on_cpu_devices):
    ids = runs([20, 12], [1, 9])[None], runs([30, 50], [4, 1])[None]
    with ring_of_eight():
        check(
            on_cpu_devices,
            attention_inputs((1,), 32, 80, sizes=(16, 16)),
            function=whole_ring(over_devices, 8, "zigzag"),
            segment_ids=ids,
            local_window_size=(None, 25),
        )


@MESH_TYPES
def test_beside_an_axis_that_is_not_manual(on_cpu_devices, types):
    inputs = attention_inputs((2,), 64, sizes=(16, 16))
    spread = functools.partial(over_devices, spec=P(None, "model"))
    attend = whole_ring(spread, 4, "contiguous", "model")

    def by_batch(*inputs, **options):
        out, lse = attend(*(jax.device_put(each, P("data", "model")) for each in inputs), **options)
        return (out, lse) if types[0] == AUTO else jax.sharding.reshard((out, lse), P())

    with use_mesh(types):
        options = {name: EVERYTHING[name] for name in ("is_causal", "alibi_slopes", "sinks")}
        check(on_cpu_devices, inputs, function=by_batch, **options)


def test_the_gradient_of_a_traced_scale_alone(on_cpu_devices):
    inputs = attention_inputs((1,), 32, sizes=(16, 16), dtype=jnp.float16)
    cotangents, attend = cotangents_for(*inputs), whole_ring(over_devices, 8, "contiguous")
    options = {"return_lse": True, "implementation": on_cpu_devices}

    def gradients(inputs, scale):
        return jax.vjp(lambda *all: attend(*all[0], scale=all[1], **options), inputs, scale)[1](
            cotangents
        )

    with ring_of_eight():
        of_inputs, of_scale = jax.jit(gradients)(inputs, np.float16(0.25))
    assert_gradients(of_inputs, inputs, cotangents, {"scale": of_scale}, scale=np.float16(0.25))


def test_ids_beyond_32_bits():
    inputs, ids = attention_inputs((1,), 32, sizes=(8, 8)), runs([5, 20, 7], [3, 1, 2])[None]
    with jax.enable_x64():
        results = whole_ring(ring_under_vmap, 4, "contiguous")(
            *inputs, ids.astype(np.int64) << 40, return_lse=True, implementation="xla"
        )
    assert_attention(results, *inputs, segment_ids=ids)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def rounds_in_training(layout="contiguous", policy=None, **options):
    def loss(*inputs):
        attend = functools.partial(ring_attention, axis_name="ring", layout=layout, **options)
        return jnp.sin(over_devices(attend)(*inputs)).sum()

    with ring_of_eight():
        step = jax.value_and_grad(
            jax.checkpoint(loss, policy=policy) if policy else loss, (0, 1, 2)
        )
        jaxpr = jax.make_jaxpr(step)(*attention_inputs((1,), 64)).jaxpr
    return [
        each
        for each in equations(jaxpr)
        if each.primitive.name == "scan" and "ppermute" in str(each)
    ]


@LAYOUTS
def test_each_step_has_one_transfer(layout):
    loops = rounds_in_training(layout, is_causal=True)
    assert len(loops) == 2
    for loop in loops:
        body = loop.params["jaxpr"].jaxpr
        assert loop.params["length"] == 7
        assert len(loop.outvars) <= len(loop.invars), "it must not stack what visits"
        names = [equation.primitive.name for equation in body.eqns]
        assert not any("jax_fmha" in name for name in names), "hidden steps must be skipped"
        assert str(body).count("ppermute[") == 1


def test_a_window_shortens_the_round():
    rounds = rounds_in_training(local_window_size=(16, 0))
    assert [each.params["length"] for each in rounds] == [2, 2]


def test_a_checkpoint_can_save_the_residuals():
    def rounds(*names):
        return len(rounds_in_training(policy=jax.checkpoint_policies.save_only_these_names(*names)))

    assert (rounds(RESIDUAL_NAME), rounds()) == (2, 3)


def test_each_strategy_across_two_processes():
    source = """
        import os, jax, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)
        jax.distributed.initialize(os.environ["ADDRESS"], 2, int(os.environ["INDEX"]))
        from jax.experimental.multihost_utils import process_allgather
        from tests.transforms import test_ring as ring
        from tests.support.context_parallel import in_token_order
        from tests.support.options import both_passes
        inputs = ring.attention_inputs((1,), 64, sizes=(16, 16))
        cotangents = ring.cotangents_for(*inputs)
        for attend in (
            ring.whole_ring(ring.over_devices, 4, "zigzag"),
            in_token_order(4, "zigzag", axis_name="ring", strategy="all_gather"),
            in_token_order(4, axis_name="ring", strategy="all_to_all"),
        ):
            with jax.set_mesh(jax.make_mesh((4,), ("ring",), (ring.AUTO,))):
                outcome = both_passes(attend, inputs, cotangents, is_causal=True)
            results, gradients, _ = process_allgather(outcome, tiled=True)
            ring.assert_attention(results, *inputs, is_causal=True)
            ring.assert_gradients(gradients, inputs, cotangents, is_causal=True)
        print("right on", jax.device_count(), "devices")
    """
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"

    def process(index):
        environment = {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_PLATFORMS": "cpu"}
        return run_python(source, ADDRESS=address, INDEX=str(index), **environment)

    with ThreadPoolExecutor(2) as pool:
        assert all("right on 4 devices" in output for output in pool.map(process, range(2)))


def test_zigzag():
    assert to_zigzag(np.arange(12), 3, 0).tolist() == [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7]
    array = np.arange(48).reshape(2, 24)
    with use_mesh((EXPLICIT, EXPLICIT)):
        placed = jax.device_put(array, P("data", "model"))
        restored = from_zigzag(to_zigzag(placed, 4, -1), 4)
    assert restored.sharding == placed.sharding
    np.testing.assert_array_equal(restored, array)


@pytest.mark.parametrize("axis_name", [["ring"], ("ring",)], ids=["list", "tuple"])
def test_one_axis_in_a_sequence(axis_name):
    def program(axis_name):
        attend = jax.vmap(lambda x: ring_attention(x, x, x, axis_name=axis_name), axis_name="ring")
        return str(jax.make_jaxpr(attend)(np.ones((2, 1, 3, 2, 8), np.float32)))

    assert program(axis_name) == program("ring")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ring_attention(x, x, x, axis_name="other"), "axis_name.*'other'"),
        (lambda x: ring_attention(x, x, x, axis_name=()), "axis_name must name an axis, or"),
        (lambda x: ring_attention(x, x, x, axis_name=("ring", "ring")), "axis_name.*different"),
        (
            lambda x: ring_attention(x, x, x, axis_name="ring", layout="striped"),
            "layout.*'striped'",
        ),
        (lambda x: ring_attention(x, x, x, axis_name="ring", layout="zigzag"), "query.*3 tokens"),
        (lambda x: to_zigzag(x, 2), "x must have a multiple of.*4"),
        (lambda x: to_zigzag(x, 0), "num_shards"),
        (lambda x: from_zigzag(x, 1, 4), "axis"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        jax.vmap(call, axis_name="ring")(np.ones((2, 1, 3, 2, 8), np.float32))
