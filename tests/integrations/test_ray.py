"""ShardedReplayBuffer on a real local Ray. Starting shards takes seconds, so a test checks several things."""

import copy
import itertools
import os
import re
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

from arraysample import Draw, load, save
from tests.support.helpers import ROOT, assert_same, fits, host
from tests.support.interrupts import interrupted
from tests.support.ray import (
    assert_same_draw,
    assert_whole,
    contents,
    idle_shards_of_a_module,  # noqa: F401
    numbered,
    one_big_buffer,
    ray_instance,  # noqa: F401
    record_rounds,
    reuse_shards,  # noqa: F401
    sharded,
)

pytestmark = [pytest.mark.needs("ray"), pytest.mark.usefixtures("ray")]

SLOTS = np.arange(20)  # In three shards: 0 to 6, 7 to 13, 14 to 19.
PLAIN = {"alpha": 1, "eps": 0, "normalize": "buffer"}
UNEVEN = np.concatenate([np.linspace(1, 50, 7), np.zeros(7), np.linspace(0.5, 3, 6)])


class Step(NamedTuple):
    reward: float
    obs: np.ndarray


@pytest.fixture(scope="module")
def full_buffer(ray):
    buffer = sharded(20, 3, **PLAIN)
    buffer.extend(numbered(SLOTS))
    return buffer


@pytest.fixture
def buffer(full_buffer):
    full_buffer.update(SLOTS, UNEVEN)
    full_buffer.reseed(0)
    return full_buffer


@pytest.mark.parametrize(
    "priorities",
    [UNEVEN, np.ones(20), 10.0 ** np.linspace(-150, 150, 20), SLOTS == 13, SLOTS * 5e-324, SLOTS * 6e305],
    ids=["uneven", "even", "steep", "one item", "denormal", "huge"],
)
def test_draws_and_weights_are_those_of_one_big_buffer(buffer, priorities):
    buffer.update(SLOTS, priorities)
    oracle = one_big_buffer(priorities / max(1, priorities.max()), seed=0, **PLAIN)
    held = contents(buffer)
    for size, stratified in [(64, True), (33, False), ((3, 5), True), ((), True), (0, True), (9000, False)]:
        batch = buffer.sample(size, 0.7, stratified)
        assert_same_draw(batch, oracle.sample(size, 0.7, stratified))
        assert batch.data["number"].ravel().tolist() == [held[i] for i in batch.indices.ravel().tolist()]
        assert batch.data["obs"]["pixels"].shape == (*batch.indices.shape, 3)
        assert batch.data["obs"]["pixels"].flags.c_contiguous


def test_draws_follow_the_priorities_and_stratified_ones_come_in_order(buffer):
    indices = buffer.sample(50_000, stratified=False).indices
    assert fits(indices, UNEVEN)
    assert not fits(indices, UNEVEN * np.where(SLOTS < 7, 1, 1.25))
    assert (np.diff(buffer.sample((4, 100), stratified=True).indices) >= 0).all()


def test_filling_from_empty_with_batch_normalisation(monkeypatch):
    buffer = sharded(7, 3, alpha=0.5, seed=1)
    assert repr(buffer) == "ShardedReplayBuffer(capacity=7, shards=3, device='cpu', framework=None)"
    assert (len(buffer), buffer.capacity, buffer.sample(0).data) == (0, 7, None)
    with pytest.raises(ValueError, match="nothing to draw"):
        buffer.sample(1)
    buffer.extend(numbered([0]), 4)
    buffer.update(np.arange(1, 7), 1000)  # No update makes an empty slot drawable.
    assert contents(buffer) == {0: 0}
    for count in range(1, 12):
        buffer.extend(numbered([count]))
        assert sorted(contents(buffer).values()) == list(range(count + 1))[-7:]
        assert len(buffer) == min(count + 1, 7)
    assert set(buffer.sample(70, beta=1).weights) == {1}
    buffer.extend(numbered(range(100, 130)))
    assert sorted(contents(buffer).values()) == list(range(123, 130))

    priorities = np.arange(1.0, 8) ** 3
    buffer.update(np.arange(7), priorities)
    buffer.reseed(2)
    assert_same_draw(buffer.sample(4), one_big_buffer(priorities, alpha=0.5, seed=2).sample(4))

    # Another handle's next items take a priority that was applied on one shard, a call later.
    other = copy.copy(buffer)
    buffer.update([6], 10_000)
    buffer.sample(1)
    rounds = record_rounds(monkeypatch)
    other.extend(numbered(range(7)))
    assert rounds == [("extend", [0, 1, 2])]
    buffer.update([0], 2_500)
    batch = buffer.sample(130, beta=1)
    np.testing.assert_allclose(batch.weights, np.where(batch.indices == 0, 1, 0.5))

    # A priority given to extend reaches every shard at once.
    buffer.extend(numbered([50]), 40_000)
    other.extend(numbered(range(7)))
    buffer.update([0], 2_500)
    batch = buffer.sample(130, beta=1)
    np.testing.assert_allclose(batch.weights, np.where(batch.indices == 0, 1, 0.25))


