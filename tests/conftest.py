import importlib.util
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Ray reads these at import; they keep it on loopback.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("SB3_LOGDIR", os.path.join(tempfile.gettempdir(), "arraysample-sb3"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that use a GPU, on a real one")
    parser.addoption("--part", default="0/1", metavar="K/N", help="run every Nth test, from number K on")
    parser.addoption("--core", action="store_true", help="leave out what needs more than NumPy and Numba")


def pytest_configure(config):
    for marker in (
        "gpu: needs a real GPU; runs only with --gpu",
        "emulator: needs the emulator or NVIDIA's compiler packages; does not run with --gpu",
        "needs(*modules): fails if one is missing, except that --gpu and --core leave the test out",
    ):
        config.addinivalue_line("markers", marker)


def uses_gpu(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    named = any(isinstance(value, str) and value == "cuda" for value in parameters)
    return named or "cuda" in item.fixturenames or item.get_closest_marker("gpu") or "[gpu.md]" in item.name


def pytest_collection_modifyitems(config, items):
    gpu, core = config.getoption("--gpu"), config.getoption("--core")

    def applies(item):
        needed = [module for marker in item.iter_markers("needs") for module in marker.args]
        if (gpu or core) and not all(map(importlib.util.find_spec, needed)):
            return False
        if gpu:
            return uses_gpu(item) and not item.get_closest_marker("emulator")
        return not item.get_closest_marker("gpu")

    part, parts = map(int, config.getoption("--part").split("/"))
    chosen = dict.fromkeys(list(filter(applies, items))[part::parts])
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = chosen


@pytest.fixture
def cuda(request):
    """Make device="cuda" work: on a real GPU with --gpu, and otherwise on the emulator."""
    if request.config.getoption("--gpu"):
        yield "cuda"
        return
    from tests.support.emulator import emulated_gpu

    with emulated_gpu():
        yield "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.needs("cupy"))])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"
