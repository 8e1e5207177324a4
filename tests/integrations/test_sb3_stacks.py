"""`frame_stack` against SB3's own buffers, behind a real `VecFrameStack`."""

import copy
import itertools
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.integrations.test_sb3_buffer import assert_alike, batch_of, feed, space_of, theirs
from tests.support.helpers import assert_same
from tests.support.interrupts import interrupted

pytestmark = pytest.mark.needs("stable_baselines3")


def image(*shape):
    from gymnasium import spaces

    return spaces.Box(0, 255, shape, np.uint8)


def stacked(space, depth=4, envs=2, ends=0.25, seed=0, order=None):
    """Environments whose frames are noise, and whose episodes terminate or are truncated at random."""
    import gymnasium
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

    rng = np.random.default_rng(seed)

    class Noise(gymnasium.Env):
        observation_space, action_space = copy.deepcopy(space), gymnasium.spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            done, cut = rng.random() < ends, rng.random() < 0.5
            return self.observation_space.sample(), rng.normal(), done and not cut, done and cut, {}

    Noise.observation_space.seed(seed)
    return VecFrameStack(DummyVecEnv([Noise] * envs), depth, order)


def steps(env):
    """Yield `add`'s arguments for an environment of array observations."""
    obs = env.reset().copy()
    for time in itertools.count():
        action = (np.arange(env.num_envs) + time) % 3
        after, reward, done, infos = env.step(action)
        ends = [info.get("terminal_observation", stack) for info, stack in zip(infos, after, strict=True)]
        yield obs, np.stack(ends), action, reward, done, infos
        obs = after.copy()


def ours(env, size=100, depth=4, **options):
    from arraysample.integrations import sb3

    settings = env.observation_space, env.action_space, "cpu", env.num_envs
    return sb3.ReplayBuffer(size, *settings, gamma=0.9, frame_stack=depth, **options)


@given(
    st.integers(1, 3),
    st.integers(2, 4),
    st.integers(1, 4),
    st.integers(1, 9),
    st.sampled_from([0, 0.25, 1]),
    st.integers(0, 99),
    st.booleans(),
)
def test_any_episodes_in_a_ring_that_wraps(envs, depth, n_steps, size, ends, seed, compress):
    env = stacked(space_of("doubles"), depth, envs, ends, seed)
    buffer, source = ours(env, size * envs, depth, n_steps=n_steps, compress=compress), steps(env)
    own = theirs(buffer)
    feed(source, seed % 5)  # So the first stack can be from the middle of an episode.
    for count in (1, 1, 2, 5, 12):
        feed(source, count, buffer, own)
        assert_alike(buffer, own)
    buffer = pickle.loads(pickle.dumps(buffer))
    feed(source, 2, buffer, own)
    assert_alike(buffer, own)
    assert buffer.sample(0).observations.shape == (0, 2, 2 * depth)


@pytest.mark.parametrize(
    ("kind", "order", "normalized"),
    [
        ((20, 20, 1), None, False),  # SB3 transposes these stacks.
        ((20, 20, 3), None, False),
        ((2, 20, 20), None, False),
        ((8, 8, 3), None, False),  # SB3 takes these stacks to have channels first.
        ((3, 8, 8), None, False),  # And these to have them last.
        ("doubles", "first", False),
        ("vector", None, True),
        ((2, 20, 20), None, True),
        ("dict", None, False),
        ("dict", None, True),
    ],
)
def test_a_model_stores_what_it_would_in_its_own_buffer(kind, order, normalized, tmp_path, monkeypatch):
    from gymnasium import spaces
    from stable_baselines3 import DQN
    from stable_baselines3.common.vec_env import VecNormalize

    from arraysample.integrations import sb3

    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))
    if kind == "dict":
        screen = image(1, 36, 36) if normalized else image(36, 36, 1)  # SB3 cannot transpose and normalise.
        space = spaces.Dict(screen=screen, state=space_of("vector"), grid=space_of("doubles"))
    else:
        space = space_of(kind) if isinstance(kind, str) else image(*kind)

    def collected(**options):
        env = stacked(space, order=order)
        if normalized:
            env = VecNormalize(env, clip_obs=1, norm_obs_keys=["state"] if kind == "dict" else None)
        policy = "MultiInputPolicy" if kind == "dict" else "MlpPolicy"
        options.update(buffer_size=30, learning_starts=99, seed=0, policy_kwargs={"net_arch": []})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Treating image space")
            return DQN(policy, env, device="cpu", **options).learn(24).learn(16).replay_buffer

    buffer = collected(replay_buffer_class=sb3.ReplayBuffer, replay_buffer_kwargs={"frame_stack": 4})
    assert_alike(buffer, collected())


