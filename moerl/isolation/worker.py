"""The process of a `WorkerPool`'s worker: `python -m moerl.isolation.worker DESCRIPTOR`."""

import ctypes
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from moerl.config.redaction import redact, redact_output
from moerl.config.user_code import describe_crash
from moerl.errors import InputError, MoerlError
from moerl.isolation.pool import Budget, BudgetNotice, Fault

_PR_SET_PDEATHSIG = 1


def _serve(channel: Connection) -> None:
    """Answer the pool's messages. One without items loads a service, and one with items calls it on each."""
    services: dict[bytes, Callable[[Any], Any]] = {}
    Budget.on_slow_call = lambda: channel.send(BudgetNotice())
    while True:
        key, items = channel.recv()
        if items is None:
            try:
                services[key] = pickle.loads(key)()
                channel.send(getattr(services[key], "description", None))
            except InputError as error:
                channel.send(error)
            continue
        for item in items:
            try:
                channel.send(services[key](item))
            except MoerlError as error:
                channel.send(Fault(redact(str(error))))
            except (Exception, SystemExit) as error:
                channel.send(Fault(f"it raised an exception:\n{describe_crash(error)}"))


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a hung call would never notice its parent's end
    redact_output()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
