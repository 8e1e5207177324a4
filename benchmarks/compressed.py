"""Compressed frames from Atari games, and token arrays of any length."""

from __future__ import annotations

import functools
import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import ale_py.roms
import lz4.block
import numpy as np
import torch
import torchrl.data
from gymnasium import spaces
from PIL import Image
from tensordict import TensorDict

from arraysample import ReplayBuffer, TrajectoryBuffer
from arraysample.integrations import sb3
from benchmarks.released import ROOT
from benchmarks.timing import Fed, print_header, print_row, race
from benchmarks.workloads import rng

GAMES = ("pong", "breakout", "ms_pacman")
RECORDED, RING, STACK, BATCH = 10_000, 8192, 4, 32


def _play(game: str) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield a random player's frames, prepared as for DQN, and whether each is the last of a life."""
    ale, player = ale_py.ALEInterface(), np.random.default_rng(0)
    ale.setInt("random_seed", 0)
    ale.loadROM(ale_py.roms.get_rom_path(game))
    while True:
        action, lives, screens = player.choice(ale.getMinimalActionSet()), ale.lives(), []
        for _ in range(4):
            ale.act(action)
            screens.append(ale.getScreenGrayscale())
        frame = Image.fromarray(np.maximum(*screens[2:])).resize((84, 84), Image.Resampling.BOX)
        yield np.asarray(frame), ale.game_over() or ale.lives() < lives
        if ale.game_over():
            ale.reset_game()


@functools.cache
def episodes(game: str) -> list[np.ndarray]:
    """Return each episode's frames, with its final one. They are recorded once, under build/."""
    file = ROOT / "build" / f"{game}.npz"
    if not file.exists():
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        frames, ends = zip(*itertools.islice(_play(game), RECORDED), strict=True)
        file.parent.mkdir(exist_ok=True)
        np.savez_compressed(file, frames=frames, ends=ends)
    with np.load(file) as stored:
        parts = np.split(stored["frames"], np.flatnonzero(stored["ends"]) + 1)
    return [part for part in parts if len(part) > 1]


def transitions(game: str) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield stacks, next stacks and `done` without end, as `VecFrameStack` does for one environment."""
    for frames in itertools.cycle(episodes(game)):
        stack = np.concatenate([np.zeros((STACK - 1, 84, 84), np.uint8), frames[:1]])[None]
        for time, frame in enumerate(frames[1:], 2):
            before, stack = stack, np.concatenate([stack[:, 1:], frame[None, None]], 1)
            yield before, stack, np.array([time == len(frames)])


def ours() -> tuple[TrajectoryBuffer, Callable]:
    windows = {"obs": range(1 - STACK, 1)}
    options = {"next_fields": ["obs"], "batch_first": True, "compress": ["obs"], "framework": "torch"}
    buffer, outcome = TrajectoryBuffer(RING, windows=windows, **options), _outcome()
    return buffer, lambda obs, next_obs, done: buffer.add(
        {"obs": obs[:, -1], **outcome}, done, final={"obs": next_obs[:, -1]}
    )


def through_sb3() -> tuple[sb3.ReplayBuffer, Callable]:
    space, outcome = spaces.Box(0, 255, (STACK, 84, 84), np.uint8), _outcome()
    buffer = sb3.ReplayBuffer(RING, space, spaces.Discrete(9), "cpu", frame_stack=STACK, compress=True)
    return buffer, lambda obs, next_obs, done: buffer.add(obs, next_obs, *outcome.values(), done, [{}])


def _outcome() -> dict[str, np.ndarray]:
    return {"action": np.zeros(1, np.int64), "reward": np.zeros(1, np.float32)}


def _add(add: Callable, source: Iterator[tuple], count: int = RING) -> None:
    for transition in itertools.islice(source, count):
        add(*transition)


def memory(turns: int = 5) -> None:
    columns = ("Frames", "The frames' LZ4", "Held after a turn", f"Most in {turns} turns", "The last")
    print_header(f"Bytes a step in a ring of {RING:,} compressed frames of 84×84", columns)
    for game, (name, build) in itertools.product(GAMES, {"ours": ours, "through SB3": through_sb3}.items()):
        size = np.mean([len(lz4.block.compress(frame)) for frames in episodes(game) for frame in frames])
        source, held = transitions(game), []
        _add(build()[1], source, 10)  # This loads the kernels.
        tracemalloc.start()
        add = build()[1]
        for _ in range(turns):
            _add(add, source)
            held.append(tracemalloc.get_traced_memory()[0] / RING)
        tracemalloc.stop()
        print(
            f"| {game}, {name} | {size:.0f} | {held[0]:.0f} | {max(held):.0f} | {held[-1]:.0f} |", flush=True
        )


def _decoding(buffer: TrajectoryBuffer) -> Fed:
    """LZ4 alone, on the frames of the distinct slots that a batch's stacks and next stacks have."""
    blocks = [lz4.block.compress(frame) for frame in buffer[:]["obs"].numpy()]

    def feed(calls: int) -> Iterator[tuple[list[bytes]]]:
        for _ in range(calls):
            batch = buffer.sample(BATCH)
            slots = batch.indices.numpy()[:, None] + np.arange(1 - STACK, 2)
            real = np.append(batch.masks["obs"].numpy(), np.ones((BATCH, 1), bool), 1)
            yield ([blocks[slot] for slot in np.unique(slots[real] % RING)],)

    return Fed(lambda distinct: list(map(lz4.block.decompress, distinct)), feed)


