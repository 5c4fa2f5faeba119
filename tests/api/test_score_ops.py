"""The lowering of score functions, run by an interpreter in place of the kernels."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_fmha._ffi import score_tables
from jax_fmha._graph import SCORE_ROLES, dependence, trace
from jax_fmha._problem import Inputs, Options, ScoreMod
from tests.support.inputs import normal
from tests.support.score_functions import (
    SHARES,
    function_with_share,
    random_arrays,
    random_function,
)
from tests.support.score_interpreter import NAMES, Interpreter, names_in

DTYPES = (np.float32, *[np.int32] * 4)
BATCH, KV_HEADS, GROUP = 2, 2, 2
LAYOUTS = ["dense", "ring", "ragged", "ragged_self", "paged", "paged_offsets"]


def table(*shape, dtype=np.float32):
    return jnp.asarray(normal(shape, dtype, seed=shape))


class Call:
    """One kind of call, and what the function's b, h, q_idx and kv_idx are for each pair."""

    def __init__(self, function, arrays=(), layout="dense", queries=9, keys=12, reproducible=False):
        self.function, self.arrays = function, arrays
        keys = queries if layout == "ragged_self" else keys
        batch = BATCH if layout in ("dense", "ring", "paged") else 1
        self.shape = batch, KV_HEADS, GROUP, queries, keys
        graph, captured = trace(functools.partial(function, arrays), *DTYPES)
        leaves = jax.tree.leaves(arrays)
        self.learned = {
            index: number
            for index, array in enumerate(captured)
            for number, leaf in enumerate(leaves)
            if array is leaf and jnp.issubdtype(leaf.dtype, jnp.floating)
        }
        self.h = np.arange(KV_HEADS * GROUP, dtype=np.int32).reshape(1, KV_HEADS, GROUP)
        self.inputs = Inputs(
            np.empty((batch, KV_HEADS, queries, GROUP, 0), np.float16),
            *[np.empty((batch, KV_HEADS, keys, 0), np.float16)] * 2,
            score_arrays=tuple(each[None, None] for each in captured),
            batch_index=np.arange(batch, dtype=np.int32)[:, None],
            head_index=self.h,
        )
        self.options = Options(
            *(None, None, 3, 1.0, np.dtype(np.float16), reproducible, False),
            score_mod=ScoreMod(function=graph),
            has_equal_offsets=layout == "ragged_self",
        )
        self.layout = layout

    def arranged(self):
        """The inputs; b and q_idx as `[B, T]`, kv_idx as `[B, S]`; and which pairs exist."""
        batch, _, _, queries, keys = self.shape
        rows, kv, b = np.arange(queries)[None], np.arange(keys)[None], np.arange(batch)[:, None]

        def given(values):
            return np.array(values, np.int32).reshape(batch, 1, -1)

        if self.layout == "dense":
            return self.inputs, b, rows + 3, kv, True
        if self.layout == "ring":
            first, shift = given([-4, 2])[..., 0], given([12, 24])[..., 0]
            inputs = self.inputs._replace(first_query_position=first, first_key_position=shift)
            return inputs, b, rows + first + shift, kv + shift, True
        inputs, ends = self.inputs, np.array([2, queries] if batch == 1 else [queries] * batch)
        if batch == 1:
            inputs, b = inputs._replace(query_offsets=given([0, *ends])), (rows >= 2).astype(int)
        if "paged" in self.layout:
            lengths = np.array([keys, 5])
            pool = np.empty((1, KV_HEADS, 2, keys, 0), np.float16)
            pages = given([0, 1])[..., None]
            inputs = inputs._replace(key=pool, page_table=pages, page_lengths=given(lengths))
            return inputs, b, rows - ends[b] + lengths[b], kv, kv[:, None] < lengths[b][..., None]
        offsets = np.array([0, 2 if self.layout == "ragged_self" else keys - 3, keys])
        of_key = (kv >= offsets[1]).astype(int)
        inputs = inputs._replace(key_offsets=given(offsets))
        q = rows - ends[b] + np.diff(offsets)[b]
        return inputs, b, q, kv - offsets[of_key], b[..., None] == of_key[:, None]

    def lowered(self, wanted=None):
        return score_tables.lower(self.arranged()[0], self.options, wanted)

    def reason(self, wanted=None):
        return score_tables.unsupported_reason(self.arranged()[0], self.options, wanted)

    def ops(self, wanted=None):
        return names_in(self.traced(wanted)[0])

    def traced(self, wanted=None):
        """The attribute and the tables' shapes."""
        programs = []
        jax.eval_shape(lambda: programs.append(self.lowered(wanted)))
        return programs[0].attribute, [each.shape for each in programs[0].tables]

    def expected(self, score, dlogit):
        _, b, q, kv, _ = self.arranged()
        indices = b[:, None, None, :, None], self.h[..., None, None], q[:, None, None, :, None]
        indices = [np.broadcast_to(x, self.shape) for x in (*indices, kv[:, None, None, None])]
        leaves, tree = jax.tree.flatten(self.arrays)

        def logits(score, learned):
            arrays = tree.unflatten([learned.get(n, leaf) for n, leaf in enumerate(leaves)])
            function = jax.vmap(functools.partial(self.function, arrays))
            flat = (each.ravel().astype(np.int32) for each in indices)
            return function(score.ravel(), *flat).astype(np.float32).reshape(self.shape)

        @jax.jit
        def run(score, learned):
            logit, pull_back = jax.vjp(logits, score, learned)
            return logit, *pull_back(dlogit)

        logit, dscore, gradients = run(score, {n: leaves[n] for n in self.learned.values()})
        return logit, dscore, [gradients[number] for number in self.learned.values()]

    def actual(self, score, dlogit):
        inputs, _, q, _, _ = self.arranged()
        wanted = list(self.learned)
        assert (self.reason(), self.reason(wanted)) == (None, None)
        programs = []

        def tables(inputs):
            programs.extend(score_tables.lower(inputs, self.options, x) for x in (None, wanted))
            return [program.tables for program in programs]

        @jax.jit
        def pull_back(inputs, gradients):
            return score_tables.lower(inputs, self.options, wanted).pull_back(gradients)

        forward, backward = (
            Interpreter(
                program.attribute, own, score, q[:, None] if "paged" in self.layout else None
            )
            for own, program in zip(jax.jit(tables)(inputs), programs, strict=True)
        )
        np.testing.assert_array_equal(forward.result("logit"), backward.result("logit"))
        sums = backward.table_gradients(dlogit, programs[1].gradient_types)
        gradients = [each[0, 0] for each in pull_back(inputs, sums)]
        assert all(each.dtype == np.float32 for each in gradients)
        return forward.result("logit"), dlogit * backward.result("dscore"), gradients

    def pairs(self):
        exists = np.asarray(self.arranged()[-1])
        exists = np.broadcast_to(exists[:, None, None] if exists.ndim else exists, self.shape)
        score = normal(self.shape, np.float32, seed=1)
        return score, normal(self.shape, np.float32, seed=2) * exists, exists

    def check(self, tolerance=2e-5):
        score, dlogit, exists = self.pairs()
        actual, expected = self.actual(score, dlogit), self.expected(score, dlogit)
        for one, other in zip(actual[:2], expected[:2], strict=True):
            np.testing.assert_allclose(one[exists], np.asarray(other)[exists], tolerance, tolerance)
        for one, other in zip(actual[2], expected[2], strict=True):
            other = np.asarray(other, np.float32)
            assert one.shape == other.shape
            np.testing.assert_allclose(one, other, 0, tolerance * max(np.abs(other).max(), 10))


