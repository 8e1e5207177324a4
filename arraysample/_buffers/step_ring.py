"""A ring whose rows are the steps of episodes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from .._devices.backend import Backend, Raw
from .._devices.fields import Leading, New
from .._devices.pieces import store_in_pieces
from .._samplers.policies import Policy
from .._state.stateful import State, stored_array
from ..kernels.shared.trajectory import FAR, FINAL, RULE_WORDS
from .intake import refuse_cast
from .layout import Layout
from .ring import NO_COLUMNS, Memory, Ring
from .windows import Windows

_MARKS = (("positions", 0), ("following", FINAL))  # A state's name for each word, and its least value.
_NO_FINAL: New = (b"", NO_COLUMNS, 0, (), ())


class StepRing(Ring):
    """`marks` says where each slot's step lies in its episode."""

    item_name = "step"

    def __init__(self, backend: Backend, windows: Windows, dtypes: Any, home: Memory) -> None:
        super().__init__(backend, windows.capacity, windows.num_envs, dtypes, home)
        self.windows = windows
        self.marks = backend.allocate((windows.capacity, 2), np.int64)
        self.every_env = backend.put(np.arange(windows.num_envs, dtype=np.int64))

    def restore(self, state: Mapping[str, Any], written: np.ndarray, extent: int) -> None:
        super().restore(state, written, extent)
        for word, (key, _) in enumerate(_MARKS):
            values = stored_array(state, key, np.int64, (extent,))[:]
            check_marks(values, word)
            self.backend.assign(self.marks[:extent, word], values)

    def snapshot(self, extent: int) -> State:
        marks = {key: self.marks[:extent, word] for word, (key, _) in enumerate(_MARKS)}
        return {**super().snapshot(extent), **self.windows.to_json(), **marks}

    def _logged(self, layout: Layout) -> int:
        """One step: its row, its final row twice over, and for both a mark, stamp and mass a change."""
        return 3 * super()._logged(layout) + 2 * (40 + 32 + 32) * (len(self.windows.rules) - RULE_WORDS)

    def layout_for(self, items: Any, leading: Leading) -> Layout:
        layout = super().layout_for(items, leading)
        self.windows.check_names(layout)
        return layout

    def fix(self, layout: Layout) -> Layout:
        self.windows.check_names(layout)
        return super().fix(layout)

    def append_steps(self, policy: Policy, new: New, finals: New | None, envs: Raw) -> None:
        source, plan, count, _, _ = new
        finals = finals or _NO_FINAL
        if plan is None or finals[1] is None:
            return self._append_steps_in_pieces(policy, new, finals, envs)
        if count and self.backend.kernels.append_steps(
            policy.nodes, policy.meta, policy.stamps, self.rows, self.written, self.home.journal, self.marks,
            self.windows.rules, envs, source, plan, finals[0], finals[1], count,
        ):  # fmt: skip
            refuse_cast(new, finals)

    def _append_steps_in_pieces(self, policy: Policy, new: New, finals: New, envs: Raw) -> None:
        arrays = policy.nodes, policy.meta, policy.stamps, self.rows, self.written, self.home.journal
        append = partial(self.backend.kernels.append_steps, *arrays, self.marks, self.windows.rules, envs)
        store_in_pieces(
            [new, finals], lambda part, *plans: [partial(append, *plans, part.stop - part.start)], len(envs)
        )

    def end_episodes(self, policy: Policy, envs: Raw) -> None:
        if self.settle() and envs.size:
            self.backend.kernels.end_episodes(
                policy.nodes, policy.meta, policy.stamps, self.written, self.home.journal, self.marks,
                self.windows.rules, envs,
            )  # fmt: skip


def check_marks(values: np.ndarray, word: int) -> None:
    key, least = _MARKS[word]
    if values.min(initial=least) < least or values.max(initial=0) > FAR:
        raise ValueError(f'"{key}" is out of range')
