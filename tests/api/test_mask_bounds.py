"""A `mask_mod`'s bounds on each block, against brute force."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_fmha import create_block_mask
from jax_fmha._graph import trace
from jax_fmha._xla import intervals
from jax_fmha._xla.mask_function import MaskFunction
from tests.support.mask_functions import assert_is, brute_force, by_block, causal, documents, held

INT32 = np.iinfo(np.int32)


def bounds_of(mask_mod, queries, keys, first=0):
    graph, captured = trace(mask_mod, *[jnp.int32] * 4)

    @jax.jit
    def bounds(captured, position, key):
        zero = jnp.int32(0)
        return MaskFunction(graph, captured, zero[None], zero, position, key).bounds()

    position = np.arange(queries, dtype=np.int32) + np.int32(first)
    grid = -(-queries // 128), -(-keys // 128)
    found = bounds(captured, position, np.arange(keys, dtype=np.int32))
    return [np.broadcast_to(each, grid) for each in found]


def assert_bounds_hold(mask_mod, queries=600, keys=700, first=0):
    must, may = bounds_of(mask_mod, queries, keys, first)
    every, some = by_block(brute_force(mask_mod, queries, keys, first=first)[0, 0])
    assert not (must & ~every).any()
    assert not (some & ~may).any()


def with_nan(index):
    return jnp.arange(700.0).at[index].set(jnp.nan)


def coin(q, kv):
    return jax.random.bernoulli(jax.random.fold_in(jax.random.key(q // 128), kv // 128))


AWKWARD = {
    "sum wraps": lambda q, kv: q <= kv + (INT32.max - 300),
    "difference wraps": lambda q, kv: (INT32.min + 400 + q) - 2 * kv < 0,
    "product wraps": lambda q, kv: (q * 2**13) * (kv * 4) >= 0,
    "scaled sides wrap": lambda q, kv: q * 2**23 >= kv * 2**23,
    "abs of the lowest": lambda q, kv: abs(INT32.min + q + kv) > 0,
    "unsigned difference": lambda q, kv: q.astype(jnp.uint32) - kv.astype(jnp.uint32) < 300,
    "floor division": lambda q, kv: (q - 2 * kv) // -130 > 1,
    "division by zero": lambda q, kv: lax.div(q + 1000, kv - 200) >= 0,
    "remainder": lambda q, kv: (2 * q - 3 * kv) % 1100 < 600,
    "truncated remainder": lambda q, kv: lax.rem(q - 2 * kv, kv // 300 + 700) > -350,
    "int8": lambda q, kv: (q + kv).astype(jnp.int8) < 127,
    "cast to bool": lambda q, kv: (q + kv - 450).astype(bool),
    "cast to int": lambda q, kv: (q * 1e7 - kv * 0.5).astype(jnp.int32) >= 0,
    "bfloat16": lambda q, kv: (q + kv).astype(jnp.bfloat16) < 511,
    "float16 overflows": lambda q, kv: (q * kv).astype(jnp.float16) * 0 == 0,
    "NaN in a table": lambda q, kv: with_nan(200)[q] + 1000 > with_nan(450)[kv],
    "NaN is unequal": lambda q, kv: ~(jnp.maximum(with_nan(200)[q], kv) >= 0),
    "NaN from a root": lambda q, kv: jnp.sqrt(q - 0.5 * kv) < 100,
    "NaN from infinities": lambda q, kv: 1 / (q - 200.0) - 1 / (kv - 200.0) <= jnp.inf,
    "pole": lambda q, kv: 1 / (q + kv - 450.0) < 2,
    "square": lambda q, kv: (q - 2 * kv) ** 2 > 0,
    "gather by both": lambda q, kv: held(np.arange(1300) != 450)[q + kv],
    "gather by blocks": lambda q, kv: held(np.tri(5, 6, dtype=bool))[q // 128, kv // 100],
    "gather that fills": lambda q, kv: (
        jnp.ones((3, 9)).at[q // 128, kv // 128].get(mode="fill") > 0
    ),
    "gather from a row": lambda q, kv: (jnp.arange(20) * 50 < q)[kv // 128],
    "gather by distance": lambda q, kv: held(np.arange(1400) != 900)[q - kv + 700],
    "searchsorted": lambda q, kv: jnp.searchsorted(held([100, 450, 451, 900]), q + kv) != 2,
    "searchsorted on each side": lambda q, kv: (
        jnp.searchsorted(held([100, 450]), q) == jnp.searchsorted(held([100, 450]), kv)
    ),
    "bits": lambda q, kv: ((q ^ kv) >> 7 == 0) | ((q & kv) > 500) | ((q - 2 * kv) >> 8 == -2),
    "list": lambda q, kv: (held([[0, 3], [1, 3], [2, 2]])[q // 256] == kv // 128).any(),
    "vector": lambda q, kv: ((jnp.stack([q // 25, q % 25]) - kv // 30) ** 2).sum() < 300,
    "branches": lambda q, kv: lax.switch((q + kv) // 400, [lambda: q > 9, lambda: kv < 0] * 2),
    "exponential": lambda q, kv: jnp.exp((q - 2 * kv) / 4) * 0 < jnp.log(q + kv - 100.0),
    "sum of floats": lambda q, kv: jnp.stack([q * 1e6, kv * 1e-3, q * -1e6]).sum() > 0.3,
    "relu": lambda q, kv: jax.nn.relu(q - 1.5 * kv) > 0,
    "random keys": coin,
    "constant": lambda q, kv: True,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_bounds_hold(name):
    assert_bounds_hold(lambda b, h, q, kv: AWKWARD[name](q, kv))


@pytest.mark.parametrize("first", [-300, INT32.max - 300])
def test_bounds_hold_at_any_position(first):
    assert_bounds_hold(lambda b, h, q, kv: (q >= kv + 3) ^ ((q - kv) // 200 % 2 == 0), first=first)


def random_expression(rng, depth):
    """A function of q and kv that gives an int32."""
    if depth == 0:
        factor = int(rng.choice([1, 1, 1, -1, 3, 2**21]))
        shift = int(rng.choice([0, -350, 77, INT32.max - 400]))
        side, divisor = rng.integers(2), int(rng.choice([1, 1, 50, 128, 256]))
        return lambda *sides: sides[side] // divisor * factor + shift
    x, y = random_expression(rng, depth - 1), random_expression(rng, rng.integers(depth))
    number = int(rng.choice([-700, -3, 5, 300, 1000]))
    operations = [
        *(jnp.add, jnp.subtract, jnp.subtract, jnp.multiply, jnp.minimum, jnp.maximum),
        *(jnp.floor_divide, jnp.remainder, jnp.bitwise_and, jnp.bitwise_xor),
        lambda x, y: abs(x - y),
        lambda x, y: (x + y) // number,
        lambda x, y: (x - y) % number,
        lambda x, y: jnp.where(x > y, x, number),
        lambda x, y: (x + y).astype(jnp.int16).astype(jnp.int32),
        lambda x, y: jnp.floor(x / 4 - y).astype(jnp.int32),
    ]
    operation = operations[rng.integers(len(operations))]
    return lambda q, kv: operation(x(q, kv), y(q, kv))


@pytest.mark.parametrize("seed", range(12))
def test_bounds_hold_for_random_functions(seed):
    rng = np.random.default_rng(seed)
    x, y = random_expression(rng, 3), random_expression(rng, 1)
    compare = [jnp.less, jnp.greater_equal, jnp.not_equal][seed % 3]
    assert_bounds_hold(lambda b, h, q, kv: compare(x(q, kv), y(q, kv)))


INTEGER_RULES = [
    *("add", "sub", "mul", "div", "rem", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"),
    *("and", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("name", INTEGER_RULES)
def test_intervals_of_bytes_hold_every_result(name, dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    starts = rng.choice([limits.min, -9, -3, -1, 0, 1, 2, 7, 60, 120, limits.max - 4], (2, 3000))
    low = np.clip(starts + rng.integers(-2, 3, starts.shape), limits.min, limits.max)
    high = np.minimum(low + rng.choice([0, 0, 1, 5, 15], starts.shape), limits.max)
    operation = getattr(lax, f"bitwise_{name}" if name in ("and", "or", "xor") else name)

    @jax.jit
    def bounds_and_results(low, high, x, y):
        operands = list(map(intervals.Interval, low, high))
        found = intervals.bounds_of(name, {}, lambda *each: [operation(*each)], operands)
        return found[0], operation(*jnp.broadcast_arrays(x[:, None], y[None]))

    x, y = np.minimum(low[:, None] + np.arange(16)[:, None], high[:, None]).astype(dtype)
    found, results = bounds_and_results(low.astype(dtype), high.astype(dtype), x, y)
    assert (found.low <= np.min(results, (0, 1))).all()
    assert (found.high >= np.max(results, (0, 1))).all()


def near(q, kv, size, reach):
    return abs(jnp.clip(q, reach, size - 1 - reach) - kv) <= reach


def neighbours(b, h, q, kv):
    return near(q // 128, kv // 128, 128, 6) & near(q % 128, kv % 128, 128, 6)


def video(b, h, q, kv):
    q, kv = (jnp.unravel_index(index // 384, (5, 6, 10)) for index in (q, kv))
    return near(q[0], kv[0], 5, 1) & near(q[1], kv[1], 6, 1) & near(q[2], kv[2], 10, 1)


def prefixed_documents(b, h, q, kv):
    lengths = np.array([9000, 300, 5000, 1200, 7000, 68, 2200, 8000], np.int32)
    ids, starts = held(np.repeat(np.arange(8), lengths)), held(np.cumsum(lengths) - lengths)
    return (ids[q] == ids[kv]) & ((q >= kv) | (kv - starts[ids[kv]] < 256))


@pytest.mark.parametrize(
    ("mask_mod", "tokens", "most"),
    [
        (causal, 32768, 256),
        (lambda b, h, q, kv: (q >= kv) & (q - kv < 1000), 32768, 3 * 256),
        (lambda b, h, q, kv: (q - kv) % 4096 < 1024, 32768, 256 * 256 // 16),
        (prefixed_documents, 32768, 4 * 256),
        (neighbours, 16384, 13 * 128),
        (video, 115200, 0),
    ],
)
def test_bounds_decide_nearly_all_blocks(mask_mod, tokens, most):
    must, may = bounds_of(mask_mod, tokens, tokens)
    assert (may & ~must).sum() <= most


@pytest.mark.parametrize("tokens", [2**17, 2**20])
def test_memory_is_far_below_a_bit_for_each_pair(tokens):
    def build(ids):
        return create_block_mask(documents(ids), tokens, tokens, batch=1)

    compiled = jax.jit(build).lower(jax.ShapeDtypeStruct((1, tokens), jnp.int32)).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < tokens**2 / 8 / 8


CHAINS = {
    "row": lambda a, b, h, q, kv: a[0][q % 4][kv],
    "pair": lambda a, b, h, q, kv: a[h, q - 150][kv - 7],
    "column": lambda a, b, h, q, kv: a[h][:, kv][q % 5],
    "window": lambda a, b, h, q, kv: lax.dynamic_slice(a[h, 1], [q], [20])[kv % 20],
    "narrow index": lambda a, b, h, q, kv: a[1, (q % 4).astype(jnp.uint8)][kv],
    "computed row": lambda a, b, h, q, kv: (~a[h, q % 4])[kv],
}


@pytest.mark.parametrize("name", CHAINS)
def test_chained_indexing(name):
    mask_mod = functools.partial(
        CHAINS[name], held(np.random.default_rng(0).random((2, 4, 290)) < 0.7)
    )
    assert_is(create_block_mask(mask_mod, 200, 300, heads=2), brute_force(mask_mod, 200, 300, 1, 2))


@pytest.mark.parametrize("name", ["row", "pair", "column"])
def test_chained_indexing_copies_no_row_for_each_token(name):
    tokens = 2**16

    def build(array):
        return create_block_mask(functools.partial(CHAINS[name], array), tokens, tokens, heads=1)

    compiled = jax.jit(build).lower(jax.ShapeDtypeStruct((2, 4, tokens), bool)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tokens**2 / 8 / 8
