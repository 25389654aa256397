"""The built-in correctness checks."""

import functools
import re
from typing import Any

from moerl.data.problem import Problem
from moerl.errors import InputError

_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def exact(problem: Problem, response: str) -> float:
    return float(response.strip() == problem.answer.strip())


def math(problem: Problem, response: str) -> float:
    """Call it on the main thread: math-verify's time limits are signals."""
    from math_verify import parse, verify  # sympy is slow to import

    # The order matters: the other way round, a response earns marks for echoing the problem's equation.
    return float(verify(_parse_gold(problem.answer), parse(response)))


def require_math_answer(problem: Problem) -> None:
    if not _PLAIN_NUMBER.fullmatch(problem.answer) and not _parse_gold(problem.answer):
        raise InputError(
            f"{problem.id}: the answer {problem.answer!r} is not mathematics that math-verify can read. "
            "Mend the row, or use reward.correctness=exact."
        )


@functools.lru_cache(maxsize=4096)
def _parse_gold(answer: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    delimited = answer if "\\boxed" in answer else f"\\boxed{{{answer.strip().strip('$')}}}"
    return parse(delimited, [LatexExtractionConfig()], fallback_mode="no_fallback")
