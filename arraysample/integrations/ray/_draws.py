"""Drawing from all shards as from one buffer, once their totals are known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._buffers.gather import Gather, Part
from ..._buffers.layout import Layout
from ..._devices.backend import Backend
from ..._samplers.results import Batch, register_results
from ...kernels.shared.philox import uniform
from ._actors import Actors
from ._routing import Partition, group, split
from ._shard import parts_of_draw, to_wire


class Drawn(NamedTuple):
    indices: np.ndarray
    weights: np.ndarray
    stamps: np.ndarray
    places: np.ndarray  # Each draw's place among `rows`, which stay in the order of the shards.
    rows: list[np.ndarray]


def random_fractions(key: int, counter: int, count: int, strata: int) -> np.ndarray:
    """Return the fractions of the total at which a `ReplayBuffer` with this stream would draw."""
    numbers = np.arange(count)
    fractions = np.atleast_1d(uniform(key % 2**64, counter + numbers, 0))
    return (numbers % strata + fractions) / strata if strata else fractions


def draw_items(
    actors: Actors,
    partition: Partition,
    fractions: np.ndarray,
    totals: Sequence[float],
    least: Sequence[float] | None,
    beta: float,
) -> Drawn | None:
    """Fetch the items at these fractions of all the mass, or return None if a shard has none left.

    `least` is each shard's least positive mass, or None to normalise by the batch.
    """
    count = len(fractions)
    indices, places = np.empty(count, np.int64), np.empty(count, np.int64)
    masses, stamps = np.empty(count), np.empty(count, np.int32)
    groups, replies, rows, done = {}, [], [], 0
    if count:
        owners, within = split(fractions, np.array(totals))
        groups = group(owners)
        replies = actors.call("draw", {shard: (to_wire(within[own]),) for shard, own in groups.items()})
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


def hand_over_batch(backend: Backend, fields: Layout | None, drawn: Drawn, shape: tuple[int, ...]) -> Batch:
    """Move the rows to the device in one piece, and cut them into fields there."""
    register_results(backend.framework)
    with backend.lock:
        data = None
        if fields is not None:
            rows = np.concatenate([np.empty(0, np.uint8), *drawn.rows])
            plan = Gather(backend, [Part(field.packed(fields.width), 0, shape) for field in fields.fields])
            data = fields.structure.build(plan.run(backend.put(rows), backend.put(drawn.places)))
        indices, weights, stamps = (backend.export(backend.put(array.reshape(shape))) for array in drawn[:3])
        return Batch(indices, weights, stamps, data)
