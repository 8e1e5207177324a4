"""Under torch.compile a call gives its eager result, for at most one graph break."""

import copy

import numpy as np
import pytest

import arraysample
from arraysample import Bins, Packer, Sequences, collate, collate_timesteps, compat, convert, decollate
from tests.objects import KINDS, WEIGHTS, build
from tests.support.helpers import assert_same, run_python

pytestmark = pytest.mark.needs("torch")


def compiled(call):
    """Return `call` between two tensor operations under torch.compile, and the list of its graphs."""
    import torch

    def around(*arguments):
        before = torch.ones(2) + 1
        result = call(*arguments)
        return result, before * 2

    graphs = []
    torch.compiler.reset()
    function = torch.compile(around, backend=lambda graph, _: graphs.append(graph) or graph)
    return lambda *arguments: function(*arguments)[0], graphs


def assert_like_eager(call, subject):
    from torch._dynamo.convert_frame import input_codes

    twin = copy.deepcopy(subject)
    function, graphs = compiled(call)
    for _ in range(3):
        assert_same(plain(function(subject)), plain(call(twin)))
    assert 1 <= len(graphs) <= 2
    files = {code().co_filename for code in input_codes.seen}
    assert __file__ in files and not any(file.startswith(arraysample.__path__[0]) for file in files)
    return twin


def plain(result):
    return repr(result) if isinstance(result, (Sequences, Packer, Bins)) else result


def batching_calls():
    import torch

    items = [{"id": "a", "x": torch.ones(2), "y": [1, 2]}, {"id": "b", "x": torch.zeros(2), "y": [3]}]
    rows, dialogs = torch.arange(3.0), [[[1, 2], []], [[3]]]
    return [
        (lambda items: collate(items, pad="y"), items),
        (lambda items: collate_timesteps(items), [{"r": [1, 2]}, {"r": [3, 4]}]),
        (lambda batch: decollate(batch), collate(items, pad="y")),
        (lambda items: convert(items, "numpy"), items),
        (lambda lengths: Sequences(lengths), [1, 2]),
        (lambda lengths: Packer.from_lengths(lengths), [[1], [2]]),
        (lambda sequences: sequences.pad(rows), Sequences([1, 2])),
        (lambda sequences: sequences.reduce(rows, "mean"), Sequences([1, 2])),
        (lambda packer: packer.flatten(dialogs, "word"), Packer(dialogs)),
        (lambda bins: bins.pack(rows), Bins([1, 2], 4)),
        (lambda items: compat.diff_shape_collate(items), items),
        (lambda packer: packer.brw_from_list(dialogs), compat.Packer(dialogs)),
        (lambda alias: alias.sample(9), compat.WalkerAlias(WEIGHTS)),
        (lambda tree: tree.summary(), compat.SumSegmentTree(4)),
    ]


def test_batching_and_compat():
    for call, subject in batching_calls():
        assert_like_eager(call, subject)


def test_gradients_flow_through_a_call():
    import torch

    rows = torch.arange(3.0, requires_grad=True)
    function, _ = compiled(lambda rows: Sequences([1, 2]).reduce(rows, "mean").sum())
    function(rows).backward()
    assert rows.grad.tolist() == [1, 0.5, 0.5]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "Tree" not in kind] + ["SumTree"])
def test_each_call_draws_afresh(kind):
    def draw(obj):
        return obj.sample([2], 20) if kind == "RowSampler" else obj.sample(20)

    assert_like_eager(draw, build(kind, framework="torch"))


def test_a_mixture():
    assert_like_eager(lambda mixture: mixture[:9], arraysample.Mixture([3, 4], framework="torch"))


def test_a_subgraph():
    """Every draw has the same size, since torch compiles the rest of a function again for another."""
    sampler = arraysample.SubgraphSampler([range(1, 10), [0] * 9], framework="torch", seed=0)
    assert_like_eager(lambda sampler: sampler.sample([0], [3]), sampler)


def test_writes_and_properties():
    import torch

    item, buffer = {"x": torch.ones(2), "n": 1}, arraysample.ReplayBuffer(8, seed=0)
    twin = assert_like_eager(lambda buffer: buffer.add(item), buffer)
    assert len(buffer) == 3
    assert_same(buffer[:], twin[:])

    def write(tree):
        tree[1] = tree.total + len(tree)
        return tree.total

    function, _ = compiled(write)
    tree = arraysample.SumTree(2)
    assert [function(tree) for _ in range(3)] == [2, 4, 6]
    function, _ = compiled(lambda sequences: sequences.owners)
    np.testing.assert_array_equal(function(Sequences([1, 2])), [0, 1, 1])


SCRIPT = """
import sys
import arraysample
assert "torch" not in sys.modules
import torch
from torch._dynamo.utils import counters

buffer = arraysample.ReplayBuffer(4)
torch.compile(buffer.add, backend="eager")(dict(x=torch.ones(2)))
assert len(buffer) == 1 and not counters["frames"]
"""


def test_dynamo_may_be_imported_later():
    run_python("-c", SCRIPT)


STAND_IN = """
import sys
from unittest import mock

torch = sys.modules["torch"] = sys.modules["torch._dynamo"] = mock.NonCallableMock(spec=["_C"])
import arraysample
assert torch._C._dynamo.eval_frame.set_code_exec_strategy.called
del torch._C._dynamo
import arraysample.compat
assert len(arraysample.Sequences([1])) == 1
"""


def test_dynamo_may_be_imported_first_and_may_lack_its_private_names():
    run_python("-c", STAND_IN)
