"""Imports and includes point one way, down the lists of docs/architecture.md."""

import graphlib
import re

import pytest

from tests.support.programs import ROOT

PYTHON_LAYERS = [
    ["__main__", "flax"],
    ["__init__"],
    ["cascade"],
    ["attention", "packed", "ragged", "paged", "ring", "quantized", "cache", "states", "positions"],
    ["_frontend", "_quantized"],
    ["_ops"],
    ["_ffi"],
    ["_jax"],
    ["_xla"],
    ["_problem", "_varying", "_extension", "_integers"],
]
CC_LAYERS = [["module"], ["ffi"], ["runtime"], ["kernels"], ["tile"], ["arch"], ["core"]]


def python_imports():
    package = ROOT / "jax_fmha"
    sources = {
        str(path.relative_to(package).with_suffix("")): path.read_text()
        for path in package.rglob("*.py")
    }

    def imported(source):
        for module, names in re.findall(r"(?m)^from jax_fmha\.?(\S*) import (\([^)]*|.*)", source):
            folder = module.replace(".", "/")
            for name in re.findall(r"\w+", names):
                inside = f"{folder}/{name}".lstrip("/")
                yield inside if inside in sources else folder or "__init__"

    return {name: set(imported(source)) for name, source in sources.items()}


def cc_includes():
    return {
        str(path.relative_to(ROOT / "cc")): set(
            re.findall(r'(?m)^#include "(?!xla/)(.*)"', path.read_text())
        )
        for path in (ROOT / "cc").rglob("*.*")
    }


@pytest.mark.parametrize(
    ("read", "layers"), [(python_imports, PYTHON_LAYERS), (cc_includes, CC_LAYERS)]
)
def test_dependencies_point_down(read, layers):
    depths = {name: depth for depth, names in enumerate(layers) for name in names}
    graph = read()
    assert sum(map(len, graph.values())) > 100
    for user, files in graph.items():
        for used in files:
            first, second = (depths[re.match(r"\w+", each)[0]] for each in (user, used))
            assert first <= second, f"{user} uses {used}"
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a cycle.


def test_kernel_families_keep_apart():
    for user, files in cc_includes().items():
        families = {
            match[1] for each in (user, *files) if (match := re.match(r"kernels/(\w+)/", each))
        }
        assert len(families) <= 1 or user.startswith("runtime/"), user
