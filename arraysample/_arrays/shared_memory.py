"""Results in torch's shared memory, which a DataLoader worker sends on without another copy.

Two private calls of torch make that possible. benchmarks/batching.py times a loader without each of them.
"""

from __future__ import annotations

import math
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .dtypes import DType

Tensor = Any  # torch's, which this package never imports first.

_BUFFERS_PER_WRITE = 1024  # Linux's IOV_MAX.


def host_result(shape: tuple[int, ...], dtype: np.dtype, shared: bool) -> tuple[Tensor, np.ndarray]:
    """Return a new array, or if `shared` a tensor in shared memory, and a NumPy view to fill it through."""
    dtype = dtype.newbyteorder("=")
    torch_dtype = getattr(sys.modules["torch"], dtype.name, None) if shared else None
    if torch_dtype is None or dtype.kind not in "biufc":
        array = np.empty(shape, dtype)
        return array, array
    tensor = _shared_tensor(shape, torch_dtype)
    return tensor, tensor.numpy()


def tensor_result(tensors: Sequence[Tensor], shape: tuple[int, ...]) -> Tensor | None:
    """Return a tensor in shared memory to pass as `out=` with these inputs, or None if they forbid one."""
    first = tensors[0]
    plain = first.is_cpu and first.layout == sys.modules["torch"].strided and not first.is_quantized
    # `out=` takes no part in autograd.
    if not plain or any(tensor.requires_grad for tensor in tensors):
        return None
    return _shared_tensor(shape, first.dtype)


def _shared_tensor(shape: tuple[int, ...], dtype: DType) -> Tensor:
    torch = sys.modules["torch"]
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    # As torch's own collate does: the public `share_memory_` would allocate twice and copy.
    storage = torch.UntypedStorage._new_shared(size)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)


def write_through_file(tensor: Tensor, arrays: Sequence[np.ndarray]) -> bool:
    """Try to fill a shared `tensor` with the bytes of `arrays`, one after another.

    Storing through the mapping takes a fault for every page, which is a third of the time for images.
    """
    strategy = sys.modules["torch.multiprocessing"].get_sharing_strategy()
    pays = sys.platform == "linux" and tensor.nbytes >= mmap.PAGESIZE * len(arrays)
    if not (pays and strategy == "file_descriptor" and all(array.flags.c_contiguous for array in arrays)):
        return False
    descriptor, written = tensor.untyped_storage()._get_shared_fd(), 0
    buffers = [array.data for array in arrays]
    for start in range(0, len(buffers), _BUFFERS_PER_WRITE):
        written += os.pwritev(descriptor, buffers[start : start + _BUFFERS_PER_WRITE], written)
    # One write stops short at 2 GiB.
    return written == tensor.nbytes
