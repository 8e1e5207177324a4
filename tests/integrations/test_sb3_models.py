"""Stable-Baselines3's models on our buffer, and `PrioritizedDQN`."""

import copy
import warnings

import numpy as np
import pytest

from tests.support.helpers import fits

pytestmark = pytest.mark.needs("stable_baselines3")

SMALL = {"buffer_size": 500, "learning_starts": 20, "batch_size": 16, "seed": 0, "device": "cpu"}


@pytest.fixture
def sb3(tmp_path, monkeypatch):
    import torch

    from arraysample.integrations import sb3

    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))  # Otherwise each `learn` leaves a folder behind.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield sb3
    torch.set_num_threads(threads)


def corridor(continuous=False, keyed=False):
    """Three cells in a row. Going right pays 1 at the end; going left ends the episode with nothing."""
    import gymnasium
    from gymnasium import spaces

    class Corridor(gymnasium.Env):
        cells = spaces.Box(0, 1, (4,), np.float32)
        observation_space = spaces.Dict(cell=cells) if keyed else cells
        action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)

        def observe(self):
            obs = np.eye(4, dtype=np.float32)[self.cell]
            return {"cell": obs} if keyed else obs

        def reset(self, *, seed=None, options=None):
            self.cell = 0
            return self.observe(), {}

        def step(self, action):
            right = bool(np.all(action > 0))
            self.cell += right
            return self.observe(), float(self.cell == 3), self.cell == 3 or not right, False, {}

    return Corridor()


def small(cls, env="CartPole-v1", policy="MlpPolicy", **options):
    return cls(policy, env, **{"policy_kwargs": {"net_arch": [16]}, **SMALL, **options})


def parameters(model):
    return model.policy.parameters_to_vector()


@pytest.mark.parametrize("prioritized", [False, True])
def test_dqn_learns_the_true_values(sb3, prioritized):
    import torch
    from stable_baselines3 import DQN

    options = {} if prioritized else {"replay_buffer_class": sb3.ReplayBuffer}
    model = small(
        sb3.PrioritizedDQN if prioritized else DQN,
        corridor(),
        gamma=0.5,
        learning_rate=0.02,
        train_freq=2,
        target_update_interval=20,
        exploration_final_eps=1,
        **options,
    ).learn(500)
    values = model.q_net(torch.eye(4)[:3]).detach()
    np.testing.assert_allclose(values, [[0, 0.25], [0, 0.5], [0, 1]], atol=0.05)


def test_sac_learns_from_dict_observations_and_n_steps(sb3):
    from stable_baselines3 import SAC
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = VecNormalize(DummyVecEnv([lambda: corridor(True, True)] * 4))
    options = {"replay_buffer_class": sb3.ReplayBuffer, "replay_buffer_kwargs": {"n_steps": 2, "gamma": 0.99}}
    model = small(SAC, env, "MultiInputPolicy", learning_rate=0.02, ent_coef=0.01, **options).learn(400)
    cells = env.normalize_obs({"cell": np.eye(4, dtype=np.float32)[:3]})
    assert (model.predict(cells, deterministic=True)[0] > 0).all()


@pytest.mark.parametrize("n_steps", [1, 3])
def test_training_from_the_first_step(sb3, n_steps):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = small(sb3.PrioritizedDQN, learning_starts=0, train_freq=1, n_steps=n_steps, gamma=0.9).learn(
            6
        )
        assert (model.replay_buffer.sample(1).discounts is None) == (n_steps == 1)
    assert model._n_updates == 6
    assert (model.n_steps, model.replay_buffer.n_steps, model.replay_buffer.gamma) == (n_steps, n_steps, 0.9)


def test_two_learn_calls_store_what_sb3_does(sb3):
    from stable_baselines3 import DQN

    from tests.integrations.test_sb3_buffer import assert_alike

    def collected(**options):
        model = small(DQN, learning_starts=1000, **options).learn(12)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The last trajectory")
            return model.learn(40).replay_buffer

    own = collected()
    for optimize in (False, True):
        assert_alike(collected(replay_buffer_class=sb3.ReplayBuffer, optimize_memory_usage=optimize), own)


