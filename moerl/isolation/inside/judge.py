"""The tests' side of a test by asserts. It decides which names are the solution's, and gives the verdict."""

import ast
import builtins
import re
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from . import FAILED, PASSED, UNUSABLE, frameworks, nodes
from .flow import Flow, Stack
from .inputs import InputGuard
from .objects import ObjectGuard
from .remote import Remote, SolutionClient, exit_with, is_plain_class

_NOTE, _NOTE_CAUGHT, _NOT_EMPTY = "_moerl_note", "_moerl_note_caught", "_moerl_not_empty"
_BROADCASTING = re.compile(r"(np|numpy)\.isclose|(.*\.)?(allclose|assert_(allclose|\w*equal))")
_NODE_HELPERS = {"list_node", "tree_node", "is_same_list", "is_same_tree"}
# What tests use without importing it, by the module that has it.
OFFERED = {
    **dict.fromkeys(("inf", "nan", "pi", "isclose"), "math"),
    **dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque"), "collections"),
    **dict.fromkeys(("Any", "Dict", "List", "Optional", "Set", "Tuple"), "typing"),
    **dict.fromkeys(("allclose", "array_equal"), "numpy"),
    "approx": "pytest",
    **dict.fromkeys(("ListNode", "TreeNode", *_NODE_HELPERS), nodes.__name__),
}
ALIASES = {"np": "numpy", "numpy": "numpy", "pytest": "pytest"}


def main(request: dict[str, Any]) -> None:
    """Run the tests against the solution, and exit with the verdict."""
    sys.setrecursionlimit(100_000)
    sys.set_int_max_str_digits(0)
    judge = _Judge(request)
    try:
        judge.run()
    except ModuleNotFoundError as error:
        if error.name is None:  # the solution raised it
            exit_with(FAILED)
        exit_with(UNUSABLE, f"{error}; the sandbox has only the standard library, NumPy and sortedcontainers")
    except BaseException:
        exit_with(FAILED)
    exit_with(PASSED)


