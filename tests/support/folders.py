"""What the tests of buffers in folders share: self-checking items, every call that writes, and children."""

import copy
import fcntl
import os
import pickle
import signal
import traceback
import warnings

import numpy as np

from arraysample import ReplayBuffer, TrajectoryBuffer
from tests.support.helpers import assert_same

KINDS = ["replay", "uniform replay", "trajectory", "uniform trajectory"]
COMPRESSED = ["compressed replay", "compressed trajectory"]
CAPACITY, ENVS = 12, 2


def build(kind, capacity=CAPACITY, **options):
    options = {"prioritized": "uniform" not in kind, "seed": 0, **options}
    if "compressed" in kind:
        options["compress"] = ["high", "low"]
    if "replay" in kind:
        return ReplayBuffer(capacity, normalize="buffer", **options)
    options["autoreset"] = "next_step"
    return TrajectoryBuffer(capacity, ENVS, {"low": [-1, 0]}, n_step=2, next_fields=["number"], **options)


def numbered(numbers, width=3):
    """Items whose every byte follows from their number, so that a torn row shows."""
    numbers = np.asarray(numbers, np.int64)
    wide = np.repeat(numbers[..., None], width, -1)
    return {"low": -wide, "number": numbers, "high": wide}


def assert_whole(items):
    number = items["number"][..., None]
    low = items["low"] if items["low"].ndim == number.ndim else items["low"][-1]
    assert (items["high"] == number).all() and (low == -number).all(), "a row is torn"


def store(buffer, numbers, width=3):
    """Store one item for each number; in a trajectory, as steps of environment 0."""
    if isinstance(buffer, ReplayBuffer):
        return buffer.extend(numbered(numbers, width))
    for number in numbers:
        buffer.add(numbered([number], width), [number % 5 == 4], env_ids=[0])


def filled(kind, width=3, **options):
    buffer = build(kind, **options)
    for _ in range(2):
        calls(kind, np.random.default_rng(0), width)["extend"][0](buffer, PARTS)
    return buffer


PARTS = 6


def calls(kind, rng, width=3):
    """Return each call that writes as `(call(buffer, parts), most parts)`, on random values.

    With fewer parts it does what a killed call may leave done. The slots that it names must be written.
    """
    replay, prioritized = "replay" in kind, "uniform" not in kind
    shape = (PARTS,) if replay else (PARTS, ENVS)
    items = numbered(rng.integers(10**9, size=shape), width)
    rows, done = numbered(rng.integers(10**9, size=PARTS), width), rng.random(shape) < 0.3
    slots, priorities, alpha = rng.permutation(PARTS), rng.random(PARTS) * 9, rng.uniform(0.3, 1)

    def cut(structure, where):
        return {name: value[where] for name, value in structure.items()}

    def extra(where):
        return done[where] if not replay else priorities[where] if prioritized else None

    def final(buffer, k):
        """Whole, it leaves no episode open, so any step may follow."""
        ends = done | (np.arange(PARTS) == PARTS - 1)[:, None]
        other = numbered(np.roll(items["number"], -1, 0) + ends, width)
        # The start of a call could be refused for going round a ring, so it goes step by step.
        for part in [slice(k)] if k == PARTS else map(slice, range(k), range(1, k + 1)):
            buffer.extend(cut(items, part), ends[part], final=cut(other, part))

    found = {
        "add": (lambda buffer, _: buffer.add(cut(items, 0), extra(0)), 1),
        "extend": (lambda buffer, k: buffer.extend(cut(items, slice(k)), extra(slice(k))), PARTS),
        "write": (lambda buffer, k: buffer.write(slots[:k], cut(rows, slice(k))), PARTS),
        "remove": (lambda buffer, k: buffer.remove(slots[:k]), 3),
        "clear": (lambda buffer, _: buffer.clear(), 1),
    }
    if not replay:
        found["final"] = final, PARTS
        found["end_episodes"] = (lambda buffer, _: buffer.end_episodes()), 1
    if prioritized:
        found["update"] = (lambda buffer, k: buffer.update(slots[:k], priorities[:k])), PARTS
        found["alpha"] = (lambda buffer, _: setattr(buffer, "alpha", alpha)), 1
    return found


def contents(buffer, ignored=()):
    """Return a buffer's state in a form that `==` compares."""
    return {
        key: value.tobytes() if isinstance(value, np.ndarray) else value
        for key, value in buffer.state_dict().items()
        if key not in ("family", *ignored)
    }


def assert_sums_agree(buffer):
    """A copy works its sums out afresh from the leaves, and must then draw the same."""
    twin, slots = copy.deepcopy(buffer), np.arange(buffer.capacity)
    assert (buffer.num_drawable, len(buffer)) == (twin.num_drawable, len(twin))
    assert (buffer.probabilities(slots) == twin.probabilities(slots)).all()
    if twin.num_drawable:
        batch, expected = buffer.sample(8), twin.sample(8)
        assert (batch.indices == expected.indices).all() and (batch.weights == expected.weights).all()
        assert_whole(batch.data)


def assert_same_buffers(buffer, twin):
    assert contents(buffer) == contents(twin)
    assert_same(buffer.sample(9), twin.sample(9))


def is_locked(folder):
    """Ask the system, as another process would."""
    with open(os.path.join(folder, "buffer.json"), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def fork():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python and JAX both warn against forking among threads.
        return os.fork()


class Child:
    """Runs `work()` in a forked process, which ends by itself if it hangs."""

    def __init__(self, work):
        reader, writer = os.pipe()
        self.pid = fork()
        if not self.pid:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(120)
                try:
                    outcome = True, work()
                except BaseException:
                    outcome = False, traceback.format_exc()
                with open(writer, "wb") as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(writer)
        self._reader = reader

    def result(self):
        with open(self._reader, "rb") as pipe:
            reply = pipe.read()
        assert os.waitpid(self.pid, 0)[1] == 0, "the child crashed or hung"
        succeeded, value = pickle.loads(reply)
        assert succeeded, value
        return value

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        status = os.waitpid(self.pid, 0)[1]
        with open(self._reader, "rb") as pipe:
            assert os.WIFSIGNALED(status), pickle.load(pipe)
