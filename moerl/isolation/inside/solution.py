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


def main(request: dict[str, Any]) -> None:
    """Run the program, and then answer the judge's questions until the process is killed."""
    channel = Channel()
    program = _Program(run_program(request, "solution"))
    while True:
        records, question = channel.receive()
        reply = _Reply(program, records)
        action, *arguments = reply.unpack(question)
        sys.stdout = printed = io.StringIO()
        try:
            raised, result = None, program.act(action, *arguments)
        except Exception as error:
            kind = type(error)
            raised = kind.__name__ if kind.__module__ == "builtins" else kind
            result = error.args
        channel.send(reply.pack((raised, result, printed.getvalue())))


class _Program:
    """The response's program after it has run: the names that it defined, and the objects it has handed out."""

    def __init__(self, defined: dict[str, Any]) -> None:
        self.defined = defined
        self.held: dict[int, Any] = {}
        """The objects that the judge knows by number."""
        self.record_classes: dict[str, type] = {}

    def act(self, action: str, *arguments: Any) -> Any:
        """Do what the judge asks. Any other action names a function of `operator` or a built-in."""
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
            case "has":
                return hasattr(type(arguments[0]), arguments[1])
        return (getattr(operator, action, None) or getattr(builtins, action))(*arguments)


class _Reply(Exchange):
    """The solution's side of an exchange. An object that is not plain data stays here, and goes as a number."""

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
            base = value.__name__ if value.__module__ == "builtins" else self._error_base(value.__bases__)
            return ["error", id(value), value.__name__, base]
        return ["held", id(value)]

    def _error_base(self, candidates: tuple[type, ...]) -> Any:
        """Encode the first of `candidates` that is an exception class. A built-in one goes by its name."""
        kind = next(base for base in candidates if issubclass(base, Exception))
        return kind.__name__ if kind.__module__ == "builtins" else self.encode_other(kind)

    def decode_other(self, kind: str, parts: list[Any]) -> Any:
        return self._program.held[parts[0]]


def _compared(value: Any) -> tuple[type, dict[str, Any]] | None:
    """The class and the fields by which the judge may compare a value. None if its equality is identity."""
    if type(value).__eq__ is object.__eq__:
        return None
    if dataclasses.is_dataclass(value):
        return type(value), {part.name: getattr(value, part.name) for part in dataclasses.fields(value) if part.compare}
    return type(value), fields_of(value)
