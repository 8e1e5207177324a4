"""The kernel cache, and other processors."""

import shutil

from tests.support.helpers import ROOT, run_python

COUNT_COMPILATIONS = """
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    import arraysample
    total = arraysample.SumTree.from_weights([1, 2]).total
print(total, bool(recorder.buffer))
"""


def installed_copy(folder):
    shutil.copytree(
        ROOT / "arraysample", folder / "arraysample", ignore=shutil.ignore_patterns("__pycache__")
    )
    return folder / "arraysample"


def test_a_second_process_compiles_nothing_until_a_shared_function_changes(tmp_path):
    source = installed_copy(tmp_path) / "kernels" / "shared" / "tree.py"

    def run():
        return run_python("-c", COUNT_COMPILATIONS, cwd=tmp_path, NUMBA_CACHE_DIR="").split()

    assert [run(), run()] == [["3.0", "True"], ["3.0", "False"]]
    source.write_text(source.read_text().replace("return 0.0 if op == SUM", "return 1.0 if op == SUM"))
    assert run() == ["9.0", "True"]  # Six unset leaves now count 1 each.


def test_an_install_with_nowhere_to_cache(tmp_path):
    # A file in place of each folder stops root too, as permissions would not.
    blocked = installed_copy(tmp_path) / "kernels" / "cpu" / "__pycache__"
    blocked.touch()
    places = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "NUMBA_CACHE_DIR": ""}
    assert run_python("-c", COUNT_COMPILATIONS, cwd=tmp_path, **places).split() == ["3.0", "True"]
    assert not list(tmp_path.rglob("*.nbi"))


def _zero_the_middle(data):
    return data[: len(data) // 4] + bytes(64) + data[len(data) // 4 + 64 :]


ONE_KERNEL = """
import numpy as np
from numba.core import event
from arraysample.kernels import cpu
out = np.zeros(1)
with event.install_recorder("numba:compile") as recorder:
    cpu.read(np.array([4.0, 5.0]), 2, -1, np.array([1]), out)
print(out[0], bool(recorder.buffer))
"""


def test_a_damaged_cache_is_compiled_afresh_and_mended(tmp_path):
    def run():
        return run_python("-c", ONE_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)).split()

    run()
    for pattern, damage in (
        ("*.nbc", lambda data: b""),
        ("*.nbc", _zero_the_middle),
        ("*.nbi", lambda data: data[:30]),
    ):
        (path,) = tmp_path.rglob(pattern)
        path.write_bytes(damage(path.read_bytes()))
        assert run() == ["5.0", "True"]
    assert run() == ["5.0", "False"]


def test_a_full_disk_does_not_fail_the_call(tmp_path):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert run_python("-Bc", no_room + ONE_KERNEL, NUMBA_CACHE_DIR=str(tmp_path)).split() == ["5.0", "True"]
    assert not list(tmp_path.rglob("*.nb*"))


def test_a_fork_while_another_thread_compiles(tmp_path):
    script = """
import os, signal, threading
from numba.core import event
from arraysample import AliasSampler

signal.alarm(120)
compiling = threading.Event()

class Listener(event.Listener):
    def on_start(self, _): compiling.set()
    def on_end(self, _): pass

def fork_during(first_call):
    compiling.clear()
    thread = threading.Thread(target=first_call)
    thread.start()
    compiling.wait()
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(AliasSampler([0, 0, 0, 1]).sample())
    thread.join()
    print(os.waitstatus_to_exitcode(os.wait()[1]))

event.register("numba:compile", Listener())
fork_during(lambda: AliasSampler([1]))  # Outside the object's lock.
fork_during(lambda: AliasSampler([1]).probabilities([0]))  # Under it.
"""
    assert run_python("-c", script, NUMBA_CACHE_DIR=str(tmp_path)).split() == ["3", "3"]


def test_a_fork_takes_the_compilers_lock_after_the_objects_locks():
    """Hooks run last registered first, and the other order would deadlock with a call that compiles."""
    script = """
import os
hooks, register = [], os.register_at_fork
def record(**given):
    hooks.append(getattr(given.get("before"), "__qualname__", ""))
    register(**given)
os.register_at_fork = record
import arraysample
print(hooks.index("_CompilerLock.acquire") < hooks.index("_acquire_all"))
"""
    assert run_python("-c", script).strip() == "True"


def test_a_processor_without_vector_extensions_gives_the_same_bits(tmp_path):
    script = """
import hashlib, pickle
from tests.objects import KINDS, build, future
from tests.contracts.test_streams import STREAMS
from arraysample import PrioritizedSampler
sampler = PrioritizedSampler(5000, seed=0)
sampler.add(range(5000), range(5000))
results = [sampler.sample(3000), sampler.state_dict(), [future(build(kind)) for kind in KINDS]]
print(hashlib.sha256(pickle.dumps([results, [stream("cpu") for stream in STREAMS.values()]])).hexdigest())
"""
    generic = run_python("-c", script, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
    assert generic == run_python("-c", script)
