"""A trainer rank's process, which the supervisor's torchrun starts as `python -m moerl.tasks.main FIRST_RANK`."""

import faulthandler
import gc
import os
import pkgutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from threading import Event
from types import FrameType

from moerl import heartbeat
from moerl.runs.directory import RunDirectory
from moerl.runtime import vendors
from moerl.runtime.job import Job, shut_down
from moerl.runtime.reporting import reporting
from moerl.tasks import TASKS


def run_rank(job: Job, store_file: Path | None = None) -> None:
    """Run this rank's part of the job's task. `store_file` is where to meet the other ranks, unless they have met."""
    rank, terminated = int(os.environ["RANK"]), Event()
    with reporting(RunDirectory(job.recipe.run_dir), f"rank {rank}", relays_logs=rank == 0, ended=terminated):
        _shut_down_on_term(job, terminated)
        _dump_stack_on_request(job, rank)
        heartbeat.start(job.heartbeat)
        if job.recipe.model.backend == "te":
            vendors.load()
        # Imported here, so that a broken installation is reported like any other failure.
        from moerl.backend import parallel

        work = pkgutil.resolve_name(TASKS[job.task].entry)
        gc.freeze()  # a full collection would walk all that was imported, while the other ranks wait
        if store_file is not None:
            parallel.connect(store_file)
        work(job)
        parallel.disconnect()


def _dump_stack_on_request(job: Job, rank: int) -> None:
    """Write every thread's stack on USR2, which the supervisor sends once the heartbeats have stopped."""
    file = RunDirectory(job.recipe.run_dir).stack(rank)
    faulthandler.register(signal.SIGUSR2, os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))
    job.pid_file(rank).write_text(str(os.getpid()))


def _shut_down_on_term(job: Job, terminated: Event) -> None:
    """Save and end on TERM, which has probably reached the sampler and the rewards too. A KILL will soon follow."""
    supervisors_handler = signal.getsignal(signal.SIGTERM)  # under the user's torchrun

    def handle(number: int, frame: FrameType | None) -> None:
        if callable(supervisors_handler):
            supervisors_handler(number, frame)
        else:
            terminated.set()  # torchrun also sends it when another rank has died
        if not job.stepping.exists():  # there is nothing new to save
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        with suppress(OSError):  # it would surface in whatever the rank was doing
            shut_down(job)

    signal.signal(signal.SIGTERM, handle)


if __name__ == "__main__":
    _job = Job.from_environment()
    # Each node has a torchrun of its own, which counts from zero.
    os.environ["RANK"] = str(int(sys.argv[1]) + int(os.environ["LOCAL_RANK"]))
    os.environ["WORLD_SIZE"] = str(_job.placement.layout.ranks)
    run_rank(_job, _job.scratch / "ranks")
