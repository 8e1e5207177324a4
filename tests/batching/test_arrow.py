import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from arraysample import Packer, Sequences
from tests.support.helpers import run_python

pytestmark = pytest.mark.needs("pyarrow")

TWO = ("text", "token")


@pytest.fixture(scope="module")
def pa():
    import pyarrow

    return pyarrow


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    dialogs=st.lists(st.lists(st.lists(st.integers(0, 99), max_size=3), max_size=3), max_size=5),
    kinds=st.lists(st.sampled_from(["list_", "large_list", "list_view"]), min_size=2, max_size=2),
    cut=st.integers(0, 5),
)
def test_nested_large_sliced_and_chunked_columns_equal_lists(pa, dialogs, kinds, cut):
    outer, inner = (getattr(pa, kind) for kind in kinds)
    # The nulls lie outside the slice, so they must not count.
    sliced = pa.array([[[7, None], None], None, *dialogs, [[8]]], outer(inner(pa.int16())))[2:-1]
    chunks = [chunk for chunk in (sliced[:cut], sliced[cut:]) if len(chunk)]
    plain = Packer(dialogs)
    for column in (sliced, pa.chunked_array(chunks, sliced.type)):
        packer = Packer(column)
        for level, per in (("word", "round"), ("round", "dialog")):
            assert_array_equal(packer.sequences(level, per).lengths, plain.sequences(level, per).lengths)
        tokens = plain.flatten(column, "word")
        assert_array_equal(tokens, plain.flatten(dialogs, "word").astype(np.int16), strict=True)
        assert tokens.flags.writeable


@pytest.mark.parametrize(
    "texts",
    [[[0.5], [1.5, 2]], [[True], [False]], [["a", "bc"], []], [[[1, 2], [3, 4]], [[5, 6]]], [[], []], []],
)
def test_members_become_the_array_that_lists_give(pa, texts):
    expected = Packer(texts, TWO).flatten(texts, "token")
    for column in (pa.array(texts), pa.chunked_array([pa.array(texts)]), [pa.array(text) for text in texts]):
        assert_array_equal(Packer(column, TWO).flatten(column, "token"), expected, strict=True)


def test_fixed_sizes_extensions_and_dictionaries(pa):
    matrix = np.arange(6, dtype=np.float32).reshape(3, 2)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(matrix)
    for column in (tensors[1:], tensors.storage[1:], pa.chunked_array([tensors[1:]])):
        packer = Packer(column, TWO)
        assert_array_equal(packer.flatten(column, "text"), matrix[1:], strict=True)
        assert_array_equal(packer.flatten(column, "token"), matrix[1:].ravel(), strict=True)
    assert packer.flatten(pa.array(["b", "a"]).dictionary_encode(), "text").tolist() == ["b", "a"]


def test_arrow_arrays_inside_lists(pa):
    dialogs = [pa.array([[1, 2], []]), [pa.array([3]), [4]]]
    assert Packer(dialogs).flatten(dialogs, "word").tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"dialogs\[1\]\[0\]\[1\] is null"):
        Packer([[[1]], pa.array([[2, None]])])


def test_lengths_offsets_and_rows_may_be_arrow(pa):
    column = pa.array([[1, 2], [3]])
    for s in (Sequences.from_offsets(column.offsets), Sequences(pa.chunked_array([[2], [1]]))):
        assert s.bins(2).pack(column.values).tolist() == [[1, 2], [3, 0]]
    with pytest.raises(ValueError, match=r"lengths\[1\] is null"):
        Sequences(pa.array([1, None]))


@pytest.mark.parametrize(
    ("dialogs", "place"),
    [
        ([[[1]], None], r"dialogs\[1\]"),
        ([[[1]], [[2], None]], r"dialogs\[1\]\[1\]"),
        ([[[1]], [[], [2, None]]], r"dialogs\[1\]\[1\]\[1\]"),
        ([[[1]], [[None]]], r"dialogs\[1\]\[0\]\[0\]"),
    ],
)
def test_a_null_is_named(pa, dialogs, place):
    column = pa.chunked_array([pa.array(dialogs)[:1], pa.array(dialogs)[1:]])
    filled = [[[0] * len(turn or []) for turn in dialog or []] for dialog in dialogs]
    for call in (Packer, lambda column: Packer(filled).flatten(column, "word")):
        with pytest.raises(ValueError, match=place + " is null"):
            call(column)


@pytest.mark.parametrize(
    ("other", "level", "error", "message"),
    [
        ([[1], [2, 3]], "token", ValueError, r"dialogs\[0\] has length 1 but the packer was built for 2"),
        ([[1, 2]], "token", ValueError, "dialogs has length 1"),
        ([[1, 2], [3]], "text", ValueError, r"dialogs\[1\] has length 1 .* Give every text one shape"),
        (["ab", "c"], "token", TypeError, r"dialogs\[0\] is of Arrow type string, where a list is needed"),
        ([{"a": "b"}] * 2, "text", TypeError, r"dialogs\[0\] is of Arrow type struct"),
    ],
)
def test_flatten_checks_the_nesting(pa, other, level, error, message):
    with pytest.raises(error, match=message):
        Packer([[1, 2], [3]], TWO).flatten(pa.array(other), level)


@pytest.mark.needs("datasets")
def test_the_columns_of_a_dataset():
    from datasets import Dataset

    dataset = Dataset.from_dict({"input_ids": [[1, 2], [3], [4, 5, 6]], "length": [2, 1, 3]}).select([2, 0])
    column = dataset.with_format("arrow")["input_ids"]
    assert Packer(column, TWO).flatten(column, "token").tolist() == [4, 5, 6, 1, 2]
    for lengths in (dataset["length"], dataset.with_format("pandas")["length"]):
        assert Sequences(lengths).lengths.tolist() == [3, 2]


def test_arrow_is_not_imported_by_us():
    script = (
        "import sys, arraysample as a; a.Packer([[[1]]]).flatten([[[1]]], 'word'); print(list(sys.modules))"
    )
    assert "'pyarrow'" not in run_python("-c", script)
