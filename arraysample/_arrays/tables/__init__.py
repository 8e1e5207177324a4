"""One table of operations for each framework. To add a framework, write its table and list it here."""

from .base import Table
from .cupy import CUPY
from .dlpack import DLPACK, ModuleTable
from .jax import JAX
from .numpy import NUMPY
from .tensorflow import TENSORFLOW
from .torch import TORCH

__all__ = ["CUPY", "DLPACK", "JAX", "NUMPY", "TABLES", "TENSORFLOW", "TORCH", "ModuleTable", "Table"]

TABLES: dict[str, Table] = {table.name: table for table in (NUMPY, CUPY, TORCH, JAX, TENSORFLOW)}
