"""The matrices that `NegativeSampler` and `GraphSampler` take, and those that they refuse."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arraysample import GraphSampler, NegativeSampler
from tests.support.helpers import assert_same
from tests.support.sparse import csr, from_dense

DENSE = np.array([[0, 2, 1, 0], [3, 1, 0, 4], [0, 0, 0, 0], [0, 5, 1, 0]])


@pytest.fixture(params=["adjacency", "positives"])
def build(request):
    """Build either class from a matrix of four columns."""
    if request.param == "adjacency":
        return lambda matrix: GraphSampler(matrix, seed=0)
    return lambda matrix: NegativeSampler([1, 2, 3, 4], matrix, seed=0)


@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3))), min_size=4, max_size=4))
def test_entries_are_sorted_and_added_and_zeros_dropped(rows):
    dense = np.zeros((4, 4))
    for row, entries in enumerate(rows):
        for column, value in entries:
            dense[row, column] += value
    listed = (
        *csr([[column for column, _ in row] for row in rows]),
        [value for row in rows for _, value in row],
    )
    state, (offsets, columns, values) = GraphSampler(listed).state_dict(), from_dense(dense)
    assert (state["offsets"].tolist(), state["columns"].tolist()) == (offsets.tolist(), columns.tolist())
    assert state["weighted"] == any(len(set(row) - {0}) > 1 for row in dense)
    assert_same(state.get("weights", values), values)


@pytest.mark.needs("scipy")
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
@pytest.mark.parametrize("kind", ["matrix", "array"])
def test_every_scipy_format(build, form, kind):
    import scipy.sparse

    matrix = getattr(scipy.sparse, f"{form}_{kind}")(DENSE)
    assert_same(build(matrix).state_dict(), build(from_dense(DENSE)).state_dict())


@pytest.mark.needs("scipy")
def test_repeats_do_not_overflow_a_narrow_dtype_and_the_matrix_is_left_alone():
    import scipy.sparse

    matrix = scipy.sparse.coo_array((np.uint8([128, 1, 128]), ([0, 0, 0], [1, 0, 1])), (2, 2))
    assert GraphSampler(matrix).state_dict()["weights"].tolist() == [1, 256]
    assert (matrix.data.tolist(), matrix.col.tolist()) == ([128, 1, 128], [1, 0, 1])


def test_repeats_do_not_overflow_float64():
    weights = GraphSampler(([0, 3, 3], [1, 0, 1], [1.5e308] * 3)).state_dict()["weights"]
    assert np.isfinite(weights).all() and weights[1] == 2 * weights[0]


@pytest.mark.needs("torch", "jax")
def test_arrays_of_any_kind(build):
    import jax.numpy as jnp
    import torch

    offsets, columns, values = from_dense(DENSE)
    expected = build((offsets, columns, values)).state_dict()
    for matrix in (
        (offsets.tolist(), columns.astype(">u2"), values.repeat(2)[::2]),
        (jnp.asarray(offsets), torch.tensor(columns).int(), torch.tensor(values).bfloat16().requires_grad_()),
    ):
        assert_same(build(matrix).state_dict(), expected)


def test_the_arrays_are_copied(build):
    matrix = from_dense(DENSE)
    built = build(matrix)
    for array in matrix:
        array[:] = 99
    assert_same(built.state_dict(), build(from_dense(DENSE)).state_dict())


OFFSETS = [0, 1, 2, 2, 2]
MALFORMED = [
    (([0, 2, 1, 2, 2], [0, 1]), ValueError, r"offsets\[2\] is 1, less than the one before it"),
    (([1, 1, 2, 2, 2], [0, 1]), ValueError, "offsets run from 1 to 2; they must run from 0 to"),
    (([0, 1, 2, 2, 3], [0, 1]), ValueError, "offsets run from 0 to 3; .* entries, 2"),
    (([], []), ValueError, "offsets are empty"),
    (([OFFSETS], [0, 1]), ValueError, r"offsets has shape \(1, 5\)"),
    ((OFFSETS, [[0, 1]]), ValueError, r"columns has shape \(1, 2\)"),
    ((OFFSETS, [0, 1.0]), TypeError, "columns must be integers"),
    ((OFFSETS, [0, 4]), ValueError, "an entry in row 1 and column 4; it has 4 columns"),
    ((OFFSETS, [-1, 0]), ValueError, "an entry in row 0 and column -1"),
    ((OFFSETS, [0, 2**32]), ValueError, "column 4294967296"),
    ((OFFSETS, [0, 3], [1, -2]), ValueError, r"\[1, 3\] is -2.0; values must be non-negative"),
    ((OFFSETS, [0, 3], [np.nan, 1]), ValueError, r"\[0, 0\] is nan; values must be numbers"),
    ((OFFSETS, [0, 3], [1, np.inf]), ValueError, r"\[1, 3\] is inf; values must be finite"),
    ((OFFSETS, [0, 3], [1, 1j]), TypeError, "values must be real"),
    ((OFFSETS, [0, 3], [1]), ValueError, "1 values for 2 columns"),
    ((OFFSETS,), TypeError, "is a tuple of 1; pass a SciPy sparse matrix"),
    (DENSE, TypeError, "is a ndarray; pass a SciPy sparse matrix"),
    ([[0, 2], [0, 0]], TypeError, "is a list; pass"),
]


@pytest.mark.parametrize(("matrix", "error", "message"), MALFORMED)
def test_a_malformed_matrix(build, matrix, error, message):
    with pytest.raises(error, match=message):
        build(matrix)


@pytest.mark.needs("scipy")
def test_a_malformed_scipy_matrix(build):
    import scipy.sparse

    with pytest.raises(ValueError, match=r"has shape \(4, 3\); it must be (square|2-D, .* 4 weights)"):
        build(scipy.sparse.csr_array(DENSE[:, :3]))
    for form, name, value, message in [
        ("csr", "indptr", [0, 5, 2, 5, 7], "must not fall"),
        ("csr", "indptr", [0, 2, 7], "3 offsets do not match"),
        ("csr", "indices", [1, 2, 0, 1, 3, 1, 10**9], "column 1000000000"),
        ("csc", "indices", [1, 0, 1, 3, 0, 3, 4], "row 4 and column 3; it has 4 rows"),
        ("coo", "row", [0, 0, 1, 1, 1, 3, -1], "row -1"),
        ("coo", "row", [0], "1 rows for 7 columns"),
        ("coo", "data", [1, 1, 1, 1, 1, 1, -1], r"\[3, 2\] is -1"),
    ]:
        matrix = scipy.sparse.coo_array(DENSE).asformat(form)
        setattr(matrix, name, np.array(value))
        with pytest.raises(ValueError, match=message):
            build(matrix)


@pytest.mark.needs("scipy")
def test_true_and_true_is_true():
    import scipy.sparse

    values, columns = np.array([True, True, True, False]), [1, 1, 2, 0]
    listed = scipy.sparse.coo_array((values, ([0] * 4, columns)), shape=(3, 3))
    unsummed = scipy.sparse.csr_array((values, columns, [0, 4, 4, 4]), shape=(3, 3))
    expected = GraphSampler(listed.tocsr().astype(float), seed=0).neighbours(0, 200).tolist()
    for matrix in (listed, unsummed, ([0, 4, 4, 4], columns, values.tolist())):
        assert GraphSampler(matrix, seed=0).neighbours(0, 200).tolist() == expected
