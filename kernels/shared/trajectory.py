"""Episodes in a ring: which steps can be drawn, and which slots make up their windows.

The ring has ROWS rows of ENVS slots, one row a time step. `marks` holds two int64 a slot: the step's
position in its episode, and the real steps that follow it there.
"""

from __future__ import annotations

from . import shared
from .tree import Pointer

# The words of `rules`.
ENVS = 0
ROWS = 1
PERIOD = 2
N_STEP = 3
FINAL_ROW = 4  # 1 if a final-observation row follows `done`.
BACK = 5  # The most rows that a step needs before it.
AHEAD = 6  # The most rows that a step needs after it.
WINDOW_REACH = 7  # The largest window offset, at least 0.
NEXT_REACH = 8  # The largest offset in a `next` field; -N_STEP if there is no such field.
RULE_WORDS = 9

FAR = 2**62  # Steps that follow, if the episode's end is unknown or out of every window's reach.
FINAL = -1  # Steps that follow a final-observation row.


def most_changes(back: int, ahead: int) -> int:
    """Return the most changes that `record_step` makes for one environment."""
    return back + ahead + 2


@shared
def _moved(rules: Pointer, slot: int, rows: int) -> int:
    """Return the slot `rows` steps after `slot`, which is at most one turn of the ring."""
    capacity = rules[ENVS] * rules[ROWS]
    slot += rows * rules[ENVS]
    return slot + capacity if slot < 0 else slot - capacity if slot >= capacity else slot


@shared
def steps_of(rules: Pointer, marks: Pointer, slot: int) -> int:
    return min(rules[N_STEP], marks[2 * slot + 1] + 1)


@shared
def _rows_needed(rules: Pointer, marks: Pointer, slot: int) -> int:
    """Return how many rows after a step must be written before it can be drawn."""
    steps = steps_of(rules, marks, slot)
    reach = max(rules[WINDOW_REACH], steps + rules[NEXT_REACH], steps - 1)
    return min(reach, marks[2 * slot + 1] + rules[FINAL_ROW])


@shared
def record_step(
    rules: Pointer, marks: Pointer, slot: int, filled: int, done: bool, changes: Pointer, count: int
) -> int:
    """Mark the step that goes into `slot`, in a ring that had `filled` slots written.

    Append what follows from it to `changes[:count]` and return the new count: `2 * s` means that slot
    s stops being drawable, and `2 * s + 1` that it starts. The later of two changes to a slot holds.
    """
    position = 0
    final = False
    if filled:
        previous = _moved(rules, slot, -1)
        following = marks[2 * previous + 1]
        final = following == 0 and rules[FINAL_ROW] == 1
        position = marks[2 * previous] + 1 if following > 0 or final else 0

    if filled == rules[ENVS] * rules[ROWS]:
        # Steps that look back to the row being lost. If it was not its episode's first, the nearer
        # ones went with the row before it.
        for distance in range(0 if marks[2 * slot] == 0 else rules[BACK], rules[BACK] + 1):
            later = _moved(rules, slot, distance)
            if marks[2 * later] >= distance:
                changes[count] = 2 * later
                count += 1

    marks[2 * slot] = position
    marks[2 * slot + 1] = FINAL if final else FAR
    ends = done and not final
    nearest = 1 if final else 0 if ends else rules[AHEAD]
    for distance in range(nearest, min(rules[AHEAD], position) + 1):
        earlier = _moved(rules, slot, -distance)
        if ends:
            marks[2 * earlier + 1] = distance
        needed = _rows_needed(rules, marks, earlier)
        ready = needed == distance if final else needed <= distance
        if ready and (position - distance) % rules[PERIOD] == 0:
            changes[count] = 2 * earlier + 1
            count += 1
    return count


@shared
def window_slot(rules: Pointer, marks: Pointer, slot: int, offset: int, of_next: int) -> tuple[int, bool]:
    """Return the slot at `offset` from a drawn step (or from its `next`), and whether it is a real step."""
    position, following = marks[2 * slot], marks[2 * slot + 1]
    offset += steps_of(rules, marks, slot) if of_next else 0
    real = (offset >= -position) & (offset <= following)
    return _moved(rules, slot, min(max(offset, -position), following + rules[FINAL_ROW])), real
