"""Which of a row's columns are its prompt, answer and response, and their values in one form."""

import functools
import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from moerl.config import limits
from moerl.data.answers import gold_in
from moerl.data.problem import Messages, is_too_deep, plain_name

VERL_ANSWER = "reward_model.ground_truth"
# For each part, names in order of preference. Two of one rank leave it in doubt.
_NAMES: dict[str, list[tuple[str, ...]]] = {
    "prompt": [("prompt",), ("question", "problem", "query", "instruction"), ("messages",), ("input",)],
    "answer": [("reward_model",), ("answer", "final_answer", "ground_truth", "label", "target"), ("solution",)],
    "response": [("response", "completion", "output"), ("solution",), ("answer",)],
}
KNOWN = tuple(dict.fromkeys(name for ranks in _NAMES.values() for rank in ranks for name in rank))

_NUMBER_WITH_COMMA = re.compile(r"-?[\d.]+,\d+")


class RowError(Exception):
    """The reader adds the file and the line."""


def find(part: str, row: dict[str, Any], chosen: str | None) -> tuple[str | None, Any]:
    """The column for `part`, and its value."""
    column = chosen or _infer(part, tuple(row))
    if column is None:
        return None, None
    if column in row:
        return column, row[column]
    value: Any = row
    for step in column.split("."):
        value = as_structure(value)
        inner = {plain_name(name): own for name, own in value.items()} if isinstance(value, dict) else {}
        if plain_name(step) not in inner:
            raise RowError(f"there is no column '{column}' for the {part}. This row has {list(row)}")
        value = inner[plain_name(step)]
    return column, value


@functools.lru_cache(maxsize=256)
def _infer(part: str, columns: tuple[str, ...]) -> str | None:
    for rank in _NAMES[part]:
        match [column for column in columns if plain_name(column) in rank]:
            case ["instruction"] if "input" in columns:
                raise RowError(
                    "the prompt is split over 'instruction' and 'input'. Join them, or set data.columns.prompt"
                )
            case [only]:
                return VERL_ANSWER if only == "reward_model" else only
            case [_, *_] as several:
                raise RowError(f"the {part} could be {' or '.join(map(repr, several))}. Set data.columns.{part}")
    return None


def as_structure(value: Any) -> Any:
    """Lists and mappings reach a spreadsheet's cell, or a text column, as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return value if is_too_deep(parsed := json.loads(value)) else parsed
    return value


def as_text_or_messages(part: str, value: Any) -> str | Messages:
    found = _text_or_messages(part, value)
    length = len(found) if isinstance(found, str) else sum(len(message["content"]) for message in found)
    if length > limits.TEXT_CHARACTERS:
        raise RowError(f"the {part} has {length:,} characters, and may have at most {limits.TEXT_CHARACTERS:,}")
    return found


def _text_or_messages(part: str, value: Any) -> str | Messages:
    messages = as_structure(value)
    if isinstance(messages, list) and messages and all(isinstance(own, dict) and "role" in own for own in messages):
        return [_message(part, message) for message in messages]
    if type(value) in (int, float):
        return _number_text(value)
    if not isinstance(value, str):
        raise RowError(f"the {part} must be text, or a list of messages with 'role' and 'content', not {value!r:.60}")
    return value


def _message(part: str, message: dict[str, Any]) -> dict[str, Any]:
    message = {key: value for key, value in message.items() if value is not None}  # Parquet gives each every key
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(isinstance(own, dict) and own.get("type") == "text" for own in content):
        content = "".join(str(own.get("text", "")) for own in content)
    if not isinstance(content, str) or not isinstance(message.get("role"), str):
        raise RowError(f"each message of the {part} needs text as its 'role' and 'content', unlike {message!r:.60}")
    return message | {"content": content}


def as_answer(column: str | None, value: Any) -> Any:
    if column == VERL_ANSWER or value is None or isinstance(value, list | dict):
        return value  # verl's rewards expect what was stored
    text = _number_text(value) if type(value) in (int, float) else str(value).strip()
    return gold_in(text) or None


def with_decimal_point(answer: Any, mark: str | None) -> Any:
    """A spreadsheet saves numbers as its locale shows them."""
    if mark == "," and isinstance(answer, str) and re.fullmatch(r"-?(\d{1,3}(\.\d{3})+|\d+)(,\d+)?", answer):
        return answer.replace(".", "").replace(",", ".")
    if mark is None and isinstance(answer, str) and _NUMBER_WITH_COMMA.fullmatch(answer):
        raise RowError(
            f"the comma in the answer '{answer}' may be a decimal mark. Give this source decimal_mark: ',' if it is, "
            "and decimal_mark: '.' if not"
        )
    return answer


def _number_text(number: float) -> str:
    """42.0 is what a table with an empty cell makes of 42, and NaN is the empty cell."""
    if isinstance(number, int):
        return str(number)
    return format(Decimal(repr(number)).normalize(), "f") if math.isfinite(number) else ""
