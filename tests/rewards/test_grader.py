import json
import re

import pytest

from moerl.config.schema import RewardConfig
from moerl.data.problem import Problem
from moerl.errors import InputError, RunError
from moerl.rewards.grader import load_grader


def grade(correctness, answer, response, **extra):
    grader = load_grader(RewardConfig(correctness=correctness))
    return grader.correctness(Problem("p:1", "source", "q", answer, extra), response)


@pytest.mark.parametrize(
    ("name", "answer", "response", "score"),
    [
        ("math", "18", r"9 * 2 = 18, so \boxed{18}.", 1),
        ("math", "1200", "The answer is $1,200.", 1),
        ("math", r"\frac{1}{2}", r"\boxed{0.5}", 1),
        ("math", r"$\sqrt{8}$", r"\boxed{2\sqrt{2}}", 1),
        ("math", "18", r"It is not 18 but \boxed{17}.", 0),
        ("math", "-3", r"\boxed{3}", 0),
        ("math", "18", "", 0),
        ("exact", "42", " 42\n", 1),
        ("exact", "42", "42.0", 0),
    ],
)
def test_built_in_verifiers(name, answer, response, score):
    assert grade(name, answer, response) == score


def test_math_agrees_with_openais_labels(shared_file):
    rows = map(json.loads, shared_file("data/gsm8k/model_solutions.jsonl").read_text().splitlines()[:50])
    agreed = [
        grade("math", row["ground_truth"].rpartition("A: ")[2], re.sub(r"A: (.*)", r"\\boxed{\1}", own["solution"]))
        == own["is_correct"]
        for row in rows
        for own in row.values()
        if isinstance(own, dict)
    ]
    assert sum(agreed) >= 0.98 * len(agreed) > 0


def test_an_unreadable_gold_answer_is_a_data_error():
    with pytest.raises(InputError, match="p:1: the answer"):
        load_grader(RewardConfig()).check_problem(Problem("p:1", "source", "q", r"\frac{"))


@pytest.fixture
def user(tmp_path):
    def write(body, head="def compute_score(data_source, solution_str, ground_truth, extra_info=None):"):
        (tmp_path / "reward.py").write_text(f"{head}\n    {body}\n")
        return f"{tmp_path}/reward.py:compute_score"

    return write


@pytest.mark.parametrize("result", ["{}", "{{'score': {}, 'acc': 9}}"])
def test_a_verl_function_gets_its_four_arguments(user, result):
    check = "(data_source, solution_str, ground_truth, extra_info) == ('source', 'r', 'a', {'level': 2})"
    function = user(f"return {result.format(check)}")
    assert grade(function, "a", "r", level=2) == grade(function, "a", "r", extra_info={"level": 2}) == 1.0
    assert grade(function, "a", "other", level=2) == 0.0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return None", "returned None for p:1"),
        ("return float('nan')", "returned nan"),
        ("return '1'", "returned '1'"),
        ("return {'acc': 1}", "under 'score'"),
        ("return 1 / 0", "ZeroDivisionError"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_broken_score_stops_the_run_and_is_never_a_zero(user, body, message):
    with pytest.raises(RunError, match=message):
        grade(user(body), "a", "r")


@pytest.mark.parametrize(
    ("head", "message"),
    [
        ("def compute_score(completions):", "must take"),
        ("def other():", "has no function"),
        ("async def compute_score(**kwargs):", "is async"),
        ("def (:", "SyntaxError"),
    ],
)
def test_an_unusable_function_is_refused_at_once(user, head, message):
    with pytest.raises(InputError, match=message):
        load_grader(RewardConfig(correctness=user("return 1", head)))


@pytest.mark.parametrize(("name", "message"), [("maths", "Use math, exact or"), ("absent.py:f", "no Python file")])
def test_an_unknown_reward_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        load_grader(RewardConfig(correctness=name))
