"""Offloading tensors to pinned host memory and onloading them again, and the allocation of that memory."""

import math
import mmap
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage

from moerl import heartbeat
from moerl.errors import RunError


class OffloadBuffers:
    """The host copies of offloaded tensors: for each storage, a pinned buffer that lasts the run.

    Only the memory moves, so the tensors and every view of them stay the same objects. Until `onload`, only `find` and
    `read` may touch an offloaded tensor.
    """

    def __init__(self) -> None:
        self._buffers: dict[UntypedStorage, Tensor] = {}
        self._stale: set[UntypedStorage] = set()
        self._offloaded: set[UntypedStorage] = set()

    def note_changed(self, tensors: Iterable[Tensor]) -> None:
        """Mark `tensors` as changed since they were last offloaded.

        `offload` copies only these, and storages that it has not seen. So frozen weights are copied only once.
        """
        self._stale.update(tensor.untyped_storage() for tensor in tensors)

    def offload(self, tensors: Iterable[Tensor]) -> None:
        """Bring the tensors' host copies up to date, and free their memory on the device."""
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

    def find(self, tensor: Tensor) -> Tensor:
        """A view of `tensor`'s values where they are now: in its host copy if it is offloaded, and else in itself."""
        if tensor.untyped_storage() not in self._offloaded:
            return tensor.detach()
        buffer = self._buffers[tensor.untyped_storage()].view(tensor.dtype)
        return buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def read(self, tensor: Tensor) -> Tensor:
        """The values of a tensor that may be offloaded, on its own device."""
        return self.find(tensor).to(tensor.device, non_blocking=True)

    def onload(self) -> None:
        """Give every offloaded tensor its memory and its values back."""
        for storage, buffer in self._buffers.items():
            if storage in self._offloaded:
                storage.resize_(len(buffer))
                _bytes_of(storage).copy_(buffer, non_blocking=True)
        self._offloaded.clear()


def pinned_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor in pinned host memory, which a GPU copies to and from at full speed.

    It is for buffers that last the run. Torch's own pinned allocator rounds each size up to a power of two, which would
    cost a large model tens of GiB. Without a GPU, the tensor is in ordinary memory.
    """
    size = math.prod(shape) * dtype.itemsize
    if not (size and torch.cuda.is_available()):
        return torch.empty(shape, dtype=dtype)
    pages = _PinnedPages(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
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


class _PinnedPages(mmap.mmap):
    """Mapped host memory that is unpinned when it is freed."""

    unpin: Callable[[], object] = staticmethod(lambda: None)

    def __del__(self) -> None:
        self.unpin()  # while the pages are still mapped


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
