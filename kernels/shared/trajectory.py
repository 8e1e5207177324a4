"""Episodes in a ring: which steps can be drawn, and which slots make up their windows.

A row of the ring is one time step. `marks` holds two int64 a slot: the step's position in its episode, and
the real steps that follow it there. `waiting` has a word for each of an environment's last AHEAD + 1 steps,
which says how it will enter once it can be drawn. `finals` has a row of bytes for each environment, with the
`final` of its last step; the row's last byte says whether that had one and left the episode open.

A change is a slot in the low half of an int64, under the stamp that it takes; 0 if it stops being drawable.
The later of two changes to a slot holds. A function that lists changes takes their count so far, and returns
the new one. Its `episodes` are `rules`, `marks`, `written` and `waiting`.
"""

from __future__ import annotations

from . import shared
from .alias import slot_and_coin
from .power import bits_of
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
FILL = 9  # One of the three below.
MASK_REACH = 10  # The largest window offset, at least 0.
NEEDS_FINAL = 11  # 1 if `done` is refused without `final`.
HAD_PRIORITIES = 12  # 1 once steps have come with priorities of their own. Only the host reads it.
RULE_WORDS = 13

# Beyond its episode a window reads the nearest row, or the slot after the ring's last, which holds zeros. Or
# else such a step is never drawn.
EDGE, ZERO, SKIP = 0, 1, 2

FAR = 2**62  # Steps that follow, if the episode's end is unknown or out of every window's reach.
FINAL = -1  # Steps that follow a final-observation row.

NO_PRIORITY, REMOVED = 0, -1  # Any other word of `waiting` is the bits of a priority, plus 1.

# A probe finds one slot for each drawn step. Its words are an offset; what that counts from; the place of its
# first result, and the distance between its results; and the place of its first mask, the number of fields
# that get a copy of that, and the distance between the copies.
OFFSET, ORIGIN, PLACE, SPACING, MASK, COPIES, APART = range(7)
PROBE_WORDS = 7
FROM_STEP, FROM_NEXT, FROM_FUTURE = 0, 1, 2

SLOT_BITS = 32
SLOT_MASK = 2**SLOT_BITS - 1


def most_changes(back: int, ahead: int) -> int:
    """Return the most changes that one row, or the cut of an episode, makes."""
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
def last_slot(rules: Pointer, written: Pointer, env: int) -> int:
    return moved(rules, next_slot(rules, written, env), -1)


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
def _waiting_at(rules: Pointer, marks: Pointer, slot: int) -> int:
    return slot % rules[ENVS] * (rules[AHEAD] + 1) + marks[2 * slot] % (rules[AHEAD] + 1)


@shared
def waiting_word(priority: float) -> int:
    return bits_of(priority + 0.0) + 1  # The sum turns -0.0 into 0.0.


@shared
def entering_priority(episodes: tuple, slot: int, default: int, highest: int) -> int:
    """Return the bits of the priority with which a step that has just become drawable enters."""
    rules, marks, _, waiting = episodes
    word = waiting[_waiting_at(rules, marks, slot)]
    return min(word - 1, highest) if word > 0 else default


@shared
def note_removal(episodes: tuple, slot: int) -> None:
    """Keep a written step from entering, if it is recent enough to be waiting."""
    rules, marks, written, waiting = episodes
    last = last_slot(rules, written, slot % rules[ENVS])
    distance = (last - slot + (rules[ENVS] * rules[ROWS] if last < slot else 0)) // rules[ENVS]
    if distance <= min(rules[AHEAD], marks[2 * last]):
        waiting[_waiting_at(rules, marks, slot)] = REMOVED


@shared
def _is_skipped(rules: Pointer, marks: Pointer, slot: int) -> bool:
    position, following = marks[2 * slot], marks[2 * slot + 1]
    reach = max(rules[MASK_REACH], steps_of(rules, marks, slot) + rules[NEXT_REACH] - 1)
    return rules[FILL] == SKIP and (position < rules[BACK] or following < reach)


@shared
def _enter(episodes: tuple, slot: int, stamp: int, changes: Pointer, count: int) -> int:
    """List a step that has all the rows it needs, unless it is never to be drawn."""
    rules, marks, _, waiting = episodes
    if rules[PERIOD] != 1 and marks[2 * slot] % rules[PERIOD]:
        return count
    if _is_skipped(rules, marks, slot) or waiting[_waiting_at(rules, marks, slot)] == REMOVED:
        return count
    changes[count] = stamp << SLOT_BITS | slot
    return count + 1


