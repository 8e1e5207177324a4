"""The two files by which the next holder of a folder's lock mends what a killed process left.

"journal" takes back a half-written item, and "pending" finishes a change of whole arrays. Applying either
twice does no harm, so a process may also be killed while it mends.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...kernels.cpu import journal
from .files import bytes_of, map_file


def _whole(path: Path) -> np.ndarray:
    size = path.stat().st_size & ~7 if path.exists() else 0
    return map_file(path, size) if size else np.empty(0, np.uint8)


def undo(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Put back the bytes in the journal, the latest first. `arrays` has those that are mapped."""
    words = _whole(folder / "journal").view(np.int64)
    if len(words) < journal.RECORDS or not words[journal.LENGTH]:
        return
    arrays = {**arrays, "rows": _whole(folder / "rows"), "finals": _whole(folder / "finals")}
    by_number = {number: arrays[name] for number, name in enumerate(journal.ARRAYS) if name in arrays}
    end = journal.RECORDS + int(words[journal.LENGTH])
    while end != journal.RECORDS:
        if not journal.RECORDS + journal.TRAILER <= end <= len(words):
            raise ValueError("its journal is scrambled")
        number, offset, count = words[end - journal.TRAILER : end].tolist()
        end -= journal.TRAILER + (count + 7) // 8
        target = bytes_of(by_number.get(number, words[:0]))
        if min(offset, count) < 0 or end < journal.RECORDS or (count and offset + count > len(target)):
            raise ValueError("its journal is scrambled")
        target[offset : offset + count] = bytes_of(words[end:])[:count]
    words[journal.LENGTH] = 0


def leave_pending(folder: Path, arrays: Sequence[np.ndarray]) -> None:
    """Write the arrays' new contents, one after another. The file gets its name only once it is whole."""
    draft = folder / "pending.draft"
    try:
        with draft.open("wb") as file:
            for array in arrays:
                file.write(array.data)
        os.replace(draft, folder / "pending")
    finally:
        draft.unlink(missing_ok=True)


def finish_pending(folder: Path, arrays: Sequence[np.ndarray]) -> None:
    """Read into the arrays what `leave_pending` wrote, if anything."""
    pending = folder / "pending"
    if pending.exists():
        if pending.stat().st_size != sum(array.nbytes for array in arrays):
            raise ValueError("the file pending has the wrong size")
        with pending.open("rb") as file:
            for array in arrays:
                file.readinto(array.data)
        pending.unlink()
