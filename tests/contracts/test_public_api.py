"""Every name and signature in public_api.txt is released: lines may be added, but none may break."""

import dataclasses
import importlib

import pytest

from tests.support.helpers import ROOT
from tools.reference import MODULES, public_members, signature


def describe(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        obj = getattr(module, name)
        yield f"{module_name}:{name}{signature(obj)}"
        if isinstance(obj, type) and not dataclasses.is_dataclass(obj):
            for member_name, member in public_members(obj):
                yield f"{module_name}:{name}.{member_name}{signature(member) if callable(member) else ''}"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.needs(*MODULES[name])) for name in MODULES]
)
def test_names_and_signatures_are_pinned(name):
    pinned = (ROOT / "tests/contracts/public_api.txt").read_text(encoding="utf-8").splitlines()
    assert list(describe(name)) == [line for line in pinned if line.startswith(f"{name}:")]


def test_the_package_shows_nothing_else():
    package = importlib.import_module("arraysample")
    visible = {name for name in vars(package) if not name.startswith("_")}
    assert visible - {"compat", "integrations", "kernels"} == set(package.__all__)
