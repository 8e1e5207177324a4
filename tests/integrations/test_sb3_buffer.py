"""Our buffer for Stable-Baselines3 against SB3's own, fed the same steps."""

import copy
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import ROOT, assert_same, fits, run_python

pytestmark = pytest.mark.needs("stable_baselines3")

FIXTURE = ROOT / "tests" / "integrations" / "fixtures" / "sb3_buffer_format_1.pickle"


def space_of(kind):
    from gymnasium import spaces

    return {
        "vector": lambda: spaces.Box(-9, 9, (3,), np.float32),
        "doubles": lambda: spaces.Box(-9, 9, (2, 2), np.float64),
        "scalar": lambda: spaces.Box(-9, 9, (), np.float32),
        "image": lambda: spaces.Box(0, 255, (2, 20, 20), np.uint8),
        "discrete": lambda: spaces.Discrete(1000),
        "multi_discrete": lambda: spaces.MultiDiscrete([1000, 1000]),
        "binary": lambda: spaces.MultiBinary(40),
        # The keys are named like the fields of a row, and must not be taken for them.
        "dict": lambda: spaces.Dict(
            obs=space_of("vector"), reward=space_of("discrete"), action=space_of("image")
        ),
    }[kind]()


def ours(size=100, obs="vector", action="vector", envs=1, **options):
    from arraysample.integrations import sb3

    return sb3.ReplayBuffer(size, space_of(obs), space_of(action), "cpu", envs, **options)


def theirs(buffer):
    """SB3's buffer of the same kind, with room for all that a test adds."""
    from stable_baselines3.common import buffers

    arguments = 100 * buffer.n_envs, buffer.observation_space, buffer.action_space, "cpu", buffer.n_envs
    options = {"handle_timeout_termination": buffer.handle_timeout_termination}
    if buffer.n_steps > 1:
        return buffers.NStepReplayBuffer(*arguments, **options, n_steps=buffer.n_steps, gamma=buffer.gamma)
    cls = buffers.DictReplayBuffer if isinstance(buffer.obs_shape, dict) else buffers.ReplayBuffer
    return cls(*arguments, **options)


def steps(buffer, seed=0, ends=0.25):
    """Yield `add`'s arguments as a model passes them, with episodes that terminate or are truncated."""
    from stable_baselines3.common.vec_env.subproc_vec_env import _stack_obs

    rng, envs = np.random.default_rng(seed), buffer.n_envs
    observations, actions = copy.deepcopy((buffer.observation_space, buffer.action_space))
    observations.seed(seed)
    actions.seed(seed + 1)
    now = [observations.sample() for _ in range(envs)]
    while True:
        after, done = [observations.sample() for _ in range(envs)], rng.random(envs) < ends
        infos = [{"TimeLimit.truncated": bool(rng.integers(2))} if flag else {} for flag in done]
        action = np.array([actions.sample() for _ in range(envs)])
        yield (
            _stack_obs(now, observations),
            _stack_obs(after, observations),
            action,
            rng.normal(size=envs),
            done,
            infos,
        )
        now = [observations.sample() if flag else obs for flag, obs in zip(done, after, strict=True)]


def feed(source, count, *buffers):
    for arguments in itertools.islice(source, count):
        for buffer in buffers:
            buffer.add(*copy.deepcopy(arguments))


def leaves(samples):
    for part in samples:
        if part is not None:
            yield from part.values() if isinstance(part, dict) else [part]


def rows(samples):
    return np.hstack([leaf.numpy().reshape(len(leaf), -1).astype(np.float64) for leaf in leaves(samples)])


def drawn(buffer, env=None, draws=1500):
    """The distinct transitions that a buffer gives, sorted."""
    every = np.ascontiguousarray(rows(buffer.sample(draws, env)))
    distinct = {row.tobytes(): row for row in every}
    return np.array(sorted(distinct.values(), key=lambda row: row[:3].tolist() + row[-8:].tolist()))


def found_in(some, every):
    return np.array([np.isclose(every, row, rtol=1e-5, atol=1e-6).all(1).any() for row in some])


