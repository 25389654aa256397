"""The built-in rewards by name, as workers load and run them.

The correctness rewards are `math`, `code`, `countdown` and `gym`, which have modules of their own, and `exact` and
`f1`, which grade the marked answer, or the whole reply if it marks none.
The tables at the end of the file list them. The auxiliary rewards are each between 0 and 1, and more is better.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

from moerl.config.task import SandboxConfig
from moerl.data.problem import Problem
from moerl.data.replies import (
    final_answers,
    has_open_reasoning,
    without_reasoning,
    without_text_command,
)
from moerl.isolation.sandbox import Sandbox
from moerl.rewards import countdown, gym, mathematics
from moerl.rewards.code import code_flaw, score_code
from moerl.rewards.sample import Needs, Sample, Score, gold_texts

_PHRASE_WORDS = 4

# For `exact` and `f1`.
_ASCII_FORMS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{FRACTION SLASH}", "--/")
_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)")
# What carries meaning stays: a number's sign and point, whatever joins two digits, operators, and the end of C#.
_PUNCTUATION = re.compile(r"((?<!\w)-\.?(?=\d)|(?<![\w.])\.(?=\d)|(?<=\d)[^\w\s](?=\d)|[+<>=^]|(?<=\w)#)|[^\w\s]|_")
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_PRINTED_FLOAT = re.compile(r"-?\d+\.0|-?\d(?:\.\d+)?[eE][-+]\d\d")


@dataclass(frozen=True)
class _Scorer:
    """A built-in reward as a worker calls it."""

    score: Callable[[Sample], Score]
    description: Needs
    seeks_answer: bool = True

    def __call__(self, samples: list[Sample]) -> list[Score]:
        """Score each sample. A reply that ends inside its reasoning earns nothing."""
        nothing = Score(0.0, extracted=False if self.seeks_answer else None)
        return [nothing if has_open_reasoning(sample.reply) else self.score(sample) for sample in samples]


def load_correctness(name: str, sandbox: SandboxConfig) -> _Scorer:
    """Load the built-in correctness reward `name` in a worker."""
    if name == "code":
        return _Scorer(partial(score_code, Sandbox(sandbox)), Needs(answer=False))
    if name == "math":
        mathematics.warm_up()
    return _Scorer(_SCORES[name], Needs(answer=name != "gym"))


def load_auxiliary(name: str, pattern: str | None, max_tokens: int) -> _Scorer:
    """Load the built-in auxiliary reward `name` in a worker. `format` reads `pattern`, and `brevity` `max_tokens`."""
    scores: dict[str, Callable[[Sample], Score]] = {
        "format": partial(_score_format, pattern),
        "brevity": partial(_score_brevity, max_tokens),
        "variety": _score_variety,
        "tool_use": _score_tool_use,
    }
    return _Scorer(scores[name], Needs(answer=False, token_ids=name == "brevity"), seeks_answer=False)


def flaw(problem: Problem, needs_answer: bool, is_held_out: bool = False) -> str | None:
    """Return why no response to this problem could be graded, if that can be known beforehand."""
    if needs_answer and lacks_answer(problem):
        return f"the answer must be a number or non-empty text, but is {problem.answer!r:.60}"
    # A benchmark keeps its size: `math` compares as text what it cannot parse.
    if is_held_out and problem.reward == "math":
        return mathematics.unclear_date(problem)
    return _FLAWS[problem.reward](problem) if problem.reward in _FLAWS else None


def lacks_answer(problem: Problem) -> bool:
    """Return whether a problem has no gold answer to give to its reward."""
    if problem.reward in CORRECTNESS:
        return not gold_texts(problem.answer)
    return problem.answer is None and "reward_model" not in problem.row  # verl's own schema may leave it empty


def _score_exact(sample: Sample) -> Score:
    """Score 1 if the marked answer or the whole reply is a gold answer."""
    answer, golds = _only_answer(sample.reply), _golds(sample)
    whole_reply_matches = without_reasoning(sample.reply).strip() in gold_texts(sample.problem.answer)
    # An answer line's full stop is taken as the sentence's, so it cannot be asked for.
    marked_matches = answer is not None and any(
        _composed(answer) == gold or (_composed(f"{answer}.") == gold and f"{answer}." in sample.reply)
        for gold in golds
    )
    return Score(float(marked_matches or whole_reply_matches), answer is not None)


def _score_f1(sample: Sample) -> Score:
    """Score the best F1 over words against any gold answer, normalised much as SQuAD does."""
    if (answer := _only_answer(sample.reply)) is None:
        return Score(0.0, False)
    given, golds = _count_words(_composed(answer)), map(_count_words, _golds(sample))
    return Score(max(2 * (given & gold).total() / (given.total() + gold.total()) for gold in golds), True)


def _only_answer(reply: str) -> str | None:
    """Return the marked answer, or the whole reply if it marks none. None if that is empty or the marks disagree."""
    answers = final_answers(reply) or [without_reasoning(reply).strip()]
    distinct = set(map(without_text_command, answers))
    return (distinct.pop() or None) if len(distinct) == 1 else None


def _golds(sample: Sample) -> list[str]:
    """Return the gold answers, and the plain form of any that a table saved as a float, such as 42.0 or 1e-05."""
    golds = [_composed(without_text_command(gold)) for gold in gold_texts(sample.problem.answer)]
    return golds + [format(Decimal(gold).normalize(), "f") for gold in golds if _PRINTED_FLOAT.fullmatch(gold)]


def _composed(text: str) -> str:
    """Compose accented letters (NFC), since each has two encodings that look alike."""
    return unicodedata.normalize("NFC", text)


def _count_words(text: str) -> Counter[str]:
    """Count the normalised words. An answer such as "A" or "?", which would have none, counts as one word."""
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text.casefold().translate(_ASCII_FORMS))
    return Counter(_ARTICLES.sub(" ", _PUNCTUATION.sub(_unless_punctuation, text)).split() or [text])


def _unless_punctuation(mark: re.Match[str]) -> str:
    """Return a match of `_PUNCTUATION` if it carries meaning, or else nothing."""
    is_part_of_letter = unicodedata.category(mark[0][0]).startswith("M")  # such as a vowel sign in Devanagari
    return mark[0] if mark[1] or is_part_of_letter else ""


def _score_gym(sample: Sample) -> Score:
    """Score the answer with its task's checker, whose partial credit is paid, but is no accuracy."""
    answer = _only_answer(sample.reply)
    if answer is None or (score := gym.check(sample.problem, answer)) is None:
        return Score(0.0, False, {"acc": 0.0})
    is_right = score >= gym.FULL_MARKS
    return Score(score, is_right or bool(final_answers(sample.reply)), {"acc": float(is_right)})


