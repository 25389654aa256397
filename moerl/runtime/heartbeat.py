"""Signs of life from a job's ranks, and their stacks once there are none.

A hung rank soon has all the others waiting for it, so the job as a whole is watched: any rank's work is a beat.
"""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from moerl.runs.directory import RunDirectory
from moerl.runtime.job import Job

_SECONDS, _BUSY_BYTES, _SHOWN_FRAMES = 1.0, 2**20, 14


def beat(job: Job) -> None:
    with suppress(OSError):  # a full disk is reported by whoever needed it
        (job.scratch / "pulse").touch()


def last_beat(job: Job) -> int | None:
    try:
        with (job.scratch / "pulse").open("rb") as stream:  # opening it refreshes what NFS has cached
            return os.fstat(stream.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


def beat_while_working(job: Job, rank: int) -> None:
    """From now on. Work is the main thread entering another function, or any thread moving data to or from files."""
    faulthandler.register(signal.SIGUSR2, os.open(_stack_file(job, rank), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))
    _pid_file(job, rank).write_text(str(os.getpid()))

    def watch() -> None:
        place, moved = None, 0
        while True:
            before = place, moved
            place, moved = _place_of_main_thread(), _bytes_moved()
            if place != before[0] or moved > before[1] + _BUSY_BYTES:
                beat(job)
            time.sleep(_SECONDS)

    threading.Thread(target=watch, daemon=True).start()


def stacks(job: Job, node: int) -> str:
    """Has the node's ranks write theirs, and gives all ranks' main threads. Those at one place are shown once."""
    suspended = set()
    for rank in job.placement.ranks_on(node):
        with suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(int(_pid_file(job, rank).read_text()))
            suspended |= {rank} if process.status() == psutil.STATUS_STOPPED else set()
            process.send_signal(signal.SIGUSR2)
            process.resume()
    time.sleep(_SECONDS * (3 if job.recipe.cluster.nodes > 1 else 1))
    ranks_at = defaultdict(list)
    for rank in range(job.placement.layout.ranks):
        path = _stack_file(job, rank)
        main_thread = path.read_text().strip().rpartition("\n\n")[2].splitlines()[1:] if path.exists() else []
        frames = "\n".join(main_thread[:_SHOWN_FRAMES]) or "  It did not answer."
        ranks_at[frames].append(f"{rank}{' (suspended by a signal)' * (rank in suspended)}")
    groups = sorted(ranks_at.items(), key=lambda group: len(group[1]))  # the odd one out is the likely cause
    return "\n".join(f"Rank {', '.join(ranks)}, innermost call first:\n{frames}" for frames, ranks in groups)


def _stack_file(job: Job, rank: int) -> Path:
    return RunDirectory(job.recipe.run_dir).logs / f"stack-{rank}.txt"


def _pid_file(job: Job, rank: int) -> Path:
    return job.scratch / f"pid-{rank}"


def _place_of_main_thread() -> object:
    """A loop within one function stays in its place. Each new wait for another thread is a new place.

    A place holds no frame, which would keep its callers' tensors alive, and leave this thread to free them.
    """
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return None
    lock = frame.f_locals.get("waiter") if frame.f_code is threading.Condition.wait.__code__ else None
    return frame.f_code, [(outer.f_code, line) for outer, line in traceback.walk_stack(frame)][1:], lock


def _bytes_moved() -> int:
    try:
        counters = psutil.Process().io_counters()
    except (AttributeError, OSError, RuntimeError, ValueError, psutil.Error):  # some sandboxes' kernels keep none
        return 0
    return counters.read_chars + counters.write_chars
