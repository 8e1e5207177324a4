"""The host's time to queue a call for the GPU, against plain torch. Run `python -m benchmarks.gpu_host`.

The clock stops before the GPU has finished, so these are no GPU timings, and any CUDA driver serves.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from arraysample import ReplayBuffer, TrajectoryBuffer
from benchmarks.gpu import BATCH, BETA, Work, our_step, torch_step
from benchmarks.timing import Fed, print_header, print_row, race

ITEMS, ENVS = 2**14, 64
SHAPES = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,), "done": ()}
OPTIONS = {"device": "cuda", "framework": "torch", "seed": 0}


class Case(NamedTuple):
    name: str
    ours: Work
    plain: Work


def transitions(count: int) -> dict[str, torch.Tensor]:
    return {name: torch.rand(count, *shape).cuda() for name, shape in SHAPES.items()}


def slice_assignments(storage: Mapping[str, torch.Tensor], items: Mapping[str, torch.Tensor]) -> Work:
    """A ring with no checks, whose new items all get one priority."""
    masses, cursor = torch.zeros(ITEMS).cuda(), 0

    def extend() -> None:
        nonlocal cursor
        for name, rows in items.items():
            storage[name][cursor : cursor + ENVS] = rows
        masses[cursor : cursor + ENVS] = 1.0
        cursor = (cursor + ENVS) % ITEMS

    return extend


def cases() -> Iterator[Case]:
    priorities, errors = torch.rand(ITEMS).cuda(), torch.rand(BATCH).cuda()
    storage, items, done = transitions(ITEMS), transitions(ENVS), torch.zeros(ENVS, dtype=torch.bool).cuda()
    draw, indices = torch_step(priorities, errors), torch.randint(ITEMS, (BATCH,)).cuda()
    yield Case(f"Sampler: sample + update of {BATCH}", our_step(priorities, errors, "torch"), draw)

    def plain_step() -> object:
        return draw(), [field[indices] for field in storage.values()]

    replay, steps = ReplayBuffer(ITEMS, **OPTIONS), TrajectoryBuffer(ITEMS, ENVS, **OPTIONS)
    replay.extend(storage, priorities)
    steps.add(items, done)
    for name, buffer in (("Replay", replay), ("Trajectories", steps)):
        yield Case(
            f"{name}: sample + update of {BATCH}",
            lambda buffer=buffer: buffer.update(buffer.sample(BATCH, BETA), errors),
            plain_step,
        )
    plain_extend = slice_assignments(storage, items)
    yield Case(f"Replay: extend of {ENVS}", lambda: replay.extend(items), plain_extend)
    yield Case(f"Trajectories: add of {ENVS}", lambda: steps.add(items, done), plain_extend)


def from_an_idle_gpu(work: Work) -> Fed:
    def feed(calls: int) -> list[tuple]:
        torch.cuda.synchronize()
        return [()] * calls

    return Fed(work, feed)


def report(case: Case) -> None:
    entrants = {"ours": from_an_idle_gpu(case.ours), "torch": from_an_idle_gpu(case.plain)}
    # In turns so short the GPU's queue never fills, which would make the host wait.
    print_row(case.name, race(entrants, rounds=201, turn=0.002))


def main() -> None:
    print_header("Host time of a call: five fields, torch tensors")
    for case in cases():
        report(case)


if __name__ == "__main__":
    main()
