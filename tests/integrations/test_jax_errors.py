"""What the pytrees refuse, and in which words."""

import ctypes
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arraysample
from arraysample.integrations.jax import AliasSampler, ReplayBuffer, SumTree, _cpu, _interface, _pytree
from arraysample.integrations.jax._program import Array, Entries, Memory, Program, Step
from arraysample.kernels.cpu import entries, xla
from tests.integrations.jax_support import (
    KEY,
    assert_same_state,
    emulated_xla,
    on_the_cpu,
    ordinary_of,
    platform,
    refused,
)
from tests.support.helpers import run_python

__all__ = ["on_the_cpu", "platform"]
pytestmark = pytest.mark.needs("jax")


def small_buffer(device=None, **settings):
    return ReplayBuffer(4, {"x": 0.0, "n": np.int8(0)}, device=device, **settings).add({"x": 1.0, "n": 1})


TREE_FAULTS = [
    (lambda tree: tree.set(jnp.array([0, 4]), jnp.ones(2)), "indices[1] is 4; indices must be from 0 to 3."),
    (lambda tree: tree.set(jnp.array([-1, 0]), jnp.ones(2)), "indices[0] is -1;"),
    (lambda tree: tree.set([0, 2**32 + 1], [1, 1]), "indices[1] is 4294967297;"),
    (lambda tree: tree.set([0, 1], [1, np.nan]), "values[1] is nan; values must be numbers."),
    (
        lambda tree: tree.set(jnp.array([0, 1]), jnp.array([np.inf, 1])),
        "values[0] is inf; values must be finite",
    ),
    (lambda tree: tree[jnp.array([0, 2**31 - 1])], "indices[1] is 2147483647;"),
    (
        lambda tree: tree.search([1, 3.001]),
        "prefix_sums[1] is 3.001; prefix_sums must be at most the total, 3.0.",
    ),
    (lambda tree: tree.set([0, 1], [0, 0]).sample(KEY, 2), "There is nothing to draw"),
    (lambda tree: tree.set([0, 1], [0, 0]).search([0, 0]), "There is nothing to draw"),
    (lambda tree: jax.vmap(tree.__getitem__)(jnp.array([[0, 1], [9, 1]])), "indices[0] is 9;"),
]
BUFFER_FAULTS = [
    (lambda buffer: buffer.update([0, 4], [1, 1]), "indices[1] is 4; indices must be from 0 to 3."),
    (
        lambda buffer: buffer.update(buffer.sample(KEY, 2), jnp.array([1, -0.5])),
        "priorities[1] is -0.5; priorities must be non-negative. Pass abs(td_error).",
    ),
    (lambda buffer: buffer.extend({"x": [1, 2], "n": [1, 2]}, [np.nan, 1]), "priorities[0] is nan;"),
    (lambda buffer: buffer.sample(KEY, 2, jnp.float32(-1)), "beta is -1.0; it must be from 0 to 1000."),
]


def test_kernels_refuse_with_our_messages(platform):
    tree = SumTree.from_weights([1, 2, 0, 0], device=platform)
    for obj, faults in ((tree, TREE_FAULTS), (small_buffer(platform), BUFFER_FAULTS)):
        before = ordinary_of(obj)
        for call, message in faults:
            with refused(platform, obj, re.escape(message)) as wait:
                wait(call(obj))
            assert_same_state(obj, before)


def test_the_cpu_names_a_position_by_its_axes_from_inside_a_scan():
    def run(values):
        return jax.lax.scan(lambda _, row: (None, SumTree.from_weights(row).total), None, values)[1]

    with pytest.raises(
        jax.errors.JaxRuntimeError, match=re.escape("weights[1] is -2.0; weights must be non-")
    ):
        jax.jit(run)(jnp.array([[1.0, 2.0], [1.0, -2.0]])).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match=re.escape("indices[1, 0] is 5;")):
        SumTree(2)[[[0], [5]]].block_until_ready()


@pytest.mark.emulator
@pytest.mark.needs("cupy")
def test_a_gpu_waits_only_in_check_and_a_refused_write_changes_nothing():
    with emulated_xla() as gpu:
        tree, buffer = SumTree.from_weights([1, 2, 0, 0], device="cuda"), small_buffer("cuda")
        after = tree.set(jnp.array([0, 4]), jnp.ones(2))
        batch = buffer.sample(KEY, 2, jnp.float32(0.5))
        jax.block_until_ready(
            (buffer.update(batch, batch.weights), after.sample(KEY, 2), after.search([0, 1]))
        )
        assert gpu.launches and not gpu.downloads
        with pytest.raises(IndexError, match="The GPU rejected an earlier call"):
            after.state_dict()
        assert_same_state(after, ordinary_of(tree))