class _Judge:
    """One run of a problem's tests, in which the solution's names stand for objects in the other sandbox."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._entry_point = request, request["entry_point"]
        self._tree = ast.parse(request["code"])
        self._nodes = list(ast.walk(self._tree))
        self._mentioned = {node.id for node in self._nodes if isinstance(node, ast.Name)}
        tests = sys.modules["__main__"] = ModuleType("__main__")
        self._names, self._has_asserted = vars(tests), False
        self._has_swallowed = False
        self._shared: set[str] = set()
        """The names that the tests' helpers define, which the program is given too."""
        self._solution = SolutionClient(self._record_classes, self._expects_a_stop)
        self._lines_expecting_a_stop = {line for node in self._nodes for line in _lines_expecting_a_stop(node)}

    def run(self) -> None:
        frameworks.install()
        exec(self._request["helpers"], self._names)
        self._shared = set(self._names)
        fetched = self._bind_names()
        self._offer_solution_module()
        objects = self._guard(fetched)
        self._rewrite()
        try:
            exec(compile(ast.fix_missing_locations(self._tree), "tests", "exec"), self._names)
        except SystemExit as stop:  # the tests' own: the solution cannot raise it
            if stop.code:
                raise
        for node in self._tree.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                self._run_if_test(node)
        if self._has_swallowed and not self._has_asserted:
            exit_with(FAILED)
        if not self._solution.uses and not self._has_asserted:
            exit_with(UNUSABLE, "none of their asserts ever runs")
        if not self._solution.uses and not any(self._names.get(name) is fetched[name] for name in fetched):
            exit_with(UNUSABLE, "they never use the solution")
        objects.probe()

    def _guard(self, fetched: dict[str, Any]) -> ObjectGuard:
        """Keep the program from steering the expected values, through its inputs or through its own classes."""
        judge_names = (self._names.keys() | vars(builtins).keys()) - fetched.keys() - {"candidate"}
        for node in self._nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                judge_names.add(node.name)
            elif isinstance(node, ast.Import | ast.ImportFrom) and "solution" not in ast.unparse(node).split():
                judge_names |= {alias.asname or alias.name for alias in node.names}
        flow, stack = Flow(self._tree, judge_names.__contains__), Stack()
        inputs, objects = InputGuard(flow, stack), ObjectGuard(self._solution, flow, stack)
        inputs.protect(self._tree, self._names)
        self._solution.on_reply, self._solution.on_result = inputs.observe, objects.observe
        return objects

    def _rewrite(self) -> None:
        """Close the other ways by which a wrong program would get through the tests as they are written."""
        optional = {inner for node in self._nodes if _has_alternative(node) for inner in _in_body(node)}
        for node in self._nodes:
            if isinstance(node, ast.Assert):
                node.test = _call(_NOTE, node.test, ast.Constant(node in optional))
            elif isinstance(node, ast.Call) and _BROADCASTING.fullmatch(ast.unparse(node.func)):
                node.func = _call(_NOT_EMPTY, node.func)
            elif isinstance(node, ast.Try) and node not in optional:  # before its asserts, as the walk is top-down
                for handler in _catching_a_check(node):
                    is_silent = isinstance(handler.body[0], ast.Pass | ast.Continue)
                    may_raise = is_silent and "AssertionError" not in ast.unparse(handler)
                    handler.body.insert(0, ast.Expr(_call(_NOTE_CAUGHT, ast.Constant(may_raise))))
        self._names.update({_NOTE: self._note, _NOTE_CAUGHT: self._note_caught, _NOT_EMPTY: _refusing_empty})

    def _expects_a_stop(self) -> bool:
        """Whether a line of the tests that is now running expects a StopIteration."""
        frame: Any = sys._getframe()
        while frame and not (frame.f_code.co_filename == "tests" and frame.f_lineno in self._lines_expecting_a_stop):
            frame = frame.f_back
        return frame is not None

    def _note_caught(self, may_raise: bool) -> None:
        """Note that an error kept an assert from running. `except Exception: pass` allows that, but not for all."""
        self._has_swallowed = True
        if not may_raise:
            exit_with(FAILED)

    def _note(self, value: Any, may_fail: bool) -> bool:
        """Note an assert's value. A false one fails the program even if the tests only catch it and print a remark."""
        self._has_asserted, holds = True, bool(value)
        if not holds and not may_fail:
            exit_with(FAILED)
        return holds

    def _record_classes(self) -> dict[str, type]:
        """The classes whose instances pass between the sandboxes as copies, by name."""
        defined = {name: kind for name, kind in self._names.items() if _is_defined_here(kind)}
        records = {name: kind for name, kind in defined.items() if name in self._shared or is_plain_class(kind)}
        for kind in (nodes.ListNode, nodes.TreeNode):
            if self._names.get(kind.__name__, kind) is kind:  # if the tests use the solution's class, that stays there
                records[kind.__name__] = kind
        return records

    def _bind_names(self) -> dict[str, Any]:
        """Bind the names that the tests use, and return those that came from the solution.

        The solution cannot replace the judge's names, such as `abs` or `is_same_tree`.
        """
        names, fetched = self._names, {}
        dotted = (node.value for node in self._nodes if isinstance(node, ast.Attribute))
        modules = {node.id for node in dotted if isinstance(node, ast.Name)} & {*sys.stdlib_module_names, *ALIASES}
        if self._entry_point:
            names["candidate"] = self._solution.ask("entry_point", self._entry_point)
        judge_names = modules | names.keys() | OFFERED.keys() | vars(builtins).keys()
        subject = self._entry_point or self._subject_among(judge_names)
        knows_subject = self._entry_point or self._mentioned & {"Solution", *_NODE_HELPERS}
        if not knows_subject:  # the task may be to write that class
            judge_names -= {"Counter", "ListNode", "TreeNode"} - names.keys()
        for name in sorted(self._mentioned - (judge_names - {subject})):
            try:
                is_entry_point = name == self._entry_point
                names[name] = fetched[name] = self._solution.ask("entry_point" if is_entry_point else "name", name)
            except NameError:  # the tests define it themselves, or will fail for lack of it
                if name == subject:
                    raise
        for name in self._mentioned - names.keys():
            if name in modules:
                with suppress(ImportError):
                    names[name] = __import__(ALIASES.get(name, name))
            elif name in OFFERED:
                names[name] = getattr(__import__(OFFERED[name], fromlist=[name]), name)
        return fetched

    def _subject_among(self, judge_names: set[str]) -> str | None:
        """The function under test, if it has one of the judge's names, as when MBPP asks for a `sum`.

        If the tests use no name of the solution's, it is the one function that they call.
        """
        bound = {node.id for node in self._nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        bound |= {node.name for node in self._nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        if self._mentioned - judge_names - bound:
            return None
        callees = (node.func for node in self._nodes if isinstance(node, ast.Call))
        called = {node.id for node in callees if isinstance(node, ast.Name)} - bound
        return called.pop() if len(called) == 1 else None

    def _offer_solution_module(self) -> None:
        """Make `from solution import` work. A star brings nothing, as the names in the tests are bound already."""

        def attribute(name: str) -> Any:
            if not name.startswith("__"):
                with suppress(NameError):
                    return self._solution.ask("name", name)
            raise AttributeError(name)

        module = sys.modules["solution"] = ModuleType("solution")
        vars(module).update(__getattr__=attribute, __all__=[])

    def _run_if_test(self, node: ast.FunctionDef | ast.ClassDef) -> None:
        """Run a function or a class of the tests if it is a test, unless they have called it themselves."""
        defined, is_unused = self._names[node.name], node.name not in self._mentioned
        if isinstance(node, ast.ClassDef):
            if is_unused or frameworks.is_test_case(defined):  # unittest's runners report a failure without raising
                frameworks.run_class(defined, self._names)
        elif not is_unused or frameworks.is_fixture(defined):
            return
        elif node.name == "check":
            defined(self._names["candidate"])
        elif node.name.startswith("test") or (not node.args.args and ast.Assert in map(type, ast.walk(node))):
            frameworks.run_function(defined, self._names)


def _has_alternative(node: ast.AST) -> bool:
    """Whether the node is a `try` that answers a failed assert with another."""
    handlers = node.handlers if isinstance(node, ast.Try) else []
    return any(
        isinstance(inner, ast.Assert)
        for handler in handlers
        if handler.type is None or "AssertionError" in ast.unparse(handler.type)
        for inner in ast.walk(handler)
    )


def _catching_a_check(node: ast.Try) -> list[ast.ExceptHandler]:
    """The handlers of a `try` that would catch a failed assert of its body, and that check nothing themselves."""
    asserts = [inner.test for inner in _in_body(node) if isinstance(inner, ast.Assert)]
    if not asserts or any(isinstance(test, ast.Constant) for test in asserts):  # `assert False` awaits an error
        return []
    return [
        handler
        for handler in node.handlers
        if handler.type is None or re.search(r"\b(AssertionError|(Base)?Exception)\b", ast.unparse(handler.type))
        if not any(map(_is_check, ast.walk(handler)))
    ]


def _is_check(node: ast.AST) -> bool:
    is_unittests = isinstance(node, ast.Attribute) and node.attr.startswith("assert")
    return is_unittests or isinstance(node, ast.Assert | ast.Raise)


def _lines_expecting_a_stop(node: ast.AST) -> range:
    """The lines of a `try`, a `with` or a call of `assertRaises` that names StopIteration."""
    match node:
        case ast.Try():
            heads: list[Any] = [handler.type for handler in node.handlers]
            last: Any = node.body[-1]
        case ast.With():
            heads, last = node.items, node
        case ast.Call(func=ast.Attribute(attr="assertRaises" | "assertRaisesRegex")):
            heads, last = node.args[:1], node
        case _:
            return range(0)
    is_named = any(head and "StopIteration" in ast.unparse(head) for head in heads)
    return range(node.lineno, last.end_lineno + 1) if is_named else range(0)


def _refusing_empty(compare: Any) -> Any:
    """Wrap a comparison so that it fails if only one side is empty. NumPy finds an empty array close to any number."""

    def checked(*arguments: Any, **options: Any) -> Any:
        if len(arguments) >= 2 and compare.__module__.startswith("numpy"):
            sizes = [sys.modules["numpy"].asarray(side, object).size for side in arguments[:2]]
            if any(sizes) and not all(sizes):
                exit_with(FAILED)
        return compare(*arguments, **options)

    return compare if isinstance(compare, Remote) else checked


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])


def _in_body(node: Any) -> list[ast.AST]:
    return [inner for statement in node.body for inner in ast.walk(statement)]


def _is_defined_here(value: Any) -> bool:
    return type(value) is type and value.__module__ == "__main__"
