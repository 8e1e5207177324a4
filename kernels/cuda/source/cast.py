"""The kernels for input that arrives in another dtype."""

from __future__ import annotations

import math

from ...shared.layout import BAD_CAST
from ...shared.power import bits_of
from ...shared.signatures import Floats, Floats32, Ints
from .common import kernel, reject, thread, threads


@kernel
def widen(values: Floats32, count: int, out: Floats) -> None:
    """CuPy's own cast turns float32 denormals into 0, and a tiny weight must stay drawable."""
    for j in range(thread(), count, threads()):
        out[j] = values[j]


@kernel
def check_cast(
    values: Floats,
    count: int,
    low: float,
    stop: float,
    whole: int,
    field: int,
    status: Ints,
    report: Ints,
    ticket: int,
) -> None:
    """Reject values outside [low, stop). An integer field needs `whole` ones; others take NaN and inf."""
    for j in range(thread(), count, threads()):
        value = values[j]
        inside = low <= value < stop
        if not (inside and value == math.trunc(value) if whole else inside or not abs(value) < math.inf):
            reject((status, report, ticket), BAD_CAST, j, bits_of(value), field)
