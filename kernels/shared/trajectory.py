"""Episodes in a ring: which steps can be drawn, and which slots make up their windows.

A row of the ring is one time step. `marks` holds two int64 a slot: the step's position in its episode, and
the real steps that follow it there.

A change is a slot in the low half of an int64, under the stamp that it takes; 0 if it stops being drawable.
The later of two changes to a slot holds.
"""

from __future__ import annotations

from . import shared
from .alias import slot_and_coin
from .ring import advanced, next_row
from .tree import Pointer

# The words of `rules`.
ENVS = 0
ROWS = 1
PERIOD = 2
N_STEP = 3
FINAL_ROW = 4  # 1 if a final-observation row follows `done`.
BACK = 5  # The most rows that a step needs before it.
AHEAD = 6  # The most rows that a step needs after it.
WINDOW_REACH = 7  # The largest window offset, at least 0; at least 1 with future fields.
NEXT_REACH = 8  # The largest offset in a `next` field; -N_STEP if there is no such field.
ZERO_FILL = 9  # 1 if an offset beyond the episode reads the slot after the last, which holds zeros.
RULE_WORDS = 10

FAR = 2**62  # Steps that follow, if the episode's end is unknown or out of every window's reach.
FINAL = -1  # Steps that follow a final-observation row.

# A line finds one slot for each drawn step. Its words are an offset; what that counts from; the place of its
# first result, and the distance between its results; and the place of its first mask, or -1 for none.
OFFSET, ORIGIN, FIRST, STRIDE, MASK = 0, 1, 2, 3, 4
LINE_WORDS = 5
FROM_STEP, FROM_NEXT, FROM_FUTURE = 0, 1, 2

SLOT_BITS = 32
SLOT_MASK = 2**SLOT_BITS - 1


def most_changes(back: int, ahead: int) -> int:
    """Return the most changes that `record_step` or `end_episode` makes."""
    return back + ahead + 2


@shared
def moved(rules: Pointer, slot: int, rows: int) -> int:
    """Return the slot `rows` steps after `slot`, which is at most one turn of the ring."""
    capacity = rules[ENVS] * rules[ROWS]
    slot += rows * rules[ENVS]
    return slot + capacity if slot < 0 else slot - capacity if slot >= capacity else slot


@shared
def next_slot(rules: Pointer, written: Pointer, env: int) -> int:
    return next_row(written[env], rules[ROWS]) * rules[ENVS] + env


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
def _in_period(rules: Pointer, position: int) -> bool:
    return rules[PERIOD] == 1 or position % rules[PERIOD] == 0


@shared
def record_step(
    rules: Pointer, marks: Pointer, written: Pointer, env: int, done: bool, stamp: int, changes: Pointer
) -> int:
    """Mark an environment's next slot and move its cursor. Return how many `changes` follow from it."""
    slot = next_slot(rules, written, env)
    position = count = 0
    final = False
    if written[env]:
        previous = moved(rules, slot, -1)
        following = marks[2 * previous + 1]
        final = following == 0 and rules[FINAL_ROW] == 1
        position = marks[2 * previous] + 1 if following > 0 or final else 0

    if written[env] >= rules[ROWS]:
        # Steps that look back to the row being lost. If it was not its episode's first, the nearer
        # ones went with the row before it.
        for distance in range(0 if marks[2 * slot] == 0 else rules[BACK], rules[BACK] + 1):
            later = moved(rules, slot, distance)
            if marks[2 * later] >= distance:
                changes[count] = later
                count += 1

    written[env] = advanced(written[env], 1, rules[ROWS])
    marks[2 * slot] = position
    marks[2 * slot + 1] = FINAL if final else FAR
    ends = done and not final
    nearest = 1 if final else 0 if ends else rules[AHEAD]
    for distance in range(nearest, min(rules[AHEAD], position) + 1):
        earlier = moved(rules, slot, -distance)
        if ends:
            marks[2 * earlier + 1] = distance
        needed = _rows_needed(rules, marks, earlier)
        ready = needed == distance if final else needed <= distance
        if ready and _in_period(rules, position - distance):
            changes[count] = stamp << SLOT_BITS | earlier
            count += 1
    return count


@shared
def end_episode(
    rules: Pointer, marks: Pointer, written: Pointer, env: int, stamp: int, changes: Pointer
) -> int:
    """Make an environment's last row the end of its episode. Return how many `changes` follow from it."""
    last = moved(rules, next_slot(rules, written, env), -1)
    if written[env] == 0 or marks[2 * last + 1] == -rules[FINAL_ROW]:
        return 0
    count = 0
    for distance in range(min(rules[AHEAD], marks[2 * last]) + 1):
        earlier = moved(rules, last, -distance)
        waiting = _rows_needed(rules, marks, earlier) > distance
        marks[2 * earlier + 1] = distance - rules[FINAL_ROW]
        if distance < rules[FINAL_ROW]:  # A final observation is no step.
            changes[count] = earlier
            count += 1
        elif waiting and _in_period(rules, marks[2 * last] - distance):
            changes[count] = stamp << SLOT_BITS | earlier
            count += 1
    return count


@shared
def future_offset(rules: Pointer, marks: Pointer, written: Pointer, slot: int, key: int, counter: int) -> int:
    """Draw the distance from a step to one of the later rows that are stored of its episode.

    A later row is of the same episode exactly if its position is that much larger, so bisection finds the
    last. The probes double at first, to keep a short episode within a few cache lines.
    """
    low, reach = 0, 1
    high = (next_slot(rules, written, slot % rules[ENVS]) - slot) // rules[ENVS] - 1
    high += rules[ROWS] if high < 0 else 0
    while low < high:
        probe = min(low + reach, (low + high + 1) >> 1)
        if marks[2 * moved(rules, slot, probe)] == marks[2 * slot] + probe:
            low, reach = probe, min(2 * reach, high)
        else:
            high = probe - 1
    return min(low, slot_and_coin(low, key, counter, 1)[0] + 1)


@shared
def window_slot(rules: Pointer, marks: Pointer, slot: int, offset: int, of_next: bool) -> tuple[int, bool]:
    """Return the slot at `offset` from a drawn step (or from its `next`), and whether it is a real step."""
    position, following = marks[2 * slot], marks[2 * slot + 1]
    offset += steps_of(rules, marks, slot) if of_next else 0
    real = (offset >= -position) & (offset <= following)
    inside = min(max(offset, -position), following + rules[FINAL_ROW])
    if rules[ZERO_FILL] and inside != offset:
        return rules[ENVS] * rules[ROWS], real
    return moved(rules, slot, inside), real


@shared
def follow_line(ring: tuple, line: Pointer, j: int, slot: int, key: int, counter: int, out: tuple) -> None:
    """Write a line's result for draw j of a call that began at `counter`, which gave `slot`."""
    rules, marks, written = ring
    slots, masks = out
    place = j * line[STRIDE]
    if line[ORIGIN] == FROM_FUTURE:
        found, real = moved(rules, slot, future_offset(rules, marks, written, slot, key, counter + j)), True
    else:
        found, real = window_slot(rules, marks, slot, line[OFFSET], line[ORIGIN] == FROM_NEXT)
    slots[line[FIRST] + place] = found
    if line[MASK] >= 0:
        masks[line[MASK] + place] = real
