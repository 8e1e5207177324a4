"""The module paths that stored data names, and the public ones that new data names instead.

Pickles and saved files of format 1 name a class by the module that then defined it.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

# Each old module, with where its stored names are now. They can never leave this dict.
MOVED = {
    "_choice": {"choice": ""},
    "_collate": {"collate": "", "collate_timesteps": ""},
    "_collate_fields": {"PerItem": "._batching.collate.columns", "Stacked": "._batching.collate.columns"},
    "_decollate": {"decollate": ""},
    "_fixed": {"AliasSampler": "", "RowSampler": ""},
    "_inputs": {"Bounds": "._checks.inputs"},
    "_interop": {"convert": ""},
    "_packer": {"Packer": ""},
    "_plans": {"Plans": "._arrays.segments:Segments"},
    "_prioritized": {"PrioritizedSampler": ""},
    "_replay": {"ReplayBuffer": ""},
    "_results": {"Batch": "", "Draw": ""},
    "_sequences": {"Packed": "", "Padded": "", "Sequences": ""},
    "_structure": {"_unpickle_stand_in": "._nesting.structure"},
    "_trajectory": {"TrajectoryBuffer": ""},
    "_trees": {"MaxTree": "", "MinTree": "", "SumTree": ""},
    "integrations._ray_actors": {"Actors": ".integrations.ray._actors"},
    "integrations._ray_routing": {"Partition": ".integrations.ray._routing"},
    "integrations._ray_shard": {"Shard": ".integrations.ray._shard"},
}


class _OldModule(types.ModuleType):
    """Finds its names on first use, since some need a library that may not be installed."""

    def __getattr__(self, name: str) -> Any:
        place = MOVED[self.__name__.removeprefix("arraysample.")].get(name)
        if place is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, new_name = place.partition(":")
        return getattr(importlib.import_module(f"arraysample{module}"), new_name or name)


def keep_old_paths(public: dict[str, Any]) -> None:
    """Public names are put in place at once: `load` looks for a file's classes without running a hook."""
    for old, names in MOVED.items():
        module = sys.modules[f"arraysample.{old}"] = _OldModule(f"arraysample.{old}")
        vars(module).update({name: public[name] for name, place in names.items() if not place})
