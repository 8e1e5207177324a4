"""What the CUDA tests share."""

from __future__ import annotations

import dataclasses

import numpy as np

from arraysample._nesting.containers import members


def on_gpu(value):
    """Upload an array, or each array of a dict."""
    import cupy

    if isinstance(value, dict):
        return {key: on_gpu(member) for key, member in value.items()}
    return cupy.asarray(value)


def uneven_weights(rng, shape):
    """Weights over twelve decades, a fifth of them 0: their sums depend on the order of adding."""
    return 10 ** rng.uniform(-6, 6, shape) * (rng.random(shape) > 0.2)


def assert_same_bits(got, expected):
    """Compare structures of arrays, on either device, and numbers, bit for bit."""
    if dataclasses.is_dataclass(expected):
        assert_same_bits(*members(got)[1:], *members(expected)[1:])
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        for key in expected.keys() - {"family"}:  # A state's one random name.
            assert_same_bits(got[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        for pair in zip(got, expected, strict=True):
            assert_same_bits(*pair)
    elif hasattr(expected, "dtype"):
        got, expected = (array.get() if hasattr(array, "get") else array for array in (got, expected))
        np.testing.assert_array_equal(got, expected, strict=True)
        assert got.tobytes() == expected.tobytes()
    else:
        assert repr(got) == repr(expected)


def assert_same_on_both(script):
    """Run the generator `script(device, put)` on each device, with inputs that `put` moved there."""
    expected = list(script("cpu", lambda value: value))
    assert expected
    assert_same_bits(list(script("cuda", on_gpu)), expected)
