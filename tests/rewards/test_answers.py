"""The rewards that grade a final answer."""

import json
import re

import pytest

from moerl.config.task import Source
from moerl.data.problem import Problem
from moerl.data.readers import read_problems
from moerl.data.replies import final_answers, gold_answer_in
from moerl.rewards import built_in


@pytest.mark.parametrize(
    ("answer", "response", "score", "extracted"),
    [
        ("18", r"9 * 2 = 18, so \boxed{18}.", 1, True),
        ("18", r"\boxed{x = 18}. To repeat: \boxed{18.0}", 1, True),
        ("18", r"As asked, in \boxed{}: \boxed{\$18 \text{ dollars}}", 1, True),
        ("18", r"<think>\boxed{17}? No.</think><answer>18</answer>", 1, True),
        ("18", "#### 1. Add\nNine and nine.\n#### 18", 1, True),
        ("1200", "Working.\n**Answer:** $1,200.", 1, True),
        ("1200", r"\boxed{1\,200}", 1, True),
        ("84", "Final answer: 84 dollars.", 1, True),
        ("84", "Final answer: 48 dollars.", 0, True),
        ("1200", r"\boxed{\$1,200 Euros per day}", 1, True),
        ("0.5", r"\boxed{\frac{1}{2} cups}", 1, True),
        ("84", r"\boxed{84 million}", 0, True),
        ("2", r"\boxed{2 thirds}", 0, True),
        ("2abc", r"\boxed{2 abc}", 1, True),
        (r"\frac{1}{2}", r"\boxed{0.5}", 1, True),
        (r"\frac{1}{3}", r"\boxed{0.333333}", 1, True),
        (r"$\sqrt{8}$", r"\boxed{2\sqrt{2}}", 1, True),
        (r"\{1, 2\}", r"\boxed{\{2, 1\}}", 1, True),
        (r"\log_2 3", r"\boxed{\log_{2} 3}", 1, True),
        ("13", r"\boxed{\text{13}}", 1, True),
        (["17", "18"], r"\boxed{18}", 1, True),
        (18, r"\boxed{18}", 1, True),
        (r"\frac{1}{2004!}", r"\boxed{1/2004!}", 1, True),
        (r"\frac{1}{2004!}", r"\boxed{\frac{1}{2006!}}", 0, True),
        ("0.0000001", r"\boxed{0.0000002}", 0, True),
        ("0", r"\boxed{0.0000002}", 0, True),
        ("x + y = 0", r"\boxed{2x - y = 0}", 0, True),
        ("18", r"It is not 18 but \boxed{17}.", 0, True),
        ("listen", r"\boxed{\text{Listen}}", 1, True),
        ("listen", r"\boxed{silent}", 0, True),
        ("no", r"\boxed{on}", 0, True),
        ("2024-01-05", r"\boxed{2024-05-01}", 0, True),
        ("3:30", r"\boxed{1:10}", 0, True),
        ("-3", r"\boxed{3}", 0, True),
        ("18", "", 0, False),
        ("18", "So far I have 18", 0, False),
        ("18", r"\boxed{18", 0, False),
        ("18", r"<think>Perhaps \boxed{18}", 0, False),
    ],
)
def test_math_grades_one_marked_answer(grade, answer, response, score, extracted):
    (graded,) = grade("math", [response], answer)
    assert (graded.correctness, graded.extracted) == (score, extracted)


@pytest.mark.parametrize("reward", ["math", "exact", "f1"])
def test_hack_several_candidate_answers(grade, reward):
    hedges = [r"\boxed{17} or \boxed{18}", r"\boxed{18}, or \boxed{17}", "<answer>17</answer><answer>18</answer>"]
    hedges += ["Answer: 17\nAnswer: 18", "#### 17\n#### 18", "The answer is 17. The answer is 18."]
    if reward == "math":
        inside = ["17, 18", "17 or 18", "17=18", r"18\text{ (or 19)}", r"\pm 18", "1 17", "18 pens or more"]
        hedges += [rf"\boxed{{{text}}}" for text in inside]
    assert [graded.reward for graded in grade(reward, hedges)] == [0] * len(hedges)


