"""NumPy's operations, which also serve Python's numbers and lists."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..segments import Segments
from .base import Ops


class NumpyOps(Ops):
    name, array_types = "numpy", ("ndarray",)
    joins_on_host = True
    to_numpy = share = staticmethod(np.asarray)  # type: ignore[assignment]

    def is_plain(self, array: np.ndarray, dtype: np.dtype) -> bool:
        return type(array) is np.ndarray and array.dtype == dtype and dtype.kind in "biuf"

    def gpu_of(self, array: np.ndarray) -> None:
        return None

    def obstacle(self, host: np.ndarray) -> None:
        return None

    def exporters(self) -> tuple[Callable[[np.ndarray], np.ndarray], Callable[[np.ndarray], np.ndarray]]:
        return np.asarray, np.asarray

    def rows(self, array: np.ndarray) -> list[np.ndarray]:
        # Iteration would turn the rows of a 1-D array into scalars.
        return list(array) if array.dtype == object else [array[row, ...] for row in range(len(array))]

    def reduce(self, rows: np.ndarray, segments: Segments, how: str) -> np.ndarray:
        filled = segments.lengths > 0
        result = np.zeros((len(filled), *rows.shape[1:]), rows.dtype)
        function = {"sum": np.add, "max": np.maximum, "min": np.minimum}[how]
        result[filled] = function.reduceat(rows, segments.offsets[:-1][filled], axis=0)
        return result


NUMPY = NumpyOps()