def assert_alike(buffer, own, env=None, missing=0):
    """Both give the same transitions in the same form, except that ours may lack a few."""
    got, wanted = buffer.sample(5, env), own.sample(5, env)
    assert type(got) is type(wanted) and (got.discounts is None) == (wanted.discounts is None)
    for a, b in zip(leaves(got), leaves(wanted), strict=True):
        assert (type(a), a.shape, a.dtype, a.device) == (type(b), b.shape, b.dtype, b.device)
        assert a.is_contiguous()
    if isinstance(wanted.observations, dict):
        assert list(got.observations) == list(got.next_observations) == list(wanted.observations)
    got, wanted = drawn(buffer, env), drawn(own, env)
    assert found_in(got, wanted).all()
    assert (~found_in(wanted, got)).sum() <= missing


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(
    ("obs", "action"),
    [
        ("vector", "vector"),
        ("doubles", "doubles"),
        ("image", "discrete"),
        ("discrete", "discrete"),
        ("multi_discrete", "multi_discrete"),
        ("binary", "binary"),
        ("vector", "scalar"),
        ("dict", "vector"),
    ],
)
def test_spaces(obs, action, envs):
    buffer = ours(100, obs, action, envs)
    own, source = theirs(buffer), steps(buffer)
    for count in (1, 11):
        feed(source, count, buffer, own)
        assert_alike(buffer, own)
        assert (buffer.size(), buffer.pos, buffer.full) == (own.size(), own.pos, own.full)


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 20), st.booleans(), st.integers(0, 99))
def test_truncation_and_n_steps(envs, n_steps, count, timeouts, seed):
    buffer = ours(200, envs=envs, n_steps=n_steps, gamma=0.9, handle_timeout_termination=timeouts)
    own = theirs(buffer)
    feed(steps(buffer, seed), count, buffer, own)
    assert_alike(buffer, own, missing=envs * (n_steps - 1))


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 8), st.integers(0, 99))
def test_a_ring_that_wraps_can_always_be_drawn_from(envs, n_steps, size, seed):
    buffer = ours(size * envs, envs=envs, n_steps=n_steps)
    own, source = theirs(buffer), steps(buffer, seed)
    for count in range(1, 25):
        feed(source, 1, buffer, own)
        assert len(buffer.sample(2).rewards) == 2
        assert (buffer.size(), buffer.pos, buffer.full) == (min(count, size), count % size, count >= size)
    got = drawn(buffer, draws=300)
    assert found_in(got, drawn(own)).all()
    recent = own.observations[own.pos - max(size, n_steps + 1) : own.pos].reshape(-1, 3)
    assert found_in(got[:, :3], recent).all()


def test_a_long_episode_fills_the_whole_size_and_is_drawn_uniformly():
    buffer = ours(20, envs=2)
    own = theirs(buffer)
    feed(steps(buffer, ends=0), 35, buffer, own)
    rewards, numbers = np.unique(buffer.sample(5000).rewards, return_inverse=True)
    np.testing.assert_array_equal(rewards, np.sort(own.rewards[25:35], None))
    assert fits(numbers, np.ones(20))


def test_sample_before_any_n_step_return_is_complete():
    buffer = ours(envs=2, n_steps=4)
    own, source = theirs(buffer), steps(buffer, ends=0)
    for _ in range(3):
        feed(source, 1, buffer, own)
        assert_alike(buffer, own)
    assert not np.array_equal(rows(buffer.sample(30)), rows(buffer.sample(30)))
    feed(source, 5, buffer, own)
    assert_alike(buffer, own, missing=6)
    assert np.allclose(buffer.sample(100).discounts, 0.99**4)


def test_n_steps_with_dict_observations():
    """SB3 has no such buffer, so its plain one gets a part of each observation."""
    buffer = ours(obs="dict", n_steps=3)
    own = theirs(ours(n_steps=3))
    for obs, next_obs, *rest in itertools.islice(steps(buffer), 20):
        buffer.add(obs, next_obs, *rest)
        own.add(obs["obs"], next_obs["obs"], *rest)
    got = buffer.sample(300)
    got = got._replace(observations=got.observations["obs"], next_observations=got.next_observations["obs"])
    assert found_in(rows(got), drawn(own)).all()


