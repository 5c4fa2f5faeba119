"""Runs a score function's list of operations in NumPy, as docs/internals/ffi.md defines it."""

import math
import re

import jax.numpy as jnp
import numpy as np

MARGIN = 384
TYPES = np.bool_, np.int32, np.uint32, np.float32
NAMES = re.findall(
    r"\w+",
    """score constant load gather cast bitcast round_to_bfloat16 round_to_float16 select
    add sub mul div rem neg abs sign min max and or xor not shift_left shift_right population_count
    clz eq ne lt le exp exp2 expm1 log log1p tanh logistic pow sqrt rsqrt cbrt sin cos floor ceil
    round_to_even round_away erf logit dscore dtable""",
)


def _div(x, y):
    if x.dtype == np.float32:
        return x / y
    return np.where(y == 0, -1, np.trunc(x / np.where(y == 0, 1, y)).astype(np.int64))


def _rem(x, y):
    if x.dtype == np.float32:
        return np.fmod(x, y)
    return np.where(y == 0, x, np.fmod(x.astype(np.int64), np.where(y == 0, 1, y)))


def _count(y):
    return np.minimum(y.astype(np.uint32), 32).astype(np.int64)


UNARY = {
    "round_to_bfloat16": lambda x: x.astype(jnp.bfloat16),
    "round_to_float16": lambda x: x.astype(np.float16),
    "neg": np.negative,
    "not": np.invert,
    "population_count": lambda x: np.bitwise_count(x.astype(np.uint32)),
    "clz": lambda x: 32 - np.frexp(x.astype(np.uint32).astype(np.float64))[1],
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round_to_even": np.rint,
    "round_away": lambda x: np.trunc(x + np.copysign(np.float64(0.5), x)),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "logit": np.asarray,
    "dscore": np.asarray,
    "dtable": np.asarray,
}
BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _div,
    "rem": _rem,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": lambda x, y: x.astype(np.int64) << _count(y),
    "shift_right": lambda x, y: x.astype(np.int64) >> _count(y),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "pow": np.power,
}
COMPARISONS = "eq", "ne", "lt", "le"


def decode(attribute):
    """The tables' axes, and each operation's name, type and three arguments."""
    version, count, *words = attribute
    assert version == 1
    ops = np.reshape(words[count:], (-1, 5)).tolist()
    return words[:count], [(NAMES[code], TYPES[kind], *rest) for code, kind, *rest in ops]


def names_in(attribute):
    return [name for name, *_ in decode(attribute)[1]]


class Interpreter:
    """`score` is `[*b, G, T, S]`. A paged call gives its rows' `positions` as `[*b, T]`."""

    def __init__(self, attribute, tables, score, positions=None):
        self.axes, self.ops = decode(attribute)
        self.tables, self.shape = [np.asarray(table) for table in tables], score.shape
        queries, keys = score.shape[-2:]
        row, key = np.arange(queries)[:, None], np.arange(keys)
        origin = row if positions is None else queries + np.asarray(positions)[..., None, :, None]
        self.entries = 0, row, key, MARGIN + keys + origin - key
        distances = 2 * MARGIN + queries + keys * (1 if positions is None else 2)
        for axis, table in zip(self.axes, self.tables, strict=True):
            assert table.shape[-1] == (1, queries + MARGIN, keys + MARGIN, distances)[axis]

        self.values = []
        with np.errstate(all="ignore"):
            for name, dtype, *arguments in self.ops:
                result = score if name == "score" else self._run(name, dtype, *arguments)
                self.values.append(np.asarray(result).astype(dtype))

    def result(self, name):
        (value,) = (x for op, x in zip(self.ops, self.values, strict=True) if op[0] == name)
        return np.broadcast_to(value, self.shape)

    def table_gradients(self, dlogit, types):
        """Pairs take turns at the copies. A `dlogit` of zero stands for a hidden pair."""
        marks = [(self.ops[a], b) for name, _, a, b, _ in self.ops if name == "dtable"]
        learned = sorted({read[2] for read, _ in marks})
        results = []
        for table, (shape, dtype) in zip(learned, types, strict=True):
            *leading, rows, entries = self.tables[table].shape
            assert tuple(leading) == shape[:-2]
            sums = np.zeros((*shape[:-1], entries))
            copy = np.arange(dlogit.size).reshape(dlogit.shape) % (shape[-2] // rows)
            for (name, _, own, row, _), slope in marks:
                if own == table:
                    *place, row, entry = self._place(name, table, row)
                    with np.errstate(invalid="ignore"):
                        terms = np.where(dlogit == 0, 0, dlogit * self.values[slope])
                    np.add.at(sums, (*place, copy * rows + row, entry), terms)
            results.append(sums.astype(np.float32) if dtype == np.float32 else in_bins(sums))
            assert results[-1].shape == shape
        return results

    def _place(self, name, table, row):
        *leading, rows, _ = self.tables[table].shape
        assert name == "gather" or row < rows
        row = row if name == "load" else np.clip(self.values[row], 0, rows - 1)
        place = (each[..., None, None] for each in np.indices(leading, sparse=True))
        return *place, row, self.entries[self.axes[table]]

    def _run(self, name, dtype, a, b, c):
        if name == "constant":
            return bool(a) if dtype == np.bool_ else np.uint32(a).view(dtype)
        if name in ("load", "gather"):
            assert self.tables[a].dtype == dtype
            return self.tables[a][self._place(name, a, b)]
        x, y, z = (self.values[each] for each in (a, b, c))
        if name == "cast":
            if x.dtype == np.float32 and dtype in (np.int32, np.uint32):
                limits = np.iinfo(dtype)
                return np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max)
            return x
        if name == "bitcast":
            return x.view(dtype)
        if name == "select":
            assert (x.dtype, y.dtype, z.dtype) == (np.bool_, dtype, dtype)
            return np.where(x, y, z)
        assert dtype == (np.bool_ if name in COMPARISONS else x.dtype)
        if name in BINARY:
            assert x.dtype == y.dtype
            return BINARY[name](x, y)
        return UNARY[name](x) if name in UNARY else getattr(np, name)(x)


def in_bins(sums):
    """The reproducible form, as pairs of words. Bin `i` counts units of 2^(16 i - 150)."""
    bins = np.zeros((*sums.shape, 16), np.int64)
    bins[..., 15] = ~np.isfinite(sums)
    rest = np.where(np.isfinite(sums), sums, 0)
    for index in reversed(range(0, 15, 3)):  # Bins hold far more than 16 bits.
        unit = 2.0 ** (16 * index - 150)
        bins[..., index] = np.trunc(rest / unit)
        rest = rest - bins[..., index] * unit
    return bins.view(np.uint32).reshape(*sums.shape[:-1], -1)