def test_update_respects_stamps_and_the_last_duplicate_wins(buffer):
    buffer.update(SLOTS, 1)
    draw, before = buffer.sample(20), contents(buffer)
    buffer.extend(numbered(range(40, 45)), 1)
    fresh = {index for index, number in contents(buffer).items() if number != before[index]}
    buffer.update(draw, np.zeros((20, 1)))
    assert len(fresh) == 5
    assert set(contents(buffer)) == fresh
    buffer.update(SLOTS, 0)
    buffer.update([[19, 3], [3, 19]], [[0, 1], [0, 1]])
    assert set(contents(buffer)) == {19}


def test_a_sample_takes_two_rounds_and_an_update_one(buffer, monkeypatch):
    buffer.sample(1)
    rounds = record_rounds(monkeypatch)
    buffer.update(buffer.sample(64), 1)
    assert rounds == [("weigh", [0, 1, 2]), ("draw", [0, 2]), ("update", [0, 2])]


def test_bad_input_raises_in_the_caller_and_changes_nothing(buffer, monkeypatch):
    items, twin = numbered([1, 2, 3]), copy.deepcopy(buffer)
    expected = twin.sample(64)
    rounds = record_rounds(monkeypatch)
    for error, message, call in [
        (ValueError, r"priorities\[2\] is -1", lambda: buffer.extend(items, [1, 1, -1])),
        (ValueError, r"priorities has shape \(2,\)", lambda: buffer.extend(items, [1, 1])),
        (
            ValueError,
            r'item\["number"\]\[2\] is 0.5',
            lambda: buffer.extend({**items, "number": [1, 2, 0.5]}),
        ),
        (ValueError, r'item\["obs"\] is missing', lambda: buffer.extend({"number": [1]})),
        (ValueError, "it must be", lambda: buffer.extend({**items, "number": [1, 2]})),
        (ValueError, r"priorities\[1\] is nan", lambda: buffer.update([0, 19], [5, np.nan])),
        (ValueError, "could overflow", lambda: buffer.update([0, 19], [5, 1e308])),
        (IndexError, r"indices\[1\] is 20", lambda: buffer.update([0, 20], 5)),
        (IndexError, r"indices\[1\] is -1", lambda: buffer.update([0, -1], 5)),
        (TypeError, "must be integers", lambda: buffer.update([0.0], 5)),
        (ValueError, "draw.stamps has shape", lambda: buffer.update(Draw([0, 1], None, [1]), 5)),
        (ValueError, "size is -1", lambda: buffer.sample(-1)),
        (ValueError, "beta is -1", lambda: buffer.sample(1, beta=-1)),
        (ValueError, "shards is 0", lambda: sharded(4, 0)),
        (ValueError, "shards is 5; it must be at most 4", lambda: sharded(4, 5)),
        (ValueError, "capacity is 2147483648", lambda: sharded(2**31, 4)),
        (ValueError, "alpha is -1", lambda: sharded(4, 2, alpha=-1)),
        (ValueError, "timeout is 0", lambda: sharded(4, 2, timeout=0)),
        (ValueError, "timeout is -1", lambda: sharded(4, 2, timeout=-1)),
        (TypeError, "timeout is '1'", lambda: sharded(4, 2, timeout="1")),
        (TypeError, "prioritized is 'no'", lambda: sharded(4, 2, prioritized="no")),
        (ValueError, "device is 'tpu'", lambda: sharded(4, 2, device="tpu")),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert rounds == []
    assert_same(buffer.sample(64), expected)


@pytest.mark.parametrize("later", [UNEVEN * np.where(SLOTS < 5, 8, 1), UNEVEN * (SLOTS > 7)])
def test_weights_match_the_real_chances_when_a_write_lands_between_the_rounds(buffer, monkeypatch, later):
    writes = [lambda other=copy.copy(buffer): other.update(SLOTS, later)]  # noqa: B008
    record_rounds(monkeypatch, lambda method: method == "draw" and writes and writes.pop()())
    batch = buffer.sample(20_000, beta=1)
    counts = np.bincount(batch.indices, minlength=20)
    assert not writes
    assert (counts > 0).tolist() == (later > 0).tolist()
    # A stratified draw's counts are within 2 of the expected ones, and a weight is inverse to its chance.
    assert np.abs(counts[batch.indices] * batch.weights - counts[counts > 0].min()).max() < 4


def test_the_first_accepted_item_fixes_the_fields_of_every_shard(monkeypatch):
    buffer = sharded(8, 2, dtypes={"reward": np.float32})
    rival, reader = copy.copy(buffer), copy.copy(buffer)
    with pytest.raises(ValueError, match="priorities"):
        buffer.extend({"reward": [1]}, -1)
    with pytest.raises(ValueError, match="dtypes names 'reward'"):
        buffer.extend({"other": [1]})
    buffer.extend({"reward": np.zeros(0)})
    assert buffer.sample(0).data is None

    # The rival's first items arrive after this handle has seen that there are no fields, but before its own.
    first = [lambda: rival.extend(Step([1, 1], np.ones((2, 2), np.int8))), lambda: None]
    record_rounds(monkeypatch, lambda method: method == "fix_fields" and first and first.pop()())
    with pytest.raises(ValueError, match=r"item\.obs\[0, 0\] is 0\.5"):
        buffer.extend(Step([2, 2], np.full((2, 2), 0.5)))
    buffer.extend(Step([2, 2], np.full((2, 2), 2.0)))
    expected = Step(np.float32([1, 1, 2, 2]), np.int8([[1, 1], [1, 1], [2, 2], [2, 2]]))
    data = reader.sample(4).data
    assert type(data) is Step
    assert_same(Step(np.sort(data.reward), np.sort(data.obs, 0)), expected)


def test_a_copy_repeats_the_stream_until_it_is_reseeded(ray, buffer):
    @ray.remote(num_cpus=0)
    def draws(handle):
        repeated = handle.sample(32, stratified=False)
        handle.reseed(5)
        return repeated, handle.sample(32)

    buffer.sample(3)
    repeated, reseeded = ray.get(draws.remote(buffer))
    assert_same(repeated, buffer.sample(32, stratified=False))
    assert_same_draw(reseeded, one_big_buffer(UNEVEN, seed=5, **PLAIN).sample(32))


def test_tasks_and_threads_extend_while_the_learner_samples(ray):
    buffer = sharded(3000, 3)
    buffer.extend(numbered([0]))

    def write(handle, first):
        for start in range(first, first + 200, 20):
            handle.extend(numbered(range(start, start + 20)))

    tasks = [ray.remote(num_cpus=0)(write).remote(buffer, first) for first in (1, 201)]
    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(write, buffer, first) for first in (401, 601)]
        while ray.wait(tasks, num_returns=2, timeout=0.02)[1] or not all(thread.done() for thread in threads):
            batch = buffer.sample(64)
            assert_whole(batch)
            buffer.update(batch, 1)
    assert ray.get(tasks) == [thread.result() for thread in threads]
    assert sorted(contents(buffer, 2).values()) == list(range(801))


