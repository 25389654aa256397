"""The `math` reward, type by type."""

import json
import re
from pathlib import Path

import pytest

from moerl.data.answers import gold_in
from moerl.data.problem import Problem
from moerl.rewards import mathematics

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
        (result,) = grade("math", [row["response"]], gold_in(row.get("answer") or row["solution"]))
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


@pytest.mark.parametrize(
    ("gold", "is_flawed"),
    [(r"\frac{1}{", True), ("We add them up. " * 20, True), ("1+" * 600, True), (r"a \oplus b", False), ("?", False)],
)
def test_only_a_gold_answer_that_no_box_could_match_is_a_flaw(gold, is_flawed):
    assert bool(mathematics.flaw(Problem("p:1", "s", "q", gold, {}, "math"))) == is_flawed


def test_a_gold_answer_that_cannot_be_parsed_is_compared_as_text(grade):
    responses = [r"Answer: \frac{1}{", r"Answer: $\dfrac{1} {$", r"Answer: \frac{2}{"]
    assert [result.correctness for result in grade("math", responses, r"\frac{1}{")] == [1, 1, 0]
