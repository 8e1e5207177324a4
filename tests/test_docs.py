"""The examples in the README, the manual and the docstrings all run, and the links all lead somewhere."""

import doctest
import importlib
import re

import numpy as np
import pytest

import arraysample
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = sorted(
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in (ROOT / "arraysample").rglob("*.py")
    if ">>>" in path.read_text(encoding="utf-8")
)


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def with_its_imports(page):
    imported = re.findall(r"^(?:import|from) (\w+)", "".join(code_of(page)), re.MULTILINE)
    return pytest.param(page, id=page.name, marks=pytest.mark.needs(*imported))


# The Ray tests run ray.md, on their cluster.
@pytest.mark.parametrize(
    "page", [with_its_imports(page) for page in PAGES if code_of(page) and page.stem != "ray"]
)
def test_page(page, request, tmp_path, monkeypatch):
    if page.stem == "gpu":
        request.getfixturevalue("cuda")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(code_of(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, **{public: getattr(arraysample, public) for public in arraysample.__all__}}
    result = doctest.testmod(importlib.import_module(name), extraglobs=names, verbose=False)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.needs("torch", "ray")
def test_the_reference_is_up_to_date():
    from tools.reference import PAGE, render

    assert PAGE.read_text(encoding="utf-8") == render(), "Run `make reference`."
