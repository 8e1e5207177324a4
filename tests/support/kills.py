"""Kill writers at random moments. It runs in an interpreter of its own, which is small and so forks fast.

python -m tests.support.kills FOLDER
"""

import collections
import copy
import json
import mmap
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

from arraysample import attach
from tests.support.folders import (
    COMPRESSED,
    KINDS,
    PARTS,
    Child,
    assert_sums_agree,
    assert_whole,
    calls,
    contents,
    filled,
)

WIDTH = 1024  # Rows of 16 kB, so that much of a call's time is spent with a row half copied.
MOST_CALLS = 60
KILLS_A_CALL = 6
# A killed call may have used up a stamp, and noted the priorities of entries that it did not get to.
UNSURE = ("last_stamp", "max_priority", "gaps")

rng = np.random.default_rng(0)


def first_word(path):
    return int(np.fromfile(path, np.int64, 1)[0])


def extend_afresh(buffer, script):
    """A killed writer may have left an episode open, which no other step may join."""
    if "end_episodes" in script:
        buffer.end_episodes()
    script["extend"][0](buffer, PARTS)


def kill_one(buffer, folder, kind, name):
    """Kill a process that makes one call again and again, and return what it left for the next to mend.

    The buffer must then equal one in memory that made the finished calls, and the start of the next.
    """
    pool = [calls(kind, rng, WIDTH) for _ in range(3)]
    names = ["extend", name] if name in ("clear", "end_episodes", "remove") else [name]
    script = [each[name] for each in pool for name in names] * MOST_CALLS
    extend_afresh(buffer, pool[0])
    twin, finished = copy.deepcopy(buffer), np.frombuffer(mmap.mmap(-1, 8), np.int64)
    ready, announce = os.pipe()

    def work():
        for number, (call, parts) in enumerate(script[:-1], 1):
            call(buffer, parts)
            finished[0] = number
            if number == 1:
                os.write(announce, b"!")
        signal.pause()

    child = Child(work)
    os.close(announce)
    os.read(ready, 1)
    os.close(ready)
    time.sleep(rng.uniform(0, 1e-3 if name in ("clear", "alpha") else 3e-4))
    child.kill()
    left = {
        "kills": 1,
        "locked": first_word(folder / "status") > 0,
        "journal": first_word(folder / "journal") > 0,
        "pending": (folder / "pending").exists(),
    }
    found = contents(attach(folder) if rng.random() < 0.2 else buffer, UNSURE)
    for call, parts in script[: finished[0]]:
        call(twin, parts)
    call, parts = script[finished[0]]

    def after(done):
        candidate = copy.deepcopy(twin)
        call(candidate, done)
        return contents(candidate, UNSURE)

    assert found == contents(twin, UNSURE) or found in map(after, range(parts, 0, -1)), "a call is torn"
    assert_sums_agree(buffer)
    return left


def kill_in_a_crowd(buffer, kind, kills):
    """Replace one of three busy writers after another, and draw from under them."""

    def work(seed):
        script = calls(kind, np.random.default_rng(seed), WIDTH)
        while True:
            for name in script.keys() - {"clear", "alpha", "final"}:
                script[name][0](buffer, script[name][1])

    extend_afresh(buffer, calls(kind, rng, WIDTH))
    crowd = collections.deque()
    try:
        for seed in range(kills):
            crowd.append(Child(lambda seed=seed: work(seed)))
            if len(crowd) == 3:
                crowd.popleft().kill()
            assert_whole(buffer[:])
    finally:
        for child in crowd:
            child.kill()
    assert_sums_agree(buffer)


def main(root):
    signal.alarm(220)  # The report that somebody blocked.
    tally = collections.Counter()
    for kind in [*COMPRESSED, *KINDS]:
        folder = root / kind
        buffer = filled(kind, WIDTH, folder=folder)
        for name, (call, parts) in calls(kind, rng, WIDTH).items():
            call(filled(kind, WIDTH), parts)  # No child should have to load a kernel.
            for _ in range(KILLS_A_CALL):
                tally.update(kill_one(buffer, folder, kind, name))
        kill_in_a_crowd(buffer, kind, 10)
    # How often a kill lands in these short stretches depends on the machine, so go on until it has.
    for key, name in (("journal", "final"), ("pending", "clear")):
        while tally[key] < 5:
            tally.update(kill_one(buffer, folder, kind, name))

    def forget(folder, arrays):
        np.memmap(folder / "journal", np.int64)[0] = 0

    with mock.patch("arraysample._buffers.homes.folder.undo", forget):
        try:
            while True:
                kill_one(buffer, folder, kind, "final")
        except AssertionError as error:
            print(json.dumps({**tally, "without the journal": str(error)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
