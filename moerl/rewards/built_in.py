"""The built-in rewards by name, as workers load and run them.

The correctness rewards are `math` and `code`, which have modules of their own; `exact` and `f1`, which grade the marked
answer, or the whole reply if it marks none; and `countdown` and `gym`, for generated tasks with many right answers.
The tables at the end of the file list them. The auxiliary rewards are each between 0 and 1, and more is better.
"""

import ast
import json
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from typing import Any

from moerl.config.task import GYM, SandboxConfig
from moerl.data.problem import Problem
from moerl.data.replies import (
    final_answers,
    has_open_reasoning,
    without_reasoning,
    without_text_command,
)
from moerl.isolation.sandbox import Sandbox
from moerl.rewards import mathematics
from moerl.rewards.code import code_flaw, score_code
from moerl.rewards.mathematics import MOST_CHARACTERS, notation
from moerl.rewards.sample import Needs, Sample, Score, gold_texts

_PHRASE_WORDS = 4

# For `exact` and `f1`.
_ASCII_FORMS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{FRACTION SLASH}", "--/")
_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)")
# What carries meaning stays: a number's sign and point, whatever joins two digits, operators, and the end of C#.
_PUNCTUATION = re.compile(r"((?<!\w)-\.?(?=\d)|(?<![\w.])\.(?=\d)|(?<=\d)[^\w\s](?=\d)|[+<>=^]|(?<=\w)#)|[^\w\s]|_")
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_PRINTED_FLOAT = re.compile(r"-?\d+\.0|-?\d(?:\.\d+)?[eE][-+]\d\d")

# For `countdown`.
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_FRACTION = re.compile(r"\\frac ?\{([^{}]*)\} ?\{([^{}]*)\}")
_PYTHON_SIGNS = str.maketrans("[]{}xX", "()()**")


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


def _score_countdown(sample: Sample) -> Score:
    """Score 1 if the marked expression reaches the target with exactly the problem's numbers.

    Working or a result may stand beside the expression, as in `(8 - 2) * 3 = 6 * 3 = 18`, if it is true.
    """
    answers = final_answers(sample.reply)
    if len(answers) != 1 or len(answers[0]) > MOST_CHARACTERS:
        return Score(0.0, False)
    try:
        sides = [_calculate(side) for side in notation.plain(notation.normalise(answers[0])).split("=")]
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return Score(0.0, False)
    target, numbers = Fraction(str(sample.problem.answer)), sorted(sample.problem.row["nums"])
    is_true = all(result == target for result, _ in sides)
    return Score(float(is_true and any(sorted(used) == numbers for _, used in sides)), True)


def _calculate(expression: str) -> tuple[Fraction, list[int]]:
    """Return an arithmetic expression's value, and the numbers that it uses."""
    while (divided := _FRACTION.sub(r"((\1)/(\2))", expression)) != expression:
        expression = divided
    expression, used = expression.translate(_PYTHON_SIGNS).strip(), []
    if not re.fullmatch(r"[-+*/() 0-9]+", expression):  # Python would also take 0b10, 1_0 and a comment
        raise ValueError

    def value(node: ast.expr) -> Fraction:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            used.append(node.value)
            return Fraction(node.value)
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        raise ValueError

    if re.fullmatch(r"-\d+", expression):  # a negative target
        return Fraction(expression), []
    return value(ast.parse(re.sub(r"(?<=[\d)]) ?\(", "*(", expression), mode="eval").body), used


def _countdown_flaw(problem: Problem) -> str | None:
    numbers = problem.row.get("nums")
    has_numbers = isinstance(numbers, list) and numbers and all(type(number) in (int, float) for number in numbers)
    if has_numbers and re.fullmatch(r"-?[0-9]+(\.0)?", str(problem.answer)):
        return None
    return "Countdown needs a list of numbers in 'nums', and a whole number as the answer"


def _score_gym(sample: Sample) -> Score:
    """Score the answer with the reasoning-gym task's own checker. Its partial credit is paid, but is no accuracy."""
    problem, answer = sample.problem, _only_answer(sample.reply)
    if answer is None:
        return Score(0.0, False, {"acc": 0.0})
    task = _gym_task(problem.source.removeprefix(GYM), json.dumps(problem.row["options"]))
    score, gold = float(task.score_answer(answer, problem.row["entry"])), problem.row["entry"]["answer"]
    is_right = score >= 1 - 1e-9
    # Most checkers pay for any text that contains the gold answer, so "TrueFalse" would earn half marks everywhere.
    given, wanted = answer.casefold(), gold.strip().casefold() if isinstance(gold, str) else ""
    if not is_right and wanted and wanted in given and wanted != given:
        score = 0.0
    return Score(score, is_right or bool(final_answers(sample.reply)), {"acc": float(is_right)})


def _gym_flaw(problem: Problem) -> str | None:
    return None if problem.source.startswith(GYM) else f"reasoning-gym grades only rows that {GYM}TASK generated"


@cache
def _gym_task(name: str, options: str) -> Any:
    import reasoning_gym

    return reasoning_gym.create_dataset(name, **json.loads(options))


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
    "countdown": _score_countdown,
    "gym": _score_gym,
}
CORRECTNESS = (*_SCORES, "code")
_FLAWS: dict[str, Callable[[Problem], str | None]] = {
    "math": mathematics.flaw,
    "countdown": _countdown_flaw,
    "gym": _gym_flaw,
    "code": code_flaw,
}
