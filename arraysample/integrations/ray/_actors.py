"""Placing the shards on the cluster, and calling them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

try:
    import ray
    from ray.exceptions import GetTimeoutError, RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('ShardedReplayBuffer needs Ray. Run pip install "arraysample[ray]".') from error

from ..._process import IN_CHILD
from ._shard import Shard

# Shards reserve no CPU, so that they never wait for one. They are not restarted: one that came back empty
# would skew every batch. Task events would add a report to the head node to every call.
ACTOR_OPTIONS = {"num_cpus": 0, "max_restarts": 0, "enable_task_events": False}

Round = Mapping[int, Sequence[object]]  # Each shard's arguments.
Result = TypeVar("Result")

_LEAST_WAIT = 0.01  # Seconds. Time to fetch a reply that has come, so that its shard is not blamed.

_forked_from_ray = False


def _note_fork() -> None:
    global _forked_from_ray
    _forked_from_ray = ray.is_initialized()


IN_CHILD.append(_note_fork)


def need_ray() -> None:
    """Refuse where Ray would start an instance of its own, or wait for threads that a fork left behind."""
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running. Call ray.init() first; the shards go on that cluster.")
    if _forked_from_ray:
        raise RuntimeError("Ray does not work in a forked child. Pass the buffer to a Ray actor instead.")


class Actors:
    """The shards' actors. Ray ends them when no copy of this object is left."""

    timeout: float | None = None  # The seconds that a round may take.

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

    def call(self, method: str, arguments: Round) -> list[Any]:
        """Make one round of parallel calls, to the shards that `arguments` has, and return the replies."""
        need_ray()
        pending, replies = {}, []
        deadline = None if self.timeout is None else time.monotonic() + self.timeout
        try:
            for shard, values in arguments.items():
                pending[shard] = getattr(self.handles[shard], method).remote(*values)
            for shard in pending:
                left = None if deadline is None else max(deadline - time.monotonic(), _LEAST_WAIT)
                replies.append(ray.get(pending[shard], timeout=left))
        except RayTaskError as error:
            raise error.cause from error
        except GetTimeoutError as error:
            raise TimeoutError(
                f"Shard {shard} of {len(self.handles)} did not answer within {self.timeout:g} s: it is "
                "frozen, cut off or busy. If it recovers, it still carries out this call."
            ) from error
        except RayError as error:
            raise RuntimeError(
                f"Shard {shard} of {len(self.handles)} is dead or unreachable ({type(error).__name__}). "
                "Load a checkpoint, or build a new buffer."
            ) from error
        return replies

    def send(self, method: str, arguments: Round) -> list[Any]:
        """`call` without waiting, and so with no replies. Later calls are still carried out after these."""
        for shard, values in arguments.items():
            with suppress(RayError):
                getattr(self.handles[shard], method).remote(*values)
        return []

    def write(self, deliver: Callable[[Callable[[str, Round], list[Any]]], Result]) -> Result:
        """Return `deliver(self.call)`, a write that the shards must get whole, and may get twice.

        An interrupt can fall between two shards, or leave it unknown whether a call went out. Then the
        write is sent again before the interrupt goes on its way.
        """
        need_ray()
        try:
            return deliver(self.call)
        except BaseException as error:
            if not isinstance(error.__cause__, RayError):
                deliver(self.send)
            raise

    def call_all(self, method: str, *values: object) -> list[Any]:
        return self.call(method, dict.fromkeys(range(len(self.handles)), values))

    def stop(self) -> None:
        """End the actors of a buffer that could not be built, which a traceback would keep alive."""
        for handle in self.handles if ray.is_initialized() else ():
            ray.kill(handle)
