"""The solution as the judge sees it. Whatever it sends is data, and no code of its own decides a comparison."""

import builtins
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from . import FAILED, UNUSABLE
from .wire import Channel, Exchange, has_public_methods


def end(verdict: int, reason: str = "") -> NoReturn:
    """At once, so that no `except` in the tests can swallow it."""
    print(reason, file=sys.__stderr__, flush=True)
    os._exit(verdict)


class Solution:
    def __init__(self, record_classes: Callable[[], dict[str, type]], expects_a_stop: Callable[[], bool]) -> None:
        self._channel, self._record_classes, self._expects_a_stop = Channel(), record_classes, expects_a_stop
        self.known: dict[int, Any] = {}
        """Its objects and exception classes, by number."""
        self.uses = 0

    def ask(self, action: str, *arguments: Any) -> Any:
        exchange = _Question(self, self._record_classes())
        question = exchange.pack((action, *arguments))
        try:
            self._channel.send([list(exchange.records), question])
            raised, result, printed = exchange.unpack(self._channel.receive())
            sys.stdout.write(printed)
            if raised is not None:
                kind = _error_class(raised)
                error = kind.__new__(kind)
                error.args = result
        except BaseException:
            end(FAILED)
        self.uses += action not in ("name", "entry_point")
        if raised is None:
            return result
        if isinstance(error, StopIteration | StopAsyncIteration) and action != "next" and not self._expects_a_stop():
            raise RuntimeError("the program raised StopIteration")  # it would end the tests' own `map` or `zip` early
        raise error


class _Question(Exchange):
    def __init__(self, solution: Solution, records: dict[str, type]) -> None:
        super().__init__()
        self._solution, self.records = solution, records

    def is_record(self, value: Any) -> bool:
        kind = type(value)
        if kind.__module__ == "__main__" and is_plain_class(kind):  # perhaps defined within a test
            self.records[kind.__name__] = kind
        return self.records.get(kind.__name__) is kind

    def record_class(self, name: str) -> type:
        return self.records[name]

    def encode_other(self, value: Any) -> list[Any]:
        if isinstance(value, Remote):
            return ["held", value._number]
        if any(value is known for known in self._solution.known.values()):  # it returned an exception's class
            end(FAILED)
        end(UNUSABLE, f"they pass the solution a {type(value).__name__}, and only plain data can reach it")

    def decode_other(self, kind: str, parts: list[Any]) -> Any:
        known, number = self._solution.known, int(parts[0])
        if number not in known:
            # An exception class is always a new one, so that `except Its:` cannot catch a failing assert.
            is_error = kind == "error"
            known[number] = (
                type(parts[1], (_error_class(parts[2]),), {}) if is_error else Remote(self._solution, number)
            )
        return known[number]


def is_plain_class(kind: type) -> bool:
    """Whether its instances are only their fields, so that a copy without the class's code will do."""
    return all(base.__module__ == kind.__module__ for base in kind.__mro__[:-1]) and not has_public_methods(kind)


def _error_class(sent: Any) -> type[Exception]:
    kind = getattr(builtins, sent) if isinstance(sent, str) else sent
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        end(FAILED)
    return kind


def _forwarded(action: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._solution.ask(action, self, *arguments)


def _between_remotes(action: str) -> Callable[..., Any]:
    """An expected value is never the other operand: `result - 0.75` could be made 0."""
    return lambda self, other: self._solution.ask(action, self, other) if isinstance(other, Remote) else NotImplemented


class Remote:
    """An object that stayed with the solution. It equals no plain value."""

    _solution: Solution
    _number: int

    def __init__(self, solution: Solution, number: int) -> None:
        vars(self).update(_solution=solution, _number=number)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._solution.ask("call", self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in ("__name__", "__doc__"):
            raise AttributeError(name)
        return self._solution.ask("getattr", self, name)

    def __iter__(self) -> Any:
        return iter(self._solution.ask("list", self))

    def __enter__(self) -> Any:
        return self._solution.ask("getattr", self, "__enter__")()

    def __exit__(self, *_: object) -> None:
        """It is told of no exception, and so can swallow none."""
        self._solution.ask("getattr", self, "__exit__")(None, None, None)

    def __eq__(self, other: object) -> bool:
        """Two of its objects, such as dataclasses, are compared here, field by field."""
        if self is other or not isinstance(other, Remote):
            return self is other
        ours, theirs = (self._solution.ask("compared", side) for side in (self, other))
        return type(ours) is type(theirs) is tuple and ours[0] is theirs[0] and bool(ours[1]) and ours[1] == theirs[1]

    def __hash__(self) -> int:
        return 0

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, Remote) and self._solution.ask("isinstance", value, self)

    __setattr__, __setitem__, __getitem__ = map(_forwarded, ("setattr", "setitem", "getitem"))
    __next__, __len__, __bool__, __str__, __repr__ = map(_forwarded, ("next", "len", "bool", "str", "repr"))
    __add__, __sub__, __mul__, __truediv__ = map(_between_remotes, ("add", "sub", "mul", "truediv"))
    __lt__, __le__ = map(_between_remotes, ("lt", "le"))
