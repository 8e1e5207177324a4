"""Our sampler inside torchrl's buffers, against torchrl's own."""

import copy
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import ROOT, fits

pytestmark = pytest.mark.needs("torchrl")

FIXTURES = ROOT / "tests" / "integrations" / "fixtures"


class PlainSums:
    """What torchrl's sampler asks of its compiled trees, which load only beside one version of torch."""

    neutral, reduce = 0.0, staticmethod(np.sum)

    def __init__(self, size):
        self.values = np.full(size, self.neutral, np.float32)

    def __getitem__(self, index):
        return self.values[np.asarray(index)]

    def __setitem__(self, index, values):
        self.values[np.asarray(index)] = np.asarray(values)

    def query(self, start, stop):
        return float(self.reduce(self.values[start:stop]))

    def scan_lower_bound(self, masses):
        return np.searchsorted(np.cumsum(self.values, dtype=np.float64), masses)


class PlainMinima(PlainSums):
    neutral, reduce = np.inf, staticmethod(np.min)


def own_sampler(*arguments, **options):
    """torchrl's sampler with all its own logic; over plain trees where its compiled ones do not load."""
    from torchrl.data import PrioritizedSampler
    from torchrl.data.replay_buffers.samplers.prioritized import SumSegmentTreeFp32

    class Own(PrioritizedSampler):
        def _init(self):
            self._sum_tree, self._min_tree = PlainSums(self.max_size), PlainMinima(self.max_size)
            self._max_priority = None

    return (PrioritizedSampler if SumSegmentTreeFp32 else Own)(*arguments, **options)


def our_sampler(*arguments, **options):
    from arraysample.integrations.torchrl import PrioritizedSampler

    return PrioritizedSampler(*arguments, **options)


def buffer_of(sampler, keyed=True, ndim=1, **options):
    from torchrl import data

    cls = data.TensorDictReplayBuffer if keyed else data.ReplayBuffer
    return cls(storage=data.LazyTensorStorage(sampler.max_size, ndim=ndim), sampler=sampler, **options)


def both(capacity=12, alpha=0.7, beta=0.5, **options):
    return [buffer_of(make(capacity, alpha, beta), **options) for make in (our_sampler, own_sampler)]


def items(*shape, first=0, **fields):
    import torch
    from tensordict import TensorDict

    return TensorDict({"id": first + torch.arange(int(np.prod(shape))).reshape(shape), **fields}, shape)


def weights_of(buffer, draws=2000):
    batch, info = buffer.sample(draws, return_info=True)
    return dict(zip(batch["id"].tolist(), info["priority_weight"].tolist(), strict=True))


