"""Negatives, neighbours and walks on a power-law graph, against Numba loops and graph libraries."""

from __future__ import annotations

import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import fastnode2vec
import numba
import numpy as np
import scipy.sparse

from arraysample import GraphSampler, NegativeSampler
from benchmarks.timing import Entrant, Fed, duration, print_header, print_row, race

NODES, EDGES = 500_000, 10_000_000
BATCH, NEGATIVES, STEPS, LONG_ROW = 4096, 20, 40, 50_000
P, Q = 0.25, 4.0


def power_law_graph(rng: np.random.Generator) -> scipy.sparse.csr_array:
    """Return an undirected graph of Chung and Lu's model, whose degrees have the exponent 2.5."""
    # The cube of a uniform fraction has a density in proportion to rank ** (-2 / 3).
    a, b = rng.permutation(NODES).astype(np.int32)[(rng.random((2, EDGES // 2)) ** 3 * NODES).astype(int)]
    a, b = a[a != b], b[a != b]
    return scipy.sparse.csr_array((np.ones(2 * len(a), bool), (np.r_[a, b], np.r_[b, a])), (NODES, NODES))


@numba.njit(inline="always")
def _has(columns, start, stop, item):
    low, high = start, stop
    while low < high:
        middle = (low + high) >> 1
        if columns[middle] < item:
            low = middle + 1
        else:
            high = middle
    return low < stop and columns[low] == item


@numba.njit
def _rejected_negatives(offsets, columns, rows):
    out = np.empty((len(rows), NEGATIVES), np.int64)
    for k, row in enumerate(rows):
        for j in range(NEGATIVES):
            item = np.random.randint(NODES)
            while _has(columns, offsets[row], offsets[row + 1], item):
                item = np.random.randint(NODES)
            out[k, j] = item
    return out


@numba.njit
def _plain_walks(offsets, columns, starts):
    out = np.empty((len(starts), STEPS + 1), np.int64)
    for k, node in enumerate(starts):
        out[k, 0] = node
        for j in range(1, STEPS + 1):
            node = out[k, j] = columns[np.random.randint(offsets[node], offsets[node + 1])]
    return out


@numba.njit
def _rejected_walks(offsets, columns, starts):
    """It searches only when the height leaves the outcome open."""
    out = np.empty((len(starts), STEPS + 1), np.int64)
    top = max(1 / P, 1.0, 1 / Q)
    for k, node in enumerate(starts):
        previous, out[k, 0] = -1, node
        for j in range(1, STEPS + 1):
            while True:
                x = columns[np.random.randint(offsets[node], offsets[node + 1])]
                height = np.random.random() * top
                if previous < 0:
                    break
                if x == previous:
                    level = 1 / P
                elif min(1.0, 1 / Q) <= height < max(1.0, 1 / Q):
                    level = 1.0 if _has(columns, offsets[previous], offsets[previous + 1], x) else 1 / Q
                else:
                    level = 1.0
                if height < level:
                    break
            previous, node, out[k, j] = node, x, x
    return out


def _ensmallen_graph(pairs: np.ndarray) -> object:
    os.environ["RAYON_NUM_THREADS"] = "1"
    import ensmallen

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "edges.csv")
        path.write_text("\n".join(map("{},{}".format, *pairs.tolist())))
        return ensmallen.Graph.from_csv(
            edge_path=str(path), directed=False, edge_list_header=False, edge_list_separator=",",
            sources_column_number=0, destinations_column_number=1, edge_list_numeric_node_ids=True,
            number_of_nodes=NODES, verbose=False,
        )  # fmt: skip


def _built(build: Callable[[], object]) -> tuple[object, float, int]:
    """Return an object, the seconds that it took and the bytes that it keeps."""
    tracemalloc.start()
    try:
        start = time.perf_counter()
        return build(), time.perf_counter() - start, tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def main() -> None:
    rng = np.random.default_rng(0)
    matrix = power_law_graph(rng)
    offsets, columns, degrees = matrix.indptr, matrix.indices, np.diff(matrix.indptr)
    weights, values, linked = degrees**0.75, rng.lognormal(size=matrix.nnz), np.flatnonzero(degrees)

    NegativeSampler([1], ([0], [])), GraphSampler(([0, 2, 2], [0, 1], [1, 2]))  # Compiling allocates too.
    builds = {
        "`GraphSampler`, unweighted": _built(lambda: GraphSampler(matrix)),
        "`GraphSampler`, weighted": _built(lambda: GraphSampler((offsets, columns, values))),
        "`NegativeSampler`": _built(lambda: NegativeSampler(weights, matrix)),
    }
    graph, weighted, negatives = (build[0] for build in builds.values())
    pairs = np.array(scipy.sparse.triu(matrix).coords)
    in_rust = _ensmallen_graph(pairs)
    in_numba = fastnode2vec.Graph(
        zip(*pairs.tolist(), strict=True), directed=False, weighted=False, verbose=False
    )

    def fed(work: Callable[[np.ndarray], object]) -> Fed:
        """Every call gets new nodes, so that none finds its rows in the cache."""
        return Fed(work, lambda calls: ((nodes,) for nodes in rng.choice(linked, (calls, BATCH))))

    print_header(f"A power-law graph of {NODES:,} nodes and {matrix.nnz:,} edges")
    times = race(
        {
            "ours": fed(lambda rows: negatives.sample(rows, NEGATIVES)),
            "Numba rejection, uniform": fed(lambda rows: _rejected_negatives(offsets, columns, rows)),
        }
    )
    print_row(f"{NEGATIVES} weighted negatives for each of {BATCH:,} rows", times)

    def walkers(p: float, q: float, loop: Callable[..., object]) -> dict[str, Entrant]:
        return {
            "ours": fed(lambda starts: graph.walk(starts, STEPS, p, q)),
            "Numba loop": fed(lambda starts: loop(offsets, columns, starts)),
            # It numbers the nodes that have edges anew, and walks from one at a time.
            "fastnode2vec": fed(
                lambda starts: [
                    in_numba.generate_random_walk(STEPS + 1, p, q, start)
                    for start in (starts % len(linked)).tolist()
                ]
            ),
        }

    # ensmallen picks its own starts. Version 0.8.100 can crash unless q is 1, so it sits out node2vec.
    uniform = walkers(1.0, 1.0, _plain_walks) | {
        "ensmallen": lambda: in_rust.random_walks(
            walk_length=STEPS + 1, quantity=BATCH, random_state=int(rng.integers(2**31))
        )
    }
    for work, entrants in (
        (f"{BATCH:,} uniform walks of {STEPS} steps", uniform),
        (f"node2vec walks, p={P:g} and q={Q:g}", walkers(P, Q, _rejected_walks)),
    ):
        print_row(work, race(entrants, rounds=7))

    # The long row's positives are drawn by weight, as a heavy user's are.
    long_row = rng.choice(NODES, LONG_ROW, replace=False, p=weights / weights.sum())
    two = NegativeSampler(weights, ([0, 20, 20 + LONG_ROW], np.r_[long_row[:20], long_row]))
    print_header(f"A row with {LONG_ROW:,} positives", ("Work", "Long row", "Row of 20", "Ratio"))
    for count in (1, BATCH):
        small, large = race(
            {row: lambda rows=np.full(count, row): two.sample(rows, NEGATIVES) for row in (0, 1)}  # noqa: B008
        ).values()
        cells = f"{duration(large)} | {duration(small)} | {large / small:.2f}×"
        print(f"| {count * NEGATIVES:,} negatives | {cells} |")

    print_header(f"Other draws, for {BATCH:,} nodes", ("Work", "Time"))
    others = {
        f"{NEGATIVES} distinct negatives": lambda rows: negatives.sample(rows, NEGATIVES, replace=False),
        "10 neighbours": lambda nodes: graph.neighbours(nodes, 10),
        "10 distinct neighbours": lambda nodes: graph.neighbours(nodes, 10, replace=False),
        "10 weighted neighbours": lambda nodes: weighted.neighbours(nodes, 10),
        "10 distinct weighted neighbours": lambda nodes: weighted.neighbours(nodes, 10, replace=False),
        f"Weighted walks of {STEPS} steps": lambda starts: weighted.walk(starts, STEPS),
        f"The same by node2vec, p={P:g} and q={Q:g}": lambda starts: weighted.walk(starts, STEPS, P, Q),
    }
    for work, seconds in race({work: fed(call) for work, call in others.items()}, rounds=7).items():
        print(f"| {work} | {duration(seconds)} |")

    print_header("Building from the graph", ("Object", "Time", "Bytes an edge"))
    for name, (_, seconds, kept) in builds.items():
        print(f"| {name} | {duration(seconds)} | {kept / matrix.nnz:.1f} |", flush=True)
