import gc
import tracemalloc
import weakref

import numpy as np
import pytest

from arraysample import AliasSampler, ReplayBuffer, RowSampler, SumTree, TrajectoryBuffer, choice

ITEMS = 10**6
CONSTANT = 20_000


def measure(work):
    """Return the bytes that `work`'s result keeps, and the most that it used."""
    work()  # Compiling allocates too.
    gc.collect()
    tracemalloc.start()
    try:
        result = work()
        gc.collect()
        memory = tracemalloc.get_traced_memory()
        del result
        return memory
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("items", [ITEMS, 2**18 + 1])
@pytest.mark.parametrize(("build", "limit"), [(SumTree.from_weights, 11), (AliasSampler, 16)])
def test_bytes_an_item(build, limit, items):
    weights = np.ones(items)
    assert 8 * items < measure(lambda: build(weights))[0] <= limit * items + CONSTANT


@pytest.mark.parametrize(("cls", "limit"), [(ReplayBuffer, 32), (TrajectoryBuffer, 48)])
def test_bytes_a_slot(cls, limit):
    def build():
        if cls is ReplayBuffer:
            buffer = cls(ITEMS, normalize="buffer")
            buffer.add({"obs": np.zeros(65, np.uint8)})
        else:
            buffer = cls(ITEMS, windows={"obs": range(-3, 1)}, next_fields=["obs"], normalize="buffer")
            buffer.add({"obs": np.zeros((1, 65), np.uint8)}, [False])
        return buffer

    assert 65 * ITEMS < measure(build)[0] <= (65 + limit) * ITEMS


def test_draws_never_need_items_times_draws():
    weights, rows, exclude = np.ones(10**5), np.zeros(1000, int), np.zeros((1000, 3), int)
    for work in (
        lambda: choice(weights, (1000, 10), replace=False),
        lambda: RowSampler([0, 10**5], weights).sample(rows, 10, replace=False),
        lambda: AliasSampler(weights).sample((1000, 10), exclude),
    ):
        assert measure(work)[1] < 40 * (10**5 + 10**4)


@pytest.mark.needs("torch")
def test_no_autograd_graph_is_kept(device):
    import torch

    buffer, parameter = ReplayBuffer(8, device=device, framework="torch"), torch.ones(4, requires_grad=True)
    hidden = parameter * 2
    errors, alive = hidden * hidden, weakref.ref(hidden)
    buffer.extend({"x": errors}, errors)
    buffer.update(buffer.sample(4), errors)
    del hidden, errors
    assert alive() is None
    assert not buffer[:]["x"].requires_grad


def test_steps_keep_nothing():
    buffer = ReplayBuffer(100)

    def run():
        for size in range(3000):
            buffer.add({"x": 1.0, "y": np.ones(3)})
            buffer.update(buffer.sample(size % 200), 1)

    assert measure(run)[0] < 100_000
