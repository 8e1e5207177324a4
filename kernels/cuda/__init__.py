"""The CUDA kernels. `FUNCTIONS` has those of `kernels.cpu`, each with a `Launcher` before the same arguments.

They return before the GPU has run, so with OK; the launcher hears of a rejected call later.
"""

import importlib
import pkgutil

from ..cpu import KERNELS

_MODULES = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
FUNCTIONS = {
    name: function
    for module in _MODULES
    for name, function in vars(importlib.import_module(f"{__name__}.{module}")).items()
    if name in KERNELS
}
