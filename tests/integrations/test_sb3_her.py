"""Hindsight replay for Stable-Baselines3, against a plain list of the episodes."""

import collections
import pickle

import numpy as np
import pytest

from tests.integrations.test_sb3_buffer import leaves, rows
from tests.integrations.test_sb3_models import parameters, sb3, small  # noqa: F401
from tests.support.helpers import assert_same, fits

pytestmark = pytest.mark.needs("stable_baselines3")


def counting(envs=2, reward=lambda achieved, desired, infos: (desired - achieved)[:, 0]):
    import gymnasium
    from stable_baselines3.common.vec_env import DummyVecEnv

    number = gymnasium.spaces.Box(-999, 999, (1,), np.float32)
    env = gymnasium.Env()
    env.observation_space = gymnasium.spaces.Dict(
        observation=number, achieved_goal=number, desired_goal=number
    )
    env.action_space, env.compute_reward = number, reward
    vector = DummyVecEnv([lambda: env])
    vector.num_envs = envs  # Only `compute_reward` is called.
    return vector


def ours(env, size=12, **options):
    from arraysample.integrations.sb3 import HerReplayBuffer

    return HerReplayBuffer(size, env.observation_space, env.action_space, env, "cpu", env.num_envs, **options)


def add(buffer, time, done=(False, False)):
    """Environment 0 goes from `time` on, and 1 from `100 + time`. A last step goes only half as far."""
    now = np.float32([[0], [100]]) + time
    obs, next_obs = (
        {"observation": -value, "achieved_goal": value, "desired_goal": np.full((2, 1), 500)}
        for value in (now, now + np.where(done, 0.5, 1)[:, None])
    )
    buffer.add(obs, next_obs, now, [-7, -7], done, [{"TimeLimit.truncated": time == 6}] * 2)


def pairs(batch):
    starts, goals = batch.actions.ravel().tolist(), batch.observations["desired_goal"].ravel().tolist()
    return list(zip(starts, goals, strict=True))


@pytest.mark.parametrize("n_sampled_goal", [0, 1, 4])
def test_goals_come_uniformly_from_the_rest_of_the_episode(n_sampled_goal):
    buffer = ours(counting(), n_sampled_goal=n_sampled_goal, seed=0)
    for time in range(9):
        add(buffer, time, (time == 4, time == 6))
    episodes = [{3: 4, 4: 4.5}, {5: 6, 6: 7, 7: 8, 8: 9}, {103: 104, 104: 105, 105: 106, 106: 106.5}]
    episodes.append({107: 108, 108: 109})
    law, share = collections.Counter(), n_sampled_goal / (n_sampled_goal + 1)
    for episode in episodes:
        for start in episode:
            goals = [end for later, end in episode.items() if later >= start]
            law.update({(start, 500): 1 - share, **{(start, goal): share / len(goals) for goal in goals}})

    batch = buffer.sample(20_000)
    places = {pair: place for place, pair in enumerate(law)}
    assert fits(np.array([places[pair] for pair in pairs(batch)]), list(law.values()))
    obs, after = batch.observations, batch.next_observations
    ends = dict(collections.ChainMap(*episodes))
    assert after["achieved_goal"].ravel().tolist() == [ends[start] for start, _ in pairs(batch)]
    assert (obs["observation"] == -batch.actions).all() and (
        obs["desired_goal"] == after["desired_goal"]
    ).all()
    relabelled = obs["desired_goal"] != 500
    assert relabelled.sum() == int(share * 20_000)
    assert (batch.rewards == (after["desired_goal"] - after["achieved_goal"]).where(relabelled, -7)).all()
    assert (batch.dones == (batch.actions == 4)).all()


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize("options", [{}, {"continuous": True}, {"discrete_obs_space": True}])
def test_batches_have_the_form_of_sb3s_and_its_transitions(sb3, options):  # noqa: F811
    from stable_baselines3 import DQN, SAC, HerReplayBuffer
    from stable_baselines3.common.envs import BitFlippingEnv
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    def distinct(cls):
        env = DummyVecEnv([lambda: BitFlippingEnv(3, **options)])
        env = VecNormalize(env, norm_obs=False)
        algorithm = SAC if "continuous" in options else DQN
        model = small(algorithm, env, "MultiInputPolicy", replay_buffer_class=cls, learning_starts=99).learn(
            20
        )
        assert isinstance(model.replay_buffer, HerReplayBuffer)
        model.replay_buffer.truncate_last_trajectory()
        batch = model.replay_buffer.sample(3000, env)
        return [(leaf.dtype, leaf.shape) for leaf in leaves(batch)], np.unique(rows(batch), axis=0).tolist()

    assert distinct(sb3.HerReplayBuffer) == distinct(HerReplayBuffer)


