"""The docs' code runs, and their pictures are the library's own output."""

import inspect
import re

import jax.numpy as jnp
import pytest

import jax_fmha
from benchmarks import context_parallel_model
from docs import draw_masks
from tests.support.layers import skip_without
from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
USER_PAGES = [page for page in PAGES if page.parent.name != "internals"]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(language, pages=PAGES):
    return {
        f"{name_of(page)}:{index}": block
        for page in pages
        for index, block in enumerate(
            re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
        )
    }


@pytest.mark.parametrize("name", blocks("python"))
def test_code_blocks(name):
    source = blocks("python")[name]
    for framework in re.findall(r"(?m)^import (keras|equinox)", source):
        skip_without(framework)
    exec(compile(source, name, "exec"), {"__name__": "__main__"})


def test_no_other_language_escapes_the_checks():
    """`.ci/run_shell_blocks.py` runs those in sh."""
    checked = sum(len(blocks(language)) for language in ("python", "sh", "cpp", "text"))
    assert sum(page.read_text().count("```") for page in PAGES) == 2 * checked


def test_quoted_cpp_is_in_the_source():
    """Indentation and line breaks may differ."""
    source = " ".join(
        word
        for folder in ("cc", "tests/cc", "tools")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".cc", ".cu", ".cuh", ".h", ".inc")
        for word in path.read_text().split()
    )
    stale = [name for name, block in blocks("cpp").items() if " ".join(block.split()) not in source]
    assert not stale


def test_signatures_are_the_functions_own():
    """The internals' text blocks are diagrams and pseudocode."""
    text = re.sub(r"#.*", "", "".join(blocks("text", USER_PAGES).values()))
    names = set(jax_fmha.__all__)
    found = [each for each in re.findall(r"(\w+)\(([^()]*)\)", text) if each[0] in names]
    assert len(found) > 15
    for name, parameters in found:
        shown = inspect.signature(eval(f"lambda {' '.join(parameters.split())}: 0", {"jnp": jnp}))
        real = inspect.signature(getattr(jax_fmha, name)).parameters.values()
        real = [each.replace(annotation=each.empty) for each in real]
        if "options" in shown.parameters:
            real = [
                each
                for each in real
                if each.name in shown.parameters or each.kind < each.KEYWORD_ONLY
            ]
        assert inspect.Signature(
            each for each in real if each.name != "options"
        ) == inspect.Signature(
            each for each in shown.parameters.values() if each.name != "options"
        ), name


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings
            ]


def test_the_pictures_of_masks_are_current():
    pictures = dict(draw_masks.pictures())
    assert set(pictures) == set((ROOT / "docs" / "masks").iterdir())
    assert len(set(pictures.values())) == len(pictures)
    for path, picture in pictures.items():
        assert path.read_text() == picture, "run `python -m docs.draw_masks`"


def test_the_model_of_context_parallelism_is_current():
    page = (ROOT / "docs" / "sharding.md").read_text()
    assert context_parallel_model.table() in page, (
        "run `python -m benchmarks.context_parallel_model`"
    )
