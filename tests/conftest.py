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
    parser.addoption("--gpu", action="store_true", help='run device="cuda" on a real GPU, not the emulator')
    parser.addoption("--core", action="store_true", help="leave out what needs more than NumPy and Numba")


def pytest_configure(config):
    for marker in (
        "gpu: needs a real GPU; runs only with --gpu",
        "emulator: needs the emulator or NVIDIA's compiler packages; does not run with --gpu",
        "needs(*modules): fails if one is missing, except that --gpu and --core leave the test out",
    ):
        config.addinivalue_line("markers", marker)


def pytest_collection_modifyitems(config, items):
    gpu, core = config.getoption("--gpu"), config.getoption("--core")

    def applies(item):
        needed = [module for marker in item.iter_markers("needs") for module in marker.args]
        if (gpu or core) and not all(map(importlib.util.find_spec, needed)):
            return False
        return not item.get_closest_marker("emulator" if gpu else "gpu")

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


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
