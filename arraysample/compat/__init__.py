"""Five widely copied APIs, so that code written against them runs after changing only its import."""

import typing as _typing

from .._arrays.dynamo import keep_eager as _keep_eager
from ._collate import default_collate, default_decollate, diff_shape_collate, timestep_collate
from ._packer import Packer
from ._sum_tree import SumTree_tn
from ._walker import WalkerAlias

if _typing.TYPE_CHECKING:
    from ._segment_trees import MaxSegmentTree, MinSegmentTree, SegmentTree, SumSegmentTree

__all__ = [
    "MaxSegmentTree",
    "MinSegmentTree",
    "Packer",
    "SegmentTree",
    "SumSegmentTree",
    "SumTree_tn",
    "WalkerAlias",
    "default_collate",
    "default_decollate",
    "diff_shape_collate",
    "timestep_collate",
]

for _name in globals().keys() & __all__:  # So that what is stored names no private module.
    globals()[_name].__module__ = __name__
    _keep_eager(globals()[_name])


def __getattr__(name: str) -> type:
    # The segment trees are `nn.Module`s, so defining them imports torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _segment_trees

    return getattr(_segment_trees, name)


def __dir__() -> list[str]:
    return __all__
