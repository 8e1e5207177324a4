"""What an entry takes from Python, and what it refuses."""

import numpy as np
import pytest

from arraysample import GraphSampler, NegativeSampler, ReplayBuffer
from arraysample.kernels.cpu import KERNELS, entries
from arraysample.kernels.shared.signatures import flattened, parameters_of
from tests.objects import KINDS, build, future


def read_only(array):
    array.flags.writeable = False
    return array


def read(**changes):
    arguments = {
        "values": np.arange(6.0),
        "size": 6,
        "total_at": -1,
        "indices": np.int64([4, 5]),
        "out": np.zeros(2),
    }
    arguments.update(changes)
    assert entries.read(*arguments.values()) == 0
    return arguments["out"].ravel().tolist()


def test_any_rank_and_any_spelling_of_the_types_is_taken():
    assert type(entries.read) is type(len)
    assert read(values=read_only(np.arange(6.0).reshape(3, 2)), size=np.int8(6)) == [4, 5]
    assert read(indices=np.array([[1], [2]], np.longlong), out=np.zeros((1, 2, 1)).view(np.recarray)) == [
        1,
        2,
    ]
    assert read(indices=np.array(3, np.int64)) == [3, 0]
    assert read(indices=np.empty((5, 0), np.int64)) == [0, 0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(
            ("values", np.zeros(6, dtype))
            for dtype in ("f4", "i8", np.dtype("f8").newbyteorder(), "O", "M8[s]")
        ),
        ("values", np.arange(12.0)[::2]),
        ("values", np.arange(6.0).reshape(2, 3).T),
        ("values", np.zeros(49, np.uint8)[1:].view(np.float64)),
        *(("values", other) for other in ([0.0] * 6, None, bytes(48), np.float64(1), memoryview(np.ones(6)))),
        *(("indices", np.zeros(2, dtype)) for dtype in ("i4", "u8", "m8[s]")),
        ("out", read_only(np.zeros(2))),
        *(("size", other) for other in (6.0, "6", None, 2**63)),
    ],
)
def test_anything_else_is_refused_by_name(name, value):
    with pytest.raises(TypeError, match=f"The kernel read takes {name} as a"):
        read(**{name: value})


def test_counts_tuples_floats_and_bytes():
    with pytest.raises(TypeError, match="takes 5 arguments"):
        read(extra=0)
    with pytest.raises(TypeError, match="takes low as a number"):
        entries.write(np.ones(9), np.ones(24, np.int64), np.int64([]), np.ones(0), "0", 1)
    edges, rest = GraphSampler(([0, 1], [0]))._state.arrays, (np.int64([0]), np.int64([0, 0]), np.int64([9]))
    for wrong, name in (
        (list(edges), "edges as"),
        (edges[:3], "edges as"),
        ((*edges[:3], None), r"edges\[3\]"),
    ):
        with pytest.raises(TypeError, match=f"takes {name}"):
            entries.sample_neighbours(wrong, *rest)
    runs, target = (np.int64([1]), np.int64([2]), np.int64([0])), np.zeros(2, np.uint8)
    assert entries.copy_runs(b"abc", *runs, target) is None and target.tobytes() == b"bc"
    with pytest.raises(TypeError, match="takes target as a writeable"):
        entries.copy_runs(b"abc", *runs, b"xy")


def leaves(arguments):
    return [leaf for each in arguments for leaf in (leaves(each) if type(each) is tuple else [each])]


def test_no_kernel_writes_an_array_that_it_does_not_declare_mutable(monkeypatch):
    called = set()

    def watched(name):
        entry, parameters = KERNELS[name].entry, list(flattened(parameters_of(KERNELS[name].function)))

        def call(*arguments):
            pairs = zip(parameters, leaves(arguments), strict=False)
            fixed = [np.asarray(given) for parameter, given in pairs if not parameter.mutable]
            before, result = [array.tobytes() for array in fixed], entry()(*arguments)
            assert [array.tobytes() for array in fixed] == before, name
            called.add(name)
            return result

        return call

    with monkeypatch.context() as patch:
        for name in KERNELS:
            patch.setitem(vars(entries), name, watched(name))
        for kind in KINDS:
            future(build(kind))
        NegativeSampler([1, 1, 1], ([0, 1], [0])).sample([0], 2, replace=False)
        buffer = ReplayBuffer(4)
        buffer.add({"x": 1})
        buffer.write([0], buffer[[0]])
    assert len(called) > 15
