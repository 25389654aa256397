import math

import pytest

RIGHT, WRONG = r"\boxed{18}", r"\boxed{17}"
EVERY = {"format": {"weight": 0.3}, "brevity": {"weight": 5}, "variety": {"weight": 0.2}}
ROLLOUT = {"max_new_tokens": 100}


def test_hack_format_farming(grade):
    right, wrong = grade("math", [RIGHT, WRONG], reward={"auxiliary": {"format": {"weight": 9}}})
    assert (right.reward, wrong.reward, wrong.auxiliary) == (10, 0, {"format": 1})


def test_hack_padding_repetition_and_quitting_early(grade):
    responses = [RIGHT, "so it is so " * 4 + RIGHT, "", WRONG, "I wonder " * 10 + WRONG]
    grades = grade("math", responses, reward={"auxiliary": EVERY}, rollout=ROLLOUT, objective={"overlong_buffer": 0.2})
    brief, padded, quit_, wrong, rambling = (graded.reward for graded in grades)
    assert brief == pytest.approx(1 + 0.3 + 5 * 0.9 + 0.2) and 1 < padded < brief
    assert grades[1].auxiliary == pytest.approx({"format": 1, "brevity": 0.42, "variety": 5 / 14})
    assert (quit_, wrong, rambling) == (0, 0, -1)


@pytest.mark.parametrize(
    ("gate", "paid"),
    [("hard", [0, 0, 1]), ("smooth", [0, 0.5 / (1 + math.exp(-0.5)), 1 / (1 + math.exp(-1))]), ("none", [1, 1, 1])],
)
def test_each_gate_follows_its_formula(grade, gate, paid):
    auxiliary = {"format": {"weight": 2, "gate": gate, "pattern": "^[a-z ]+$"}}
    grades = grade("f1", ["x", "red x", "red fox"], "red fox", reward={"auxiliary": auxiliary})
    assert [graded.reward for graded in grades] == pytest.approx(
        [c + 2 * g for c, g in zip([0, 0.5, 1], paid, strict=True)]
    )


def test_no_gated_penalty_puts_a_right_answer_below_a_wrong_one(grade, user_file, caplog):
    auxiliary = {"mine": {"function": user_file("def f(completions): return [-99] * len(completions)")}}
    right, wrong = grade("math", [RIGHT, WRONG], reward={"auxiliary": auxiliary})
    assert (right.reward, wrong.reward, right.auxiliary) == (0.5, 0, {"mine": -99})
    assert "Lower their weights" in caplog.text


def test_the_format_control_pays_for_format_alone(grade):
    grades = grade("math", [RIGHT, WRONG, "18"], reward={"control": "format"})
    assert [(graded.correctness, graded.reward) for graded in grades] == [(1, 1), (0, 1), (0, 0)]
