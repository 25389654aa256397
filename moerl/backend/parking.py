"""Moving tensors' memory to the host and back. The tensors, and every view of them, stay the same objects."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Parked:
    """Until `restore`, the tensors have no memory, and only `read` may touch them."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._copies: dict[UntypedStorage, UntypedStorage] = {}
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._copies:
                self._copies[storage] = UntypedStorage(storage.nbytes()).copy_(storage)
                storage.resize_(0)
        torch.cuda.empty_cache()

    def read(self, tensor: Tensor) -> Tensor:
        copy = self._copies[tensor.untyped_storage()]
        on_host = torch.empty(0, dtype=tensor.dtype).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
        return on_host.to(tensor.device)

    def restore(self) -> None:
        while self._copies:
            storage, copy = self._copies.popitem()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
