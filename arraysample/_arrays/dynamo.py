"""Keeping `torch.compile` out of our code, so that a call is one graph break and runs as it does eagerly.

`torch.compiler.disable` needs torch, and its wrapper would slow every small call. So functions get two marks
that only Dynamo reads: one keeps it from inlining them, and one from compiling them or what they call.
"""

from __future__ import annotations

import contextlib
import os
import sys
from types import CodeType, FunctionType
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_codes: list[CodeType] = []


def keep_eager(*public: Any) -> None:
    """Mark functions, and the methods and properties that classes have from this package."""
    members = [one for each in public for cls in getattr(each, "__mro__", ()) for one in vars(cls).values()]
    # Properties, class methods and static methods hold their functions.
    held = [getattr(member, name, None) for member in members for name in ("fget", "fset", "__func__")]
    for function in (*public, *members, *held):
        if isinstance(function, FunctionType) and function.__code__.co_filename.startswith(_PACKAGE):
            vars(function)["_torchdynamo_disable"] = True
            _codes.append(function.__code__)
    if "torch._dynamo" in sys.modules:
        _skip_frames()


def _skip_frames() -> None:
    with contextlib.suppress(AttributeError, KeyError, TypeError):  # These names are private to torch.
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        for code in _codes:
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


class _ImportWatcher:
    """A finder that finds nothing. It only learns that Dynamo is about to be imported."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch._dynamo":
            _skip_frames()


sys.meta_path.insert(0, _ImportWatcher())
