"""Heartbeats, by which the supervisor tells a slow job from a hung one.

Code that may run for minutes in a rank calls `beat` for each finite piece of work, such as a micro-batch or a weight.
Waiting and polling never beat, so a deadlock and an endless loop both fall silent. A hung rank soon has all the others
waiting for it, so the processes of a job share one file, whose time stamp is the last beat.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from time import monotonic

_INTERVAL_SECONDS = 1.0

_file: Path | None = None
_next_beat = 0.0


class _BeatOnImport:
    """An import hook that finds nothing. Importing torch and Megatron from a network disk can take minutes."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name not in self._seen:  # a loop may retry a missing module for ever
            self._seen.add(name)
            beat()


def start(file: Path) -> None:
    """Send this process's beats to `file`. Until then, as in a tool that has no supervisor, `beat` does nothing."""
    global _file
    _file = file
    touch(file)
    sys.meta_path.insert(0, _BeatOnImport())


def beat() -> None:
    """Report progress, from any thread. It is cheap enough to call for every token."""
    global _next_beat
    if _file is not None and (now := monotonic()) >= _next_beat:
        _next_beat = now + _INTERVAL_SECONDS
        touch(_file)


def touch(file: Path) -> None:
    with suppress(OSError):  # a full disk is reported by whoever needed it
        file.touch()


def last_beat(file: Path) -> int | None:
    """The time stamp of the latest beat, or None before the first."""
    try:
        with file.open("rb") as stream:  # opening it refreshes what NFS has cached
            return os.fstat(stream.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None
