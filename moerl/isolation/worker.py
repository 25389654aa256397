"""What a `WorkerPool` starts: `python -m moerl.isolation.worker DESCRIPTOR`."""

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
from moerl.isolation.pool import Budget, Fault, OnBudget

_PR_SET_PDEATHSIG = 1


def serve(channel: Connection) -> None:
    services: dict[bytes, Callable[[Any], Any]] = {}
    Budget.on_slow_call = lambda: channel.send(OnBudget())
    while True:
        key, items = channel.recv()
        if items is None:
            try:
                services[key] = pickle.loads(key)()
                channel.send(getattr(services[key], "description", None))
            except InputError as error:
                channel.send(error)
        for item in items or ():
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
        serve(Connection(int(sys.argv[1])))
