"""An ordinary sampler warns when its draw would become a constant of a compiled program."""

import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from arraysample import AliasSampler, SumTree, choice
from tests.objects import KINDS, build
from tests.support.helpers import run_python

pytestmark = [pytest.mark.needs("jax"), pytest.mark.filterwarnings("error::RuntimeWarning")]


def drawing(draw):
    def function(x):
        draw()
        return x

    return function


TRACES = {
    "jit": lambda function: jax.jit(function)(1.0),
    "scan": lambda function: jax.lax.scan(lambda x, _: (function(x), None), 1.0, length=2),
    "jit of grad of vmap": lambda function: jax.jit(jax.grad(lambda x: jax.vmap(function)(x[None])[0]))(1.0),
}


@pytest.mark.parametrize("trace", TRACES)
def test_it_warns_at_the_callers_line_every_time(trace):
    tree = SumTree.from_weights([1, 2])
    for _ in range(2):
        tree.sample(1)
        with pytest.warns(RuntimeWarning, match="arraysample.integrations.jax") as caught:
            TRACES[trace](drawing(lambda: tree.sample(1)))
        assert [warning.filename for warning in caught] == [__file__]


def test_every_kind_of_draw_warns():
    draws = [lambda: choice([1, 2], 1), lambda: AliasSampler([1]).sample(1)]
    for obj in map(build, KINDS):
        arguments = ([0], 1) if type(obj).__name__ == "RowSampler" else (1,)
        draws += [lambda obj=obj, arguments=arguments: obj.sample(*arguments)] * hasattr(obj, "sample")
    assert len(draws) >= 8
    for draw in draws:
        with pytest.warns(RuntimeWarning, match="JAX is tracing"):
            jax.eval_shape(drawing(draw), 1.0)


def test_it_is_silent_where_each_run_draws_afresh():
    tree = SumTree.from_weights([1, 2])

    def draw():
        return tree.sample(1).astype(np.int32)

    def with_callbacks(x):
        shape = jax.ShapeDtypeStruct((1,), np.int32)
        return x + io_callback(draw, shape, ordered=True) + jax.pure_callback(draw, shape)

    def in_another_thread():
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.grad(drawing(draw))(1.0)
        jax.vmap(drawing(draw))(jnp.ones(2))
        jax.jit(with_callbacks)(1.0).block_until_ready()
        with_callbacks(1.0).block_until_ready()
        for call in (tree.state_dict, in_another_thread):
            jax.eval_shape(drawing(call), 1.0)
    assert not caught
    assert tree.state_dict()["counter"] == 7


def test_it_never_imports_jax_and_notices_when_the_user_does():
    script = """
import os, sys, warnings
from arraysample import SumTree
tree = SumTree.from_weights([1, 2])
tree.sample(1)
print("jax" in sys.modules, flush=True)
import jax
tree.sample(1)
child = os.fork()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    tree.sample(1)
    jax.eval_shape(lambda: tree.sample(1))
if child:
    os.waitpid(child, 0)
print(len(caught), tree._state.stream._settled_at, flush=True)
"""
    assert run_python("-c", script).split() == ["False", "1", "1", "1", "0"]
