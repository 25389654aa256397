"""The `code` reward: 1 if the response's program passes every test, judged outside its process.

`score_code` finds the program in the reply, adds the imports that the benchmarks take for granted, and runs it in the
sandbox against the tests that `code_tests` reads. In what it prints or returns, whole numbers are compared exactly,
however large. Decimals get the tolerance that contests' judges give them.
"""

import ast
import builtins
import functools
import importlib
import itertools
import json
import pickle
import re
import socket
import subprocess
import symtable
import sys
import tempfile
import textwrap
import time
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

from moerl.data.columns import as_structure
from moerl.data.problem import Problem
from moerl.data.replies import without_reasoning
from moerl.errors import RunError
from moerl.isolation import inside
from moerl.isolation.inside.judge import ALIASES, OFFERED
from moerl.isolation.pool import Budget
from moerl.isolation.sandbox import OUTPUT_BYTES, Sandbox, read_back, wait
from moerl.rewards.code_tests import Asserts, Calls, Streams, read_tests
from moerl.rewards.sample import Sample, Score

_FENCED = re.compile(
    r"^[ \t]*```[ \t]*([\w+#]*)[ \t\r]*\n(.*?)^[ \t]*```|```(python)\s(.*?)```", re.DOTALL | re.MULTILINE
)
_DEFINITION = re.compile(r"^[ \t]*(?:def|class) (\w+)", re.MULTILINE)
# LeetCode and LiveCodeBench import all the names of these. Where two have the same name, the later one wins.
_STAR_IMPORTED = (
    "typing", "string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics",
    "itertools", "functools", "operator", "io", "sys", "json",
)  # fmt: skip
_MODULES = (*_STAR_IMPORTED, "time", "fractions", "numpy", "sortedcontainers")
_START_SECONDS, _ALL_STARTS_SECONDS = 0.2, 300
_LAZY_ANNOTATIONS = "from __future__ import annotations\n"
_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)

# With a leading zero it is a string of digits, such as a binary one. Without a point or a sign, `1e3` is hexadecimal.
_NUMBER = re.compile(r"(?!-?[0-9]+[eE][0-9])-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,3})?")
_ROUNDED_PLACES = 5
"""A value with this many decimals or more was probably rounded to them."""
_ROUNDED = re.compile(rf"[0-9]\.[0-9]{{{_ROUNDED_PLACES}}}")
_ABSOLUTE, _RELATIVE = Decimal("1e-6"), Decimal("1e-9")


def score_code(sandbox: Sandbox, sample: Sample) -> Score:
    """Score 1 if the reply's program passes all of the problem's tests in the sandbox."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        tests = read_tests(sample.problem)
        if (program := _extract_program(sample.reply, tests)) is None:
            return Score(0.0, False)
        order = {"code": program, "provided": _imports_for_program(program)}
    if isinstance(tests, Asserts):
        return Score(float(_passes_asserts(sandbox, order, tests)), True)
    if isinstance(tests, Calls):
        return Score(float(_passes_calls(sandbox, order, tests)), True)
    return Score(float(_passes_streams(sandbox, order, tests)), True)


def code_flaw(problem: Problem) -> str | None:
    """Return why the problem's tests cannot be used, or None if they can."""
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            read_tests(problem)
    except _UNPARSABLE as error:
        return f"its tests cannot be used: {error}"
    return None


def reference_program(problem: Problem) -> str | None:
    """Return the benchmark's own solution, if the row has one."""
    programs = as_structure(problem.column("solution", "solutions", "code", "canonical_solution", "completion"))
    program = programs[0] if isinstance(programs, list) and programs else programs
    if not isinstance(program, str):
        return None
    return next((match[2] or match[4] for match in _FENCED.finditer(program)), program)


def has_rounded_numbers(expected: str) -> bool:
    """Whether an output has rounded decimals. If any test's has, the problem is about reals, and `2` is 2.000000."""
    return _ROUNDED.search(expected) is not None


