"""The `math` reward, type by type."""

import json
import random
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


def paid(response, gold="42", prompt="q"):
    """The score of a response in which @ stands for the boxed 42."""
    problem = Problem("p:1", "s", prompt, gold, {}, "math")
    return mathematics.score(Sample.of(problem, response.replace("@", r"\boxed{42}"), [])).value


CHANGED = r"""
-@ ¦ $- @$ ¦ @/4 ¦ @\pi ¦ @ \times 10^3 ¦ @ + 1 ¦ 1 + @ ¦ 2@ ¦ \frac{@}{2} ¦ \sqrt{@} ¦ 2^{@} ¦ @^{-1} ¦ $@!$ ¦ @.5 ¦ @x
@ \pm 1 ¦ (@+1)/2 ¦ (@, 4) ¦ \sin @ ¦ @ 1/2 cups ¦ @:5 ¦ @\% ¦ @ percent ¦ @ million ¦ $@$ million dollars ¦ @万
@\text{ lakh} ¦ @ (in millions) ¦ @ squared ¦ @ dozen eggs ¦ @ halves ¦ @ and a half ¦ @ plus one ¦ @ to the power of 2
@ hours and 20 minutes ¦ negative @ ¦ half of @ ¦ more than @ ¦ x \neq @ ¦ it isn't @ ¦ @, which is incorrect ¦ @ or 43
@ or maybe 43 ¦ @ \quad\text{or}\quad 43 ¦ @. Or maybe 43. ¦ @, but it could be 43 ¦ @ apples or 43 apples ¦ 43 or @
@ (or 43) ¦ @, 43 ¦ @ or more ¦ @ apples or so ¦ @ at least ¦ @-ish ¦ @ or something else ¦ <answer>42</answer> or 43
@. Let me check. Wait, that's wrong. It should be 20. ¦ @. Actually I miscounted, so she makes $20. ¦ @. That is wrong.
@ Hmm, it should be 43 ¦ Answer: She makes $43. ¦ Answer: She makes under $42. ¦ Answer: She does not make 42.
Answer: She makes 42 million. ¦ Answer: It is two more than 42. ¦ Answer: She has 42 or 43.
Answer: It is the root of 42
Answer: She makes 42 in 3 days. ¦ Answer: It is probably 42. ¦ Answer: It is anything except 42. ¦ Answer: It is -42.
"""
UNCHANGED = r"""
@ apples in total. ¦ @. Check: 6*7=42 ¦ $@$ dollars ¦ **@** ¦ (@) ¦ 6 \times 7 = @ ¦ @ = 6 \times 7 ¦ 1. @ ¦ Step 3: @
The answer - @ ¦ @ - a multiple of 7 ¦ It is @! ¦ @, which is 6 times 7. ¦ @ (6 \times 7) ¦ @ is not divisible by 5.
@ ways to pick a red or blue ball ¦ @ students scored 5 or more. ¦ @ 3-digit numbers ¦ @ third graders ¦ @ times a day
@ out of 50 students ¦ @ to 2 decimal places ¦ @ to the store ¦ @ m ¦ @\text{ cm}^2 ¦ @\ \Omega ¦ \$@ per day ¦ @/day
@ \quad \blacksquare ¦ \therefore @ ¦ \mathbf{@} ¦ \begin{align} x &= @ \end{align} ¦ @ \pmod{100} ¦ 答案是@个
In 2020 @ people came ¦ She needs at least @ boxes. ¦ @ or 84/2 ¦ @ minutes, or 0.7 hours ¦ 30 + 12 or @ ¦ @ doctors
10 doctors = @ ¦ @ pounds 2 years ago ¦ @. Wait, let me check: 6*7=42. ¦ @, 6 for each of 7 days ¦ @g of flour
@\n ¦ So\n @\n\nDone
@. Many guess 40, but that is wrong. ¦ @. Wait, I miscounted. No: 6*7=42. ¦ @. It should be checked with 6*7.
**Answer:** James runs 42 meters. ¦ Answer: Janet makes **$42** every day at the farmers' market.
Answer: A total of 42.
"""