@pytest.mark.needs("cupy")
@pytest.mark.parametrize("platform", ["cuda"], indirect=True)
def test_a_refused_write_leaves_no_phantom_rows_and_is_that_buffers_own(platform):
    buffer, other = (ReplayBuffer(8, 0, device=platform) for _ in range(2))
    buffer = buffer.extend([1, 2]).extend([3, 4], jnp.array([1, np.nan])).extend([5, 6])
    other.check()
    with pytest.raises(ValueError, match=r"priorities\[1\] is nan"):
        buffer.check()
    buffer = buffer.extend([7])
    assert buffer.size == 3 and buffer[jnp.arange(3)].tolist() == [1, 2, 7]


@pytest.mark.needs("pandas")
def test_a_frame_with_its_columns_reordered_is_refused():
    import pandas as pd

    frame = pd.DataFrame({"a": [1.0], "b": [2.0]})
    with pytest.raises(ValueError, match="labels"):
        ReplayBuffer(4, frame.iloc[0]).extend(frame[["b", "a"]])


@pytest.mark.parametrize("word", [0, 2**31, 2**32 - 1])
@pytest.mark.parametrize("prioritized", [True, False])
def test_replaced_leaves_cannot_move_a_write_outside_its_array(platform, word, prioritized):
    """The emulator checks every access. On the CPU such sizes and offsets would crash."""
    leaves, structure = jax.tree.flatten_with_path(small_buffer(platform, prioritized=prioritized))
    spoilt = [
        jnp.asarray(np.full(leaf.shape, word, np.uint32).view(leaf.dtype))
        if path[0].name in ("meta", "written", "size")
        else leaf
        for path, leaf in leaves
    ]
    batch = jax.tree.unflatten(structure, spoilt).add({"x": 2.0, "n": 2}).sample(KEY, 2)
    assert set(batch.indices.tolist()) <= {0, 1, 2, 3}


def traced(function, value):
    return jax.eval_shape(function, value)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SumTree(0), ValueError, "capacity is 0"),
        (lambda: SumTree(2, device="tpu"), ValueError, "device is 'tpu'; pass \"cpu\""),
        (lambda: SumTree(2, device="cuda:99"), RuntimeError, "which JAX does not have"),
        (lambda: SumTree(2, device=0), TypeError, "device is 0"),
        (lambda: SumTree.from_weights([1, -1]), ValueError, "weights[1] is -1.0"),
        (lambda: traced(SumTree.from_weights, jnp.ones((2, 2))), ValueError, "pass a 1-D array"),
        (lambda: SumTree(2)[jnp.ones(1)], TypeError, "indices must be integers"),
        (lambda: SumTree(2).set([0, 1], [1, 2, 3]), ValueError, "pass one number, or an array of shape (2,)"),
        (lambda: SumTree(2).sample(3, KEY), TypeError, "key is 3; pass a JAX key"),
        (lambda: SumTree(2).sample(jax.random.split(KEY), 1), ValueError, "map over them with vmap"),
        (lambda: traced(lambda n: SumTree(2).sample(KEY, n), 1), TypeError, "size is traced"),
        (lambda: list(SumTree(2)), TypeError, "not iterable"),
        (lambda: traced(SumTree.state_dict, SumTree(2)), TypeError, "is being traced"),
        (lambda: jax.vmap(SumTree.from_weights)(jnp.ones((3, 2))).total, ValueError, "a stack of states"),
        (lambda: traced(AliasSampler, jnp.ones(2)), TypeError, "Build the AliasSampler outside"),
        (lambda: AliasSampler([0, 0]), ValueError, "None of the 2 weights is above 0"),
        (lambda: ReplayBuffer(2, {"key": KEY}), TypeError, "jax.random.key_data"),
        (lambda: ReplayBuffer(2, {"info": "text"}), TypeError, 'item["info"] has dtype <U4'),
        (lambda: ReplayBuffer(2, np.zeros(2, jnp.int4)), TypeError, "int4"),
        (lambda: ReplayBuffer(2, 0, alpha=-1), ValueError, "alpha is -1.0"),
        (lambda: small_buffer().add({"x": 1}), ValueError, 'item["n"] is missing'),
        (
            lambda: small_buffer().add({"x": [1], "n": 1}),
            ValueError,
            'item["x"] has shape (1,); it must be ()',
        ),
        (
            lambda: small_buffer().add({"x": 1, "n": 300}),
            ValueError,
            'item["n"] is 300, which would not survive',
        ),
        (lambda: small_buffer().extend({"x": 1, "n": 1}), ValueError, "needs a leading batch axis"),
        (lambda: small_buffer().extend({"x": [1], "n": [1, 2]}), ValueError, "it must be (2,)"),
        (lambda: small_buffer().sample(KEY, 1, 1e9), ValueError, "beta is 1000000000.0"),
        (lambda: small_buffer(prioritized=False).update(0, 1), ValueError, "update needs priorities"),
        (lambda: small_buffer(prioritized=False).sample(KEY, 1, 0, True), ValueError, "needs priorities"),
        (lambda: small_buffer(prioritized=False).add({"x": 1, "n": 1}, 1), ValueError, "needs priorities"),
        (lambda: ReplayBuffer.from_state_dict(SumTree(1).state_dict()), ValueError, "the state of a SumTree"),
        (
            lambda: ReplayBuffer.from_state_dict(arraysample.ReplayBuffer(1).state_dict()),
            ValueError,
            "never had an item",
        ),
    ],
)
def test_refused_before_anything_runs(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_a_platform_without_kernels():
    class Tpu:
        platform = "tpu"

    with pytest.raises(ValueError, match='no kernels for the platform "tpu"'):
        _pytree._platform_of(Tpu())


def test_a_program_is_compiled_only_for_the_platform_of_its_state():
    def lower(built, platform):
        tree = SumTree(5, device="cpu")
        tree = tree._unflatten(tree._static._replace(platform=built), tree._leaves)
        program = jax.jit(lambda tree: tree.set(jnp.arange(5), 1).sample(KEY, 17)).trace(tree)
        return program.lower(lowering_platforms=(platform,)).as_text()

    text = lower("cuda", "cuda")
    assert text.count("xla_buffer_python_gpu_callback") == 2 and "output_operand_aliases" in text
    for built, other in (("cpu", "tpu"), ("cpu", "cuda"), ("cuda", "cpu")):
        with pytest.raises(ValueError, match=f'built for "{built}", but the computation runs on "{other}"'):
            lower(built, other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"numbers": (1, 0)}, "has version 1.0"),
        ({"operands": 32}, "layout of its operands struct"),
        ({"buffer": 40}, "layout of its buffer struct"),
        ({"operand": (1, 3, 0, 1)}, "layout of its operand struct"),
    ],
)
def test_an_unknown_interface_is_refused(change, message, monkeypatch):
    seen = {**_interface.probe(), **change}
    monkeypatch.setattr(_interface, "probe", lambda: seen)
    monkeypatch.setattr(_cpu, "_registered", _cpu._registered.__wrapped__)
    with pytest.raises(RuntimeError, match=f"{message}.*install a JAX from 0.6.2"):
        SumTree(23, device="cpu")[0]


