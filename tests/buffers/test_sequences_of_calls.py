"""Random sequences of every call, against a model and against a twin on the CPU.

The buffer under test gets its values in any layout and dtype, from the host or its device. The twin gets
clean arrays, and a trajectory's steps one at a time. Their states must agree bit for bit, stamps included.
"""

import copy
import pickle
import re

import numpy as np
import pytest

from arraysample import Padded, ReplayBuffer, TrajectoryBuffer, attach
from arraysample._buffers import host_stager, pieces
from arraysample._nesting.containers import map_leaves
from tests.buffers.model import Model
from tests.support.cuda import assert_same_bits, on_gpu
from tests.support.helpers import assert_same, fields_of, host

NAMES = "abc"
EPS = 0.01
WIDTHS = (2, 301, 20_001)  # Of field "c": small, in the bank of wide fields, and read in place by the pair.


def varying_values(n):
    """Text, and tokens of which a label has up to four."""
    lengths = n[..., None] % 5
    mask = np.arange(lengths.max(initial=0)) < lengths
    tokens = Padded((n[..., None] + np.arange(mask.shape[-1])).astype(np.int32) * mask, mask)
    return {
        "text": np.vectorize(lambda one: "é\0" * (one % 7) + str(one or ""), [object])(n).tolist(),
        "tokens": tokens,
    }


def values_of(name, labels, kind):
    """A field's values for labels of any shape. The label 0 gives zeros."""
    n, (width, varies) = np.asarray(labels, np.int64), kind
    if name == "a":
        return varying_values(n) if varies else n
    if name == "b":
        return {
            "odd": np.asarray(n % 2 == 1),
            "floats": np.float32(n[..., None, None] * [[1, 2, 3], [4, 5, 6]]),
        }
    return (n[..., None] * np.arange(1, width + 1)).astype(np.int16)


def disguised(rng, array, device):
    """The same values, as a user might hold them."""
    if isinstance(array, str):
        return array
    if rng.random() < 0.3:
        array = array.astype(np.float64)
    if device == "cuda" and rng.random() < 0.5:
        return on_gpu(np.stack([array] * 2, -1))[..., 0] if rng.random() < 0.3 else on_gpu(array)
    way = rng.integers(8) if array.ndim else rng.choice([0, 7])
    if way == 0 and 0 < array.size < 100:
        return array.tolist()
    if way == 1:
        return np.asfortranarray(array)
    if way == 2:
        return np.repeat(array, 2, 0)[::2]
    if way == 3:
        return np.repeat(array, 2, -1)[..., ::2]
    return array[::-1].copy()[::-1] if way == 4 else array


def as_lists(data, mask):
    return data[mask] if mask.ndim == 1 else list(map(as_lists, data, mask))


def random_settings(rng):
    def some_names():
        return [name for name in NAMES if rng.random() < 0.4]

    has_final = rng.random() < 0.75
    settings = {
        "num_envs": int(rng.integers(1, 4)),
        "windows": {name: rng.integers(-3, 4, rng.integers(1, 4)).tolist() for name in some_names()},
        "period": int(rng.choice([1, 1, 2, 3])),
        "n_step": int(rng.choice([1, 1, 2, 3])),
        "next_fields": some_names() if has_final else [],
        "autoreset": [None, "next_step"][rng.integers(2)] if has_final else "same_step",
        "batch_first": bool(rng.integers(2)),
        "fill": str(rng.choice(["edge", "zero", "skip"])),
        "future_fields": some_names() if has_final else [],
    }
    windows, n_step = settings["windows"], settings["n_step"]
    reach = [0, n_step - 1, bool(settings["future_fields"]), *(o for w in windows.values() for o in w)]
    reach += [n_step + max(windows.get(name, [0])) for name in settings["next_fields"]]
    return max(reach) - min(reach) + 2 + int(rng.choice([0, 1, 6])), settings


