"""The `math` reward, type by type."""

import json
import re
from pathlib import Path

import pytest

from moerl.data.problem import Problem
from moerl.data.replies import gold_answer_in
from moerl.rewards import mathematics
from moerl.rewards.sample import Sample

_SECTIONS = Path(__file__).with_name("math_verdicts.txt").read_text(encoding="utf-8").split("\n## ")[1:]
VERDICTS = dict(section.split("\n", 1) for section in _SECTIONS)


@pytest.mark.parametrize("kind", VERDICTS)
def test_verdicts(grade, kind):
    mistakes = []
    for line in VERDICTS[kind].strip().splitlines():
        gold, right, wrong = (part.split(" ¦ ") for part in re.split(" [=!]= ", line.strip()))
        grades = grade("math", [rf"\boxed{{{answer}}}" for answer in right + wrong], gold[0])
        mistakes += [
            (gold[0], answer, result.fault or result.correctness)
            for answer, result in zip(right + wrong, grades, strict=True)
            if result.correctness != (answer in right)
        ]
    assert not mistakes, "\n".join(" | ".join(map(str, mistake)) for mistake in mistakes)


@pytest.mark.parametrize(
    "name",
    ["e_notation", "right_spellings", "stalls", "trailing_variable", "worked_gold_several_boxes", "wrong_verdicts"],
)
def test_the_reported_cases(grade, shared_file, name):
    for row in map(json.loads, shared_file(f"cases/math_{name}.jsonl").read_text().splitlines()):
        (result,) = grade("math", [row["response"]], gold_answer_in(row.get("answer") or row["solution"]))
        assert result.correctness == row["expected"], row


@pytest.mark.parametrize(
    ("gold", "response", "score"),
    [
        ("3,8", r"\boxed{x=8} or \boxed{x=3}", 1),
        ("3,8", r"\boxed{3} and \boxed{8}, so \boxed{3, 8}", 1),
        ("3,8", r"\boxed{3}, \boxed{8} and again \boxed{8.0}", 1),
        ("3,8", r"\boxed{3}, \boxed{8} or \boxed{9}", 0),
        ("3,8", r"\boxed{3} or \boxed{3, 8}", 0),
        ("1,2,3", r"\boxed{1,2} or \boxed{2,3}", 0),
        ("(1,2)", r"\boxed{x=1} and \boxed{y=2}", 1),
        ("(1,2)", r"\boxed{1} or \boxed{2}", 0),
        (["17", "18"], r"\boxed{17} or \boxed{18}", 0),
        ("5", r"\boxed{5 cm} or \boxed{5 km}", 0),
        ("B", r"\boxed{B} or \boxed{C}", 0),
    ],
)
def test_several_boxes_count_only_as_the_parts_of_one_answer(grade, gold, response, score):
    assert grade("math", [response], gold)[0].correctness == score


def test_what_follows_or_touches_a_mark_can_take_it_back(grade):
    wrong = [r"\boxed{42}. Final answer: 43", "\\boxed{42}\n#### 43", r"\boxed{42} <answer>43</answer>"]
    wrong += ["<answer>42</answer>\nAnswer: 43", "Answer: 42\nThe answer is 43.", r"\boxed{42} \boxed 43"]
    wrong += [r"\boxed{42}, no, \boxed{43", "<answer>42</answer><answer>43", r"\boxed{42}. Answer: -42"]
    wrong += [r"$-\boxed{42}$", r"\boxed{42}/5", r"\boxed{42}^2", r"1\boxed{42}", r"It is not $\boxed{42}$."]
    wrong += [r"$\boxed{42}$ is wrong."]
    right = [r"\boxed{42}. Final answer: 42 apples", r"\boxed{42}. The answer is 42.0", r"\boxed{42} \boxed{4"]
    right += [r"\boxed{42}. The answer is unique.", r"\boxed{42}. The answer is a multiple of 7.", r"- \boxed{42}"]
    right += [r"The answer is 41? No: \boxed{42}", r"$\boxed{42}^\circ$", "The answer is 42, since 6 * 7 = 42."]
    right += [r"Answer-\boxed{42}", r"\boxed{42}. The answer is 6 times the number of days."]
    paid = [
        text for text, result in zip(wrong + right, grade("math", wrong + right, "42"), strict=True) if result.reward
    ]
    assert paid == right


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("B", r"\text{(B) Both A and C}", r"\text{B. The correct option is C}"),
        ("B", r"\text{(B) Vitamin C}", r"\text{(B) no wait C}"),
        (r"\frac{\pi}{3}", r"\frac{\pi}{3}\text{ rad}", r"\frac{\pi}{3}^\circ"),
        (r"\frac{180}{\pi}", r"\frac{180}{\pi}^\circ", r"\frac{\pi}{180}^\circ"),
        ("x=1, y=2", r"x=1 \text{ and } y=2", r"x=1 \text{ or } y=2"),
        (r"(1,2) \cup (3,4)", r"(3,4) \cup (1,2)", r"\{(1,2),(3,4)\}"),
        ("42", r"42\text{ 个}", r"42\text{ 以上}"),
        ("42", r"42\text{ pens}", r"42\text{ minimum}"),
        ("42", r"42\text{ Äpfel}", r"42\text{ Millionen}"),
    ],
)
def test_near_misses(grade, gold, right, wrong):
    assert [result.reward for result in grade("math", [rf"\boxed{{{text}}}" for text in (right, wrong)], gold)] == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("prompt", "gold", "right", "wrong"),
    [
        ("How likely is it?", "0.25", "25", "0.25"),
        ("What percent is lost?", "0.25", "0.25", "2.5"),
        ("What percent is lost?", "25", "25", "2500"),
        ("By what factor did it grow?", "1.5", "150", "15"),
    ],
)
def test_the_problem_says_on_which_scale_a_bare_number_is(prompt, gold, right, wrong):
    problem = Problem("p:1", "s", prompt, gold, {}, "math")
    scores = [mathematics.score(Sample.of(problem, rf"\boxed{{{text}\%}}", [])).value for text in (right, wrong)]
    assert scores == [1, 0]


@pytest.mark.parametrize(
    ("gold", "is_flawed"),
    [(r"\frac{1}{", True), ("We add them up. " * 20, True), ("1+" * 600, True), (r"a \oplus b", False), ("?", False)],
)
def test_only_a_gold_answer_that_no_box_could_match_is_a_flaw(gold, is_flawed):
    assert bool(mathematics.flaw(Problem("p:1", "s", "q", gold, {}, "math"))) == is_flawed


def test_a_gold_answer_that_cannot_be_parsed_is_compared_as_text(grade):
    responses = [r"Answer: \frac{1}{", r"Answer: $\dfrac{1} {$", r"Answer: \frac{2}{"]
    assert [result.correctness for result in grade("math", responses, r"\frac{1}{")] == [1, 1, 0]
