"""The lowering of score functions, run by an interpreter in place of the kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.lowered_calls import LAYOUTS, Call, table
from tests.support.score_functions import (
    SHARES,
    function_with_share,
    random_arrays,
    random_function,
)
from tests.support.score_interpreter import NAMES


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