@pytest.mark.parametrize(("obs", "n_steps"), [("vector", 1), ("vector", 3), ("dict", 1)])
def test_vec_normalize_applies_at_draw_time(obs, n_steps):
    import gymnasium
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    class Shifted(VecNormalize):
        def normalize_reward(self, reward):
            return super().normalize_reward(reward) + 1

    buffer, env = ours(obs=obs, envs=2, n_steps=n_steps), gymnasium.Env()
    env.observation_space, env.action_space = buffer.observation_space, buffer.action_space
    normalizer = Shifted(DummyVecEnv([lambda: env]), norm_obs_keys=["obs"] if obs == "dict" else None)
    own = theirs(buffer)
    feed(steps(buffer), 10, buffer, own)
    (normalizer.obs_rms["obs"] if obs == "dict" else normalizer.obs_rms).mean += 2
    normalizer.ret_rms.var *= 0.01
    assert_alike(buffer, own, normalizer, missing=2 * (n_steps - 1))
    assert_alike(buffer, own, missing=2 * (n_steps - 1))


@pytest.mark.parametrize(("obs", "n_steps"), [("vector", 1), ("vector", 3), ("dict", 1)])
@pytest.mark.parametrize("which", [[0, 1, 2], [1]])
def test_an_unsignalled_reset_truncates_the_episode(obs, n_steps, which):
    buffer = ours(obs=obs, envs=3, n_steps=n_steps)
    own, source = theirs(buffer), steps(buffer, ends=0)
    feed(source, 4, buffer, own)
    own.dones[3, which] = own.timeouts[3, which] = 1
    first, *rest = next(source)
    (first["obs"] if obs == "dict" else first)[which, 2] += 1
    feed([(first, *rest)], 1, buffer, own)
    feed(source, 4, buffer, own)
    assert_alike(buffer, own, missing=3 * (n_steps - 1))


def test_episodes_of_equal_or_nan_observations():
    buffer, obs = ours(n_steps=3, gamma=1), np.full((1, 3), np.nan, np.float32)
    for reward, done in ((1, False), (10, True), (100, False), (1000, True)):
        buffer.add(obs, obs, np.zeros((1, 3)), [reward], [done], [{}])
    assert set(buffer.sample(200).rewards.ravel().tolist()) == {11, 10, 1100, 1000}


def test_reset():
    buffer = ours(envs=2)
    own, source = theirs(buffer), steps(buffer, ends=0)
    feed(source, 60, buffer)
    buffer.reset()
    assert (buffer.size(), buffer.full) == (0, False)
    with pytest.raises(ValueError):
        buffer.sample(1)
    feed(source, 3, buffer, own)
    assert_alike(buffer, own)


def test_input_in_any_form_gives_the_same():
    import torch

    forms = [
        lambda value: value,
        lambda value: value.tolist(),
        lambda value: value.astype(np.float64),
        np.asfortranarray,
        torch.from_numpy,
        lambda value: value[0],
    ]
    results = []
    for form in forms:
        np.random.seed(0)
        buffer = ours(obs="image", action="discrete", n_steps=2)
        for *arrays, infos in itertools.islice(steps(buffer), 6):
            buffer.add(*map(form, arrays), infos)
        results.append(buffer.sample(30))
        assert_same(results[-1], results[0])


def test_arguments_may_be_reused_after_add():
    buffer = ours()
    own = theirs(buffer)
    obs, next_obs = np.zeros((2, 1, 3), np.float32)
    for first, last, *rest in itertools.islice(steps(buffer), 10):
        obs[:], next_obs[:] = first, last
        for one in (buffer, own):
            one.add(obs, next_obs, *rest)
    assert_alike(buffer, own)


@pytest.mark.parametrize("ends", [0, 1])
@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, np.zeros((3, 2)), r"^obs has shape \(3, 2\); with n_envs=2 it must be \(2, 3\)"),
        (1, np.full((2, 3), 1e300), r"next_obs\[0, 0\] is 1e\+300"),
        (2, np.array([1, 1.5]), r"action\[1\] is 1.5, which would not survive as int64"),
        (3, np.zeros(3), "reward has shape"),
        (3, np.array([0, 1e300]), r"reward\[1\] is 1e\+300"),
        (4, np.array([0, 2]), r"done\[1\] is 2"),
    ],
)
def test_a_refused_add_changes_nothing(place, value, message, ends):
    buffer = ours(6, action="discrete", envs=2, n_steps=2)
    source = steps(buffer, ends=ends)
    feed(source, 5, buffer)
    before, arguments = pickle.dumps(buffer), list(next(source))
    arguments[place] = value
    with pytest.raises(ValueError, match=message):
        buffer.add(*arguments)
    assert pickle.dumps(buffer) == before


