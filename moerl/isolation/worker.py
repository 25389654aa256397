"""The process of a `WorkerPool`'s worker: `python -m moerl.isolation.worker DESCRIPTOR`."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from moerl.errors import InputError
from moerl.isolation.pool import Budget, BudgetNotice
from moerl.isolation.process import Fault, become_worker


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
            except (Exception, SystemExit) as error:
                channel.send(Fault.of_error(error))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve(Connection(become_worker()[0]))
