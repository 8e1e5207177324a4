"""Every kind of buffer behind one face, so that a table of inputs can run on all of them.

Each begins with the items `FIRST`, and holds fewer than its capacity.
"""

import pickle

import numpy as np

import arraysample
from tests.support.helpers import host

CAPACITY = 16
FIRST = {
    "number": np.int32([1, 2]),
    "byte": np.uint8([1, 2]),
    "real": np.float32([1, 2]),
    "flag": np.array([True, False]),
    "pair": np.float32([[1, 1], [2, 2]]),
}
EXAMPLE = {name: values[0] for name, values in FIRST.items()}


def each_leaf(function, value):
    return {name: function(leaf) for name, leaf in value.items()}


def as_steps(leaf):
    """Give a batch the axis of one environment, and leave it the type that it has."""
    if isinstance(leaf, (list, tuple, range)):
        return [[value] for value in leaf]
    return leaf[:, None] if getattr(leaf, "ndim", 0) else leaf


class Ordinary:
    errors = ()  # What a refusal may be raised as, besides the table's type.

    def __init__(self, **options):
        self.buffer = self.build(alpha=1, eps=0, **options)
        self.extend(FIRST)

    def build(self, **options):
        return arraysample.ReplayBuffer(CAPACITY, **options)

    def call(self, method, *arguments, **options):
        getattr(self.buffer, method)(*arguments, **options)
        self.buffer.check()

    def extend(self, items, priorities=None):
        self.call("extend", items, priorities)

    def sample(self, *arguments, **options):
        batch = self.buffer.sample(*arguments, **options)
        self.buffer.check()
        return batch

    def contents(self):
        """Return the items that can be drawn, in the order of their numbers, and the chance of each."""
        batch = self.copy().sample(6000, stratified=True)
        _, places, counts = np.unique(host(batch.data["number"]), return_index=True, return_counts=True)
        return {name: host(batch.data[name])[places] for name in FIRST}, (counts / 6000).round(2).tolist()

    def copy(self):
        return pickle.loads(pickle.dumps(self))


class Steps(Ordinary):
    def build(self, **options):
        return arraysample.TrajectoryBuffer(CAPACITY, autoreset="same_step", **options)

    def extend(self, items, priorities=None):
        done = np.ones((len(items["number"]), 1), bool)
        self.call("extend", each_leaf(as_steps, items), done, priorities=as_steps(priorities))


class Sharded(Ordinary):
    def build(self, **options):
        from tests.support.ray import sharded

        return sharded(CAPACITY, shards=2, **options)

    def call(self, method, *arguments, **options):
        getattr(self.buffer, method)(*arguments, **options)

    def sample(self, *arguments, **options):
        return self.buffer.sample(*arguments, **options)


class Pytree(Ordinary):
    """With `traced`, the arrays among a call's arguments go through `jit`."""

    def __init__(self, traced=False, **options):
        import jax

        self.traced, self.errors = traced, (jax.errors.JaxRuntimeError,)
        super().__init__(**options)

    def build(self, **options):
        from arraysample.integrations.jax import ReplayBuffer

        return ReplayBuffer(CAPACITY, EXAMPLE, **options)

    def call(self, method, *arguments, **options):
        import jax

        leaves, treedef = jax.tree.flatten((arguments, options))
        arrays = {
            place: leaf
            for place, leaf in enumerate(leaves)
            if self.traced and type(leaf) is np.ndarray and leaf.dtype.kind in "biuf" and leaf.dtype.isnative
        }

        def run(buffer, arrays):
            arguments, options = treedef.unflatten(
                arrays.get(place, leaf) for place, leaf in enumerate(leaves)
            )
            return getattr(buffer, method)(*arguments, **options)

        changed = (jax.jit(run) if self.traced else run)(self.buffer, arrays)
        try:
            changed.check()
        finally:
            if changed._static.platform == "cuda":  # There a refused call has a result, which is unchanged.
                self.buffer = changed
        self.buffer = changed

    def sample(self, *arguments, **options):
        import jax

        return jax.block_until_ready(self.buffer.sample(jax.random.key(0), *arguments, **options))


class PytreeSteps(Pytree, Steps):
    def build(self, **options):
        from arraysample.integrations.jax import TrajectoryBuffer

        return TrajectoryBuffer(CAPACITY, EXAMPLE, autoreset="same_step", **options)


class Baselines(Ordinary):
    """The items are Dict observations. It takes them as SB3 gives them: arrays, and no priorities."""

    def build(self, **_):
        from gymnasium import spaces

        from arraysample.integrations import sb3

        boxes = each_leaf(lambda one: spaces.Box(0, 1, one.shape, one.dtype), EXAMPLE)
        return sb3.ReplayBuffer(CAPACITY, spaces.Dict(boxes), spaces.Discrete(2), "cpu", n_envs=2, seed=0)

    def extend(self, items):
        self.buffer.add(FIRST, items, np.zeros(2, int), np.zeros(2), np.ones(2, bool), [{}, {}])

    def contents(self):
        found = self.buffer.sample(200).next_observations
        places = np.unique(host(found["number"]), return_index=True)[1]
        return {name: host(found[name])[places] for name in FIRST}, None