def test_other_refusals():
    buffer = ours(obs="dict", envs=2)
    obs, *rest, infos = next(steps(buffer, ends=1))
    with pytest.raises(ValueError, match="obs must be a dict with the keys"):
        buffer.add({"obs": obs["obs"]}, *rest, infos)
    with pytest.raises(ValueError, match="infos has length 1"):
        buffer.add(obs, *rest, infos[:1])
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    with pytest.raises(TypeError, match="Call sample"):
        buffer._get_samples(np.arange(2))
    for options in ({"n_steps": 0}, {"gamma": 1.5}, {"envs": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            ours(**options)


@pytest.mark.parametrize("call", [1, 2, 3])
@pytest.mark.parametrize("retry", [False, True])
def test_an_interrupted_add_joins_no_wrong_rows(call, retry, monkeypatch):
    from arraysample import TrajectoryBuffer

    buffer, calls, add = ours(), itertools.count(1), TrajectoryBuffer.add
    own = theirs(buffer)

    def interrupted(*arguments):
        add(*arguments)
        if next(calls) == call:
            raise KeyboardInterrupt

    monkeypatch.setattr(TrajectoryBuffer, "add", interrupted)
    for arguments in itertools.islice(steps(buffer, ends=0), 5):
        own.add(*arguments)
        try:
            buffer.add(*arguments)
        except KeyboardInterrupt:
            feed([arguments], retry, buffer)
    assert_alike(buffer, own, missing=call == 1 and not retry)


def test_the_global_generator_seeds_it():
    def batch(seed):
        np.random.seed(seed)
        buffer = ours()
        feed(steps(buffer), 20, buffer)
        return rows(buffer.sample(20))

    assert np.array_equal(batch(1), batch(1)) and not np.array_equal(batch(1), batch(2))


def test_batches_go_to_an_assigned_device():
    import torch

    buffer = ours(obs="dict", n_steps=2)
    feed(steps(buffer), 5, buffer)
    buffer.device = torch.device("meta")
    assert {leaf.device.type for leaf in leaves(buffer.sample(2))} == {"meta"}


@pytest.mark.parametrize("count", [0, 7, 30])
def test_a_pickle_continues_with_the_same_draws(count):
    buffer = ours(20, "dict", envs=2, n_steps=2)
    source = steps(buffer)
    feed(source, count, buffer)
    data = pickle.dumps(buffer)
    assert b"arraysample.integrations.sb3" in data and b"sb3._" not in data and b"arraysample._" not in data
    loaded = pickle.loads(data)
    feed(source, 3, buffer, loaded)
    assert_same(loaded.sample(50), buffer.sample(50))


def test_a_stored_pickle_opens():
    """It holds observations 0 to 5 with rewards 1 to 5. The episode was truncated at observation 2."""
    buffer = pickle.loads(FIXTURE.read_bytes())
    buffer.add([5], [6], [0], [6], [True], [{}])
    assert drawn(buffer).tolist() == [
        [0, 0, 2, 0, 2, 0.25],
        [1, 0, 2, 0, 2, 0.5],
        [2, 0, 4, 0, 5, 0.25],
        [3, 0, 5, 0, 6.5, 0.25],
        [4, 0, 6, 1, 8, 0.25],
        [5, 0, 6, 1, 6, 0.5],
    ]
    with pytest.raises(ValueError, match="Upgrade arraysample"):
        buffer.__setstate__({**buffer.__getstate__(), "format": 2})


def test_images_take_half_the_memory():
    from gymnasium import spaces
    from stable_baselines3.common import buffers

    from arraysample.integrations import sb3

    def held(cls):
        tracemalloc.start()
        try:
            buffer = cls(500, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4), "cpu")
            feed(steps(buffer), 3, buffer)
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    held(sb3.ReplayBuffer)  # This loads the kernels.
    assert 0.5 <= held(sb3.ReplayBuffer) / held(buffers.ReplayBuffer) <= 0.55


def test_a_missing_library_names_its_extra():
    script = """
import importlib, sys
sys.modules.update(stable_baselines3=None, torchrl=None, torch=None)
for name in ("sb3", "torchrl"):
    try:
        importlib.import_module("arraysample.integrations." + name)
    except ImportError as error:
        print(error)
"""
    printed = run_python("-c", script)
    assert '"arraysample[sb3]"' in printed and '"arraysample[torchrl]"' in printed
