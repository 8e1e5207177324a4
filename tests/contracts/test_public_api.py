"""Every name and signature in public_api.txt is released: lines may be added, but none may break."""

import importlib

import pytest

from tools.reference import MODULES, PINNED, describe


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.needs(*MODULES[name])) for name in MODULES]
)
def test_names_and_signatures_are_pinned(name):
    pinned = PINNED.read_text(encoding="utf-8").splitlines()
    assert list(describe(name)) == [line for line in pinned if line.startswith(f"{name}:")]


def test_the_package_shows_nothing_else():
    package = importlib.import_module("arraysample")
    visible = {name for name in vars(package) if not name.startswith("_")}
    assert visible - {"compat", "integrations", "kernels"} == set(package.__all__)
