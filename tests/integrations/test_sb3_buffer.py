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
from tests.support.interrupts import interrupted

pytestmark = pytest.mark.needs("stable_baselines3")

FIXTURES = ROOT / "tests" / "integrations" / "fixtures"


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

    return sb3.ReplayBuffer(size, space_of(obs), space_of(action), "cpu", envs, **{"gamma": 0.9, **options})


def theirs(buffer):
    """SB3's buffer of the same kind and size."""
    from stable_baselines3.common import buffers

    size = buffer.buffer_size * buffer.n_envs
    arguments = size, buffer.observation_space, buffer.action_space, "cpu", buffer.n_envs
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


def batch_of(buffer, env=None, size=200, seed=0):
    np.random.seed(seed)
    return buffer.sample(size, env)


def assert_alike(buffer, own, env=None):
    """Under one seed both give the same batch, to the bit, and leave the generator in the same state."""
    got, after = batch_of(buffer, env), np.random.random()
    assert_same(got, batch_of(own, env))
    assert after == np.random.random()
    assert all(leaf.is_contiguous() for leaf in leaves(got))
    assert (buffer.size(), buffer.pos, buffer.full) == (own.size(), own.pos, own.full)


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


@given(
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(1, 9),
    st.sampled_from([0, 0.25, 1]),
    st.booleans(),
    st.integers(0, 99),
)
def test_any_episodes_in_a_ring_that_wraps(envs, n_steps, size, ends, timeouts, seed):
    options = {"handle_timeout_termination": timeouts, "compress": seed % 2 == 1}
    buffer = ours(size * envs, envs=envs, n_steps=n_steps, **options)
    own, source = theirs(buffer), steps(buffer, seed, ends)
    for count in (1, 1, 2, 3, 5, 12):
        feed(source, count, buffer, own)
        assert_alike(buffer, own)


def test_unordered_transitions_fill_the_whole_size():
    buffer = ours(1000)
    own, transitions = theirs(buffer), list(itertools.islice(steps(buffer, ends=0), 1300))
    feed((transitions[place] for place in np.random.permutation(1300)), 1300, buffer, own)
    assert_alike(buffer, own)
    assert len(drawn(buffer, draws=20_000)) == 1000


def test_n_steps_need_gamma():
    with pytest.raises(ValueError, match="needs the model's gamma"):
        ours(n_steps=3, gamma=None)
    buffer = ours(gamma=None)
    feed(steps(buffer), 1, buffer)
    assert buffer.sample(1).discounts is None


def test_n_steps_with_dict_observations():
    """SB3 has no such buffer, so its plain one gets a part of each observation."""
    buffer = ours(obs="dict", n_steps=3)
    own = theirs(ours(n_steps=3))
    for obs, next_obs, *rest in itertools.islice(steps(buffer), 20):
        buffer.add(obs, next_obs, *rest)
        own.add(obs["obs"], next_obs["obs"], *rest)
    got = batch_of(buffer)
    got = got._replace(observations=got.observations["obs"], next_observations=got.next_observations["obs"])
    assert_same(tuple(got), tuple(batch_of(own)))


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
    assert_alike(buffer, own, normalizer)
    assert_alike(buffer, own)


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
    assert_alike(buffer, own)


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


@pytest.mark.parametrize("count", [0, 2, 9])
def test_an_interrupted_add_happens_whole_or_not_at_all(count):
    files = "sb3/_buffer.py", "sb3/_transitions.py"
    start = ours(8, envs=2, n_steps=2)
    *earlier, torn, last = itertools.islice(steps(start, ends=0.4), count + 2)
    feed(earlier, count, start)
    for line in itertools.count():
        buffer, twin = copy.deepcopy(start), copy.deepcopy(start)
        if not interrupted(lambda b=buffer: b.add(*torn), line, files, lambda frame: True):
            break
        feed([torn], buffer._store.count - count, twin)
        if count:
            assert_same(batch_of(buffer), batch_of(twin))
        feed([torn, last], 2, buffer, twin)
        assert_alike(buffer, twin)
    assert line > 10


def test_a_seed_of_its_own_wins_and_is_saved():
    def filled(seed):
        buffer = ours(seed=seed)
        feed(steps(buffer), 20, buffer)
        return buffer

    first, second, third = (rows(batch_of(filled(own), seed=s)) for own, s in ((5, 1), (5, 2), (6, 1)))
    assert np.array_equal(first, second) and not np.array_equal(first, third)
    buffer = filled(np.random.SeedSequence(5))
    assert np.array_equal(rows(batch_of(buffer)), first)
    assert_same(batch_of(pickle.loads(pickle.dumps(buffer)), seed=1), batch_of(buffer, seed=2))


