"""Bad input that is already on the GPU: the call changes nothing, and a later one raises."""

from __future__ import annotations

import re

import numpy as np
import pytest

from arraysample import (
    AliasSampler,
    MinTree,
    PrioritizedSampler,
    ReplayBuffer,
    RowSampler,
    SumTree,
    TrajectoryBuffer,
    convert,
)
from arraysample._arrays.casts import changed
from arraysample._arrays.dtypes import as_dtype
from arraysample.kernels.cuda.launcher import ONE_BLOCK
from tests.support.cuda import assert_same_bits, assert_same_on_both, on_gpu
from tests.support.emulator import emulated_gpu
from tests.support.helpers import host, refused, run_python

pytestmark = [pytest.mark.needs("cupy"), pytest.mark.usefixtures("cuda")]

CAPACITY = 40_000  # Wide enough that a large batch refreshes its lowest parents in many blocks.
BAD_ENTRIES = [
    (-1, 1.0, IndexError, "is -1; indices must be from 0 to 39999"),
    (CAPACITY, 1.0, IndexError, "is 40000; indices must be from 0 to 39999"),
    (2**40, 1.0, IndexError, f"is {2**40};"),
    (0, np.nan, ValueError, "is nan;"),
    (0, np.inf, ValueError, "is inf;"),
    (0, -0.5, ValueError, "is -0.5;"),
]


def spoiled(count, index, value):
    indices, values = np.arange(count), np.full(count, 7.0)
    indices[-1], values[-1] = index, value
    return on_gpu(indices), on_gpu(values)


@pytest.mark.parametrize("count", [17, 2 * ONE_BLOCK])
@pytest.mark.parametrize(("index", "value", "error", "message"), BAD_ENTRIES)
def test_a_bad_write_leaves_a_tree_as_it_was(count, index, value, error, message):
    tree = SumTree.from_weights(np.arange(CAPACITY), device="cuda", seed=0)
    twin = tree.to("cpu")
    indices, values = spoiled(count, index, value)
    tree[indices] = values
    with pytest.raises(error, match=rf"earlier call, tree\[indices\] = values.*\[{count - 1}\] {message}"):
        tree.check()
    for each in (tree, twin):  # A claim left behind would swallow this write.
        each[[0, 1]] = 3
    assert_same_bits([tree.total, tree.count_nonzero], [twin.total, twin.count_nonzero])
    assert_same_bits(tree.state_dict(), twin.state_dict())


@pytest.mark.parametrize("count", [17, 2 * ONE_BLOCK])
@pytest.mark.parametrize("method", ["add", "update"])
def test_bad_priorities_leave_a_sampler_as_it_was(count, method):
    sampler = PrioritizedSampler(CAPACITY, device="cuda", seed=0)
    sampler.add(np.arange(100))
    before = sampler.state_dict()
    for index, value, error, message in BAD_ENTRIES:
        getattr(sampler, method)(*spoiled(count, index, value))
        with pytest.raises(error, match=rf"earlier call, {method}\(\).*{message}"):
            sampler.check()
    sampler.remove(spoiled(count, -1, 0)[0])
    with pytest.raises(IndexError, match=r"earlier call, remove\(\)"):
        sampler.check()
    assert_same_bits(sampler.state_dict(), before)
    assert len(sampler) == sampler.num_drawable == 100


@pytest.mark.parametrize("count", [3, 2 * ONE_BLOCK])
def test_a_bad_extend_moves_neither_rows_nor_cursor(count):
    buffer = ReplayBuffer(50, device="cuda", seed=0)
    buffer.extend(np.arange(60))
    before = buffer.state_dict()
    buffer.extend(*spoiled(count, 0, np.nan))
    with pytest.raises(ValueError, match=rf"extend\(\).*priorities\[{count - 1}\] is nan"):
        buffer.check()
    assert_same_bits(buffer.state_dict(), before)


