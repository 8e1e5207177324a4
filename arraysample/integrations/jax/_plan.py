"""The static half of a buffer, and the way between its leaves and an ordinary store."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._buffers import states
from ..._buffers.step_store import StepStore
from ..._buffers.store import Store
from ..._schema.fields import Field
from ..._schema.first_item import Choices
from ..._schema.schema import Schema
from ..._state.stream import Stream
from ...kernels.shared.layout import ALPHA, EPS, NONZERO, SERIAL, TOP, USED
from ._examples import treedefs_in
from ._inputs import as_pairs, from_pairs
from ._pytree import host


def new_store(settings: Mapping[str, Any]) -> Store:
    """Return an empty store on the host. Its arrays take no memory until they are written."""
    state = {**settings, **Choices().to_json(), "format": states.FORMAT}
    return (StepStore if "windows" in state else Store)(host(), state, Stream.from_seed(0))


class Plan:
    """A store's settings and fields. It is part of a treedef, so those that mean the same are equal.

    Each of the store's `arrays` is a flat leaf of uint32. One more leaf, `layout`, holds `digest` and has it
    in its name, so that leaves cannot pass for those of a buffer that would read them otherwise.
    """

    def __init__(self, store: Store, schema: Schema) -> None:
        self.capacity, self.envs, self.prioritized = store.capacity, store.envs, store.prioritized
        self.schema, self.bounds = schema, store.bounds
        self.windows: Any = getattr(store, "windows", None)
        self.settings = {
            "capacity": store.capacity,
            "prioritized": store.prioritized,
            "alpha": store.real(ALPHA),
            "eps": store.real(EPS),
            "normalize": store.normalize,
            "gaps": store.has_tree,
            **(self.windows.to_json() if self.windows else {}),
        }
        if self.windows:  # The order of a dict's keys must not matter.
            self.settings["windows"].sort(key=repr)
            self.windows = type(self.windows).from_json({**self.settings, "format": states.FORMAT})
            self.windows.check_names(schema)
        self.arrays = store.arrays() | store.item_arrays(schema)
        meta = store.meta.copy()
        meta[[TOP, SERIAL, USED, NONZERO]] = 0
        self.meta = meta.tobytes()
        paths = (keys for _, keys in schema.structure.paths(""))
        text = json.dumps([self.settings, list(paths), schema.to_json()["fields"]])
        self.digest, self._identity = zlib.crc32(text.encode()) >> 1, (text, treedefs_in(schema.structure))
        self.layout = f"layout_{self.digest:08x}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._identity == other._identity

    def __hash__(self) -> int:
        return self.digest

    def __repr__(self) -> str:
        fields = (f"{field.name}: {field.dtype}{list(field.shape)}" for field in self.schema.fields)
        return f"{self.settings}, {', '.join(fields)}"

    def length(self, name: str) -> int:
        """Return that of the leaf of an array."""
        dtype, shape, _ = self.arrays[name]
        return math.prod(shape) * np.dtype(dtype).itemsize // 4

    def leaves_of(self, store: Store, stored: list[Field]) -> dict[str, np.ndarray]:
        """Return a store's arrays as leaves. `stored` has its field for each of our narrower ones."""
        arrays, schema = {name: getattr(store, name) for name in self.arrays}, self.schema
        for name in store.item_arrays(schema):
            arrays[name] = np.zeros(self.arrays[name].shape, np.uint8)
        extent, finals = (store.extent(),), arrays.get("finals")
        for new, old in zip(schema.fields, stored, strict=True):
            new.within(arrays["rows"], extent)[...] = new.cast(old.within(store.rows, extent))
            if finals is not None:
                values = old.packed(store.schema.final_width).within(store.finals, (self.envs,))
                new.packed(schema.final_width).within(finals, (self.envs,))[...] = new.cast(values)
                finals[:, [schema.width + new.number, -1]] = store.finals[
                    :, [store.schema.width + old.number, -1]
                ]
        return {name: as_pairs(array) for name, array in arrays.items()}

    def store_over(self, leaves: Mapping[str, Any]) -> Store:
        """Return a store that may only be read."""
        store = new_store(self.settings)
        store.fix(self.schema)
        each = self.arrays.items()
        store.hold(**{name: from_pairs(leaves[name], kind.dtype).reshape(kind.shape) for name, kind in each})
        return store
