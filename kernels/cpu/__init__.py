"""The CPU kernels. They take contiguous arrays, write into their outputs and return a fault code."""

import importlib
import pkgutil

from .jit import KERNELS, entries

__all__ = ["KERNELS", "entries"]

for _module in pkgutil.iter_modules(__path__):  # Each adds its own to KERNELS.
    importlib.import_module(f"{__name__}.{_module.name}")