def test_short_lived_copies_fill_all_shards(buffer):
    buffer.update(SLOTS, 0)
    for number in range(60):
        copy.copy(buffer).extend(numbered([number]), 1)
    assert {index // 7 for index in contents(buffer)} == {0, 1, 2}


def test_to_gives_a_handle_whose_batches_are_on_that_device(buffer, device):
    moved = buffer.to(device)
    batch = moved.sample((2, 8))
    assert type(batch.data["number"]).__module__.startswith("cupy" if device == "cuda" else "numpy")
    assert_same(batch, buffer.sample((2, 8)))
    moved.update(batch, batch.weights * 0)
    assert not set(contents(buffer)) & set(host(batch.indices).ravel().tolist())


@pytest.mark.needs("torch", "jax")
def test_torch_items_in_and_jax_batches_out():
    import jax
    import torch

    buffer = sharded(4, 1, framework="jax")
    with pytest.raises(TypeError, match="Only NumPy"):
        buffer.extend({"obs": np.array(["text"])})
    obs = torch.arange(4, dtype=torch.bfloat16).requires_grad_()
    buffer.extend({"obs": obs}, obs * 0 + 1)
    batch = buffer.sample(4, stratified=True)
    assert jax.jit(lambda batch: batch.data["obs"] * batch.weights)(batch).tolist() == [0, 1, 2, 3]
    buffer.update(batch, jax.numpy.array([0, 0, 1e9, 0]))
    assert buffer.sample(4).indices.tolist() == [2] * 4
    with pytest.raises(ValueError, match="without x64"):
        sharded(4, 1, framework="jax").extend({"time": np.array([2**31])})


def test_uniform_draws_are_those_of_one_big_buffer(tmp_path, monkeypatch):
    buffer = sharded(20, 3, normalize="buffer", prioritized=False, seed=3)
    assert "shards=3, prioritized=False, device" in repr(buffer)
    with pytest.raises(ValueError, match="nothing to draw"):
        buffer.sample(1)
    buffer.extend(numbered(range(4)))
    assert contents(buffer) == {0: 0, 1: 3, 7: 1, 14: 2}
    assert fits(copy.copy(buffer).sample(8000).indices, np.isin(SLOTS, [0, 1, 7, 14]))
    buffer.extend(numbered(range(4, 30)))
    with monkeypatch.context() as patch:
        rounds = record_rounds(patch)
        for what, call in [
            ("A priority", lambda: buffer.extend(numbered([1]), 1)),
            ("update", lambda: buffer.update([0], 1)),
            ("stratified=True", lambda: buffer.sample(1, stratified=True)),
        ]:
            with pytest.raises(ValueError, match=f"{what} needs priorities"):
                call()
        assert rounds == []
    save(buffer, tmp_path / "replay")
    for each in (load(tmp_path / "replay"), copy.deepcopy(buffer)):
        oracle = one_big_buffer(SLOTS, prioritized=False, seed=3)
        for size in (64, (3, 5), (), 0, 1):
            batch = each.sample(size)
            assert_same_draw(batch, oracle.sample(size))
            assert_whole(batch)
        assert sorted(contents(each).values()) == list(range(10, 30))


def test_a_frozen_shard_is_named_after_the_timeout(ray, tmp_path):
    buffer = sharded(6, 2, timeout=60, seed=0)
    buffer.extend(numbered(range(6)))
    save(buffer, tmp_path / "replay")
    assert load(tmp_path / "replay")._actors.timeout == copy.deepcopy(buffer)._actors.timeout == 60
    process = ray.get(buffer._actors.handles[1].__ray_call__.remote(lambda shard: os.getpid()))
    expected = copy.copy(buffer).sample(6).indices
    buffer._actors.timeout = 0.05
    calls = [
        lambda: buffer.sample(1),
        lambda: len(buffer),
        lambda: buffer.update([5], 1),
        lambda: buffer.extend(numbered([6, 7])),
    ]
    os.kill(process, signal.SIGSTOP)
    try:
        for call in calls[2:3] + calls:
            # On a busy machine shard 0 can be late too, and only the update does not wait for it.
            with pytest.raises(TimeoutError, match=f"Shard {1 if call is calls[2] else '.'} of 2 did not"):
                call()
    finally:
        os.kill(process, signal.SIGCONT)
    buffer._actors.timeout = 60
    assert_same(buffer.sample(6).indices, expected)
    assert sorted(contents(buffer).values()) == list(range(2, 8))


def stopped_at(line, call):
    def writing(frame):
        return frame.f_locals.get("method") in ("extend", "update")

    return interrupted(call, line, ("ray/_handle.py", "ray/_actors.py"), writing) is not None


def test_an_interrupt_at_any_line_leaves_the_old_buffer_or_the_new(ray):
    buffer = sharded(6, 2, **PLAIN, seed=0)
    settings = {"dtypes": [], "prioritized": True, **PLAIN}

    def priorities(handle):
        batch = copy.copy(handle).sample(36, beta=1)
        return dict(zip(batch.data["number"].tolist(), (1 / batch.weights).round().tolist(), strict=True))

    for line in itertools.count():  # The first items, which also fix the fields.
        handle = copy.copy(buffer)
        handle._actors.call_all("create", 3, settings)
        stopped = stopped_at(line, partial(handle.extend, numbered([0, 1, 2])))
        assert (len(handle), handle.sample(0).data is None) in [(0, True), (3, False)]
        handle.extend(numbered(range(3, 9 - len(handle))))
        assert len(handle) == 6  # Only if the handle's turn agrees with what the shards got.
        if not stopped:
            break
    assert line > 50
    for line in itertools.count():
        handle.update([0, 5], 1)
        stopped = stopped_at(line, partial(handle.update, [0, 5], 3))
        assert sorted(priorities(handle).values()) in ([1] * 6, [1, 1, 1, 1, 3, 3])
        if not stopped:
            break
    for line in itertools.count():
        position = handle._stream.state()["counter"]
        stopped = stopped_at(line, partial(handle.sample, 4))
        assert handle._stream.state()["counter"] in (position, position + 4)
        if not stopped:
            break
    assert_whole(handle.sample(4))


def test_a_forked_child_is_refused(buffer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python and JAX both warn against forking among threads.
        child = os.fork()
    if not child:
        try:
            buffer.sample(1)
        except RuntimeError as error:
            os._exit(7 if "forked child" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_the_manual_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    namespace = {"__name__": "manual"}
    for block in blocks:
        exec(block, namespace)
    assert len(namespace["resumed"]) == len(namespace["buffer"]) > 0