@pytest.mark.parametrize(
    ("dtype", "kept", "lost"),
    [
        ("uint8", [0, 255], [-1, 256, 0.5, np.nan]),
        ("bool", [0, 1], [2, -1]),
        ("int32", [-(2**31), 2**31 - 1], [2**31, np.float32(2**31), np.inf]),
        ("int64", [-(2.0**63), 2.0**62], [2.0**63, np.uint64(2**63), -1e30]),
        ("float16", [65519.99, -65519.99, np.inf, np.nan], [65520.0, -65520.0, 70_000]),
        ("float32", [0.1, 3.4028235e38], [3.4028236e38, 1j]),
    ],
)
def test_a_cast_is_refused_exactly_where_the_cpu_refuses_it(dtype, kept, lost):
    buffers = [ReplayBuffer(9, {"x": dtype}, device=device, seed=0) for device in ("cuda", "cpu")]
    for buffer, put in zip(buffers, (on_gpu, np.asarray), strict=True):
        buffer.extend({"y": put(np.arange(len(kept))), "x": put(np.array(kept))})
        for value in lost:
            with refused(buffer, ValueError, r'item\["x"\].* would not survive'):
                buffer.add({"y": put(np.array(5)), "x": put(np.array(value))})
        buffer.add({"y": 6, "x": 1})
    assert_same_bits(*(buffer[[0, 1, len(kept)]] for buffer in buffers))
    assert len(buffers[0]) == len(kept) + 1


@pytest.mark.parametrize(("step", "done"), [([0.5, 1], [0, 0]), ([1, 1], [0, 2])])
def test_a_bad_step_leaves_the_episodes_as_they_were(step, done):
    buffer = TrajectoryBuffer(8, 2, autoreset="next_step", device="cuda", seed=0)
    for time in range(5):
        buffer.add(np.array([time, time]), [False, time == 2])
    before = buffer.state_dict()
    buffer.add(on_gpu(np.array(step)), on_gpu(np.array(done)))
    with pytest.raises(ValueError, match=r"earlier call, add\(\).*(step\[0\] is 0.5|done\[1\] is 2)"):
        buffer.check()
    assert_same_bits(buffer.state_dict(), before)


@pytest.mark.parametrize("count", [3, 2 * ONE_BLOCK])
def test_bad_edits_and_final_rows_leave_a_buffer_as_it_was(count):
    buffer = TrajectoryBuffer(12, 2, device="cuda", seed=0)
    buffer.extend({"x": [[1], [2], [3]]}, [[0], [0], [0]], [0])
    before = buffer.state_dict()
    unwritten, halves = spoiled(count, 1, 0.5)
    unwritten[:-1] = 0
    slots, ones = on_gpu(np.zeros(count, int)), on_gpu(np.ones((count, 1), int))
    last = rf"\[{count - 1}\] is"
    for call, error, message in [
        (lambda: buffer.write(unwritten, {"x": slots}), IndexError, rf"write\(\).*{last} 1, which is no"),
        (lambda: buffer.get(unwritten, "x"), IndexError, rf"get\(\).*{last} 1, which is no"),
        (lambda: buffer.write(slots, {"x": halves}), ValueError, rf'write\(\).*values\["x"\]{last} 0.5'),
        (lambda: buffer.priorities(spoiled(count, 12, 0)[0]), IndexError, r"priorities\(\).* from 0 to 11"),
        (
            lambda: buffer.extend({"x": ones}, ones, [1], {"x": halves[:, None]}),
            ValueError,
            rf'extend\(\).*final\["x"\]{last} 0.5',
        ),
    ]:
        call()
        with pytest.raises(error, match=f"earlier call.*{message}"):
            buffer.check()
        assert_same_bits(buffer.state_dict(), before)
    buffer.write([0], {"x": [9]})  # A claim left behind would swallow this write.
    assert buffer[:]["x"].get().tolist() == [9, 2, 3]


def test_a_draw_from_a_cleared_buffer_raises_at_once():
    buffer = ReplayBuffer(4, prioritized=False, device="cuda")
    buffer.add({"x": 1})
    buffer.sample(3)
    buffer.clear()
    with pytest.raises(ValueError, match=r"^There is nothing to draw"):
        buffer.sample(3)
    buffer.add({"x": 2})
    assert buffer[:]["x"].get().tolist() == [2]


@pytest.mark.parametrize("count", [3, 2 * ONE_BLOCK])
@pytest.mark.parametrize("prioritized", [False, True])
def test_a_warm_up_by_try_goes_as_on_the_cpu(count, prioritized):
    def script(device, put):
        buffer = TrajectoryBuffer(16, 1, {"x": range(4)}, prioritized=prioritized, device=device, seed=0)
        for time in range(6):
            buffer.add({"x": [time]}, [False])
            try:
                yield buffer.sample(count).data
            except ValueError as error:
                yield str(error)
        tree = SumTree(4, device=device, seed=0)
        with pytest.raises(ValueError, match=r"^There is nothing"):
            tree.sample(count)
        tree[:] = 1
        yield tree.sample(count)

    assert_same_on_both(script)


