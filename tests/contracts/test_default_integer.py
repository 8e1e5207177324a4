"""Before NumPy 2, the default integer on Windows has 32 bits. No result may depend on it."""

import sys

import numpy as np
import pytest

import arraysample
from arraysample import Bins, GraphSampler, NegativeSampler, Packer, ReplayBuffer, Sequences, collate
from tests.objects import KINDS, build, future
from tests.support.helpers import assert_same

# Each constructor, with the position of its `dtype`.
CONSTRUCTORS = {"arange": 3, "array": 1, "asarray": 1, "full": 2, "cumsum": 2}


def is_python_data(value):
    return (
        all(map(is_python_data, value)) if isinstance(value, (list, tuple)) else type(value) in (int, range)
    )


def narrowed(function, position):
    """Make our own calls give int32 wherever NumPy has only Python's integers to go by."""

    def call(*arguments, **options):
        result = function(*arguments, **options)
        ours = sys._getframe(1).f_code.co_filename.startswith(arraysample.__path__[0])
        untyped = len(arguments) <= position and not options and is_python_data(arguments)
        if ours and untyped and result.dtype == np.int64 and (abs(result) < 2**31).all():
            return result.astype(np.int32)
        return result

    return call


def results():
    matrix = [0, 2, 3, 6], [1, 0, 2, 2, 0, 2], [1, 2, 3, 4, 5, 6]
    sequences, bins, buffer = Sequences([2, 0, 3]), Bins([2, 0, 3, 1], 3), ReplayBuffer(4)
    buffer.extend({"x": range(2)})
    single = ReplayBuffer(4)
    single.add(1)
    dates = np.arange(5).astype("M8[s]")
    names = "lengths", "offsets", "owners", "positions", "sorted_indices", "unsorted_indices"
    return [
        NegativeSampler([1, 2, 3], matrix, seed=0).sample([0, 1, 2], 20),
        GraphSampler(matrix, seed=0).walk([0, 1, 2], 9, p=2),
        [getattr(sequences, name) for name in names],
        [sequences.pack(range(5)), sequences.pad(range(5)), sequences.pad(dates, 7)],
        [bins.owners, bins.positions, bins[1:].pack(range(6)), bins.unpack(bins.pack(range(6)))],
        Packer.from_lengths([[2], [1, 2]]).sequences("word", "dialog").owners,
        collate([{"n": 1, "x": [1]}, {"n": 2, "x": []}], pad="x"),
        [buffer[:], single[:]],
        [future(build(kind).to("cpu")) for kind in KINDS],
    ]


@pytest.fixture
def narrow(monkeypatch):
    def patch():
        for name, position in CONSTRUCTORS.items():
            monkeypatch.setattr(np, name, narrowed(getattr(np, name), position))

    return patch


def test_results_are_the_same(narrow):
    expected = results()
    narrow()
    assert_same(results(), expected)


@pytest.mark.needs("ray")
def test_shards_count_past_32_bits(narrow):
    from arraysample.integrations.ray._routing import Partition

    expected = Partition(2**31 - 1, 3).deal(2**31 - 3, 9)
    narrow()
    assert_same(Partition(2**31 - 1, 3).deal(2**31 - 3, 9), expected)
