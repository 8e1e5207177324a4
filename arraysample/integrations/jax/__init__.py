"""Samplers and a replay buffer as immutable JAX pytrees, for use under `jit`, `scan` and `vmap`."""

from ._buffer import ReplayBuffer
from ._samplers import AliasSampler, SumTree

__all__ = ["AliasSampler", "ReplayBuffer", "SumTree"]

for _name in __all__:  # So that what is stored names no private module.
    globals()[_name].__module__ = __name__
