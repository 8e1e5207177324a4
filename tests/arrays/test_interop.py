import collections
import dataclasses
import importlib

import numpy as np
import pytest

from arraysample import (
    AliasSampler,
    PrioritizedSampler,
    ReplayBuffer,
    SumTree,
    TrajectoryBuffer,
    choice,
    convert,
)
from arraysample._arrays.frameworks import framework_of
from arraysample._arrays.host import aligned_empty
from tests.support.helpers import assert_same, host, run_python

NAMES = ["numpy", "torch", "jax", "tensorflow", "array_api_strict"]


def each(argument, names=NAMES):
    return pytest.mark.parametrize(
        argument, [pytest.param(name, marks=pytest.mark.needs(name)) for name in names]
    )


def framework(name):
    module = importlib.import_module(name)
    return module if name == "array_api_strict" else name


def native(name, values):
    """Build an array with the framework's own constructor, in host memory."""
    module = importlib.import_module(name)
    if name == "jax":
        return module.device_put(values, module.devices("cpu")[0])
    if name == "tensorflow":
        with module.device("CPU"):
            return module.constant(values)
    return module.asarray(values.copy())


def address(array):
    """Where the framework itself says that the values are."""
    if hasattr(array, "data_ptr"):
        return array.data_ptr()
    if hasattr(array, "unsafe_buffer_pointer"):
        return array.unsafe_buffer_pointer()
    return (array if isinstance(array, np.ndarray) else np.from_dlpack(array)).ctypes.data


def is_of(array, name):
    return type(array).__module__.startswith(name)


def aligned(values):
    result = aligned_empty(values.shape, values.dtype)
    result[...] = values
    return result


@each("target")
@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8, np.bool_])
def test_clean_memory_is_shared_unless_a_copy_is_asked_for(target, dtype):
    source = aligned(np.arange(12).reshape(3, 4).astype(dtype))
    for copy in (None, False, True):
        result = convert(source, framework(target), copy=copy)
        assert is_of(result, target)
        assert (address(result) == source.ctypes.data) == (not copy)
        assert_same(host(result), source)


@each("source")
@each("target")
def test_every_pair_of_frameworks(source, target):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    array = native(source, values)
    result, copied = convert(array, framework(target)), convert(array, framework(target), copy=True)
    assert is_of(result, target) and is_of(copied, target)
    assert_same([host(result), host(copied)], [values, values])
    assert address(copied) != address(array)
    if target in ("numpy", source) or (source == "torch" and address(array) % 64 == 0):
        assert address(result) == address(array)


def read_only(values):
    values.flags.writeable = False
    return values


AWKWARD = {
    "reversed": lambda: np.arange(5, dtype=np.int32)[::-1],
    "strided": lambda: aligned(np.arange(12, dtype=np.int32))[::3],
    "transposed": lambda: aligned(np.arange(6, dtype=np.int32).reshape(2, 3)).T,
    "broadcast": lambda: np.broadcast_to(np.int32(7), (2, 3)),
    "read-only": lambda: read_only(aligned(np.arange(5, dtype=np.int32))),
    "byte-swapped": lambda: np.arange(5, dtype=">i4"),
    "off a cache line": lambda: aligned(np.arange(5, dtype=np.int32))[1:],
    "misaligned": lambda: np.frombuffer(bytearray(range(17)), np.int32, offset=1),
    "a record's field": lambda: np.array([(1, 2), (3, 4)], "i4,u1")["f0"],
    "empty": lambda: np.zeros((0, 3), np.int32),
    "0-d": lambda: np.array(3, np.int32),
}


@each("target", NAMES[1:])
@pytest.mark.parametrize("make", AWKWARD.values(), ids=AWKWARD)
def test_awkward_memory_is_shared_safely_or_copied(target, make):
    source = make()
    result = convert(source, framework(target))
    assert_same(host(result), source.astype(np.int32))
    if source.size and address(result) != source.ctypes.data:
        with pytest.raises(ValueError, match="cannot share"):
            convert(source, framework(target), copy=False)
    else:
        assert source.flags.writeable
        assert_same(host(convert(source, framework(target), copy=False)), source)


