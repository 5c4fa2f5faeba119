"""Checks that a distribution holds the right files, and that a wheel works on this Python.

Usage: check.py SDIST|WHEEL
"""

import os
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / ".venv-wheel"
MAX_WHEEL_BYTES = 40_000_000


def tracked(*paths: str) -> set[str]:
    names = subprocess.check_output(["git", "ls-files", *paths], cwd=ROOT, text=True)
    return set(names.splitlines())


def compare(found: set[str], expected: set[str]) -> None:
    if found != expected:
        sys.exit(f"Missing: {sorted(expected - found)}\nNot in git: {sorted(found - expected)}")


def check_sdist(path: Path) -> None:
    with tarfile.open(path) as archive:
        found = {name.partition("/")[2] for name in archive.getnames()}
    compare(found, tracked() | {"PKG-INFO"})


def check_wheel(path: Path) -> None:
    if path.stat().st_size > MAX_WHEEL_BYTES:
        sys.exit(f"{path.name} is over the budget of {MAX_WHEEL_BYTES:,} bytes.")
    name, version, _, abi, _ = path.name.split("-")
    info = f"{name}-{version}.dist-info"
    suffix = "abi3" if abi == "abi3" else f"cpython-{abi[2:]}-x86_64-linux-gnu"
    module = f"jax_fmha/_kernels.{suffix}.so"
    with zipfile.ZipFile(path) as archive:
        compare(
            {each.filename for each in archive.infolist() if not each.is_dir()},
            tracked("jax_fmha")
            | {f"{info}/licenses/{each}" for each in tracked("LICENSE", "LICENSES")}
            | {module, f"{info}/METADATA", f"{info}/RECORD", f"{info}/WHEEL"},
        )
        if bytes(WORK / "tools") in archive.read(module):
            sys.exit(f"{module} refers to the folder of its compiler, probably in an RPATH.")

    folder = WORK / f"empty-{abi}"
    venv.create(folder, clear=True, symlinks=True)
    python = folder / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", path], check=True)
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    # The self-test alone would pass in plain JAX if the module did not load.
    for arguments in (["-c", "import jax_fmha._kernels"], ["-m", "jax_fmha"]):
        subprocess.run([python, "-I", *arguments], check=True, env=environment)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    (check_wheel if path.suffix == ".whl" else check_sdist)(path)
    print(f"{path.name} passed: {path.stat().st_size / 1e6:.1f} MB")
