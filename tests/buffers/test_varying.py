"""Fields whose size varies: their memory, and bad values, damage and a full disk."""

import errno
import resource
import signal
import tracemalloc

import numpy as np
import pytest

from arraysample import Padded, ReplayBuffer, TrajectoryBuffer, attach, load, save
from tests.support.folders import Child, contents

pytestmark = pytest.mark.needs("lz4")


def held_after(buffer, sizes):
    rng = np.random.default_rng(0)
    for size in sizes:
        buffer.add({"x": rng.bytes(size)})
    return tracemalloc.get_traced_memory()[0]


def test_memory_follows_what_is_held():
    buffer, sizes = ReplayBuffer(200), np.random.default_rng(0).integers(1, 20_000, 200).tolist()
    buffer.add({"x": b"first"})
    tracemalloc.start()
    try:
        turns = [held_after(buffer, np.roll(sizes, turn)) for turn in range(12)]
        small = held_after(buffer, [100] * 1000)
    finally:
        tracemalloc.stop()
    assert sum(sizes) < min(turns) and max(turns) < 1.3 * sum(sizes)
    assert small < sum(sizes) / 10


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tokens": [[1], 2]}, r"tokens.*\[1\] is one number"),
        ({"tokens": [[1], [0.5]]}, "tokens.* is 0.5"),
        ({"tokens": [[1], [[2, 3]]]}, "tokens.*rows"),
        ({"tokens": Padded(np.ones((2, 3)), np.ones((2, 2), bool))}, "mask"),
        ({"tokens": [[1]]}, "shape"),
        ({"text": ["a", b"b"]}, "text.*bytes"),
        ({"text": "ab"}, "text.*single value"),
    ],
)
def test_a_bad_value_changes_nothing(change, words):
    buffer = ReplayBuffer(2, ragged=["tokens"], compress=["tokens"])
    good = {"text": ["a", "b"], "tokens": [[], [7, 8]]}
    buffer.extend(good)
    before = contents(buffer)
    for call in (buffer.extend, lambda values: buffer.write([0, 1], values)):
        with pytest.raises(ValueError, match=words):
            call(good | change)
    assert contents(buffer) == before


@pytest.mark.needs("cupy")
def test_settings_that_cannot_work_name_the_remedy(cuda):
    with pytest.raises(ValueError, match="dtypes="):
        ReplayBuffer(2, ragged=["x"]).add({"x": []})
    with pytest.raises(ValueError, match="token"):
        ReplayBuffer(2, ragged=["token"]).add({"tokens": [1]})
    with pytest.raises(ValueError, match='storage_device="cpu"'):
        ReplayBuffer(2, compress=["x"], device=cuda)
    with pytest.raises(ValueError, match='storage_device="cpu"'):
        ReplayBuffer(2, device=cuda).add({"x": "text"})
    staged = ReplayBuffer(2, ragged=["x"], device=cuda, storage_device="cpu")
    staged.add({"x": [1, 2]})
    assert staged.sample(1).data["x"].data.get().tolist() == [[1, 2]]


def test_a_damaged_value_is_named_and_the_others_are_kept(tmp_path):
    buffer = ReplayBuffer(4, compress=["x"], folder=tmp_path / "folder")
    buffer.extend({"x": [b"the first value", b"the second value"]})
    path = tmp_path / "folder" / "heap"
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(b"second"))
        file.write(b"S")
    save(buffer, tmp_path / "file")
    for each in (load(tmp_path / "file"), attach(tmp_path / "folder")):
        with pytest.raises(ValueError, match=r'"x".* is damaged'):
            each.sample(8)
        each.write([1], {"x": [b"mended"]})
        assert each[:]["x"] == [b"the first value", b"mended"]


def test_a_full_disk_changes_nothing(tmp_path):
    buffer = ReplayBuffer(2, folder=tmp_path / "folder")
    buffer.extend({"x": [b"a", b"b"]})
    before, large = contents(buffer), {"x": [b"c", bytes(1 << 20)]}

    def overflow(call):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        with pytest.raises(OSError) as raised:
            call()
        return raised.value.errno

    assert Child(lambda: overflow(lambda: buffer.extend(large))).result() == errno.EFBIG
    assert Child(lambda: overflow(lambda: buffer.write([0, 1], large))).result() == errno.EFBIG
    assert contents(buffer) == before
    buffer.extend(large)
    assert attach(tmp_path / "folder")[:] == large


def test_environments_whose_equal_finals_came_in_separate_calls_step_together():
    buffer = TrajectoryBuffer(8, 2)
    for env in range(2):
        buffer.add({"obs": ["a"]}, [False], [env], {"obs": ["b"]})
    buffer.add({"obs": ["b", "b"]}, [False, False])
    assert buffer[:]["obs"] == ["a", "a", "b", "b"]


@pytest.mark.needs("pandas", "pyarrow", "torch")
def test_a_first_batch_may_be_any_column_of_values():
    import pandas as pd
    import pyarrow as pa
    import torch

    for column in (tuple, pd.Series, pa.array, lambda texts: np.array(texts, object)):
        buffer = ReplayBuffer(9)
        for texts in (["a", "bc"], ["a longer one"]):
            buffer.extend({"text": column(texts)})
        assert buffer[:] == {"text": ["a", "bc", "a longer one"]}
    rows = torch.ones(6, 4).split([3, 3])
    for values in (rows, torch.nested.nested_tensor(rows, layout=torch.jagged), ([1, 2, 3], [4])):
        buffer = ReplayBuffer(9, ragged="rows")
        buffer.extend({"rows": values})
        assert buffer[:]["rows"].mask.shape == (2, 3)
    with pytest.raises(TypeError, match="names of fields"):
        ReplayBuffer(9, compress=True)
