"""`shard_map`, `pmap` and sharded lanes. JAX fixes its devices at its start, so this takes a process."""

import pytest

from tests.support.helpers import run_python


@pytest.mark.needs("jax")
def test_on_two_host_devices():
    passed = run_python("-m", "tests.integrations.jax_devices", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert len(passed.split()) == 4
