"""Programs that would be silently wrong if a buffer guessed, or trusted its caller."""

import copy
import pickle

import numpy as np
import pytest

from arraysample import Draw, PrioritizedSampler, ReplayBuffer, TrajectoryBuffer, load, save
from tests.support.helpers import fits, host, refused


def pairs(buffer):
    batch = buffer.gather(buffer.newest(99))
    return list(zip(host(batch.data["obs"]).tolist(), host(batch.next["obs"]).tolist(), strict=True))


def test_the_default_does_not_guess_how_an_episode_ends(device):
    buffer = TrajectoryBuffer(9, next_fields=["obs"], device=device)
    buffer.add({"obs": [0]}, [False])
    with refused(buffer, ValueError, 'final=.*"next_step".*"same_step"'):
        buffer.add({"obs": [1]}, [True])
    buffer.add({"obs": [1]}, [True], final={"obs": [2]})
    buffer.add({"obs": [10]}, [True], final={"obs": [11]})
    assert pairs(buffer) == [(0, 1), (1, 2), (10, 11)]


@pytest.mark.parametrize("reloads", [False, True])
def test_two_episodes_are_never_joined(device, reloads, tmp_path):
    buffer = TrajectoryBuffer(9, next_fields=["obs"], device=device)
    buffer.add({"obs": [0]}, [False], final={"obs": [1]})
    if reloads:
        save(buffer, tmp_path / "file")
        buffer = load(tmp_path / "file")
    with refused(buffer, ValueError, "end_episodes"):
        buffer.add({"obs": [500]}, [False], final={"obs": [501]})
    buffer.end_episodes()
    buffer.add({"obs": [500]}, [True], final={"obs": [501]})
    assert pairs(buffer) == [(0, 1), (500, 501)]


def test_a_step_meets_its_final_in_the_stored_dtype_and_nan_equals_itself(device):
    buffer = TrajectoryBuffer(9, dtypes={"obs": np.float32}, device=device)
    buffer.add({"obs": [[0, 0, 0]]}, [False], final={"obs": np.float64([[0.1, np.nan, 0.0]])})
    buffer.add({"obs": np.float32([[0.1, -np.nan, -0.0]])}, [False])
    assert len(buffer) == 2


def test_the_last_reward_counts_once(device):
    buffer = TrajectoryBuffer(9, windows={"reward": range(3)}, fill="zero", device=device)
    buffer.add({"obs": [0], "reward": [1]}, [True], final={"obs": [1]})
    assert host(buffer.sample(1).data["reward"]).ravel().tolist() == [1, 0, 0]


def test_a_call_does_not_overwrite_its_own_rows(device):
    buffer, steps = TrajectoryBuffer(100, num_envs=10, device=device), np.zeros((50, 1))
    with pytest.raises(ValueError, match="environment 0, whose ring holds 10"):
        buffer.extend(steps, steps, env_ids=[0])
    assert len(buffer) == 0


@pytest.mark.parametrize("width", [2, 3, 5, 300])
def test_every_order_of_a_default_batch_is_as_likely(width):
    sampler = PrioritizedSampler(width, seed=0)
    sampler.add(range(width))
    rows = sampler.sample((20_000, width)).indices
    assert (np.sort(rows) == np.arange(width)).all()
    kinds = min(width, 5)
    law = 1 - np.eye(kinds) / (width // kinds)
    for first, second in ((0, 1), (0, width - 1)):
        assert fits(rows[:, first] % kinds * kinds + rows[:, second] % kinds, law)


def test_equal_seeds_do_not_make_one_buffer_of_two(tmp_path):
    one, other = (ReplayBuffer(4, alpha=1, eps=0, seed=0) for _ in range(2))
    for buffer in (one, other):
        buffer.add(0)
    batch = one.sample(1)
    with pytest.raises(ValueError, match="another buffer"):
        other.update(batch, 7)
    save(one, tmp_path / "file")
    relatives = copy.deepcopy(one), pickle.loads(pickle.dumps(one)), load(tmp_path / "file")
    by_hand = Draw(batch.indices, batch.weights, batch.stamps)
    for buffer, draw in [*((relative, batch) for relative in relatives), (other, by_hand)]:
        buffer.update(pickle.loads(pickle.dumps(draw)), 7)
        assert buffer.priorities(0) == pytest.approx(7)


def test_a_draw_from_before_a_loaded_state_cannot_overwrite_a_newer_item(device):
    buffer = ReplayBuffer(4, device=device)
    buffer.add({"x": 0})
    earlier = buffer.state_dict()
    buffer.add({"x": 1})
    batch = buffer.gather([0, 1])
    buffer.load_state_dict(earlier)
    buffer.add({"x": 2})
    buffer.write(batch, {"x": [7, 7]})
    assert host(buffer[:]["x"]).tolist() == [7, 2]


def test_iteration_reaches_every_written_slot():
    buffer = TrajectoryBuffer(60, num_envs=2)
    buffer.extend(np.arange(20)[:, None], np.zeros((20, 1), bool), env_ids=[0])
    buffer.add([20], [False], env_ids=[1])
    assert sorted(buffer) == list(range(21)) and list(reversed(buffer)) == list(buffer)[::-1]


def test_text_comes_back_exactly():
    buffer = ReplayBuffer(4)
    buffer.add({"x": b"ab\0", "y": ""})
    buffer.extend({"x": [b""], "y": ["\ud800 a longer one\0"]})
    assert buffer[:] == {"x": [b"ab\0", b""], "y": ["", "\ud800 a longer one\0"]}


def test_one_name_needs_no_list():
    buffer = ReplayBuffer(4)
    buffer.add((5, 6))
    assert buffer.get([0], 0) == {0: [5]}
