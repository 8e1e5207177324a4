"""Fast, exact weighted sampling and batching for any array framework."""

from ._checkpoint import load, save
from ._choice import choice
from ._collate import collate, collate_timesteps
from ._decollate import decollate
from ._fixed import AliasSampler, RowSampler
from ._interop import convert
from ._packer import Packer
from ._prioritized import PrioritizedSampler
from ._replay import ReplayBuffer
from ._results import Batch, Draw
from ._sequences import Packed, Padded, Sequences
from ._trajectory import TrajectoryBuffer
from ._trees import MaxTree, MinTree, SumTree

__all__ = [
    "AliasSampler",
    "Batch",
    "Draw",
    "MaxTree",
    "MinTree",
    "Packed",
    "Packer",
    "Padded",
    "PrioritizedSampler",
    "ReplayBuffer",
    "RowSampler",
    "Sequences",
    "SumTree",
    "TrajectoryBuffer",
    "choice",
    "collate",
    "collate_timesteps",
    "convert",
    "decollate",
    "load",
    "save",
]
