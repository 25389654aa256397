"""Moving tensors' memory to the host and back. The tensors, and every view of them, stay the same objects."""

import math
import mmap
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage

from moerl import heartbeat
from moerl.errors import RunError


# FOLD: Host memory that a GPU copies to and from at full speed, for buffers that last the run.  Torch's own
# pinned allocator rounds each size up to a power of two, which would cost a large model tens of GiB.
class _Pages(mmap.mmap):
    unpin: Callable[[], object] = staticmethod(lambda: None)

    def __del__(self) -> None:
        self.unpin()  # while they are still mapped


def pinned_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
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


def pinned_copy(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return pinned_empty(values.shape, dtype or values.dtype).copy_(values)


class OffloadBuffers:
    """Each storage has a pinned buffer that lasts the run. Until `restore`, only `read` may touch what is parked."""

    def __init__(self) -> None:
        self._buffers: dict[UntypedStorage, Tensor] = {}
        self._stale: set[UntypedStorage] = set()
        self._offloaded: set[UntypedStorage] = set()

    def note_changed(self, tensors: Iterable[Tensor]) -> None:
        """`park` copies only these, and storages that it has not seen. So frozen weights leave the GPU once."""
        self._stale.update(tensor.untyped_storage() for tensor in tensors)

    def offload(self, tensors: Iterable[Tensor]) -> None:
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in tensors)
        for storage in storages:
            heartbeat.beat()
            if storage not in self._buffers:
                self._buffers[storage] = pinned_empty([storage.nbytes()], torch.uint8)
                self._stale.add(storage)
            if storage in self._stale:
                self._buffers[storage].copy_(_bytes_of(storage), non_blocking=True)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        for storage in storages:
            storage.resize_(0)
        self._stale.clear()
        self._offloaded.update(storages)
        torch.cuda.empty_cache()

    def read(self, tensor: Tensor) -> Tensor:
        """The values of a parked tensor, on its own device."""
        buffer = self._buffers[tensor.untyped_storage()].view(tensor.dtype)
        on_host = buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return on_host.to(tensor.device, non_blocking=True)

    def restore(self) -> None:
        for storage, buffer in self._buffers.items():
            if storage in self._offloaded:
                storage.resize_(len(buffer))
                _bytes_of(storage).copy_(buffer, non_blocking=True)
        self._offloaded.clear()


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