def same_output(printed: str, expected: str, is_real: bool) -> bool:
    """Whether a program printed what is expected, line by line and apart from spacing. `is_real` widens tolerances."""
    printed_lines, expected_lines = (
        [line.split() for line in text.strip().splitlines()] for text in (printed, expected)
    )
    if list(map(len, printed_lines)) != list(map(len, expected_lines)):
        return False
    words = zip(itertools.chain(*printed_lines), itertools.chain(*expected_lines), strict=True)
    return all(word == wanted or _same_number(word, wanted, is_real) for word, wanted in words)


def _extract_program(reply: str, tests: Asserts | Calls | Streams) -> str | None:
    """Return the last Python block that defines what is tested, or else the last block, or else the whole reply.

    A bare function body is joined to the prompt's stub. The result is None if the program is empty or does not parse.
    """
    reply = without_reasoning(reply)
    blocks = [(match[1] or match[3] or "", match[2] or match[4] or "") for match in _FENCED.finditer(reply)]
    labelled = [code for language, code in blocks if language.lower().startswith("py")]
    candidates = labelled or [code for language, code in blocks if not language] or [reply]
    tested = _tested_names(tests) if len(candidates) > 1 else set()
    defining = [code for code in candidates if tested & set(_DEFINITION.findall(code))]
    code = (defining or candidates)[-1]
    program = textwrap.dedent(code)
    if isinstance(tests, Asserts) and tests.stub and code.strip() and f"def {tests.entry_point}(" not in code:
        is_body = code.lstrip("\r\n")[0].isspace()
        if is_body:
            program = f"{tests.stub}\n{code}"
    try:
        symtable.symtable(program, "<code>", "exec")
        return program if ast.parse(program).body else None
    except _UNPARSABLE:
        return None


def _tested_names(tests: Asserts | Calls | Streams) -> set[str]:
    """Return the names of the functions and classes that the tests call."""
    if isinstance(tests, Streams):
        return set()
    if isinstance(tests, Calls) or tests.entry_point:
        return set(re.findall(r"\w+", tests.entry_point or ""))
    return set(re.findall(r"(\w+)\(", tests.code)) - set(_DEFINITION.findall(tests.code))


def _imports_for_program(program: str) -> str:
    """Return those of the benchmarks' usual imports that the program uses. All of them would be slow to start."""
    statements, module = _import_statements(), symtable.symtable(program, "<code>", "exec")
    defined = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_imported() or symbol.is_namespace()}
    names = statements.keys() & set(_global_names(module)) - defined
    lines = [statements[name] for name in sorted(names)]
    for name in names & {"bisect", "copy", "random", "datetime"}:  # a module, and also a function in it
        if re.search(rf"(?<![\w.]){name}\(", program):
            lines.append(f"from {name} import {name}")
    return "\n".join(lines)


def _imports_for_tests(tests: Asserts) -> str:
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


