"""Pure computation with a budget of CPU time and memory.

CPU time is the same on a busy machine as on an idle one, so running out of it says something about the input, where a
clock's timeout does not. The calls run in a fork that is kept for the next call. The kernel ends it whatever it is
doing, and its successor starts with everything imported.
"""

import gc
import os
import resource
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

from moerl.errors import RunError

_QUICK_SECONDS = 0.02


class OverBudget(Exception):
    """The call used up its CPU time, its memory or its stack."""


class Budget:
    on_slow_call: Callable[[], None] | None = None
    """Set by a pool's worker, which then has the pool stop its clock."""

    def __init__(self, cpu_seconds: float, memory_mib: int) -> None:
        self._cpu_seconds, self._memory_mib = cpu_seconds, memory_mib
        self._lock, self._pid, self._parent = threading.Lock(), 0, 0

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """The function, its arguments and its result must be picklable."""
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
        self._channel, theirs = Pipe()
        with theirs:
            self._parent, self._pid = os.getpid(), os.fork()
            if not self._pid:
                self._serve(theirs)

    def _end(self) -> int:
        pid, self._pid = self._pid, 0
        os.kill(pid, signal.SIGKILL)
        self._channel.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _serve(self, channel: Connection) -> NoReturn:
        try:
            gc.freeze()  # what it inherits stays shared, and is never finalised here
            # An inherited pipe would hide its parent's end from whoever holds the other side.
            os.closerange(3, channel.fileno())
            os.closerange(channel.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            limit, (_, hard) = in_use + self._memory_mib * 2**20, resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(
                resource.RLIMIT_AS, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard)
            )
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
