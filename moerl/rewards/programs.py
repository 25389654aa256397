"""The `code` reward: 1 if the response's program passes every test, judged outside its process."""

import ast
import builtins
import functools
import importlib
import json
import pickle
import re
import socket
import subprocess
import symtable
import tempfile
import textwrap
import time
import warnings
from collections.abc import Iterator
from typing import Any

from moerl.data.answers import without_reasoning
from moerl.data.cells import as_structure
from moerl.data.problem import Problem
from moerl.errors import RunError
from moerl.isolation import inside
from moerl.isolation.budget import Budget
from moerl.isolation.sandbox import OUTPUT_BYTES, Sandbox, read_back, wait
from moerl.rewards.code_names import standard_tools
from moerl.rewards.code_outputs import has_rounded_numbers, same_output, same_results
from moerl.rewards.code_tests import Asserts, Calls, Streams, read_tests
from moerl.rewards.sample import Sample, Score

_FENCED = re.compile(
    r"^[ \t]*```[ \t]*([\w+#]*)[ \t\r]*\n(.*?)^[ \t]*```|```(python)\s(.*?)```", re.DOTALL | re.MULTILINE
)
_DEFINITION = re.compile(r"^[ \t]*(?:def|class) (\w+)", re.MULTILINE)
# LeetCode and LiveCodeBench import all the names of these. Where two have the same name, the later one's counts.
_STARRED = (
    *("typing", "string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json"),
)
_MODULES = (*_STARRED, "time", "fractions", "numpy", "sortedcontainers")
_START_SECONDS, _ALL_STARTS_SECONDS = 0.2, 300
_LAZY_ANNOTATIONS = "from __future__ import annotations\n"
_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


def score(sandbox: Sandbox, sample: Sample) -> Score:
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        tests = read_tests(sample.problem)
        if (program := _program(sample.reply, tests)) is None:
            return Score(0.0, False)
        order = {"code": program, "provided": _usual_imports(program)}
    if isinstance(tests, Asserts):
        return Score(float(_passes_asserts(sandbox, order, tests)), True)
    if isinstance(tests, Calls):
        return Score(float(_passes_calls(sandbox, order, tests)), True)
    return Score(float(_passes_streams(sandbox, order, tests)), True)


def flaw(problem: Problem) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            read_tests(problem)
    except _UNPARSABLE as error:
        return f"its tests cannot be used: {error}"
    return None


def reference(problem: Problem) -> str | None:
    """The benchmark's own program, if the row has one."""
    programs = as_structure(problem.column("solution", "solutions", "code", "canonical_solution", "completion"))
    program = programs[0] if isinstance(programs, list) and programs else programs
    if not isinstance(program, str):
        return None
    return next((match[2] or match[4] for match in _FENCED.finditer(program)), program)


def _program(reply: str, tests: Asserts | Calls | Streams) -> str | None:
    """The last Python block that defines what is tested, or else the last one, or else the whole reply."""
    reply = without_reasoning(reply)
    blocks = [(match[1] or match[3] or "", match[2] or match[4] or "") for match in _FENCED.finditer(reply)]
    labelled = [code for language, code in blocks if language.lower().startswith("py")]
    candidates = labelled or [code for language, code in blocks if not language] or [reply]
    tested = _tested_names(tests) if len(candidates) > 1 else set()
    code = ([code for code in candidates if tested & set(_DEFINITION.findall(code))] or candidates)[-1]
    program = textwrap.dedent(code)
    if isinstance(tests, Asserts) and tests.stub and code.strip() and f"def {tests.entry_point}(" not in code:
        is_body = code.lstrip("\r\n")[0].isspace()
        program = f"{tests.stub}\n{code}" if is_body else program
    try:
        symtable.symtable(program, "<code>", "exec")
        return program if ast.parse(program).body else None
    except _UNPARSABLE:
        return None


def _tested_names(tests: Asserts | Calls | Streams) -> set[str]:
    if isinstance(tests, Streams):
        return set()
    if isinstance(tests, Calls) or tests.entry_point:
        return set(re.findall(r"\w+", tests.entry_point or ""))
    return set(re.findall(r"(\w+)\(", tests.code)) - set(_DEFINITION.findall(tests.code))


def _usual_imports(program: str) -> str:
    """Of what the benchmarks' judges import for a program, the part that it uses. All of it would be slow to start."""
    statements, module = _import_statements(), symtable.symtable(program, "<code>", "exec")
    defined = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_imported() or symbol.is_namespace()}
    names = statements.keys() & set(_global_names(module)) - defined
    lines = [statements[name] for name in sorted(names)]
    for name in names & {"bisect", "copy", "random", "datetime"}:  # a module, and also a function in it
        if re.search(rf"(?<![\w.]){name}\(", program):
            lines.append(f"from {name} import {name}")
    return "\n".join(lines)


