"""Draws from weights without a row's positives.

An alias draw that is no positive has the renormalised law already. After ATTEMPTS that all are, an exact
draw takes over: it picks one of the gaps between the row's positives, and then an item in that gap. Every
mass is a sum and never a difference, so the draw stays exact however little is left.

`rows` is `(offsets, columns, buckets)`. Row r has one gap more than it has positives, from `offsets[r] + r`
on. `buckets` holds each row's positives again, hashed, so that most lookups read one cache line.
`trees` is `(nodes, meta, gaps, gap_meta)`: a sum tree of the weights, and one of all the gaps' masses.
"""

from __future__ import annotations

from . import shared
from .alias import resolve, slot_and_coin
from .layout import CAPACITY
from .signatures import Floats, Ints, Ints32, Words
from .sparse import EMPTY, cell_of, clear, find, hashed
from .tree import Pointer, draw_target, reduce_range
from .without_replacement import draw_between

ATTEMPTS = 16
BUCKET = 8  # Cells in a bucket.
LOAD_BITS = 2  # A row has a bucket for every four positives, and one more.
OVERFLOWED = -2  # In the last cell of a bucket that could not hold all its items.

_DRAW_ATTEMPTS = ATTEMPTS + 2  # What one draw can use of its counter's attempts.
_REDRAWS = 4  # How often a repeated item is drawn again before the pieces take over.
_BY_PIECES = (_REDRAWS + 1) * _DRAW_ATTEMPTS  # The first attempt that they use.

Rows = tuple[Ints, Ints32, Ints32]
# The alias table, `rows`, `trees`, and how many items each row can draw.
Sampler = tuple[Words, Rows, tuple[Floats, Ints, Floats, Ints], Ints]


@shared
def buckets_of(offsets: Pointer, row: int) -> tuple[int, int]:
    """Return the first of a row's buckets, and their number."""
    return (offsets[row] >> LOAD_BITS) + row, ((offsets[row + 1] - offsets[row]) >> LOAD_BITS) + 1


@shared
def bucket_for(first: int, count: int, item: int) -> int:
    """Return the first cell of an item's bucket, given what `buckets_of` returned."""
    return (first + hashed(item, count)) * BUCKET


@shared
def holds(rows: tuple, row: int, bucket: int, item: int) -> bool:
    offsets, columns, buckets = rows
    if buckets[bucket + BUCKET - 1] == OVERFLOWED:
        return find(columns, offsets[row], offsets[row + 1], item) >= 0
    found = False
    for k in range(BUCKET):
        found |= buckets[bucket + k] == item
    return found


@shared
def is_positive(rows: tuple, row: int, item: int) -> bool:
    first, count = buckets_of(rows[0], row)
    return holds(rows, row, bucket_for(first, count, item), item)


@shared
def chance_of(rows: tuple, weights: Pointer, left: Pointer, row: int, item: int) -> float:
    """`left` has the mass that each row can draw."""
    return 0.0 if weights[item] == 0.0 or is_positive(rows, row, item) else weights[item] / left[row]


@shared
def _gaps_of(rows: tuple, row: int) -> tuple[int, int]:
    return rows[0][row] + row, rows[0][row + 1] + row + 1


@shared
def _items_in(rows: tuple, row: int, gap: int, size: int) -> tuple[int, int]:
    offsets, columns, _ = rows
    after = gap - row  # The position of the positive that ends the gap.
    start = columns[after - 1] + 1 if after > offsets[row] else 0
    return start, columns[after] + 0 if after < offsets[row + 1] else size


@shared
def _tree(trees: tuple, of_gaps: bool) -> tuple[Pointer, Pointer]:
    return (trees[2], trees[3]) if of_gaps else (trees[0], trees[1])


@shared
def draw_by_gaps(rows: tuple, trees: tuple, row: int, key: int, counter: int, attempt: int) -> int:
    """The exact draw, for a row that has mass left. It uses two attempts."""
    start, stop = _gaps_of(rows, row)
    found = 0
    for stage in range(2):
        nodes, meta = _tree(trees, stage == 0)
        found = draw_between(nodes, meta, start, stop, key, counter, attempt + stage)
        if stage == 0:
            start, stop = _items_in(rows, row, found, trees[1][CAPACITY])
    return found