def assert_alike(ours, own):
    """A weight gives its item's mass relative to the least, so equal weights mean equal priorities."""
    assert weights_of(ours) == pytest.approx(weights_of(own), rel=1e-4)
    assert ours.sampler.default_priority == pytest.approx(float(own.sampler.default_priority))
    got, wanted = (buffer.sample(3, return_info=True)[1] for buffer in (ours, own))
    assert list(got) == list(wanted)
    for key, value in wanted.items():
        assert type(got[key]) is type(value)
        for a, b in zip(got[key], value, strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


@given(
    st.booleans(),
    st.lists(st.sampled_from(["add", "extend", "update", "one", "alpha", "beta", "empty"]), max_size=8),
    st.integers(0, 99),
)
def test_any_calls_match_torchrl(keyed, calls, seed):
    import torch

    rng, buffers = np.random.default_rng(seed), both(keyed=keyed)
    for number, call in enumerate(["extend", *calls, "add"]):
        count, value = int(rng.integers(1, 9)), rng.uniform(0.3, 1)
        index = torch.from_numpy(rng.permutation(np.arange(-1, len(buffers[0])))[:count])
        priorities = torch.from_numpy(rng.uniform(0.5, 3, len(index))).float()
        for buffer in buffers:
            if call == "add":
                buffer.add(items(first=100 * number))
            elif call == "extend":
                buffer.extend(items(count, first=100 * number))
            elif call == "update":
                buffer.update_priority(index, priorities)
            elif call == "one" and len(buffer):
                buffer.update_priority(count % len(buffer), 4 * value)
            elif call == "empty":
                buffer.empty()
            elif call != "one":
                setattr(buffer.sampler, call, value)
    assert_alike(*buffers)


def test_draws_are_independent_and_follow_the_priorities():
    buffer = buffer_of(our_sampler(8, 0.5, 1), keyed=False)
    buffer.update_priority(buffer.extend(items(4)), [1, 4, 9, 0])
    ids = buffer.sample(20000)["id"].numpy()
    masses = np.array([1, 2, 3, 1e-4])
    assert fits(ids, masses) and not fits(ids, masses**1.2)
    assert fits(4 * ids[::2] + ids[1::2], np.outer(masses, masses) + 1e-3)
    # The item of priority 0 sets the scale, through eps, though it is hardly ever drawn.
    assert weights_of(buffer, 100) == pytest.approx({0: 1e-4, 1: 1e-4 / 2, 2: 1e-4 / 3}, rel=1e-5)


@pytest.mark.parametrize("reduction", ["max", "mean"])
def test_priorities_in_tensordicts(reduction):
    import torch

    buffers = [buffer_of(make(8, 0.7, 0.5, reduction=reduction)) for make in (our_sampler, own_sampler)]
    for buffer in buffers:
        buffer.extend(items(5, td_error=torch.arange(1.0, 6)))
        buffer.add(items(first=5, td_error=torch.tensor(7.0)))
    assert_alike(*buffers)
    for buffer in buffers:
        batch = buffer.sample(500)
        errors = (batch["id"][:, None] + torch.tensor([1.0, 5.0])).requires_grad_()
        buffer.update_tensordict_priority(batch.set("td_error", errors))
    assert_alike(*buffers)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_storage_of_two_dimensions(keyed):
    buffers = both(keyed=keyed, ndim=2)
    for first in (0, 6, 12):
        for buffer in buffers:
            buffer.extend(items(2, 3, first=first))
            batch, info = buffer.sample(500, return_info=True)
            if keyed:
                buffer.update_tensordict_priority(batch.set("td_error", 1.0 + batch["id"] % 5))
            else:
                buffer.update_priority(info["index"], 1.0 + batch["id"] % 5)
        assert_alike(*buffers)
    buffers[0].update_priority([[-1, 0], [1, -1]], [50, 60])
    assert_alike(*buffers)


def test_index_minus_1_is_skipped():
    import torch
    from torchrl.data import TensorDictMaxValueWriter

    buffers = [
        buffer_of(make(3, 1, 1), writer=TensorDictMaxValueWriter(rank_key="id"))
        for make in (our_sampler, own_sampler)
    ]
    for buffer in buffers:
        buffer.extend(items(3, first=10, td_error=torch.tensor([1.0, 2, 3])))
        late = items(2, td_error=torch.tensor([np.nan, 4])).set("id", torch.tensor([0, 20]))
        assert buffer.extend(late).tolist() == [-1, 0]
        buffer.update_priority(-1, 99.0)
    assert_alike(*buffers)


def test_empty_and_a_late_update():
    buffers = both()
    for buffer in buffers:
        buffer.update_priority(buffer.extend(items(10)), 9.0)
        buffer.empty()
        with pytest.raises(RuntimeError, match="empty storage"):
            buffer.sample(1)
        buffer.extend(items(3))
        buffer.update_priority([1, 8], [0.5, 0.01])
    assert_alike(*buffers)


def test_a_storage_that_already_holds_items():
    from torchrl.data import ReplayBuffer

    storage = both()[0]
    storage.extend(items(5))
    buffers = [
        ReplayBuffer(storage=storage.storage, sampler=make(12, 1, 1)) for make in (our_sampler, own_sampler)
    ]
    assert_alike(*buffers)
    storage.extend(items(2, first=5))
    assert_alike(*buffers)


def test_the_first_priorities_set_the_default():
    for sampler in (our_sampler(4, 1, 1), own_sampler(4, 1, 1)):
        assert sampler.default_priority == 1
        sampler.update_priority([0, 1], [0.25, 0.5])
        assert sampler.default_priority == 0.5


def test_max_priority_within_buffer():
    buffer = buffer_of(our_sampler(4, 0.5, 1, max_priority_within_buffer=True))
    assert buffer.sampler.default_priority == 1
    for number in range(8):
        buffer.update_priority(buffer.add(items(first=number)), 20.0 - number)
        assert buffer.sampler.default_priority == 20 - max(number - 3, 0)
    twin = our_sampler(4, 1, 1, max_priority_within_buffer=True)
    twin.load_state_dict(buffer.sampler.state_dict())
    assert twin.default_priority == 16
    buffer.empty()
    buffer.add(items())
    assert buffer.sampler.default_priority == 1


def test_schedulers():
    from torchrl.data.replay_buffers.scheduler import LinearScheduler

    buffers = both(alpha=0.25)
    for buffer in buffers:
        buffer.update_priority(buffer.extend(items(4)), [1.0, 2, 3, 4])
        LinearScheduler(buffer, "beta", 1.0, 2).step()
        LinearScheduler(buffer, "alpha", 1.0, 2).step()
        buffer.update_priority([0], [9.0])
        assert (buffer.sampler.alpha, buffer.sampler.beta) == (0.625, 0.75)
    assert_alike(*buffers)


@pytest.mark.parametrize("first", [0, 0.5])
def test_alpha_0_loses_no_priority(first, tmp_path):
    buffer = buffer_of(our_sampler(12, first, 1))
    buffer.update_priority(buffer.extend(items(3)), [1.0, 2, 3])
    buffer.sampler.alpha = 0
    buffer.update_priority([2], [4.0])
    assert weights_of(buffer) == {0: 1, 1: 1, 2: 1}
    for one in (through_folder(buffer, tmp_path), buffer):
        one.sampler.alpha = 1
        assert weights_of(one) == pytest.approx({0: 1, 1: 0.5, 2: 0.25})
        assert one.sampler.default_priority == 4


@pytest.mark.parametrize("options", [{"alpha": 1}, {"alpha": 0, "max_priority_within_buffer": True}])
def test_a_storage_that_torchrl_rounds_up(options, tmp_path):
    def empty():
        return buffer_of(our_sampler(10, beta=1, **options), ndim=2)

    buffer = empty()
    for first in range(0, 24, 8):
        buffer.extend(items(4, 2, first=first))
        batch = buffer.sample(500)
        buffer.update_tensordict_priority(batch.set("td_error", 30.0 - batch["id"]))
    buffer.dumps(tmp_path)
    loaded = empty()
    loaded.loads(tmp_path)
    for one in (buffer, loaded):
        one.sampler.alpha = 1
        assert weights_of(one) == pytest.approx({n: 7 / (30 - n) for n in (9, 11, 13, 15, *range(16, 24))})
    assert loaded.sampler.default_priority == (30 if options["alpha"] else 21)


def through_state_dict(buffer, folder):
    import torch

    torch.save(buffer.sampler.state_dict(), folder / "state.pt")
    other = buffer_of(our_sampler(12, 0.1, 0.1, 0.5))
    other.load_state_dict({**copy.deepcopy(buffer.state_dict()), "_sampler": torch.load(folder / "state.pt")})
    return other


def through_folder(buffer, folder):
    buffer.dumps(folder)
    buffer.dumps(folder)
    other = buffer_of(our_sampler(12, 0.1, 0.1, 0.5))
    other.loads(folder)
    return other


def through_pickle(buffer, folder):
    assert b"arraysample._" not in pickle.dumps(buffer.sampler)
    return pickle.loads(pickle.dumps(buffer))


@pytest.mark.parametrize("restore", [through_state_dict, through_folder, through_pickle])
def test_a_restored_buffer_continues_with_the_same_draws(restore, tmp_path):
    ours, own = buffer_of(our_sampler(12, 0.7, 0.5, seed=3)), both()[1]
    for buffer in (ours, own):
        buffer.update_priority(buffer.extend(items(5)), [1.0, 2, 3, 4, 5])
        buffer.sample(3)
    other = restore(ours, tmp_path)
    for buffer in (ours, own, other):
        buffer.extend(items(2, first=5))
    assert ours.sample(50)["id"].tolist() == other.sample(50)["id"].tolist()
    assert repr(other.sampler) == repr(ours.sampler)
    assert_alike(other, own)


@pytest.mark.parametrize("restore", [through_state_dict, through_folder, through_pickle])
def test_the_global_seed_reaches_a_restored_buffer(restore, tmp_path):
    buffer = both()[0]
    buffer.extend(items(12))

    def draws(seed):
        other = restore(buffer, tmp_path)
        np.random.seed(seed)
        return other.sample(20)["id"].tolist()

    assert draws(1) == draws(1) != draws(2)


def test_a_seed_wins_over_a_state_of_another():
    buffer = buffer_of(our_sampler(12, 1, 1, seed=1))
    buffer.extend(items(12))
    buffer.sample(3)

    def draws(seed):
        sampler = our_sampler(12, 1, 1, seed=seed)
        sampler.load_state_dict(buffer.sampler.state_dict())
        return sampler.sample(buffer.storage, 20)[0].tolist()

    assert draws(3) != draws(2) == draws(2) != draws(1) == buffer.sample(20)["id"].tolist()


def test_stored_samplers_open():
    """All hold the priorities 1, 2 and 4 in four slots, with beta 1. Format 1 kept none under alpha 0."""
    storage = both()[0]
    storage.extend(items(3))

    def check(sampler, ratio=0.5):
        sampler.alpha = sampler.alpha or 1
        index, info = sampler.sample(storage.storage, 50)
        assert set(index.tolist()) == {0, 1, 2}
        np.testing.assert_allclose(info["priority_weight"], ratio ** index.numpy(), rtol=1e-6)
        return index.tolist()[:8], sampler.default_priority

    loaded = our_sampler(4, 0.5, 0.5)
    loaded.loads(FIXTURES / "torchrl_format_1")
    assert check(loaded)[1] == 4
    assert check(pickle.loads((FIXTURES / "torchrl_format_1.pickle").read_bytes())) == (
        [2, 2, 0] + [2] * 5,
        4,
    )
    for version, ratio in ((1, 1), (2, 0.5)):
        stored = pickle.loads((FIXTURES / f"torchrl_settings_format_{version}.pickle").read_bytes())
        within, uniform = (
            our_sampler(4, 0.5, 0.5, max_priority_within_buffer=True, seed=3),
            our_sampler(4, 1, 0),
        )
        within.load_state_dict(stored["within"][1])
        uniform.load_state_dict(stored["alpha 0"][1])
        assert check(within) == check(stored["within"][0]) and within.default_priority == 4
        assert check(uniform, ratio)[1] == check(stored["alpha 0"][0], ratio)[1] == 9


def test_what_decides_the_draws():
    import torch

    def draws(numpy_seed, generator=None, **options):
        np.random.seed(numpy_seed)
        rng = generator and torch.Generator().manual_seed(generator)
        buffer = buffer_of(our_sampler(12, 1, 1, **options), generator=rng)
        buffer.extend(items(12))
        first, second = (buffer.sample(20)["id"].tolist() for _ in range(2))
        assert first != second
        return first

    assert draws(1) == draws(1) != draws(2)
    assert draws(1, seed=5) == draws(2, seed=5) != draws(1, seed=6)
    assert draws(1, 5) == draws(2, 5) != draws(1, 6)


def test_dtype_and_device():
    import torch

    buffer = buffer_of(our_sampler(4, 1, 1, dtype=torch.float64, device="meta"), keyed=False)
    buffer.extend(items(2))
    index, info = buffer.sampler.sample(buffer.storage, 3)
    assert (
        index.is_meta and info["priority_weight"].is_meta and info["priority_weight"].dtype == torch.float64
    )


def test_priorities_in_any_form():
    import torch

    buffer, values = both()[0], torch.tensor([1.0, 2, 4])
    index = buffer.extend(items(3))
    for slots, priorities in (
        (index.int(), values.bfloat16()),
        (index.tolist(), values.long()),
        (index.numpy()[::-1], values.flip(0)[:, None]),
        (index[:, None], values.double().requires_grad_()),
    ):
        buffer.update_priority(index, 1.0)
        buffer.update_priority(slots, priorities)
        assert weights_of(buffer) == pytest.approx({n: 2 ** (-0.35 * n) for n in range(3)})


def test_refusals_change_nothing(tmp_path):
    import torch

    ours, own = both()
    ours.extend(items(4))
    sampler = ours.sampler
    before, state = pickle.dumps(sampler.state_dict()["slots"]["masses"].numpy()), sampler.state_dict()
    within = our_sampler(12, 1, 1, max_priority_within_buffer=True)
    for call, error, message in (
        (lambda: ours.update_priority([0, 1], [5, -1.0]), ValueError, r"priorities\[1\] is -1"),
        (lambda: ours.update_priority([0, 1], [5, np.nan]), ValueError, r"priorities\[1\]"),
        (lambda: ours.update_priority([0, 12], [5, 5]), IndexError, "max_capacity is 12"),
        (lambda: ours.update_priority([0, 1], [5, 5, 5]), RuntimeError, "3 values for 2 indices"),
        (lambda: ours.update_priority([[0, 1]], 5), RuntimeError, r"index has shape \(1, 2\)"),
        (lambda: setattr(sampler, "beta", -1), ValueError, "beta is -1"),
        (lambda: setattr(sampler, "alpha", -1), ValueError, "alpha is -1"),
        (lambda: sampler.load_state_dict(own.sampler.state_dict()), ValueError, "class that saved it"),
        (lambda: sampler.load_state_dict(our_sampler(5, 1, 1).state_dict()), RuntimeError, "max_capacity=5"),
        (lambda: sampler.load_state_dict(within.state_dict()), ValueError, "within_buffer=True"),
        (lambda: sampler.load_state_dict({**state, "format": 3}), ValueError, "Upgrade"),
        (lambda: sampler.loads(tmp_path), FileNotFoundError, "class of sampler that saved it"),
        (lambda: our_sampler(4, 1, 1, dtype=torch.half), ValueError, "dtype is torch.float16"),
        (lambda: our_sampler(4, 1, 1, reduction="top"), ValueError, "reduction is 'top'"),
    ):
        with pytest.raises(error, match=message):
            call()
    assert pickle.dumps(sampler.state_dict()["slots"]["masses"].numpy()) == before
    assert (sampler.alpha, sampler.beta, sampler.default_priority) == (0.7, 0.5, 1)


def test_it_needs_none_of_the_compiled_code(monkeypatch):
    from torchrl.data import PrioritizedSampler

    module = sys.modules["torchrl.data.replay_buffers.samplers.prioritized"]
    for name in [name for name in vars(module) if "SegmentTree" in name]:
        monkeypatch.setattr(module, name, None)
    buffer = buffer_of(our_sampler(4, 1, 1))
    buffer.update_priority(buffer.extend(items(2)), [1.0, 2])
    assert isinstance(buffer.sampler, PrioritizedSampler) and weights_of(buffer) == pytest.approx(
        {0: 1, 1: 0.5}
    )
