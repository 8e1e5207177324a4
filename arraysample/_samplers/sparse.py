"""Users' sparse matrices as checked CSR arrays on the host. SciPy is never imported."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .._arrays.frameworks import ArrayLike
from .._arrays.native import without_small_floats
from .._checks.arguments import MAX_ITEMS
from .._checks.inputs import checked_offsets, describe_value, host_array, host_floats, integer_vector, vector
from .._devices.backend import Backend, Raw
from .alias import FINITE_WEIGHTS, summable
from .nodes import Nodes

Sparse = Any  # A SciPy sparse matrix or array, `(offsets, columns)` or `(offsets, columns, values)`.

_FORMS = "pass a SciPy sparse matrix, or a tuple (offsets, columns) or (offsets, columns, values)"
_FOR_PAIRS = " For a list of pairs, pass scipy.sparse.coo_array((values, (rows, columns)), shape)."


def rows_of(offsets: np.ndarray) -> np.ndarray:
    """Return the row of each entry."""
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.int64), np.diff(offsets))


def _from_scipy(matrix: Any, name: str) -> tuple[np.ndarray, np.ndarray, ArrayLike]:
    """SciPy's own conversions trust their indices, and add repeated entries in a dtype that may overflow."""
    if matrix.format not in ("csr", "csc"):
        listed = matrix.tocoo(copy=False)
        rows = integer_vector(listed.row, f"{name}'s rows")
        return rows, integer_vector(listed.col, f"{name}'s columns"), listed.data
    inner = integer_vector(matrix.indices, f"{name}'s indices")
    offsets = checked_offsets(matrix.indptr, f"{name}'s offsets", len(inner))
    if len(offsets) - 1 != matrix.shape[matrix.format == "csc"]:
        raise ValueError(f"{name} has shape {matrix.shape}, which its {len(offsets)} offsets do not match.")
    outer = rows_of(offsets)
    return (outer, inner, matrix.data) if matrix.format == "csr" else (inner, outer, matrix.data)


def _entries(
    matrix: Sparse, name: str, width: int | None
) -> tuple[np.ndarray, np.ndarray, ArrayLike | None, int]:
    """Return the row, column and value of each entry, and the number of rows."""
    if isinstance(matrix, tuple) and len(matrix) in (2, 3):
        columns = integer_vector(matrix[1], f"{name}'s columns")
        offsets = checked_offsets(matrix[0], f"{name}'s offsets", len(columns), _FOR_PAIRS)
        return rows_of(offsets), columns, matrix[2] if len(matrix) == 3 else None, len(offsets) - 1
    scipy = sys.modules.get("scipy.sparse")
    if not (scipy and scipy.issparse(matrix)):
        found = f"tuple of {len(matrix)}" if isinstance(matrix, tuple) else type(matrix).__name__
        raise TypeError(f"{name} is a {found}; {_FORMS}, as in the CSR format.")
    if len(matrix.shape) != 2 or matrix.shape[1] != (matrix.shape[0] if width is None else width):
        rule = "be square, with a row and a column for each node"
        rule = rule if width is None else f"be 2-D, with a column for each of the {width} weights"
        raise ValueError(f"{name} has shape {matrix.shape}; it must {rule}.")
    if matrix.shape[0] > MAX_ITEMS:
        raise ValueError(f"{name} has {matrix.shape[0]} rows; at most {MAX_ITEMS} are supported.")
    return *_from_scipy(matrix, name), matrix.shape[0]


def _checked_values(values: ArrayLike, rows: np.ndarray, columns: np.ndarray, name: str) -> np.ndarray:
    array = vector(host_floats(values, f"{name}'s values"), f"{name}'s values")
    if len(array) != len(columns):
        raise ValueError(f"{name} has {len(array)} values for {len(columns)} columns; pass one for each.")
    good = (array >= 0) & (array <= FINITE_WEIGHTS.high)
    if not good.all():
        j = good.argmin()
        raise describe_value(
            f"{name}[{rows[j]}, {columns[j]}]", array[j], FINITE_WEIGHTS._replace(name="values")
        )
    return summable(array)


def read_sparse(matrix: Sparse, name: str, width: int | None = None) -> tuple[np.ndarray, np.ndarray, Any]:
    """Check a matrix of `width` columns, by default a square one. Sort it, add repeats and drop zeros.

    Return new int64 offsets, int32 columns, and values, which are None if they are all ones.
    """
    rows, columns, values, height = _entries(matrix, name, width)
    width = height if width is None else width
    if len(rows) != len(columns):
        raise ValueError(f"{name} has {len(rows)} rows for {len(columns)} columns; pass one for each.")
    for indices, limit, axis in ((rows, height, "row"), (columns, width, "column")):
        if len(indices) and not 0 <= indices.min() <= indices.max() < limit:
            j = ((indices < 0) | (indices >= limit)).argmax()
            raise ValueError(
                f"{name} has an entry in row {rows[j]} and column {columns[j]}; it has {limit} {axis}s, "
                "which count from 0."
            )
    keys, logical = rows << 32 | columns, False
    if values is not None:
        values = host_array(without_small_floats(values), f"{name}'s values")
        logical = values.dtype == bool  # As in SciPy, True + True is True.
        values = _checked_values(values, rows, columns, name)
        present = values > 0
        keys, values = keys[present], values[present]
    del rows, columns
    if not (keys[1:] > keys[:-1]).all():
        order = np.argsort(keys, kind="stable")  # So that repeats add up in one order on every machine.
        keys = keys[order]
        first = np.append(True, keys[1:] != keys[:-1])
        values = np.bincount(first.cumsum() - 1, None if values is None else values[order])
        keys, values = keys[first], summable(values.astype(np.float64))
    offsets = np.searchsorted(keys, np.arange(height + 1, dtype=np.int64) << 32).astype(np.int64)
    return offsets, (keys & MAX_ITEMS).astype(np.int32), None if logical else values


def plain_tree(backend: Backend, leaves: Raw) -> tuple[Raw, Raw]:
    """Return `nodes` and `meta` of a sum tree for draws within ranges, which need no running sums."""
    tree = Nodes(backend, max(leaves.size, 1), FINITE_WEIGHTS, leaves, prefixes=False)
    return tree.values, tree.meta
