"""What a seed promises: across calls, threads, forks and DataLoader workers."""

import multiprocessing
import sys
import threading

import numpy as np
import pytest

from arraysample import AliasSampler, PrioritizedSampler, SumTree, choice
from arraysample.kernels.cpu import pool
from tests.objects import SEEDED, WEIGHTS, build, draw
from tests.support.helpers import assert_same, host, run_python

PINNED = {
    "SumTree": [7, 2, 5, 8, 5, 4, 4, 0],
    "AliasSampler": [5, 0, 5, 4, 5, 2, 2, 8],
    "RowSampler": [5, 4, 7, 5, 5, 5, 5, 4],
    "PrioritizedSampler": [2, 2, 7, 8, 8, 2, 4, 8],
    "ReplayBuffer": [2, 1, 4, 6, 5, 0, 4, 6],
    "TrajectoryBuffer": [7, 4, 8, 9, 9, 4, 8, 11],
    "in slot order": [2, 2, 2, 4, 7, 8, 8, 8],
    "distinct": [7, 2, 5, 8, 4, 0, 9, 3],
    "excluding": [4, 4, 4, 7, 4, 7, 4, 7],
    "distinct by row": [8, 4, 5, 9, 7, -1],
    "choice": [7, 2, 5, 8, 5, 4, 4, 0],
    "choice of many": [5, 0, 5, 4, 5, 2, 2, 8, 2, 9, 4, 7],
    "choice by row": [7, 2, 5, 8, 5, 4, 4, 0],
}

STREAMS = {
    **{kind: lambda device, kind=kind: draw(build(kind, device=device), 8) for kind in SEEDED},
    "in slot order": lambda device: (
        build("PrioritizedSampler", device=device).sample(8, stratified=True).indices
    ),
    "distinct": lambda device: build("SumTree", device=device).sample(8, replace=False),
    "excluding": lambda device: build("AliasSampler", device=device).sample(8, exclude=[5, 8, 2]),
    "distinct by row": lambda device: build("RowSampler", device=device).sample([2], 6, replace=False)[0],
    "choice": lambda device: choice(WEIGHTS, 8, seed=1, device=device),
    "choice of many": lambda device: choice(WEIGHTS, 12, seed=1, device=device),
    "choice by row": lambda device: choice([WEIGHTS], 8, seed=1, device=device)[0],
}


@pytest.mark.parametrize("name", STREAMS)
def test_seeded_streams_are_pinned(device, name):
    """A change here alters users' seeded runs: make it only on purpose."""
    assert host(STREAMS[name](device)).tolist() == PINNED[name]


@pytest.mark.parametrize("kind", ["SumTree", "AliasSampler", "RowSampler"])
def test_two_draws_are_one_longer_draw(device, kind):
    split, whole = build(kind, device=device), build(kind, device=device)
    assert_same(np.concatenate([draw(split, size) for size in (1, 0, 300, 7)]), draw(whole, 308))


def test_two_plain_prioritized_draws_are_one_longer_draw(device):
    split, whole = (build("PrioritizedSampler", device=device) for _ in range(2))
    parts = [host(split.sample(size, stratified=False).indices) for size in (3, 300)]
    assert_same(np.concatenate(parts), whole.sample(303, stratified=False).indices)


@pytest.mark.parametrize("kind", SEEDED)
def test_seeds(device, kind):
    obj = build(kind, seed=5, device=device)
    first = draw(obj, (30, 2))
    kept = first.copy()
    assert not np.array_equal(draw(obj, (30, 2)), first)
    assert_same(first, kept)
    obj.reseed(np.random.SeedSequence(5))
    assert_same(draw(obj, (30, 2)), first)
    assert not np.array_equal(*(draw(build(kind, seed=None), (30, 2)) for _ in range(2)))


