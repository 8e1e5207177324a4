"""The kernel cache, and other processors."""

import fcntl
import itertools
import shutil

import numpy as np
import pytest

from arraysample import ReplayBuffer, TrajectoryBuffer
from arraysample.kernels.cpu import KERNELS, cache, entries, loader
from tests.support.helpers import ROOT, run_python

# It prints a draw, and whether anything was compiled.
ONE_KERNEL = """
import sys, numpy as np
from arraysample.kernels.cpu import entries
print(entries.sample_one_alias(np.array([0, 0], np.uint64), np.zeros(2, np.int64)), "numba" in sys.modules)
"""


def installed_copy(folder):
    shutil.copytree(
        ROOT / "arraysample", folder / "arraysample", ignore=shutil.ignore_patterns("__pycache__")
    )
    return folder / "arraysample"


def test_a_second_process_compiles_nothing_until_a_shared_function_changes(tmp_path):
    source = installed_copy(tmp_path) / "kernels" / "shared" / "alias.py"
    edit = f"""
import arraysample, pathlib
source = pathlib.Path({str(source)!r})
source.write_text(source.read_text().replace("else alias", "else alias + 7"))
"""

    def run(before="", **environment):
        return run_python("-c", before + ONE_KERNEL, cwd=tmp_path, NUMBA_CACHE_DIR="", **environment).split()

    assert [run(NUMBA_DISABLE_JIT="1"), run()] == [["0", "True"], ["0", "False"]]
    (stored,) = tmp_path.rglob("*.kernel")
    stored.unlink()
    assert run(edit) == ["0", "True"] and not list(
        tmp_path.rglob("*.kernel")
    )  # Its sources are of two kinds.
    assert run() == ["7", "True"]


def test_no_call_imports_numba_once_the_cache_is_warm():
    script = """
import sys, arraysample
from tests.objects import KINDS, build, future
arraysample.decollate(arraysample.collate([{"x": [1, 2]}, {"x": [3]}], pad="x"))
print("llvmlite.binding" in sys.modules)
arraysample.Bins([1, 2], 3).pack([1, 2, 3]), arraysample.choice([1, 2], 10**6)
for kind in KINDS:
    future(build(kind))
print("numba" in sys.modules)
"""
    assert ["False", "False"] in (run_python("-c", script).split() for _ in range(2))


def test_compile_leaves_nothing_to_compile():
    assert (
        run_python("-m", "arraysample", "--compile").split("\n")[-2].startswith(f"All {len(KERNELS)} kernels")
    )
    script = """
import sys
from arraysample.kernels.cpu import KERNELS, loader
cached = [loader.machine_code(each.function, each.work)[1] for each in KERNELS.values()]
print(all(cached), "numba" in sys.modules)
"""
    assert run_python("-c", script).split() == ["True", "False"]


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The folder that is chosen for the cache, and the user's own."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "chosen"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "users"))
    return tmp_path / "chosen", tmp_path / "users"


def test_a_file_serves_only_whole_and_under_its_own_key_and_name(places):
    key, others = cache.key_for(["here"]), cache.key_for(["there"])
    assert cache.write("a", key, b"code" * 50) and cache.read("a", key) == b"code" * 50
    (path,) = places[0].rglob("*.*")
    whole = path.read_bytes()
    for name, other_key in (("a", others), ("b", key)):
        assert cache.read(name, other_key) is None and cache.write(name, other_key, b"other")
    foreign = [other.read_bytes() for other in places[0].rglob("*.*") if other != path]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in (*foreign, *flipped, *(whole[:end] for end in range(len(whole))), whole + b"\0"):
        path.write_bytes(damaged)
        assert cache.read("a", key) is None
    assert len(foreign) == 2 and cache.write("a", key, b"new") and cache.read("a", key) == b"new"


def test_a_folder_that_cannot_be_written_gives_way_to_the_users(places):
    chosen, users = places
    key = cache.key_for([])
    chosen.touch()  # A file in place of a folder stops root too, as permissions would not.
    assert cache.write("a", key, b"code") and cache.read("a", key) == b"code"
    shutil.rmtree(users)
    users.touch()
    assert not cache.write("a", key, b"code") and cache.read("a", key) is None


