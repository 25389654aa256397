"""reasoning-gym's checkers, kept from running a model's answer as code and from paying for a wrong one."""

import ast
import json
import re
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any

from moerl.config.task import GYM
from moerl.data.problem import Problem
from moerl.rewards.countdown import calculate

FULL_MARKS = 1 - 1e-9

_LITERAL_NODES = ast.Expression | ast.Constant | ast.List | ast.Tuple | ast.Name | ast.Load | ast.UnaryOp | ast.USub
_FORMULA_CHARACTERS = re.compile(r"[A-Za-z0-9_\s.,+\-*/^()]*")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SYMBOL = re.compile(r"[A-Za-z](_?[0-9]+)?|pi|const(ant)?|Rational")


def check(problem: Problem, answer: str) -> float | None:
    """The answer's score, or None if the task's checker cannot read it."""
    name, entry = problem.source.removeprefix(GYM), problem.row["entry"]
    task = _task(name, json.dumps(problem.row["options"]))
    try:
        if name in _OWN_CHECKERS:
            return float(_OWN_CHECKERS[name](answer, entry))
        if name in _GUARDS and not _GUARDS[name](answer):
            return None
        score = float(task.score_answer(answer, entry))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError):
        # Several checkers raise on text of another shape. One that fails on the gold answer too is broken.
        if entry["answer"] is not None:
            task.score_answer(entry["answer"], entry)
        return None
    # Most checkers pay for any text that contains the gold answer, so "TrueFalse" would earn half marks everywhere.
    given, wanted = answer.casefold(), entry["answer"].strip().casefold() if isinstance(entry["answer"], str) else ""
    is_hedge = score < FULL_MARKS and wanted and wanted in given and wanted != given
    return 0.0 if is_hedge else score


def flaw(problem: Problem) -> str | None:
    return None if problem.source.startswith(GYM) else f"reasoning-gym grades only rows that {GYM}TASK generated"


@cache
def _task(name: str, options: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(name, **json.loads(options))


def _is_data(answer: str) -> bool:
    """Whether `eval` would run nothing: the text is a list of constants or the like, or is not Python at all."""
    try:
        return all(isinstance(node, _LITERAL_NODES) for node in ast.walk(ast.parse(answer.strip(), mode="eval")))
    except SyntaxError:
        return True


def _is_formula(answer: str) -> bool:
    """Whether the text has only numbers, operators, symbols and mathematical functions.

    SymPy's parser calls `eval`. `Integral` is refused too, as it would answer every integration by restating it.
    """
    import sympy.functions

    names = _NAME.findall(answer)
    are_known = all(_SYMBOL.fullmatch(name) or name in sympy.functions.__all__ for name in names)
    return are_known and bool(_FORMULA_CHARACTERS.fullmatch(answer))


def _makes_24(answer: str, entry: dict[str, Any]) -> bool:
    value, used = calculate(answer, may_negate=True)
    return value == 24 and sorted(used) == sorted(entry["metadata"]["numbers"])


def _is_the_probability(answer: str, entry: dict[str, Any]) -> bool:
    given, gold = Fraction(answer.replace(",", "")), Fraction(entry["answer"])
    return given > 0 and abs(given - gold) <= 1e-4  # reasoning-gym's tolerance, but 0 never passes


def _is_the_word(answer: str, entry: dict[str, Any]) -> bool:
    return bool(answer.strip("'\"`*. ").casefold() == entry["answer"].casefold())


_GUARDS: dict[str, Callable[[str], bool]] = {
    **dict.fromkeys(("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"), _is_data),
    **dict.fromkeys(
        ("countdown", "intermediate_integration", "polynomial_multiplication", "simple_integration"), _is_formula
    ),
}
"""For each task whose checker evaluates the answer as Python, the answers that it may be given."""
_OWN_CHECKERS: dict[str, Callable[[str, dict[str, Any]], bool]] = {
    "coin_flip": _is_the_probability,
    "game_of_life_halting": _is_the_word,
    "puzzle24": _makes_24,
}
"""In place of checkers that give one answer full marks on every problem: `0`, any text, and `4*6*1*1`."""
