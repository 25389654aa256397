"""Multiple choice: a row's options under their letters, and the letter that its answer stands for."""

import functools
import re
import string
from collections.abc import Iterable
from typing import Any

from moerl.data.columns import RowError, as_structure, as_text, is_blank
from moerl.data.problem import plain_name

NAMES = ("choices", "options", "answer_choices", "answer_options", "choice_list", "endings", "candidates")
"""The names of a column that holds all of a row's options."""
# One column for each option: A, option_a, opa (MedMCQA), answerA (SIQA), sol1 (PIQA), ending0 (SWAG).
_ONE_OPTION = re.compile(r"(|(?:option|choice|answer|ending|sol)_?|op)([a-j])|((?:option|choice|ending|sol)_?)(\d)")
_LABEL = re.compile(r"\(?([A-Za-z]|\d{1,2})[).:]?")
_AS_LABEL, _AS_TEXT = "a label", "an option's text"
_FROM_0, _FROM_1 = "a position counted from 0", "a position counted from 1"
"""The four ways of reading an answer, as error messages name them."""

Options = dict[str, str]
"""Each option's text, by its label."""


@functools.lru_cache(maxsize=256)
def spread_columns(columns: tuple[str, ...]) -> list[str]:
    """The columns that hold one option each, in order."""
    by_stem: dict[str, dict[str, str]] = {}
    for column in columns:
        if found := _ONE_OPTION.fullmatch(plain_name(column)):
            by_stem.setdefault(found[1] or found[3] or "", {})[found[2] or found[4]] = column
    for stem, by_mark in by_stem.items():
        marks = "".join(sorted(by_mark))
        # Bare `a` and `b` are more often a sum's operands.
        is_enough = len(marks) > 2 or (len(marks) == 2 and (stem or all(name.isupper() for name in by_mark.values())))
        if is_enough and any(run.startswith(marks) for run in (string.ascii_lowercase, string.digits, "123456789")):
            return [by_mark[mark] for mark in marks]
    return []


def as_options(value: Any) -> Options | None:
    """The options in a list, a mapping by label, or ARC's labels beside texts. None for any other value."""
    value = as_structure(value)
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {key: [item.get(key) for item in value] for key in value[0]}
    if isinstance(value, dict):
        labels = value.get("label") or value.get("key")
        texts = value.get("text") or value.get("value") or value.get("content")
        if isinstance(texts, list):
            is_labelled = isinstance(labels, list) and len(labels) == len(texts)
            value = dict(zip(map(str, labels), texts, strict=True)) if is_labelled else texts  # type: ignore[arg-type]
    if isinstance(value, dict) and value and all(_LABEL.fullmatch(str(label)) for label in value):
        return {str(label).strip("().:").upper(): as_text(text) for label, text in value.items() if not is_blank(text)}
    if not (isinstance(value, list) and value):
        return None
    texts = [as_text(item).strip() for item in value]
    while texts and not texts[-1]:  # a row with fewer options than the table has columns
        texts.pop()
    options = {_letter(position): text for position, text in enumerate(texts)}
    bare = {label: re.sub(rf"^\(?{label} ?[).:]\s*", "", text, flags=re.IGNORECASE) for label, text in options.items()}
    return bare if all(bare[label] != text for label, text in options.items()) else options


def lettered(options: Options) -> str:
    """The options as a prompt shows them, each on a line after its label."""
    return "\n".join(f"{label}. {text}" for label, text in options.items())


def are_lettered_in(prompt: str, options: Options) -> bool:
    """Whether the prompt already shows every option after its label."""
    return all(re.search(rf"\b{label}\W{{1,4}}{re.escape(text)}", prompt) for label, text in options.items())


def readings(answer: Any, options: Options) -> dict[str, str]:
    """The label that an answer stands for, under each way of reading it that fits."""
    text, labels, found = as_text(answer).strip(), list(options), {}
    if not text:
        return {}
    if (label := _LABEL.fullmatch(text)) and label[1].upper() in options:
        found[_AS_LABEL] = label[1].upper()
    same = [label for label, option in options.items() if option.strip() == text]
    if not (same or found):
        same = [label for label, option in options.items() if option.strip().casefold() == text.casefold()]
    if re.fullmatch(r"\d{1,3}", text) and not found:
        positions = {_FROM_0: int(text), _FROM_1: int(text) - 1}
        found = {way: labels[position] for way, position in positions.items() if 0 <= position < len(labels)}
    return {_AS_TEXT: same[0]} | found if same else found


def needs_labels(answer: Any, options: Options) -> bool:
    """Whether the answer points at an option without being its text."""
    found = readings(answer, options)
    return bool(found) and _AS_TEXT not in found


class AnswerKey:
    """The way in which one source's answers point at its options: by label, by text or by position.

    One row seldom settles that, but all must agree.
    """

    def __init__(self, rows: Iterable[tuple[Any, Options]], choices_from: int | None) -> None:
        """`choices_from` is the first option's position, if the recipe gives it."""
        positions = {_FROM_0, _FROM_1} if choices_from is None else {(_FROM_0, _FROM_1)[choices_from]}
        self._ways = {_AS_LABEL, _AS_TEXT, *positions}
        for answer, options in rows:
            for alternative in _as_list(answer):
                self._ways = self._ways.intersection(readings(alternative, options)) or self._ways
            if len(self._ways) == 1:
                break
        if choices_from is not None and positions <= self._ways:
            self._ways = positions

    def answer(self, answer: Any, options: Options, keeps_text: bool) -> Any:
        """The label of the option that `answer` points at.

        An answer that is the option's text gives the label and the text as alternatives. With `keeps_text`, it
        stays as it is.
        """
        if isinstance(answer, list):
            pointed = [readings(item, options) for item in answer]
            if len(ways := [set(found.values()) for found in pointed if found]) > 1 and not set.intersection(*ways):
                raise RowError(
                    f"the answer {as_text(answer):.60} names several options, and a list would pay any one of them. If "
                    'all are needed, give their letters as one text, such as "A, C"'
                )
            return [text for item in answer for text in _as_list(self.answer(item, options, keeps_text))]
        text, found = as_text(answer).strip(), readings(answer, options)
        if not found:
            if re.fullmatch(r"-?\d+", text):
                raise RowError(f"the answer {text} is none of the {len(options)} options. Give the option's letter")
            return answer
        fitting = {way: label for way, label in found.items() if way in self._ways}
        if not fitting and found.keys().isdisjoint({_FROM_0, _FROM_1}):
            fitting = found  # letters and texts speak for themselves
        if len(set(fitting.values())) != 1:
            doubt = ", or ".join(f"{label} as {way}" for way, label in found.items())
            cause = "and the other rows do not settle it" if fitting else "which does not fit the other rows"
            advice = "Give each answer as its option's letter"
            if fitting.keys() & {_FROM_0, _FROM_1}:
                advice += ", or say where positions start with data.choices_from=0 or data.choices_from=1"
            if keeps_text:
                advice += '. To keep each answer as it is stored, set data.prompt_template="{prompt}"'
            raise RowError(f"the answer {text} may be {doubt}, {cause}. {advice}")
        label = next(iter(fitting.values()))
        if list(fitting) != [_AS_TEXT] or _AS_LABEL in found:
            return label
        return answer if keeps_text else [label, text]


def _letter(position: int) -> str:
    """The label at a position: A to Z, and then AA, as a spreadsheet names its columns."""
    rounds, place = divmod(position, 26)
    return (_letter(rounds - 1) if rounds else "") + string.ascii_uppercase[place]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
