"""Writes that either happen whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moerl.errors import InputError

_PARTIAL = ".partial"


def partial_path(path: Path) -> Path:
    """Where `path` is built. It is hidden, so nothing mistakes it for a result."""
    return path.with_name(f".{path.name}{_PARTIAL}")


def require_writable(path: Path, key: str) -> None:
    """Before slow work whose result goes there."""
    nearest = next(own for own in (path.absolute(), *path.absolute().parents) if own.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{key}: cannot write in {nearest}.")


def write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    partial.write_bytes(content)
    _flush(partial)
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], start=1):  # the rest is half-written
        try:
            rows.append(dict(json.loads(line)))
        except (ValueError, TypeError):
            raise InputError(f"{path}:{number} is damaged: it is not a JSON object. Remove that line.") from None
    return rows


def publish_folder(path: Path) -> None:
    """Make the finished `partial_path(path)` durable, then give it its name."""
    partial = partial_path(path)
    for written in (*partial.rglob("*"), partial):
        _flush(written)
    if path.exists():
        remove_folder(path)
    partial.rename(path)
    _flush(path.parent)


@contextmanager
def building_folder(path: Path) -> Iterator[Path]:
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish_folder(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename first, so that a kill never leaves half a folder under its real name."""
    shutil.rmtree(path.rename(partial_path(path.with_name(f"{path.name}.old"))))


def remove_partials(folder: Path) -> None:
    for partial in list(folder.rglob(f".*{_PARTIAL}")):
        if partial.is_dir():
            shutil.rmtree(partial)
        else:
            partial.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