def _output_limit(characters: int) -> int:
    """Return how many bytes a program may print when the expected output has this many characters.

    The limit rises in coarse steps, because a program can read it and must not learn an answer's length from it.
    """
    return OUTPUT_BYTES * (1 + 2 * characters // OUTPUT_BYTES)


def _passes_streams(sandbox: Sandbox, order: dict[str, Any], tests: Streams) -> bool:
    """Run the program as a script on each test's input, and compare what it prints.

    The tests share one time limit, with an allowance for starting each process: a problem may have hundreds of tests,
    and that time is not the program's.
    """
    seconds, allowance = sandbox.config.timeout, min(_START_SECONDS, _ALL_STARTS_SECONDS / len(tests.pairs))
    if Budget.on_slow_call:  # together they may outlast reward.timeout, and a fault would escape the penalty
        Budget.on_slow_call()
    deadline = time.monotonic() + seconds
    script = order | {"role": "script", "output": _output_limit(max(len(expected) for _, expected in tests.pairs))}
    is_real = any(has_rounded_numbers(expected) for _, expected in tests.pairs)
    for given, expected in tests.pairs:
        deadline += allowance
        outcome = sandbox.run_request(script, given, min(seconds, deadline - time.monotonic()))
        if outcome.status != 0 or not same_output(outcome.stdout, expected, is_real):
            return False
    return True


def _passes_calls(sandbox: Sandbox, order: dict[str, Any], tests: Calls) -> bool:
    """Make all the tests' calls in one process, and compare their results outside it."""
    readings = json.dumps(tests.results, default=str)
    calling = order | {"role": "calls", "entry_point": tests.entry_point, "output": _output_limit(len(readings))}
    calling["arguments"] = pickle.dumps(tests.arguments)
    calling["has_results"] = any(result is not None for result in tests.results[0])
    outcome = sandbox.run_request(calling, "", sandbox.config.timeout)
    return outcome.status == 0 and _same_results(outcome.stdout, readings)


def _passes_asserts(sandbox: Sandbox, order: dict[str, Any], tests: Asserts) -> bool:
    """Run the asserts in a judge process, which reaches the program in another process through a socket."""
    solution_end, judge_end = socket.socketpair()
    solution_order = order | {
        "role": "solution",
        "provided": f"{_LAZY_ANNOTATIONS}{order['provided']}\n{tests.helpers}",
    }
    helpers = f"{_LAZY_ANNOTATIONS}{_imports_for_tests(tests)}\n{tests.helpers}"
    judge_order = {"role": "judge", "code": tests.code, "entry_point": tests.entry_point, "helpers": helpers}
    with (
        solution_end,
        judge_end,
        tempfile.TemporaryFile() as stderr,
        sandbox.start(solution_order, solution_end, solution_end, subprocess.DEVNULL),
        sandbox.start(judge_order, judge_end, judge_end, stderr) as judge,
    ):
        solution_end.close()  # so that the judge notices if the solution exits
        verdict = wait(judge, sandbox.config.timeout)
        # A signal comes of what the solution returned, as when it is nested deeply enough to overflow the stack.
        was_killed = verdict is None or not 0 <= verdict < 128
        if not was_killed and verdict not in (inside.PASSED, inside.FAILED):
            raise RunError(f"the tests could not be run: {read_back(stderr).strip()[-500:] or f'status {verdict}'}")
    return verdict == inside.PASSED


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


def _same_results(printed: str, readings: str) -> bool:
    """Whether the calls' results, a line of JSON each in `printed`, match one of the lists in the JSON `readings`."""
    try:
        results, is_real = [_load_json(line) for line in printed.splitlines()], has_rounded_numbers(readings)
        return any(_same_value(results, reading, is_real) for reading in _load_json(readings))
    except (ValueError, ArithmeticError, RecursionError):
        return False


def _load_json(text: str) -> Any:
    return json.loads(text, parse_float=Decimal, parse_int=Decimal)


def _same_number(word: str, expected: str, is_real: bool) -> bool:
    are_numbers = _NUMBER.fullmatch(word) and _NUMBER.fullmatch(expected)
    return bool(are_numbers) and _is_near(Decimal(word), Decimal(expected), is_real)


def _same_value(value: Any, expected: Any, is_real: bool) -> bool:
    if value == expected:
        return True
    if isinstance(value, Decimal) and isinstance(expected, Decimal):
        return _is_near(value, expected, is_real)
    if isinstance(value, list) and isinstance(expected, list) and len(value) == len(expected):
        return all(_same_value(*pair, is_real) for pair in zip(value, expected, strict=True))
    if isinstance(value, dict) and isinstance(expected, dict) and value.keys() == expected.keys():
        return all(_same_value(value[key], expected[key], is_real) for key in expected)
    return False


def _is_near(value: Decimal, expected: Decimal, is_real: bool) -> bool:
    """Whether a number is the expected one: exactly if both are whole, and otherwise within a judge's tolerance."""
    places = -int(expected.as_tuple().exponent)
    are_whole = places == 0 and int(value.as_tuple().exponent) >= 0
    if are_whole or max(value.adjusted(), expected.adjusted()) > 1000:  # past that, a difference may overflow
        return value == expected
    error, size = abs(value - expected), abs(expected)
    if places >= _ROUNDED_PLACES and error <= Decimal(5).scaleb(-places - 1):
        return True
    allowed = max(_ABSOLUTE, _RELATIVE * size) if is_real else max(Decimal("1e-9"), Decimal("1e-14") * size)
    if places == 0:
        allowed = min(allowed, _ABSOLUTE)
    return error < allowed and (not size or error < size / 1000)  # 0 must not pass for a small number
