"""What the samplers for torch's DataLoader share: ranks, epochs, and a state that resumes inside an epoch.

An epoch is one sequence of entries for all ranks, and a position counts along it. Each step takes a group of
entries, one for each rank. A host that divides the sampler itself is given the whole sequence.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from numpy.random import SeedSequence
from torch import distributed

from .._checks.arguments import Integer, whole_number
from .._process import loader_worker
from .._state.stream import Seed, epoch_seed, key_of_seed
from ._hosts import Host

Entry = TypeVar("Entry")  # What an epoch is made of: an index, or a batch of them.

_FORMAT = 2


class Default(enum.Enum):
    """The seed that is torch's in a single process, and 0 among several."""

    SEED = enum.auto()

    def __repr__(self) -> str:
        return "<torch's>"


class _Share(NamedTuple):
    rank: int
    step: int  # Among how many ranks this sampler divides an epoch.
    parts: int  # Among how many it is divided in the end, by this sampler or by its host.


@dataclass
class Progress:
    """How far one iteration is. Each step changes one field, so that an interrupt cannot tear it."""

    key: int | None  # From the seed. None until torch's seed has been read.
    epoch: int = 0
    position: int = 0
    parts: int = 0  # As in `_Share`, and 0 until the epoch has begun.
    loaded: bool = False  # Whether the key is a state's, whatever the sampler's seed was.
    unjittered: bool = False  # Whether it finishes an epoch that a state without jitter had begun.
    chosen_by: str = ""  # "set_epoch" or "state", unless this is merely the epoch after the last.
    early: bool = False  # Whether it began before its `set_epoch`, so that the host may begin it again.
    begun: bool = False
    ended: bool = False
    reached: Callable[[], int | None] | None = None  # The loop's position, while a loader has read ahead.

    def seed(self) -> SeedSequence:
        return epoch_seed(self.key or 0, self.epoch)

    def start_of(self, epoch: int) -> Progress:
        return Progress(self.key, epoch, loaded=self.loaded)

    def upcoming(self) -> Progress:
        """Return where a new iteration would start."""
        return self.start_of(self.epoch + (not self.early)) if self.begun else self

    def choosing(self, epoch: int) -> Progress:
        """Return where one would start after `set_epoch`."""
        upcoming = self.upcoming()
        return replace(upcoming if epoch == upcoming.epoch else self.start_of(epoch), chosen_by="set_epoch")

    def to_resume(self) -> Progress:
        """Return where a run that is saved now goes on."""
        if self.reached and (reached := self.reached()) is not None:
            return replace(self, position=min(reached, self.position), ended=False, reached=None)
        return self.start_of(self.epoch + 1) if self.ended else replace(self, reached=None)

    def rewound(self) -> Progress:
        """Return the start of this epoch, for a host that skips what is done."""
        # A state that is between epochs may have been taken while the loader still held the last batches.
        if self.chosen_by != "set_epoch" and not self.position:
            raise RuntimeError(
                "The loader resumes by skipping batches, but does not know of which epoch. Call set_epoch "
                "with the epoch to resume, after any load_state_dict."
            )
        return replace(self, position=0)


def _process_ranks() -> tuple[int, int] | None:
    running = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if running else None


