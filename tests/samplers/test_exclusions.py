"""Every form of `exclude=` draws what the array padded with -1 draws."""

import numpy as np
import pytest

from arraysample import AliasSampler, Padded
from tests.support.helpers import assert_same, host

MASK = np.array([[True, False], [True, True], [False, False]])


def draw(size, exclude, device="cpu"):
    return host(AliasSampler([5, 1, 1, 1], device=device, seed=0).sample(size, exclude=exclude))


@pytest.mark.parametrize(
    "exclude",
    [
        [[1], [2, 3], []],
        ({1}, range(2, 4), ()),
        [np.array([1], np.uint8), np.array([2, 3]), np.array([], int)],
        np.array([[1], [2, 3], []], object),
        Padded(np.array([[1, 0], [2, 3], [0, 0]], np.uint16), MASK),
    ],
)
def test_ragged_rows(device, exclude):
    assert_same(draw((3, 40), exclude, device), draw((3, 40), [[1, -1], [2, 3], [-1, -1]]))


def test_other_depths():
    assert_same(draw(40, {0, 1}), draw(40, [0, 1]))
    assert_same(draw((2, 1, 40), [[[0]], [[1, 2]]]), draw((2, 1, 40), [[[0, -1]], [[1, 2]]]))


@pytest.mark.parametrize(
    ("exclude", "error", "message"),
    [
        ([[1], [2, 3], []], ValueError, "exclude is not a list of 2 rows"),
        ([1, [2, 3]], ValueError, r"exclude\[0\] has shape \(\)"),
        ([[1], [2, 0.5]], TypeError, r"exclude\[1\] has dtype float64"),
        ([[1], [2, 4]], IndexError, r"exclude\[1, 1\] is 4"),
        (Padded(np.zeros((2, 2), int), MASK), ValueError, "exclude.mask has shape"),
    ],
)
def test_bad_rows_are_named(exclude, error, message):
    with pytest.raises(error, match=message):
        draw((2, 4), exclude)
