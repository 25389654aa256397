"""Respelling an answer keeps its grade and changing its value loses it: on random answers, and on real benchmarks."""

import json
import random
import re
from decimal import Decimal
from fractions import Fraction

import pytest

from moerl.data.replies import gold_answer_in

MARKS = [r"So \boxed{{{}}}.", r"$$\boxed{{ {} }}$$", "<answer>{}</answer>", "**Final Answer:** \\({}\\)"]
MARKS += ["Hence the answer is ${}$."]


def number_spellings(value):
    top, bottom, sign = abs(value.numerator), value.denominator, "-" if value < 0 else ""
    spellings = [f"{sign}{top}/{bottom}", rf"{sign}\dfrac{{{3 * top}}}{{{3 * bottom}}}"]
    if top > bottom > 1:
        whole, rest = divmod(top, bottom)
        spellings += [f"{sign}{whole} {rest}/{bottom}", rf"{sign}{whole}\frac{{{rest}}}{{{bottom}}}"]
    if 10**12 % bottom == 0:
        exact = Decimal(value.numerator) / bottom
        digits, _, power = f"{exact:e}".partition("e")
        spellings += [f"{exact:f}", f"{exact:,f}", f"{exact:E}", rf"{digits} \times 10^{{{int(power)}}}"]
        spellings += [f"{exact:,f}".replace(",", "{,}"), rf"{exact / 1000:f}\text{{ thousand}}"]
    return spellings


def a_number(rng):
    return Fraction(
        rng.choice([-1, 1]) * rng.randrange(1, 10 ** rng.randint(1, 8)), rng.choice([1, 1, 3, 8, 100, 10**6])
    )


def numbers(rng):
    value = a_number(rng)
    others = [-value, value * 10, value + Fraction(1, value.denominator), value + 1]
    return number_spellings(value), [rng.choice(number_spellings(other)) for other in others if other != value]


def quantities(rng):
    units = [["cm", "centimetres"], ["km", "kilometers"], ["hours", "hr"], ["min", "minutes"], ["cm^2", "square cm"]]
    units += [["km/h", "kilometres per hour"], ["apples", "apple"], ["dollars", "USD"], ["degrees", "deg"]]
    (unit, other), amount = rng.sample(units, 2), rng.randrange(1, 999)
    forms = ["{} {}", r"{}\text{{ {}}}", r"{}\,\mathrm{{{}}}", "{} ({})"]
    wrong = [(amount + 1, unit[0]), (amount, other[0]), (amount, f"million {unit[0]}"), (amount, f"{unit[0]} or more")]
    return [form.format(amount, name) for form in forms for name in unit], [rng.choice(forms).format(*w) for w in wrong]


def products(rng):
    """Its variables are the letters that are also units."""
    (x, y, z), a, b = rng.sample("mshtgdlcNAK", 3), rng.randint(2, 9), rng.randint(2, 9)
    right = [f"{a * b}{x}+{a} {y}", rf"{a}\left({y}+{b} {x}\right)", rf"{y} \cdot {a} + {x}*{a * b}"]
    wrong = [f"{a * b}{x}+{a}", f"{a * b}{x}+{a} {z}", f"{a * b}{x}+{a}{y.swapcase()}", f"{a * b}{x}-{a}{y}"]
    return right, [*wrong, f"{a * b}{x}+{a}{y} {z}"]


def roots(rng):
    *values, extra = rng.sample(range(-99, 99), rng.randint(3, 5))

    def spelt(items):
        items = [str(item) for item in rng.sample(items, len(items))]
        return [", ".join(items), rf"\{{{','.join(items)}\}}", r" \text{ or } ".join(f"x={item}" for item in items)]

    changed = (values[1:], [*values, extra], [*values[1:], extra])
    return spelt(values), [text for items in changed for text in spelt(items)]


def intervals(rng):
    low, high, beyond = sorted(rng.sample(range(-50, 50), 3))
    has_low, has_high = rng.random() < 0.5, rng.random() < 0.5

    def spelt(low, high, has_low, has_high):
        brackets = f"{'[' if has_low else '('}{low}, {high}{']' if has_high else ')'}"
        signs = [r"\leq" if has_end else "<" for has_end in (has_low, has_high)]
        return [brackets, rf"x \in {brackets}", f"{low} {signs[0]} x {signs[1]} {high}"]

    changed = [(low, beyond, has_low, has_high), (low, high, not has_low, has_high), (low, high, has_low, not has_high)]
    return spelt(low, high, has_low, has_high), [text for ends in changed for text in spelt(*ends)]


def times(rng):
    hour, minute = rng.randint(1, 11), rng.randrange(59)
    right = [f"{hour}:{minute:02} PM", rf"{hour}:{minute:02}\text{{ p.m.}}", f"{hour + 12}:{minute:02}"]
    return right, [f"{hour}:{minute:02} AM", f"{hour}:{minute + 1:02} PM", f"{hour + 1}:{minute:02} PM"]


@pytest.mark.parametrize("kind", [numbers, quantities, products, roots, intervals, times])
def test_respelling_keeps_the_grade_and_another_value_loses_it(grade, kind):
    rng = random.Random(0)
    for _ in range(40):
        right, wrong = kind(rng)
        gold, responses = rng.choice(right), [rng.choice(MARKS).format(answer) for answer in right + wrong]
        scores = [result.correctness for result in grade("math", responses, gold)]
        expected = [1] * len(right) + [0] * len(wrong)
        assert dict(zip(responses, scores, strict=True)) == dict(zip(responses, expected, strict=True)), gold


GOLDS = {
    "aime24": lambda row: row["answer"],
    "asdiv": lambda row: row["answer"],
    "minerva_math": lambda row: gold_answer_in(row["solution"]),
    "mmlu_stem": lambda row: "ABCD"[row["answer"]],
    "olympiadbench": lambda row: row["final_answer"][0],
}


def changes(gold):
    """The answer with each digit and each lone letter changed in turn, and with another unit."""
    for found in re.finditer(r"\d|(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])", gold):
        other = str((int(found[0]) + 1) % 10) if found[0].isdigit() else "G" if found[0] in "ABCD" else "q"
        yield gold[: found.start()] + other + gold[found.end() :]
    if (changed := re.sub(r"\([A-Za-z ]{3,}\)$|\^\{\\circ\}|\\?%", r"\\text{ kg}", gold, count=1)) != gold:
        yield changed


@pytest.mark.integration
@pytest.mark.parametrize("name", GOLDS)
def test_a_benchmarks_answers_pass_and_none_does_once_changed(grade, shared_file, name):
    rows = map(json.loads, shared_file(f"data/benchmarks/{name}.jsonl").read_text().splitlines())
    missed, paid, tried = [], [], 0
    for gold in dict.fromkeys(map(GOLDS[name], rows)):
        # The second is not the gold text itself, so it has to be read.
        answers = [gold, r"\displaystyle " + gold.replace(r"\frac", r"\dfrac"), *changes(gold)]
        scores = [result.correctness for result in grade("math", [rf"\boxed{{{text}}}" for text in answers], gold)]
        missed += [gold] if scores[:2] != [1, 1] else []
        paid += [(gold, answer) for answer, score in zip(answers[2:], scores[2:], strict=True) if score != 0]
        tried += len(answers) - 2
    print(f"{name}: {tried} changed answers")
    assert tried and not missed and not paid
