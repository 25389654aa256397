"""Which of a row's columns are its prompt, answer, response and system message."""

import functools
from typing import Any

from moerl.data.answers import gold_in
from moerl.data.cells import RowError, as_structure, as_text, is_blank
from moerl.data.problem import plain_name

Row = dict[str, Any]

VERL_ANSWER = "reward_model.ground_truth"
QUESTIONS = ("question", "problem", "query", "instruction")
SYSTEM = ("system", "system_prompt", "system_message")
CONVERSATIONS = ("messages", "conversations", "conversation")
_ANSWERS = ("answer", "final_answer", "ground_truth", "label", "target")
# For each part, names in order of preference.
_NAMES: dict[str, list[tuple[str, ...]]] = {
    "prompt": [("prompt",), QUESTIONS, CONVERSATIONS[:1], ("input",), CONVERSATIONS[1:]],
    "answer": [("reward_model",), _ANSWERS, ("solution",), ("output",)],
    "response": [("response", "completion", "output"), ("solution",), ("answer",)],
    "system": [SYSTEM],
}
KNOWN = tuple(dict.fromkeys(name for ranks in _NAMES.values() for rank in ranks for name in rank))
MISSING: Any = object()


class RivalColumnsError(RowError):
    def __init__(self, part: str, rivals: list[str]) -> None:
        super().__init__(f"the {part} could be {' or '.join(map(repr, rivals))}. Set data.columns.{part}")
        self.rivals = rivals


def find(part: str, row: Row, chosen: str | None) -> tuple[str | None, Any]:
    """The column for `part`, and its value."""
    column = chosen or _infer(part, row)
    if column is None:
        return None, None
    if (value := look_up(row, column)) is MISSING:
        raise RowError(f"there is no column '{column}' for the {part}. This row has {list(row)}")
    return column, value


def require(part: str, row: Row, chosen: str | None) -> tuple[str, Any]:
    column, value = find(part, row, chosen)
    if column is None:
        raise RowError(f"a row needs '{part}', but this one has {list(row)}. Name the column in data.columns.{part}")
    return column, value


def look_up(row: Row, column: str) -> Any:
    """A column's value, whatever its case and spacing, or `MISSING`. `a.b` looks inside `a`."""
    if column in row:
        return row[column]
    value: Any = row
    for step in column.split("."):
        value = as_structure(value)
        inner = {plain_name(name): each for name, each in value.items()} if isinstance(value, dict) else {}
        if (value := inner.get(plain_name(step), MISSING)) is MISSING:
            break
    return value


def _infer(part: str, row: Row) -> str | None:
    """Empty columns yield to filled ones, and of one rank, the filled ones must agree."""
    ranks = _candidates(part, tuple(row))
    if not ranks:
        return None
    column = ranks[0][0]
    for rank in ranks:
        filled = [name for name in rank if not is_blank(row[name])]
        if len(filled) > 1 and len({_comparable(part, row[name]) for name in filled}) > 1:
            raise RivalColumnsError(part, filled)
        if filled:
            if rank is ranks[0] or _can_stand_in(part, row[column], filled[0], row[filled[0]]):
                column = filled[0]
            break
    return VERL_ANSWER if plain_name(column) == "reward_model" and not is_blank(row[column]) else column


@functools.lru_cache(maxsize=256)
def _candidates(part: str, columns: tuple[str, ...]) -> list[list[str]]:
    return [found for rank in _NAMES[part] if (found := [name for name in columns if plain_name(name) in rank])]


def _comparable(part: str, value: Any) -> str:
    text = as_text(value).strip()
    return gold_in(text) if part == "answer" else text


def _can_stand_in(part: str, empty: Any, column: str, value: Any) -> bool:
    """Whether a column of a later rank is as good as the empty one before it."""
    if part == "response":
        return not isinstance(empty, str)  # an empty text is a response, though a useless one
    if part == "answer" and plain_name(column) in ("solution", "output"):
        text = as_text(value).strip()
        return gold_in(text) != text or len(text.split()) == 1  # a proof is no answer
    return True


def as_answer(column: str | None, value: Any) -> Any:
    if column == VERL_ANSWER or value is None or isinstance(value, list | dict):
        return value  # verl's rewards expect what was stored
    return gold_in(as_text(value).strip()) or None
