"""The CUDA backend against torch and CuPy on the same GPU. Run `python -m benchmarks.gpu`.

Times include Python's share, and end when the GPU has finished.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import cupy
import torch

from arraysample import AliasSampler, PrioritizedSampler, ReplayBuffer, convert
from benchmarks.timing import print_header, print_row, race

ALPHA, BETA, EPS = 0.6, 0.4, 1e-6
BATCH = 256

Work = Callable[[], object]


def race_on_gpu(entrants: Mapping[str, Work], calls: int) -> dict[str, float]:
    """Return seconds per call. Like a training loop, the host runs ahead: it waits once in `calls`."""

    def burst(work: Work) -> Work:
        def run() -> None:
            for _ in range(calls):
                work()
            torch.cuda.synchronize()

        return run

    times = race({name: burst(work) for name, work in entrants.items()}, rounds=11)
    return {name: seconds / calls for name, seconds in times.items()}


def torch_step(priorities: torch.Tensor, errors: torch.Tensor) -> Work:
    """A stratified draw with importance weights, then an update, in float64 as ours."""
    masses = (priorities.double() + EPS) ** ALPHA
    strata = torch.arange(BATCH, dtype=masses.dtype, device=masses.device)

    def step() -> torch.Tensor:
        sums = masses.cumsum(0)
        targets = (strata + torch.rand_like(strata)) * (sums[-1] / BATCH)
        indices = torch.searchsorted(sums, targets, right=True).clamp_(max=len(masses) - 1)
        drawn = masses[indices]
        weights = ((drawn.min() / drawn) ** BETA).float()
        masses[indices] = (errors.double() + EPS) ** ALPHA
        return weights

    return step


def our_step(priorities: torch.Tensor, errors: torch.Tensor, framework: str) -> Work:
    sampler = PrioritizedSampler(len(priorities), ALPHA, EPS, device="cuda", framework=framework, seed=0)
    sampler.add(torch.arange(len(priorities)), priorities)
    errors = convert(errors, framework)
    return lambda: sampler.update(sampler.sample(BATCH, BETA), errors)


def prioritized(device: str, sizes: Iterable[int]) -> None:
    print_header(f"Prioritized sample + update, batch {BATCH}")
    for items in sizes:
        priorities, errors = torch.rand(items, device=device), torch.rand(BATCH, device=device)
        for framework in ("torch", "cupy"):
            entrants = {
                "ours": our_step(priorities, errors, framework),
                "torch": torch_step(priorities, errors),
            }
            times = race_on_gpu(entrants, 50)
            print_row(f"{items:,} items, {framework} arrays", times)


def replay(device: str, items: int) -> None:
    print_header(f"Replay buffer sample + update, batch {BATCH}")
    widths = {"obs": 17, "action": 6, "reward": 1, "next_obs": 17, "done": 1}
    data = {name: torch.rand(items, width, device=device) for name, width in widths.items()}
    priorities, errors = torch.rand(items, device=device), torch.rand(BATCH, device=device)
    buffer = ReplayBuffer(items, alpha=ALPHA, eps=EPS, device="cuda", framework="torch", seed=0)
    buffer.extend(data, priorities)
    draw, indices = torch_step(priorities, errors), torch.randint(items, (BATCH,), device=device)
    entrants = {
        "ours": lambda: buffer.update(buffer.sample(BATCH, BETA), errors),
        "torch": lambda: (draw(), [field[indices] for field in data.values()]),
    }
    print_row(f"{items:,} transitions", race_on_gpu(entrants, 50))


def alias(device: str, items: int, draws: int) -> None:
    print_header(f"Draws from {items:,} fixed weights")
    weights = torch.rand(items, dtype=torch.float64, device=device)
    shares = convert(weights / weights.sum(), "cupy")
    sampler, narrow = AliasSampler(weights, device="cuda", seed=0), weights.float()
    entrants = {
        "ours": lambda: sampler.sample(draws),
        "torch.multinomial": lambda: torch.multinomial(narrow, draws, replacement=True),
        "cupy.random.choice": lambda: cupy.random.choice(items, draws, p=shares),
    }
    times = race_on_gpu(entrants, 1)
    print_row(f"{draws:,} draws", times)
    print(f"\n{draws / times['ours'] / 1e9:.3g} billion a second.")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CuPy {cupy.__version__}")
    prioritized("cuda", (10**6, 2**26))
    replay("cuda", 10**6)
    alias("cuda", 10**6, 10**8)


if __name__ == "__main__":
    main()