@each("source", ["jax", "tensorflow"])
@pytest.mark.needs("torch")
def test_immutable_arrays_cannot_be_written_through(source):
    array = native(source, np.ones(3, np.float32))
    convert(array, "torch").zero_()
    assert host(array).tolist() == [1, 1, 1]
    assert not convert(array, "numpy").flags.writeable


@pytest.mark.needs("torch")
def test_torch_lazy_bits_and_gradients():
    import torch

    conjugate = torch.tensor([1 + 2j], requires_grad=True).conj()
    assert conjugate.imag.is_neg()
    assert convert(conjugate, "numpy").tolist() == [1 - 2j]
    assert convert(conjugate.imag, "numpy").tolist() == [-2]
    with pytest.raises(ValueError, match="negate"):
        convert(conjugate.imag, "numpy", copy=False)
    leaf = torch.ones(2, requires_grad=True)
    assert not convert(leaf, "torch").requires_grad
    assert address(convert(leaf, "numpy", copy=False)) == leaf.data_ptr()


@pytest.mark.needs("jax")
def test_jax_without_x64():
    import jax

    for value in (np.array([2**32 + 5]), np.array([-(2**31) - 1]), np.array([2**32], np.uint64)):
        with pytest.raises(ValueError, match="x64"):
            convert(value, "jax")
    narrowed = convert([np.array([5]), np.array([0.1])], "jax")
    assert_same(list(map(host, narrowed)), [np.int32([5]), np.float32([0.1])])
    with jax.enable_x64(True):
        assert host(convert(np.array([2**32 + 5]), "jax")).tolist() == [2**32 + 5]
        assert SumTree.from_weights([1], framework="jax").sample(1).dtype == np.int64


@each("source", NAMES[:4])
@each("target", NAMES[:4])
@pytest.mark.needs("ml_dtypes")
def test_bfloat16(source, target):
    import ml_dtypes

    values = aligned(np.array([1.5, -3e30], ml_dtypes.bfloat16))
    result = convert(convert(values, source), target)
    assert "bfloat16" in str(result.dtype)
    assert host(result).tolist() == values.tolist()


@pytest.mark.needs("torch")
def test_structures_keep_their_types():
    Pair = collections.namedtuple("Pair", "left right")
    result = convert(collections.OrderedDict(a=Pair(np.ones(1), "text"), b=[None, 3, (np.ones(1),)]), "torch")
    assert type(result) is collections.OrderedDict and type(result["a"]) is Pair
    assert is_of(result["a"].left, "torch") and is_of(result["b"][2][0], "torch")
    assert (result["a"].right, result["b"][:2]) == ("text", [None, 3])
    with pytest.raises(TypeError, match="dtype"):
        convert(np.array(["text"]), "torch")
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="64"):
        convert(endless, "torch")


@each("name")
def test_results_come_in_the_framework(device, name):
    options = {"device": device, "framework": framework(name), "seed": 0}
    wide = name != "jax"
    tree, plain = SumTree.from_weights([1, 2, 3], **options), SumTree.from_weights([1, 2, 3], seed=0)
    drawn = tree.sample((2, 5))
    assert is_of(drawn, name)
    assert_same(host(drawn), plain.sample((2, 5)).astype(np.int64 if wide else np.int32))
    assert_same(host(tree[1]), np.array(2, np.float64 if wide else np.float32))
    assert tree.sample(0).shape == (0,)
    buffer = TrajectoryBuffer(9, windows={"x": [0, 1]}, next_fields=["x"], **options)
    for x in range(4):
        buffer.add({"x": [x]}, [False])
    batch = buffer.sample(2)
    for part in (batch.indices, batch.weights, batch.stamps, batch.steps, batch.masks["x"], batch.next["x"]):
        assert is_of(part, name)
    assert host(batch.data["x"]).tolist() == [[0, 1], [1, 2]]
    buffer.sample(1)
    buffer.update(batch, batch.weights)
    assert buffer.num_drawable == 2


