"""What passes between a `CoroutinePool` and one of its workers: messages on a `Channel`, and the worker's `Pulse`."""

import asyncio
import ctypes
import mmap
import os
import pickle
import socket
from typing import Any, Self

BEAT_SECONDS = 0.05
LOADING = -1
"""In place of a call's number, which counts from 1: the loading of a service."""
_HEADER_BYTES = 8


class Pulse(ctypes.Structure):
    """A worker's signs of life. They are in shared memory, so that they can be read while it hangs, and after its end.

    A beat counts as `BEAT_SECONDS` however late it comes, so beats measure only time that the worker could use.
    """

    _fields_ = (
        ("loop_beats", ctypes.c_int64),  # these stop while the event loop is blocked
        ("thread_beats", ctypes.c_int64),  # these stop only while the whole interpreter is
        ("running", ctypes.c_int64),  # the number of the call whose code the loop is in, LOADING, or 0
    )

    @classmethod
    def at(cls, descriptor: int) -> Self:
        """Map the pulse that a memory file holds."""
        os.ftruncate(descriptor, ctypes.sizeof(cls))
        return cls.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(cls)))


class Channel:
    """One end of a socket that carries pickles. Sending never waits for the other end.

    The pool sends `(LOADING, service, None)`, `(number, service, item)`, or `(number, None, None)` to cancel a call.
    The worker answers each load and each call once, with `(number, result)`.
    """

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, *message: Any) -> None:
        data = pickle.dumps(message)
        if not self._writer.is_closing():
            self._writer.write(len(data).to_bytes(_HEADER_BYTES) + data)

    async def receive(self) -> Any:
        """Return the next message, or None once the other end has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(_HEADER_BYTES))
            return pickle.loads(await self._reader.readexactly(size))
        except (EOFError, ConnectionError):
            return None

    def close(self) -> None:
        self._writer.transport.abort()
