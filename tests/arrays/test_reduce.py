"""`Sequences.reduce` in each framework, against a loop."""

import numpy as np
import pytest

from arraysample import Sequences
from tests.arrays.test_interop import NAMES, each, is_of, native
from tests.support.helpers import host

LENGTHS = np.array([0, 2, 0, 3, 1, 2, 0])
HOW = ["sum", "mean", "max", "min"]
ROWS = {
    "floats": np.float32([[1, -2], [3, -4], [0, 5], [-1, 5], [-2, 1], [7, 8], [1, 1], [2, -1]]),
    "extremes": np.float32([-np.inf, -np.inf, 1, np.nan, 2, np.inf, np.inf, 3]),
    "bytes": np.uint8([200, 200, 1, 2, 4, 255, 0, 9]),
    "unsigned": np.uint32([2**31 + 4, 4, 1, 2, 3, 7, 0, 9]),
    "bools": np.array([1, 1, 0, 1, 0, 0, 0, 0], bool),
    "halves": np.float16([40000, -40000, 1, 2, 3, 7, 0.5, 9]),
}


def check(rows, values, how):
    result, filled = host(Sequences(LENGTHS).reduce(rows, how)), LENGTHS > 0
    parts = np.split(values, np.cumsum(LENGTHS)[:-1])
    expected = np.array([getattr(part, how)(axis=0) for part in parts if len(part)])
    np.testing.assert_allclose(result[filled].astype(float), expected.astype(float), rtol=1e-6)
    assert not result[~filled].any()
    if how in ("max", "min") or values.dtype.kind == "f":
        assert result.dtype == values.dtype


@each("name")
@pytest.mark.parametrize("values", ROWS.values(), ids=ROWS)
def test_each_reduction_equals_a_loop(name, values):
    if name == NAMES[-1] and values.dtype == np.float16:  # The array API has no float16.
        values = values.astype(np.float32)
    rows = native(name, values)
    for how in HOW:
        check(rows, values, how)
    assert is_of(Sequences(LENGTHS).reduce(rows, "sum"), name)


@pytest.mark.gpu
@pytest.mark.parametrize("values", ROWS.values(), ids=ROWS)
def test_cupy_reduces_on_the_gpu(values):
    import cupy

    for how in HOW:
        check(cupy.asarray(values), values, how)


@pytest.mark.needs("tensorflow")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_tensorflow_reduces_in_a_graph(jit_compile):
    import tensorflow as tf

    rows = tf.constant(ROWS["extremes"])

    def reduce(rows):
        return [Sequences(LENGTHS).reduce(rows, how) for how in HOW]

    np.testing.assert_array_equal(tf.function(reduce, jit_compile=jit_compile)(rows), reduce(rows))


@pytest.mark.needs("torch")
def test_torch_adds_small_floats_exactly_and_gives_a_maximum_of_zero_its_gradient():
    import torch

    total = Sequences([1024]).reduce(torch.ones(1024, 2, dtype=torch.bfloat16), "sum")
    assert total.dtype == torch.bfloat16 and total.tolist() == [[1024, 1024]]
    rows = torch.tensor([0.0, -1, 2], requires_grad=True)
    Sequences([2, 0, 1]).reduce(rows, "max").sum().backward()
    assert rows.grad.tolist() == [1, 0, 1]


def test_what_has_no_order_has_no_maximum():
    with pytest.raises(TypeError, match="complex128, which has no max"):
        Sequences([1]).reduce(np.array([1j]), "max")
