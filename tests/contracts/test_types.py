"""What a user's editor knows: each result's type, and what each parameter means."""

import importlib
import inspect
import re

import pytest

from tests.support.helpers import ROOT, run_python
from tools.reference import MODULES, parameters, public_members

PROGRAM = """
from typing import Any, assert_type

import jax
import numpy as np
import torch
from numpy.typing import NDArray

import arraysample as a

size = np.int64(4)
assert_type(a.__version__, str)
assert_type(a.SumTree(size).sample(size), NDArray[Any])
assert_type(a.SumTree(size).sample(), int)
assert_type(a.SumTree.from_weights([1], framework="jax").to("cpu").sample((size, 2)), jax.Array)
assert_type(a.AliasSampler([1], framework="torch").probabilities([0]), torch.Tensor)
assert_type(a.AliasSampler([1], device="cuda").sample(1), Any)
assert_type(a.ReplayBuffer(size, framework="torch").sample(size).weights, torch.Tensor)
assert_type(a.TrajectoryBuffer(size, size).sample(size), a.Batch[NDArray[Any]])
assert_type(a.choice([1, 2], size), NDArray[Any])
assert_type(a.Packer([[[1]]]).sequences("word", "round").pad(torch.Tensor()).mask, torch.Tensor)
a.SumTree(4).sample(2.5)  # type: ignore[call-overload]
a.SumTree(4).sample(2).numpy()  # type: ignore[attr-defined]
"""


@pytest.mark.needs("mypy")
def test_results_have_their_frameworks_types(tmp_path):
    """Two-line stand-ins for torch and JAX save the minute that reading the real ones takes."""
    array = "class {}:\n    def __dlpack_device__(self) -> tuple[int, int]: ...\n"
    (tmp_path / "torch.pyi").write_text(array.format("Tensor") + "class device: ...\n")
    (tmp_path / "jax.pyi").write_text(array.format("Array"))
    (tmp_path / "program.py").write_text(PROGRAM)
    skipped = ",".join(
        f"{name}.*" for name in ["tensorflow", "ray", "cupy", "numba", "llvmlite", "pandas", "scipy"]
    )
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nwarn_unused_ignores = True\nfollow_imports = silent\nignore_missing_imports = True\n"
        f"[mypy-{skipped}]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    assert "Success" in run_python("-m", "mypy", "program.py", cwd=tmp_path, MYPYPATH=str(ROOT))


@pytest.mark.needs("mypy")
def test_the_stub_is_up_to_date():
    from tools.stubs import STUB, render

    assert STUB.read_text(encoding="utf-8") == render(), "Run `make reference`."


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.needs(*MODULES[name])) for name in MODULES]
)
def test_every_parameter_is_explained(name):
    module, unexplained = importlib.import_module(name), []
    for public in module.__all__:
        obj = getattr(module, public)
        assert obj.__module__ == name
        for label, member in [("", obj), *(public_members(obj) if isinstance(obj, type) else ())]:
            explained = re.findall(r"^    \**(\w+): \S", inspect.getdoc(member) or "", re.MULTILINE)
            names = [parameter.name for parameter in parameters(member)] if callable(member) else []
            unexplained += [f"{public}.{label}({key})" for key in names if key not in explained]
    assert not unexplained