def t5(table, score, b, h, q, kv):
    far = 2 + (jnp.log((abs(kv - q) + 0.5) / 2) * 1.3).astype(jnp.int32)
    bucket = jnp.where(abs(kv - q) < 2, abs(kv - q), jnp.clip(far, 2, 3))
    return score + table[h, bucket + jnp.where(kv > q, 4, 0)]


def every_axis(a, score, b, h, q, kv):
    by_token = a[b, q] * a[b, kv] + a[h, kv] + jnp.sin(a[b, q - kv]) * score
    return score * a[h, b] + by_token + a[h, q - kv] + a[q % 4, kv] * (q >= kv + b)


@jax.custom_jvp
def rounded(x, width):
    return jnp.round(x / width) * width


rounded.defjvp(lambda x, dx: (rounded(*x), dx[0] + 3 * dx[1]))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, dx: (-2 * dx,))


@jax.custom_jvp
def norm(x):
    return jnp.sqrt((x**2).sum())


norm.defjvp(lambda x, dx: (norm(*x), dx[0][1] - dx[0][::2].sum()))


def mixed(q, kv):
    """Runs well past both ends of 13 elements, and belongs to no table."""
    return 5 * q - 4 * kv


# Each gets a float32[4, 13].
FUNCTIONS = {
    "identity": lambda a, s, b, h, q, kv: s,
    "constant": lambda a, s, b, h, q, kv: 1.5,
    "ignores_the_score": lambda a, s, b, h, q, kv: a[h, q - kv],
    "integer_result": lambda a, s, b, h, q, kv: q * kv,
    "sliced_then_indexed": lambda a, s, b, h, q, kv: s + a[:, 0][jnp.clip(q - kv, -2, 1) + 2],
    "chained": lambda a, s, b, h, q, kv: s + a[h][q - kv] * a[q][kv] + a[kv - q][h],
    "row_then_arithmetic": lambda a, s, b, h, q, kv: (
        s + jnp.exp(a[q] / 2)[kv] + (a[h] ** 2)[q + kv]
    ),
    "out_of_range": lambda a, s, b, h, q, kv: s * a[mixed(kv, q), mixed(q, kv)],
    "moved": lambda a, s, b, h, q, kv: (
        s + a[q % 4].reshape(13, 1)[::-2].T[0, kv] + a.ravel()[q * kv]
    ),
    "reshaped_row": lambda a, s, b, h, q, kv: s + a[q % 4, 1:].reshape(3, 4).T[kv % 4, q * kv % 3],
    "window": lambda a, s, b, h, q, kv: (
        s * lax.dynamic_slice(a, (q - 4, mixed(q, kv)), (2, 3)).sum()
    ),
    "take_fills_nan": lambda a, s, b, h, q, kv: s + jnp.nan_to_num(jnp.take(a[h], mixed(q, kv))),
    "take_wraps": lambda a, s, b, h, q, kv: s + jnp.take(a[h], mixed(q, kv), mode="wrap"),
    "take_clips": lambda a, s, b, h, q, kv: s + jnp.take(a, mixed(q, kv), mode="clip"),
    "index_vector": lambda a, s, b, h, q, kv: s + a[h, jnp.array([mixed(q, kv), 2 * q])].prod(),
    "along_axis": lambda a, s, b, h, q, kv: (
        s + jnp.take_along_axis(a, jnp.full((4, 1), kv), 1)[q % 4, 0]
    ),
    "narrow_index": lambda a, s, b, h, q, kv: s + a[h.astype("uint8"), mixed(q, kv).astype("int8")],
    "coordinates": lambda a, s, b, h, q, kv: s - ((a.T[q] - a.T[kv]) ** 2).sum(),
    "dot": lambda a, s, b, h, q, kv: s + a[:, q] @ a[:, :4] @ a[:, kv],
    "vector_of_scalars": lambda a, s, b, h, q, kv: jnp.array([s, q, a[h, kv]])[(q + kv) % 3],
    "softmax": lambda a, s, b, h, q, kv: jax.nn.softmax(jnp.stack([s, a[h, q], a[b, kv]]))[0],
    "any_hoisted_step": lambda a, s, b, h, q, kv: (
        s * lax.lgamma(2.0 + abs(q - kv)) + jnp.sort(a[q % 4])[kv] + jnp.cumsum(a[h])[q + kv]
    ),
    "hoisted_loop": lambda a, s, b, h, q, kv: (
        s + lax.fori_loop(0, 3, lambda i, x: x * a[i, q], a[h, 0])
    ),
    "hoisted_random": lambda a, s, b, h, q, kv: s + jax.random.normal(jax.random.key(kv)),
    "cond": lambda a, s, b, h, q, kv: lax.cond(s > 0, jnp.sqrt, lambda x: x * a[h, q], s),
    "switch": lambda a, s, b, h, q, kv: lax.switch(mixed(q, kv), [jnp.sin, jnp.cos, jnp.tanh], s),
    "select": lambda a, s, b, h, q, kv: jnp.select([s > 0, q > kv], [s, a[h, q]], 0.5),
    "wrappers": lambda a, s, b, h, q, kv: jax.jit(jax.checkpoint(lambda x: x * a[h, q]))(s),
    "custom_jvp": lambda a, s, b, h, q, kv: rounded(s, a[h, q]) + rounded(a[b, kv], 0.25),
    "custom_jvp_of_a_vector": lambda a, s, b, h, q, kv: s * norm(a[:3, q] - a[1:, kv]),
    "custom_vjp": lambda a, s, b, h, q, kv: reversed_gradient(s * reversed_gradient(a[h, q])),
    "stop_gradient": lambda a, s, b, h, q, kv: lax.stop_gradient(s * a[h, q]) + a[0, kv] * s,
    "powers": lambda a, s, b, h, q, kv: (
        s**3 + (2 + s**2) ** -2 + 1.1 ** (q * kv % 7) + (q + kv) ** 2 % 3
    ),
    "floor_division": lambda a, s, b, h, q, kv: (
        s + mixed(q, kv) // (kv - 5) + q % (kv - 5) + (4 * s) % -3
    ),
    "clip_at_ties": lambda a, s, b, h, q, kv: s + jnp.clip(a[h, q] * kv, 0, a[h, q]),
    "composed": lambda a, s, b, h, q, kv: (
        jnp.sinh(s) - jnp.cosh(s / 2) + jnp.tan(s / 8) + jnp.arctanh(s / 8) + jnp.log2(s**2 + 1)
    ),
    "booleans": lambda a, s, b, h, q, kv: (
        s * ((s > 0) + (q > kv)) + ((s > 1) < (q * kv).astype(bool))
    ),
    "saturating_casts": lambda a, s, b, h, q, kv: (
        (s * 200).astype("int8").astype("float32")
        + (s * 200).astype("uint8")
        + (s * 9).astype("uint32")
    ),
    "narrow_bits": lambda a, s, b, h, q, kv: (
        s
        + sum(
            step(mixed(q, kv).astype(dtype)).astype("float32")
            for dtype in ("int8", "uint16")
            for step in (
                lambda x: lax.clz(x & 127),  # On the CPU, JAX 0.10 gets negative numbers wrong.
                lax.population_count,
                lambda x: lax.shift_right_logical(x, x & 3),
                lambda x: lax.shift_right_arithmetic(x, x & 3),
                lambda x: -(~x << 6) // 3,
            )
        )
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_and_their_gradients(name):
    Call(FUNCTIONS[name], table(4, 13)).check()


@pytest.mark.parametrize("exponent", [-4.0, -3.5, -0.5, 0.0, 0.5, 1.0, 1.5, 2, 4.0])
def test_whole_and_half_powers_need_no_general_one(exponent):
    call = Call(lambda a, s, b, h, q, kv: lax.pow(s, exponent))
    assert "pow" not in call.ops([])
    score, dlogit, _ = call.pairs()
    score[..., :9] = [-np.inf, -4, -0.0, 0, 1e-9, 49, 1e9, np.inf, np.nan]
    with np.errstate(all="ignore"):
        logit, dscore, _ = call.actual(score, dlogit)
        # NumPy would take the root for a scalar exponent of 0.5.
        expected = np.power(score.astype(float), np.full(score.shape, exponent))
    np.testing.assert_allclose(logit, expected, 1e-6)
    np.testing.assert_allclose(dscore[..., 9:], call.expected(score, dlogit)[1][..., 9:], 2e-6)


def test_activations():
    names = "relu relu6 elu selu celu gelu silu mish softplus soft_sign log_sigmoid leaky_relu"
    names += " hard_tanh hard_sigmoid hard_silu squareplus sparse_plus"
    activations = [getattr(jax.nn, name) for name in names.split()]
    activations.append(functools.partial(jax.nn.gelu, approximate=False))
    Call(lambda a, s, b, h, q, kv: sum(f(s * a[h]) for f in activations), table(4)).check()


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tables_of_every_axis_in_every_kind_of_call(layout, reproducible):
    Call(every_axis, table(4, 13), layout, reproducible=reproducible).check()


@pytest.mark.parametrize("layout", ["dense", "ragged"])
def test_gathers_from_a_distances_vector(layout):
    Call(
        lambda a, s, b, h, q, kv: s + jnp.sort(a[:, q - kv])[q * kv - 9], table(4, 13), layout
    ).check()


@pytest.mark.parametrize("reproducible", [False, True])
def test_gradients_of_long_tables(reproducible):
    def function(a, score, b, h, q, kv):
        return score + a[h, jnp.clip(q - kv, 0, 69)]

    call = Call(function, table(4, 70), queries=80, keys=75, reproducible=reproducible)
    call.check()


@pytest.mark.parametrize("seed", range(12))
def test_random_functions(seed, campaign_round):
    seed += 12 * campaign_round
    Call(random_function(seed), random_arrays(seed), LAYOUTS[seed % len(LAYOUTS)]).check()


@pytest.mark.parametrize("share", range(SHARES))
def test_every_random_step_inside_the_kernels(share):
    Call(function_with_share(share), random_arrays(share)).check()


def test_the_kernels_fuzzing_has_every_opcode():
    calls = [Call(function_with_share(share), random_arrays(0)) for share in range(SHARES)]
    assert {name for call in calls for name in call.ops(list(call.learned))} == set(NAMES)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_arithmetic_is_rounded_at_each_step(dtype):
    array = table(13, dtype=dtype)
    call = Call(lambda a, s, b, h, q, kv: (s.astype(dtype) * a[q] + a[kv]) * 3, array)
    score, dlogit, _ = call.pairs()
    array = np.asarray(array)
    expected = (score.astype(dtype) * array[3:12, None] + array[:12]) * np.asarray(3, dtype)
    np.testing.assert_array_equal(call.actual(score, dlogit)[0], expected.astype(np.float32))


def test_gradients_of_16_bit_arrays_are_summed_in_float32():
    def function(a, score, b, h, q, kv):
        return score * a[0, 0] + a[h, q - kv] + a[q % 4][kv]

    narrow = table(4, 13, dtype=jnp.bfloat16)
    score, dlogit, _ = Call(function, narrow).pairs()
    (actual,) = Call(function, narrow).actual(score, dlogit)[2]
    (expected,) = Call(function, narrow.astype(np.float32)).expected(score, dlogit)[2]
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


def test_x64_mode():
    def function(arrays, score, b, h, q, kv):
        a, ids = arrays
        index = jnp.where(q > kv, 3, 0) + q + kv
        bias = jnp.take_along_axis(a[h], index[None], 0, mode="clip")[0] + a[ids[q] % 4, ids[kv]]
        return score * a[0, 0] + bias + (ids[q] == ids[kv]) + jnp.array([q, kv]).sum()

    with jax.enable_x64():
        ids = jnp.arange(13) % 3 * 2**32 + jnp.arange(13) % 2
        Call(function, (table(4, 13, dtype=np.float64), ids)).check()
        assert "int64" in Call(lambda a, s, b, h, q, kv: s + (a[q] - a[kv]), ids).reason()
        times = 1.7e9 + jnp.arange(13.0)
        assert "float64" in Call(lambda a, s, b, h, q, kv: s - abs(a[q] - a[kv]), times).reason()
        assert "float64" in Call(lambda a, s, b, h, q, kv: s + a[q] - a[kv], times).reason()
        assert "mul in int64" in Call(lambda a, s, b, h, q, kv: q.astype(int) * kv >> 32).reason()


def test_entries_that_no_pair_reads_pass_no_nan():
    def function(a, score, b, h, q, kv):
        return score + a[h] * jnp.log(q - kv + 1.0) + jnp.sqrt(a[0] ** 2 * (q - kv + 1))

    def safe(a, score, b, h, q, kv):
        return function(a, score, b, h, jnp.maximum(q, kv), kv)

    call = Call(function, table(4))
    score, dlogit, _ = call.pairs()
    dlogit *= np.arange(3, 12)[:, None] >= np.arange(12)
    (actual,) = call.actual(score, dlogit)[2]
    np.testing.assert_allclose(actual, Call(safe, table(4)).expected(score, dlogit)[2][0], 1e-4)


def test_a_head_of_minus_infinity_passes_no_nan():
    call = Call(lambda a, s, b, h, q, kv: s + jnp.log(a[h]), jnp.arange(4.0))
    score, dlogit, _ = call.pairs()
    dlogit[:, 0, 0] = 0
    expected = dlogit.sum((0, 3, 4)).ravel() / np.maximum(np.arange(4), 1)
    np.testing.assert_allclose(call.actual(score, dlogit)[2][0], expected, 1e-4)


def test_nan_in_a_reproducible_sum_comes_back():
    call = Call(lambda a, s, b, h, q, kv: s * a[h], table(4), reproducible=True)
    score, dlogit, _ = call.pairs()
    dlogit[0, 1, 0, 0, 0] = np.nan
    assert np.isnan(call.actual(score, dlogit)[2][0]).tolist() == [False, False, True, False]


def test_biases_by_distance_share_one_list():
    functions = [
        t5,
        lambda a, s, b, h, q, kv: s + a[h, 0] * (kv - q),
        lambda a, s, b, h, q, kv: s - a[h, 0] * abs(q - kv),
        lambda a, s, b, h, q, kv: a[h][q - kv] + s,
        lambda a, s, b, h, q, kv: s + a[h, q - kv] - jnp.cos(kv - q) + 0.5,
        lambda a, s, b, h, q, kv: s + jnp.where(q >= kv + 3, a[h, 1], -jnp.inf),
    ]
    calls = [Call(function, table(4, 13)) for function in functions]
    calls.append(Call(t5, table(4, 8), queries=300, keys=500))
    assert len({call.traced()[0] for call in calls}) == 1
    assert len({call.traced([0])[0] for call in calls}) == 1
    assert calls[0].ops([0]) == ["score", "load", "add", "logit", "constant", "dscore", "dtable"]


def test_a_difference_of_running_sums_keeps_its_precision():
    sums = 2.0**20 + jnp.arange(13.0)
    Call(lambda a, s, b, h, q, kv: s + (a[q] - a[kv]), sums).check(1e-6)


def test_a_dense_bias_is_one_gather_whatever_its_shape():
    def function(a, score, b, h, q, kv):
        return score + a[b, h, q, kv]

    calls = [Call(function, table(2, 4, *sizes)) for sizes in [(9, 12), (20, 30)]]
    assert calls[0].traced()[0] == calls[1].traced()[0]
    assert calls[0].ops() == ["score", "load", "load", "add", "gather", "add", "logit"]
    calls[0].check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_array_grows_as_queries_times_keys(layout):
    def function(a, score, b, h, q, kv):
        return score + a[q % 4][kv] + jnp.exp(a[kv % 4])[q] + a[h][q - kv] + a[b][kv]

    call = Call(function, table(4, 3000), layout, queries=3000, keys=3000)

    def both_passes():
        program = call.lowered([0])
        return program.tables, program.pull_back([jnp.ones(*x) for x in program.gradient_types])

    equations = jax.make_jaxpr(both_passes)().eqns
    assert max(math.prod(x.aval.shape) for each in equations for x in each.outvars) <= 2**20


@pytest.mark.parametrize("layout", ["paged", "paged_offsets"])
def test_sequences_share_the_tables_that_do_not_depend_on_them(layout):
    call = Call(
        lambda a, s, b, h, q, kv: s + a[h, q - kv] + a[b, 0] + a[0, kv],
        table(4, 13),
        layout,
        keys=999,
    )
    assert sorted(shape[:3] for shape in call.traced()[1] if shape[-1] > 999) == [
        (1, 1, 1),
        (1, 2, 2),
    ]


@pytest.mark.parametrize("layout", ["paged", "paged_offsets"])
def test_no_paged_sequence_has_a_table_of_the_caches_capacity(layout):
    def function(a, score, b, h, q, kv):
        return score + a[b, h] * (kv - q) + (kv < 9 * a[b, 0])

    call = Call(function, table(4, 13), layout, keys=999)
    assert all(shape[0] == 1 for shape in call.traced()[1] if shape[-1] > 999)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a, s, b, h, q, kv: lax.lgamma(s), "lgamma"),
        (lambda a, s, b, h, q, kv: jnp.sort(jnp.stack([s, a[0, q]]))[0], "sort"),
        (lambda a, s, b, h, q, kv: s * jnp.searchsorted(a[0], s), "uses (searchsorted|scan)"),
        (lambda a, s, b, h, q, kv: lax.fori_loop(0, 3, lambda _, x: x * x, s), "scan"),
        (lambda a, s, b, h, q, kv: jnp.tanh(s * a[0]).sum(), "reduce_sum on 3000 elements"),
        (lambda a, s, b, h, q, kv: s + jnp.cumsum(a[q % 4])[kv], "3000 elements for each token"),
        (lambda a, s, b, h, q, kv: s.astype(jnp.float8_e4m3fn), "float8_e4m3fn"),
        (lambda a, s, b, h, q, kv: abs(s * 1j), "complex"),
        (lambda a, s, b, h, q, kv: sum(jnp.sin(s + i) for i in range(300)), "operations"),
        (lambda a, s, b, h, q, kv: sum(a[0, i:][q * kv] for i in range(17)), "tables"),
    ],
)
def test_the_reason_names_what_the_kernels_cannot_do(function, words):
    assert re.search(words, Call(function, table(4, 3000), queries=3000).reason())


