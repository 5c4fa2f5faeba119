"""The list of operations that carries a score function through the custom call.

Its numbers are those of cc/core/problem/score_ops.h. Exported programs hold them.
"""

import enum
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

VERSION = 1
MAX_OPS = 1024
MAX_TABLES = 16
_OP_WORDS = 5


class UnsupportedError(Exception):
    """The kernels cannot run a function. The message continues "score_mod ..."."""


class Axis(enum.IntEnum):
    """What a table's entries run along."""

    NONE = 0
    QUERY = 1
    KEY = 2
    DISTANCE = 3


class Type(enum.IntEnum):
    BOOL = 0
    INT32 = 1
    UINT32 = 2
    FLOAT32 = 3

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.name.lower())


class Code(enum.IntEnum):
    SCORE = 0
    CONSTANT = 1
    LOAD = 2
    GATHER = 3
    CAST = 4
    BITCAST = 5
    ROUND_TO_BFLOAT16 = 6
    ROUND_TO_FLOAT16 = 7
    SELECT = 8
    ADD = 9
    SUB = 10
    MUL = 11
    DIV = 12
    REM = 13
    NEG = 14
    ABS = 15
    SIGN = 16
    MIN = 17
    MAX = 18
    AND = 19
    OR = 20
    XOR = 21
    NOT = 22
    SHIFT_LEFT = 23
    SHIFT_RIGHT = 24
    POPULATION_COUNT = 25
    CLZ = 26
    EQ = 27
    NE = 28
    LT = 29
    LE = 30
    EXP = 31
    EXP2 = 32
    EXPM1 = 33
    LOG = 34
    LOG1P = 35
    TANH = 36
    LOGISTIC = 37
    POW = 38
    SQRT = 39
    RSQRT = 40
    CBRT = 41
    SIN = 42
    COS = 43
    FLOOR = 44
    CEIL = 45
    ROUND_TO_EVEN = 46
    ROUND_AWAY = 47
    ERF = 48
    LOGIT = 49
    DSCORE = 50
    DTABLE = 51
    EXPECT = 52


COMPARISONS = frozenset({Code.EQ, Code.NE, Code.LT, Code.LE})
_COMMUTATIVE = frozenset(
    {Code.ADD, Code.MUL, Code.MIN, Code.MAX, Code.AND, Code.OR, Code.XOR, Code.EQ, Code.NE}
)
_FOLDED: Mapping[Code, Callable[..., Any]] = {
    Code.ADD: operator.add,
    Code.SUB: operator.sub,
    Code.MUL: operator.mul,
    Code.NEG: operator.neg,
    Code.EQ: operator.eq,
    Code.NE: operator.ne,
    Code.LT: operator.lt,
    Code.LE: operator.le,
}
_RIGHT_IDENTITIES = {Code.ADD: 0, Code.SUB: 0, Code.MUL: 1, Code.DIV: 1}


class Op(NamedTuple):
    code: Code
    type: Type
    operands: tuple[int, ...] = ()
    bits: int = 0  # Of a constant.
    source: int = 0  # The caller's number for what a load or a gather reads.


class Place(NamedTuple):
    table: int
    row: int


