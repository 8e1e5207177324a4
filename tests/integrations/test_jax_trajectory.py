"""Both buffers as pytrees: the ordinary classes' results, on any pytree, and through checkpoints."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import arraysample
from arraysample.integrations.jax import ReplayBuffer, TrajectoryBuffer
from tests.buffers.test_sequences_of_calls import random_settings
from tests.integrations.jax_support import (
    KEY,
    assert_equal,
    assert_same_state,
    on_the_cpu,
    platform,
    refused,
    rekeyed,
    x64,
    x64_as,
)
from tests.support.helpers import ROOT, assert_same, fields_of

__all__ = ["on_the_cpu", "platform", "x64"]
pytestmark = pytest.mark.needs("jax")


def steps_at(time):
    """Steps that are a function of a number, so that `final` can be true."""
    time = np.asarray(time, np.int32)
    return {"a": time, "b": np.float32(time[..., None] * [1, 0.5]), "c": {"odd": time % 2 == 1}}


@pytest.mark.parametrize("seed", range(10))
def test_the_same_calls_give_the_ordinary_buffers_state_and_batches(platform, seed):
    rng = np.random.default_rng(seed)
    rows, settings = random_settings(rng)
    envs, prioritized = settings["num_envs"], seed % 4 > 0
    settings |= {"prioritized": prioritized}
    buffer = TrajectoryBuffer((rows + 4) * envs, steps_at(0), **settings, device=platform)
    ordinary = arraysample.TrajectoryBuffer((rows + 4) * envs, **settings)
    has_final = settings["autoreset"] is None or (settings["autoreset"] == "next_step" and seed % 2)
    for call in range(6 if platform == "cuda" else 14):
        time = 100 * np.arange(envs) + 2 * call + np.arange(2)[:, None]
        done = rng.random(time.shape) < 0.2
        final = {"a": np.int32(time + 1)} if has_final else None
        given = {"final": final, "priorities": rng.random(time.shape) if prioritized and call % 2 else None}
        if call % 3:
            buffer = buffer.extend(steps_at(time), done, **given)
        for t in range(0 if call % 3 else 2):
            step, flags, own = jax.tree.map(lambda leaf, t=t: leaf[t], (steps_at(time), done, given))
            buffer = buffer.add(step, flags, **own)
        ordinary.extend(steps_at(time), done, **given)
        assert buffer.num_drawable == ordinary.num_drawable
        if ordinary.num_drawable:
            batch, expected = buffer.sample(KEY, 5), rekeyed(ordinary, KEY).sample(5)
            assert_equal(fields_of(batch), fields_of(expected))
            assert_equal(buffer[batch.indices], ordinary[expected.indices])
            values = {"b": rng.random((5, 2), np.float32)}
            buffer = buffer.write(batch, values)
            ordinary.write(expected, values)
        if ordinary.num_drawable and prioritized:
            priorities = rng.random(5, np.float32)
            buffer = buffer.update(batch, priorities)
            ordinary.update(expected, priorities)
            assert_equal(buffer.priorities(batch.indices), ordinary.priorities(expected.indices))
        assert_same_state(buffer, ordinary)
    assert_same_state(TrajectoryBuffer.from_state_dict(ordinary.state_dict(), device=platform), ordinary)
    assert_same_state(pickle.loads(pickle.dumps(buffer)), ordinary)


def test_a_mapped_scan_gives_each_lane_its_own_episodes(platform, x64):
    def run(start):
        def step(buffer, time):
            obs = start + time[None]
            buffer = buffer.add({"obs": obs}, time[None] % 5 == 4, final={"obs": obs + 1})
            batch = buffer.sample(jax.random.fold_in(KEY, time), 3)
            return buffer.update(batch, batch.steps), batch

        buffer = TrajectoryBuffer(8, {"obs": 0}, n_step=2, next_fields=["obs"], device=platform)
        return jax.lax.scan(step, buffer, jnp.arange(12))[1]

    batch = jax.tree.map(lambda leaf: np.asarray(leaf[:, 2:]), jax.jit(jax.vmap(run))(jnp.array([0, 100])))
    obs = batch.data["obs"]
    assert (obs // 100 == np.arange(2)[:, None, None]).all()
    assert np.array_equal(batch.steps, np.minimum(5 - obs % 5, 2))
    assert np.array_equal(batch.next["obs"], obs + batch.steps)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda b, x: b.add({"obs": x}, x > 0), ValueError, 'final=.*"next_step".*"same_step"'),
        (lambda b, x: b.add({"obs": x[0]}, x > 0, final={"obs": x}), ValueError, "obs.*shape"),
        (lambda b, x: b.add({"obs": x}, x[:1] > 0, final={"obs": x}), ValueError, "done.*shape"),
        (lambda b, x: b.add({"obs": x}, x > 0, final={"other": x}), ValueError, "other"),
        (lambda b, x: b.add({"obs": x}, x > 0, final={"obs": x}, priorities=[1] * 3), ValueError, "shape"),
        (lambda b, x: b.write([0], {"obs": x}), ValueError, "obs.*shape"),
        (lambda b, x: b[:2], TypeError, "slice"),
        (lambda b, x: TrajectoryBuffer(8, {"obs": x}, windows={"ob": [0]}), ValueError, "ob"),
        (lambda b, x: TrajectoryBuffer(8, {"obs": x}, windows={"obs": range(9)}), ValueError, "capacity"),
    ],
)
def test_wrong_shapes_and_settings_raise_while_tracing(call, error, words):
    with pytest.raises(error, match=words):
        jax.eval_shape(call, TrajectoryBuffer(8, {"obs": 0}, 2), jnp.arange(2))


@pytest.mark.parametrize(
    ("obs", "priority", "words"),
    [(5.0, 1.0, "end_episodes|done must be true"), (1.5, 1.0, "is 1.5"), (1.0, np.nan, "priorities.*nan")],
)
def test_a_bad_value_raises_when_the_kernel_runs_and_writes_nothing(platform, obs, priority, words):
    buffer = TrajectoryBuffer(8, {"obs": 0}, device=platform).add({"obs": [0]}, [False], final={"obs": [1]})
    before = buffer.state_dict()
    add = jax.jit(lambda b, x, p: b.add({"obs": x}, [False], final={"obs": [2]}, priorities=p))
    after = buffer
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=words):
        after = add(buffer, jnp.array([obs]), priority)
        after.check()
    assert_same((after if platform == "cuda" else buffer).state_dict(), before)


def test_a_slot_that_was_never_written_cannot_be_read_or_written(platform):
    buffer = ReplayBuffer(8, {"x": 0}, device=platform).add({"x": 7})
    with refused(platform, buffer, "is 1") as wait:
        wait(buffer[jnp.array([0, 1])])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError, IndexError), match="is 1"):
        buffer.write(jnp.array([0, 1]), {"x": [2, 3]}).check()


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, left, right):
        self.left, self.right = left, right

    def tree_flatten(self):
        return (self.left, self.right), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@pytest.mark.needs("flax")
def test_any_pytree_comes_back_with_its_treedef():
    import flax.struct

    @flax.struct.dataclass
    class Observation:
        pixels: jax.Array
        mask: None
        name: str = flax.struct.field(pytree_node=False)

    def item(value, name="camera"):
        return {"obs": Observation(jnp.full(3, value), None, name), "pair": Pair(value, {"z": 1, "y": 2.0})}

    buffer = jax.jit(lambda value: ReplayBuffer(4, item(0.0)).add(item(value)))(5.0)
    for each in (buffer, ReplayBuffer.from_state_dict(buffer.state_dict(), example=item(0.0))):
        assert jax.tree.structure(each) == jax.tree.structure(buffer)
        assert jax.tree.structure(each.sample(KEY, 2).data) == jax.tree.structure(item(0.0))
        assert jax.tree.all(jax.tree.map(np.array_equal, each[0], item(5.0)))
    with pytest.raises(ValueError, match="lidar"):
        buffer.add(item(1.0, "lidar"))
    with pytest.raises(ValueError, match="example="):
        ReplayBuffer.from_state_dict(buffer.state_dict(), example={"other": 0.0})


def through_orbax(saved, target, path):
    import orbax.checkpoint

    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "saved", {"buffer": saved})
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "saved", {"buffer": target})["buffer"]


def through_flax(saved, target, path):
    import flax.serialization

    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved))


def through_leaves(saved, target, path):
    return jax.tree.unflatten(jax.tree.structure(target), jax.tree.leaves(saved))


@pytest.mark.needs("flax", "orbax")
@pytest.mark.parametrize("restore", [through_orbax, through_flax, through_leaves])
@pytest.mark.parametrize("cls", [ReplayBuffer, TrajectoryBuffer])
def test_a_checkpoint_cannot_swap_fields(cls, restore, tmp_path):
    def init(item):
        return cls(4, item) if cls is ReplayBuffer else cls(4, item, autoreset="same_step")

    item, other = {"reward": 5.0, "discount": 0.5}, {"reward": 5.0, "value": 0.5}
    batch = {name: [value] for name, value in item.items()}
    saved = init(item).extend(batch) if cls is ReplayBuffer else init(item).add(batch, [True])
    # Under `eval_shape`, JAX sorts the keys.
    assert restore(saved, jax.eval_shape(init, item), tmp_path / "same")[0] == item
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"other fields|layout_"):
        jax.block_until_ready(restore(saved, jax.eval_shape(init, other), tmp_path / "other")[0])


def stored():
    buffer = TrajectoryBuffer(6, {"obs": 0, "mask": None}, n_step=2, next_fields=["obs"])
    obs = np.arange(8)[:, None]
    return buffer.extend({"obs": obs, "mask": None}, obs == 4, final={"obs": obs + 1}, priorities=obs)


def test_a_stored_pickle_opens():
    """The commit that added the fixture wrote it from `stored()`. Never write it again."""
    buffer = pickle.loads((ROOT / "tests/fixtures/jax_trajectory_format_3.pickle").read_bytes())
    assert jax.tree.structure(buffer) == jax.tree.structure(stored())
    assert_same(buffer.state_dict(), stored().state_dict())


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32, np.float64])
def test_a_step_may_differ_from_its_final_by_rounding_alone(platform, dtype):
    with x64_as(True):
        final = np.array([[1000, -3, 0, np.inf]], dtype)
        near = np.nextafter(final, np.array([2000, 0, -1, np.inf], dtype))
        buffer = TrajectoryBuffer(8, {"obs": final[0]}, device=platform)
        buffer = buffer.add({"obs": final}, [False], final={"obs": final})
        buffer.add({"obs": near}, [False], final={"obs": near}).check()
        for place, value in enumerate([1100, 3, 0.1, 9999]):
            far = np.where(np.arange(4) == place, value, final).astype(dtype)
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="join two episodes"):
                buffer.add({"obs": far}, [False], final={"obs": far}).check()


def test_a_loop_may_work_its_observation_out_twice():
    def step(carry, _):
        buffer, state = carry
        after = 1.01 * state
        return (buffer.add({"obs": state - 0.5}, state > 9, final={"obs": after - 0.5}), after), None

    start = TrajectoryBuffer(999, {"obs": 0.0}, 16), jnp.linspace(0, 1, 16)
    assert jax.lax.scan(step, start, length=50)[0][0].num_drawable == 800
