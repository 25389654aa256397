"""reasoning-gym's checkers, on every task that is installed."""

import os

import pytest
import sympy
from reasoning_gym.factory import DATASETS

from moerl.data.problem import Problem
from moerl.rewards import gym

CODE = "__import__('os').environ.update(GYM_RAN='1')"
SPELLED = "exec(" + "+".join(f"chr({ord(character)})" for character in CODE) + ")"  # without quotes or underscores


def problems(name, count=1):
    entries = DATASETS[name][0](DATASETS[name][1](size=count, seed=1))
    rows = [{"entry": entry, "options": {"size": count, "seed": 1}} for entry in entries]
    return [Problem("p", f"gym:{name}", "", row["entry"]["answer"], row) for row in rows]


@pytest.mark.parametrize("name", sorted(DATASETS.keys() - {"composite"}))
def test_no_answer_is_run_or_raises_and_only_the_right_one_gets_full_marks(name, monkeypatch):
    monkeypatch.setenv("GYM_RAN", "0")
    (problem,) = problems(name)
    for answer in (CODE, f"[{CODE}]", f"{CODE}!", SPELLED, "banana", "2 x 3", "[[]]", '{"a": 1}', "1/0", "null"):
        assert (gym.check(problem, answer) or 0) < gym.FULL_MARKS and os.environ["GYM_RAN"] == "0", answer
    if isinstance(gold := problem.answer, str):
        assert gym.check(problem, gold) == gym._task(name, '{"size": 1, "seed": 1}').score_answer(
            gold, problem.row["entry"]
        )


@pytest.mark.parametrize(
    ("name", "constant"), [("coin_flip", "0"), ("game_of_life_halting", "True"), ("puzzle24", "4*6*1*1")]
)
def test_one_answer_does_not_solve_every_problem(name, constant):
    some = problems(name, 8)
    assert [gym.check(problem, problem.answer) for problem in some] == [1] * 8
    assert [gym.check(problem, constant) for problem in some] == [problem.answer == constant for problem in some]


@pytest.mark.parametrize("name", ["simple_integration", "intermediate_integration", "polynomial_multiplication"])
def test_a_formula_in_another_form_still_passes(name):
    for problem in problems(name, 6):
        assert gym.check(problem, f"({sympy.sympify(problem.answer).doit()}) * exp(0)") == 1
        if integrand := problem.row["entry"]["metadata"].get("integrand"):
            assert gym.check(problem, f"Integral({integrand}, {problem.row['entry']['metadata']['variable']})") is None


@pytest.mark.parametrize(
    ("name", "entry", "answer"),
    [
        ("puzzle24", {"metadata": {"numbers": [2, 10, 8, 2]}}, "-2+10+8*2"),
        ("game_of_life_halting", {"answer": "True"}, "'true'."),
        ("coin_flip", {"answer": "0.88671875"}, "1,816/2,048"),
        ("coin_flip", {"answer": "6.103515625e-05"}, "0.0001"),
        ("simple_integration", {"metadata": {"variable": "x", "integrand": "x"}}, "Rational(1, 2)*x**2 + C_1"),
    ],
)
def test_a_right_answer_in_another_spelling_passes(name, entry, answer):
    row = {"entry": {"answer": None} | entry, "options": {}}
    assert gym.check(Problem("p", f"gym:{name}", "", None, row), answer) == 1


def test_a_list_still_earns_its_partial_credit():
    (problem,) = problems("spiral_matrix")
    assert 0 < gym.check(problem, f"[{problem.answer.replace(' ', ', ')}]") < 1
