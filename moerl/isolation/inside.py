"""All that runs inside a sandbox, which has the standard library and no moerl.

A `script` simply runs. To test a solution, two sandboxes talk over their standard streams: the `solution` holds the
response's code, and the `judge` holds the tests and gives the verdict as its exit status. Only plain data crosses, so
the solution sees no expected value and takes no part in any comparison.
"""

import ast
import builtins
import collections
import io
import json
import os
import pickle
import resource
import sys
import traceback
from typing import IO, Any, NoReturn

PASSED, FAILED, UNUSABLE = 40, 41, 42

_CHECKED = "_moerl_checked"
_ATOMS = (bool, int, float, complex, str, bytes)
_COLLECTIONS = (list, tuple, set, frozenset)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("builtins", "complex"):
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
        return complex

    def persistent_load(self, number: Any) -> "_Remote":
        return _Remote(int(number))


class _Held:
    def __init__(self, number: int) -> None:
        self.number = number


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return value.number if isinstance(value, _Held) else value._number if isinstance(value, _Remote) else None


def _plain(value: Any, otherwise: Any) -> Any:
    """Subclasses, such as a Counter, become the built-in type."""
    if value is None or type(value) in _ATOMS:
        return value
    if isinstance(value, dict):
        return {_plain(key, otherwise): _plain(own, otherwise) for key, own in value.items()}
    for kind in (*_ATOMS, *_COLLECTIONS):
        if isinstance(value, kind):
            return kind(value) if kind in _ATOMS else kind(_plain(own, otherwise) for own in value)  # type: ignore
    return [_plain(own, otherwise) for own in value] if isinstance(value, collections.deque) else otherwise(value)


class _Channel:
    def __init__(self) -> None:
        self._in: IO[bytes] = os.fdopen(os.dup(0), "rb")
        self._out: IO[bytes] = os.fdopen(os.dup(1), "wb")
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1):
            os.dup2(nothing, descriptor)

    def send(self, value: Any) -> None:
        buffer = io.BytesIO()
        _Pickler(buffer, 4).dump(value)
        self._out.write(buffer.tell().to_bytes(8) + buffer.getvalue())
        self._out.flush()

    def receive(self) -> Any:
        return _PlainUnpickler(io.BytesIO(self._in.read(int.from_bytes(self._in.read(8))))).load()


def _be_solution(order: dict[str, Any]) -> None:
    channel, names, held = _Channel(), {"__name__": "solution"}, []
    exec(order["code"], names)

    def hold(value: Any) -> _Held:
        held.append(value)
        return _Held(len(held) - 1)

    def fetch(value: Any) -> Any:
        return held[value._number]

    actions: dict[str, Any] = {
        "name": lambda name: eval(name, names),
        "call": lambda function, args, kwargs: function(*args, **kwargs),
        "item": lambda container, key: container[key],
        **{"getattr": getattr, "list": list, "len": len, "bool": bool, "next": next},
    }
    while True:
        action, arguments = _plain(channel.receive(), fetch)
        try:
            result = actions[action](*arguments)
            channel.send(_plain((None, result, arguments[1] if action == "call" else ()), hold))
        except Exception as error:
            channel.send((next(own.__name__ for own in type(error).__mro__ if own.__module__ == "builtins"), None, ()))


