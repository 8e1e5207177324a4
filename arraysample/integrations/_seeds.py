"""Seeds for libraries that draw from NumPy's global generator."""

from typing import Any


def seed_from(generator: Any) -> int:
    """Draw a seed from `np.random` or a `RandomState`, whose `randint` would take several times as long."""
    return int(generator.random_sample() * 2**53)
