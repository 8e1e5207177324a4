"""An exception at any Python line of a call that changes state leaves the old object or the new one.

Ctrl-C is such an exception. Afterwards the object must go on exactly as the old or the new one does.
"""

import contextlib
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import arraysample
from arraysample import (
    Draw,
    GraphSampler,
    NegativeSampler,
    ReplayBuffer,
    SubgraphSampler,
    SumTree,
    TrajectoryBuffer,
)
from arraysample._buffers.pieces import PIECE_BYTES
from arraysample._nesting.containers import map_leaves
from arraysample.kernels.cuda.launcher import ONE_BLOCK
from tests.objects import KINDS, SEEDED, build
from tests.support.cuda import on_gpu
from tests.support.emulator import emulated_gpu
from tests.support.helpers import host

PACKAGE = str(Path(arraysample.__file__).parent)
MANY = ONE_BLOCK + 1  # On a GPU, a call with so many entries takes a launch for each phase.


class Interrupt(BaseException):
    pass


EDGES = [0, 2, 3, 5, 5], [1, 2, 0, 0, 3], [1.0, 2, 3, 4, 5]


def run(call, obj, stop=None):
    """Raise `Interrupt` at the package's line number `stop` of a call. Return the lines that were reached."""
    lines = []

    def on_line(frame, event, _):
        if event == "line":
            lines.append((frame.f_code, frame.f_lineno))
            if len(lines) - 1 == stop:
                raise Interrupt
        return on_line

    def on_call(frame, *_):
        # Python reports and drops what a finalizer raises.
        ours = frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name != "__del__"
        return on_line if ours else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        with contextlib.suppress(Interrupt):
            call(obj)
    finally:
        sys.settrace(before)
    return lines


def stops_of(lines):
    """The first and the last time that each line is reached."""
    first = {line: number for number, line in reversed(list(enumerate(lines)))}
    return sorted({*first.values(), *{line: number for number, line in enumerate(lines)}.values()})


def device_stops_of(lines):
    """The emulator is slow, so it gets the last time of each line that the CPU's tests do not cover."""
    last = {line: number for number, line in enumerate(lines)}
    return [0, *(number for (code, _), number in last.items() if "cuda" in Path(code.co_filename).parts)]


def frozen(value):
    def freeze(leaf):
        return (leaf.shape, host(leaf).tobytes()) if hasattr(leaf, "dtype") else leaf

    return map_leaves(freeze, value, "value")


def behaviour(obj):
    """The state, and then what a state leaves out: sums, counts, cursors and scratch."""
    seen = [obj.state_dict() | {"family": None}, len(obj)]
    if hasattr(obj, "reduce"):
        obj[[1]] = 2
        seen.append(obj.reduce([0, 1], len(obj)))
    elif isinstance(obj, TrajectoryBuffer):
        obj.end_episodes([1])
        with contextlib.suppress(ValueError):  # After a `final` it is refused, which the state shows.
            obj.extend(steps(3, 2), np.eye(3, 2, dtype=bool))
    elif isinstance(obj, ReplayBuffer):
        obj.extend(steps(2))
    elif hasattr(obj, "add"):
        obj.add([1])
    if isinstance(obj, (ReplayBuffer, TrajectoryBuffer)):
        seen.append(obj[:])
    if hasattr(obj, "sample"):
        drawn = sample(obj)
        seen.append([drawn.indices, drawn.stamps, obj.num_drawable] if isinstance(drawn, Draw) else drawn)
    return frozen(seen)


def torn_lines(make, call, observe=behaviour, stops=stops_of):
    """Return the lines at which an interrupt leaves neither the old object nor the new."""
    call(make())  # The first call compiles and imports.
    finished = make()
    lines = run(call, finished)
    old, new = observe(make()), observe(finished)
    assert old != new
    torn, seen = [], []
    for stop in stops(lines):
        obj = make()
        run(call, obj, stop)
        seen.append(observe(obj))
        if seen[-1] not in (old, new):
            torn.append(f"{lines[stop][0].co_filename}:{lines[stop][1]}")
    assert old in seen
    return torn


def steps(*shape):
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape) + 100
    return {"obs": numbers[..., None] * np.float32([1, 2]), "reward": numbers / 2}


def sample(obj):
    return obj.sample([2, 0], 3) if type(obj).__name__ == "RowSampler" else obj.sample(5)


def empty_replay(device, capacity=6, **options):
    return ReplayBuffer(capacity, {"reward": np.float32}, seed=0, device=device, **options)


def replay(device, **options):
    buffer = empty_replay(device, **options)
    buffer.extend(steps(5))
    return buffer


def uniform(device):
    return replay(device, prioritized=False)


