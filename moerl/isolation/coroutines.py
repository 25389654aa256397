"""Hundreds of calls at once, as coroutines in a few processes that can be killed: episodes, and async rewards.

A call that fails costs only itself, though it shares its process:

- One that runs out of time is cancelled. If it or one of its threads goes on, the worker is given no more calls, and is
  killed after its last.
- While one blocks the event loop, only its own clock runs. If that runs out, the worker is killed, and the other calls
  run again.
- If a worker dies or freezes, its calls run again in ever smaller groups, each in a process of its own. The call that
  does it again when it is alone is at fault.
"""

import asyncio
import inspect
import itertools
import logging
import os
import pickle
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moerl.isolation.channel import BEAT_SECONDS, LOADING, Channel, Pulse
from moerl.isolation.process import LOAD_SECONDS, Fault, PoolClosedError, WorkerProcess
from moerl.runtime.background import in_thread, on_loop

log = logging.getLogger(__name__)

_POLL_SECONDS = 2 * BEAT_SECONDS
_WORKERS_FOR_SUSPECTS = 8
_GRACE_SECONDS = 1  # for a cancelled call to end
_LONG_STEP_SECONDS = 0.5  # of one call's code without an `await`
_WARNING_SECONDS = 5  # of long steps in one worker, which is more than late imports take
_STARVED_SHARE = 0.05  # of the time counts even for a worker that gets no CPU, so that every call ends

AsyncService = Callable[[], Callable[[Any], Awaitable[Any]]]
"""A picklable factory of an async function. A worker calls it once, and then awaits that function on each item."""


class Clock:
    """One call's time limit. Time in a queue, behind a blocked event loop or waiting for a CPU does not count."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._pauses = seconds, 0
        self.restart()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock. It starts afresh when the last pause ends."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self.restart()

    def restart(self) -> None:
        self._left = self.seconds + _POLL_SECONDS  # the first poll counts time from before now

    def spend(self, seconds: float) -> bool:
        """Count time that has passed, and return whether the limit is reached."""
        if not self._pauses:
            self._left -= seconds
        return self._left <= 0


def is_async(function: Callable[..., Any]) -> bool:
    """Return whether a function, or an object's `__call__`, is defined with `async def`."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function in a worker without blocking the event loop. A sync one gets a thread of its own."""
    result = function(*args, **kwargs) if is_async(function) else await asyncio.to_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


class CoroutinePool:
    """A pool of `size` workers that each run many calls at once. They start when they are first needed.

    For a while there may be up to `size` more that finish their last calls, and a few that run suspects again.
    """

    def __init__(self, size: int) -> None:
        self.size, self.is_closed, self.has_warned = size, False, False
        self.serving: list[_Worker] = []
        self.draining: set[_Worker] = set()
        self.room_for_suspects = asyncio.Semaphore(_WORKERS_FOR_SUSPECTS)
        self._processes: list[WorkerProcess] = []
        self._lock = threading.Lock()  # between the loop, which starts processes, and the thread that closes the pool

    def describe(self, service: AsyncService) -> Any:
        """Load the service now, and return its `description` if it has one. Not for use on the background loop."""
        key = pickle.dumps(service)
        return on_loop(self._attempt(lambda worker: worker.load(key))).result()

    async def run(self, service: AsyncService, prepare: Callable[[], Any], clock: Clock) -> Any:
        """Return the service's result for the item that `prepare` makes, or a `Fault`. Await it on the background loop.

        If the worker is lost through another call, this one runs again, on a new item from `prepare`.
        """
        key = pickle.dumps(service)
        return await self._attempt(lambda worker: worker.run(key, prepare, clock))

    async def _attempt(self, work: Callable[["_Worker"], Awaitable[Any]]) -> Any:
        result: Any = _Again()
        while isinstance(result, _Again):
            if self.is_closed:
                raise PoolClosedError
            worker = result.worker or self._least_busy()
            with worker.in_use():
                result = await work(worker)
        return result

    def _least_busy(self) -> "_Worker":
        if len(self.serving) < self.size and all(worker.users for worker in self.serving):
            self.serving.append(_Worker(self))
        return min(self.serving, key=lambda worker: (worker.is_blocked, worker.users))

    def start_process(self, *descriptors: int) -> WorkerProcess:
        with self._lock:
            if self.is_closed:
                raise PoolClosedError
            process = WorkerProcess("moerl.isolation.coroutine_worker", *descriptors)
            self._processes = [*(other for other in self._processes if other.returncode is None), process]
            return process

    def warn_of_blocking(self) -> None:
        if not self.has_warned:
            self.has_warned = True
            log.warning(
                "An async tool, agent or reward blocks its event loop, so the other calls in its worker wait. Await "
                "slow work, as with asyncio.sleep, an async client or asyncio.to_thread, or write a plain `def`."
            )

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
        for process in self._processes:
            process.kill_group()
        for process in self._processes:
            process.wait()


