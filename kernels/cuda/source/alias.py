"""Draws from weights that do not change, by row or with exclusions.

Where a thread needs scratch it has `groups` groups of its own, and only the first `workers` threads work.
"""

from __future__ import annotations

from ...shared.alias import position_in_row, slot_and_coin
from ...shared.layout import BAD_INDEX, CAPACITY, FAN, NO_MASS, TOO_FEW
from ...shared.signatures import Floats, Ints, Words
from ...shared.tree import bad_index
from ...shared.without_replacement import LINKS, draw_excluding, draw_from_range
from .common import kernel, reject, shifted, thread, threads


@kernel
def sample_rows(
    table: Words,
    offsets: Ints,
    row_count: int,
    rows: Ints,
    chosen: int,
    key: int,
    counter: int,
    width: int,
    out: Ints,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    for j in range(thread(), chosen, threads()):
        if bad_index(rows[j], row_count):
            reject((status, report, ticket), BAD_INDEX, j, rows[j], row_count)
    for j in range(thread(), chosen * width, threads()):
        row = rows[j // width]
        position = -1
        if not bad_index(row, row_count) and offsets[row + 1] > offsets[row]:
            start = offsets[row]
            slot, coin = slot_and_coin(offsets[row + 1] - start, key, counter + j, 0)
            position = position_in_row(table[start + slot], start, slot, coin)
        out[j] = position


@kernel
def sample_ranges(
    nodes: Floats,
    meta: Ints,
    offsets: Ints,
    row_count: int,
    rows: Ints,
    chosen: int,
    replace: int,
    one_shot: int,
    key: int,
    counter: int,
    width: int,
    pieces: int,
    out: Ints,
    sums: Floats,
    links: Ints,
    groups: int,
    workers: int,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """Draws with replacement are independent, so a row of them may be shared out in `pieces`."""
    sums, links = shifted(sums, thread() * groups * FAN), shifted(links, thread() * groups * LINKS)
    piece = (width + pieces - 1) // pieces
    for task in range(thread(), chosen * pieces if thread() < workers else 0, workers):
        j = task // pieces
        start = stop = 0
        if bad_index(rows[j], row_count):
            reject((status, report, ticket), BAD_INDEX, j, rows[j], row_count)
        else:
            start, stop = offsets[rows[j]], offsets[rows[j] + 1]
        column = (task - j * pieces) * piece
        first, size = j * width + column, min(piece, width - column)
        draw_from_range(nodes, meta, sums, links, start, stop, replace != 0, key, counter, out, first, size)
        for k in range(first, first + size if one_shot else first):
            if out[k] < 0:
                reject((status, report, ticket), TOO_FEW, j, width, 0)
            out[k] -= start


@kernel
def sample_excluding(
    table: Words,
    nodes: Floats,
    meta: Ints,
    excluded: Ints,
    listed: int,
    key: int,
    counter: int,
    width: int,
    row_count: int,
    out: Ints,
    sums: Floats,
    links: Ints,
    groups: int,
    workers: int,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    sums, links = shifted(sums, thread() * groups * FAN), shifted(links, thread() * groups * LINKS)
    for row in range(thread(), row_count if thread() < workers else 0, workers):
        good = True
        for k in range(row * listed, (row + 1) * listed):
            if excluded[k] != -1 and bad_index(excluded[k], meta[CAPACITY]):
                reject((status, report, ticket), BAD_INDEX, k, excluded[k], meta[CAPACITY])
                good = False
        if good:
            good = draw_excluding(
                table, nodes, meta, sums, links, excluded, listed, key, counter, out, row, width
            )
            if not good:
                reject((status, report, ticket), NO_MASS, row, 0, 0)
        for k in range(0 if good else width):
            out[row * width + k] = 0
