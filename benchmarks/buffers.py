"""The buffers against Stable-Baselines3's and plain NumPy, with a million items."""

from __future__ import annotations

import itertools
import tracemalloc

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers

from arraysample import ReplayBuffer, TrajectoryBuffer
from benchmarks.timing import Fed, print_header, print_row, race
from benchmarks.workloads import MILLION, Data, rng, transitions

BATCHES = (32, 256, 4096)


def sb3_buffer(envs: int = 1) -> buffers.ReplayBuffer:
    """A full one. Every page is written, as in ours, so that neither is timed on page faults."""
    observations, actions = spaces.Box(0, 1, (17,), np.float32), spaces.Box(0, 1, (6,), np.float32)
    buffer = buffers.ReplayBuffer(MILLION, observations, actions, "cpu", envs)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        getattr(buffer, name)[:] = 0.5
    buffer.full = True
    return buffer


def full(data: Data, **options: object) -> ReplayBuffer:
    buffer = ReplayBuffer(len(data["rew"]), **options)
    buffer.extend(data)
    return buffer


def uniform_draws(data: Data) -> None:
    print_header("Uniform replay")
    ours, for_torch = full(data, prioritized=False), full(data, prioritized=False, framework="torch")
    theirs = sb3_buffer()

    def numpy_sample(size: int) -> Data:
        indices = rng.integers(MILLION, size=size)
        return {name: values.take(indices, 0) for name, values in data.items()}

    for size in BATCHES:
        times = race({"ours": lambda n=size: ours.sample(n), "NumPy": lambda n=size: numpy_sample(n)})
        print_row(f"Uniform `sample({size})`", times)
    for size in BATCHES:
        times = race({"ours": lambda n=size: for_torch.sample(n), "SB3": lambda n=size: theirs.sample(n)})
        print_row(f"Uniform `sample({size})`, as tensors", times)


def small_adds(data: Data) -> None:
    print_header("Adding steps; the reward comes as float64 and is stored as float32")
    for envs, prioritized in itertools.product((1, 16), (False, True)):
        rows = {name: values[:envs].copy() for name, values in data.items()}
        rows["rew"] = rows["rew"].astype(np.float64)
        step = {name: rows[name] for name in ("obs", "act", "rew")}
        theirs, infos = sb3_buffer(envs), [{}] * envs
        flat = full(data, prioritized=prioritized)
        episodes = TrajectoryBuffer(
            MILLION, envs, next_fields=["obs"], autoreset="next_step", prioritized=prioritized
        )
        episodes.extend(*as_steps(data, envs))
        times = race(
            {
                "flat": lambda flat=flat, rows=rows: flat.extend(rows),
                "episodes": lambda to=episodes, step=step, rows=rows: to.add(step, rows["done"]),
                "SB3": lambda to=theirs, r=rows, infos=infos: to.add(
                    r["obs"], r["obs_next"], r["act"], r["rew"], r["done"], infos
                ),
            }
        )
        kind = "prioritized" if prioritized else "uniform"
        print_row(f"`extend` of {envs}, {kind}", {"ours": times["flat"], "SB3": times["SB3"]})
        label = f"`TrajectoryBuffer.add` of {envs}, {kind}"
        print_row(label, {"ours": times["episodes"], "SB3": times["SB3"]})

    steps, done = as_steps(data, 1)
    items = {name: data[name] for name in steps}
    flat, episodes = full(items), TrajectoryBuffer(MILLION, next_fields=["obs"], autoreset="next_step")
    times = race({"ours": lambda: episodes.extend(steps, done), "plain": lambda: flat.extend(items)}, 7)
    print_row("`TrajectoryBuffer.extend` of a million steps", times)


def as_steps(data: Data, envs: int) -> tuple[Data, np.ndarray]:
    steps = {name: values.reshape(-1, envs, *values.shape[1:]) for name, values in data.items()}
    return {name: steps[name] for name in ("obs", "act", "rew")}, steps["done"]


def reads(data: Data) -> None:
    print_header("Reading stored items")
    buffer, every = full({name: values[:100_000] for name, values in data.items()}), np.arange(100_000)
    print_row(
        "`buffer[:]`, 100,000 items", race({"ours": lambda: buffer[:], "index array": lambda: buffer[every]})
    )
    small = {"rew": data["rew"][:100_000], "act": data["act"][:100_000]}
    plain, beside = full(small), full(small | {"image": np.ones((100_000, 84, 84), np.uint8)})

    def slots(calls: int) -> list[tuple[np.ndarray, str]]:
        return [(row, "rew") for row in rng.integers(100_000, size=(calls, 256))]

    times = race({"ours": Fed(beside.get, slots), "without the images": Fed(plain.get, slots)})
    print_row("`get` of 256 rewards beside 84 × 84 images", times)


def memory(data: Data) -> None:
    tracemalloc.start()
    buffer = full(data, prioritized=False)
    beyond = (tracemalloc.get_traced_memory()[0] - sum(values.nbytes for values in data.values())) / len(
        buffer
    )
    tracemalloc.stop()
    print_header("Memory", ("Object", "Bytes an item"))
    print(f"| A uniform `ReplayBuffer`, beyond its items | {beyond:.1f} |")


def main() -> None:
    data = transitions(MILLION)
    for section in (uniform_draws, small_adds, reads, memory):
        section(data)
