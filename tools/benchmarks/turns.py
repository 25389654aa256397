"""Each contender runs its own training loop in its own process, and is stopped while another takes its step."""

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


class Turns:
    """The contender's side."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._start = pipe, time.perf_counter()
        self.seconds = defaultdict[str, float](float)
        """In this step, by part."""

    def timing(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds[part] += time.perf_counter() - start
            return result

        return timed

    def step_seconds(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - self._start

    def end_step(self, **figures: float) -> None:
        """Returns at the next turn."""
        self._pipe.send(figures | {"step_seconds": self.step_seconds(), "peak_memory_gib": _peak_bytes() / 2**30})
        try:
            self._pipe.recv()
        except EOFError:
            sys.exit()
        self.seconds.clear()
        self._start = time.perf_counter()


class Contender:
    """The benchmark's side. The first step includes start-up."""

    def __init__(self, function: str, workload: Workload, folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        folder.mkdir()
        (self._pipe, theirs), self._log = context.Pipe(), folder / "log"
        self._process = context.Process(target=_run, args=(function, workload, folder, theirs))
        self._theirs = theirs

    def step(self) -> dict[str, float]:
        if self._process.pid is None:
            self._process.start()
            self._theirs.close()
        else:
            self._signal(signal.SIGCONT)
            self._pipe.send(None)
        try:
            figures = self._pipe.recv()
        except EOFError:
            self._process.join()
            sys.exit(f"A contender failed:\n{self._log.read_text()[-8000:]}")
        self._signal(signal.SIGSTOP)  # or its idle threads would take from the others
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
    pkgutil.resolve_name(function)(workload, folder, Turns(pipe))


def _peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    children = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    return int(status["VmHWM"].split()[0]) * 1024 + children
