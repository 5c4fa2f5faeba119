"""Reads the collectives of a program from its scheduled HLO."""

import functools
import math
import re
from typing import NamedTuple

from tests.support.gpu_compiler import COLLECTIVES

_COLLECTIVE = re.compile(rf"= (.*?) ({'|'.join(COLLECTIVES)})(-done)?\(%?([\w.-]+)")


class Transfer(NamedTuple):
    kind: str
    result_bytes: int
    count: int  # Loops repeat it.
    overlaps: bool  # Whether it starts before an attention kernel, and ends after.

    def bytes_sent(self, devices):
        """By each device, over all repeats."""
        shares = {"collective-permute": 1, "reduce-scatter": devices - 1}
        return self.count * self.result_bytes * shares.get(self.kind, 1 - 1 / devices)


def transfers_of(program):
    blocks = re.findall(r"(?ms)^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", program.text)
    computations = {name: body.splitlines() for _, name, body in blocks}

    def called_by(line):
        names = re.findall(
            r"(?:body|calls|_computation|_computations|to_apply)=(\{.*?\}|\S+)", line
        )
        return [name for name in re.findall(r"[\w.-]+", " ".join(names)) if name in computations]

    @functools.cache
    def runs_a_kernel(line):
        inside = (each for name in called_by(line) for each in computations[name])
        return 'target="jax_fmha_' in line or any(map(runs_a_kernel, inside))

    def within(name, count):
        lines = computations[name]
        for index, line in enumerate(lines):
            if match := _COLLECTIVE.search(line):
                shapes, kind, is_done, operand = match.groups()
                defines = re.compile(rf"\s*%?{re.escape(operand)} =").match
                start = next(at for at, each in enumerate(lines) if defines(each))
                between = lines[start:index] if is_done else ()
                yield Transfer(kind, _bytes_of(shapes), count, any(map(runs_a_kernel, between)))
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            for inner in called_by(line):
                yield from within(inner, count * (int(trips[1]) if trips else 1))

    return list(within(next(name for is_entry, name, _ in blocks if is_entry), 1))


def _bytes_of(shapes):
    return sum(
        int(bits) // 8 * math.prod(map(int, sizes.split(",")))
        for bits, sizes in re.findall(r"[a-z]+(\d+)\[([\d,]+)\]", shapes)
    )
