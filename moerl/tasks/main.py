"""What the supervisor's torchrun starts: `python -m moerl.tasks.main FIRST_RANK`."""

import gc
import os
import pkgutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from threading import Event
from types import FrameType

from moerl.runs.directory import RunDirectory
from moerl.runtime import heartbeat, vendors
from moerl.runtime.job import Job, shut_down
from moerl.runtime.reporting import reporting


def run_rank(job: Job, store_file: Path | None = None) -> None:
    """`store_file` is where to meet the other ranks, unless they have met already."""
    rank, terminated = int(os.environ["RANK"]), Event()
    with reporting(RunDirectory(job.recipe.run_dir), f"rank {rank}", speaks=rank == 0, ended=terminated):
        _shut_down_on_term(job, terminated)
        heartbeat.beat_while_working(job, rank)
        if job.recipe.model.backend == "te":
            vendors.load()
        # Imported here, so that a broken installation is reported like any other failure.
        from moerl.backend import parallel

        work = pkgutil.resolve_name(
            "moerl.tasks."
            + {"train": "rl:train", "audit": "rl:audit", "eval": "evaluate:evaluate"}.get(
                job.task, f"{job.task}:{job.task}"
            )
        )
        gc.freeze()  # a full collection would walk all that was imported, while the other ranks wait
        if store_file is not None:
            parallel.connect(store_file)
        work(job)
        parallel.disconnect()


def _shut_down_on_term(job: Job, terminated: Event) -> None:
    """A TERM that reaches a rank has probably reached the sampler and the rewards too, and a KILL will soon follow."""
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
