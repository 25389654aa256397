"""The protocol between the judge and the solution, and the solution as the judge sees it.

Values pass as JSON, from which only the kinds named here can be built. So whatever the solution sends is data, and no
code of its own decides a comparison. A "record" is an instance of one of the judge's classes.
"""

import builtins
import json
import os
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import IO, Any, NamedTuple, NoReturn

from . import FAILED, UNUSABLE

_ATOMS = (type(None), bool, int, float, str)
# Subclasses come before their bases.
_MUTABLE: dict[str, Any] = {kind.__name__: kind for kind in (list, set, deque, Counter, OrderedDict, defaultdict, dict)}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (list, set, dict, int, float, str)}
# A type, the parts that a value is taken into, and what builds it from them.
_VALUES: list[tuple[type, Callable[[Any], Any], Callable[..., Any]]] = [
    (tuple, list, lambda *parts: parts),
    (frozenset, list, lambda *parts: frozenset(parts)),
    (type({}.keys()), list, lambda *parts: dict.fromkeys(parts).keys()),
    (type({}.items()), list, lambda *parts: dict(parts).items()),
    (bytes, lambda value: [value.hex()], bytes.fromhex),
    (bytearray, lambda value: [value.hex()], bytearray.fromhex),
    (complex, lambda value: [value.real, value.imag], complex),
    (range, lambda value: [value.start, value.stop, value.step], range),
    (slice, lambda value: [value.start, value.stop, value.step], slice),
    (Decimal, lambda value: [str(value)], Decimal),
    (Fraction, lambda value: [value.numerator, value.denominator], Fraction),
    (timedelta, lambda value: [value.days, value.seconds, value.microseconds], timedelta),
    *((kind, lambda value: [value.isoformat()], kind.fromisoformat) for kind in (datetime, date, time)),
]
_BUILDERS = {kind.__name__: build for kind, _, build in _VALUES}


class Channel:
    """A channel of JSON lines to the other sandbox. It takes over stdin and stdout, which then lead nowhere."""

    def __init__(self) -> None:
        self._in: IO[str] = os.fdopen(os.dup(0), "r")
        self._out: IO[str] = os.fdopen(os.dup(1), "w")
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1):
            os.dup2(nothing, descriptor)

    def send(self, message: Any) -> None:
        print(json.dumps(message), file=self._out, flush=True)

    def receive(self) -> Any:
        return json.loads(self._in.readline())


