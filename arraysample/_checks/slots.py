"""What a buffer says about a slot or a step that its kernels refused, on either device."""

from __future__ import annotations


def unwritten_error(label: str, slot: int) -> IndexError:
    """For a ring whose environments have written different numbers of rows."""
    return IndexError(f"{label} is {slot}, which is no written slot. Slot = row * num_envs + env.")


def undrawable_error(label: str, slot: int) -> IndexError:
    return IndexError(
        f"{label} is {slot}, which cannot be drawn: it is unwritten, removed, of mass 0, or lacks rows that "
        "its windows need. newest() gives slots that can, and buffer[indices] reads any written one."
    )


def ending_error() -> ValueError:
    return ValueError(
        "done is true, but nothing says where the episode's final observation is. Pass it as "
        'final={"obs": next_obs}; or build the buffer with autoreset="next_step" if it comes as the next '
        'step, as in gymnasium\'s vector environments; or with autoreset="same_step" if none is stored.'
    )


def join_error(name: str, env: int) -> ValueError:
    return ValueError(
        f"{name} of environment {env} is not the final= that came with the step before it, so it would join "
        "two episodes. If the environment was reset, call end_episodes first. Otherwise pass as final= the "
        "values after each step, also where done is false."
    )
