"""The guard that has the tests compute an expected value from an input as it was before the program had it.

Otherwise a program that empties `a` and returns `[]` would pass `assert f(a) == sorted(a)`. That becomes
`f(a) == sorted(recall(a))`. Every other read sees the program's edits, as problems that are solved in place need.
"""

import ast
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from .flow import Flow, Meeting, Path, Stack, Use
from .remote import Answer, Question

_DEEPEST = 3


class _Rule(NamedTuple):
    """When a read gets an input as it was before a call."""

    time: int
    """The call's place in the trace. The earliest copy of an input comes first."""
    read: Path
    call: Path
    argument: int | None
    allows_reordering: bool
    """Whether an edit that only moves items, or fills an empty container, is seen. `p = partition(a)` needs that."""
    allows_returning: bool
    """Whether an input that the call returned, or only added to, is seen as it is. `assert sort(a) == a` needs that."""


class _Original:
    """A copy of an object from before a call that edited its inputs."""

    def __init__(self, edited: Any, copy: Any, is_reordering: bool, is_returned: bool) -> None:
        self.edited, self.copy = edited, copy
        self.is_reordering, self.is_returned = is_reordering, is_returned
        self.was_read = False


class InputGuard:
    """A rewrite of the tests' reads that meet a result, and the copies of the inputs that those reads get."""

    def __init__(self, flow: Flow, stack: Stack) -> None:
        self._stack = stack
        self._rules: dict[ast.AST, set[_Rule]] = defaultdict(set)
        for meeting in flow.meetings:
            if rule := _rule(meeting, flow.inspected.get(meeting.call)):
                self._rules[meeting.read.node].add(rule)
        self._by_number = [
            sorted(rules, key=lambda rule: (rule.time, rule.allows_reordering, rule.allows_returning))
            for rules in self._rules.values()
        ]
        self._calls = {rule.call for rules in self._by_number for rule in rules}
        self._originals: dict[int, dict[Path, _Original]] = {}
        """By the edited object's id, and then by the call."""
        self._unrelated: dict[int, Any] = {}
        """The containers that are known to hold no edited object, by id."""

    def protect(self, tree: ast.Module, names: dict[str, Any]) -> None:
        """Rewrite the tests' tree in place. `names` are the tests' globals."""
        names.update(_moerl_recall=self._recall, _moerl_recalling=self._recalling)
        if self._rules:
            _Wrap({node: number for number, node in enumerate(self._rules)}).visit(tree)

    def observe(self, answer: Answer) -> None:
        """Keep the inputs of a call as they were, if the program has edited any."""
        sent = answer.question[1]
        edits = [pair for pair in zip(sent, answer.reply[1], strict=False) if pair[0] != pair[1]]
        if not self._calls or not sent or not (edits or self._originals):
            return
        under_way = self._stack.calls()
        if not (paths := [path for path in self._calls if under_way.issuperset(path)]):
            return
        self._unrelated.clear()
        objects = answer.exchange.objects[: len(sent)]
        copies = _Copier(answer).objects if edits else [None] * len(sent)
        is_reordering = all(
            not old or (kind == "list" and _items(old) == _items(new[2])) for (kind, _, old), new in edits
        )
        only_adds = all(new[2][: len(old)] == old for (_, _, old), new in edits)
        for edited, copy in zip(objects, copies, strict=True):
            known = self._originals.pop(id(edited), {})
            for path in paths:
                if path in known and known[path].was_read:  # an unread one is from an earlier round of a loop
                    del known[path]
                if edits:
                    known.setdefault(path, _Original(edited, copy, is_reordering, only_adds or edited is answer.result))
            if known:
                self._originals[id(edited)] = known

    def _recall(self, number: int, value: Any, depth: int, argument: int | None = None) -> Any:
        """The value as the read of this number is to see it. Containers are searched to `depth` for edited objects."""
        if known := self._originals.get(id(value)):
            under_way = self._stack.calls()
            for rule in self._by_number[number]:
                if rule.argument == argument and (original := known.get(rule.call)) and under_way.issuperset(rule.read):
                    is_allowed = rule.allows_reordering and original.is_reordering
                    if not is_allowed and not (rule.allows_returning and original.is_returned):
                        original.was_read = True
                        return original.copy
            return value
        if not depth or not self._holds_edited(value, depth):
            return value
        if isinstance(value, dict):
            return {key: self._recall(number, part, depth - 1, argument) for key, part in value.items()}
        parts = [self._recall(number, part, depth - 1, argument) for part in value]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else type(value)(parts)

    def _holds_edited(self, value: Any, depth: int) -> bool:
        if not self._originals or type(value) not in (list, tuple, dict) or id(value) in self._unrelated or not depth:
            return False
        parts = value.values() if isinstance(value, dict) else value
        if any(id(part) in self._originals or self._holds_edited(part, depth - 1) for part in parts):
            return True
        if depth == _DEEPEST:
            self._unrelated[id(value)] = value
        return False

    def _recalling(self, number: int, function: Any) -> Any:
        """Wrap a function so that it gets its arguments recalled, once they have all been evaluated."""

        def call(*arguments: Any, **options: Any) -> Any:
            recalled = (self._recall(number, value, _DEEPEST, index) for index, value in enumerate(arguments))
            return function(*recalled, **options)

        return call


