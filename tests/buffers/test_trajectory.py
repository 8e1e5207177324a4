import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arraysample import TrajectoryBuffer
from tests.support.helpers import assert_same, host, refused


class Model:
    """Keeps every episode for ever, as a list of its rows' times, and answers by looking."""

    def __init__(self, rows, num_envs, windows, period, n_step, next_fields, autoreset):
        self.__dict__.update(locals())
        self.episodes = [[{"times": [], "length": None}] for _ in range(num_envs)]
        self.now = 0

    def add(self, done):
        for episodes, ended in zip(self.episodes, done, strict=True):
            episode = episodes[-1]
            episode["times"].append(self.now)
            if ended and episode["length"] is None:
                episode["length"] = len(episode["times"])
            if episode["length"] and len(episode["times"]) == self.last_row(episode) + 1:
                episodes.append({"times": [], "length": None})
        self.now += 1

    def last_row(self, episode):
        return episode["length"] - (self.autoreset == "same_step") if episode["length"] else np.inf

    def expected(self, episode, position):
        """What a draw of this step gives, as times; None if a row that it needs is not in the ring."""
        length = episode["length"] or np.inf
        steps = min(self.n_step, length - position)
        rows = {("t",): [position], ("steps",): [position + steps - 1]}
        for name, offsets in self.windows.items():
            rows["data", name] = [position + offset for offset in offsets]
        for name in self.next_fields:
            rows["next", name] = [position + steps + offset for offset in self.windows.get(name, [0])]
        masks = {name: [0 <= row < length for row in rows["data", name]] for name in self.windows}
        rows = {key: [min(max(row, 0), self.last_row(episode)) for row in rows[key]] for key in rows}
        for row in sum(rows.values(), []):  # noqa: RUF017
            if row >= len(episode["times"]) or episode["times"][row] < self.now - self.rows:
                return None
        return {key: [episode["times"][row] for row in rows[key]] for key in rows}, masks, steps

    def drawable(self):
        found = {}
        for env, episodes in enumerate(self.episodes):
            for episode in episodes:
                for position, time in list(enumerate(episode["times"][: episode["length"]]))[:: self.period]:
                    if answer := self.expected(episode, position):
                        found[time % self.rows * self.num_envs + env] = (env, *answer)
        return found


offsets = st.lists(st.integers(-3, 4), min_size=1, max_size=4)


@settings(max_examples=300)
@given(
    windows=st.dictionaries(st.sampled_from("ab"), offsets),
    next_fields=st.lists(st.sampled_from("ac"), unique=True),
    autoreset=st.sampled_from(["next_step", "same_step"]),
    num_envs=st.integers(1, 3),
    period=st.integers(1, 3),
    n_step=st.integers(1, 4),
    spare=st.sampled_from([0, 1, 5]),
    end_chance=st.sampled_from([0, 0.15, 0.5, 1]),
    seed=st.integers(0, 99),
)
def test_windows_follow_the_model(
    device, windows, next_fields, autoreset, num_envs, period, n_step, spare, end_chance, seed
):
    if device == "cuda" and seed % 8:  # The emulator takes a share of the examples.
        return
    rng = np.random.default_rng(seed)
    next_fields = next_fields if autoreset == "next_step" else []
    reach = [0, n_step - 1, *(offset for window in windows.values() for offset in window)]
    reach += [n_step + max(windows.get(name, [0])) for name in next_fields]
    rows = max(reach) - min(reach) + 1 + spare
    options = (num_envs, windows, period, n_step, next_fields, autoreset)
    if rows - spare > 1:
        with pytest.raises(ValueError, match="Raise capacity"):
            TrajectoryBuffer((rows - spare - 1) * num_envs, *options)
    buffer = TrajectoryBuffer(rows * num_envs - (num_envs - 1), *options, device=device, seed=0)
    model = Model(rows, *options)
    for now in range(3 * rows + 2):
        label = now * 10 + np.arange(num_envs)
        done = rng.random(num_envs) < end_chance
        buffer.add({"a": label, "b": {"inner": label}, "c": label}, done)
        model.add(done)
        drawable = model.drawable()
        assert np.flatnonzero(host(buffer.probabilities(range(buffer.capacity)))).tolist() == sorted(drawable)
        assert (len(buffer), buffer.num_drawable) == (min(now + 1, rows) * num_envs, len(drawable))
        if not drawable:
            continue
        batch = buffer.sample(len(drawable))
        batch.data["b"] = batch.data["b"]["inner"]
        for j, slot in enumerate(host(batch.indices)):
            env, times, masks, steps = drawable[slot]
            assert host(batch.steps)[j] == steps
            assert {name: host(mask)[:, j].tolist() for name, mask in batch.masks.items()} == masks
            for kind, values in (("data", batch.data), ("next", batch.next)):
                assert list(values) == (list("abc") if kind == "data" else next_fields)
                for name, value in values.items():
                    labels = [time * 10 + env for time in times.get((kind, name), times["t",])]
                    assert host(value)[..., j].tolist() == (labels if name in windows else labels[0])


def test_environments_are_never_mixed(device):
    buffer = TrajectoryBuffer(20, num_envs=2, windows={"reward": range(3)}, device=device, seed=0)
    for _ in range(25):
        buffer.add({"reward": [1, 100]}, [False, False])
    batch = buffer.sample(50)
    assert_same(host(batch.data["reward"]).sum(0), np.where(host(batch.indices) % 2, 300, 3))