class EpochSampler(torch.utils.data.Sampler, Generic[Entry]):
    """A sampler whose every epoch is a function of the seed and the epoch's number."""

    _BATCHES: ClassVar[bool] = False  # Whether an entry is a batch.
    _CONTINUES: ClassVar[bool] = False  # Whether an epoch goes on where the one before it stopped.
    _FORMAT_1: ClassVar[dict[str, int]] = {}  # The settings that a state of that format implies.
    _follows_group = False  # Whether the ranks were left to their defaults, and so may yet change.
    _seeding = "given"  # Or "torch", or "fresh".

    def __init__(self, seed: Seed | Default, rank: Integer | None, world_size: Integer | None) -> None:
        group = _process_ranks()
        own, size = group or (0, 1)
        self._world_size = whole_number(size if world_size is None else world_size, "world_size", 1)
        if rank is None and not group and self._world_size > 1:
            raise ValueError(
                f"world_size is {world_size} but torch.distributed is not initialised. Pass rank=."
            )
        self._rank = whole_number(own if rank is None else rank, "rank", most=self._world_size - 1)
        self._follows_group = rank is None and world_size is None
        self._seeding = "torch" if seed is Default.SEED else "fresh" if seed is None else "given"
        self._progress = Progress(None if seed is Default.SEED else key_of_seed(seed))
        if seed is None:
            self._key(self._progress, Host())

    def _count(self, parts: int) -> int:
        """Return the number of entries, over all ranks, in an epoch that is divided into so many parts."""
        raise NotImplementedError

    def _entries(self, start: Progress, groups: range, rank: int) -> Iterator[Entry]:
        """Return a rank's entry from each group of an epoch. `groups` has the first position of each."""
        raise NotImplementedError

    def _settings(self, place: Progress) -> dict[str, int]:
        """Return what must be the same for an epoch to resume at this place."""
        raise NotImplementedError

    def __len__(self) -> int:
        share = self._share(Host())
        return self._count(share.parts) // share.step

    def __iter__(self) -> Iterator[Entry]:
        return _Iteration(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lightning and Ray Train divide every sampler but a `DistributedSampler`. Be one when dividing."""
        return torch.utils.data.DistributedSampler if self._ranks(Host())[1] > 1 else type(self)

    def set_epoch(self, epoch: Integer) -> None:
        """Choose the epoch that the next iteration runs.

        Args:
            epoch: Its number, from 0. If a loaded state is part way through that epoch, it resumes there;
                if the state had just finished it, nothing is left of it.
        """
        epoch, progress, host = whole_number(epoch, "epoch"), self._progress, Host()
        if host.counts_from_zero():
            if epoch and not progress.begun and not progress.chosen_by:
                progress = progress.choosing(epoch)
            self._progress = progress.upcoming().rewound() if host.restores_without_sampler() else progress
            host.discard_early_iterator()
        elif not (progress.early and epoch == progress.epoch):
            # In an epoch's last step a loader has run the sampler out, so a state is at the next one's start.
            at_start = progress.chosen_by == "state" and not (progress.begun or progress.position)
            if at_start and epoch == progress.epoch - 1:
                parts = self._share(host).parts
                progress = replace(progress, epoch=epoch, position=self._count(parts), parts=parts)
            self._progress = progress.choosing(epoch)

    def state_dict(self) -> dict[str, int]:
        """Return the seed, the epoch and the place in it. What a DataLoader has prefetched comes again."""
        return self._state_of(self._progress.to_resume())

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next iteration continue where a state was taken.

        Args:
            state: What `state_dict` returned, on any rank. If it is part way through an epoch, its sampler
                must have had the same arguments, but for the seed. Only batches by length also need the same
                number of ranks.

        Raises:
            ValueError: The state is of another class, or cannot be resumed with these arguments.
        """
        parts = self._share(Host()).parts
        settings, full = self._settings(Progress(None, parts=parts)), dict(state)
        if state.get("format") == 1:
            full = {**settings, **self._FORMAT_1, "offset": 0, **state, "format": _FORMAT}
        keys = {"format", "seed", "epoch", "yielded", "offset", "world_size", *settings}
        if set(full) != keys or full["format"] != _FORMAT:
            raise ValueError(
                f"This is not a {type(self).__name__}'s state of format 1 to {_FORMAT}: its keys are "
                f"{list(state)}."
            )
        key, epoch = whole_number(full["seed"], "seed", -(2**63)), whole_number(full["epoch"], "epoch")
        theirs = whole_number(full["world_size"], "world_size", 1)
        position = whole_number(full["yielded"], "yielded") * theirs + whole_number(full["offset"], "offset")
        progress = Progress(key, epoch, position, theirs, loaded=True, chosen_by="state")
        progress.unjittered = bool(position) and full.get("jitter_millionths") == 0
        if position or (epoch and self._CONTINUES):
            _check_same(full, self._settings(replace(progress, parts=parts)))
        whole_number(position, "The state's place in its epoch", most=self._count(parts))
        self._progress = progress

    def __reduce__(self) -> tuple[Any, ...]:
        """The default would go by `__class__`."""
        return object.__new__, (type(self),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_progress": vars(self._progress.to_resume())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_progress" not in state:  # Format 1.
            key, upcoming, running = state.pop("_seed"), state.pop("_next"), state.pop("_running")
            (epoch, yielded), parts = running or upcoming, state["_world_size"]
            state["_progress"] = vars(Progress(key, epoch, yielded * parts, parts, begun=bool(running)))
        self.__dict__.update(state, _progress=Progress(**state["_progress"]))

    def _ranks(self, host: Host) -> tuple[int, int]:
        # A DataLoader's worker may lack the group, and belongs to the rank that built the sampler.
        if not self._follows_group or (loader_worker() and not _process_ranks()):
            return self._rank, self._world_size
        return host.ranks() or _process_ranks() or (0, 1)

    def _share(self, host: Host) -> _Share:
        (rank, size), parts = self._ranks(host), host.parts() or 0
        if parts > 1 and self._BATCHES and host.dispatches():
            raise ValueError("Accelerate would cut these batches apart. Pass it dispatch_batches=False.")
        if parts and self._follows_group:
            return _Share(0, 1, parts)
        if parts > 1 and size > 1:
            raise ValueError(
                f"This sampler has world_size={size}, and its loader divides it again among {parts} "
                "processes, which would lose most of each epoch. Leave out rank and world_size."
            )
        return _Share(rank, size, size)

    def _key(self, progress: Progress, host: Host) -> int:
        """Return the key of an epoch, on which all ranks agree."""
        divided = self._share(host).parts > 1 or (host.parts() or 1) > 1
        seeding = "given" if progress.loaded else self._seeding
        if seeding == "fresh" and divided:
            raise ValueError(
                "seed is None, so the ranks would split different draws. Pass them the same seed."
            )
        if seeding == "torch" and (divided or (_process_ranks() or (0, 1))[1] > 1):
            return key_of_seed(0)
        if self._progress.key is None:
            self._progress.key = key_of_seed(torch.initial_seed())
        return self._progress.key if progress.key is None else progress.key

    def _state_of(self, progress: Progress) -> dict[str, int]:
        host = Host()
        progress = replace(progress, parts=progress.parts or self._share(host).parts)
        yielded, offset = divmod(progress.position, progress.parts)
        place = {"epoch": progress.epoch, "yielded": yielded, "offset": offset, "world_size": progress.parts}
        return {"format": _FORMAT, "seed": self._key(progress, host), **place, **self._settings(progress)}

    def _start(self, host: Host) -> Progress:
        """Return where an iteration starts, given what its host has not been able to say."""
        start, announced, loader = self._progress.upcoming(), host.announce_epoch(), host.unheard_loader()
        if announced is not None:
            return replace(start.choosing(announced), early=True)
        if loader is not None and (not start.chosen_by or (loader.iteration and host.skips())):
            start = start.choosing(loader.iteration)
        if start.chosen_by and host.skips():
            start = start.rewound()
        if loader is not None:
            loader.iteration = start.epoch
        return start

    def _run(self, progress: Progress) -> Iterator[Entry]:
        """Yield the upcoming epoch, and count in `progress`, which the sampler takes on at the first entry.

        Nothing happens before that entry is asked for, because a DataLoader may call `iter` twice.
        """
        host = Host()
        start, (rank, step, parts) = self._start(host), self._share(host)
        if progress.ended and start.chosen_by != "set_epoch":
            return
        if begin := start.position:
            _check_same(self._settings(start), self._settings(replace(start, parts=parts)))
        start = replace(start, key=self._key(start, host), parts=parts)
        entries = self._entries(start, range(begin, self._count(parts) - step + 1, step), rank)
        first = list(itertools.islice(entries, 1))
        vars(progress).update(vars(start), position=begin + step * len(first), begun=True, ended=not first)
        if count := host.handed_over():
            progress.reached = lambda: None if (got := count()) is None else begin + got * step
        if begin or not host.will_discard():
            self._progress = progress
        del host  # It holds the loader's iterator, which must be free to stop its workers.
        yield from first
        for entry in entries:
            progress.position += step
            yield entry
        progress.ended = True


def _check_same(theirs: Mapping[str, int], settings: Mapping[str, int]) -> None:
    for name, own in settings.items():
        if theirs[name] != own:
            raise ValueError(
                f"The state is part way through an order with {name}={theirs[name]}, not {own}. Build the "
                "sampler as it was, or begin afresh without the state."
            )


class _Iteration(itertools.chain):
    """One pass over a sampler, with a state of its own, which torchdata's StatefulDataLoader saves too.

    The sampler's state cannot say whether the loader's iterator had run out. If it had, the restored one must
    be empty, or the loader would prefetch from the next epoch and then throw that epoch away. As a `chain`
    of one generator, it adds no Python call to an entry.
    """

    _sampler: EpochSampler
    _progress: Progress

    def __new__(cls, sampler: EpochSampler) -> _Iteration:
        progress = Progress(None)  # Filled in when the epoch begins.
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
