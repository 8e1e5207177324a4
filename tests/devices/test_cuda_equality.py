"""The same seed and calls give the same bits on the CPU and on CUDA."""

from __future__ import annotations

import dataclasses
import inspect
import pickle

import numpy as np
import pytest

from arraysample import (
    AliasSampler,
    MaxTree,
    MinTree,
    PrioritizedSampler,
    ReplayBuffer,
    RowSampler,
    SumTree,
    TrajectoryBuffer,
    choice,
    load,
    save,
)
from arraysample.kernels import cpu, cuda
from arraysample.kernels.cuda import twins
from arraysample.kernels.cuda.launcher import ONE_BLOCK
from tests.support.cuda import assert_same_bits, assert_same_on_both, uneven_weights

pytestmark = [pytest.mark.needs("cupy"), pytest.mark.usefixtures("cuda")]

# One leaf, either side of a full group and a full level, and wide enough to refresh in many blocks.
CAPACITIES = [1, 7, 9, 512, 513, 140_001]
BATCHES = [1, 33, ONE_BLOCK, ONE_BLOCK + 1, 3 * ONE_BLOCK + 5]


def test_both_devices_offer_the_same_functions():
    """The PTX build checks the twins, which take any `arguments`."""
    for name, function in cuda.FUNCTIONS.items():
        kernel, (gpu, *on_gpu) = cpu.KERNELS[name], inspect.signature(function).parameters
        if on_gpu != ["arguments"]:
            assert (gpu, on_gpu) == ("gpu", kernel.names[: len(on_gpu) if kernel.scratch else None])


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_sum_tree(capacity):
    def script(device, put):
        rng = np.random.default_rng(capacity)
        tree = SumTree(capacity, device=device, seed=capacity)
        for batch in BATCHES:
            indices = rng.integers(capacity, size=batch)
            weights = uneven_weights(rng, batch)
            weights[-1] = 1.5
            tree[put(indices)] = put(weights)
            yield tree.total, tree.count_nonzero, tree[put(indices)]
            yield tree.sample(batch), tree.sample((3, batch), stratified=True)
            yield tree.search(put(np.append(rng.random(batch), [0, 1]) * tree.total))
            yield tree.reduce(*put(rng.integers(capacity + 1, size=(2, batch))))
        yield tree.state_dict()

    assert_same_on_both(script)


@pytest.mark.parametrize("cls", [MinTree, MaxTree])
@pytest.mark.parametrize("capacity", [1, 9, 20_001])
def test_min_and_max_trees(cls, capacity):
    def script(device, put):
        rng = np.random.default_rng(0)
        tree = cls(capacity, device=device)
        for batch in BATCHES:
            values = rng.choice([*rng.normal(size=20), np.inf, -np.inf, 0.0, -0.0], batch).astype(np.float32)
            tree[put(rng.integers(capacity, size=batch))] = put(values)
            yield tree.min if cls is MinTree else tree.max
            yield tree.reduce(*put(rng.integers(capacity + 1, size=(2, 100))))

    assert_same_on_both(script)


@pytest.mark.parametrize("weights", [0.5 ** np.arange(700), np.ones(700), np.arange(700) * 5e-324])
def test_distinct_draws(weights):
    def script(device, put):
        tree = SumTree.from_weights(put(weights), device=device, seed=1)
        for size in [1, (40, 3), 257, (2, 699)]:
            yield tree.sample(size, replace=False), tree.total, tree.sample(50)

    assert_same_on_both(script)


def test_float32_denormals_keep_their_weight():
    def script(device, put):
        weights = put(np.array([1e-40, 0, 3e-45, 0, 2e-39, 0], np.float32))[::2]
        tree = SumTree.from_weights(weights, device=device, seed=0)
        yield tree[:], tree.sample(3, replace=False)
        tree[[2, 1, 0]] = weights
        yield tree[:]

    assert_same_on_both(script)


def test_alias_sampler():
    def script(device, put):
        rng = np.random.default_rng(0)
        weights = uneven_weights(rng, 1001)
        weights[:3] = 1e9
        sampler = AliasSampler(put(weights), device=device, seed=2**70)
        yield sampler.sample(50_000), sampler.probabilities(put(np.arange(1001)))
        for listed in (0, 4, 200):  # The longest list goes straight to the tree.
            exclude = rng.integers(-1, 1001, size=(300, listed))
            exclude[::2, :3] = np.arange(3)[:listed]
            yield sampler.sample((300, 7), exclude=put(exclude))
        sampler.load_state_dict({**sampler.state_dict(), "counter": 2**32 - 5})
        yield sampler.sample(10)

    assert_same_on_both(script)


