"""TensorFlow's operations."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import numpy as np

from ..dtypes import is_extension, same_size_integer
from ..segments import Segments
from .base import Native, Ops, per_sequence


class TensorflowOps(Ops):
    name, array_types = "tensorflow", ("Tensor", "Variable")
    immutable = on_any_device = True
    orders_streams = False

    def is_traced(self, array: Native) -> bool:
        return self.module.is_symbolic_tensor(array)

    def gpu_of(self, array: Native) -> int | None:
        return int(array.device.rpartition(":")[2]) if "GPU:" in array.device else None

    def detach(self, array: Native) -> Native:
        return self.module.stop_gradient(array)

    def copy(self, array: Native) -> Native:
        with self.module.device(array.device):
            return self.module.raw_ops.DeepCopy(x=array)

    def to_numpy(self, array: Native) -> np.ndarray:
        return super().to_numpy(array if array.shape.rank else array.numpy())

    def own_obstacle(self, array: Native, target: Ops) -> str | None:
        moves = isinstance(array, self.module.Variable)
        return "a Variable's memory moves when it is assigned to" if moves else None

    def share(self, host: np.ndarray) -> Native:
        if not is_extension(host.dtype):
            return self.module.experimental.dlpack.from_dlpack(host.view(host.dtype.name).__dlpack__())
        if host.itemsize == 1:
            raise TypeError(f"TensorFlow cannot take {host.dtype.name} through DLPack. Cast it to float32.")
        return self.view(self.share(host.view(same_size_integer(host.dtype))), host.dtype.name)

    def holds_gpu_memory(self) -> bool:
        return bool(self.module.config.list_logical_devices("GPU"))

    def lend(self, array: Native) -> object:
        # TensorFlow refuses a consumer's stream. It finishes its work before it gives out a capsule.
        return self.module.experimental.dlpack.to_dlpack(array)

    def share_gpu(self, array: Native, source: Ops) -> Native:
        # TensorFlow takes only a bare capsule, which orders nothing: the work has to be finished.
        array = importlib.import_module("cupy").from_dlpack(source.lend(array))
        array.device.synchronize()
        return self.module.experimental.dlpack.from_dlpack(array.__dlpack__())

    def place(self, host: np.ndarray, like: Native) -> Native:
        return self.module.constant(host)

    def reshape(self, array: Native, shape: tuple[int, ...]) -> Native:
        return self.module.reshape(array, shape)

    def cast(self, array: Native, name: str) -> Native:
        return self.module.cast(array, name)

    def view(self, array: Native, name: str) -> Native:
        return self.module.bitcast(array, name)

    def take(self, array: Native, index: np.ndarray, shared: bool = False) -> Native:
        return self.module.gather(array, self.place(index, array))

    def join(self, arrays: Sequence[Native], axis: int | None, shared: bool = False) -> Native:
        return self.module.concat(arrays, 0) if axis is None else self.module.stack(arrays, axis)

    def reduce(self, rows: Native, segments: Segments, how: str) -> Native:
        tf = self.module
        function = getattr(tf.math, f"unsorted_segment_{how}")
        result = function(rows, segments.owners, len(segments.lengths))
        if how == "sum" or not rows.dtype.is_floating:
            return result
        # It starts from the most extreme finite value, so it misses an infinity beyond that, and a NaN.
        lengths, beyond = per_sequence(segments.lengths, rows), -np.inf if how == "max" else np.inf
        unmoved = self.reduce(tf.cast(rows == beyond, "int64"), segments, "sum") == lengths
        result = tf.where(unmoved, tf.cast(np.where(lengths, beyond, 0), rows.dtype), result)
        nans = tf.where(tf.math.is_nan(rows), rows, tf.zeros_like(rows))
        return result + self.reduce(nans, segments, "sum")


TENSORFLOW = TensorflowOps()
