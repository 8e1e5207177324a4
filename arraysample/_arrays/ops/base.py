"""The operations that we need of every framework, with defaults that suit an array like NumPy's."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dtypes import name_of
from ..segments import Segments

Native = Any  # An array of the framework that the operations are for.

ALIGNMENT = 64  # A cache line, and what JAX and TensorFlow need to share memory.
_DLPACK_GPU = (2, 13)  # CUDA memory, and managed memory.


class Ops:
    """These never import their framework: an array of it, or `resolve_framework`, has done that."""

    name: str
    array_types: tuple[str, ...] = ()  # Their names in the framework's module.
    immutable = False  # Its arrays are never written to, and share only contiguous and aligned memory.
    on_any_device = False  # Its arrays can be on the host or on a GPU.
    shows_stream = False  # It tells its current CUDA stream, so that we can run there.
    orders_streams = True  # Its work on a GPU can be ordered before another library's stream.
    joins_on_host = False  # NumPy joins its arrays, and `place` brings the result back.
    plain_dtypes = "?bBhief"  # NumPy's codes for the dtypes whose export needs no check and no view.

    @property
    def module(self) -> Any:
        return sys.modules[self.name]

    # Reading one of its arrays.

    def dtype_name(self, array: Native) -> str:
        return name_of(array.dtype)

    def is_traced(self, array: Native) -> bool:
        """Whether this is a placeholder of a compiler, which has no values to read."""
        return False

    def is_plain(self, array: Native, dtype: Any) -> bool:
        """Whether this is only host memory, of a common numeric `dtype`, in a type that can be written to."""
        return False

    def gpu_of(self, array: Native) -> int | None:
        kind, ordinal = array.__dlpack_device__()
        return int(ordinal) if kind in _DLPACK_GPU else None

    def is_on_host(self, array: Native) -> bool:
        return self.gpu_of(array) is None

    def on_device(self, array: Native) -> contextlib.AbstractContextManager[object]:
        """Return a context in which the array's device is the framework's current one."""
        return contextlib.nullcontext()

    def detach(self, array: Native) -> Native:
        return array

    def copy(self, array: Native) -> Native:
        """Return a contiguous copy on the same device."""
        with self.on_device(array):
            return array.copy()

    def to_numpy(self, array: Native) -> np.ndarray:
        """Return the values on the host. They may alias `array`, and are read-only if it is immutable."""
        values = np.asarray(array).view()
        values.flags.writeable = False
        return values

    def own_obstacle(self, array: Native, target: Ops) -> str | None:
        """Say why the array's memory does not hold its values for `target` to share, if it does not."""
        return None

    # Taking host memory.

    def narrows(self, name: str) -> str | None:
        """Return the dtype that the framework would store this one as, if that is a narrower one."""
        return None

    def obstacle(self, host: np.ndarray) -> str | None:
        """Say why the framework cannot safely share `host`, or return None if it can."""
        if not host.flags.writeable:
            return "it is read-only"
        if not (host.dtype.isnative and host.flags.aligned):
            return "it is byte-swapped or misaligned"
        return self.layout_obstacle(host.ctypes.data if self.immutable else 0, host)

    def layout_obstacle(self, address: int, array: Native) -> str | None:
        """Say why the framework cannot share the layout of a NumPy or CuPy array, if it cannot."""
        if not array.flags.c_contiguous:
            return "it is not contiguous"
        return f"it is not {ALIGNMENT}-byte aligned" if address % ALIGNMENT else None

    def share(self, host: np.ndarray) -> Native:
        """Wrap a host array that has no `obstacle`."""
        return self.module.from_dlpack(host)

    def exporters(self) -> tuple[Callable[[np.ndarray], Native], Callable[[np.ndarray], Native]] | None:
        """Return shorter ways than `hand_over` for a CPU backend's `export` and `export_data`, if any."""
        return None

    # Giving and taking GPU memory.

    def holds_gpu_memory(self) -> bool:
        """Whether this installation can use CUDA memory."""
        return False

    def stream(self, ordinal: int) -> int | None:
        """Return the handle of the framework's current stream, or None if it shows none."""
        return None

    def is_capturing(self) -> bool:
        """Whether the framework is capturing a CUDA graph. Of all of them, only CuPy is sure to be loaded."""
        return False

    def gpu_obstacle(self, array: Native, target: Ops) -> str | None:
        """Say why `target` cannot safely share this array, which is on a GPU, or return None if it can."""
        return None if target.immutable else "it is read-only"

    def lend(self, array: Native) -> object:
        """Return what CuPy's or torch's `from_dlpack` takes for a GPU array."""
        return array

    def share_gpu(self, array: Native, source: Ops) -> Native:
        """Wrap a GPU array that has no `gpu_obstacle`. With `wait_for` it follows the work that makes it."""
        return self.module.from_dlpack(source.lend(array))

    def wait_for(self, stream: int | None) -> None:
        """Order the current stream after another, unless `share_gpu` has had DLPack do so."""

    def synchronize(self, array: Native) -> None:
        """Wait for the current stream of the array's GPU."""
        raise NotImplementedError

    # Operations that keep an array's device and gradients.

    def place(self, host: np.ndarray, like: Native) -> Native:
        """Return `host` on the device of `like`, sharing memory if they allow it."""
        return host

    def move(self, array: Native, like: Native) -> Native:
        """Return an array that `share` made, on the device of `like`."""
        return array

    def reshape(self, array: Native, shape: tuple[int, ...]) -> Native:
        return array.reshape(shape)

    def cast(self, array: Native, name: str) -> Native:
        with self.on_device(array):
            return array.astype(name, copy=False)

    def view(self, array: Native, name: str) -> Native:
        """Read the same bits as another dtype of the same size."""
        return array.view(name)

    def rows(self, array: Native) -> list[Native]:
        return list(array)

    def take(self, array: Native, index: np.ndarray, shared: bool = False) -> Native:
        """Return `array[index]` for a flat index in range. `shared` asks for torch's shared memory."""
        with self.on_device(array):
            return array.take(self.place(index, array), axis=0)

    def join(self, arrays: Sequence[Native], axis: int | None, shared: bool = False) -> Native:
        """Stack arrays of one dtype along a new `axis`, or with None, concatenate their rows."""
        with self.on_device(arrays[0]):
            return self.module.concatenate(arrays) if axis is None else self.module.stack(arrays, axis)

    def reduce(self, rows: Native, segments: Segments, how: str) -> Native:
        """Return each sequence's "sum", "max" or "min", in the rows' dtype and finite if it is empty."""
        raise NotImplementedError


def per_sequence(values: np.ndarray, rows: Native) -> np.ndarray:
    """Shape a value for each sequence to broadcast against the reduced `rows`."""
    return values.reshape(-1, *[1] * (len(rows.shape) - 1))