def test_a_user_without_a_home_gets_no_folder_named_after_one(places, monkeypatch):
    places[0].touch()
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr("os.path.expanduser", lambda path: path)
    monkeypatch.chdir(places[0].parent)
    assert not cache.write("a", cache.key_for([]), b"code") and len(list(places[0].parent.iterdir())) == 1


def test_code_that_was_compiled_under_numbas_debugging_options_runs_without_numba(places):
    options = dict.fromkeys(("NUMBA_BOUNDSCHECK", "NUMBA_DEBUGINFO", "NUMBA_DEBUG_NRT"), "1")
    assert run_python("-c", ONE_KERNEL, **options, NUMBA_OPT="0").split() == ["0", "True"]
    assert run_python("-c", ONE_KERNEL).split() == ["0", "False"]


@pytest.mark.parametrize(
    "triple", ["arm64-apple-darwin", "aarch64-linux-gnu", "x86_64-pc-windows-msvc", "ppc64le-linux-gnu"]
)
def test_a_kernel_compiles_for_other_systems(triple):
    import llvmlite.binding as llvm

    from arraysample.kernels.compiler.build import build

    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    kernel, machine = KERNELS["sample_one_alias"], llvm.Target.from_triple(triple).create_target_machine()
    needed, compiled = build(kernel.function, kernel.work, machine)
    assert b"entry" in compiled and all(name.startswith(("Py", "arraysample_")) for name in needed)


def test_a_full_disk_and_a_numba_with_other_private_names_fail_no_call(places, tmp_path):
    hindrances = """
import resource, numba.core.codegen
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
del numba.core.codegen.JITCodeLibrary
"""
    assert run_python("-Bc", hindrances + ONE_KERNEL).split() == ["0", "True"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_nothing_is_loaded_under_a_folders_lock(tmp_path, monkeypatch):
    load, loaded = loader.load, set()

    def load_if_free(function, work):
        for path in tmp_path.glob("*/buffer.json"):
            with path.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        loaded.add(function.__name__)
        return load(function, work)

    monkeypatch.setattr(loader, "load", load_if_free)
    for number, (cls, prioritized) in enumerate(
        itertools.product((ReplayBuffer, TrajectoryBuffer), (False, True))
    ):
        vars(entries).clear()
        loaded.clear()
        buffer = cls(8, prioritized=prioritized, folder=tmp_path / str(number))
        for _ in range(3):
            buffer.add({"x": np.ones(1)}, *([[False]] if cls is TrajectoryBuffer else []))
        batch = buffer.sample(2)
        assert loaded and not loaded & {"write_items", "read_slots", "check_written", "end_episodes"}
        buffer[:], buffer[[0]], buffer.write(batch, {"x": batch.data["x"]}), buffer.probabilities([0])
        if prioritized:
            buffer.update(batch, 2.0), buffer.priorities([0])
            buffer.alpha = 0.5
        if cls is TrajectoryBuffer:
            buffer.end_episodes()
        buffer.state_dict(), buffer.clear()


def test_a_fork_while_another_thread_compiles(places):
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
    assert run_python("-c", script).split() == ["3", "3"]


def test_a_processor_without_vector_extensions_gives_the_same_bits():
    script = """
import hashlib, pickle
from tests.objects import KINDS, build, future
from tests.contracts.test_streams import STREAMS
from arraysample import PrioritizedSampler
sampler = PrioritizedSampler(5000, seed=0)
sampler.add(range(5000), range(5000))
drawn = vars(sampler.sample(3000)) | {"_origin": None}
results = [drawn, sampler.state_dict()["masses"], [future(build(kind)) for kind in KINDS]]
print(hashlib.sha256(pickle.dumps([results, [stream("cpu") for stream in STREAMS.values()]])).hexdigest())
"""
    generic = run_python("-c", script, NUMBA_CPU_NAME="generic")
    assert generic == run_python("-c", script)
