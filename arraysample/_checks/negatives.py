"""The error for a row that cannot give enough negatives, which either device may be the one to find."""

from __future__ import annotations


def too_few_negatives(subject: str, left: int, needed: int) -> ValueError:
    remedy = "Draw fewer, or with replacement." if left else "Leave that row out."
    return ValueError(
        f"{subject} has too few items left: it needs {needed}, and has {left} of weight above 0 besides its "
        f"positives. {remedy}"
    )