def _rule(meeting: Meeting, inspected: Use | None) -> _Rule | None:
    """The rule for a read that meets a result, or None if the tests mean it to see the edit.

    They do if they also compare the whole input, or the result, with a value of their own. If they compare only a part
    of the input, an equality with a computed value is still guarded, but `k == len(a)` and `x <= min(a)` are about
    what is left.
    """
    is_computed = meeting.is_equality and meeting.use is Use.COMPUTED
    if inspected is Use.WHOLE or (inspected is not None and not is_computed):
        return None
    read, is_whole = meeting.read, meeting.use is Use.WHOLE
    allows_reordering, allows_returning = is_whole or not meeting.is_equality, is_whole and meeting.is_equality
    return _Rule(meeting.call.time, read.path, meeting.call.path, read.argument, allows_reordering, allows_returning)


def _items(parts: list[Any]) -> Counter[str]:
    return Counter(map(repr, parts))


class _Copier(Question):
    """The objects of a question, built again. A copy of a node equals that node, as tests may look for it."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer.exchange.solution, answer.exchange.records)
        self._edited = answer.exchange.objects
        self._classes: dict[type, type] = {}
        self.unpack(answer.question)

    def _empty(self, kind: str, detail: Any) -> Any:
        edited = self._edited[len(self.objects)]
        if kind != "record" or (base := type(edited)).__eq__ is not object.__eq__:
            return super()._empty(kind, detail)
        if base not in self._classes:
            members = {
                "__slots__": ("__edited__",),
                "__eq__": lambda copy, other: copy.__edited__ is getattr(other, "__edited__", other),
                "__hash__": lambda copy: hash(copy.__edited__),
            }
            self._classes[base] = type(base.__name__, (base,), members)
        copy: Any = object.__new__(self._classes[base])
        object.__setattr__(copy, "__edited__", edited)
        return copy


class _Wrap(ast.NodeTransformer):
    """The transformer that wraps the numbered nodes in calls of the guard."""

    def __init__(self, numbers: dict[ast.AST, int]) -> None:
        self._numbers = numbers
        self._owners: set[ast.AST] = set()

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Subscript | ast.Attribute):
            self._owners.add(node.value)
        self.generic_visit(node)
        if node not in self._numbers:
            return node
        number = ast.Constant(self._numbers[node])
        if isinstance(node, ast.Call):
            node.func = ast.Call(ast.Name("_moerl_recalling", ast.Load()), [number, node.func], [])
            return node
        if not isinstance(node.ctx, ast.Load):
            return node
        depth = ast.Constant(0 if node in self._owners else _DEEPEST)  # the part that is taken is recalled itself
        return ast.Call(ast.Name("_moerl_recall", ast.Load()), [number, node, depth], [])
