import collections
import dataclasses
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import PrioritizedSampler, ReplayBuffer
from arraysample._buffers.store import Store
from arraysample._nesting.containers import map_leaves
from tests.support.helpers import assert_same, host, refused

Pose = collections.namedtuple("Pose", "x y")


@dataclasses.dataclass(frozen=True)
class Extra:
    flag: object
    pair: object


def nested(numbers):
    """One item for a number, and a batch for an array of them."""
    n = np.asarray(numbers)
    return {
        "image": (n[..., None, None] + np.arange(35).reshape(5, 7)).astype(np.uint8),
        "pose": Pose(n * np.float64(0.5), (n[..., None] * [1, 2, 3]).astype(np.float16)),
        3: Extra(n % 2 == 0, [n + 1j, (n.astype(np.int16),)]),
        "nothing": np.zeros((*n.shape, 0), np.float32),
    }


@given(st.integers(1, 12), st.lists(st.none() | st.integers(0, 30), min_size=1, max_size=8))
def test_the_ring_holds_the_latest_items(device, capacity, calls):
    buffer, slots, added = ReplayBuffer(capacity, device=device, seed=0), {}, 0
    for count in [*calls, None]:
        numbers = added + np.arange(1 if count is None else count)
        if count is None:
            buffer.add(nested(added))
        else:
            buffer.extend(nested(numbers))
        slots.update({number % capacity: number for number in numbers})
        added += len(numbers)
    held = np.array([slots[slot] for slot in range(len(slots))])
    assert len(buffer) == buffer.num_drawable == len(held)
    assert_same(buffer[:], nested(held))
    assert_same(buffer[0], map_leaves(np.asarray, nested(held[0]), "item"))
    batch = buffer.sample((2, 3))
    assert_same(batch.data, nested(held[host(batch.indices)]))
    assert batch.data["image"].flags.c_contiguous


def test_every_field_size_is_gathered_whole(device):
    rng = np.random.default_rng(0)
    items = {
        size: rng.integers(0, 256, (100, size), np.uint8)
        for size in [*range(1, 36), 63, 64, 65, 128, 129, 999]
    }
    buffer = ReplayBuffer(100, device=device)
    buffer.extend(items)
    indices = rng.integers(0, 100, 77)
    assert_same(buffer[indices], {size: values[indices] for size, values in items.items()})


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_a_buffer_draws_as_a_sampler_does(device, normalize):
    rng = np.random.default_rng(0)
    buffer = ReplayBuffer(400, normalize=normalize, device=device, seed=1)
    sampler = PrioritizedSampler(400, normalize=normalize, seed=1)
    added = 0
    for count, given_priorities in [
        (1, True),
        (300, True),
        (7, False),
        (900, True),
        (1, False),
        (399, False),
    ]:
        priorities = rng.random(count) * 5 if given_priorities else None
        buffer.extend(np.zeros(count), priorities)
        sampler.add((added + np.arange(count)) % 400, priorities)
        added += count
        batch, draw = buffer.sample(32), sampler.sample(32)
        assert_same([batch.indices, batch.stamps], [draw.indices, draw.stamps])
        np.testing.assert_allclose(host(batch.weights), draw.weights, 1e-6)
        errors = rng.random((32, 1))
        buffer.update(batch, errors)
        sampler.update(draw, errors)
    assert_same(buffer.probabilities(range(400)), sampler.probabilities(range(400)))


def test_an_overwritten_item_keeps_its_priority(device):
    buffer = ReplayBuffer(2, alpha=1, eps=0, device=device)
    buffer.add(10)
    batch = buffer.sample(1)
    buffer.add(11, priority=1)
    buffer.add(12, priority=3)
    buffer.update(batch, [100])
    assert host(buffer.probabilities([0, 1])).tolist() == [0.75, 0.25]


