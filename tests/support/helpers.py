import math
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from arraysample import Draw
from arraysample._arrays.host import to_numpy
from arraysample._nesting.containers import members

ROOT = Path(__file__).resolve().parents[2]


def host(array):
    """Any framework's array as NumPy."""
    return to_numpy(array)


@contextmanager
def refused(obj, error, match=None):
    """Expect an error from the block, or on a GPU from the check after it."""
    with pytest.raises(error, match=match):
        yield
        obj.check()


def assert_same(actual, expected):
    """Compare nested results: the types of containers, arrays and numbers, dtypes, shapes and values."""
    parts = members(expected)
    if parts is not None:
        assert type(actual).__name__ == type(expected).__name__
        got, wanted = fields_of(actual), fields_of(expected)
        for fields in (got, wanted):
            fields.pop("family", None)  # A state's one random name, by which twins tell their draws apart.
        assert list(got) == list(wanted)
        for key in wanted:
            assert_same(got[key], wanted[key])
        return
    assert _type_of(actual) is _type_of(expected)
    if hasattr(expected, "shape"):
        np.testing.assert_array_equal(host(actual), host(expected), strict=True)
    else:
        assert actual == expected


def _type_of(value):
    """CuPy's arrays are what NumPy's are on the other device."""
    return np.ndarray if type(value).__module__ == "cupy" else type(value)


def fields_of(result):
    """A dataclass's fields, as a dict."""
    return dict(zip(*members(result), strict=True))


def indices_of(result):
    return host(result.indices if isinstance(result, Draw) else result)


def fits(draws, weights):
    """Pearson's test that `draws` follow `weights`, at about the 1e-5 level. Weight 0 must never occur."""
    weights = np.asarray(weights, float).ravel()
    counts = np.bincount(host(draws).ravel(), minlength=len(weights))
    if len(counts) > len(weights) or counts[weights == 0].any():
        return False
    expected = weights[weights > 0] / weights.max()
    expected *= counts.sum() / expected.sum()
    statistic = ((counts[weights > 0] - expected) ** 2 / expected).sum()
    freedom = max(len(expected) - 1, 1)
    spread = 2 / (9 * freedom)  # Wilson and Hilferty's approximation of the quantile.
    return statistic < freedom * (1 - spread + 4.3 * math.sqrt(spread)) ** 3


def pair_law(weights):
    """The chance of each ordered pair in two successive draws without replacement."""
    weights = np.asarray(weights, float)
    others = np.array([np.delete(weights, i).sum() for i in range(len(weights))])
    law = np.outer(weights / weights.sum() / others, weights)
    np.fill_diagonal(law, 0)
    return law


def run_python(*arguments, cwd=ROOT, timeout=240, **environment):
    """Run a fresh interpreter that can import this checkout, and return what it printed."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
