"""The `exact` and `f1` rewards. They grade the marked answer, or the whole reply if it marks none."""

import re
import unicodedata
from collections import Counter
from decimal import Decimal

from moerl.data.answers import final_answers, without_reasoning, without_text_command
from moerl.rewards.sample import Sample, Score, gold_texts

_ASCII_FORMS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{FRACTION SLASH}", "--/")
_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)")
# What carries meaning stays: a number's sign and point, whatever joins two digits, operators, and the end of C#.
_PUNCTUATION = re.compile(r"((?<!\w)-\.?(?=\d)|(?<![\w.])\.(?=\d)|(?<=\d)[^\w\s](?=\d)|[+<>=^]|(?<=\w)#)|[^\w\s]|_")
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_PRINTED_FLOAT = re.compile(r"-?\d+\.0|-?\d(?:\.\d+)?[eE][-+]\d\d")


def only_answer(reply: str) -> str | None:
    answers = final_answers(reply) or [without_reasoning(reply).strip()]
    distinct = set(map(without_text_command, answers))
    return (distinct.pop() or None) if len(distinct) == 1 else None


def exact(sample: Sample) -> Score:
    answer, golds = only_answer(sample.reply), _golds(sample)
    is_whole_reply = without_reasoning(sample.reply).strip() in gold_texts(sample.problem.answer)
    # An answer line's full stop is taken as the sentence's, so it cannot be asked for.
    is_marked = answer is not None and any(
        _composed(answer) == gold or (_composed(f"{answer}.") == gold and f"{answer}." in sample.reply)
        for gold in golds
    )
    return Score(float(is_marked or is_whole_reply), answer is not None)


def f1(sample: Sample) -> Score:
    """Over words, normalised much as SQuAD does."""
    if (answer := only_answer(sample.reply)) is None:
        return Score(0.0, False)
    given, golds = _words(_composed(answer)), map(_words, _golds(sample))
    return Score(max(2 * (given & gold).total() / (given.total() + gold.total()) for gold in golds), True)


def _golds(sample: Sample) -> list[str]:
    """A table saves 42 as 42.0 and 0.00001 as 1e-05, so such a gold answer also stands for its plain form."""
    golds = [_composed(without_text_command(gold)) for gold in gold_texts(sample.problem.answer)]
    return golds + [format(Decimal(gold).normalize(), "f") for gold in golds if _PRINTED_FLOAT.fullmatch(gold)]


def _composed(text: str) -> str:
    """An accented letter has two encodings, which look alike."""
    return unicodedata.normalize("NFC", text)


def _words(text: str) -> Counter[str]:
    """An answer such as "A" or "?" would otherwise have none."""
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text.casefold().translate(_ASCII_FORMS))
    return Counter(_ARTICLES.sub(" ", _PUNCTUATION.sub(_kept, text)).split() or [text])


def _kept(mark: re.Match[str]) -> str:
    is_part_of_letter = unicodedata.category(mark[0][0]).startswith("M")  # such as a vowel sign in Devanagari
    return mark[0] if mark[1] or is_part_of_letter else ""
