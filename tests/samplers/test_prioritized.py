import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import Draw, PrioritizedSampler
from tests.support.helpers import assert_same, fits, host, refused


class Model:
    """Prioritized replay as the paper has it, one slot at a time."""

    def __init__(self, capacity):
        self.priorities, self.versions, self.top = [None] * capacity, [0] * capacity, 1.0

    def write(self, slots, priorities):
        for slot, priority in zip(slots, priorities, strict=True):
            self.priorities[slot], self.top = priority, max(self.top, priority or 0)
            self.versions[slot] += 1

    def update(self, slots, versions, priorities):
        for slot, version, priority in zip(slots, versions, priorities, strict=True):
            if self.priorities[slot] is not None and version == self.versions[slot]:
                self.priorities[slot], self.top = priority, max(self.top, priority)

    def masses(self, alpha, eps):
        return np.array(
            [0 if priority is None else (priority + eps) ** alpha for priority in self.priorities]
        )


@given(
    capacity=st.sampled_from([1, 5, 70, 600]),
    alpha=st.sampled_from([0, 0.6, 1, 2]),
    eps=st.sampled_from([0, 1e-6]),
    normalize=st.sampled_from(["batch", "buffer"]),
    actions=st.lists(st.sampled_from(["add", "add with", "remove", "late update", "update"]), max_size=10),
    seed=st.integers(0, 99),
)
def test_any_history_follows_the_model(device, capacity, alpha, eps, normalize, actions, seed):
    rng = np.random.default_rng(seed)
    sampler, model = (
        PrioritizedSampler(capacity, alpha, eps, normalize, device=device, seed=0),
        Model(capacity),
    )
    draws = []
    for action in actions:
        slots = rng.integers(0, capacity, rng.choice([1, 4, 300]))
        priorities = rng.choice([0, 0.01, 0.7, 3, 50], len(slots)) * rng.random()
        if action == "add":
            sampler.add(slots)
            model.write(slots, [model.top] * len(slots))
        elif action == "add with":
            sampler.add(slots, priorities)
            model.write(slots, priorities)
        elif action == "remove":
            sampler.remove(slots)
            model.write(slots, [None] * len(slots))
        elif action == "update":
            sampler.update(slots, priorities)
            model.update(slots, [model.versions[slot] for slot in slots], priorities)
        elif draws:
            draw, versions = draws[rng.integers(len(draws))]
            priorities = rng.random(len(versions)) * 80
            sampler.update(draw, priorities)
            model.update(host(draw.indices), versions, priorities)

        masses = model.masses(alpha, eps)
        assert len(sampler) == sum(priority is not None for priority in model.priorities)
        assert sampler.num_drawable == np.count_nonzero(masses)
        np.testing.assert_allclose(
            host(sampler.probabilities(range(capacity))), masses / (masses.sum() or 1), 1e-12
        )
        if masses.any():
            draw = sampler.sample(9, beta=0.7, stratified=True)
            indices = host(draw.indices)
            assert np.all(np.diff(indices) >= 0)
            weights = (masses[indices] / masses.sum()) ** -0.7
            largest = (
                weights.max() if normalize == "batch" else (masses[masses > 0].min() / masses.sum()) ** -0.7
            )
            np.testing.assert_allclose(host(draw.weights), weights / largest, 1e-6)
            draws.append((draw, [model.versions[slot] for slot in indices]))


@pytest.mark.parametrize("stratified", [True, False])
def test_draws_follow_the_masses(device, stratified):
    sampler = PrioritizedSampler(12, device=device, seed=0)
    sampler.add(range(10), np.arange(10))
    draw = sampler.sample((5000, 4), stratified=stratified)
    assert fits(draw.indices, np.arange(10) ** 0.6 + 1e-6**0.6)
    assert [(host(part).dtype, part.shape) for part in (draw.indices, draw.weights, draw.stamps)] == [
        (dtype, (5000, 4)) for dtype in (np.int64, np.float32, np.int32)
    ]


def test_a_late_priority_never_lands_on_a_newer_item(device):
    sampler = PrioritizedSampler(2, alpha=1, eps=0, device=device)
    sampler.add([0])
    draw = sampler.sample(1)
    sampler.add([0, 1], [3, 1])
    sampler.update(draw, [100])
    sampler.add([1])  # Nor does it count as the largest so far.
    assert host(sampler.probabilities([0, 1])).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_a_priority_of_zero(device, normalize):
    sampler = PrioritizedSampler(3, eps=0, normalize=normalize, device=device, seed=0)
    sampler.add([0, 1, 2], [1, 0, 4])
    draw = sampler.sample(500)
    assert set(host(draw.indices)) == {0, 2}
    assert np.all((host(draw.weights) > 0) & (host(draw.weights) <= 1))
    assert (len(sampler), sampler.num_drawable) == (3, 2)


