"""torch's operations. Nothing here calls a constructor that `torch.set_default_device` redirects."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Sequence

import numpy as np

from ..dtypes import as_dtype, is_extension, is_small_float, name_of, same_size_integer
from ..segments import Segments
from ..shared_memory import tensor_result
from .base import ALIGNMENT, Native, Ops, per_sequence

_FEW_OPERATIONS = ("uint16", "uint32", "uint64")  # torch can hold these dtypes, but not index or reduce them.


class TorchOps(Ops):
    name, array_types = "torch", ("Tensor",)
    on_any_device = shows_stream = True
    plain_dtypes = "?bBhilqefd"

    def is_traced(self, array: Native) -> bool:
        try:
            return array.untyped_storage().device.type == "meta"
        except RuntimeError:  # The tensors of `torch.func` have no storage.
            return True

    def is_plain(self, array: Native, dtype: Native) -> bool:
        bare = type(array) is self.module.Tensor and not (array.requires_grad or self.is_traced(array))
        return bare and array.is_cpu and array.dtype is dtype and not is_small_float(name_of(dtype))

    def is_decorated(self, array: Native) -> bool:
        """Whether this is of a subclass that only adds attributes and methods to a plain tensor."""
        cls, plain = type(array), self.module.Tensor
        return cls is not plain and cls.__torch_dispatch__ is plain.__torch_dispatch__

    def gpu_of(self, array: Native) -> int | None:
        return array.device.index if array.is_cuda else None

    def is_on_host(self, array: Native) -> bool:
        return array.is_cpu

    def on_device(self, array: Native) -> contextlib.AbstractContextManager[object]:
        return self.module.cuda.device(array.device.index) if array.is_cuda else contextlib.nullcontext()

    def detach(self, array: Native) -> Native:
        return array.detach()

    def copy(self, array: Native) -> Native:
        return array.clone(memory_format=self.module.contiguous_format)

    def to_numpy(self, array: Native) -> np.ndarray:
        try:
            return (array.detach() if array.requires_grad else array).numpy()
        except (RuntimeError, TypeError):  # It is on a GPU, negated lazily, or of a dtype that NumPy lacks.
            if not is_small_float(name_of(array.dtype)):
                return array.numpy(force=True)
        bits = self.view(array.detach().resolve_neg(), same_size_integer(array.dtype))
        return bits.numpy(force=True).view(as_dtype(array.dtype))

    def own_obstacle(self, array: Native, target: Ops) -> str | None:
        lazy = target is not self and (array.is_conj() or array.is_neg())
        return "torch has yet to negate or conjugate it" if lazy else None

    def layout_obstacle(self, address: int, array: Native) -> str | None:
        odd = any(stride < 0 or stride % array.itemsize for stride in array.strides)
        return "it has a negative or fractional stride" if odd else None

    def share(self, host: np.ndarray) -> Native:
        name = name_of(host.dtype)  # torch knows only one of NumPy's two spellings of a 64-bit integer.
        if is_extension(host.dtype):
            return self.view(self.module.from_numpy(host.view(same_size_integer(host.dtype))), name)
        return self.module.from_numpy(host.view(name))

    def exporters(self) -> tuple[Callable[[np.ndarray], Native], Callable[[np.ndarray], Native]]:
        from_numpy = self.module.from_numpy

        def export_data(host: np.ndarray) -> Native:
            try:
                return from_numpy(host)
            except TypeError:  # It refuses the dtypes that need a view.
                return self.share(host)

        return from_numpy, export_data

    def holds_gpu_memory(self) -> bool:
        return self.module.cuda.is_available()

    def stream(self, ordinal: int) -> int:
        try:
            return self.module._C._cuda_getCurrentRawStream(ordinal)
        except AttributeError:  # That name is private, but takes a thirtieth of the time.
            return self.module.cuda.current_stream(ordinal).cuda_stream

    def is_capturing(self) -> bool:
        cuda = getattr(sys.modules.get(self.name), "cuda", None)
        return cuda is not None and cuda.is_initialized() and cuda.is_current_stream_capturing()

    def gpu_obstacle(self, array: Native, target: Ops) -> str | None:
        fits = not target.immutable or (array.is_contiguous() and array.data_ptr() % ALIGNMENT == 0)
        return None if fits else f"it is not contiguous and {ALIGNMENT}-byte aligned"

    def lend(self, array: Native) -> object:
        if array.requires_grad or array.is_neg() or array.is_conj():
            array = array.detach().resolve_conj().resolve_neg()
        # A capsule, which orders nothing, because `__dlpack__` refuses CUDA's per-thread default stream.
        return self.module.utils.dlpack.to_dlpack(array)

    def synchronize(self, array: Native) -> None:
        self.module.cuda.current_stream(array.device).synchronize()

    def place(self, host: np.ndarray, like: Native) -> Native:
        tensor = self.module.from_numpy(host)
        return tensor if like.is_cpu else tensor.to(like.device, non_blocking=True)

    def move(self, array: Native, like: Native) -> Native:
        return array.to(like.device)

    def cast(self, array: Native, name: str) -> Native:
        return array.to(getattr(self.module, name))

    def view(self, array: Native, name: str) -> Native:
        return array.view(getattr(self.module, name))

    def take(self, array: Native, index: np.ndarray, shared: bool = False) -> Native:
        if (name := name_of(array.dtype)) in _FEW_OPERATIONS:
            return self.view(self.take(self.view(array, name[1:]), index, shared), name)
        out = tensor_result([array], (len(index), *array.shape[1:])) if shared else None
        return self.module.index_select(array, 0, self.place(index, array), out=out)

    def join(self, arrays: Sequence[Native], axis: int | None, shared: bool = False) -> Native:
        if axis is None:
            return self.module.cat(arrays)
        shape = (*arrays[0].shape[:axis], len(arrays), *arrays[0].shape[axis:])
        return self.module.stack(arrays, axis, out=tensor_result(arrays, shape) if shared else None)

    def reduce(self, rows: Native, segments: Segments, how: str) -> Native:
        if (name := name_of(rows.dtype)) in _FEW_OPERATIONS:
            flip = 0 if how == "sum" else -(2**63)  # With the top bit flipped, int64 sorts as uint64 does.
            return self.cast(self.reduce(self.cast(rows, "int64") ^ flip, segments, how) ^ flip, name)
        result = rows.new_zeros((len(segments.lengths), *tuple(rows.shape)[1:]))
        if how == "sum":
            return result.index_add_(0, self.place(segments.owners, rows), rows)
        if rows.requires_grad:
            # Even an excluded start takes a share of the gradient if it equals the result. NaN never does.
            result.masked_fill_(self.place(per_sequence(segments.lengths > 0, rows), rows), math.nan)
        owners = self.place(per_sequence(segments.owners, rows), rows).expand_as(rows)
        return result.scatter_reduce(0, owners, rows, f"a{how}", include_self=False)


TORCH = TorchOps()
