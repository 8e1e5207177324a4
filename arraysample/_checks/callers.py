"""Pointing a warning at the user's line, however deep in the package it arises."""

from __future__ import annotations

import inspect


def users_level() -> int:
    """Return, for the caller's `warnings.warn`, the `stacklevel` of the first frame outside this package."""
    frame, level = inspect.currentframe(), 0
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] == "arraysample":
        frame, level = frame.f_back, level + 1
    return level
