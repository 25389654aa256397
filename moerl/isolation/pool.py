"""Worker processes that can be killed.

Each has its own channel and process group, so killing one harms no other call and takes its children along. A call's
time starts when a worker begins it, never while it queues or the worker imports. Workers are fresh interpreters:
a fork would inherit a rank's threads, and multiprocessing's spawn would import its main module.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Pipe
from typing import Any, Self

from moerl.errors import InputError, RunError

_LOAD_SECONDS = _STARVED_SECONDS = 600

Service = Callable[[], Callable[[Any], Any]]
"""Picklable. A worker calls it once, and then calls its result on each item."""


@dataclass(frozen=True)
class Fault:
    """What a call gives instead of a result."""

    cause: str


class OnBudget:
    """A worker's notice that its call is bounded by a `Budget`, so that a busy machine must not time it out."""


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._owns_group = False
        self._descriptions: dict[bytes, Any] = {}

    def load(self, service: bytes) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._start()
        if service not in self._descriptions:
            self._send((service, None))
            if isinstance(reply := self._receive(_LOAD_SECONDS), Fault):
                raise InputError(f"Loading a reward or an environment failed: {reply.cause}")
            if isinstance(reply, InputError):
                raise reply
            self._descriptions[service] = reply
        return self._descriptions[service]

    def _start(self) -> None:
        self.kill()
        self._channel, theirs = Pipe()
        self._descriptions.clear()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "moerl.isolation.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={"OMP_NUM_THREADS": "1"} | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=2,  # a print must not spoil a command's JSON
                start_new_session=True,
            )
        self._owns_group = True

    def begin(self, service: bytes, items: list[Any], seconds: float) -> list[Any]:
        """Results for the first of `items`: all of them, unless one ends the process."""
        self.load(service)
        self._send((service, items))
        results: list[Any] = []
        while len(results) < len(items) and not (results and self._channel.closed):
            results.append(self._receive(seconds))
        return results

    def _send(self, message: Any) -> None:
        with suppress(ConnectionError):  # the next `_receive` says how it ended
            self._channel.send(message)

    def _receive(self, seconds: float) -> Any:
        assert self._process is not None
        cause = f"it took more than {seconds:g} seconds (reward.timeout)"
        try:
            while self._channel.poll(seconds):
                if not isinstance(reply := self._channel.recv(), OnBudget):
                    return reply
                seconds = max(seconds, _STARVED_SECONDS)
                cause = f"it got too little CPU time to finish in {seconds:g} seconds"
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            cause = f"its process ended with status {self._process.returncode}"
        self.kill()
        self._channel.close()
        return Fault(cause)

    def kill(self) -> None:
        if self._process is not None and self._owns_group:
            self._owns_group = False  # its number may be given out again
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class WorkerPool:
    """Workers start when they are first needed."""

    def __init__(self, size: int, seconds: float) -> None:
        self._seconds, self._is_closed = seconds, False
        self._workers = [_Worker() for _ in range(size)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        # Only these threads start workers, because the kernel's parent-death signal follows the starting thread.
        self._threads = ThreadPoolExecutor(size, "moerl-pool")

    def describe(self, service: Service) -> Any:
        """Load it now, and return its `description` if it has one."""
        return self._with_worker(lambda worker: worker.load(pickle.dumps(service))).result()

    def submit(self, service: Service, items: list[Any]) -> Future[list[Any]]:
        """A result or a `Fault` for each item."""

        def run(worker: _Worker) -> list[Any]:
            results: list[Any] = []
            while len(results) < len(items):
                if self._is_closed:
                    raise RunError("The workers have been stopped.")
                results += worker.begin(pickle.dumps(service), items[len(results) :], self._seconds)
            return results

        return self._with_worker(run)

    def _with_worker[T](self, work: Callable[[_Worker], T]) -> Future[T]:
        def borrow() -> T:
            worker = self._idle.get()
            try:
                return work(worker)
            finally:
                self._idle.put(worker)

        return self._threads.submit(borrow)

    def close(self) -> None:
        self._is_closed = True
        for wait in (False, True):  # the second round takes any worker that was just starting
            self._threads.shutdown(wait, cancel_futures=True)
            for worker in self._workers:
                worker.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
