"""Placing the shards on the cluster, and calling them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

try:
    import ray
    from ray.exceptions import RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('ShardedReplayBuffer needs Ray. Run pip install "arraysample[ray]".') from error

from ._shard import Shard

# Shards reserve no CPU, so that they never wait for one. They are not restarted: one that came back empty
# would skew every batch. Task events would add a report to the head node to every call.
ACTOR_OPTIONS = {"num_cpus": 0, "max_restarts": 0, "enable_task_events": False}


_forked_from_ray = False


def _note_fork() -> None:
    global _forked_from_ray
    _forked_from_ray = ray.is_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def need_ray() -> None:
    """Refuse where Ray would start an instance of its own, or wait for threads that a fork left behind."""
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running. Call ray.init() first; the shards go on that cluster.")
    if _forked_from_ray:
        raise RuntimeError("Ray does not work in a forked child. Pass the buffer to a Ray actor instead.")


class Actors:
    """The shards' actors. Ray ends them when no copy of this object is left."""

    def __init__(self, count: int) -> None:
        need_ray()
        alive = [node for node in ray.nodes() if node["Alive"]]
        # A head node is given no CPUs to keep work off it.
        nodes = [node for node in alive if node["Resources"].get("CPU")] or alive
        actor_class = ray.remote(**ACTOR_OPTIONS)(Shard)
        # Ray's own "SPREAD" is only best effort.
        self.handles = [
            actor_class.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(
                    nodes[n % len(nodes)]["NodeID"], soft=False
                )
            ).remote()
            for n in range(count)
        ]

    def call(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> list[Any]:
        """Make one round of parallel calls, to the shards that `arguments` has, and return the replies."""
        need_ray()
        pending, replies = {}, []
        try:
            for shard, values in arguments.items():
                pending[shard] = getattr(self.handles[shard], method).remote(*values)
            for shard in pending:
                replies.append(ray.get(pending[shard]))
        except RayTaskError as error:
            raise error.cause from error
        except RayError as error:
            raise RuntimeError(
                f"Shard {shard} of {len(self.handles)} is dead or unreachable ({type(error).__name__}). "
                "Load a checkpoint, or build a new buffer."
            ) from error
        return replies

    def call_all(self, method: str, *values: Any) -> list[Any]:
        return self.call(method, dict.fromkeys(range(len(self.handles)), values))

    def stop(self) -> None:
        """End the actors of a buffer that could not be built, which a traceback would keep alive."""
        for handle in self.handles if ray.is_initialized() else ():
            ray.kill(handle)
