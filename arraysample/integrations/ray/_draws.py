"""Drawing from all shards as from one buffer, once their totals are known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._buffers.gather import Part, gather_for
from ..._devices.backend import Backend
from ..._samplers.results import Batch, register_results
from ..._schema.schema import Schema
from ..._state.stream import Stream
from ...kernels.cpu import entries
from ...kernels.shared.philox import uniform
from ...kernels.shared.priority import uniform_slot
from ._actors import Actors
from ._routing import Partition, group, split
from ._shard import parts_of_draw, to_wire


class Drawn(NamedTuple):
    indices: np.ndarray
    weights: np.ndarray
    stamps: np.ndarray
    places: np.ndarray  # Each draw's place among `rows`, which stay in the order of the shards.
    rows: list[np.ndarray]


def _for_next_draws(stream: Stream, count: int, function: Callable[[Any, Any], Any]) -> np.ndarray:
    """Return `function(key, counter)` for each. One more is made, since NumPy may take one for a scalar."""
    key, counter = stream.position()
    return function(key % 2**64, counter + np.arange(count + 1, dtype=np.int64))[:count]


def split_by_mass(
    stream: Stream, count: int, strata: int, totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the shard of each draw that one big buffer would make, and the fraction of its total."""
    fractions = _for_next_draws(stream, count, lambda key, counters: uniform(key, counters, 0))
    order = np.arange(count, dtype=np.int64)
    if strata < 0:
        entries.shuffle_rows(*stream.position(), -strata, order)
    return split((order % abs(strata) + fractions[order]) / abs(strata) if strata else fractions, totals)


def split_by_count(stream: Stream, count: int, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the shard and slot of each draw that one big buffer without priorities would make."""
    ends = np.cumsum(totals, dtype=np.int64)
    places = _for_next_draws(stream, count, partial(uniform_slot, int(ends[-1])))
    owners = np.searchsorted(ends, places, "right")
    return owners, places - np.append(0, ends)[owners]


def draw_items(
    actors: Actors,
    partition: Partition,
    owners: np.ndarray,
    points: np.ndarray,
    totals: Sequence[float],
    least: Sequence[float] | None,
    beta: float,
) -> Drawn | None:
    """Fetch the items at these points of these shards, or return None if a shard has no mass left.

    `least` is each shard's least positive mass, or None to normalise by the batch.
    """
    count = len(owners)
    indices, places = np.empty(count, np.int64), np.empty(count, np.int64)
    masses, stamps = np.empty(count), np.empty(count, np.int32)
    groups, rows, done = group(owners), [], 0
    replies = actors.call("draw", {shard: (to_wire(points[own]),) for shard, own in groups.items()})
    floors = list(least or totals)
    for (shard, own), reply in zip(groups.items(), replies, strict=True):
        if reply is None:
            return None
        (total, floor), slots, found_masses, found_stamps, found_rows = parts_of_draw(reply, len(own))
        # The shard was chosen by its earlier total. Scaling to that keeps each mass in proportion to the
        # chance that it really had, so the weights stay exact when a write lands between the rounds.
        drift = totals[shard] / total
        masses[own] = found_masses * drift
        floors[shard] = floor * drift
        indices[own] = slots + partition.starts[shard]
        stamps[own] = found_stamps
        places[own] = np.arange(done, done + len(own))
        rows.append(found_rows)
        done += len(own)
    lightest = masses.min(initial=np.inf) if least is None else min(floors)
    return Drawn(indices, ((lightest / masses) ** beta).astype(np.float32), stamps, places, rows)


def hand_over_batch(backend: Backend, fields: Schema | None, drawn: Drawn, shape: tuple[int, ...]) -> Batch:
    """Move the rows to the device in one piece, and cut them into fields there."""
    register_results(backend.framework)
    with backend.lock:
        data = None
        if fields is not None:
            rows = np.concatenate([np.empty(0, np.uint8), *drawn.rows])
            parts = [Part(field.packed(fields.width), 0, shape) for field in fields.fields]
            gather = gather_for(backend, parts)
            data = fields.structure.build(gather.run(backend.put(rows), None, backend.put(drawn.places)))
        indices, weights, stamps = (backend.export(backend.put(array.reshape(shape))) for array in drawn[:3])
        return Batch(indices, weights, stamps, data)
