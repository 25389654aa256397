"""File operations that survive a kill: writes that happen whole or not at all, locks, and scratch folders."""

import errno
import fcntl
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from moerl import heartbeat
from moerl.errors import InputError

log = logging.getLogger(__name__)

LOCK = ".lock"
"""The name of a folder's lock file. The kernel releases the lock however its holder ends."""
_STAGED = ".moerl"
_PARTIAL = ".partial"
_NO_ROOM_BYTES = 2**20


def partial_path(path: Path) -> Path:
    """Return the place where `path` is built. It is hidden, so that nothing mistakes it for a result."""
    return path.with_name(f".{path.name}{_PARTIAL}")


def require_writable(path: Path, key: str) -> None:
    """Refuse a path that cannot be written, before the slow work whose result goes there."""
    nearest = next(place for place in (path.absolute(), *path.absolute().parents) if place.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{key}: cannot write in {nearest}.")


def full_disk(folder: Path) -> str | None:
    """Return a message if the disk under `folder` is full or nearly so."""
    if shutil.disk_usage(folder).free >= _NO_ROOM_BYTES:
        return None
    return f"The disk that holds {folder} is full. Free some space; the same command then resumes."


def lack_of_room(error: BaseException) -> str | None:
    """Return a message if a full disk or quota caused the error. torch and safetensors pass that on only as text."""
    cause = next((text for text in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)) if text in str(error)), None)
    where = f" ({error.filename})" if isinstance(error, OSError) and error.filename else ""
    return f"{cause}{where}. Free some space, and give the same command again." if cause else None


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file whole or not at all, creating its folder if need be."""
    _write_pieces(path, [content])


def _write_pieces(path: Path, pieces: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    try:
        with partial.open("wb") as stream:
            stream.writelines(pieces)
        _flush(partial)
        partial.replace(path)
    except Exception:
        partial.unlink(missing_ok=True)
        raise


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write a file whole or not at all, holding one row at a time. The rows may come from that very file."""
    _write_pieces(path, (f"{json.dumps(row)}\n".encode() for row in rows))


def append_line(path: Path, line: str) -> None:
    """Append a line durably. If that fails, the file is cut back to what it was."""
    with path.open("ab", buffering=0) as stream:
        size, rest = stream.tell(), f"{line}\n".encode()
        try:
            while rest:
                rest = rest[stream.write(rest) :]
            os.fsync(stream.fileno())
        except OSError:
            stream.truncate(size)
            raise


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, or raise an `InputError` that says what to do."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it, or move {path.parent} away.") from None


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Read one JSON object from each line, ignoring a last line that is half-written."""
    return list(iterate_jsonl(path))


def iterate_jsonl(path: Path) -> Iterator[dict[str, Any]]:
    """As `read_jsonl`, but holding one row at a time."""
    with path.open("rb") as stream:
        for number, line in enumerate(stream, start=1):
            if not line.endswith(b"\n"):
                return
            try:
                yield dict(json.loads(line))
            except (ValueError, TypeError, RecursionError):
                raise InputError(f"{path}:{number} is damaged: it is not a JSON object. Remove that line.") from None


@contextmanager
def building_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill. It replaces `path` if the block succeeds, and is removed otherwise."""
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish_folder(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def filling_folder(path: Path) -> Iterator[Path]:
    """`building_folder` for a place that a user names. A folder that is there, or appears, is filled and not replaced.

    It may be a mount point or a shell's working directory, or have gained files during the block.
    """
    kept = path / _STAGED if path.is_dir() else path.with_name(f".{path.name}{_STAGED}")
    work = partial_path(kept)
    work.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(holding_lock(work))
        except BlockingIOError:
            raise InputError(f"Another command is writing {path}. Wait for it, or name another folder.") from None
        stack.callback(shutil.rmtree, work, ignore_errors=True)
        staged = work / "result"
        with building_folder(staged) as folder:
            yield folder
        if not path.exists():
            staged.rename(path)
        elif taken := [entry.name for entry in staged.iterdir() if (path / entry.name).exists()]:
            shutil.rmtree(kept, ignore_errors=True)
            staged.rename(kept)
            raise InputError(f"{path / taken[0]} has appeared in the meantime, so the result is in {kept}.")
        else:
            for entry in staged.iterdir():
                entry.rename(path / entry.name)
            _flush(path)
    _flush(path.parent)


def is_vacant(path: Path) -> bool:
    """Return whether nothing is at `path`, or a folder with only the unfinished work of a `filling_folder`."""
    return not path.exists() or (path.is_dir() and set(path.iterdir()) <= {partial_path(path / _STAGED)})


def publish_folder(path: Path) -> None:
    """Make the finished `partial_path(path)` durable, then give it its name."""
    partial = partial_path(path)
    for written in (*partial.rglob("*"), partial):
        heartbeat.beat()
        _flush(written)
    if path.exists():
        remove_folder(path)
    partial.rename(path)
    _flush(path.parent)


def remove_folder(path: Path) -> None:
    """Remove a folder. It is renamed first, so that a kill never leaves half of it under its real name."""
    shutil.rmtree(path.rename(partial_path(path.with_name(f"{path.name}.old"))))


def remove_partials(folder: Path) -> None:
    """Remove whatever interrupted writes have left under `folder`."""
    for partial in list(folder.rglob(f".*{_PARTIAL}")):
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink(missing_ok=True)


@contextmanager
def holding_lock(folder: Path, patience: float = 0) -> Iterator[int]:
    """Hold a folder's lock, and yield its descriptor, with which a child process can share it.

    Raises `BlockingIOError` if another process still holds it after `patience` seconds.
    """
    # NFS locks reach other machines only for a file that is open for writing.
    descriptor, deadline = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666), time.monotonic() + patience
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.1)
                continue
            except OSError as error:  # as on Lustre without its flock option
                log.warning(f"{folder} cannot be locked ({error.strerror}). Make sure that no other job uses it.")
            break
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def scratch_folder(parent: Path | None = None, prefix: str = "moerl-") -> Iterator[Path]:
    """Yield a private folder that is removed when the block ends.

    The scratch folders that killed jobs left on this machine are removed first.
    """
    host = os.uname().nodename  # another machine's lock may not show here
    for lock in Path(parent or tempfile.gettempdir()).glob(f"{prefix}*/{LOCK}"):
        with suppress(OSError, ValueError), ExitStack() as stack:
            if lock.read_text() == host:
                fcntl.flock(stack.enter_context(lock.open("r+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as name,
        holding_lock(Path(name)) as descriptor,
    ):
        os.write(descriptor, host.encode())  # only now may another job try the lock
        yield Path(name)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
