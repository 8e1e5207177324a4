"""The inputs that several benchmarks share."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

MILLION = 10**6
ALPHA, BETA = 0.6, 0.4
rng = np.random.default_rng(0)

Data = dict[str, np.ndarray]


def transitions(count: int) -> Data:
    shapes = {"obs": (17,), "act": (6,), "rew": (), "obs_next": (17,)}
    return {
        **{name: rng.random((count, *shape), np.float32) for name, shape in shapes.items()},
        "done": rng.random(count) < 0.01,
    }


def dialogues_file() -> Path | None:
    """Return what `--dialogues` named, if anything."""
    return Path(os.environ["DIALOGUES"]) if "DIALOGUES" in os.environ else None


def feed(batch: int, wrap: Callable = np.asarray) -> Callable:
    return lambda calls: [(wrap(row),) for row in rng.random((calls, batch), np.float32) + np.float32(0.01)]
