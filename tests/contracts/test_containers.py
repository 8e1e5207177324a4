"""The containers that users bring, against every entry point that takes nested data.

Each cell is the right result, or a message that names the cause and the remedy.
"""

import collections
import dataclasses
import pickle
import types

import numpy as np
import pytest

from arraysample import (
    Packer,
    ReplayBuffer,
    SumTree,
    TrajectoryBuffer,
    collate,
    collate_timesteps,
    compat,
    convert,
    decollate,
)
from tests.support.helpers import host

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Noted:
    x: object
    y: object

    def __post_init__(self):
        self.note = int(self.x[0])


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    y: object


class Tagged(dict):
    def __init__(self, note, **members):
        super().__init__(members)
        self.note = note


class OwnDict(dict):
    def __init__(self, **members):
        super().__init__(members)
        self.__dict__ = self


class Forwarding(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class Mirrored(dict):
    def __init__(self, **members):
        super().__init__(members)
        vars(self).update(members)


class Keywords(collections.UserDict):
    def __init__(self, **members):
        super().__init__(members)


def tensor_dict(x, y):
    from tensordict import TensorDict

    return TensorDict({"x": x, "y": y}, batch_size=[len(x)])


def batch_encoding(x, y):
    from transformers import BatchEncoding

    return BatchEncoding(
        {"x": x, "y": y}, encoding=[types.SimpleNamespace(word_ids=int(x[0]), n_sequences=1)]
    )


def frame(x, y):
    import pandas as pd

    return pd.DataFrame({"x": x, "y": y}, index=[7, 5, 6])


def series(x, y):
    import pandas as pd

    return pd.Series({"x": x, "y": y})


CONTAINERS = {
    "dict": lambda x, y: {"x": x, "y": y},
    "OrderedDict": lambda x, y: collections.OrderedDict(x=x, y=y),
    "defaultdict": lambda x, y: collections.defaultdict(list, x=x, y=y),
    "Tagged": lambda x, y: Tagged(int(x[0]), x=x, y=y),
    "OwnDict": lambda x, y: OwnDict(x=x, y=y),
    "Forwarding": lambda x, y: Forwarding(x=x, y=y),
    "Mirrored": lambda x, y: Mirrored(x=x, y=y),
    "Keywords": lambda x, y: Keywords(x=x, y=y),
    "mappingproxy": lambda x, y: types.MappingProxyType({"x": x, "y": y}),
    "ChainMap": lambda x, y: collections.ChainMap({"y": y}, {"x": x}),
    "Pair": Pair,
    "Noted": Noted,
    "Frozen": Frozen,
    "TensorDict": tensor_dict,
    "BatchEncoding": batch_encoding,
    "DataFrame": frame,
    "Series": series,
}
NEEDS = {
    "TensorDict": "tensordict",
    "BatchEncoding": "transformers",
    "DataFrame": "pandas",
    "Series": "pandas",
}
PANDAS = ("DataFrame", "Series")
WITH_ATTRIBUTES = ("OwnDict", "Forwarding", "Mirrored", "BatchEncoding", "Pair", "Noted", "Frozen")

# Two items, each of two fields of three values. The ids would not survive a trip through float64.
X = np.arange(6).reshape(2, 3) + 2**53 + 1
Y = np.float32([[0.5, 1.5, 2.5], [3.5, 4.5, 5.5]])


def each(argument, names, needs):
    marked = [pytest.param(name, marks=pytest.mark.needs(*filter(None, [needs(name)]))) for name in names]
    return pytest.mark.parametrize(argument, marked)


each_container = each("kind", CONTAINERS, NEEDS.get)


def items_of(kind):
    return [CONTAINERS[kind](x.copy(), y.copy()) for x, y in zip(X, Y, strict=True)]


def assert_holds(container, x, y):
    """Check the fields by every way in which the container gives them."""
    for name, expected in (("x", x), ("y", y)):
        found = [getattr(container, name)] if type(container).__name__ in WITH_ATTRIBUTES else []
        found += [container[name]] if hasattr(container, "keys") else []
        assert found
        for value in found:
            np.testing.assert_array_equal(host(value), expected, strict=True)


def note_of(container):
    """Return the attribute that tells one item from another, or None if the container has none."""
    encodings = getattr(container, "encodings", None)
    return encodings[0].word_ids if encodings else getattr(container, "note", None)


def padded(items):
    return collate(items, pad={"x": 0}, masks=False)


# Each takes the two items, and gives one container that should hold `arrange(X)` and `arrange(Y)`.
BATCHING = {
    "collate": (collate, np.asarray),
    "collate with pad": (padded, np.asarray),
    "collate inside a dict": (lambda items: collate([{"in": item} for item in items])["in"], np.asarray),
    "collate_timesteps of fields": (collate_timesteps, np.transpose),
    "collate_timesteps of steps": (lambda items: collate_timesteps([items]), lambda a: a[:, None]),
    "decollate": (lambda items: decollate(items[1])[2], lambda a: a[1, 2]),
    "compat.default_collate": (compat.default_collate, np.asarray),
    "compat.diff_shape_collate": (compat.diff_shape_collate, np.asarray),
    "compat.timestep_collate": (compat.timestep_collate, np.transpose),
    "compat.default_decollate": (lambda items: compat.default_decollate(items[1])[2], lambda a: a[1, 2:]),
}


@each_container
@each("entry", BATCHING, lambda name: "torch" if name.startswith("compat") else None)
def test_batching(entry, kind):
    call, arrange = BATCHING[entry]
    items = items_of(kind)
    if kind in PANDAS:
        with pytest.raises((TypeError, ValueError), match=rf"{kind}.*(dict\(|to_dict|to_numpy)"):
            call(items)
        return
    result = call(items)
    assert_holds(result, arrange(X), arrange(Y))
    assert type(result) is (dict if kind == "TensorDict" else type(items[0]))
    assert note_of(result) is None
    for item, x, y in zip(items, X, Y, strict=True):
        assert_holds(item, x, y)


@each("kind", [kind for kind in CONTAINERS if kind not in (*PANDAS, "mappingproxy", "OwnDict")], NEEDS.get)
def test_a_batch_can_leave_a_worker(kind):
    assert_holds(pickle.loads(pickle.dumps(collate(items_of(kind)))), X, Y)


@each_container
@each("framework", ["numpy", "torch"], str)
def test_convert(framework, kind):
    item = items_of(kind)[0]
    result = convert(item, framework, copy=True)
    if kind in PANDAS:
        assert result is item
        return
    assert type(result) is (dict if (kind, framework) == ("TensorDict", "numpy") else type(item))
    assert note_of(result) == note_of(item)
    assert_holds(result, X[0], Y[0])
    x = result["x"] if hasattr(result, "keys") else result.x
    assert type(x).__module__ == framework
    x[:] = 0
    assert_holds(result, 0 * X[0], Y[0])
    assert_holds(item, X[0], Y[0])


def stepping(buffer):
    return lambda step: buffer.add(step, [False] * 3)


# Each gives a buffer and a call that stores an item in it. An item fills one slot, or with True three.
STORING = {
    "ReplayBuffer.add": (lambda: (buffer := ReplayBuffer(9), buffer.add), False),
    "ReplayBuffer.extend": (lambda: (buffer := ReplayBuffer(9), buffer.extend), True),
    "TrajectoryBuffer.add": (lambda: (buffer := TrajectoryBuffer(9, 3), stepping(buffer)), True),
}


@each_container
@pytest.mark.parametrize("first", ["the same", "a dict"])
@pytest.mark.parametrize("entry", STORING)
def test_buffers(entry, first, kind):
    make, batched = STORING[entry]
    (buffer, store), items = make(), items_of(kind)
    if first == "a dict":
        items[0] = {"y": Y[0], "x": X[0]}
    elif kind in PANDAS:  # They stay matrices, whose one dtype would round the ids.
        with pytest.raises((TypeError, ValueError), match=r"(round|survive).*(dict\(|dtypes=)"):
            store(items[0])
        assert len(buffer) == 0
        return
    for item in items:
        store(item)
    result = buffer[:]
    assert_holds(result, *(a.ravel() if batched else a for a in (X, Y)))
    assert note_of(result) is None


def written(item):
    buffer = ReplayBuffer(3)
    buffer.extend({"x": X[0], "y": Y[0]})
    buffer.write([0, 1, 2], item)
    return buffer[:]


def final(item):
    buffer = TrajectoryBuffer(9, 3)
    buffer.add({"x": X[0], "y": Y[0]}, [True] * 3, final=item)
    return buffer[3:]


@each_container
@pytest.mark.parametrize("call", [written, final])
def test_some_fields_of_a_buffer(call, kind):
    assert_holds(call(items_of(kind)[1]), X[1], Y[1])


@each("kind", [kind for kind in CONTAINERS if kind not in PANDAS], NEEDS.get)
def test_many_steps_at_once(kind):
    buffer = TrajectoryBuffer(9, 3)
    buffer.extend(collate(items_of(kind)), np.zeros((2, 3), bool))
    assert_holds(buffer[:], X.ravel(), Y.ravel())


@each("kind", [kind for kind in CONTAINERS if kind not in ("Pair", "Noted", "Frozen", *PANDAS)], NEEDS.get)
def test_a_mapping_is_never_read_as_its_keys(kind):
    item = items_of(kind)[0]
    with pytest.raises(TypeError, match=rf"{kind}.*values\(\)"):
        SumTree.from_weights(item)
    with pytest.raises(TypeError, match=rf"{kind}.*list"):
        Packer([item])
    with pytest.raises(TypeError, match=rf"{kind}.*list of items"):
        collate(item)


@pytest.mark.needs("pandas")
def test_a_frame_is_no_list_of_items_and_each_label_counts_once():
    table = frame(X[0], Y[0])
    with pytest.raises(TypeError, match="DataFrame"):
        collate(table)
    buffer = ReplayBuffer(9)
    buffer.extend({"x": X[0], "y": Y[0]})
    with pytest.raises(ValueError, match="'y' twice"):
        buffer.extend(table[["x", "y", "y"]])
    assert len(buffer) == 3


@pytest.mark.parametrize("kind", ["Tagged", "Noted"])
def test_attributes_are_kept_where_every_source_agrees(kind):
    first, second = items_of(kind)
    for sources, note in (([first, items_of(kind)[0]], first.note), ([first, second], None)):
        assert note_of(collate(sources)) == note


def test_a_defaultdict_keeps_its_factory():
    assert collate(items_of("defaultdict"))["new"] == []