@shared
def draw_negative(
    table: Pointer, rows: tuple, trees: tuple, row: int, key: int, counter: int, first_attempt: int
) -> int:
    for attempt in range(first_attempt, first_attempt + ATTEMPTS):
        slot, coin = slot_and_coin(trees[1][CAPACITY], key, counter, attempt)
        item = resolve(table[slot], slot, coin)
        if not is_positive(rows, row, item):
            return item
    return draw_by_gaps(rows, trees, row, key, counter, first_attempt + ATTEMPTS)


# Without replacement, what a row has left is kept as pieces: ranges of its gaps, and ranges of items. A draw
# cuts its piece in two, and a gap that it opens becomes two pieces more. `pieces` is `(sums, ends, room)`:
# `sums` is a binary heap of `room` masses, and `ends` has the bounds of each, inverted for a range of gaps.


@shared
def _room(width: int) -> int:
    return 3 * width + 1


@shared
def distinct_scratch(width: int) -> tuple[int, int, int]:
    """Return the lengths of one row's `sums`, which are floats, and of its `ends` and `seen`."""
    return 2 * _room(width), 2 * _room(width), _room(width)


@shared
def _set_piece(pieces: tuple, trees: tuple, piece: int, of_gaps: bool, start: int, stop: int) -> None:
    sums, ends, room = pieces
    nodes, meta = _tree(trees, of_gaps)
    ends[2 * piece], ends[2 * piece + 1] = ~start if of_gaps else start, stop
    node = room + piece
    sums[node] = reduce_range(nodes, meta, start, stop)
    while node > 1:
        node >>= 1
        sums[node] = sums[2 * node] + sums[2 * node + 1]


@shared
def _take_from_pieces(
    pieces: tuple, rows: tuple, trees: tuple, row: int, taken: int, key: int, counter: int
) -> int:
    """Draw an item and take it out, after `taken` others."""
    sums, ends, room = pieces
    node, target = 1, draw_target(sums[1], key, counter, _BY_PIECES)
    while node < room:
        node *= 2
        # Rounding can push the target past the last piece that has mass.
        if target >= sums[node] and sums[node + 1] > 0.0:
            target -= sums[node]
            node += 1
    piece, fresh = node - room, 3 * taken + 1
    of_gaps, stop = ends[2 * piece] < 0, ends[2 * piece + 1]
    start = ~ends[2 * piece] if of_gaps else ends[2 * piece]
    while True:
        nodes, meta = _tree(trees, of_gaps)
        found = draw_between(nodes, meta, start, stop, key, counter, _BY_PIECES + 1 + of_gaps)
        for side in range(2):
            first, last = (found + 1, stop) if side else (start, found)
            _set_piece(pieces, trees, piece, of_gaps, first, last)
            piece, fresh = fresh, fresh + 1
        if not of_gaps:
            return found
        (start, stop), of_gaps = _items_in(rows, row, found, trees[1][CAPACITY]), False


@shared
def _is_new(seen: Pointer, size: int, item: int) -> bool:
    """Add an item to a hash table, and return whether it was absent."""
    cell = cell_of(seen, size, item)
    new = seen[cell] == EMPTY
    seen[cell] = item << 32
    return new


@shared
def make_distinct(
    table: Pointer,
    rows: tuple,
    trees: tuple,
    scratch: tuple,
    row: int,
    key: int,
    counter: int,
    out: Pointer,
    width: int,
) -> None:
    """Turn `width` independent negatives in `out` into successive draws that each remove their item.

    The row must have that many items left. `scratch` is `(sums, ends, seen)`, sized by `distinct_scratch`.
    """
    sums, ends, seen = scratch
    room = _room(width)
    clear(seen, room)
    done = redraws = 0
    while done < width:
        if _is_new(seen, room, out[done]):
            done, redraws = done + 1, 0
        elif redraws < _REDRAWS:
            redraws += 1
            out[done] = draw_negative(table, rows, trees, row, key, counter + done, redraws * _DRAW_ATTEMPTS)
        else:
            break
    if done == width:
        return
    # The pieces begin with the whole row. Passing over the items that `out` has already leaves the others in
    # the order that they would have without those, and costs at most `width` draws in all.
    for node in range(2 * room):
        sums[node] = 0.0
    pieces = (sums, ends, room)
    first, last = _gaps_of(rows, row)
    _set_piece(pieces, trees, 0, True, first, last)
    taken = 0
    while done < width:
        item = _take_from_pieces(pieces, rows, trees, row, taken, key, counter + taken)
        taken += 1
        if _is_new(seen, room, item):
            out[done] = item
            done += 1
