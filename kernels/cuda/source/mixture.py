"""Positions of a mixture. One that is out of range rejects the call, and is taken for 0."""

from __future__ import annotations

import numpy as np

from ...shared.layout import BAD_INDEX
from ...shared.mixture import (
    INVERSE,
    LAST_POSITION,
    SIZE,
    SOURCE_KEY,
    SOURCE_WORDS,
    enter,
    pass_and_place,
    pass_key,
    shuffled,
    step_down,
)
from ...shared.signatures import Ints, Words
from ...shared.tree import bad_index
from .common import Call, reject, thread, threads, twin


@twin
def read_mixture(
    arrays: tuple[Ints, Words, Words],
    depth: int,
    positions: Ints,
    start: int,
    step: int,
    sources: Ints,
    indices: Ints,
    call: Call,
) -> None:
    (starts, trees, shuffles), width = arrays, 1 << depth
    for j in range(thread(), len(sources), threads()):
        position, node = positions[j] if len(positions) else start + j * step, 1
        if bad_index(position, LAST_POSITION + 1):
            reject(call, BAD_INDEX, j, position, LAST_POSITION + 1)
            position = 0
        row, count = enter(starts, len(starts), width, position)
        for _ in range(depth):
            right, count = step_down(count, trees[row + 2 * node], trees[row + 2 * node + 1])
            node = 2 * node + right
        source, count = node - width, count + trees[row + width + node]
        row = source * SOURCE_WORDS
        number, place = pass_and_place(count, shuffles[row + SIZE], shuffles[row + INVERSE])
        key = pass_key(shuffles[row + SOURCE_KEY], number)
        sources[j], indices[j] = source, np.int64(shuffled(shuffles, source, key, place))
