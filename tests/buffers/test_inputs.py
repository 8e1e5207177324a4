"""Values as users hold them: tables, lists of rows, other mappings, and what no field can take."""

import pickle
import warnings

import numpy as np
import pytest

from arraysample import Draw, ReplayBuffer, TrajectoryBuffer, load, save
from tests.support.helpers import assert_same, host


def frame(**columns):
    import pandas as pd

    return pd.DataFrame({"obs": [1.0, 2.0], "reward": [10.0, 20.0], **columns}, index=[8, 3])


@pytest.mark.needs("pandas")
def test_a_first_frame_is_a_matrix_with_labels(device, tmp_path):
    first = ReplayBuffer(9, device=device)
    first.extend(frame())
    save(first, tmp_path / "saved")
    swapped = frame()[["reward", "obs"]]
    for buffer in (load(tmp_path / "saved"), pickle.loads(pickle.dumps(first)), first):
        for call in (
            lambda b: b.extend(swapped),
            lambda b: b.extend(frame().rename(columns={"obs": "state"})),
            lambda b: b.add(swapped.iloc[0]),
            lambda b: b.extend([frame().iloc[0], swapped.iloc[1]]),
        ):
            with pytest.raises(ValueError, match=r"labels.*\['obs', 'reward'\]\. Select"):
                call(buffer)
        buffer.add(frame().iloc[1])
        buffer.extend(frame(obs=[3, 4]))
        buffer.add([5, 6])
        assert host(buffer[:]).tolist() == [[1, 10], [2, 20], [2, 20], [3, 10], [4, 20], [5, 6]]


@pytest.mark.needs("pandas")
def test_labels_are_checked_in_every_call_and_at_any_depth():
    buffer, swapped = TrajectoryBuffer(8, 2), frame()[["reward", "obs"]]
    buffer.add({"x": {"table": frame()}}, [0, 0])
    for call in (
        lambda: buffer.add({"x": {"table": swapped}}, [0, 0]),
        lambda: buffer.extend({"x": {"table": [frame(), swapped]}}, np.zeros((2, 2))),
        lambda: buffer.add({"x": {"table": frame()}}, [1, 1], final={"x": {"table": swapped}}),
        lambda: buffer.write([0, 1], {"x": {"table": swapped}}),
    ):
        with pytest.raises(ValueError, match=r'\["table"\] has the labels'):
            call()
    assert buffer[:]["x"]["table"].tolist() == [[1, 10], [2, 20]]


@pytest.mark.needs("pandas", "pyarrow")
def test_an_arrow_table_has_labels_too():
    import pyarrow as pa

    buffer, table = ReplayBuffer(9), pa.table({"obs": [1.0], "reward": [2.0]})
    buffer.extend(table)
    with pytest.raises(ValueError, match="labels"):
        buffer.extend(table.select(["reward", "obs"]))


@pytest.mark.needs("pandas")
def test_a_series_has_labels_only_where_it_is_a_row():
    buffer = ReplayBuffer(9)
    buffer.add({"row": frame().iloc[0], "stretch": frame()["obs"]})
    buffer.add({"row": frame().iloc[1], "stretch": frame()["obs"].sort_index()})
    with pytest.raises(ValueError, match=r'item\["row"\] has the labels'):
        buffer.add({"row": frame().iloc[1][::-1], "stretch": [0, 0]})
    assert buffer[:]["stretch"].tolist() == [[1, 2], [2, 1]]


@pytest.mark.needs("pandas")
def test_a_matrix_rounds_no_integer_of_a_frame():
    buffer, large = ReplayBuffer(9), [2**53 + 1, 0]
    with pytest.raises(ValueError, match=r"9007199254740993.*dict\(frame\)"):
        buffer.extend(frame(obs=large))
    with pytest.raises(TypeError, match=r"share no dtype.*dict\(frame\)"):
        buffer.extend(frame(done=[True, False]))
    buffer.extend(frame().astype(np.float32))
    for table in (frame(obs=large), frame(obs=large, reward=[1, 2]), frame(obs=[2**24 + 1, 0])):
        with pytest.raises(ValueError, match=r"Column 'obs'.*dict\(frame\)"):
            buffer.extend(table)
    assert len(buffer) == 2


