"""Samplers and replay buffers as immutable JAX pytrees, for use under `jit`, `scan` and `vmap`."""

from ._replay import ReplayBuffer
from ._samplers import AliasSampler, SumTree
from ._trajectory import TrajectoryBuffer

__all__ = ["AliasSampler", "ReplayBuffer", "SumTree", "TrajectoryBuffer"]

for _name in __all__:  # So that what is stored names no private module.
    globals()[_name].__module__ = __name__
