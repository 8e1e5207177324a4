"""The demo: Blind Cliffwalk with uniform and with prioritized replay, then this machine's speed."""

from __future__ import annotations

import argparse
import statistics
import sys
import time

import numpy as np

from . import AliasSampler, SumTree
from ._cliffwalk import updates_to_solve
from .kernels.cpu import KERNELS, loader

_STATES = 10
_SEEDS = 5
_MILLION = 10**6


def _median_updates(label: str, alpha: float, device: str) -> int:
    print(f"  {label:<19}", end="", flush=True)
    counts = []
    for seed in range(_SEEDS):
        counts.append(updates_to_solve(_STATES, alpha, seed, device))
        print(f"{counts[-1]:>8,}", end="", flush=True)
    median = statistics.median_low(counts)
    print(f"   median {median:,}")
    return median


def _draws_per_second(sampler: SumTree | AliasSampler) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        sampler.sample(_MILLION)
        sampler.check()  # A GPU has only queued the work.
        times.append(time.perf_counter() - start)
    return _MILLION / statistics.median(times)


def _compile() -> None:
    for number, (name, kernel) in enumerate(KERNELS.items(), 1):
        line = f"Compiling kernel {number} of {len(KERNELS)}: {name}"
        print(f"{line:<60}", end="\r" if sys.stdout.isatty() else "\n", flush=True)
        if not loader.machine_code(kernel.function, kernel.work)[1]:
            sys.exit("\nThe kernel could not be stored. Set NUMBA_CACHE_DIR to a writeable folder with room.")
    print(f"{f'All {len(KERNELS)} kernels are in the cache.':<60}")


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m arraysample", description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda or cuda:N")
    parser.add_argument("--compile", action="store_true", help="only fill the cache with every CPU kernel")
    arguments = parser.parse_args()
    if arguments.compile:
        return _compile()
    device = arguments.device
    print("The first run compiles the kernels, which takes a few seconds.\n", flush=True)
    weights = 1 / np.arange(1, _MILLION + 1)
    try:
        samplers = SumTree.from_weights(weights, device=device), AliasSampler(weights, device=device)
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))

    print(f"Blind Cliffwalk, {_STATES} states: updates needed, for {_SEEDS} seeds")
    uniform = _median_updates("uniform replay", 0.0, device)
    prioritized = _median_updates("prioritized replay", 0.6, device)
    print(f"  Prioritized replay needed {uniform / prioritized:.1f} times fewer.\n")

    print(f"Draws from a million weights on {device}")
    for sampler in samplers:
        print(
            f"  {type(sampler).__name__:<13}{_draws_per_second(sampler) / _MILLION:>8,.0f} million a second"
        )


if __name__ == "__main__":
    _main()
