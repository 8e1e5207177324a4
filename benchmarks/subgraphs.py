"""GraphSAGE's mini-batches on a power-law graph, against a plain Numba loop.

torch-sparse has no wheels on PyPI, so it is not among the requirements. It takes part if it is installed.
"""

from __future__ import annotations

import importlib.util
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numba
import numpy as np

from arraysample import SubgraphSampler
from benchmarks.graphs import power_law_graph
from benchmarks.timing import Fed, duration, print_header, print_row, race

SEEDS, FANOUTS, HUB = 1024, (15, 10, 5), 1_000_000


@numba.njit
def _plain_loop(offsets, sources, ids, places, seeds):
    """Draw by Floyd's algorithm and relabel through `places`, an array of -1 that calls share."""
    most = len(seeds) * np.cumprod(np.array(FANOUTS)).sum()
    nodes, edges = np.empty(len(seeds) + most, np.int64), np.empty((3, most), np.int64)
    chosen = np.empty(max(FANOUTS), np.int64)
    nodes[: len(seeds)], places[seeds] = seeds, np.arange(len(seeds))
    first, known, drawn = 0, len(seeds), 0
    for fanout in FANOUTS:
        stop = known
        for target in range(first, stop):
            start = offsets[nodes[target]]
            degree = offsets[nodes[target] + 1] - start
            for j in range(min(degree, fanout)):
                edge = j if degree <= fanout else np.random.randint(degree - fanout + j + 1)
                for k in range(j):
                    if chosen[k] == edge:
                        edge = degree - fanout + j
                chosen[j], source = edge, sources[start + edge]
                if places[source] < 0:
                    places[source], nodes[known] = known, source
                    known += 1
                edges[0, drawn], edges[1, drawn], edges[2, drawn] = places[source], target, ids[start + edge]
                drawn += 1
        first = stop
    for node in nodes[:known]:
        places[node] = -1
    return nodes[:known], edges[:2, :drawn], edges[2, :drawn]


def _torch_sparse(offsets: np.ndarray, sources: np.ndarray, ids: np.ndarray) -> Callable[..., tuple]:
    """Return the call that PyG's `NeighborSampler` makes, with its lookup of the edges' ids."""
    import torch
    import torch_sparse  # noqa: F401

    colptr, row, permutation = (torch.from_numpy(array).long() for array in (offsets, sources, ids))

    def sample(seeds: np.ndarray) -> tuple:
        nodes, *ends, positions = torch.ops.torch_sparse.neighbor_sample(
            colptr, row, torch.from_numpy(seeds), FANOUTS, False, True
        )
        return nodes, ends, permutation[positions]

    return sample


def _built(*arguments: object) -> tuple[SubgraphSampler, float, int]:
    """Return a sampler, the seconds that building took, and the bytes that it keeps after a call."""
    tracemalloc.start()
    try:
        start = time.perf_counter()
        sampler = SubgraphSampler(*arguments)
        seconds = time.perf_counter() - start
        sampler.sample([0], [1])
        return sampler, seconds, tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def _hubs() -> None:
    """Node 0 has a million edges and node 1 has twenty."""
    edges = np.stack([np.arange(HUB + 20) + 2, np.arange(HUB + 20) >= HUB])
    print_header("A hub against a small node")
    for name, weights in (("uniform", None), ("weighted", np.random.default_rng(0).random(HUB + 20))):
        sample = SubgraphSampler(edges, weights=weights).sample
        times = race({"ours": partial(sample, [0], [15]), "ours with 20 edges": partial(sample, [1], [15])})
        print_row(f"15 {name} edges into a node that has a million", times)


def main() -> None:
    rng = np.random.default_rng(0)
    matrix = power_law_graph(rng)
    size, ids = matrix.shape[0], rng.permutation(matrix.nnz)
    edge_index = np.empty((2, matrix.nnz), np.int64)
    edge_index[0, ids], edge_index[1, ids] = (
        matrix.indices,
        np.repeat(np.arange(size), np.diff(matrix.indptr)),
    )

    SubgraphSampler([[0], [0]], weights=[1]).sample([0], [1])  # Compiling allocates too.
    builds = {
        "`SubgraphSampler`, unweighted": _built(edge_index, size),
        "`SubgraphSampler`, weighted": _built(edge_index, size, rng.lognormal(size=matrix.nnz)),
    }
    uniform, weighted = (build[0] for build in builds.values())
    plain = matrix.indptr, matrix.indices, ids.astype(np.int32), np.full(size, -1, np.int32)

    def fed(work: Callable[[np.ndarray], object]) -> Fed:
        """Every call gets new seeds, so that none finds its edges in the cache."""
        return Fed(work, lambda calls: ((rng.choice(size, SEEDS, replace=False),) for _ in range(calls)))

    seeds = np.arange(SEEDS)
    sub = uniform.sample(seeds, FANOUTS)
    peers = {"Numba loop": lambda seeds: _plain_loop(*plain, seeds)}
    if importlib.util.find_spec("torch_sparse"):
        peers["torch-sparse"] = _torch_sparse(*plain[:3])
    assert all(abs(len(peer(seeds)[2]) / len(sub.edge_ids) - 1) < 0.02 for peer in peers.values())
    print_header(f"Subgraphs of about {len(sub.edge_ids) // 1000},000 edges, among {matrix.nnz:,}")
    works = {"ours": lambda seeds: uniform.sample(seeds, FANOUTS), **peers}
    entrants = {name: fed(work) for name, work in works.items()}
    print_row(
        f"A subgraph of {SEEDS:,} seeds, fan-outs {', '.join(map(str, FANOUTS))}", race(entrants, turn=0.05)
    )

    print_header("The same seeds and fan-outs, by other laws", ("Draws", "Time"))
    others = {
        "With replacement": fed(lambda seeds: uniform.sample(seeds, FANOUTS, True)),
        "Weighted": fed(lambda seeds: weighted.sample(seeds, FANOUTS)),
        "Weighted, with replacement": fed(lambda seeds: weighted.sample(seeds, FANOUTS, True)),
    }
    for name, seconds in race(others, rounds=5).items():
        print(f"| {name} | {duration(seconds)} |")
    _hubs()

    print_header("Building a `SubgraphSampler`", ("Graph", "Time", "Bytes an edge"))
    for name, (_, seconds, kept) in builds.items():
        print(f"| {name} | {duration(seconds)} | {kept / matrix.nnz:.1f} |", flush=True)
