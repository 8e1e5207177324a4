"""The examples in the README, the manual and the docstrings all run, and the links all lead somewhere."""

import doctest
import importlib
import inspect
import re

import numpy as np
import pytest

import arraysample
from tests.support.helpers import ROOT
from tools.reference import MODULES, public_members

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


@pytest.mark.parametrize(
    "module", [pytest.param(name, marks=pytest.mark.needs("torch", *MODULES[name])) for name in MODULES]
)
def test_docstrings(module, tmp_path, monkeypatch):
    """Walks the public names, since doctest's own finder passes over a class that names another module."""
    monkeypatch.chdir(tmp_path)
    module, runner = importlib.import_module(module), doctest.DocTestRunner(verbose=False)
    names = {name: getattr(owner, name) for owner in (arraysample, module) for name in owner.__all__}
    for name in module.__all__:
        members = public_members(names[name]) if isinstance(names[name], type) else ()
        for label, obj in [(name, names[name]), *members]:
            text = inspect.getdoc(obj) or ""
            runner.run(doctest.DocTestParser().get_doctest(text, {"np": np, **names}, label, None, 0))
    assert not runner.failures
    assert runner.tries or module is not arraysample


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
