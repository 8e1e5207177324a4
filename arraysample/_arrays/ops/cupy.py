"""CuPy's operations."""

from __future__ import annotations

import contextlib
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..dtypes import as_dtype, is_extension, same_size_integer
from ..segments import Segments
from .base import Native, Ops


class CupyOps(Ops):
    name, array_types = "cupy", ("ndarray",)
    shows_stream = True

    def gpu_of(self, array: Native) -> int:
        return array.data.device_id

    def on_device(self, array: Native) -> contextlib.AbstractContextManager[object]:
        return array.device

    def copy(self, array: Native) -> Native:
        if is_extension(array.dtype):  # CuPy can view memory as any of these, but allocates few.
            return self.view(self.copy(self.view(array, same_size_integer(array.dtype))), array.dtype.name)
        return super().copy(array)

    def to_numpy(self, array: Native) -> np.ndarray:
        return array.get()

    def obstacle(self, host: np.ndarray) -> str:
        return "it is in host memory"

    def share(self, host: np.ndarray) -> Native:
        if host.ndim == 0:  # CuPy would fill it instead of copying it, and it fills -0.0 in as 0.0.
            return self.share(host.reshape(1).copy()).reshape(())
        if is_extension(host.dtype):
            return self.view(self.share(host.view(same_size_integer(host.dtype))), host.dtype.name)
        return self.module.asarray(host, order="C")

    def holds_gpu_memory(self) -> bool:
        return True

    def stream(self, ordinal: int) -> int:
        return self.module.cuda.get_current_stream(ordinal).ptr

    def is_capturing(self) -> bool:
        return self.module.cuda.get_current_stream().is_capturing()

    def wrap_stream(self, handle: int) -> Any:
        return self.module.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))

    def gpu_obstacle(self, array: Native, target: Ops) -> str | None:
        return target.layout_obstacle(array.data.ptr, array)

    def share_gpu(self, array: Native, source: Ops) -> Native:
        return array if source is self else super().share_gpu(array, source)

    def wait_for(self, stream: int | None) -> None:
        current = self.module.cuda.get_current_stream()
        if stream not in (None, current.ptr):
            current.wait_event(self.wrap_stream(stream).record())

    def synchronize(self, array: Native) -> None:
        self.module.cuda.get_current_stream(array.device.id).synchronize()

    def place(self, host: np.ndarray, like: Native) -> Native:
        with like.device:
            return self.share(host)

    def view(self, array: Native, name: str) -> Native:
        return self.module.ndarray(array.shape, as_dtype(name), array.data, array.strides)

    def reduce(self, rows: Native, segments: Segments, how: str) -> Native:
        if rows.itemsize < 4:  # Atomic operations need a whole word.
            return self.cast(self.reduce(self.cast(rows, "int32"), segments, how), rows.dtype.name)
        cupy, owners = self.module, self.place(segments.owners, rows)
        with rows.device:
            result = cupy.zeros((len(segments.lengths), *rows.shape[1:]), rows.dtype)
            if how == "sum":  # `add.reduceat` subtracts running sums, so sequences would disturb each other.
                cupy.add.at(result, owners, rows)
                return result
            filled = np.flatnonzero(segments.lengths)
            result[self.place(filled, rows)] = self.take(rows, segments.offsets[filled])
            (cupy.maximum if how == "max" else cupy.minimum).at(result, owners, rows)
            if rows.dtype.kind == "f":  # An atomic comparison may pass over a NaN, which a sum keeps.
                cupy.add.at(result, owners, cupy.where(cupy.isnan(rows), rows, 0))
            return result


CUPY = CupyOps()
