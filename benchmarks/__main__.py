"""Measures the library beside cuDNN, and FlashAttention-3 and FlexAttention where installed."""

import argparse
import contextlib
import os
import re
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")  # PyTorch needs some too.

from tqdm import tqdm

from benchmarks import ceilings, worker
from benchmarks.measurement import Result, summary
from benchmarks.programmable import FLEX
from benchmarks.report import PEERS, Run, write_docs
from benchmarks.table import WORKLOADS

MAX_FAILURES_IN_A_ROW = 4  # Each costs a new process, and so many have a common cause.


def measure(pattern: str, without: list[str], save: Path | None) -> Run:
    workloads = [workload for workload in WORKLOADS if re.search(pattern, workload.name)]
    if not workloads:
        sys.exit(f"No workload matches {pattern!r}.")
    with contextlib.closing(worker.Worker()) as process:
        run, failures = Run(*process.run(worker.describe_machine), {}, {}), 0
        with contextlib.suppress(Exception):  # The worker prints it, and the rows do without.
            run.ceilings = process.run(ceilings.measure)
        for workload in (progress := tqdm(workloads, leave=False, disable=None)):
            progress.set_description(workload.name)
            try:
                result, failures = process.run(worker.measure, workload.name, without), 0
            except Exception as error:
                result, failures = Result(problems=[summary(error)]), failures + 1
            run.results[workload.name] = result
            progress.write("\n".join([run.row(workload), *result.problems]))
            if save:
                run.save(save)
            if failures == MAX_FAILURES_IN_A_ROW:
                sys.exit(f"Stopped after {failures} rows in a row failed.")
    return run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for workloads")
    parser.add_argument(
        "--without", action="append", default=[], choices=(*PEERS, FLEX), help="leave out a peer"
    )
    parser.add_argument("--save", type=Path, help="write the results to this JSON file")
    parser.add_argument("--load", type=Path, help="read saved results instead of measuring")
    parser.add_argument("--write-docs", action="store_true", help="update the tables and the chart")
    arguments = parser.parse_args()
    if arguments.write_docs and arguments.pattern:
        parser.error("--write-docs replaces whole tables, so it takes no pattern")

    if arguments.load:
        run = Run.load(arguments.load)
        print(*run.sections().values(), sep="\n\n")
    else:
        run = measure(arguments.pattern, arguments.without, arguments.save)
        print(run.sections()["summary"])
    if arguments.write_docs:
        write_docs(run, Path(__file__).parent.parent / "docs")
    if failed := run.failed():
        sys.exit(f"Not measured: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
