"""Sending a reply from the collector to a rank, with no copy of its tensors on either side.

A step's routes take tens of GiB. Pickled, they would be held twice more by the sender and twice more by the receiver.
So the pickle only says where each tensor lies, and their bytes follow it.
"""

import io
import mmap
import os
import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from moerl.batch import Stacked

_ALIGNMENT = 64
_Place = tuple[bool, int, tuple[int, ...], str]
"""Whether an array is `Stacked`, and its offset, shape and dtype."""


def send(connection: Connection, reply: Any) -> None:
    """Send what `receive` returns. Its tensors are on the host."""
    description = io.BytesIO()
    pickler = _Pickler(description)
    pickler.dump(reply)
    connection.send((description.getvalue(), pickler.size))
    with open(connection.fileno(), "wb", closefd=False) as stream:
        for part in pickler.parts:
            stream.write(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)


def receive(connection: Connection) -> Any:
    """The next reply. Its tensors share one mapping, which goes back to the system with the last of them."""
    description, size = connection.recv()
    region = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
    missing = memoryview(region)[:size]
    while missing:
        if not (count := os.readv(connection.fileno(), [missing])):
            raise EOFError
        missing = missing[count:]
    return _Unpickler(description, region).load()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.parts, self.size = list[np.ndarray](), 0

    def persistent_id(self, value: Any) -> _Place | None:
        if not isinstance(value, torch.Tensor | Stacked):
            return None
        parts = value.parts if isinstance(value, Stacked) else (value.numpy(),)
        offset, size = self.size, sum(part.nbytes for part in parts)
        self.parts += [*parts, np.zeros(-size % _ALIGNMENT, np.uint8)]
        self.size += size + -size % _ALIGNMENT
        return isinstance(value, Stacked), offset, tuple(value.shape), parts[0].dtype.str


class _Unpickler(pickle.Unpickler):
    def __init__(self, description: bytes, region: mmap.mmap) -> None:
        super().__init__(io.BytesIO(description))
        self._region = region

    def persistent_load(self, place: _Place) -> torch.Tensor | Stacked:
        is_stacked, offset, shape, dtype = place
        array = np.ndarray(shape, dtype, self._region, offset)
        return Stacked((array,)) if is_stacked else torch.from_numpy(array)
