"""Running work beside the calling thread, on daemon threads, so that a stuck call never keeps a failed job alive."""

import asyncio
import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

_POLL_SECONDS = 0.25
_loop_lock = threading.Lock()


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
    """Await `work`, calling `interrupt` first and then often. An error that it raises cancels the work."""
    task = asyncio.ensure_future(work)
    try:
        while not task.done():
            interrupt()
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        return task.result()
    finally:
        task.cancel()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    in_thread(loop.run_forever)
    return loop
