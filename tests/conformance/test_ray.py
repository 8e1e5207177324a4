"""The rows of the table that apply to a sharded buffer."""

import pytest

from tests.conformance import test_buffers
from tests.conformance.hosts import Sharded
from tests.support.ray import idle_shards_of_a_module, ray_instance, reuse_shards

__all__ = ["idle_shards_of_a_module", "ray_instance", "reuse_shards"]
pytestmark = pytest.mark.needs("ray", "torch", "jax")


@pytest.mark.parametrize(
    "rows",
    [
        test_buffers.test_other_values_are_refused_by_name,
        test_buffers.test_priorities,
        test_buffers.test_a_late_update_never_reaches_a_newer_item,
        test_buffers.test_a_default_batch_is_stratified_in_random_order,
    ],
)
def test_rows(rows):
    rows(Sharded)


def test_every_form_and_every_value_that_survives():
    """A shard takes seconds to start, so one buffer is filled afresh for each row."""
    buffer = Sharded()

    def refilled():
        for _ in range(8):
            buffer.extend(test_buffers.FIRST)
        return buffer

    test_buffers.test_every_form_of_a_value_gives_the_same(refilled)
    test_buffers.test_values_that_survive_are_kept(refilled)
