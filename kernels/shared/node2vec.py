"""A step of node2vec's walk (Grover and Leskovec 2016), with nothing stored for pairs of edges.

An edge leads back, near (to a neighbour of the previous node) or far. An attempt proposes an edge by its
weight, and keeps it if a uniform height lies below the level of its kind. The higher of near and far is
level 1. What the way back has above 1 is a strip of its own on top, so a small p costs the other edges
nothing. The strip is sized by `share`, a bound on that edge's share of the node's weight, which becomes
exact once the edge has been looked up. After `most_attempts` the step is drawn by reading every edge.
"""

from __future__ import annotations

import math

from . import shared
from .graph import edges_of, propose
from .philox import uniform
from .power import bits_of, float_of
from .sparse import find, gallop
from .tree import Pointer, draw_target

REJECTED = -2

_BACK, _NEAR, _FAR = 0, 1, 2
_MOST_ATTEMPTS = 1024  # Each one adds the alias table's rounding to the law's.
_EXACT = 2 * _MOST_ATTEMPTS + 2  # The first attempt that no proposal uses.
_SMALLEST_NORMAL = 2.0**-1022
_LIFT = 2.0**54
_NO_EXPONENT = -10_000


@shared
def levels_of(p: float, q: float) -> tuple[float, float, float]:
    """Return the levels of the edges back, near and far."""
    near = min(q, 1.0)
    return near / p, near, 1.0 / max(q, 1.0)


@shared
def most_attempts(levels: tuple, degree: int) -> int:
    """Attempts may take about as long as reading every edge would. An overflowed level allows none."""
    return min(8 + (degree >> 1), _MOST_ATTEMPTS) if levels[_BACK] < math.inf else 0


@shared
def height_of(levels: tuple, weighted: bool, degree: int, share: float, fraction: float) -> float:
    bound = share if weighted else min(share, 1.0 / max(degree, 1))
    return fraction * (1.0 + max(levels[_BACK] - 1.0, 0.0) * bound)


@shared
def question(levels: tuple, previous: int, node: int, proposed: int, height: float) -> tuple[bool, int, int]:
    """Return whether `verdict` needs to know where an edge is, and the two ends of that edge."""
    in_strip = height >= 1.0
    needed = in_strip | ((proposed != previous) & (height >= min(levels[_NEAR], levels[_FAR])))
    return needed, node if in_strip else previous, previous if in_strip else proposed


@shared
def verdict(levels: tuple, previous: int, proposed: int, height: float, edge: int) -> int:
    """Return the next node or REJECTED, for a height below 1. `edge` answers `question`; -1 is no edge."""
    level = levels[_NEAR] if edge >= 0 else levels[_FAR]
    level = levels[_BACK] if proposed == previous else level
    return proposed if height < level else REJECTED


@shared
def verdict_in_strip(
    graph: tuple, totals: Pointer, levels: tuple, previous: int, node: int, height: float, edge: int
) -> tuple[int, float]:
    """`verdict` for the other heights, with the exact `share`. `totals` has each node's weight."""
    offsets, _, weights, _, weighted = graph
    share = 0.0
    if edge >= 0:
        share = weights[edge] / totals[node] if weighted else 1.0 / (offsets[node + 1] - offsets[node])
    return previous if height - 1.0 < (levels[_BACK] - 1.0) * share else REJECTED, share


@shared
def _scan(
    graph: tuple, previous: int, node: int, wanted: int, target: float
) -> tuple[float, float, float, int]:
    """Return the weight of each kind of edge, or stop at the node where the `wanted` kind passes `target`."""
    offsets, columns, weights, _, weighted = graph
    back = near = far = 0.0
    at, end = edges_of(offsets, previous)
    chosen = -1
    for edge in range(offsets[node], offsets[node + 1]):
        neighbour, weight = columns[edge] + 0, weights[edge] if weighted else 1.0
        at = gallop(columns, at, end, neighbour)
        if neighbour == previous:
            kind, back = _BACK, weight
        elif at < end and columns[at] == neighbour:
            kind, near = _NEAR, near + weight
        else:
            kind, far = _FAR, far + weight
        if kind == wanted:
            chosen = neighbour
            if target < (near if kind == _NEAR else far):
                break
    return back, near, far, chosen


@shared
def _split(value: float) -> tuple[float, int]:
    """Return the mantissa and the exponent of a float above 0."""
    denormal = value < _SMALLEST_NORMAL
    bits = bits_of(value * _LIFT if denormal else value)
    exponent = (bits >> 52) - 1023
    return float_of(bits - (exponent << 52)), exponent - (54 if denormal else 0)


@shared
def _quotient(mass: float, divisor: float) -> tuple[float, int]:
    """Divide, with the exponent kept apart, since it may lie far outside a float's range."""
    (top, raised), (bottom, lowered) = _split(mass), _split(divisor)
    return (top / bottom, raised - lowered) if mass > 0.0 else (0.0, _NO_EXPONENT)


@shared
def _beside(quotient: tuple, exponent: int) -> float:
    """Return a quotient in units of `2 ** exponent`. One too small ever to be drawn is 0."""
    shift = quotient[1] - exponent
    return quotient[0] * float_of((shift + 1023) << 52) if shift > -1000 else 0.0


@shared
def exact_step(graph: tuple, p: float, q: float, previous: int, node: int, key: int, counter: int) -> int:
    """Draw a kind of edge and then an edge of that kind, from a node that has some."""
    back, near, far, _ = _scan(graph, previous, node, -1, 0.0)
    quotients = _quotient(back, p), _quotient(near, 1.0), _quotient(far, q)
    largest = max(quotients[_BACK][1], quotients[_NEAR][1], quotients[_FAR][1])
    to_back = _beside(quotients[_BACK], largest)
    to_near = to_back + _beside(quotients[_NEAR], largest)
    target = uniform(key, counter, _EXACT) * (to_near + _beside(quotients[_FAR], largest))
    if target < to_back:
        return previous
    kind, mass = (_NEAR, near) if target < to_near else (_FAR, far)
    return _scan(graph, previous, node, kind, draw_target(mass, key, counter, _EXACT + 1))[3]


@shared
def step(
    graph: tuple, totals: Pointer, p: float, q: float, previous: int, node: int, key: int, counter: int
) -> int:
    """Return the node after `node`. A walk's first step has the `previous` node -1, and no bias."""
    offsets, columns, _, _, weighted = graph
    levels, share, attempt = levels_of(p, q), 1.0, 0
    start, stop = edges_of(offsets, node)
    while True:
        proposed, fraction = propose(graph, node, key, counter, attempt)
        if previous < 0 or proposed < 0:
            return proposed
        if attempt == most_attempts(levels, stop - start):
            return exact_step(graph, p, q, previous, node, key, counter)
        height = height_of(levels, weighted, stop - start, share, fraction)
        needed, source, target = question(levels, previous, node, proposed, height)
        edge = find(columns, offsets[source], offsets[source + 1], target) if needed else -1
        if height >= 1.0:
            chosen, share = verdict_in_strip(graph, totals, levels, previous, node, height, edge)
        else:
            chosen = verdict(levels, previous, proposed, height, edge)
        if chosen != REJECTED:
            return chosen
        attempt += 1
