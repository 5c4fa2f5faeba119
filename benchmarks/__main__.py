"""Measures the library beside cuDNN, and beside FlashAttention-3 where that is installed."""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import re
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")  # PyTorch needs some too.

import jax
from tqdm import tqdm

from benchmarks import timing
from benchmarks.report import Run, write_docs
from benchmarks.table import WORKLOADS


def installed_versions() -> str:
    found = {
        each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()
    }
    names = ("jax", "nvidia-cudnn-cu13", "fa3-fwd", "flash-attn3-jax")
    return ", ".join(f"{name} {found[name]}" for name in names if name in found)


def measure(pattern: str, save: Path | None) -> Run:
    workloads = [workload for workload in WORKLOADS if re.search(pattern, workload.name)]
    if not workloads:
        sys.exit(f"No workload matches {pattern!r}.")
    timing.require_gpu()
    run = Run(jax.devices()[0].device_kind, installed_versions(), {})
    for workload in (progress := tqdm(workloads, leave=False, disable=None)):
        progress.set_description(workload.name)
        run.rates[workload.name] = workload.measure()
        progress.write(run.row(workload))
        if save:
            save.write_text(json.dumps(dataclasses.asdict(run), indent=1))
    return run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for workloads")
    parser.add_argument("--save", type=Path, help="write the rates to this JSON file")
    parser.add_argument("--load", type=Path, help="read saved rates instead of measuring")
    parser.add_argument("--write-docs", action="store_true", help="update the table and the chart")
    arguments = parser.parse_args()
    if arguments.write_docs and arguments.pattern:
        parser.error("--write-docs replaces the whole table, so it takes no pattern")

    if arguments.load:
        run = Run(**json.loads(arguments.load.read_text()))
        print(run.table())
    else:
        run = measure(arguments.pattern, arguments.save)
        print(run.table().splitlines()[0])
    if arguments.write_docs:
        write_docs(run, Path(__file__).parent.parent / "docs")


if __name__ == "__main__":
    main()