class Run:
    def __init__(self, cls, device, seed, varies=False, folder=None):
        self.rng = rng = np.random.default_rng(seed)
        self.device, self.in_episodes = device, cls is TrajectoryBuffer
        self.folder = folder
        self.kind, self.prioritized, self.alpha = (WIDTHS[seed % 3], varies), seed % 4 > 0, 0.7
        rows, settings = random_settings(rng) if self.in_episodes else (int(rng.integers(1, 20)), {})
        self.model = Model(rows, **settings)
        settings |= {
            "dtypes": {
                "tokens" if varies else "a": np.int32 if varies else np.int64,
                "odd": bool,
                "floats": np.float32,
                "c": np.int16,
            },
            "prioritized": self.prioritized,
            "alpha": self.alpha,
            "eps": EPS,
            "normalize": str(rng.choice(["batch", "buffer"])),
            "seed": seed,
        }
        if varies:
            settings |= {"ragged": ["tokens"], "compress": ["a", "c"][seed % 2 :]}
        capacity = rows * self.model.num_envs
        self.buffer, self.twin = (
            cls(capacity, **settings, device=device, folder=folder),
            cls(capacity, **settings),
        )
        self.last_label, self.draws = 0, []

    def new_labels(self, shape, names=NAMES):
        labels = self.last_label + 1 + np.arange(len(names) * np.prod(shape, dtype=int))
        self.last_label += len(labels)
        return dict(zip(names, labels.reshape(len(names), *shape), strict=True))

    def some_names(self):
        return self.rng.permutation(list(NAMES))[: self.rng.integers(1, 4)].tolist()

    def some_envs(self):
        """Return `env_ids`, and the environments that it stands for."""
        count = self.model.num_envs
        chosen = self.rng.permutation(count)[: self.rng.integers(count + 1)]
        return (None, range(count)) if self.rng.random() < 0.5 else (chosen, chosen)

    def clean(self, labels, at=()):
        return labels and {name: values_of(name, own[at], self.kind) for name, own in labels.items()}

    def given(self, values):
        if self.kind[1] and isinstance(values, dict) and "a" in values and self.rng.integers(2):
            values = values | {"a": values["a"] | {"tokens": as_lists(*values["a"]["tokens"])}}
        return map_leaves(lambda array: disguised(self.rng, array, self.device), values, "values")

    def placed(self, integers):
        on_device = integers is not None and self.device == "cuda" and self.rng.random() < 0.5
        return on_gpu(integers) if on_device else integers

    def store(self):
        times = () if self.rng.random() < 0.5 else (int(self.rng.integers(2 * self.model.rows + 2)),)
        (self.store_steps if self.in_episodes else self.store_items)(times, "extend" if times else "add")

    def store_items(self, times, method):
        labels = self.new_labels(times)
        priorities = (
            np.asarray(3 * self.rng.random(times)) if self.prioritized and self.rng.integers(2) else None
        )
        getattr(self.buffer, method)(self.given(self.clean(labels)), priorities)
        getattr(self.twin, method)(self.clean(labels), priorities)
        for at in np.ndindex(times):
            self.model.add(0, picked(labels, at), priority=None if priorities is None else priorities[at])
        given = [self.model.top] if priorities is None else priorities.flat
        self.model.top = max([self.model.top, *given])

    def store_steps(self, times, method):
        (env_ids, envs), model, rng = self.some_envs(), self.model, self.rng
        shape = (*times, len(envs))
        labels, done = self.new_labels(shape), rng.random(shape) < rng.choice([0, 0.2, 0.7])
        final = self.new_labels(shape, self.some_names()) if model.has_final and rng.integers(3) else None
        priorities = 5 * rng.random(shape) if self.prioritized and rng.integers(2) else None
        joins = []  # Each label that has to be the `final` before it.
        for column, env in enumerate(envs):
            before = model.open[env].final
            for at in [(*time, column) for time in np.ndindex(times)]:
                for name, label in (before or {}).items():
                    labels[name][at] = label
                    joins.append((name, at))
                before = None if done[at] or not final else picked(final, at)

        def store():
            values = self.given(self.clean(labels)), self.given(done), self.placed(env_ids)
            given = None if priorities is None else self.given(priorities)
            getattr(self.buffer, method)(*values, final and self.given(self.clean(final)), priorities=given)
            self.buffer.check()

        rows = np.prod(times, dtype=int) + done.reshape(-1, len(envs) or 1).sum(0) * bool(final)
        refusal = None
        if len(envs) and rows.max() > model.rows and rows.sum() <= self.twin.capacity:
            refusal = "write over its own"
        elif done.any() and not final and model.autoreset is None:
            refusal = 'final=.*"next_step".*"same_step"'
        elif joins and rng.random() < 0.1:
            name, at = joins[rng.integers(len(joins))]
            labels[name][at], refusal = labels[name][at] + 1, "end_episodes"
        if refusal:
            with pytest.raises(ValueError, match=refusal):
                store()
            return
        store()
        for time in np.ndindex(times):
            own = None if priorities is None else priorities[time]
            self.twin.add(
                self.clean(labels, time), done[time], env_ids, self.clean(final, time), priorities=own
            )
            for column, env in enumerate(envs):
                at = (*time, column)
                model.add(
                    env,
                    picked(labels, at),
                    done[at],
                    final and picked(final, at),
                    (own is not None and own[column]) or None,
                )
            model.drawable()

    def end_episodes(self):
        if self.in_episodes:
            env_ids, envs = self.some_envs()
            self.buffer.end_episodes(self.placed(env_ids))
            self.twin.end_episodes(env_ids)
            for env in envs:
                self.model.end_episode(env)

    def sample(self):
        drawable = self.model.drawable()
        if not drawable:
            return
        shape = [(5,), (2, 3), ()][self.rng.choice([0, 0, 1, 2])]
        replace = shape == () or shape[-1] > len(drawable) or bool(self.rng.integers(3))
        batch, twins = (each.sample(shape, replace=replace) for each in (self.buffer, self.twin))
        rows = self.check_batch(batch, twins, shape)
        assert replace or all(len(set(row)) == len(row) for row in twins.indices.reshape(-1, shape[-1]))
        masses = self.masses(rows)
        least = min(
            self.masses(drawable.values()) if self.twin.state_dict()["normalize"] == "buffer" else masses
        )
        np.testing.assert_allclose(host(batch.weights), ((least / masses) ** 0.4).reshape(shape), 1e-6)

    def check_batch(self, batch, twins, shape):
        drawable = self.model.drawable()
        assert_same({**fields_of(batch), "weights": None}, {**fields_of(twins), "weights": None})
        rows = [drawable[slot] for slot in twins.indices.flat]
        assert_same(twins.data, self.windows(rows, shape, NAMES, lambda row: 0))
        if self.in_episodes:
            self.check_episodes(twins, rows, shape)
        self.draws.append((batch, twins, rows))
        return rows

    def gather(self):
        drawable = self.model.drawable()
        if drawable:
            slots = self.rng.choice(list(drawable), (2, 2))
            batch = self.buffer.gather(self.placed(slots))
            self.check_batch(batch, self.twin.gather(slots), slots.shape)
            assert (host(batch.indices) == slots).all() and (host(batch.weights) == 1).all()
        for slot in sorted(set(range(self.twin.capacity + 1)) - set(drawable))[:1]:
            with pytest.raises(IndexError, match=f"is {slot}"):
                self.buffer.gather([slot])

    def newest(self):
        drawable, count = self.model.drawable(), int(self.rng.integers(9))
        slots = host(self.buffer.newest(count)).tolist()
        rows, ages = [drawable[slot] for slot in slots], sorted(row.entered for row in drawable.values())
        assert [row.entered for row in rows] == ages[max(len(ages) - count, 0) :]
        for env in range(self.model.num_envs):
            times = [row.time for row in rows if row.env == env]
            assert (
                times
                == sorted(row.time for row in drawable.values() if row.env == env)[::-1][: len(times)][::-1]
            )

    def epoch(self):
        waiting, sizes = set(self.model.drawable().values()), []
        for batch, twins in zip(self.buffer.epoch(3), self.twin.epoch(3), strict=True):
            for row in self.check_batch(batch, twins, twins.indices.shape):
                waiting.remove(row)
            sizes.append(len(twins.indices))
            [self.remove, self.store, self.update][self.rng.integers(3)]()
        assert not waiting & set(self.model.drawable().values()) and set(sizes[:-1]) <= {3}

    def remove(self):
        target, twins, rows, _ = self.target()
        self.buffer.remove(target)
        self.twin.remove(twins)
        for row in filter(None, rows):
            row.removed = True

    def write_windows(self):
        if not (self.in_episodes and self.draws):
            return
        (batch, twins, rows), model, names = self.draws[-1], self.model, self.some_names()
        shape, drawable = twins.indices.shape, set(model.drawable().values())
        lines = {
            name: self.new_labels((len(rows), len(model.windows.get(name, [0]))), [name])[name]
            for name in names
        }
        values = self.clean({name: self.arranged(name, own, shape) for name, own in lines.items()})
        self.buffer.write(batch, self.given(values), windows=True)
        self.twin.write(twins, values, windows=True)
        for name in names:
            for row, line in zip(rows, lines[name], strict=True):
                for offset, label in zip(model.windows.get(name, [0]), line, strict=True):
                    if row in drawable and 0 <= row.position + offset < row.episode.length:
                        row.episode.rows[row.position + offset].labels[name] = label

    def masses(self, rows):
        return np.array([(row.priority + EPS) ** self.alpha if self.prioritized else 1 for row in rows])

    def arranged(self, name, lines, shape):
        """Put one list for each drawn step in the shape of a batch's field."""
        array = np.reshape(lines, (*shape, -1))
        if name not in self.model.windows:
            return array[..., 0]
        return array if self.model.batch_first else np.moveaxis(array, -1, 0)

    def windows(self, rows, shape, names, shift):
        lines = {name: [self.model.labels(row, name, shift(row)) for row in rows] for name in names}
        labels = {name: [[label or 0 for label in line] for line in lines[name]] for name in names}
        return {name: values_of(name, self.arranged(name, labels[name], shape), self.kind) for name in names}

    def check_episodes(self, batch, rows, shape):
        model = self.model
        assert_same(batch.steps, np.reshape([model.steps(row) for row in rows], shape))
        assert_same(batch.next, self.windows(rows, shape, model.next_fields, model.steps))
        assert sorted(batch.masks) == sorted(model.windows)
        for name, mask in batch.masks.items():
            assert_same(mask, self.arranged(name, [model.mask(row, name) for row in rows], shape))
            assert mask.flags.c_contiguous
        assert list(batch.future) == list(model.future_fields)
        names = [name for name in model.future_fields if name != "a" or not self.kind[1]]
        for at, row in zip(np.ndindex(shape), rows if names else (), strict=False):
            got = map_leaves(
                lambda array, at=at: array[at].tobytes(), {n: batch.future[n] for n in names}, "future"
            )
            later = [self.items([row], (), names) for row in row.episode.rows[row.position + 1 :]]
            assert got in map_leaves(np.ndarray.tobytes, later, "later")

    def items(self, rows, shape, names=NAMES):
        labels = {name: np.reshape([row.labels[name] for row in rows], shape) for name in names}
        return {name: values_of(name, own, self.kind) for name, own in labels.items()}

    def target(self):
        """Return a draw of any age, or else written slots: for the buffer, for the twin, and as rows."""
        if self.draws and self.rng.random() < 0.6:
            batch, twins, rows = self.draws[self.rng.integers(max(len(self.draws) - 3, 0), len(self.draws))]
            drawable = set(self.model.drawable().values())
            return batch, twins, [row if row in drawable else None for row in rows], twins.indices.shape
        held = self.model.held()
        slots = self.rng.choice(list(held), (2, 3)) if held else np.zeros((0, 3), np.int64)
        return self.placed(slots), slots, [held[slot] for slot in slots.flat], slots.shape

    def update(self):
        if self.prioritized:
            target, twins, rows, shape = self.target()
            priorities = np.asarray(4 * self.rng.random(shape))
            self.buffer.update(target, self.given(priorities))
            self.twin.update(twins, priorities)
            self.model.update(rows, priorities.flat)

    def write(self):
        if self.twin[:] is not None:
            target, twins, rows, shape = self.target()
            labels = self.new_labels(shape, self.some_names())
            self.buffer.write(target, self.given(self.clean(labels)))
            self.twin.write(twins, self.clean(labels))
            for at, row in zip(np.ndindex(shape), rows, strict=True):
                if row:
                    row.labels.update(picked(labels, at))

    def read(self):
        if held := self.model.held():
            part, names = (
                slice(*self.rng.integers(-9, 9, 2).tolist(), self.rng.choice([1, -2])),
                self.some_names(),
            )
            rows, slots = list(held.values())[part], self.rng.choice(list(held), 4)
            assert_same(self.buffer[part], self.items(rows, len(rows)))
            assert_same(
                self.buffer.get(self.placed(slots), names), self.items([*map(held.get, slots)], 4, names)
            )
        for slot in sorted(set(range(self.twin.capacity)) - set(held))[:1]:
            with pytest.raises(IndexError, match=f"is {slot}"):
                self.buffer[[slot]]

    def tune(self):
        if self.prioritized and self.rng.integers(2):
            self.buffer.alpha = self.twin.alpha = self.alpha = self.rng.uniform(0.2, 2)
        elif self.prioritized:
            self.buffer.max_priority = self.twin.max_priority = self.model.top = 3 * self.rng.random()

    def clear(self):
        for each in (self.buffer, self.twin, self.model):
            each.clear()

    def reload(self):
        way = self.rng.integers(3)
        if self.folder:
            self.buffer = attach(self.folder) if way else self.buffer
        elif way == 0:
            state, self.buffer = self.buffer.state_dict(), type(self.buffer)(1, device=self.device)
            self.buffer.load_state_dict(state)
        else:
            self.buffer = copy.deepcopy(self.buffer) if way == 1 else pickle.loads(pickle.dumps(self.buffer))

    def check(self):
        buffer, held, drawable = self.buffer, self.model.held(), self.model.drawable()
        assert_same_bits(state_of(buffer, list(held)), state_of(self.twin, list(held)))
        assert (len(buffer), buffer.num_drawable) == (len(held), len(drawable))
        if held:
            assert_same_bits(self.twin[:], self.items(held.values(), len(held)))
        slots, expected = np.arange(buffer.capacity), np.zeros(buffer.capacity)
        expected[list(drawable)] = self.masses(drawable.values())
        np.testing.assert_allclose(host(buffer.probabilities(slots)), expected / (expected.sum() or 1), 1e-9)
        if self.prioritized:
            expected[list(drawable)] = [row.priority for row in drawable.values()]
            np.testing.assert_allclose(host(buffer.priorities(slots)), expected, 1e-9, 1e-12)
            assert (buffer.alpha, buffer.max_priority) == (self.alpha, self.model.top)