def tree():
    return SumTree.from_weights([1, 0, 2], device="cuda")


def alias():
    return AliasSampler([1, 0, 2], device="cuda")


def rows():
    return RowSampler([0, 1, 3], [1, 0, 2], device="cuda")


def buffer():
    made = ReplayBuffer(9, device="cuda")
    made.extend(np.arange(3))
    return made


BAD_READS = [
    (tree, lambda t, x: t[x], [0, 3], IndexError, r"indices\[1\] is 3"),
    (tree, lambda t, x: t.reduce(x, 1), [0, -1], IndexError, r"start\[1\] is -1"),
    (tree, lambda t, x: t.reduce(0, x), [3, 4], IndexError, r"stop\[1\] is 4; stop must be from 0 to 3"),
    (tree, lambda t, x: t.search(x), [3.0, 3.5], ValueError, r"prefix_sums\[1\] is 3.5;.* total, 3.0"),
    (alias, lambda a, x: a.probabilities(x), [0, 3], IndexError, r"indices\[1\] is 3"),
    (alias, lambda a, x: a.sample(2, x), [-1, -2], IndexError, r"exclude\[1\] is -2;.* from -1 to 2"),
    (alias, lambda a, x: a.sample((2, 2), x), [[0, 1], [2, 0]], ValueError, r"exclude\[1\] lists every"),
    (rows, lambda r, x: r.sample(x, 2), [1, 2], IndexError, r"rows\[1\] is 2"),
    (rows, lambda r, x: r.sample(x, 2, False), [1, -7], IndexError, r"rows\[1\] is -7"),
    (buffer, lambda b, x: b[x], [0, 3], IndexError, r"indices\[1\] is 3; indices must be from 0 to 2"),
]


@pytest.mark.parametrize(("make", "call", "argument", "error", "message"), BAD_READS)
def test_a_bad_read_raises_at_once_from_the_host_and_later_from_the_gpu(make, call, argument, error, message):
    obj = make()
    with pytest.raises(error, match=f"^{message}"):
        call(obj, argument)
    result = call(obj, on_gpu(np.array(argument))).get()
    assert result.min() >= -1 and result.max() <= 3
    with pytest.raises(error, match=f"earlier call.*{message}"):
        obj.check()
    obj.check()


@pytest.mark.parametrize("count", [5, 2 * ONE_BLOCK])
def test_a_draw_from_nothing_is_in_bounds_and_harmless(count):
    sampler = PrioritizedSampler(9, eps=0, device="cuda")
    sampler.add([0])
    sampler.update(sampler.sample(1), 0.0)
    draw = sampler.sample(count)
    with pytest.raises(ValueError, match=r"earlier call, sample\(\).*nothing to draw"):
        sampler.check()
    assert not draw.indices.get().any() and not draw.weights.get().any()
    sampler.update(draw, 1.0)
    assert sampler.num_drawable == 0


def test_a_wrong_dtype_raises_at_once():
    minimum = MinTree(4, device="cuda")
    with pytest.raises(TypeError, match="indices has dtype float64"):
        minimum[on_gpu(np.zeros(2))] = 1
    with pytest.raises(TypeError, match="values has dtype complex128"):
        minimum[[0]] = on_gpu(np.zeros(1, complex))


def test_a_constructor_raises_at_once():
    with pytest.raises(ValueError, match=r"^weights\[1\] is -2.0"):
        SumTree.from_weights(on_gpu(np.array([1, -2, -3], np.float32)), device="cuda")


@pytest.mark.emulator
def test_the_next_call_that_sees_the_report_raises_and_does_nothing():
    weights = tree()
    weights[on_gpu(np.array([5]))] = 1
    with pytest.raises(IndexError, match="earlier call"):
        weights[0] = 100
    assert weights.total == 3


