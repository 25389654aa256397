"""The process of a `CoroutinePool`'s worker: `python -m moerl.isolation.coroutine_worker CHANNEL PULSE`."""

import asyncio
import os
import pickle
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import psutil

from moerl.errors import InputError
from moerl.isolation.channel import BEAT_SECONDS, LOADING, Channel, Pulse
from moerl.isolation.http_clients import prepare_for_http_clients
from moerl.isolation.process import Fault, become_worker
from moerl.runtime.background import in_thread, raise_open_file_limit

_LOAD_CHECK_SECONDS = 0.5


@dataclass
class _Call:
    number: int
    threads: set[Future[Any]] = field(default_factory=set)
    is_cancelled: bool = False


_current = ContextVar[_Call | None]("call", default=None)
"""The call that the running code belongs to. The tasks and callbacks that a call starts inherit it."""


class _WatchedLoop(asyncio.SelectorEventLoop):
    """An event loop that shows in the pulse whose code it is running."""

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse
        super().__init__()

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        return super().call_soon(self._run_shown, callback, *args, context=context)

    def _run_shown(self, callback: Callable[..., object], *args: Any) -> None:
        self._pulse.running = call.number if (call := _current.get()) else 0
        try:
            callback(*args)
        finally:
            self._pulse.running = 0


class _ThreadEach(ThreadPoolExecutor):
    """An executor with a daemon thread for each job. The loop's own would run at most 32 at once."""

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = in_thread(partial(function, *args, **kwargs))
        if call := _current.get():
            call.threads.add(future)
            future.add_done_callback(call.threads.discard)
        return future


class _Server:
    """The worker's side of the channel, which runs each call as a task."""

    def __init__(self, end: socket.socket, pulse: Pulse) -> None:
        self._pulse, self._loop = pulse, _WatchedLoop(pulse)
        self._loop.set_default_executor(_ThreadEach())
        self._channel = self._loop.run_until_complete(Channel.open(end))
        self._services: dict[bytes, Callable[[Any], Awaitable[Any]]] = {}
        self._calls: dict[int, tuple[_Call, asyncio.Task[None]]] = {}
        self._beating_thread = 0

    def serve(self) -> NoReturn:
        in_thread(self._beat_in_thread)
        in_thread(self._watch_machine)
        self._beat_on_loop()
        while True:
            asyncio.set_event_loop(self._loop)
            listening = self._loop.create_task(self._serve_calls())
            while not listening.done():
                # A task's SystemExit leaves the loop too, though whoever awaits the task is given it.
                with suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_until_complete(listening)
            self._load(listening.result())

    def _load(self, service: bytes) -> None:
        """Load a service while the loop stands still, since a module may call `asyncio.run` or set signal handlers."""
        self._pulse.running = LOADING
        try:
            self._services[service] = pickle.loads(service)()
            reply = getattr(self._services[service], "description", None)
        except InputError as error:
            reply = error
        except (Exception, SystemExit) as error:
            reply = Fault.of_error(error).while_loading()
        self._pulse.running = 0
        self._channel.send(LOADING, pickle.dumps(reply))

    async def _serve_calls(self) -> bytes:
        """Start and cancel calls until a service is to be loaded, and return that."""
        while message := await self._channel.receive():
            number, service, item = message
            if number == LOADING:
                return service
            if service is not None:
                call = _Call(number)
                self._calls[number] = call, asyncio.create_task(self._answer(call, service, item))
            elif number in self._calls:
                call, task = self._calls[number]
                call.is_cancelled = True
                self._loop.call_soon(task.cancel)  # a task that is cancelled before its first step would never answer
        os._exit(0)

    async def _answer(self, call: _Call, service: bytes, item: bytes) -> None:
        _current.set(call)
        self._pulse.running = call.number
        try:
            reply = pickle.dumps(await self._services[service](pickle.loads(item)))
        except BaseException as error:
            reply = pickle.dumps(None if call.is_cancelled else Fault.of_error(error))
        while call.is_cancelled and call.threads:  # the pool replaces a worker whose cancelled call does not end
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(BEAT_SECONDS)
        del self._calls[call.number]
        self._channel.send(call.number, reply)

    def _beat_on_loop(self) -> None:
        self._pulse.loop_beats += 1
        self._loop.call_later(BEAT_SECONDS, self._beat_on_loop)

    def _beat_in_thread(self) -> NoReturn:
        self._beating_thread = threading.get_native_id()
        while True:
            time.sleep(BEAT_SECONDS)
            self._pulse.thread_beats += 1

    def _watch_machine(self) -> NoReturn:
        """Estimate how starved the calls are. Beats miss that: the kernel prefers a sleeper to a tool that computes."""
        while True:
            time.sleep(_LOAD_CHECK_SECONDS)
            with suppress(OSError, psutil.Error):  # a call may have used up the files for now
                runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
                cpus = os.cpu_count() or 1
                is_starved = runnable > cpus + 1 and self._calls and self._wants_cpu()
                self._pulse.starved = 1 - cpus / runnable if is_starved else 0

    def _wants_cpu(self) -> bool:
        """Whether a call's code is ready to run: on the loop, in a thread or in a child process."""
        me = psutil.Process()
        threads = {thread.id for thread in me.threads()} - {threading.get_native_id(), self._beating_thread}
        if not self._pulse.running:
            threads.discard(me.pid)
        for number in [*threads, *(child.pid for child in me.children(recursive=True))]:
            with suppress(psutil.Error):
                if psutil.Process(number).status() == psutil.STATUS_RUNNING:
                    return True
        return False


if __name__ == "__main__":
    channel, memory = become_worker()
    raise_open_file_limit()
    prepare_for_http_clients()
    _Server(socket.socket(fileno=channel), Pulse.at(memory)).serve()
