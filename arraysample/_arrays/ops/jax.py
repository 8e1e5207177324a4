"""JAX's operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from ..casts import check_narrowing, overflow_refused
from ..dtypes import is_extension, name_of
from ..segments import Segments
from .base import Native, Ops, per_sequence
from .jax_loans import lend_to_jax

_WITHOUT_X64 = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}


class JaxOps(Ops):
    name, array_types = "jax", ("Array",)
    immutable = on_any_device = True

    def is_traced(self, array: Native) -> bool:
        return isinstance(array, self.module.core.Tracer)

    def _platforms(self, array: Native) -> list[str]:
        return [] if self.is_traced(array) else [device.platform for device in array.devices()]

    def gpu_of(self, array: Native) -> int | None:
        return super().gpu_of(array) if self._platforms(array) == ["gpu"] else None

    def is_on_host(self, array: Native) -> bool:
        return self._platforms(array) == ["cpu"]

    def detach(self, array: Native) -> Native:
        return self.module.lax.stop_gradient(array) if self.is_traced(array) else array

    def narrows(self, name: str) -> str | None:
        return None if self.module.config.jax_enable_x64 else _WITHOUT_X64.get(name)

    def share(self, host: np.ndarray) -> Native:
        if is_extension(host.dtype):
            return self.module.device_put(host, self.module.devices("cpu")[0], may_alias=True)
        return self.module.dlpack.from_dlpack(host)

    def _put(self, host: np.ndarray) -> Native:
        """Naming the device, as DLPack does, would commit the result, and a jitted step would follow it."""
        with self.module.ensure_compile_time_eval(), self.module.default_device("cpu"):
            return self.module.device_put(host, may_alias=True)

    def _quickest_put(self) -> Callable[[np.ndarray], Native]:
        """Return the private call that `_put` ends in, which takes a tenth of its time, if that works."""
        jax = self.module
        try:
            example = self._put(np.zeros(1, np.int32))
            place, kind = jax._src.interpreters.pxla.batched_device_put, jax.core.ShapedArray
            sharding, devices = example.sharding, list(example.devices())

            def put(host: np.ndarray) -> Native:
                return place(kind(host.shape, host.dtype), sharding, [host], devices, committed=False)

            trial = put(np.ones(1, np.int32))
            return put if trial.tolist() == [1] and trial.aval == example.aval else self._put
        except Exception:
            return self._put

    def exporters(self) -> tuple[Callable[[np.ndarray], Native], Callable[[np.ndarray], Native]]:
        put = cache(self._quickest_put)  # Late, since an actor that only adds should not start JAX.

        def export(host: np.ndarray, checked: bool = False) -> Native:
            if narrow := self.narrows(name_of(host.dtype)):
                if checked:
                    check_narrowing(host, narrow)
                with overflow_refused(narrow):
                    host = host.astype(narrow)
            return put()(host)

        return export, partial(export, checked=True)

    def holds_gpu_memory(self) -> bool:
        return self.module.default_backend() == "gpu"

    def share_gpu(self, array: Native, source: Ops) -> Native:
        return lend_to_jax(array)

    def place(self, host: np.ndarray, like: Native) -> Native:
        devices = () if self.is_traced(like) or not like.committed else tuple(like.devices())
        return self.module.device_put(host, devices[0] if len(devices) == 1 else None)

    def move(self, array: Native, like: Native) -> Native:
        return self.place(np.asarray(array), like)  # Through NumPy, since `share` committed it to the CPU.

    def cast(self, array: Native, name: str) -> Native:
        return array.astype(self.narrows(name) or name)

    def join(self, arrays: Sequence[Native], axis: int | None, shared: bool = False) -> Native:
        jnp = self.module.numpy
        return jnp.concatenate(arrays) if axis is None else jnp.stack(arrays, axis)

    def reduce(self, rows: Native, segments: Segments, how: str) -> Native:
        function = getattr(self.module.ops, f"segment_{how}")
        result = function(rows, segments.owners, len(segments.lengths), indices_are_sorted=True)
        if how == "sum":
            return result
        return self.module.numpy.where(per_sequence(segments.lengths > 0, rows), result, 0)


JAX = JaxOps()
