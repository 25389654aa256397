"""Host memory that a GPU copies to and from at full speed, for buffers that last the run.

Torch's own pinned allocator rounds each size up to a power of two, which would cost a large model tens of GiB.
"""

import math
import mmap
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moerl.errors import RunError


class _Pages(mmap.mmap):
    unpin: Callable[[], object] = staticmethod(lambda: None)

    def __del__(self) -> None:
        self.unpin()  # while they are still mapped


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Without a GPU it is ordinary memory."""
    size = math.prod(shape) * dtype.itemsize
    if not (size and torch.cuda.is_available()):
        return torch.empty(shape, dtype=dtype)
    pages = _Pages(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages.madvise(mmap.MADV_DONTFORK)  # a fork copies pinned pages at once
    values, runtime = torch.frombuffer(pages, dtype=dtype), torch.cuda.cudart()
    address = values.data_ptr()
    if (status := runtime.cudaHostRegister(address, size, 0)) != runtime.cudaError.success:
        raise RunError(
            f"CUDA could not pin {size / 2**30:.2f} GiB more of host memory: {runtime.cudaGetErrorString(status)}. "
            "`moerl plan` says how much RAM this job needs."
        )
    pages.unpin = lambda: runtime.cudaHostUnregister(address)
    return values.view(*shape) if shape else values[0]


def copy_of(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return empty(values.shape, dtype or values.dtype).copy_(values)
