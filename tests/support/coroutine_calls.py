"""A service for the coroutine pool's tests. An item is the name of one of these functions, and its arguments."""

import asyncio
import ctypes
import os
import re
import resource
import signal
import ssl
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from moerl.errors import InputError
from moerl.isolation.coroutines import call


class Calls:
    description = "calls by name"

    def __init__(self):
        asyncio.run(asyncio.sleep(0))  # as a user's module may
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)

    async def __call__(self, item):
        name, *arguments = item
        return await call(globals()[name], *arguments)


def refuse():
    raise InputError("there is no such tool")


def die():
    os._exit(3)


def _arrive(folder, name):
    Path(folder, str(name)).write_text(str(os.getpid()))


def _arrivals(folder):
    return len(os.listdir(folder))  # noqa: PTH208 (hundreds of calls poll this)


async def meet(folder, name, count):
    """Return only once `count` calls have begun."""
    _arrive(folder, name)
    while _arrivals(folder) < count:
        await asyncio.sleep(0.1)
    return os.getpid()


def meet_in_thread(folder, name, count):
    _arrive(folder, name)
    while _arrivals(folder) < count:
        time.sleep(0.1)
    return os.getpid()


async def meet_through_to_thread(*arguments):
    return await asyncio.to_thread(meet_in_thread, *arguments)


def meet_through_coroutine(*arguments):
    return meet(*arguments)


async def pid():
    return os.getpid()


async def nap(seconds):
    await asyncio.sleep(seconds)
    return "rested"


async def block_then_nap(seconds):
    time.sleep(seconds)
    return await nap(0.1)


def compute_in_child(cpu_seconds):
    code = f"import time\nwhile time.process_time() < {cpu_seconds}: pass"
    return subprocess.run([sys.executable, "-S", "-c", code], check=False).returncode


async def never():
    await asyncio.Event().wait()


async def never_until_cancelled(folder):
    _arrive(folder, "begun")
    try:
        await never()
    finally:
        _arrive(folder, "cancelled")


async def swallow():
    while True:
        with suppress(asyncio.CancelledError):
            await never()


def hang_in_thread():
    time.sleep(3600)


def hang_with_child(folder):
    child = subprocess.Popen(["sleep", "3600"])
    Path(folder, "child").write_text(str(child.pid))
    child.wait()


async def fail():
    raise ValueError("401 for https://me:hunter2hunter2@judge.example")


async def leave():
    sys.exit(4)


async def leave_in_task():
    await asyncio.gather(leave(), nap(0))


def leave_in_thread():
    sys.exit(4)


async def cancel_itself():
    raise asyncio.CancelledError


async def unpicklable():
    return lambda: None


async def sleep_on_loop():
    time.sleep(3600)


async def spin_in_task():
    async def spin():
        while True:
            pass

    await asyncio.create_task(spin())


def hold_interpreter():
    time.sleep(0.2)
    re.fullmatch("(a+)+b", "a" * 60)


async def exit_on_loop():
    die()


def segfault_in_thread():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    time.sleep(0.2)
    ctypes.string_at(0)


async def settings():
    return os.environ["no_proxy"], os.environ["NO_PROXY"], resource.getrlimit(resource.RLIMIT_NOFILE)[0]


async def shake_hands(certificate, key):
    """Whether making a context parsed its certificates, and how it and one without them fare with a TLS server."""
    served = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    served.load_cert_chain(certificate, key)
    trusting = ssl.create_default_context(cafile=certificate)
    outcomes = [super(ssl.SSLContext, trusting).cert_store_stats()["x509"]]
    Path(certificate).unlink()
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", ssl=served) as server:
        for context in (trusting, ssl.create_default_context()):
            try:
                (await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=context))[1].close()
                outcomes.append("trusted")
            except ssl.SSLCertVerificationError:
                outcomes.append("refused")
    return outcomes