class Exchange:
    """The encoding of one question and its reply. Each side says what its records are, and what becomes of the rest.

    Lists, dicts, sets and records are numbered within one exchange, and a reply describes all of them again. So cycles,
    shared parts, long linked lists and edits in place all survive.
    """

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def is_record(self, value: Any) -> bool:
        raise NotImplementedError

    def record_class(self, name: str) -> type:
        raise NotImplementedError

    def encode_other(self, value: Any) -> list[Any]:
        """Encode an object that is neither plain data nor a record."""
        raise NotImplementedError

    def decode_other(self, kind: str, parts: list[Any]) -> Any:
        raise NotImplementedError

    def pack(self, value: Any) -> list[Any]:
        """Encode a value as a message, with the contents of every numbered object."""
        body = self._encode(value)
        return [body, [self._describe(mutable) for mutable in self.objects]]  # the list grows as it is read

    def unpack(self, message: list[Any]) -> Any:
        """Decode a message, and refill the numbered objects in place."""
        body, descriptions = message
        for kind, detail, _ in descriptions[len(self.objects) :]:
            self._number(self._empty(kind, detail))
        pairs = zip(self.objects, descriptions, strict=True)
        for mutable, (*_, parts) in sorted(pairs, key=lambda pair: pair[1][0] != "record"):  # a set may hash records
            self._fill(mutable, list(map(self._decode, parts)))
        return self._decode(body)

    def _number(self, mutable: Any) -> int:
        if id(mutable) not in self._numbers:
            self._numbers[id(mutable)] = len(self.objects)
            self.objects.append(mutable)
        return self._numbers[id(mutable)]

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if id(value) in self._numbers or self.is_record(value):
            return ["mutable", self._number(value)]
        if kind.__module__ == "solution" and _has_public_methods(kind):  # such as a cache that extends OrderedDict
            return self.encode_other(value)
        if issubclass(kind, list | set | deque | dict):
            return ["mutable", self._number(value)]
        if kind.__module__ == "numpy" and hasattr(value, "dtype") and not isinstance(value, type):
            plain = self._encode(value.tolist())
            return ["array", plain, value.dtype.str] if kind.__name__ == "ndarray" else plain
        if issubclass(kind, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", kind.__name__, " ".join(kind._fields), *map(self._encode, value)]
        for base, parts_of, _ in _VALUES:
            if issubclass(kind, base):
                return [base.__name__, *map(self._encode, parts_of(value))]
        if issubclass(kind, _ATOMS) and not hasattr(kind, "__members__"):  # an enum's member is known by its identity
            return value  # JSON keeps only the base type's value
        return self.encode_other(value)

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) in _ATOMS:
            return encoded
        kind, *parts = encoded
        if kind == "mutable":
            return self.objects[parts[0]]
        parts = list(map(self._decode, parts))
        if kind == "array":
            import numpy

            # A narrow float would round the expected value to itself in a comparison.
            return numpy.array(parts[0], parts[1] if numpy.dtype(parts[1]).kind in "biu" else None)
        if kind == "namedtuple":
            return namedtuple(parts[0], parts[1], rename=True)(*parts[2:])
        return _BUILDERS[kind](*parts) if kind in _BUILDERS else self.decode_other(kind, parts)

    def _describe(self, mutable: Any) -> list[Any]:
        kind = next((name for name, base in _MUTABLE.items() if isinstance(mutable, base)), "record")
        detail, parts = None, mutable
        if kind == "record":
            detail, parts = type(mutable).__name__, fields_of(mutable)
        elif kind == "defaultdict":
            detail = getattr(mutable.default_factory, "__name__", None)
        if isinstance(parts, dict):
            parts = [part for pair in parts.items() for part in pair]
        return [kind, detail, list(map(self._encode, parts))]

    def _empty(self, kind: str, detail: Any) -> Any:
        if kind == "record":
            return object.__new__(self.record_class(detail))
        return defaultdict(_FACTORIES.get(detail)) if kind == "defaultdict" else _MUTABLE[kind]()

    def _fill(self, mutable: Any, parts: list[Any]) -> None:
        if isinstance(mutable, list | deque):
            mutable.clear()
            mutable.extend(parts)
        elif isinstance(mutable, set):
            mutable.clear()
            mutable.update(parts)
        elif isinstance(mutable, dict):
            mutable.clear()
            for key, value in zip(parts[::2], parts[1::2], strict=True):
                mutable[key] = value
        else:
            for name, value in zip(parts[::2], parts[1::2], strict=True):
                hides_method = callable(getattr(type(mutable), name, None))
                if not hides_method and not name.startswith("__"):
                    object.__setattr__(mutable, name, value)


class Answer(NamedTuple):
    """An action that the solution has performed, with the messages that passed."""

    action: str
    arguments: tuple[Any, ...]
    result: Any
    exchange: "Question"
    question: list[Any]
    reply: list[Any]


class SolutionClient:
    """The judge's connection to the solution's sandbox."""

    def __init__(self, record_classes: Callable[[], dict[str, type]], expects_a_stop: Callable[[], bool]) -> None:
        self._channel, self._record_classes, self._expects_a_stop = Channel(), record_classes, expects_a_stop
        self.known: dict[int, Any] = {}
        """The solution's objects and exception classes, by number."""
        self.uses = 0
        """How often the tests have used the solution, other than to look up a name."""
        self.on_reply: Callable[[Answer], None] = lambda _: None
        """What is told of each reply, even of an error."""
        self.on_result: Callable[[Answer], None] = lambda _: None
        """What is told of each action that succeeded."""

    def ask(self, action: str, *arguments: Any) -> Any:
        """Have the solution perform an action, and return or raise what it did. A garbled reply fails the solution."""
        answer, error, printed = self._exchange(action, arguments)
        try:
            sys.stdout.write(printed)
            self.on_reply(answer)
            if error is None:
                self.on_result(answer)
        except BaseException:
            exit_with(FAILED)
        if action not in ("name", "entry_point"):
            self.uses += 1
        if error is None:
            return answer.result
        if isinstance(error, StopIteration | StopAsyncIteration) and action != "next" and not self._expects_a_stop():
            raise RuntimeError("the program raised StopIteration")  # it would end the tests' own `map` or `zip` early
        raise error

    def ask_aside(self, action: str, *arguments: Any) -> Any:
        """Ask a question of the judge's own, which is no use by the tests, and of which they see no output."""
        answer, error, _ = self._exchange(action, arguments)
        if error is not None:
            raise error
        return answer.result

    def _exchange(self, action: str, arguments: tuple[Any, ...]) -> tuple[Answer, Exception | None, str]:
        """Send a question, and return the answer, the error that the solution raised, and what it printed."""
        exchange, error = Question(self, self._record_classes()), None
        question = exchange.pack((action, *arguments))
        try:
            self._channel.send([list(exchange.records), question])
            raised, result, printed = exchange.unpack(reply := self._channel.receive())
            if raised is not None:
                kind = _error_class(raised)
                error = kind.__new__(kind)
                error.args = result
        except BaseException:
            exit_with(FAILED)
        return Answer(action, arguments, result, exchange, question, reply), error, printed


