"""The benchmarks' calls, checks, chains and arithmetic, with neither peers nor a GPU."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import os
import re
import shutil
import types
from concurrent.futures import BrokenExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from benchmarks import (
    attention,
    calls,
    drop_in,
    drop_in_sweep,
    indexer,
    measurement,
    preparation,
    programmable,
    report,
    sparse,
    sweep,
    timing,
    wall_clock,
    worker,
    workload,
)
from benchmarks.calls import CHAIN_LENGTH, Call
from benchmarks.measurement import Result
from benchmarks.options import Option
from benchmarks.report import Run
from benchmarks.serving import Paged
from benchmarks.table import WORKLOADS
from benchmarks.timing import Event, Timing
from benchmarks.worker import Worker
from benchmarks.workload import OURS, WITHOUT_OPTION, Case
from tests.support.gpu_compiler import Program, array, h100s
from tests.support.inputs import normal
from tests.support.programs import needs_kernels

KINDS = (
    *("model/softcap-8k", "train/pair-bias", "train/window-1k", "fp8/d128-16k-causal"),
    *("decode/fp8-cache", "mla/16-heads", "cascade/128x16k", "merge/2x16384"),
    *(each.name for each in WORKLOADS if each.name.startswith("feature/")),
    *("flex/alibi", "flex/relative", "flex/t5-train", "flex/documents-train"),
    *("flex/neighbours", "flex/video", "sparse/blocks-train"),
    *("float32/d64-train", "jvp/d64", "short/swin-train"),
    *("topk/latents-train", "topk/blocks-train", "topk/decode-fp8"),
    *("topk/indexer", "topk/indexer-decode"),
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
    if isinstance(original, drop_in.DropIn):
        tokens = tuple(min(each, 80) for each in original.tokens)
        return dataclasses.replace(original, batch=2, tokens=tokens, heads=(4, 2))
    if isinstance(original, indexer.Indexer):
        tokens = min(original.tokens, 9)
        return dataclasses.replace(original, sequences=2, tokens=tokens, keys=128, k=16)
    if isinstance(original, sparse.Sparse):
        return dataclasses.replace(original, tokens=3, keys=256, count=4)
    if isinstance(original, Paged):
        return dataclasses.replace(original, queries=original.queries[:2], keys=(128, 100))
    sizes = {name: size for name, size in SMALL.items() if hasattr(original, name)}
    return dataclasses.replace(original, **sizes)


@pytest.fixture
def clock(monkeypatch):
    """Launches take the times in this list, and then a millisecond."""
    timings = []

    def time_launches(launches):
        return dict.fromkeys(launches, timings.pop(0) if timings else Timing(1e-3, 1))

    monkeypatch.setattr(timing, "time_launches", time_launches)
    return timings


@pytest.fixture
def little_noise(monkeypatch):
    monkeypatch.setattr(workload, "_noise", lambda: jnp.asarray(normal(2**20)))
    monkeypatch.setattr(workload, "SEED_DISTANCE", 2**17 + 1)


@pytest.fixture
def without_a_gpu(cpu_handlers, emulator, clock, little_noise, monkeypatch):
    def stand_in(row, *inputs):
        window = None if row.left is None else (row.left, 0)
        return jax.nn.dot_product_attention(*inputs, is_causal=row.causal, local_window_size=window)

    emulator(num_sms=2)
    monkeypatch.setattr(attention.Attention, "cudnn", stand_in)
    monkeypatch.setattr(drop_in.DropIn, "suits_cudnn", lambda _: False)
    monkeypatch.setattr(timing, "require_gpu", lambda: None)
    monkeypatch.setattr(programmable, "has_torch", lambda: False)


def small_row(name):
    [row] = [shrunk(each) for each in WORKLOADS if each.name == name]
    return row


@pytest.mark.parametrize("name", KINDS)
def test_a_row(without_a_gpu, name):
    row = small_row(name)
    result = measurement.measure(case := row.prepare())
    assert (result.problems, result.rates.keys()) == ([], case.calls.keys())
    assert Run("", "", {}, {row.name: result}).row(row).startswith(f"|{row.name}|")


@pytest.mark.parametrize(("name", "keys"), [("neighbours", 13 * 13), ("video", 27 * 384)])
def test_windows_are_shifted_inwards(name, keys):
    row = programmable.ROWS[f"flex/{name}"]
    q, k = np.linspace(0, row.tokens - 1, 50, dtype=int)[:, None], np.arange(row.tokens)
    visible = row.is_visible(np, None, 0, 0, q, k)
    assert (visible.sum(1) == keys).all()
    assert np.take_along_axis(visible, q, 1).all()


def test_a_masks_work_is_that_of_its_visible_pairs():
    documents = dataclasses.replace(programmable.ROWS["flex/documents"], tokens=512)
    pairs = 256 * 256 + sum(range(257, 513))
    assert documents.operations() == 2 * 256 * 32 * pairs
    blocks = dataclasses.replace(programmable.ROWS["sparse/blocks-train"], tokens=512)
    assert blocks.operations() == 3.5 * 2 * 256 * 128**2 * int(blocks.array().sum())


def test_t5s_buckets():
    distances = np.array([0, 7, 8, 11, 12, 15, 16, 22, 23, 31, 32, 45, 46, 63, 64, 90, 91, 4000])
    buckets = np.array([0, 7, *np.repeat(range(8, 16), 2)])
    bucket_of = functools.partial(programmable.t5, jnp, jnp.arange(32)[None], 0, 0, 0)
    np.testing.assert_array_equal(bucket_of(distances, 0), buckets)
    np.testing.assert_array_equal(bucket_of(0, distances[1:]), 16 + buckets[1:])


def test_a_peer_can_be_left_out(clock, monkeypatch):
    row = types.SimpleNamespace(
        name="row", prepare=lambda: negations(one=jnp.abs, two=jnp.negative)
    )
    monkeypatch.setattr(worker, "WORKLOADS", [row])
    result = worker.measure("row", ["one"])
    assert (list(result.rates), result.problems) == ([OURS, "two"], [])


def test_the_preparation(without_a_gpu, monkeypatch, capsys):
    folders = []

    class InThisProcess(Worker):
        def run(self, function, *arguments):
            folders.append(os.environ["JAX_FMHA_CACHE_DIR"])
            return function(*arguments)

    rows = {name: shrunk(row) for name, row in programmable.ROWS.items()}
    changes = {"ROWS": rows, "Worker": InThisProcess, "SCORES": ["flex/t5-train"], "BUILDS": 1}
    for name, value in changes.items():
        monkeypatch.setattr(preparation, name, value)
    monkeypatch.setattr("sys.argv", ["preparation"])
    preparation.main()
    printed = capsys.readouterr().out
    assert [printed.count(each) for each in ("wall clock", "device", "first call")] == [4, 2, 3]
    assert len(set(folders)) == 1


def test_elapsed_time_counts_gaps_and_counts_overlap_once():
    def launch(start, gap):
        spans = {"memset": (0, 1), "main": (1 + gap, 10 + gap), "beside": (3 + gap, 8 + gap)}
        return [Event(start + first, start + last, name) for name, (first, last) in spans.items()]

    events = [*launch(0, gap=50), *launch(100, gap=2), *launch(200, gap=3)]
    assert timing.elapsed(events, 3) == [Timing(12, 3), Timing(13, 3)]
    assert timing.elapsed(events[1:], 3) == timing.elapsed(events[2:-1], 3) == []
    assert timing.elapsed([], 3) == []


def test_marks_separate_the_bursts():
    trace = timing.Trace()
    for name in "aba":
        trace.burst(name, lambda: (), 2)
    names = ["mark", "k", "k", "mark", "k", "l", "k", "l", "mark", "k", "k", "mark"]
    events = [Event(10 * index, 10 * index + 1, name) for index, name in enumerate(names)]
    with pytest.raises(RuntimeError, match="3 of the 4 marks"):
        trace.read(events[1:])
    trace.read(events[::-1])
    assert trace.timings == {"a": [Timing(1, 1)] * 2, "b": [Timing(11, 2)]}


def test_a_profile_without_a_gpu_is_an_error():
    with pytest.raises(RuntimeError, match="gave 0 events"), timing.recording() as trace:
        trace.burst("negative", Call(jnp.negative, jnp.ones(1)), 2)


def negations(**others):
    ones = jnp.ones(4)
    contenders = {name: Call(each, ones) for name, each in {OURS: jnp.negative, **others}.items()}
    return Case(1.0, contenders, workload.against(lambda: -ones))


def test_peers_that_fail_are_reported(clock):
    result = measurement.measure(negations(wrong=jnp.abs, broken=jnp.tril, right=jnp.negative))
    assert result.rates == {OURS: 1000, "right": 1000}
    assert [problem.split()[0] for problem in result.problems] == ["wrong", "broken"]


@pytest.mark.parametrize("extra_events", [0, 1])
def test_a_short_call_is_timed_in_a_chain(clock, monkeypatch, extra_events):
    monkeypatch.setattr(Call, "chain", lambda call: call)
    clock += [Timing(190e-6, 3), Timing(CHAIN_LENGTH * 180e-6, CHAIN_LENGTH * 3 + extra_events)]
    result = measurement.measure(negations())
    assert (result.seconds, result.unchained_seconds) == ({OURS: 180e-6}, {OURS: 190e-6})
    assert len(result.problems) == extra_events


def test_a_chain_that_shares_a_kernel_is_not_used(clock, monkeypatch):
    monkeypatch.setattr(Call, "chain", lambda call: call)
    clock += [Timing(190e-6, 3), Timing(CHAIN_LENGTH * 180e-6, CHAIN_LENGTH * 2 + 1)]
    result = measurement.measure(negations())
    assert (result.seconds, result.unchained_seconds) == ({OURS: 190e-6}, {})


def test_a_chain_cycles_through_copies_of_large_inputs(monkeypatch):
    monkeypatch.setattr(calls, "CYCLE_BYTES", 10_000)
    copies = calls.copies_of((jnp.ones(1), jnp.ones(1000)))
    assert [list(copy) for copy in copies] == [[], [1], [1]]
    assert copies[1][1].unsafe_buffer_pointer() != copies[2][1].unsafe_buffer_pointer()


@needs_kernels
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="no CUDA plugin")
@pytest.mark.parametrize("name", ["decode/8x2k", "model/bert-128", "feature/spare-capacity"])
def test_xla_neither_drops_nor_adds_work_in_a_chain(little_noise, name):
    call, mesh = small_row(name).prepare().calls[OURS], Mesh(h100s()[:1], "device")

    def compiled(function, *arguments):
        shapes = jax.tree.map(lambda each: array(mesh, each.shape, jax.P(), each.dtype), arguments)
        program = Program(function, mesh, *shapes, compiler_options=calls.CHAIN_OPTIONS)
        entry = program.text.partition("ENTRY")[2]
        work = re.findall(r' (?:fusion|copy|copy-start|while)\(|target="jax_fmha\w+', entry)
        return collections.Counter(work), program.memory

    one, memory = compiled(call.function, *call.arguments)
    chain = functools.partial(calls.chained, call.function)
    many, chain_memory = compiled(chain, call.arguments, calls.copies_of(call.arguments))
    assert one
    assert many == {kind: CHAIN_LENGTH * count for kind, count in one.items()}
    own_bytes = memory.temp_size_in_bytes + memory.output_size_in_bytes
    assert chain_memory.temp_size_in_bytes < 8 * own_bytes


def test_the_worker_outlives_a_crash():
    with contextlib.closing(Worker()) as process:
        with pytest.raises(BrokenExecutor):
            process.run(os._exit, 1)
        first = process.run(os.getpid)
        assert process.run(os.getpid) == first
        with pytest.raises(ValueError, match="invalid literal"):
            process.run(int, "one")
        assert process.run(os.getpid) != first


def test_the_page(tmp_path):
    rates = {
        "model/llama-8k": {OURS: 800, "cuDNN": 100, "FA3": 200},
        "decode/8x2k": {OURS: 1000, "cuDNN": 2000},
        "merge/128x64": {OURS: 3000},
        "feature/alibi": {OURS: 90, WITHOUT_OPTION: 100},
        "flex/t5": {OURS: 300, programmable.FLEX: 10},
    }
    results = {name: Result(each, dict.fromkeys(each, 1e-3)) for name, each in rates.items()}
    results["mla/16-heads"] = Result(problems=["It crashed."])
    Run("NVIDIA H100", "jax", {"read": 4000}, results).save(tmp_path / "run.json")
    run = Run.load(tmp_path / "run.json")
    page = Path(shutil.copy(Path(report.__file__).parents[1] / "docs/performance.md", tmp_path))
    report.write_docs(run, tmp_path)

    text = page.read_text()
    assert re.search(r"On the 2 rows that have a peer, .* is 1\.41\.", text)
    assert "behind): `decode/8x2k` (0.50)." in text
    assert "|3000 GB/s (75% of a read)||||" in text
    assert "|90 TFLOP/s|100|0.900|\n<!-- end of options -->" in text
    assert "|300 TFLOP/s|10|30.000|\n<!-- end of programmable -->" in text
    assert "`mla/16-heads`: It crashed." in text
    assert run.failed() == ["mla/16-heads"]


def test_the_sweep(without_a_gpu, monkeypatch, capsys):
    shapes = list(itertools.islice(sweep.shapes(), sweep.COUNT))
    assert {each.heads[0] // each.heads[1] for each in shapes} == set(sweep.GROUPS)
    assert {each.sizes[0] for each in shapes} == set(sweep.SIZES)
    lengths = [each.tokens for each in shapes]
    assert (min(lengths) < 120, max(lengths) > 30_000) == (True, True)

    both_passes = {each.name: dataclasses.replace(shrunk(each), heads=(2, 1)) for each in shapes}
    monkeypatch.setattr(sweep, "shapes", both_passes.values)
    monkeypatch.setattr("sys.argv", ["sweep"])
    sweep.main()
    assert capsys.readouterr().out.count("|100 microseconds or more|1|1.00|1.00|0|") == 2


def test_the_drop_in_sweep(without_a_gpu, monkeypatch, capsys):
    rows = list(itertools.islice(drop_in_sweep.shapes(), drop_in_sweep.COUNT))
    assert len({(row.mode, row.dtype) for row in rows}) == 9
    assert (min(row.tokens[0] for row in rows), max(row.size for row in rows)) == (1, 512)

    def timed(calls):
        return [dict(zip(launches, (2.0, 1.0), strict=True)) for launches in calls]

    monkeypatch.setattr(drop_in_sweep, "shapes", lambda: [small_row("short/16")])
    monkeypatch.setattr(drop_in_sweep, "timed", timed)
    monkeypatch.setattr("sys.argv", ["drop_in_sweep", "0"])
    drop_in_sweep.main()
    assert "|forward|16-bit|1|0.50|0.50|1|" in capsys.readouterr().out


def test_the_wall_clock(without_a_gpu, monkeypatch, capsys):
    row = dataclasses.replace(small_row("model/llama-8k"), batch=1, tokens=8, heads=(2, 1))
    for name, value in (("WORKLOADS", [row]), ("LOAD_SECONDS", 0), ("EAGER_CALLS", 2)):
        monkeypatch.setattr(wall_clock, name, value)
    wall_clock.main()
    printed = capsys.readouterr().out
    assert [printed.count(each) for each in ("on the host", "sustained", " at ")] == [4, 2, 2]