class OpList:
    """Makes each op only once, and none whose result is already there."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._numbers: dict[Op, int] = {}
        self._ranks: list[tuple[bool, int]] = []

    def type_of(self, op: int) -> Type:
        return self.ops[op].type

    def value_of(self, op: int) -> Any:
        """A constant's NumPy scalar, or None."""
        code, kind, _, bits, _ = self.ops[op]
        if code != Code.CONSTANT:
            return None
        return np.bool_(bits) if kind == Type.BOOL else np.uint32(bits).view(kind.dtype)

    def score(self) -> int:
        return self._add(Op(Code.SCORE, Type.FLOAT32))

    def constant(self, value: Any, kind: Type) -> int:
        with np.errstate(over="ignore"):
            number = np.asarray(value).astype(kind.dtype)
        bits = number if kind == Type.BOOL else number.view(np.uint32)
        return self._add(Op(Code.CONSTANT, kind, bits=int(bits)))

    def read(self, source: int, axis: Axis, kind: Type, row: int | None = None) -> int:
        """Loads, or gathers if there is an op that gives the row."""
        code, operands = (Code.LOAD, ()) if row is None else (Code.GATHER, (row,))
        return self._add(Op(code, kind, operands, source=source), axis)

    def convert(self, code: Code, op: int, kind: Type) -> int:
        return op if self.type_of(op) == kind else self._add(Op(code, kind, (op,)))

    def select(self, condition: int, chosen: int, other: int) -> int:
        if (known := self.value_of(condition)) is not None or chosen == other:
            return chosen if known else other
        return self._add(Op(Code.SELECT, self.type_of(chosen), (condition, chosen, other)))

    def apply(self, code: Code, *operands: int | float) -> int:
        """A `float` stands for a constant of the other operands' type."""
        kind = next(self.type_of(each) for each in operands if isinstance(each, int))
        ops = [each if isinstance(each, int) else self.constant(each, kind) for each in operands]
        if code in _COMMUTATIVE:
            ops.sort(key=lambda op: (self.ops[op].code == Code.CONSTANT, self._ranks[op]))
        kind = Type.BOOL if code in COMPARISONS else kind
        simpler = self._simplified(code, kind, ops)
        return self._add(Op(code, kind, tuple(ops))) if simpler is None else simpler

    def needed_for(self, results: Sequence[int]) -> list[int]:
        """The live ops, in an order that does not depend on the one that they were made in."""
        order: dict[int, None] = {}
        pending = list(reversed(results))
        while pending:
            missing = [each for each in self.ops[pending[-1]].operands if each not in order]
            if missing:
                pending.append(missing[0])
            else:
                order[pending.pop()] = None
        return list(order)

    def encode(
        self, order: Sequence[int], axes: Sequence[Axis], places: Mapping[int, Place]
    ) -> tuple[int, ...]:
        """The attribute. `places` says where each source is."""
        numbers = {op: number for number, op in enumerate(order)}
        words = [VERSION, len(axes), *axes]
        for code, kind, operands, bits, source in (self.ops[op] for op in order):
            arguments = [numbers[each] for each in operands]
            if code == Code.CONSTANT:
                arguments = [bits]
            elif code == Code.LOAD:
                arguments = list(places[source])
            elif code == Code.GATHER:
                arguments = [places[source].table, *arguments]
            words += [code, kind, *arguments, 0, 0, 0][:_OP_WORDS]
        return tuple(map(int, words))

    def _simplified(self, code: Code, kind: Type, ops: Sequence[int]) -> int | None:
        values = [self.value_of(op) for op in ops]
        is_float_division = code == Code.DIV and kind == Type.FLOAT32
        if (code in _FOLDED or is_float_division) and None not in values:
            with np.errstate(all="ignore"):
                return self.constant(_FOLDED.get(code, operator.truediv)(*values), kind)
        if code in _RIGHT_IDENTITIES and values[1] == _RIGHT_IDENTITIES[code]:
            return ops[0]
        if code == Code.SUB and values[1] is not None and kind == Type.FLOAT32:
            return self.apply(Code.ADD, ops[0], float(-values[1]))
        if is_float_division and values[1] is not None and 2**-126 <= abs(values[1]) <= 2**126:
            return self.apply(Code.MUL, ops[0], 1 / float(values[1]))  # As XLA does under jit.
        if self.ops[ops[0]].code == code and code in (Code.NEG, Code.NOT):
            return self.ops[ops[0]].operands[0]
        return None

    def _add(self, op: Op, axis: Axis = Axis.NONE) -> int:
        if op not in self._numbers:
            self._numbers[op] = len(self.ops)
            self.ops.append(op)
            # Orders commutative operands by their structure. Tuples of integers hash alike in all
            # processes, so the disk cache finds the kernel again.
            ranks = [self._ranks[each] for each in op.operands]
            lacks_score = op.code != Code.SCORE and all(lacks for lacks, _ in ranks)
            digest = hash((int(op.code), int(op.type), op.bits, int(axis), *ranks))
            self._ranks.append((lacks_score, digest))
        return self._numbers[op]


def with_logit_sums(attribute: tuple[int, ...]) -> tuple[int, ...]:
    """Adds a last table, by query, on which the logit seems to depend with a derivative of one."""
    version, tables, *words = attribute
    axes, ops = words[:tables], words[tables:]
    count, kind = len(ops) // _OP_WORDS, Type.FLOAT32
    ops += [Code.LOAD, kind, tables, 0, 0]
    ops += [Code.CONSTANT, kind, int(np.float32(1).view(np.uint32)), 0, 0]
    ops += [Code.DTABLE, kind, count, count + 1, 0]
    return tuple(map(int, (version, tables + 1, *axes, Axis.QUERY, *ops)))
