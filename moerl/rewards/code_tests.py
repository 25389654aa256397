"""A coding problem's tests, read from the columns in which the public benchmarks keep them.

They come in three kinds: Python that asserts, calls of one function with their results, and inputs with the output
that a script must print.
"""

import ast
import base64
import json
import pickletools
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from moerl.config.section import ROW_CHARACTERS
from moerl.data.columns import as_structure
from moerl.data.problem import Problem

# The tests come from the first of these groups in which the row fills a column, and from all of that group's columns.
_COLUMNS = (
    ("tests",), ("test",), ("test_list",), ("test_cases",), ("unit_tests",), ("test_code",), ("input_output",),
    ("verification_info",), ("official_tests",),
    ("public_test_cases", "private_test_cases"),  # LiveCodeBench
    ("public_tests", "private_tests", "generated_tests"),  # CodeContests
)  # fmt: skip
_SET_UP = ("test_imports", "test_setup_code")  # MBPP
_WRAPPERS = ("functional", "pytest", "test_cases", "unit_tests", "tests", "test", "assert_case")
_FUNCTION_KEYS = ("fn_name", "func_name")
_FENCED = re.compile(r"```\w*\n(.*?)```", re.DOTALL)
_PACKED = re.compile(r"eJ[\w+/=]+")


@dataclass(frozen=True)
class Asserts:
    """Tests that are Python code, which asserts things about the program."""

    code: str
    entry_point: str | None
    helpers: str = ""
    """Imports and definitions that the problem gives to both the tests and the program."""
    stub: str = ""
    """The code that the prompt asks to have completed."""


@dataclass(frozen=True)
class Calls:
    """Tests that call one function of the program, and compare its results."""

    entry_point: str
    arguments: list[list[Any]]
    """Each call's arguments."""
    results: list[list[Any]]
    """What the calls must return: a list for each way to read the stored results. A program must meet one in full."""


@dataclass(frozen=True)
class Streams:
    """Tests that run the program as a script, and compare what it prints."""

    pairs: list[tuple[str, str]]
    """Each test's standard input, and the output that it must give."""


def read_tests(problem: Problem) -> Asserts | Calls | Streams:
    """Read a problem's tests from its row. Raises ValueError or SyntaxError with the reason if they cannot be used."""
    filled = ([value for name in group if (value := problem.column(name))] for group in _COLUMNS)
    stored = next(filter(None, filled), None)
    if stored is None and problem.column("inputs"):
        stored = [{key: as_structure(problem.column(key)) for key in ("inputs", "outputs")}]
    function_names: list[str] = []
    cases = [case for part in stored or [problem.answer] for case in _cases(_decode(part), function_names)]
    entry_point = problem.column("entry_point")
    if cases and all(isinstance(case, str) for case in cases):
        return _read_asserts("\n".join(cases), entry_point, problem)
    if not cases or not all(isinstance(case, tuple) for case in cases):
        raise ValueError("'tests' must hold asserts, or a list of {input, output} pairs")
    inputs, outputs = map(list, zip(*cases, strict=True))
    function_names += _function_names({key: problem.column(key) for key in (*_FUNCTION_KEYS, "metadata")})
    if function_names:
        return _benchmark_calls(entry_point or function_names[0], inputs, outputs)
    if entry_point:
        return Calls(entry_point, [given if isinstance(given, list) else [given] for given in inputs], [outputs])
    return Streams([(_as_text(given), _as_text(expected)) for given, expected in cases])


def _decode(stored: Any) -> Any:
    """Decode a column of tests. CodeContests' lists under `input` and `output` become `inputs` and `outputs`."""
    tests = as_structure(_unpacked(stored))
    if isinstance(tests, dict) and all(isinstance(tests.get(key), list) for key in ("input", "output")):
        return tests | {"inputs": tests["input"], "outputs": tests["output"]}
    return tests


def _cases(stored: Any, function_names: list[str]) -> list[Any]:
    """Flatten tests to pieces of code or (input, output) pairs, adding any function named to `function_names`."""
    tests = as_structure(stored)
    if isinstance(tests, list):
        cases: list[Any] = []
        for part in tests:
            cases += [part] if isinstance(part, str) else _cases(part, function_names)
        return cases
    if not isinstance(tests, dict):
        return [tests]
    function_names += _function_names(tests)
    if isinstance(tests.get("inputs"), list) and isinstance(tests.get("outputs"), list):
        inputs, outputs = tests["inputs"], tests["outputs"]
        if len(inputs) != len(outputs):
            raise ValueError(f"they have {len(inputs)} inputs and {len(outputs)} outputs")
        return list(zip(inputs, outputs, strict=True))
    if {"input", "output"} <= tests.keys():
        return [(tests["input"], tests["output"])]
    return next((_cases(tests[key], function_names) for key in _WRAPPERS if tests.get(key)), [None])