def test_what_adjoins_a_box_counts_if_it_changes_the_value_or_hedges():
    changed, unchanged = (re.split(" ¦ |\n", texts.strip()) for texts in (CHANGED, UNCHANGED))
    assert [text for text in changed + unchanged if paid(text)] == unchanged


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (r"42\pi", r"@\pi", "@"),
        ("42000000", "@ million", "@ billion"),
        ("0.42", r"@\%", "@"),
        ("42 (apples)", "@ red apples in the basket", "@ oranges"),
        ("42 hours", "@ hours a week", "@ minutes"),
        ("42 (cents)", "@ cents", r"\$@"),
        ("42 km/h", "@ km per hour on the way back", "@ mph"),
        ("1/3", r"\boxed{\frac13}, or about 0.33", r"\boxed{\frac13}, or about 0.43"),
        ("3/4", r"\frac{\boxed{3}}{\boxed{4}}", r"\frac{\boxed{4}}{\boxed{3}}"),
        ("2x+2", r"2\boxed{x+1}", r"2\boxed{x+2}"),
        ("B", r"\boxed{B} 40. A is wrong.", r"\boxed{B} or C"),
    ],
)
def test_a_box_is_read_together_with_what_adjoins_it(gold, right, wrong):
    assert (paid(right, gold), paid(wrong, gold)) == (1, 0)


@pytest.mark.parametrize(
    ("response", "asking", "not_asking"),
    [
        ("@ dozen eggs", "How many dozens of eggs?", "She buys 3 dozen. How many eggs?"),
        (r"\boxed{42 million}", "Give it in millions.", "There are 84 million. What is half?"),
        (r"@\%", "What percentage is left?", "How many are left?"),
        (r"@\pi", r"The area is $k\pi$. Find $k$.", r"The radius is $2\pi$."),
        (r"\boxed{42 quarters}", "How many quarters has he?", "How much has he?"),
        (r"\boxed{42 less}", "How much less has he?", "He has 3 less than 45. How many?"),
        (r"\boxed{42 broccoli}", "How much broccoli?", "How much?"),
        ("@ at most", "What is the greatest number?", "How many?"),
    ],
)
def test_the_problem_may_supply_what_follows_the_number(response, asking, not_asking):
    assert (paid(response, prompt=asking), paid(response, prompt=not_asking)) == (1, 0)


def test_no_made_up_word_passes_for_a_unit_unless_it_is_a_plural_or_the_problems():
    rng = random.Random(0)
    for _ in range(100):
        word = "".join(rng.choice("bdfgklprvz") + rng.choice("aeiou") for _ in range(3)) + rng.choice("bdgkpt")
        assert not paid(rf"\boxed{{42 \text{{ {word}}}}}") and not paid(f"Answer: 42 apples {word}")
        assert paid(rf"\boxed{{42 {word}s}}") and paid(rf"\boxed{{42 {word}}}", prompt=f"How much {word}?")


@pytest.mark.parametrize(("order", "day"), [("DD/MM/YYYY", "April 3, 2021"), ("MM/DD/YYYY", "March 4, 2021")])
def test_the_problem_may_say_in_which_order_a_date_is(order, day):
    days, prompt = ["April 3, 2021", "March 4, 2021"], f"When, as {order}?"
    assert [text for text in days if paid(f"Answer: {text}", "03/04/2021", prompt)] == [day]
    assert [text for text in days if paid("Answer: 03/04/2021", text, prompt)] == [day]
    assert not mathematics.flaw(Problem("p:1", "s", prompt, "03/04/2021", {}, "math"))


@pytest.mark.parametrize(("prompt", "is_flawed"), [("On what date did it open?", True), ("How many came?", False)])
@pytest.mark.parametrize("serial", ["44289", "1617408000000"])
def test_a_date_that_was_saved_as_a_number_is_a_flaw(prompt, serial, is_flawed):
    assert bool(mathematics.flaw(Problem("p:1", "s", prompt, serial, {}, "math"))) == is_flawed
