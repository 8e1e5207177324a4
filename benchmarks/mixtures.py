"""A million positions of a mixture, against Hugging Face's datasets, a plain Numba loop and Grain."""

from __future__ import annotations

import tracemalloc

import numba
import numpy as np
from numba import uint32, uint64

from arraysample import Mixture
from benchmarks.timing import duration, print_header, print_row, race

POSITIONS, FAR = 1_000_000, 10**12
SIZES, WEIGHTS = [500_000, 300_000, 200_000], [0.5, 0.3, 0.2]
GRAIN_POSITIONS = 2_000  # It reads one position a call, so its time is scaled up from these.

_LOW, _GOLDEN = uint64(2**32 - 1), uint64(0x9E3779B97F4A7C15)


@numba.njit(inline="always")
def _hash_below(base, digit, outer, inner):
    mixed = uint64(uint32((digit ^ outer) * uint64(0x85EBCA6B)))
    mixed = uint64(uint32((mixed ^ mixed >> uint64(15) ^ inner) * uint64(0xC2B2AE35)))
    return mixed * base >> uint64(32)


@numba.njit(error_model="numpy")
def _plain_loop(tree, shuffles, start, stop):
    """Work out one position after another from a mixture's tables, and give the same results as it does."""
    sources, indices = np.empty(stop - start, np.int64), np.empty(stop - start, np.int64)
    width, one, half = len(tree) // 3, uint64(1), uint64(32)
    for position in range(start, stop):
        node, count = 1, uint64(position)
        while node < width:
            ratio, phase = tree[2 * node], tree[2 * node + 1]
            middle = (count >> half) * (ratio & _LOW) + (count & _LOW) * (ratio >> half) + (phase >> half)
            middle += (count & _LOW) * (ratio & _LOW) >> half
            left = ((count >> half) * (ratio >> half) << one) + (middle >> uint64(31))
            if ((count * ratio + phase << one >> one) + ratio) >> uint64(63):
                node, count = 2 * node, left
            else:
                node, count = 2 * node + 1, count - left
        row = 5 * (node - width)
        size, bits, rounds = shuffles[row], shuffles[row + 2], shuffles[row + 3]
        key = shuffles[row + 1] + count // size * _GOLDEN
        key = (key ^ key >> uint64(30)) * uint64(0xBF58476D1CE4E5B9)
        key = (key ^ key >> uint64(27)) * uint64(0x94D049BB133111EB)
        key ^= key >> uint64(31)
        mask = (one << bits) - one
        high, low, base = count % size >> bits, count % size & mask, (size + mask) >> bits
        while True:
            for number in range(rounds):
                salt = uint64(number) * _GOLDEN
                first, second = key + salt, (key >> half) + (salt >> half)
                high += _hash_below(base, low, first, second)
                high = min(high, high - base)
                low = low + _hash_below(mask + one, high, second, first) & mask
            if high << bits | low < size:
                break
        sources[position - start], indices[position - start] = node - width, high << bits | low
    return sources, indices


def _against_the_loop(work: str, sizes: np.ndarray, weights: np.ndarray) -> None:
    mixture = Mixture(sizes, weights)
    _, tree, shuffles = mixture._state.arrays
    assert np.array_equal(_plain_loop(tree, shuffles, FAR, FAR + 9999), mixture[FAR : FAR + 9999])
    entrants = {
        "ours": lambda: mixture[:POSITIONS],
        "Numba loop": lambda: _plain_loop(tree, shuffles, 0, POSITIONS),
    }
    print_row(work, race(entrants, rounds=7))


def _against_libraries() -> None:
    import datasets
    import grain

    tables = [datasets.Dataset.from_dict({"item": np.arange(size)}) for size in SIZES]

    def interleave() -> datasets.Dataset:
        return datasets.interleave_datasets(tables, WEIGHTS, seed=0)

    # It stops when a source runs out, and shuffles none. Ours is built in each call too.
    count = len(interleave())
    times = race(
        {"ours": lambda: Mixture(SIZES, WEIGHTS)[:count], "interleave_datasets": interleave}, rounds=3
    )
    print_row("Building a mixture of 3, and a million positions", times)

    mixture = Mixture(SIZES, WEIGHTS)
    mixed = grain.MapDataset.mix([grain.MapDataset.range(n).shuffle(seed=0).repeat() for n in SIZES], WEIGHTS)
    entrants = {
        "ours": lambda: mixture[:POSITIONS],
        "Grain": lambda: [mixed[position] for position in range(GRAIN_POSITIONS)],
    }
    times = race(entrants, rounds=5)
    times["Grain"] *= POSITIONS / GRAIN_POSITIONS
    print_row(f"A million positions; Grain's time is scaled from {GRAIN_POSITIONS:,}", times)


def _peak_bytes(start: int) -> int:
    tracemalloc.start()
    try:
        Mixture(SIZES, WEIGHTS)[start : start + POSITIONS]
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def main() -> None:
    rng = np.random.default_rng(0)
    print_header(f"{POSITIONS:,} positions of a mixture")
    _against_the_loop("A million positions of a mixture of 3 sources", SIZES, WEIGHTS)
    _against_the_loop(
        "A million positions of 1,000 sources",
        (10 ** rng.uniform(3, 9, 1000)).astype(np.int64),
        rng.random(1000),
    )
    _against_libraries()

    print_header("The same, far into a run", ("First position", "Time", "Peak memory, with the results"))
    mixture = Mixture(SIZES, WEIGHTS)
    times = race({start: lambda start=start: mixture[start : start + POSITIONS] for start in (0, FAR)})
    for start, seconds in times.items():
        print(f"| {start:,} | {duration(seconds)} | {_peak_bytes(start) / 1e6:.2f} MB |", flush=True)
