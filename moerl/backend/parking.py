"""Moving tensors' memory to the host and back. The tensors, and every view of them, stay the same objects."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from moerl.backend import pinned


class Parking:
    """Each storage has a pinned buffer that lasts the run. Until `restore`, only `read` may touch what is parked."""

    def __init__(self) -> None:
        self._buffers: dict[UntypedStorage, Tensor] = {}
        self._stale: set[UntypedStorage] = set()
        self._parked: set[UntypedStorage] = set()

    def note_changed(self, tensors: Iterable[Tensor]) -> None:
        """`park` copies only these, and storages that it has not seen. So frozen weights leave the GPU once."""
        self._stale.update(tensor.untyped_storage() for tensor in tensors)

    def park(self, tensors: Iterable[Tensor]) -> None:
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in tensors)
        for storage in storages:
            if storage not in self._buffers:
                self._buffers[storage] = pinned.empty([storage.nbytes()], torch.uint8)
                self._stale.add(storage)
            if storage in self._stale:
                self._buffers[storage].copy_(_bytes_of(storage), non_blocking=True)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        for storage in storages:
            storage.resize_(0)
        self._stale.clear()
        self._parked.update(storages)
        torch.cuda.empty_cache()

    def read(self, tensor: Tensor) -> Tensor:
        """The values of a parked tensor, on its own device."""
        buffer = self._buffers[tensor.untyped_storage()].view(tensor.dtype)
        on_host = buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return on_host.to(tensor.device, non_blocking=True)

    def restore(self) -> None:
        for storage, buffer in self._buffers.items():
            if storage in self._parked:
                storage.resize_(len(buffer))
                _bytes_of(storage).copy_(buffer, non_blocking=True)
        self._parked.clear()


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
