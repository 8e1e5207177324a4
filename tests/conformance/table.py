"""Good and bad inputs, and what every buffer must make of them."""

import numpy as np

NEW = {
    "number": np.int32([3, 4]),
    "byte": np.uint8([3, 4]),
    "real": np.float32([3, 4]),
    "flag": np.array([False, True]),
    "pair": np.float32([[3, 5], [4, 6]]),
}


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.ndarray(array.shape, array.dtype, bytearray(b"\0" + array.tobytes()), 1)


def tensor(array):
    import torch

    return torch.tensor(array, requires_grad=array.dtype.kind == "f")


def jax_array(array):
    import jax.numpy as jnp

    return jnp.asarray(array)


# Each turns a clean array into another form of the same values.
FORMS = {
    "clean": np.array,
    "lists": np.ndarray.tolist,
    "float64": lambda array: array.astype(np.float64),
    "int16": lambda array: array.astype(np.int16),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "strided": lambda array: array.repeat(3, -1)[..., ::3],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "column-major": np.asfortranarray,
    "read-only": read_only,
    "unaligned": unaligned,
    "torch": tensor,
    "jax": jax_array,
}

# A field's new values, and what it then holds.
KEPT = {
    "rounded": ("real", np.float64([0.1, 1e-3]), np.float32([0.1, 1e-3])),
    "not finite": ("real", np.float64([np.nan, -np.inf]), np.float32([np.nan, -np.inf])),
    "the limits": ("byte", np.int64([0, 255]), np.uint8([0, 255])),
    "negative zero": ("byte", np.float32([-0.0, 7]), np.uint8([0, 7])),
}

# A field's new values, and the words of the ValueError.
REFUSED = {
    "a fraction": ("byte", np.float32([3, 0.5]), "byte.* is 0.5"),
    "too large": ("byte", np.int32([3, 300]), "byte.* is 300"),
    "negative": ("byte", np.int8([3, -1]), "byte.* is -1"),
    "NaN as an integer": ("byte", np.float32([3, np.nan]), "byte.* is nan"),
    "beyond 32 bits": ("number", np.int64([3, 2**40]), "number.* is 1099511627776"),
    "a float that overflows": ("real", np.float64([3, 1e300]), r"real.* is 1e\+300"),
    "two as a flag": ("flag", np.int32([0, 2]), "flag.* is 2"),
    "complex": ("real", np.complex64([3, 1j]), "real"),
    "None": ("real", [3.0, None], "real"),
    "text": ("real", np.array(["3", "4"]), "real"),
    "another shape": ("pair", np.ones((2, 3), np.float32), "pair.*shape"),
    "one that would broadcast": ("pair", np.ones((2, 1), np.float32), "pair.*shape"),
    "another length": ("real", np.float32([3, 4, 5]), "shape"),
    "another key": ("other", np.float32([3, 4]), "other"),
}

BAD_PRIORITIES = {
    "negative": (np.float32([1, -1]), "priorities.* is -1"),
    "NaN": (np.float32([1, np.nan]), "priorities.* is nan"),
    "infinite": (np.float32([1, np.inf]), "priorities.* is inf"),
    "too many": (np.float32([1, 1, 1]), "priorities has shape"),
}

BAD_INDICES = {
    "negative": (np.int32([0, -1]), IndexError, "is -1"),
    "too large": (np.int32([0, 16]), IndexError, "is 16"),
    "floats": (np.float32([0, 1]), TypeError, "indices"),
    "a mask": (np.array([True, False]), TypeError, "indices"),
}

BAD_DRAWS = {
    "a negative size": ({"size": -1}, ValueError, "size"),
    "a fractional size": ({"size": 2.5}, TypeError, "size"),
    "a negative beta": ({"size": 2, "beta": -1.0}, ValueError, "beta"),
}