@pytest.mark.emulator
def test_a_gpu_that_is_behind_reports_the_first_fault_and_drops_the_later_changes():
    with emulated_gpu() as gpu:
        weights, other = tree(), tree()
        gpu.lagging = True
        weights[2] = 4
        weights[on_gpu(np.array([5]))] = 1
        weights[1] = other[1] = 10
        weights.reduce(0, 1)
        weights[np.zeros(2 * ONE_BLOCK, int)] = 7
        weights[0] = on_gpu(np.array(np.nan))
        with pytest.raises(IndexError, match=r"indices\[0\] is 5.* dropped 3 later changes"):
            _ = weights.total
        assert (weights.total, other.total) == (5, 13)
        weights[1] = 10
        assert weights.total == 15


@pytest.mark.emulator
def test_a_refused_step_does_not_join_two_episodes():
    with emulated_gpu() as gpu:
        buffer = TrajectoryBuffer(16, 1, {"t": [0, 1]}, dtypes={"x": "float16"}, device="cuda", seed=0)
        buffer.add({"t": [10], "x": [0]}, [False])
        gpu.lagging = True
        for time in (11, 12, 20, 21, 22):
            buffer.add(on_gpu({"t": [time], "x": [1e9 * (time == 12)]}), on_gpu([time % 10 == 2]))
        with pytest.raises(ValueError, match=r"would not survive.* dropped 3 later changes"):
            buffer.check()
        assert buffer[:]["t"].tolist() == [10, 11]


def test_a_refusal_in_the_last_call_is_reported_when_the_object_is_dropped():
    weights = tree()
    weights[on_gpu(np.array([5]))] = 1
    with pytest.warns(RuntimeWarning, match=r"earlier call.*indices\[0\] is 5"):
        del weights


@pytest.mark.emulator
def test_a_refusal_in_the_last_call_is_reported_at_exit():
    script = """
import sys, cupy
from arraysample import SumTree
from tests.support.emulator import emulated_gpu
sys.stderr, context = sys.stdout, emulated_gpu()
context.__enter__().lagging = True
tree = SumTree(2, device="cuda")
tree[cupy.asarray([5])] = 1
print("the end")
"""
    assert re.search(r"the end\n.*RuntimeWarning.*indices\[0\] is 5", run_python("-c", script))


CAST_DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"


def awkward_values(dtype):
    """Random bits, and the neighbours of the powers of two and of ties between floats."""
    rng = np.random.default_rng(0)
    if dtype.kind == "b":
        return np.array([False, True])
    noise = rng.integers(256, size=200 * dtype.itemsize, dtype=np.uint8).view(dtype)
    if dtype.kind in "iu":
        near = [
            2**power + (2**power >> tie) + step
            for power in range(65)
            for tie in (8, 24, 53, 99)
            for step in (-1, 0, 1)
        ]
        limits = np.iinfo(dtype)
        return np.append(
            noise, np.array([n for n in near + [-n for n in near] if limits.min <= n <= limits.max], dtype)
        )
    powers = np.ldexp(1.0, np.r_[-151:-120, -27:18, 31, 32, 63, 64, 127, 128])[:, None]
    ties = np.array([0, *(sign * 2.0**-bits for bits in (8, 9, 11, 12, 24, 25) for sign in (-1, 1))])
    near = (powers * (1 + np.concatenate([ties, ties + 2.0**-40, ties - 2.0**-40]))).ravel()
    return np.concatenate([noise, np.r_[near, -near, 0.0, -0.0, np.inf, -np.inf, np.nan].astype(dtype)])


@pytest.mark.needs("ml_dtypes")
@pytest.mark.parametrize("given", CAST_DTYPES.split())
@np.errstate(all="ignore")
def test_every_cast_gives_the_cpus_bits_and_refusals(given):
    values = awkward_values(as_dtype(given))
    for stored in map(as_dtype, CAST_DTYPES.split()):
        lost = changed(values, stored)
        buffer = ReplayBuffer(len(values), {"x": stored}, device="cuda")
        buffer.extend({"x": convert(values[~lost].repeat(2), "cupy")[::2]})
        got, expected = host(buffer[:]["x"]), values[~lost].astype(stored)
        numbers = expected == expected
        assert got[numbers].tobytes() == expected[numbers].tobytes() and np.isnan(got[~numbers]).all()
        sizes = abs(values[lost].astype(float))
        for value in values[lost][np.argsort(sizes)[[0, 1, -1] if len(sizes) > 1 else []]]:
            with refused(buffer, ValueError, "would not survive"):
                buffer.extend({"x": convert(np.array([value]), "cupy")})