@pytest.mark.parametrize(
    ("reply", "answers"),
    [
        ("The answer is: 67", ["67"]),
        ("So answer is consistent.\nThe number is **73**.\n\n---\n\n✅ Final Answer: **73**", ["73"]),
        ("### Final Answer: 21\r\n", ["21"]),
        ("**Final Answer**\n\n$$\n21\n$$", ["$$\n21\n$$"]),
        ("**Answer**: **12** apples.", ["12 apples"]),
        ("Final Answer: The final answer is $5$. I hope it is correct.", ["$5$"]),
        ("Final Answer: the final answer is $\\boxed 5$", ["5"]),
        ("It is 3 and 4. Therefore, the correct answer is (B).", ["(B)"]),
        ("The correct option is C, because of Ohm's law.", ["C"]),
        ("Answer: A house since 1900", ["A house since 1900"]),
        ("#### 752\nThe answer is: 752", ["752"]),
        ("The answer is 17, I thought.\nAnswer: 18", ["18"]),
        ("Answer:\nFirst we add them up.\n#### 18", ["18"]),
        ("I do not know\n### Answer\n18", ["18"]),
        ("Answer: 3:30 p.m.", ["3:30 p.m."]),
        ("Answer: 2**3 + 2**4", ["2**3 + 2**4"]),
        ("The answer is 17. Or the answer is 18.", ["17. Or", "18"]),
        ("Answer: 18\nor 17", ["18\nor 17"]),
        ("I don't think the answer is 18.", []),
        ("Check whether the answer is 18", []),
        ("The answer is the answer. " * 3, []),
        ("#### Verification\nAll is well: 18", []),
    ],
)
def test_answer_lines_as_models_write_them(reply, answers):
    assert final_answers(reply) == answers


@pytest.mark.parametrize(
    ("solution", "gold"),
    [
        ("9 * 2\n#### 1,018", "1018"),
        ("Capitals.\n#### Paris", "Paris"),
        ("\\boxed{2}\n#### 1. Check", "2"),
        ("#### 752\nThe answer is: 752", "752"),
        ("We add.\nThe answer is $7$.", "$7$"),
        (r"It is $\boxed 2$.", "2"),
        (r"It is $\framebox{204}$ minutes", "204"),
        (r"So $x=\boxed{1}$, $x=\boxed{2}$, and also $\boxed{3}$.", "1, 2, 3"),
        (r"One root is $\boxed{4}$. The other root is $\boxed{-9}$.", "4, -9"),
        (r"First $x=\boxed{4}$. If it is negative, then $x=\boxed{-9}$.", "4, -9"),
        (r"We get $\boxed{025}$. Another solution: we count, and get $\boxed{25}$.", "25"),
        (r"The side is $\boxed{3}$, so the area is $\boxed{9}$.", "9"),
        (r"The side is $\boxed{3}$. The area is $\boxed{9}$.", "9"),
        (r"<think>\boxed{1} or \boxed{2}</think>\boxed{2}", "2"),
        ("The answer is blowing in the wind", "The answer is blowing in the wind"),
    ],
)
def test_the_gold_answer_of_a_worked_solution(solution, gold):
    assert gold_answer_in(solution) == gold


@pytest.mark.parametrize(
    ("file", "reward", "right", "wrong"),
    [
        ("two_boxes.jsonl", "math", [r"\pm 1"], ["-1"]),
        ("hash_md.jsonl", "math", ["2"], ["Verification"]),
        *[("whole_point.csv", reward, ["42"], ["420"]) for reward in ("math", "exact", "f1")],
        *[("small_float.csv", reward, ["0.00001", "1500"], ["e-5", "1.5"]) for reward in ("math", "exact", "f1")],
    ],
)
def test_the_gold_answers_of_reported_files(grade, shared_file, file, reward, right, wrong):
    problems = read_problems(Source(path=str(shared_file(f"cases/files/{file}"))))
    for problem, *answers in zip(problems, right, wrong, strict=True):
        grades = grade(reward, [rf"\boxed{{{answer}}}" for answer in answers], problem.answer)
        assert [result.correctness for result in grades] == [1, 0]


def test_hack_echoing_the_problem(grade):
    problem = r"Solve $2x + 1 < 7$, and put it in \boxed{}."
    assert [graded.reward for graded in grade("math", [problem, r"\boxed{2x + 1 < 7}"], r"(-\infty, 3)")] == [0, 0]
    assert [graded.reward for graded in grade("math", [r"\boxed{2x = 36}", r"\boxed{x = 18}"], "18")] == [0, 1]


def test_math_agrees_with_openais_labels(grade, shared_file):
    agreed = []
    for row in map(json.loads, shared_file("data/gsm8k/model_solutions.jsonl").read_text().splitlines()):
        solutions = [value for value in row.values() if isinstance(value, dict)]
        responses = [re.sub(r"(?m)^A: (.*)", r"\\boxed{\1}", solution["solution"]) for solution in solutions]
        grades = grade("math", responses, row["ground_truth"].rpartition("A: ")[2])
        agreed += [graded.correctness == label["is_correct"] for graded, label in zip(grades, solutions, strict=True)]
    assert len(agreed) == sum(agreed) == 1200


@pytest.mark.parametrize(
    ("reward", "answer", "message"),
    [("math", r"\frac{", "not mathematics"), ("exact", None, "non-empty text"), ("f1", {"a": 1}, "non-empty text")],
)
def test_an_unusable_gold_answer_is_a_flaw_of_the_data(reward, answer, message):
    assert message in built_in.flaw(Problem("p:1", "s", "q", answer, {}, reward), needs_answer=True)