def _imports_for(tests: Asserts) -> str:
    """What they use without importing it, and must not get from the program."""
    statements = {name: line for name, line in _import_statements().items() if line.startswith("from")}
    statements |= {"Fraction": "from fractions import Fraction", "Decimal": "from decimal import Decimal"}
    return "\n".join(statements[name] for name in sorted(standard_tools(tests.code, tests.entry_point, statements)))


def _global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
    for inner in scope.get_children():
        yield from _global_names(inner)


@functools.cache
def _import_statements() -> dict[str, str]:
    statements: dict[str, str] = {}
    for name in _STARRED:
        module = importlib.import_module(name)
        public = getattr(module, "__all__", None) or [key for key in vars(module) if not key.startswith("_")]
        statements |= {key: f"from {name} import {key}" for key in public}
    for key in dir(builtins):  # `pow` must keep its third argument
        statements.pop(key, None)
    statements |= {name: f"import {name}" for name in _MODULES} | {"np": "import numpy as np"}
    statements |= {key: f"from sortedcontainers import {key}" for key in ("SortedList", "SortedDict", "SortedSet")}
    return statements | {key: f"from inside.nodes import {key}" for key in ("ListNode", "TreeNode")}


def _room_for(characters: int) -> int:
    """In coarse steps, because a program can read its limit and must not learn an answer's length from it."""
    return OUTPUT_BYTES * (1 + 2 * characters // OUTPUT_BYTES)


def _passes_streams(sandbox: Sandbox, order: dict[str, Any], tests: Streams) -> bool:
    """Each test starts a process, and that time is not the program's. A problem may have hundreds."""
    seconds, allowance = sandbox.config.timeout, min(_START_SECONDS, _ALL_STARTS_SECONDS / len(tests.pairs))
    if Budget.on_slow_call:  # together they may outlast reward.timeout, and a fault would escape the penalty
        Budget.on_slow_call()
    deadline = time.monotonic() + seconds
    script = order | {"role": "script", "output": _room_for(max(len(expected) for _, expected in tests.pairs))}
    is_real = any(has_rounded_numbers(expected) for _, expected in tests.pairs)
    for given, expected in tests.pairs:
        deadline += allowance
        outcome = sandbox.carry_out(script, given, min(seconds, deadline - time.monotonic()))
        if outcome.status != 0 or not same_output(outcome.stdout, expected, is_real):
            return False
    return True


def _passes_calls(sandbox: Sandbox, order: dict[str, Any], tests: Calls) -> bool:
    readings = json.dumps(tests.results, default=str)
    calling = order | {"role": "calls", "entry_point": tests.entry_point, "output": _room_for(len(readings))}
    calling["arguments"] = pickle.dumps(tests.arguments)
    calling["has_results"] = any(result is not None for result in tests.results[0])
    outcome = sandbox.carry_out(calling, "", sandbox.config.timeout)
    return outcome.status == 0 and same_results(outcome.stdout, readings)


def _passes_asserts(sandbox: Sandbox, order: dict[str, Any], tests: Asserts) -> bool:
    one_end, other_end = socket.socketpair()
    solving = order | {"role": "solution", "provided": f"{_LAZY_ANNOTATIONS}{order['provided']}\n{tests.helpers}"}
    helpers = f"{_LAZY_ANNOTATIONS}{_imports_for(tests)}\n{tests.helpers}"
    judging = {"role": "judge", "code": tests.code, "entry_point": tests.entry_point, "helpers": helpers}
    with (
        one_end,
        other_end,
        tempfile.TemporaryFile() as remarks,
        sandbox.start(solving, one_end, one_end, subprocess.DEVNULL),
        sandbox.start(judging, other_end, other_end, remarks) as judge,
    ):
        one_end.close()  # so that the judge notices if the solution exits
        verdict = wait(judge, sandbox.config.timeout)
        # A signal comes of what the solution returned, as when it is nested deeply enough to overflow the stack.
        was_killed = verdict is None or not 0 <= verdict < 128
        if not was_killed and verdict not in (inside.PASSED, inside.FAILED):
            raise RunError(f"the tests could not be run: {read_back(remarks).strip()[-500:] or f'status {verdict}'}")
    return verdict == inside.PASSED
