"""The item at a position of a mixture: a binary tree finds its source, and a Feistel network its index.

Node 1 is the tree's root, the children of n are 2n and 2n + 1, and source s is the leaf `width + s`. A node
adds its ratio to its phase at each position that reaches it, and sends the position left if the sum reaches
ONE. A period, which lasts from one change of weights to the next, has `3 * width` words of `trees`: each
inner node's ratio and first phase, and then how many items each source gave before the period.

The network takes an index as two digits: its lowest `bits`, and the rest. A round adds a hash of each digit
to the other. Unlike an exclusive or, addition works in any base and gives odd permutations too.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import shared
from .philox import HALF, LOW
from .sparse import lower_bound
from .tree import Pointer

LAST_POSITION = 2**62
ONE = 2**63  # One spare bit lets a ratio be exactly ONE, so that a weight of 0 never comes up.

# The words that each source has in `shuffles`. INVERSE is `ONE // size`.
SIZE, SOURCE_KEY, BITS, ROUNDS, INVERSE, SOURCE_WORDS = range(6)

_1, _15, _27, _30, _31 = map(np.uint64, (1, 15, 27, 30, 31))
# The constants of SplitMix64 (Steele et al. 2014), and two odd multipliers for 32 bits.
_GOLDEN, _WIDE_0, _WIDE_1 = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_NARROW_0, _NARROW_1 = np.uint64(0x85EBCA6B), np.uint64(0xC2B2AE35)


@shared
def split(count: Any, ratio: Any, phase: Any) -> tuple[Any, Any]:
    """Return how many of `count` positions a node sends left, and its phase after them.

    That is `divmod(count * ratio + phase, ONE)` in halves of a word. NumPy can run it on whole arrays.
    """
    low = (count & LOW) * (ratio & LOW) + (phase & LOW)
    middle = (count >> HALF) * (ratio & LOW) + (count & LOW) * (ratio >> HALF)
    middle += (low >> HALF) + (phase >> HALF)
    left = ((count >> HALF) * (ratio >> HALF) << _1) + (middle >> _31)
    return left, (middle & (LOW >> _1)) << HALF | (low & LOW)


@shared
def enter(starts: Pointer, periods: int, width: int, position: Any) -> tuple[int, Any]:
    """Return where a position's period lies in `trees`, and how many of its positions came before."""
    period = lower_bound(starts, 1, periods, position + 1) - 1
    return 3 * width * period, np.uint64(position - starts[period])


@shared
def step_down(count: Any, ratio: Any, phase: Any) -> tuple[Any, Any]:
    """Return whether a node's next position after `count` goes right, and how many went that way before."""
    left, phase = split(count, ratio, phase)
    right = np.int64(phase + ratio) >= 0
    return right, count - left if right else left


@shared
def pass_and_place(count: Any, size: Any, inverse: Any) -> tuple[Any, Any]:
    """`divmod(count, size)`, since no vector unit divides integers. The product is at most 1 too small."""
    number = split(count, inverse, np.uint64(0))[0]
    place = count - number * size
    return (number, place) if place < size else (number + _1, place - size)


@shared
def pass_key(source_key: Any, number: Any) -> Any:
    key = source_key + number * _GOLDEN
    key = (key ^ key >> _30) * _WIDE_0
    key = (key ^ key >> _27) * _WIDE_1
    return key ^ key >> _31


@shared
def digits(index: Any, size: Any, bits: Any) -> tuple[Any, Any, Any]:
    """Return the high and low digits of an index, and the base of the high one."""
    mask = (_1 << bits) - _1
    return np.uint32(index >> bits), np.uint32(index & mask), np.uint32((size + mask) >> bits)


@shared
def joined(high: Any, low: Any, bits: Any) -> Any:
    return np.uint64(high) << bits | low


@shared
def _hash(digit: Any, outer_key: Any, inner_key: Any) -> Any:
    """Every step is cut to 32 bits, so a vector holds twice as many. The top bits are the good ones."""
    mixed = np.uint32(np.uint32(digit ^ outer_key) * _NARROW_0)
    return np.uint32(np.uint32(mixed ^ mixed >> _15 ^ inner_key) * _NARROW_1)


@shared
def one_round(high: Any, low: Any, network: tuple, number: int) -> tuple[Any, Any]:
    """`network` is the high base, the low bits, the rounds and the key's halves, all in 32 bits.

    A round past the last changes nothing, so sources with unlike rounds can share a vector.
    """
    base, bits, rounds, first, second = network
    active, salt = np.uint32(np.int32(number - rounds) >> 31), np.uint64(number) * _GOLDEN
    first, second = np.uint32(first + np.uint32(salt)), np.uint32(second + np.uint32(salt >> HALF))
    high = np.uint32(high + np.uint32(np.uint64(_hash(low, first, second) & active) * base >> HALF))
    high = min(high, np.uint32(high - base))
    spare = np.uint32(HALF - bits) & _31
    low = np.uint32(np.uint32(low << spare) + (_hash(high, second, first) & active))
    return high, np.uint32(low >> spare)


@shared
def shuffled(shuffles: Pointer, source: int, key: Any, index: Any) -> Any:
    """Return the image of `index`. The network permutes a few more numbers than the size, and skips those."""
    row = source * SOURCE_WORDS
    size, bits, rounds = shuffles[row + SIZE], shuffles[row + BITS], np.int32(shuffles[row + ROUNDS])
    high, low, base = digits(index, size, bits)
    network = base, np.uint32(bits), rounds, np.uint32(key), np.uint32(key >> HALF)
    while True:
        for number in range(rounds):
            high, low = one_round(high, low, network, number)
        if joined(high, low, bits) < size:
            return joined(high, low, bits)
