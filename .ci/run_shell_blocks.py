"""Runs each command of the docs' `sh` blocks, as far as that needs no GPU.

Usage: run_shell_blocks.py installing|others

Those that install work on a copy. The others need the checkout to be built.
"""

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
BUILT = shutil.ignore_patterns(".git", ".venv*", ".*_cache", "__pycache__", "build", "*.so")


def commands() -> Iterator[str]:
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))):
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


def is_about_installing(command: str) -> bool:
    return command.startswith("pip ") or command == "python -m jax_fmha"


def run_installing() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        clone = shutil.copytree(ROOT, Path(scratch, "clone"), ignore=BUILT)
        venv.create(Path(scratch, "venv"), with_pip=True)
        path = os.pathsep.join([str(Path(scratch, "venv", "bin")), os.environ["PATH"]])
        for command in filter(is_about_installing, commands()):
            if command.startswith("pip "):
                # One variant spares compiling all the kernels a second time.
                run(command, clone, PATH=path, JAX_FMHA_VARIANTS="d64", PIP_COMPILE="0")
            else:
                run(command, clone, prints="sm90_forward: d64\n", PATH=path)


def run_others() -> None:
    for command in commands():
        if is_about_installing(command) or command == "make test":
            continue  # `.ci/run` ends with the latter.
        if "benchmark" in command:
            # test_benchmarks.py emulates the rest, but for `portable`, which needs PyTorch.
            run(command, prints="needs a GPU", fails=True)
        elif command.startswith("ncu "):
            run(command[command.index(".venv/") :])  # What it profiles.
        else:
            run(command)


if __name__ == "__main__":
    {"installing": run_installing, "others": run_others}[sys.argv[1]]()
