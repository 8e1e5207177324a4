"""What a buffer says about a slot or a step that its kernels refused, on either device."""

from __future__ import annotations

import numpy as np

from .inputs import first_of, index_error


def slots_error(slots: np.ndarray, filled: np.ndarray) -> IndexError:
    """For slots of which some lie beyond the rows that each environment has `filled`."""
    if filled.min() == filled.max():
        return index_error(slots, "indices", int(filled.sum()))
    bad = (slots < 0) | (slots // len(filled) >= filled[slots % len(filled)])
    return unwritten_error(*first_of(bad, slots, "indices"))


def unwritten_error(label: str, slot: int) -> IndexError:
    """For a ring whose environments have written different numbers of rows."""
    return IndexError(f"{label} is {slot}, which is no written slot. Slot = row * num_envs + env.")


def undrawable_error(label: str, slot: int) -> IndexError:
    return IndexError(
        f"{label} is {slot}, which cannot be drawn: it is unwritten, removed, of mass 0, or lacks rows that "
        "its windows need. newest() gives slots that can, and buffer[indices] reads any written one."
    )


def ending_error(event: str = "done is true") -> ValueError:
    return ValueError(
        f"{event}, but nothing says where the episode's final observation is. Pass it as "
        'final={"obs": next_obs}; or build the buffer with autoreset="next_step" if it comes as the next '
        'step, as in gymnasium\'s vector environments; or with autoreset="same_step" if none is stored.'
    )


def join_error(name: str, env: int, remedy: str = "call end_episodes first") -> ValueError:
    return ValueError(
        f"{name} of environment {env} is not the final= that came with the step before it, so it would join "
        f"two episodes. If the environment was reset, {remedy}. Otherwise pass as final= the "
        "values after each step, also where done is false."
    )
