"""Large calls need no second copy of their values."""

import copy
import signal
import tracemalloc
from functools import partial

import numpy as np
import pytest

from arraysample import ReplayBuffer, TrajectoryBuffer
from arraysample._buffers.pieces import run_whole
from tests.support.helpers import assert_same

ROWS, WIDTH = 4096, 1024
SIZE = 4 * ROWS * WIDTH  # Of the field, as float32.

INPUTS = {
    "clean": lambda values: values,
    "float64": lambda values: values.astype(np.float64),
    "every other row": lambda values: values.repeat(2, 0)[::2],
    "some columns": lambda values: np.tile(values, 2)[:, :WIDTH],
    "integers": lambda values: values.astype(np.int16),
    "column by column": np.asfortranarray,
}


def peak_of(call):
    call()  # Compiling allocates too.
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def values():
    return np.arange(ROWS * WIDTH, dtype=np.float32).reshape(ROWS, WIDTH) % 1009


@pytest.mark.parametrize("kind", INPUTS)
def test_extend_and_write(values, kind):
    given, slots, done = INPUTS[kind](values), np.arange(ROWS), np.zeros((ROWS // 2, 2), bool)
    items, steps = ReplayBuffer(ROWS), TrajectoryBuffer(ROWS, 2)
    items.extend({"x": np.zeros_like(values)})
    steps.extend({"x": np.zeros_like(values).reshape(-1, 2, WIDTH)}, done)
    for buffer, call, expected in (
        (items, lambda: items.extend({"x": given}), values),
        (items, lambda: items.write(slots, {"x": given[::-1]}), values[::-1]),
        (steps, lambda: steps.extend({"x": given.reshape(-1, 2, WIDTH)}, done), values),
    ):
        assert peak_of(call) < SIZE / 4
        assert np.array_equal(buffer[:]["x"], expected)


def test_a_bad_value_in_the_last_piece_changes_nothing():
    good, slots, done = np.ones((600, 2, 1024), np.int16), np.arange(1200).reshape(600, 2), np.ones((600, 2))
    bad, priorities, beyond = good.copy(), np.ones(600), slots.copy()
    bad[-1, -1, -1], priorities[-1], beyond[-1, -1] = 256, -1, 1200
    items, steps = ReplayBuffer(600), TrajectoryBuffer(1200, 2, autoreset="next_step")
    items.extend({"x": np.zeros(good.shape, np.uint8)})
    steps.extend({"x": np.zeros(good.shape, np.uint8), "y": np.float32(done)}, done)
    before = [items.state_dict(), steps.state_dict()]
    for call, error, message in [
        (lambda: items.extend({"x": bad}), ValueError, r"\[599, 1, 1023\] is 256"),
        (lambda: items.extend({"x": good}, priorities), ValueError, r"priorities\[599\] is -1"),
        (lambda: steps.write(slots, {"x": bad}), ValueError, "is 256"),
        (lambda: steps.write(beyond, {"x": good}), IndexError, "is 1200"),
        (lambda: steps.extend({"x": good, "y": done}, done, final={"x": bad}), ValueError, "is 256"),
        (lambda: steps.extend({"x": good, "y": done}, done, final={"y": 1e300 * slots}), ValueError, "1e"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_same([items.state_dict(), steps.state_dict()], before)


@pytest.mark.parametrize("cls", [ReplayBuffer, TrajectoryBuffer])
def test_deepcopy(values, cls):
    buffer = cls(ROWS)
    buffer.extend(*([values] if cls is ReplayBuffer else [values[:, None], np.zeros((ROWS, 1))]))
    assert SIZE < peak_of(lambda: copy.deepcopy(buffer)) < 1.25 * SIZE


def test_a_uniform_buffer_keeps_no_tree():
    def build():
        buffer = ReplayBuffer(10**6, prioritized=False)
        buffer.add(np.zeros(8, np.uint8))
        return buffer

    assert 8 * 10**6 < peak_of(build) < (8 + 5) * 10**6


def test_a_large_batch_never_changes_while_any_view_of_it_is_held(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    rows = np.random.default_rng(0).integers(256, size=(50, 100_001), dtype=np.uint8)
    buffer, held, addresses = ReplayBuffer(50, seed=0), [], []
    buffer.extend({"wide": rows, "number": np.arange(50)})
    for turn in range(12):
        data = buffer.sample(37).data
        assert np.array_equal(data["wide"], rows[data["number"]])
        addresses.append(data["wide"].ctypes.data)
        if turn % 3 == 2:
            view = [memoryview, np.from_dlpack, np.transpose, lambda array: array[1:]][turn // 3](
                data["wide"]
            )
            held.append((view, np.array(view)))
        del data
    assert all(np.array_equal(view, copy) for view, copy in held)
    assert len(set(addresses)) < len(addresses)


@pytest.mark.needs("cupy")
@pytest.mark.emulator
@pytest.mark.parametrize("cls", [ReplayBuffer, TrajectoryBuffer])
def test_a_gpu_needs_no_second_copy_of_a_dataset_or_a_state(cuda, values, cls):
    """The emulator's memory is NumPy's, and so is traced."""
    buffer, twin = (cls(ROWS, device=device, seed=0) for device in (cuda, "cpu"))
    items, priorities = {"x": values, "y": values[:, :300]}, np.arange(ROWS)
    if cls is TrajectoryBuffer:
        steps = {name: rows[:, None] for name, rows in items.items()}
        arguments, priorities = (steps, np.zeros((ROWS, 1), bool)), priorities[:, None]
    else:
        arguments = (items,)
    assert peak_of(lambda: buffer.extend(*arguments, priorities=priorities)) < SIZE / 2
    peak_of(lambda: twin.extend(*arguments, priorities=priorities))
    assert peak_of(buffer.state_dict) < 1.9 * SIZE  # The state itself is 1.3 times SIZE.
    assert_same(buffer.state_dict(), twin.state_dict())


def test_ctrl_c_waits_for_the_last_piece_on_its_way_to_a_gpu():
    done, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run_whole([partial(signal.raise_signal, signal.SIGINT), partial(lambda: done.append(1))], True)
    assert done and signal.signal(signal.SIGINT, before) is signal.default_int_handler