LARGE = [
    lambda: SumTree.from_weights(np.arange(1000), seed=0).sample(pool.PARALLEL * 2 + 1),
    lambda: SumTree.from_weights(np.arange(1000), seed=0).sample((7, pool.PARALLEL // 3), stratified=True),
    lambda: AliasSampler(np.arange(1000), seed=0).sample(pool.PARALLEL * 2 + 1),
]


@pytest.mark.parametrize("large_draw", LARGE)
def test_threads_do_not_change_the_draws(large_draw, monkeypatch):
    results = []
    for threads in (1, 2, 3):
        monkeypatch.setenv("NUMBA_NUM_THREADS", str(threads))
        results.append(large_draw())
    assert_same(results[1:], [results[0]] * 2)


@pytest.mark.parametrize(("limit", "expected"), [("1", "1"), ("2", "2")])
def test_the_pool_honours_numba_num_threads(limit, expected):
    script = (
        "import arraysample, threading; arraysample.choice([1, 2], 10**6); print(threading.active_count())"
    )
    assert run_python("-c", script, NUMBA_NUM_THREADS=limit).strip() == expected


@pytest.mark.parametrize(("size", "releases"), [(256, False), (200_000, True)])
def test_only_bulk_calls_release_the_gil(size, releases):
    tree, ticks, stop = SumTree.from_weights(np.ones(10**5)), [], threading.Event()
    tree.sample(1)

    def tick():
        while not stop.wait(1e-4):
            ticks.append(None)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    sys.setswitchinterval(100)  # No thread is made to give way.
    try:
        thread.start()
        before = len(ticks)
        for _ in range(10**7 // size):
            tree.sample(size)
        assert (len(ticks) > before) == releases
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        thread.join()


def test_calls_from_several_threads_share_one_stream():
    tree, results = SumTree.from_weights(np.ones(1000), seed=0), []
    threads = [threading.Thread(target=lambda: results.append(tree.sample(50_000))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    tree.reseed(0)
    assert sorted(row.tolist() for row in results) == sorted(tree.sample((4, 50_000)).tolist())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_call_gets_a_whole_object_and_a_working_pool(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    tree, stop = SumTree.from_weights(np.ones(10**5)), threading.Event()
    expected = LARGE[0]()
    tree[:], _ = 1, tree.sample(2, replace=False)

    def churn():
        while not stop.is_set():
            tree[:] = 3 - tree[0]

    def child():
        sys.exit(
            not (tree.total == 10**5 * tree[0] == tree[:].sum() and np.array_equal(LARGE[0](), expected))
        )

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(5):
            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(60)
            assert process.exitcode == 0
    finally:
        stop.set()
        thread.join()


class Draws:
    """A dataset whose every item is the next draws of a sampler."""

    def __init__(self, how):
        self.how, self.sampler = how, AliasSampler(np.ones(1000), seed=0)

    def __len__(self):
        return 2

    def __getitem__(self, _):
        if self.how == "built":
            self.sampler = AliasSampler(np.ones(1000), seed=0)
        elif self.how == "reseeded":
            self.sampler.reseed(0)
        elif self.how == "loaded":
            self.sampler.load_state_dict(AliasSampler(np.ones(1000), seed=0).state_dict())
        return str(
            [*self.sampler.sample(pool.PARALLEL)[:8].tolist(), "arraysample_0" in str(threading.enumerate())]
        )


def epochs(dataset, count, context="fork"):
    import torch

    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=2, multiprocessing_context=context)
    return [item for _ in range(count) for item in loader]


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_and_epochs_never_repeat_each_other():
    dataset = Draws("inherited")
    streams = epochs(dataset, 2)
    assert len(set(streams)) == 4
    assert all(stream.endswith("False]") for stream in streams)  # No worker started a pool.
    assert epochs(dataset, 2) == streams
    assert epochs(dataset, 1, "spawn") == streams[:2]


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("how", ["built", "reseeded", "loaded"])
def test_a_seed_given_inside_a_worker_is_taken_literally(how):
    literal = str([*AliasSampler(np.ones(1000), seed=0).sample(8).tolist(), False])
    assert epochs(Draws(how), 1) == [literal] * 2


def test_changing_a_result_changes_no_later_one(device):
    sampler = PrioritizedSampler(4, device=device, framework="numpy", seed=0)
    sampler.add(range(4))
    first = sampler.sample(4)
    first.indices[:] = first.stamps[:] = 0
    second = sampler.sample(4, stratified=True)
    assert (second.indices.tolist(), second.stamps.all()) == ([0, 1, 2, 3], True)


def test_a_fork_while_another_thread_uses_the_pool():
    script = """
import arraysample, os, threading
sampler = arraysample.AliasSampler([1, 2])
sampler.sample(1)
threading.Thread(target=lambda: [sampler.sample(300_000).size for _ in iter(int, 1)], daemon=True).start()
for _ in range(100):
    child = os.fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
print("done", flush=True)
os._exit(0)
"""
    assert run_python("-c", script, timeout=90, NUMBA_NUM_THREADS="2").strip() == "done"


@pytest.mark.needs("torch")
def test_a_caller_that_flushes_denormals_gets_the_same_draws():
    import torch

    weights = np.exp(-np.arange(740.0))
    expected = SumTree.from_weights(weights, seed=0).sample(740, replace=False)
    assert torch.set_flush_denormal(True)
    try:
        drawn = SumTree.from_weights(weights, seed=0).sample(740, replace=False)
        still_flushing = weights[-1] * 2 == 0
    finally:
        torch.set_flush_denormal(False)
    assert_same(drawn, expected)
    assert still_flushing
