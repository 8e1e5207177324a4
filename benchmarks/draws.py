"""Draws from fixed weights, against SciPy, vose, NumPy and torch; and two threads against one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import vose
from scipy.stats.sampling import DiscreteAliasUrn

from arraysample import AliasSampler, RowSampler, SumTree, choice
from benchmarks.timing import Fed, on_threads, print_header, print_row, race

MILLION = 10**6
rng = np.random.default_rng(0)

BUILDERS: dict[str, Callable] = {
    "ours": AliasSampler,
    "SciPy": partial(DiscreteAliasUrn, random_state=rng),
    "vose": vose.Sampler,
}


def zipf(items: int) -> np.ndarray:
    return 1 / np.arange(1, items + 1)


def alias_draws(items: int) -> dict[str, Callable]:
    built = {name: build(zipf(items)) for name, build in BUILDERS.items()}
    return {name: sampler.rvs if name == "SciPy" else sampler.sample for name, sampler in built.items()}


def _alias() -> None:
    print_header("Alias tables, Zipf weights")
    for items in (10**5, MILLION):
        draws = {name: partial(draw, MILLION) for name, draw in alias_draws(items).items()}
        print_row(f"A million alias draws from {items:,} items", race(draws))
    draws = alias_draws(10**5)
    print_row("One alias draw", race({name: draws[name] for name in ("ours", "vose")}))
    for label, weights in (("100,000", zipf(10**5)), ("1,000,000", zipf(MILLION))):
        print_row(
            f"Building an alias table of {label} items",
            race({name: partial(build, weights) for name, build in BUILDERS.items()}),
        )
    shuffled = rng.permutation(zipf(MILLION))
    print_row(
        "Building one of 1,000,000 shuffled items",
        race({name: partial(build, shuffled) for name, build in BUILDERS.items()}),
    )


def _choice() -> None:
    print_header("Other draws, a million uniform random weights")
    weights = rng.random(MILLION)
    weights /= weights.sum()  # NumPy insists, and is not charged for it.
    tensor, tree = torch.from_numpy(weights), SumTree.from_weights(weights)
    for work, size, replace, ours in (
        ("`choice`, a million draws", MILLION, True, partial(choice, weights)),
        ("`choice`, 256 distinct", 256, False, partial(choice, weights)),
        ("256 distinct from a standing tree", 256, False, tree.sample),
    ):
        entrants = {
            "ours": partial(ours, size, replace),
            "NumPy": partial(rng.choice, MILLION, size, replace, weights),
            "torch": partial(torch.multinomial, tensor, size, replace),
        }
        print_row(work, race(entrants, rounds=11))


def _tokens() -> None:
    weights = torch.rand(64, 32_000)

    def by_searchsorted() -> torch.Tensor:
        sums = weights.cumsum(1)
        return torch.searchsorted(sums, torch.rand(64, 1) * sums[:, -1:], right=True)

    entrants = {"ours": partial(choice, weights, 1), "torch's cumsum and searchsorted": by_searchsorted}
    print_row("`choice`, one from each of 64 rows of 32,000 float32", race(entrants))


def _rows() -> None:
    degrees = np.minimum(rng.zipf(2.0, 4 * MILLION), 10**5)
    offsets = np.append(0, np.cumsum(degrees))
    offsets = np.append(offsets[offsets < 10**7], 10**7)
    weights = rng.random(10**7)
    sampler, sums = RowSampler(offsets, weights), np.append(0, np.cumsum(weights))

    def by_searchsorted(rows: np.ndarray) -> np.ndarray:
        low, high = sums[offsets[rows], None], sums[offsets[rows + 1], None]
        return np.searchsorted(sums, low + rng.random((len(rows), 10)) * (high - low), "right") - 1

    def feed(calls: int) -> zip:
        return zip(rng.integers(0, len(sampler), (calls, 10**5)))

    entrants = {"ours": Fed(partial(sampler.sample, size=10), feed), "NumPy": Fed(by_searchsorted, feed)}
    print_row("`RowSampler`, 10 draws for 100,000 rows, 1e7 edges", race(entrants, rounds=11))


def _threads() -> None:
    print_header("1e7 draws from a million items")

    def draw(sampler: SumTree | AliasSampler, threads: int) -> np.ndarray:
        with on_threads(threads):
            sampler.reseed(0)
            return sampler.sample(10**7)

    weights = rng.random(MILLION)
    for sampler in (SumTree.from_weights(weights), AliasSampler(weights)):
        assert np.array_equal(draw(sampler, 1), draw(sampler, 2))
        times = race({"ours": partial(draw, sampler, 2), "one thread": partial(draw, sampler, 1)})
        print_row(f"`{type(sampler).__name__}` on two threads", times)


def main() -> None:
    _alias()
    _choice()
    _tokens()
    _rows()
    _threads()
