"""Runs many tiny steps, and checks that memory, open files and disk use do not creep.

    python tools/soak.py [--steps 1000] [--folder runs/soak] [KEY=VALUE]...

It exits 1 if resident memory grows by 5% after step 100, if open files grow, or if more is kept than was asked for.
"""

import argparse
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from watched_job import WatchedJob

_SETTLED, _WINDOW, _SAVES_EVERY, _KEEP, _KEEP_ROLLOUTS = 100, 40, 20, 2, 50
_LOGS = ("metrics.jsonl", "tensorboard", "logs", "eval")


@dataclass(frozen=True)
class Reading:
    """What a running job holds at one moment, in memory and on disk."""

    step: int
    memory: int
    """The processes' resident bytes, less libraries' pages: a kernel may drop those, which would hide a leak."""
    open_files: int
    retained: int
    """Bytes on disk, without `logs`."""
    logs: int
    """Bytes that a run never removes."""
    checkpoints: int
    rollouts: int


def read(job: WatchedJob) -> Reading:
    processes, run = job.processes(), job.run
    sizes = {path: path.stat().st_size for path in job.folder.rglob("*") if path.is_file()}
    logs = sum(size for path, size in sizes.items() if path.name == "output.txt" or set(path.parts) & set(_LOGS))
    return Reading(
        step=job.steps_logged(),
        memory=sum(info.rss - info.shared for info in map(psutil.Process.memory_info, processes)),
        open_files=sum(process.num_fds() for process in processes),
        retained=sum(sizes.values()) - logs,
        logs=logs,
        checkpoints=len(run.checkpoints()),
        rollouts=len(list(run.rollouts(0).parent.glob("step_*"))),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--folder", type=Path, default=Path("runs/soak"), help="a new folder for the run")
    arguments = parser.parse_args()
    if (folder := arguments.folder.absolute()).exists() or (steps := arguments.steps) < 2 * _SETTLED:
        parser.error(f"the folder must be new, and --steps at least {2 * _SETTLED}")

    kept = f"checkpoint.every={_SAVES_EVERY}", f"checkpoint.keep={_KEEP}", f"checkpoint.keep_rollouts={_KEEP_ROLLOUTS}"
    job, readings = WatchedJob(folder, f"train.steps={steps}", *kept, *arguments.overrides), []
    job.start()
    while job.process.poll() is None:
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            readings.append(read(job))
        time.sleep(1)
    if job.process.returncode:
        sys.exit(f"The run failed. See {folder}/output.txt.")

    windows = range(_SETTLED, _SETTLED + _WINDOW), range(steps - _WINDOW, steps)
    early, late = ([reading for reading in readings if reading.step in window] for window in windows)
    print(f"| Median | Steps {_SETTLED} to {windows[0][-1]} | Steps {windows[1][0]} to {windows[1][-1]} |")
    print("|---|---|---|")
    growth = {}
    for name, unit in (("memory", 2**20), ("open_files", 1), ("retained", 2**20), ("logs", 2**20)):
        before, after = (median(getattr(reading, name) for reading in window) / unit for window in (early, late))
        growth[name] = after / before - 1
        label = f"{name}, MiB" if unit > 1 else name
        print(f"| {label} | {before:,.1f} | {after:,.1f} ({growth[name]:+.1%}) |")
    checkpoints = max(reading.checkpoints for reading in readings)
    rollouts = max(reading.rollouts for reading in readings)
    print(f"At most {checkpoints} checkpoints and {rollouts} steps of rollouts were on disk.")
    # Requests in flight hold sockets, and the newest checkpoint exists before the oldest goes.
    leaks_files = min(reading.open_files for reading in late) > max(reading.open_files for reading in early)
    keeps_too_much = checkpoints > _KEEP + 1 or rollouts > _KEEP_ROLLOUTS + 2 * _SAVES_EVERY
    if growth["memory"] >= 0.05 or leaks_files or keeps_too_much:
        sys.exit(1)


if __name__ == "__main__":
    main()
