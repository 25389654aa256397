"""An expected value is computed from an input as it was before the program had it.

Otherwise a program that empties `a` and returns `[]` would pass `assert f(a) == sorted(a)`. Everywhere else, the
tests see the program's changes, as problems that are solved in place need.
"""

import ast
import re
from collections.abc import Callable, Iterator
from typing import Any

from . import nodes
from .remote import is_plain_class
from .wire import Exchange

_COMPARER = re.compile(r"assert\w*(Equal|_equal|close)|(is|all)close|array_equal|is_same_\w+")
_PLACES = (ast.Name, ast.Attribute, ast.Subscript)


class _Snapshot(Exchange):
    def __init__(self, held: dict[Any, Any]) -> None:
        super().__init__()
        self._held = held

    def is_record(self, value: Any) -> bool:
        kind = type(value)
        if kind.__module__ in ("__main__", nodes.__name__) and is_plain_class(kind):
            self._held[kind.__name__] = kind
        return self._held.get(kind.__name__) is kind

    def record_class(self, name: str) -> type:
        return self._held[name]

    def encode_other(self, value: Any) -> list[Any]:
        self._held[id(value)] = value
        return ["held", id(value)]

    def decode_other(self, kind: str, parts: list[Any]) -> Any:
        return self._held[parts[0]]


class Inputs:
    """Rewrites `f(a) == sorted(a)` as `f(keep(0, a)) == sorted(recall(0, a))`, and provides those two."""

    def __init__(self, names: dict[str, Any], is_ours: Callable[[str], bool]) -> None:
        names.update(_moerl_keep=self._keep, _moerl_recall=self._recall)
        self._is_ours = is_ours
        self._kept: dict[int, tuple[Any, dict[Any, Any], list[Any]]] = {}
        self._wrappers: dict[ast.AST, tuple[str, int]] = {}

    def protect(self, tree: ast.Module) -> None:
        for node in ast.walk(tree):
            if len(sides := _sides(node)) == 2:
                self._link(*sides)
            for block in (getattr(node, field, None) for field in ("body", "orelse")):
                for index, statement in enumerate(block if isinstance(block, list) else ()):
                    if isinstance(statement, ast.Assign) and any(self._arguments(statement.value)):
                        self._link_later(statement, block[index + 1 :])  # type: ignore[index]
        if self._wrappers:
            _Wrap(self._wrappers).visit(tree)

    def _keep(self, number: int, value: Any) -> Any:
        held: dict[Any, Any] = {}
        self._kept[number] = value, held, _Snapshot(held).pack(value)
        return value

    def _recall(self, number: int, value: Any) -> Any:
        original, held, before = self._kept.get(number, (None, {}, []))
        if original is not value or not before or _Snapshot(held).pack(value) == before:
            return value
        return _Snapshot(held).unpack(before)

    def _arguments(self, expression: ast.AST) -> Iterator[ast.AST]:
        """The variables, and parts of them, that it passes to the program."""
        for call in (node for node in ast.walk(expression) if isinstance(node, ast.Call)):
            root = next((node.id for node in ast.walk(call.func) if isinstance(node, ast.Name)), None)
            if root and not self._is_ours(root):
                yield from (place for argument in (*call.args, *call.keywords) for place in _places(argument))

    def _link(self, result: ast.AST, expected: ast.AST) -> None:
        for argument in self._arguments(result):
            text, passed_on = ast.unparse(argument), set(self._arguments(expected))
            for node in ast.walk(expected):
                # On its own, the input is compared as it is now: `assert sort(a) == a` asks for an edit in place.
                is_operand = isinstance(node, _PLACES) and node is not expected and node not in passed_on
                if is_operand and isinstance(getattr(node, "ctx", None), ast.Load) and ast.unparse(node) == text:
                    self._wrappers[argument], self._wrappers[node] = ("keep", id(argument)), ("recall", id(argument))

    def _link_later(self, call: ast.Assign, following: list[ast.stmt]) -> None:
        """For `got = f(a)`, perhaps `wanted = sorted(a)`, and then `assert got == wanted`."""
        results, assigned = set().union(*map(_names, call.targets)), dict[str, ast.AST]()
        inputs = set().union(*map(_names, self._arguments(call.value))) - {"self"}
        for statement in following:
            if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
                if target.id in results or inputs & set().union(*map(_names, self._arguments(statement))):
                    return
                assigned[target.id] = statement.value
            elif inputs & _names(statement) and not re.match(r"[\w.]*assert|print\(", ast.unparse(statement)):
                return  # the tests may change it themselves
            for sides in filter(None, map(_sides, ast.walk(statement))):
                for one, other in (sides, sides[::-1]):
                    expected = assigned.get(getattr(other, "id", ""), other)
                    if results & _names(one) and not results & _names(expected) and not _reads_state(one, expected):
                        self._link(call.value, expected)


class _Wrap(ast.NodeTransformer):
    def __init__(self, wrappers: dict[ast.AST, tuple[str, int]]) -> None:
        self._wrappers = wrappers

    def visit(self, node: Any) -> Any:
        if node not in self._wrappers:
            return self.generic_visit(node)
        function, number = self._wrappers[node]
        return ast.Call(ast.Name(f"_moerl_{function}", ast.Load()), [ast.Constant(number), node], [])


def _sides(node: ast.AST) -> list[ast.expr]:
    """The two values that it tests for being equal or close, if it does."""
    match node:
        case ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]):
            return [left, right]
        case ast.Call(func=function, args=[ast.BinOp(op=ast.Sub()) as gap]) if ast.unparse(function).endswith("abs"):
            return [gap.left, gap.right]
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[left, right, *_]):
            return [left, right] if _COMPARER.fullmatch(name) else []
    return []


def _places(argument: ast.AST) -> Iterator[ast.AST]:
    if isinstance(argument, _PLACES):
        yield argument
    elif isinstance(argument, ast.Starred | ast.keyword | ast.List | ast.Tuple | ast.Dict):
        yield from (place for part in ast.iter_child_nodes(argument) for place in _places(part))


def _reads_state(result: ast.AST, expected: ast.AST) -> bool:
    """After `k = remove(a)`, the tests `k == len(a)` and `k == a[0]` are about what the program left in `a`."""
    match expected:
        case ast.Call(func=ast.Name(id="len"), args=[ast.Name()]) | ast.Attribute():
            return isinstance(result, ast.Name)
        case ast.Subscript(value=ast.Name()):
            return not isinstance(expected.slice, ast.Slice)
    return False


def _names(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
