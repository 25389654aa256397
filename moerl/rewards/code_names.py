"""Which standard names a problem's asserts use as their own tools, without importing them.

In `assert f(5) == factorial(5)` the name computes the expected value, so the program must not supply it. In
`assert factorial(5) == 120` it is what the problem asks for.
"""

import ast
import builtins
import sys
from collections import Counter
from collections.abc import Collection

from moerl.isolation.inside.judge import ALIASES, OFFERED


def standard_tools(code: str, entry_point: str | None, standard: Collection[str]) -> set[str]:
    """Those of `standard` that the tests apply to their own data, and that no assert tests for its own sake."""
    tree = ast.parse(code)
    nodes = list(ast.walk(tree))
    mentioned = {node.id for node in nodes if isinstance(node, ast.Name)}
    dotted = {node.value.id for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)}
    free = mentioned - {name for node in nodes for name in _bound_by(node)} - vars(builtins).keys()
    free -= (dotted & {*sys.stdlib_module_names, *ALIASES}) | (OFFERED.keys() - {"Counter"})
    if not (doubtful := {name for name in free if name in standard and name != entry_point}):
        return set()
    imported = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "solution")
    theirs = (
        (free - doubtful) | {"solution"} | {alias.asname or alias.name for node in imported for alias in node.names}
    )
    flow = _Flow(tree, theirs | doubtful, mentioned)
    called = {name for name, _ in flow.calls}
    for check in flow.checks:
        if not check.keys() & (theirs - doubtful) and (names := [name for name in check if name in called]):
            theirs.add(min(names, key=check.__getitem__))  # a tool is applied to both sides
    on_their_data = called - {name for name, sources in flow.calls if not sources.keys() & theirs} - {"Counter"}
    return doubtful - theirs - on_their_data


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
            return [name]
        case ast.FunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.alias():
            return [node.asname or node.name.partition(".")[0]]
    return []


class _Flow:
    """Follows the tests in order, and counts the uses of the `watched` names that go into each value."""

    def __init__(self, tree: ast.Module, watched: set[str], mentioned: set[str]) -> None:
        self._watched, self._mentioned = watched, mentioned
        self._variables: dict[str, Counter[str]] = {}
        self._functions: dict[str, ast.FunctionDef] = {}
        self.checks: list[Counter[str]] = []
        """What goes into each assert."""
        self.calls: list[tuple[str, Counter[str]]] = []
        """Each call of a watched name, and what goes into its arguments."""
        self._follow(tree)

    def _follow(self, node: ast.AST) -> Counter[str]:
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
