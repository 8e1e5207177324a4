"""Replay for Stable-Baselines3: buffers for any off-policy model, and DQN with prioritized replay."""

try:
    import stable_baselines3  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'arraysample.integrations.sb3 needs Stable-Baselines3. Run pip install "arraysample[sb3]".'
    ) from error

from ._buffer import ReplayBuffer
from ._dqn import PrioritizedDQN
from ._her import HerReplayBuffer
from ._pieces import _take_piece

__all__ = ["HerReplayBuffer", "PrioritizedDQN", "ReplayBuffer"]

for _stored in (HerReplayBuffer, PrioritizedDQN, ReplayBuffer, _take_piece):
    _stored.__module__ = __name__
