"""The `math` reward: 1 if the marked answer has the gold answer's value.

Begin with `score`. Both answers are brought to one spelling (`notation`), read (`reading`) into typed values (`values`)
and compared like with like (`comparing`). Only `formulas` knows sympy and math-verify.
"""

import functools
import re

from moerl.data.messages import text_of
from moerl.data.problem import Problem
from moerl.data.qualifiers import BOUNDS, COMPARATIVES, PARTS, SCALES, Marked, number_in_sentence
from moerl.data.replies import marked_answers
from moerl.isolation.pool import Budget, OverBudget
from moerl.rewards.mathematics import notation
from moerl.rewards.mathematics.values import Number, Quantity, Value, leading_unit, stem
from moerl.rewards.sample import Sample, Score, gold_texts

_CPU_SECONDS, _MEMORY_MIB = 5, 1024
MOST_CHARACTERS = 1000
_MOST_ANSWERS = 32
_ASKS_FOR_PERCENT = re.compile(
    r"percentage|(?:what|many|the|a|in|nearest|whole) \(?(?:per ?cent|\\?%)|百分[之比]", re.IGNORECASE
)
_ABOUT_PERCENT = re.compile(r"%|per ?cent|百分|probabilit|chance|how likely|\brate\b", re.IGNORECASE)
_SCALE = rf"(?:{'|'.join(SCALES)})"
# What a problem asks, and the words at the end of an answer that then only echo it. {} is the word that it used.
_ECHOES = [
    (re.compile(asked, re.IGNORECASE), echo)
    for asked, echo in (
        (rf"(?:\b(?:many(?: more)?|in|number of|units of) |多少)({_SCALE})", r"\(?(?:in )?{}s?\b\)?"),
        (rf"\b((?=\w+s\b)(?:{PARTS}))\b", r"{}\b"),
        (rf"\b(how (?:many|much) (?:\w+ )?(?:{COMPARATIVES})|difference|saved?)\b", rf"(?:{COMPARATIVES})$"),
        (r"\b(base|binary|octal)\b", r"(?:in base \w+|\((?:in )?base \w+\))"),
        (r"\b(least|most|minimum|maximum|\w{3,}est)\b", rf"(?:{BOUNDS})\b"),
        (r"(?<![\w\\])[a-z] ?(\\pi|π)", r"(?:\\pi|π)"),
    )
]
_DATE_FORMAT = re.compile(r"\b(?:(mm?)[-/.]dd?|dd?[-/.]mm?)[-/.]yy", re.IGNORECASE)
_ASKS_FOR_DATE = re.compile(r"\b(?:what|which) (?:(?:is|was|will be) the )?date\b", re.IGNORECASE)
# Days since 1900 as a spreadsheet stores them, from 1954 to 2064, or milliseconds since 1970 as pandas does.
_DATE_SERIAL = re.compile(r"[2-5]\d{4}|\d{7,8}00000")

_budget = Budget(_CPU_SECONDS, _MEMORY_MIB)


def score(sample: Sample) -> Score:
    """Score 1 if the marked answer equals a gold one. An answer that exceeds the CPU or memory budget is wrong."""
    marked, golds = marked_answers(sample.reply), gold_texts(sample.problem.answer)
    texts = {answer.text for answer in marked}
    is_verbatim = len(texts) == 1 and texts <= set(golds)
    if is_verbatim and not any(answer.clause for answer in marked):
        return Score(1.0, True)
    if not 0 < len(texts) <= _MOST_ANSWERS or max(map(len, texts)) > MOST_CHARACTERS:
        return Score(float(is_verbatim), is_verbatim)
    warm_up()
    golds = [gold for gold in golds if len(gold) <= MOST_CHARACTERS]
    try:
        question = text_of(sample.problem.messages)
        result = _budget.call(_grade, golds, marked, question)
        if not result.value and len(marked) == 1 and (number := number_in_sentence(marked[0].text)):
            return _budget.call(_grade, golds, [number], question)
        return result
    except OverBudget:
        return Score(0.0, True)


