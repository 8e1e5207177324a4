"""The arguments that name fields, and how a name finds its field."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

import numpy as np

Names = Hashable | Iterable[Hashable]  # One field's name, or a collection of names.


def field_names(names: Names, argument: str) -> frozenset[Hashable]:
    if isinstance(names, (tuple, list)):
        return frozenset(names)
    if names is None or names is False:
        return frozenset()
    if names is not True and isinstance(names, (str, bytes, int, np.integer)):
        return frozenset([names])
    # Only a mapping's keys are read, so its values must have nothing else to say.
    values = names.values() if isinstance(names, Mapping) else ()
    if not isinstance(names, Iterable) or any(value is not True and value is not None for value in values):
        raise TypeError(f"{argument} is {names!r}; it must be a field's name or a list of names.")
    return frozenset(names)


def names_of(container: object, key: Hashable, position: int, depth: int) -> tuple[Hashable, ...]:
    """Return the names that a member of a container answers to."""
    if not isinstance(container, (list, tuple)):
        return (key,)
    own = (key,) if isinstance(key, str) else ()
    # Positions count only in the item itself: 0 would otherwise name the start of every inner list.
    return own if depth else (*own, position)
