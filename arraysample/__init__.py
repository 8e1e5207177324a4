"""Fast, exact weighted sampling and batching for any array framework."""

from . import _released
from ._arrays.dynamo import keep_eager as _keep_eager
from ._arrays.interop import convert
from ._batching.bins import Bins
from ._batching.by_length import batches_by_length
from ._batching.collate.api import collate, collate_timesteps
from ._batching.collate.inverse import decollate
from ._batching.packer import Packer
from ._batching.sequences import Packed, Padded, Sequences
from ._buffers.replay import ReplayBuffer
from ._buffers.trajectory import TrajectoryBuffer
from ._checkpoint import attach, load, save
from ._samplers.alias import AliasSampler
from ._samplers.choice import choice
from ._samplers.graphs import GraphSampler
from ._samplers.mixture import Mixture
from ._samplers.negatives import NegativeSampler
from ._samplers.prioritized import PrioritizedSampler
from ._samplers.results import Batch, Draw
from ._samplers.rows import RowSampler
from ._samplers.subgraphs import Subgraph, SubgraphSampler
from ._samplers.trees import MaxTree, MinTree, SumTree

__all__ = [
    "AliasSampler",
    "Batch",
    "Bins",
    "Draw",
    "GraphSampler",
    "MaxTree",
    "MinTree",
    "Mixture",
    "NegativeSampler",
    "Packed",
    "Packer",
    "Padded",
    "PrioritizedSampler",
    "ReplayBuffer",
    "RowSampler",
    "Sequences",
    "Subgraph",
    "SubgraphSampler",
    "SumTree",
    "TrajectoryBuffer",
    "attach",
    "batches_by_length",
    "choice",
    "collate",
    "collate_timesteps",
    "convert",
    "decollate",
    "load",
    "save",
]
__version__ = "0.2.0"

for _name in __all__:  # So that what is stored names no private module.
    globals()[_name].__module__ = __name__
_keep_eager(*map(globals().get, __all__))
_released.keep_old_paths(globals())