GOOD = {"obs": np.zeros(2, np.float32), "reward": 0, "pixel": np.uint8(1), "done": False, "more": {"a": 1.0}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": 0.5}, r'item\["reward"\] is 0.5.*dtypes='),
        ({"reward": np.nan}, "reward"),
        ({"reward": 2**63}, "reward"),
        ({"reward": 2**70}, "reward"),
        ({"reward": "1"}, "reward"),
        ({"reward": None}, "reward"),
        ({"reward": [1]}, "reward.*shape"),
        ({"reward": {"a": 1}}, "reward"),
        ({"pixel": 300}, "pixel"),
        ({"pixel": np.int64(-1)}, "pixel"),
        ({"done": 2}, "done"),
        ({"obs": [0, 1e300]}, r'item\["obs"\]\[1\]'),
        ({"obs": [0, 1j]}, "obs"),
        ({"obs": 1.0}, "obs.*shape"),
        ({"obs": np.zeros((1, 2), np.float32)}, "obs.*shape"),
        ({"other": 1}, r'item\["other"\] is new'),
        ({"more": {}}, r'item\["more"\]\["a"\] is missing'),
        ({"more": 1.0}, "more"),
    ],
)
def test_a_refused_item_changes_nothing(device, change, message):
    buffer = ReplayBuffer(1, device=device)
    buffer.add(GOOD)
    before = buffer.state_dict()
    with pytest.raises(ValueError, match=message):
        buffer.add({**GOOD, "obs": np.ones(2, np.float32), **change}, priority=7)
    assert_same(buffer.state_dict(), before)


def test_values_that_survive_are_taken(device):
    buffer = ReplayBuffer(4, dtypes={"a": np.float16, "reward": "float32"}, device=device)
    buffer.add(GOOD)
    buffer.add({"more": {"a": 3}, "done": 1, "pixel": 255.0, "reward": 0.1, "obs": [0.1, np.inf]})
    buffer.add({**GOOD, "obs": np.arange(4, dtype=">f4")[::-2], "reward": True, "more": {"a": np.float64(2)}})
    assert_same(
        buffer[[1, 2]],
        {
            "obs": np.array([[0.1, np.inf], [3, 1]], np.float32),
            "reward": np.array([0.1, 1], np.float32),
            "pixel": np.array([255, 1], np.uint8),
            "done": np.array([True, False]),
            "more": {"a": np.array([3, 2], np.float16)},
        },
    )
    with pytest.raises(ValueError, match="70000"):
        buffer.add({**GOOD, "more": {"a": 70_000.0}})