@pytest.mark.needs("pandas")
def test_a_buffer_of_mappings_takes_a_frame_by_column(device):
    buffer, ids = ReplayBuffer(9, device=device), [2**53 + 1, 5]
    buffer.add({"id": 0, "reward": 0.0, "obs": 0.0})
    buffer.extend(frame(id=ids))
    buffer.add(frame(id=[6, 7]).iloc[1])
    buffer.write([2, 0], frame(id=ids)[["id", "obs"]])
    expected = {"id": [5, ids[0], ids[0], 7], "reward": [0.0, 10, 20, 20], "obs": [2.0, 1, 1, 2]}
    assert_same(buffer[:], {name: np.array(values) for name, values in expected.items()})


@pytest.mark.parametrize(
    "items",
    [
        {"obs": [np.float32([1, 2]), np.float64([3, 4])], "action": [0, 1]},
        {"obs": [np.array([1, 2]), np.array([3.5, 4])], "action": [0, 1]},
        {"obs": [np.array([1, 2, 3]), [3.5, 4, 5]]},
        {"obs": [[np.zeros(2), np.ones(2, int)], [np.zeros(2, int), np.ones(2)]]},
        [np.float32([1, 2, 3]), np.float64([4, 5, 6])],
        [{"a": np.zeros(2), "b": np.zeros((2, 3))}, {"b": np.zeros((2, 3), int), "a": np.zeros(2)}],
    ],
)
def test_a_first_batch_is_never_taken_for_structure(items):
    for buffer, call in (
        (ReplayBuffer(8), lambda b: b.extend(items)),
        (TrajectoryBuffer(8, 2), lambda b: b.add(items, [0, 0])),
        (TrajectoryBuffer(8, 2), lambda b: b.extend(items, np.zeros((2, 2)))),
    ):
        with pytest.raises(ValueError, match="Stack them"):
            call(buffer)
        assert buffer[:] is None


def test_lists_that_can_only_be_meant_one_way():
    buffer = ReplayBuffer(8)
    buffer.extend([np.float32([1, 2, 3]), np.array([4, 5, 6])])
    assert [part.item() for part in buffer[1]] == [2, 5]
    buffer = ReplayBuffer(8)
    buffer.add({"obs": [0.0, 0.0]})
    buffer.extend({"obs": [np.float32([1, 2]), np.float64([3, 4])]})
    assert buffer[1:]["obs"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.needs("tensordict")
def test_a_tensordict_serves_wherever_a_mapping_does(device):
    from tensordict import TensorDict

    def steps(values, shape):
        array = np.reshape(values, shape)
        return TensorDict({"obs": {"x": array}, "reward": array / 2}, batch_size=shape)

    buffer = TrajectoryBuffer(20, 2, device=device)
    buffer.extend(steps([1, 2, 3, 4], (2, 2)), [[0, 0], [0, 1]], final=steps([3, 4, 5, 6], (2, 2)))
    buffer.add(steps([5], (1,)), [1], [0], steps([7], (1,)).select("obs"))
    buffer.write([0], steps([9], (1,)).select("reward"))
    x, reward = np.arange(1, 8), np.array([9, 2, 3, 4, 5, 6, 5]) / 2
    assert_same(buffer[:], {"obs": {"x": x}, "reward": reward})


@pytest.mark.needs("jax")
def test_an_integer_that_jax_cannot_hold_is_refused_when_it_is_stored():
    import jax

    def stores(value):
        buffer, steps = ReplayBuffer(999, framework="jax"), TrajectoryBuffer(8, framework="jax")
        yield lambda: buffer.add({"t": value})
        buffer.add({"t": 0})
        for _ in range(2):  # The second time, the buffer knows the types and takes its quick way.
            yield lambda: buffer.add({"t": value})
            yield lambda: buffer.add({"t": np.int64(value)})
            yield lambda: buffer.extend({"t": np.array([0, value])})
            yield lambda: buffer.extend({"t": [0] * 99 + [value]})
            yield lambda: buffer.write([0], {"t": np.array([value])})
            yield lambda: steps.add({"t": np.array([0])}, np.array([True]), final={"t": np.array([value])})

    for value in (2**31, -(2**31) - 1):
        for store in stores(value):
            with pytest.raises(ValueError, match=r'\["t"\].*jax_enable_x64'):
                store()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for store in (store for value in (2**31 - 1, -(2**31)) for store in stores(value)):
            store()
        with jax.enable_x64():
            for store in stores(2**31):
                store()
        ReplayBuffer(2).add({"t": 2**31})
        buffer = ReplayBuffer(2, framework="jax")
        with pytest.raises(ValueError) as caught:
            buffer.add({"t": np.uint64(2**32)})
        assert (len(buffer), "t" in str(caught.value)) == (0, True)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1.0, None], r'item\["x"\]\[1\] is None, where numbers'),
        (np.array([1.0, None]), r'item\["x"\]\[1\] is None, where numbers'),
        (iter([1.0, 2.0]), r'item\["x"\] is of type list_iterator.*Pass list'),
        ({1.0, 2.0}, r'item\["x"\] is of type set'),
    ],
)
def test_a_message_blames_what_is_no_number(device, value, message):
    buffer = ReplayBuffer(4, device=device)
    with pytest.raises(TypeError, match=message):
        buffer.add({"x": value})
    buffer.add({"x": np.array([0.0, 0.0])})
    buffer.add({"x": np.array([1.0, 2], object)})
    with pytest.raises(ValueError, match=message):
        buffer.add({"x": value})
    with pytest.raises(ValueError, match=r'item\["x"\] holds text'):
        buffer.add({"x": [1.0, "a"]})
    assert len(buffer) == 2


