"""Running work beside the calling thread, on daemon threads, so that a stuck call never keeps a failed job alive."""

import asyncio
import functools
import resource
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

_POLL_SECONDS = 0.25
_OPEN_FILES = 65536
_loop_lock = threading.Lock()
_Watch = tuple[asyncio.Task[None], set[asyncio.Future[Exception]]]
_watches: dict[tuple[asyncio.AbstractEventLoop, Callable[[], None]], _Watch] = {}
"""For each interrupt, the one task that polls it, and a future for each wait that it can end."""


def in_thread[T](work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Call `work` on a new thread, and return its future.

    The thread lets go of the work before it answers: one that frees a tensor as Python exits aborts the process.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    pending = [functools.partial(work, *arguments)]

    def run() -> None:
        try:
            future.set_result(pending.pop()())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def on_loop[T](work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on this process's one background event loop. Coroutines start in the order of the calls."""
    with _loop_lock:
        return asyncio.run_coroutine_threadsafe(work, _loop())


async def interruptible[T](work: Awaitable[T], interrupt: Callable[[], None]) -> T:
    """Await `work`, calling `interrupt` first and then often. An error that it raises cancels the work.

    Waits with the same `interrupt` share one poll, so its cost does not grow with their number.
    """
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
    if (loop, interrupt) not in _watches:
        _watches[loop, interrupt] = loop.create_task(_poll(interrupt)), set()
    waits, interrupted = _watches[loop, interrupt][1], loop.create_future()
    waits.add(interrupted)
    try:
        interrupt()
        await asyncio.wait([task, interrupted], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise interrupted.result()
    finally:
        waits.remove(interrupted)
        task.cancel()


async def _poll(interrupt: Callable[[], None]) -> None:
    """Call `interrupt` for as long as any wait depends on it, and hand each of them what it raises."""
    key = asyncio.get_running_loop(), interrupt
    waits = _watches[key][1]
    try:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not waits:
                return
            interrupt()
    except Exception as error:
        for interrupted in waits:
            interrupted.set_result(error)
    finally:
        del _watches[key]


def raise_open_file_limit() -> None:
    """Let this process hold connections for thousands of coroutines. The usual limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    in_thread(loop.run_forever)
    return loop
