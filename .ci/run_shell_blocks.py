"""Runs each command of the docs' `sh` blocks, as far as that needs no GPU. Build first."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILT = shutil.ignore_patterns(".git", ".venv*", "build", "*.so")


def commands() -> Iterator[str]:
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        for block in re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text()):
            for line in re.split(r"(?<![|\\])\n", block.strip()):
                yield re.sub(r" +# .*", "", line)


def run(
    command: str, folder: Path = ROOT, *, prints: str = "", fails: bool = False, **environment: str
) -> None:
    print("$", command, flush=True)
    process = subprocess.run(
        ["bash", "-c", command],
        cwd=folder,
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if (process.returncode != 0) != fails or prints not in process.stdout:
        sys.exit(f"{process.stdout[-5000:]}\nIt ended with status {process.returncode}.")


def main(scratch: Path) -> None:
    clone = shutil.copytree(ROOT, scratch / "clone", ignore=BUILT)
    venv.create(scratch / "venv", with_pip=True)
    path = os.pathsep.join([str(scratch / "venv" / "bin"), os.environ["PATH"]])
    for command in commands():
        if command == "make test":
            continue  # `.ci/run` ends with it.
        if command.startswith("pip "):
            # One variant spares compiling all the kernels a second time.
            run(command, clone, PATH=path, JAX_FMHA_VARIANTS="d64")
        elif command == "python -m jax_fmha":
            run(command, clone, prints="sm90_forward: d64\n", PATH=path)
        elif "benchmark" in command:
            # tests/test_benchmarks.py emulates the rest, but for `portable`, which needs PyTorch.
            run(command, prints="needs a GPU", fails=True)
        elif command.startswith("ncu "):
            run(command[command.index(".venv/") :])  # What it profiles.
        else:
            run(command)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
