"""Positions of a mixture. A chunk goes through each step together, so that the arithmetic is vectorised.

`kernels.shared.mixture` describes the arrays.
"""

from __future__ import annotations

import numpy as np

from ..shared import shared
from ..shared.layout import BAD_INDEX, OK
from ..shared.mixture import (
    BITS,
    INVERSE,
    LAST_POSITION,
    ROUNDS,
    SIZE,
    SOURCE_KEY,
    SOURCE_WORDS,
    digits,
    enter,
    joined,
    one_round,
    pass_and_place,
    pass_key,
    shuffled,
    step_down,
)
from ..shared.philox import HALF
from ..shared.signatures import Ints, Mutable, Words
from ..shared.tree import Pointer
from .intrinsics import copy_bytes, first, scratch, shifted
from .jit import kernel
from .walk import any_bad_index

_CHUNK = 64  # A short call fills a whole chunk too, since loops of a known length are faster.
_PAIRS = 2 * _CHUNK


@shared
def _find_sources(starts: Ints, trees: Words, depth: int, sources: Ints, counts: Pointer) -> None:
    """Replace the positions in `counts` by how many items their `sources` gave before them."""
    width, pairs = 1 << depth, scratch(_PAIRS, np.uint64)
    rows, places = scratch(_CHUNK, np.int64), scratch(_CHUNK, np.int64)
    for j in range(_CHUNK):
        rows[j], places[j] = 0, 2
    for j in range(_CHUNK if len(starts) > 1 else 0):
        rows[j], counts[j] = enter(starts, len(starts), width, np.int64(counts[j]))
        places[j] += rows[j]
    for _ in range(depth):
        for j in range(_CHUNK):
            copy_bytes(shifted(pairs, 2 * j), shifted(trees, places[j]), 16)
        for j in range(_CHUNK):
            right, counts[j] = step_down(counts[j], pairs[2 * j], pairs[2 * j + 1])
            places[j] = 2 * (places[j] + right) - rows[j]
    for j in range(_CHUNK):
        node = (places[j] - rows[j]) >> 1
        sources[j], counts[j] = node - width, counts[j] + trees[rows[j] + width + node]


@shared
def _find_indices(shuffles: Words, sources: Ints, counts: Pointer, indices: Ints) -> None:
    most_rounds = np.int32(0)
    keys, sizes, inverses = scratch(_CHUNK, np.uint64), scratch(_CHUNK, np.uint64), scratch(_CHUNK, np.uint64)
    bits, rounds = scratch(_CHUNK, np.uint32), scratch(_CHUNK, np.int32)
    for j in range(_CHUNK):
        row = sources[j] * SOURCE_WORDS
        sizes[j], keys[j], inverses[j] = (
            shuffles[row + SIZE],
            shuffles[row + SOURCE_KEY],
            shuffles[row + INVERSE],
        )
        bits[j], rounds[j] = np.uint32(shuffles[row + BITS]), np.int32(shuffles[row + ROUNDS])

    highs, lows, bases = scratch(_CHUNK, np.uint32), scratch(_CHUNK, np.uint32), scratch(_CHUNK, np.uint32)
    first_keys, second_keys = scratch(_CHUNK, np.uint32), scratch(_CHUNK, np.uint32)
    for j in range(_CHUNK):
        turn, place = pass_and_place(counts[j], sizes[j], inverses[j])
        highs[j], lows[j], bases[j] = digits(place, sizes[j], bits[j])
        keys[j] = pass_key(keys[j], turn)
        first_keys[j], second_keys[j] = np.uint32(keys[j]), np.uint32(keys[j] >> HALF)
        most_rounds = max(most_rounds, rounds[j])
    for number in range(most_rounds):
        for j in range(_CHUNK):
            network = bases[j], bits[j], rounds[j], first_keys[j], second_keys[j]
            highs[j], lows[j] = one_round(highs[j], lows[j], network, number)
    for j in range(len(indices)):
        index = joined(highs[j], lows[j], bits[j])
        indices[j] = np.int64(index if index < sizes[j] else shuffled(shuffles, sources[j], keys[j], index))


@kernel("sources")
def read_mixture(
    arrays: tuple[Ints, Words, Words],
    depth: int,
    positions: Ints,
    start: int,
    step: int,
    sources: Mutable[Ints],
    indices: Mutable[Ints],
) -> int:
    """Give the source and the index of each of `positions`, or if that is empty, of a range."""
    if any_bad_index(positions, len(positions), LAST_POSITION + 1):
        return BAD_INDEX
    starts, trees, shuffles = arrays
    found, counts = scratch(_CHUNK, np.int64), scratch(_CHUNK, np.uint64)
    for done in range(0, len(sources), _CHUNK):
        filled = min(_CHUNK, len(sources) - done)
        for j in range(_CHUNK):
            counts[j] = np.uint64(0)
        for j in range(filled):
            counts[j] = np.uint64(positions[done + j] if len(positions) else start + (done + j) * step)
        _find_sources(starts, trees, depth, found, counts)
        _find_indices(shuffles, found, counts, first(shifted(indices, done), filled))
        copy_bytes(shifted(sources, done), found, 8 * filled)
    return OK
