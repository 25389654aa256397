"""The `code` reward: 1 if the response's program passes every test, judged outside its process.

`score_code` finds the program in the reply, adds the imports from `code_imports`, and runs it in the sandbox against
the tests that `code_tests` reads. `code_outputs` compares what it prints or returns.
"""

import ast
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
from typing import Any

from moerl.data.columns import as_structure
from moerl.data.problem import Problem
from moerl.data.replies import without_reasoning
from moerl.errors import RunError
from moerl.isolation import inside
from moerl.isolation.pool import Budget
from moerl.isolation.sandbox import OUTPUT_BYTES, Sandbox, read_back, wait
from moerl.rewards.code_imports import imports_for_program, imports_for_tests
from moerl.rewards.code_outputs import has_rounded_numbers, same_output, same_results
from moerl.rewards.code_tests import Asserts, Calls, Streams, read_tests
from moerl.rewards.sample import Sample, Score

_FENCED = re.compile(
    r"^[ \t]*```[ \t]*([\w+#]*)[ \t\r]*\n(.*?)^[ \t]*```|```(python)\s(.*?)```", re.DOTALL | re.MULTILINE
)
_DEFINITION = re.compile(r"^[ \t]*(?:def|class) (\w+)", re.MULTILINE)
_START_SECONDS, _ALL_STARTS_SECONDS = 0.2, 300
_LAZY_ANNOTATIONS = "from __future__ import annotations\n"
_UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)


def score_code(sandbox: Sandbox, sample: Sample) -> Score:
    """Score 1 if the reply's program passes all of the problem's tests in the sandbox."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        tests = read_tests(sample.problem)
        if (program := _extract_program(sample.reply, tests)) is None:
            return Score(0.0, False)
        order = {"code": program, "provided": imports_for_program(program)}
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
    return outcome.status == 0 and same_results(outcome.stdout, readings)


def _passes_asserts(sandbox: Sandbox, order: dict[str, Any], tests: Asserts) -> bool:
    """Run the asserts in a judge process, which reaches the program in another process through a socket."""
    solution_end, judge_end = socket.socketpair()
    solution_order = order | {
        "role": "solution",
        "provided": f"{_LAZY_ANNOTATIONS}{order['provided']}\n{tests.helpers}",
    }
    helpers = f"{_LAZY_ANNOTATIONS}{imports_for_tests(tests)}\n{tests.helpers}"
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
