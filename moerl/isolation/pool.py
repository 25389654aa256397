"""Calls in processes that can be killed: a `WorkerPool` bounds their time, and a `Budget` their CPU time and memory."""

import gc
import os
import pickle
import queue
import resource
import signal
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn, Self

from moerl.errors import InputError, RunError
from moerl.isolation.coroutines import CoroutinePool
from moerl.isolation.process import LOAD_SECONDS, Fault, PoolClosedError, WorkerProcess

_STARVED_SECONDS = 600
_QUICK_SECONDS = 0.02  # a budgeted call that takes longer is announced to the pool

Service = Callable[[], Callable[[Any], Any]]
"""A picklable factory of a function. A worker calls it once, and then calls that function on each item."""


class BudgetNotice:
    """A worker's notice that its call is bounded by a `Budget`, so that a busy machine must not time it out."""


class OverBudget(Exception):
    """A call used up its CPU time, its memory or its stack."""


class _Worker:
    """The pool's handle on one worker process, which it starts again whenever that has ended."""

    def __init__(self) -> None:
        self._process: WorkerProcess | None = None
        self._descriptions: dict[bytes, Any] = {}

    def load(self, service: bytes) -> Any:
        """Have the process load a pickled service if it has not yet, and return the service's description."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        if service not in self._descriptions:
            self._send((service, None))
            if isinstance(reply := self._receive(LOAD_SECONDS), Fault):
                raise reply.while_loading()
            if isinstance(reply, InputError):
                raise reply
            self._descriptions[service] = reply
        return self._descriptions[service]

    def _start(self) -> None:
        self.kill()
        self._channel, child_end = Pipe()
        self._descriptions.clear()
        with child_end:
            self._process = WorkerProcess("moerl.isolation.worker", child_end.fileno())

    def run_items(self, service: bytes, items: list[Any], seconds: float) -> list[Any]:
        """Return the results for a prefix of `items`: all of them, unless one ends the process."""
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
        """The process's next reply. If it ends or time runs out, kill it and return a `Fault`."""
        assert self._process is not None
        fault = Fault.of_timeout(seconds)
        try:
            while self._channel.poll(seconds):
                if not isinstance(reply := self._channel.recv(), BudgetNotice):
                    return reply
                seconds = max(seconds, _STARVED_SECONDS)
                fault = Fault(f"it got too little CPU time to finish in {seconds:g} seconds")
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            fault = Fault.of_exit(self._process.returncode)
        self.kill()
        self._channel.close()
        return fault

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill_group()
            self._process.wait()


class WorkerPool:
    """A pool of worker processes, which start when they are first needed.

    Each has its own channel and process group, so killing one harms no other call and takes its children along. A
    call's time starts when a worker begins it, never while it queues or the worker imports. Workers are fresh
    interpreters: a fork would inherit a rank's threads, and multiprocessing's spawn would import its main module.
    """

    def __init__(self, size: int, seconds: float) -> None:
        self.seconds, self._is_closed = seconds, False
        self.coroutines = CoroutinePool(size)
        """The workers that run many calls at once. They are other processes, and close with this pool."""
        self._workers = [_Worker() for _ in range(size)]
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        # Only these threads start workers, because the kernel's parent-death signal follows the starting thread.
        self._threads = ThreadPoolExecutor(size, "moerl-pool")

    def describe(self, service: Service) -> Any:
        """Load the service now, and return its `description` if it has one."""
        return self._with_worker(lambda worker: worker.load(pickle.dumps(service))).result()

    def submit(self, service: Service, items: list[Any]) -> Future[list[Any]]:
        """Run the service on `items` in one worker. The future holds a result or a `Fault` for each."""

        def run(worker: _Worker) -> list[Any]:
            results: list[Any] = []
            while len(results) < len(items):
                if self._is_closed:
                    raise PoolClosedError
                results += worker.run_items(pickle.dumps(service), items[len(results) :], self.seconds)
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
        self.coroutines.close()
        for wait in (False, True):  # the second round takes any worker that was just starting
            self._threads.shutdown(wait, cancel_futures=True)
            for worker in self._workers:
                worker.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Budget:
    """A limit of CPU time and memory for calls of pure computation.

    CPU time is the same on a busy machine as on an idle one, so running out of it says something about the input,
    where a clock's timeout does not. The calls run in a fork that is kept for the next call. The kernel ends it
    whatever it is doing, and its successor starts with everything imported.
    """

    on_slow_call: Callable[[], None] | None = None
    """Called when a call proves slow. A pool's worker sets it, to have the pool lengthen its timeout."""

    def __init__(self, cpu_seconds: float, memory_mib: int) -> None:
        self._cpu_seconds, self._memory_mib = cpu_seconds, memory_mib
        self._lock, self._pid, self._parent = threading.Lock(), 0, 0

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, or raise `OverBudget`. Function, arguments and result must be picklable."""
        with self._lock:
            if not self._pid or self._parent != os.getpid():
                self._fork()
            try:
                self._channel.send((function, arguments))
                if not self._channel.poll(_QUICK_SECONDS) and Budget.on_slow_call:
                    Budget.on_slow_call()
                result = self._channel.recv()
            except (EOFError, ConnectionError):
                if (status := self._end()) == -signal.SIGPROF:
                    raise OverBudget from None
                raise RunError(f"its process ended with status {status}") from None
            except BaseException:  # the reply would otherwise answer the next call
                self._end()
                raise
            if isinstance(result, MemoryError | RecursionError):
                self._end()
                raise OverBudget
        if isinstance(result, Exception):
            raise result
        return result

    def _fork(self) -> None:
        self._channel, child_end = Pipe()
        with child_end:
            self._parent, self._pid = os.getpid(), os.fork()
            if not self._pid:
                self._serve(child_end)

    def _end(self) -> int:
        """Kill the fork, and return its exit status."""
        pid, self._pid = self._pid, 0
        os.kill(pid, signal.SIGKILL)
        self._channel.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _serve(self, channel: Connection) -> NoReturn:
        """The fork's loop, which answers calls until its parent is gone."""
        try:
            gc.freeze()  # what it inherits stays shared, and is never finalised here
            # An inherited pipe would hide its parent's end from whoever holds the other side.
            os.closerange(3, channel.fileno())
            os.closerange(channel.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            wanted = in_use + self._memory_mib * 2**20
            _, hard = resource.getrlimit(resource.RLIMIT_AS)
            soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
            while True:
                function, arguments = channel.recv()
                signal.setitimer(signal.ITIMER_PROF, self._cpu_seconds)
                try:
                    result = function(*arguments)
                except Exception as error:
                    result = error
                signal.setitimer(signal.ITIMER_PROF, 0)
                channel.send(result)
        finally:
            os._exit(0)
