import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from arraysample import (
    AliasSampler,
    Packer,
    ReplayBuffer,
    Sequences,
    SumTree,
    collate,
    collate_timesteps,
    convert,
    decollate,
)
from tests.support.helpers import host, run_python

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


def stored(value):
    buffer = ReplayBuffer(8)
    buffer.extend({"x": value})
    return buffer[:]["x"]


READERS = {
    "buffer": stored,
    "convert": lambda column: convert({"x": column}, "numpy")["x"],
    "field": lambda column: collate([{"x": column}])["x"][0],
    "padded field": lambda column: collate([column, column[:1]], pad=True).data[0],
    "items": collate,
    "steps": lambda column: collate_timesteps([{"x": column}])["x"][:, 0],
    "decollate": lambda column: np.stack(decollate(column)),
    "rows": lambda column: Sequences([len(column)]).pad(column).data[0],
    "listed rows": lambda column: Sequences([1]).sort([column])[0],
    "flatten": lambda column: Packer.from_lengths([[1] * len(column)], TWO).flatten(column, "text"),
}


def tensors(pa, physical, permutation):
    """Arrow's format stores each tensor in its physical shape, and permutes the axes of that."""
    kind = pa.fixed_shape_tensor(pa.int64(), physical.shape[1:], permutation=permutation)
    storage = pa.array(physical.reshape(len(physical), -1).tolist(), kind.storage_type)
    return pa.ExtensionArray.from_storage(kind, storage)


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_gives_the_values(pa, reader):
    big, cube = np.array([2**53 + 1, 3, 3]), np.arange(72).reshape(3, 2, 3, 4)
    pairs = np.float32([[1, 2], [3, 4], [5, 6]])
    for column, expected in [
        (pa.array(big), big),
        (pa.array(big).dictionary_encode(), big),
        (pa.array(big > 3), big > 3),
        (pa.array(pairs.tolist(), pa.list_(pa.float32(), 2)), pairs),
        (pa.array(pairs.tolist(), pa.large_list(pa.float32())), pairs),
        (tensors(pa, cube[..., 0], [1, 0]), cube[..., 0].transpose(0, 2, 1)),
        (tensors(pa, cube, [2, 0, 1]), cube.transpose(0, 3, 1, 2)),
        (tensors(pa, cube, None), cube),
    ]:
        assert_array_equal(READERS[reader](column), expected, strict=True)
        chunked = pa.chunked_array([column[1:], column[:1]])
        assert_array_equal(READERS[reader](chunked), np.roll(expected, -1, 0), strict=True)


def with_nulls(pa):
    pairs = pa.array([[1, 2], [None, 3]], pa.list_(pa.int64(), 2))
    return [
        pa.chunked_array([[2**53 + 1], [None, 3]]),
        pa.array([True, None]),
        pa.array([0.5, None]),
        pa.DictionaryArray.from_arrays([0, 1], [5, None]),
        pa.array([[1], None]),
        pairs,
        pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int64(), [2, 1]), pairs),
    ]


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_names_a_null(pa, reader):
    for column in with_nulls(pa):
        with pytest.raises(ValueError, match=r"\[1\](\[0\])* is null"):
            READERS[reader](column)


class Exported:
    """As a polars series is: NumPy would read its nulls as NaN."""

    def __init__(self, column):
        self.__arrow_c_stream__, self.__array__ = column.__arrow_c_stream__, column.__array__


@pytest.mark.needs("pandas")
def test_weights_indices_and_frames_name_a_null(pa, device):
    import pandas as pd

    tree, buffer = SumTree(4, device=device), ReplayBuffer(4, device=device)
    for text in (pd.Series(["a", None]), pd.Series(["a", None], dtype="string"), pa.array(["a", None])):
        with pytest.raises(ValueError, match=r"\[1\] is null"):
            ReplayBuffer(4).extend({"x": text})
    columns = [pd.Series([1, None], dtype=kind) for kind in ("Int64", "Float64", "category", object)]
    columns += [pd.array([True, None]), pd.Index([1, None], dtype="Int64")]
    columns += [pd.Series(pd.arrays.ArrowExtensionArray(column)) for column in with_nulls(pa)]
    frames = [pd.DataFrame({"a": columns[0]}), pa.table({"a": [1, None]}), pa.record_batch({"a": [1, None]})]
    for value in (*with_nulls(pa), *columns, *frames, Exported(pa.chunked_array([[1, None]]))):
        for call in (AliasSampler, Sequences, tree.__getitem__, lambda value: buffer.extend({"x": value})):
            with pytest.raises(ValueError, match=r"\[1\](\[0\])* is null"):
                call(value)
    assert len(buffer) == 0
    tree[pa.array([3, 1]).dictionary_encode()] = pa.array([True, False])
    assert host(tree[pd.Series([1, 3], dtype="int8[pyarrow]")]).tolist() == [0, 1]
    assert np.isnan(stored(pd.Series([np.nan]))).all()


