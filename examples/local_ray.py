"""A private Ray instance that stays on this machine, for the Ape-X example, the tests and the benchmark."""

from __future__ import annotations

import atexit
import functools
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

# Despite its name, the first keeps Ray on loopback on Linux too. Ray reads it when it is imported.
VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
NODE_OPTIONS = {"num_cpus": 2, "object_store_memory": 2**28, "include_dashboard": False}


@functools.cache
def _home() -> tempfile.TemporaryDirectory[str]:
    """One for the life of the process: Ray writes an access token there on its first start only."""
    home = tempfile.TemporaryDirectory(prefix="ray-home-")
    atexit.register(home.cleanup)
    # Without this file Ray asks the cloud providers' metadata addresses where it is running.
    Path(home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return home


@contextmanager
def local_ray(**options: Any) -> Iterator[ModuleType]:
    """Start Ray and yield its module. Do not import Ray before this, unless `VARIABLES` were set."""
    # Workers must still find packages that were installed under the real home folder.
    with mock.patch.dict(os.environ, VARIABLES, HOME=_home().name, PYTHONUSERBASE=site.getuserbase()):
        import ray
        from ray._private.ray_constants import ENABLE_RAY_CLUSTER

        if ENABLE_RAY_CLUSTER:
            raise RuntimeError(f"Ray was imported too early to stay on loopback. First set {VARIABLES}.")
        try:
            # A head node started any other way contacts Ray's usage server, even with statistics off.
            ray.init("local", **NODE_OPTIONS | options)
            yield ray
        finally:
            ray.shutdown()
