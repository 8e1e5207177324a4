"""What the tests of negatives and graphs share."""

import numpy as np


def csr(lists):
    """Return `(offsets, columns)` for a list of each row's columns."""
    return np.cumsum([0, *map(len, lists)]), np.array([column for row in lists for column in row], np.int64)


def from_dense(matrix):
    """Return `(offsets, columns, values)`."""
    matrix = np.asarray(matrix, float)
    return *csr([np.flatnonzero(row) for row in matrix]), matrix[matrix != 0]


def nudged(law, factor=1.06):
    """Return a slightly wrong law, in which the likeliest outcome is a little likelier."""
    wrong = np.array(law, float)
    wrong.flat[wrong.argmax()] *= factor
    return wrong