@dataclass(frozen=True)
class _Again:
    """In place of a result: the call is to run again, in `worker` if it is a suspect."""

    worker: "_Worker | None" = None


@dataclass(frozen=True)
class _Call:
    clock: Clock
    result: asyncio.Future[Any]


class _Worker:
    """The pool's handle on one worker process, which keeps its calls' time. It lives on the background loop."""

    def __init__(self, pool: CoroutinePool, for_suspects: bool = False) -> None:
        self._pool, self._for_suspects = pool, for_suspects
        self.users = 0
        self._life: asyncio.Task[None] | None = None
        self._started = asyncio.Event()
        self._ending: _Again | Exception | None = None  # once it has ended, the answer to whoever wants it to load
        self._descriptions: dict[bytes, Any] = {}
        self._loading: asyncio.Future[Any] | None = None
        self._loading_service = b""
        self._numbers = itertools.count(1)
        self._calls: dict[int, _Call] = {}
        self._cancelled: dict[int, float] = {}  # for each cancelled call that has not ended, the seconds since
        self._stalled = self._step = self._long_steps = self._load_seconds = 0.0

    @property
    def is_blocked(self) -> bool:
        return max(self._step, self._stalled) >= _LONG_STEP_SECONDS

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1

    async def load(self, service: bytes) -> Any:
        """Have the process load a pickled service if it has not yet, and return the service's description."""
        self._life = self._life or asyncio.create_task(self._live())
        await self._started.wait()
        while self._ending is None and service not in self._descriptions:
            if self._loading is None:
                self._loading, self._loading_service = asyncio.Future(), service
                self._load_seconds = 0
                self._channel.send(LOADING, service, None)
            await asyncio.shield(self._loading)
        answer = self._ending or self._descriptions[service]
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def run(self, service: bytes, prepare: Callable[[], Any], clock: Clock) -> Any:
        if isinstance(again := await self.load(service), _Again):
            return again
        number = next(self._numbers)
        self._channel.send(number, service, pickle.dumps(prepare()))
        clock.restart()
        self._calls[number] = _Call(clock, asyncio.Future())
        try:
            return await asyncio.shield(self._calls[number].result)
        finally:
            self._cancel(number)

    def _cancel(self, number: int) -> None:
        if self._calls.pop(number, None):
            self._cancelled[number] = 0
            self._channel.send(number, None, None)

    async def _live(self) -> None:
        """Start the process, watch it until it is lost or no longer needed, and kill it."""
        async with self._pool.room_for_suspects if self._for_suspects else nullcontext():
            try:
                await self._start()
            except Exception as error:
                self._end(error)
                return
            listening = asyncio.create_task(self._listen())
            try:
                fault = await self._watch(listening)
            except Exception as error:  # no call may be left waiting
                self._end(error)
            else:
                self._settle(fault)
            listening.cancel()
            self._process.kill_group()
            self._channel.close()
            if not self._pool.is_closed:  # closing has waited for it, and Python may be exiting
                await asyncio.wrap_future(in_thread(self._process.wait))

    async def _start(self) -> None:
        end, child_end = socket.socketpair()
        self._channel = await Channel.open(end)
        try:
            with child_end, os.fdopen(os.memfd_create("pulse"), "rb") as memory:
                self._pulse = Pulse.at(memory.fileno())
                self._process = self._pool.start_process(child_end.fileno(), memory.fileno())
        except Exception:
            self._channel.close()
            raise
        self._started.set()

    async def _listen(self) -> None:
        while message := await self._channel.receive():
            number, data = message
            try:
                reply = pickle.loads(data)
            except Exception as error:
                reply = Fault.of_error(error)
            if number == LOADING:
                self._descriptions[self._loading_service] = reply
                self._stop_loading()
            elif number in self._calls:
                self._calls.pop(number).result.set_result(reply)
            else:
                del self._cancelled[number]

    def _stop_loading(self) -> None:
        if self._loading is not None:
            self._loading.set_result(None)
            self._loading = None

    async def _watch(self, listening: asyncio.Task[None]) -> Fault | None:
        """Keep the calls' time until the worker must go. Returns a fault if one of them may be the cause."""
        before, cpu_before = Pulse(), 0.0
        while not self._pool.is_closed and (self.users or self in self._pool.serving):
            await asyncio.sleep(_POLL_SECONDS)
            if self._process.poll() is not None:
                await asyncio.wait([listening], timeout=_GRACE_SECONDS)  # for its last results
                return Fault.of_exit(self._process.returncode)
            now, cpu = Pulse.from_buffer_copy(self._pulse), _cpu_seconds(self._process.pid)
            # A poll counts for no more than it should take, so a busy collector times nothing out either.
            free = min(_POLL_SECONDS, (now.loop_beats - before.loop_beats) * BEAT_SECONDS)
            alive = min(_POLL_SECONDS, (now.thread_beats - before.thread_beats) * BEAT_SECONDS)
            frozen = min(_POLL_SECONDS, max(cpu - cpu_before, _STARVED_SHARE * _POLL_SECONDS))
            if free or now.running != before.running:
                self._stalled = self._step = 0
            before, cpu_before = now, cpu
            if now.running == LOADING or not now.loop_beats:
                self._load_seconds += _POLL_SECONDS
                if self._load_seconds > LOAD_SECONDS:
                    return Fault(f"it took more than {LOAD_SECONDS} seconds")
            elif free:
                self._spend([*self._calls, *self._cancelled], free)
                self._retire_if_stuck()
            elif alive and (now.running in self._calls or now.running in self._cancelled):
                if self._is_blocked_for_good(now.running, alive):
                    return None
            elif self.users or self._cancelled:
                self._stalled += alive or frozen
                limit = max((call.clock.seconds for call in self._calls.values()), default=LOAD_SECONDS)
                if self._stalled > limit:
                    return Fault.of_timeout(limit)
        return None

    def _spend(self, numbers: list[int], seconds: float) -> None:
        """Count time for these calls, and give up those that have none left."""
        usable = seconds * max(1 - self._pulse.starved, _STARVED_SHARE)
        for number in numbers:
            if number in self._cancelled:
                self._cancelled[number] += seconds
            elif (call := self._calls[number]).clock.spend(usable):
                call.result.set_result(Fault.of_timeout(call.clock.seconds))
                self._cancel(number)

    def _retire_if_stuck(self) -> None:
        """Take no more calls if a cancelled one does not end: only killing the process stops it."""
        pool, is_stuck = self._pool, any(seconds > _GRACE_SECONDS for seconds in self._cancelled.values())
        if is_stuck and self in pool.serving and len(pool.draining) < pool.size:
            pool.serving.remove(self)
            pool.draining.add(self)

    def _is_blocked_for_good(self, number: int, seconds: float) -> bool:
        """Count time for the call that holds the event loop, and return whether it is past waiting for."""
        self._step += seconds
        self._long_steps += seconds if self._step >= _LONG_STEP_SECONDS else 0
        self._spend([number], seconds)
        is_lost = min(self._step, self._cancelled.get(number, 0)) > _GRACE_SECONDS
        if is_lost or self._long_steps > _WARNING_SECONDS:
            self._pool.warn_of_blocking()
        return is_lost

    def _settle(self, fault: Fault | None) -> None:
        """Answer the calls of a worker that has to go. `fault` is for the one that caused that, if it is known."""
        if fault is None or self._pool.is_closed:
            self._end(_Again())
        elif self._loading is not None and not (self._calls or self._cancelled):
            self._end(fault.while_loading())
        else:
            ran_other_code = self._cancelled or self._loading or self._pulse.running not in (0, *self._calls)
            if len(self._calls) == 1 and not ran_other_code:
                self._calls.popitem()[1].result.set_result(fault)
            elif self._calls:
                self._split_suspects(fault)
            self._end(_Again())

    def _split_suspects(self, fault: Fault) -> None:
        """Send the call that the loop was running to a worker of its own, and each half of the others to another."""
        if not self._for_suspects:
            log.warning(
                f"A worker was lost, so its {len(self._calls)} calls run again to find the cause: {fault.cause}."
            )
        likeliest = [self._calls.pop(self._pulse.running)] if self._pulse.running in self._calls else []
        others, self._calls = list(self._calls.values()), {}
        for group in (likeliest, others[::2], others[1::2]):
            again = _Again(_Worker(self._pool, for_suspects=True))
            for call in group:
                call.result.set_result(again)

    def _end(self, ending: _Again | Exception) -> None:
        """Leave the pool, and release whoever still waits."""
        self._ending = ending
        if self in self._pool.serving:
            self._pool.serving.remove(self)
        self._pool.draining.discard(self)
        self._started.set()
        self._stop_loading()
        while self._calls:
            result = self._calls.popitem()[1].result
            result.set_exception(ending) if isinstance(ending, Exception) else result.set_result(ending)


def _cpu_seconds(pid: int) -> float:
    """Return the CPU time that a process has used, or 0 if it has just gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return 0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