def test_graphs_differ_by_constants_but_not_by_arrays():
    def graph_of(array, constant):
        def function(score, b, h, q, kv):
            looped = lax.fori_loop(0, 3, lambda i, x: x * array[i], score)
            return jax.nn.relu(looped) + jnp.take(array, q) * constant

        return trace(function, *DTYPES)[0]

    assert len({graph_of(table(4), 2.0), graph_of(table(4) + 1, 2.0)}) == 1
    assert len({graph_of(table(4), constant) for constant in (2.0, 3.0, 0.0, -0.0)}) == 4


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda h, q, kv: 2 * (q + h) - kv * 2, {"h", "distance"}),
        (lambda h, q, kv: -kv + abs(q - kv) + q > 3, {"distance"}),
        (lambda h, q, kv: q <= kv + 3, {"distance"}),
        (lambda h, q, kv: (q + 2**30) * 5 - kv * 5, {"distance"}),
        (lambda h, q, kv: q <= kv + (2**31 - 1), {"q", "kv"}),
        (lambda h, q, kv: q * 40503001 < kv * 40503001, {"q", "kv"}),
        (lambda h, q, kv: q - h <= kv, {"h", "q", "kv"}),
        (lambda h, q, kv: q + kv, {"q", "kv"}),
        (lambda h, q, kv: q // 2 - kv // 2, {"q", "kv"}),
        (lambda h, q, kv: (q - kv) * q, {"q", "kv"}),
        (lambda h, q, kv: q.astype("uint32") < kv.astype("uint32"), {"q", "kv"}),
    ],
)
def test_dependence(function, expected):
    graph, _ = trace(lambda s, b, *rest: function(*rest), *DTYPES)
    assert dependence(graph, SCORE_ROLES)[graph.output] == expected