def test_bad_calls_change_nothing(device):
    sampler = PrioritizedSampler(4, alpha=2, device=device, seed=0)
    sampler.add([0, 1])
    draw = sampler.sample(2)
    before = sampler.state_dict()
    for call, error, message in [
        (lambda: sampler.update(draw, [9, -0.42]), ValueError, r"priorities\[1\] is -0.42.*abs\(td_error\)"),
        (lambda: sampler.update(draw, [9, np.nan]), ValueError, "nan"),
        (lambda: sampler.update(draw, [9, 1e200]), ValueError, "overflow"),
        (lambda: sampler.update(draw, [1, 2, 3]), ValueError, "shape"),
        (lambda: sampler.update(Draw([0, 1], None, [1]), 1), ValueError, "stamps"),
        (lambda: sampler.update([0, 4], 9), IndexError, "indices"),
        (lambda: sampler.add([2, 3], [9, np.inf]), ValueError, "finite"),
        (lambda: sampler.add([2, -1]), IndexError, "indices"),
        (lambda: sampler.remove([0, 4]), IndexError, "indices"),
        (lambda: sampler.probabilities([4]), IndexError, "indices"),
        (lambda: sampler.sample(2, beta=-1), ValueError, "beta"),
        (lambda: sampler.sample(2, beta=float("nan")), ValueError, "beta"),
        (lambda: sampler.sample(2, beta="0.4"), TypeError, "beta"),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert_same(sampler.state_dict(), before)


def test_an_empty_sampler(device):
    sampler = PrioritizedSampler(4, device=device)
    sampler.update([0], 5)
    assert sampler.sample(0).indices.shape == (0,)
    with refused(sampler, ValueError):
        sampler.sample(1)


@pytest.mark.parametrize(
    "options", [{"alpha": -1}, {"eps": np.nan}, {"normalize": "max"}, {"alpha": 9, "eps": 1e99}]
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PrioritizedSampler(4, **options)


@pytest.mark.parametrize("normalize", ["batch", "buffer"])
def test_a_new_alpha_is_as_if_it_had_always_been(device, normalize):
    priorities = np.array([0, 1e-9, 0.3, 7, 1e6])
    changed, direct = (
        PrioritizedSampler(8, alpha, 1e-3, normalize, device=device, seed=0) for alpha in (0.3, 1.7)
    )
    for sampler in (changed, direct):
        sampler.add(range(6), [*priorities, 5])
        sampler.remove([5])
    before = {sampler: sampler.sample(2) for sampler in (changed, direct)}
    changed.alpha = 1.7
    np.testing.assert_allclose(host(changed.priorities(range(8))), [*priorities, 0, 0, 0], 1e-12, 1e-16)
    assert host(changed.priorities(range(8))).min() == 0
    for sampler in (changed, direct):
        sampler.update(before[sampler], 2)
        sampler.add([7])
    np.testing.assert_allclose(*(host(each.probabilities(range(8))) for each in (changed, direct)), 1e-12)
    np.testing.assert_allclose(*(host(each.sample(50).weights) for each in (changed, direct)), 1e-6)
    assert (changed.alpha, changed.max_priority, len(changed)) == (1.7, 1e6, 6)


def test_at_alpha_0_the_priorities_are_gone(device):
    sampler = PrioritizedSampler(4, eps=0, device=device)
    sampler.add([0, 1], [0, 9])
    sampler.alpha = 0
    assert host(sampler.probabilities(range(4))).tolist() == [0.5, 0.5, 0, 0]
    for call in (lambda: sampler.priorities([0]), lambda: setattr(sampler, "alpha", 0.5)):
        with pytest.raises(ValueError, match="priorities are gone"):
            call()
    assert sampler.alpha == 0


def test_max_priority_can_be_lowered_and_rises_again(device):
    sampler = PrioritizedSampler(4, alpha=1, eps=0, device=device)
    sampler.add([0], 100)
    sampler.max_priority = 0.25
    sampler.add([1])
    sampler.update([0], 0.5)
    sampler.add([2])
    np.testing.assert_allclose(host(sampler.priorities([[0, 1], [2, 3]])), [[0.5, 0.25], [0.5, 0]], 1e-14)
    assert sampler.to("cpu").max_priority == 0.5