@each("name")
def test_results_are_handed_over_without_a_copy(name):
    buffer = ReplayBuffer(4, framework=framework(name))
    allocate, made = buffer._backend.empty, []
    buffer._backend.empty = lambda *arguments: made.append(allocate(*arguments)) or made[-1]
    buffer.add({"a": np.ones(3, np.float32), "b": True})
    batch = buffer.sample(5)
    for result in (
        batch.weights,
        batch.stamps,
        *batch.data.values(),
        *([] if name == "jax" else [batch.indices]),
    ):
        assert any(0 <= address(result) - array.ctypes.data < array.nbytes for array in made)


@each("name")
def test_inputs_from_any_framework(device, name):
    weights, indices = np.array([1, 0, 2.5], np.float32), np.array([2, 0], np.int32)
    tree = SumTree.from_weights(native(name, weights), device=device)
    tree[native(name, indices)] = native(name, np.array([4, 5], np.uint8))
    assert host(tree[:]).tolist() == [5, 0, 4]
    drawn = choice(native(name, weights), 9, seed=0)
    assert is_of(drawn, name)
    assert host(drawn).tolist() == choice(weights, 9, seed=0).tolist()
    buffer = ReplayBuffer(4, device=device)
    buffer.add({"x": native(name, weights)})
    assert_same(buffer[0], {"x": weights})


@pytest.mark.parametrize("make", AWKWARD.values(), ids=AWKWARD)
def test_inputs_in_awkward_memory(device, make):
    values = make()
    tree = SumTree(values.size + 1, device=device)
    indices = np.arange(values.size, dtype=">u2")[::-1].reshape(values.shape)
    tree[indices] = values
    assert_same(tree[indices], values.astype(float))


@pytest.mark.needs("torch")
def test_torch_inputs_as_a_learner_has_them(device):
    import torch

    weights = torch.tensor([1.0, 3.0], requires_grad=True)
    negated = torch.complex(weights, -weights).conj().imag
    for given in (
        weights,
        weights.bfloat16(),
        weights.half(),
        list(weights),
        negated,
        torch.nn.Parameter(weights),
    ):
        sampler = AliasSampler(given, device=torch.device(device))
        assert host(sampler.probabilities(torch.arange(2))).tolist() == [0.25, 0.75]
        prioritized = PrioritizedSampler(2, alpha=1, eps=0, device=device)
        prioritized.add(torch.arange(2, dtype=torch.int16), given)
        assert host(prioritized.probabilities([0, 1])).tolist() == [0.25, 0.75]


@pytest.mark.needs("torch")
def test_float32_tensors_of_any_layout():
    import torch

    values, tree = torch.arange(8.0), SumTree(8)
    lone_negated = torch.tensor([1 - 2j]).conj().imag  # Contiguous, since it has one element.
    for given in (
        values[3:],
        values[::2],
        values.view(2, 4).T,
        values[5],
        values[:0],
        values[1].expand(3),
        lone_negated,
    ):
        indices = np.arange(given.numel()).reshape(given.shape)
        tree[indices] = given
        assert tree[indices].tolist() == given.tolist()
    for given in (values.to_sparse(), values.to("meta")):
        with pytest.raises((TypeError, NotImplementedError), match=r"(?i)sparse|meta"):
            tree[:] = given