def test_vec_normalize_comes_after_the_rewards():
    from stable_baselines3.common.vec_env import VecNormalize

    buffer, twin = ours(counting(), seed=0), ours(counting(), seed=0)
    normalizer = VecNormalize(counting(1), clip_obs=999, epsilon=0)
    for time in range(5):
        add(buffer, time)
        add(twin, time)
    normalizer.obs_rms["desired_goal"].mean += 2
    normalizer.ret_rms.var *= 4
    got, raw = buffer.sample(50, normalizer), twin.sample(50)
    assert_same(got.rewards, raw.rewards / 2)
    assert_same(got.next_observations["desired_goal"], raw.next_observations["desired_goal"] - 2)


@pytest.mark.parametrize("truncate", [False, True])
def test_a_loaded_buffer_goes_on_or_truncates(sb3, tmp_path, truncate):  # noqa: F811
    from stable_baselines3 import SAC

    model = small(SAC, counting(), "MultiInputPolicy", replay_buffer_class=sb3.HerReplayBuffer)
    add(model.replay_buffer, 0)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer", truncate)
    add(model.replay_buffer, 1)
    batch = model.replay_buffer.sample(500)
    assert ((0, 2) in pairs(batch)) != truncate and not batch.dones.any()


def test_a_saved_model_trains_from_its_first_step(sb3, tmp_path):  # noqa: F811
    from stable_baselines3 import DQN
    from stable_baselines3.common.envs import BitFlippingEnv

    options = {"replay_buffer_class": sb3.HerReplayBuffer, "learning_starts": 0, "train_freq": 1}
    small(DQN, BitFlippingEnv(8), "MultiInputPolicy", **options).save(tmp_path / "model")
    model = DQN.load(tmp_path / "model", BitFlippingEnv(8), "cpu")
    before = parameters(model)
    assert model.learn(3)._n_updates == 3 and not np.array_equal(parameters(model), before)


def test_refusals():
    from stable_baselines3.her import GoalSelectionStrategy

    for options, message in (
        ({"goal_selection_strategy": "final"}, "goal_selection_strategy is 'final'"),
        ({"goal_selection_strategy": GoalSelectionStrategy.EPISODE}, "goal_selection_strategy is 'episode'"),
        ({"copy_info_dict": True}, "copy_info_dict is True"),
        ({"n_sampled_goal": -1}, "n_sampled_goal is -1"),
    ):
        with pytest.raises(ValueError, match=message):
            ours(counting(), **options)
    buffer = ours(counting(reward=lambda *_: 0.0), goal_selection_strategy=GoalSelectionStrategy.FUTURE)
    add(buffer, 0)
    with pytest.raises(ValueError, match=r"compute_reward gave shape \(\) for 8 goals"):
        buffer.sample(10)
    with pytest.raises(RuntimeError, match="set_env"):
        pickle.loads(pickle.dumps(buffer)).sample(10)
    env = counting()
    env.observation_space = env.action_space
    with pytest.raises(ValueError, match='must be a Dict with "achieved_goal"'):
        ours(env)
