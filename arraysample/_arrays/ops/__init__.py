"""The same operations for each framework. To add a framework, subclass `Ops` and list it here."""

from .base import Ops
from .cupy import CUPY
from .dlpack import DLPACK, ModuleOps
from .jax import JAX
from .numpy import NUMPY
from .tensorflow import TENSORFLOW
from .torch import TORCH

__all__ = ["CUPY", "DLPACK", "JAX", "NUMPY", "OPS", "TENSORFLOW", "TORCH", "ModuleOps", "Ops"]

OPS: dict[str, Ops] = {ops.name: ops for ops in (NUMPY, CUPY, TORCH, JAX, TENSORFLOW)}
