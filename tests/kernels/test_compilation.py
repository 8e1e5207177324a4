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
