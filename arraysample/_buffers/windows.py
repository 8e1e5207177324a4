"""Which steps around a drawn one a trajectory buffer returns."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._checks.arguments import Integer, flag, integer, item_count, one_of
from .._nesting.structure import key_from_json, key_to_json
from .._schema.schema import Schema, field_names, named_values
from ..kernels.shared import trajectory

_MOST_OFFSETS = 2**20
_FILLS = {"edge": trajectory.EDGE, "zero": trajectory.ZERO, "skip": trajectory.SKIP}


class Windows:
    """The settings of a `TrajectoryBuffer`, checked. `rules` is their form for the kernels."""

    def __init__(
        self,
        capacity: Integer,
        num_envs: Integer,
        windows: Any,
        period: Integer,
        n_step: Integer,
        next_fields: Any,
        autoreset: str | None,
        batch_first: bool = False,
        fill: str = "edge",
        future_fields: Any = (),
    ) -> None:
        self.num_envs = item_count(num_envs, "num_envs")
        self.period, self.n_step = item_count(period, "period"), item_count(n_step, "n_step")
        self.autoreset = (
            None if autoreset is None else one_of(autoreset, "autoreset", ("next_step", "same_step"))
        )
        rows = -(-item_count(capacity) // self.num_envs)
        self.capacity = item_count(rows * self.num_envs)
        if not isinstance(windows, (Mapping, type(None))):
            raise TypeError(f'windows is {windows!r}; pass a mapping such as {{"obs": range(-3, 1)}}.')
        self.batch_first, self.fill = flag(batch_first, "batch_first"), one_of(fill, "fill", tuple(_FILLS))
        self.offsets = {name: _offsets(name, window, rows) for name, window in (windows or {}).items()}
        self.next_fields, self.future_fields = (
            field_names(next_fields, "next_fields"),
            field_names(future_fields, "future_fields"),
        )
        if self.next_fields:
            self.need_final_rows("next_fields")
        if self.future_fields:
            self.need_final_rows("future_fields")

        offsets = [0, *itertools.chain(*self.offsets.values())]
        every = [*offsets, 1] if self.future_fields else offsets
        next_reach = max(
            (max(self.offsets.get(name, [0])) for name in self.next_fields), default=-self.n_step
        )
        back, ahead = -min(every), max(max(every), self.n_step + next_reach, self.n_step - 1)
        if back + ahead >= rows:
            raise ValueError(
                f"windows and n_step span {back + ahead + 1} steps, but the ring holds {rows} for each "
                f"environment. Raise capacity to at least {(back + ahead + 1) * self.num_envs}."
            )
        words = {
            trajectory.ENVS: self.num_envs,
            trajectory.ROWS: rows,
            trajectory.PERIOD: self.period,
            trajectory.N_STEP: self.n_step,
            trajectory.FINAL_ROW: autoreset != "same_step",
            trajectory.BACK: back,
            trajectory.AHEAD: ahead,
            trajectory.WINDOW_REACH: max(every),
            trajectory.NEXT_REACH: next_reach,
            trajectory.FILL: _FILLS[fill],
            trajectory.MASK_REACH: max(offsets),
            trajectory.NEEDS_FINAL: autoreset is None,
        }
        self.rules = np.zeros(trajectory.RULE_WORDS + trajectory.most_changes(back, ahead), np.int64)
        self.rules[list(words)] = list(words.values())

    def need_final_rows(self, argument: str) -> None:
        if self.autoreset == "same_step":
            raise ValueError(
                f'{argument} needs the final observations, which autoreset="same_step" does not store. '
                "Keep the default autoreset and pass them as final=, or add them to each step as a field "
                "of their own, such as next_obs."
            )

    def read_final(self, schema: Schema, final: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the names in the argument `final`, and its leaves."""
        if final is None:
            return (), ()
        self.need_final_rows("final")
        final = named_values(final, "final")
        if not final.keys() <= schema.top.keys():
            schema.fields_of(final, "final")
        if not (leaves := schema.leaves_in(final, "final")):
            raise ValueError('final is empty; pass the final observations: {"obs": next_obs}.')
        return tuple(final), leaves

    def leading(self, name: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the leading axes of a top-level field in a batch of this shape."""
        if name not in self.offsets:
            return shape
        return (*shape, len(self.offsets[name])) if self.batch_first else (len(self.offsets[name]), *shape)

    def to_json(self) -> dict[str, Any]:
        return {
            "num_envs": self.num_envs,
            "windows": [[key_to_json(name), offsets] for name, offsets in self.offsets.items()],
            "period": self.period,
            "n_step": self.n_step,
            "next_fields": [key_to_json(name) for name in self.next_fields],
            "autoreset": self.autoreset,
            "batch_first": self.batch_first,
            "fill": self.fill,
            "future_fields": [key_to_json(name) for name in self.future_fields],
        }

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> Windows:
        windows = {key_from_json(name): offsets for name, offsets in state["windows"]}
        next_fields = [key_from_json(name) for name in state["next_fields"]]
        return cls(
            state["capacity"],
            state["num_envs"],
            windows,
            state["period"],
            state["n_step"],
            next_fields,
            state["autoreset"],
            *(
                ()
                if state["format"] == 1
                else (state["batch_first"], state["fill"], list(map(key_from_json, state["future_fields"])))
            ),
        )

    def check_names(self, schema: Schema) -> None:
        schema.fields_of(self.offsets, "windows")
        schema.fields_of(self.next_fields, "next_fields")
        schema.fields_of(self.future_fields, "future_fields")


def _offsets(name: Any, window: Any, rows: int) -> list[int]:
    label = f"windows[{name!r}]"
    if not isinstance(window, Iterable):
        raise TypeError(f"{label} is {window!r}; pass offsets from the drawn step, such as range(-3, 1).")
    # A range that cannot fit in the ring is refused for its ends, since listing it could take minutes.
    ends = (window[0], window[-1]) if isinstance(window, range) and window else (0,)
    listed = ends if max(0, *ends) - min(0, *ends) >= rows else window
    offsets = [
        integer(offset, f"An offset of {label}") for offset in itertools.islice(listed, _MOST_OFFSETS + 1)
    ]
    if len(offsets) == _MOST_OFFSETS + 1:
        raise ValueError(f"{label} has more than {_MOST_OFFSETS} offsets. Shorten it.")
    if not offsets:
        raise ValueError(f"{label} is empty; give it at least one offset.")
    return offsets
