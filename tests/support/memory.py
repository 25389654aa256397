"""Measuring tensor memory on a CPU, which has no allocator statistics."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorMemory(TorchDispatchMode):
    """Bytes in live storages that operators have returned, now and at most. It cannot see scratch inside a kernel."""

    def __init__(self, ignored=()):
        super().__init__()
        self._ignored = {tensor.untyped_storage() for tensor in ignored}
        self.peak, self.held, self._sizes = 0, 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if storage in self._ignored:
                continue
            if id(storage) not in self._sizes:
                weakref.finalize(storage, self._free, id(storage))
            self.held += storage.nbytes() - self._sizes.get(id(storage), 0)
            self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.held)
        return result

    def _free(self, key):
        self.held -= self._sizes.pop(key)