def later_frame(extension, *sides):
    """Return the address of a call frame whose structs are all a word longer, and what must outlive it."""
    kept = []

    def address(*words):
        kept.append(np.array(words, np.int64))
        return kept[-1].ctypes.data

    def buffers(arrays):
        each = [address(56, 0, 0, array.ctypes.data, 1, address(array.size), -1) for array in arrays]
        return 48, 0, len(each), 0, address(*each), -1

    api = address(99, 0, 32, 0, 99 << 32, -1)
    return address(200, address(32, extension, 0, 0), api, 0, 3, *buffers(sides[0]), *buffers(sides[1])), kept


def test_a_later_interface_with_longer_structs_and_another_extension_is_run(monkeypatch):
    monkeypatch.setattr(_interface, "_seen", {})
    frame, _kept = later_frame(xla.METADATA + 1, [np.int32([7, 8, 9])], [np.zeros(3, np.int32)])
    _interface._probe(frame)
    assert _interface._seen["numbers"] == (0, 99)
    _interface.check(_interface._seen)

    narrow, wide = np.int32([5, -6]), np.zeros(2, np.int64)
    arrays = Memory(2, narrow.dtype, True, False), Memory(2, wide.dtype, False, True)
    step = Step("widen_int32", (Array(0, narrow.dtype), Array(1, wide.dtype)))
    script = _cpu.script(Program("cpu", Entries(), arrays, (step,)))
    scratch = np.zeros_like(script)
    frame, _kept = later_frame(xla.METADATA + 1, [script, narrow], [scratch, wide])
    assert entries.xla_handler(frame) == 0 and wide.tolist() == [5, -6]


def test_the_probe_follows_no_pointer_in_a_frame_that_is_too_small(monkeypatch):
    monkeypatch.setattr(_interface, "_seen", {})
    frame = xla.Frame(size=ctypes.sizeof(xla.Frame) - 8, api=1)
    _interface._probe(ctypes.addressof(frame))
    with pytest.raises(RuntimeError, match="layout of its frame struct"):
        _interface.check(_interface._seen)


def test_python_can_exit_while_a_program_is_about_to_be_refused():
    script = """
import jax, jax.numpy as jnp
from arraysample.integrations.jax import SumTree
def run(tree, matrix):  # The product makes JAX take it for long, and so return before it has run.
    step = lambda i, tree: tree.set(jnp.arange(64), 200_000.0 - i)
    return jax.lax.fori_loop(0, 200_002, step, tree), matrix @ matrix
jax.jit(run)(SumTree(64, device="cpu"), jnp.ones((99, 99)))
print("left")
"""
    assert run_python("-c", script, JAX_PLATFORMS="cpu") == "left\n"
