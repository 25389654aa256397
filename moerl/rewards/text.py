"""The `exact` and `f1` rewards. They grade the marked answer, or the whole reply if it marks none."""

import re
from collections import Counter

from moerl.data.answers import final_answers, without_reasoning, without_text_command
from moerl.rewards.sample import Sample, Score, gold_texts

# A number keeps its sign and its decimal point.
_PUNCTUATION = re.compile(r"(?!(?<!\w)-\d|(?<=\d)\.\d)[!-/:-@\[-`{-~]")
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def only_answer(reply: str) -> str | None:
    answers = final_answers(reply) or [without_reasoning(reply).strip()]
    return without_text_command(answers[0]) if len(answers) == 1 and answers[0] else None


def exact(sample: Sample) -> Score:
    answer, golds = only_answer(sample.reply), gold_texts(sample.problem.answer)
    return Score(
        float(answer in list(map(without_text_command, golds)) or sample.reply.strip() in golds), answer is not None
    )


def f1(sample: Sample) -> Score:
    """Over words, normalised much as SQuAD does."""
    if (answer := only_answer(sample.reply)) is None:
        return Score(0.0, False)
    given = _words(answer)
    golds = (_words(without_text_command(gold)) for gold in gold_texts(sample.problem.answer))
    return Score(max(2 * (given & gold).total() / (given.total() + gold.total()) for gold in golds), True)


def _words(text: str) -> Counter[str]:
    """An answer such as "A" or "+" would otherwise have none."""
    return Counter(_ARTICLES.sub(" ", _PUNCTUATION.sub("", text.casefold())).split() or [text.casefold()])
