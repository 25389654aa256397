"""The `countdown` reward: an arithmetic expression must reach a target with the given numbers."""

import ast
import operator
import re
from fractions import Fraction

from moerl.data.problem import Problem
from moerl.data.replies import final_answers
from moerl.rewards.mathematics import MOST_CHARACTERS, notation
from moerl.rewards.sample import Sample, Score

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_FRACTION = re.compile(r"\\frac ?\{([^{}]*)\} ?\{([^{}]*)\}")
_PYTHON_SIGNS = str.maketrans("[]{}xX", "()()**")


def score(sample: Sample) -> Score:
    """Score 1 if the marked expression reaches the target with exactly the problem's numbers.

    Working or a result may stand beside the expression, as in `(8 - 2) * 3 = 6 * 3 = 18`, if it is true.
    """
    answers = final_answers(sample.reply)
    if len(answers) != 1 or len(answers[0]) > MOST_CHARACTERS:
        return Score(0.0, False)
    try:
        sides = [calculate(side) for side in notation.plain(notation.normalise(answers[0])).split("=")]
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return Score(0.0, False)
    target, numbers = Fraction(str(sample.problem.answer)), sorted(sample.problem.row["nums"])
    is_true = all(result == target for result, _ in sides)
    return Score(float(is_true and any(sorted(used) == numbers for _, used in sides)), True)


def calculate(expression: str, may_negate: bool = False) -> tuple[Fraction, list[int]]:
    """Return an arithmetic expression's value, and the numbers that it uses."""
    while (divided := _FRACTION.sub(r"((\1)/(\2))", expression)) != expression:
        expression = divided
    expression, used = expression.translate(_PYTHON_SIGNS).strip(), []
    if not re.fullmatch(r"[-+*/() 0-9]+", expression):  # Python would also take 0b10, 1_0 and a comment
        raise ValueError

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            used.append(node.value)
            return Fraction(node.value)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        if may_negate and isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -value(node.operand)
        raise ValueError

    if re.fullmatch(r"-\d+", expression):  # a negative target
        return Fraction(expression), []
    return value(ast.parse(re.sub(r"(?<=[\d)]) ?\(", "*(", expression), mode="eval").body), used


def flaw(problem: Problem) -> str | None:
    numbers = problem.row.get("nums")
    has_numbers = isinstance(numbers, list) and numbers and all(type(number) in (int, float) for number in numbers)
    if has_numbers and re.fullmatch(r"-?[0-9]+(\.0)?", str(problem.answer)):
        return None
    return "Countdown needs a list of numbers in 'nums', and a whole number as the answer"
