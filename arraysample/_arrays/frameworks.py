"""Recognising arrays and frameworks, without importing any."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .arrow import is_arrow
from .ops import DLPACK, NUMPY, OPS, ModuleOps, Ops

if TYPE_CHECKING:

    class Array(Any, Protocol):
        """An array of the framework that the caller chose. It passes for any framework's own type."""

        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def ndim(self) -> int: ...
        @property
        def dtype(self) -> Any: ...

else:
    Array = Any

ArrayLike = Any  # Any DLPack array, list or scalar.
Framework = str | ModuleType | None  # A name, or a module with `from_dlpack`.

NAMES = tuple(OPS)

_by_type: dict[type, Ops | None] = {}
_MOST_TYPES = 1000  # A program may make classes without end.


def find_ops(value: object) -> Ops | None:
    """Return the operations of an array's framework, or None for what is no array."""
    cls = type(value)
    if cls in _by_type:
        return _by_type[cls]
    is_array = hasattr(cls, "__dlpack__") and not (isinstance(value, np.generic) or is_arrow(value))
    found: Ops | None = DLPACK if is_array else None
    for name, ops in OPS.items():
        if any(isinstance(value, getattr(sys.modules.get(name), kind, ())) for kind in ops.array_types):
            found = ops
    return _by_type.setdefault(cls, found) if len(_by_type) < _MOST_TYPES else found


def treat_as(cls: type, ops: Ops) -> None:
    """Have a class of ours pass for a framework's arrays."""
    _by_type[cls] = ops


def ops_of(value: object) -> Ops:
    """Return the operations of an array's framework, and NumPy's for what is no array."""
    return find_ops(value) or NUMPY


def ops_for(framework: Framework, default: Ops = NUMPY) -> Ops:
    """Return the operations of a resolved framework, and `default` for None."""
    if framework is None:
        return default
    return OPS[framework] if isinstance(framework, str) else ModuleOps(framework)


def framework_of(value: object) -> str | None:
    """Return the name of an array's framework, "dlpack" for any other array, and None for a non-array."""
    ops = find_ops(value)
    return ops.name if ops else None


def resolve_framework(framework: Framework) -> Framework:
    """Return one of NAMES, imported, or another module with `from_dlpack`, or None."""
    if framework is None:
        return None
    name = framework if isinstance(framework, str) else getattr(framework, "__name__", None)
    name = "jax" if name in ("jax.numpy", "jax.dlpack") else name
    if name in NAMES:
        __import__(name)
        return name
    if hasattr(framework, "from_dlpack"):
        return framework
    error = ValueError if isinstance(framework, str) else TypeError
    raise error(f"framework is {framework!r}; pass one of {NAMES}, or a module that has from_dlpack.")


def framework_name(framework: Framework) -> str | None:
    """Return the text that stands for a resolved framework in a file or a pickle."""
    return framework if framework is None or isinstance(framework, str) else framework.__name__
