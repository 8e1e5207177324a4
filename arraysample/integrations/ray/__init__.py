"""A replay buffer over the machines of a Ray cluster."""

from ._handle import ShardedReplayBuffer

__all__ = ["ShardedReplayBuffer"]

ShardedReplayBuffer.__module__ = __name__