class _Remote:
    """An object that stayed with the solution. It equals nothing but itself."""

    channel: _Channel
    questions = 0

    def __init__(self, number: int) -> None:
        self._number = number

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _ask("call", self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _ask("getattr", self, name)

    def __getitem__(self, key: Any) -> Any:
        return _ask("item", self, key)

    def __iter__(self) -> Any:
        return iter(_ask("list", self))

    def __next__(self) -> Any:
        return _ask("next", self)

    def __len__(self) -> int:
        return _ask("len", self)

    def __bool__(self) -> bool:
        return _ask("bool", self)


def _end(verdict: int, reason: str = "") -> NoReturn:
    """At once, so that no `except` in the tests can swallow it."""
    print(reason, file=sys.stderr, flush=True)
    os._exit(verdict)


def _ask(action: str, *arguments: Any) -> Any:
    def refuse(value: Any) -> Any:
        if not isinstance(value, _Remote):
            _end(UNUSABLE, f"they pass the solution a {type(value).__name__}, and only plain data can reach it")
        return value

    message = action, _plain(arguments, refuse)
    try:
        _Remote.channel.send(message)
        raised, result, changed = _Remote.channel.receive()
        for own, now in zip(arguments[1] if changed else (), changed, strict=True):  # edits in place
            if isinstance(own, list):
                own[:] = now
            elif isinstance(own, dict | set):
                own.clear()
                own.update(now)
        kind = None if raised is None else getattr(builtins, raised)
        if kind is not None and not issubclass(kind, Exception):
            _end(FAILED)
    except BaseException:
        _end(FAILED)
    _Remote.questions += action != "name"
    if kind is not None:
        raise kind()
    return result


def _be_judge(order: dict[str, Any]) -> None:
    _Remote.channel, entry_point = _Channel(), order["entry_point"]
    tree = ast.parse(order["code"])
    nodes = list(ast.walk(tree))
    mentioned = {node.id for node in nodes if isinstance(node, ast.Name)}
    modules = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    checked: list[Any] = []

    def note(value: Any) -> Any:
        checked.append(value)
        return value

    for node in (node for node in nodes if isinstance(node, ast.Assert)):
        node.test = ast.Call(ast.Name(_CHECKED, ast.Load()), [node.test], [])
    # Built-ins and modules are the judge's own, or a solution could redefine `abs` or `math`.
    names: dict[str, Any] = {"__name__": "__main__", _CHECKED: note}
    names |= {name: __import__(name) for name in modules & sys.stdlib_module_names if name != entry_point}
    for name in sorted(mentioned - names.keys() - (set(dir(builtins)) - {entry_point})):
        try:
            names[name] = _ask("name", name)
        except NameError:
            continue  # the tests define it themselves, or will fail for lack of it
    theirs = dict(names)
    try:
        if entry_point:
            names["candidate"] = _candidate(entry_point)
        exec(compile(ast.fix_missing_locations(tree), "tests", "exec"), names)
        for node in tree.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in mentioned:
                _run_if_test(node, names)
    except ImportError:
        _end(UNUSABLE, traceback.format_exc(limit=0).strip() + "; the sandbox has only the standard library")
    except BaseException:
        _end(FAILED)
    if not _Remote.questions and not checked:
        _end(UNUSABLE, "none of their asserts ever runs")
    if not _Remote.questions and not any(names[name] is theirs[name] for name in mentioned & theirs.keys() - modules):
        _end(UNUSABLE, "they never use the solution")
    _end(PASSED)


def _candidate(entry_point: str) -> Any:
    try:
        return _ask("name", entry_point)
    except NameError:
        return _ask("name", f"Solution().{entry_point}")  # as LeetCode's problems ask


def _run_if_test(node: ast.FunctionDef | ast.ClassDef, names: dict[str, Any]) -> None:
    """For a definition that the tests themselves never use."""
    defined = names[node.name]
    if isinstance(node, ast.ClassDef):
        for method in (name for name in dir(defined) if name.startswith("test")):
            case = defined()
            for step in ("setUp", "setup_method", method):
                getattr(case, step, lambda: None)()
    elif node.name == "check":
        defined(names["candidate"])
    elif node.name.startswith("test") or (not node.args.args and ast.Assert in map(type, ast.walk(node))):
        defined()


def _be_script(order: dict[str, Any]) -> None:
    try:
        exec(compile(order["code"], "<code>", "exec"), {"__name__": "__main__"})
    except Exception as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        sys.exit(1)


if __name__ == "__main__":
    with os.fdopen(int(sys.argv.pop())) as _file:
        _order = json.load(_file)
    for _limit, _most in (
        (resource.RLIMIT_AS, _order["memory"]),
        (resource.RLIMIT_FSIZE, _order["output"]),
        (resource.RLIMIT_CPU, int(_order["seconds"]) + 2),  # in case whoever keeps the time is killed
        (resource.RLIMIT_NOFILE, 64),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(_limit, (_most, _most))
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # they come from `site`, which is off
    {"script": _be_script, "solution": _be_solution, "judge": _be_judge}[_order["role"]](_order)
