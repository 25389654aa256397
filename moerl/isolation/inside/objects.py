"""The guard against degenerate classes. The program answers for its own objects, so the judge cross-examines them.

An object must not contradict itself, as one does that has a length but no items. And an object that stands for an
expected value must depend on what the tests built it from, or any result would equal it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from . import FAILED
from .flow import Flow, Path, Stack
from .remote import Answer, Remote, SolutionClient, exit_with

_CHANGING = ("call", "setattr", "setitem", "next")
"""The actions after which an object may answer differently."""
_MOST_PROBED, _MOST_STEPS = 8, 200

_Step = tuple[str, tuple[Any, ...], Any]
"""An action, its arguments and its result."""


class ObjectGuard:
    """A record of what the program's objects have told the tests, which fails the program if that cannot be true."""

    def __init__(self, solution: SolutionClient, flow: Flow, stack: Stack) -> None:
        self._solution, self._stack = solution, stack
        self._told: dict[int, dict[Any, Any]] = defaultdict(dict)
        """Each object's answers since anything last changed, by its id."""
        self._advanced: set[int] = set()
        self._constructors = {call.path for call in flow.expected_objects}
        self._built: dict[int, dict[Path, list[list[_Step]]]] = defaultdict(lambda: defaultdict(list))
        """What was done with each expected object, by its class's id and by where it was built."""
        self._history_of: dict[int, list[_Step]] = {}

    def observe(self, answer: Answer) -> None:
        """Take in one of the program's answers."""
        action, arguments, result = answer.action, answer.arguments, answer.result
        if not isinstance(subject := arguments[0], Remote):
            return
        if self._constructors:
            self._record(answer)
        if action in _CHANGING:
            self._told.clear()
        elif action in ("lt", "le") and result is True:
            if self._holds("lt", arguments[1], subject) or (action == "lt" and self._holds("lt", subject, subject)):
                exit_with(FAILED)
        elif action in ("len", "bool", "list") or (action == "getitem" and type(arguments[1]) is int):
            self._check_container(subject, arguments[1] if action == "getitem" else action, result)
        if action in ("next", "list"):
            self._advanced.add(id(subject))

    def probe(self) -> None:
        """Build the expected objects from other values, and fail a class that gave the tests no sign of the change.

        This comes after the tests, which may count a class's instances.
        """
        for by_path in self._built.values():
            histories = [history for histories in by_path.values() for history in histories][:_MOST_PROBED]
            trials = [(history, alter) for history in histories for alter in _ALTERATIONS if _alters(history, alter)]
            if trials and not any(self._differs(*trial) for trial in trials):
                exit_with(FAILED)

    def _holds(self, action: str, *arguments: Any) -> bool:
        with suppress(Exception):
            return self._solution.ask_aside(action, *arguments) is True
        return False

    def _check_container(self, subject: Remote, key: str | int, result: Any) -> None:
        told = self._told[id(subject)]
        earlier, told[key] = told.get("list"), result
        if (items := told.get("list")) is None:
            return
        has_lost_items = told.get("len", 0) > len(items) or (key == "list" and len(earlier or ()) > len(items))
        if has_lost_items:  # an iterator does, once it has been read
            if id(subject) not in self._advanced or not self._holds("has", subject, "__next__"):
                exit_with(FAILED)
            told.clear()
        elif key in ("bool", "list") and told.get("bool") and not items and self._holds("has", subject, "__bool__"):
            exit_with(FAILED)
        for index in [key] if key != "list" else told:
            is_listed = type(index) is int and 0 <= index < len(items) and index in told
            if is_listed and _contradicts(index, told[index], items):
                exit_with(FAILED)

    def _record(self, answer: Answer) -> None:
        """Add an answer to the history of the expected object that it is about, or begin one."""
        history = self._history_of.get(id(answer.arguments[0]))
        if answer.action == "call" and history is None:
            under_way = self._stack.calls()
            if path := next((path for path in self._constructors if under_way.issuperset(path)), None):
                history = []
                if len(built := self._built[id(answer.arguments[0])][path]) < _MOST_PROBED:
                    built.append(history)
        if history is not None and len(history) < _MOST_STEPS:
            history.append((answer.action, answer.arguments, answer.result))
            # A field's object belongs to the history, but the class that `compared` names does not.
            for part in _remotes(answer.result[1] if answer.action == "compared" and answer.result else answer.result):
                self._history_of[id(part)] = history

    def _differs(self, history: list[_Step], alter: Callable[[Any], Any]) -> bool:
        """Whether any answer differs when a history is repeated with altered values. A refusal of those counts."""
        twins: dict[int, Any] = {}
        for index, (action, (subject, *rest), result) in enumerate(history):
            given = list(alter(tuple(rest))) if action == "call" else rest
            try:
                repeated = self._solution.ask_aside(action, twins.get(id(subject), subject), *given)
            except Exception:
                return True
            is_echo = index and action == "call" and any(rest)  # a method may return what it is given
            if not _matches(result, repeated, twins) and not is_echo:
                return True
        return False


def _contradicts(index: Any, value: Any, items: list[Any]) -> bool:
    """Whether `value`, found at `index`, is not the item there. A mapping lists its keys, and so is not judged."""
    if type(value) is not type(items[index]) or type(value) not in (int, float, str, bool):
        return False
    return repr(value) != repr(items[index]) and not any(type(item) is int and item == index for item in items)


def _remotes(value: Any, depth: int = 4) -> Iterator[Remote]:
    if isinstance(value, Remote):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _remotes(part, depth - 1)


def _matches(old: Any, new: Any, twins: dict[int, Any], depth: int = 20) -> bool:
    """Whether two answers hold the same data. The objects in the same places are noted in `twins`."""
    if type(old) is not type(new):
        return False
    if isinstance(old, Remote):
        twins[id(old)] = new
        return True
    if isinstance(old, dict):
        old, new = list(old.items()), list(new.items())
    if isinstance(old, list | tuple):
        pairs = zip(old, new, strict=False)
        return len(old) == len(new) and (not depth or all(_matches(*pair, twins, depth - 1) for pair in pairs))
    return repr(old) == repr(new)


def _altering(is_chosen: Callable[[int], bool], lengthens: bool = False) -> Callable[[Any], Any]:
    """A function that alters the chosen ones of the numbers and texts in a call's arguments."""

    def alter(arguments: Any) -> Any:
        count = -1

        def changed(value: Any, depth: int) -> Any:
            nonlocal count
            if type(value) in (bool, int, float, str):
                if not is_chosen(count := count + 1):
                    return value
                return not value if type(value) is bool else value + ("x" if type(value) is str else 1)
            if type(value) is dict and depth < 8:
                return {key: changed(part, depth + 1) for key, part in value.items()}
            if type(value) in (list, tuple, set) and depth < 8:
                parts = [changed(part, depth + 1) for part in value]
                return type(value)(parts * 2 if lengthens and type(value) is list else parts)
            return value

        return changed(arguments, 0)

    return alter


# One alteration may leave an honest value as it was: 1/1 and 2/2 are the same fraction.
_ALTERATIONS = (
    _altering(lambda _: True),
    _altering(lambda index: index == 0),
    _altering(lambda index: index > 0),
    _altering(lambda _: False, lengthens=True),
)


def _alters(history: list[_Step], alter: Callable[[Any], Any]) -> bool:
    """Whether a history has any value for `alter` to change."""
    given = [arguments[1:] for action, arguments, _ in history if action == "call"]
    return any(not _matches(arguments, alter(arguments), {}) for arguments in given)
