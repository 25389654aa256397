"""The `math` reward: 1 if the marked answer has the gold answer's value.

Begin with `score`. Both answers are brought to one spelling (`notation`), read (`reading`) into typed values (`values`)
and compared like with like (`comparing`). Only `formulas` knows sympy and math-verify.
"""

import functools
import re

from moerl.data.messages import text_of
from moerl.data.problem import Problem
from moerl.data.replies import final_answers
from moerl.isolation.pool import Budget, OverBudget
from moerl.rewards.mathematics import notation
from moerl.rewards.sample import Sample, Score, gold_texts

_CPU_SECONDS, _MEMORY_MIB = 5, 1024
MOST_CHARACTERS = 1000
_MOST_ANSWERS = 32
_ASKS_FOR_PERCENT = re.compile(
    r"percentage|(?:what|many|the|a|in|nearest|whole) \(?(?:per ?cent|\\?%)|百分[之比]", re.IGNORECASE
)

_budget = Budget(_CPU_SECONDS, _MEMORY_MIB)


def score(sample: Sample) -> Score:
    """Score 1 if the marked answer equals a gold one. An answer that exceeds the CPU or memory budget is wrong."""
    texts, golds = final_answers(sample.reply), gold_texts(sample.problem.answer)
    if len(texts) == 1 and texts[0] in golds:
        return Score(1.0, True)
    if not 0 < len(texts) <= _MOST_ANSWERS or max(map(len, texts)) > MOST_CHARACTERS:
        return Score(0.0, False)
    warm_up()
    golds = [gold for gold in golds if len(gold) <= MOST_CHARACTERS]
    question = text_of(sample.problem.messages)
    try:
        return _budget.call(_grade, golds, texts, bool(_ASKS_FOR_PERCENT.search(question)))
    except OverBudget:
        return Score(0.0, True)


def flaw(problem: Problem) -> str | None:
    """Return why no response could match, if so. A gold answer that is merely not mathematics is compared as text."""
    for gold in gold_texts(problem.answer):
        if len(gold) > MOST_CHARACTERS or notation.is_prose(gold):
            return f"the answer {gold!r:.60} is too long for a final answer, and marks none. Put one in \\boxed{{}}"
        if not notation.has_paired_braces(gold):
            return f"the answer {gold!r:.60} is not mathematics that fits in a box: its braces do not pair up"
    return None


@functools.cache
def warm_up() -> None:
    """Import sympy and fill the parser's caches, which must not count against a response's budget."""
    _grade([r"\frac{(x+1)^2}{\sqrt{2}} \sin(x)"], [r"\frac{\sqrt{2}}{2}(x^2+2x+1) \sin x"])


def _grade(golds: list[str], texts: list[str], asks_for_percent: bool = False) -> Score:
    """Compare the marked answers `texts` with each gold answer. A hedge counts as having given no answer."""
    from moerl.rewards.mathematics import comparing, reading

    answers = [reading.read(text) for text in texts]
    for gold in map(reading.read, golds):
        is_misscaled = any(comparing.has_wrong_scale(gold, answer, asks_for_percent) for answer in answers)
        if not is_misscaled and comparing.is_right(gold, answers):
            return Score(1.0, True)
    return Score(0.0, not comparing.is_hedge(answers))
