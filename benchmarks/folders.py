"""A buffer in a folder against one in memory and cpprb's shared buffer; its memory; and several actors."""

from __future__ import annotations

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cpprb
import numpy as np

from arraysample import ReplayBuffer, attach
from benchmarks.timing import Fed, duration, print_header, print_row, race
from benchmarks.workloads import ALPHA, BETA, MILLION, Data, feed, rng, transitions

BATCH = 256
CHUNK = 64
LARGE_BYTES = 2 * 10**9
SECONDS = 1.5  # For each row of the throughput table.

FORK = multiprocessing.get_context("fork")


def filled(data: Data, folder: Path | None) -> ReplayBuffer:
    buffer = ReplayBuffer(MILLION, alpha=ALPHA, normalize="buffer", folder=folder)
    buffer.extend(data)
    return buffer


def learn(buffer: ReplayBuffer) -> Callable[[np.ndarray], None]:
    return lambda priorities: buffer.update(buffer.sample(BATCH, BETA), priorities)


def one_process(shared: ReplayBuffer, data: Data) -> None:
    fields = {name: {"shape": value.shape[1:] or 1, "dtype": value.dtype} for name, value in data.items()}
    memory, peer = filled(data, None), cpprb.MPPrioritizedReplayBuffer(MILLION, fields, alpha=ALPHA)
    peer.add(**data)
    item = {name: value[0] for name, value in data.items()}

    def peer_step(priorities: np.ndarray) -> None:
        peer.update_priorities(peer.sample(BATCH, BETA)["indexes"], priorities)

    entrants = {"ours": learn(shared), "in memory": learn(memory), "cpprb": peer_step}
    steps = race({name: Fed(step, feed(BATCH)) for name, step in entrants.items()})
    adds = race({"ours": lambda: shared.add(item), "cpprb": lambda: peer.add(**item)})
    print_header("A buffer in a folder, with a million items")
    step = f"In a folder: sample + update of {BATCH}"
    print_row(f"{step}, against memory", {name: steps[name] for name in ("ours", "in memory")})
    print_row(step, {name: steps[name] for name in ("ours", "cpprb")})
    print_row("In a folder: `add` of one item", adds)


def private_bytes() -> int:
    """Anonymous memory. The system can write a mapped file's pages back and reuse them, but not these."""
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def memory_of_a_large_buffer(folder: Path) -> None:
    frames = {"obs": rng.integers(256, size=(1000, 84, 84), dtype=np.uint8), "action": np.arange(1000)}
    capacity, errors = LARGE_BYTES // (84 * 84 + 8), rng.random(BATCH)
    before = private_bytes()
    buffer = ReplayBuffer(capacity, folder=folder)
    while len(buffer) < capacity:
        buffer.extend(frames)
    for _ in range(200):
        learn(buffer)(errors)
    grown = max(private_bytes() - before, 0)
    print(f"| Private memory of a full 2 GB buffer of frames | {grown / 1e6:.1f} MB |", flush=True)


def rates(works: list[Callable[[], object]]) -> list[float]:
    """Return the calls a second of each work, when each has a process and all run at once."""
    start, found = FORK.Barrier(len(works)), FORK.RawArray("d", len(works))

    def run(number: int) -> None:
        work, calls = works[number], 0
        work()
        start.wait()
        began = time.perf_counter()
        while (spent := time.perf_counter() - began) < SECONDS:
            work()
            calls += 1
        found[number] = calls / spent

    processes = [FORK.Process(target=run, args=(number,)) for number in range(len(works))]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            raise RuntimeError(f"A process of the benchmark ended with {process.exitcode}.")
    return list(found)


def throughput(buffer: ReplayBuffer) -> None:
    chunk, errors = transitions(CHUNK), rng.random(BATCH)
    item = {name: value[0] for name, value in chunk.items()}
    writes = {
        "`add`": (lambda: buffer.add(item), 1),
        f"`extend` of {CHUNK}": (lambda: buffer.extend(chunk), CHUNK),
    }
    columns = ("Actors", "Their call", "Items a second", f"Learner's steps of {BATCH} a second")
    print_header("One learner and several actors, none of which does anything else", columns)
    for name, (write, size) in writes.items():
        for actors in (1, 2, 4):
            steps, *calls = rates([lambda: learn(buffer)(errors), *[write] * actors])
            print(f"| {actors} | {name} | {sum(calls) * size:,.0f} | {steps:,.0f} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        data, folder = transitions(MILLION), Path(root, "million")
        shared = filled(data, folder)
        one_process(shared, data)
        throughput(shared)
        print_header("What a folder costs", ("Work", "Cost"))
        seconds = race({"attach": lambda: attach(folder)}, rounds=5)["attach"]
        print(f"| `attach` to a million items | {duration(seconds)} |", flush=True)
        memory_of_a_large_buffer(Path(root, "large"))