def state_of(buffer, written):
    """What the unwritten slots between written ones hold means nothing."""
    return {
        key: value[written] if re.fullmatch(r"field_\d+|positions|following", key) else value
        for key, value in buffer.state_dict().items()
    }


def picked(labels, at):
    return {name: own[at] for name, own in labels.items()}


CALLS = {
    "store": 12,
    "sample": 6,
    "update": 3,
    "write": 3,
    "write_windows": 2,
    "gather": 1,
    "newest": 2,
    "epoch": 1,
    "remove": 1,
    "read": 2,
    "end_episodes": 2,
    "tune": 2,
    "reload": 2,
    "clear": 1,
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for module in (host_stager, pieces):  # So that the widest field is large enough to go in pieces.
        monkeypatch.setattr(module, "PIECE_BYTES", 100_000)
    monkeypatch.setattr("arraysample._buffers.gpu_stager._MOST_UPLOADED", 100_000)


def follow(run):
    chances = np.array(list(CALLS.values())) / sum(CALLS.values())
    for call in run.rng.choice(list(CALLS), 35, p=chances):
        getattr(run, call)()
        run.check()


@pytest.mark.parametrize(("cls", "runs"), [(ReplayBuffer, 12), (TrajectoryBuffer, 48)])
def test_calls_follow_the_model(device, cls, runs):
    for seed in range(runs if device == "cpu" else runs // 3):
        follow(Run(cls, device, seed))


@pytest.mark.needs("lz4")
@pytest.mark.parametrize(("cls", "runs"), [(ReplayBuffer, 8), (TrajectoryBuffer, 24)])
def test_text_ragged_and_compressed_fields_follow_the_model(cls, runs, tmp_path):
    for seed in range(runs):
        follow(Run(cls, "cpu", seed, seed % 8 > 0, tmp_path / str(seed) if seed % 8 < 3 else None))