def test_a_first_integer_beyond_64_bits():
    with pytest.raises(TypeError, match=r'item\["x"\].*too large for 64 bits'):
        ReplayBuffer(4).add({"x": 10**400})


STEP = {"x": [1, 2], "y": np.float32([1, 2])}
BAD_CALLS = [
    (lambda b: b.add(STEP, [0, 0], [1, 1]), ValueError, "env_ids lists 1 twice"),
    (lambda b: b.add(STEP, [0, 0], [0, 2]), IndexError, r"env_ids\[1\] is 2"),
    (lambda b: b.add(STEP, [0, 0], [-1, 0]), IndexError, r"env_ids\[0\] is -1"),
    (lambda b: b.add(STEP, [0, 0], [True, False]), TypeError, "env_ids.*positions where it is true"),
    (lambda b: b.add(STEP, [0, 0], 1), ValueError, "env_ids has shape"),
    (lambda b: b.add(STEP, [0], [1]), ValueError, r'step\["x"\] has shape \(2,\); it must be \(1,\)'),
    (lambda b: b.add(STEP, None), ValueError, "done is None"),
    (lambda b: b.add(STEP, [1, 1], final={"z": [1, 2]}), ValueError, "final names 'z'"),
    (lambda b: b.add(STEP, [1, 1], final={"x": [1]}), ValueError, r'final\["x"\] has shape'),
    (lambda b: b.add(STEP, [1, 1], final={"x": [1, 0.5]}), ValueError, r'final\["x"\]\[1\] is 0.5'),
    (lambda b: b.add(STEP, [1, 1], final={"y": [1, 1e300]}), ValueError, r'final\["y"\]\[1\] is 1e\+300'),
    (lambda b: b.add(STEP, [1, 1], final={}), ValueError, "final is empty"),
    (lambda b: b.add(STEP, [1, 1], final=np.zeros(2)), TypeError, "final is a ndarray; pass a mapping"),
    (lambda b: b.extend(STEP, [0, 0]), ValueError, r'step\["x"\] has shape \(2,\); it must be \(2, 2\)'),
    (lambda b: b.extend({"x": [[1, 2]], "y": [[1, 2]]}, [0, 0]), ValueError, "done has shape"),
    (lambda b: b.end_episodes([0, 0]), ValueError, "env_ids lists 0 twice"),
    (lambda b: b.end_episodes([5]), IndexError, r"env_ids\[0\] is 5"),
    (lambda b: b.get([0], ["z"]), ValueError, "fields names 'z'"),
    (lambda b: b.get([0], None), TypeError, "fields is None"),
    (lambda b: b.get([0, 5], "x"), IndexError, r"indices\[1\] is 5, which is no written slot"),
    (lambda b: b.write([0, 5], STEP), IndexError, r"indices\[1\] is 5, which is no written slot"),
    (lambda b: b.write([0, 99], STEP), IndexError, r"indices\[1\] is 99"),
    (lambda b: b.write(Draw([0, -1], None, [1, 1]), STEP), IndexError, r"indices\[1\] is -1"),
    (lambda b: b.write(Draw([0, 1], None, [1]), STEP), ValueError, "draw.stamps has shape"),
    (lambda b: b.write([0, 1], {"z": [1, 2]}), ValueError, "values names 'z'"),
    (lambda b: b.write([0, 1], {"x": [7, 8], "y": [1, 1e300]}), ValueError, r'values\["y"\]\[1\] is 1e\+300'),
    (lambda b: b.write([0, 1], {"x": [1]}), ValueError, r'values\["x"\] has shape'),
    (lambda b: b.write([0, 1], [1, 2]), TypeError, "values is a list; pass a mapping"),
    (lambda b: b.priorities([12]), IndexError, r"indices\[0\] is 12"),
    (lambda b: setattr(b, "alpha", -1), ValueError, "alpha is -1"),
    (lambda b: setattr(b, "alpha", "1"), TypeError, "alpha is '1'"),
    (lambda b: setattr(b, "alpha", 999), ValueError, "the priority 50 could overflow"),
    (lambda b: setattr(b, "max_priority", np.nan), ValueError, "max_priority is nan"),
]


