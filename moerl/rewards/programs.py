"""The `code` reward: 1 if the response's program passes every test, judged outside its process."""

import ast
import re
import socket
import subprocess
import tempfile
import textwrap
import time
from dataclasses import dataclass
from typing import Any

from moerl.data.answers import without_reasoning
from moerl.data.columns import as_structure
from moerl.data.problem import Problem
from moerl.errors import RunError
from moerl.isolation import inside
from moerl.isolation.sandbox import Sandbox, read_back, wait
from moerl.rewards.sample import Sample, Score

_FENCED = re.compile(r"^[ \t]*```(\w*)[ \t]*\n(.*?)^[ \t]*```|```(python)\s(.*?)```", re.DOTALL | re.MULTILINE)
_DEFINITION = re.compile(r"^[ \t]*(?:def|class) ", re.MULTILINE)


@dataclass(frozen=True)
class _Asserts:
    code: str
    entry_point: str | None


_Pairs = list[tuple[str, str]]


def score(sandbox: Sandbox, sample: Sample) -> Score:
    tests = _tests(sample.problem)
    if (program := _program(sample.reply, must_define=isinstance(tests, _Asserts))) is None:
        return Score(0.0, False)
    if isinstance(tests, _Asserts):
        return Score(float(_passes_asserts(sandbox, program, tests)), True)
    deadline = time.monotonic() + sandbox.config.timeout
    for given, expected in tests:
        outcome = sandbox.run(program, given, deadline - time.monotonic())
        if outcome.status != 0 or _lines(outcome.stdout) != _lines(expected):
            return Score(0.0, True)
    return Score(1.0, True)


def flaw(problem: Problem) -> str | None:
    try:
        _tests(problem)
    except (ValueError, SyntaxError) as error:
        return f"its tests cannot be used: {error}"
    return None


def _program(reply: str, must_define: bool) -> str | None:
    """The last Python block, or else the whole reply. It must compile. An example of its use defines nothing."""
    reply = without_reasoning(reply)
    blocks = [(match[1] or match[3] or "", match[2] or match[4] or "") for match in _FENCED.finditer(reply)]
    labelled = [code for language, code in blocks if language.lower().startswith("py")]
    candidates = labelled or [code for language, code in blocks if not language] or [reply]
    defining = [code for code in candidates if must_define and _DEFINITION.search(code)]
    program = textwrap.dedent((defining or candidates)[-1])
    try:
        return program if ast.parse(program).body else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _lines(output: str) -> list[list[str]]:
    return [line.split() for line in output.strip().splitlines()]


def _tests(problem: Problem) -> _Asserts | _Pairs:
    tests = as_structure(problem.column("tests", "test", "test_list", "input_output") or problem.answer)
    entry_point = problem.column("entry_point")
    if tests is None and problem.column("inputs"):
        tests = {key: as_structure(problem.column(key)) for key in ("inputs", "outputs")}
    if isinstance(tests, dict) and all(isinstance(tests.get(key), list) for key in ("inputs", "outputs")):
        entry_point = entry_point or tests.get("fn_name")
        tests = [{"input": a, "output": b} for a, b in zip(tests["inputs"], tests["outputs"], strict=True)]
    if (
        isinstance(tests, list)
        and tests
        and all(isinstance(own, dict) and {"input", "output"} <= own.keys() for own in tests)
    ):
        if not entry_point:
            return [(_stream(own["input"]), _stream(own["output"])) for own in tests]
        calls = [own["input"] if isinstance(own["input"], list) else [own["input"]] for own in tests]
        tests = [f"assert candidate(*{call!r}) == {own['output']!r}" for call, own in zip(calls, tests, strict=True)]
    if isinstance(tests, list) and all(isinstance(own, str) for own in tests):
        tests = "\n".join(tests)
    if not isinstance(tests, str):
        raise ValueError("'tests' must hold asserts, or a list of {input, output} pairs")

    nodes = list(ast.walk(ast.parse(tests, "tests")))
    if not any(isinstance(node, ast.Assert) for node in nodes):
        raise ValueError("they assert nothing")
    if any(isinstance(node, ast.Attribute) and ast.unparse(node) == "unittest.main" for node in nodes):
        raise ValueError("unittest.main() would find no tests in the sandbox. Without it, their classes are run")
    defines_check = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in nodes)
    if (
        defines_check
        and not entry_point
        and not any(isinstance(node, ast.Name) and node.id == "check" for node in nodes)
    ):
        raise ValueError("check(candidate) needs an 'entry_point' column")
    return _Asserts(tests, entry_point)


def _stream(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _passes_asserts(sandbox: Sandbox, program: str, tests: _Asserts) -> bool:
    one_end, other_end = socket.socketpair()
    judging = {"role": "judge", "code": tests.code, "entry_point": tests.entry_point}
    with (
        one_end,
        other_end,
        tempfile.TemporaryFile() as remarks,
        sandbox.start({"role": "solution", "code": program}, one_end, one_end, subprocess.DEVNULL),
        sandbox.start(judging, other_end, other_end, remarks) as judge,
    ):
        one_end.close()  # so that the judge notices if the solution exits
        verdict = wait(judge, sandbox.config.timeout)
        if verdict not in (inside.PASSED, inside.FAILED, None):
            raise RunError(f"the tests could not be run: {read_back(remarks).strip()[-500:] or f'status {verdict}'}")
    return verdict == inside.PASSED
