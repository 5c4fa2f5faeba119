"""Seeded random score functions.

A step that jumps gets only integers or captured numbers, never the score or a rounded result. So
all implementations take the same side of every jump.
"""

import random

import jax
import jax.numpy as jnp
from jax import lax

from tests.support.inputs import normal

SHARES = 3
SHAPES = {"scalar": (), "vector": (11,), "matrix": (4, 13), "cube": (3, 5, 7)}


def random_arrays(seed):
    return {
        name: jnp.asarray(normal(shape, jnp.float32, seed=[seed, index]))
        for index, (name, shape) in enumerate(SHAPES.items())
    }


def _unsigned(x):
    return x.astype(jnp.uint32)


def _rounded(x, dtype):
    """Its gradient would be rounded too, and differently by each implementation."""
    return lax.stop_gradient(x).astype(dtype).astype(x.dtype)


@jax.custom_jvp
def _with_another_slope(x):
    return jnp.sin(x)


_with_another_slope.defjvp(lambda x, dx: (_with_another_slope(*x), dx[0] * (jnp.cos(*x) + 0.5)))

# Each takes what its parameters' first letters say: i an integer, c a condition, x a smooth float,
# r a float that was only read, a the captured arrays. Results stay small.
INTEGERS = [
    lambda i, i2: i + i2,
    lambda i, i2: i - i2,
    lambda i, i2: i * i2 % 17,
    lambda i, i2: (i - 7) // (i2 % 5 + 1),
    lambda i, i2: lax.div(i, i2 % 3 - 1) + lax.rem(i2, i % 3),
    lambda i, i2: jnp.maximum(-i, jnp.sign(i2)) - jnp.minimum(abs(i), i2),
    lambda i, i2: (i & i2) + (~i | 3) - (i2 ^ 5),
    lambda i, i2: (i << (i2 & 3)) >> 2,
    lambda i, i2: (_unsigned(i) * jnp.uint32(2654435761) >> _unsigned(i2 % 8 + 26)).astype(
        jnp.int32
    ),
    lambda i, i2: lax.population_count(i) - lax.clz(abs(i2)) // 4,
    lambda i, i2: (i.astype(jnp.int8) * 37 + i2.astype(jnp.int8)).astype(jnp.int32) // 16,
    lambda c, i, i2: jnp.where(c, i, jnp.clip(i2, -3, 9)),
    lambda r, i: (r * 4).astype(jnp.int32) + i,
    lambda r: lax.bitcast_convert_type(r, jnp.int32) >> 20 & 7,
]
CONDITIONS = [
    lambda i, i2: i < i2,
    lambda i, i2: i >= i2 + 3,
    lambda i, i2: (i % 3 == i2 % 3) ^ (i != 2),
    lambda r, r2: r <= r2,
    lambda c, c2: ~c | c2,
]
READS = [
    lambda a, i: a["vector"][i],
    lambda a, i, i2: a["matrix"][i % 4, i2],
    lambda a, i, i2: a["matrix"][i][i2 % 13],
    lambda a, i, i2: a["cube"][:, 1][i, i2 % 7 - 3],
    lambda a, i: jnp.take(a["vector"], i, fill_value=0.25),
    lambda a, i, i2: a["matrix"].at[i % 6, i2 % 15].get(mode="clip"),
    lambda a, i, i2: a["cube"][jnp.stack([i % 4, 1]), 2, i2 % 9][0],
    lambda a: a["scalar"],
]
FLOATS = [
    lambda x, x2: x + x2,
    lambda x, x2: x - x2,
    lambda x, x2: jnp.tanh(x) * x2,
    lambda x, x2: x / (1 + x2**2),
    lambda x, i: x + jnp.sin(i % 7),
    lambda x, x2: jnp.cos(x) - jax.nn.sigmoid(x2),
    lambda x, x2: jnp.exp(-(x**2)) + jnp.log(2 + x2**2),
    lambda x, x2: jnp.expm1(jnp.tanh(x)) - jnp.log1p(x2**2),
    lambda x, x2: jnp.sqrt(1 + x**2) * lax.rsqrt(2 + x2**2),
    lambda x, x2: jnp.cbrt(1 + x**2) + jnp.exp2(lax.erf(x2)),
    lambda x, x2: (1.5 + jnp.sin(x)) ** jnp.cos(x2),
    lambda x, x2: jnp.logaddexp(x, x2) - jax.nn.silu(x2),
    lambda x, x2: _with_another_slope(x) + lax.stop_gradient(jnp.tanh(x2)),
    lambda c, x, x2: jnp.where(c, x, -x2),
    lambda x, r, r2: x + jnp.maximum(r, abs(r2) - 1) - jnp.minimum(r2, 0.5),
    lambda x, r, r2: x + jnp.floor(r) - jnp.ceil(r2) + jnp.sign(r) * lax.rem(r2, 0.75),
    lambda x, i, i2: x + (jnp.round(i % 9 / 2) - lax.round(i2 % 9 / 2)) / 2,
    lambda x, r, r2: x * _rounded(r, jnp.bfloat16) / 4 - _rounded(r2, jnp.float16),
]
STEPS = {"i": INTEGERS, "c": CONDITIONS, "r": READS, "x": FLOATS}


def _parameters(step):
    return [name[0] for name in step.__code__.co_varnames[: step.__code__.co_argcount]]


def _apply(step, pools, choose):
    return step(*(choose(pools[kind]) for kind in _parameters(step)))


def _pools(arrays, score, indices, first_read):
    return {"a": [arrays], "x": [score], "i": indices, "r": [first_read], "c": [indices[-1] > 1]}


def random_function(seed, steps=12):
    """A function of `random_arrays`, and then of score_mod's arguments."""

    def function(arrays, score, b, h, q, kv):
        rng = random.Random(seed)
        pools = _pools(arrays, score, [b, h, q, kv, q - kv], arrays["vector"][kv % 11])

        def recent(pool):
            return pool[max(rng.randrange(len(pool)), rng.randrange(len(pool)))]

        total = score
        for _ in range(steps):
            kind = rng.choice("iiicrrxxxx")
            pools[kind].append(_apply(rng.choice(STEPS[kind]), pools, recent))
            if kind == "r":
                pools["x"].append(pools["r"][-1])
            if kind in "rx":
                total += jnp.tanh(pools["x"][-1] / 2) if rng.random() < 0.5 else pools["x"][-1] / 4
        return total

    return function


def function_with_share(share):
    """Has one of every `SHARES` steps, and gives them operands that no table can hold."""

    def function(arrays, score, b, h, q, kv):
        rng = random.Random(0)
        indices = [(q + 2 * kv) % 19 - 6, (3 * q + kv + b) % 23 - 9, (q * kv + h) % 13 - 4]
        pools = _pools(arrays, score, indices, arrays["vector"][indices[0]])
        pools["r"].append(arrays["cube"][b % 3, indices[1] % 5, indices[2] % 7])
        pools["x"].append(score * arrays["scalar"] / 4 + arrays["matrix"][h % 4, q % 13])
        pools["c"].append(indices[0] < 4)
        total = score + arrays["vector"][jnp.clip(q - kv, -5, 5)] * arrays["vector"][kv % 11]
        for kind, steps in STEPS.items():
            for step in steps[share::SHARES]:
                turns = iter(range(rng.randrange(6), 9))
                result = _apply(
                    step, pools, lambda pool, turns=turns: pool[next(turns) % len(pool)]
                )
                total += (result % 5 if kind == "i" else result) / 4
        return total

    return function