def empty_trajectories(device):
    return TrajectoryBuffer(
        12, 2, {"obs": [-1, 0]}, next_fields=["obs"], autoreset="next_step", seed=0, device=device
    )


def trajectories(device):
    buffer = empty_trajectories(device)
    buffer.extend(steps(5, 2), np.eye(5, 2, dtype=bool))
    return buffer


def of_kind(kind):
    return lambda device: build(kind, device=device)


sampler, tree = of_kind("PrioritizedSampler"), of_kind("SumTree")
DRAW = Draw(np.array([0, 1, 1]), None, np.ones(3, np.int32))
COLUMN_BY_COLUMN = {name: np.asfortranarray(values) for name, values in steps(PIECE_BYTES // 7).items()}

# What to build, and the call to interrupt. The last flag picks those that the emulated GPU runs too.
CALLS = {
    **{
        f"{kind} write": (of_kind(kind), lambda t: t.__setitem__([0, 9], [5, 6]), False) for kind in KINDS[:3]
    },
    **{f"{kind} sample": (of_kind(kind), sample, False) for kind in SEEDED[:4]},
    **{f"{kind} reseed": (of_kind(kind), lambda obj: obj.reseed(5), False) for kind in SEEDED[:4]},
    **{
        f"{kind} load": (of_kind(kind), lambda obj, kind=kind: obj.load_state_dict(STATES[kind]), False)
        for kind in KINDS[:6]
    },
    "SumTree write of many": (tree, lambda t: t.__setitem__(np.arange(MANY) % 7, 3), True),
    "SumTree write of a slice": (tree, lambda t: t.__setitem__(slice(2, 6), 3), False),
    "SumTree distinct sample": (tree, lambda t: t.sample((2, 3), replace=False), False),
    "AliasSampler exclude": (of_kind("AliasSampler"), lambda a: a.sample((1, 3), [[2, 5]]), False),
    "RowSampler distinct sample": (of_kind("RowSampler"), lambda r: r.sample([2], 2, replace=False), False),
    "PrioritizedSampler add": (sampler, lambda s: s.add([11, 12], [9, 1]), False),
    "PrioritizedSampler remove": (sampler, lambda s: s.remove([1, 2]), False),
    "PrioritizedSampler update": (sampler, lambda s: s.update(DRAW, [9, 8, 7]), False),
    "PrioritizedSampler alpha": (sampler, lambda s: setattr(s, "alpha", 0.3), False),
    "PrioritizedSampler max_priority": (sampler, lambda s: setattr(s, "max_priority", 3), False),
    "ReplayBuffer first add": (empty_replay, lambda b: b.add(steps(), 2), True),
    "ReplayBuffer add": (replay, lambda b: b.add(steps()), False),
    "ReplayBuffer extend": (replay, lambda b: b.extend(steps(3), [1, 2, 3]), False),
    "ReplayBuffer extend of many": (replay, lambda b: b.extend(steps(4 * MANY)), True),
    "ReplayBuffer extend in pieces": (replay, lambda b: b.extend(COLUMN_BY_COLUMN), False),
    "ReplayBuffer sample": (replay, sample, False),
    "ReplayBuffer update": (replay, lambda b: b.update(DRAW, 4), False),
    "ReplayBuffer write": (replay, lambda b: b.write(DRAW, steps(3)), True),
    "ReplayBuffer remove": (replay, lambda b: b.remove(DRAW), False),
    "ReplayBuffer clear": (replay, lambda b: b.clear(), False),
    "ReplayBuffer alpha": (replay, lambda b: setattr(b, "alpha", 2), False),
    "ReplayBuffer load": (replay, lambda b: b.load_state_dict(STATES["ReplayBuffer"]), False),
    "uniform add": (uniform, lambda b: b.add(steps()), False),
    "uniform sample": (uniform, sample, False),
    "TrajectoryBuffer first add": (empty_trajectories, lambda b: b.add(steps(2), [0, 1]), False),
    "TrajectoryBuffer add": (trajectories, lambda b: b.add(steps(1), [1], [1], steps(1)), False),
    "TrajectoryBuffer extend": (
        trajectories,
        lambda b: b.extend(
            steps(4, 2), np.eye(4, 2), final=map_leaves(lambda leaf: leaf[1:], steps(5, 2), "steps")
        ),
        True,
    ),
    "TrajectoryBuffer end_episodes": (trajectories, lambda b: b.end_episodes(), True),
    "TrajectoryBuffer write of windows": (
        trajectories,
        lambda b: b.write(b.gather([0, 4]), {"obs": np.ones((2, 2, 2)), "reward": [7, 8]}, windows=True),
        False,
    ),
    "TrajectoryBuffer sample": (trajectories, sample, False),
    "TrajectoryBuffer clear": (trajectories, lambda b: b.clear(), False),
    "TrajectoryBuffer load": (trajectories, lambda b: b.load_state_dict(STATES["TrajectoryBuffer"]), False),
}
STATES = {}


@pytest.fixture(scope="module", autouse=True)
def smaller_states():
    """Where a state's arrays are shorter than the old ones, a mix of the two would be read out of bounds."""
    weights = [1, 2, 3]
    objects = {kind: getattr(arraysample, kind)(3) for kind in ("MinTree", "MaxTree", "PrioritizedSampler")}
    objects |= {
        "SumTree": SumTree.from_weights(weights),
        "AliasSampler": arraysample.AliasSampler(weights),
        "RowSampler": arraysample.RowSampler([0, 1, 1, 3], weights),
        "ReplayBuffer": replay("cpu", capacity=2),
        "TrajectoryBuffer": TrajectoryBuffer(4, 2, autoreset="next_step"),
    }
    objects["TrajectoryBuffer"].add(steps(2), [0, 0])
    for kind in SEEDED:
        objects[kind].reseed(7)
    STATES.update({kind: obj.state_dict() for kind, obj in objects.items()})


@pytest.mark.parametrize("name", CALLS)
def test_on_the_cpu(name):
    make, call, _ = CALLS[name]
    assert torn_lines(lambda: make("cpu"), call) == []


@pytest.mark.needs("cupy")
@pytest.mark.parametrize("name", [name for name, (*_, on_both) in CALLS.items() if on_both])
def test_calls_of_several_launches(cuda, name):
    make, call, _ = CALLS[name]
    assert torn_lines(lambda: make(cuda), call, stops=device_stops_of) == []


@pytest.mark.needs("torch")
@pytest.mark.parametrize("name", ["WeightedSampler", "TokenBatchSampler"])
def test_samplers_for_a_data_loader(name):
    from arraysample.integrations import torch

    def make(seed=0):
        return getattr(torch, name)([1, 2, 3, 4, 5, 6], 6, seed=seed)

    other = make(1)
    next(iter(other))
    state = other.state_dict()
    for call in (lambda s: s.set_epoch(3), lambda s: s.load_state_dict(state), lambda s: next(iter(s))):
        assert torn_lines(make, call, lambda s: [s.state_dict(), list(s)]) == []


@pytest.mark.needs("torch")
def test_compat_trees():
    import torch

    from arraysample import compat

    def write(tree):
        tree[torch.tensor([0, 2])] = torch.tensor([3.0, 4.0])

    def observe(tree):
        return frozen([tree[torch.arange(3)], tree.summary()])

    source = compat.SumSegmentTree(3)
    write(source)
    for make in (lambda: compat.SumSegmentTree(3), lambda: compat.SegmentTree(3, torch.add)):
        for call in (write, lambda tree: tree.load_state_dict(source.state_dict())):
            assert torn_lines(make, call, observe) == []
    assert not torn_lines(
        lambda: compat.SumTree_tn(4, device="cpu"),
        lambda tree: tree.update([0, 2], [3.0, 4.0]),
        lambda tree: frozen([tree.leaves, list(tree.parents)]),
    )


def test_a_call_that_tears_is_found():
    def two_changes(obj):
        obj[0] = 8
        obj[2] = 9

    assert torn_lines(lambda: tree("cpu"), two_changes)


@pytest.mark.needs("cupy")
@pytest.mark.emulator
def test_the_gpus_lock_is_given_back():
    """After an interrupt, a call still reports what the GPU rejected, and other threads get their turn."""
    with emulated_gpu():
        obj = tree("cuda")
        for stop in range(len(run(SumTree.state_dict, obj))):
            run(SumTree.state_dict, obj, stop)
            obj[on_gpu(np.array([99]))] = 1
            with pytest.raises(IndexError, match="earlier call"):
                obj[0] = 1
            other = threading.Thread(target=obj.check, daemon=True)
            other.start()
            other.join(30)
            assert not other.is_alive()


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda seed: NegativeSampler([1, 2, 3, 4], EDGES, seed=seed), lambda s: s.sample([0, 2], 2)),
        (lambda seed: GraphSampler(EDGES, seed=seed), lambda s: s.neighbours([0, 2], 2, replace=False)),
        (lambda seed: GraphSampler(EDGES, seed=seed), lambda s: s.walk([0, 2], 3, p=0.5, q=2)),
        (lambda seed: SubgraphSampler([[1, 2, 2], [0, 0, 1]], seed=seed), lambda s: s.sample([0], [1, 1])),
    ],
)
def test_sparse_samplers(make, draw):
    state = make(1).state_dict()
    for call in (draw, lambda sampler: sampler.load_state_dict(state)):
        assert torn_lines(lambda: make(0), call, lambda s: frozen([s.state_dict(), draw(s)])) == []