def test_batches_go_to_an_assigned_device():
    import torch

    buffer = ours(obs="dict", n_steps=2)
    feed(steps(buffer), 5, buffer)
    buffer.device = torch.device("meta")
    assert {leaf.device.type for leaf in leaves(buffer.sample(2))} == {"meta"}


@pytest.mark.parametrize("count", [0, 7, 35])
def test_a_copy_goes_on_alike(count, monkeypatch):
    import cloudpickle

    monkeypatch.setattr("arraysample.integrations.sb3._pieces._PIECE_BYTES", 3000)
    buffer = ours(20, "dict", envs=2, n_steps=2)
    source = steps(buffer)
    feed(source, count, buffer)
    data = pickle.dumps(buffer)
    assert b"arraysample.integrations.sb3" in data and b"sb3._" not in data and b"arraysample._" not in data
    pickles = data, pickle.dumps(buffer, 2), pickle._dumps(buffer, 5), cloudpickle.dumps(buffer)
    copies = copy.copy(buffer), copy.deepcopy(buffer), *map(pickle.loads, pickles)
    feed(source, 3, buffer, *copies)
    for other in copies:
        assert_alike(other, buffer)


def test_a_checkpoint_makes_no_second_copy(tmp_path):
    from gymnasium import spaces
    from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

    from arraysample.integrations import sb3

    buffer = sb3.ReplayBuffer(1000, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4), "cpu")
    feed(steps(buffer, ends=0.01), 1100, buffer)
    held = 1000 * 4 * 84 * 84
    tracemalloc.start()
    try:
        save_to_pkl(tmp_path / "replay", buffer)
        assert tracemalloc.get_traced_memory()[1] < 0.1 * held
        loaded = load_from_pkl(tmp_path / "replay")
        assert held < tracemalloc.get_traced_memory()[1] < 1.15 * held
    finally:
        tracemalloc.stop()
    assert_alike(loaded, buffer)


def test_a_stored_pickle_opens():
    """It holds observations 0 to 5 with rewards 1 to 5. The episode was truncated at observation 2."""
    buffer = pickle.loads((FIXTURES / "sb3_buffer_format_1.pickle").read_bytes())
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
        buffer.__setstate__({**buffer.__getstate__(), "format": 3})


def numbered(buffer, time):
    """What the stored buffers were given: episodes that are endless, of three steps, and of one."""
    obs, done = np.float32([0, 100, 200]) + time, np.array([False, time % 3 == 2, True])
    both = obs[:, None], np.float32(obs + np.where(done, 0.5, 1))[:, None]
    if isinstance(buffer.obs_shape, dict):
        both = [{"a": values, "b": values.astype(int)} for values in both]
    infos = [{"TimeLimit.truncated": bool(flag and time % 2)} for flag in done]
    return *both, obs.astype(int), obs, done, infos


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize(
    ("name", "count", "firsts"),
    [
        ("empty", 0, [0, 0, 0]),
        ("part-filled", 3, [0, 0, 0]),
        ("wrapped", 19, [11, 13, 15]),
        ("dict", 20, [12, 14, 16]),
        ("n-step", 19, [11, 13, 15]),
        ("prioritized", 19, [11, 13, 15]),
    ],
)
def test_stored_buffers_hold_all_that_they_did(version, name, count, firsts):
    """Format 1 held each environment's transitions from the times `firsts` on."""
    buffer = pickle.loads(
        pickle.loads((FIXTURES / f"sb3_buffers_format_{version}.pickle").read_bytes())[name]
    )
    own = theirs(buffer)

    def add(times, *buffers):
        feed((numbered(buffer, time) for time in times), None, *buffers)

    add(range(count), own)
    assert (buffer.size(), buffer.pos, buffer.full) == (own.size(), own.pos, own.full)
    if name == "prioritized":
        times, envs = np.nonzero(np.arange(count)[:, None] >= firsts)
        sampler = buffer._store.sampler
        assert (len(sampler), sampler.alpha, sampler.max_priority) == (len(times), 0.5, 218)
        np.testing.assert_allclose(sampler.priorities(times % 8 * 3 + envs), 100 * envs + times)
    buffer = pickle.loads(pickle.dumps(buffer))
    add([count], buffer, own)
    wanted = [row for row in drawn(own) if row[0] % 100 >= firsts[int(row[0] // 100)]]
    np.testing.assert_array_equal(drawn(buffer), wanted)
    assert fits(np.unique(buffer.sample(5000).actions, return_inverse=True)[1], np.ones(len(wanted)))
    add(range(count + 1, count + 5), buffer, own)
    assert_alike(buffer, own)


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