@shared
def end_step(episodes: tuple, slot: int, stamp: int, changes: Pointer, count: int) -> int:
    """Make an environment's newest step the last of its episode."""
    rules, marks, _, _ = episodes
    for distance in range(min(rules[AHEAD], marks[2 * slot]) + 1):
        earlier = moved(rules, slot, -distance)
        marks[2 * earlier + 1] = distance
        if distance < rules[AHEAD] and _rows_needed(rules, marks, earlier) <= distance:
            count = _enter(episodes, earlier, stamp, changes, count)
    return count


@shared
def record_step(
    episodes: tuple, env: int, done: bool, word: int, stamp: int, changes: Pointer, count: int
) -> int:
    """Mark an environment's next slot, note its `word` of `waiting`, and move the cursor."""
    rules, marks, written, waiting = episodes
    slot = next_slot(rules, written, env)
    position, final = 0, False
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
    waiting[_waiting_at(rules, marks, slot)] = word
    for distance in range(1 if final else rules[AHEAD], min(rules[AHEAD], position) + 1):
        earlier = moved(rules, slot, -distance)
        if _rows_needed(rules, marks, earlier) == distance:
            count = _enter(episodes, earlier, stamp, changes, count)
    return end_step(episodes, slot, stamp, changes, count) if done and not final else count


@shared
def ends_on_final(episodes: tuple, env: int, has_final: bool) -> bool:
    """Whether an open episode that is cut now takes the `final` of its last step as one more row."""
    rules, marks, written, _ = episodes
    return has_final and written[env] > 0 and marks[2 * last_slot(rules, written, env) + 1] > 0


@shared
def cut_episode(episodes: tuple, env: int, stamp: int, changes: Pointer, count: int) -> int:
    """Make an environment's last row the end of its episode."""
    rules, marks, written, _ = episodes
    last = last_slot(rules, written, env)
    if written[env] == 0 or marks[2 * last + 1] == -rules[FINAL_ROW]:
        return count
    for distance in range(min(rules[AHEAD], marks[2 * last]) + 1):
        earlier = moved(rules, last, -distance)
        was_waiting = _rows_needed(rules, marks, earlier) > distance
        marks[2 * earlier + 1] = distance - rules[FINAL_ROW]
        if distance < rules[FINAL_ROW] or _is_skipped(rules, marks, earlier):  # A final row is no step.
            changes[count] = earlier
            count += 1
        elif was_waiting:
            count = _enter(episodes, earlier, stamp, changes, count)
    return count


@shared
def future_offset(rules: Pointer, marks: Pointer, written: Pointer, slot: int, key: int, counter: int) -> int:
    """Draw the distance from a step to one of the later rows that are stored of its episode.

    A later row is of the same episode exactly if its position is that much larger, so bisection finds the
    last. Its steps double at first, to keep a short episode within a few cache lines.
    """
    low, reach = 0, 1
    high = (next_slot(rules, written, slot % rules[ENVS]) - slot) // rules[ENVS] - 1
    high += rules[ROWS] if high < 0 else 0
    while low < high:
        middle = min(low + reach, (low + high + 1) >> 1)
        if marks[2 * moved(rules, slot, middle)] == marks[2 * slot] + middle:
            low, reach = middle, min(2 * reach, high)
        else:
            high = middle - 1
    return min(low, slot_and_coin(low, key, counter, 1)[0] + 1)


@shared
def window_slot(rules: Pointer, marks: Pointer, slot: int, offset: int, of_next: bool) -> tuple[int, bool]:
    """Return the slot at `offset` from a drawn step (or from its `next`), and whether it is a real step."""
    # Whatever the marks hold, the slot stays in the ring. In JAX they are a leaf, which anyone can replace.
    position, following = max(marks[2 * slot], 0), min(max(marks[2 * slot + 1], FINAL), FAR)
    offset += min(rules[N_STEP], following + 1) if of_next else 0
    real = (offset >= -position) & (offset <= following)
    inside = min(max(offset, -position), following + rules[FINAL_ROW])
    if rules[FILL] == ZERO and inside != offset:
        return rules[ENVS] * rules[ROWS], real
    return moved(rules, slot, inside), real


@shared
def follow_probe(ring: tuple, probe: Pointer, j: int, slot: int, key: int, counter: int, out: tuple) -> None:
    """Write a probe's result for draw j of a call that began at `counter`, which gave `slot`."""
    rules, marks, written = ring
    slots, masks = out
    place = j * probe[SPACING]
    if probe[ORIGIN] == FROM_FUTURE:
        found, real = moved(rules, slot, future_offset(rules, marks, written, slot, key, counter + j)), True
    else:
        found, real = window_slot(rules, marks, slot, probe[OFFSET], probe[ORIGIN] == FROM_NEXT)
    slots[probe[PLACE] + place] = found
    for copy in range(probe[COPIES]):
        masks[probe[MASK] + copy * probe[APART] + place] = real
