"""A store whose rows are the steps of episodes. kernels/shared/trajectory.py describes its arrays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from .._arrays.frameworks import ArrayLike
from .._arrays.host import to_numpy
from .._checks.inputs import check_indices, check_values, host_integers
from .._checks.slots import ending_error, join_error
from .._devices.backend import Backend, Raw
from .._samplers.results import Batch
from .._schema.fields import Leading
from .._schema.schema import Schema
from .._state.stream import Stream
from ..kernels.cpu import entries
from ..kernels.shared.columns import as_words
from ..kernels.shared.layout import BAD_CAST, BAD_END, BAD_VALUE, FAULT_BITS, HIGH
from ..kernels.shared.trajectory import AHEAD, HAD_PRIORITIES, RULE_WORDS
from .heap import Reference, place_values
from .homes.memory import Memory
from .pieces import Call, in_pieces, run_whole
from .staged import Staged
from .staging import Intakes
from .store import Declared, Store, shaped
from .window_gather import Probes, WindowGather
from .windows import Windows


class StepStore(Store):
    item_name = "step"

    def __init__(
        self,
        backend: Backend,
        state: Mapping[str, Any],
        stream: Stream,
        home: Memory | None = None,
        count: int = 0,
    ) -> None:
        self.windows = windows = Windows.from_json(state)
        if windows.capacity != state["capacity"]:
            raise ValueError("its ring does not hold whole rows of environments")
        self.envs, self.every_env = windows.num_envs, backend.put(np.arange(windows.num_envs, dtype=np.int64))
        super().__init__(backend, {**state, "gaps": True}, stream, home, count)
        self.hold(rules=windows.rules)

    def arrays(self) -> dict[str, Declared]:
        return super().arrays() | {
            "marks": Declared(np.int64, (self.capacity, 2)),
            "waiting": Declared(np.int64, (self.envs, self.windows.rules.item(AHEAD) + 1)),
        }

    def item_arrays(self, schema: Schema) -> dict[str, Declared]:
        return super().item_arrays(schema) | {"finals": Declared(np.uint8, (self.envs, schema.final_width))}

    def journal_size(self, schema: Schema) -> int:
        """Each environment's step and final row, its `final`, and for both rows all that can change."""
        changes = 2 * (40 + 32 + 32 + 8) * (len(self.rules) - RULE_WORDS + 1)
        return self.envs * (3 * super().journal_size(schema) + schema.final_width + changes)

    def kernel_names(self) -> list[str]:
        others = set(super().kernel_names()) - {"append_items", "draw_uniform"}
        return [*others, "append_steps", "find_windows"]

    def check_schema(self, schema: Schema) -> Intakes:
        self.windows.check_names(schema)
        return super().check_schema(schema)

    def largest_to_come(self) -> float:
        word = max(self.backend.get(self.waiting).max() - 1, np.int64(0))
        return max(super().largest_to_come(), float(word.view(np.float64)))

    def chosen_envs(self, env_ids: ArrayLike) -> Raw:
        """Return the environments as the kernels take them. Either device checks them on the host."""
        if env_ids is None:
            return self.every_env
        envs = host_integers(env_ids, "env_ids")
        if envs.ndim != 1:
            raise ValueError(f"env_ids has shape {envs.shape}; pass a 1-D list of environments.")
        listed = envs.tolist()
        if listed and not 0 <= min(listed) <= max(listed) < self.envs:
            check_indices(envs, "env_ids", self.envs)
        if len(set(listed)) < len(listed):
            raise ValueError(f"env_ids lists {np.bincount(envs).argmax()} twice; they must be distinct.")
        return self.backend.put(np.array(listed, np.int64))

    def stage(self, items: Any, leading: Leading) -> tuple[Intakes, Staged, Any]:
        """`items` is the steps, `done`, `env_ids` and `final`, and `leading` has no axis of environments."""
        steps, done, env_ids, final = items
        envs = self.chosen_envs(env_ids)
        leading = (*leading, len(envs))
        intakes = self.intakes or self._first_intakes(steps, leading)
        leaves = intakes.schema.structure.leaves(steps, "step")
        names, after = self.windows.read_final(intakes.schema, final)
        intake, leaves = intakes.of_steps(names), (*leaves, *after, done)
        if self.home.shared and len(leading) + len(envs) > 1:
            self.backend.kernels.load("check_steps")
        return intakes, intake.quick(leaves, leading) or intake.take(leaves, leading), envs

    def _check_room(self, new: Staged, envs: Raw) -> None:
        """Refuse a call that would go round one environment's ring, though the buffer has room for it."""
        rows, done = self.capacity // self.envs, new.leaves[len(new.fields) - 1]
        needed = np.full(len(envs), new.count // len(envs), np.int64)
        if any(field.stride == 0 for field in new.fields[:-1]) and needed[0] * len(envs) <= self.capacity:
            needed += np.count_nonzero(to_numpy(done).reshape(-1, len(envs)), axis=0)
        if needed.max() > rows and needed.sum() <= self.capacity:
            env = self.backend.get(envs)[needed.argmax()]
            raise ValueError(
                f"This call has {needed.max()} rows for environment {env}, whose ring holds {rows}, so it "
                "would write over its own. Each environment has an equal share of the capacity: spread the "
                "steps over more of them, lower num_envs, or raise capacity."
            )

    def append(self, new: Staged, priorities: Raw | None, envs: Any = None) -> None:
        flat = self.no_priorities if priorities is None else self.flat_priorities(priorities, new.axes)
        if not new.count:
            return
        if priorities is not None:
            self.rules[HAD_PRIORITIES] = 1
        if 2 * new.count * self.envs > self.capacity * len(envs):
            self._check_room(new, envs)
        if new.finish:
            (new,) = place_values(self, [new], self._final_values(envs))
        if new.columns is None:
            return self._append_in_pieces(new, flat, envs)
        if fault := self.backend.kernels.append_steps(
            self.slots, self.ring, self.episodes, envs, new.source, new.columns, new.count, flat
        ):
            raise self._refusal(fault, new, priorities, envs)

    def _refusal(self, fault: int, new: Staged, priorities: Raw, envs: Raw, passed: int = 0) -> Exception:
        if fault in (BAD_CAST, BAD_VALUE):
            return new.cast_error() if fault == BAD_CAST else self.refusal(fault, None, priorities)
        if fault == BAD_END:
            return ending_error()
        step, column = divmod(fault >> FAULT_BITS, len(new.fields))
        time, place = divmod(passed + step, len(envs))
        name = new.fields[column].name + (f"[{time}]" if len(new.axes) > 1 else "")
        return join_error(name, int(self.backend.get(envs)[place]))

    def _append_in_pieces(self, new: Staged, priorities: Raw, envs: Raw) -> None:
        """The host checks them for either device."""
        get, found = self.backend.get, np.zeros(2, np.int64)
        check_values(get(priorities), self.bounds._replace(high=self.setting(HIGH)))
        episodes = *map(get, self.episodes[:3]), get(self.finals).copy()
        check = partial(entries.check_steps, episodes, get(envs))
        append = partial(self.backend.kernels.append_steps, self.slots, self.ring, self.episodes, envs)

        def checks(at: slice, *ready: Any) -> list[Call]:
            return [partial(check, *ready, at.stop - at.start, found)]

        def appends(at: slice, *ready: Any) -> list[Call]:
            return [partial(append, *ready, at.stop - at.start, priorities[at])]

        run_whole(in_pieces(dataclasses.replace(new, uploader=None), checks, len(envs)))
        if found[0]:
            raise self._refusal(found.item(0), new, priorities, envs, found.item(1))
        run_whole(in_pieces(new, appends, len(envs)), bool(new.uploader))

    def end_episodes(self, envs: Raw) -> None:
        if self.settle() and envs.size:
            columns = self.kept(
                "ends", lambda: self.backend.put(as_words(map(self.schema.column_of, self.schema.fields)))
            )
            self.backend.kernels.end_episodes(self.slots, self.ring, self.episodes, envs, columns)

    def final_flags(self, finals: np.ndarray) -> np.ndarray:
        """Return which fields each of some rows of `finals` holds."""
        flags = finals[:, self.schema.width :][:, : len(self.schema.fields)]
        return (flags != 0) & (finals[:, -1:] != 0)

    def _final_references(self, envs: Iterable[int]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a view of each reference that these environments' `finals` hold, with its field's number."""
        if not self.schema:
            return
        flags, width = self.final_flags(self.finals), self.schema.final_width
        for field in self.schema.varying:
            references = field.packed(width).within(self.finals, (self.envs,))
            yield from ((field.number, references[env]) for env in envs if flags[env, field.number])

    def _final_values(self, envs: np.ndarray) -> dict[tuple[int, bytes], Reference]:
        """Return the values in `finals`. Equal ones get one reference, as equal new values will."""
        known: dict[tuple[int, bytes], Reference] = {}
        for number, reference in self._final_references(envs.tolist()):
            start, size, checksum = reference.tolist()
            if size:
                value = self.heap[start : start + size].tobytes()
                reference[0] = known.setdefault((number, value), (start, size, checksum))[0]
        return known

    def references(self) -> list[np.ndarray]:
        finals = self._final_references(range(self.envs))
        return [*super().references(), *(reference[None] for _, reference in finals)]

    def _window_gather(self, shape: tuple[int, ...]) -> WindowGather:
        return self.kept(
            ("windows", shape), lambda: WindowGather(self.backend, Probes(self.schema, self.windows, shape))
        )

    def batch(self, shape: tuple[int, ...], indices: Raw, weights: Raw, stamps: Raw) -> Batch:
        own = self.gathers.get(("windows", shape)) or self._window_gather(shape)
        slots, steps, masks = own.find(self, indices)
        draw = (indices, weights, stamps) if len(shape) == 1 else shaped(shape, indices, weights, stamps)
        batch = own.probes.batch(own.gather.run(self.rows, self.heap, slots, *draw, steps, *masks))
        batch._origin = self.origin
        return batch

    def draws_in_batch(self) -> bool:
        return bool(self.windows.future_fields)

    def write_windows(self, staged: Mapping[Any, Staged], indices: Raw, stamps: Raw) -> None:
        """Write each top-level field where a batch's masks are true. The slots are chosen on the host."""
        backend, shape = self.backend, indices.shape
        drawn, stamps = backend.get(indices), backend.get(stamps).ravel()
        check_indices(drawn, "indices", self.capacity)
        if not drawn.size:
            return
        fresh = (stamps != 0) & (self.peek(self.stamps, drawn.ravel()) == stamps)
        own, calls = self._window_gather(shape), []
        slots, _, flags = own.find(self, indices.ravel())
        slots, masks = backend.get(slots), dict(zip(own.probes.masks, map(backend.get, flags), strict=True))
        ready = list(staged.values())
        if any(new.finish for new in ready):
            ready = place_values(self, ready)
        for name, new in zip(staged, ready, strict=True):
            places: np.ndarray = np.arange(new.count, dtype=np.int64)
            # Entry by entry, so that of two that share a slot the later comes last.
            places = (
                places.reshape(-1, drawn.size).T
                if not self.windows.batch_first
                else places.reshape(drawn.size, -1)
            )
            places = places[fresh].ravel()
            places = (places[masks[name].ravel()[places]] if name in masks else places)[::-1]
            found, last = np.unique(slots[own.probes.firsts[name] + places], return_index=True)
            targets = np.full(math.prod(new.axes), -1, np.int64)
            # A first pass that writes nothing checks the values, before any field has changed.
            if new.columns is not None and self.writes(new, backend.put(targets), self.no_stamps, True)[0]():
                raise new.cast_error()
            targets = targets.copy()
            targets[places[last]] = found
            calls += self.writes(new, backend.put(targets), self.no_stamps, True)
        run_whole(calls)