def _torchrl(game: str, size: int = 1000, **codec: Callable) -> Callable:
    """Its storage holds both stacks of each transition. It is short, since each draw counts its items."""
    buffer = torchrl.data.ReplayBuffer(storage=torchrl.data.CompressedListStorage(size, **codec))
    for obs, next_obs, _ in itertools.islice(transitions(game), size):
        buffer.add(TensorDict({"obs": obs[0], "next_obs": next_obs[0]}))
    return partial(buffer.sample, BATCH)


def batches() -> None:
    print_header(f"{BATCH} stacks of {STACK} compressed frames, and their next stacks, as tensors")
    codec = {
        "compression_fn": lambda tensor: lz4.block.compress(tensor.numpy()),
        "decompression_fn": lambda block, known: torch.frombuffer(
            lz4.block.decompress(block, return_bytearray=True), dtype=known["dtype"]
        ).reshape(known["shape"]),
    }
    for game in GAMES:
        (buffer, add), (adapter, add_through) = ours(), through_sb3()
        _add(add, transitions(game))
        _add(add_through, transitions(game))
        peers = {"torchrl": _torchrl(game), "torchrl with LZ4": _torchrl(game, **codec)}
        own = {"ours": partial(buffer.sample, BATCH), "SB3": partial(adapter.sample, BATCH)}
        times = race({**own, "decoding alone": _decoding(buffer), **peers})
        work = f"{BATCH} compressed stacks and next stacks of {game}"
        print_row(f"{work}, against decoding", {name: times[name] for name in ("ours", "decoding alone")})
        print_row(work, {name: times[name] for name in ("ours", *peers)})
        print_row(f"{work}, through SB3", {"ours": times["SB3"], **{name: times[name] for name in peers}})


def ragged(count: int = 50_000, batch: int = 256) -> None:
    print_header(f"A padded batch of {batch} token arrays with its mask, from {count:,}")
    for longest in (128, 512, 2048):
        arrays = [rng.integers(50_000, size=n, dtype=np.int32) for n in rng.integers(1, longest + 1, count)]
        buffer = ReplayBuffer(count, ragged=["tokens"], prioritized=False)
        buffer.extend({"tokens": arrays})

        def from_list(arrays: list[np.ndarray] = arrays) -> tuple[np.ndarray, np.ndarray]:
            drawn = [arrays[index] for index in rng.integers(count, size=batch).tolist()]
            lengths = np.array([len(array) for array in drawn])
            data = np.zeros((batch, lengths.max()), np.int32)
            for row, array in zip(data, drawn, strict=True):
                row[: len(array)] = array
            return data, np.arange(data.shape[1]) < lengths[:, None]

        times = race({"ours": partial(buffer.sample, batch), "a list and NumPy": from_list})
        print_row(f"{batch} ragged arrays of up to {longest:,} tokens", times)


def main() -> None:
    memory()
    batches()
    ragged()
