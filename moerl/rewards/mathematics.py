"""The `math` reward: math-verify's equivalence, on one marked answer and without its lenient readings."""

import functools
import logging
import re
from typing import Any

from moerl.data.answers import final_answers, without_text_command
from moerl.data.problem import Problem
from moerl.rewards.sample import Sample, Score, gold_texts

_PLAIN_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_DIGIT_GROUP = re.compile(r"(?<=\d)(?: |\\[,!; ]|\{,\})(?=\d{3}(?!\d))")
# math-verify adds up numbers that stand side by side, and drops words in brackets.
_SEVERAL_IN_ONE = re.compile(r"(?<![\^_\d])\d+[\s$]+\d|\bor\b")
# It reads a word as a product of letters, a date as a difference, and a time of day as a ratio.
_NOT_A_FORMULA = re.compile(r"[a-z ]{3,}|no|\d{4}-\d\d-\d\d|\d\d?:\d\d")
# It drops only the units on its own list, which has "apples" but not "dollars".
_COUNT_OF_THINGS = re.compile(r"(-?(?:\\?\$)?\d[\d,./]*|\\d?frac\{\d+\}\{\d+\})\$? +([a-z]{3,}(?:[ /-][a-z]+)*)", re.I)
_NOT_A_UNIT = re.compile(
    r"\b(?:dozen|hundred|thousand|[a-z]+illion|half|halves|third|quarter|fourth|fifth|tenth|percent|and|not|plus|minus"
    r"|over|squared|cubed|factorial|sqrt|root|sin|cos|tan|log|exp)(?:th)?s?\b",
    re.I,
)
_MOST_SPELLINGS, _GOLD_SECONDS = 4, 5


def score(sample: Sample) -> Score:
    """It has no time limit of its own, which would turn a hang into a wrong answer."""
    texts, golds = final_answers(sample.reply), gold_texts(sample.problem.answer)
    if not 0 < len(texts) <= _MOST_SPELLINGS:
        return Score(0.0, False)
    if len(texts) == 1 and texts[0] in golds:
        return Score(1.0, True)
    if all(_NOT_A_FORMULA.fullmatch(_as_words(gold)) for gold in golds):
        words = set(map(_as_words, texts))
        return Score(float(len(words) == 1 and words <= set(map(_as_words, golds))), len(words) == 1)
    is_numeric = all(getattr(_parse(gold), "is_number", False) for gold in golds)
    answers = [_parse(_without_unit(text) if is_numeric else text) for text in texts]
    is_hedged = any(map(_SEVERAL_IN_ONE.search, map(_tidy, texts))) and not any(map(_SEVERAL_IN_ONE.search, golds))
    if is_hedged or any(answer is None for answer in answers):
        return Score(0.0, False)
    if not all(_equal(answers[0], other) or _equal(other, answers[0]) for other in answers[1:]):
        return Score(0.0, False)
    return Score(float(any(all(_equal(_parse(gold), answer) for answer in answers) for gold in golds)), True)


def flaw(problem: Problem) -> str | None:
    for gold in gold_texts(problem.answer):
        if not _PLAIN_NUMBER.fullmatch(gold) and _parse(gold, _GOLD_SECONDS) is None:
            return f"the answer {gold!r} is not mathematics that math-verify can read (reward.correctness=exact can)"
    return None


def warm_up() -> None:
    """Importing sympy takes seconds, which must not count against a response's time."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limits are off
    _equal(_parse("x+1"), _parse("1+x"))


def _as_words(text: str) -> str:
    return without_text_command(_tidy(text)).casefold()


def _without_unit(text: str) -> str:
    count = _COUNT_OF_THINGS.fullmatch(_tidy(text))
    return count[1] if count and not _NOT_A_UNIT.search(count[2]) else text


def _tidy(text: str) -> str:
    return _DIGIT_GROUP.sub("", text.strip().removesuffix(".").strip("*$ "))


@functools.lru_cache(maxsize=4096)
def _parse(text: str, seconds: int | None = None) -> Any:
    from math_verify import LatexExtractionConfig, parse

    only_the_box = [LatexExtractionConfig(boxed_match_priority=0)]
    found = parse(f"\\boxed{{{_tidy(text)}}}", only_the_box, "no_fallback", "first_match", parsing_timeout=seconds)
    return found[0] if found else None


def _equal(gold: Any, answer: Any) -> bool:
    import sympy
    from math_verify import verify

    # The order matters: the other way round, a response earns marks for echoing the problem's equation.
    if gold is None or not verify(gold, answer, timeout_seconds=None):
        return False
    if isinstance(answer, sympy.Eq) and not isinstance(gold, sympy.Eq):
        if answer.lhs.is_number and not verify(answer.lhs, answer.rhs, timeout_seconds=None):
            return False  # "17 = 18" is read as 18
        answer = answer.rhs
    if all(getattr(side, "is_number", False) for side in (gold, answer)):
        expected, given = (side.doit().evalf(30) for side in (gold, answer))
        if expected.is_finite and given.is_finite and abs(expected) < 0.01:  # it rounds small numbers to 0
            return bool(abs(expected - given) <= 1e-4 * abs(expected))
    return True
