"""The processes of the benchmark's contenders, and the timing of their steps.

Each contender runs its training loop in a separate process, which is stopped while another takes its step.
"""

import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.workload import Workload


class StepTimer:
    """The clock inside a contender's process. It reports each step to the benchmark, and waits for the next."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._start = pipe, time.perf_counter()
        self.seconds = defaultdict[str, float](float)
        """The time that each part has taken in this step."""

    def timing(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` so that its time is added to `seconds[part]`."""

        @wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds[part] += time.perf_counter() - start
            return result

        return timed

    def step_seconds(self) -> float:
        """The time since this step began, once the GPU has finished its work."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - self._start

    def end_step(self, **figures: float) -> None:
        """Send the step's figures, and block until the benchmark asks for another step. Exits if it has ended."""
        self._pipe.send(figures | {"step_seconds": self.step_seconds(), "peak_memory_gib": _peak_bytes() / 2**30})
        try:
            self._pipe.recv()
        except EOFError:
            sys.exit()
        self.seconds.clear()
        self._start = time.perf_counter()


class Contender:
    """The benchmark's handle on one contender's process. `function` names its loop, as `module:function`."""

    def __init__(self, function: str, workload: Workload, folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        folder.mkdir()
        self._log = folder / "log"
        self._pipe, self._child_pipe = context.Pipe()
        self._process = context.Process(target=_run, args=(function, workload, folder, self._child_pipe))

    def step(self) -> dict[str, float]:
        """Let the contender take one step, and return its figures. The first step includes start-up."""
        if self._process.pid is None:
            self._process.start()
            self._child_pipe.close()
        else:
            self._signal(signal.SIGCONT)
            self._pipe.send(None)
        try:
            figures = self._pipe.recv()
        except EOFError:
            self._process.join()
            sys.exit(f"A contender failed:\n{self._log.read_text()[-8000:]}")
        self._signal(signal.SIGSTOP)  # or its idle threads would take CPU time from the others
        return figures

    def close(self) -> None:
        self._pipe.close()
        if self._process.is_alive():
            self._signal(signal.SIGCONT)
            self._process.join(30)
            self._process.kill()

    def _signal(self, number: int) -> None:
        assert self._process.pid is not None
        os.kill(self._process.pid, number)


def _run(function: str, workload: Workload, folder: Path, pipe: Connection) -> None:
    with (folder / "log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    pkgutil.resolve_name(function)(workload, folder, StepTimer(pipe))


def _peak_bytes() -> int:
    """The GPU's peak allocation. On a CPU, this process's peak resident memory plus its children's present one."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    children = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    return int(status["VmHWM"].split()[0]) * 1024 + children
