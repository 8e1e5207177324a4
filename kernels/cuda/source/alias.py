"""Draws from weights that do not change, by row or with exclusions."""

from __future__ import annotations

from ...shared.alias import position_in_row, slot_and_coin
from ...shared.layout import BAD_INDEX, CAPACITY, NO_MASS, TOO_FEW
from ...shared.signatures import Floats, Ints, Words
from ...shared.tree import bad_index
from ...shared.without_replacement import draw_excluding, draw_from_range
from ..protocol import pieces_of
from .common import Call, Draws, check_indices, own, reject, thread, threads, twin


@twin
def sample_rows(
    table: Words, offsets: Ints, rows: Ints, stream: Draws, width: int, out: Ints, call: Call
) -> None:
    check_indices(rows, len(offsets) - 1, call)
    key, counter = stream
    for j in range(thread(), len(out), threads()):
        row = rows[j // width]
        position = -1
        if not bad_index(row, len(offsets) - 1) and offsets[row + 1] > offsets[row]:
            start = offsets[row]
            slot, coin = slot_and_coin(offsets[row + 1] - start, key, counter + j, 0)
            position = position_in_row(table[start + slot], start, slot, coin)
        out[j] = position


@twin
def sample_ranges(
    nodes: Floats,
    meta: Ints,
    capacity: int,
    offsets: Ints,
    rows: Ints,
    replace: bool,
    one_shot: bool,
    stream: Draws,
    width: int,
    out: Ints,
    sums: Floats,
    links: Ints,
    call: Call,
) -> None:
    check_indices(rows, len(offsets) - 1, call)
    sums, links, (key, counter), pieces = own(sums), own(links), stream, pieces_of(replace != 0, width)
    piece = (width + pieces - 1) // pieces
    for task in range(thread(), len(rows) * pieces, threads()):
        j = task // pieces
        start = stop = 0
        if not bad_index(rows[j], len(offsets) - 1):
            start, stop = offsets[rows[j]], offsets[rows[j] + 1]
        column = (task - j * pieces) * piece
        first, size = j * width + column, min(piece, width - column)
        draw_from_range(nodes, meta, sums, links, start, stop, replace != 0, key, counter, out, first, size)
        for k in range(first, first + size if one_shot else first):
            if out[k] < 0:
                reject(call, TOO_FEW, j, width, 0)
            out[k] -= start


@twin
def sample_excluding(
    table: Words,
    nodes: Floats,
    meta: Ints,
    excluded: Ints,
    listed: int,
    stream: Draws,
    width: int,
    out: Ints,
    sums: Floats,
    links: Ints,
    call: Call,
) -> None:
    sums, links, (key, counter) = own(sums), own(links), stream
    for row in range(thread(), len(out) // width, threads()):
        good = True
        for k in range(row * listed, (row + 1) * listed):
            if excluded[k] != -1 and bad_index(excluded[k], meta[CAPACITY]):
                reject(call, BAD_INDEX, k, excluded[k], meta[CAPACITY])
                good = False
        if good:
            good = draw_excluding(
                table, nodes, meta, sums, links, excluded, listed, key, counter, out, row, width
            )
            if not good:
                reject(call, NO_MASS, row, 0, 0)
        for k in range(0 if good else width):
            out[row * width + k] = 0
