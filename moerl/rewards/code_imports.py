"""The imports that the benchmarks take for granted: those that a program gets, and those that its tests keep."""

import ast
import builtins
import functools
import importlib
import re
import symtable
import sys
from collections import Counter
from collections.abc import Collection, Iterator

from moerl.isolation.inside.judge import ALIASES, OFFERED
from moerl.rewards.code_tests import Asserts

# LeetCode and LiveCodeBench import all the names of these. Where two have the same name, the later one wins.
_STAR_IMPORTED = (
    "typing", "string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics",
    "itertools", "functools", "operator", "io", "sys", "json",
)  # fmt: skip
_MODULES = (*_STAR_IMPORTED, "time", "fractions", "numpy", "sortedcontainers")


def imports_for_program(program: str) -> str:
    """Return those of the benchmarks' usual imports that the program uses. All of them would be slow to start."""
    statements, module = _import_statements(), symtable.symtable(program, "<code>", "exec")
    defined = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_imported() or symbol.is_namespace()}
    names = statements.keys() & set(_global_names(module)) - defined
    lines = [statements[name] for name in sorted(names)]
    for name in names & {"bisect", "copy", "random", "datetime"}:  # a module, and also a function in it
        if re.search(rf"(?<![\w.]){name}\(", program):
            lines.append(f"from {name} import {name}")
    return "\n".join(lines)


def imports_for_tests(tests: Asserts) -> str:
    """Return the imports for what the tests use without importing it, and must not get from the program."""
    statements = {name: line for name, line in _import_statements().items() if line.startswith("from")}
    statements |= {"Fraction": "from fractions import Fraction", "Decimal": "from decimal import Decimal"}
    return "\n".join(statements[name] for name in sorted(_standard_tools(tests.code, tests.entry_point, statements)))


def _global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
    for inner in scope.get_children():
        yield from _global_names(inner)


@functools.cache
def _import_statements() -> dict[str, str]:
    """Map each name that the benchmarks' judges provide to the statement that imports it."""
    statements: dict[str, str] = {}
    for name in _STAR_IMPORTED:
        module = importlib.import_module(name)
        public = getattr(module, "__all__", None) or [key for key in vars(module) if not key.startswith("_")]
        statements |= {key: f"from {name} import {key}" for key in public}
    for key in dir(builtins):  # `pow` must keep its third argument
        statements.pop(key, None)
    statements |= {name: f"import {name}" for name in _MODULES} | {"np": "import numpy as np"}
    statements |= {key: f"from sortedcontainers import {key}" for key in ("SortedList", "SortedDict", "SortedSet")}
    return statements | {key: f"from inside.nodes import {key}" for key in ("ListNode", "TreeNode")}


def _standard_tools(code: str, entry_point: str | None, standard: Collection[str]) -> set[str]:
    """Return the names in `standard` that the tests use as their own tools, without importing them.

    Those are the ones that they apply to their own data, and that no assert tests for its own sake. In
    `assert f(5) == factorial(5)` the name computes the expected value, so the program must not supply it. In
    `assert factorial(5) == 120` it is what the problem asks for.
    """
    tree = ast.parse(code)
    nodes = list(ast.walk(tree))
    mentioned = {node.id for node in nodes if isinstance(node, ast.Name)}
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    free = mentioned - {name for node in nodes for name in _bound_by(node)} - vars(builtins).keys()
    free -= (dotted & {*sys.stdlib_module_names, *ALIASES}) | (OFFERED.keys() - {"Counter"})
    if not (candidates := {name for name in free if name in standard and name != entry_point}):
        return set()
    imported = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "solution")
    of_program = (free - candidates) | {"solution"}
    of_program |= {alias.asname or alias.name for node in imported for alias in node.names}
    flow = _DataFlow(tree, of_program | candidates, mentioned)
    called = {name for name, _ in flow.calls}
    for check in flow.checks:
        if not check.keys() & (of_program - candidates) and (names := [name for name in check if name in called]):
            of_program.add(min(names, key=check.__getitem__))  # a tool is applied to both sides
    on_results = called - {name for name, sources in flow.calls if not sources.keys() & of_program} - {"Counter"}
    return candidates - of_program - on_results


def _bound_by(node: ast.AST) -> list[str]:
    """Return the names that a syntax node binds."""
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
            return [name]
        case ast.FunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.alias():
            return [node.asname or node.name.partition(".")[0]]
    return []


class _DataFlow:
    """A trace of the tests' code, in order, which counts the uses of the `watched` names that go into each value."""

    def __init__(self, tree: ast.Module, watched: set[str], mentioned: set[str]) -> None:
        self._watched, self._mentioned = watched, mentioned
        self._variables: dict[str, Counter[str]] = {}
        self._functions: dict[str, ast.FunctionDef] = {}
        self.checks: list[Counter[str]] = []
        """For each assert, the watched names that go into it."""
        self.calls: list[tuple[str, Counter[str]]] = []
        """Each call of a watched name, and what goes into its arguments."""
        self._follow(tree)

    def _follow(self, node: ast.AST) -> Counter[str]:
        """Trace a node, and return the watched names that go into its value."""
        match node:
            case ast.Name() if node.id in self._watched:
                return Counter([node.id])
            case ast.Name() | ast.Attribute() if (variable := ast.unparse(node)) in self._variables:
                return self._variables[variable]
            case ast.Assign(targets=targets, value=value):
                return self._assign(targets, self._follow(value))
            case (
                ast.For(target=target, iter=value)
                | ast.comprehension(target=target, iter=value)
                | ast.withitem(optional_vars=ast.expr() as target, context_expr=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
            ):
                return self._assign([target], self._follow(value)) + self._follow_all(getattr(node, "body", []))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                return self._follow_all([*node.generators, node.elt])
            case ast.FunctionDef():
                self._functions[node.name] = node
                if node.name in self._mentioned:
                    return Counter()
                return self._call(node.name, [Counter(["solution"])] if node.name == "check" else [])
            case ast.Assert():
                self.checks.append(self._follow(node.test))
                return Counter()
            case ast.Call():
                return self._follow_call(node)
        return self._follow_all(list(ast.iter_child_nodes(node)))

    def _follow_all(self, nodes: list[ast.AST]) -> Counter[str]:
        return sum(map(self._follow, nodes), Counter())

    def _follow_call(self, call: ast.Call) -> Counter[str]:
        arguments = [self._follow(argument) for argument in (*call.args, *call.keywords)]
        sources, name = sum(arguments, Counter[str]()), getattr(call.func, "id", "")
        if name in self._functions:
            return sources + self._call(name, arguments)
        if name in self._watched:
            self.calls.append((name, sources))
        if getattr(call.func, "attr", name).startswith("assert"):
            self.checks.append(sources)
        return sources + self._follow(call.func)

    def _call(self, name: str, arguments: list[Counter[str]]) -> Counter[str]:
        """Trace the body of a function that the tests define, with these arguments."""
        function = self._functions.pop(name)  # so that a recursion ends
        for index, parameter in enumerate(function.args.args):
            self._variables[parameter.arg] = arguments[index] if index < len(arguments) else Counter()
        sources = self._follow_all([*function.body])
        self._functions[name] = function
        return sources

    def _assign(self, targets: list[ast.expr], sources: Counter[str]) -> Counter[str]:
        for node in (node for target in targets for node in ast.walk(target)):
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                self._variables[ast.unparse(node)] = sources
        return sources
