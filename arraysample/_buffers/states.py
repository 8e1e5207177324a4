"""A store as a state, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arrays.host import chunks
from .._checks.arguments import flag, item_count, whole_number
from .._devices.backend import Backend, Raw
from .._schema.fields import Field
from .._schema.schema import Schema
from .._state.stateful import State, stored_array
from .._state.stream import Stream
from ..kernels.shared.trajectory import FAR, FINAL, HAD_PRIORITIES, REMOVED
from .heap import HEADER, HeapValues
from .homes.memory import Memory
from .step_store import StepStore
from .store import Store

FORMAT = 3

_MARKS = (("positions", 0), ("following", FINAL))  # A state's name for each word, and its least value.


def check_marks(values: np.ndarray, word: int) -> None:
    key, least = _MARKS[word]
    if values.min(initial=least) < least or values.max(initial=0) > FAR:
        raise ValueError(f'"{key}" is out of range')


def snapshot(store: Store) -> State:
    """Return JSON values, and views of the arrays."""
    schema, extent, backend = store.settle(), store.extent(), store.backend
    written, rows = backend.get(store.written), store.capacity // store.envs
    level, filled, cursors = (written == written[0]).all(), np.minimum(written, rows), written % rows
    state = {
        **store.slot_state(extent),
        **store.stream.state(),
        **store.choices.to_json(),
        "filled": int(filled[0]) * store.envs if level else filled.tolist(),
        "cursor": int(cursors[0]) * store.envs if level else cursors.tolist(),
        **(schema.to_json() if schema else {"fields": None}),
    }
    for field in schema.fields if schema else ():
        values = field.as_stored().within(store.rows, (extent,), backend.view)
        if field.varying:  # Between the written slots there may be references that nothing has kept.
            values = values * (np.arange(extent // store.envs)[:, None] < filled).reshape(-1, 1)
        state |= _entries(store, f"field_{field.number}", field, values)
    if isinstance(store, StepStore):
        marks = {key: store.marks[:extent, word] for word, (key, _) in enumerate(_MARKS)}
        return state | store.windows.to_json() | marks | (_open_episodes(store) if schema else {})
    return state | {"gaps": store.has_tree and not store.prioritized}


def _entries(store: Store, key: str, field: Field, values: Raw) -> State:
    """Where values lie in the heap is no part of a state. It has their sizes and checksums, and then them."""
    if not field.varying:
        return {key: values}
    return {key: values[:, 1:], f"{key}_values": HeapValues(store.heap, values, field.name)}


def _open_episodes(store: StepStore) -> State:
    finals = np.array(store.backend.get(store.finals))
    flags = store.final_flags(finals)
    state = {"waiting": store.waiting, "has_final": flags}
    for field in store.schema.fields:
        if flags[:, field.number].any():
            values = field.as_stored().packed(finals.shape[1]).within(finals, (store.envs,))
            values[~flags[:, field.number]] = 0
            state |= _entries(store, f"final_{field.number}", field, values)
    return state


def _written_of(state: Mapping[str, Any], capacity: int, envs: int) -> np.ndarray:
    """Read a state's cursors. They are slots if all environments are level, and else lists of rows."""
    rows, level = capacity // envs, not isinstance(state["filled"], list)
    most = 0 if state["fields"] is None else capacity if level else rows
    filled, cursors = (
        np.array(
            [whole_number(value, key, most=limit) for value in ([state[key]] if level else state[key])],
            np.int64,
        )
        for key, limit in (("filled", most), ("cursor", capacity - 1 if level else rows - 1))
    )
    if level and not (filled % envs or cursors % envs):
        filled, cursors = (filled // envs).repeat(envs), (cursors // envs).repeat(envs)
    if filled.shape != (envs,) or cursors.shape != (envs,) or capacity % envs:
        raise ValueError("its ring does not hold whole rows of environments")
    if ((filled < rows) & (cursors != filled)).any():
        raise ValueError(f"its cursor is {state['cursor']} with {state['filled']} filled")
    return np.where(filled < rows, filled, rows + cursors).astype(np.int64)


def restore(cls: type[Store], state: Mapping[str, Any], backend: Backend, home: Memory | None = None) -> Any:
    """Return a store that holds a copy of a state of any format. One without fields needs no arrays."""
    if state["format"] > 1:  # Before that, every buffer was prioritized.
        flag(state["prioritized"], "prioritized")
    if state["format"] > 2 and cls is Store:
        flag(state["gaps"], "gaps")
    capacity, envs = item_count(state["capacity"]), 1 if cls is Store else item_count(state["num_envs"])
    written = _written_of(state, capacity, envs)
    extent = min(int(written.max()) * envs, capacity)
    store = cls(backend, state, Stream.from_state(state), home, extent)
    if state["fields"] is None:
        return store
    backend.assign(store.written, written)
    for field in store.fix(Schema.from_json(store.item_name, capacity, state)).fields:
        _fill(
            store,
            state,
            f"field_{field.number}",
            field,
            field.as_stored().within(store.rows, (extent,), backend.view),
        )
    if isinstance(store, StepStore):
        for word, (key, _) in enumerate(_MARKS):
            values = stored_array(state, key, np.int64, (extent,))[:]
            check_marks(values, word)
            backend.assign(store.marks[:extent, word], values)
        if state["format"] > 2:
            _restore_open_episodes(store, state)
    return store


def _fill(store: Store, state: Mapping[str, Any], key: str, field: Field, target: Raw) -> None:
    """The inverse of `_entries`. `target` may be on the host for any backend."""
    if field.varying:
        target[:, 1:] = stored_array(state, key, np.int64, (len(target), 2))[:]
        sizes, start = target[:, 1], max(len(store.heap), HEADER)
        if sizes.min(initial=0) < 0:
            raise ValueError(f'"{key}" has a negative size')
        source = stored_array(state, f"{key}_values", np.uint8, (sum(sizes.tolist()),))
        store.home.resize_heap(store, start + source.shape[0] + 7 & -8)
        target[:, 0] = (start + sizes.cumsum() - sizes) * (sizes > 0)
        target = store.heap[start : start + source.shape[0]]
    else:
        source = stored_array(state, key, target.dtype, target.shape)
    for part in chunks(target):
        (np.copyto if isinstance(target, np.ndarray) else store.backend.assign)(target[part], source[part])


def _restore_open_episodes(store: StepStore, state: Mapping[str, Any]) -> None:
    schema, finals = store.schema, np.zeros(store.finals.shape, np.uint8)
    waiting = stored_array(state, "waiting", np.int64, store.waiting.shape)[:]
    flags = stored_array(state, "has_final", bool, (store.envs, len(schema.fields)))[:]
    if waiting.min() < REMOVED:
        raise ValueError('"waiting" is out of range')
    finals[:, schema.width :][:, : len(schema.fields)], finals[:, -1] = flags, flags.any(1)
    for field in schema.fields:
        if flags[:, field.number].any():
            target = field.as_stored().packed(schema.final_width).within(finals, (store.envs,))
            _fill(store, state, f"final_{field.number}", field, target)
    store.backend.assign(store.waiting, waiting)
    store.backend.assign(store.finals, finals)
    store.rules[HAD_PRIORITIES] = waiting.max() > 0