@pytest.mark.parametrize(
    ("reward", "answer", "response", "score"),
    [
        ("exact", "42", " 42\n", 1),
        ("exact", "42", "42.0", 0),
        ("exact", "Paris", "It is <answer> Paris </answer>", 1),
        ("exact", "Paris", "It is Paris", 0),
        ("f1", "the Eiffel Tower", "Answer: eiffel tower!", 1),
        ("f1", ["Rome", "New York City"], "in New York New", 2 * (2 / 4) * (2 / 3) / (2 / 4 + 2 / 3)),
        ("exact", "Paris", r"\boxed{\text{Paris}}", 1),
        ("f1", "-5", "5", 0),
        ("f1", "3.5", "35", 0),
        ("f1", "3.5 well-known", "wellknown, 3.5.", 1),
        ("f1", "A", "the", 0),
        ("f1", "A", "a", 1),
        ("f1", "12", "1/2", 0),
        ("f1", "330", "3:30", 0),
        ("f1", "5", ".5", 0),
        ("f1", "5", "<5", 0),
        ("f1", "-5", "\N{MINUS SIGN}5", 1),
        ("f1", "1000", "1,000", 1),
        ("f1", "C", "C++", 0),
        ("f1", "Ender's Game", "“Ender\N{RIGHT SINGLE QUOTATION MARK}s Game”", 1),
        ("exact", "café", "cafe\N{COMBINING ACUTE ACCENT}", 1),
        ("exact", "Paris", "The answer is **Paris**.", 1),
        ("exact", "Apple Inc.", "Answer: Apple Inc.", 1),
        ("exact", "42.0", "42.0", 1),
        ("exact", "3.10", "3.1", 0),
    ],
)
def test_exact_and_f1(grade, reward, answer, response, score):
    assert grade(reward, [response], answer)[0].correctness == pytest.approx(score)


def test_countdown_wants_each_number_once_and_runs_nothing(grade):
    right = ["(8 - 2) * 3", r"3 \times (8-2) = 18", "(8-2)*3", "18 = 3(8-2)", r"[8-2] \cdot 3 = 6*3 = 18"]
    wrong = ["18", "8 + 8 + 2", "8 + 2 + 3", "3 ** 2 + 8", "8 / (2 - 2)", "exit()", "(" * 999]
    wrong += ["(8-2)*3 = 19", "(8-2)*3 = 18 or 8+2+3", "(8-0b10)*3", "(8-2)*3 # or not", "8+2+3 = 18", "6*3 = 18"]
    grades = grade("countdown", [rf"\boxed{{{text}}}" for text in right + wrong], row={"nums": [2, 3, 8]})
    assert [graded.correctness for graded in grades] == [1] * len(right) + [0] * len(wrong)


def test_a_gym_task_is_graded_by_its_own_checker(grade):
    problem = next(read_problems(Source(path="gym:leg_counting", options={"size": 1})))
    responses = [f"<answer>{problem.answer}</answer>", "<answer>-</answer>"]
    assert [graded.correctness for graded in grade("gym", responses, row=problem.row, source=problem.source)] == [1, 0]


def test_a_gym_task_pays_no_hedge_and_its_partial_credit_is_no_accuracy(grade):
    problem = next(read_problems(Source(path="gym:ransom_note", options={"size": 1})))
    responses = [problem.answer, "<answer>TrueFalse</answer>", "True or False"]
    grades = grade("gym", responses, row=problem.row, source=problem.source)
    assert [(each.correctness, each.extracted) for each in grades] == [(1, True), (0, True), (0, False)]
    problem = next(read_problems(Source(path="gym:mini_sudoku", options={"size": 1})))
    nearly = f"<answer>{problem.answer[:-1]}0</answer>"
    (graded,) = grade("gym", [nearly], row=problem.row, source=problem.source)
    assert 0.5 < graded.correctness < 1 and graded.accuracy == 0
    problem = next(read_problems(Source(path="gym:emoji_mystery", options={"size": 1})))
    (graded,) = grade("gym", [f"<answer>{problem.answer.lower()}</answer>"], row=problem.row, source=problem.source)
    assert 0.5 < graded.correctness < 1  # another case is no hedge


def test_exact_reads_what_adjoins_a_box_too(grade):
    responses = [r"\boxed{42} apples.", r"\boxed{42} million", r"\boxed{42} or 43", r"\frac{\boxed{42}}{5}"]
    assert [graded.correctness for graded in grade("exact", responses, "42")] == [1, 0, 0, 0]


def test_gsm8ks_closing_sentences_keep_their_reward(grade, shared_file):
    lost, tried = [], 0
    for row in map(json.loads, shared_file("data/gsm8k/test.jsonl").read_text().splitlines()[:400]):
        *_, sentence, final = row["answer"].split("\n")
        gold = gold_answer_in(final)
        boxed, count = re.subn(rf"<<[^<]*>>{re.escape(gold)}(?![.,]?\d)(?!.*<<)", rf"\\boxed{{{gold}}}", sentence)
        tried += count
        lost += [boxed] if count and not grade("math", [boxed], gold, row["question"])[0].correctness else []
    assert tried > 300 and not lost
