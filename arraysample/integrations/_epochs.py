"""What the samplers for torch's DataLoader share: ranks, epochs, and a state that resumes inside an epoch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch

from .._checks.arguments import Integer, whole_number
from .._state.stream import Seed, seed_sequence

Entry = TypeVar("Entry")  # What an epoch is made of: an index, or a batch of them.


@dataclass(slots=True)
class _Progress:
    """How far one iteration is. Each step changes one field, so that an interrupt cannot tear it."""

    seed: int
    epoch: int
    yielded: int = 0
    begun: bool = False
    ended: bool = False

    def upcoming(self) -> _Progress:
        """Return where a new iteration would start."""
        return _Progress(self.seed, self.epoch + 1) if self.begun else self

    def to_resume(self) -> _Progress:
        """Return where a run that is saved now goes on."""
        return self.upcoming() if self.ended else self


class EpochSampler(torch.utils.data.Sampler, Generic[Entry]):
    """A sampler whose every epoch is a function of the seed and the epoch's number."""

    _FORMAT: ClassVar[int]

    def __init__(self, seed: Seed, rank: Integer | None, world_size: Integer | None) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        self._world_size = whole_number(world_size, "world_size", 1)
        if rank is None and not distributed and self._world_size > 1:
            raise ValueError(
                f"world_size is {world_size} but torch.distributed is not initialised. Pass rank=."
            )
        if rank is None:
            rank = torch.distributed.get_rank() if distributed else 0
        self._rank = whole_number(rank, "rank", most=self._world_size - 1)
        if seed is None and self._world_size > 1:
            raise ValueError(
                "seed is None, so the ranks would split different draws. Pass them the same seed."
            )
        self._progress = _Progress(int(seed_sequence(seed).generate_state(1, np.uint64).view(np.int64)[0]), 0)

    def __len__(self) -> int:
        """Return the number of entries that this rank yields in an epoch."""
        raise NotImplementedError

    def _entries(self, seed: np.random.SeedSequence, skipped: int) -> Iterator[Entry]:
        """Return this rank's entries of the epoch that has this seed, without the first `skipped`."""
        raise NotImplementedError

    def _sizes(self) -> dict[str, int]:
        """Return what must be the same, besides the number of ranks, for an epoch to resume part way."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Entry]:
        return _Iteration(self)

    def set_epoch(self, epoch: Integer) -> None:
        """Choose the epoch that the next iteration runs.

        Args:
            epoch: Its number, from 0. If a loaded state is part way through that epoch, it resumes there.
        """
        epoch, upcoming = whole_number(epoch, "epoch"), self._progress.upcoming()
        self._progress = upcoming if epoch == upcoming.epoch else _Progress(upcoming.seed, epoch)

    def state_dict(self) -> dict[str, int]:
        """Return the seed, the epoch and how many of its entries were yielded, prefetched ones included."""
        return self._state_of(self._progress.to_resume())

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next iteration continue where a state was taken.

        Args:
            state: What `state_dict` returned, on any rank. If it is part way through an epoch, its sampler
                must have had the same sizes and the same number of ranks.

        Raises:
            ValueError: The state is of another class, or cannot be resumed with these sizes.
        """
        if set(state) != set(self.state_dict()) or state["format"] != self._FORMAT:
            raise ValueError(
                f"This is not a {type(self).__name__}'s state of format {self._FORMAT}: its keys are "
                f"{list(state)}."
            )
        for name, own in {**self._sizes(), "world_size": self._world_size}.items():
            if state["yielded"] and state[name] != own:
                raise ValueError(
                    f"The state is part way through an epoch with {name}={state[name]}, not {own}. Use "
                    "set_epoch to begin an epoch instead."
                )
        self._progress = _Progress(
            whole_number(state["seed"], "seed", -(2**63)),
            whole_number(state["epoch"], "epoch"),
            whole_number(state["yielded"], "yielded", most=len(self)),
        )

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        progress = state.pop("_progress")
        upcoming = progress.upcoming()
        running = [progress.epoch, progress.yielded] if progress.begun and not progress.ended else None
        return state | dict(_seed=progress.seed, _next=(upcoming.epoch, upcoming.yielded), _running=running)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        seed, upcoming, running = state.pop("_seed"), state.pop("_next"), state.pop("_running")
        epoch, yielded = running or upcoming
        self.__dict__.update(state, _progress=_Progress(seed, epoch, yielded, begun=bool(running)))

    def _state_of(self, progress: _Progress) -> dict[str, int]:
        position = {"seed": progress.seed, "epoch": progress.epoch, "yielded": progress.yielded}
        return {"format": self._FORMAT, **position, **self._sizes(), "world_size": self._world_size}

    def _run(self, progress: _Progress) -> Iterator[Entry]:
        """Yield the upcoming epoch, and count in `progress`, which the sampler takes on at the first entry.

        Nothing happens before that entry is asked for, because a DataLoader may call `iter` twice.
        """
        if progress.ended:
            return
        start = self._progress.upcoming()
        seed = np.random.SeedSequence(start.seed % 2**64, spawn_key=(start.epoch,))
        entries = self._entries(seed, start.yielded)
        first = list(itertools.islice(entries, 1))
        progress.seed, progress.epoch, progress.yielded = start.seed, start.epoch, start.yielded + len(first)
        progress.begun, progress.ended = True, not first
        self._progress = progress
        yield from first
        for entry in entries:
            progress.yielded += 1
            yield entry
        progress.ended = True


class _Iteration(itertools.chain):
    """One pass over a sampler, with a state of its own, which torchdata's StatefulDataLoader saves too.

    The sampler's state cannot say whether the loader's iterator had run out. If it had, the restored one must
    be empty, or the loader would prefetch from the next epoch and then throw that epoch away. As a `chain`
    of one generator, it adds no Python call to an entry.
    """

    _sampler: EpochSampler
    _progress: _Progress

    def __new__(cls, sampler: EpochSampler) -> _Iteration:
        progress = _Progress(0, 0)  # Filled in when the epoch begins.
        self = super().__new__(cls, sampler._run(progress))
        self._sampler, self._progress = sampler, progress
        return self

    def state_dict(self) -> dict[str, Any]:
        progress = self._progress if self._progress.begun else self._sampler._progress.upcoming()
        return {"sampler": None if self._progress.ended else self._sampler._state_of(progress)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["sampler"] is None:
            self._progress.ended = True
        else:
            self._sampler.load_state_dict(state["sampler"])
