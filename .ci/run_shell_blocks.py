"""Runs each command of the docs' `sh` blocks, as far as that needs no GPU.

Usage: run_shell_blocks.py wheel|installing|others

Those that install work on a copy. They and the others need the checkout to be built.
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


def run_wheel() -> None:
    [command] = (each for each in commands() if each == "make wheel")
    # These kernels never run, and the checkout's own build has all the others.
    cheaply = {"VARIANTS": "d64", "ARCHITECTURES": "9.0", "NVCC_APPEND_FLAGS": "-Ofc=max"}
    run(command, prints="sm90_forward: d64\n", **cheaply)


def run_installing() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        clone = shutil.copytree(ROOT, Path(scratch, "clone"), ignore=BUILT)
        venv.create(Path(scratch, "venv"), with_pip=True)
        path = os.pathsep.join([str(Path(scratch, "venv", "bin")), os.environ["PATH"]])
        for command in filter(is_about_installing, commands()):
            if command.startswith("pip "):
                # `make wheel` has already compiled kernels as a release build does.
                kernels = str(ROOT / ".venv" / "build")
                run(command, clone, PATH=path, JAX_FMHA_KERNELS_FROM=kernels, PIP_COMPILE="0")
            else:
                run(command, clone, prints="sm90_forward: d", PATH=path)


def run_others() -> None:
    for command in commands():
        if is_about_installing(command) or command in ("make wheel", "make test"):
            continue  # `.ci/run` ends with the tests.
        if "benchmark" in command:
            # test_benchmarks.py emulates the rest, but for `portable`, which needs PyTorch.
            run(command, prints="needs a GPU", fails=True)
        elif command.startswith("ncu "):
            run(command[command.index(".venv/") :])  # What it profiles.
        else:
            run(command)


if __name__ == "__main__":
    {"wheel": run_wheel, "installing": run_installing, "others": run_others}[sys.argv[1]]()
