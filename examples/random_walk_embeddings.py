"""node2vec: node embeddings from biased random walks, with negatives that are never a node's neighbours.

    python examples/random_walk_embeddings.py EDGES [-p P] [-q Q] [--show NODE ...]

EDGES is tab-separated text with `source`, `target` and `weight` on each line, after an optional header line.
Cells may be quoted, and further columns are ignored.
"""

import argparse
import csv
import io
import math
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import logsigmoid, normalize

from arraysample import GraphSampler, NegativeSampler

WALKS, LENGTH, WINDOW, NEGATIVES = 256, 12, 4, 5
FORM = "source<TAB>target<TAB>weight, with a finite weight of 0 or more"


def number_or_none(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def read_edges(path: Path) -> list[tuple[str, str, float]]:
    try:
        rows = csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")), delimiter="\t", strict=True)
        lines = [(rows.line_num, [cell.strip() for cell in row]) for row in rows if "".join(row).strip()]
    except (OSError, UnicodeError, csv.Error) as error:
        raise SystemExit(f"{path}: {error}; expected UTF-8 lines of {FORM}.") from None
    edges = []
    for number, cells in lines:
        whole = len(cells) >= 3 and all(cells[:3]) and "weight" not in cells[3:]
        weight = number_or_none(cells[2]) if whole else None
        if weight is not None and 0 <= weight < math.inf:
            edges.append((cells[0], cells[1], weight))
        elif not (number == lines[0][0] and whole and weight is None):  # A header has three names.
            raise SystemExit(f"{path}, line {number}: expected {FORM}; found {str(cells)[:80]}.")
    if not any(weight for _, _, weight in edges):
        raise SystemExit(f"{path} has no edge of weight above 0; expected lines of {FORM}.")
    return edges


def read_graph(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the node names, and the edges in CSR form: offsets, targets and weights."""
    edges = sorted(read_edges(path))
    names, numbers = np.unique([edge[:2] for edge in edges], return_inverse=True)
    sources, targets = numbers.reshape(-1, 2).T
    offsets = np.searchsorted(sources, np.arange(len(names) + 1))
    return names, offsets, targets, np.array([edge[2] for edge in edges])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("edges", type=Path)
    parser.add_argument("-p", type=float, default=1.0, help="above 1, walks avoid stepping straight back")
    parser.add_argument("-q", type=float, default=2.0, help="above 1, walks stay near; below, they move out")
    parser.add_argument("--show", nargs="*", default=[], help="nodes whose nearest neighbours to print")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    device = arguments.device
    names, offsets, targets, weights = read_graph(arguments.edges)
    if unknown := sorted(set(arguments.show) - set(names)):
        parser.error(f"the graph has no node {unknown[0]}")
    if not (0 < arguments.p < math.inf and 0 < arguments.q < math.inf):
        parser.error("-p and -q must be finite numbers above 0")
    print(f"{len(names):,} nodes, {len(weights):,} edges, {np.sum(np.diff(offsets) == 0)} dead ends")
    graph = GraphSampler((offsets, targets, weights), device=device, framework="torch", seed=0)
    # A spare last item stands for no node, so that even a node with an edge to every other has a negative.
    popularity = np.append((1 + np.bincount(targets, minlength=len(names))) ** 0.75, 1e-9)
    noise = NegativeSampler(popularity, (offsets, targets, weights), device=device, framework="torch", seed=1)

    torch.manual_seed(0)
    centre, context = (
        torch.randn(len(names) + 1, 32, device=device).mul_(0.1).requires_grad_() for _ in range(2)
    )
    optimizer = torch.optim.Adam([centre, context], lr=0.02)
    places = torch.arange(LENGTH + 1, device=device)
    window = ((places[:, None] - places).abs() <= WINDOW) & (places[:, None] != places)
    for step in range(arguments.steps):
        starts = torch.randint(len(names), (WALKS,), device=device)
        walks = graph.walk(starts, LENGTH, arguments.p, arguments.q)
        alive = walks >= 0  # A walk is -1 after a dead end, which reads the spare last vector.
        negatives = noise.sample(walks.clamp(min=0), NEGATIVES)
        pairs, visited = window & alive[:, :, None] & alive[:, None], centre[walks]
        attraction = logsigmoid(visited @ context[walks].mT) * pairs
        repulsion = logsigmoid(-(context[negatives] * visited[:, :, None]).sum(3)) * alive[..., None]
        loss = -(attraction.sum() / WINDOW + repulsion.sum()) / alive.sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0 or step == arguments.steps - 1:
            print(f"step {step:>4}  loss {loss.item():.3f}")

    vectors = normalize(centre.detach()[:-1]).cpu()
    for name in arguments.show:
        nearest = (vectors @ vectors[np.searchsorted(names, name)]).argsort(descending=True)[1:7]
        print(f"{name}: {' '.join(names[nearest.numpy()])}")


if __name__ == "__main__":
    main()
