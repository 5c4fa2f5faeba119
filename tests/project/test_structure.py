"""Imports and includes point one way, down the lists of docs/internals/README.md."""

import graphlib
import re

import pytest

from tests.support.programs import ROOT

PYTHON_LAYERS = [
    ["__main__", "flax", "keras", "equinox"],
    ["__init__"],
    ["cascade", "step", "_layers"],
    [
        "attention",
        "packed",
        "ragged",
        "sparse",
        "paged",
        "ring",
        "context_parallel",
        "quantized",
        "cache",
        "states",
        "positions",
        "rotary",
        "indexer",
    ],
    ["_frontend", "_quantized", "block_mask"],
    ["_parallel"],
    ["_ops"],
    ["_ffi", "_cudnn"],
    ["_jax"],
    ["_xla"],
    ["_axes"],
    ["_problem", "_graph", "_varying", "_extension", "_integers", "_layouts", "_pytrees"],
]
CC_LAYERS = [
    ["module"],
    ["ffi"],
    ["runtime"],
    ["kernels"],
    ["kernels/common"],
    ["arch"],
    ["core/dispatch"],
    ["core/scheduler"],
    ["core/problem"],
    ["core/mask"],
    ["core"],
]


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

    def depth_of(path):
        return depths[max((name for name in depths if re.match(rf"{name}\b", path)), key=len)]

    graph = read()
    assert sum(map(len, graph.values())) > 100
    for user, files in graph.items():
        for used in files:
            assert depth_of(user) <= depth_of(used), f"{user} uses {used}"
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a cycle.


def test_kernel_families_keep_apart():
    family = re.compile(r"kernels/(?!common)(.+)/").match
    for user, files in cc_includes().items():
        families = {match[1] for each in (user, *files) if (match := family(each))}
        assert len(families) <= 1 or user.startswith("runtime/"), user


def test_attention_kernels_include_no_host_code():
    """A compiler at run time has neither the standard containers nor the launches."""
    graph = cc_includes()
    pending = [name for name in graph if re.fullmatch(r"kernels/sm.*/kernel\.cuh", name)]
    assert len(pending) == 5
    seen = set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += graph[name]
    for name in seen:
        source = (ROOT / "cc" / name).read_text()
        assert not re.search(r"#include <(vector|string|sstream|map|cuda_runtime.*)>", source), name


def test_the_soft_cap_is_only_where_the_walk_through_says():
    page = (ROOT / "docs" / "internals" / "adding-an-option.md").read_text()
    sources = [
        *(path for path in ROOT.glob("jax_fmha/_*/*.py") if path.parent.name != "_layers"),
        *ROOT.glob("jax_fmha/_*.py"),
        *ROOT.glob("cc/**/*.*"),
    ]
    holders = {
        str(path.relative_to(ROOT))
        for path in sources
        if re.search(r"(?i)soft_?cap", path.read_text()) and "_variants." not in path.name
    }
    assert holders == set(re.findall(r"(?m)^### \d+\. `(\S+)`", page))
