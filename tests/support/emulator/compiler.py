"""Compile C++ for the host, once per source text."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "emulator"
# Registers wrap and change type freely, and a GPU kernel built without fma rounds every operation.
COMMAND = "g++ -std=c++17 -O1 -shared -fPIC -fwrapv -fno-strict-aliasing -ffp-contract=off -x c++ -".split()  # noqa: SIM905


class KernelError(AssertionError):
    """A kernel did something that a GPU leaves undefined."""


@functools.cache
def header(name: str) -> str:
    return (HERE / name).read_text()


def load(source: str) -> ctypes.PyDLL:
    """Return `source` as a library whose calls keep the GIL, since its state is global."""
    path = CACHE / f"{hashlib.sha256(repr((COMMAND, source)).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # The rename is atomic, so parallel test processes never load half a file.
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            draft = os.path.join(folder, path.name)
            result = subprocess.run([*COMMAND, "-o", draft], input=source, text=True, capture_output=True)
            if result.returncode:
                raise RuntimeError(f"g++ refused a kernel:\n{result.stderr[:4000]}")
            os.replace(draft, path)
    return ctypes.PyDLL(str(path))
