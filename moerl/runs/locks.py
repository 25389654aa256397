"""Locks on files, which the kernel releases however their holders end."""

import fcntl
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

log = logging.getLogger(__name__)

LOCK = ".lock"


@contextmanager
def holding(folder: Path, patience: float = 0) -> Iterator[int]:
    """Gives the lock's descriptor, with which a child can share it. Raises BlockingIOError if another holds it."""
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
    """A private folder that goes when the block ends. Those that killed jobs left on this machine go first."""
    host = os.uname().nodename  # another machine's lock may not show here
    for lock in Path(parent or tempfile.gettempdir()).glob(f"{prefix}*/{LOCK}"):
        with suppress(OSError, ValueError), ExitStack() as stack:
            if lock.read_text() == host:
                fcntl.flock(stack.enter_context(lock.open("r+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as name,
        holding(Path(name)) as descriptor,
    ):
        os.write(descriptor, host.encode())  # only now may another job try the lock
        yield Path(name)