def _unpacked(stored: Any) -> Any:
    """Unpack LiveCodeBench's private tests: JSON that was pickled, compressed and put in base64. No pickle is run."""
    if not (isinstance(stored, str) and _PACKED.fullmatch(stored)):
        return stored
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(stored), ROW_CHARACTERS)
        (text,) = (argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str))
    except (zlib.error, ValueError):
        raise ValueError(f"they do not unpack to one text of at most {ROW_CHARACTERS:,} characters") from None
    return text


def _function_names(holder: dict[str, Any]) -> list[str]:
    """Return the names of the function to test that a dict or its `metadata` gives."""
    metadata = as_structure(holder.get("metadata"))
    places = [holder, metadata] if isinstance(metadata, dict) else [holder]
    return [place[key] for place in places for key in _FUNCTION_KEYS if place.get(key)]


def _benchmark_calls(name: str, inputs: list[Any], outputs: list[Any]) -> Calls:
    """Read calls of the function `name` from LiveCodeBench's or APPS's format."""
    if all(isinstance(text, str) for text in (*inputs, *outputs)):
        with suppress(ValueError, RecursionError):  # LiveCodeBench has a line of JSON for each argument
            arguments = [[json.loads(line) for line in given.split("\n") if line.strip()] for given in inputs]
            return Calls(name, arguments, [list(map(json.loads, outputs))])
    arguments = [list(map(_with_number_keys, given)) if isinstance(given, list) else [given] for given in inputs]
    # APPS puts each result in a list of its own for some problems, and does not say for which.
    is_wrapped = all(isinstance(result, list) and len(result) == 1 for result in outputs)
    return Calls(name, arguments, [[result for (result,) in outputs], outputs] if is_wrapped else [outputs])


def _with_number_keys(argument: Any) -> Any:
    """Turn a dict's keys back into the integers that JSON made text of, as APPS's judge does."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", str(key)) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _as_text(value: Any) -> str:
    """Return a value as text. A list is one of lines, and a line may be a list of words."""
    if isinstance(value, list):
        return "\n".join(" ".join(map(str, line)) if isinstance(line, list) else str(line) for line in value)
    return str(value)


def _read_asserts(code: str, entry_point: str | None, problem: Problem) -> Asserts:
    """Read tests that are Python code, refusing any that would check nothing or cannot be run."""
    set_up = "\n".join(_as_text(as_structure(problem.column(name)) or "") for name in _SET_UP)
    tree = ast.parse(f"{set_up}\n{code}" if set_up.strip() else code, "tests")
    nodes = list(ast.walk(tree))
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    has_assert_method = any(name.startswith("assert") or name == "raises" for name in attributes)
    if not has_assert_method and not any(isinstance(node, ast.Assert) for node in nodes):
        raise ValueError("they assert nothing")
    runs_a_loop = any(isinstance(node, ast.Attribute) and ast.unparse(node) == "asyncio.run" for node in nodes)
    if runs_a_loop or any(isinstance(node, ast.AsyncFunctionDef) and node.name.startswith("test") for node in nodes):
        raise ValueError("the sandbox does not run async tests")
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "unittest.main":
            if not any(isinstance(other, ast.ClassDef) for other in nodes):
                raise ValueError("unittest.main() would find no tests")
            node.func, node.args, node.keywords = ast.Name("int"), [], []  # the judge runs their classes itself
    defines_check = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in nodes)
    calls_check = any(isinstance(node, ast.Name) and node.id == "check" for node in nodes)
    if defines_check and not (entry_point or calls_check):
        raise ValueError("check(candidate) needs an 'entry_point' column")
    stub = _stub(problem, entry_point) if defines_check and entry_point else ""
    helpers = _definitions(set_up, entry_point) + _definitions(stub, entry_point)
    return Asserts(ast.unparse(tree), entry_point, "\n".join(helpers), stub)


def _stub(problem: Problem, entry_point: str) -> str:
    """Return the prompt's code, fenced or not, if it ends with the function to complete, as HumanEval's does."""
    prompt = problem.messages[-1]["content"]
    for code in (prompt, *_FENCED.findall(prompt)):
        with suppress(SyntaxError, ValueError, RecursionError):
            body = ast.parse(code).body
            if body and isinstance(body[-1], ast.FunctionDef) and body[-1].name == entry_point:
                return code
    return ""


def _definitions(code: str, entry_point: str | None) -> list[str]:
    """Return the code's imports, and its functions and classes other than the one that is asked for."""
    return [
        ast.unparse(node)
        for node in ast.parse(code).body
        if isinstance(node, ast.Import)
        or (isinstance(node, ast.ImportFrom) and node.module not in ("__future__", "solution"))
        or (isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name not in (entry_point, "Solution"))
    ]
