"""An earlier commit, imported beside today's code so that one run can interleave the two."""

from __future__ import annotations

import functools
import importlib
import io
import subprocess
import sys
import tarfile
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parent.parent


def unpacked(commit: str) -> Path:
    """Return the folder of a commit's package, under a name of its own, taken from git's history."""
    command = ["git", "rev-parse", "--short", "--verify", f"{commit}^{{commit}}"]
    short = subprocess.check_output(command, cwd=ROOT, text=True).strip()
    target = ROOT / "build" / short / f"arraysample_{short}"
    if not target.exists():
        archive = subprocess.check_output(["git", "archive", short, "arraysample", "kernels"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(target.parent, filter="data")
        (target.parent / "arraysample").rename(target)
    return target


@functools.cache
def package(commit: str) -> ModuleType:
    folder = unpacked(commit)
    sys.path.append(str(folder.parent))
    return importlib.import_module(folder.name)
