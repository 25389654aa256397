"""The response's side of a test by asserts: it runs the program, and then does what the judge asks."""

import builtins
import dataclasses
import io
import operator
import sys
from typing import Any

from .calls import find_function
from .remote import Channel, Exchange, fields_of
from .start import run_program


class _Program:
    def __init__(self, defined: dict[str, Any]) -> None:
        self.defined = defined
        self.held: dict[int, Any] = {}
        """The objects that the judge knows by number."""
        self.record_classes: dict[str, type] = {}

    def act(self, action: str, *arguments: Any) -> Any:
        match action:
            case "name":
                if arguments[0] not in self.defined:
                    raise NameError(arguments[0])
                return self.defined[arguments[0]]
            case "entry_point":
                return find_function(self.defined, *arguments)
            case "call":
                function, args, kwargs = arguments
                return function(*args, **kwargs)
            case "compared":
                return _compared(*arguments)
        return (getattr(operator, action, None) or getattr(builtins, action))(*arguments)


class _Answer(Exchange):
    def __init__(self, program: _Program, records: list[str]) -> None:
        super().__init__()
        self._program, self._records = program, records

    def is_record(self, value: Any) -> bool:
        return type(value).__name__ in self._records

    def record_class(self, name: str) -> type:
        program = self._program
        known = program.defined.get(name, getattr(builtins, name, None))
        return known if isinstance(known, type) else program.record_classes.setdefault(name, type(name, (), {}))

    def encode_other(self, value: Any) -> list[Any]:
        self._program.held[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = value.__name__ if value.__module__ == "builtins" else self.error_class(value.__bases__)
            return ["error", id(value), value.__name__, base]
        return ["held", id(value)]

    def error_class(self, candidates: tuple[type, ...]) -> Any:
        """The first that is an exception: a built-in one by its name."""
        kind = next(base for base in candidates if issubclass(base, Exception))
        return kind.__name__ if kind.__module__ == "builtins" else self.encode_other(kind)

    def decode_other(self, kind: str, parts: list[Any]) -> Any:
        return self._program.held[parts[0]]


def main(order: dict[str, Any]) -> None:
    channel = Channel()
    program = _Program(run_program(order, "solution"))
    while True:
        records, question = channel.receive()
        answer = _Answer(program, records)
        action, *arguments = answer.unpack(question)
        sys.stdout = printed = io.StringIO()
        try:
            raised, result = None, program.act(action, *arguments)
        except Exception as error:
            kind = type(error)
            raised, result = kind.__name__ if kind.__module__ == "builtins" else kind, error.args
        channel.send(answer.pack((raised, result, printed.getvalue())))


def _compared(value: Any) -> tuple[type, dict[str, Any]] | None:
    """The class and the fields by which the judge may compare it. None if its class leaves equality to identity."""
    if type(value).__eq__ is object.__eq__:
        return None
    if dataclasses.is_dataclass(value):
        return type(value), {part.name: getattr(value, part.name) for part in dataclasses.fields(value) if part.compare}
    return type(value), fields_of(value)
