"""The home of a store that is in no folder: the device's own memory."""

from __future__ import annotations

from typing import Any

from ..._schema.schema import Schema


class Memory:
    """A home's methods take its `Store`, which it may not hold: that would be a cycle."""

    shared = False

    def __init__(self) -> None:
        self._offered: Schema | None = None

    def offer(self, store: Any, schema: Schema) -> None:
        """Give a store zeroed arrays for a first item, which fixes the fields only if it is then stored."""
        self._offered = schema
        store.allocate(store.item_arrays(schema))

    def fixed(self, store: Any, stored: bool) -> Schema | None:
        """Return the schema if an item has been `stored` now or before, and hand over its arrays."""
        return self._offered if stored else None

    def resize_heap(self, store: Any, size: int) -> None:
        """No view of the heap outlives a call. In place, a large one needs no copy."""
        store.heap.resize(size, refcheck=False)

    def adopt(self, old: Any, new: Any) -> Any:
        """Return the store to hold in place of `old`, from which `new` was rebuilt."""
        return new