def test_a_bad_call_says_why_and_changes_nothing(device):
    buffer = TrajectoryBuffer(12, 2, device=device)
    buffer.extend({"x": [[1, 2]] * 2, "y": np.ones((2, 2), np.float32)}, np.zeros((2, 2)))
    buffer.add({"x": [3], "y": [3]}, [0], [0])
    buffer.update([0], 50)
    before = buffer.state_dict()
    for call, error, message in BAD_CALLS:
        with pytest.raises(error, match=message):
            call(buffer)
        assert_same(buffer.state_dict(), before)


@pytest.mark.parametrize("cls", [ReplayBuffer, TrajectoryBuffer])
def test_a_uniform_buffer_refuses_what_needs_priorities(device, cls):
    buffer = cls(4, prioritized=False, device=device)
    calls = [
        lambda: buffer.update([0], 1),
        lambda: buffer.sample(1, stratified=True),
        lambda: buffer.priorities([0]),
        lambda: buffer.alpha,
        lambda: buffer.max_priority,
        lambda: setattr(buffer, "alpha", 1),
        lambda: setattr(buffer, "max_priority", 1),
    ]
    if cls is ReplayBuffer:
        calls += [lambda: buffer.add(1, 1), lambda: buffer.extend([1], [1])]
        with pytest.raises(ValueError, match="prioritized=False"):
            buffer.add([0.5, 0.5], 1)
    buffer.add(*([1] if cls is ReplayBuffer else [[1], [False]]))
    before = buffer.state_dict()
    for call in calls:
        with pytest.raises(ValueError, match="prioritized=False"):
            call()
        assert_same(buffer.state_dict(), before)


def test_calls_that_need_fields_or_final_rows(device):
    buffer = TrajectoryBuffer(8, windows={"x": range(3)}, autoreset="same_step", device=device)
    for call, message in [
        (lambda: buffer.get(slice(None), "x"), "no fields yet"),
        (lambda: buffer.write([], {"x": []}), "no fields yet"),
        (lambda: buffer.add({"x": [1]}, [1], final={"x": [2]}), "final needs the final observations"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    buffer.end_episodes()
    buffer.clear()
    assert buffer[:] is None


def test_a_step_that_waits_is_not_called_missing():
    buffer = TrajectoryBuffer(8, windows={"x": range(3)})
    buffer.add({"x": [1]}, [False])
    with pytest.raises(ValueError, match=r"lacks rows.*num_drawable"):
        buffer.sample(1)