def unclear_date(problem: Problem) -> str | None:
    """Return why a gold answer does not say which day it is, if so."""
    question = text_of(problem.messages)
    for gold in gold_texts(problem.answer):
        if notation.AMBIGUOUS_DATE.search(_with_ordered_dates(gold, question)):
            return (
                f"the answer {gold:.60} may have its day or its month first. Write it as year-month-day, or have the "
                "prompt ask for DD/MM/YYYY or MM/DD/YYYY"
            )
        if _DATE_SERIAL.fullmatch(gold) and _ASKS_FOR_DATE.search(question):
            return f"the answer {gold} may be a date that a program saved as a number. Write it as year-month-day"
    return None


def flaw(problem: Problem) -> str | None:
    """Return why no response could match, if so. A gold answer that is merely not mathematics is compared as text."""
    for gold in gold_texts(problem.answer):
        if len(gold) > MOST_CHARACTERS or notation.is_prose(gold):
            return f"the answer {gold!r:.60} is too long for a final answer, and marks none. Put one in \\boxed{{}}"
        if not notation.has_paired_braces(gold):
            return f"the answer {gold!r:.60} is not mathematics that fits in a box: its braces do not pair up"
    return unclear_date(problem)


@functools.cache
def warm_up() -> None:
    """Import sympy and fill the parser's caches, which must not count against a response's budget."""
    _grade([r"\frac{(x+1)^2}{\sqrt{2}} \sin(x)"], [Marked(r"\frac{\sqrt{2}}{2}(x^2+2x+1) \sin x")], "")


def _grade(golds: list[str], marked: list[Marked], question: str) -> Score:
    """Compare the marked answers with each gold answer. A hedge counts as having given no answer."""
    from moerl.rewards.mathematics import comparing, reading

    def read(text: str) -> Value:
        return reading.read(_with_ordered_dates(text, question))

    def without_restatements(answer: Marked) -> str:
        value, unit = read(answer.value), leading_unit(answer.clause)
        whole = Quantity(value, unit) if unit and unit.measures and isinstance(value, Number) else value
        rivals = tuple(rival for rival in answer.rivals if not comparing.restates(whole, read(rival)))
        return answer._replace(rivals=rivals).text

    texts = list(map(without_restatements, marked))
    asks_for_percent, is_about_percent = (bool(ask.search(question)) for ask in (_ASKS_FOR_PERCENT, _ABOUT_PERCENT))
    # "How many more?" is an echo. Elsewhere in a problem, such a word does not make "42 less" mean 42.
    words = " ".join([re.sub(rf"\b(?:{COMPARATIVES})\b", "", question, flags=re.IGNORECASE), *golds])
    known = set(map(stem, re.findall(r"[^\W\d_]+", words)))
    for spelling in dict.fromkeys([tuple(texts), tuple(_without_echoes(text, question) for text in texts)]):
        values = list(map(read, spelling))
        # Chinese puts no spaces around its words.
        unproven = comparing.unproven_words(tuple(values)) - known
        if any(word.isascii() or word not in question for word in unproven):
            continue
        for gold in map(read, golds):
            answers = [
                comparing.with_unit_after(gold, value, answer.clause, is_about_percent)
                for value, answer in zip(values, marked, strict=True)
            ]
            is_misscaled = any(comparing.has_wrong_scale(gold, answer, asks_for_percent) for answer in answers)
            if not is_misscaled and comparing.is_right(gold, list(dict.fromkeys(answers))):
                return Score(1.0, True)
    return Score(0.0, not comparing.is_hedge(list(dict.fromkeys(map(read, texts)))))


def _without_echoes(answer: str, question: str) -> str:
    """Return the answer without what the problem itself supplies, as "How many dozen?" does the dozen of "7 dozen"."""
    for asked, echo in _ECHOES:
        for word in {word.lower() for word in asked.findall(question)}:
            answer = re.sub(rf"(?<=\S) ?(?<![A-Za-z]){echo.replace('{}', re.escape(word))}", "", answer, count=1)
    return answer


def _with_ordered_dates(text: str, question: str) -> str:
    """Return the text with its ambiguous dates as year-month-day, if the problem names their format."""
    orders = {bool(month) for month in _DATE_FORMAT.findall(question)}
    if len(orders) != 1:
        return text
    month, day = ("first", "second") if orders.pop() else ("second", "first")
    return notation.AMBIGUOUS_DATE.sub(lambda date: f"{date['year']:0>4}-{date[month]}-{date[day]}", text)