def test_a_refused_first_item_fixes_nothing(device):
    buffer = ReplayBuffer(4, dtypes={"x": np.int8}, device=device)
    for call, error, message in [
        (lambda: buffer.add({"y": 1}), ValueError, "dtypes names 'x'"),
        (lambda: buffer.add({"x": [1, 2]}, priority=-1), ValueError, "priorities"),
        (lambda: buffer.add({"x": [1, 2]}, priority=[1, 2]), ValueError, "priorities"),
        (lambda: buffer.add({"x": [0.5]}), ValueError, "survive"),
        (lambda: buffer.add({"x": 1, "y": object()}), TypeError, "object"),
        (lambda: buffer.add({"x": 1, object(): 1}), TypeError, "key"),
        (lambda: buffer.extend({"x": 1}), ValueError, "batch axis"),
        (lambda: buffer.extend({"x": [1, 2], "y": [1]}), ValueError, "shape"),
        (lambda: buffer.sample(1), ValueError, "empty"),
        (lambda: buffer[0], IndexError, "no items"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert buffer.sample(0).indices.shape == (0,)
    buffer.add({"x": 1})
    assert_same(buffer[:], {"x": np.ones(1, np.int8)})
    with refused(buffer, IndexError):
        buffer[1]


def test_an_item_that_contains_itself():
    item = {}
    item["self"] = item
    with pytest.raises(ValueError, match="64"):
        ReplayBuffer(2).add(item)


def test_text_and_dates_are_not_truncated():
    buffer = ReplayBuffer(4)
    buffer.add({"name": np.str_("abc"), "day": np.datetime64("2020-01-01")})
    buffer.add({"name": "d", "day": np.datetime64("NaT", "D")})
    with pytest.raises(ValueError, match="name"):
        buffer.add({"name": "long", "day": np.datetime64("2020-01-01")})
    assert buffer.to("cpu")[:]["name"].tolist() == ["abc", "d"]


def test_actors_add_while_a_learner_draws_and_updates():
    buffer = ReplayBuffer(64, alpha=1, eps=0, seed=0)
    stop, failures = threading.Event(), []

    def act(first):
        try:
            for number in range(first, 10**9, 3):
                if stop.is_set():
                    return
                # Large enough that the kernel lets go of the GIL.
                count = 40 if number % 50 == 0 else 1
                rows = {"id": np.full(count, number), "row": np.full((count, 16_384), number)}
                buffer.extend(rows, priorities=1)
        except Exception as error:
            failures.append(error)

    buffer.add({"id": 0, "row": np.zeros(16_384, int)})
    actors = [threading.Thread(target=act, args=(first,)) for first in (1, 2, 3)]
    for actor in actors:
        actor.start()
    try:
        for _ in range(60):
            batch = buffer.sample(40)
            assert np.all(batch.data["row"] == batch.data["id"][:, None])
            buffer.update(batch, batch.data["id"] + 2)
            state = buffer.state_dict()
            assert np.all((state["masses"] == 1) | (state["masses"] == state["field_0"] + 2))
    finally:
        stop.set()
        for actor in actors:
            actor.join()
    assert not failures
    assert buffer[:]["id"].max() > 64


def test_large_integers_in_lists_are_exact(device):
    hashes = [2**63 + 12345, 2**60 + 1]
    buffer = ReplayBuffer(8, device=device)
    buffer.extend({"hash": hashes, "id": [1, 2]})
    buffer.extend({"hash": [np.uint64(hashes[0]), 5], "id": [2**60 + 1, 0.0]})
    assert host(buffer[:]["hash"]).tolist() == [*hashes, hashes[0], 5]
    assert host(buffer[:]["id"]).tolist() == [1, 2, 2**60 + 1, 0]
    for change in ({"id": [2**60 + 1, 0.5]}, {"hash": [2**63 + 1, -1]}):
        with pytest.raises(ValueError, match="survive"):
            buffer.extend({"hash": [0, 0], "id": [0, 0], **change})


def test_a_first_batch_with_unstacked_lists(device):
    rows = [np.full(3, number) for number in range(3)]
    buffer = ReplayBuffer(8, device=device)
    for items in ({"obs": rows}, {"obs": rows, "reward": [0, 1, 2]}, [{"obs": row} for row in rows]):
        with pytest.raises(ValueError, match="Stack them"):
            buffer.extend(items)
    buffer.extend({"pair": rows[:2], "reward": [0, 1, 2]})  # Only as structure does this list fit.
    assert_same(buffer[2]["pair"], [np.array(0), np.array(1)])


def test_nothing_is_dropped_silently():
    buffer = ReplayBuffer(4)
    buffer.add({"obs": [1, 2], "state": (), "day": np.datetime64("2020-01-01", "ns")})
    good = {"obs": [1, 2], "state": (), "day": np.datetime64("2021-01-01")}
    for change, error in [
        ({"state": np.ones(3)}, ValueError),
        ({"day": np.datetime64("9999-12-31")}, ValueError),
        ({"obs": [1, np.ma.masked]}, TypeError),
    ]:
        with pytest.raises(error, match=next(iter(change))):
            buffer.add({**good, **change})
    buffer.add(good)
    with pytest.raises(TypeError, match="one axis"):
        buffer[1, 0]
    with pytest.raises(TypeError, match="length"):
        ReplayBuffer(4, dtypes={"name": str}).add({"name": "hello"})


def test_an_interrupt_just_after_the_first_write_keeps_the_items(monkeypatch):
    append = Store.append

    def interrupted(*arguments):
        append(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Store, "append", interrupted)
    buffer = ReplayBuffer(4)
    with pytest.raises(KeyboardInterrupt):
        buffer.extend([5, 6])
    assert buffer.to("cpu")[:].tolist() == [5, 6]


def test_a_state_loaded_during_the_first_add():
    buffer, states = ReplayBuffer(2), [ReplayBuffer(1000).state_dict()]

    class Loading:
        def __array__(self, dtype=None, copy=None):
            while states:
                buffer.load_state_dict(states.pop())
            return np.array(7)

    buffer.add(Loading())
    buffer.extend(np.arange(999))
    assert buffer[:].tolist() == [7, *range(999)]


def test_a_list_of_items_is_pointed_to_collate():
    buffer = ReplayBuffer(4)
    buffer.add({"a": 1})
    with pytest.raises(ValueError, match="Stack a list of items with collate"):
        buffer.extend([{"a": 2}, {"a": 3}])
    assert len(buffer) == 1