@pytest.mark.parametrize("make", ["table", "record_batch"])
def test_a_table_is_read_as_a_frame_is(pa, make):
    make, big = getattr(pa, make), 2**53 + 1
    by_label, matrix = ReplayBuffer(4), ReplayBuffer(4)
    by_label.add({"id": 1, "x": 0.5})
    by_label.extend(make({"x": [1.5], "id": [big]}))
    assert by_label[:]["id"].tolist() == [1, big]
    with pytest.raises(ValueError, match=f"{big}.*round"):
        matrix.extend(make({"x": [1.5], "id": [big]}))
    matrix.extend(make({"x": np.float32([1.5]), "id": np.int8([1])}))
    with pytest.raises(ValueError, match=f"{2**24 + 1}.*float32"):
        matrix.extend(make({"x": [1.5], "id": [2**24 + 1]}))
    assert matrix[:].tolist() == [[1.5, 1]]
    with pytest.raises(TypeError, match="dict of arrays"):
        collate([make({"x": [1]})])


def test_convert_shares_only_one_block_of_numbers(pa):
    column = pa.array([1, 2])
    assert convert(column, "numpy", copy=False).ctypes.data == column.buffers()[1].address
    assert convert(column, "numpy", copy=True).flags.writeable
    for other in (pa.array([True]), pa.chunked_array([column, column]), column.dictionary_encode()):
        with pytest.raises(ValueError, match="cannot share"):
            convert(other, "numpy", copy=False)


def test_a_dictionary_of_string_views(pa):
    column = pa.DictionaryArray.from_arrays([1, 0], pa.array(["a", "bc"], pa.string_view()))
    assert stored(column) == ["bc", "a"]


def test_structs_as_items_and_lists_as_exclusions(pa):
    batch = collate(pa.array([{"id": "a", "x": [1, 2]}, {"id": "b", "x": [3]}]), pad="x", masks=False)
    assert (batch["id"], batch["x"].tolist()) == (["a", "b"], [[1, 2], [3, 0]])
    assert AliasSampler([1, 1, 1]).sample((2, 9), pa.array([[0, 1], []]))[0].tolist() == [2] * 9


@pytest.mark.needs("datasets", "torch")
def test_a_hugging_face_column_gives_what_iterating_over_it_gives():
    from datasets import Dataset

    texts = [[1, 2], [], [3], [4, 5, 6]]
    plain = Dataset.from_dict({"ids": texts, "inner": [{"ids": ids} for ids in texts], "n": [2, 0, 1, 3]})
    doubled = plain.with_transform(lambda rows: {**rows, "ids": [ids * 2 for ids in rows["ids"]]})
    for data in (plain, plain.select([3, 0, 3]), plain.select([]), plain.with_format("torch"), doubled):
        for column in (data["ids"], data["inner"]["ids"]):
            packer, lists = Packer(column, TWO), [list(map(int, ids)) for ids in column]
            assert packer.sequences("token", "text").lengths.tolist() == list(map(len, lists))
            assert packer.flatten(column, "token").tolist() == [token for ids in lists for token in ids]
        assert Sequences(data["n"]).lengths.tolist() == list(map(int, data["n"]))
        assert Sequences([1] * len(data)).sort(data["n"]).tolist() == list(map(int, data["n"]))
    with pytest.raises(ValueError, match=r"dialogs\[1\] is null"):
        Packer(Dataset.from_dict({"ids": [[1], None]})["ids"], TWO)