def _forwarded(action: str) -> Callable[..., Any]:
    """A method of `Remote` that has the solution perform `action`."""
    return lambda self, *arguments: self._solution.ask(action, self, *arguments)


def _between_remotes(action: str) -> Callable[..., Any]:
    """An operator of `Remote` that never takes an expected value as operand: `result - 0.75` could be made 0."""
    return lambda self, other: self._solution.ask(action, self, other) if isinstance(other, Remote) else NotImplemented


class Remote:
    """An object that stayed with the solution. It equals no plain value."""

    _solution: SolutionClient
    _number: int

    def __init__(self, solution: SolutionClient, number: int) -> None:
        vars(self).update(_solution=solution, _number=number)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._solution.ask("call", self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return self._solution.ask("getattr", self, name)

    @property
    def __doc__(self) -> Any:  # type: ignore[override]  # or this class's docstring would answer
        return self._solution.ask("getattr", self, "__doc__")

    def __iter__(self) -> Any:
        return iter(self._solution.ask("list", self))

    def __enter__(self) -> Any:
        return self._solution.ask("getattr", self, "__enter__")()

    def __exit__(self, *_: object) -> None:
        """Leave the context. The solution is told of no exception, and so can swallow none."""
        self._solution.ask("getattr", self, "__exit__")(None, None, None)

    def __eq__(self, other: object) -> bool:
        """Compare two of the solution's objects, such as dataclasses, here in the judge, field by field."""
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


def exit_with(verdict: int, reason: str = "") -> NoReturn:
    """Exit with a verdict at once, so that no `except` in the tests can swallow it."""
    print(reason, file=sys.__stderr__, flush=True)
    os._exit(verdict)


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes, whether in its dict or in slots."""
    state = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return (in_dict or {}) | (in_slots or {})


def is_plain_class(kind: type) -> bool:
    """Whether a class's instances are only their fields, so that a copy without the class's code will do."""
    return all(base.__module__ == kind.__module__ for base in kind.__mro__[:-1]) and not _has_public_methods(kind)


class Question(Exchange):
    """The judge's side of an exchange. An object that stays with the solution arrives as a `Remote`."""

    def __init__(self, solution: SolutionClient, records: dict[str, type]) -> None:
        super().__init__()
        self.solution, self.records = solution, records

    def is_record(self, value: Any) -> bool:
        kind = type(value)
        if "__edited__" in vars(kind):  # a copy that `inputs` made
            kind = kind.__mro__[1]
        if kind.__module__ == "__main__" and is_plain_class(kind):  # perhaps defined within a test
            self.records[kind.__name__] = kind
        return self.records.get(kind.__name__) is kind

    def record_class(self, name: str) -> type:
        return self.records[name]

    def encode_other(self, value: Any) -> list[Any]:
        if isinstance(value, Remote):
            return ["held", value._number]
        if any(value is known for known in self.solution.known.values()):  # it returned an exception's class
            exit_with(FAILED)
        exit_with(UNUSABLE, f"they pass the solution a {type(value).__name__}, and only plain data can reach it")

    def decode_other(self, kind: str, parts: list[Any]) -> Any:
        known, number = self.solution.known, int(parts[0])
        if number in known:
            return known[number]
        if kind == "error":  # always a new class, so that an `except` for it cannot catch a failing assert
            known[number] = type(parts[1], (_error_class(parts[2]),), {})
        else:
            known[number] = Remote(self.solution, number)
        return known[number]


def _has_public_methods(kind: type) -> bool:
    """Whether a class has public methods, other than those that it inherits from a library's class."""
    members = (vars(base) for base in kind.__mro__ if base.__module__ == kind.__module__)
    return any(not name.startswith("_") and callable(getattr(kind, name)) for names in members for name in names)


def _error_class(sent: Any) -> type[Exception]:
    kind = getattr(builtins, sent) if isinstance(sent, str) else sent
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        exit_with(FAILED)
    return kind