@pytest.mark.parametrize("scratch_words", [twins._SCRATCH_WORDS, 1700])
def test_row_sampler(scratch_words, monkeypatch):
    monkeypatch.setattr(twins, "_SCRATCH_WORDS", scratch_words)  # With less, threads take many rows.

    def script(device, put):
        rng = np.random.default_rng(0)
        offsets = np.cumsum([0, *rng.choice([0, 1, 2, 9, 700], 60)])
        sampler = RowSampler(put(offsets), put(uneven_weights(rng, offsets[-1])), device=device, seed=3)
        rows = put(rng.integers(60, size=(2, 200)))
        yield sampler.sample(rows, 11), sampler.sample(rows, (2, 5), replace=False)

    assert_same_on_both(script)


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("shape", [(900,), (5, 900)])
def test_choice(shape, replace):
    def script(device, put):
        weights = put(uneven_weights(np.random.default_rng(0), shape))
        for size in [1, 47, (9, 301)]:
            yield choice(weights, size, replace, seed=4, device=device)

    assert_same_on_both(script)


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
@pytest.mark.parametrize("capacity", [1, 513, 140_001])
def test_prioritized_sampler(capacity, normalize):
    def script(device, put):
        rng = np.random.default_rng(0)
        sampler = PrioritizedSampler(capacity, 0.7, 0.0, normalize, device=device, seed=5)
        for batch in BATCHES:
            slots = [put(rng.integers(capacity, size=batch)) for _ in range(5)]
            sampler.add(slots[0], put(uneven_weights(rng, batch)))
            sampler.add(slots[1])
            draw = sampler.sample(batch, beta=0.5)
            # Weights of a large batch come from CUDA's `pow`, which may round the other way.
            yield draw if batch <= ONE_BLOCK else dataclasses.replace(draw, weights=None)
            sampler.remove(slots[2])
            sampler.add(slots[3], 2.5)
            sampler.update(draw, put(uneven_weights(rng, batch).astype(np.float32)))
            sampler.update(slots[4], put(uneven_weights(rng, batch)))
            yield len(sampler), sampler.num_drawable, sampler.probabilities(slots[0]), sampler.state_dict()

    assert_same_on_both(script)


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_importance_weights_of_a_large_batch(normalize):
    sampler = PrioritizedSampler(5000, normalize=normalize, seed=0)
    sampler.add(np.arange(5000), np.random.default_rng(0).random(5000))
    moved = sampler.to("cuda")
    for priorities in (3.0, 9.0):  # The second batch must forget the first one's least mass.
        expected, got = sampler.sample(2 * ONE_BLOCK).weights, moved.sample(2 * ONE_BLOCK).weights.get()
        np.testing.assert_array_max_ulp(got, expected, 1)
        for each in (sampler, moved):
            each.update(np.arange(2500), priorities), each.update(np.arange(2500, 5000), priorities + 1)


def transitions(rng, count):
    """Fields of awkward sizes, so that the gather meets every alignment."""
    return {
        "frame": rng.integers(256, size=(count, 3, 7), dtype=np.uint8),
        "obs": rng.random((count, 5), np.float32),
        "half": rng.random((count, 3)).astype(np.float16),
        "nothing": np.empty((count, 0)),
        "action": rng.integers(2**40, size=count),
        "done": rng.random(count) < 0.5,
    }


@pytest.mark.parametrize("capacity", [1, 100, 5001])
def test_replay_buffer(capacity):
    def script(device, put):
        rng = np.random.default_rng(0)
        buffer = ReplayBuffer(capacity, device=device, seed=6)
        for count in BATCHES:
            buffer.extend(put(transitions(rng, count)), put(rng.random(count)))
            buffer.add(put({name: rows[0] for name, rows in transitions(rng, 1).items()}))
            # Some fields on the host, and some strided.
            mixed = {name: rows[::2] for name, rows in put(transitions(rng, 6)).items()}
            buffer.extend({**mixed, "action": [1, 2, 3]})
            batch = buffer.sample(37)
            buffer.update(batch, put(rng.random(37)))
            yield batch, buffer[put(rng.integers(len(buffer), size=(2, 3)))], buffer.state_dict()

    assert_same_on_both(script)