def test_unordered_transitions():
    env = stacked(space_of("vector"))
    buffer, transitions = ours(env, 20), list(itertools.islice(steps(env), 30))
    own = theirs(buffer)
    feed((transitions[place] for place in np.random.default_rng(0).permutation(30)), 30, buffer, own)
    assert_alike(buffer, own)


def test_a_reset_to_the_same_newest_frame_is_seen():
    buffer = ours(stacked(image(1), envs=1), n_steps=2)
    own = theirs(buffer)
    for obs in ([1, 2, 3, 4], [0, 0, 0, 5]):
        feed([(np.array([obs]), np.array([[*obs[1:], 5]]), np.zeros(1), [1], [False], [{}])], 1, buffer, own)
    own.dones[0] = own.timeouts[0] = 1
    assert_alike(buffer, own)


@pytest.mark.parametrize(("kind", "ends"), [("vector", 0), ("image", 0), ("image", 1)])
@pytest.mark.parametrize("count", [0, 7])
def test_an_unshifted_next_obs_is_refused(kind, ends, count):
    env = stacked(space_of(kind), ends=ends)
    buffer, source = ours(env, 8), steps(env)
    own = theirs(buffer)
    feed(source, count, buffer, own)
    obs, next_obs, *rest = next(source)
    wrong = next_obs.copy()
    wrong[1].flat[0] = not wrong[1].flat[0]
    with pytest.raises(ValueError, match="next_obs of environment 1 is not its obs shifted by one of 4"):
        buffer.add(obs, wrong, *rest)
    with pytest.raises(ValueError, match="action"):
        buffer.add(obs, next_obs, [0.5, 0.5], *rest[1:])
    feed([(obs, next_obs, *rest)], 1, buffer, own)
    assert_alike(buffer, own)


def test_a_depth_that_is_not_the_stacks():
    env = stacked(space_of("vector"), ends=0)
    with pytest.raises(ValueError, match=r"frame_stack is 5, but no axis of obs, of shape \(12,\)"):
        ours(env, depth=5)
    with pytest.raises(ValueError, match="frame_stack is 0"):
        ours(env, depth=0)
    with pytest.raises(ValueError, match="frame_stack must be the n_stack"):
        feed(steps(env), 3, ours(env, depth=2))


def test_an_interrupted_add_happens_whole_or_not_at_all():
    env = stacked(space_of("vector"), ends=0.4)
    start, source = ours(env, 8, n_steps=2), steps(env)
    feed(source, 11, start)
    torn, last = itertools.islice(source, 2)
    files = "sb3/_stacks.py", "sb3/_transitions.py"
    for line in itertools.count():
        buffer, twin = copy.deepcopy(start), copy.deepcopy(start)
        if not interrupted(lambda b=buffer: b.add(*torn), line, files, lambda frame: True):
            break
        feed([torn], buffer._store.count - 11, twin)
        assert_same(batch_of(buffer), batch_of(twin))
        feed([last], 1, buffer, twin)
        assert_alike(buffer, twin)
    assert line > 20


def test_each_frame_is_stored_once():
    env = stacked(image(84, 84, 1), envs=1, ends=0.03)
    source = steps(env)
    feed(source, 2, ours(env))  # This loads the kernels.
    tracemalloc.start()
    try:
        buffer = ours(env, 300)
        feed(source, 700, buffer)
        assert 1 < tracemalloc.get_traced_memory()[0] / (300 * 84 * 84) < 1.2
    finally:
        tracemalloc.stop()
