"""The table, on every buffer. Each test builds one, and then tries all the rows of its kind."""

import contextlib

import numpy as np
import pytest

from tests.conformance.hosts import FIRST, Baselines, Ordinary, Pytree, PytreeSteps, Steps, each_leaf
from tests.conformance.table import BAD_DRAWS, BAD_INDICES, BAD_PRIORITIES, FORMS, KEPT, NEW, REFUSED
from tests.support.helpers import assert_same, fits, host

ORDINARY = {
    "memory": (Ordinary, {}),
    "folder": (Ordinary, {"folder": True}),
    "compressed": (Ordinary, {"compress": list(FIRST)}),
    "cuda": (Ordinary, {"device": "cuda"}),
    "cuda from the host": (Ordinary, {"device": "cuda", "storage_device": "cpu"}),
    "steps": (Steps, {}),
    "steps in a folder": (Steps, {"folder": True}),
    "steps on cuda": (Steps, {"device": "cuda"}),
}
PYTREES = {
    "jax": (Pytree, {}),
    "jit": (Pytree, {"traced": True}),
    "jit on cuda": (Pytree, {"traced": True, "device": "cuda"}),
    "steps under jit": (PytreeSteps, {"traced": True}),
}
HOSTS = ORDINARY | PYTREES | {"sb3": (Baselines, {})}
pytestmark = pytest.mark.needs("torch", "jax", "lz4", "cupy")


@pytest.fixture
def build(request, tmp_path_factory):
    cls, options = HOSTS[request.param]
    with contextlib.ExitStack() as stack:
        if request.param in PYTREES:
            from tests.integrations.jax_support import emulated_xla, x64_as

            stack.enter_context(x64_as(True))  # Without it, `jit` itself would narrow the arguments.
            if "device" in options and not request.config.getoption("--gpu"):
                stack.enter_context(emulated_xla())
        elif "device" in options:
            request.getfixturevalue("cuda")
        in_folder = "folder" in options
        yield lambda: cls(folder=tmp_path_factory.mktemp("buffer")) if in_folder else cls(**options)


def on(*hosts):
    return pytest.mark.parametrize("build", [name for names in hosts for name in names], indirect=True)


@contextlib.contextmanager
def refusal(buffer, row, error, words):
    before = buffer.contents()
    with pytest.raises((error, *buffer.errors), match=words):
        yield
        pytest.fail(f"{row} was accepted")
    assert_same(buffer.contents(), before)


def joined(new):
    return {name: np.concatenate([FIRST[name], new[name]]) for name in FIRST}


@on(HOSTS)
def test_every_form_of_a_value_gives_the_same(build):
    for form in FORMS.values():
        buffer = build()
        buffer.extend(dict(reversed(each_leaf(form, NEW).items())))
        assert_same(buffer.contents()[0], joined(NEW))


@on(HOSTS)
def test_values_that_survive_are_kept(build):
    for name, given, stored in KEPT.values():
        buffer = build()
        buffer.extend(NEW | {name: given})
        assert_same(buffer.contents()[0], joined(NEW | {name: stored}))


@on(HOSTS)
def test_other_values_are_refused_by_name(build):
    buffer = build()
    for row, (name, given, words) in REFUSED.items():
        if name in NEW or not isinstance(buffer, Baselines):  # SB3 reads just the keys of the space.
            with refusal(buffer, row, ValueError, words):
                buffer.extend(NEW | {name: given})
    with refusal(buffer, "a missing key", ValueError, "pair"):
        buffer.extend({name: values for name, values in NEW.items() if name != "pair"})
    buffer.extend(NEW)
    assert_same(buffer.contents()[0], joined(NEW))


@on(ORDINARY, PYTREES)
def test_priorities(build):
    buffer = build()
    batch = buffer.sample(2, stratified=True)
    for row, (priorities, words) in BAD_PRIORITIES.items():
        with refusal(buffer, row, ValueError, words):
            buffer.extend(NEW, priorities)
        with refusal(buffer, row, ValueError, words):
            buffer.call("update", batch, priorities)
    for row, (indices, error, words) in BAD_INDICES.items():
        with refusal(buffer, row, error, words):
            buffer.call("update", indices, 1.0)
    for row, (arguments, error, words) in BAD_DRAWS.items():
        with refusal(buffer, row, error, words):
            buffer.sample(**arguments)
    buffer.extend(NEW, [3, 0])
    buffer.call("update", batch, np.float32([2, 5]))
    assert buffer.contents()[1] == [0.2, 0.5, 0.3]


@on(ORDINARY, PYTREES)
def test_a_late_update_never_reaches_a_newer_item(build):
    buffer = build()
    batch = buffer.sample(8)
    for _ in range(8):
        buffer.extend(NEW)
    buffer.call("update", batch, 100.0)
    assert buffer.contents()[1] == [0.5, 0.5]


@on(ORDINARY, PYTREES)
def test_a_default_batch_is_stratified_in_random_order(build):
    buffer = build()
    buffer.extend(NEW)
    numbers = host(buffer.sample((600, 4)).data["number"]) - 1
    assert (np.sort(numbers) == np.arange(4)).all()
    assert fits(4 * numbers[:, 0] + numbers[:, 3], 1 - np.eye(4))
    assert (np.diff(host(buffer.sample(64, stratified=True).indices)) >= 0).all()


@on(ORDINARY)
def test_a_batch_goes_back_only_to_its_own_buffer(build):
    buffer, other = build(), build()
    for method, arguments in {"update": [7.0], "write": [{"real": [7, 7]}], "remove": []}.items():
        with refusal(buffer, method, ValueError, "another buffer"):
            buffer.call(method, other.sample(2), *arguments)
    buffer.call("update", buffer.copy().sample(2, stratified=True), [1, 3])
    assert buffer.contents()[1] == [0.25, 0.75]


@on(ORDINARY, PYTREES)
def test_write(build):
    buffer = build()
    for row, (name, given, words) in REFUSED.items():
        with refusal(buffer, row, ValueError, words):
            buffer.call("write", np.int32([0, 1]), {"byte": [9, 9], name: given})
    for row, (indices, error, words) in {**BAD_INDICES, "unwritten": ([0, 2], IndexError, "is 2")}.items():
        with refusal(buffer, row, error, words):
            buffer.call("write", indices, {"real": [9, 9]})
    buffer.call("write", [1, 0, 1], {"real": [7, 8, 9]})
    assert_same(buffer.contents()[0], FIRST | {"real": np.float32([8, 9])})


@on(ORDINARY)
def test_batches_by_address(build):
    buffer = build()
    buffer.extend(NEW, [1, 0])
    for method in ("gather", "remove"):
        for row, (indices, error, words) in {**BAD_INDICES, "unwritten": ([4], IndexError, "is 4")}.items():
            with refusal(buffer, row, error, words):
                buffer.call(method, indices)
    with refusal(buffer, "a mass of 0", IndexError, "is 3"):
        buffer.call("gather", [3])
    buffer.call("remove", [0])
    buffer.call("update", [0], 5.0)
    for row, options in {"too many": {"size": 3}, "stratified": {"size": 2, "stratified": True}}.items():
        with refusal(buffer, row, ValueError, "replace"):
            buffer.sample(**options, replace=False)
    own = buffer.buffer
    assert host(own.gather(own.newest(9)).data["number"]).tolist() == [2, 3]
    assert sorted(host(batch.data["number"]).item() for batch in own.epoch(1)) == [2, 3]
    assert (np.sort(host(buffer.sample((9, 2), replace=False).data["number"])) == [2, 3]).all()
