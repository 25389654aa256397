"""How values pass between the judge and the solution: as JSON, from which only the kinds named here can be built.

Lists, dicts, sets and records are numbered within one exchange, and a reply describes all of them again. So cycles,
shared parts, long linked lists and edits in place all survive. A record is an instance of one of the judge's classes.
"""

import json
import os
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import IO, Any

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
    """Over the standard streams, which then lead nowhere."""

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
    """One question and its reply. Each side says what its records are, and what becomes of any other object."""

    def __init__(self) -> None:
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}

    def is_record(self, value: Any) -> bool:
        raise NotImplementedError

    def record_class(self, name: str) -> type:
        raise NotImplementedError

    def encode_other(self, value: Any) -> list[Any]:
        raise NotImplementedError

    def decode_other(self, kind: str, parts: list[Any]) -> Any:
        raise NotImplementedError

    def pack(self, value: Any) -> list[Any]:
        body = self._encode(value)
        return [body, [self._describe(mutable) for mutable in self._objects]]  # the list grows as it is read

    def unpack(self, message: list[Any]) -> Any:
        body, descriptions = message
        for kind, detail, _ in descriptions[len(self._objects) :]:
            self._number(self._empty(kind, detail))
        pairs = zip(self._objects, descriptions, strict=True)
        for mutable, (*_, parts) in sorted(pairs, key=lambda pair: pair[1][0] != "record"):  # a set may hash records
            self._fill(mutable, list(map(self._decode, parts)))
        return self._decode(body)

    def _number(self, mutable: Any) -> int:
        if id(mutable) not in self._numbers:
            self._numbers[id(mutable)] = len(self._objects)
            self._objects.append(mutable)
        return self._numbers[id(mutable)]

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if id(value) in self._numbers or self.is_record(value):
            return ["mutable", self._number(value)]
        if kind.__module__ == "solution" and has_public_methods(kind):  # such as a cache that extends OrderedDict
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
            return self._objects[parts[0]]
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
                if not callable(getattr(type(mutable), name, None)) and not name.startswith(
                    "__"
                ):  # no method is hidden
                    object.__setattr__(mutable, name, value)


def fields_of(value: Any) -> dict[str, Any]:
    """An object's attributes, whether in its dict or in slots."""
    state = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return (in_dict or {}) | (in_slots or {})


def has_public_methods(kind: type) -> bool:
    """Other than those that it inherits from a library's class."""
    members = (vars(base) for base in kind.__mro__ if base.__module__ == kind.__module__)
    return any(not name.startswith("_") and callable(getattr(kind, name)) for names in members for name in names)
