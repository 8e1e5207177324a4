"""With inputs on the GPU, a training step never waits, uploads nothing, and takes few launches."""

from __future__ import annotations

import numpy as np
import pytest

from arraysample import AliasSampler, PrioritizedSampler, ReplayBuffer, RowSampler, SumTree, TrajectoryBuffer
from tests.support.cuda import on_gpu
from tests.support.emulator import emulated_gpu
from tests.support.helpers import assert_same

pytestmark = [pytest.mark.needs("cupy"), pytest.mark.emulator]


@pytest.fixture
def gpu():
    with emulated_gpu() as emulated:
        yield emulated


def launches_of(gpu, call):
    for _ in range(2):  # The first calls may set things up.
        call()
    downloads, uploads, launches = gpu.downloads, gpu.uploads, gpu.launches
    call()
    assert (gpu.downloads, gpu.uploads) == (downloads, uploads)
    assert gpu.launches > launches
    return gpu.launches - launches


def test_the_counts_can_fail(gpu):
    tree = SumTree(9, device="cuda")
    for call in (lambda: tree.total, tree.check, lambda: tree[[0]]):
        with pytest.raises(AssertionError):
            launches_of(gpu, call)


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("batch", "launches"), [(256, 2), (2048, 2), (20_000, 10)])
def test_prioritized_step(gpu, normalize, dtype, batch, launches):
    sampler = PrioritizedSampler(1_000_000, normalize=normalize, device="cuda")
    sampler.add(np.arange(5000))
    priorities = on_gpu(np.ones(batch, dtype))
    assert launches_of(gpu, lambda: sampler.update(sampler.sample(batch), priorities)) <= launches


def test_trees_and_fixed_weights(gpu):
    weights, indices = on_gpu(np.ones(100)), on_gpu(np.arange(100))
    tree, alias = SumTree.from_weights(weights, device="cuda"), AliasSampler(weights, device="cuda")
    rows, slots = RowSampler(np.arange(101), weights, device="cuda"), PrioritizedSampler(100, device="cuda")
    for call in (
        lambda: tree.__setitem__(indices, weights),
        lambda: tree[indices],
        lambda: tree.reduce(indices, indices),
        lambda: tree.search(weights),
        lambda: tree.sample((3, 50), stratified=True),
        lambda: alias.sample(10_000),
        lambda: alias.sample((25, 5), exclude=indices.reshape(25, 4)),
        lambda: alias.probabilities(indices),
        lambda: rows.sample(indices, 3),
        lambda: rows.sample(indices, 3, replace=False),
        lambda: slots.add(indices, weights),
        lambda: slots.remove(indices),
    ):
        assert launches_of(gpu, call) <= 1


def steps(count):
    return on_gpu(
        {"obs": np.ones((count, 17), "f4"), "action": np.ones(count, "i8"), "reward": np.ones(count)}
    )


def test_replay_buffer(gpu):
    buffer = ReplayBuffer(1000, device="cuda")
    items, priorities, indices = steps(64), on_gpu(np.ones(64, np.float32)), on_gpu(np.arange(5))
    item = {name: rows[0] for name, rows in items.items()}
    assert launches_of(gpu, lambda: buffer.extend(items, priorities)) <= 2
    assert launches_of(gpu, lambda: buffer.add(item)) <= 2
    assert launches_of(gpu, lambda: buffer.update(buffer.sample(64), priorities)) <= 3
    assert launches_of(gpu, lambda: buffer[indices]) <= 2


def test_a_cast_that_needs_checking_does_not_wait(gpu):
    buffer = ReplayBuffer(1000, {"reward": np.float32, "action": np.uint8}, device="cuda")
    items = steps(64)
    assert launches_of(gpu, lambda: buffer.extend(items)) <= 4


def test_trajectory_buffer(gpu):
    windows = {"obs": range(-3, 1), "reward": range(3)}
    buffer = TrajectoryBuffer(1000, 8, windows, n_step=3, next_fields=["obs"], device="cuda")
    step, done, priorities = steps(8), on_gpu(np.zeros(8, bool)), on_gpu(np.ones(64, np.float32))
    for options in ({}, {"priorities": priorities[:8]}, {"final": {"obs": step["obs"]}}):
        assert launches_of(gpu, lambda options=options: buffer.add(step, done, **options)) <= 3
    assert launches_of(gpu, lambda: buffer.update(buffer.sample(64), priorities)) <= 4


def test_an_item_from_the_host_is_one_upload_and_no_wait(gpu):
    buffer = ReplayBuffer(1000, device="cuda")
    item = {"obs": np.ones(17), "action": 1, "done": False}
    for _ in range(2):
        buffer.add(item)
    downloads, uploads = gpu.downloads, gpu.uploads
    buffer.add(item)
    assert (gpu.downloads, gpu.uploads) == (downloads, uploads + 1)


def test_uniform_replay_and_edits(gpu):
    buffer, items = ReplayBuffer(1000, prioritized=False, device="cuda"), steps(64)
    indices = on_gpu(np.arange(64))
    assert launches_of(gpu, lambda: buffer.extend(items)) <= 2
    assert launches_of(gpu, lambda: buffer.sample(20_000)) <= 2
    assert launches_of(gpu, lambda: buffer.get(indices, "reward")) <= 2
    for target in (indices, buffer.sample(64)):
        assert launches_of(gpu, lambda target=target: buffer.write(target, {"obs": items["obs"]})) <= 4


def test_priorities_are_read_without_a_wait(gpu):
    sampler, indices = PrioritizedSampler(100, device="cuda"), on_gpu(np.arange(64))
    assert launches_of(gpu, lambda: (sampler.priorities(indices), sampler.alpha)) <= 1


@pytest.mark.parametrize("prioritized", [False, True])
def test_episodes_at_once_and_hindsight(gpu, prioritized):
    options = {
        "autoreset": "next_step",
        "batch_first": True,
        "fill": "zero",
        "future_fields": ["obs"],
        "prioritized": prioritized,
    }
    buffer = TrajectoryBuffer(1000, 8, {"obs": range(-1, 2)}, **options, device="cuda")
    block = {name: rows.reshape(5, 8, *rows.shape[1:]) for name, rows in steps(40).items()}
    done, final = on_gpu(np.eye(5, 8, dtype=bool)), {"obs": block["obs"]}
    assert launches_of(gpu, lambda: buffer.extend(block, done)) <= 3
    assert launches_of(gpu, lambda: buffer.extend(block, done, final=final)) <= 3
    assert launches_of(gpu, buffer.end_episodes) <= 2
    assert launches_of(gpu, lambda: buffer.sample(64)) <= 3
    downloads = gpu.downloads
    buffer.extend({name: rows[:, :2] for name, rows in block.items()}, done[:, :2], env_ids=[5, 1])
    buffer.end_episodes([5])
    assert gpu.downloads == downloads


def test_more_fields_than_one_launch_has_arrays(gpu):
    items = {str(number): np.arange(4 * number, dtype="u1").reshape(4, -1) for number in range(1, 30)}
    buffer = ReplayBuffer(4, device="cuda")
    buffer.extend(on_gpu(items))
    assert_same(buffer[:], items)