def test_next_after_a_truncation(device):
    buffer = TrajectoryBuffer(
        20, windows={"obs": range(-3, 1)}, n_step=3, next_fields=["obs"], autoreset="next_step", device=device
    )
    for obs in range(100, 105):
        buffer.add({"obs": [obs]}, [obs == 103])
    batch = buffer.sample(4, stratified=True)
    assert host(batch.indices).tolist() == [0, 1, 2, 3]
    assert host(batch.steps).tolist() == [3, 3, 2, 1]
    assert host(batch.next["obs"])[:, 3].tolist() == [101, 102, 103, 104]


def test_an_update_never_makes_a_step_drawable(device):
    buffer = TrajectoryBuffer(4, windows={"x": [-1, 1]}, alpha=1, eps=0, device=device)
    for x in range(2):
        buffer.add({"x": [x]}, [False])
    batch = buffer.sample(1)
    buffer.update([0, 1, 2], 5)
    assert host(buffer.probabilities(range(4))).tolist() == [1, 0, 0, 0]
    buffer.add({"x": [2]}, [False])  # Step 1 enters at the largest priority.
    assert host(buffer.probabilities(range(4))).tolist() == [0.5, 0.5, 0, 0]
    for x in (3, 4, 5):
        buffer.add({"x": [x]}, [False])
    buffer.update(batch, 100)
    assert host(buffer.probabilities(range(4))).tolist() == [0.5, 0, 0, 0.5]
    assert host(buffer[[0, 1]]["x"]).tolist() == [4, 5]


def test_a_refused_step_changes_nothing(device):
    buffer = TrajectoryBuffer(8, num_envs=2, windows={"x": range(2)}, device=device)
    with pytest.raises(ValueError, match="windows names 'x'"):
        buffer.add({"y": [1, 2]}, [0, 0])
    buffer.add({"x": [1, 2]}, [0, 0])
    before = buffer.state_dict()
    for step, done, message in [
        ({"x": [1, 2]}, False, "done has shape"),
        ({"x": [1, 2]}, [0, 0.5], r"done\[1\] is 0.5"),
        ({"x": [1, 2, 3]}, [0, 0], "shape"),
        ({"x": [1, 2.5]}, [1, 1], "survive"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.add(step, done)
        assert_same(buffer.state_dict(), before)
    with refused(buffer, ValueError):
        buffer.sample(1)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"next_fields": ["x"], "autoreset": "same_step"}, ValueError),
        ({"autoreset": "disabled"}, ValueError),
        ({"windows": {"x": []}}, ValueError),
        ({"windows": {"x": 4}}, TypeError),
        ({"windows": {"x": [0.5]}}, TypeError),
        ({"windows": {"x": range(10**12)}}, ValueError),
        ({"n_step": 0}, ValueError),
        ({"period": 0}, ValueError),
        ({"num_envs": 0}, ValueError),
    ],
)
def test_bad_settings(options, error):
    with pytest.raises(error, match=next(iter(options))):
        TrajectoryBuffer(100, **options)


def test_a_huge_window_is_refused_before_it_is_listed():
    for capacity, window in ((100, itertools.count()), (10**9, range(-(10**9), 10**9, 3))):
        with pytest.raises(ValueError, match="windows"):
            TrajectoryBuffer(capacity, windows={"x": window})


@pytest.mark.needs("gymnasium")
@pytest.mark.parametrize("autoreset", ["next_step", "same_step"])
def test_n_step_targets_from_gymnasium(device, autoreset):
    """Check against gymnasium's own frame stacks, and returns added up episode by episode."""
    import gymnasium as gym

    mode = gym.vector.AutoresetMode[autoreset.upper()]
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.wrappers.FrameStackObservation(gym.make("CartPole-v1", max_episode_steps=15), 4)] * 3,
        autoreset_mode=mode,
    )
    windows = {"obs": range(-3, 1), "reward": range(3), "terminated": range(3)}
    next_fields = ["obs"] if autoreset == "next_step" else []
    buffer = TrajectoryBuffer(240, 3, windows, 1, 3, next_fields, autoreset, device=device, seed=0)
    rng, log = np.random.default_rng(0), []
    stacks, _ = envs.reset(seed=0)
    for now in range(130):
        following, reward, terminated, truncated, _ = envs.step(rng.integers(0, 2, 3))
        reward = reward * rng.random(3)
        step = {"obs": stacks[:, -1], "reward": reward, "terminated": terminated, "time": np.full(3, now)}
        buffer.add(step, terminated | truncated)
        log.append((stacks, reward, terminated, truncated, following))
        stacks = following

    batch = buffer.sample(400)
    data, masks = {name: host(value) for name, value in batch.data.items()}, host(batch.masks["reward"])
    returns = (data["reward"] * masks * 0.9 ** np.arange(3)[:, None]).sum(0)
    stopped = (data["terminated"] & masks).any(0)
    endings = set()
    for j, (now, env) in enumerate(zip(data["time"], host(batch.indices) % 3, strict=True)):
        expected = 0
        for k in range(1, 4):
            _, reward, terminated, truncated, following = (part[env] for part in log[now + k - 1])
            expected += 0.9 ** (k - 1) * reward
            if terminated or truncated:
                break
        endings.add((bool(terminated), bool(truncated)))
        assert (host(batch.steps)[j], stopped[j], returns[j]) == (k, terminated, pytest.approx(expected))
        assert_same(data["obs"][:, j], log[now][0][env])
        if next_fields:
            assert_same(host(batch.next["obs"])[:, j], following)
    assert endings >= {(False, False), (True, False), (False, True)}