def test_priorities_stay_with_their_transitions_as_the_ring_turns(sb3):
    from gymnasium import spaces

    cells = spaces.Discrete(100)
    buffer = sb3.ReplayBuffer(9, cells, cells, "cpu", 3, alpha=1)
    store = buffer._store
    for time in range(8):
        obs = np.arange(3) + 3 * time
        store.sampler.max_priority = time + 1
        buffer.add(obs, obs + 3, obs, obs, [False] * 3, [{}] * 3)
    slots = np.arange(9)
    held = buffer._samples(store.slots(*np.divmod(slots, 3)), None).actions.ravel()
    np.testing.assert_allclose(store.sampler.priorities(slots), held // 3 + 1)
    assert sorted(held.tolist()) == list(range(15, 24)) and (held % 3).tolist() == [0, 1, 2] * 3


def test_a_seed_repeats_a_run(sb3):
    runs = [parameters(small(sb3.PrioritizedDQN, seed=seed).learn(60)) for seed in (1, 1, 2)]
    assert np.array_equal(runs[0], runs[1]) and not np.array_equal(runs[0], runs[2])


def test_the_swap_changes_no_parameter(sb3):
    from stable_baselines3 import SAC

    options = {"replay_buffer_class": sb3.ReplayBuffer, "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.5}}
    ours, own = (
        parameters(small(SAC, corridor(True), gamma=0.5, buffer_size=25, **chosen).learn(40))
        for chosen in (options, {"n_steps": 3})
    )
    np.testing.assert_array_equal(ours, own)


@pytest.mark.parametrize("prioritized", [False, True])
def test_the_models_seed_decides_the_draws_from_a_loaded_buffer(sb3, tmp_path, prioritized):
    from stable_baselines3 import DQN

    cls = sb3.PrioritizedDQN if prioritized else DQN
    small(cls, replay_buffer_class=sb3.ReplayBuffer).learn(40).save_replay_buffer(tmp_path / "buffer")

    def trained(seed):
        model = small(cls, replay_buffer_class=sb3.ReplayBuffer).learn(0)
        model.load_replay_buffer(tmp_path / "buffer")
        model.set_random_seed(seed)
        model.train(1, 8)
        return parameters(model)

    assert np.array_equal(trained(1), trained(1)) and not np.array_equal(trained(1), trained(2))


def test_the_discount_is_the_models(sb3, tmp_path):
    from stable_baselines3 import DQN

    def largest(model):
        return model.replay_buffer.sample(200).discounts.max()

    options = {"gamma": 0.5, "replay_buffer_class": sb3.ReplayBuffer}
    with pytest.raises(ValueError, match="needs the model's gamma"):
        small(DQN, replay_buffer_kwargs={"n_steps": 3}, **options)
    for given in ({"n_steps": 3}, {"n_steps": 3, "gamma": 0.9}):
        assert largest(small(sb3.PrioritizedDQN, replay_buffer_kwargs=given, **options).learn(20)) == 0.5

    small(sb3.PrioritizedDQN, gamma=0.9).learn(20).save_replay_buffer(tmp_path / "buffer")
    model = small(sb3.PrioritizedDQN, n_steps=2, **options)
    model.load_replay_buffer(tmp_path / "buffer")
    assert set(model.replay_buffer.sample(200).discounts.ravel().tolist()) == {0.5, 0.25}

    saved = small(DQN, **options)
    saved.replay_buffer_kwargs = {"n_steps": 3}  # As a model could be saved while gamma had a default.
    saved.save(tmp_path / "model")
    loaded = DQN.load(tmp_path / "model", saved.env, replay_buffer_kwargs={"n_steps": 3, "gamma": 0.5})
    assert largest(loaded.learn(20)) == 0.5


def test_a_step_weights_the_loss_and_sets_the_priorities(sb3):
    import torch

    from arraysample.integrations._seeds import seed_from

    options = {"policy_kwargs": {"net_arch": [16], "optimizer_class": torch.optim.SGD}, "learning_rate": 0.1}
    model = small(sb3.PrioritizedDQN, alpha=0.8, beta=0.2, n_steps=2, **options).learn(80)
    store, net = model.replay_buffer._store, copy.deepcopy(model.q_net)
    model._current_progress_remaining = 0.25
    np.random.seed(0)
    twin = copy.deepcopy(store.sampler)
    twin.reseed(seed_from(np.random))
    batch = twin.sample(32, beta=0.8)
    assert twin.alpha == 0.8 and batch.weights.min() < 0.9

    data = model.replay_buffer._samples(store.slots(batch.indices, 0), None)
    best = model.q_net_target(data.next_observations).detach().max(1).values
    targets = data.rewards[:, 0] + (1 - data.dones[:, 0]) * data.discounts[:, 0] * best
    errors = (net(data.observations)[range(32), data.actions[:, 0]] - targets).abs()
    net.zero_grad()
    (torch.where(errors < 1, errors**2 / 2, errors - 0.5) * torch.from_numpy(batch.weights)).mean().backward()

    np.random.seed(0)
    model.train(1, 32)
    np.testing.assert_allclose(store.sampler.priorities(batch.indices), errors.detach(), atol=1e-5)
    for old, new in zip(net.parameters(), model.q_net.parameters(), strict=True):
        torch.testing.assert_close(new, old - 0.1 * old.grad)


def test_beta_rises_to_1(sb3):
    betas = []

    class Watched(sb3.PrioritizedDQN):
        def train(self, gradient_steps, batch_size):
            super().train(gradient_steps, batch_size)
            betas.append(self.logger.name_to_value["train/beta"])

    small(Watched, beta=0.5, learning_starts=0, train_freq=4).learn(10)
    assert betas == pytest.approx([0.7, 0.9, 1])


def test_save_and_load_of_model_and_buffer(sb3, tmp_path):
    model = small(sb3.PrioritizedDQN, alpha=0.7, beta=0.3, n_steps=2).learn(60)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = sb3.PrioritizedDQN.load(tmp_path / "model", model.env, "cpu")
    assert (loaded.alpha, loaded.beta, loaded.n_steps, loaded.replay_buffer.n_steps) == (0.7, 0.3, 2, 2)
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.set_logger(model.logger)
    for one in (model, loaded):
        one.set_random_seed(1)
        one.train(3, 16)
    np.testing.assert_array_equal(parameters(loaded), parameters(model))
    assert loaded.learn(20, reset_num_timesteps=False).replay_buffer.size() == 80

    other = sb3.PrioritizedDQN.load(tmp_path / "model", model.env, "cpu", alpha=0.5, gamma=0.5)
    assert other.replay_buffer.gamma == 0.5
    other.load_replay_buffer(tmp_path / "buffer")
    assert other.replay_buffer._store.sampler.alpha == 0.5


def test_between_plain_and_prioritized_models(sb3, tmp_path):
    from stable_baselines3 import DQN

    plain = small(DQN, replay_buffer_class=sb3.ReplayBuffer).learn(24)
    plain.save(tmp_path / "model")
    plain.save_replay_buffer(tmp_path / "plain")
    plain = DQN.load(tmp_path / "model", plain.env, "cpu")
    plain.load_replay_buffer(tmp_path / "plain")
    assert plain.learn(8).replay_buffer.size() == 32

    small(DQN).save(tmp_path / "stock")
    model = sb3.PrioritizedDQN.load(tmp_path / "stock", plain.env, "cpu").learn(28)
    with pytest.raises(TypeError, match="keeps no priorities"):
        model.load_replay_buffer(tmp_path / "plain")
    assert model.replay_buffer.size() == 28

    model.replay_buffer._store.sampler.update([0], 1e9)
    model.save_replay_buffer(tmp_path / "prioritized")
    plain.load_replay_buffer(tmp_path / "prioritized")
    drawn = plain.replay_buffer.sample(5000).observations
    assert fits(np.unique(drawn, axis=0, return_inverse=True)[1], np.ones(28))


def test_bad_arguments(sb3):
    from stable_baselines3 import HerReplayBuffer

    for options, error, message in (
        ({"beta": 1.5}, ValueError, "beta is 1.5"),
        ({"alpha": -1}, ValueError, "alpha is -1"),
        ({"replay_buffer_class": HerReplayBuffer}, TypeError, "HerReplayBuffer, which keeps no priorities"),
        ({"replay_buffer_class": sb3.HerReplayBuffer}, TypeError, "which keeps no priorities"),
        ({"replay_buffer_kwargs": {"alpha": 1}}, TypeError, "Pass it to PrioritizedDQN"),
        ({"replay_buffer_kwargs": {"n_steps": 2}, "n_steps": 3}, ValueError, "n_steps is 3, but 2"),
    ):
        with pytest.raises(error, match=message):
            small(sb3.PrioritizedDQN, **options)
