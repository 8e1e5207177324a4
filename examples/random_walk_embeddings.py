"""Node embeddings from weighted random walks, with negatives that are never a row's positives.

    python examples/random_walk_embeddings.py EDGES [--show NODE ...]

EDGES is tab-separated text: a header line, then `source`, `target` and `weight` on each line.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import logsigmoid, normalize

from arraysample import AliasSampler, RowSampler

WALKS, LENGTH, NEGATIVES = 1024, 5, 10


def read_graph(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the node names, and the edges in CSR form: offsets, targets and weights."""
    ends, weights = [], []
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, row in enumerate(csv.reader(file, delimiter="\t"), 1):
            try:
                source, target, weight = map(str.strip, row)
                if not (source and target):
                    raise ValueError
                weights.append(float(weight))
                ends.append((source, target))
            except ValueError:
                if number > 1 and "".join(row).strip():  # The header and blank lines are no edges.
                    raise SystemExit(
                        f"{path}, line {number}: expected source, target, weight; found {row}"
                    ) from None
    if not ends:
        raise SystemExit(f"{path} has no edges.")
    names, numbers = np.unique(ends, return_inverse=True)
    sources, targets = numbers.reshape(-1, 2).T
    order = np.argsort(sources, kind="stable")
    return (
        names,
        np.searchsorted(sources[order], np.arange(len(names) + 1)),
        targets[order],
        np.array(weights)[order],
    )


def walk(edges: RowSampler, targets: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    """Return `[walks, LENGTH + 1]` nodes, with -1 after a dead end."""
    path = [starts]
    for _ in range(LENGTH):
        taken = edges.sample(path[-1].clamp(min=0), 1)[:, 0]
        path.append(torch.where((path[-1] >= 0) & (taken >= 0), targets[taken], -1))
    return torch.stack(path, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("edges", type=Path)
    parser.add_argument("--show", nargs="*", default=[], help="nodes whose nearest neighbours to print")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    device = arguments.device
    names, offsets, targets, weights = read_graph(arguments.edges)
    if unknown := sorted(set(arguments.show) - set(names)):
        parser.error(f"the graph has no node {unknown[0]}")
    print(f"{len(names):,} nodes, {len(weights):,} edges, {np.sum(np.diff(offsets) == 0)} dead ends")
    edges = RowSampler(offsets, weights, device=device, framework="torch", seed=0)
    noise = AliasSampler(
        np.bincount(targets, weights, len(names)) ** 0.75, device=device, framework="torch", seed=1
    )
    targets = torch.as_tensor(targets, device=device)

    torch.manual_seed(0)
    centre, context = (
        torch.randn(len(names), 32, device=device).mul_(0.1).requires_grad_() for _ in range(2)
    )
    optimizer = torch.optim.Adam([centre, context], lr=0.02)
    for step in range(arguments.steps):
        walks = walk(edges, targets, torch.randint(len(names), (WALKS,), device=device))
        negatives = noise.sample((WALKS, NEGATIVES), exclude=walks)  # -1 is the padding here too.
        starts, visited = centre[walks[:, 0], :, None], walks[:, 1:]
        attraction = logsigmoid(context[visited] @ starts)[..., 0] * (visited >= 0)
        loss = -(attraction.sum() + logsigmoid(-context[negatives] @ starts).sum()) / WALKS
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0 or step == arguments.steps - 1:
            print(f"step {step:>4}  loss {loss.item():.3f}")

    vectors = normalize(centre.detach()).cpu()
    for name in arguments.show:
        nearest = (vectors @ vectors[np.searchsorted(names, name)]).argsort(descending=True)[1:7]
        print(f"{name}: {' '.join(names[nearest.numpy()])}")


if __name__ == "__main__":
    main()
