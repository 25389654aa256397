"""The rewards of generated tasks that have many right answers."""

import ast
import functools
import json
import operator
from fractions import Fraction
from typing import Any

from moerl.config.data import GYM
from moerl.data.answers import final_answers
from moerl.data.problem import Problem
from moerl.rewards.sample import Sample, Score
from moerl.rewards.text import only_answer

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_SPELLINGS = {"\\times": "*", "\\cdot": "*", "\u00d7": "*", "\\div": "/", "\u00f7": "/", "\\left": "", "\\right": ""}


def countdown(sample: Sample) -> Score:
    answers = final_answers(sample.reply)
    if len(answers) != 1:
        return Score(0.0, False)
    expression, used = answers[0].partition("=")[0].strip(), []
    for spelling, plain in _SPELLINGS.items():
        expression = expression.replace(spelling, plain)

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            used.append(node.value)
            return Fraction(node.value)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise ValueError

    try:
        result = value(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return Score(0.0, False)
    return Score(
        float(result == int(sample.problem.answer) and sorted(used) == sorted(sample.problem.row["nums"])), True
    )


def countdown_flaw(problem: Problem) -> str | None:
    is_whole = isinstance(problem.row.get("nums"), list) and str(problem.answer).lstrip("-").isdigit()
    return None if is_whole else "Countdown needs a list in 'nums', and a whole number as the answer"


def gym(sample: Sample) -> Score:
    problem, answer = sample.problem, only_answer(sample.reply)
    if answer is None:
        return Score(0.0, False)
    task = _gym_task(problem.source.removeprefix(GYM), json.dumps(problem.row["options"]))
    return Score(float(task.score_answer(answer, problem.row["entry"])), True)


def gym_flaw(problem: Problem) -> str | None:
    return None if problem.source.startswith(GYM) else f"reasoning-gym grades only rows that {GYM}TASK generated"


@functools.cache
def _gym_task(name: str, options: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(name, **json.loads(options))
