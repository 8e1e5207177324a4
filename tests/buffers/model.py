"""A buffer in plain Python. It keeps every episode for ever, and answers by looking."""

import dataclasses
import math


@dataclasses.dataclass(eq=False)
class Episode:
    rows: list = dataclasses.field(default_factory=list)
    length: float = math.inf  # Its real steps.
    final: dict | None = None  # That of its last step, while it is open.


@dataclasses.dataclass(eq=False)
class Row:
    labels: dict  # A number for each top-level field, from which a test makes the field's values.
    env: int
    time: int  # The rows that its environment wrote before it.
    episode: Episode
    position: int
    priority: float | None = None  # None until it can be drawn, unless it came with one.
    entered: int = 0  # The time step of the whole buffer at which it became drawable.
    removed: bool = False


@dataclasses.dataclass
class Model:
    """With the default settings and no `done`, it is a `ReplayBuffer`."""

    rows: int
    num_envs: int = 1
    windows: dict = dataclasses.field(default_factory=dict)
    period: int = 1
    n_step: int = 1
    next_fields: tuple = ()
    autoreset: str | None = None
    batch_first: bool = False
    fill: str = "edge"
    future_fields: tuple = ()

    def __post_init__(self):
        self.has_final = self.autoreset != "same_step"
        self.clock = 0
        self.clear()

    def clear(self):
        self.history, self.top = [[] for _ in range(self.num_envs)], 1.0
        self.open = [Episode() for _ in range(self.num_envs)]

    def add(self, env, labels, done=False, final=None, priority=None):
        episode = self.open[env]
        row = Row(dict(labels), env, len(self.history[env]), episode, len(episode.rows), priority)
        episode.final = None if done else final
        self.history[env].append(row)
        episode.rows.append(row)
        if done:
            episode.length = min(episode.length, len(episode.rows))
        if len(episode.rows) == episode.length + self.has_final:
            self.open[env] = Episode()
            self.open[env].final = episode.final
        elif done and final:
            self.add_final(env, labels, final)

    def add_final(self, env, labels, final):
        self.add(env, (dict.fromkeys(labels, 0) if self.fill == "zero" else labels) | final)

    def end_episode(self, env):
        episode = self.open[env]
        if episode.final and episode.rows:
            episode.length = len(episode.rows)
            return self.add_final(env, episode.rows[-1].labels, episode.final)
        episode.length = len(episode.rows) - self.has_final
        self.open[env] = Episode()

    def held(self):
        """The written slots in order, with their rows."""
        rows = [row for history in self.history for row in history[-self.rows :]]
        return dict(sorted((row.time % self.rows * self.num_envs + row.env, row) for row in rows))

    def steps(self, row):
        return min(self.n_step, row.episode.length - row.position)

    def nearest(self, row, offset):
        """The position in the row's episode that is nearest to an offset."""
        return min(max(row.position + offset, 0), row.episode.length - 1 + self.has_final)

    def labels(self, row, name, shift=0):
        """A field's window, with None for zeros."""
        offsets = [shift + offset for offset in self.windows.get(name, [0])]
        return [
            None
            if self.fill == "zero" and self.nearest(row, offset) != row.position + offset
            else row.episode.rows[self.nearest(row, offset)].labels[name]
            for offset in offsets
        ]

    def mask(self, row, name):
        return [0 <= row.position + offset < row.episode.length for offset in self.windows[name]]

    def is_drawable(self, row):
        if row.position >= row.episode.length or row.position % self.period or row.removed:
            return False
        steps, stored = self.steps(row), row.episode.rows
        offsets = [0, steps - 1, *[1] * bool(self.future_fields)]
        offsets += [offset for window in self.windows.values() for offset in window]
        ahead = [steps + offset for name in self.next_fields for offset in self.windows.get(name, [0])]
        is_whole = all(all(self.mask(row, name)) for name in self.windows)
        if self.fill == "skip" and not (
            is_whole and row.position + max(ahead, default=0) <= row.episode.length
        ):
            return False
        offsets += ahead
        oldest = len(self.history[row.env]) - self.rows
        positions = [self.nearest(row, offset) for offset in offsets]
        return all(position < len(stored) and stored[position].time >= oldest for position in positions)

    def drawable(self):
        """The slots that can be drawn, with their rows. Call it after each time step, for priorities."""
        found = {slot: row for slot, row in self.held().items() if self.is_drawable(row)}
        self.clock, default = self.clock + 1, self.top
        for row in found.values():
            if not row.entered:
                row.entered, row.priority = self.clock, default if row.priority is None else row.priority
                self.top = max(self.top, row.priority)
        return found

    def update(self, rows, priorities):
        drawable = set(self.drawable().values())
        for row, priority in zip(rows, priorities, strict=True):
            if row in drawable:
                row.priority, self.top = priority, max(self.top, priority)
