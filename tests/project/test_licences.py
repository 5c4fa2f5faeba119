"""What is built into the compiled module has its notice, in the words of its own package."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.programs import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
INSTALLED = Path(sys.prefix, "build-requirements")
# A build requirement, the notice of what it contributes, and the file from which that is copied.
NOTICES = [
    ("jaxlib", "XLA.txt", "jaxlib/include/xla/ffi/api/ffi.h"),
    ("nanobind", "nanobind.txt", "nanobind-*/licenses/LICENSE"),
    ("nanobind", "robin-map.txt", "nanobind/ext/robin_map/include/tsl/robin_map.h"),
    ("nvidia-cuda-cccl", "CCCL.txt", "nvidia/cu13/cccl/LICENSE"),
    ("nvidia-cuda-crt", "CUDA.txt", "nvidia_cuda_crt-*/licenses/LICENSE"),
    ("nvidia-cuda-nvcc", "CUDA.txt", "nvidia_cuda_nvcc-*/licenses/LICENSE"),
    ("nvidia-cuda-runtime", "CUDA.txt", "nvidia_cuda_runtime-*/licenses/LICENSE"),
    ("nvidia-cutlass", "CUTLASS.txt", "nvidia_cutlass-*/licenses/LICENSE.txt"),
    ("nvidia-nvvm", "CUDA.txt", "nvidia_nvvm-*/licenses/LICENSE"),
]


def words(path):
    return " ".join(re.findall(r"\w+", path.read_text("utf-8")))


def test_every_build_requirement_has_a_notice():
    requirements = PYPROJECT["tool"]["scikit-build"]["build"]["requires"]
    names = {re.match(r"[\w-]+", each)[0] for each in requirements}
    assert names == {name for name, _, _ in NOTICES}


@pytest.mark.parametrize(("name", "notice", "original"), NOTICES)
def test_notices_are_the_packages_own(name, notice, original):
    if not any(INSTALLED.glob(f"{name.replace('-', '_')}-*")):
        pytest.skip(f"`make build` has not installed {name}")
    [original] = INSTALLED.glob(original)
    is_current = words(ROOT / "LICENSES" / notice) in words(original)
    assert is_current, f"copy {notice} from {original} again"


def test_the_index_names_every_notice_and_licence():
    index = (ROOT / "LICENSES" / "README.md").read_text()
    files = {path.name for path in (ROOT / "LICENSES").glob("*.txt")}
    assert set(re.findall(r"\]\(([\w-]+\.txt)\)", index)) == files
    licences = PYPROJECT["project"]["license"].split(" AND ")
    assert set(re.findall(r"\|`(.+)`\|", index)) == set(licences)