@pytest.mark.parametrize(
    ("envs", "options"),
    [
        (3, {"windows": {"frame": range(-3, 1), "obs": range(3)}, "n_step": 3, "next_fields": ["frame"]}),
        (2, {"windows": {"half": range(-1, 6)}, "period": 2, "autoreset": "same_step"}),
        (600, {"windows": {"obs": range(-1, 1)}, "next_fields": ["obs"]}),  # Changes in many blocks.
    ],
)
def test_trajectory_buffer(envs, options):
    def script(device, put):
        rng = np.random.default_rng(0)
        buffer = TrajectoryBuffer(
            11 * envs, envs, **{"autoreset": "next_step", **options}, device=device, seed=7
        )
        for _ in range(30):
            buffer.add(put(transitions(rng, envs)), put(rng.random(envs) < 0.2))
            if buffer.num_drawable:
                batch = buffer.sample(21)
                buffer.update(batch, put(rng.random(21)))
                yield batch
        yield buffer.state_dict()

    assert_same_on_both(script)


@pytest.mark.parametrize("capacity", [100, 3 * ONE_BLOCK])
def test_uniform_replay_and_edits(capacity):
    def script(device, put):
        rng = np.random.default_rng(0)
        buffer = ReplayBuffer(capacity, prioritized=False, device=device, seed=8)
        for count in BATCHES:
            buffer.extend(put(transitions(rng, count)))
            batch = buffer.sample(count)
            buffer.extend(put(transitions(rng, 30)))  # Some of the batch goes stale.
            buffer.write(batch, put(transitions(rng, count)))
            indices = put(rng.integers(len(buffer), size=count))
            buffer.write(indices, put({name: transitions(rng, count)[name] for name in ("half", "frame")}))
            yield batch, buffer.get(indices, ["action", "half"]), buffer.state_dict()

    assert_same_on_both(script)


@pytest.mark.parametrize(("envs", "rows", "times"), [(3, 900, 1400), (ONE_BLOCK + 9, 8, 4)])
@pytest.mark.parametrize("prioritized", [False, True])
def test_blocks_of_steps_and_hindsight(envs, rows, times, prioritized):
    options = {"next_fields": ["obs"], "future_fields": ["half"], "batch_first": True, "fill": "zero"}

    def script(device, put):
        rng = np.random.default_rng(0)
        buffer = TrajectoryBuffer(
            rows * envs,
            envs,
            {"obs": range(-1, 2)},
            **options,
            prioritized=prioritized,
            device=device,
            seed=9,
        )
        for chosen in (rng.permutation(envs)[1:], np.arange(envs)):
            shape = (times, len(chosen))
            block, final = (
                {
                    name: new.reshape(*shape, *new.shape[1:])
                    for name, new in transitions(rng, np.prod(shape)).items()
                }
                for _ in range(2)
            )
            done = rng.random(shape) < 0.1
            final["obs"][:-1][~done[:-1]] = block["obs"][1:][~done[:-1]]
            buffer.extend(put(block), put(done), chosen, put({"obs": final["obs"]}))
            yield buffer.sample(ONE_BLOCK + 1)
            buffer.end_episodes(chosen)
            yield buffer.state_dict(), buffer.num_drawable
        if prioritized:
            buffer.update(buffer.sample(ONE_BLOCK + 1), put(rng.random(ONE_BLOCK + 1)))
            buffer.alpha = 1.3
            yield buffer.priorities(put(np.arange(rows * envs))), buffer.sample(9)

    assert_same_on_both(script)


def used_objects():
    rng = np.random.default_rng(0)
    sampler, replay = PrioritizedSampler(50, seed=0), ReplayBuffer(50, seed=0)
    trajectories = TrajectoryBuffer(50, 2, {"obs": range(-1, 2)}, autoreset="next_step", seed=0)
    sampler.add(np.arange(40), rng.random(40))
    replay.extend(transitions(rng, 70), rng.random(70))
    for _ in range(30):
        trajectories.add(transitions(rng, 2), rng.random(2) < 0.2)
    weights = rng.random(50)
    yield from (SumTree.from_weights(weights, seed=0), AliasSampler(weights, seed=0))
    yield from (RowSampler([0, 20, 50], weights, seed=0), sampler, replay, trajectories)


def test_a_state_continues_on_the_other_device(tmp_path):
    def draw(obj):
        return obj.sample([0, 1], 9) if isinstance(obj, RowSampler) else obj.sample(9)

    for original in used_objects():
        draw(original)
        moved = original.to("cuda")
        assert_same_bits(draw(moved), draw(original))
        save(moved, tmp_path / "saved")
        copies = [moved.to("cpu"), pickle.loads(pickle.dumps(moved)), load(tmp_path / "saved")]
        copies.append(load(tmp_path / "saved", device="cpu"))
        expected = draw(original)
        for copy in copies:
            assert_same_bits(draw(copy), expected)
        moved.load_state_dict(original.state_dict())
        assert_same_bits(draw(moved), draw(original))
