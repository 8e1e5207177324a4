"""The exception for a call that a CUDA kernel rejected after it had returned."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..._checks.inputs import (
    PREFIX_SUMS,
    PRIORITIES,
    Bounds,
    describe_index,
    describe_value,
    no_mass_error,
    too_few_negatives,
)
from ..._checks.slots import ending_error, join_error, undrawable_error, unwritten_error
from ...kernels.cuda.launcher import Fault
from ...kernels.shared.layout import (
    BAD_CAST,
    BAD_END,
    BAD_INDEX,
    BAD_JOIN,
    BAD_RANGE,
    BAD_VALUE,
    FAULT_BITS,
    TOO_FEW,
)

# For each kernel function: the call as the user knows it, and the names of its indices and its values.
_CALLS = {
    "write": ("tree[indices] = values", "indices", "values"),
    "read": ("tree[indices]", "indices", ""),
    "read_shares": ("probabilities()", "indices", ""),
    "reduce": ("reduce()", "", ""),
    "search": ("search()", "", "prefix_sums"),
    "sample": ("sample()", "", ""),
    "sample_distinct": ("sample()", "", ""),
    "sample_rows": ("sample()", "rows", ""),
    "sample_ranges": ("sample()", "rows", ""),
    "sample_excluding": ("sample()", "exclude", ""),
    "sample_negatives": ("sample()", "rows", ""),
    "read_negatives": ("probabilities()", "rows", ""),
    "sample_neighbours": ("neighbours()", "nodes", ""),
    "walk_graph": ("walk()", "starts", ""),
    "read_mixture": ("mixture[positions]", "positions", ""),
    "add_slots": ("add()", "indices", "priorities"),
    "remove_slots": ("remove()", "indices", ""),
    "update_slots": ("update()", "indices", "priorities"),
    "draw_slots": ("sample()", "", ""),
    "append_items": ("add() or extend()", "", "priorities"),
    "append_steps": ("add() or extend()", "", "priorities"),
    "pick_slots": ("gather()", "indices", ""),
    "remove_items": ("remove()", "indices", ""),
    "check_written": ("buffer[indices] or get()", "indices", ""),
    "write_items": ("write()", "indices", ""),
    "read_priorities": ("priorities()", "indices", ""),
}
_BOUNDS = {bounds.name: bounds for bounds in (PRIORITIES, PREFIX_SUMS)}


def late_error(fault: Fault, fields: Iterable[Any]) -> Exception:
    """Return what the CPU would have raised, naming the call. Positions count through a flattened array."""
    call, index_name, value_name = _CALLS[fault.function]
    value, high = np.array([fault.value, fault.limit]).view(np.float64).tolist()
    error: Exception
    if fault.function == "pick_slots":
        error = undrawable_error(f"indices[{fault.position}]", fault.value)
    elif fault.code == BAD_INDEX and fault.limit < 0:
        error = unwritten_error(f"indices[{fault.position}]", fault.value)
    elif fault.code == BAD_INDEX:
        low = -1 if index_name in ("exclude", "nodes", "starts") else 0
        error = describe_index(f"{index_name}[{fault.position}]", fault.value, index_name, fault.limit, low)
    elif fault.code == BAD_RANGE and fault.function == "read_negatives":
        error = describe_index(f"items[{fault.position}]", fault.value, "items", fault.limit)
    elif fault.code == BAD_RANGE:
        position, end = divmod(fault.position, 2)
        name = "stop" if end else "start"
        error = describe_index(f"{name}[{position}]", fault.value, name, fault.limit)
    elif fault.code == BAD_VALUE:
        bounds = _BOUNDS.get(value_name, Bounds(value_name, 0.0, high))._replace(high=high)
        error = describe_value(f"{value_name}[{fault.position}]", value, bounds)
    elif fault.code == BAD_CAST:
        field = list(fields)[fault.limit]
        error = field.survival_error(f"{field.name}[{fault.position}]", value)
    elif fault.code == BAD_END:
        error = ending_error()
    elif fault.code % 2**FAULT_BITS == BAD_JOIN:
        error = join_error("A step", fault.value)
    elif fault.function == "sample_negatives":
        error = too_few_negatives(f"rows[{fault.position}]", fault.limit, fault.value)
    elif fault.code == TOO_FEW:
        error = ValueError(f"Too few weights are above 0 for {fault.value} draws. Draw fewer.")
    elif index_name == "exclude":
        error = ValueError(
            f"exclude[{fault.position}] lists every item of weight above 0, which leaves nothing to draw."
        )
    else:
        error = no_mass_error()
    return rejected(call, error, fault.dropped)


def rejected(call: str, error: Exception, dropped: int) -> Exception:
    message = f"The GPU rejected an earlier call, {call}, which changed nothing: {error}"
    if dropped:
        later = "1 later change" if dropped == 1 else f"{dropped} later changes"
        message += f" It dropped {later} to this object too."
    return type(error)(message)
