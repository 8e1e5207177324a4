"""Draws from what is left of a range of a sum tree after some items are taken out.

The tree is only read, so many rows can work at once. A row copies each group that it changes into
its own scratch: FAN sums in `sums`, and LINKS words in `links` that say where the copy of each child
is (0: not copied) and which sum is the group's parent. Copy 0 is the lowest group that spans the
range. Sums are recomputed and never subtracted, so the draws stay exact however little is left.
"""

from __future__ import annotations

from . import shared
from .alias import resolve, slot_and_coin
from .layout import CAPACITY, FAN, FAN_BITS, OFFSETS, SUM
from .tree import Pointer, choose_child, descend, draw_target, group_value, reduce_range

LINKS = FAN + 1

# An exclusion first tries this many alias draws, if its list is short enough to scan for each.
_ATTEMPTS = 8
_SHORT_LIST = 128


def scratch_groups(capacity: int, removals: int) -> int:
    """Return how many groups one row can copy: a path for each removal and each end, or all there are."""
    depth = max(capacity - 1, 1).bit_length() // FAN_BITS + 1
    return min((removals + 2) * depth, capacity // (FAN - 1) + depth + 1)


@shared
def _top_level(start: int, stop: int) -> int:
    level = 0
    while (start ^ (stop - 1)) >> (FAN_BITS * (level + 1)):
        level += 1
    return level


@shared
def _copy_group(view: tuple, copy: int, level: int, item: int, parent: int) -> None:
    """Copy the group of `level` above `item`, without the children that lie outside the range."""
    nodes, meta, sums, links, start, stop, _ = view
    shift = FAN_BITS * level
    first = (item >> (shift + FAN_BITS)) * FAN
    for k in range(FAN):
        inside = (first + k >= start >> shift) & (first + k <= (stop - 1) >> shift)
        sums[copy * FAN + k] = nodes[meta[OFFSETS + level] + first + k] if inside else 0.0
        links[copy * LINKS + k] = 0
    links[copy * LINKS + FAN] = parent


@shared
def _visit(view: tuple, copies: int, item: int, remove: bool) -> int:
    """Copy the path to `item`, zero it if asked, and recompute the path. Return the number of copies."""
    _, _, sums, links, _, _, level = view
    copy = 0
    while level > 0:
        child = (item >> (FAN_BITS * level)) & (FAN - 1)
        level -= 1
        if links[copy * LINKS + child] == 0:
            links[copy * LINKS + child] = copies
            _copy_group(view, copies, level, item, copy * FAN + child)
            copies += 1
        copy = links[copy * LINKS + child]
    if remove:
        sums[copy * FAN + (item & (FAN - 1))] = 0.0
    while copy > 0:
        parent = links[copy * LINKS + FAN]
        sums[parent] = group_value(sums, copy * FAN, SUM)
        copy = parent >> FAN_BITS
    return copies


@shared
def _open(view: tuple) -> int:
    """Begin with the whole range. Only the paths to its two ends hold sums that reach outside it."""
    _, _, _, _, start, stop, level = view
    _copy_group(view, 0, level, start, 0)
    copies = 1
    for end in range(2):
        copies = _visit(view, copies, stop - 1 if end else start, False)
    return copies


@shared
def _draw(view: tuple, key: int, counter: int, attempt: int) -> int:
    """Return an item, or -1 if no mass is left."""
    nodes, meta, sums, links, start, _, level = view
    total = group_value(sums, 0, SUM)
    if total == 0.0:
        return -1
    target = draw_target(total, key, counter, attempt)
    group = start >> (FAN_BITS * (level + 1))
    copy = 0
    while True:
        child, target = choose_child(sums, copy * FAN, target)
        group = group * FAN + child
        level -= 1
        copy = links[copy * LINKS + child]
        if copy == 0:
            return descend(nodes, meta, level, group, target)


@shared
def draw_from_range(
    nodes: Pointer,
    meta: Pointer,
    sums: Pointer,
    links: Pointer,
    start: int,
    stop: int,
    replace: bool,
    key: int,
    counter: int,
    out: Pointer,
    first: int,
    width: int,
) -> None:
    """Fill `out[first : first + width]` with leaves from `start` up to `stop`, or -1 once none is left."""
    view = (nodes, meta, sums, links, start, stop, _top_level(start, stop) if start < stop else 0)
    copies = _open(view) if start < stop else 0
    for j in range(first, first + width):
        item = _draw(view, key, counter + j, 0) if copies else -1
        out[j] = item
        if item >= 0 and not replace and j + 1 < first + width:
            copies = _visit(view, copies, item, True)


@shared
def draw_between(
    nodes: Pointer, meta: Pointer, start: int, stop: int, key: int, counter: int, attempt: int
) -> int:
    """Draw one leaf from a range that has mass. With nothing taken out, this needs no scratch."""
    target = draw_target(reduce_range(nodes, meta, start, stop), key, counter, attempt)
    level = chosen = chosen_level = 0
    # Pass the nodes that `reduce_range` adds. A target rounded past them all takes the last with mass.
    while start < stop:
        if start % FAN:
            node, start = start, start + 1
        elif stop % FAN:
            node = stop = stop - 1
        else:
            start, stop, level = start >> FAN_BITS, stop >> FAN_BITS, level + 1
            continue
        mass = nodes[meta[OFFSETS + level] + node]
        if mass > 0.0:
            chosen, chosen_level = node, level
        if target < mass:
            break
        target -= mass
    return descend(nodes, meta, chosen_level - 1, chosen, target)


@shared
def draw_excluding(
    table: Pointer,
    nodes: Pointer,
    meta: Pointer,
    sums: Pointer,
    links: Pointer,
    excluded: Pointer,
    listed: int,
    key: int,
    counter: int,
    out: Pointer,
    row: int,
    width: int,
) -> bool:
    """Fill a row of `out` with items that its row of `excluded` does not list. False: nothing is left.

    An alias draw that is not excluded has the renormalised law already. When several in a row are, the
    tree takes over, which bounds the time.
    """
    size = meta[CAPACITY]
    view = (nodes, meta, sums, links, 0, size, _top_level(0, size))
    copies = 0
    for j in range(row * width, (row + 1) * width):
        item = -1
        attempt = 0 if listed <= _SHORT_LIST and copies == 0 else _ATTEMPTS
        while item < 0 and attempt < _ATTEMPTS:
            slot, coin = slot_and_coin(size, key, counter + j, attempt)
            item = resolve(table[slot], slot, coin)
            found = False
            for k in range(row * listed, (row + 1) * listed):
                found |= excluded[k] == item
            item = -1 if found else item
            attempt += 1
        if item < 0:
            if copies == 0:
                copies = _open(view)
                for k in range(row * listed, (row + 1) * listed):
                    if excluded[k] >= 0:
                        copies = _visit(view, copies, excluded[k], True)
            item = _draw(view, key, counter + j, _ATTEMPTS)
            if item < 0:
                return False
        out[j] = item
    return True
