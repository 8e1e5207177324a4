"""`tools/gpu_check.sh` can pass on a machine that has a GPU and few packages."""

import importlib.metadata
import os
import re
import subprocess

import pytest

from tests.support.helpers import ROOT, run_python

PRESENT = {"cupy-cuda12x", "hypothesis", "jax", "ml-dtypes", "pytest", "scipy", "torch"}


def spelled(distribution):
    return distribution.lower().replace("_", "-")


@pytest.mark.needs("cupy", "jax", "torch")
def test_the_gpu_tests_are_collected_without_the_other_packages():
    listed = re.findall(r"^([\w-]+)==", (ROOT / "requirements/dev.txt").read_text(), re.MULTILINE)
    absent = set(map(spelled, listed)) - PRESENT
    modules = importlib.metadata.packages_distributions()
    hidden = [module for module, owners in modules.items() if set(map(spelled, owners)) <= absent]
    assert {"ray", "tensorflow", "xdist"} <= set(hidden)
    script = f"""
import sys, pytest
sys.modules.update(dict.fromkeys({hidden}))
sys.exit(pytest.main(["--gpu", "--collect-only", "-q", "--assert=plain"]))
"""
    collected = run_python("-c", script, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    for name in ("test_cuda_hardware.py", "test_cuda_equality.py", "test_jax.py", "gpu.md", "[cuda"):
        assert name in collected
    for name in ("test_ray", "test_packer.py", "test_cuda_emulator.py", "[cpu]"):
        assert name not in collected


def run_check(folder, failing, sanitizer_status):
    """Run the script with programs that only note their arguments."""
    for name, body in {
        "python": f'echo "$*" >>{folder}/calls; [[ "$*" != *"{failing}"* ]]',
        "compute-sanitizer": f'shift 6; ((! {sanitizer_status})) && "$@"',
    }.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.environ['PATH']}", "PYTHON": "python", "JOBS": "3"}
    result = subprocess.run([ROOT / "tools/gpu_check.sh"], env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout.splitlines()[-1], (folder / "calls").read_text()


def test_the_benchmarks_come_first_and_every_part_runs(tmp_path):
    status, verdict, calls = run_check(tmp_path, "nothing", 0)
    assert (status, verdict) == (0, "All stages passed.")
    assert calls.index("benchmarks.gpu_host") < calls.index("pytest")
    assert sorted(re.findall(r"--part (\d)/3", calls)) == list("001122")


def test_a_sanitizer_that_cannot_start_is_no_failure(tmp_path):
    status, verdict, _ = run_check(tmp_path, "nothing", 1)
    assert status == 0 and "compute-sanitizer did not run" in verdict


def test_one_failing_part_fails_the_check(tmp_path):
    assert run_check(tmp_path, "--part 1/3", 1)[:2] == (1, "Failed: tests (status 1)")
