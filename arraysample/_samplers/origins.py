"""Which object a draw is from, so that it cannot change another's slots."""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._devices.backend import Backend, Raw
from ..kernels.shared.priority import LAST_SERIAL

# The name that an object shares with its copies and checkpoints; when this one of them was made; and the
# last stamp that had been given out then. It is a plain tuple, since it is pickled with each draw.
Origin = tuple[str, int, Any]


def origin_of(state: Mapping[str, Any]) -> Origin:
    """Return the origin of an object that is made from a state, or from settings alone."""
    if "origin" in state:
        family, made, stamp = state["origin"]
        return str(family), int(made), int(stamp)
    if "key" not in state:
        return secrets.token_hex(8), time.time_ns(), 0
    stamp = state.get("last_stamp", 0)
    return str(state.get("family") or f"{state['key']}-{state['counter']}-{stamp}"), time.time_ns(), stamp


def shared_stamps(backend: Backend, own: Origin, drawn: Origin, stamps: Raw, shards: Any = ()) -> Raw:
    """Return the stamps of a relative's draw, with 0 for those that were given out after the two parted.

    A sharded buffer's origin has a stamp for each shard, and `shards` says whose each slot is.
    """
    if drawn[0] != own[0]:
        raise ValueError(
            "This draw is from another buffer or sampler. Give it back to the one that drew it. If the two "
            "hold the same items in the same slots, pass its indices instead."
        )
    host, parted = backend.get(stamps), np.array(max(own, drawn)[2], np.int64)[shards]
    later = (host.astype(np.int64) - parted - 1) % LAST_SERIAL < LAST_SERIAL // 2
    return backend.stamps(np.where(later, np.int32(0), host))
