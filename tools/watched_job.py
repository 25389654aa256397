"""A tiny `moerl train` command, for the tools that kill or measure its processes."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from moerl.runs.directory import RunDirectory

# This reward varies within every group, so even a random model has a gradient in every step.
_REWARD = "def score(solution_str): return sum(map(ord, solution_str)) % 5 / 4\n"
_SETTINGS = (
    "warm_start.max_updates=0",
    "data.train={path: 'builtin:addition', options: {size: 20}}",
    "rollout.prompts_per_step=4",
    "eval.max_problems=8",
    "optimizer.lr=1e-5",
    "optimizer.warmup_steps=2",
)


class WatchedJob:
    """A tiny job in a subprocess, with its run, output and temporary files all in `folder`. It can be started again."""

    def __init__(self, folder: Path, *overrides: str) -> None:
        self.folder, self.run, self.temporary = folder, RunDirectory(folder / "run"), folder / "tmp"
        self.temporary.mkdir(parents=True)
        (folder / "reward.py").write_text(_REWARD)
        paths = f"run_dir={self.run.path}", f"reward.correctness={folder}/reward.py:score"
        self.overrides = [*_SETTINGS, *paths, *overrides]
        self._seen: set[psutil.Process] = set()

    def start(self) -> None:
        command = [sys.executable, "-m", "moerl", "train", "quickstart", *self.overrides]
        with (self.folder / "output.txt").open("a") as stream:
            environment = os.environ | {"TMPDIR": str(self.temporary), "OMP_NUM_THREADS": "1"}
            self.process = subprocess.Popen(command, env=environment, stdout=stream, stderr=subprocess.STDOUT)

    def processes(self) -> list[psutil.Process]:
        """The job's present processes, the supervisor first. They are remembered for `survivors`."""
        with suppress(psutil.NoSuchProcess):
            supervisor = psutil.Process(self.process.pid)
            self._seen.update(found := [supervisor, *supervisor.children(recursive=True)])
            return found
        return []

    def steps_logged(self) -> int:
        return self.run.metrics.read_bytes().count(b"time/step") if self.run.metrics.exists() else 0

    def finish(self) -> int:
        """Wait for the supervisor to end, and return its exit status."""
        while self.process.poll() is None:
            self.processes()
            time.sleep(0.3)
        return self.process.returncode

    def survivors(self, seconds: float = 10) -> list[psutil.Process]:
        """The processes that were ever seen in the job and are still alive after a wait of up to `seconds`."""
        deadline = time.monotonic() + seconds
        while (left := list(filter(_is_alive, self._seen))) and time.monotonic() < deadline:
            time.sleep(0.1)
        return left


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
