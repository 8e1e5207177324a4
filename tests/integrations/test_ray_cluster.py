"""ShardedReplayBuffer with no Ray, and with several nodes. Each test has an interpreter of its own."""

import pytest

from tests.support.helpers import ROOT, run_python

WITHOUT_RAY = """
import sys
import pytest
import arraysample

assert "ray" not in sys.modules
sys.modules["ray"] = None
with pytest.raises(ValueError, match="foreign folder"):
    arraysample.load("docs")
with pytest.raises(ImportError, match=r"pip install .arraysample.ray"):
    arraysample.load("tests/fixtures/format_1_sharded")
print("done")
"""

NODES = """
import pytest
from examples.local_ray import NODE_OPTIONS, local_ray

quick_checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
with local_ray(num_cpus=0, _system_config=quick_checks) as ray:
    from ray.cluster_utils import Cluster
    from arraysample.integrations.ray import ShardedReplayBuffer

    cluster = Cluster()  # Only to add nodes: the head has to be the one that `local_ray` started.
    cluster.head_node = ray._private.worker._global_node
    cluster.redis_address, cluster.global_state = None, ray._private.state.state
    try:
        workers = [cluster.add_node(**NODE_OPTIONS) for _ in range(2)]
        buffer = ShardedReplayBuffer(8, 2)
        where = lambda shard: ray.get_runtime_context().get_node_id()
        nodes = ray.get([handle.__ray_call__.remote(where) for handle in buffer._actors.handles])
        assert sorted(nodes) == sorted(worker.node_id for worker in workers)
        buffer.extend(list(range(8)))

        cluster.remove_node(workers[1], allow_graceful=False)
        with pytest.raises(RuntimeError, match=f"Shard {nodes.index(workers[1].node_id)} of 2 is dead"):
            for _ in range(10_000):  # The shard's process outlives its node for a moment.
                assert sorted(buffer.sample(8).data) == list(range(8))
    finally:
        for worker in list(cluster.worker_nodes):
            cluster.remove_node(worker, allow_graceful=False)

for call in (lambda: len(buffer), lambda: ShardedReplayBuffer(8, 2)):
    with pytest.raises(RuntimeError, match="Ray is not running"):
        call()
print("done")
"""


def test_ray_is_needed_only_for_a_sharded_buffer():
    assert run_python("-c", WITHOUT_RAY, cwd=ROOT).endswith("done\n")


@pytest.mark.needs("ray")
def test_shards_spread_over_the_nodes_of_a_running_cluster_and_a_lost_node_is_named():
    # If the check for a running Ray broke, Ray must still not start an instance with its default settings.
    assert "done\n" in run_python("-c", NODES, RAY_ENABLE_AUTO_CONNECT="0")