def _score_format(pattern: str | None, sample: Sample) -> Score:
    """Score 1 if the last reply matches `pattern`, or without a pattern, if it marks exactly one answer."""
    if pattern is None:
        return Score(float(len(final_answers(sample.reply)) == 1))
    # A pattern may be written with the opening tag that the prompt supplied, or without.
    return Score(float(any(re.search(pattern, text, re.DOTALL) for text in sample.replies[-1:] + sample.written[-1:])))


def _score_brevity(max_tokens: int, sample: Sample) -> Score:
    """Score the share of `max_tokens` that the response leaves unused."""
    return Score(max(0.0, 1 - len(sample.ids) / max_tokens))


def _score_variety(sample: Sample) -> Score:
    """Score the share of the model's phrases that are not repeats, leaving out the markup that calls must repeat."""
    words: list[str] = []
    for turn, reasoning in zip(sample.own_turns, sample.reasonings, strict=True):
        parts = [turn["content"]]
        if turn.get("tool_calls") and "text" in turn:
            arguments = [value for call in turn["tool_calls"] for value in call["function"]["arguments"].values()]
            parts = [reasoning, turn["text"], *map(str, arguments)]
        words += " ".join(parts).split()
    phrases = [tuple(words[start : start + _PHRASE_WORDS]) for start in range(len(words) - _PHRASE_WORDS + 1)]
    return Score(len(set(phrases)) / len(phrases) if phrases else 1.0)


def _score_tool_use(sample: Sample) -> Score:
    """Score 1 if the model called a tool. A second call earns no more, so there is nothing to farm."""
    return Score(float(sample.call_count > 0))


_SCORES: dict[str, Callable[[Sample], Score]] = {
    "math": mathematics.score,
    "exact": _score_exact,
    "f1": _score_f1,
    "countdown": countdown.score,
    "gym": _score_gym,
}
CORRECTNESS = (*_SCORES, "code")
_FLAWS: dict[str, Callable[[Problem], str | None]] = {
    "math": mathematics.flaw,
    "countdown": countdown.flaw,
    "gym": gym.flaw,
    "code": code_flaw,
}
