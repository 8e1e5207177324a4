"""Machine code on disk. Whatever is wrong with a file or a folder, it costs only the time to compile.

A file holds the key that its code was compiled under, a digest of that code and its name, and the code.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_KERNELS = Path(__file__).resolve().parent.parent


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()


def _digest_sources() -> bytes:
    """Return a digest of all that kernels are compiled from, or nothing if the sources cannot be read."""
    paths = [path for name in ("compiler", "cpu", "shared") for path in sorted(_KERNELS.glob(f"{name}/*.py"))]
    with contextlib.suppress(OSError):
        if paths:
            return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()
    return b""


SOURCES = _digest_sources()


def key_for(machine: Sequence[object]) -> bytes:
    """Return the key of code for this machine. Numba's version is read from its file, to spare the import."""
    numba = importlib.util.find_spec("numba")
    version = b""
    with contextlib.suppress(OSError):
        if numba and numba.origin:
            version = Path(numba.origin).with_name("_version.py").read_bytes()
    return _digest(
        SOURCES, version, machine, sys.platform, sys.implementation.cache_tag, object.__basicsize__
    )


def _paths(name: str, key: bytes) -> list[Path]:
    """Return where Numba would keep a file, and then the user's own place, for when that is read-only."""
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    users = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    folders = [Path(chosen, "arraysample") if chosen else _KERNELS / "cpu" / "__pycache__"]
    # A container's user may have no home, and then "~" stays as it is.
    if os.path.isabs(users := users or os.path.expanduser("~/.cache")):
        folders.append(Path(users, "numba", "arraysample"))
    return [folder / f"{name}.{key.hex()[:16]}.kernel" for folder in folders]


def _header(name: str, key: bytes, code: bytes) -> bytes:
    return key + hashlib.sha256(name.encode() + code).digest()


def read(name: str, key: bytes) -> bytes | None:
    for path in _paths(name, key):
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            code = stored[2 * len(key) :]
            if stored == _header(name, key, code) + code:
                return code
    return None


def write(name: str, key: bytes, code: bytes) -> bool:
    """Return whether the code was stored. It is not if the sources have changed under this process."""
    if not SOURCES or _digest_sources() != SOURCES:
        return False
    for path in _paths(name, key):
        draft = path.with_suffix(f".{os.urandom(8).hex()}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_header(name, key, code) + code)
            os.replace(draft, path)
            return True
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
    return False