@pytest.mark.needs("torch", "ml_dtypes")
def test_a_buffer_holds_bfloat16(device):
    import torch

    buffer = ReplayBuffer(4, dtypes={"y": torch.bfloat16}, device=device, framework="torch")
    buffer.add({"x": torch.tensor([1.5, 3e30], dtype=torch.bfloat16), "y": 0.25})
    item = buffer.to(device)[0]
    assert item["x"].dtype == item["y"].dtype == torch.bfloat16
    assert (item["x"][0], item["y"]) == (1.5, 0.25)


@pytest.mark.needs("jax")
def test_results_are_pytrees():
    import jax

    buffer = ReplayBuffer(4, framework="jax")
    buffer.extend({"x": np.arange(4.0)})
    batch = jax.jit(lambda batch: batch)(buffer.sample(4))
    assert framework_of(batch.data["x"]) == "jax"
    buffer.update(batch, batch.data["x"])
    assert np.all(np.diff(host(buffer.probabilities(range(4)))) > 0)


@pytest.mark.needs("jax")
def test_a_batch_that_jax_cannot_hold_leaves_the_stream_alone():
    buffer, wide = ReplayBuffer(4, framework="jax"), ReplayBuffer(4)
    wide.add(2**32 + 5)
    buffer.load_state_dict(wide.state_dict())
    before = buffer.state_dict()
    with pytest.raises(ValueError, match="x64"):
        buffer.sample(1)
    assert_same(buffer.state_dict(), before)


def test_importing_imports_no_framework():
    script = "import sys, arraysample, arraysample.compat; arraysample.choice([1], 1); print(*sys.modules)"
    assert not {"torch", "jax", "tensorflow", "cupy", "ray", "numba.cuda"} & set(
        run_python("-c", script).split()
    )


@pytest.mark.needs("torch")
def test_convert_loses_nothing():
    @dataclasses.dataclass
    class Noted:
        x: object

        def __post_init__(self):
            self.note = "kept"

    result = convert(Noted(np.array([2**63 + 1], np.ulonglong)), "torch")
    assert (result.x.tolist(), result.note) == ([2**63 + 1], "kept")
    with pytest.raises(TypeError, match="masked"):
        convert(np.ma.array([1, -999], mask=[0, 1]), "torch")


@pytest.mark.needs("jax", "tensorflow")
def test_results_carry_no_gradient_in_jax_or_tensorflow():
    import jax
    import tensorflow as tf

    assert jax.grad(lambda x: x * convert(x, "jax"))(3.0) == 3
    variable = tf.Variable(3.0)
    with tf.GradientTape() as tape:
        product = variable * convert(variable, "tensorflow")
    assert tape.gradient(product, variable) == 3
    with pytest.raises(ValueError, match="Variable"):
        convert(variable, "numpy", copy=False)
    assert convert(tf.constant(1.5, tf.bfloat16), "numpy") == 1.5


@pytest.mark.needs("jax")
def test_a_float_is_not_made_infinite_for_jax():
    from arraysample import SumTree, collate

    for call in (
        lambda values: convert(values, "jax"),
        lambda values: collate(list(values), framework="jax"),
        lambda values: SumTree.from_weights(values, framework="jax")[:],
    ):
        with pytest.raises(ValueError, match=r"does not fit in float32.*x64"):
            call(np.array([1.0, 1e300]))
    assert convert(np.array([np.inf, 1e-300]), "jax").tolist() == [np.inf, 0]


@pytest.mark.needs("jax")
@pytest.mark.parametrize("has_private_call", [True, False])
def test_results_for_jax_are_shared_and_uncommitted(has_private_call, monkeypatch):
    import jax

    from arraysample._arrays.host import aligned_empty
    from arraysample._arrays.ops import JAX

    export, array = JAX.exporters()[0], aligned_empty(3, np.float32, np.ones)
    with monkeypatch.context() as patch:
        if not has_private_call:
            patch.delattr(jax._src.interpreters, "pxla")
        result = export(array)
    assert result.unsafe_buffer_pointer() == array.ctypes.data and not result.committed
    assert result.aval == jax.device_put(array).aval
