"""The benchmarks' own calls and checks, at small sizes, with neither peers nor a clock."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import pytest

from benchmarks import attention, ceilings, sweep, timing, wall_clock, workload
from benchmarks.options import Option
from benchmarks.report import Run
from benchmarks.table import WORKLOADS
from tests.support.inputs import normal

KINDS = (
    *("model/softcap-8k", "train/pair-bias", "train/window-1k", "fp8/d128-16k-causal"),
    *("decode/fp8-cache", "mla/16-heads", "cascade/128x16k", "merge/2x16384"),
    *(
        each.name
        for each in WORKLOADS
        if each.name.startswith("feature/") and "spare" not in each.name
    ),
)
SMALL = {
    "batch": 2,
    "tokens": 128,
    "sequences": 2,
    "keys": 128,
    "count": 3,
    "longest": 40,
    "shared_keys": 256,
}


def shrunk(original):
    if isinstance(original, Option):
        return dataclasses.replace(original, base=shrunk(original.base))
    sizes = {name: size for name, size in SMALL.items() if hasattr(original, name)}
    return dataclasses.replace(original, **sizes)


@pytest.fixture(autouse=True)
def without_a_gpu(cpu_handlers, emulator, monkeypatch):
    def stand_in(row, *inputs):
        window = None if row.left is None else (row.left, 0)
        return jax.nn.dot_product_attention(*inputs, is_causal=row.causal, local_window_size=window)

    emulator(multiprocessors=2)
    monkeypatch.setattr(workload, "_noise", lambda: jnp.asarray(normal(2**20)))
    monkeypatch.setattr(workload, "SEED_DISTANCE", 2**17 + 1)
    monkeypatch.setattr(attention.Attention, "cudnn", stand_in)
    monkeypatch.setattr(timing, "require_gpu", lambda: None)
    monkeypatch.setattr(timing, "median_seconds", lambda calls, **_: dict.fromkeys(calls, 1e-6))
    monkeypatch.setattr(ceilings, "measure", lambda name: {name: 1000.0})


def small_row(name):
    [row] = [shrunk(each) for each in WORKLOADS if each.name == name]
    return row


@pytest.mark.parametrize("name", KINDS)
def test_a_row(name):
    row = small_row(name)
    run = Run("NVIDIA H100", "", {row.name: row.measure()})
    assert run.ratio(row) > 0
    assert run.row(row).startswith(f"|{row.name}|")


def test_the_sweep(monkeypatch, capsys):
    shapes = list(itertools.islice(sweep.shapes(), sweep.COUNT))
    assert {each.heads[0] // each.heads[1] for each in shapes} == set(sweep.GROUPS)
    assert {each.sizes[0] for each in shapes} == set(sweep.SIZES)
    lengths = [each.tokens for each in shapes]
    assert (min(lengths) < 120, max(lengths) > 30_000) == (True, True)

    both_passes = {each.name: dataclasses.replace(shrunk(each), heads=(2, 1)) for each in shapes}
    monkeypatch.setattr(sweep, "shapes", both_passes.values)
    monkeypatch.setattr("sys.argv", ["sweep"])
    sweep.main()
    assert "0 of 2 are below" in capsys.readouterr().out


def test_the_wall_clock(monkeypatch, capsys):
    row = dataclasses.replace(small_row("model/llama-8k"), batch=1, tokens=8, heads=(2, 1))
    for name, value in (("WORKLOADS", [row]), ("LOAD_SECONDS", 0), ("EAGER_CALLS", 2)):
        monkeypatch.setattr(wall_clock, name, value)
    wall_clock.main()
    printed = capsys.readouterr().out
    assert [printed.count(each) for each in ("on the host", "sustained", " at ")] == [4, 2, 2]
