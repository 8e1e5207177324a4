"""A draw or a change is refused wherever a transform would record it once, or run it a second time."""

import copy
import threading

import numpy as np
import pytest

from arraysample import AliasSampler, GraphSampler, NegativeSampler, SubgraphSampler, SumTree, choice
from tests.objects import KINDS, build, feed
from tests.support.helpers import assert_same, run_python

pytestmark = [pytest.mark.needs("jax", "torch", "tensorflow"), pytest.mark.filterwarnings("ignore")]


def calling(call):
    def function(x):
        call()
        return x * x

    return function


def under_jax(name, function):
    import jax

    return {
        "jit": lambda: jax.jit(function)(1.0),
        "scan": lambda: jax.lax.scan(lambda x, _: (function(x), None), 1.0, length=2),
        "vmap": lambda: jax.vmap(function)(np.ones(2)),
        "vmap of grad": lambda: jax.vmap(jax.grad(function))(np.ones(2)),
        "grad of jit": lambda: jax.grad(jax.jit(function))(1.0),
        "checkpoint": lambda: jax.grad(jax.checkpoint(function))(1.0),
        "pmap": lambda: jax.pmap(function)(np.ones(1)),
    }[name]()


def under_torch(name, function):
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    module, x = type("Model", (torch.nn.Module,), {"forward": lambda _, x: function(x)})(), torch.ones(2)
    return {
        "export": lambda: torch.export.export(module, (x,)),
        "symbolic_trace": lambda: torch.fx.symbolic_trace(module),
        "make_fx": lambda: make_fx(function)(x),
        "jit.trace": lambda: torch.jit.trace(module, x),
        "vmap": lambda: torch.vmap(function)(x),
    }[name]()


def under_tensorflow(_, function):
    import tensorflow as tf

    return tf.function(function, autograph=False)(1.0)


TRANSFORMS = [
    *[
        (under_jax, name)
        for name in ("jit", "scan", "vmap", "vmap of grad", "grad of jit", "checkpoint", "pmap")
    ],
    *[(under_torch, name) for name in ("export", "symbolic_trace", "make_fx", "jit.trace", "vmap")],
    (under_tensorflow, "function"),
]


@pytest.mark.parametrize(("under", "name"), TRANSFORMS)
def test_a_draw_and_an_add_are_refused_and_change_nothing(under, name):
    buffer = build("ReplayBuffer")
    before = buffer.state_dict()
    for call in (lambda: buffer.sample(3), lambda: feed(buffer, 1)):
        with pytest.raises(RuntimeError, match="outside the function"):
            under(name, calling(call))
    assert_same(buffer.state_dict(), before)


def every_call():
    """Each kind of draw, and each kind of change."""
    graph, negatives = GraphSampler(([0, 1], [0])), NegativeSampler([1, 1], ([0, 0], []))
    tree, low, _, alias, rows, sampler, replay, steps = map(build, KINDS)
    calls = [
        lambda: choice([1, 2], 1),
        lambda: graph.walk([0], 2),
        lambda: graph.neighbours([0], 2),
        lambda: SubgraphSampler([[0], [0]]).sample([0], [1]),
        lambda: negatives.sample([0], 1),
        lambda: rows.sample([0], 1),
        lambda: tree.sample(2, replace=False),
        tree.sample,
        alias.sample,
        lambda: low.__setitem__(0, 1),
        lambda: sampler.add([1]),
        lambda: sampler.remove([1]),
        lambda: replay.write([0], {"reward": [1]}),
        steps.end_episodes,
        lambda: feed(steps, 0),
    ]
    for obj in (sampler, replay, steps):
        calls += [
            lambda obj=obj: obj.sample(1),
            lambda obj=obj: obj.update([0], 1),
            lambda obj=obj: obj.reseed(0),
            lambda obj=obj: setattr(obj, "alpha", 0.3),
            lambda obj=obj: setattr(obj, "max_priority", 3),
        ]
    return [*calls, replay.clear]


def test_every_kind_of_call_is_refused():
    import jax

    for call in every_call():
        with pytest.raises(RuntimeError, match="JAX transform"):
            jax.eval_shape(calling(call), 1.0)
        call()


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_activation_checkpoint_cannot_draw_other_rows_for_the_gradient(reentrant):
    import torch
    from torch.utils.checkpoint import checkpoint

    sampler, w = AliasSampler(np.ones(50), framework="torch"), torch.ones(50, requires_grad=True)
    loss = checkpoint(lambda w: w[sampler.sample(3)].exp().sum(), w, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="second pass"):
        loss.backward()
    assert w.grad is None


def test_calls_that_run_once_each_time_go_through():
    import jax
    import torch
    from jax.experimental import io_callback
    from torch.utils.flop_counter import FlopCounterMode

    tree = SumTree.from_weights([1, 2])

    def draw():
        return tree.sample(1).astype(np.int32)

    def in_another_thread():
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()

    jax.grad(calling(draw))(1.0)
    jax.jvp(jax.grad(calling(draw)), (1.0,), (1.0,))
    jax.jit(lambda: io_callback(draw, jax.ShapeDtypeStruct((1,), np.int32)))().block_until_ready()
    for call in (lambda: copy.deepcopy(tree), in_another_thread):
        jax.eval_shape(calling(call), 1.0)
    torch.fx.symbolic_trace(calling(in_another_thread))
    torch.func.grad(calling(draw))(torch.tensor(1.0))
    with FlopCounterMode(display=False):
        draw()
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: draw() is None or None)
    x.sum().backward()
    assert tree.state_dict()["counter"] == 8


def test_it_imports_no_framework_and_needs_no_private_name():
    script = """
import sys
from arraysample import SumTree
from arraysample._checks import transforms
tree = SumTree.from_weights([1, 2])
tree.sample(1)
print({"jax", "torch"} & set(sys.modules))
import jax
for renamed in (False, True):
    if renamed:
        transforms._FRAMEWORKS["jax"] = "numpy", lambda jax: jax.gone, transforms._jax_transform
        sys.modules["one more"] = sys
    jax.grad(lambda x: x * tree.sample())(1.0)
    for transform in (jax.jit, jax.vmap):
        try:
            transform(lambda x: tree.sample())(jax.numpy.ones(1))
        except RuntimeError:
            print("refused")
"""
    assert run_python("-c", script).split() == ["set()", *["refused"] * 4]
