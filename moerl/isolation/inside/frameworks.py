"""A runner of tests that were written for unittest or pytest, and a stand-in for the common part of pytest."""

import inspect
import io
import itertools
import math
import re
import sys
from collections import namedtuple
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from types import ModuleType, SimpleNamespace
from typing import Any

from . import FAILED, UNUSABLE
from .remote import exit_with

_Output = namedtuple("_Output", "out err")


def install() -> None:
    """Make `import pytest` give the stand-in."""
    pytest = sys.modules["pytest"] = ModuleType("pytest")
    vars(pytest).update(approx=_Approximately, raises=_raises, fixture=_fixture, fail=_fail, mark=_Marks())
    vars(pytest).update(main=lambda *_, **__: 0, param=lambda *values, **_: values if len(values) > 1 else values[0])
    vars(pytest)["__getattr__"] = _unsupported


def is_test_case(kind: Any) -> bool:
    """Whether a class is a `unittest.TestCase`."""
    return "unittest" in sys.modules and issubclass(kind, sys.modules["unittest"].TestCase)


def is_fixture(function: Any) -> bool:
    return hasattr(function, "is_fixture")


def run_class(kind: Any, names: dict[str, Any]) -> None:
    """Run the tests of a unittest or pytest class. `names` holds the fixtures."""
    if is_test_case(kind):
        unittest = sys.modules["unittest"]
        result = unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(unittest.TestResult())
        if not result.wasSuccessful():
            _fail()
        return
    for method in (name for name in dir(kind) if name.startswith("test")):
        case = kind()
        for name in ("setUp", "setup_method"):
            if set_up := getattr(case, name, None):
                arguments = [getattr(case, method)] if inspect.signature(set_up).parameters else []
                set_up(*arguments)
        run_function(getattr(case, method), names | {name: getattr(case, name) for name in dir(kind)})


def run_function(test: Any, names: dict[str, Any]) -> None:
    """Run a test once for each combination of its parameters. `names` holds the fixtures."""
    if getattr(test, "is_skipped", False):
        return
    for combination in itertools.product(*getattr(test, "parameters", ())):
        given = {name: value for part in combination for name, value in part.items()}
        with ExitStack() as stack:
            for name, value in names.items():
                if inspect.isroutine(value) and getattr(value, "is_automatic", False):
                    given[name] = _fixture_value(name, given, names, stack)
            test(**_arguments(test, given, names, stack))


def _arguments(function: Any, given: dict[str, Any], names: dict[str, Any], stack: ExitStack) -> dict[str, Any]:
    """The arguments that a test or a fixture needs. Fixtures that are set up for it are added to `given`."""
    parameters = inspect.signature(function).parameters.values()
    wanted = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    for name in wanted:
        if name not in given:
            given[name] = _fixture_value(name, given, names, stack)
    return {name: given[name] for name in wanted}


def _fixture_value(name: str, given: dict[str, Any], names: dict[str, Any], stack: ExitStack) -> Any:
    if name in ("capsys", "capfd"):
        printed = stack.enter_context(redirect_stdout(io.StringIO()))

        def take() -> _Output:
            text = printed.getvalue()
            printed.seek(0)
            printed.truncate()
            return _Output(text, "")

        return SimpleNamespace(readouterr=take)
    if name == "candidate" and name in names:
        return names[name]
    if not is_fixture(fixture := names.get(name)):
        exit_with(UNUSABLE, f"they need the fixture '{name}', which the sandbox does not have")
    assert fixture is not None
    arguments = _arguments(fixture, given, names, stack)
    if inspect.isgeneratorfunction(fixture):
        return stack.enter_context(contextmanager(fixture)(**arguments))
    return fixture(**arguments)


def _fixture(function: Any = None, autouse: bool = False, **options: Any) -> Any:
    if "params" in options:
        _unsupported("fixture(params=...)")
    if function is None:
        return lambda decorated: _fixture(decorated, autouse)
    function.is_fixture, function.is_automatic = True, autouse
    return function


class _Marks:
    """The stand-in for `pytest.mark`."""

    def parametrize(self, names: Any, rows: Any, **_: Any) -> Callable[[Any], Any]:
        keys = re.findall(r"\w+", names) if isinstance(names, str) else list(names)
        is_bare = isinstance(names, str) and len(keys) == 1
        cases = [dict(zip(keys, [row] if is_bare else row, strict=True)) for row in rows]

        def decorate(test: Any) -> Any:
            test.parameters = [*getattr(test, "parameters", ()), cases]
            return test

        return decorate

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Any other mark, with or without arguments. Only those that skip a test have an effect."""

        def mark(*arguments: Any, **_: Any) -> Any:
            if len(arguments) == 1 and inspect.isfunction(arguments[0]):
                if name in ("skip", "skipif", "xfail"):
                    vars(arguments[0])["is_skipped"] = True
                return arguments[0]
            return (lambda test: test) if name == "skipif" and not any(arguments) else mark

        return mark


class _Approximately:
    """The stand-in for `pytest.approx`."""

    __array_ufunc__ = None  # so that NumPy leaves the comparison to this

    def __init__(self, expected: Any, rel: float | None = None, abs: float | None = None) -> None:
        self._expected, self._absolute = expected, 1e-12 if abs is None else abs
        default_relative = 1e-6 if abs is None else 0.0
        self._relative = default_relative if rel is None else rel

    def __eq__(self, actual: Any) -> bool:
        return self._is_near(actual, self._expected)

    def _is_near(self, actual: Any, expected: Any) -> bool:
        actual, expected = (side.tolist() if type(side).__module__ == "numpy" else side for side in (actual, expected))
        if isinstance(expected, dict):
            has_keys = isinstance(actual, dict) and actual.keys() == expected.keys()
            return has_keys and all(self._is_near(actual[key], expected[key]) for key in expected)
        if isinstance(expected, list | tuple):
            has_length = isinstance(actual, list | tuple) and len(actual) == len(expected)
            return has_length and all(map(self._is_near, actual, expected))
        if not all(isinstance(side, int | float | complex) for side in (actual, expected)) or math.isinf(abs(expected)):
            return bool(actual == expected)
        return abs(actual - expected) <= max(self._relative * abs(expected), self._absolute)


@contextmanager
def _raises(kind: Any, match: str = "") -> Iterator[SimpleNamespace]:
    caught = SimpleNamespace()
    try:
        yield caught
    except kind as error:
        caught.value, caught.type = error, type(error)
        if not re.search(match, str(error)):
            _fail()
    else:
        _fail()


def _fail(*_: Any, **__: Any) -> None:
    exit_with(FAILED)


def _unsupported(name: str) -> None:
    if name.startswith("_"):
        raise AttributeError(name)
    exit_with(UNUSABLE, f"they use pytest.{name}, which the sandbox does not have")
