"""The first release, imported beside today's code so that one run can interleave the two."""

from __future__ import annotations

import functools
import importlib
import io
import subprocess
import sys
import tarfile
from pathlib import Path
from types import ModuleType

COMMIT = "a8fc687"
NAME = f"arraysample_{COMMIT}"
ROOT = Path(__file__).resolve().parent.parent


def folder() -> Path:
    """Return a folder that holds the release as the package NAME, taken from git's history."""
    target = ROOT / "build" / COMMIT
    if not (target / NAME).exists():
        archive = subprocess.check_output(["git", "archive", COMMIT, "arraysample", "kernels"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(target, filter="data")
        (target / "arraysample").rename(target / NAME)
    return target


@functools.cache
def package() -> ModuleType:
    sys.path.append(str(folder()))
    return importlib.import_module(NAME)
